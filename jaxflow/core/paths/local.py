"""Paths of this machine's file system."""

import contextlib
import glob
import mmap
import os
import stat
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from jaxflow.core.errors import LostFileError, UnreachableFileError
from jaxflow.core.files import atomic_write, file_errors
from jaxflow.core.paths.location import File, Location, Range

_QUICKER_TO_READ = 1 << 16  # bytes


class LocalPath(Location):
    local: Path

    def __init__(self, path: Path) -> None:
        self.local = path

    def __str__(self) -> str:
        return str(self.local)

    @property
    def name(self) -> str:
        return self.local.name

    @property
    def parent(self) -> Location:
        return LocalPath(self.local.parent)

    def __truediv__(self, name: str) -> Location:
        return LocalPath(self.local / name)

    def absolute(self) -> Location:
        return LocalPath(self.local.absolute())

    def exists(self) -> bool:
        return os.path.exists(self.local)

    def is_folder(self) -> bool:
        return os.path.isdir(self.local)

    def file(self) -> File:
        with file_errors(self.local):
            status = os.stat(self.local)
            if stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError(21, "Is a directory")
            if not stat.S_ISREG(status.st_mode):
                raise OSError("it is a pipe or a device, which cannot be read twice. Copy it to a file")
        return LocalFile(self, status.st_size, str(status.st_mtime_ns), str(self.local.absolute()))

    def children(self) -> list[Location]:
        with file_errors(self.local):
            return [self / name for name in sorted(os.listdir(self.local))] if self.is_folder() else []

    def files(self) -> dict[str, File]:
        with file_errors(self.local):
            paths = {path.relative_to(self.local).as_posix(): path for path in self.local.rglob("*")}
            return {name: LocalPath(paths[name]).file() for name in sorted(paths) if paths[name].is_file()}

    def matches(self) -> list[Location]:
        if self.exists():
            return [self]
        paths = map(Path, glob.glob(str(self), recursive=True))
        return [LocalPath(path) for path in sorted(paths, key=lambda path: path.parts)]

    def read_bytes(self) -> bytes:
        with file_errors(self.local):
            return self.local.read_bytes()

    def on_disk(self) -> AbstractContextManager[Path]:
        return contextlib.nullcontext(self.local)

    def write(self) -> AbstractContextManager[BinaryIO]:
        return atomic_write(self.local)

    def remove(self) -> None:
        with file_errors(self.local, "remove"):
            self.local.unlink(missing_ok=True)

    def make_folder(self) -> None:
        with file_errors(self.local, "make"):
            self.local.mkdir(parents=True, exist_ok=True)


class LocalFile(File):
    def open(self, buffered: bool = True) -> BinaryIO:
        try:
            file = open(self.address, "rb", -1 if buffered else 0)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from error
        try:
            self._check(file)
        except BaseException:
            file.close()
            raise
        return file

    def read_apart(self, ranges: list[Range]) -> list[bytes]:
        contents = []
        with self.open() as file:
            try:
                for start, stop in ranges:
                    file.seek(start)
                    contents.append(file.read(stop - start))
            except OSError as error:
                raise self._failure(error) from error
            self._check(file)
        return contents

    def mapped(self) -> memoryview | None:
        """Its bytes, which are unmapped with their last view. None if it is empty, or cannot be mapped."""
        with self.open(buffered=False) as file, contextlib.suppress(OSError, ValueError):
            if self.size <= _QUICKER_TO_READ:
                return memoryview(file.read()) or None
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return None

    def _check(self, file: BinaryIO) -> None:
        status = os.fstat(file.fileno())
        if (status.st_size, str(status.st_mtime_ns)) != (self.size, self.version):
            raise self._changed(status.st_size)

    def _failure(self, error: OSError) -> UnreachableFileError:
        kind = LostFileError if isinstance(error, FileNotFoundError) else UnreachableFileError
        failure = kind(f"Cannot read {self}: {error.strerror or error}.")
        failure.errno = error.errno
        return failure
