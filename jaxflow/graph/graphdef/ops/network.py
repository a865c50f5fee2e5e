"""Convolution, pooling and normalisation, in both data layouts."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflow.graph.graphdef.nodes import Node
from jaxflow.graph.graphdef.ops.table import anywhere, on_device

# Past this many taps, the sum of shifted products costs more to compile than it saves.
_MOST_TAPS = 49


def channel_axis(node: Node, ndim: int) -> int:
    """Where `node` expects the channels."""
    layout = node.get("data_format", "NHWC")
    if layout not in ("NHWC", "NDHWC", "NCHW", "NCDHW"):
        raise ValueError(f"layout {layout} is not supported")
    return 1 if layout.startswith("NC") else ndim - 1


def per_channel(node: Node, x: Any, vector: Any) -> Any:
    """`vector`, shaped to broadcast along the channels of `x`."""
    axis = channel_axis(node, x.ndim)
    if vector.shape != (x.shape[axis],):
        raise ValueError(f"it needs one value for each of {x.shape[axis]} channels")
    return vector.reshape([-1 if index == axis else 1 for index in range(x.ndim)])


def _padding(node: Node, shape: Any, window: Any, strides: Any) -> list[tuple[int, int]]:
    """The padding of every axis, batch and channels included."""
    if node["padding"] == "EXPLICIT":
        widths = node["explicit_paddings"]
        return list(zip(widths[::2], widths[1::2], strict=True))
    return list(lax.padtype_to_pads(shape, window, strides, node["padding"]))


def _geometry(node: Node, x: Any, kernel: Any) -> tuple[Any, ...]:
    """The spatial axes of `x`, and their strides, dilations and padding."""
    axes = [axis for axis in range(1, x.ndim) if axis != channel_axis(node, x.ndim)]
    strides, dilations = node["strides"], node.get("dilations", None) or [1] * x.ndim
    window = [1] * x.ndim
    for axis, size in zip(axes, kernel.shape[:-2], strict=True):
        window[axis] = (size - 1) * dilations[axis] + 1
    padding = _padding(node, x.shape, window, strides)
    return axes, *([values[axis] for axis in axes] for values in (strides, dilations, padding))


def convolve(node: Node, x: Any, kernel: Any) -> Any:
    """Conv2D or Conv3D, in groups where the kernel has fewer channels than `x`."""
    axes, strides, dilations, padding = _geometry(node, x, kernel)
    channels = channel_axis(node, x.ndim)
    layout = (0, channels, *axes)
    return lax.conv_general_dilated(
        x,
        kernel,
        strides,
        padding,
        rhs_dilation=dilations,
        dimension_numbers=lax.ConvDimensionNumbers(
            layout, (x.ndim - 1, x.ndim - 2, *range(len(axes))), layout
        ),
        feature_group_count=x.shape[channels] // kernel.shape[-2],
    )


def convolve_depthwise(node: Node, x: Any, kernel: Any) -> Any:
    """A depthwise convolution as one group for each channel."""
    return convolve(node, x, kernel.reshape(*kernel.shape[:2], 1, -1))


def _shifted_products(node: Node, x: Any, kernel: Any) -> Any:
    axes, strides, dilations, padding = _geometry(node, x, kernel)
    channels = channel_axis(node, 4)
    if kernel.shape[3] > 1:
        x = jnp.repeat(x, kernel.shape[3], channels)
    widths: dict[int, tuple[int, int]] = dict(zip(axes, padding, strict=True))
    x = lax.pad(x, x.dtype.type(0), [(*widths.get(axis, (0, 0)), 0) for axis in range(4)])
    total = None
    for tap in itertools.product(*map(range, kernel.shape[:2])):
        start, stop, step = [0] * 4, list(x.shape), [1] * 4
        for axis, offset, size, stride, dilation in zip(
            axes, tap, kernel.shape, strides, dilations, strict=False
        ):
            start[axis], step[axis] = offset * dilation, stride
            stop[axis] -= (size - 1 - offset) * dilation
        weights = lax.slice(kernel, (*tap, 0, 0), (tap[0] + 1, tap[1] + 1, *kernel.shape[2:]))
        term = lax.slice(x, start, stop, step) * per_channel(node, x, weights.reshape(-1))
        total = term if total is None else total + term
    return total


def _depthwise(node: Node, x: Any, kernel: Any) -> Any:
    if x.shape[channel_axis(node, 4)] != kernel.shape[2]:
        raise ValueError("the input and the filter differ in their channels")
    if kernel.shape[0] * kernel.shape[1] > _MOST_TAPS or x.dtype.itemsize < 4:
        return convolve_depthwise(node, x, kernel)
    # XLA's grouped convolution is many times slower on a CPU than a fused sum of products.
    return lax.platform_dependent(
        x,
        kernel,
        cpu=lambda x, kernel: _shifted_products(node, x, kernel),
        default=lambda x, kernel: convolve_depthwise(node, x, kernel),
    )


def max_pool(node: Node, x: Any, window: Any = None, strides: Any = None) -> Any:
    """MaxPool of any rank."""
    window, strides = window or node["ksize"], strides or node["strides"]
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    padding = _padding(node, x.shape, window, strides)
    return lax.reduce_window(x, x.dtype.type(lowest), lax.max, window, strides, padding)


def average_pool(node: Node, x: Any) -> Any:
    """AvgPool of any rank, which does not count padding."""
    window, strides = node["ksize"], node["strides"]
    padding = _padding(node, x.shape, window, strides)
    total = lax.reduce_window(x, x.dtype.type(0), lax.add, window, strides, padding)
    count: Any = 1
    for axis, (before, _) in enumerate(padding):
        if window[axis] > 1:
            xp = jnp if jax.export.is_symbolic_dim(x.shape[axis]) else np
            start = xp.arange(total.shape[axis]) * strides[axis] - before
            inside = xp.minimum(start + window[axis], x.shape[axis]) - xp.maximum(start, 0)
            count = count * inside.reshape([-1 if index == axis else 1 for index in range(x.ndim)])
    return total / jnp.asarray(count, x.dtype)


def _normalize(node: Node, x: Any, scale: Any, offset: Any, mean: Any, variance: Any, epsilon: float) -> Any:
    factor = scale * lax.rsqrt(variance + epsilon)
    centred = x - per_channel(node, x, mean)
    return (centred * per_channel(node, x, factor) + per_channel(node, x, offset)).astype(x.dtype)


def _batch_norm(node: Node, x: Any, scale: Any, offset: Any, mean: Any, variance: Any) -> Any:
    epsilon = node.get("epsilon", 1e-4)
    if not node.get("is_training", True):
        return _normalize(node, x, scale, offset, mean, variance, epsilon), mean, variance, mean, variance
    axes = [axis for axis in range(x.ndim) if axis != channel_axis(node, x.ndim)]
    own = jnp.mean(x.astype(scale.dtype), axes), jnp.var(x.astype(scale.dtype), axes)
    count = jnp.asarray(x.size // scale.size, scale.dtype)
    running = [own[0], own[1] * count / jnp.maximum(count - 1, 1)]
    if (rate := node.get("exponential_avg_factor", 1.0)) != 1:
        running = [(1 - rate) * old + rate * new for old, new in zip((mean, variance), running, strict=True)]
    return _normalize(node, x, scale, offset, *own, epsilon), *running, *own


def _global_norm(node: Node, x: Any, mean: Any, variance: Any, offset: Any, scale: Any) -> Any:
    scale = scale if node["scale_after_normalization"] else 1
    return _normalize(node, x, scale, offset, mean, variance, node["variance_epsilon"])


def _local_response(node: Node, x: Any) -> Any:
    radius = min(node.get("depth_radius", 5), x.shape[3])
    padding = [(0, 0)] * 3 + [(radius, radius)]
    squares = lax.reduce_window(x * x, x.dtype.type(0), lax.add, (1, 1, 1, 2 * radius + 1), (1,) * 4, padding)
    return x * (node.get("bias", 1.0) + node.get("alpha", 1.0) * squares) ** -node.get("beta", 0.5)


_BIAS_ADD = anywhere(lambda xp, node, x, bias: x + per_channel(node, x, bias))
_BATCH_NORM = on_device(
    _batch_norm, outputs=("y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2")
)

OPS = {
    "BiasAdd": _BIAS_ADD,
    "BiasAddV1": _BIAS_ADD,
    "Conv2D": on_device(convolve),
    "Conv3D": on_device(convolve),
    "DepthwiseConv2dNative": on_device(_depthwise),
    "MaxPool": on_device(max_pool),
    "MaxPoolV2": on_device(max_pool, static=(1, 2)),
    "MaxPool3D": on_device(max_pool),
    "AvgPool": on_device(average_pool),
    "AvgPool3D": on_device(average_pool),
    "FusedBatchNorm": _BATCH_NORM,
    "FusedBatchNormV2": _BATCH_NORM,
    "FusedBatchNormV3": _BATCH_NORM,
    "BatchNormWithGlobalNormalization": on_device(_global_norm),
    "LRN": on_device(_local_response),
}
