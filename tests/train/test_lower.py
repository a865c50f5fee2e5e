"""`Trainer.lower` gives the program that `fit` runs."""

import re
from importlib.metadata import entry_points

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxflow as jf
from tests.train.cases import CrashAt, blobs, classifier, linear, linear_model, noisy_model, shuffled


def mesh():
    return Mesh(np.array(jax.devices()), ("data",))


def split_model(over=None, **memory):
    model = linear_model()
    split = jax.device_put(model.params["w"], NamedSharding(over or mesh(), PartitionSpec("data"), **memory))
    return model.replace(params=model.params | {"w": split})


def shapes(model):
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if x.committed else None), model
    )


def from_host():
    return shuffled(64).host_map(lambda x, y: (x, y)).map(lambda x, y: (2 * x, y))


CASES = {
    "plain": lambda: (classifier(), noisy_model(), shuffled(64), {}),
    "arrays": lambda: (classifier(), linear_model(), blobs(64), {"batch_size": 8, "class_weight": {0: 2.0}}),
    "hooks": lambda: (classifier(), linear_model(), shuffled(64), {"callbacks": [CrashAt(99)]}),
    "halting": lambda: (
        classifier(),
        linear_model(),
        shuffled(64),
        {"callbacks": [jf.callbacks.TerminateOnNaN()]},
    ),
    "mesh": lambda: (classifier(), noisy_model(), shuffled(64), {"mesh": "auto", "steps_per_execution": 4}),
    "host": lambda: (classifier(), linear_model(), from_host(), {"mesh": mesh()}),
    "split": lambda: (classifier(ema=0.9), split_model(), shuffled(64), {}),
    "factored": lambda: (classifier(optax.adafactor(0.1)), split_model(), shuffled(64), {}),
    "flattened": lambda: (classifier(optax.flatten(optax.adam(0.1))), split_model(), shuffled(64), {}),
    "explicit": lambda: (classifier(), split_model(jax.make_mesh((4,), ("data",))), shuffled(64), {}),
    "offloaded": lambda: (classifier(), split_model(memory_kind="pinned_host"), shuffled(64), {}),
    "device": lambda: (classifier(), jax.device_put(linear_model(), jax.devices()[1]), shuffled(64), {}),
}


def optimised(executable):
    """A program's operations, without their places in the source and their numbers."""
    lines = (line for line in executable.hlo_modules()[0].to_string().splitlines() if " = " in line)
    return [
        re.sub(r"%[\w.-]+|, metadata=\{.*?\}|, sharding=\{.*?\}|, frontend_attributes=.*", "", line)
        for line in lines
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_it_is_the_program_of_fit(case):
    def programs():
        executables = jax.devices()[0].client.live_executables()
        return [each for each in executables if each.hlo_modules()[0].name == "jit__run"]

    trainer, model, data, options = CASES[case]()
    others = programs()
    trainer.fit(model, data, verbose=0, **options)
    (ran,) = (each for each in programs() if each not in others)
    trainer, model, data, options = CASES[case]()
    compiled = trainer.lower(shapes(model), data, **options).compile()
    assert optimised(compiled.runtime_executable()) == optimised(ran)


def test_a_model_is_never_made():
    def make():
        return jf.Model(lambda w, x: x @ w[:4, :3], jnp.zeros((2**20, 2**20)))

    trainer = classifier()
    texts = [
        trainer.lower(given, blobs()).as_text()
        for given in (make, jax.eval_shape(make), jax.eval_shape(lambda: trainer.init(make())))
    ]
    assert [text.count("tensor<1048576x1048576xf32> {tf.aliasing_output") for text in texts] == [3] * 3


def test_shapes_traced_over_explicit_axes_stay_split():
    explicit = jax.make_mesh((4,), ("data",))

    def make():
        return jf.Model(
            linear, {"w": jnp.zeros((4, 3), out_sharding=PartitionSpec("data")), "b": jnp.zeros(3)}
        )

    def split_arguments(model, **options):
        return len(
            re.findall(
                r'%arg\d+: tensor<4x3xf32> {[^%]*"data"',
                classifier().lower(model, blobs(), **options).as_text(),
            )
        )

    with jax.set_mesh(explicit):
        traced = jax.eval_shape(make)
        assert split_arguments(make) == 3
    assert split_arguments(traced, mesh=explicit) == 3
    with pytest.raises(jf.ArgumentError, match="Give mesh="):
        split_arguments(traced)


def test_python_numbers_may_be_parameters():
    trainer, x = jf.Trainer(optax.sgd(0.1), optax.squared_error), np.ones(8)
    state, _ = trainer.lower(jf.Model(jnp.multiply, 1.0), (x, x)).out_info
    assert state.model.params.dtype == np.float32


def test_a_generator_loses_nothing():
    batches = iter([blobs(8, seed) for seed in range(3)])
    trainer, data = classifier(), jf.Dataset.from_generator(lambda: batches)
    trainer.lower(linear_model(), data)
    assert trainer.fit(linear_model(), data, verbose=0).state.step == 3


@pytest.mark.parametrize(
    "model, data, message",
    [
        (linear, blobs(), "function of no arguments"),
        (lambda: {"w": 1.0}, blobs(), "takes a jf.Model, not dict"),
        ("model.jf", blobs(), "makes one, not str"),
        (split_model, blobs(), "splits arrays over a mesh"),
        (linear_model, blobs(0), "dataset is empty"),
        (linear_model, jf.Dataset.from_tensor_slices(blobs()), "one example, not a batch"),
    ],
)
def test_mistakes_are_named(model, data, message):
    with pytest.raises(jf.Error, match=message):
        classifier().lower(model, data)


def test_absent_gpus_says_what_it_needs():
    with pytest.raises(jf.ArgumentError, match="at least 1"):
        jf.testing.absent_gpus(0)
    if any("cuda" in plugin.name for plugin in entry_points(group="jax_plugins")):
        pytest.skip("the CUDA plugin is installed")
    with pytest.raises(jf.UsageError, match=re.escape('pip install "jax[cuda13]')):
        jf.testing.absent_gpus(8)
