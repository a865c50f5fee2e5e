import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jaxflow as jf
from tests.train.cases import assert_close, blobs, cross_entropy, linear, linear_model, numpy_losses

X, Y = blobs(20)
BATCHES = jf.Dataset.from_tensor_slices(X, Y).batch(4)
MODEL = linear_model()


def loss(params, batch):
    return cross_entropy(linear(params, batch[0]), batch[1]).mean()


def by_hand(optimizer, params=MODEL.params, at=lambda params: params, extra=lambda value, batch: {}):
    @jax.jit
    def step(params, state, batch):
        value, gradients = jax.value_and_grad(loss)(at(params), batch)
        updates, state = optimizer.update(gradients, state, params, **extra(value, batch))
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for batch in BATCHES:
        params, state = step(params, state, batch)
    return params, state


def fit(optimizer, scale=1.0, **options):
    trainer = jf.Trainer(optimizer, cross_entropy)
    state = trainer.init(MODEL).replace(lr_scale=np.float32(scale))
    return trainer.fit(state, BATCHES, validation_data=BATCHES, verbose=0, **options)


@pytest.mark.parametrize("optimizer", [optax.sgd(0.5), optax.lbfgs()], ids=["sgd", "lbfgs"])
def test_complex_parameters_descend(optimizer):
    x, model = np.linspace(-1, 1, 16, dtype="f4"), jf.Model(lambda p, x: x * p, jnp.complex64(0))
    metrics = {"rmse": jf.metrics.RootMeanSquaredError()}
    trainer = jf.Trainer(optimizer, lambda outputs, y: abs(outputs - y) ** 2, metrics)
    run = trainer.fit(model, (x, 2j * x), epochs=30, verbose=0)
    assert complex(run.model.params) == pytest.approx(2j, abs=1e-3)
    assert run.history["rmse"][0] == pytest.approx(2 * np.mean(x**2) ** 0.5)
    assert complex(trainer.gradients(model, (x, 2j * x))) == pytest.approx(-4j * np.mean(x**2))
    with pytest.raises(jf.DataError, match="complex"):
        jf.Trainer(optimizer, lambda outputs, y: (outputs - y) ** 2).evaluate(model, (x, 2j * x))


def test_schedule_free_is_scored_and_kept_at_its_average(tmp_path):
    optimizer = optax.chain(optax.clip(10.0), contrib.schedule_free_adamw(0.3))
    params, state = by_hand(optimizer)
    expected = contrib.schedule_free_eval_params(state[1], params)
    run = fit(optimizer, checkpoint=tmp_path)
    assert_close((run.state.model.params, run.model.params), (params, expected))
    assert_close(jf.Checkpoint(tmp_path).load(MODEL).params, expected)
    assert_close(run.history["val_loss"], numpy_losses(expected, X, Y).mean())
    assert_close(fit(optimizer, scale=0).model, MODEL)


def test_schedule_free_for_some_parameters():
    optimizer = optax.partition(
        {"w": contrib.schedule_free_sgd(0.3), "b": optax.sgd(0.1)}, {"w": "w", "b": "b"}
    )
    params, state = by_hand(optimizer)
    z = state.inner_states["w"].inner_state.z["w"]
    assert_close(fit(optimizer).model.params, {"w": (params["w"] - 0.1 * z) / 0.9, "b": params["b"]})


@pytest.mark.parametrize("scale", [1.0, 0.25])
def test_lookahead_is_scored_at_its_slow_weights(scale):
    start = optax.LookaheadParams.init_synced(MODEL.params)
    params, _ = by_hand(optax.lookahead(optax.adamw(0.1 * scale), 2, 0.5), start, lambda both: both.fast)
    run = fit(optax.lookahead(optax.adamw(0.1), 2, 0.5), scale)
    assert_close((run.state.model.params, run.model.params), (params.fast, params.slow))


def test_multi_steps_passes_the_loss_on():
    optimizer = optax.MultiSteps(optax.chain(optax.adam(0.1), contrib.reduce_on_plateau(patience=1)), 2)
    params, state = by_hand(optimizer, extra=lambda value, batch: {"value": value})
    run = fit(optimizer)
    assert_close((run.model.params, run.state.opt_state), (params, state))


def test_sam_gets_its_gradient_function():
    optimizer = contrib.sam(optax.sgd(0.1), optax.sgd(0.5), opaque_mode=True)
    params, _ = by_hand(optimizer, extra=lambda _, batch: {"grad_fn": lambda p, _: jax.grad(loss)(p, batch)})
    assert_close(fit(optimizer).model.params, params)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.chain(optax.clip(1.0), optax.lookahead(optax.sgd(0.1), 2, 0.5)), "outermost"),
        (optax.lookahead(contrib.schedule_free_sgd(0.1), 2, 0.5), "both average"),
        (optax.chain(optax.MultiSteps(contrib.reduce_on_plateau(), 2)), "MultiSteps outermost"),
        (optax.flatten(contrib.schedule_free_sgd(0.1)), "inside schedule_free"),
        (contrib.sam(optax.sgd(0.1), optax.sgd(0.1)), "opaque_mode"),
        (contrib.dpsgd(0.1, 1.0, 1.0, key=0), "each example"),
        (contrib.sophia(0.1), r"jf\.loop"),
    ],
)
def test_what_cannot_work_is_refused(optimizer, message):
    with pytest.raises(jf.UsageError, match=message):
        fit(optimizer)
