"""`flat_map`: a dataset for each element, end to end. Here it is read on the host, and found by index."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxflow.core import counter
from jaxflow.core.aliases import Address, Array, Block, Cursor, Element, ElementSpec
from jaxflow.core.blocks import block_size, elements_of, merge_rows, take_rows
from jaxflow.core.counter import Counter
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import UsageError
from jaxflow.core.keys import Key
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import Spec
from jaxflow.data.functions.tiled import call_eagerly
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.protocol.buffered import BlockRows, blank_buffer, gather
from jaxflow.data.protocol.cursor import REJECTED, Fault, has_fault
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import Extent
from jaxflow.data.protocol.host_stream import Context
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage, Unary, first_cursor, name_only, pull
from jaxflow.data.protocol.traits import Cost, Traits
from jaxflow.data.stages.concatenate import grouped
from jaxflow.data.stages.inner_datasets import Expanding, OpenInner, as_stage, call_in_python
from jaxflow.data.stages.lengths import Countable, count_elements


class _State(NamedTuple):
    input: Cursor
    position: Counter
    current: OpenInner | None
    fault: Fault


class FlatMapping(Expanding, Countable):
    """A pulled address holds its element. A located one is `(outer address, inner key, inner index, outer index)`."""

    table: Array  # where each inner dataset starts

    name = "flat_map"
    describe = name_only

    @cached_property
    def extent(self) -> Extent:
        return self.parent.extent.thinned(
            self.total, self.table is not None, bound=None, prefers_sequential=True
        )

    def table_from(self, counts: np.ndarray) -> np.ndarray:
        return np.cumsum(counts) - counts

    def outer_index(self, engine: Engine, indices: Array) -> tuple[Array, Array]:
        """The outer element that each index falls in, and the index within it."""
        offsets = engine.xp.asarray(self.table)
        outer = (engine.xp.searchsorted(offsets, indices, side="right") - 1).astype(indices.dtype)
        return outer, indices - engine.take(offsets, outer).astype(indices.dtype)

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        outer, inner = self.outer_index(engine, indices)
        return (
            self.parent.locate(engine, key, outer),
            self.inner_key(key, counter.from_index(outer)),
            inner,
            outer,
        )

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        if not located:
            return blank_buffer(engine, self, size)
        zero, bits = engine.arange(size) * 0, engine.xp.zeros((2, size), np.uint32)
        return self.parent.blank(engine, size, True), (bits[0], bits[1]), zero, zero.copy()

    def start(self, context: Context) -> _State:
        return _State(context.start(self.parent), counter.counter(), None, Fault())

    def read(self, context: Context, state: _State, want: int) -> tuple[_State, Block | None]:
        (outer, position, current, fault), block, empty = state, None, 0
        while block is None and not has_fault((outer, current, fault)):
            if current is None:
                outer, address, got = pull(self.parent, context.engine, context.key, outer, 1, 1)
                if not got:
                    break
                current = OpenInner(address)
            current, block = self.read_inner(context, position, current, want)
            if (block is None or block_size(block) < want) and not has_fault(current):
                position, current = counter.add(position, 1), None
            empty += block is None
            fault = Fault(REJECTED * self.has_stalled(context.engine, empty))
        return _State(outer, position, current, fault), block

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        if isinstance(addresses, BlockRows):
            return gather(self, addresses)
        outer, (high, low), indices, numbers = addresses
        _, firsts, groups = np.unique(np.stack([numbers, high, low]), True, True, axis=1)
        elements, parts = elements_of(self.parent.fetch_block(engine, take_rows(outer, firsts))), []
        for group, rows in grouped(groups.reshape(-1)):
            inner, key = self.expand_on_host(elements[group]), (high[rows[0]], low[rows[0]])
            if inner.extent.indexable:
                found = inner.locate(engine, key, indices[rows])
            else:
                size = int(indices[rows].max()) + 1
                found = take_rows(
                    pull(inner, engine, key, first_cursor(inner, engine, key), size, size)[1], indices[rows]
                )
            parts.append((rows, inner.fetch_block(engine, found)))
        return merge_rows(parts)

    def counts(self) -> Stage | None:
        return (
            None
            if any(inner.extent.may_not_end for inner in self.inners)
            else _InnerLengths(self.parent, self)
        )

    def length_at(self, address: Address) -> Array:
        """The length of the inner dataset at one of the input's addresses, traced."""
        raise UsageError(f"{self.label} is not traced.")


@pytree
class _InnerLengths(Unary):
    flat_map: FlatMapping

    name = "inner lengths"
    describe = name_only
    shapes = Shapes()

    @cached_property
    def traits(self) -> Traits:
        return self.flat_map.traits

    @cached_property
    def cost(self) -> Cost:
        cost = self.parent.cost
        return cost._replace(element_bytes=cost.element_bytes + 64 * self.flat_map.cost.element_bytes)

    def variant_spec(self, variant: int) -> ElementSpec:
        return Spec((), np.int32)

    def fetch(self, address: Address, variant: int) -> Element:
        return self.flat_map.length_at(address)

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        inners = map(self.flat_map.expand_on_host, elements_of(self.parent.fetch_block(engine, addresses)))
        return np.array(
            [s.extent.length if s.extent.length >= 0 else count_elements(s, engine) for s in inners]
        )


@pytree
class PythonFlatMap(FlatMapping):
    """For a function that cannot be traced, or one that was added in eager mode."""

    untraced: UserFunction
    table: Array = None
    total: int | None = static(default=None)
    skips_errors: bool = static(default=False)

    @property
    def label(self) -> str:
        return self.untraced.label

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies(function=self.untraced.traces.function, kept=self.total)

    def expand_on_host(self, element: Element) -> Stage:
        if self.untraced.eager:
            return as_stage(call_eagerly(self.untraced, self.parent, element)[0], None, self.label)
        return call_in_python(self.untraced.traces.function, element, self.label)

    def counts(self) -> Stage | None:
        # Opening every inner dataset again for each element would be ruinous where they are files.
        return super().counts() if self.untraced.eager else None
