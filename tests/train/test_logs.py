"""Step logs: `log_every`, `on_logs` and `run.logs`, and what is said of a run's pace."""

import csv
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf
from jaxflow.train.run import pace, stepper
from tests.train.cases import (
    Crash,
    CrashAt,
    assert_same_bits,
    blobs,
    classifier,
    cross_entropy,
    linear,
    linear_model,
    numpy_losses,
    plain_loop,
    plan_for_a_gpu,
    shuffled,
)

TRAINER, DATA = classifier(), shuffled(48)  # six steps to a pass
NUMBERS = jf.Dataset.range(5000).batch(1)


def fit(*callbacks, start=None, **options):
    return TRAINER.fit(start or linear_model(), DATA, callbacks=callbacks, verbose=0, **options)


def count(state, batch, key):
    return state + 1, {"n": jnp.float32(state + 1)}


def untimed(run):
    return {name: run.logs[name] for name in run.logs if name not in ("examples_per_second", "input_wait")}


class Listen(jf.callbacks.Callback):
    def __init__(self, stop_at=None, crash_at=None):
        self.stop_at, self.crash_at, self.heard, self.ahead = stop_at, crash_at, [], []

    def on_logs(self, step, logs):
        if step == self.crash_at:
            raise Crash
        self.heard.append((step, dict(logs)))
        self.ahead.append(self.step - step)
        self.stop_training = step == self.stop_at


def test_each_log_has_the_exact_figures_of_its_steps():
    data, listener = shuffled(50), Listen()  # The last batch of a pass is short.
    run = TRAINER.fit(linear_model(), data, steps=17, log_every=4, callbacks=[listener], verbose=0)
    batches = [batch for number in range(3) for batch in data.iterate(epoch=number)]
    trail = [linear_model().params, *plain_loop(optax.adam(0.05), linear_model().params, batches)[0]]
    gradient = jax.jit(jax.grad(lambda params, x, y: cross_entropy(linear(params, x), y).mean()))
    assert [step for step, _ in listener.heard] == run.logs["step"] == [4, 8, 12, 16]
    for row, (step, logs) in enumerate(listener.heard):
        window = [(jax.device_get(trail[n]), *jax.device_get(batches[n])) for n in range(step - 4, step)]
        assert logs["loss"] == pytest.approx(
            np.concatenate([numpy_losses(*each) for each in window]).mean(), 1e-5
        )
        assert logs["accuracy"] == np.concatenate([linear(p, x).argmax(-1) == y for p, x, y in window]).mean()
        norm = np.linalg.norm(np.concatenate(jax.tree.leaves(gradient(*window[-1])), None))
        assert logs["grad_norm"] == pytest.approx(norm, 1e-4)
        assert logs["examples_per_second"] > 0 and 0 <= logs["input_wait"] <= 1
        assert {name: values[row] for name, values in run.logs.items()} == {"step": step, **logs}
    assert list(run.history) == ["loss", "accuracy"]


def test_one_program_serves_every_interval_and_logging_changes_no_bit(caplog):
    plain, _ = fit(steps=20), fit(steps=20, log_every=2)
    with jax.log_compiles():
        runs = [fit(Listen(), steps=20, log_every=every) for every in (1, 7)]
    assert not [message for message in caplog.messages if message.startswith("Compiling")]
    for run in runs:
        assert_same_bits((run.state, run.history), (plain.state, plain.history))
    assert plain.logs == {}


def test_only_a_run_with_logs_takes_the_norm():
    trainer = classifier(optax.sgd(0.1))
    plain, logged = (trainer.lower(linear_model(), DATA, log_every=every).as_text() for every in (None, 5))
    assert "sqrt" in logged and "sqrt" not in plain


