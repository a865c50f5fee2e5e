"""NumPy's `.npy` and `.npz` files."""

import tokenize
import zipfile
import zlib
from collections.abc import Sequence

import numpy as np

from jaxflow.core.columns import ArrayColumn
from jaxflow.core.errors import ArgumentError, DataError, Error, FormatError
from jaxflow.core.files import PathLike, file_errors
from jaxflow.data.dataset import Dataset
from jaxflow.io.opening import as_path

_DAMAGE = (
    *(ValueError, EOFError, SyntaxError, TypeError, OverflowError, MemoryError, NotImplementedError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def read_npy(path: PathLike, *, columns: Sequence[str] | None = None) -> Dataset:
    """The rows of a `.npy` file, which is memory-mapped, or of a `.npz` file, which is loaded.

    A `.npz` file and a structured array yield dicts, of the arrays that `columns` names or else
    of all. Pickled arrays are refused.
    """
    arrays = _load(path, [columns] if isinstance(columns, str) else columns)
    shapes = {name: array.shape for name, array in arrays.items()}
    if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
        found = f"shape {shapes[None]}" if None in shapes else f"shapes {shapes}"
        raise DataError(
            f"{path} has {found}, but a dataset needs arrays with one common number of rows. "
            "Pick such arrays with columns=[...]."
        )
    rows = {name: ArrayColumn(array) for name, array in arrays.items()}
    return Dataset.from_tensor_slices(rows.get(None, rows))


def _load(path: PathLike, columns: Sequence[str] | None) -> dict[str | None, np.ndarray]:
    def chosen(names: Sequence[str]) -> Sequence[str]:
        if missing := [name for name in columns or () if name not in names]:
            raise ArgumentError(f"{path} has no array {missing[0]!r}. Its named arrays are {list(names)}.")
        return names if columns is None else columns

    try:
        with file_errors(path), open(as_path(path), "rb") as file:
            if file.peek(2)[:2] == b"PK":
                with np.load(file) as archive:
                    return {name: np.asarray(archive[name]) for name in chosen(archive.files)}
            array = np.lib.format.open_memmap(as_path(path), mode="r")
            return {name: array[name] for name in chosen(array.dtype.names or ())} or {None: array}
    except Error:
        raise
    except _DAMAGE as error:
        raise FormatError(
            f"{path} is damaged, holds pickled objects or is not a NumPy file ({error}). "
            "Save plain arrays with np.save or np.savez."
        ) from error
