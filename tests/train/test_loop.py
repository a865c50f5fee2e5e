import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from jaxflow.train.run import progress
from tests.train.cases import nothing_seen, record, seen

NUMBERS = jf.Dataset.range(10)


def read(data, passes, seed=0):
    return [n for epoch in passes for batch in data.as_numpy_iterator(seed, epoch) for n in batch.tolist()]


@pytest.mark.parametrize(
    "data",
    [
        NUMBERS.shuffle().batch(4),
        NUMBERS.random_map(lambda key, n: n + jax.random.randint(key, (), 0, 3))
        .filter(lambda n: n % 3 > 0)
        .batch(2),
        NUMBERS.shuffle().host_map(lambda n: n + 1).batch(4),
    ],
    ids=["indexable", "stream", "host"],
)
def test_epochs_read_what_iterate_reads(data):
    assert seen(jf.loop(record, nothing_seen(), data, epochs=3, seed=4, verbose=0)) == read(data, range(3), 4)


def test_with_steps_per_epoch_one_cursor_runs_on():
    finite, endless = NUMBERS.shuffle().batch(2), NUMBERS.shuffle().repeat().batch(2)
    options = {"epochs": 4, "steps_per_epoch": 3, "verbose": 0}
    assert seen(jf.loop(record, nothing_seen(), finite, **options)) == read(finite, range(3))[:24]
    assert seen(jf.loop(record, nothing_seen(), endless, **options)) == read(endless.take(12), [0])


def test_data_that_runs_out_stops_the_run_and_keeps_its_state():
    with pytest.warns(UserWarning, match="ran out"):
        assert seen(jf.loop(record, nothing_seen(), NUMBERS.take(0).batch(2), verbose=0)) == []
    once = iter(np.arange(10).reshape(5, 2))
    with pytest.warns(UserWarning, match="ran out at step 2 of epoch 2"):
        data = jf.Dataset.from_generator(lambda: once)
        assert seen(jf.loop(record, nothing_seen(), data, epochs=9, steps_per_epoch=3, verbose=0)) == [
            *range(10)
        ]


def test_keys_are_fresh_for_each_seed_epoch_and_step():
    def draw(state, batch, key):
        return record(state, jax.random.randint(key, (1,), 0, 2**30), key)

    first, second = (
        seen(jf.loop(draw, nothing_seen(), NUMBERS, epochs=2, seed=s, verbose=0)) for s in (0, 1)
    )
    assert len(set(first + second)) == 40
    assert seen(jf.loop(draw, nothing_seen(), NUMBERS, epochs=2, initial_epoch=1, verbose=0)) == first[10:]


def test_logs_are_means_over_real_examples():
    def step(state, batch, key):
        return state, {"each": batch.data, "mean": (batch.data * batch.mask).sum() / batch.mask.sum()}

    run = jf.loop(
        step, (), NUMBERS.batch(4, pad_remainder=True), validate=lambda _: {"one": jnp.ones(())}, verbose=0
    )
    assert run.history == {"each": [4.5], "mean": [4.5], "val_one": [1.0]}


def test_a_state_may_start_as_a_python_int_and_hold_keys():
    def step(state, batch, key):
        return {"total": state["total"] + batch / 2, "key": jax.random.fold_in(state["key"], 1)}, None

    key = jax.random.key(0)
    run = jf.loop(step, {"total": 0, "key": key}, NUMBERS.take(2), verbose=0)
    assert run.state == {"total": 0.5, "key": jax.random.fold_in(jax.random.fold_in(key, 1), 1)}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda state, batch, key: state, r"\(state, logs\)"),
        (lambda state, batch, key: ((state,), {}), "structure"),
        (lambda state, batch, key: (state + batch, {}), r"from \(\) to \(5,\)"),
        (lambda state, batch, key: (state, batch), "dict"),
        (lambda state, batch, key: (state, {"name": "text"}), "numbers"),
    ],
)
def test_mistakes_are_named(step, message):
    with pytest.raises(jf.UsageError, match=message):
        jf.loop(step, 0, NUMBERS.batch(5))


def mean(state, batch, key):
    return state, {"loss": batch.mean()}


def test_plain_lines_off_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    jf.loop(mean, (), NUMBERS.batch(5), epochs=2)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "epoch 1/2  step 1/2  loss 2.0000"
    assert lines[-1].startswith("epoch 2/2  2 steps") and lines[-1].endswith("loss 4.5000")
    jf.loop(mean, (), NUMBERS.batch(5), verbose=0)
    assert capsys.readouterr().out == ""


def test_a_bar_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    monkeypatch.setattr(progress, "BAR_SECONDS", 0)
    jf.loop(mean, (), NUMBERS.batch(5))
    text = terminal.getvalue()
    assert "loss 2.0000" in text and "\x1b[?25h" in text
    assert text.endswith("loss 4.5000\n")
    assert sys.stdout is terminal


def test_plot(tmp_path):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    run = jf.loop(
        mean, (), NUMBERS.batch(5), epochs=2, validate=lambda _: {"loss": 1, "grid": np.eye(2)}, verbose=0
    )
    figure = run.plot(tmp_path / "curves.png", figure=run.plot(label="first"), label="second")
    (panel,) = figure.axes
    assert [line.get_label() for line in panel.lines] == ["first", "first val", "second", "second val"]
    assert [list(line.get_ydata()) for line in panel.lines[:2]] == [[4.5, 4.5], [1, 1]]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    pyplot.close(figure)
