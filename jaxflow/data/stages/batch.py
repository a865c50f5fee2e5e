"""`batch`, and the stacking that it shares with `window` and `padded_batch`."""

import functools
from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxflow.core.aliases import Address, Array, Block, Cursor, Element, ElementSpec
from jaxflow.core.arguments import integer
from jaxflow.core.blocks import column_of, dense, is_itemised, own_copy, take_rows
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import ArgumentError
from jaxflow.core.keys import Key
from jaxflow.core.padding import Masked
from jaxflow.core.pytree import pytree, static
from jaxflow.core.sequences import cut
from jaxflow.core.spec import Spec, field_name
from jaxflow.data.functions.deferred import Deferred, OwnRows, Share, deferred, undeferred
from jaxflow.data.protocol.extent import INFINITE, UNKNOWN, Extent
from jaxflow.data.protocol.fetching import Fetch, fetch_of
from jaxflow.data.protocol.pulling import cursor_at
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Pulled, Stage, Unary, pull
from jaxflow.data.protocol.stored_blocks import StoredBlocks, stored_blocks
from jaxflow.data.protocol.traits import Cost, Traits
from jaxflow.data.stages.lanes import check_lanes

Remainder = Literal["keep", "drop", "pad"]
_MASKED = jax.tree.structure(Masked(0, 0))


class _Overlapping(NamedTuple):
    input: Cursor
    kept: Address  # those that the next window shares with the last
    kept_count: Array


@pytree
class _Stacking:
    row: Fetch
    rows: int = static()
    is_masked: bool = static()

    def __call__(self, address: Address) -> Element:
        inner, count = address
        stacked = jax.vmap(self.row)(jax.tree.map(lambda leaf: leaf[: self.rows], inner))
        return Masked(stacked, Engine().arange(self.rows) < count) if self.is_masked else stacked


