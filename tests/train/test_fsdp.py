"""`jf.fsdp`: the losses of one device, with a share of the state on each."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxflow as jf
from tests.train.cases import assert_close, assert_same_bits, classifier

WIDTH = 128
X = np.random.default_rng(0).normal(size=(32, WIDTH)).astype(np.float32)
DATA = jf.Dataset.from_tensor_slices(X, X[:, :3].argmax(-1)).batch(16)


def two_layers(params, x):
    return jnp.tanh(x @ params["in"] + params["bias"][None]) @ params["out"]


def plain():
    first, second = jax.random.normal(jax.random.key(0), (2, WIDTH, WIDTH)) / 10
    return jf.Model(two_layers, {"in": first, "bias": jnp.zeros(WIDTH), "out": second})


def with_numpy():
    return jf.models.mlp([WIDTH, WIDTH, WIDTH])


def linen():
    module = pytest.importorskip("flax.linen").Dense(WIDTH, use_bias=False)
    return jf.Model.from_flax(module, module.init(jax.random.key(0), X))


def nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    return jf.Model.from_flax(
        nnx.Sequential(nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
    )


def equinox():
    linear = pytest.importorskip("equinox").nn.Linear(WIDTH, WIDTH, key=jax.random.key(0))
    return jf.Model.from_equinox(linear)


def share(tree):
    """The part of `tree` that one device holds."""
    leaves = jax.tree.leaves(tree)
    return sum(np.prod(x.sharding.shard_shape(x.shape)) for x in leaves) / sum(x.size for x in leaves)


@pytest.mark.parametrize(
    "make",
    [with_numpy, *(pytest.param(make, marks=pytest.mark.slow) for make in (plain, linen, nnx, equinox))],
)
def test_the_losses_are_those_of_one_device(make):
    trainer, whole, split = classifier(optax.adam(1e-3), ema=0.9), make(), jf.fsdp(make)
    assert_close(split, whole, 1e-6)
    run, alone = trainer.fit(split, DATA, mesh="auto", verbose=0), trainer.fit(whole, DATA, verbose=0)
    assert_close(run.history, alone.history)
    assert_close(run.model, alone.model, 1e-4)
    assert max(map(share, [split, run.state.model, run.state.opt_state, run.state.ema])) < 0.27


def test_a_model_is_split_along_its_longest_axis_that_divides():
    shapes = {"tall": (4098, 8), "wide": (8, 4096), "stack": (64, 64, 64), "small": (64, 8), "odd": (65, 65)}
    params = {
        name: np.arange(np.prod(shape), dtype=np.float32).reshape(shape) for name, shape in shapes.items()
    }
    model = jf.fsdp(jf.Model(two_layers, params | {"number": 0.5}))
    found = {name: model.params[name].addressable_shards[0].data.shape for name in shapes}
    assert found == shapes | {"tall": (4098, 2), "wide": (8, 1024), "stack": (64, 64, 16)}
    assert_same_bits({name: model.params[name] for name in shapes}, params)
    assert share(jf.fsdp(model, min_size=0).params["small"]) == 0.25
    with pytest.warns(UserWarning, match=r"no axis of model.params \(1025, 1025\) is a multiple of 4"):
        jf.fsdp(jf.Model(two_layers, np.zeros((1025, 1025), np.float32)))


def test_all_axes_of_a_mesh_are_used_and_a_chosen_split_is_kept():
    mesh, model = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model")), with_numpy()
    first, last = model.params
    kernel = jax.device_put(first["kernel"], NamedSharding(mesh, PartitionSpec("model")))
    first, last = jf.fsdp(model.replace(params=[first | {"kernel": kernel}, last])).params
    assert first["kernel"].sharding == kernel.sharding and last["kernel"].sharding.mesh == mesh
    assert share(last["kernel"]) == 0.25


def test_inside_set_mesh_the_model_is_on_that_mesh():
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("rows",), devices=jax.devices()[:2])):
        model = jf.fsdp(with_numpy)
        assert model.params[0]["kernel"].sharding.mesh == mesh
        assert share(classifier().fit(model, DATA, verbose=0).state) < 0.52


@pytest.mark.parametrize("make", [plain, with_numpy])
def test_the_program_that_makes_the_model_holds_no_array_whole(make, monkeypatch):
    texts, jit = [], jax.jit

    def watched(function, **options):
        def call(*given):
            texts.append(jit(function, **options).lower(*given).compile().as_text())
            return jit(function, **options)(*given)

        return call if "out_shardings" in options else jit(function, **options)

    monkeypatch.setattr(jax, "jit", watched)
    jf.fsdp(make)
    assert f"{WIDTH},{WIDTH // 4}]" in texts[0] and f"{WIDTH},{WIDTH}]" not in texts[0]


def test_lower_takes_it_as_shapes_or_inside_its_function():
    trainer, mesh = classifier(), Mesh(np.array(jax.devices()[:2]), ("data",))
    ways = jf.fsdp(jax.eval_shape(plain), mesh), lambda: jf.fsdp(plain), lambda: jf.fsdp(plain())
    expected = trainer.lower(ways[0], DATA).as_text()
    assert share(ways[0]) < 0.51
    for model in ways[1:]:
        assert trainer.lower(model, DATA, mesh=mesh).as_text() == expected


def test_mistakes():
    with pytest.raises(jf.UsageError, match="function of no arguments"):
        jf.fsdp(lambda key: plain())
    with pytest.raises(jf.UsageError, match=r"must return a jf\.Model, not dict"):
        jf.fsdp(lambda: {"w": jnp.zeros(3)})
    with pytest.raises(jf.ArgumentError, match="mesh must be"):
        jf.fsdp(plain, 4)
    with pytest.raises(jf.UsageError, match="cannot run under jit"):
        jax.jit(jf.fsdp)(with_numpy())
