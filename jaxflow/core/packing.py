"""Working out from lengths alone which steps go into which row, and then filling the rows.

Plans are a stored format, like every seeded order: no result here may change.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxflow.core.sequences import Offsets, Sequences, lengths_of, ranges

_ROW_BITS = 32
_WINDOWS = (64, 8, 1)


class Plan(NamedTuple):
    """Piece `i` is `lengths[i]` steps of sequence `sequences[i]`, from its step `starts[i]` on.

    Row `r` holds the pieces from `edges[r]` up to `edges[r + 1]`. No piece is empty, and no row.
    """

    sequences: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    edges: np.ndarray

    @classmethod
    def joined(cls, plans: Sequence["Plan"], firsts: Sequence[int]) -> "Plan":
        """These plans' rows, where each counts its sequences from one of `firsts`."""
        if not plans:
            return cls(none := np.zeros(0, np.int64), none, none, _edges(none))
        return cls(
            np.concatenate([plan.sequences + np.int64(at) for plan, at in zip(plans, firsts, strict=True)]),
            np.concatenate([plan.starts for plan in plans]),
            np.concatenate([plan.lengths for plan in plans]),
            _edges(np.concatenate([np.diff(plan.edges) for plan in plans])),
        )

    @property
    def row_count(self) -> int:
        return len(self.edges) - 1

    def rows(self, rows: np.ndarray) -> "Plan":
        firsts, stops = (self.edges[at].astype(np.int64) for at in (rows, rows + 1))
        pieces = ranges(firsts, stops - firsts)
        sequences, starts, lengths = (each[pieces].astype(np.int64, copy=False) for each in self[:3])
        return Plan(sequences, starts, lengths, _edges(stops - firsts))

    def renumbered(self) -> tuple["Plan", np.ndarray]:
        """The plan over just the sequences that it uses, and which those are."""
        used, sequences = np.unique(self.sequences, return_inverse=True)
        return self._replace(sequences=sequences), used

    def compact(self) -> "Plan":
        """The same plan in the fewest bytes, to be kept and used through `rows`."""
        return Plan(*(each.astype(np.min_scalar_type(each.max(initial=0))) for each in self))


def end_to_end(offsets: Offsets, begins: np.ndarray, ends: np.ndarray) -> Plan:
    """Rows that each hold the steps from one of `begins` to one of `ends`, of all the sequences in a line."""
    firsts = offsets.find(begins)
    counts = offsets.find(ends - 1) + 1 - firsts
    sequences, rows = ranges(firsts, counts), np.arange(len(begins)).repeat(counts)
    origins = offsets.before(sequences)
    starts = np.maximum(origins, begins[rows])
    lengths = np.minimum(offsets.before(sequences + 1), ends[rows]) - starts
    kept = lengths > 0
    return Plan(sequences[kept], (starts - origins)[kept], lengths[kept], _edges(np.bincount(rows[kept])))


