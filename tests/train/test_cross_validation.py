"""The folds of a cross-validation share their compiled steps, and each still trains on its own rows."""

import jax
import numpy as np
import optax
import pytest

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import listed, on_host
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


def batches(rows, mean):
    return rows.map(lambda x, y: (x - mean, y)).batch(4, pad_remainder=True)


@pytest.mark.parametrize("lazy", [False, True], ids=["device", "host"])
def test_folds_of_unequal_sizes_compile_one_step_for_training_and_one_for_testing(steps, lazy):
    pairs = Dataset.from_tensor_slices(X, Y, lazy=lazy).folds(5, groups=GROUPS)
    assert len({-(-len(test) // 4) for _, test in pairs}) > 1
    trainer = classifier(optax.sgd(0.1))
    for (train, test), numbers in zip(pairs, on_host(83).folds(5, groups=GROUPS), strict=True):
        seen, held_out = map(listed, numbers)
        mean = X[seen].mean(0)
        run = trainer.fit(linear_model(), batches(train, mean), verbose=0)
        loss = trainer.evaluate(run.model, batches(test, mean), verbose=0)["loss"]
        assert_close(loss, numpy_losses(run.model.params, X[held_out] - mean, Y[held_out]).mean())
    unpadded = [(X[seen[at : at + 4]] - mean, Y[seen[at : at + 4]]) for at in range(0, len(seen), 4)]
    assert_close(run.model.params, plain_loop(optax.sgd(0.1), linear_model().params, unpadded)[0][-1])
    trainer.fit(run.model, batches(train.shuffle(), mean), validation_data=batches(test, mean), verbose=0)
    assert len(steps) == 2


@pytest.mark.slow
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
