import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf
from tests.train.cases import (
    assert_close,
    blobs,
    classifier,
    cross_entropy,
    linear,
    linear_model,
    numpy_losses,
    plain_loop,
)

X, Y = blobs(12)
WEIGHT = np.arange(12, dtype=np.float32) % 4
GAPPY = np.where((WEIGHT == 0)[:, None], np.float32([np.nan, 1, np.inf, 1]), X)
SGD = optax.sgd(0.1)
IDENTITY = jf.Model(lambda scale, x: scale * x, 1.0)


def by_row(model, batch, **_):
    x, y, weight = batch
    loss = jf.Weighted(cross_entropy(model(x), y), weight)
    return loss, model, {"first": jf.Weighted(x[:, 0], weight)}


def by_batch(model, batch, **_):
    x, y, weight = batch
    loss, first = (jnp.average(values, weights=weight) for values in (cross_entropy(model(x), y), x[:, 0]))
    return jf.Weighted(loss, weight.sum()), model, {"first": jf.Weighted(first, weight.sum())}


@pytest.mark.parametrize("objective", [by_row, by_batch])
def test_weighted_is_the_ratio_of_sums_over_a_batch_and_an_epoch(objective):
    trainer, model = jf.Trainer(SGD, objective=objective), linear_model()
    expected = {
        "loss": np.average(numpy_losses(model.params, X, Y), weights=WEIGHT),
        "first": np.average(X[:, 0], weights=WEIGHT),
    }
    assert trainer.evaluate(model, (X, Y, WEIGHT), batch_size=5, verbose=0) == pytest.approx(expected, 1e-5)
    gradient = jax.grad(lambda p: jnp.average(cross_entropy(linear(p, X), Y), weights=WEIGHT))(model.params)
    assert_close(jax.jit(trainer.gradients)(model, (X, Y, WEIGHT)), gradient)


def test_weighted_with_padded_rows_in_a_loop_and_in_a_metric():
    def step(state, batch, key):
        return state, {"first": jf.Weighted(batch.data[0][:, 0], batch.data[2] + 1)}

    data = jf.Dataset.from_tensor_slices(X, Y, WEIGHT).batch(5, pad_remainder=True)
    assert_close(jf.loop(step, (), data, verbose=0).history["first"], np.average(X[:, 0], weights=WEIGHT + 1))
    loss = jf.Trainer(SGD, objective=by_row).evaluate(linear_model(), data, verbose=0)["loss"]
    assert_close(loss, np.average(numpy_losses(linear_model().params, X, Y), weights=WEIGHT))
    mean = jf.metrics.Mean(jf.Weighted)
    state = mean.update(mean.init(), X[:, 0], WEIGHT, Y)
    assert_close(mean.result(state), np.average(X[:, 0], weights=WEIGHT * Y))


@pytest.mark.parametrize(
    "options",
    [
        {"objective": lambda model, batch, **_: ((batch[1], batch[1]), model, {})},
        {"objective": lambda model, batch, **_: ([batch[1], batch[1]], model, {})},
        {"objective": lambda model, batch, **_: (0.0, model, {"a": (batch[1], batch[1])})},
        {"loss": lambda outputs, y: (y, y)},
        {"loss": cross_entropy, "metrics": {"a": jf.metrics.Mean(lambda outputs, y: (y, y))}},
    ],
)
def test_a_pair_of_values_and_weights_names_weighted(options):
    with pytest.raises(jf.UsageError, match=r"jf\.Weighted"):
        jf.Trainer(SGD, **options).evaluate(linear_model(), (X, Y))


def graphs(name, sizes):
    batches = [{name: np.zeros((size, 2), "f4"), "y": np.full(4, n, "f4")} for n, size in enumerate(sizes)]
    return jf.Dataset.from_generator(lambda: batches)


@pytest.mark.parametrize("name", ["edges", "z"])
def test_the_weight_of_a_scalar_never_depends_on_a_key(name):
    trainer = jf.Trainer(SGD, objective=lambda model, batch, **_: (batch["y"].mean(), model, {}))
    assert trainer.evaluate(IDENTITY, graphs(name, [8, 8]), verbose=0) == {"loss": 0.5}
    with pytest.warns(UserWarning, match=r"\[4, 72\] rows.*Weighted"):
        assert trainer.evaluate(IDENTITY, graphs(name, [8, 72]), verbose=0) == {"loss": 0.5}
    with pytest.warns(UserWarning, match="Weighted"):
        run = jf.loop(
            lambda s, batch, key: (s, {"y": batch["y"].mean()}), (), graphs(name, [8, 72]), verbose=0
        )
    assert run.history == {"y": [0.5]}
    outputs = jf.Model(lambda _, batch: batch["y"], ()).predict(graphs(name, [8, 72]))
    assert outputs.tolist() == [0] * 4 + [1] * 4


