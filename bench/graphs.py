"""Frozen InceptionV3, MobileNetV2 and ResNet50, with random weights, on one image at a time."""

import functools
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bench.graph_networks import NETWORKS
from bench.work import Contender, Pass, Work, within

SIDES = {"InceptionV3": 299, "MobileNetV2": 224, "ResNet50": 224}


def freeze(name: str, folder: Path, scale: float) -> None:
    """Write the graph, whose input is `images` and whose output is `Identity`, its weights, and its logits."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import keras
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    rng, weights = np.random.default_rng(0), {}
    for layer in model.layers:
        for variable in layer.weights:
            shape = tuple(variable.shape)
            # Keras's own initial weights shrink the signal to nothing, and then any result would match.
            if len(shape) > 1:
                fan_in = np.prod(shape[: -2 if isinstance(layer, keras.layers.DepthwiseConv2D) else -1])
                value = rng.standard_normal(shape, np.float32) * np.sqrt(1.5 / fan_in)
            else:
                value = rng.uniform(-0.1, 0.1, shape) + (variable.name in ("gamma", "moving_variance"))
            weights[f"{layer.name}/{variable.name}"] = value = value.astype(np.float32)
            variable.assign(value)
    spec = tf.TensorSpec([None, SIDES[name], SIDES[name], 3], name="images")
    function = tf.function(lambda images: model(images), autograph=False).get_concrete_function(spec)
    graph = convert_variables_to_constants_v2(function).graph.as_graph_def()
    (folder / "graph.pb").write_bytes(graph.SerializeToString())
    np.savez(folder / "weights.npz", **weights)
    image = rng.uniform(-1, 1, (1, SIDES[name], SIDES[name], 3)).astype(np.float32)
    np.save(folder / "image.npy", image)
    np.save(folder / "logits.npy", function(tf.constant(image)))


def open_session(path: Path) -> Any:
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
    return tf.compat.v1.Session(graph=graph)


def tensorflow_session(folder: Path) -> Pass:
    session, image = open_session(folder / "graph.pb"), np.load(folder / "image.npy")
    return lambda _: session.run("Identity:0", {"images:0": image})


def jaxflow_graph(folder: Path) -> Pass:
    import jaxflow as jf

    graph, image = jf.load_graphdef(folder / "graph.pb"), np.load(folder / "image.npy")
    return lambda _: graph.run({"images": image}, "Identity")


def direct_jax(name: str, folder: Path) -> Pass:
    weights, network = jax.device_put(dict(np.load(folder / "weights.npz"))), jax.jit(NETWORKS[name])
    image = np.load(folder / "image.npy")
    return lambda _: network(weights, image)


def check_logits(folder: Path, results: list[Any]) -> None:
    expected = np.load(folder / "logits.npy")
    # Accelerators multiply at a lower precision by default.
    tolerance = 1e-3 if jax.default_backend() == "cpu" else 0.1
    np.testing.assert_allclose(results[-1], expected, atol=tolerance * expected.std())


WORKS = {
    name.lower(): Work(
        f"Frozen {name}",
        "images",
        functools.partial(freeze, name),
        Path,
        lambda _: 1,
        check_logits,
        {
            "jaxflow": Contender(jaxflow_graph, ("jaxflow",)),
            "JAX, directly": Contender(functools.partial(direct_jax, name)),
            "TensorFlow session": Contender(tensorflow_session, ("tensorflow",)),
        },
        [within(1.1, "JAX, directly")],
        grows=False,
        needs=("tensorflow", "keras"),
    )
    for name in SIDES
}
