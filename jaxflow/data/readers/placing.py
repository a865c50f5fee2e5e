"""Putting arrays where a reader's batches belong: split over a mesh, on one device, or on the default one."""

import functools
import math
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxflow.core.aliases import Array
from jaxflow.core.device import default_device, on_default_device
from jaxflow.core.meshes import automatic, is_split
from jaxflow.core.processes import assembled
from jaxflow.data.functions.deferred import OwnRows

# A sharding says how a batch is split, and its mesh has automatic axes.
Place: TypeAlias = "NamedSharding | jax.Device | None"
Shape = tuple[int, ...]


def place_of(devices: "Mesh | Place") -> Place:
    """A mesh splits a batch's rows over its first axis."""
    if isinstance(devices, Mesh):
        return NamedSharding(automatic(devices), PartitionSpec(devices.axis_names[0]))
    if isinstance(devices, NamedSharding):
        return NamedSharding(automatic(devices.mesh), devices.spec)  # type: ignore[arg-type]
    return devices


def platform_of(place: Place) -> str:
    device = next(iter(place.device_set)) if isinstance(place, NamedSharding) else place
    return (device or default_device()).platform


@functools.lru_cache(256)
def fitted(sharding: NamedSharding, shape: Shape, stacked: bool = False) -> NamedSharding:
    """`sharding` for a batch's array of this shape, or a stack of them. An axis that it does not divide is whole."""

    def divides(names: str | tuple[str, ...] | None, size: int) -> bool:
        axes = (names,) if isinstance(names, str) else names or ()
        return size % math.prod(sharding.mesh.shape[axis] for axis in axes) == 0

    spec = [
        names if divides(names, size) else None for names, size in zip(sharding.spec, shape, strict=False)
    ]
    while spec and spec[-1] is None:
        spec.pop()
    return sharding.update(spec=PartitionSpec(*[None] * (stacked and bool(spec)), *spec))


def own_rows(place: Place) -> OwnRows:
    """If other processes hold some of a batch's rows, a function from its size to those that this one holds."""
    if not isinstance(place, NamedSharding) or place.is_fully_addressable:
        return None
    rows, size = functools.partial(_rows_held, place), place.mesh.size
    return rows if len(rows(size)) < size else None


@functools.lru_cache(256)
def _rows_held(sharding: NamedSharding, size: int) -> np.ndarray:
    spans = fitted(sharding, (size,)).addressable_devices_indices_map((size,)).values()
    return np.unique(np.concatenate([np.arange(size)[span] for span in spans]))


def put_batches(batches: np.ndarray, place: Place, size: int | None = None) -> jax.Array:
    """A stack of batches. With their `size`, it holds only this process's rows of each."""
    if not isinstance(place, NamedSharding):
        return jax.device_put(batches, place)
    shape = batches.shape if size is None else (len(batches), size, *batches.shape[2:])
    sharding = fitted(place, shape[1:], stacked=True)
    if sharding.is_fully_addressable:
        return jax.device_put(batches, sharding)

    def piece(index: tuple[slice, ...]) -> np.ndarray:
        if size is None:
            return batches[index]
        rows = slice(*np.searchsorted(_rows_held(place, size), index[1].indices(size)[:2]))
        return batches[(index[0], rows, *index[2:])]

    return assembled(shape, sharding, piece)


def sharding_of_whole(array: Array, place: NamedSharding) -> NamedSharding:
    """An array that is already split over these devices stays so. Any other is copied to each."""
    own = getattr(array, "sharding", None)
    if isinstance(own, NamedSharding) and not own.is_fully_replicated:
        mesh = automatic(own.mesh)  # type: ignore[arg-type]
        if list(mesh.devices.flat) == list(place.mesh.devices.flat):  # type: ignore[union-attr]
            return NamedSharding(mesh, own.spec)
    return NamedSharding(place.mesh, PartitionSpec())


def put_whole(array: Array, place: Place) -> jax.Array:
    """An array of the dataset's own, or of addresses, where a program on these devices can read it."""
    if place is None:
        return on_default_device(array, force=bool(jax.typeof(array).sharding.mesh.explicit_axes))
    spans_processes = isinstance(array, jax.Array) and not array.is_fully_addressable
    if spans_processes and array.is_fully_replicated:
        array, spans_processes = array.addressable_data(0), False
    if not isinstance(place, NamedSharding):
        return jax.device_put(on_default_device(array, force=True) if is_split(array) else array, place)
    sharding = sharding_of_whole(array, place)
    if sharding.is_fully_addressable or spans_processes:
        return jax.device_put(array, sharding)
    return assembled(array.shape, sharding, lambda index: array)
