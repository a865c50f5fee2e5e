"""Copies in the host's memory, which the devices make when they get there and nobody waits for."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxflow.core.meshes import automatic, is_offloaded, no_mesh
from jaxflow.core.processes import from_host, shards_moved, whole
from jaxflow.train.aliases import Array

_GATHERED_AT_ONCE = 2**12  # values


def on_host(sharding: Sharding) -> Sharding:
    """The same split, in memory that is not the devices' own if they can reach any."""
    device: Any = next(iter(sharding.addressable_devices))
    kinds = {memory.kind for memory in device.addressable_memories()}
    return sharding.with_memory_kind("pinned_host") if "pinned_host" in kinds else sharding


def host_copy(array: Array) -> Array:
    """A copy that is split as `array` is."""
    if not isinstance(array, jax.Array):
        return array
    with no_mesh():
        return (
            jnp.copy(array) if is_offloaded(array.sharding) else shards_moved(array, on_host(array.sharding))
        )


def gathered(array: Array, keep: bool) -> Array:
    """A copy of all of `array`, for `np.asarray`, or None unless this process is to `keep` it. All must call this.

    An array that is split among processes passes through the devices in pieces of about a shard's size.
    """
    if not isinstance(array, jax.Array):
        return array
    if array.is_fully_replicated or array.is_fully_addressable or array.size < _GATHERED_AT_ONCE:
        array = array.addressable_data(0) if array.is_fully_replicated else whole(array)
        return host_copy(array) if keep else None
    shard, mesh = array.sharding.shard_shape(array.shape), automatic(array.sharding.mesh)  # type: ignore[attr-defined]
    axis = int(np.argmax(shard))
    # Each piece has a run of `width` from every shard, so cutting it out moves nothing between devices.
    shape = (*array.shape[:axis], array.shape[axis] // shard[axis], shard[axis], *array.shape[axis + 1 :])
    width = max(1, int(shard[axis] * np.prod(shard) // array.size))
    cut, pieces = _cutter(mesh, shape, axis + 1, width), {}
    with no_mesh():
        for start in range(0, shard[axis], width):
            start = min(start, shard[axis] - width)
            piece = cut(array, from_host(np.array(start, np.int32), NamedSharding(mesh, PartitionSpec())))
            pieces[start] = host_copy(piece.addressable_data(0)) if keep else None
    return _Pieces(pieces, axis + 1, shape, array.shape, array.dtype) if keep else None


@functools.lru_cache(256)
def _cutter(mesh: Mesh, shape: tuple[int, ...], axis: int, width: int) -> Callable[..., jax.Array]:
    def cut(array: jax.Array, start: jax.Array) -> jax.Array:
        array = jax.device_put(array, jax.memory.Space.Device)
        return jax.lax.dynamic_slice_in_dim(array.reshape(shape), start, width, axis)

    return jax.jit(cut, out_shardings=NamedSharding(mesh, PartitionSpec()))


@dataclass
class _Pieces:
    """An array of `shape`, as slices along an `axis` of its reshaping to `cut_shape`. It can be read once."""

    by_start: dict[int, Array]
    axis: int
    cut_shape: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        joined = np.empty(self.cut_shape, self.dtype)
        assert self.by_start
        while self.by_start:
            start, piece = self.by_start.popitem()
            joined[(slice(None),) * self.axis + (slice(start, start + piece.shape[self.axis]),)] = piece
        return joined.reshape(self.shape)
