"""Slicing, gathering and scattering."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.graph.graphdef.nodes import Node
from jaxflow.graph.graphdef.ops.table import anywhere, on_device, on_host
from jaxflow.graph.graphdef.values import checked_shape, is_symbolic, known, operand


def _slice(xp: Any, node: Node, x: Any, begin: Any, size: list[Any]) -> Any:
    if isinstance(begin, jax.core.Tracer) and -1 not in size:
        return jax.lax.dynamic_slice(operand(x), list(begin), size)
    ranges = []
    for start, count, total in zip(known(begin).tolist(), size, x.shape, strict=True):
        stop = total if count == -1 else start + count
        is_definite = not any(map(jax.export.is_symbolic_dim, (start, stop, total)))
        if is_definite and not 0 <= start <= stop <= total:
            raise ValueError(f"{start}:{stop} lies outside an axis of size {total}")
        ranges.append(slice(start, stop))
    return _open_on_device(x, ranges)[tuple(ranges)]


def _open_on_device(x: Any, index: list[Any]) -> Any:
    """`x` as a JAX array if `index` holds anything that NumPy could not take."""
    parts = [p for i in index for p in ((i.start, i.stop) if isinstance(i, slice) else (i,))]
    is_open = any(isinstance(part, jax.Array) or jax.export.is_symbolic_dim(part) for part in parts)
    return jnp.asarray(operand(x)) if is_open else x


def strided_index(node: Node, begin: Any, end: Any, strides: list[int]) -> list[Any]:
    """The Python index that a StridedSlice stands for. Only a position that drops its axis may be traced."""
    names = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
    ellipsis, new_axis, shrink, no_begin, no_end = (node.get(f"{name}_mask", 0) for name in names)
    index: list[Any] = []
    for entry, stride in enumerate(strides):
        bit = 1 << entry
        if (ellipsis | new_axis) & bit:
            index.append(... if ellipsis & bit else None)
        elif shrink & bit:
            index.append(begin[entry] if isinstance(begin, jax.core.Tracer) else known(begin).tolist()[entry])
        else:
            start = None if no_begin & bit else known(begin).tolist()[entry]
            index.append(slice(start, None if no_end & bit else known(end).tolist()[entry], stride))
    return index


def _strided_slice(xp: Any, node: Node, x: Any, begin: Any, end: Any, strides: list[int]) -> Any:
    index = strided_index(node, begin, end, strides)
    if not any(isinstance(i, jax.Array) for i in index) and not any(map(jax.export.is_symbolic_dim, x.shape)):
        # JAX would clamp a position outside its axis.
        np.broadcast_to(0, x.shape)[tuple(slice(None) if isinstance(i, slice) else i for i in index)]
    return _open_on_device(x, index)[tuple(index)]


def _take(xp: Any, x: Any, index: tuple[Any, ...]) -> Any:
    """`x[index]`. A position outside its axis is an error if known, and otherwise gives NaN, not a neighbour."""
    for positions, size in zip(index, x.shape, strict=False):
        if isinstance(positions, np.ndarray) and positions.size and not jax.export.is_symbolic_dim(size):
            for extreme in (positions.min(), positions.max()):
                if not 0 <= extreme < size:
                    raise ValueError(f"index {extreme} is outside an axis of size {size}")
    if xp is np:
        return x[index]
    return jnp.asarray(x).at[index].get(mode="fill", wrap_negative_indices=False)


def _gather(xp: Any, node: Node, x: Any, indices: Any, axis: int = 0) -> Any:
    if is_symbolic(indices):
        xp, x, indices = jnp, operand(x), operand(indices)
    batch = node.get("batch_dims", 0)
    batch, axis = batch + indices.ndim if batch < 0 else batch, range(x.ndim)[axis]
    rows = [xp.arange(x.shape[i]).reshape((-1,) + (1,) * (indices.ndim - i - 1)) for i in range(batch)]
    taken = _take(xp, xp.moveaxis(x, axis, batch), (*rows, indices))
    if axis == batch:
        return taken
    return xp.moveaxis(taken, range(batch, indices.ndim), range(axis, axis + indices.ndim - batch))


def _gather_nd(xp: Any, node: Node, x: Any, indices: Any) -> Any:
    if indices.shape[-1] == 0:
        return xp.broadcast_to(x, indices.shape[:-1] + x.shape)
    return _take(xp, x, tuple(xp.moveaxis(indices, -1, 0)))


def _scatter(xp: Any, x: Any, indices: Any, updates: Any, *, add: bool) -> Any:
    index = tuple(xp.moveaxis(indices, -1, 0))
    if xp is jnp:
        places = jnp.asarray(x).at[index]
        return (places.add if add else places.set)(updates, mode="drop", wrap_negative_indices=False)
    _take(np, x, index)
    x = x.copy()
    if add:
        np.add.at(x, index, updates)
    else:
        x[index] = updates
    return x


def _scatter_nd(xp: Any, node: Node, indices: Any, updates: Any, shape: list[int]) -> Any:
    return _scatter(xp, xp.zeros(checked_shape(shape), updates.dtype), indices, updates, add=True)


def _sparse_to_dense(xp: Any, node: Node, indices: Any, shape: list[int], values: Any, default: Any) -> Any:
    indices = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    return _scatter(xp, xp.broadcast_to(default, checked_shape(shape)), indices, values, add=False)


def _segment_sum(node: Node, x: Any, segments: Any, count: int) -> Any:
    rows = x.reshape(math.prod(segments.shape), *x.shape[segments.ndim :])
    return jax.ops.segment_sum(rows, segments.reshape(-1), *checked_shape([count]))


def _unique(node: Node, x: np.ndarray) -> Any:
    _, first, inverse = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
    rank = np.argsort(np.argsort(first))
    return x[np.sort(first)], rank[inverse].astype(node.get("out_idx", np.int32))


def _stitch(node: Node, *args: np.ndarray) -> Any:
    positions, parts = args[: len(args) // 2], args[len(args) // 2 :]
    count = max(int(index.max(initial=-1)) for index in positions) + 1
    merged = np.zeros(checked_shape((count, *parts[0].shape[positions[0].ndim :])), parts[0].dtype)
    for index, part in zip(positions, parts, strict=True):
        merged[index] = part
    return merged


def _partition(node: Node, x: np.ndarray, parts: np.ndarray) -> Any:
    return [x[parts == part] for part in range(min(node["num_partitions"], 2**16))]


def _difference(node: Node, x: np.ndarray, y: np.ndarray) -> Any:
    kept = np.flatnonzero(~np.isin(x, y))
    return x[kept], kept.astype(node.get("out_idx", np.int32))


OPS = {
    "Slice": anywhere(_slice, static=(2,), as_given=(0, 1)),
    "StridedSlice": anywhere(_strided_slice, static=(3,), as_given=(0, 1, 2)),
    "Gather": anywhere(_gather),
    "GatherV2": anywhere(_gather, static=(2,)),
    "GatherNd": anywhere(_gather_nd),
    "ScatterNd": anywhere(_scatter_nd, static=(2,)),
    "TensorScatterUpdate": anywhere(lambda xp, node, *args: _scatter(xp, *args, add=False)),
    "TensorScatterAdd": anywhere(lambda xp, node, *args: _scatter(xp, *args, add=True)),
    "SparseToDense": anywhere(_sparse_to_dense, static=(1,)),
    "UnsortedSegmentSum": on_device(_segment_sum, static=(2,)),
    "Where": on_host(lambda node, condition: np.argwhere(condition)),
    "Unique": on_host(_unique, outputs=("y", "idx")),
    "ListDiff": on_host(_difference, outputs=("out", "idx")),
    "DynamicPartition": on_host(_partition),
    "DynamicStitch": on_host(_stitch),
}
