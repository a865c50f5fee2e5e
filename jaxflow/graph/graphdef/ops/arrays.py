"""Ops that make arrays, ask for their shapes, and rearrange them."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.graph.graphdef.nodes import Node
from jaxflow.graph.graphdef.ops.table import anywhere, on_host
from jaxflow.graph.graphdef.values import as_value, checked_shape, device_dtype, known, sizes


def _shape(xp: Any, node: Node, x: Any) -> Any:
    return sizes(x.shape, node.get("out_type", np.int32))


def _like(x: Any, number: int) -> Any:
    """An array of one number, which is known wherever the shape of `x` is."""
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return jnp.full_like(x, number)
    return np.broadcast_to(np.array(b"" if x.dtype == object else number, x.dtype), x.shape)


def _broadcast(xp: Any, x: Any, shape: Any) -> Any:
    shape = checked_shape(shape if isinstance(shape, list) else [shape])
    return (jnp if any(map(jax.export.is_symbolic_dim, shape)) else xp).broadcast_to(x, shape)


def _tile(xp: Any, node: Node, x: Any, multiples: list[Any]) -> Any:
    shape = checked_shape([size * count for size, count in zip(x.shape, multiples, strict=True)])
    return (jnp if any(map(jax.export.is_symbolic_dim, shape)) else xp).tile(x, multiples)


def _range(xp: Any, node: Node, start: Any, limit: Any, delta: Any) -> Any:
    dtype = node.get("Tidx", np.dtype(np.int32))
    if any(map(jax.export.is_symbolic_dim, (start, limit, delta))):
        return jnp.arange(start, limit, delta, device_dtype(dtype))
    if delta == 0 or (limit - start) * delta < 0:
        raise ValueError(f"steps of {delta} do not lead from {start} to {limit}")
    start, limit, delta = np.array([start, limit, delta], dtype)
    count = -((start - limit) // delta) if dtype.kind in "iu" else math.ceil((limit - start) / delta)
    return start + np.arange(*checked_shape([int(count)]), dtype=dtype) * delta


def _linspace(xp: Any, node: Node, start: Any, stop: Any, count: int) -> Any:
    return xp.linspace(start, stop, *checked_shape([count]), dtype=start.dtype)


def _one_hot(xp: Any, node: Node, indices: Any, depth: int, on: Any, off: Any) -> Any:
    checked_shape([*indices.shape, depth])
    hot = xp.where(indices[..., None] == xp.arange(depth), on, off)
    return xp.moveaxis(hot, -1, node.get("axis", -1))


def _split(xp: Any, x: Any, lengths: list[int], axis: int) -> Any:
    if -1 in lengths:
        lengths = [x.shape[axis] - sum(lengths) - 1 if length == -1 else length for length in lengths]
    if sum(lengths) != x.shape[axis]:
        raise ValueError(f"parts of {lengths} do not make up axis {axis}")
    return xp.split(x, list(itertools.accumulate(lengths[:-1])), axis)


def _split_evenly(xp: Any, node: Node, axis: int, x: Any) -> Any:
    (count,) = checked_shape([node["num_split"]])
    return xp.split(x, count, axis)


def _unpack(xp: Any, node: Node, x: Any) -> Any:
    axis = node.get("axis", 0)
    if x.shape[axis] != node["num"]:
        raise ValueError(f"axis {axis} must have size {node['num']}")
    return xp.unstack(x, axis=axis)


def _pad(xp: Any, node: Node, x: Any, widths: Any, value: Any = 0) -> Any:
    checked_shape([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)])
    if node.op == "MirrorPad":
        return xp.pad(x, widths, node["mode"].lower())
    return xp.pad(x, widths, constant_values=value) if widths else x


def _regroup(x: Any, split: Any, order: Any, merged: Any) -> Any:
    return x.reshape(split).transpose(order).reshape(merged)


def _depth_and_space(xp: Any, node: Node, x: Any) -> Any:
    channels_first, block = node.get("data_format", "NHWC") == "NCHW", node["block_size"]
    x = x.transpose(0, 2, 3, 1) if channels_first else x
    n, h, w, c = x.shape
    if node.op == "DepthToSpace":
        split, merged = (n, h, w, block, block, c // block**2), (n, h * block, w * block, c // block**2)
    else:
        split, merged = (
            (n, h // block, block, w // block, block, c),
            (n, h // block, w // block, c * block**2),
        )
    x = _regroup(x, split, (0, 1, 3, 2, 4, 5), merged)
    return x.transpose(0, 3, 1, 2) if channels_first else x


def _space_to_batch(xp: Any, node: Node, x: Any, blocks: list[int], widths: Any) -> Any:
    count = len(blocks)
    rest = x.shape[count + 1 :]
    x = _pad(xp, node, x, [(0, 0), *widths, *[(0, 0)] * len(rest)])
    inner = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    split = (x.shape[0], *itertools.chain(*zip(inner, blocks, strict=True)), *rest)
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, len(split)))
    return _regroup(x, split, order, (x.shape[0] * math.prod(blocks), *inner, *rest))


def _batch_to_space(xp: Any, node: Node, x: Any, blocks: list[int], crops: Any) -> Any:
    count, batch = len(blocks), x.shape[0] // math.prod(blocks)
    spatial = [size * block for size, block in zip(x.shape[1:], blocks, strict=False)]
    pairs = itertools.chain(*((count + 1 + axis, axis) for axis in range(count)))
    order = (count, *pairs, *range(2 * count + 1, count + x.ndim))
    x = _regroup(x, (*blocks, batch, *x.shape[1:]), order, (batch, *spatial, *x.shape[count + 1 :]))
    return x[:, *(slice(start, size - end) for size, (start, end) in zip(spatial, crops, strict=True))]


def _band(xp: Any, node: Node, x: Any, lower: Any, upper: Any) -> Any:
    offset = xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]
    return xp.where(
        ((lower < 0) | (-offset <= lower)) & ((upper < 0) | (offset <= upper)), x, x.dtype.type(0)
    )


def _flat(numbers: Any) -> list[Any]:
    return numbers if isinstance(numbers, list) else [numbers]


def _switch(xp: Any, node: Node, x: Any, predicate: Any) -> Any:
    """A Switch met outside its conditional, when a tensor inside a branch is fetched."""
    return (None, x) if known(predicate) else (x, None)


_COPY = anywhere(lambda xp, node, x, *rest: [x], as_given=(0,))
_NO_GRADIENT = anywhere(lambda xp, node, x: [x if xp is np else jax.lax.stop_gradient(x)])
_PAD = anywhere(_pad, static=(1,))

OPS = {
    **dict.fromkeys(
        [
            "Identity",
            "PlaceholderWithDefault",
            "Snapshot",
            "CheckNumerics",
            "EnsureShape",
            "Print",
            "LoopCond",
        ],
        _COPY,
    ),
    "IdentityN": anywhere(lambda xp, node, *values: values, as_given=tuple(range(1024))),
    "StopGradient": _NO_GRADIENT,
    "PreventGradient": _NO_GRADIENT,
    "Switch": anywhere(_switch, as_given=(0, 1), outputs=("output_false", "output_true")),
    "Shape": anywhere(_shape),
    "ShapeN": anywhere(lambda xp, node, *xs: [_shape(xp, node, x) for x in xs], as_given=tuple(range(1024))),
    "Size": anywhere(lambda xp, node, x: as_value(sizes([x.size], node.get("out_type", np.int32))[0])),
    "Rank": anywhere(lambda xp, node, x: np.int32(x.ndim)),
    "BroadcastArgs": on_host(lambda node, a, b: np.array(np.broadcast_shapes(a, b), a.dtype)),
    "ZerosLike": anywhere(lambda xp, node, x: _like(x, 0)),
    "OnesLike": anywhere(lambda xp, node, x: _like(x, 1)),
    "Fill": anywhere(lambda xp, node, shape, value: _broadcast(xp, value, shape), static=(0,)),
    "BroadcastTo": anywhere(lambda xp, node, x, shape: _broadcast(xp, x, shape), static=(1,)),
    "Range": anywhere(_range, static=(0, 1, 2)),
    "LinSpace": anywhere(_linspace, static=(2,)),
    "OneHot": anywhere(_one_hot, static=(1,)),
    "Tile": anywhere(_tile, static=(1,)),
    "Reshape": anywhere(lambda xp, node, x, shape: x.reshape(_flat(shape)), static=(1,)),
    "ExpandDims": anywhere(lambda xp, node, x, axis: xp.expand_dims(x, _flat(axis)[0]), static=(1,)),
    "Squeeze": anywhere(
        lambda xp, node, x: xp.squeeze(x, tuple(node.get("squeeze_dims", None) or ()) or None)
    ),
    "Transpose": anywhere(lambda xp, node, x, order: xp.transpose(x, order), static=(1,)),
    "InvertPermutation": anywhere(lambda xp, node, order: xp.argsort(order).astype(order.dtype)),
    "ReverseV2": anywhere(lambda xp, node, x, axes: xp.flip(x, tuple(axes)), static=(1,)),
    "Roll": anywhere(lambda xp, node, x, shift, axes: xp.roll(x, _flat(shift), _flat(axes)), static=(1, 2)),
    "Pack": anywhere(lambda xp, node, *parts: xp.stack(parts, node.get("axis", 0))),
    "Unpack": anywhere(_unpack),
    "Concat": anywhere(lambda xp, node, axis, *parts: xp.concatenate(parts, axis), static=(0,)),
    "ConcatV2": anywhere(lambda xp, node, *args: xp.concatenate(args[:-1], args[-1]), static=(-1,)),
    "Split": anywhere(_split_evenly, static=(0,)),
    "SplitV": anywhere(lambda xp, node, x, lengths, axis: _split(xp, x, lengths, axis), static=(1, 2)),
    "Pad": _PAD,
    "PadV2": _PAD,
    "MirrorPad": _PAD,
    "DepthToSpace": anywhere(_depth_and_space),
    "SpaceToDepth": anywhere(_depth_and_space),
    "SpaceToBatchND": anywhere(_space_to_batch, static=(1, 2)),
    "BatchToSpaceND": anywhere(_batch_to_space, static=(1, 2)),
    "MatrixBandPart": anywhere(_band),
}
