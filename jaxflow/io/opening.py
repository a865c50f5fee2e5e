"""Finding and opening input files, with failures as errors that name them."""

import contextlib
import glob
import gzip
import inspect
import io
import os
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from jaxflow.core.errors import ArgumentError, Error, FormatError, MissingFileError, UsageError
from jaxflow.core.files import PathLike, file_errors, refuse_url

GZIP_MAGIC = b"\x1f\x8b"
Paths = PathLike | Iterable[PathLike]


class DataWarning(Error, UserWarning):
    """A file was read, but something in it was filled in, skipped or left as text."""


def warn(message: str) -> None:
    """Issue a `DataWarning` at the line that called into jaxflow."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("jaxflow."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, DataWarning, stacklevel=level)


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a path, not {type(path).__name__}.")
    refuse_url(path)
    return Path(path).expanduser()


def expand_paths(paths: Paths) -> list[Path]:
    """The files meant by a path, a glob pattern (its matches sorted) or a list of either."""
    found: list[Path] = []
    for path in map(
        as_path, paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    ):
        matches = [path] if os.path.exists(path) else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise MissingFileError(f"Cannot read {path}: no file has that name or matches it.")
        found += matches
    if not found:
        raise ArgumentError("The list of files is empty.")
    return found


@contextlib.contextmanager
def open_bytes(path: PathLike) -> Iterator[Any]:
    """A file's bytes, unpacked if they are gzipped, whatever the file is called."""
    with file_errors(path), open(as_path(path), "rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == GZIP_MAGIC else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise FormatError(f"{path} is a cut or damaged gzip file ({error}). Fetch it again.") from error


@contextlib.contextmanager
def open_text(path: PathLike, encoding: str = "utf-8-sig", **options: Any) -> Iterator[TextIO]:
    """A file's text. Unless `newline` says otherwise, every kind of line end reads as LF."""
    with (
        open_bytes(path) as file,
        decoding_errors(path, encoding),
        io.TextIOWrapper(file, encoding, **options) as text,
    ):
        yield text


@contextlib.contextmanager
def decoding_errors(place: Any, encoding: str) -> Iterator[None]:
    try:
        "".encode(encoding)
    except LookupError:
        raise ArgumentError(f"{encoding!r} is not an encoding that Python knows.") from None
    try:
        yield
    except UnicodeError as error:
        raise FormatError(
            f"{place} is not {encoding.removesuffix('-sig')} text ({error}). "
            'Save it as UTF-8, or name its encoding, such as encoding="cp1252" or "utf-16".'
        ) from error
