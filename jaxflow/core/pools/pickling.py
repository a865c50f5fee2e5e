"""Pickling functions, elements and errors that were defined in a script or a notebook."""

import contextlib
import functools
import io
import os
import pickle
import traceback
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from jaxflow.core.columns import mapped_file
from jaxflow.core.errors import ChangedFileError, UsageError
from jaxflow.core.extras import import_extra
from jaxflow.core.files import file_stamp

Reduced = tuple[Callable[..., object], tuple[object, ...]]

_TOO_LARGE_TO_SEND = 2**24  # bytes
_CACHED_FUNCTION = type(functools.cache(len))


@functools.cache
def _pickler() -> type[pickle.Pickler]:
    class Pickler(import_extra("cloudpickle", "processes").Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Reduced:
            # cloudpickle sends these by name, which a worker cannot look up. Each gets an empty cache instead.
            if type(value) is _CACHED_FUNCTION and (
                value.__module__ == "__main__" or "<" in getattr(value, "__qualname__", "")
            ):
                return _cached, (value.__wrapped__, value.cache_parameters())
            return _by_file(value) or super().reducer_override(value)

    return Pickler


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> Callable[..., object]:
    return functools.lru_cache(**parameters)(function)


def _by_file(value: object) -> Reduced | None:
    """A large array that is mapped from a file goes by the file's name, since it may not fit in memory."""
    whole = (
        mapped_file(value) if isinstance(value, np.ndarray) and value.nbytes >= _TOO_LARGE_TO_SEND else None
    )
    if whole is None or whole.mode != "r" or not os.path.exists(path := str(whole.filename)):
        return None
    assert isinstance(value, np.ndarray)
    start, stamp = (
        whole.offset + value.ctypes.data - whole.ctypes.data,
        getattr(whole, "stamp", file_stamp(path)),
    )
    return _mapped, (path, stamp, value.shape, value.dtype, start, value.strides)


def _mapped(path: str, stamp: str, *view: Any) -> np.ndarray:
    if file_stamp(path) != stamp:
        raise ChangedFileError(f"{path} is not the file that was mapped in the first process. Open it again.")
    shape, dtype, start, strides = view
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), start, strides)


def dump(value: object, file: IO[bytes]) -> None:
    _pickler()(file, pickle.HIGHEST_PROTOCOL).dump(value)


def dumps(value: object) -> bytes:
    dump(value, file := io.BytesIO())
    return file.getvalue()


def pickled_function(function: object, label: str) -> bytes:
    _pickler()  # A missing extra has an error of its own.
    try:
        return dumps(function)
    except Exception as error:
        raise UsageError(
            f"{label} cannot be sent to another process: {type(error).__name__}: {error}\n"
            '    open files, locks and connections inside the function, or use executor="threads"'
        ) from error


class Portable:
    """Unpickles as `function`: as it is then or, if that cannot be pickled, as it was at first.

    A function that opens a file on first use is no longer fit to travel once it has run in this process.
    """

    def __init__(self, function: Callable[..., object], label: str) -> None:
        self._function, self._first = function, pickled_function(function, label)

    def __reduce__(self) -> Reduced:
        try:
            return pickle.loads, (dumps(self._function),)
        except Exception:
            return pickle.loads, (self._first,)


def portable_error(error: BaseException) -> BaseException:
    """`error` or, if pickling would lose or change it, a stand-in. A note keeps the traceback."""
    note = "In a worker:\n" + "".join(traceback.format_exception(error)).rstrip()
    copy: BaseException = RuntimeError(f"{type(error).__name__}: {error}")
    with contextlib.suppress(Exception):
        if str(same := pickle.loads(dumps(error))) == str(error):
            copy = same
    copy.add_note(note)
    return copy
