"""The back end in which each process writes and reads its own shards, through Orbax."""

import contextlib
import functools
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxflow.core.errors import Error, FileError, FormatError
from jaxflow.core.extras import import_extra
from jaxflow.core.files import file_errors
from jaxflow.core.keys import is_key
from jaxflow.core.meshes import chosen_sharding, names_axes
from jaxflow.core.paths import Location
from jaxflow.core.processes import Processes
from jaxflow.core.storage import load_arrays, save_arrays
from jaxflow.train.aliases import Array
from jaxflow.train.checkpoint.backend import Backend, Complete, Snapshot, Wanted
from jaxflow.train.checkpoint.checksums import checksum_table, first_damaged
from jaxflow.train.checkpoint.copies import host_copy, on_host

VERSION = 2
# What is not on the devices. It is written last and removed first, so a folder without it does not count.
_RECORD = "jaxflow.safetensors"
# A run that has failed waits no longer than this for its last write, which a lost process would never let end.
_LAST_WRITE_SECONDS = 30
# The statuses by which TensorStore says that bytes are wrong or missing, and not that they cannot be reached.
_DAMAGE = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT")


def import_orbax() -> Any:
    return import_extra("orbax.checkpoint", "orbax")


class OrbaxFolder(Backend):
    """Each snapshot is an Orbax checkpoint of the device arrays, with one more file in it for the rest."""

    name = "orbax"

    def __init__(self, directory: Location, keep: int | None, processes: Processes) -> None:
        super().__init__(directory, keep, processes)
        self._ocp, self._writer = import_orbax(), threading.Thread()
        members = processes.indices if processes.shared else [jax.process_index()]
        # Told the processes, Orbax has them meet through JAX's coordinator. Otherwise it would use the devices,
        # which only the thread that takes the steps may do.
        self._options = self._ocp.options.MultiprocessingOptions(members[0], set(members))
        arrays = _array_handler()(
            primary_host=members[0], use_replica_parallel=False, enable_write_sharding_file=False
        )
        self._handler = self._ocp.PyTreeCheckpointHandler(
            use_compression=False,
            multiprocessing_options=self._options,
            type_handler_registry=self._ocp.type_handlers.create_type_handler_registry((jax.Array, arrays)),
            enable_pinned_host_transfer=False,
        )

    def save(self, arrays: dict[str, Array], complete: Complete) -> Future[None]:
        copies = {name: host_copy(array) for name, array in arrays.items()}
        written: Future[None] = Future()

        def write() -> None:
            try:
                if (snapshot := complete(copies)) is not None:
                    self._write(snapshot)
                written.set_result(None)
            except BaseException as error:
                written.set_exception(error)

        self._writer = threading.Thread(target=write, name="jaxflow-checkpoint", daemon=True)
        self._writer.start()
        return written

    def _read(self, source: Location, wanted: Wanted) -> Snapshot:
        stored = load_arrays(source / _RECORD, "orbax_checkpoint", VERSION)
        ocp, arrays = self._ocp, stored.arrays
        places = {}
        for name, shape in stored.info["shards"].items():
            like: Array = wanted.like.get(name)
            if like is not None or (wanted.others and not name.startswith("state")):
                sharding = None if is_key(like) or np.shape(like) != tuple(shape) else chosen_sharding(like)
                places[name] = on_host(sharding) if sharding and names_axes(sharding) else None
        if places:
            places["checksums"] = None
            how = {
                name: ocp.ArrayRestoreArgs(sharding=place)
                if place
                else ocp.RestoreArgs(restore_type=np.ndarray)
                for name, place in places.items()
            }
            request = ocp.args.PyTreeRestore(dict.fromkeys(how, 0), restore_args=how, partial_restore=True)
            with _orbax_errors(source, "read"):
                arrays |= ocp.PyTreeCheckpointHandler().restore(_orbax_path(source), args=request)
        return Snapshot(stored.info, arrays, str(source))

    def close(self) -> None:
        try:
            if self._writer.is_alive():
                self._writer.join(_LAST_WRITE_SECONDS if self._processes.shared else None)
        finally:
            super().close()

    def _verify(self, snapshot: Snapshot) -> None:
        info, arrays, source = snapshot
        if "checksums" in arrays and (
            name := first_damaged(arrays, arrays["checksums"], list(info["shards"]), self._processes)
        ):
            raise FormatError(f"{source} is damaged: the checksum of {name} does not match.")

    def _is_finished(self, source: Location) -> bool:
        return (source / _RECORD).exists()

    def _remove(self, source: Location) -> None:
        (source / _RECORD).remove()
        if source.local is None:
            _orbax_path(source).rmtree()
        else:
            with file_errors(source.local, "remove"):
                shutil.rmtree(source.local)

    def _write(self, snapshot: Snapshot) -> None:
        info, arrays, _ = snapshot
        target, is_leader = self.source_of(info), self._processes.is_leader
        shards = {name: array for name, array in arrays.items() if _suits_orbax(array)}
        if is_leader:
            (target / _RECORD).remove()  # of a damaged snapshot that this one replaces
            for each in self._directory.children():
                if each.name.startswith("step-") and ".orbax-checkpoint-tmp" in each.name:
                    self._remove(each)  # A killed run left it.
        if shards:
            tree = shards | {"checksums": checksum_table(shards)}
            with _orbax_errors(target, "write"):
                checkpointer = self._ocp.Checkpointer(self._handler, multiprocessing_options=self._options)
                checkpointer.save(_orbax_path(target), args=self._ocp.args.PyTreeSave(tree), force=True)
        if is_leader:
            rest = jax.device_get({name: array for name, array in arrays.items() if name not in shards})
            shapes = {name: array.shape for name, array in shards.items()}
            target.make_folder()
            save_arrays(target / _RECORD, "orbax_checkpoint", VERSION, info | {"shards": shapes}, rest)
            self._prune(info)


def _suits_orbax(array: Array) -> bool:
    """Orbax refuses an empty array and, among several processes, one that only this process has."""
    return (
        isinstance(array, jax.Array)
        and array.size > 0
        and (jax.process_count() == 1 or not array.is_fully_addressable)
    )


@functools.cache
def _array_handler() -> type:
    class Unplaced(import_orbax().type_handlers.ArrayHandler):  # type: ignore[misc]
        """Records arrays as NumPy's, so that Orbax reads them unprompted on a machine with other devices."""

        def typestr(self) -> str:
            return "np.ndarray"

    return Unplaced


def _orbax_path(location: Location) -> Any:
    return import_extra("etils.epath", "orbax").Path(str(location.absolute()))


@contextlib.contextmanager
def _orbax_errors(source: Location, action: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Orbax raises many kinds, a bare Exception among them.
        cause = error.__cause__ or error
        reason = str(cause).partition(" [source locations")[0]
        is_status = isinstance(cause, ValueError) and reason.partition(":")[0].isupper()
        is_out_of_reach = (
            not reason.startswith(_DAMAGE) if is_status else isinstance(cause, OSError | MemoryError)
        )
        if action == "read" and (isinstance(cause, FileNotFoundError) or not is_out_of_reach):
            raise FormatError(f"{source} is damaged ({reason}).") from error
        raise FileError(f"Cannot {action} {source}: {reason}") from error