def test_a_run_that_keeps_crashing_logs_each_step_once(tmp_path):
    def attempt(name, *more, **options):
        logger = jf.callbacks.CSVLogger(tmp_path / f"{name}.csv")
        return fit(logger, *more, steps=30, log_every=4, **options)

    whole, checkpoint = attempt("whole"), jf.Checkpoint(tmp_path / "run", every_steps=5)
    for crash in (Listen(crash_at=8), CrashAt(11), Listen(crash_at=20), Listen(crash_at=28)):
        with pytest.raises(Crash):
            attempt("broken", crash, checkpoint=checkpoint)
    for _ in range(2):
        run = attempt("broken", checkpoint=checkpoint)
        assert untimed(run) == untimed(whole) and run.history == whole.history
        assert_same_bits(run.state, whole.state)
    rows = list(csv.DictReader((tmp_path / "broken.csv").read_text().splitlines()))
    assert [int(row["step"]) for row in rows if row["epoch"]] == [6, 12, 18, 24, 30]
    for name in ("step", "loss", "grad_norm"):
        assert [float(row[name]) for row in rows if not row["epoch"]] == whole.logs[name]


@pytest.mark.parametrize("as_released", [False, True])
def test_a_table_with_long_cells_is_restored(as_released, tmp_path):
    class Add(jf.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["matrix"] = np.zeros((200, 200))

    class Released(jf.callbacks.CSVLogger):
        def get_state(self):
            return [{"epoch": 0, "matrix": np.zeros((200, 200)).tolist()}]

    Released.__name__ = "CSVLogger"
    first = Released if as_released else jf.callbacks.CSVLogger
    for epochs, logger in [(1, first), (2, jf.callbacks.CSVLogger)]:
        fit(Add(), logger(tmp_path / "log.csv"), epochs=epochs, checkpoint=tmp_path / "run")
    lines = (tmp_path / "log.csv").read_text().splitlines()
    assert [(line[0], line.count("0.0, ")) for line in lines[1:]] == [("0", 39_800), ("1", 39_800)]


def test_log_every_may_change_on_resuming(tmp_path):
    for steps, every in [(3, None), (10, 4), (16, 5), (17, None)]:
        run = fit(steps=steps, log_every=every, checkpoint=tmp_path)
    each = fit(steps=17, log_every=1)
    assert_same_bits(run.model, each.model)
    assert run.logs["step"] == [4, 8, 15]
    losses = each.logs["loss"]
    assert run.logs["loss"] == pytest.approx([losses[3], np.mean(losses[4:8]), np.mean(losses[8:15])])
    assert fit(start=each.state, steps=21, log_every=4).logs["step"] == [20]


@pytest.mark.parametrize(("asked", "stopped"), [(4, 11), (40, 87)])
def test_a_stop_takes_effect_at_one_step_however_the_run_is_cut(asked, stopped, tmp_path):
    def last_step(*more, **options):
        listener = Listen(stop_at=asked)
        run = fit(listener, *more, steps=99, log_every=4, **options)
        assert run.logs["step"] == list(range(4, stopped + 1, 4))
        return int(run.state.step)

    assert last_step() == last_step(validate_every=50) == last_step(CrashAt(None)) == stopped
    checkpoint = jf.Checkpoint(tmp_path, every_steps=asked + 1)
    with pytest.raises(Crash):
        last_step(CrashAt(stopped - 1), checkpoint=checkpoint)
    assert last_step(checkpoint=checkpoint) == stopped


@pytest.mark.parametrize("as_on_a_gpu", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("every", [pytest.param(1, marks=pytest.mark.slow), 10])
def test_logs_are_read_behind_whole_chunks(every, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        plan_for_a_gpu(monkeypatch)
    listener = Listen()
    run = jf.loop(count, 0, NUMBERS, steps=2000, log_every=every, callbacks=[listener], verbose=0)
    steps = np.arange(every, 2001, every)
    assert untimed(run) == {"step": steps.tolist(), "n": (steps - (every - 1) / 2).tolist()}
    assert min(listener.ahead[:-1]) > 0 and max(listener.ahead) > 64


@pytest.mark.parametrize("as_on_a_gpu", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nothing_is_logged_after_a_nan_has_ended_the_run(as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        plan_for_a_gpu(monkeypatch)

    def step(state, batch, key):
        return state, {"loss": jnp.where(batch[0] == 6, jnp.nan, 1.0)}

    with pytest.warns(UserWarning, match="at step 7,"):
        run = jf.loop(step, 0, NUMBERS, log_every=2, callbacks=[jf.callbacks.TerminateOnNaN()], verbose=0)
    assert untimed(run) == {"step": [2, 4, 6], "loss": [1, 1, 1]}


class Highest:
    def init(self):
        return jnp.int8(-1)

    def update(self, state, outputs, targets, weight=None):
        return jnp.maximum(state, targets.max().astype(jnp.int8))

    def result(self, state):
        return state


@pytest.mark.slow
def test_any_metric_starts_afresh_on_a_mesh_and_under_a_transfer_guard(tmp_path):
    x, y = blobs(48)[0], np.repeat([2, 0, 1], 16).astype(np.int32)
    metrics = {"highest": Highest(), "matrix": jf.metrics.ConfusionMatrix(3)}
    trainer, model = jf.Trainer(optax.sgd(0.1), cross_entropy, metrics), linear_model()
    data = jf.Dataset.from_tensor_slices(x, y).batch(8)
    with jax.transfer_guard("disallow"):
        for steps in (3, 6):
            run = trainer.fit(
                model, data, steps=steps, log_every=2, mesh="auto", checkpoint=tmp_path, verbose=0
            )
    assert run.logs["highest"] == [2, 0, 1]
    assert [matrix.sum(1).tolist() for matrix in run.logs["matrix"]] == [[0, 0, 16], [16, 0, 0], [0, 16, 0]]


@pytest.mark.slow
def test_each_run_of_a_sweep_has_its_own_logs():
    def make(seed):
        return classifier(), jf.models.mlp([4, 3], seed=seed)

    options = {"steps": 9, "validate_every": 4, "log_every": 4, "verbose": 0}
    for run in jf.sweep(make, DATA, seeds=[0, 1], **options):
        trainer, model = make(run.seed)
        for name, values in untimed(trainer.fit(model, DATA, seed=run.seed, **options)).items():
            assert run.logs[name] == pytest.approx(values, 1e-4)


def test_what_a_hook_adds_is_kept_if_it_is_a_number():
    class Add(jf.callbacks.Callback):
        def on_logs(self, step, logs):
            logs |= {"note": "text", "large": np.zeros(2000)} | (
                {"rate": jnp.float32(2)} if step == 4 else {}
            )

    logs = fit(Add(), log_every=2).logs
    np.testing.assert_equal(logs["rate"], [np.nan, 2, np.nan])
    assert not {"note", "large"} & logs.keys()


def test_a_slow_input_is_named_once(capsys, monkeypatch):
    """On a clock that moves only while data is fetched, by a second for each batch."""
    now, fetch, dispatch = [0.0], stepper.FeedCursor.next, stepper.Stepper._dispatch

    def slowly(cursor, limit):
        segment = fetch(cursor, limit)
        now[0] += segment.stop - segment.start if segment else 0
        return segment

    clock = type("Clock", (), {"perf_counter": lambda: now[0]})
    for module in (pace, stepper):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(stepper.FeedCursor, "next", slowly)
    monkeypatch.setattr(
        stepper.Stepper,
        "_dispatch",
        lambda own, *given: (dispatch(own, *given), jax.block_until_ready(own.totals))[0],
    )
    data = jf.Dataset.from_generator(lambda: itertools.repeat(np.zeros(4, np.float32), 10))
    run = jf.loop(count, 0, data, epochs=2, log_every=3, steps_per_execution=1, verbose=2)
    assert run.logs["input_wait"] == [1] * 6 and run.logs["examples_per_second"] == [4] * 6
    out = capsys.readouterr().out
    assert out.count("input is the bottleneck") == 1 and out.count("steps/s") == 2


@pytest.mark.slow
def test_mistakes():
    class Returns(jf.callbacks.Callback):
        def on_logs(self, step, logs):
            return self.state

    with pytest.raises(jf.UsageError, match="on_logs must return None"):
        fit(Returns(), log_every=2)
    with pytest.raises(jf.ArgumentError, match="log_every"):
        fit(log_every=0)
    with pytest.raises(jf.UsageError, match="another name"):
        jf.loop(lambda state, batch, key: (state, {"step": state}), 0, NUMBERS, log_every=2, verbose=0)
