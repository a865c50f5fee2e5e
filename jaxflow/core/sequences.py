"""The column of a block whose rows vary in length, and what stages ask of any such column."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxflow.core.columns import object_array

_SHORT_BYTES = 4096
# Too few to start Python's garbage collector, whose full passes take longer than all the copying.
_VIEWS_AT_ONCE = 256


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
    def places(self) -> "Places":
        return Places([self.values], np.zeros(len(self), np.int64), self.starts, self.stops)

    @property
    def nbytes(self) -> int:
        arrays, _, starts, stops = self.places
        return int((stops - starts).sum()) * max(each[:1].nbytes for each in arrays) + 16 * len(self)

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


class Places(NamedTuple):
    """Row `i` is `arrays[owners[i]][starts[i]:stops[i]]`. The arrays differ in length alone."""

    arrays: Sequence[np.ndarray]
    owners: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def sliced(self, arrays: Sequence[Any], rows: slice = slice(None)) -> list[Any]:
        """Each row's part of these arrays, or of views of them."""
        starts, stops = self.starts[rows].tolist(), self.stops[rows].tolist()
        if len(arrays) == 1:
            array = arrays[0]
            return [array[start:stop] for start, stop in zip(starts, stops, strict=True)]
        spans = zip(self.owners[rows].tolist(), starts, stops, strict=True)
        return [arrays[owner][start:stop] for owner, start, stop in spans]

    def joined(self) -> np.ndarray:
        """A copy of the rows' values, end to end."""
        arrays, first = self.arrays, self.arrays[0]
        runs = Places(arrays, *joined_ranges(*self[1:]))
        steps = int((runs.stops - runs.starts).sum())
        are_short = steps * first[:1].nbytes < _SHORT_BYTES * len(runs.starts)
        if not (are_short and _are_plain(arrays)):
            return np.concatenate([first[:0], *runs.sliced(arrays)])
        # Python joins short pieces in two thirds of the time that NumPy takes.
        values = np.empty((steps, *first.shape[1:]), first.dtype)
        raw, views, filled = values.reshape(-1).view(np.uint8).data, [each.data for each in arrays], 0
        for at in range(0, len(runs.starts), _VIEWS_AT_ONCE):
            some = b"".join(runs.sliced(views, slice(at, at + _VIEWS_AT_ONCE)))
            raw[filled : filled + len(some)] = some
            filled += len(some)
        return values


def _are_plain(arrays: Sequence[np.ndarray]) -> bool:
    """Whether a `memoryview` can show these arrays of one dtype, as it cannot dates or JAX's narrow floats."""
    dtype = arrays[0].dtype
    is_number = dtype.kind in "biuf" and dtype.isnative and issubclass(dtype.type, np.number | np.bool_)
    return is_number and all(each.size and each.flags.c_contiguous for each in arrays)


class Scattered(Sequences):
    """Rows that lie in several arrays, such as shards. They are copied into one only if `values` is asked for."""

    def __init__(self, places: Places) -> None:
        self._places = places

    @classmethod
    def of(cls, columns: Sequence[Sequences]) -> "Scattered":
        """The rows of these columns in turn."""
        arrays, owners, starts, stops = zip(*(column.places for column in columns), strict=True)
        firsts = itertools.accumulate(map(len, arrays), initial=0)
        renumbered = [own + first for own, first in zip(owners, firsts, strict=False)]
        return cls(Places([*itertools.chain(*arrays)], *map(np.concatenate, (renumbered, starts, stops))))

    @property
    def places(self) -> Places:
        return self._places

    @cached_property
    def values(self) -> np.ndarray:  # type: ignore[override]
        return self.places.joined()

    @cached_property
    def starts(self) -> np.ndarray:  # type: ignore[override]
        return self.stops - lengths_of(self)

    @cached_property
    def stops(self) -> np.ndarray:  # type: ignore[override]
        return np.cumsum(lengths_of(self))

    def __len__(self) -> int:
        return len(self.places.owners)

    def __getitem__(self, rows: Any) -> Any:
        arrays = self.places.arrays
        owners, starts, stops = (each[rows] for each in self.places[1:])
        return (
            Scattered(Places(arrays, owners, starts, stops)) if owners.ndim else arrays[owners][starts:stops]
        )

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.places.sliced(self.places.arrays))

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, ...]]:
        return Sequences, (self.values, self.starts, self.stops)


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
    shifts = (starts + counts - counts.cumsum()).repeat(counts)
    return np.arange(len(shifts)) + shifts


def joined_ranges(owners: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, ...]:
    """The same ranges, with those that follow one another and have one owner made one."""
    is_edge = np.ones(len(starts) + 1, bool)
    is_edge[1:-1] = (starts[1:] != stops[:-1]) | (owners[1:] != owners[:-1])
    (edges,) = is_edge.nonzero()
    if len(edges) > len(starts):
        return owners, starts, stops
    return owners[edges[:-1]], starts[edges[:-1]], stops[edges[1:] - 1]


def are_alike(columns: Sequence[Any]) -> bool:
    """Whether these are all `Sequences`, with steps of one shape and dtype."""
    if not all(isinstance(column, Sequences) for column in columns):
        return False
    return len({(first.shape[1:], first.dtype) for first in (each.places.arrays[0] for each in columns)}) == 1


def lengths_of(column: Any) -> np.ndarray:
    """The length of each row."""
    if isinstance(column, Sequences):
        _, _, starts, stops = column.places
        return stops - starts
    return np.fromiter(map(len, column), np.int64, len(column))


def stretches_of(column: Any) -> list[np.ndarray]:
    """Arrays that hold the rows' values end to end. Rows that lie side by side share one, and none is a copy."""
    if isinstance(column, Sequences):
        arrays, *spans = column.places
        return Places(arrays, *joined_ranges(*spans)).sliced(arrays)
    if column.ndim > 1:
        return [column.reshape(len(column) * column.shape[1], *column.shape[2:])]
    return list(map(np.asarray, column))  # A sparse row only becomes an array here.


def compacted(*columns: Sequences) -> Sequences:
    """The rows of these columns in turn, in a copy of their values and no others."""
    rows = Scattered.of(columns)
    return Sequences(rows.values, rows.starts, rows.stops)


def cut(column: Any, counts: Any) -> list[Any]:
    """Any column, in pieces of `counts` rows."""
    return [column[start:stop] for start, stop in itertools.pairwise([0, *np.cumsum(counts).tolist()])]


class Measured(np.ndarray):
    """A sequence as plain Python sees it in a pipeline: an array with a traced sequence's `.length`."""

    @property
    def length(self) -> np.int32:
        return np.int32(len(self))
