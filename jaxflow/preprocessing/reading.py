"""The data given to `adapt`, as a stream of NumPy arrays without padding."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.device import is_traced
from jaxflow.core.errors import ArgumentError, DataError, UsageError
from jaxflow.core.padding import Masked, Padded

_BLOCK_VALUES = 2**20


class Piece(NamedTuple):
    """An element of the data, or all of it if `whole`. Then the first axis is known to be rows."""

    array: np.ndarray
    whole: bool


def pieces(data: Any, steps: int | None, place: str) -> Iterator[Piece]:
    """An array as one piece, and anything else element by element."""
    steps = None if steps is None else integer(steps, "steps", 1)
    if hasattr(data, "element_spec"):
        if steps is None and data._is_endless:
            raise ArgumentError(f"{place}: the dataset is endless. Give steps=, or adapt before repeat().")
        data = (data if steps is None else data.take(steps)).as_numpy_iterator()
    elif is_traced(data[:1] if isinstance(data, list) else data):
        raise UsageError(f"{place} runs on the host, so it cannot take traced values. Adapt before jit.")
    elif isinstance(data, Mapping | str | bytes) or not isinstance(data, Iterable | Masked | Padded):
        raise UsageError(f"{place} takes an array, a list or a dataset, not a {type(data).__name__}.")
    elif hasattr(data, "__array__") or (isinstance(data, list | tuple) and _is_regular(data)):
        yield Piece(np.atleast_1d(as_array(data))[:steps], True)
        return
    for element in itertools.islice([data] if isinstance(data, Masked | Padded) else data, steps):
        yield from _unpadded(element, place)


def as_array(data: Any) -> np.ndarray:
    """`data` as an array. Python's strings stay objects, since fixed-width text takes the longest's room."""
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return np.asarray(data, object if isinstance(first, str | bytes | None) else None)


def blocks(data: Iterable[Piece]) -> Iterator[tuple[np.ndarray, int]]:
    """Arrays of a few megabytes whose first axis is rows, each with the rank of the pieces in it."""
    for (shape, whole), group in itertools.groupby(data, lambda piece: (piece.array.shape, piece.whole)):
        arrays = (piece.array for piece in group)
        rows = max(1, _BLOCK_VALUES // max(1, math.prod(shape[whole:])))
        if whole:
            for array in arrays:
                yield from ((array[start : start + rows], array.ndim) for start in range(0, shape[0], rows))
        else:
            while chunk := list(itertools.islice(arrays, min(rows, 4096))):
                yield np.stack(chunk), len(shape)


def _is_regular(rows: Any) -> bool:
    return len({len(row) if isinstance(row, list | tuple) else getattr(row, "shape", ()) for row in rows}) < 2


def _unpadded(element: Any, place: str) -> Iterator[Piece]:
    rows: Any = slice(None)
    if isinstance(element, Masked):
        element, rows = element.data, np.asarray(element.mask)
    if isinstance(element, Mapping | tuple):
        pick = f"row: row[{next(iter(element))!r}]" if isinstance(element, Mapping) else "x, *rest: x"
        raise DataError(
            f"{place} takes one field, but the elements have {len(element)}.\n"
            f"    write:  adapt(dataset.map(lambda {pick}))"
        )
    if isinstance(element, Padded):
        data, length = jax.device_get((element.data, element.length))
        for row, size in zip(data[rows], length[rows], strict=True):
            yield Piece(row[:size], False)
    else:
        array = as_array(element)
        yield Piece(array[rows] if array.ndim else array, False)
