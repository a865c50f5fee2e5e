"""`take`, `skip`, `shard` and slices."""

import dataclasses
import sys
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxflow.core import counter
from jaxflow.core.aliases import Address, Array, Cursor
from jaxflow.core.arguments import integer
from jaxflow.core.counter import Counter
from jaxflow.core.device import is_traced
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import ArgumentError, UsageError
from jaxflow.core.keys import Key
from jaxflow.core.pytree import pytree, static
from jaxflow.data.functions.deferred import Reordering
from jaxflow.data.options import Settings
from jaxflow.data.protocol.buffered import detached
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import INFINITE, UNKNOWN, Extent
from jaxflow.data.protocol.keys import Randomness
from jaxflow.data.protocol.pulling import cursor_at, pieces
from jaxflow.data.protocol.shapes import Shapes, slice_runs
from jaxflow.data.protocol.stage import Pulled, Stage, Unary, first_cursor, name_only, pull
from jaxflow.data.protocol.stored_blocks import StoredBlocks, stored_blocks
from jaxflow.data.protocol.traits import Cost
from jaxflow.data.stages.lengths import resolved

END = sys.maxsize


class _Slicing(NamedTuple):
    input: Cursor
    taken: Counter | Array


@pytree
class Slice(Reordering):
    """Position i is the input's `positions[i]`, as far as the input goes. `END` means no stop."""

    positions: range = static()
    is_shard: bool = static(default=False)

    name = "slice"
    dependencies = Dependencies("slice")

    def describe(self) -> str:
        start, stop, step = self.positions.start, self.positions.stop, self.positions.step
        if self.is_shard:
            return f"shard({step}, {start})"
        if step == 1 and (start == 0 or stop == END):
            return f"skip({start})" if stop == END else f"take({stop})"
        return f"slice({start}, {None if stop == END else stop}, {step})"

    def _below(self, size: int) -> int:
        """How many positions lie below `size`. Descending ones were made to fit the input."""
        span = self.positions
        return len(range(span.start, min(span.stop, size), span.step) if span.step > 0 else span)

    @cached_property
    def extent(self) -> Extent:
        whole, most = self.parent.extent, None if self.positions.stop == END else len(self.positions)
        length = self._below(whole.length) if whole.length >= 0 else whole.length
        if whole.length < 0 and most is not None and (whole.length == INFINITE or not most):
            length = most
        return Extent.of(
            [whole],
            length,
            self._below(whole.indexable_prefix),
            bound=most if whole.bound is None else self._below(whole.bound),
            prefers_sequential=whole.prefers_sequential and self.positions.step > 0,
        )

    @cached_property
    def shapes(self) -> Shapes:
        shapes = self.parent.shapes
        return shapes.in_order(slice_runs(shapes.runs, self.positions)) if shapes.runs else shapes

    @cached_property
    def randomness(self) -> Randomness:
        shard = (self.positions.step, self.positions.start) if self.is_shard else ()
        return dataclasses.replace(super().randomness, salt=self.parent.randomness.salt + shard)

    @cached_property
    def cost(self) -> Cost:
        cost, pulled = (
            self.parent.cost,
            1 if self.extent.cursor_is_index or self.traits.needs_host else self.positions.step,
        )
        return cost._replace(address_bytes=cost.address_bytes * pulled)

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        step = self.positions.step if self.extent.indexable_prefix > 1 else 0
        return self.parent.locate(engine, key, self.positions.start + indices * step)

    def stored_blocks(self) -> StoredBlocks:
        start, step, length = self.positions.start, self.positions.step, self.extent.length

        def count_before(edges: np.ndarray) -> np.ndarray:
            return np.clip(-((start - edges + (step < 0)) // step), 0, length)

        return stored_blocks(self.parent).through(count_before, lambda own: np.sort(start + own * step))

    def open(self, engine: Engine, key: Key) -> Cursor:
        return self.open_at(engine, key, 0)

    def open_at(self, engine: Engine, key: Key, count: int) -> Cursor:
        count = min(count, len(self.positions))
        first = self.positions.start + count * self.positions.step
        return _Slicing(cursor_at(self.parent, engine, key, first), counter.counter(count))

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        (inner, taken), step = cursor, self.positions.step
        if self.positions.stop != END:
            want = engine.xp.minimum(want, counter.remaining(engine, taken, len(self.positions)))
        if step > 1 and isinstance(engine, HostEngine):
            inner, picked, count = self._pick_in_pieces(engine, key, inner, int(want), capacity)
        else:
            inner, addresses, got = pull(self.parent, engine, key, inner, want * step, capacity * step)
            count = (got + step - 1) // step
            picked = addresses if step == 1 else engine.take(addresses, engine.arange(capacity) * step)
        return _Slicing(inner, counter.add(taken, count)), picked, count

    def _pick_in_pieces(
        self, engine: HostEngine, key: Key, inner: Cursor, want: int, capacity: int
    ) -> Pulled:
        """Host addresses may hold their elements, so those in between are never all kept at once."""
        out, count, seen, step = self.blank(engine, capacity), 0, 0, self.positions.step
        for moved, addresses, got in pieces(self.parent, engine, key, inner, want * step):
            rows = np.arange(-seen % step, got, step)
            engine.write(out, detached(engine.take(addresses, rows)), count)
            inner, count, seen = moved, count + len(rows), seen + got
        return inner, out, engine.integer(count)


@pytree
class Limit(Unary):
    """`take` of a traced count."""

    count: Array

    name = "take"
    describe = name_only

    @cached_property
    def extent(self) -> Extent:
        return Extent.of([self.parent.extent], UNKNOWN, 0, may_not_end=False)

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies("limit", choice=self.count)

    def open(self, engine: Engine, key: Key) -> Cursor:
        return _Slicing(first_cursor(self.parent, engine, key), engine.integer(0))

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        (inner, taken), limit = cursor, engine.integer(self.count)
        want = engine.xp.where(limit == -1, want, engine.xp.clip(limit - taken, 0, want))
        inner, addresses, count = pull(self.parent, engine, key, inner, want, capacity)
        return _Slicing(inner, taken + count), addresses, count


def skipped(stage: Stage, count: int) -> Stage:
    count = integer(count, "skip()'s count", -1)
    return Slice(stage, range(0) if count == -1 else range(count, END))


def sharded(stage: Stage, num_shards: int, index: int) -> Stage:
    num_shards, index = integer(num_shards, "num_shards", 1), integer(index, "shard()'s index", 0)
    if index >= num_shards:
        raise ArgumentError(f"shard()'s index must be below num_shards ({num_shards}), not {index}.")
    return Slice(stage, range(index, END, num_shards), is_shard=True)


def is_peek(stage: Stage) -> bool:
    """Whether a pipeline ends in a `take` so short that it is a look at the data, not an epoch."""
    return isinstance(stage, Slice) and stage.positions.stop <= 8 and stage.positions.step == 1


def taken(stage: Stage, count: Array) -> Stage:
    if is_traced(count):
        if count.shape or count.dtype.kind not in "iu":
            raise UsageError(f"take() needs one integer, not {count.dtype}{list(count.shape)}.")
        return Limit(stage, count)
    count = integer(count, "take()'s count", -1)
    return stage if count == -1 else Slice(stage, range(min(count, END - 1)))


def sliced(stage: Stage, settings: Settings, part: slice) -> Stage:
    start, stop, step = (
        x if x is None else integer(x, "A slice's bound") for x in (part.start, part.stop, part.step)
    )
    if step == 0:
        raise ArgumentError("A slice's step must not be 0.")
    if min(start or 0, stop or 0, step or 1) >= 0:
        return Slice(stage, range(start or 0, END if stop is None else min(stop, END - 1), step or 1))
    stage = resolved(stage, settings)
    if stage.extent.length < 0 or ((step or 1) < 0 and not stage.extent.indexable):
        raise UsageError(
            "A slice that counts from the end needs a dataset with random access.\n    add .cache()"
        )
    positions = range(stage.extent.length)[start:stop:step]
    return Slice(stage, positions if positions else range(0))
