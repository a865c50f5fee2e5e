"""`filter`, and what it shares with `take_while`."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxflow.core.aliases import Address, Array, Block, Cursor
from jaxflow.core.blocks import take_rows
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import Key
from jaxflow.core.pytree import pytree, static
from jaxflow.data.functions.results import as_decision
from jaxflow.data.functions.tiled import call_on_block
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.options import Settings
from jaxflow.data.protocol.buffered import BlockRows, fetch_first, for_each, gather
from jaxflow.data.protocol.cursor import REJECTED, Fault
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import Extent
from jaxflow.data.protocol.keys import Randomness
from jaxflow.data.protocol.measuring import Measure, measure_of
from jaxflow.data.protocol.stage import Pulled, Stage, Unary, first_cursor, name_only, pull, walk
from jaxflow.data.protocol.stored_blocks import StoredBlocks, stored_blocks
from jaxflow.data.protocol.traits import Traits
from jaxflow.data.protocol.unused import Leaves
from jaxflow.data.stages.decode import Decode
from jaxflow.data.stages.lengths import Countable, resolved_if_cheap
from jaxflow.data.stages.map import Map
from jaxflow.data.stages.unused_fields import narrowed_for, unused_inputs, with_inputs, without


@pytree
class PredicateStage(Unary):
    """A stage that tests elements. On the host it keeps those that pass, so as to read them once."""

    function: UserFunction

    describe = name_only

    @cached_property
    def traits(self) -> Traits:
        return self.function.traits(self.parent, inspects=True)

    def without(self, leaves: Leaves) -> Stage:
        if not isinstance(self.function, UserFunction):  # Plain Python may look at any field.
            return self
        return with_inputs(self, [without(self.parent, leaves & unused_inputs(self.function, self.parent))])

    @cached_property
    def _shown(self) -> Stage:
        """What the function is given: the input, with no files decoded if it looks only at their labels."""

        def decoders(stage: Stage) -> int:
            return sum(isinstance(each, Decode) and not each.unused for each in walk(stage))

        narrowed = narrowed_for(self.function, self.parent)
        return narrowed if decoders(narrowed) < decoders(self.parent) else self.parent

    def test(self, engine: Engine, addresses: Address, count: Array, capacity: int) -> tuple[Address, Array]:
        """The addresses to pass on, and whether each of the first `count` elements passes."""
        if not isinstance(engine, HostEngine):
            return addresses, for_each(self.parent, addresses, self.function) & (
                engine.arange(capacity) < count
            )
        passed, block = np.zeros(capacity, bool), fetch_first(self._shown, engine, addresses, count)
        if count:
            passed[:count] = call_on_block(self.function, self.parent, block)
        if not passed.any():
            block = None
        elif self._shown is self.parent:
            block = take_rows(block, passed[:count])
        else:
            block = self.parent.fetch_block(engine, take_rows(addresses, np.flatnonzero(passed)))
        return engine.take(BlockRows.of(block, capacity), np.cumsum(passed) - 1), passed

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        buffers = engine.on_host and not (located or self.extent.cursor_is_index)
        return BlockRows.blank(size) if buffers else super().blank(engine, size, located)

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        if isinstance(addresses, BlockRows):
            return gather(self, addresses)
        return self.parent.fetch_block(engine, addresses)


class _Filtering(NamedTuple):
    input: Cursor
    rejected: Array = None  # in a row; only counted where the input may not end
    fault: Fault | None = None


class _Loop(NamedTuple):
    cursor: _Filtering
    out: Address
    count: Array
    retry: Array  # if not 0, the last block held too many, and only this many of it are to be pulled
    ended: Array


@pytree
class Filter(PredicateStage, Countable):
    table: Array = None  # the input's rows that pass
    total: int | None = static(default=None)

    name = "filter"

    @property
    def tested(self) -> Stage:
        """The stage whose addresses go to `test`."""
        return self.parent

    @cached_property
    def extent(self) -> Extent:
        sequential = self.parent.extent.prefers_sequential or self.function.eager
        return self.parent.extent.thinned(self.total, self.table is not None, prefers_sequential=sequential)

    @cached_property
    def randomness(self) -> Randomness:
        return self.parent.randomness

    @property
    def dependencies(self) -> Dependencies:
        return self.function.dependencies(self.parent, "filter", self.total)

    def measure(self, leaf: int) -> Measure | None:
        return measure_of(self.parent, leaf) if self.extent.cursor_is_index else None

    def stored_blocks(self) -> StoredBlocks:
        return stored_blocks(self.parent).through(
            lambda edges: np.searchsorted(self.table, edges), lambda own: self.table[own].astype(np.int64)
        )

    def counts(self) -> Stage:
        return Map(narrowed_for(self.function, self.parent), self.function)

    def table_from(self, counts: np.ndarray) -> np.ndarray:
        return np.flatnonzero(counts)

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        return self.parent.locate(engine, key, engine.take(self.table, indices).astype(indices.dtype))

    def open(self, engine: Engine, key: Key) -> Cursor:
        start = first_cursor(self.tested, engine, key)
        return (
            _Filtering(start, engine.integer(0), Fault())
            if self.parent.extent.may_not_end
            else _Filtering(start)
        )

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        xp, limited, by_index = engine.xp, self.parent.extent.may_not_end, self.tested.extent.cursor_is_index

        def step(state: _Loop) -> _Loop:
            at, need = state.cursor, want - state.count
            # The device tests whole blocks, and backs up if one holds too many. The host cannot back up.
            ask = need if engine.on_host else xp.where(state.retry > 0, state.retry, capacity)
            if limited:
                ask = xp.minimum(ask, engine.max_rejections - at.rejected)
            size = engine.capacity(ask, capacity)
            moved, addresses, got = pull(self.tested, engine, key, at.input, ask, size)
            addresses, passed = self.test(engine, addresses, got, size)
            used = xp.minimum((xp.cumsum(passed, dtype=np.int32) < need).sum(dtype=np.int32) + 1, got)
            if by_index:
                moved, got, ask = at.input + used, used, xp.where(used < got, used, ask)
            accept = used == got
            passed &= accept & (engine.arange(size) < used)
            out, count = engine.append(state.out, state.count, addresses, passed)
            ended = accept & (got < ask)
            if limited:
                last = xp.max(xp.where(passed, engine.arange(size), -1))
                rejected = xp.where(last >= 0, got - 1 - last, at.rejected + got * accept)
                stalled = rejected >= engine.max_rejections
                at, ended = _Filtering(at.input, rejected, Fault(REJECTED * stalled)), ended | stalled
            if not (engine.on_host or by_index):
                moved = engine.where(accept, moved, at.input)
            return _Loop(at._replace(input=moved), out, count, xp.where(accept, 0, used), ended)

        zero = engine.integer(0)
        start = _Loop(_Filtering(*cursor), self.blank(engine, capacity), zero, zero, np.False_)
        return engine.loop(lambda state: (state.count < want) & ~state.ended, step, start)[:3]


def filtered(stage: Stage, settings: Settings, predicate: Callable[..., Array]) -> Stage:
    function = UserFunction.add(predicate, "filter", stage, as_decision, eager=settings.eager)
    return resolved_if_cheap(Filter(stage, function), settings)
