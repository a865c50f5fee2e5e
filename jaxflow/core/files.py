"""Local paths, atomic writes, and operating-system failures as errors that name the file."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxflow.core.errors import ArgumentError, Error, FileError, MissingFileError
from jaxflow.core.locks import locked

PathLike = str | os.PathLike[str]

# pathlib turns "s3://bucket" into "s3:/bucket". A scheme of one letter is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*::)*[A-Za-z][A-Za-z0-9+.-]+:(/|$)")


def is_url(path: PathLike) -> bool:
    return _URL.match(str(path)) is not None


def refuse_url(path: PathLike) -> None:
    """Keep a URL from being taken for a local folder named `s3:`. `file_errors` calls this."""
    if is_url(path):
        raise ArgumentError(
            f"{path} is a URL, and only a path of the file system will do here. Copy the files or "
            "mount the bucket, and give that path. (For a local folder with such a name, give its absolute path.)"
        )


@contextlib.contextmanager
def file_errors(path: PathLike, action: str = "read") -> Iterator[None]:
    """Turn an `OSError` into a `FileError` that names `path` and keeps the errno."""
    refuse_url(path)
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
    with file_errors(path, "write"), _new_partial(target) as partial:
        with open(partial, "r+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)


@contextlib.contextmanager
def _new_partial(target: Path) -> Iterator[Path]:
    """An empty file beside `target`, locked so that it can be told from one that a killed writer left."""
    clear_partials(target)
    while True:
        partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
        partial.touch(exist_ok=False)
        with contextlib.ExitStack() as stack:
            stack.callback(partial.unlink, missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(locked(partial, wait=True))
            if partial.exists():  # Another writer may have cleared it before it was locked.
                yield partial
                return


def clear_partials(target: Path) -> None:
    """Remove what killed writers of `target` left behind."""
    names, start = [], f".{target.name}."
    # A glob would compile a pattern for each target, which takes milliseconds.
    with contextlib.suppress(OSError):
        names = [name for name in os.listdir(target.parent) if name.startswith(start)]
    for partial in (target.with_name(name) for name in names if name[len(start) :].endswith(".partial")):
        with contextlib.suppress(OSError), locked(partial) as abandoned:
            if abandoned:
                partial.unlink()


def file_stamp(path: PathLike, opened: BinaryIO | None = None) -> str:
    """A string that changes when the file does, but not when its folder is moved.

    With `opened`, it stands for that file, even if another has since taken its name.
    """
    with file_errors(path):
        status = os.stat(path if opened is None else opened.fileno())
    return f"{Path(path).name}:{status.st_size}:{status.st_mtime_ns}"
