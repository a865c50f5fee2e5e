"""Working out from lengths alone which steps go into which row, and then filling the rows.

Plans are a stored format, like every seeded order: no result here may change.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxflow.core.errors import DataError
from jaxflow.core.sequences import Offsets, Places, Sequences, lengths_of, ranges

_ROW_BITS = 32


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
    if isinstance(column, Sequences):
        steps = _places(plan, after, column.places).joined()
    else:
        pieces = _pieces(plan, after, column)
        try:
            steps = np.concatenate(pieces)
        except ValueError:
            shapes = list(dict.fromkeys(piece.shape[1:] for piece in pieces))
            raise DataError(
                f"pack() needs steps of one shape, but there are {shapes[0]} and {shapes[-1]}.\n"
                "    pad every axis but the first with host_map()"
            ) from None
    return steps.reshape(plan.row_count, len(steps) // plan.row_count, *steps.shape[1:])


def _places(plan: Plan, after: np.ndarray, whole: Places) -> Places:
    owners, starts = whole.owners[plan.sequences], whole.starts[plan.sequences] + plan.starts
    if not after.any():
        return Places(whole.arrays, owners, starts, starts + plan.lengths)
    # A gap is a piece too, from one more array.
    zeros = np.zeros((after.max(), *whole.arrays[0].shape[1:]), whole.arrays[0].dtype)
    has_gap = after > 0
    moved = np.arange(len(after)) + has_gap.cumsum() - has_gap
    spans = np.zeros((3, len(after) + np.count_nonzero(has_gap)), np.int64)
    spans[0], spans[2, moved[has_gap] + 1] = len(whole.arrays), after[has_gap]
    spans[:, moved] = owners, starts, starts + plan.lengths
    return Places([*whole.arrays, zeros], *spans)


def _pieces(plan: Plan, after: np.ndarray, column: np.ndarray) -> list[np.ndarray]:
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


def segments_and_positions(plan: Plan, after: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """In each row, pieces count from 1 and their steps from 0. Both are 0 in the padding."""
    spans, firsts = plan.lengths + after, plan.edges[:-1].repeat(plan.edges[1:] - plan.edges[:-1])
    begins = spans.cumsum() - spans
    segments = (np.arange(1, len(spans) + 1) - firsts).astype(np.int32).repeat(spans)
    positions = (begins - begins[firsts]).astype(np.int32).repeat(spans).reshape(-1, size)
    np.subtract(np.arange(size, dtype=np.int32), positions, out=positions)
    if after.any():
        padding = ranges(begins + plan.lengths, after)
        segments[padding] = positions.reshape(-1)[padding] = 0
    return segments.reshape(-1, size), positions


def _edges(counts: np.ndarray) -> np.ndarray:
    edges = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(dtype=np.int64, out=edges[1:])
    return edges