def test_a_gap_in_a_row_of_weight_zero_does_not_reach_the_parameters():
    trainer, model, real = classifier(SGD), linear_model(), WEIGHT > 0
    expected = trainer.fit(model, (X, Y, WEIGHT), verbose=0).model
    assert_close(trainer.fit(model, (GAPPY, Y, WEIGHT), verbose=0).model, expected)
    assert_close(trainer.step(trainer.init(model), (GAPPY, Y, WEIGHT))[0].model, expected)
    (run,) = jf.sweep(lambda seed: (classifier(SGD), model), (GAPPY, Y, WEIGHT), seeds=[0], verbose=0)
    assert_close(run.model, expected)
    unweighted = jf.Trainer(SGD, objective=lambda m, b, **_: (cross_entropy(m(b[0]), b[1]), m, {}))
    for each in (trainer, unweighted):
        gradients = jax.jit(each.gradients)
        assert_close(gradients(model, jf.Masked((GAPPY, Y), real)), gradients(model, (X[real], Y[real])))
    assert np.isnan(trainer.fit(model, (GAPPY, Y, WEIGHT + 1), verbose=0).history["loss"][0])


def test_gaps_on_a_mesh_need_no_implicit_transfer():
    trainer, model = classifier(SGD), linear_model()
    data = jf.Dataset.from_tensor_slices(GAPPY, Y, WEIGHT).batch(4)
    expected = trainer.fit(model, (X, Y, WEIGHT), batch_size=4, shuffle=False, verbose=0).model
    with jax.transfer_guard("disallow"):
        run = trainer.fit(model, data, validation_data=data, mesh="auto", verbose=0)
    assert_close(run.model, expected)


def test_a_gap_that_cannot_be_filled_is_named():
    def by_where(model, batch, **_):
        return jnp.where(batch[2] > 0, cross_entropy(model(batch[0]), batch[1]), 0), model, {}

    def make(seed=0):
        return jf.Trainer(SGD, objective=by_row), linear_model()

    data, trainer = (GAPPY, Y, WEIGHT), jf.Trainer(SGD, objective=by_where)
    for call in (
        lambda: make()[0].fit(linear_model(), data, batch_size=4, epochs=2, verbose=0),
        lambda: jf.sweep(make, data, seeds=[0, 1], batch_size=4, verbose=0),
        lambda: trainer.fit(linear_model(), data, verbose=0),
        lambda: trainer.step(trainer.init(linear_model()), data),
    ):
        with pytest.warns(UserWarning, match=r"NaN in params\['[wb]'\].*weight 0") as caught:
            call()
        assert len(caught) == 1


def test_a_loss_may_mask_labels_itself():
    def masked(outputs, y):
        return jnp.where(y < 0, 0, cross_entropy(outputs, jnp.maximum(y, 0)))

    y, model, metrics = np.where(WEIGHT == 0, -100, Y), linear_model(), {"accuracy": jf.metrics.Accuracy()}
    with pytest.raises(jf.DataError, match=r"-100.*check_labels=False"):
        jf.Trainer(SGD, masked).fit(model, (X, y))
    run = jf.Trainer(SGD, masked, metrics, check_labels=False).fit(model, (X, y), verbose=0)
    trail, losses = plain_loop(SGD, model.params, [(X, y)], lambda p, x, y: masked(linear(p, x), y).mean())
    accuracy = (np.asarray(model(X)).argmax(-1) == y)[y >= 0].mean()
    assert_close((run.model.params, run.history), (trail[0], {"loss": losses, "accuracy": [accuracy]}))
    trainer = jf.Trainer(SGD, lambda outputs, y: jf.Weighted(masked(outputs, y), y >= 0))
    expected = numpy_losses(model.params, X, Y)[y >= 0].mean()
    assert_close(trainer.evaluate(model, (X, y), batch_size=5, verbose=0)["loss"], expected)


def test_with_x64_losses_and_metrics_are_float64():
    metrics = {
        "rmse": jf.metrics.RootMeanSquaredError(),
        "mae": jf.metrics.MeanAbsoluteError(),
        "r2": jf.metrics.R2Score(),
        "mean": jf.metrics.Mean(optax.squared_error),
    }
    rng = np.random.default_rng(0)
    y, error, weight = 1e-25 * rng.normal(size=9), 1e-25 * rng.normal(size=9), 1e-60 * rng.uniform(size=9)
    square = np.average(error**2, weights=weight)
    r2 = 1 - square / np.average((y - np.average(y, weights=weight)) ** 2, weights=weight)
    mae = np.average(abs(error), weights=weight)
    expected = {"loss": square, "rmse": square**0.5, "mae": mae, "r2": r2, "mean": square}
    with jax.enable_x64():
        trainer = jf.Trainer(SGD, optax.squared_error, metrics)
        figures = trainer.evaluate(IDENTITY, (y + error, y, weight), batch_size=4, verbose=0)
        counted = jf.metrics.Accuracy()
        state = counted.update(counted.init(), y, error > 0, weight)
        assert counted.result(state) == pytest.approx(
            np.average((y > 0) == (error > 0), weights=weight), 1e-12
        )
        run = jf.loop(lambda s, batch, key: (s, {"a": batch**2}), (), error, batch_size=4, verbose=0)
    assert figures == pytest.approx(expected, rel=1e-12, abs=0)
    assert run.history["a"] == pytest.approx([np.mean(error**2)], rel=1e-12, abs=0)
