"""A checkpoint as a value, and what it takes to store one."""

import abc
import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from jaxflow.core.errors import FormatError
from jaxflow.core.storage import NewerFormatError
from jaxflow.train.aliases import Array, Json


class Snapshot(NamedTuple):
    """One checkpoint. Once restored, its arrays are NumPy's."""

    info: Json  # has the "step" and "epoch" by which checkpoints are ordered
    arrays: dict[str, Array]
    source: str = ""  # where it was restored from


# Makes a snapshot of a back end's copies of the arrays, or None if the run has gone wrong. It waits for the device.
Complete = Callable[[dict[str, Array]], Snapshot | None]


class Backend(abc.ABC):
    """Stores the snapshots of one run. Each process has one, and makes the same calls on it."""

    @abc.abstractmethod
    def claim(self) -> bool:
        """Keep other runs out until `close`. False if one is there already."""

    @abc.abstractmethod
    def save(self, arrays: dict[str, Array], complete: Complete) -> Future[None] | None:
        """Start to store a snapshot, wholly or not at all. None if this process has nothing to write.

        The `arrays` keep their shardings, and are donated next: queue copies of them, and do not wait.
        """

    @abc.abstractmethod
    def sources(self) -> list[str]:
        """Where the stored snapshots are, oldest first."""

    @abc.abstractmethod
    def restore(self, source: str) -> Snapshot:
        """The snapshot at one of `sources`. A damaged one raises `FormatError`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Finish writing, and give up the claim."""

    def latest(self) -> Snapshot | None:
        """The newest snapshot that is not damaged, or None if there are none at all."""
        failures = ""
        for source in reversed(self.sources()):
            try:
                snapshot = self.restore(source)
            except NewerFormatError:
                raise
            except FormatError as error:
                failures += f"{error} "
                continue
            if failures:
                warnings.warn(f"{failures}Falling back to {os.path.basename(source)}.", stacklevel=2)
            return snapshot
        if failures:
            raise FormatError(f"{failures}No earlier checkpoint is left; to start afresh, remove them.")
        return None
