"""`filter` and `take_while`."""

from functools import cached_property
from typing import Any

import numpy as np

from jaxflow.core.blocks import take_rows
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import Key
from jaxflow.data.functions.tiled import call_on_block
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.protocol.buffered import blank_held, for_each, hold_block, read_first, release
from jaxflow.data.protocol.cursor import REJECTED, Fault, Held
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import INFINITE, UNKNOWN, Pulled, Unary, pytree, static
from jaxflow.data.stages.map import EAGER


@pytree
class Testing(Unary):
    """A stage that tests elements. On the host it holds those it has read, so as to read them once."""

    function: UserFunction

    inspects = True

    @cached_property
    def host_reason(self) -> str | None:
        return self.parent.host_reason or (EAGER if self.function.eager else None)

    @cached_property
    def forms(self) -> Forms:
        return self.parent.forms.unordered()

    def test(self, engine: Engine, addresses: Any, count: Any, capacity: int) -> tuple[Any, Any]:
        """The addresses to pass on, and whether each of the first `count` elements passes."""
        if not engine.on_host:
            passed = for_each(self.parent, addresses, lambda element, _: self.function(element))
            return addresses, passed & (engine.arange(capacity) < count)
        passed, block = np.zeros(capacity, bool), None
        if count:
            block = read_first(self.parent, engine, addresses, count)
            passed[:count] = call_on_block(self.function, self.parent, block)
        held = hold_block(None, capacity)
        if passed.any():
            held.slots[passed] = hold_block(take_rows(block, passed[:count]), int(passed.sum())).slots
        return held, passed

    def blank(self, engine: Engine, size: int, located: bool = False) -> Any:
        if engine.on_host and not (located or self.counted):
            return blank_held(engine, self, size)
        return super().blank(engine, size, located)

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        return (
            release(self, addresses) if isinstance(addresses, Held) else self.parent.read(engine, addresses)
        )


@pytree
class Filter(Testing):
    """`rows` lists the input's rows that pass, and `total` counts them, where these could be worked out."""

    rows: Any = None
    total: int | None = static(default=None)

    name = "filter"

    @cached_property
    def length(self) -> int:
        if self.total is not None:
            return self.total
        return INFINITE if self.parent.length == INFINITE else UNKNOWN

    @cached_property
    def unsure(self) -> bool:
        return self.parent.unsure or self.length == INFINITE

    @cached_property
    def reach(self) -> int:
        return 0 if self.rows is None else self.length

    @cached_property
    def streams(self) -> bool:
        return self.parent.streams or self.function.eager

    @cached_property
    def stable(self) -> bool:
        return self.parent.stable

    def locate(self, engine: Engine, key: Key, indices: Any) -> Any:
        return self.parent.locate(engine, key, engine.take(self.rows, indices).astype(indices.dtype))

    def open(self, engine: Engine, key: Key) -> Any:
        start = self.parent.start(engine, key)
        return (start, engine.integer(0), Fault(np.int32(0))) if self.parent.may_not_end else (start,)

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        xp, limited = engine.xp, self.parent.may_not_end

        def step(state: Any) -> Any:
            (inner, *watch), out, count, retry, _ = state
            need = want - count
            # The device tests whole blocks, and backs up if one holds too many. The host cannot back up.
            ask = need if engine.on_host else xp.where(retry > 0, retry, capacity)
            if limited:
                ask = xp.minimum(ask, engine.max_rejections - watch[0])
            size = engine.capacity(ask, capacity)
            moved, addresses, got = self.parent.pull(engine, key, inner, ask, size)
            addresses, passed = self.test(engine, addresses, got, size)
            survivors = xp.cumsum(passed, dtype=np.int32)
            used = xp.minimum((survivors < need).sum(dtype=np.int32) + 1, got)
            if self.parent.counted:
                moved, got, ask = inner + used, used, xp.where(used < got, used, ask)
            accept = used == got
            passed &= accept & (engine.arange(size) < used)
            out, count = engine.append(out, count, addresses, passed)
            ended = accept & (got < ask)
            if limited:
                last = xp.max(xp.where(passed, engine.arange(size), -1))
                rejected = xp.where(last >= 0, got - 1 - last, watch[0] + got * accept)
                stalled = rejected >= engine.max_rejections
                watch, ended = (
                    [rejected, Fault(xp.where(stalled, np.int32(REJECTED), np.int32(0)))],
                    ended | stalled,
                )
            if not (engine.on_host or self.parent.counted):
                moved = engine.where(accept, moved, inner)
            return (moved, *watch), out, count, xp.where(accept, 0, used), ended

        start = cursor, self.blank(engine, capacity), engine.integer(0), engine.integer(0), np.False_
        return engine.loop(lambda state: (state[2] < want) & ~state[4], step, start)[:3]


@pytree
class TakeWhile(Testing):
    name = "take_while"
    length = UNKNOWN
    reach = 0

    def open(self, engine: Engine, key: Key) -> Any:
        return self.parent.start(engine, key), np.True_

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        inner, going = cursor
        inner, addresses, got = self.parent.pull(engine, key, inner, want * going, capacity)
        addresses, passed = self.test(engine, addresses, got, capacity)
        count = engine.integer((engine.xp.cumsum(~passed) == 0).sum())
        return (inner, going & (count == got)), addresses, count
