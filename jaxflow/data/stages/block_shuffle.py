"""`block_shuffle`: a permutation that keeps reads local.

The blocks are laid end to end in a random order. That line is cut into a piece for each lane, and each piece
into windows, whose rows are permuted. A batch takes the next run of rows from every lane.
"""

import functools
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxflow.core.aliases import Address, Array, Block
from jaxflow.core.arguments import integer
from jaxflow.core.block_cache import Route
from jaxflow.core.block_orders import EvenLine, Line, UnevenLine
from jaxflow.core.columns import array_fingerprint
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import ArgumentError
from jaxflow.core.keys import Key, Seed, fold, word
from jaxflow.core.permutation import permute
from jaxflow.core.pytree import pytree, static
from jaxflow.data.functions.deferred import Deferred, OwnRows, deferred
from jaxflow.data.options import Settings
from jaxflow.data.protocol.keys import Draw
from jaxflow.data.protocol.measuring import Measure, measure_of
from jaxflow.data.protocol.stage import Stage, walk
from jaxflow.data.protocol.stored_blocks import StoredBlocks, StoredRows, stored_blocks
from jaxflow.data.protocol.traits import Traits
from jaxflow.data.stages.lengths import resolved
from jaxflow.data.stages.repeat import in_each_pass
from jaxflow.data.stages.shuffle import Shuffle

# A window is loaded in at most about so many steps, however small its blocks are.
_STEPS_TO_A_WINDOW = 64


class _Windows(NamedTuple):
    """For each of some positions."""

    lanes: Array
    starts: Array  # on the line
    sizes: Array
    offsets: Array  # in the window, before it is permuted


