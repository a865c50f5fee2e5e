"""What a local path and a URL have in common."""

import abc
import bisect
import io
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from jaxflow.core.errors import ChangedFileError

Range = tuple[int, int]  # where some bytes start and stop


class Location(abc.ABC):
    """A file or folder that may or may not exist. It can be pickled, and `str` gives it as users write it."""

    local: Path | None = None  # None for a URL

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def parent(self) -> "Location": ...

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    @abc.abstractmethod
    def absolute(self) -> "Location": ...

    @abc.abstractmethod
    def exists(self) -> bool: ...

    @abc.abstractmethod
    def is_folder(self) -> bool: ...

    @abc.abstractmethod
    def file(self) -> "File":
        """The file as it is now, or as it was in the listing that this location came from."""

    @abc.abstractmethod
    def children(self) -> list["Location"]:
        """The files and folders in this folder, sorted by name. A missing folder has none."""

    @abc.abstractmethod
    def files(self) -> dict[str, "File"]:
        """The files at any depth, hidden ones too, sorted by their names from here, such as `a/b.txt`."""

    @abc.abstractmethod
    def matches(self) -> list["Location"]:
        """What has this name or, as a glob pattern, matches it; sorted."""

    @abc.abstractmethod
    def read_bytes(self) -> bytes:
        """All that a small file holds now, never from a cache."""

    @abc.abstractmethod
    def on_disk(self) -> AbstractContextManager[Path]:
        """This file's path or, for a URL, that of a temporary copy. It is for libraries that need one."""

    @abc.abstractmethod
    def write(self) -> AbstractContextManager[BinaryIO]:
        """A seekable file that appears here whole when the block ends, or not at all if it raises."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Remove this file, if it exists."""

    @abc.abstractmethod
    def make_folder(self) -> None:
        """Make this folder and its parents, where there are such things. No bucket is made."""


@dataclass(frozen=True, eq=False)
class File(abc.ABC):
    """A file as it was when it was found. It holds nothing open, and can be pickled and shared by threads.

    If the file has since gone, changed or cannot be reached, reading raises a `FatalRecordError` that names it.
    """

    location: Location
    size: int
    version: str  # a modification time or a checksum, where the storage gives one
    address: str  # its absolute path or its URL, whatever the working folder or a link's signature

    def __str__(self) -> str:
        return str(self.location)

    @property
    def stamp(self) -> str:
        """A string that changes when the file does, but not when its folder is moved."""
        return f"{self.location.name}:{self.size}:{self.version}"

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        start, stop = int(start), self.size if stop is None else min(int(stop), self.size)
        return self.read_apart([(start, stop)])[0] if start < stop else b""

    def read_ranges(self, ranges: Sequence[Range], gap: int = 0) -> list[bytes]:
        """The bytes of each `(start, stop)`, cut at the end of the file. Those of a URL are fetched together.

        Ranges that overlap, or lie at most `gap` bytes apart, are read as one.
        """
        views = self.view_ranges(ranges, gap)
        return [view.obj if len(view) == len(view.obj) else bytes(view) for view in views]  # type: ignore[arg-type, misc]

    def view_ranges(self, ranges: Sequence[Range], gap: int = 0) -> list[memoryview]:
        """Like `read_ranges`, without copying each range out of what was read."""
        ranges = [(int(start), min(int(stop), self.size)) for start, stop in ranges]
        merged: list[Range] = []
        for start, stop in sorted(each for each in ranges if each[0] < each[1]):
            if merged and start <= merged[-1][1] + gap:
                merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
            else:
                merged.append((start, stop))
        starts, contents = [start for start, _ in merged], self.read_apart(merged) if merged else []

        def cut(start: int, stop: int) -> memoryview:
            at = bisect.bisect_right(starts, start) - 1
            return memoryview(contents[at])[start - starts[at] : stop - starts[at]]

        return [cut(start, stop) if start < stop else memoryview(b"") for start, stop in ranges]

    @abc.abstractmethod
    def open(self, buffered: bool = True) -> BinaryIO:
        """A seekable file. Unless it is `buffered`, it fetches exactly what each `read` asks for."""

    @abc.abstractmethod
    def read_apart(self, ranges: list[Range]) -> list[bytes]:
        """The bytes of ranges that are sorted, apart and within the file."""

    def _changed(self, size: int) -> ChangedFileError:
        sizes = f" (it had {self.size:,} bytes, and has {size:,})" * (size != self.size)
        return ChangedFileError(f"{self} changed after it was opened{sizes}. Open it again.")


class RangeReader(io.RawIOBase):
    """A `File` with a position."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"{self._file} is too short")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        data = self._file.read(self._position, None if size is None or size < 0 else self._position + size)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
