import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf
from jaxflow.io import Stream

LENGTHS = [3, 2, 6, 1, 4, 2]


def ten():
    return jf.Dataset.from_tensor_slices({"y": np.arange(10)})


def six():
    x = jf.Ragged.from_list(
        [np.full((length, 1), number + 1.0, "f4") for number, length in enumerate(LENGTHS)]
    )
    return jf.Dataset.from_tensor_slices({"x": x, "y": np.arange(6)})


def trace(source, calls, *arguments):
    """A word for each call: its sequences' numbers, `*` at a sweep's end, and `-` if it is empty."""
    batches = [source.next_minibatch(*arguments) for _ in range(calls)]
    return " ".join(
        "".join(map(str, np.ravel(b["y"].data).astype(int))) + "*" * b["y"].sweep_end if b else "-"
        for b in batches
    )


# What CNTK 2.7 gives, but for the last three.
TRACES = [
    (ten, {}, (4,), "0123 4567 8901* 2345 6789* 0123"),
    (ten, {"max_sweeps": 1}, (4,), "0123 4567 89* - -"),
    (ten, {"max_sweeps": 2}, (4,), "0123 4567 8901* 2345 6789* -"),
    (ten, {"max_sweeps": 1}, (5,), "01234 56789* -"),
    (ten, {"max_sweeps": 0}, (5,), "-"),
    (ten, {"max_samples": 7}, (4,), "0123 456 -"),
    (ten, {"max_samples": 13}, (4,), "0123 4567 8901* 2 -"),
    (ten, {}, (25,), "0123456789012345678901234* 5678901234567890123456789*"),
    (ten, {"max_sweeps": 1}, (4, 2, 0), "02 46 8* -"),
    (ten, {"max_sweeps": 1}, (4, 2, 1), "13 57 9* -"),
    (ten, {"max_sweeps": 1}, (4, 3, 0), "03 69* -"),
    (ten, {"max_sweeps": 1}, (4, 3, 1), "1 4 7 -"),
    (ten, {"max_sweeps": 1}, (4, 3, 2), "2 5 8 -"),
    (ten, {}, (6, 3, 0), "03 69* 25 81*"),
    (ten, {}, (6, 3, 1), "14 70* 36 92*"),
    (six, {}, (5,), "01 2 34 50* 1 2 34 50*"),
    (six, {"max_sweeps": 1}, (5,), "01 2 34 5* -"),
    (six, {"max_sweeps": 1, "defines_mb_size": "y"}, (4,), "0123 45* -"),
    (six, {"max_samples": 7}, (5,), "01 2 -"),
    (six, {"max_samples": 4}, (100,), "01 -"),
    (six, {"max_samples": 4, "defines_mb_size": "y"}, (100,), "0123 -"),
    (six, {"max_sweeps": 1}, (5, 2, 0), "0 2 4 -"),
    (six, {"max_sweeps": 1}, (5, 2, 1), "1 3 5* -"),
    (six, {"unit": "sequences"}, (4,), "0123 4501* 2345*"),
    (six, {"unit": "sequences", "cross_sweeps": False}, (4,), "0123 45* 0123"),
    (ten, {"cross_sweeps": False, "max_sweeps": 2}, (6,), "012345 6789* 012345 6789* -"),
]


@pytest.mark.parametrize("data, options, arguments, expected", TRACES)
def test_traces_resumed_at_every_call(data, options, arguments, expected):
    source, words = jf.MinibatchSource(data(), **options), expected.split()
    for done, word in enumerate(words):
        resumed = jf.MinibatchSource(data(), **options)
        resumed.set_state(json.loads(json.dumps(source.get_state())))
        assert trace(resumed, len(words) - done, *arguments).split() == words[done:]
        assert trace(source, 1, *arguments) == word


@pytest.mark.parametrize("data, options, arguments, expected", [row for row in TRACES if len(row[2]) == 1])
def test_the_dataset_has_the_same_minibatches(data, options, arguments, expected):
    batches = jf.MinibatchSource(data(), **options).as_dataset(*arguments).take(len(expected.split()))
    found = ["".join(map(str, batch["y"])) for batch in batches.as_numpy_iterator()]
    assert found == expected.replace("*", "").replace("-", "").split()


def test_shapes_counts_and_position():
    source = jf.MinibatchSource(six())
    x, y = source.next_minibatch(5).values()
    assert isinstance(x.data, jax.Array)
    assert (x.data[..., 0].tolist(), x.mask.tolist()) == ([[1, 1, 1], [2, 2, 0]], [[2, 1, 1], [2, 1, 0]])
    assert (x.num_samples, x.num_sequences, y.num_samples, y.data.shape) == (5, 2, 2, (2,))
    assert source.full_batch()["x"].lengths.tolist() == LENGTHS
    source.next_minibatch(5)
    assert source.current_position == 11