@pytree
class BlockShuffle(Shuffle):
    buffer_size: int = static()
    block_size: int | None = static()  # None for the source's own blocks
    lanes: int = static()
    batch_size: int = static()  # 1 where there is one lane

    name = "block_shuffle"

    def describe(self) -> str:
        # A source that is cut anew gives another order, and so must not take this one's states.
        blocks = self.block_size or f"{len(self._edges) - 1} blocks {array_fingerprint(self._edges)[:8]}"
        lanes = f"lanes={self.lanes}, batch_size={self.batch_size}, " * (self.lanes > 1)
        return (
            f"block_shuffle({self.buffer_size}, {blocks}, {lanes}{self.draw}, "
            f"reshuffle_each_iteration={self.reshuffle})"
        )

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        own, windows = self.own_key(key), self._windows(engine, indices)
        keys, offsets = fold(own, "window", windows.starts), windows.offsets
        for size in self._window_sizes:
            fits = windows.sizes == size
            if not engine.on_host or fits.any():
                moved = permute(engine, keys, engine.xp.minimum(windows.offsets, size - 1), size)
                offsets = engine.xp.where(fits, moved, offsets)
        return self.parent.locate(engine, key, self._rows_at(engine, own, windows.starts + offsets))

    # Lanes and windows

    def _lane_start(self, engine: Engine, lanes: Array) -> Array:
        """Where on the line a lane begins. A short last batch is made of the first lanes' rows."""
        run, (batches, rest) = self.batch_size // self.lanes, divmod(self.extent.length, self.batch_size)
        return lanes * run * batches + engine.xp.minimum(lanes * run, rest)

    @property
    def _window(self) -> int:
        return min(self.buffer_size // self.lanes, self.extent.length)

    @cached_property
    def _lane_starts(self) -> np.ndarray:
        return self._lane_start(HostEngine(), np.arange(self.lanes + 1))

    @cached_property
    def _window_sizes(self) -> list[int]:
        lengths = np.diff(self._lane_starts)
        return sorted({*np.minimum(lengths, self._window).tolist(), *(lengths % self._window).tolist()} - {0})

    def _windows(self, engine: Engine, positions: Array) -> _Windows:
        if self.lanes == 1:
            starts = positions // self._window * self._window
            sizes = engine.xp.minimum(self.extent.length - starts, self._window)
            return _Windows(0 * positions, starts, sizes, positions - starts)
        run = self.batch_size // self.lanes
        lanes, along = positions // run % self.lanes, positions // self.batch_size * run + positions % run
        offsets = along % self._window
        starts = self._lane_start(engine, lanes) + (along - offsets)
        sizes = engine.xp.minimum(self._lane_start(engine, lanes + 1) - starts, self._window)
        return _Windows(lanes, starts, sizes, offsets)

    # The line

    @cached_property
    def _stored(self) -> StoredBlocks:
        return stored_blocks(self.parent)

    @property
    def _edges(self) -> np.ndarray:
        assert self._stored.edges is not None
        return self._stored.edges

    @cached_property
    def _uneven_lines(self) -> Callable[[Key], UnevenLine]:
        return functools.lru_cache(4)(functools.partial(UnevenLine, edges=self._edges))

    def _line(self, engine: Engine, own: Key) -> Line:
        if self.block_size is None:
            return self._uneven_lines(own)
        return EvenLine(engine, own, self.extent.length, min(self.block_size, self.extent.length))

    def _rows_at(self, engine: Engine, own: Key, places: Array) -> Array:
        if self.block_size is not None:
            return self._line(engine, own).rows_at(places)
        rows = np.empty_like(places)  # Only host data has blocks of its own.
        for one, here in _passes(own):
            rows[here] = self._line(engine, one).rows_at(places[here])
        return rows


class _Located(NamedTuple):
    input: Address
    position: np.ndarray
    key: Key


@pytree
class LoadingBlockShuffle(BlockShuffle):
    """Over lazy columns. It tells the reader which blocks come next, and only in the lanes that are fetched."""

    @cached_property
    def traits(self) -> Traits:
        return Traits.of([self.parent.traits], self.parent.traits.host_reason)

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        high, low = (np.full(indices.shape, half) for half in self.own_key(key))
        return _Located(super().locate(engine, key, indices), indices, (high, low))

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        zeros = engine.arange(size) * 0
        return _Located(super().blank(engine, size, located), zeros, (word(zeros), word(zeros)))

    def variant_of(self, address: Address) -> Array:
        return self.parent.variant_of(address[0])

    def measure(self, leaf: int) -> Measure | None:
        measure = measure_of(self.parent, leaf)
        return None if measure is None else lambda addresses: measure(addresses[0])

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        return self.parent.fetch_block(engine, self._announced(engine, addresses))

    def defer(self, own_rows: OwnRows, batched: bool) -> Deferred:
        raw = deferred(self.parent, own_rows, batched)
        return raw._replace(
            fetch_block=lambda engine, addresses: raw.fetch_block(engine, self._announced(engine, addresses))
        )

    def _announced(self, engine: HostEngine, addresses: Address) -> Address:
        """The input's addresses, once the reader knows where in each lane they lie."""
        inner, positions, keys = addresses
        for own, here in _passes(keys) if engine.blocks else ():
            windows = self._windows(engine, positions[here])
            for lane in np.flatnonzero(np.bincount(windows.lanes)).tolist():
                in_lane = windows.lanes == lane if self.lanes > 1 else slice(None)
                self._follow(engine, own, lane, _Windows._make(each[in_lane] for each in windows))
        return inner

    def _follow(self, engine: HostEngine, own: Key, lane: int, windows: _Windows) -> None:
        low, high = int(windows.starts.min()), int((windows.starts + windows.sizes).max())
        if engine.blocks is None or high - low > 2 * self._window + 4 * len(windows.starts):
            return  # A later stage scatters the positions, so most of what lies between is not wanted.
        line, (start, end) = self._line(engine, own), self._lane_starts[lane : lane + 2].tolist()
        slots_to_a_window = -(-self._window * line.count // self.extent.length)
        step = -(-slots_to_a_window // _STEPS_TO_A_WINDOW)

        def stored(number: int) -> StoredRows:
            slots = np.array([min(each * step, line.count) for each in (number, number + 1)])
            first, stop = (min(max(place, start), end) for place in line.start_of(slots).tolist())
            if step == 1 and first < stop:  # One block's rows are a run.
                return self._stored.rows(line.rows_at(np.array([first])) + np.arange(stop - first))
            return self._stored.rows(np.sort(line.rows_at(np.arange(first, stop))))

        first, last, final = (line.slot_at(np.array([low, high - 1, end - 1])) // step).tolist()
        depth = max([slots_to_a_window // step + 1, *(column.most_loads for column in self._stored.columns)])
        along, scale = windows.starts + windows.offsets, line.count / step / self.extent.length
        route = Route(self, lane, own, final + 1, depth, stored)
        engine.blocks.follow(
            route, first, last + 1, (along.min() * scale, along.max() * scale), along.max() + 1 == end
        )


def _passes(key: Key) -> Iterator[tuple[Key, np.ndarray | slice]]:
    """Each distinct key, of one or of one for each position, and which positions have it."""
    high, low = np.broadcast_arrays(*key)
    if high.size and (high == high.flat[0]).all() and (low == low.flat[0]).all():
        yield (high.flat[0], low.flat[0]), slice(None)
        return
    left = np.ones(high.shape, bool)
    while left.any():
        one = high.flat[left.argmax()], low.flat[left.argmax()]
        here = (high == one[0]) & (low == one[1])
        yield one, here
        left &= ~here


def block_shuffled(
    stage: Stage,
    settings: Settings,
    buffer_size: int,
    block_size: int | None,
    lanes: int,
    batch_size: int | None,
    seed: Seed | None,
    reshuffle: bool,
) -> Stage:
    buffer_size = integer(buffer_size, "block_shuffle()'s buffer_size", 1)
    block_size = None if block_size is None else integer(block_size, "block_shuffle()'s block_size", 1)
    lanes = integer(lanes, "block_shuffle()'s lanes", 1)
    batch = _batch_size_for(lanes, batch_size)
    if buffer_size < lanes:
        raise ArgumentError(
            f"block_shuffle()'s buffer_size, {buffer_size}, is shared by its {lanes} lanes, and so must be at "
            "least that."
        )
    draw = Draw.of(seed)

    def add(parent: Stage) -> Stage:
        parent = resolved(parent, settings)
        if not parent.extent.indexable:
            culprit = next(each for each in walk(parent) if not each.extent.indexable)
            raise ArgumentError(
                f"block_shuffle() needs random access to a whole pass, which {culprit.describe()} does not give."
                "\n    put block_shuffle() before it, save() the data first, or use shuffle(buffer_size)"
            )
        if not parent.extent.length:
            return parent
        stored = stored_blocks(parent)
        if block_size is None and stored.edges is None:
            raise ArgumentError(
                "block_shuffle() needs a block_size here: the data is not stored in blocks, or a stage such as "
                "shuffle() or split() has scattered them.\n"
                f"    write:  block_shuffle({buffer_size}, block_size={max(buffer_size // lanes // 16, 1)}), "
                "or shuffle() for data in memory"
            )
        kind = LoadingBlockShuffle if stored.columns else BlockShuffle
        return kind(parent, draw, reshuffle, buffer_size, block_size, lanes, batch)

    return in_each_pass(stage, add)


def _batch_size_for(lanes: int, batch_size: int | None) -> int:
    if batch_size is None and lanes > 1:
        raise ArgumentError(
            f"block_shuffle(lanes={lanes}) needs the size of the global batch, which its lanes share.\n"
            f"    write:  block_shuffle(..., lanes={lanes}, batch_size=n).batch(n)"
        )
    size = 1 if batch_size is None else integer(batch_size, "block_shuffle()'s batch_size", 1)
    if size % lanes or size > MAX_INDEX:
        raise ArgumentError(
            f"block_shuffle()'s batch_size must be a multiple of its lanes, {lanes}, and below 2**31, not {size}."
        )
    return size if lanes > 1 else 1
