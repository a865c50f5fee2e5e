"""Random ops. A draw depends on the run's seed and the node's name, and is not TensorFlow's."""

from collections.abc import Callable
from typing import Any

import jax

from jaxflow.graph.graphdef.ops.table import Op, drawn
from jaxflow.graph.graphdef.values import checked_shape, device_dtype


def _floats(draw: Callable[..., Any]) -> Op:
    return drawn(
        lambda key, node, shape: draw(key, checked_shape(shape), device_dtype(node["dtype"])), static=(0,)
    )


OPS = {
    "RandomUniform": _floats(jax.random.uniform),
    "RandomStandardNormal": _floats(jax.random.normal),
    "TruncatedNormal": _floats(lambda key, *layout: jax.random.truncated_normal(key, -2, 2, *layout)),
    "RandomUniformInt": drawn(
        lambda key, node, shape, low, high: jax.random.randint(
            key, checked_shape(shape), low, high, low.dtype
        ),
        static=(0,),
    ),
}
