"""Unpacked bytes that are kept on disk."""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterable
from typing import IO

from jaxflow.core.files import file_errors
from jaxflow.core.paths import Pieces


class Spool:
    """Copies of files in one temporary file, which has no name and so outlives no process."""

    def __init__(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._file: IO[bytes] | None = None
        self._starts: dict[Hashable, int] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Spool, ()

    def read(self, name: Hashable, pieces: Pieces, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        """Ranges of the copy called `name`, which is made from `pieces` if there is none yet."""
        if self._process != os.getpid():  # A forked process must not write to its parent's file.
            vars(self).update(vars(Spool()))
        if name not in self._starts:
            with self._lock, file_errors(f"a temporary copy of {name} in {tempfile.gettempdir()}", "write"):
                if name not in self._starts:
                    self._starts[name] = self._added(pieces)
        assert self._file is not None
        first = self._starts[name]
        # Threads share the file's position, and a map that stayed would count as memory.
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as view:
            return [view[first + start : first + stop] for start, stop in ranges]

    def _added(self, pieces: Pieces) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = self._file.seek(0, os.SEEK_END)
        self._file.writelines(pieces)
        self._file.flush()
        return start
