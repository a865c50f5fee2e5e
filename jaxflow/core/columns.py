"""Rows that stay on the host and are read by number.

A *block* is several elements side by side: a pytree whose leaves have one row per element.
A leaf is a dense array or, for strings and for rows of differing shapes, a one-dimensional
object array.
"""

import abc
import hashlib
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxflow.core.files import file_stamp
from jaxflow.core.spec import Spec, spec_of


class Column(abc.ABC):
    """Rows with random access. `from_tensor_slices` takes one wherever it takes an array."""

    @property
    @abc.abstractmethod
    def spec(self) -> Any:
        """The `Spec` of one row, or a pytree of them if a row has several fields."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, rows: np.ndarray) -> Any:
        """The block of these rows, which come in any order and may repeat. Must be thread-safe."""

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A string that changes when the rows do, so that a stale file cache is not used."""


class ArrayColumn(Column):
    """A NumPy array or memory map, with its 64-bit, date and string dtypes kept."""

    def __init__(self, array: np.ndarray, spec: Spec | None = None) -> None:
        self.array = array
        self._spec = spec or Spec(array.shape[1:], spec_of(array).dtype)

    @property
    def spec(self) -> Spec:
        return self._spec

    def __len__(self) -> int:
        return len(self.array)

    def read(self, rows: np.ndarray) -> np.ndarray:
        array = np.asarray(self.array)
        # take() is the faster, but it first copies all of an array that is not contiguous.
        block = array.take(rows, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[rows]
        if block.dtype.kind in "UST":
            return block.astype(object)
        return native(block)

    def fingerprint(self) -> str:
        return array_fingerprint(self.array)


def native(array: np.ndarray) -> np.ndarray:
    """`array` in this machine's byte order, the only one that JAX, specs and stored bytes know."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def object_array(items: Iterable[Any]) -> np.ndarray:
    """A one-dimensional object array, even where the items are arrays of one shape."""
    return np.fromiter(items, dtype=object)


def mapped_file(array: Any) -> np.memmap | None:
    """The memory map of which `array` is a view, if there is one."""
    found = None
    while array is not None:
        if isinstance(array, np.memmap) and array.filename is not None:
            found = array
        array = getattr(array, "base", None)
    return found


def array_fingerprint(array: np.ndarray) -> str:
    """A digest of an array's contents. A file mapped read-only is not read: its stamp stands in."""
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    whole = mapped_file(array)
    if whole is not None and whole.mode == "r" and os.path.exists(str(whole.filename)):
        start = whole.offset + array.ctypes.data - whole.ctypes.data
        stamp = getattr(whole, "stamp", None) or file_stamp(str(whole.filename))  # A cache keeps its own.
        digest.update(f"{stamp}:{start}:{array.strides}".encode())
    elif array.dtype.kind in "OT":
        for item in array.flat:
            text = array_fingerprint(item) if isinstance(item, np.ndarray) else ascii(item)
            digest.update(f"{text},".encode())
    else:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
