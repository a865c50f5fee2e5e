import csv
from pathlib import Path

import numpy as np
import optax
import pytest

import jaxflow as jf
from jaxflow.data.readers.feed import Feed
from jaxflow.train.hooks import Hooks
from tests.train.cases import (
    assert_close,
    assert_same_bits,
    blobs,
    classifier,
    linear_model,
    plain_loop,
    shuffled,
)

TRAINER, DATA = classifier(optax.sgd(0.1)), shuffled(24)
callbacks = jf.callbacks


def fit(*given, data=DATA, **options):
    return TRAINER.fit(linear_model(), data, callbacks=given, verbose=0, **options)


class Script(callbacks.Callback):
    """Logs a chosen `val_loss` for each epoch."""

    def __init__(self, *values):
        self.values = values

    def on_epoch_end(self, epoch, logs):
        logs["val_loss"] = self.values[epoch]


def test_every_hook_is_called_in_order():
    calls = []

    def note(name):
        return lambda self, *arguments: calls.append(" ".join([name[3:], *map(str, arguments[:-1])]))

    hooks = {name: note(name) for name in vars(callbacks.Callback) if name.startswith("on_")}
    watcher = type("Watcher", (callbacks.Callback,), hooks)()
    run = fit(watcher, steps_per_epoch=2, validation_data=blobs(8))
    TRAINER.evaluate(run.model, blobs(8), callbacks=[watcher], verbose=0)
    run.model.predict(blobs(8)[0], callbacks=[watcher])
    test = ["test_begin", "test_batch_begin 0", "test_batch_end 0", "test_end"]
    steps = [f"train_batch_{side} {n}" for n in range(2) for side in ("begin", "end")]
    predict = [name.replace("test", "predict") for name in test]
    assert calls == [
        "train_begin",
        "epoch_begin 0",
        *steps,
        *test,
        "epoch_end 0",
        "train_end",
        *test,
        *predict,
    ]


