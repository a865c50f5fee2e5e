"""`concatenate`, and what it shares with `sample_from_datasets`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from jaxflow.core.aliases import Address, Array, Block, Cursor, Element, ElementSpec
from jaxflow.core.blocks import merge_rows, take_rows
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import Key
from jaxflow.core.pytree import pytree
from jaxflow.core.spec import merge_specs
from jaxflow.data.functions.deferred import Deferred, OwnRows, deferred
from jaxflow.data.options import Settings
from jaxflow.data.protocol.buffered import renumber
from jaxflow.data.protocol.cursor import has_fault
from jaxflow.data.protocol.extent import INFINITE, UNKNOWN, Extent
from jaxflow.data.protocol.keys import Randomness, branch
from jaxflow.data.protocol.measuring import Measure, measure_of
from jaxflow.data.protocol.numbering import Numbering
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Combining, Pulled, Stage, first_cursor, pull, usual_spec, variant_at
from jaxflow.data.protocol.stored_blocks import StoredBlocks, StoredRows, stored_blocks
from jaxflow.data.protocol.traits import Cost, Traits

# With more inputs than this, a compiled program, which has the code of them all, takes too long to make.
_MOST_COMPILED = 16


class Choice(Combining):
    """Each element comes from one of several inputs. An address is `(an address in each input, which input)`."""

    @cached_property
    def numbering(self) -> Numbering:
        return Numbering(self.parts)

    @cached_property
    def randomness(self) -> Randomness:
        return Randomness.of([part.randomness.beneath((self.name, i)) for i, part in enumerate(self.parts)])

    @cached_property
    def traits(self) -> Traits:
        return Traits.of([part.traits for part in self.parts], prefers_host=len(self.parts) > _MOST_COMPILED)

    @cached_property
    def cost(self) -> Cost:
        # The device fetches from every input and keeps one. The host fetches just that one.
        largest = max(part.cost.element_bytes for part in self.parts)
        return super().cost._replace(element_bytes=largest) if self.traits.runs_on_host else super().cost

    def variant_spec(self, variant: int) -> ElementSpec:
        return self.numbering.variant_spec(variant)

    def part_key(self, key: Key, index: int) -> Key:
        return branch(key, self.name, index) if self.parts[index].randomness.random else key

    def first_cursors(self, engine: Engine, key: Key) -> tuple[Cursor, ...]:
        return tuple(first_cursor(part, engine, self.part_key(key, i)) for i, part in enumerate(self.parts))

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        inner = tuple(part.blank(engine, size, located or self.extent.cursor_is_index) for part in self.parts)
        return inner, engine.arange(size) * 0

    def variant_of(self, address: Address) -> Array:
        inner, which = address
        variants = [
            renumber(variant_at(part, inner[i]), self.numbering.table(i)) for i, part in enumerate(self.parts)
        ]
        return Engine.xp.stack(variants)[which]

    def fetch(self, address: Address, variant: int) -> Element:
        # Not lax.switch: under vmap that would copy the inputs' arrays for every element.
        (inner, which), result = address, None
        for index, its in self.numbering.members(variant).items():
            element = self.parts[index].fetch(inner[index], its)
            result = element if result is None else Engine().where(which == index, element, result)
        return result

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        return _from_each(addresses, lambda i, its: self.parts[i].fetch_block(engine, its))

    def measure(self, leaf: int) -> Measure | None:
        each = [inner for part in self.parts if (inner := measure_of(part, leaf))]
        if len(each) < len(self.parts):
            return None
        return lambda addresses: _from_each(addresses, lambda i, its: each[i](its))

    def defer(self, own_rows: OwnRows, batched: bool) -> Deferred | None:
        """Inputs that are batched can still be shared among processes, if none leaves a map undone."""
        is_host = all(part.traits.host_reason for part in self.parts)
        raws = [deferred(part, own_rows) for part in self.parts] if own_rows and is_host else []
        if not raws or any(raw.pending or raw.unshared for raw in raws):
            return None

        def fetch_block(engine: HostEngine, addresses: Address) -> Block:
            return _from_each(addresses, lambda i, its: raws[i].fetch_block(engine, its))

        return Deferred(fetch_block, (), lambda: self.cost)


def _from_each(addresses: Address, read: Callable[[int, Address], Block]) -> Block:
    """One block from `read(input, its addresses)` for each input that these addresses name."""
    inner, which = addresses
    return merge_rows([(rows, read(i, take_rows(inner[i], rows))) for i, rows in grouped(which)])


def grouped(which: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each number in `which`, with the rows where it stands."""
    order = np.argsort(which, kind="stable")
    numbers, starts = np.unique(which[order], return_index=True)
    return list(zip(numbers.tolist(), np.split(order, starts[1:]), strict=False))


