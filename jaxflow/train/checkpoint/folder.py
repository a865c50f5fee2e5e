"""The back end that keeps each checkpoint as one safetensors file."""

import contextlib
import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxflow.core.files import file_errors
from jaxflow.core.locks import locked
from jaxflow.core.meshes import is_offloaded, no_mesh
from jaxflow.core.processes import whole
from jaxflow.core.storage import load_arrays, save_arrays
from jaxflow.train.aliases import Array
from jaxflow.train.checkpoint import version1
from jaxflow.train.checkpoint.backend import Backend, Complete, Snapshot

VERSION = 2
_NAME = re.compile(r"step-(\d+)-epoch-(\d+)\.safetensors")


class SafetensorsFolder(Backend):
    """The leading process writes whole arrays, on a thread of its own, and keeps the newest `keep` files."""

    def __init__(self, directory: Path, keep: int | None, is_leader: bool) -> None:
        self._directory, self._keep, self._is_leader = directory, keep, is_leader
        self._lock = contextlib.ExitStack()
        self._thread = ThreadPoolExecutor(1, "jaxflow-checkpoint")

    def claim(self) -> bool:
        if not self._is_leader:
            return True
        with file_errors(self._directory, "write to"), contextlib.suppress(BlockingIOError):
            self._directory.mkdir(parents=True, exist_ok=True)
            self._lock.enter_context(locked(self._directory))
            return True
        return False

    def save(self, arrays: dict[str, Array], complete: Complete) -> Future[None] | None:
        copies = {}
        for name, array in arrays.items():
            gathered = whole(array)
            if self._is_leader:
                copies[name] = _in_host_memory(gathered)
        return self._thread.submit(self._write, copies, complete) if self._is_leader else None

    def sources(self) -> list[str]:
        with file_errors(self._directory):
            paths = list(self._directory.iterdir()) if self._directory.exists() else []
        found = [(int(name[2]), int(name[1]), path) for path in paths if (name := _NAME.fullmatch(path.name))]
        return [str(path) for *_, path in sorted(found)]

    def restore(self, source: str) -> Snapshot:
        stored = load_arrays(source, "checkpoint", VERSION)
        snapshot = Snapshot(stored.info, stored.arrays, source)
        return version1.upgraded(snapshot) if stored.version == 1 else snapshot

    def close(self) -> None:
        with self._lock:
            self._thread.shutdown()

    def _write(self, copies: dict[str, Array], complete: Complete) -> None:
        if (snapshot := complete(copies)) is None:
            return
        info, arrays, _ = snapshot
        with file_errors(self._directory, "write to"):
            for partial in self._directory.glob(".step-*.partial"):  # what a killed run was writing
                partial.unlink(missing_ok=True)
        path = self._directory / f"step-{info['step']:09d}-epoch-{info['epoch']:04d}.safetensors"
        save_arrays(path, "checkpoint", VERSION, info, jax.device_get(arrays))
        if self._keep is not None:
            # Files that sort after this one are damaged, and must not push out sound ones.
            sources = self.sources()
            for old in sources[: sources.index(str(path)) + 1][: -self._keep]:
                with file_errors(old, "remove"):
                    Path(old).unlink(missing_ok=True)


def _in_host_memory(array: Array) -> Array:
    """A copy that the device makes when it gets there, in memory that is not its own if it can reach any."""
    if not isinstance(array, jax.Array):
        return array
    with no_mesh():
        if is_offloaded(array.sharding):
            return jnp.copy(array)
        array = array.addressable_data(0) if array.is_fully_replicated else array
        kinds = {memory.kind for memory in next(iter(array.devices())).addressable_memories()}
        place = array.sharding.with_memory_kind("pinned_host") if "pinned_host" in kinds else array.sharding
        return jax.device_put(array, place, may_alias=False)
