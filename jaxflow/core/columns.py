"""Rows that stay on the host and are read by number.

A *block* is several elements side by side: a pytree whose leaves have one row per element.
A leaf is a dense array; or `Sequences`, for stored rows that vary in length; or a one-dimensional
object array, for text and for whatever else plain Python made row by row.
"""

import abc
import hashlib
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxflow.core.aliases import Block, ElementSpec
from jaxflow.core.files import file_stamp
from jaxflow.core.spec import Spec, spec_of


class Source(abc.ABC):
    """The base class for a format of your own, which `Dataset.from_source` turns into a dataset.

    Set `spec` to the `Spec` of one row, or to a tuple or dict of them, and write `__len__` and `read`.
    If rows are stored in groups that are read together, set `blocks` to the number of rows in each group.
    Each call of `read` is then for the rows of one group.

    Examples:
        >>> class Squares(jf.Source):
        ...     spec = jf.Spec((), "int64")
        ...     def __len__(self):
        ...         return 4
        ...     def read(self, indices):
        ...         return indices**2
        >>> jf.Dataset.from_source(Squares()).to_arrays().tolist()
        [0, 1, 4, 9]
    """

    spec: ElementSpec
    blocks: Sequence[int] | None = None

    @abc.abstractmethod
    def __len__(self) -> int:
        """Return the number of rows, which must not change."""

    @abc.abstractmethod
    def read(self, indices: np.ndarray) -> Block:
        """Return the rows at `indices` as one batch, in the structure of `spec`.

        `indices` is an int64 array in any order, and may repeat a row. Each field of the batch is an array with
        a row for each index. A field that is text, or varies in size, is a list or a `Ragged`. For example:
        `return {"x": self.x[indices], "name": [self.names[i] for i in indices]}`.

        Several threads may call this at once, and a later call must not change an earlier batch.
        """

    def fingerprint(self) -> str | None:
        """Return text that changes whenever the rows do, so that `cache(filename)` can tell that it is stale.

        For example: `return f"{self.path}:{os.stat(self.path).st_mtime_ns}"`. This method is optional. Without
        it, `cache(filename)` reads every row to find out.
        """
        return None


class Column(Source):
    """A source whose batches are trusted to be blocks. `from_tensor_slices` takes one in place of an array."""

    @property
    @abc.abstractmethod
    def spec(self) -> ElementSpec: ...  # type: ignore[override]

    @abc.abstractmethod
    def fingerprint(self) -> str: ...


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
