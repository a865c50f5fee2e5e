"""Stages that need to know each element's position."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core import counter
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import Key
from jaxflow.core.spec import Spec, device_dtype
from jaxflow.data.protocol.cursor import OVERFLOWED, Fault
from jaxflow.data.protocol.stage import Pulled, Unary, pytree


class Numbered(Unary):
    """An address is `(the input's address, tag)`, where the tag is a function of the position."""

    def tag(self, engine: Engine, key: Key, position: counter.Counter) -> Any:
        raise NotImplementedError

    @cached_property
    def address_bytes(self) -> int:
        return self.parent.address_bytes + 8

    def locate(self, engine: Engine, key: Key, indices: Any) -> Any:
        return self.parent.locate(engine, key, indices), self.tag(engine, key, counter.from_index(indices))

    def open(self, engine: Engine, key: Key) -> Any:
        return self.parent.start(engine, key), counter.counter()

    def skipped(self, engine: Engine, key: Key, count: int) -> Any:
        if self.counted:
            return super().skipped(engine, key, count)
        return self.parent.skipped(engine, key, count), counter.counter(count), *self.open_extra()

    def open_extra(self) -> tuple[Any, ...]:
        return ()

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        inner, addresses, count = self.parent.pull(engine, key, cursor[0], want, capacity)
        tags = self.tag(engine, key, counter.add(cursor[1], engine.arange(capacity)))
        return (inner, counter.add(cursor[1], count)), (addresses, tags), count

    def blank(self, engine: Engine, size: int, located: bool = False) -> Any:
        shapes = self.tag(HostEngine(), counter.counter(), counter.from_index(np.zeros(1, int)))
        tags = jax.tree.map(lambda tag: engine.xp.zeros(size, tag.dtype), shapes)
        return super().blank(engine, size, located), tags

    def form_of(self, address: Any) -> Any:
        return self.parent.form_of(address[0])


@pytree
class Enumerate(Numbered):
    name = "enumerate"

    @cached_property
    def dtype(self) -> Any:
        return device_dtype(np.dtype(np.int64))

    def layout(self, form: int) -> Any:
        return Spec((), self.dtype), self.parent.layout(form)

    def tag(self, engine: Engine, key: Key, position: counter.Counter) -> Any:
        high, low = (half.astype(self.dtype) for half in position)
        return (high << 32) + low if self.dtype.itemsize == 8 else low

    def open_extra(self) -> tuple[Any, ...]:
        return (Fault(np.int32(0)),)

    def open(self, engine: Engine, key: Key) -> Any:
        return *super().open(engine, key), *self.open_extra()

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        room = counter.remaining(engine, cursor[1], np.iinfo(self.dtype).max + 1)
        moved, addresses, count = super().advance(engine, key, cursor, want, capacity)
        code = engine.xp.where(count > room, np.int32(OVERFLOWED), cursor[2].code)
        return (*moved, Fault(code)), addresses, engine.xp.minimum(count, room)

    def fetch(self, address: Any, form: int) -> Any:
        return address[1], self.parent.fetch(address[0], form)

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        return addresses[1], self.parent.read(engine, addresses[0])
