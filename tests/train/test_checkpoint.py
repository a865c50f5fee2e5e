import errno
import os
import shutil
import signal
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import jaxflow as jf
from jaxflow.train.checkpoint import folder as folder_module
from tests.train.cases import (
    Crash,
    CrashAt,
    assert_close,
    assert_same_bits,
    blobs,
    classifier,
    cross_entropy,
    linear_model,
    noisy_model,
    nothing_seen,
    record,
    seen,
    shuffled,
)

TRAINER, DATA = classifier(ema=0.5), shuffled(40)


def fit(folder, trainer=TRAINER, model=None, data=DATA, allow=(), **options):
    checkpoint = folder and jf.Checkpoint(folder, every_steps=2, allow_changes=allow)
    return trainer.fit(
        model or noisy_model(), data, checkpoint=checkpoint, **{"epochs": 2, "verbose": 0} | options
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


@pytest.fixture(scope="module")
def one_epoch(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("run"), epochs=1)
    return folder


@pytest.fixture
def saved(one_epoch, tmp_path):
    """A copy of a run that has finished one epoch: a moved folder is no change."""
    return Path(shutil.copytree(one_epoch, tmp_path / "moved"))


@pytest.mark.parametrize("steps_per_epoch", [None, 3])
def test_a_run_that_keeps_crashing_ends_with_the_same_bits(steps_per_epoch, tmp_path):
    def attempt(folder, *more):
        callbacks = [
            jf.callbacks.ReduceLROnPlateau(patience=1, min_delta=9),
            jf.callbacks.EarlyStopping(patience=2, min_delta=9, restore_best_weights=True),
            jf.callbacks.CSVLogger(tmp_path / ("broken.csv" if folder else "whole.csv")),
        ]
        options = {"validation_data": blobs(8, 1), "steps_per_epoch": steps_per_epoch}
        return fit(folder, epochs=5, callbacks=[*callbacks, *more], **options)

    whole = attempt(None)
    for step in (3, 6, 7):
        with pytest.raises(Crash):
            attempt(tmp_path / "run", CrashAt(step))
    for _ in range(2):
        run = attempt(tmp_path / "run")
        assert_same_bits(run.state, whole.state)
        assert run.history == whole.history and len(run.history["loss"]) == 3
    assert (tmp_path / "broken.csv").read_text() == (tmp_path / "whole.csv").read_text()
    assert len(contents(tmp_path / "run")) == 3


def test_loop_resumes_a_host_stream_at_the_next_unseen_element(tmp_path):
    data = jf.Dataset.from_generator(lambda: iter(range(20))).shuffle(5).batch(3)
    options = {"epochs": 2, "verbose": 0, "checkpoint": jf.Checkpoint(tmp_path, every_steps=1)}
    for step in (3, 8):
        with pytest.raises(Crash):
            jf.loop(record, nothing_seen(), data, callbacks=[CrashAt(step)], **options)
    expected = [n for epoch in range(2) for batch in data.as_numpy_iterator(epoch=epoch) for n in batch]
    assert seen(jf.loop(record, nothing_seen(), data, **options)) == expected


def test_a_run_stopped_by_a_batch_hook_can_finish_its_epoch(tmp_path):
    class Pause(jf.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            self.stop_training = self.step == 3

    assert int(fit(tmp_path, callbacks=[Pause()]).state.step) == 3
    assert fit(tmp_path).history == fit(None).history


def test_callback_state_keeps_its_types(tmp_path):
    state = {1: (np.arange(2), [None, "a", 0.1]), "key": jax.random.key(3), "half": jnp.ones(2, jnp.bfloat16)}

    class Keeper(jf.callbacks.Callback):
        def get_state(self):
            return state

        def set_state(self, given):
            restored.append(given)

    restored = []
    for _ in range(2):
        fit(tmp_path, callbacks=[Keeper()], epochs=1)
    (back,) = restored
    assert back[1][0].tolist() == [0, 1] and back[1][1:] == ([None, "a", 0.1],)
    assert back["key"] == state["key"] and back["half"].dtype == jnp.bfloat16
    state = object()
    with pytest.raises(jf.UsageError, match="Keeper"):
        fit(tmp_path, callbacks=[Keeper()])


def scaled(factor):
    return jf.Dataset.from_tensor_slices(blobs(40)).shuffle().map(lambda x, y: (x * factor, y)).batch(8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": linear_model()}, r"another model.*mean.*float32\[4\]"),
        ({"trainer": classifier(optax.adam(0.051), ema=0.5)}, "optimizer differs"),
        ({"trainer": classifier(optax.sgd(0.05), ema=0.5)}, "optimizer differs"),
        ({"trainer": classifier(ema=0.6)}, "ema was 0.5, and is now 0.6"),
        ({"trainer": jf.Trainer(optax.adam(0.05), cross_entropy, ema=0.5)}, "metrics was"),
        ({"class_weight": {0: 2}}, "class_weight"),
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"data": shuffled(40, 4)}, "data differs"),
        ({"steps_per_epoch": 2}, "steps_per_epoch was None"),
    ],
)
def test_another_run_is_refused_and_overwrites_nothing(saved, change, message):
    before = contents(saved)
    with pytest.raises(jf.StateError, match=message):
        fit(saved, **change)
    assert contents(saved) == before


