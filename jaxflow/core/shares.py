"""How many of a mixture's rows come from each of its parts: exactly, and at any position.

The parts are halved again and again. Of the first t rows, a node gives `t * left_weight // weight` to its left
half. These counts are a stored format, like every seeded order: no result here may change.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxflow.core.aliases import Array
from jaxflow.core.counter import Counter
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import word

PERIOD = 1024
# Weights sum to this. After so many rows each count has grown by exactly its weight, and the pattern repeats.
WHOLE = 2**30


def whole_weights(shares: Sequence[float]) -> tuple[int, ...]:
    """Integers in proportion to `shares` that sum to `WHOLE`, by largest remainder."""
    total = sum(map(Fraction, shares))
    exact = [Fraction(share) * WHOLE / total for share in shares]
    weights = list(map(math.floor, exact))
    for part in sorted(range(len(exact)), key=lambda i: weights[i] - exact[i])[: WHOLE - sum(weights)]:
        weights[part] += 1
    return tuple(weights)


class Periods(NamedTuple):
    """For each of some rows, the period that it lies in. Periods begin anew with each phase."""

    first: Counter  # the period's first row
    phase: Array
    since: Array  # how many rows of the phase come before the period, modulo 2**32
    size: Array  # `PERIOD`, unless the phase ends sooner


@dataclass(frozen=True)
class Schedule:
    """From row `firsts[p]` on, in phase `p`, the parts have `weights[p]`."""

    firsts: tuple[int, ...]
    weights: tuple[tuple[int, ...], ...]

    @cached_property
    def _table(self) -> np.ndarray:
        """The weights, with parts of weight 0 added up to a power of two."""
        parts = len(self.weights[0])
        return np.pad(np.array(self.weights, np.uint32), [(0, 0), (0, 2 ** (parts - 1).bit_length() - parts)])

    @cached_property
    def _counts_at_phases(self) -> list[list[int]]:
        counts = [[0] * len(self.weights[0])]
        for phase, (first, stop) in enumerate(itertools.pairwise(self.firsts)):
            counts.append(self._added(counts[-1], phase, stop - first))
        return counts

    def _added(self, counts: list[int], phase: int, rows: int) -> list[int]:
        rounds, rest = divmod(rows, WHOLE)
        some = self._counts(HostEngine(), np.array([phase]), np.array([rest], np.uint32))[0].tolist()
        return [a + rounds * b + c for a, b, c in zip(counts, self.weights[phase], some, strict=True)]

    def period_start(self, row: int) -> int:
        return row - (row - self.firsts[bisect.bisect_right(self.firsts, row) - 1]) % PERIOD

    def counts_at(self, row: int) -> list[int]:
        """How many rows each part has given before `row`, at which a period starts."""
        phase = bisect.bisect_right(self.firsts, row) - 1
        return self._added(self._counts_at_phases[phase], phase, row - self.firsts[phase])

    def agrees_until(self, other: "Schedule") -> float:
        """The first row of the first period that differs between the two."""
        ends = [(math.inf, ())]
        mine, theirs = ([*zip(each.firsts, each.weights, strict=True), *ends] for each in (self, other))
        row = next((min(a[0], b[0]) for a, b in zip(mine, theirs, strict=False) if a != b), math.inf)
        if row == math.inf:
            return row
        return min(self.period_start(int(row)), other.period_start(int(row)))

    def most_periods(self, rows: int) -> int:
        """How many periods so many consecutive rows can touch."""
        changes = np.array(self.firsts[1:], object)
        near = np.searchsorted(changes, changes + rows) - np.arange(len(changes))
        return min(rows // PERIOD + 2 + int(near.max(initial=0)), rows)

    def periods(self, engine: Engine, rows: Counter) -> Periods:
        xp, (high, low) = engine.xp, engine.xp.broadcast_arrays(*rows)
        edges = [*self.firsts, 2**64 - 1]
        highs, lows = (np.array([edge >> bits & 0xFFFFFFFF for edge in edges], np.uint32) for bits in (32, 0))
        above, level = high[:, None] > highs[None, :-1], high[:, None] == highs[None, :-1]
        phase = (above | (level & (low[:, None] >= lows[None, :-1]))).sum(1, dtype=np.int32) - 1
        highs, lows = xp.asarray(highs), xp.asarray(lows)
        offset = (low - lows[phase]) % word(PERIOD)
        high, low = high - word(low < offset), low - offset
        ends_soon = highs[phase + 1] - high - word(lows[phase + 1] < low) == 0
        size = xp.where(ends_soon, xp.minimum(lows[phase + 1] - low, word(PERIOD)), word(PERIOD))
        return Periods((high, low), phase, low - lows[phase], size)

    def counts_in(self, engine: Engine, periods: Periods) -> Array:
        """How many rows each part gives in each period."""
        start = periods.since % word(WHOLE)
        ends = engine.xp.concatenate([start, start + periods.size])
        before, through = engine.xp.split(self._counts(engine, engine.xp.tile(periods.phase, 2), ends), 2)
        return through - before

    def counts_before(self, engine: Engine, periods: Periods) -> Array:
        """How many rows each part has given before each period, for rows that an index can reach."""
        xp, phase = engine.xp, periods.phase
        earlier = np.array([[count % 2**32 for count in each] for each in self._counts_at_phases], np.uint32)
        rounds = (periods.since // word(WHOLE))[:, None] * xp.asarray(np.array(self.weights, np.uint32))[
            phase
        ]
        return xp.asarray(earlier)[phase] + rounds + self._counts(engine, phase, periods.since % word(WHOLE))

    def _counts(self, engine: Engine, phases: Array, rows: Array) -> Array:
        """Each part's count among the first `rows` of each phase, which are at most `WHOLE`."""
        xp, table, counts = engine.xp, self._table, rows[:, None]
        while (nodes := counts.shape[1]) < table.shape[1]:
            halves = xp.asarray(table.reshape(len(table), nodes, 2, -1).sum(3, dtype=np.uint32))[phases]
            left = _scaled(
                engine, counts, halves[..., 0], xp.maximum(halves[..., 0] + halves[..., 1], word(1))
            )
            counts = xp.stack([left, counts - left], axis=2).reshape(len(rows), 2 * nodes)
        return counts[:, : len(self.weights[0])]


def _scaled(engine: Engine, counts: Array, part: Array, whole: Array) -> Array:
    """`counts * part // whole`, for numbers up to `WHOLE`, whose product JAX's 32 bits cannot hold."""
    if engine.on_host:
        return word(counts.astype(np.int64) * part // whole)

    def long_division(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        quotient, rest = state
        rest = word(2) * rest + (counts >> word(30 - step) & word(1)) * part
        return word(2) * quotient + rest // whole, rest % whole

    return engine.times(31, long_division, (counts * word(0), counts * word(0)))[0]
