"""`sample_from_datasets`: each element from an input that is drawn by weight, and what it shares with `mix`."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.core import counter
from jaxflow.core.aliases import Array, Cursor
from jaxflow.core.counter import Counter
from jaxflow.core.device import is_traced
from jaxflow.core.engine import Engine
from jaxflow.core.errors import ArgumentError, UsageError
from jaxflow.core.keys import Key, Seed
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import merge_specs
from jaxflow.data.protocol.cursor import faults_in, has_fault
from jaxflow.data.protocol.extent import INFINITE, UNKNOWN, Extent
from jaxflow.data.protocol.keys import Draw, Randomness, at_position
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Filling, Pulled, Stage, pull, usual_spec
from jaxflow.data.stages.concatenate import Choice, grouped, summed

_MOST_DRAWS = 2**18


class Sampling(NamedTuple):
    inputs: tuple[Cursor, ...]
    draws: Counter
    alive: Array  # for each input, whether it has not yet been found empty


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Interspersed(Choice):
    """Each position draws an input, and takes its next element.

    A draw of one that has run out ends the stream, or is passed over.
    """

    draw: Draw

    @property
    def stops(self) -> bool:
        """Whether the first input to run out ends the stream."""
        return True

    @abc.abstractmethod
    def drawn(self, engine: Engine, key: Key, at: Sampling, count: int) -> Array:
        """The inputs that the next `count` positions draw."""

    def draws_for(self, need: int, alive: np.ndarray) -> int:
        """About how many draws it takes to find `need` elements in the inputs that are left."""
        return need

    @cached_property
    def shapes(self) -> Shapes:
        return self.numbering.shapes(any(part.shapes.guessed for part in self.parts))

    @cached_property
    def randomness(self) -> Randomness:
        return super().randomness.drawing(self.draw, self.name)

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        def going(state: Filling) -> Array:
            alive = state.cursor.alive.all() if self.stops else state.cursor.alive.any()
            return (state.count < want) & alive & ~has_fault(state.cursor.inputs)

        step = functools.partial(
            self._step_on_host if engine.on_host else self._step_on_device, engine, key, want
        )
        start = Filling(Sampling(*cursor), self.blank(engine, capacity), engine.integer(0))
        # A loop would make a GPU wait for the host, and inputs that never run out need none.
        if (
            not engine.on_host
            and all(part.extent.length == INFINITE for part in self.parts)
            and not faults_in(cursor)
        ):
            return step(start)
        return engine.loop(going, step, start)

    def _step_on_device(self, engine: Engine, key: Key, want: Array, state: Filling) -> Filling:
        xp, at, need, size = engine.xp, state.cursor, want - state.count, len(state.out[1])
        lanes, which = engine.arange(size), self.drawn(engine, key, at, size)
        moved, inner, still, found = [], [], [], lanes < 0
        for index, part in enumerate(self.parts):
            mine = (which == index) & (lanes < need)
            rank, ask = xp.cumsum(mine, dtype=lanes.dtype) - 1, mine.sum(dtype=lanes.dtype)
            after, addresses, got = pull(part, engine, self.part_key(key, index), at.inputs[index], ask, size)
            moved.append(after)
            inner.append(engine.take(addresses, rank))
            still.append(got == ask)
            found |= mine & (rank < got)
        found = xp.cumsum(~found) == 0 if self.stops else found
        after = Sampling(tuple(moved), counter.add(at.draws, need), at.alive & xp.stack(still))
        return Filling(after, *engine.append(state.out, state.count, (tuple(inner), which), found))

    def _step_on_host(self, engine: Engine, key: Key, want: Array, state: Filling) -> Filling:
        """The same draws, but only the inputs that are drawn are touched, and spent ones are passed over in bulk."""
        at, need = state.cursor, int(want - state.count)
        span = self.draws_for(need, at.alive)
        which = self.drawn(engine, key, at, span)
        live = np.flatnonzero(at.alive[which])[:need]
        which, span = which[live], int(live[-1]) + 1 if len(live) == need else span
        cursors, alive, found, pulled = list(at.inputs), at.alive.copy(), np.zeros(len(live), bool), []
        for index, rows in grouped(which):
            part, ask = self.parts[index], len(rows)
            cursors[index], addresses, got = pull(
                part, engine, self.part_key(key, index), cursors[index], ask, ask
            )
            alive[index], found[rows[:got]] = got == ask, True
            pulled.append((index, rows, addresses))
        found = np.cumsum(~found) == 0 if self.stops else found
        targets = state.count + np.cumsum(found) - 1
        for index, rows, addresses in pulled:
            for out, leaf in zip(
                jax.tree.leaves(state.out[0][index]), jax.tree.leaves(addresses), strict=True
            ):
                out[targets[rows][found[rows]]] = leaf[found[rows]]
        state.out[1][targets[found]] = which[found]
        return Filling(
            Sampling(tuple(cursors), counter.add(at.draws, span), alive),
            state.out,
            state.count + found.sum(),
        )


@pytree
class Sample(Interspersed):
    """Position t draws an input by weight."""

    thresholds: tuple[int, ...] = static()
    stop_on_empty: bool = static()

    name = "sample_from_datasets"

    @cached_property
    def _weights(self) -> np.ndarray:
        return np.diff([0, *self.thresholds, 2**32]) / 2**32

    def describe(self) -> str:
        weights = ", ".join(f"{weight:.9g}" for weight in self._weights)
        return f"{self.name}(weights=[{weights}], {self.draw}, stop_on_empty_dataset={self.stop_on_empty})"

    @cached_property
    def extent(self) -> Extent:
        extent = summed([part.extent for part in self.parts])
        if not self.stop_on_empty or all(part.extent.length == INFINITE for part in self.parts):
            return extent
        stops = extent.stops_itself or not all(part.extent.endless for part in self.parts)
        return dataclasses.replace(extent, length=UNKNOWN, stops_itself=stops)

    def open(self, engine: Engine, key: Key) -> Cursor:
        return Sampling(self.first_cursors(engine, key), counter.counter(), np.ones(len(self.parts), bool))

    def drawn(self, engine: Engine, key: Key, at: Sampling, count: int) -> Array:
        positions = counter.add(at.draws, engine.arange(count))
        bits = at_position(self.draw.key(key, self.name, self.randomness), "input", positions)[0]
        which = engine.count_reached(self.thresholds, bits)
        # With one input left the result is its remaining elements, whatever is drawn.
        return engine.xp.where(at.alive.sum() == 1, engine.xp.argmax(at.alive).astype(which.dtype), which)

    @property
    def stops(self) -> bool:
        return self.stop_on_empty

    def draws_for(self, need: int, alive: np.ndarray) -> int:
        return max(min(int(need / self._weights[alive].sum()), _MOST_DRAWS), need)


def checked_shares(weights: object, count: int, label: str) -> np.ndarray:
    try:
        shares = np.asarray(weights, np.float64)
    except (TypeError, ValueError):
        shares = np.zeros(0)
    if shares.shape != (count,) or not (np.isfinite(shares).all() and (shares >= 0).all() and shares.any()):
        raise ArgumentError(
            f"{label} needs one weight for each of its {count} datasets, none negative and not all 0."
        )
    return shares


def sampled(parts: Sequence[Stage], weights: Array, seed: Seed | None, stop_on_empty: bool | None) -> Stage:
    label = "sample_from_datasets()"
    if is_traced(weights):
        raise UsageError(f"{label} needs weights that are known now, not traced ones.")
    shares = np.ones(len(parts)) if weights is None else checked_shares(weights, len(parts), label)
    merge_specs(map(usual_spec, parts), label)
    parts, shares = [part for part, share in zip(parts, shares, strict=True) if share], shares[shares > 0]
    if stop_on_empty is None and not all(part.extent.may_not_end for part in parts):
        raise ArgumentError(
            f"{label} has an input that ends, after which the mixture would drift from its weights.\n"
            "    pass stop_on_empty_dataset=True to end there, False to go on with the rest, or repeat() each input"
        )
    edges = [round(edge / math.fsum(shares) * 2**32) for edge in itertools.accumulate(shares[:-1].tolist())]
    if min(np.diff([0, *edges, 2**32])) < 1:
        raise ArgumentError(
            f"{label} has a weight too small to be drawn (under 2**-32 of the total). Make it 0."
        )
    return Sample(tuple(parts), Draw.of(seed), tuple(edges), bool(stop_on_empty))