@pytree
class Stack(Unary):
    """Stack i holds the input's positions i × shift + j × stride, for j below `size`.

    An address is `(the input's addresses, how many are real)`, and a variant is how many rows are missing.
    """

    size: int = static()
    shift: int = static()
    stride: int = static()
    remainder: Remainder = static()  # what becomes of a short one

    name = "window"

    def describe(self) -> str:
        sizes = f"batch({self.size}" if self.is_batch else f"window({self.size}, {self.shift}, {self.stride}"
        return sizes + (")" if self.remainder == "keep" else f", {self.remainder}_remainder=True)")

    @property
    def is_batch(self) -> bool:
        return self.shift == self.size and self.stride == 1

    @cached_property
    def width(self) -> int:
        """The most rows that a stack has."""
        bound = self.parent.extent.bound
        return min(self.size, -(-bound // self.stride)) if bound and self.remainder == "keep" else self.size

    @property
    def span(self) -> int:
        return (self.width - 1) * self.stride + 1

    def stacks_in(self, count: int, whole: bool) -> int:
        return len(range(0, count - (self.span - 1) * whole, self.shift))

    @cached_property
    def extent(self) -> Extent:
        rows, whole = self.parent.extent, self.remainder == "drop"
        length = rows.length if rows.length < 0 else self.stacks_in(rows.length, whole)
        prefix = length if rows.indexable else self.stacks_in(rows.indexable_prefix, True)
        return Extent.of(
            [rows], length, prefix, bound=None if rows.bound is None else self.stacks_in(rows.bound, whole)
        )

    @cached_property
    def shapes(self) -> Shapes:
        size, guessed = self.parent.extent.length, self.parent.shapes.guessed
        if self.remainder != "keep" or size == INFINITE or self.width == 1:
            return Shapes(guessed=guessed)
        if size == UNKNOWN:
            return Shapes(self.width, examples=(0, 1), guessed=guessed)
        whole = self.stacks_in(size, True)
        short = [
            (self.width - len(range(i * self.shift, size, self.stride)), 1)
            for i in range(whole, self.extent.length)
        ]
        return Shapes(self.width, guessed=guessed).in_order([(0, whole), *short])

    @cached_property
    def traits(self) -> Traits:
        mixed = not self.parent.traits.host_reason and not self.parent.shapes.single
        reason = (
            f"{self.describe()} of elements that may differ in shape (see drop_remainder and pad_remainder)"
        )
        return Traits.of([self.parent.traits], reason if mixed else None)

    @cached_property
    def cost(self) -> Cost:
        row, pulled = (
            self.parent.cost,
            self.width if self.extent.cursor_is_index else max(self.span, self.shift),
        )
        return Cost(self.width * max(row.element_bytes, 4), pulled * row.address_bytes + 4, row.is_guess)

    def variant_spec(self, variant: int) -> ElementSpec:
        rows = self.width - variant
        stacked = jax.tree.map(lambda spec: Spec((rows, *spec.shape), spec.dtype), self.parent.spec)
        return Masked(stacked, Spec((rows,), bool)) if self.remainder == "pad" else stacked

    def _positions(self, engine: Engine, starts: Array, available: Array) -> tuple[Array, Array]:
        """The input's positions for the windows at `starts`, flat, and the number of real rows in each."""
        counts = self.width + 0 * starts
        if available is not None:
            counts = engine.xp.clip((available - 1 - starts) // self.stride + 1, 1, self.width)
        # A short window is filled up with its last real row.
        rows = engine.xp.minimum(engine.arange(self.width)[None, :], counts[:, None] - 1)
        return (starts[:, None] + rows * self.stride).reshape(-1), counts

    def _grouped(self, addresses: Address) -> Address:
        return jax.tree.map(
            lambda leaf: leaf.reshape(len(leaf) // self.width, self.width, *leaf.shape[1:]), addresses
        )

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        available = self.parent.extent.length if self.parent.extent.indexable else None
        positions, counts = self._positions(
            engine, indices * min(self.shift, self.parent.extent.indexable_prefix), available
        )
        high, low = (engine.xp.repeat(half, self.width) if np.ndim(half) else half for half in key)
        return self._grouped(self.parent.locate(engine, (high, low), positions)), counts

    def stored_blocks(self) -> StoredBlocks:
        """A stack belongs to its first row's block."""

        def made_from(own: np.ndarray) -> np.ndarray:
            return np.unique(self._positions(HostEngine(), own * self.shift, self.parent.extent.length)[0])

        return stored_blocks(self.parent).through(
            lambda edges: np.minimum(-(-edges // self.shift), self.extent.length), made_from
        )

    @property
    def _overlap(self) -> int:
        return max(self.span - self.shift, 0)

    def open(self, engine: Engine, key: Key) -> Cursor:
        return self.open_at(engine, key, 0)

    def open_at(self, engine: Engine, key: Key, count: int) -> Cursor:
        start = cursor_at(self.parent, engine, key, count * self.shift)
        return (
            _Overlapping(start, self.parent.blank(engine, self._overlap), engine.integer(0))
            if self._overlap
            else start
        )

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        xp, overlap = engine.xp, self._overlap
        shift = min(self.shift, self.parent.extent.bound or self.shift)
        inner, kept, have = cursor if overlap else (cursor, None, 0)
        ask = xp.where(want > 0, want * shift + overlap - have, 0)
        inner, line, got = pull(self.parent, engine, key, inner, ask, capacity * shift + overlap)
        available = have + got
        if engine.on_host and self.is_batch and shift == self.width and got == capacity * shift:
            # Whole batches are their rows as they lie.
            return inner, (self._grouped(line), np.full(capacity, shift, np.int64)), engine.integer(capacity)
        if overlap:
            line = jax.tree.map(lambda a, b: xp.concatenate([a, b]), kept, line)

        def at(positions: Array) -> Address:
            return engine.take(line, xp.where(positions < have, positions, positions - have + overlap))

        starts = engine.arange(capacity) * shift
        positions, counts = self._positions(engine, starts, available)
        needed = self.span if self.remainder == "drop" else 1
        count = xp.minimum(want, (starts + needed <= available).sum(dtype=starts.dtype))
        if overlap:
            inner = _Overlapping(
                inner, at(want * shift + engine.arange(overlap)), xp.maximum(available - want * shift, 0)
            )
        return inner, (self._grouped(at(positions)), counts), count

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        return self._grouped(super().blank(engine, size * self.width, located)), engine.arange(
            size
        ) * 0 + self.width

    def variant_of(self, address: Address) -> Array:
        return self.width - address[1]

    def fetch(self, address: Address, variant: int) -> Element:
        return self.bare_fetch(variant)(address)

    def bare_fetch(self, variant: int) -> Fetch:
        row = fetch_of(self.parent, self.parent.shapes.usual)
        return _Stacking(row, self.width - variant, self.remainder == "pad")

    def real_rows(self, addresses: Address) -> Address:
        """The input's addresses for the windows' real rows, end to end."""
        inner, counts = addresses
        if counts.min() == self.width:
            return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) * self.width, *leaf.shape[2:]), inner)
        return take_rows(inner, np.arange(self.width) < counts[:, None])

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        return self._fetch_raw(undeferred(self.parent), None, engine, addresses)[0]

    def _fetch_raw(self, rows: Deferred, own_rows: OwnRows, engine: HostEngine, addresses: Address) -> Block:
        """The stacks of `rows`, and of their keys."""
        inner, counts = self.real_rows(addresses), addresses[1]
        pads = self.remainder == "pad"
        sizes = counts * 0 + self.width if pads else counts
        if own_rows is None and (sizes == counts).all():
            block, held = rows.fetch_block(engine, inner), counts
        else:
            lanes = [(own_rows or np.arange)(size) for size in sizes.tolist()]
            # Padding repeats a stack's last real row, which is read once.
            wanted = [
                np.minimum(each + end - count, end - 1)
                for each, count, end in zip(lanes, counts, np.cumsum(counts), strict=True)
            ]
            needed, order = np.unique(np.concatenate(wanted), return_inverse=True)
            block, held = (
                rows.fetch_block(engine, take_rows(inner, needed)),
                np.array([len(each) for each in lanes]),
            )
            block = block if len(needed) == len(order) else take_rows(block, order)
        if self._overlap and len(counts) == 1:
            block = own_copy(block)  # It may be a view of buffered rows, which the next window shares.
        stacks, keys = (
            self.stack(block[0], held, addresses if own_rows else None),
            Stack.stack(self, block[1], held),
        )
        if own_rows:
            whole = column_of([np.empty((size, 0)) for size in sizes])
            stacks, keys = jax.tree.map(lambda column: Share(column, whole), (stacks, keys))
        return Masked(stacks, np.arange(self.width) < counts[:, None]) if pads else stacks, keys

    def stack(self, block: Block, counts: np.ndarray, whole: Address = None) -> Block:
        """Stacks of `counts` rows. If those are only this process's, `whole` has the addresses of the stacks."""

        def stack_column(path: jax.tree_util.KeyPath, column: np.ndarray) -> np.ndarray:
            if counts.min() == counts.max() and not is_itemised(column):
                return column.reshape(len(counts), counts[0], *column.shape[1:])
            label = f"{self.describe()}: {field_name(path)}"
            return column_of([dense(piece, label) for piece in cut(column, counts)])

        return jax.tree.map_with_path(stack_column, block)

    def deferred_rows(self) -> Deferred:
        return deferred(self.parent, batched=True) if self.parent.shapes.single else undeferred(self.parent)

    def why_whole(self, own_rows: Callable[[int], np.ndarray]) -> str | None:
        """Why every process must read all of a full stack's rows, if it must."""
        return "the devices do not divide its size" if len(own_rows(self.width)) == self.width else None

    def defer(self, own_rows: OwnRows, batched: bool) -> Deferred | None:
        if batched:
            return None
        rows, why = self.deferred_rows(), own_rows and self.why_whole(own_rows)
        within = ((_MASKED, 0),) if self.remainder == "pad" else ()
        pending = tuple(one._replace(per_row=True, within=(*within, *one.within)) for one in rows.pending)

        def cost() -> Cost:
            return rows.cost()._replace(element_bytes=self.width * rows.cost().element_bytes)

        fetch_block = functools.partial(self._fetch_raw, rows, None if why else own_rows)
        return Deferred(fetch_block, pending, cost, ((self, why),) if why else ())


def batched(stage: Stage, batch_size: int, drop_remainder: bool, pad_remainder: bool) -> Stage:
    if drop_remainder and pad_remainder:
        raise ArgumentError("batch() can drop the remainder or pad it, not both.")
    size = integer(batch_size, "batch_size", 1)
    check_lanes(stage, size, f"batch({size})")
    return Stack(stage, size, size, 1, "drop" if drop_remainder else "pad" if pad_remainder else "keep")