def test_a_ctf_stream_defines_the_size_through_later_stages(tmp_path):
    streams = [Stream("x", 1), Stream("y", 1, defines_mb_size=True)]
    jf.io.write_ctf(tmp_path / "six.ctf", six(), streams)
    data = jf.io.read_ctf(tmp_path / "six.ctf", streams)
    assert trace(jf.MinibatchSource(data.skip(1), max_sweeps=1), 3, 4) == "1234 5* -"
    with pytest.raises(jf.ArgumentError, match="defines_mb_size"):
        jf.MinibatchSource(data.map(lambda row: {"x": row["x"]}))


def test_sweeps_are_epochs_at_any_size():
    data = ten().shuffle()
    expected = [int(row["y"]) for epoch in range(3) for row in data.as_numpy_iterator(seed=7, epoch=epoch)]
    source = jf.MinibatchSource(data, seed=7)
    assert [y for size in (3, 11, 1, 15) for y in source.next_minibatch(size)["y"].data.tolist()] == expected


def test_tuples_generators_and_text():
    pairs = jf.Dataset.from_generator(lambda: ((np.ones(length), f"n{length}") for length in LENGTHS))
    batch = jf.MinibatchSource(pairs).next_minibatch(5)
    assert (batch["features"].num_samples, batch["labels"].data.tolist()) == (5, ["n3", "n2"])
    assert list(jf.MinibatchSource(pairs, ["image", "label"]).next_minibatch(1)) == ["image", "label"]
    assert jf.MinibatchSource(ten().take(0)).next_minibatch(1) == {}


def test_a_failure_loses_nothing():
    failures = [OSError("once")]

    def flaky(row):
        if row["y"] == 5 and failures:
            raise failures.pop()
        return row

    data = ten().host_map(flaky).with_options(jf.Options(eager=True))
    source = jf.MinibatchSource(data, max_sweeps=1)
    assert trace(source, 1, 3) == "012"
    with pytest.raises(jf.RecordError):
        source.next_minibatch(4)
    assert trace(source, 2, 4) == "3456 789*"


def test_misuse():
    source = jf.MinibatchSource(ten())
    for call in (
        lambda: source.next_minibatch(0),
        lambda: source.next_minibatch(2, 3),
        lambda: source.next_minibatch(4, 2, 2),
        lambda: source.as_dataset(4, "x"),
        lambda: jf.MinibatchSource(ten(), max_sweeps=1, max_samples=1),
        lambda: jf.MinibatchSource(six(), [Stream(name, 1, defines_mb_size=True) for name in "xy"]),
    ):
        with pytest.raises(jf.ArgumentError):
            call()
    for state in (
        {},
        jf.MinibatchSource(ten().skip(1)).get_state(),
        jf.MinibatchSource(ten(), seed=1).get_state(),
    ):
        with pytest.raises(jf.StateError):
            source.set_state(state)


def test_a_stored_state_still_resumes():
    source = jf.MinibatchSource(six())
    source.set_state(json.loads((Path(__file__).parent / "stored" / "minibatch-state-v1.json").read_text()))
    assert trace(source, 3, 5) == "1 2 34"


def test_the_dataset_resumes_across_blocks():
    lengths = np.random.default_rng(0).integers(1, 9, 600)
    data = jf.Dataset.from_tensor_slices(
        {"x": jf.Ragged.from_list(map(np.ones, lengths)), "y": np.arange(600)}
    )
    batches = jf.MinibatchSource(data.shuffle(), max_sweeps=1).as_dataset(200, "x", "y")
    iterator = batches.as_numpy_iterator()
    states, whole = zip(*((iterator.get_state(), y.tolist()) for _, y in iterator), strict=True)
    assert sorted(y for batch in whole for y in batch) == list(range(600))
    assert all(190 < lengths[batch].sum() <= 200 for batch in whole[:-1])
    for done, state in enumerate(states, 1):
        iterator.set_state(state)
        assert tuple(y.tolist() for _, y in iterator) == whole[done:]


@pytest.mark.slow
def test_fit_resumes_exactly_and_ignores_padded_rows(tmp_path):
    class Stop(jf.callbacks.Callback):
        def on_train_batch_end(self, *arguments, **keywords):
            self.calls = getattr(self, "calls", 0) + 1
            if self.calls == 7:
                raise RuntimeError("stop")

    def fit(pad_rows=False, **options):
        model = jf.Model(lambda w, x: w * x.data.sum((1, 2)) / x.length, jnp.float32(0))
        batches = jf.MinibatchSource(six().shuffle(), max_sweeps=1).as_dataset(7, "x", "y", pad_rows=pad_rows)
        trainer = jf.Trainer(optax.sgd(0.01), lambda outputs, y: (outputs - y) ** 2)
        return trainer.fit(model, batches, epochs=4, verbose=0, steps_per_execution=1, **options)

    whole = fit()
    with pytest.raises(RuntimeError, match="stop"):
        fit(checkpoint=jf.Checkpoint(tmp_path, every_steps=1), callbacks=[Stop()])
    resumed = fit(checkpoint=jf.Checkpoint(tmp_path, every_steps=1))
    assert (resumed.model.params, resumed.history) == (whole.model.params, whole.history)
    assert float(fit(pad_rows=True).model.params) == pytest.approx(float(whole.model.params), rel=1e-5)
    assert whole.model.params > 0.5
