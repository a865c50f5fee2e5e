"""`window`: stacks that may overlap or leave gaps."""

import dataclasses
from functools import cached_property

from jaxflow.core.aliases import Address, Array, Block, Cursor, Element
from jaxflow.core.arguments import integer
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import Key
from jaxflow.core.pytree import pytree
from jaxflow.core.spec import spec_bytes
from jaxflow.data.protocol.buffered import (
    BlockRows,
    Buffered,
    blank_buffer,
    branches,
    buffer,
    fetch_first,
    gather,
)
from jaxflow.data.protocol.extent import Extent
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Pulled, Stage, Unary, pull, usual_spec
from jaxflow.data.protocol.traits import Cost, Traits
from jaxflow.data.stages.batch import Stack


@pytree
class ComputeOnce(Unary):
    """Computes each element once and puts it in its address, for overlapping windows to share."""

    name = "hold"

    @cached_property
    def extent(self) -> Extent:
        return dataclasses.replace(self.parent.extent, prefers_sequential=True)

    @cached_property
    def shapes(self) -> Shapes:
        return self.parent.shapes

    @cached_property
    def traits(self) -> Traits:
        is_open = not self.parent.traits.host_reason and self.shapes.open
        return Traits.of([self.parent.traits], inspects=True, needs_host=is_open)

    @cached_property
    def cost(self) -> Cost:
        cost = self.parent.cost
        return cost._replace(address_bytes=max(cost.element_bytes, spec_bytes(usual_spec(self))))

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        return self.parent.locate(engine, key, indices)

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        cursor, addresses, count = pull(self.parent, engine, key, cursor, want, capacity)
        if isinstance(engine, HostEngine):
            return cursor, BlockRows.of(fetch_first(self.parent, engine, addresses, count), capacity), count
        return cursor, buffer(self.parent, addresses, {variant: variant for variant in branches(self)}), count

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        return self.parent.blank(engine, size, True) if located else blank_buffer(engine, self, size)

    def variant_of(self, address: Address) -> Array:
        return address.variant if isinstance(address, Buffered) else self.parent.variant_of(address)

    def fetch(self, address: Address, variant: int) -> Element:
        return (
            address.slots[variant] if isinstance(address, Buffered) else self.parent.fetch(address, variant)
        )

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        return (
            gather(self, addresses)
            if isinstance(addresses, BlockRows)
            else self.parent.fetch_block(engine, addresses)
        )


def windows(stage: Stage, size: int, shift: int | None, stride: int, drop_remainder: bool) -> Stage:
    size, stride = integer(size, "window()'s size", 1), integer(stride, "window()'s stride", 1)
    shift = size if shift is None else integer(shift, "window()'s shift", 1)
    recomputes = (size - 1) * stride >= shift and stage.traits.computed
    return Stack(
        ComputeOnce(stage) if recomputes else stage, size, shift, stride, "drop" if drop_remainder else "keep"
    )
