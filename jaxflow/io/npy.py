"""NumPy's `.npy` and `.npz` files."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import BinaryIO

import numpy as np

from jaxflow.core.columns import ArrayColumn
from jaxflow.core.errors import ArgumentError, DataError, Error, FormatError
from jaxflow.core.files import PathLike, file_errors
from jaxflow.core.lazy import LazyColumn
from jaxflow.core.paths import File, Location, StorageOptions, locate
from jaxflow.core.spec import Spec
from jaxflow.data.dataset import Dataset

_DAMAGE = (
    *(ValueError, EOFError, SyntaxError, TypeError, OverflowError, MemoryError, NotImplementedError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)
_BLOCK_BYTES = 1 << 21  # Seeded block shuffles depend on this.


def read_npy(
    path: PathLike | Location, *, columns: Sequence[str] | None = None, storage_options: StorageOptions = None
) -> Dataset:
    """The rows of a `.npy` file, which is memory-mapped, or of a `.npz` file, which is loaded.

    A `.npz` file and a structured array yield dicts, of the arrays that `columns` names or else
    of all. Pickled arrays are refused. The rows of a `.npy` file at a URL are fetched when they are needed.
    """
    arrays = _load(locate(path, storage_options), [columns] if isinstance(columns, str) else columns)
    shapes = {name: array.shape for name, array in arrays.items()}
    if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
        found = f"shape {shapes[None]}" if None in shapes else f"shapes {shapes}"
        raise DataError(
            f"{path} has {found}, but a dataset needs arrays with one common number of rows. "
            "Pick such arrays with columns=[...]."
        )
    rows = {
        name: array if isinstance(array, _RemoteRows) else ArrayColumn(array)
        for name, array in arrays.items()
    }
    return Dataset.from_tensor_slices(rows.get(None, rows))


def _load(path: Location, columns: Sequence[str] | None) -> "Mapping[str | None, np.ndarray | _RemoteRows]":
    def chosen(names: Sequence[str]) -> Sequence[str]:
        if missing := [name for name in columns or () if name not in names]:
            raise ArgumentError(f"{path} has no array {missing[0]!r}. Its named arrays are {list(names)}.")
        return names if columns is None else columns

    try:
        found = path.file()
        with file_errors(path.local or path.name), found.open() as file:
            is_archive = file.read(2) == b"PK"
            file.seek(0)
            if is_archive:
                with np.load(file) as archive:
                    return {name: np.asarray(archive[name]) for name in chosen(archive.files)}
            if path.local:
                array = np.lib.format.open_memmap(path.local, mode="r")
            elif rows := _RemoteRows.of(found, file):
                chosen(())
                return {None: rows}
            else:
                file.seek(0)
                array = np.load(file)
            return {name: array[name] for name in chosen(array.dtype.names or ())} or {None: array}
    except Error:
        raise
    except _DAMAGE as error:
        raise FormatError(
            f"{path} is damaged, holds pickled objects or is not a NumPy file ({error}). "
            "Save plain arrays with np.save or np.savez."
        ) from error


class _RemoteRows(LazyColumn):
    def __init__(self, file: File, start: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._file, self._start, self.shape, self._dtype = file, start, shape, dtype
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if start + shape[0] * self._row_bytes > file.size:
            raise FormatError(
                f"{file} is cut short: its header promises {dtype} of shape {shape}. Fetch it again."
            )
        step = max(_BLOCK_BYTES // self._row_bytes, 1)
        self.blocks = np.diff([*range(0, shape[0], step), shape[0]]).tolist()

    @classmethod
    def of(cls, file: File, opened: BinaryIO) -> "_RemoteRows | None":
        """None unless the array's rows are plain, and lie one after another."""
        formats = np.lib.format
        read_header = {1: formats.read_array_header_1_0, 2: formats.read_array_header_2_0}
        if (version := formats.read_magic(opened)[0]) not in read_header:
            return None
        shape, is_fortran, dtype = read_header[version](opened)
        if is_fortran or dtype.kind in "OV" or min([*shape, len(shape), dtype.itemsize]) < 1:
            return None
        return cls(file, opened.tell(), shape, dtype)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape[1:], self._dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def fingerprint(self) -> str:
        return f"npy:{self._file.stamp}"

    def read_block(self, rows: np.ndarray) -> np.ndarray:
        first, stop = int(rows.min()), int(rows.max()) + 1
        data = self._file.read(self._start + first * self._row_bytes, self._start + stop * self._row_bytes)
        return ArrayColumn(np.frombuffer(data, self._dtype).reshape(-1, *self.shape[1:])).read(rows - first)
