import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState

import jaxflow as jf
from tests.train.cases import assert_close

KEY = jax.random.key(0)
X = (np.random.default_rng(0).normal(size=(64, 4)) + 3).astype("f4")
Y = (X[:, 0] > 3).astype("i4")


@pytest.fixture(autouse=True)
def allow_rank_promotion():
    # The layers of both libraries broadcast across ranks.
    with jax.numpy_rank_promotion("allow"):
        yield


def import_nnx():
    # NNX uses JAX's private modules, so a new JAX can break its import.
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@functools.cache
def nnx_class():
    nnx = import_nnx()

    class NNXNet(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
            self.first = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
            self.second = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
            self.second.kernel = self.first.kernel
            self.drop = nnx.Dropout(0.2, rngs=rngs)

        def __call__(self, x):
            self.seen = nnx.Intermediate(x)
            return self.drop(self.second(self.first(self.norm(x))))

    return NNXNet


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        dense = linen.Dense(4, use_bias=False)
        x = dense(dense(linen.BatchNorm(not train, momentum=0.5)(x)))
        return linen.Dropout(0.2, deterministic=not train)(x)


class EquinoxNet(eqx.Module):
    norm: eqx.nn.BatchNorm
    pair: eqx.nn.Shared
    drop: eqx.nn.Dropout
    order: jax.Array

    def __init__(self, key):
        self.norm = eqx.nn.BatchNorm(4, "rows", momentum=0.5, mode="batch")
        pair = tuple(eqx.nn.Linear(4, 4, use_bias=False, key=k) for k in jax.random.split(key))
        self.pair = eqx.nn.Shared(pair, second_weight, first_weight)
        self.drop = eqx.nn.Dropout(0.2)
        self.order = jnp.arange(4)

    def __call__(self, x, state, *, key=None):
        first, second = self.pair()
        x, state = self.norm(x, state)
        return self.drop(second(first(x))[self.order], key=key), state


def first_weight(pair):
    return pair[0].weight


def second_weight(pair):
    return pair[1].weight


def from_nnx():
    return jf.Model.from_flax(nnx_class()(import_nnx().Rngs(0)))


def from_linen():
    return jf.Model.from_flax(LinenNet(), jax.jit(LinenNet().init)(KEY, X))


def from_equinox():
    return jf.Model.from_equinox(*eqx.nn.make_with_state(EquinoxNet)(KEY))


def run_nnx(module):
    assert module.first.kernel is module.second.kernel
    module.eval()
    return module(X)


def run_linen(variables):
    return LinenNet().apply(variables, X)


def run_equinox(pair):
    module, state = pair
    return jax.vmap(eqx.nn.inference_mode(module), (0, None), (0, None))(X, state)[0]


LIBRARIES = pytest.mark.parametrize(
    ("make", "run"), [(from_nnx, run_nnx), (from_linen, run_linen), (from_equinox, run_equinox)]
)


@jax.jit
def train_call(model, key):
    return model.apply(X, key=key, training=True)


@LIBRARIES
def test_modes_keys_and_statistics(make, run):
    model = make()
    assert sum(leaf.size for leaf in jax.tree.leaves(model.params)) == 4 + 4 + 16  # one shared kernel
    outputs, trained = train_call(model, KEY)
    dropped = np.asarray(outputs == 0)
    assert 0.1 < dropped.mean() < 0.3
    assert len(np.unique(dropped, axis=0)) > 4
    np.testing.assert_array_equal(train_call(model, KEY)[0], outputs)
    assert (dropped != (train_call(model, jax.random.key(1))[0] == 0)).any()
    assert any(np.allclose(leaf, X.mean(0) / 2, atol=1e-5) for leaf in jax.tree.leaves(trained.state))
    inferred, same = jax.jit(jf.Model.apply)(trained, X)
    assert (inferred != 0).all()
    assert jax.tree.all(jax.tree.map(np.array_equal, same, trained))
    np.testing.assert_allclose(run(trained.unwrap()), inferred, atol=1e-5)


@pytest.mark.slow
@LIBRARIES
def test_fit_trains_and_leaves_the_original(make, run):
    model = make()
    before = model.predict(X)
    loss = optax.softmax_cross_entropy_with_integer_labels
    trainer = jf.Trainer(optax.adam(0.05), loss, {"accuracy": jf.metrics.Accuracy()})
    trained = trainer.fit(model, (X, Y), epochs=30, verbose=0).model
    assert (np.argmax(run(trained.unwrap()), 1) == Y).mean() > 0.9
    np.testing.assert_array_equal(model.predict(X), before)


@pytest.mark.parametrize(
    "make", [from_nnx, from_linen, lambda: jf.Model.from_equinox(eqx.nn.MLP(4, 2, 8, 1, key=KEY))]
)
def test_models_built_alike_share_compiled_programs(make):
    assert jax.tree.structure(make()) == jax.tree.structure(make())


def test_an_nnx_module_is_not_shared_with_its_model():
    nnx = import_nnx()
    module = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    model = jf.Model.from_flax(module)
    before = model(X)
    module.kernel[...] = jnp.zeros((4, 2))
    model.unwrap().kernel[...] = jnp.zeros((4, 2))
    np.testing.assert_array_equal(model(X), before)


def test_call_adapts_an_nnx_signature():
    nnx = import_nnx()
    module = nnx.LinearGeneral(2, 3, rngs=nnx.Rngs(0))
    model = jf.Model.from_flax(module, call=lambda m, x, *, key, training: m(x[:, :2]))
    np.testing.assert_allclose(model(X), module(X[:, :2]))


def test_call_adapts_a_signature():
    def halves(module, x, *, key, training):
        return module(x[:, :2], x[:, 2:])

    class Pair(linen.Module):
        @linen.compact
        def __call__(self, a, b):
            return linen.Dense(1)(a * b)

    variables = Pair().init(KEY, X[:, :2], X[:, 2:])
    expected = Pair().apply(variables, X[:, :2], X[:, 2:])
    np.testing.assert_allclose(jf.Model.from_flax(Pair(), variables, call=halves)(X), expected)

    def mapped(module, x, *, state, key, training):
        return jax.vmap(module, (0, None), (0, None), axis_name="rows")(x, state)

    pair = eqx.nn.make_with_state(EquinoxNet)(KEY)
    np.testing.assert_allclose(jf.Model.from_equinox(*pair, call=mapped)(X), run_equinox(pair))


def test_equinox_without_state():
    module = eqx.nn.MLP(4, 2, 8, 1, key=KEY)
    model = jf.Model.from_equinox(module)
    np.testing.assert_allclose(model.predict(X), jax.vmap(module)(X), atol=1e-6)
    assert eqx.tree_equal(model.unwrap(), module)


def test_linen_mode_as_an_attribute():
    class Net(linen.Module):
        train: bool

        @linen.compact
        def __call__(self, x):
            return linen.Dropout(0.5, deterministic=not self.train)(linen.Dense(4)(x))

    model = jf.Model.from_flax(Net(True), Net(False).init(KEY, X))
    assert (model(X) != 0).all()
    assert (train_call(model, KEY)[0] == 0).any()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: jf.Model.from_flax(LinenNet()), "module.init"),
        (lambda: jf.Model.from_flax(nnx_class()), "NNX or Linen"),
        (lambda: jf.Model.from_flax(import_nnx().Dropout(0.1), {}), "its own variables"),
        (lambda: jf.Model.from_equinox(EquinoxNet(KEY)), "make_with_state"),
        (lambda: jf.Model.from_equinox(LinenNet()), "takes a module"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(jf.UsageError, match=message):
        misuse()


def test_linen_modules_that_infer_their_mode():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(use_running_average=not self.is_mutable_collection("batch_stats"))(x)
            return linen.Dropout(0.5, deterministic=not self.has_rng("dropout"))(x)

    variables = Net().init(KEY, X)
    model = jf.Model.from_flax(Net(), variables)
    np.testing.assert_allclose(model.predict(X), Net().apply(variables, X), atol=1e-6)
    outputs, trained = train_call(model, KEY)
    assert (outputs == 0).any()
    np.testing.assert_allclose(trained.state["batch_stats"]["BatchNorm_0"]["mean"], X.mean(0) / 100, 1e-4)


def test_linen_inference_gets_the_streams_and_collections_that_it_demands():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            self.variable("counts", "calls", jnp.zeros, ()).value += 1
            x = linen.BatchNorm(use_running_average=not self.is_mutable_collection("batch_stats"))(x)
            return x, jax.random.normal(self.make_rng("noise"), x.shape)

    outputs, noise = jf.Model.from_flax(Net(), Net().init(KEY, X))(X)
    np.testing.assert_allclose(outputs, X, 1e-4)
    assert 0.8 < noise.std() < 1.2
    stuck = linen.Sequential([linen.BatchNorm(use_running_average=False)])
    with pytest.warns(UserWarning, match="each batch's statistics"):
        jf.Model.from_flax(stuck, stuck.init(KEY, X))(X)


@pytest.mark.parametrize("as_params", [False, True])
def test_float8_scales_are_overwritten_with_their_gradient(as_params):
    module = linen.Dense(4, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    variables = module.init(KEY, X)
    model = jf.Model(module.apply, variables) if as_params else jf.Model.from_flax(module, variables)
    run = jf.Trainer(optax.sgd(0.01), optax.squared_error).fit(model, (X, X), shuffle=False, verbose=0)
    state = TrainState.create(apply_fn=None, params=variables, tx=optax.sgd(0.01))
    gradient = jax.jit(
        jax.grad(lambda variables, x: optax.squared_error(module.apply(variables, x), x).mean())
    )
    for x in (X[:32], X[32:]):
        state = state.apply_gradients(grads=gradient(state.params, x))
    assert_close(run.model.params if as_params else run.model.unwrap(), state.params)
