"""`repeat`: pass after pass, each with a key of its own."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxflow.core import counter
from jaxflow.core.aliases import Address, Array, Cursor
from jaxflow.core.arguments import integer
from jaxflow.core.counter import MAX_INDEX, Counter
from jaxflow.core.engine import Engine
from jaxflow.core.keys import Key, word
from jaxflow.core.pytree import pytree, static
from jaxflow.data.functions.deferred import Reordering
from jaxflow.data.protocol.cursor import REJECTED, Fault, has_fault
from jaxflow.data.protocol.extent import INFINITE, UNKNOWN, Extent
from jaxflow.data.protocol.keys import Randomness, at_position
from jaxflow.data.protocol.pulling import FAR, cursor_at
from jaxflow.data.protocol.shapes import MAX_RUNS, Shapes
from jaxflow.data.protocol.stage import Filling, Pulled, Stage, first_cursor, pull
from jaxflow.data.stages.empty import or_empty
from jaxflow.data.stages.lengths import planned


class _ByIndex(NamedTuple):
    passes: Counter
    row: Array


class _InOrder(NamedTuple):
    passes: Counter
    input: Cursor
    empty_passes: Array  # in a row
    has_yielded: Array  # in this pass
    fault: Fault


@pytree
class Repeat(Reordering):
    count: int | None = static()

    name = "repeat"

    def describe(self) -> str:
        return f"repeat({self.count})"

    @cached_property
    def extent(self) -> Extent:
        once, count = self.parent.extent, self.count
        if once.length == 0 or count == 0:
            length = 0
        elif count is not None:
            length = once.length * count if once.length > 0 else once.length
        else:
            # An empty pass ends a fixed input for good, but a random one may have more luck next time.
            length = UNKNOWN if once.length == UNKNOWN and not self.parent.randomness.random else INFINITE
        whole = MAX_INDEX if length == INFINITE else min(length, MAX_INDEX)
        return Extent.of(
            [once],
            length,
            whole if once.indexable else once.indexable_prefix,
            bound=None if count is None or once.bound is None else count * once.bound,
            may_not_end=count is None or once.may_not_end,
            length_assumes_progress=once.length_assumes_progress
            or (length, once.length) == (INFINITE, UNKNOWN),
        )

    @cached_property
    def shapes(self) -> Shapes:
        shapes = self.parent.shapes
        if shapes.runs and self.count and self.count * len(shapes.runs) <= MAX_RUNS:
            return shapes.in_order(shapes.runs * self.count)
        return shapes.unordered()

    @cached_property
    def randomness(self) -> Randomness:
        return self.parent.randomness.beneath(self.name)

    def _pass_key(self, key: Key, number: Counter) -> Key:
        return at_position(key, "pass", number) if self.randomness.random else key

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        if not self.parent.extent.indexable:
            return self.parent.locate(engine, self._pass_key(key, counter.counter()), indices)
        passes, rows = indices // self.parent.extent.length, indices % self.parent.extent.length
        return self.parent.locate(engine, self._pass_key(key, counter.from_index(passes)), rows)

    def open(self, engine: Engine, key: Key) -> Cursor:
        if self.parent.extent.cursor_is_index:
            return self.open_at(engine, key, 0)
        first = first_cursor(self.parent, engine, self._pass_key(key, counter.counter()))
        return _InOrder(counter.counter(), first, engine.integer(0), np.False_, Fault())

    def open_at(self, engine: Engine, key: Key, count: int) -> Cursor | None:
        by_index = self.parent.extent.cursor_is_index
        if not by_index and count < FAR:
            return None
        if (length := planned(self.parent).extent.sure_length) <= 0:
            return None
        number, row = divmod(count if self.count is None else min(count, self.count * length), length)
        passes = counter.counter(number)
        if by_index:
            return _ByIndex(passes, engine.integer(row))
        inner = cursor_at(self.parent, engine, self._pass_key(key, passes), row)
        return _InOrder(passes, inner, engine.integer(0), np.bool_(row > 0), Fault())

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        if self.parent.extent.cursor_is_index:
            return self._count_on(engine, key, _ByIndex(*cursor), want, capacity)
        return self._stream_on(engine, key, _InOrder(*cursor), want, capacity)

    def _count_on(self, engine: Engine, key: Key, at: _ByIndex, want: Array, capacity: int) -> Pulled:
        length, count, lanes = self.parent.extent.length, engine.integer(want), engine.arange(capacity)
        if self.count is not None:
            passes, few = counter.remaining(engine, at.passes, self.count), MAX_INDEX // length
            left = engine.xp.minimum(passes, few) * length - at.row
            count = engine.xp.where(passes > few, count, engine.xp.minimum(count, left))
        size, offsets, end = word(length), word(at.row) + word(lanes), word(at.row) + word(count)
        # One key for all, which the host permutes by faster, serves as long as they are in one pass.
        in_one_pass = engine.on_host and offsets[-1] < size
        keys = self._pass_key(key, at.passes if in_one_pass else counter.add(at.passes, offsets // size))
        addresses = self.parent.locate(engine, keys, (offsets % size).astype(lanes.dtype))
        return _ByIndex(counter.add(at.passes, end // size), engine.integer(end % size)), addresses, count

    def _stream_on(self, engine: Engine, key: Key, cursor: _InOrder, want: Array, capacity: int) -> Pulled:
        xp, random = engine.xp, self.randomness.random
        patience = (
            min(max(engine.max_rejections // (self.parent.extent.bound or 1), 32), 1000) if random else 1
        )

        def is_left(passes: Counter) -> Array:
            return self.count is None or counter.remaining(engine, passes, self.count) > 0

        def going(state: Filling) -> Array:
            at = state.cursor
            hopeful = at.empty_passes < patience if self.count is None else random | (at.empty_passes == 0)
            return (state.count < want) & is_left(at.passes) & hopeful & ~has_fault(at)

        def step(state: Filling) -> Filling:
            at, ask = state.cursor, want - state.count
            size = engine.capacity(ask, capacity)
            inner, addresses, got = pull(
                self.parent, engine, self._pass_key(key, at.passes), at.input, ask, size
            )
            out, count = engine.append(state.out, state.count, addresses, engine.arange(size) < got)
            yielded, ended = at.has_yielded | (got > 0), (got < ask) & ~has_fault(inner)
            empty, passes, fault = (
                xp.where(yielded, 0, at.empty_passes + ended),
                counter.add(at.passes, ended),
                at.fault,
            )
            inner = engine.cond(
                ended & is_left(passes),
                lambda: first_cursor(self.parent, engine, self._pass_key(key, passes)),
                lambda: inner,
            )
            if self.count is None and random:
                fault = Fault(REJECTED * (empty >= patience))
            return Filling(_InOrder(passes, inner, empty, yielded & ~ended, fault), out, count)

        return engine.loop(
            going, step, Filling(cursor, self.parent.blank(engine, capacity), engine.integer(0))
        )


def repeated(stage: Stage, count: int | None) -> Stage:
    passes = -1 if count is None else integer(count, "repeat()'s count", -1)
    return Repeat(stage, None if passes == -1 else passes)


def in_each_pass(stage: Stage, add: Callable[[Stage], Stage]) -> Stage:
    """`add(stage)`, moved inside any `repeat`, which so stays last and lets `shuffle` find the passes."""
    return (
        Repeat(in_each_pass(stage.parent, add), stage.count)
        if isinstance(stage, Repeat)
        else or_empty(add(stage))
    )
