"""Atomic writes, and operating-system failures as errors that name the file."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxflow.core.errors import Error, FileError, MissingFileError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def file_errors(path: PathLike, action: str = "read") -> Iterator[None]:
    """Turn an `OSError` into a `FileError` that names `path` and keeps the errno."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        failure = kind(f"Cannot {action} {path}: {error.strerror or error}.")
        failure.errno = error.errno
        raise failure from error


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` only once it is wholly on disk."""
    target = Path(path)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    with file_errors(path, "write"):
        try:
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)


def file_stamp(path: PathLike) -> str:
    """A string that changes when the file does, but not when its folder is moved."""
    with file_errors(path):
        status = os.stat(path)
    return f"{Path(path).name}:{status.st_size}:{status.st_mtime_ns}"
