"""The column of a block whose rows vary in length, and what stages ask of any such column."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxflow.core.columns import object_array


@dataclass(frozen=True, eq=False)
class Sequences:
    """Row `i` is `values[starts[i]:stops[i]]`, so choosing rows copies no values and makes no Python object.

    It acts as an object array of those rows would, for code that need not know the difference.
    """

    values: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    dtype, ndim = np.dtype(object), 1

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def nbytes(self) -> int:
        return int((self.stops - self.starts).sum()) * self.values[:1].nbytes + 16 * len(self)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> Any:
        starts, stops = self.starts[rows], self.stops[rows]
        return Sequences(self.values, starts, stops) if starts.ndim else self.values[starts:stops]

    def __iter__(self) -> Iterator[np.ndarray]:
        values = self.values
        return iter([values[a:b] for a, b in zip(self.starts.tolist(), self.stops.tolist(), strict=True)])

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        return object_array(self)


class Offsets(NamedTuple):
    """Where sequences that lie end to end begin, for a source that need not have that in one array."""

    total: int  # steps
    before: Callable[[np.ndarray], np.ndarray]  # how many steps precede each of some sequences, or the end
    find: Callable[[np.ndarray], np.ndarray]  # the sequence that holds each of some steps

    @classmethod
    def of(cls, offsets: np.ndarray) -> "Offsets":
        first = int(offsets[0])
        return cls(
            int(offsets[-1]) - first,
            lambda sequences: offsets[sequences].astype(np.int64) - first,
            # In the offsets' own dtype, or NumPy would convert them all.
            lambda steps: np.searchsorted(offsets, (steps + first).astype(offsets.dtype), "right") - 1,
        )

    def between(self, start: int, stop: int) -> "Offsets":
        """Those of the sequences from `start` up to `stop`."""
        first, last = self.before(np.array([start, stop])).tolist()
        return Offsets(
            last - first,
            lambda sequences: self.before(sequences + start) - first,
            lambda steps: self.find(steps + first) - start,
        )


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, end to end."""
    return np.arange(counts.sum()) + (starts + counts - np.cumsum(counts)).repeat(counts)


def lengths_of(column: Any) -> np.ndarray:
    """The length of each row."""
    if isinstance(column, Sequences):
        return column.stops - column.starts
    return np.fromiter(map(len, column), np.int64, len(column))


def stretches_of(column: Any) -> list[np.ndarray]:
    """Arrays that hold the rows' values end to end. Rows that lie side by side share one, and none is a copy."""
    if isinstance(column, Sequences):
        is_first = np.append(True, column.starts[1:] != column.stops[:-1])[: len(column)]
        return list(Sequences(column.values, column.starts[is_first], column.stops[np.roll(is_first, -1)]))
    if column.ndim > 1:
        return [column.reshape(len(column) * column.shape[1], *column.shape[2:])]
    return list(map(np.asarray, column))  # A sparse row only becomes an array here.


def compacted(*columns: Sequences) -> Sequences:
    """The rows of these columns in turn, in a copy of their values and no others."""
    stretches = [stretch for column in columns for stretch in stretches_of(column)]
    offsets = np.append(0, np.concatenate([lengths_of(column) for column in columns]).cumsum())
    return Sequences(np.concatenate([columns[0].values[:0], *stretches]), offsets[:-1], offsets[1:])


def cut(column: Any, counts: Any) -> list[Any]:
    """Any column, in pieces of `counts` rows."""
    return [column[start:stop] for start, stop in itertools.pairwise([0, *np.cumsum(counts).tolist()])]


class Measured(np.ndarray):
    """A sequence as plain Python sees it in a pipeline: an array with a traced sequence's `.length`."""

    @property
    def length(self) -> np.int32:
        return np.int32(len(self))
