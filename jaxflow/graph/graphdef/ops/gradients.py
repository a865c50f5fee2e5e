"""The ops that TensorFlow's gradients are made of. One of them is the transposed convolution."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.graph.graphdef.nodes import Node
from jaxflow.graph.graphdef.ops import network
from jaxflow.graph.graphdef.ops.indexing import strided_index
from jaxflow.graph.graphdef.ops.table import Op, anywhere, on_device, on_host
from jaxflow.graph.graphdef.values import checked_shape

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _formula(formula: Callable[..., Any]) -> Op:
    return on_device(lambda node, *args: formula(*args))


def _transpose(fn: Callable[[Any], Any], shape: Any, cotangent: Any) -> Any:
    """The transpose of the linear `fn`, whose argument has `shape`, applied to `cotangent`."""
    argument = jax.ShapeDtypeStruct(checked_shape(shape), cotangent.dtype)
    return jax.linear_transpose(fn, argument)(jnp.asarray(cotangent))[0]


def _for_input(convolve: Callable[..., Any]) -> Op:
    def kernel(node: Node, shape: list[Any], weights: Any, cotangent: Any) -> Any:
        if len(shape) == 2:  # only the height and the width
            shape = [cotangent.shape[0], *shape]
            shape.insert(network.channel_axis(node, 4), weights.shape[2])
        return _transpose(lambda x: convolve(node, x, weights), shape, cotangent)

    return on_device(kernel, static=(0,))


def _for_filter(convolve: Callable[..., Any]) -> Op:
    return on_device(
        lambda node, x, shape, cotangent: _transpose(lambda w: convolve(node, x, w), shape, cotangent),
        static=(1,),
    )


def _max_pool(node: Node, x: Any, y: Any, cotangent: Any) -> Any:
    return jax.vjp(lambda x: network.max_pool(node, x), x)[1](jnp.asarray(cotangent))[0]


def _average_pool(node: Node, shape: list[int], cotangent: Any) -> Any:
    zeros = jnp.zeros(checked_shape(shape), cotangent.dtype)
    return jax.vjp(lambda x: network.average_pool(node, x), zeros)[1](jnp.asarray(cotangent))[0]


def _strided_slice(node: Node, shape: Any, begin: Any, end: Any, strides: Any, cotangent: Any) -> Any:
    index = tuple(strided_index(node, begin, end, strides))
    return jnp.zeros(checked_shape(shape), cotangent.dtype).at[index].set(cotangent)


def _bias(xp: Any, node: Node, cotangent: Any) -> Any:
    channels = network.channel_axis(node, cotangent.ndim)
    return cotangent.sum(tuple(axis for axis in range(cotangent.ndim) if axis != channels))


def _broadcast_axes(node: Node, a: np.ndarray, b: np.ndarray) -> Any:
    """For each of two shapes, the axes along which broadcasting repeats it."""
    if np.array_equal(a, b):
        return a[:0], a[:0]
    rank = len(np.broadcast_shapes(a, b))
    padded = [np.pad(shape, (rank - len(shape), 0), constant_values=1) for shape in (a, b)]
    return [np.flatnonzero(shape == 1).astype(a.dtype) for shape in padded]


def _concat_offsets(node: Node, axis: np.ndarray, *shapes: np.ndarray) -> Any:
    offsets = np.zeros((len(shapes), len(shapes[0])), shapes[0].dtype)
    offsets[1:, axis] = np.cumsum([shape[axis] for shape in shapes[:-1]])
    return list(offsets)


OPS = {
    # These take the forward op's output, then the gradient that arrives.
    "TanhGrad": _formula(lambda y, dy: dy * (1 - y * y)),
    "SigmoidGrad": _formula(lambda y, dy: dy * y * (1 - y)),
    "SqrtGrad": _formula(lambda y, dy: dy * 0.5 / y),
    "RsqrtGrad": _formula(lambda y, dy: dy * -0.5 * y**3),
    "ReciprocalGrad": _formula(lambda y, dy: -dy * y * y),
    "InvGrad": _formula(lambda y, dy: -dy * y * y),
    # These take the gradient first.
    "ReluGrad": _formula(lambda dy, x: jnp.where(x > 0, dy, 0)),
    "Relu6Grad": _formula(lambda dy, x: jnp.where((x > 0) & (x < 6), dy, 0)),
    "LeakyReluGrad": on_device(lambda node, dy, x: jnp.where(x > 0, dy, dy * node.get("alpha", 0.2))),
    "EluGrad": _formula(lambda dy, y: jnp.where(y < 0, dy * (y + 1), dy)),
    "SeluGrad": _formula(lambda dy, y: dy * jnp.where(y < 0, y + _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE)),
    "SoftplusGrad": _formula(lambda dy, x: dy * jax.nn.sigmoid(x)),
    "SoftsignGrad": _formula(lambda dy, x: dy / (1 + abs(x)) ** 2),
    "BiasAddGrad": anywhere(_bias),
    "Conv2DBackpropInput": _for_input(network.convolve),
    "Conv3DBackpropInputV2": _for_input(network.convolve),
    "DepthwiseConv2dNativeBackpropInput": _for_input(network.convolve_depthwise),
    "Conv2DBackpropFilter": _for_filter(network.convolve),
    "Conv3DBackpropFilterV2": _for_filter(network.convolve),
    "DepthwiseConv2dNativeBackpropFilter": _for_filter(network.convolve_depthwise),
    "MaxPoolGrad": on_device(_max_pool),
    "AvgPoolGrad": on_device(_average_pool, static=(0,)),
    "StridedSliceGrad": on_device(_strided_slice, static=(0, 3), as_given=(1, 2)),
    "BroadcastGradientArgs": on_host(_broadcast_axes, outputs=("r0", "r1")),
    "ConcatOffset": on_host(_concat_offsets),
}
