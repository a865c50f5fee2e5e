"""`enumerate`, and what it shares with the other stages that need each element's position."""

import abc
from functools import cached_property
from typing import ClassVar, NamedTuple

import jax
import numpy as np

from jaxflow.core import counter
from jaxflow.core.aliases import Address, Array, Block, Cursor, Element, ElementSpec
from jaxflow.core.counter import Counter
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import Key
from jaxflow.core.pytree import pytree
from jaxflow.core.spec import Spec, device_dtype
from jaxflow.data.functions.deferred import Deferred, OwnRows, deferred, side_by_side
from jaxflow.data.protocol.cursor import OVERFLOWED, Fault
from jaxflow.data.protocol.measuring import Measure, measure_of
from jaxflow.data.protocol.pulling import cursor_at
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Pulled, Unary, pull
from jaxflow.data.protocol.traits import Cost


class _Counting(NamedTuple):
    input: Cursor
    position: Counter
    fault: Fault | None = None


class Numbered(Unary):
    """An address is `(the input's address, tag)`, where the tag is a function of the position."""

    first_fault: ClassVar[Fault | None] = None
    keeps_positions = True

    @abc.abstractmethod
    def tag(self, engine: Engine, key: Key, position: Counter) -> Address: ...

    @cached_property
    def shapes(self) -> Shapes:
        return self.parent.shapes

    @cached_property
    def cost(self) -> Cost:
        return self.parent.cost._replace(address_bytes=self.parent.cost.address_bytes + 8)

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        return self.parent.locate(engine, key, indices), self.tag(engine, key, counter.from_index(indices))

    def open(self, engine: Engine, key: Key) -> Cursor:
        return self.open_at(engine, key, 0)

    def open_at(self, engine: Engine, key: Key, count: int) -> _Counting:
        return _Counting(cursor_at(self.parent, engine, key, count), counter.counter(count), self.first_fault)

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        at = _Counting(*cursor)
        inner, addresses, count = pull(self.parent, engine, key, at.input, want, capacity)
        tags = self.tag(engine, key, counter.add(at.position, engine.arange(capacity)))
        return _Counting(inner, counter.add(at.position, count), at.fault), (addresses, tags), count

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        shapes = self.tag(HostEngine(), counter.counter(), counter.from_index(np.zeros(1, int)))
        tags = jax.tree.map(lambda tag: engine.xp.zeros(size, tag.dtype), shapes)
        return super().blank(engine, size, located), tags

    def variant_of(self, address: Address) -> Array:
        return self.parent.variant_of(address[0])


@pytree
class Enumerate(Numbered):
    name = "enumerate"
    first_fault = Fault()

    @cached_property
    def dtype(self) -> np.dtype:
        return device_dtype(np.dtype(np.int64))

    def variant_spec(self, variant: int) -> ElementSpec:
        return Spec((), self.dtype), self.parent.variant_spec(variant)

    def tag(self, engine: Engine, key: Key, position: Counter) -> Address:
        high, low = (half.astype(self.dtype) for half in position)
        return (high << 32) + low if self.dtype.itemsize == 8 else low

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        room = counter.remaining(engine, _Counting(*cursor).position, np.iinfo(self.dtype).max + 1)
        moved, addresses, count = super().advance(engine, key, cursor, want, capacity)
        fault = Fault(engine.xp.where(count > room, OVERFLOWED, moved.fault.code))
        return moved._replace(fault=fault), addresses, engine.xp.minimum(count, room)

    def fetch(self, address: Address, variant: int) -> Element:
        return address[1], self.parent.fetch(address[0], variant)

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        return addresses[1], self.parent.fetch_block(engine, addresses[0])

    def measure(self, leaf: int) -> Measure | None:
        inner = measure_of(self.parent, leaf - 1) if leaf else None
        return None if inner is None else lambda addresses: inner(addresses[0])

    def defer(self, own_rows: OwnRows, batched: bool) -> Deferred:
        positions = Deferred(lambda engine, tags: (tags, ()), (), lambda: Cost(0))
        both = side_by_side(jax.tree.structure((0, 0)), [positions, deferred(self.parent, own_rows, batched)])
        return both._replace(fetch_block=lambda engine, addresses: both.fetch_block(engine, addresses[::-1]))
