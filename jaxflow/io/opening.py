"""Finding and opening input files, with failures as errors that name them."""

import contextlib
import inspect
import io
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from jaxflow.core.errors import ArgumentError, Error, FormatError, UsageError, shown
from jaxflow.core.files import PathLike, file_errors, refuse_url
from jaxflow.core.paths import Location, locate, pieces_of
from jaxflow.io.compression import PieceReader, unpacking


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


def column_names(columns: Iterable[str] | None) -> list[str] | None:
    names = (
        None if columns is None else [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
    )
    if names == [] or not all(isinstance(name, str) for name in names or ()):
        raise ArgumentError(
            f"columns must name at least one column, or be None for all, not {shown(columns)}."
        )
    return names


@contextlib.contextmanager
def open_bytes(path: PathLike | Location) -> Iterator[Any]:
    """A file's bytes from its start, unpacked if they are gzip or zstd, whatever the file is called."""
    location = locate(path)
    file: io.BufferedReader[Any]
    with contextlib.ExitStack() as stack:
        if location.local is None:
            file = io.BufferedReader(PieceReader(next(pieces_of([location.file()], gradually=True))))
        else:
            stack.enter_context(file_errors(location.local))
            file = stack.enter_context(open(location.local, "rb"))
        yield stack.enter_context(unpacking(file, location))


@contextlib.contextmanager
def open_text(path: PathLike | Location, encoding: str = "utf-8-sig", **options: Any) -> Iterator[TextIO]:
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