def best_fit(lengths: np.ndarray, size: int) -> Plan:
    """Longest first, each sequence goes into the fullest row that has room for it, or else begins a new one.

    Ties go to the earlier sequence, and then to the earlier row. One longer than a row is first cut up.
    """
    counts = -(-lengths // size)
    sequences, starts = np.arange(len(lengths)).repeat(counts), ranges(0 * counts, counts) * size
    lengths = np.minimum(lengths[sequences] - starts, size)
    order = np.argsort(-lengths, kind="stable")

    # A row with room is the integer room << _ROW_BITS | row, so that bisect finds the best.
    open_rows: list[int] = []
    chosen, unopened, smallest = [], size << _ROW_BITS, int(lengths.min(initial=size)) << _ROW_BITS
    for need in (lengths[order] << _ROW_BITS).tolist():
        at = bisect.bisect_left(open_rows, need)
        if at < len(open_rows):
            row = open_rows.pop(at) - need
        else:
            row, unopened = unopened - need, unopened + 1
        chosen.append(row)
        if row >= smallest:
            bisect.insort(open_rows, row)

    rows = np.array(chosen, np.int64) % 2**_ROW_BITS
    order = order[np.argsort(rows, kind="stable")]
    return Plan(sequences[order], starts[order], lengths[order], _edges(np.bincount(rows)))


def gaps(plan: Plan, size: int) -> np.ndarray:
    """The padding after each piece."""
    after = np.zeros_like(plan.lengths)
    after[plan.edges[1:] - 1] = size - np.add.reduceat(plan.lengths, plan.edges[:-1])
    return after


def filled(plan: Plan, after: np.ndarray, column: np.ndarray | Sequences) -> np.ndarray:
    """The rows of one field, whose sequences are in `column`, with `after` zeros behind each piece."""
    if isinstance(column, Sequences) and _is_plain(column.values):
        spans = plan.lengths + after
        steps = np.empty((spans.sum(), *column.values.shape[1:]), column.values.dtype)
        begins = np.cumsum(spans) - spans
        _copy(column.values, column.starts[plan.sequences] + plan.starts, steps, begins, plan.lengths)
        steps[ranges(begins + plan.lengths, after)] = 0
    else:
        steps = np.concatenate(_pieces(plan, after, column))
    return steps.reshape(plan.row_count, len(steps) // plan.row_count, *steps.shape[1:])


def _pieces(plan: Plan, after: np.ndarray, column: np.ndarray | Sequences) -> list[np.ndarray]:
    whole = list(map(np.asarray, column))  # A sparse row only becomes an array here.
    pieces = list(map(whole.__getitem__, plan.sequences.tolist()))
    for at in np.flatnonzero(plan.lengths < lengths_of(pieces)).tolist():
        pieces[at] = pieces[at][plan.starts[at] :][: plan.lengths[at]]
    zeros = np.zeros((after.max(), *pieces[0].shape[1:]), pieces[0].dtype)
    padded, first, stops = [], 0, np.flatnonzero(after) + 1
    for stop, gap in zip(stops.tolist(), after[stops - 1].tolist(), strict=True):
        padded += pieces[first:stop]
        padded.append(zeros[:gap])
        first = stop
    return padded + pieces[first:]


def _is_plain(values: np.ndarray) -> bool:
    return (
        values.dtype.kind in "biuf"
        and values.dtype.isnative
        and values.flags.c_contiguous
        and values.size > 0
    )


def _copy(
    source: np.ndarray, starts: np.ndarray, target: np.ndarray, begins: np.ndarray, lengths: np.ndarray
) -> None:
    """Copies pieces in half the time that slicing each takes, by indexing windows of many steps.

    A piece's last window ends where the piece does, and so may overlap the one before it.
    """
    for width in _WINDOWS:
        if not (fits := lengths >= width).any():
            continue
        counts = -(-lengths[fits] // width)
        within = np.minimum(ranges(0 * counts, counts) * width, (lengths[fits] - width).repeat(counts))
        taken = _windows(source, width)[starts[fits].repeat(counts) + within]
        _windows(target, width)[begins[fits].repeat(counts) + within] = taken
        starts, begins, lengths = starts[~fits], begins[~fits], lengths[~fits]


def _windows(steps: np.ndarray, width: int) -> np.ndarray:
    """A view in which item `i` is the bytes of `steps[i : i + width]`."""
    step = steps[:1].nbytes
    return np.ndarray(len(steps) - width + 1, f"V{width * step}", steps, strides=(step,))


def segments_and_positions(plan: Plan, after: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """In each row, pieces count from 1 and their steps from 0. Both are 0 in the padding."""
    spans = plan.lengths + after
    begins = np.cumsum(spans) - spans
    numbers = np.arange(1, len(spans) + 1) - plan.edges[:-1].repeat(np.diff(plan.edges))
    segments = numbers.astype(np.int32).repeat(spans)
    positions = (begins % size).astype(np.int32).repeat(spans).reshape(-1, size)
    np.subtract(np.arange(size, dtype=np.int32), positions, out=positions)
    padding = ranges(begins + plan.lengths, after)
    segments[padding] = positions.reshape(-1)[padding] = 0
    return segments.reshape(-1, size), positions


def _edges(counts: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(counts, dtype=np.int64))
