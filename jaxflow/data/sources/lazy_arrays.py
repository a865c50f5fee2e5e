"""`from_tensor_slices(lazy=True)`: arrays such as HDF5's and Zarr's, of which nothing is asked but slices."""

import contextlib
from typing import Any

import jax
import numpy as np

from jaxflow.core.aliases import Block, ElementSpec
from jaxflow.core.columns import Column, Source
from jaxflow.core.errors import DataError
from jaxflow.core.files import file_stamp
from jaxflow.core.source import CheckedSource
from jaxflow.core.spec import RaggedSpec, Spec, spec_bytes, spec_of

Sliceable = Any  # has a shape, a dtype, and slices along its first axis

# A chunk of one row is worth loading ahead only from this size on.
_LARGE_ROW_BYTES = 2**14


def is_sliceable(leaf: object) -> bool:
    """Whether a leaf is an array of some other library's."""
    is_known = isinstance(leaf, Column | np.ndarray | np.generic | jax.Array)
    return not is_known and all(hasattr(leaf, name) for name in ("shape", "dtype", "__getitem__"))


def lazy_column(array: Sliceable) -> Column:
    if not array.shape:
        raise DataError("is a scalar, which has no rows. Use from_tensors().")
    source = LazyArray(array)
    column = CheckedSource(source)
    column.reads_whole_blocks = source.blocks is not None
    column.loads_ahead = (
        source.blocks is None
        or max(source.blocks, default=0) > 1
        or spec_bytes(source.spec) >= _LARGE_ROW_BYTES
    )
    return column


class LazyArray(Source):
    """Its blocks are the array's chunks. Without any, it reads each run of rows by itself."""

    def __init__(self, array: Sliceable) -> None:
        self._array, self._length = array, int(array.shape[0])
        self.blocks = _chunk_rows(array)
        # h5py tells text and sequences in a dtype's metadata, and gives text as bytes unless it is asked.
        varying = (getattr(array.dtype, "metadata", None) or {}).get("vlen")
        self._sliced = array.asstr() if varying is str and hasattr(array, "asstr") else array
        self.spec = self._spec(varying)

    def _spec(self, varying: type | np.dtype | None) -> ElementSpec:
        shape, dtype = tuple(self._array.shape[1:]), self._array.dtype
        if varying is str or varying is bytes:
            return Spec(shape, varying)
        if varying is not None and not shape:
            return RaggedSpec((None,), varying)
        if not isinstance(dtype, np.dtype) or dtype.kind == "O":
            dtype = spec_of(np.asarray(self._array[0:1])).dtype
        fields = {name: dtype[name] for name in dtype.names or ()}
        if any(each.base.hasobject or each.base.names for each in fields.values() or [dtype]):
            raise DataError("holds Python objects or nested records. Use from_source(..., transform=).")
        return {name: Spec(shape + each.shape, each.base) for name, each in fields.items()} or Spec(
            shape, dtype
        )

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray) -> Block:
        rows, order = np.unique(indices, return_inverse=True)
        runs = [rows] if self.blocks else np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        parts = [np.asarray(self._sliced[int(run[0]) : int(run[-1]) + 1])[run - run[0]] for run in runs]
        batch = np.concatenate(parts)[order]
        return {name: batch[name] for name in self.spec} if isinstance(self.spec, dict) else batch

    def fingerprint(self) -> str | None:
        """An HDF5 file that is open for reading stands for what it holds."""
        array = self._array
        with contextlib.suppress(AttributeError, OSError):
            if (
                array.file.mode == "r"
                and array.file.driver == "sec2"
                and not (array.is_virtual or array.external)
            ):
                return f"{file_stamp(array.file.filename)}:{array.name}"
        return None


def _chunk_rows(array: Sliceable) -> list[int] | None:
    chunks = getattr(array, "chunks", None)
    if not isinstance(chunks, tuple | list) or not chunks:
        return None
    if isinstance(chunks[0], tuple | list):  # Dask lists every chunk's size.
        return list(chunks[0])
    whole, rest = divmod(int(array.shape[0]), max(int(chunks[0]), 1))
    return [int(chunks[0])] * whole + [rest] * (rest > 0)
