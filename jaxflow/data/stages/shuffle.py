"""`shuffle`: a whole permutation of indexable data, or a buffer over a stream."""

from functools import cached_property
from typing import Any

import numpy as np

from jaxflow.core import counter
from jaxflow.core.engine import Engine
from jaxflow.core.keys import Key, word
from jaxflow.core.permutation import permute, swap_or_not
from jaxflow.data.protocol.keys import Draw, Drawing, at_position, branch
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import Pulled, Unary, pytree, static


@pytree
class Shuffle(Drawing, Unary):
    """Position i is the input's position permutation(i)."""

    draw: Draw
    reshuffle: bool = static()

    name = "shuffle"
    streams = False

    def describe(self) -> str:
        return f"{self.name}({self.draw}, reshuffle_each_iteration={self.reshuffle})"

    @property
    def drawing(self) -> bool:
        return self.reshuffle

    def stage_key(self, run: Key) -> Key:
        return super().stage_key(run) if self.reshuffle else self.draw.own_key(self.name)

    @cached_property
    def stable(self) -> bool:
        return self.parent.stable

    @cached_property
    def forms(self) -> Forms:
        return self.parent.forms.unordered()

    def locate(self, engine: Engine, key: Key, indices: Any) -> Any:
        return self.parent.locate(engine, key, permute(engine, self.stage_key(key), indices, self.length))


@pytree
class SplitOrder(Shuffle):
    """The fixed order that `split` cuts into parts."""

    name = "split"


@pytree
class BufferShuffle(Shuffle):
    """Each output is a random slot of the buffer, which the next input refills. At the end it drains."""

    size: int = static()

    reach = 0

    def describe(self) -> str:
        return f"shuffle({self.size}, {self.draw}, reshuffle_each_iteration={self.reshuffle})"

    @cached_property
    def stable(self) -> bool:
        return not self.random

    def open(self, engine: Engine, key: Key) -> Any:
        size = min(self.size, self.parent.bound or self.size)
        block = size if engine.on_host else min(size, max(2**22 // max(self.parent.footprint, 1), 1))

        def fill(state: Any) -> Any:
            inner, buffer, filled, _ = state
            ask = engine.xp.minimum(size - filled, block)
            inner, addresses, got = self.parent.pull(engine, key, inner, ask, block)
            return inner, *engine.append(buffer, filled, addresses, engine.arange(block) < got), got == ask

        start = self.parent.start(engine, key), self.parent.blank(engine, size), engine.integer(0), np.True_
        inner, buffer, filled, _ = engine.loop(lambda state: (state[2] < size) & state[3], fill, start)
        return inner, buffer, filled, counter.counter(), engine.integer(0)

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        xp, own, lanes = engine.xp, self.stage_key(key), engine.arange(capacity)
        inner, buffer, filled, position, drained = cursor
        inner, incoming, got = self.parent.pull(engine, key, inner, want, capacity)
        modulus = xp.maximum(filled, 1)
        slots = (at_position(own, "slot", counter.add(position, lanes))[0] % word(modulus)).astype(
            lanes.dtype
        )
        slots = xp.where(lanes < got, slots, filled)

        # All swaps at once: a slot gives up what the previous lane to choose it put there.
        order = xp.argsort(slots, stable=True)
        rank = engine.scatter(lanes, lanes, order, lanes >= 0)
        previous, following = engine.take(order, rank - 1), engine.take(order, rank + 1)
        refilled = (rank > 0) & (slots[previous] == slots)
        out = engine.where(refilled, engine.take(incoming, previous), engine.take(buffer, slots))
        stays = (lanes < got) & ((rank == capacity - 1) | (slots[following] != slots))
        buffer = engine.scatter(buffer, incoming, slots, stays)

        extra = xp.minimum(want - got, filled - drained)

        def drain() -> Any:
            rows = swap_or_not(
                engine, branch(own, "drain"), xp.clip(drained + lanes - got, 0, modulus - 1), modulus
            )
            return engine.where(lanes < got, out, engine.take(buffer, rows))

        addresses = engine.cond(extra > 0, drain, lambda: out)
        return (inner, buffer, filled, counter.add(position, got), drained + extra), addresses, got + extra

    def blank(self, engine: Engine, size: int, located: bool = False) -> Any:
        return self.parent.blank(engine, size)
