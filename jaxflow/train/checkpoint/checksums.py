"""Checksums of arrays that no process holds whole. Being sums, they are the same however an array is split."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxflow.core.processes import Processes, assembled
from jaxflow.train.aliases import Array

_MODULUS = 2**31 - 1


def checksum_table(arrays: Mapping[str, jax.Array]) -> jax.Array:
    """A column for each array and a row for each process, which holds only its own and waits for no other."""
    devices = {device.process_index: device for array in arrays.values() for device in _in_order(array)}
    rows = NamedSharding(Mesh([devices[n] for n in sorted(devices)], ("process",)), PartitionSpec("process"))
    row = np.array([[_own_sum(array) for array in arrays.values()]], np.int32)
    return assembled((len(devices), len(arrays)), rows, lambda index: row)


def first_damaged(
    arrays: Mapping[str, Array], table: np.ndarray, columns: list[str], processes: Processes
) -> str | None:
    """The name of an array that does not match its column. Those split among other `processes` are left out."""
    found = np.zeros((max(len(processes.indices), 1), len(columns)), np.int32)
    row, checked = processes.indices.index(jax.process_index()) if processes.shared else 0, []
    for column, name in enumerate(columns):
        if (array := arrays.get(name)) is None:
            continue
        is_whole = not isinstance(array, jax.Array) or array.is_fully_addressable
        if is_whole or processes.shared:
            found[row, column] = _own_sum(array)
            checked.append((column, name, is_whole))
    found = np.reshape(processes.highest(found.ravel()), found.shape) if processes.shared else found
    for column, name, is_whole in checked:
        totals = found[:, column] if is_whole else found[:, column].sum(dtype=np.int64) % _MODULUS
        if np.any(totals != table[:, column].sum(dtype=np.int64) % _MODULUS):
            return name
    return None


def _in_order(array: jax.Array) -> list[jax.Device]:
    return sorted(array.sharding.device_set, key=lambda device: device.id)


def _own_sum(array: Array) -> int:
    """Of the parts for which this process answers: the first replica of each shard."""
    is_jax = isinstance(array, jax.Array)
    parts = [shard.data for shard in array.addressable_shards if shard.replica_id == 0] if is_jax else [array]
    word = np.dtype("u1" if array.dtype.itemsize == 1 else "u2")  # narrow, so that no sum overflows
    words: list[Array] = [np.ravel(jax.device_get(part)).view(word) for part in parts]
    return sum(int(each.sum(dtype=np.uint64)) for each in words) % _MODULUS
