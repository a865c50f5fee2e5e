"""The processes that share a run: how they tell each other things, and how all end when one fails."""

import atexit
import contextlib
import faulthandler
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxflow.core.aliases import Array, Json
from jaxflow.core.errors import Error
from jaxflow.core.meshes import no_mesh

# How long an exiting process waits for the others after an error: one that ended it, and one that was caught.
UNCAUGHT_SECONDS, CAUGHT_SECONDS = 2, 5


class Processes:
    """Those with devices in `mesh`. All must make the same calls in the same order."""

    out_of_step = False  # whether an error has taken this process out of a run that others may still be in

    def __init__(self, mesh: Mesh | None) -> None:
        self._mesh = mesh
        self.indices = sorted({device.process_index for device in mesh.devices.flat}) if mesh else []
        self.shared = len(self.indices) > 1
        self.is_leader = not self.shared or jax.process_index() == self.indices[0]
        self._common_error: Error | None = None

    def poll(self, numbers: Sequence[int] | np.ndarray) -> jax.Array | np.ndarray:
        """For each of these numbers, the highest that any process has. It is queued, and not waited for."""
        row, mesh = np.asarray(numbers, np.int32), self._mesh
        if mesh is None or not self.shared:
            return row
        rows = np.broadcast_to(row, (mesh.size, len(row)))
        return _column_maxima(mesh)(from_host(rows, NamedSharding(mesh, PartitionSpec(mesh.axis_names))))

    def highest(self, numbers: Sequence[int] | np.ndarray) -> list[int]:
        """The result of `poll`. It comes once every process has asked."""
        return jax.device_get(self.poll(numbers)).tolist()

    def first(self, value: Json) -> Json:
        """The `value` of the first process whose own is not None, or None."""
        (sender,) = self.highest([-(2**30 if value is None else jax.process_index())])
        if sender == -(2**30):
            return None
        text = json.dumps(value).encode() if -sender == jax.process_index() else b""
        (size,) = self.highest([len(text)])
        padded = text.ljust(max(4096, 1 << size.bit_length()), b"\0")  # so that few sizes are compiled
        return json.loads(bytes(self.highest(np.frombuffer(padded, np.uint8))[:size]))

    def refuse(self, error: Error) -> NoReturn:
        """Raise an error that every process is raising, so that none is left waiting."""
        self._common_error = error
        raise error

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """After an error in here, even one that is caught, the process exits without waiting for the others."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if self.shared and error is not self._common_error:
                Processes.out_of_step = True
                error.add_note(
                    f"This is process {jax.process_index()} of {len(self.indices)}. If it lost its "
                    "connection to another, the cause is in that one's output."
                )
            raise
        if self.shared:
            Processes.out_of_step = False


def from_host(array: np.ndarray, place: "Sharding | jax.Device | None") -> jax.Array:
    """`jax.device_put`, which would compare the value across processes and so wait for them."""
    if isinstance(place, Sharding) and not place.is_fully_addressable:
        return assembled(array.shape, place, lambda index: array[index])
    return jax.device_put(array, place)


def assembled(shape: tuple[int, ...], sharding: Sharding, piece: Callable[..., Array]) -> jax.Array:
    """An array that spans processes, from `piece(index)` for each of this one's devices."""
    indices = sharding.addressable_devices_indices_map(shape)
    pieces = jax.device_put([piece(index) for index in indices.values()], list(indices))
    return jax.make_array_from_single_device_arrays(shape, sharding, pieces)


def shards_moved(array: jax.Array, sharding: Sharding) -> jax.Array:
    """A copy of `array` at a `sharding` that splits it alike, in any kind of memory. Nothing waits for it."""
    if array.is_fully_addressable:
        return jax.device_put(array, sharding, may_alias=False)
    shards = [array.addressable_data(n) for n in range(len(sharding.addressable_devices))]
    places = [shard.sharding.with_memory_kind(sharding.memory_kind or "device") for shard in shards]
    copies = jax.device_put(shards, places, may_alias=False)
    return jax.make_array_from_single_device_arrays(array.shape, sharding, copies)


def whole(leaf: Array) -> Array:
    """`leaf` as an array of this process alone. If it is split among processes, all must call this."""
    if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
        return leaf
    with no_mesh():
        if not leaf.is_fully_replicated:
            leaf = _gather(leaf.sharding.mesh)(leaf)  # type: ignore[attr-defined]
        return leaf.addressable_data(0)


@functools.lru_cache(8)
def _gather(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda leaf: leaf, out_shardings=NamedSharding(mesh, PartitionSpec()))


@functools.lru_cache(8)
def _column_maxima(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda rows: rows.max(0), out_shardings=NamedSharding(mesh, PartitionSpec()))


@atexit.register  # The last to be registered runs first, so this is before JAX's.
def _limit_exit() -> None:
    """JAX waits minutes for the others to exit, while they wait for this one in a step. Leaving makes that fail."""
    uncaught = hasattr(sys, "last_value")
    if not (jax.distributed.is_initialized() and (uncaught or Processes.out_of_step)):
        return
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    seconds = UNCAUGHT_SECONDS if uncaught else CAUGHT_SECONDS
    # This timer needs no Python thread, which an exiting interpreter may refuse to start.
    faulthandler.dump_traceback_later(seconds, exit=True, file=os.open(os.devnull, os.O_WRONLY))