def summed(extents: Sequence[Extent], indexable_prefix: int = 0) -> Extent:
    """The extent of a stage that gives every element of these inputs."""
    lengths, bounds = (
        [each.length for each in extents],
        [each.bound for each in extents if each.bound is not None],
    )
    length = INFINITE if INFINITE in lengths else UNKNOWN if UNKNOWN in lengths else sum(lengths)
    return Extent.of(
        extents, length, indexable_prefix, bound=sum(bounds) if len(bounds) == len(extents) else None
    )


def _end_to_end(first: Extent, second: Extent) -> Extent:
    reachable = first.indexable and not second.is_stream
    return summed([first, second], min(first.length + second.indexable_prefix, MAX_INDEX) if reachable else 0)


@pytree
class Concatenate(Choice):
    name = "concatenate"

    def describe(self) -> str:
        return f"concatenate({len(self.parts)} inputs)"

    @cached_property
    def extent(self) -> Extent:
        return functools.reduce(_end_to_end, (part.extent for part in self.parts))

    @cached_property
    def shapes(self) -> Shapes:
        return self.numbering.shapes(any(part.shapes.guessed for part in self.parts), range(len(self.parts)))

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        starts = [0, *itertools.accumulate(part.extent.length for part in self.parts[:-1])]
        which = engine.count_reached(starts[1:], indices)
        used = set(np.unique(which).tolist()) if engine.on_host else range(len(starts))
        inner = tuple(
            part.locate(
                engine,
                self.part_key(key, i),
                engine.xp.clip(indices - start, 0, max(part.extent.indexable_prefix - 1, 0)),
            )
            if i in used
            else part.blank(engine, len(indices), located=True)
            for i, (part, start) in enumerate(zip(self.parts, starts, strict=True))
        )
        return inner, which.astype(indices.dtype)

    def stored_blocks(self) -> StoredBlocks:
        parts = [part for part in self.parts if part.extent.length]
        each, starts = (
            list(map(stored_blocks, parts)),
            np.cumsum([0, *(part.extent.length for part in parts)]),
        )

        def rows(own: np.ndarray) -> StoredRows:
            groups = grouped(np.searchsorted(starts, own, side="right") - 1)
            return [found for i, group in groups for found in each[i].rows(own[group] - starts[i])]

        edges = [its.edges + start for its, start in zip(each, starts, strict=False) if its.edges is not None]
        whole = np.unique(np.concatenate([[0], *edges])) if len(edges) == len(each) else None
        return StoredBlocks(whole, tuple(column for its in each for column in its.columns), rows)

    def open(self, engine: Engine, key: Key) -> Cursor:
        return self.first_cursors(engine, key)

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        lanes, count, sound = engine.arange(capacity), engine.integer(0), np.True_
        cursors, inner, which = [], [], lanes * 0
        for index, part in enumerate(self.parts):
            moved, addresses, got = pull(
                part, engine, self.part_key(key, index), cursor[index], (want - count) * sound, capacity
            )
            cursors.append(moved)
            inner.append(engine.take(addresses, lanes - count))
            which, count, sound = (
                engine.xp.where(lanes >= count, index, which),
                count + got,
                sound & ~has_fault(moved),
            )
        return tuple(cursors), (tuple(inner), which), count


def concatenated(first: Stage, second: Stage, settings: Settings) -> Stage:
    parts = first.parts if isinstance(first, Concatenate) else (first,)
    if not settings.eager:
        merge_specs([usual_spec(parts[0]), usual_spec(second)], "concatenate()")
    stage = Concatenate((*parts, second))
    # From the first's, so that a chain of calls does not go through all earlier inputs at each.
    vars(stage)["extent"] = _end_to_end(first.extent, second.extent)
    return stage
