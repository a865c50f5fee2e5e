"""`repeat`: pass after pass, each with a key of its own."""

from functools import cached_property
from typing import Any

import numpy as np

from jaxflow.core import counter
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.engine import Engine
from jaxflow.core.keys import Key, word
from jaxflow.data.protocol.cursor import REJECTED, Fault, has_fault
from jaxflow.data.protocol.keys import at_position, beneath
from jaxflow.data.protocol.shapes import MAX_RUNS, Forms
from jaxflow.data.protocol.stage import INFINITE, UNKNOWN, Pulled, Unary, pytree, static


@pytree
class Repeat(Unary):
    count: int | None = static()

    name = "repeat"

    def describe(self) -> str:
        return f"repeat({self.count})"

    @cached_property
    def length(self) -> int:
        size = self.parent.length
        if size == 0 or self.count == 0:
            return 0
        if self.count is not None:
            return size * self.count if size > 0 else size
        # An empty pass ends a fixed input for good, but a random one may have more luck next time.
        return UNKNOWN if size == UNKNOWN and not self.parent.random else INFINITE

    @cached_property
    def unsure(self) -> bool:
        return self.parent.unsure or (self.length == INFINITE and self.parent.length == UNKNOWN)

    @cached_property
    def bound(self) -> int | None:
        return None if self.count is None or self.parent.bound is None else self.count * self.parent.bound

    @cached_property
    def may_not_end(self) -> bool:
        return self.count is None or self.parent.may_not_end

    @cached_property
    def reach(self) -> int:
        if not self.parent.indexable:
            return self.parent.reach
        return MAX_INDEX if self.length == INFINITE else min(self.length, MAX_INDEX)

    @cached_property
    def stable(self) -> bool:
        return self.parent.stable

    @cached_property
    def forms(self) -> Forms:
        forms = self.parent.forms
        if forms.runs and self.count and self.count * len(forms.runs) <= MAX_RUNS:
            return Forms.in_order(forms.count, forms.runs * self.count)
        return forms.unordered()

    def draws(self) -> list[tuple[Any, Any]]:
        return beneath("repeat", self.parent.draws())

    def pass_key(self, key: Key, number: counter.Counter) -> Key:
        return at_position(key, "pass", number) if self.parent.random else key

    def locate(self, engine: Engine, key: Key, indices: Any) -> Any:
        if not self.parent.indexable:
            return self.parent.locate(engine, self.pass_key(key, counter.counter()), indices)
        passes, rows = indices // self.parent.length, indices % self.parent.length
        return self.parent.locate(engine, self.pass_key(key, counter.from_index(passes)), rows)

    def open(self, engine: Engine, key: Key) -> Any:
        if self.parent.counted:
            return counter.counter(), engine.integer(0)
        first = self.parent.start(engine, self.pass_key(key, counter.counter()))
        return counter.counter(), first, engine.integer(0), np.False_, Fault(np.int32(0))

    def skipped(self, engine: Engine, key: Key, count: int) -> Any:
        if self.counted or not self.parent.counted:
            return super().skipped(engine, key, count)
        passes, row = divmod(
            count if self.length == INFINITE else min(count, self.length), self.parent.length
        )
        return counter.counter(passes), engine.integer(row)

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        return (self._count_on if self.parent.counted else self._stream_on)(
            engine, key, cursor, want, capacity
        )

    def _count_on(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        (number, row), size, count = cursor, word(self.parent.length), engine.integer(want)
        if self.count is not None:
            passes = counter.remaining(engine, number, self.count)
            few = MAX_INDEX // self.parent.length
            left = engine.xp.minimum(passes, few) * self.parent.length - row
            count = engine.xp.where(passes > few, count, engine.xp.minimum(count, left))
        lanes = engine.arange(capacity)
        offsets, end = word(row) + word(lanes), word(row) + word(count)
        keys = self.pass_key(key, counter.add(number, offsets // size))
        addresses = self.parent.locate(engine, keys, (offsets % size).astype(lanes.dtype))
        return (counter.add(number, end // size), engine.integer(end % size)), addresses, count

    def _stream_on(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        xp = engine.xp
        patience = (
            min(max(engine.max_rejections // (self.parent.bound or 1), 32), 1000) if self.parent.random else 1
        )

        def going(state: Any) -> Any:
            (number, _, empty, _, _), _, count = state
            if self.count is None:
                more = empty < patience
            else:
                more = (counter.remaining(engine, number, self.count) > 0) & (
                    self.parent.random | (empty == 0)
                )
            return (count < want) & more & ~has_fault(state[0])

        def step(state: Any) -> Any:
            (number, inner, empty, yielded, fault), out, count = state
            ask = want - count
            size = engine.capacity(ask, capacity)
            inner, addresses, got = self.parent.pull(engine, self.pass_key(key, number), inner, ask, size)
            out, count = engine.append(out, count, addresses, engine.arange(size) < got)
            yielded, ended = yielded | (got > 0), (got < ask) & ~has_fault(inner)
            empty = xp.where(yielded, 0, empty + ended)
            number = counter.add(number, ended)
            again = (
                ended if self.count is None else ended & (counter.remaining(engine, number, self.count) > 0)
            )
            inner = engine.cond(
                again, lambda: self.parent.start(engine, self.pass_key(key, number)), lambda: inner
            )
            if self.count is None and self.parent.random:
                fault = Fault(xp.where(empty >= patience, np.int32(REJECTED), np.int32(0)))
            return (number, inner, empty, yielded & ~ended, fault), out, count

        return engine.loop(going, step, (cursor, self.parent.blank(engine, capacity), engine.integer(0)))
