"""Records that stay in their files and are read by number."""

import contextlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxflow.core.errors import FormatError
from jaxflow.core.files import file_errors, file_stamp
from jaxflow.io.runs import offsets_of


class Spans:
    """The records of several files, each a span of bytes.

    A compressed file has no random access, so it is unpacked into a temporary file. No other file
    is held open, because a dataset may have thousands.

    Args:
        unpack: Gives a file's unpacked bytes in pieces, or None if it is not compressed.
        index: Gives the offsets in a file's bytes at which its records start, and the last one stops.
    """

    def __init__(
        self,
        paths: list[Path],
        unpack: Callable[[Path], Iterable[bytes] | None],
        index: Callable[[Path, memoryview], np.ndarray],
    ) -> None:
        self.paths, self._absolute = paths, [path.absolute() for path in paths]
        self._stamps = [file_stamp(path) for path in paths]
        self._spool: IO[bytes] | None = None
        self._spooled: set[int] = set()
        self._offsets = []
        for number, path in enumerate(paths):
            with file_errors(path):
                start = 0 if (pieces := unpack(path)) is None else self._add_to_spool(number, pieces)
                if self._spool is not None and pieces is not None:
                    content = _mapped(self._spool)
                else:
                    with self._open(number) as file:
                        content = _mapped(file)
                self._offsets.append(index(path, memoryview(content)[start:]) + start)
        self._firsts = offsets_of(np.array([len(offsets) - 1 for offsets in self._offsets]))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def fingerprint(self) -> str:
        return "|".join(self._stamps)

    def locate(self, row: int) -> tuple[Path, int]:
        """The file of a record, and its number there."""
        number = int(np.searchsorted(self._firsts, row, side="right")) - 1
        return self.paths[number], int(row - self._firsts[number])

    def blocks(self, size: int) -> Iterator[np.ndarray]:
        """All the rows, in groups of about `size` bytes."""
        for first, offsets in zip(self._firsts, self._offsets, strict=False):
            cuts = np.flatnonzero(np.diff(offsets[:-1] // size)) + 1
            yield from filter(len, np.split(first + np.arange(len(offsets) - 1), cuts))

    def read(self, rows: np.ndarray) -> tuple[bytes, np.ndarray, np.ndarray]:
        """Bytes that hold these records, and where each starts and stops in them."""
        unique, inverse = np.unique(rows, return_inverse=True)
        cuts = np.searchsorted(unique, self._firsts)
        pieces, sizes = [], [np.zeros(0, np.int64)]
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            local = unique[cuts[number] : cuts[number + 1]] - self._firsts[number]
            starts, stops = self._offsets[number][local], self._offsets[number][local + 1]
            sizes.append(stops - starts)
            # Neighbouring records are read together.
            apart = np.concatenate([[True], starts[1:] != stops[:-1], [True]])
            with file_errors(self.paths[number]), self._open(number) as file:
                for start, stop in zip(starts[apart[:-1]].tolist(), stops[apart[1:]].tolist(), strict=True):
                    file.seek(start)
                    pieces.append(file.read(stop - start))
        bounds = offsets_of(np.concatenate(sizes))
        return b"".join(pieces), bounds[inverse], bounds[inverse + 1]

    @contextlib.contextmanager
    def _open(self, number: int) -> Iterator[Any]:
        if number in self._spooled:
            # Threads and forked processes share the file's position, but each map has its own.
            assert self._spool is not None
            with mmap.mmap(self._spool.fileno(), 0, access=mmap.ACCESS_READ) as view:
                yield view
            return
        if file_stamp(self._absolute[number]) != self._stamps[number]:
            raise FormatError(f"{self.paths[number]} changed after it was opened. Open it again.")
        with open(self._absolute[number], "rb") as file:
            yield file

    def _add_to_spool(self, number: int, pieces: Iterable[bytes]) -> int:
        if self._spool is None:
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._spool.close)
        start = self._spool.seek(0, os.SEEK_END)
        with file_errors(f"a temporary copy of {self.paths[number]} in {tempfile.gettempdir()}", "write"):
            self._spool.writelines(pieces)
            self._spool.flush()
        self._spooled.add(number)
        return start


def _mapped(file: IO[bytes]) -> mmap.mmap | bytes:
    # The map is unmapped with its last view, which an error's traceback may hold.
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.seek(0, os.SEEK_END) else b""
