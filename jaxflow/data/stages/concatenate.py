"""`concatenate` and `sample_from_datasets`: each element comes from one of several inputs."""

import itertools
from functools import cached_property
from typing import Any

import numpy as np

from jaxflow.core import counter
from jaxflow.core.blocks import interleave, take_rows
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import Key
from jaxflow.data.protocol.buffered import renumber
from jaxflow.data.protocol.cursor import has_fault
from jaxflow.data.protocol.keys import Draw, Drawing, at_position, beneath, branch
from jaxflow.data.protocol.numbering import Numbering
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import INFINITE, UNKNOWN, Combining, Pulled, form_at, pytree, static


class Choice(Combining):
    """An address is `(an address in each input, which input)`."""

    @cached_property
    def length(self) -> int:
        lengths = [part.length for part in self.parts]
        return INFINITE if INFINITE in lengths else UNKNOWN if UNKNOWN in lengths else sum(lengths)

    @cached_property
    def bound(self) -> int | None:
        bounds = [part.bound for part in self.parts if part.bound is not None]
        return sum(bounds) if len(bounds) == len(self.parts) else None

    @cached_property
    def numbering(self) -> Numbering:
        return Numbering(self.parts)

    @cached_property
    def telling(self) -> tuple[int, ...]:
        return self.numbering.telling()

    def layout(self, form: int) -> Any:
        return self.numbering.layout(form)

    def draws(self) -> list[tuple[Any, Any]]:
        return [draw for i, part in enumerate(self.parts) for draw in beneath((self.name, i), part.draws())]

    def part_key(self, key: Key, index: int) -> Key:
        return branch(key, self.name, index) if self.parts[index].random else key

    def start_parts(self, engine: Engine, key: Key) -> tuple[Any, ...]:
        return tuple(part.start(engine, self.part_key(key, i)) for i, part in enumerate(self.parts))

    def blank(self, engine: Engine, size: int, located: bool = False) -> Any:
        inner = tuple(part.blank(engine, size, located or self.counted) for part in self.parts)
        return inner, engine.arange(size) * 0

    def form_of(self, address: Any) -> Any:
        inner, which = address
        forms = [
            renumber(form_at(part, inner[i]), self.numbering.table(i)) for i, part in enumerate(self.parts)
        ]
        return Engine.xp.stack(forms)[which]

    def fetch(self, address: Any, form: int) -> Any:
        # Not lax.switch: under vmap that would copy the inputs' arrays for every element.
        (inner, which), result = address, None
        for index, its in self.numbering.members(form).items():
            element = self.parts[index].fetch(inner[index], its)
            result = element if result is None else Engine().where(which == index, element, result)
        return result

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        inner, which = addresses
        groups = [(int(index), np.flatnonzero(which == index)) for index in np.unique(which)]
        return interleave(
            [(rows, self.parts[i].read(engine, take_rows(inner[i], rows))) for i, rows in groups]
        )


@pytree
class Concatenate(Choice):
    name = "concatenate"

    def describe(self) -> str:
        return f"concatenate({len(self.parts)} inputs)"

    @cached_property
    def reach(self) -> int:
        *before, last = self.parts
        if not all(part.indexable for part in before) or not (last.reach or last.indexable):
            return 0
        start = sum(part.length for part in before)
        return min(start + last.reach, MAX_INDEX) if start <= MAX_INDEX else 0

    @cached_property
    def forms(self) -> Forms:
        return self.numbering.forms(range(len(self.parts)))

    def locate(self, engine: Engine, key: Key, indices: Any) -> Any:
        starts = [0, *itertools.accumulate(part.length for part in self.parts[:-1])]
        inner = tuple(
            part.locate(
                engine, self.part_key(key, i), engine.xp.clip(indices - start, 0, max(part.reach - 1, 0))
            )
            for i, (part, start) in enumerate(zip(self.parts, starts, strict=True))
        )
        return inner, sum((indices >= start).astype(indices.dtype) for start in starts[1:])

    def open(self, engine: Engine, key: Key) -> Any:
        return self.start_parts(engine, key)

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        lanes, count = engine.arange(capacity), engine.integer(0)
        cursors: list[Any] = []
        inner, which = [], lanes * 0
        for index, part in enumerate(self.parts):
            ask = (want - count) * ~has_fault(cursors)
            moved, addresses, got = part.pull(engine, self.part_key(key, index), cursor[index], ask, capacity)
            cursors.append(moved)
            inner.append(engine.take(addresses, lanes - count))
            which, count = engine.xp.where(lanes >= count, index, which), count + got
        return tuple(cursors), (tuple(inner), which), count


@pytree
class Sample(Drawing, Choice):
    """Position t draws an input by weight. A draw of one that has run out ends the stream, or is passed over."""

    draw: Draw
    thresholds: tuple[int, ...] = static()
    stop_on_empty: bool = static()

    name = "sample_from_datasets"
    reach = 0

    def describe(self) -> str:
        weights = ", ".join(f"{size / 2**32:.9g}" for size in np.diff([0, *self.thresholds, 2**32]))
        return f"{self.name}(weights=[{weights}], {self.draw}, stop_on_empty_dataset={self.stop_on_empty})"

    @cached_property
    def length(self) -> int:
        if self.stop_on_empty and any(part.length != INFINITE for part in self.parts):
            return UNKNOWN
        return super().length

    @cached_property
    def forms(self) -> Forms:
        return self.numbering.forms()

    def open(self, engine: Engine, key: Key) -> Any:
        return self.start_parts(engine, key), counter.counter(), np.ones(len(self.parts), bool)

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        xp, own = engine.xp, self.stage_key(key)

        def going(state: Any) -> Any:
            (cursors, _, alive), _, count = state
            return (count < want) & (alive.all() if self.stop_on_empty else alive.any()) & ~has_fault(cursors)

        def step(state: Any) -> Any:
            (cursors, position, alive), out, count = state
            need = want - count
            size = engine.capacity(need, capacity)
            lanes = engine.arange(size)
            bits = at_position(own, "input", counter.add(position, lanes))[0]
            which = sum(
                ((bits >= np.uint32(edge)).astype(lanes.dtype) for edge in self.thresholds), lanes * 0
            )
            # With one input left the result is its remaining elements, whatever is drawn.
            which = xp.where(alive.sum() == 1, xp.argmax(alive).astype(lanes.dtype), which)
            moved, inner, still, found = [], [], [], lanes < 0
            for index, part in enumerate(self.parts):
                mine = (which == index) & (lanes < need)
                rank, ask = xp.cumsum(mine, dtype=lanes.dtype) - 1, mine.sum(dtype=lanes.dtype)
                after, addresses, got = part.pull(
                    engine, self.part_key(key, index), cursors[index], ask, size
                )
                moved.append(after)
                inner.append(engine.take(addresses, rank))
                still.append(got == ask)
                found |= mine & (rank < got)
            if self.stop_on_empty:
                found = xp.cumsum(~found) == 0
            out, count = engine.append(out, count, (tuple(inner), which), found)
            return (tuple(moved), counter.add(position, need), alive & xp.stack(still)), out, count

        return engine.loop(going, step, (cursor, self.blank(engine, capacity), engine.integer(0)))