def test_a_batch_hook_gets_every_step_and_changes_no_bit():
    class Keep(callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            kept.append((self.step, logs["loss"], self.model.params))

    kept = []
    run = fit(Keep(), steps_per_execution=50)
    trail, losses = plain_loop(optax.sgd(0.1), linear_model().params, DATA.iterate())
    assert_close(kept, list(zip([1, 2, 3], losses, trail, strict=True)))
    assert_same_bits((run.state, run.history), (fit().state, fit().history))


def test_other_hooks_leave_the_chunks_whole(monkeypatch, tmp_path):
    looks, next_chunk = [], Feed.next
    monkeypatch.setattr(Feed, "next", lambda feed, limit: looks.append(limit) or next_chunk(feed, limit))
    quiet = [
        callbacks.EarlyStopping("loss"),
        callbacks.TerminateOnNaN(),
        callbacks.CSVLogger(tmp_path / "log"),
    ]
    assert int(fit(*quiet, data=DATA.repeat(60)).state.step) == 180
    assert len(looks) < 10


def test_a_hook_changes_the_state_or_stops_at_once():
    class Freeze(callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            self.stop_training = batch == 1
            return self.state.replace(lr_scale=0.0)

    run = fit(Freeze(), epochs=5)
    assert (int(run.state.step), len(run.history["loss"])) == (2, 1)
    assert_same_bits(run.model, fit(steps_per_epoch=1).model)


@pytest.mark.parametrize(("epochs", "stopped"), [(9, 3), (3, None)])
def test_early_stopping_restores_the_best(epochs, stopped):
    stopper = callbacks.EarlyStopping(patience=2, min_delta=0.1, restore_best_weights=True)
    for _ in range(2):
        run = fit(Script(3, 2, 1.95, np.nan, 0), stopper, epochs=epochs)
        assert (stopper.best_epoch, stopper.stopped_epoch, len(run.history["loss"])) == (
            1,
            stopped,
            min(epochs, 4),
        )
        assert_same_bits(run.model, fit(epochs=2).model)


def test_reduce_on_plateau_scales_the_rate():
    reducer = callbacks.ReduceLROnPlateau(factor=0.5, patience=1, cooldown=2, min_scale=0.375)
    run = fit(Script(*[1] * 6), reducer, epochs=6)
    scales = [1, 1, 0.5, 0.5, 0.375, 0.375]
    assert run.history["lr_scale"] == scales
    optimizer = optax.sgd(lambda step: optax.piecewise_constant_schedule(0.1, {6: 0.5, 12: 0.75})(step))
    batches = [batch for epoch in range(6) for batch in DATA.iterate(epoch=epoch)]
    assert_close(run.model.params, plain_loop(optimizer, linear_model().params, batches)[0][-1])


def test_the_best_model_is_saved(tmp_path):
    saver = callbacks.ModelCheckpoint(tmp_path / "new" / "{epoch}-{val_loss:.1f}", save_best_only=True)
    fit(Script(3, 4, 1, 2), saver, epochs=4)
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["1-3.0", "3-1.0"]
    assert_same_bits(saver.load(tmp_path / "new" / "3-1.0", linear_model(seed=1)), fit(epochs=3).model)
    with pytest.raises(jf.StateError, match=r"float32\[3\].*float32\[5\]"):
        saver.load(tmp_path / "new" / "3-1.0", linear_model(5))


def test_stored_weights_open():
    path = Path(__file__).parents[1] / "stored" / "weights-v1.safetensors"
    assert_same_bits(callbacks.ModelCheckpoint.load(path, linear_model(seed=1)), linear_model(seed=0))


@pytest.mark.parametrize("steps_per_execution", [1, None])
def test_a_nan_stops_training_at_its_step(steps_per_execution, tmp_path):
    x, y = blobs(80)
    x[35] = np.nan
    data, stopper = jf.Dataset.from_tensor_slices(x, y).batch(8), callbacks.TerminateOnNaN()
    checkpoint = jf.Checkpoint(tmp_path, every_steps=3)
    with pytest.warns(UserWarning, match="at step 5,"):
        run = fit(
            stopper, data=data, epochs=3, steps_per_execution=steps_per_execution, checkpoint=checkpoint
        )
    assert stopper.stopped_step == int(run.state.step) == 5
    assert np.isfinite(checkpoint.load(linear_model()).params["w"]).all()


def test_csv_log(tmp_path):
    class Note(callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["note"] = "=1+1, he said"

    path = tmp_path / "log.csv"
    first = fit(callbacks.CSVLogger(path), epochs=2)
    more = fit(Note(), callbacks.CSVLogger(path, append=True), initial_epoch=2, epochs=3)
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [(row["epoch"], row["note"]) for row in rows] == [("0", ""), ("1", ""), ("2", "'=1+1, he said")]
    assert [float(row["loss"]) for row in rows] == first.history["loss"] + more.history["loss"]


@pytest.mark.peer
def test_tensorboard_reads_its_log(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from tensorboard.util.tensor_util import make_ndarray

    def scalars(part, tag):
        found = events.EventAccumulator(str(tmp_path / part)).Reload().Tensors(tag)
        return {event.step: make_ndarray(event.tensor_proto).item() for event in found}

    run = fit(callbacks.TensorBoard(tmp_path, update_freq=2), epochs=2, validation_data=blobs(8))
    assert scalars("validation", "epoch_loss") == pytest.approx(dict(enumerate(run.history["val_loss"])))
    assert list(scalars("train", "batch_loss")) == [2, 4, 6]
    assert not Hooks([callbacks.TensorBoard(tmp_path)], None).wants_steps("train")


class Returns(callbacks.Callback):
    def __init__(self, change):
        self.change = change

    def on_epoch_end(self, epoch, logs):
        return self.change(self.state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(callbacks.EarlyStopping()), "'val_loss'.*validation_data"),
        (lambda: callbacks.EarlyStopping("val_score"), "mode="),
        (lambda: callbacks.ReduceLROnPlateau(factor=2), "factor"),
        (lambda: fit(callbacks.ModelCheckpoint("{missing}")), "missing"),
        (lambda: fit(Returns(lambda state: True)), "changed state"),
        (lambda: fit(Returns(lambda state: state.replace(model=linear_model(5)))), "shapes"),
        (lambda: callbacks.Callback().state, "only while"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jf.Error, match=message):
        call()
