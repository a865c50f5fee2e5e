"""The folds of a cross-validation share their compiled steps, and each still trains on its own rows."""

import jax
import numpy as np
import optax
import pytest

import jaxflow as jf
from jaxflow import Dataset
from tests.train.cases import assert_close, blobs, classifier, linear_model, numpy_losses, plain_loop

X, Y = blobs(83)
GROUPS = np.repeat(np.arange(7), [3, 5, 9, 12, 14, 17, 23])


@pytest.fixture
def steps():
    """A list that grows whenever a training or test step is compiled."""
    seen = []

    def listen(event, duration, fun_name="", **_):
        seen.extend([fun_name] * (event.endswith("backend_compile_duration") and "_run" in fun_name))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def centred(rows, mean):
    return rows.map(lambda x, y: (x - mean, y))


@pytest.mark.parametrize("lazy", [False, True], ids=["device", "host"])
def test_folds_of_unequal_sizes_compile_one_step_for_training_and_one_for_testing(steps, lazy):
    pairs = Dataset.from_tensor_slices(X, Y, lazy=lazy).folds(5, groups=GROUPS)
    assert len({-(-len(test) // 4) for _, test in pairs}) > 1
    trainer, results = classifier(optax.sgd(0.1)), []
    for train, test in pairs:
        mean = np.asarray(train.to_arrays()[0]).mean(0)
        batches = centred(train.shuffle(), mean).batch(4, pad_remainder=True)
        held_out = centred(test, mean).batch(4, pad_remainder=True)
        run = trainer.fit(linear_model(), batches, validation_data=held_out, verbose=0)
        results.append((train, test, mean, run, trainer.evaluate(run.model, held_out, verbose=0)))
    assert len(steps) == 2
    for train, test, mean, run, logs in results[-2:]:
        unpadded = [(x - mean, y) for x, y in train.shuffle().batch(4).as_numpy_iterator()]
        assert_close(run.model.params, plain_loop(optax.sgd(0.1), linear_model().params, unpadded)[0][-1])
        x, y = map(np.asarray, test.to_arrays())
        loss = numpy_losses(run.model.params, x - mean, y).mean()
        assert_close([logs["loss"], run.history["val_loss"][-1]], [loss, loss])


def test_a_short_last_batch_costs_one_compilation_for_each_size(steps):
    trainer = classifier()
    for train, test in Dataset.from_tensor_slices(X, Y).folds(5, stratify=Y):
        trainer.evaluate(
            trainer.fit(linear_model(), train, batch_size=8, verbose=0).model, test, batch_size=8, verbose=0
        )
    assert len(steps) == len({8, 66 % 8, 67 % 8}) + len({8, 17 % 8})


def test_maps_that_compute_or_pass_on_something_else_do_not_share_a_step():
    trainer, rows = (
        jf.Trainer(optax.sgd(0), optax.squared_error),
        Dataset.from_tensor_slices(X[:, 0], X[:, 1], X[:, 2]),
    )
    model = jf.Model(lambda w, x: w * x, np.float32(2))
    for function in [
        lambda a, b, c: (a, b),
        lambda a, b, c: (a, c),
        lambda a, b, c: (a + 1, c),
        lambda a, b, c: (a + 2, c),
    ]:
        x, y = function(*X.T[:3])
        logs = trainer.evaluate(model, rows.map(function), batch_size=83, verbose=0)
        assert logs["loss"] == pytest.approx(np.mean((2 * x - y) ** 2), rel=1e-5)
