"""What would fail at the end of an epoch fails before its first step, or leaves the epoch saved."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf
from jaxflow import callbacks
from tests.train.cases import CrashAt, assert_same_bits, blobs, classifier, cross_entropy, linear_model

X, Y = blobs(12)
SOFT = np.eye(3, dtype=np.float32)[Y]
TRAINER = jf.Trainer(
    optax.sgd(0.1),
    cross_entropy,
    {"accuracy": jf.metrics.Accuracy(), "matrix": jf.metrics.ConfusionMatrix(3)},
)


def fit(*hooks, **options):
    return TRAINER.fit(linear_model(), (X, Y), callbacks=hooks, verbose=0, **options)


@pytest.mark.parametrize(
    "validation",
    [
        (X, Y),
        jf.Dataset.from_tensor_slices(X, Y).host_map(lambda x, y: (x, y)).batch(5),
        jf.Dataset.from_generator(lambda: [(X, Y)]),
    ],
    ids=["arrays", "host", "generator"],
)
def test_validation_that_cannot_be_scored(validation):
    trainer = jf.Trainer(optax.sgd(0.1), optax.softmax_cross_entropy)
    with pytest.raises(jf.DataError, match="validation_data"):
        trainer.fit(linear_model(), (X, SOFT), validation_data=validation, callbacks=[CrashAt(1)])
    with pytest.raises(jf.DataError, match="validation_data"):
        jf.sweep(lambda _: (trainer, linear_model()), (X, SOFT), seeds=[0, 1], validation_data=validation)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (callbacks.EarlyStopping("val_acc"), "val_accuracy"),
        (callbacks.EarlyStopping("val_matrix", mode="max"), "val_accuracy"),
        (callbacks.ReduceLROnPlateau("val_acc"), "val_accuracy"),
        (callbacks.ModelCheckpoint("unused", "val_acc", save_best_only=True), "val_accuracy"),
        (callbacks.ModelCheckpoint("unused-{val_acc:.2f}"), "Cannot fill in"),
    ],
)
def test_a_figure_that_will_not_exist(callback, message):
    with pytest.raises(jf.ArgumentError, match=message):
        fit(CrashAt(1), callback, validation_data=(X, Y))


def test_weights_that_cannot_be_stored(tmp_path):
    hooks = [CrashAt(1), callbacks.ModelCheckpoint(tmp_path / "weights")]
    with pytest.raises(jf.DataError, match="ModelCheckpoint cannot store"):
        jf.loop(lambda state, x, key: (state, {}), jnp.zeros(2, jnp.float8_e3m4), X, callbacks=hooks)


def test_figures_that_only_running_can_tell_are_waited_for():
    class Adds(callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["own_loss"] = 1.0

    def loop(monitor, *hooks):
        options = {"validate": lambda state: {"error": 1.0}, "epochs": 5, "verbose": 0}
        hooks = [*hooks, callbacks.EarlyStopping(monitor)]
        return jf.loop(lambda state, x, key: (state, {"loss": x}), (), X, callbacks=hooks, **options)

    assert fit(Adds(), callbacks.EarlyStopping("own_loss"), epochs=5).history["own_loss"] == [1, 1]
    assert loop("val_error").history["val_error"] == [1, 1]
    with pytest.raises(jf.ArgumentError, match="'error'"):
        loop("error", CrashAt(1))


def test_an_epoch_whose_validation_fails_is_saved(tmp_path):
    trainer, options = classifier(), {"batch_size": 4, "epochs": 2, "verbose": 0}
    with pytest.raises(jf.DataError, match="label 3"):
        trainer.fit(linear_model(), (X, Y), validation_data=(X, Y + 1), checkpoint=tmp_path, **options)
    options["validation_data"] = (X, Y)
    resumed = trainer.fit(linear_model(), (X, Y), checkpoint=tmp_path, callbacks=[CrashAt(1)], **options)
    whole = trainer.fit(linear_model(), (X, Y), **options)
    assert_same_bits((resumed.state, resumed.history), (whole.state, whole.history))


def test_overlap_can_be_allowed():
    rows = jf.Dataset.from_tensor_slices(X, Y).shuffle()
    train, options = rows.skip(4).batch(4), {"validation_data": rows.take(4).batch(4), "verbose": 0}
    for call in (
        lambda **more: TRAINER.fit(linear_model(), train, **options, **more),
        lambda **more: jf.sweep(lambda _: (TRAINER, linear_model()), train, seeds=[0], **options, **more)[0],
    ):
        with pytest.raises(jf.ArgumentError, match="split"):
            call()
        assert np.isfinite(call(allow_overlap=True).history["val_loss"][0])


def test_predict_refuses_what_fit_calls_endless():
    endless = jf.Dataset.from_tensor_slices(X).repeat().filter(lambda x: x[0] > 0).batch(2)
    with pytest.raises(jf.ArgumentError, match=r"endless.*steps="):
        linear_model().predict(endless)
    assert linear_model().predict(endless, steps=3).shape == (6, 3)
