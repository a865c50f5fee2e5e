"""A variable that changes after a step was compiled gives an error or the new answer, never a stale one."""

import types

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import jaxflow as jf

X, Y = np.ones(4, np.float32), np.zeros(4, np.float32)
MODEL, STILL = jf.Model(lambda w, x: w * x, 1.0), optax.sgd(0.0)
SCALE = 1.0


def scaled_loss(outputs, targets):
    return SCALE * (outputs - targets) ** 2


@pytest.fixture
def change(monkeypatch):
    return lambda: monkeypatch.setitem(globals(), "SCALE", 10.0)


def from_linen():
    class Inner(linen.Module):
        def __call__(self, x):
            return SCALE * x

    return jf.Model.from_flax(linen.Sequential([Inner()]), {"params": {}})


def from_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Inner(nnx.Module):
        def __call__(self, x):
            return SCALE * x

    return jf.Model.from_flax(nnx.Sequential(Inner()))


def from_equinox():
    class Inner(eqx.Module):
        def __call__(self, x, *, key=None):
            return SCALE * x

    return jf.Model.from_equinox(eqx.nn.Sequential([Inner()]))


@pytest.mark.parametrize(
    "options",
    [
        {"loss": scaled_loss},
        {"objective": lambda model, batch, **_: (scaled_loss(model(batch[0]), batch[1]), model, {})},
        {"loss": optax.squared_error, "metrics": {"scaled": jf.metrics.Mean(scaled_loss)}},
    ],
)
def test_a_trainer_names_the_variable(options, change):
    trainer = jf.Trainer(STILL, **options)
    assert set(trainer.evaluate(MODEL, (X, Y), batch_size=4, verbose=0).values()) == {1}
    trainer.fit(MODEL, (X, Y), batch_size=4, verbose=0)
    change()
    for call in (trainer.evaluate, trainer.fit):
        for batch_size in (4, 3):
            with pytest.raises(jf.TraceError, match="`SCALE`"):
                call(MODEL, (X, Y), batch_size=batch_size)
    assert 10 in jf.Trainer(STILL, **options).evaluate(MODEL, (X, Y), verbose=0).values()


@pytest.mark.parametrize(
    "make", [lambda: jf.Model(lambda _, x: SCALE * x, ()), from_linen, from_nnx, from_equinox]
)
def test_a_model_that_reads_it(make, change):
    trainer, model = jf.Trainer(STILL, optax.squared_error), make()
    assert (trainer.evaluate(model, (X, Y), verbose=0)["loss"], model.predict(X)[0]) == (1, 1)
    change()
    assert model.predict(X)[0] == 10
    with pytest.raises(jf.TraceError, match="`SCALE`"):
        trainer.evaluate(model, (X, Y))


def test_a_schedule_and_an_array_changed_in_place():
    rates = np.zeros(2, np.float32)
    trainer = jf.Trainer(optax.MultiSteps(optax.adam(lambda step: jnp.sum(rates)), 1), optax.squared_error)
    trainer.fit(MODEL, (X, Y), verbose=0)
    rates += 1
    with pytest.raises(jf.TraceError, match="`rates`"):
        trainer.fit(MODEL, (X, Y))


def test_a_change_during_a_run():
    settings = types.SimpleNamespace(scale=1.0)

    class Anneal(jf.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            settings.scale /= 2

    def step(state, batch, key):
        return state, {"scaled": settings.scale * batch}

    for options in ({"callbacks": [Anneal()]}, {"validate": lambda _: Anneal().on_epoch_end(0, {}) or {}}):
        with pytest.raises(jf.TraceError, match=r"`settings\.scale`"):
            jf.loop(step, (), X, epochs=2, verbose=0, **options)
    assert jf.loop(step, (), X, verbose=0).history == {"scaled": [0.25]}


def test_a_sweep_sees_the_new_value(change):
    trainer = jf.Trainer(STILL, scaled_loss)

    def loss():
        return jf.sweep(lambda seed: (trainer, MODEL), (X, Y), seeds=[0], verbose=0)[0].history["loss"]

    assert loss() == [1]
    change()
    assert loss() == [10]


def test_changes_that_do_no_harm():
    traces, inner = [0], MODEL

    def counting(outputs, targets):
        traces[0] += 1
        return (outputs - targets) ** 2

    model = jf.Model(lambda params, x: inner.replace(params=params)(x), 1.0)
    trainer = jf.Trainer(optax.sgd(0.25), counting)
    for _ in range(2):
        run = trainer.fit(model, (X, Y), verbose=0)
    assert traces == [1]
    inner = inner.replace(params=run.model.params)
    assert trainer.fit(run.model, (X, Y), verbose=0).history == {"loss": [0.25]}
