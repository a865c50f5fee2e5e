"""A checkpoint as a value, and what every way of storing them shares: the folder, its order and its pruning."""

import abc
import contextlib
import re
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import ClassVar, NamedTuple

from jaxflow.core.errors import FormatError, StateError
from jaxflow.core.files import file_errors
from jaxflow.core.locks import locked
from jaxflow.core.paths import Location
from jaxflow.core.processes import Processes
from jaxflow.core.storage import NewerFormatError
from jaxflow.train.aliases import Array, Json

_NAME = re.compile(r"step-(\d+)-epoch-(\d+)\.(safetensors|orbax)")


class Snapshot(NamedTuple):
    """One checkpoint. Once restored, its arrays are in the host's memory: NumPy's, or JAX's if they are split."""

    info: Json  # has the "step" and "epoch" by which checkpoints are ordered
    arrays: dict[str, Array]
    source: str = ""  # where it was restored from


# Makes a snapshot of a back end's copies of the arrays, or None if the run has gone wrong. It waits for the device.
Complete = Callable[[dict[str, Array]], Snapshot | None]


class Wanted(NamedTuple):
    """The arrays that a reader will use. A back end may give more, and may give them whole."""

    like: Mapping[str, Array]  # those of the state, each shaped and split as it is needed
    others: bool = True  # whether those outside the state are, such as a callback's


class Backend(abc.ABC):
    """Stores the snapshots of one run. Each process has one, and makes the same calls on it."""

    name: ClassVar[str]  # the value of `backend=`, with which each snapshot's name ends

    def __init__(self, directory: Location, keep: int | None, processes: Processes) -> None:
        self._directory, self._keep, self._processes = directory, keep, processes
        self._lock = contextlib.ExitStack()

    @abc.abstractmethod
    def save(self, arrays: dict[str, Array], complete: Complete) -> Future[None] | None:
        """Start to store a snapshot, wholly or not at all. None if this process has nothing to write.

        The `arrays` keep their shardings, and are donated next: queue copies of them, and do not wait.
        """

    @abc.abstractmethod
    def _read(self, source: Location, wanted: Wanted) -> Snapshot:
        """What this process needs of a snapshot. One that it finds damaged raises `FormatError`."""

    @abc.abstractmethod
    def _remove(self, source: Location) -> None: ...

    def _is_finished(self, source: Location) -> bool:
        return True

    def _verify(self, snapshot: Snapshot) -> None:
        """Raise `FormatError` for damage that shows only once every process has read its part."""
        return None

    def claim(self) -> bool:
        """Keep other runs out until `close`, where there are locks. False if one is there already."""
        if not self._processes.is_leader:
            return True
        self._directory.make_folder()
        if (path := self._directory.local) is None:
            return True
        with file_errors(path, "write to"), contextlib.suppress(BlockingIOError):
            self._lock.enter_context(locked(path))
            return True
        return False

    def close(self) -> None:
        """Give up the claim. A subclass first finishes writing."""
        self._lock.close()

    def source_of(self, info: Json) -> Location:
        """Where the snapshot of this `step` and `epoch` goes."""
        return self._directory / f"step-{info['step']:09d}-epoch-{info['epoch']:04d}.{self.name}"

    def sources(self) -> list[Location]:
        """Where the finished snapshots are, oldest first."""
        return list(filter(self._is_finished, self._begun()))

    def restore(self, source: Location, wanted: Wanted) -> Snapshot:
        """The snapshot at one of `sources`. If it is damaged for any process, all raise `FormatError`."""
        failure = None
        try:
            snapshot = self._read(source, wanted)
        except FormatError as error:
            if isinstance(error, NewerFormatError) or not self._processes.shared:
                raise
            failure = str(error)
        if self._processes.shared and (failure := self._processes.first(failure)):
            raise FormatError(failure)
        self._verify(snapshot)
        return snapshot

    def latest(self, wanted: Wanted) -> Snapshot | None:
        """The newest snapshot that is not damaged, or None if there are none at all."""
        sources, failures = self.sources(), ""
        if sum(self._processes.highest([len(sources), -len(sources)])):
            self._processes.refuse(
                StateError(
                    f"The processes see different checkpoints in {self._directory}. It must be shared by all."
                )
            )
        for source in reversed(sources):
            try:
                snapshot = self.restore(source, wanted)
            except NewerFormatError:
                raise
            except FormatError as error:
                failures += f"{error} "
                continue
            if failures:
                warnings.warn(f"{failures}Falling back to {source.name}.", stacklevel=2)
            return snapshot
        if failures:
            self._processes.refuse(
                FormatError(f"{failures}No earlier checkpoint is left; to start afresh, remove them.")
            )
        return None

    def _prune(self, info: Json) -> None:
        """Leave `keep` snapshots up to the one with this `info`, and the best."""
        if self._keep is None:
            return
        # Those that sort after it are damaged, and must not push out sound ones.
        older = [each for each in self._begun() if _order(each) < (info["epoch"], info["step"])]
        kept = list(filter(self._is_finished, older))[::-1][: self._keep - 1]
        kept += [self.source_of(info["best"])] if info.get("best") else []
        for old in older:
            if old.name not in [each.name for each in kept]:
                self._remove(old)

    def _begun(self) -> list[Location]:
        found = sorted(
            (each for each in self._directory.children() if _NAME.fullmatch(each.name)), key=_order
        )
        for source in found:
            if (other := source.name.rpartition(".")[2]) != self.name:
                self._processes.refuse(
                    StateError(
                        f"{self._directory} holds checkpoints of another back end. Use a new folder for a new run.\n"
                        f'    to read them:  jf.Checkpoint(..., backend="{other}")'
                    )
                )
        return found


def _order(source: Location) -> tuple[int, int]:
    step, epoch = re.findall(r"\d+", source.name)
    return int(epoch), int(step)
