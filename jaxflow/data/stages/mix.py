"""`mix`: an endless mixture in exact shares."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxflow.core import counter
from jaxflow.core.aliases import Address, Array, Cursor
from jaxflow.core.arguments import integer
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.device import is_traced
from jaxflow.core.engine import Engine
from jaxflow.core.errors import ArgumentError, UsageError
from jaxflow.core.keys import Key, Seed, mix, word
from jaxflow.core.pytree import pytree, static
from jaxflow.core.shares import PERIOD, Periods, Schedule, whole_weights
from jaxflow.core.spec import merge_specs
from jaxflow.data.protocol.cursor import EMPTY_PART, Fault, MixedRows, has_fault
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import INFINITE, Extent
from jaxflow.data.protocol.keys import Draw, at_position
from jaxflow.data.protocol.pulling import cursor_at, discard
from jaxflow.data.protocol.stage import Pulled, Stage, usual_spec
from jaxflow.data.saved.schedules import mixture_label
from jaxflow.data.stages.repeat import Repeat
from jaxflow.data.stages.sample_from_datasets import Interspersed, Sampling, checked_shares

Shares = Sequence[float] | Mapping[str, float]
Weights = Shares | Mapping[int, Shares]

# The host lays out at most this many periods at once to find rows by index.
_MOST_PERIODS = 1024
_NO_REPEAT = "mix() repeats each dataset itself, so leave out its repeat()"


class _Mixing(NamedTuple):
    inputs: tuple[Cursor, ...]
    given: MixedRows
    fault: Fault | None  # only where a part's length is not known


@pytree
class Mix(Interspersed):
    """The schedule says how many rows of each period a part gives, and a permutation says which they are.

    Each of `parts` is a `repeat()` of what the user gave.
    """

    names: tuple[str, ...] = static()
    schedule: Schedule = static()

    name = "mix"

    def describe(self) -> str:
        # Without the weights, which may change ahead of a saved state.
        return f"mix({', '.join(self.names) or f'{len(self.parts)} inputs'}, {self.draw})"

    @cached_property
    def extent(self) -> Extent:
        each = [part.extent for part in self.parts]
        prefix = MAX_INDEX if all(extent.indexable_prefix == MAX_INDEX for extent in each) else 0
        return Extent.of(each, INFINITE, prefix, bound=None, prefers_sequential=True, stops_itself=False)

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies(schedule=self.schedule)

    def open(self, engine: Engine, key: Key) -> Cursor:
        return self.open_at(engine, key, 0)

    def open_at(self, engine: Engine, key: Key, count: int) -> Cursor:
        first = self.schedule.period_start(count)
        given = enumerate(zip(self.parts, self.schedule.counts_at(first), strict=True))
        inputs = tuple(cursor_at(part, engine, self.part_key(key, i), rows) for i, (part, rows) in given)
        sure = all(part.extent.length == INFINITE for part in self.parts)
        start = _Mixing(
            inputs, MixedRows(counter.counter(first), mixture_label(self)), None if sure else Fault()
        )
        return discard(self, engine, key, start, count - first)

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        inputs, given, fault = cursor
        stopped = np.False_ if fault is None else fault.code > 0
        at = Sampling(inputs, given.count, engine.xp.full(len(self.parts), ~stopped))
        at, addresses, count = super().advance(engine, key, at, want, capacity)
        fault = fault and Fault(EMPTY_PART * (~at.alive.all() & ~has_fault(at.inputs)))
        return _Mixing(at.inputs, MixedRows(at.draws, given.mixture), fault), addresses, count

    def drawn(self, engine: Engine, key: Key, at: Sampling, count: int) -> Array:
        xp, lanes = engine.xp, engine.arange(count)
        rows = counter.add(at.draws, lanes)
        periods = self.schedule.periods(engine, rows)
        offsets = (rows[1] - periods.first[1]).astype(lanes.dtype)
        numbers = xp.cumsum((offsets == 0) | (lanes == 0), dtype=lanes.dtype) - 1
        heads = xp.searchsorted(numbers, engine.arange(self.schedule.most_periods(count)))
        return self._laid_out(engine, key, engine.take(periods, heads))[numbers, offsets].astype(lanes.dtype)

    def _laid_out(self, engine: Engine, key: Key, periods: Periods) -> Array:
        """For each of these periods, the part that gives each of its rows."""
        xp, count = engine.xp, len(periods.size)
        own = self.draw.key(key, self.name, self.randomness)
        high, low = (half[:, None] for half in at_position(own, "period", periods.first))
        offsets = np.arange(PERIOD, dtype=np.uint32)[None]
        # Sorting random bits, with each offset in the lowest, permutes the offsets.
        bits = xp.where(offsets < periods.size[:, None], mix(mix(offsets ^ high) + low), word(2**32 - 1))
        slots = xp.sort(bits & ~word(PERIOD - 1) | offsets, axis=1) & word(PERIOD - 1)
        # The parts own a period's slots in turn. One search serves all periods, laid end to end.
        bases = word(engine.arange(count))[:, None] * word(PERIOD)
        ends = xp.cumsum(self.schedule.counts_in(engine, periods), axis=1, dtype=np.uint32) + bases
        found = xp.searchsorted(ends.reshape(-1), slots + bases, side="right")
        return found % len(self.parts)

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        xp = engine.xp
        step = _MOST_PERIODS if engine.on_host else max(len(indices), 1)
        keys = [xp.broadcast_to(half, indices.shape) for half in key]
        found = [
            self._origins(engine, (keys[0][i : i + step], keys[1][i : i + step]), indices[i : i + step])
            for i in range(0, max(len(indices), 1), step)
        ]
        which, rows = (xp.concatenate(each).astype(indices.dtype) for each in zip(*found, strict=True))
        used = set(np.unique(which).tolist()) if engine.on_host else range(len(self.parts))
        inner = tuple(
            part.locate(engine, self.part_key(key, i), xp.where(which == i, rows, 0))
            if i in used
            else part.blank(engine, len(indices), located=True)
            for i, part in enumerate(self.parts)
        )
        return inner, which

    def _origins(self, engine: Engine, key: Key, indices: Array) -> tuple[Array, Array]:
        """The part that gives each of these rows, and how many it has given before."""
        lanes, periods = (
            engine.arange(len(indices)),
            self.schedule.periods(engine, counter.from_index(indices)),
        )
        offsets, parts = (
            (word(indices) - periods.first[1]).astype(np.int32),
            self._laid_out(engine, key, periods),
        )
        which = parts[lanes, offsets]
        earlier = (parts == which[:, None]) & (np.arange(PERIOD, dtype=np.int32)[None] < offsets[:, None])
        return which, self.schedule.counts_before(engine, periods)[lanes, which] + word(earlier.sum(axis=1))


def mixed(parts: Sequence[Stage], names: Sequence[object], weights: Weights, seed: Seed | None) -> Stage:
    """`names` are the sorted keys of a dict of datasets, and empty for a list."""
    for label, part in zip(names or range(len(parts)), parts, strict=True):
        if part.extent.length == 0 or part.extent.endless:
            fault, repair = (
                ("is empty", "Leave it out") if not part.extent.length else ("has no end", _NO_REPEAT)
            )
            raise ArgumentError(f"mix(): dataset {label!r} {fault}. {repair}.")
    merge_specs(map(usual_spec, parts), "mix()")
    labels = tuple(map(str, names))
    return Mix(
        tuple(Repeat(part, None) for part in parts),
        Draw.of(seed),
        labels,
        _schedule(weights, labels, len(parts)),
    )


def in_order(datasets: object) -> tuple[list[object], list[str]]:
    """The datasets of a list, or of a dict sorted by name, and their names."""
    if not isinstance(datasets, Mapping | list | tuple):
        raise UsageError(f"mix() takes a list or a dict of datasets, not a {type(datasets).__name__}.")
    if not isinstance(datasets, Mapping):
        return list(datasets), []
    if not all(isinstance(name, str) for name in datasets):
        raise UsageError(f"mix() needs the names of its datasets to be strings, not {list(datasets)}.")
    return [datasets[name] for name in sorted(datasets)], sorted(datasets)


def _schedule(weights: Weights, names: tuple[str, ...], count: int) -> Schedule:
    if is_traced(weights):
        raise UsageError("mix() needs weights that are known now, not traced ones.")
    changes = isinstance(weights, Mapping) and weights and not any(isinstance(key, str) for key in weights)
    given = weights.items() if changes and isinstance(weights, Mapping) else [(0, weights)]
    phases = {integer(row, "A first row in mix()'s weights", 0): shares for row, shares in given}
    if min(phases) != 0 or max(phases) >= 2**63:
        raise ArgumentError(
            f"mix()'s weights must begin at row 0 and change below 2**63, not at {sorted(phases)}."
        )
    firsts: list[int] = []
    tables: list[tuple[int, ...]] = []
    for row in sorted(phases):
        table = _whole(phases[row], names, count, f"mix(), from row {row}," if changes else "mix()")
        if not tables or table != tables[-1]:
            firsts.append(row)
            tables.append(table)
    return Schedule(tuple(firsts), tuple(tables))


def _whole(given: object, names: tuple[str, ...], count: int, label: str) -> tuple[int, ...]:
    if isinstance(given, Mapping) != bool(names) or (
        isinstance(given, Mapping) and given.keys() != set(names)
    ):
        wanted = f"a dict with the names {list(names)}" if names else f"a list of {count}, like its datasets"
        found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"a {type(given).__name__}"
        raise ArgumentError(f"{label} needs its weights as {wanted}, but was given {found}.")
    shares = checked_shares(
        [given[name] for name in names] if isinstance(given, Mapping) else given, count, label
    )
    weights = whole_weights(shares.tolist())
    if any(share and not weight for share, weight in zip(shares, weights, strict=True)):
        raise ArgumentError(
            f"{label} has a weight too small to be used (under 2**-30 of the total). Make it 0."
        )
    return weights
