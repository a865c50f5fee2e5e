"""The back end that keeps each checkpoint as one safetensors file."""

from concurrent.futures import Future, ThreadPoolExecutor

import jax

from jaxflow.core.paths import Location
from jaxflow.core.processes import Processes
from jaxflow.core.storage import load_arrays, save_arrays
from jaxflow.train.aliases import Array
from jaxflow.train.checkpoint import version1
from jaxflow.train.checkpoint.backend import Backend, Complete, Snapshot, Wanted
from jaxflow.train.checkpoint.copies import gathered

VERSION = 3


class SafetensorsFolder(Backend):
    """The leading process writes whole arrays, on a thread of its own."""

    name = "safetensors"

    def __init__(self, directory: Location, keep: int | None, processes: Processes) -> None:
        super().__init__(directory, keep, processes)
        self._thread = ThreadPoolExecutor(1, "jaxflow-checkpoint")

    def save(self, arrays: dict[str, Array], complete: Complete) -> Future[None] | None:
        is_leader = self._processes.is_leader
        copies = {name: gathered(array, keep=is_leader) for name, array in arrays.items()}
        return self._thread.submit(self._write, copies, complete) if is_leader else None

    def _read(self, source: Location, wanted: Wanted) -> Snapshot:
        stored = load_arrays(source, "checkpoint", VERSION)
        snapshot = Snapshot(stored.info, stored.arrays, str(source))
        return version1.upgraded(snapshot) if stored.version == 1 else snapshot

    def close(self) -> None:
        try:
            self._thread.shutdown()
        finally:
            super().close()

    def _remove(self, source: Location) -> None:
        source.remove()

    def _write(self, copies: dict[str, Array], complete: Complete) -> None:
        if (snapshot := complete(copies)) is None:
            return
        info, arrays, _ = snapshot
        for each in self._directory.children():
            if each.name.startswith(".step-") and each.name.endswith(".partial"):  # a killed run left it
                each.remove()
        save_arrays(self.source_of(info), "checkpoint", VERSION, info, jax.device_get(arrays))
        self._prune(info)