def test_a_changed_constant_is_a_change_and_rebuilt_code_is_not(tmp_path):
    def trainer(scale):
        return jf.Trainer(optax.sgd(0.1), lambda outputs, y: scale * cross_entropy(outputs, y))

    fit(tmp_path, trainer(1.0), data=scaled(0.5), epochs=1)
    with pytest.raises(jf.StateError, match="data differs"):
        fit(tmp_path, trainer(1.0), data=scaled(0.25))
    with pytest.raises(jf.StateError, match="step differs"):
        fit(tmp_path, trainer(2.0), data=scaled(0.5))
    assert len(fit(tmp_path, trainer(1.0), data=scaled(0.5)).history["loss"]) == 2


@pytest.mark.parametrize("make", [optax.sgd, optax.inject_hyperparams(optax.sgd)], ids=["plain", "injected"])
def test_a_new_rate_can_be_allowed(make, tmp_path):
    first = fit(tmp_path, classifier(make(0.1)), epochs=1)
    with pytest.raises(jf.StateError, match=r"allow_changes=\['optimizer'\]"):
        fit(tmp_path, classifier(make(0.0)))
    run = fit(tmp_path, classifier(make(0.0)), allow=["optimizer"])
    assert int(run.state.step) == 10
    assert_same_bits(run.model.params, first.model.params)


def test_other_data_and_another_optimizer_can_be_allowed(saved):
    first, trainer = fit(None, epochs=1), classifier(optax.sgd(0.1), ema=0.5)
    run = fit(saved, trainer, data=shuffled(16), seed=3, allow=["data", "optimizer", "seed"])
    state = first.state.replace(opt_state=optax.sgd(0.1).init(first.model.params))
    assert_same_bits(run.state, fit(None, trainer, state, shuffled(16), seed=3).state)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 2])])
def test_a_damaged_checkpoint_falls_back(saved, damage):
    last = sorted(saved.iterdir())[-1]
    last.write_bytes(damage(last.read_bytes()))
    with pytest.warns(UserWarning, match=f"{last.name}.*Falling back to step-000000004"):
        assert_same_bits(fit(saved).state, fit(None).state)
    for path in saved.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(jf.FormatError, match="No earlier checkpoint"):
        fit(saved)


def test_a_full_disk_is_an_error_and_harms_nothing(saved, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(saved)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(jf.FileError, match=r"step-000000006.*No space left"):
        fit(saved)
    assert contents(saved) == before


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    second_epoch, save = threading.Event(), folder_module.save_arrays

    def slow_save(*arguments):
        assert second_epoch.wait(30)
        save(*arguments)

    class Release(jf.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            if epoch == 1:
                second_epoch.set()

    monkeypatch.setattr(folder_module, "save_arrays", slow_save)
    TRAINER.fit(noisy_model(), DATA, epochs=2, checkpoint=tmp_path, callbacks=[Release()], verbose=0)
    first = safetensors.numpy.load_file(tmp_path / "step-000000005-epoch-0001.safetensors")
    assert_same_bits(first["state.model.params['w']"], fit(None, epochs=1).state.model.params["w"])


def test_ctrl_c_saves_before_leaving(tmp_path):
    class Interrupt(jf.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            if self.step == 7:
                signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(tmp_path, callbacks=[Interrupt()])
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert list(contents(tmp_path))[-1] == "step-000000007-epoch-0001.safetensors"
    assert_same_bits(fit(tmp_path).state, fit(None).state)


def test_load_gives_the_model_of_the_run(saved, tmp_path):
    assert_same_bits(jf.Checkpoint(saved).load(noisy_model(seed=1)), fit(None, epochs=1).model)
    with pytest.raises(jf.MissingFileError):
        jf.Checkpoint(tmp_path / "none").load(noisy_model())


@pytest.mark.filterwarnings("ignore:Resuming from .* not everything could be compared")
def test_a_stored_checkpoint_resumes(tmp_path):
    """The file was written in the middle of an epoch, under the oldest JAX."""
    stored = Path(__file__).parents[1] / "stored" / "checkpoint-v1.safetensors"
    shutil.copy(stored, tmp_path / "step-000000008-epoch-0001.safetensors")
    run, whole = fit(tmp_path, callbacks=[CrashAt(8)]), fit(None)
    # It has no average of the model's state, which therefore starts late.
    assert_close(*((each.state.replace(ema_state=None), each.history) for each in (run, whole)))


@pytest.mark.slow
def test_an_iterator_state_fits_in_an_orbax_checkpoint(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    batches, state = DATA.iterate(seed=1), TRAINER.init(noisy_model())
    state, _ = TRAINER.step(state, next(batches))
    with ocp.CheckpointManager(tmp_path) as manager:
        parts = {"state": ocp.args.StandardSave(state), "data": ocp.args.JsonSave(batches.get_state())}
        manager.save(1, args=ocp.args.Composite(**parts))
        manager.wait_until_finished()
        parts = {
            "state": ocp.args.StandardRestore(TRAINER.init(noisy_model())),
            "data": ocp.args.JsonRestore(),
        }
        restored = manager.restore(1, args=ocp.args.Composite(**parts))
    resumed = DATA.iterate(seed=1)
    resumed.set_state(restored["data"])
    assert_same_bits((restored["state"], list(resumed)), (state, list(batches)))
