"""`shuffle`: a whole permutation of indexable data, or a buffer over a stream."""

import warnings
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxflow.core import counter
from jaxflow.core.aliases import Address, Array, Cursor
from jaxflow.core.arguments import integer
from jaxflow.core.counter import Counter
from jaxflow.core.engine import Engine
from jaxflow.core.errors import ArgumentError
from jaxflow.core.keys import Key, Seed, word
from jaxflow.core.permutation import permute, swap_or_not
from jaxflow.core.pytree import pytree, static
from jaxflow.data.functions.deferred import Reordering
from jaxflow.data.options import Settings
from jaxflow.data.protocol.buffered import detached
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import Extent
from jaxflow.data.protocol.keys import Draw, Randomness, at_position, branch
from jaxflow.data.protocol.stage import Filling, Pulled, Stage, first_cursor, pull, walk
from jaxflow.data.protocol.stored_blocks import stored_blocks
from jaxflow.data.stages.lengths import resolved
from jaxflow.data.stages.pack import Pack
from jaxflow.data.stages.pack_indexed import IndexedPack
from jaxflow.data.stages.repeat import Repeat, in_each_pass


@pytree
class Shuffle(Reordering):
    """Position i is the input's position permutation(i)."""

    draw: Draw
    reshuffle: bool = static()

    name = "shuffle"

    def describe(self) -> str:
        return f"{self.name}({self.draw}, reshuffle_each_iteration={self.reshuffle})"

    @cached_property
    def randomness(self) -> Randomness:
        before = self.parent.randomness
        return before.drawing(self.draw, self.name, before.stable) if self.reshuffle else before

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies("reshuffle" if self.reshuffle else None)

    def own_key(self, run: Key) -> Key:
        return (
            self.draw.key(run, self.name, self.randomness) if self.reshuffle else self.draw.own_key(self.name)
        )

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        return self.parent.locate(
            engine, key, permute(engine, self.own_key(key), indices, self.extent.length)
        )


class _Shuffling(NamedTuple):
    input: Cursor
    buffer: Address
    filled: Array  # how many slots of the buffer are in use
    swaps: Counter
    drained: Array  # how many have been handed out since the input ended


@pytree
class BufferShuffle(Shuffle):
    """Each output is a random slot of the buffer, which the next input refills. At the end it drains."""

    size: int = static()

    def describe(self) -> str:
        return f"shuffle({self.size}, {self.draw}, reshuffle_each_iteration={self.reshuffle})"

    @cached_property
    def extent(self) -> Extent:
        return Extent.of([self.parent.extent], self.parent.extent.length, 0, prefers_sequential=False)

    @cached_property
    def randomness(self) -> Randomness:
        return Randomness.of([super().randomness])

    def _pull(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        cursor, addresses, count = pull(self.parent, engine, key, cursor, want, capacity)
        return cursor, detached(addresses, singly=True) if engine.on_host else addresses, count

    def open(self, engine: Engine, key: Key) -> Cursor:
        size = min(self.size, self.parent.extent.bound or self.size)
        block = size if engine.on_host else min(size, max(2**22 // max(self.parent.cost.element_bytes, 1), 1))

        def fill(state: tuple[Filling, Array]) -> tuple[Filling, Array]:
            inner, buffer, filled = state[0]
            ask = engine.xp.minimum(size - filled, block)
            inner, addresses, got = self._pull(engine, key, inner, ask, block)
            return Filling(
                inner, *engine.append(buffer, filled, addresses, engine.arange(block) < got)
            ), got == ask

        start = Filling(
            first_cursor(self.parent, engine, key), self.parent.blank(engine, size), engine.integer(0)
        )
        full, _ = engine.loop(lambda state: (state[0].count < size) & state[1], fill, (start, np.True_))
        return _Shuffling(full.cursor, full.out, full.count, counter.counter(), engine.integer(0))

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        xp, own, lanes = engine.xp, self.own_key(key), engine.arange(capacity)
        inner, buffer, filled, swaps, drained = cursor
        inner, incoming, got = self._pull(engine, key, inner, want, capacity)
        modulus = xp.maximum(filled, 1)
        slots = (at_position(own, "slot", counter.add(swaps, lanes))[0] % word(modulus)).astype(lanes.dtype)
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

        def drain() -> Address:
            rows = swap_or_not(
                engine, branch(own, "drain"), xp.clip(drained + lanes - got, 0, modulus - 1), modulus
            )
            return engine.where(lanes < got, out, engine.take(buffer, rows))

        addresses = engine.cond(extra > 0, drain, lambda: out)
        return (
            _Shuffling(inner, buffer, filled, counter.add(swaps, got), drained + extra),
            addresses,
            got + extra,
        )

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        return self.parent.blank(engine, size)


def _cuts_sequences(stage: Stage) -> bool:
    """A shuffle with a size after such a stage has always used a buffer, and seeded orders may not change."""
    return isinstance(stage, Pack | IndexedPack) and stage.rule.split


def shuffled(
    stage: Stage, settings: Settings, buffer_size: int | None, seed: Seed | None, reshuffle: bool
) -> Stage:
    size = None if buffer_size is None else integer(buffer_size, "shuffle()'s buffer_size")
    if size is not None and size < 1 and size not in (-1, -2):  # Those two are cardinalities, meaning "all".
        raise ArgumentError(f"shuffle()'s buffer_size must be at least 1, not {size}.")
    draw = Draw.of(seed)

    def add(parent: Stage) -> Stage:
        if size is not None and size > 1 and any(map(_cuts_sequences, walk(parent))):
            return BufferShuffle(parent, draw, reshuffle, size)
        if not parent.extent.indexable and (whole := resolved(parent, settings)).extent.indexable:
            parent = whole
        if parent.extent.indexable:
            return Shuffle(parent, draw, reshuffle)
        if size is None or size < 1:
            raise ArgumentError(
                f"shuffle() comes after {parent.describe()}, which can only be read in order, so it needs a buffer."
                "\n    write:  shuffle(10_000), or shuffle earlier in the pipeline"
            )
        return BufferShuffle(parent, draw, reshuffle, size)

    if size == 1:
        return stage
    result = in_each_pass(stage, add)
    _warn_if_scattering(result)
    return result


def scatters_blocks(stage: Stage) -> bool:
    """Whether reading a stage in random order would load a whole stored block for nearly every row."""
    columns = stored_blocks(stage).columns
    return any(column.reads_whole_blocks and 2 < len(column.edges) <= len(column) for column in columns)


def _warn_if_scattering(stage: Stage) -> None:
    while isinstance(stage, Repeat):
        stage = stage.parent
    if type(stage) is Shuffle and scatters_blocks(stage.parent):
        warnings.warn(
            "shuffle() takes each row from another of this dataset's stored blocks, and so reads a whole block "
            "for nearly every row.\n    write:  block_shuffle(10_000), which reads each block once",
            stacklevel=4,
        )
