"""`batch` and `window`: several of the input's elements, stacked."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core.blocks import column_of, dense, is_itemised, take_rows
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import Key
from jaxflow.core.padding import Masked
from jaxflow.core.spec import Spec, field_name, spec_bytes
from jaxflow.data.protocol.buffered import blank_held, hold, release
from jaxflow.data.protocol.cursor import Held
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import UNKNOWN, Pulled, Unary, pytree, static


@pytree
class Window(Unary):
    """Window i holds the input's positions i × shift + j × stride, for j below `size`.

    An address is `(the input's addresses, how many are real)`, and a form is how many rows are missing.
    `remainder` says what becomes of a short window: "keep", "drop" or "pad".
    """

    size: int = static()
    shift: int = static()
    stride: int = static()
    remainder: str = static()

    name = "window"

    def describe(self) -> str:
        sizes = f"batch({self.size}" if self.is_batch else f"window({self.size}, {self.shift}, {self.stride}"
        return sizes + (")" if self.remainder == "keep" else f", {self.remainder}_remainder=True)")

    @property
    def is_batch(self) -> bool:
        return self.shift == self.size and self.stride == 1

    @cached_property
    def width(self) -> int:
        """The most rows that a window has."""
        bound = self.parent.bound
        return min(self.size, -(-bound // self.stride)) if bound and self.remainder == "keep" else self.size

    @property
    def span(self) -> int:
        return (self.width - 1) * self.stride + 1

    def windows_in(self, count: int, whole: bool) -> int:
        return len(range(0, count - (self.span - 1) * whole, self.shift))

    @cached_property
    def length(self) -> int:
        size = self.parent.length
        return size if size < 0 else self.windows_in(size, self.remainder == "drop")

    @cached_property
    def bound(self) -> int | None:
        return (
            None
            if self.parent.bound is None
            else self.windows_in(self.parent.bound, self.remainder == "drop")
        )

    @cached_property
    def reach(self) -> int:
        return self.length if self.parent.indexable else self.windows_in(self.parent.reach, True)

    @cached_property
    def forms(self) -> Forms:
        size = self.parent.length
        if self.remainder != "keep" or size < 0 or self.width == 1:
            return (
                Forms(self.width, open=True)
                if self.remainder == "keep" and size == UNKNOWN and self.width > 1
                else Forms()
            )
        whole = self.windows_in(size, True)
        short = [
            (self.width - len(range(i * self.shift, size, self.stride)), 1) for i in range(whole, self.length)
        ]
        return Forms.in_order(self.width, [(0, whole), *short])

    @cached_property
    def telling(self) -> tuple[int, ...]:
        return (0, 1) if self.forms.open else self.forms.known

    @cached_property
    def host_reason(self) -> str | None:
        mixed = (
            f"{self.describe()} of elements that may differ in shape (see drop_remainder and pad_remainder)"
        )
        return self.parent.host_reason or (None if self.parent.forms.single else mixed)

    @cached_property
    def footprint(self) -> int:
        return self.width * max(self.parent.footprint, 4)

    @cached_property
    def address_bytes(self) -> int:
        return (self.width if self.counted else max(self.span, self.shift)) * self.parent.address_bytes + 4

    def layout(self, form: int) -> Any:
        rows = self.width - form
        stacked = jax.tree.map(lambda spec: Spec((rows, *spec.shape), spec.dtype), self.parent.spec)
        return Masked(stacked, Spec((rows,), bool)) if self.remainder == "pad" else stacked

    def _positions(self, engine: Engine, starts: Any, available: Any) -> tuple[Any, Any]:
        """The input's positions for the windows at `starts`, flat, and the number of real rows in each."""
        counts = self.width + 0 * starts
        if available is not None:
            counts = engine.xp.clip((available - 1 - starts) // self.stride + 1, 1, self.width)
        # A short window is filled up with its last real row.
        rows = engine.xp.minimum(engine.arange(self.width)[None, :], counts[:, None] - 1)
        return (starts[:, None] + rows * self.stride).reshape(-1), counts

    def _grouped(self, addresses: Any) -> Any:
        return jax.tree.map(
            lambda leaf: leaf.reshape(len(leaf) // self.width, self.width, *leaf.shape[1:]), addresses
        )

    def locate(self, engine: Engine, key: Key, indices: Any) -> Any:
        available = self.parent.length if self.parent.indexable else None
        positions, counts = self._positions(engine, indices * min(self.shift, self.parent.reach), available)
        high, low = (engine.xp.repeat(half, self.width) if np.ndim(half) else half for half in key)
        return self._grouped(self.parent.locate(engine, (high, low), positions)), counts

    @property
    def _overlap(self) -> int:
        return max(self.span - self.shift, 0)

    def open(self, engine: Engine, key: Key) -> Any:
        start = self.parent.start(engine, key)
        return (
            (start, self.parent.blank(engine, self._overlap), engine.integer(0)) if self._overlap else start
        )

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        xp, overlap = engine.xp, self._overlap
        shift = min(self.shift, self.parent.bound or self.shift)
        inner, kept, have = cursor if overlap else (cursor, None, 0)
        ask = xp.where(want > 0, want * shift + overlap - have, 0)
        inner, line, got = self.parent.pull(engine, key, inner, ask, capacity * shift + overlap)
        available = have + got
        if overlap:
            line = jax.tree.map(lambda a, b: xp.concatenate([a, b]), kept, line)

        def at(positions: Any) -> Any:
            return engine.take(line, xp.where(positions < have, positions, positions - have + overlap))

        starts = engine.arange(capacity) * shift
        positions, counts = self._positions(engine, starts, available)
        needed = self.span if self.remainder == "drop" else 1
        count = xp.minimum(want, (starts + needed <= available).sum(dtype=starts.dtype))
        if overlap:
            inner = inner, at(want * shift + engine.arange(overlap)), xp.maximum(available - want * shift, 0)
        return inner, (self._grouped(at(positions)), counts), count

    def blank(self, engine: Engine, size: int, located: bool = False) -> Any:
        return self._grouped(super().blank(engine, size * self.width, located)), engine.arange(
            size
        ) * 0 + self.width

    def form_of(self, address: Any) -> Any:
        return self.width - address[1]

    def fetch(self, address: Any, form: int) -> Any:
        inner, count = address
        rows = jax.tree.map(lambda leaf: leaf[: self.width - form], inner) if form else inner
        stacked = jax.vmap(lambda row: self.parent.fetch(row, self.parent.forms.known[0]))(rows)
        return Masked(stacked, Engine().arange(self.width) < count) if self.remainder == "pad" else stacked

    def real_rows(self, addresses: Any) -> Any:
        """The input's addresses for the windows' real rows, end to end."""
        inner, counts = addresses
        if counts.min() == self.width:
            return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) * self.width, *leaf.shape[2:]), inner)
        return take_rows(inner, np.arange(self.width) < counts[:, None])

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        block, counts = self.parent.read(engine, self.real_rows(addresses)), addresses[1]
        if self.remainder != "pad":
            return self.stack(block, counts)
        lanes, starts = np.arange(self.width), np.cumsum(counts) - counts
        rows = starts[:, None] + np.minimum(lanes, counts[:, None] - 1)
        return Masked(
            self.stack(take_rows(block, rows.reshape(-1)), counts * 0 + self.width), lanes < counts[:, None]
        )

    def stack(self, block: Any, counts: np.ndarray) -> Any:
        def stack_column(path: Any, column: np.ndarray) -> np.ndarray:
            if counts.min() == counts.max() and not is_itemised(column):
                return column.reshape(len(counts), counts[0], *column.shape[1:])
            place = f"{self.describe()}: {field_name(path)}"
            return column_of([dense(piece, place) for piece in np.split(column, np.cumsum(counts)[:-1])])

        return jax.tree.map_with_path(stack_column, block)


@pytree
class Hold(Unary):
    """Computes each element once and puts it in its address, for overlapping windows to share."""

    name = "hold"
    streams = inspects = True

    @cached_property
    def address_bytes(self) -> int:
        return max(self.parent.footprint, spec_bytes(self.layout(self.forms.known[0])))

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        cursor, addresses, count = self.parent.pull(engine, key, cursor, want, capacity)
        return cursor, hold(engine, self.parent, addresses, count), count

    def blank(self, engine: Engine, size: int, located: bool = False) -> Any:
        return self.parent.blank(engine, size, True) if located else blank_held(engine, self, size)

    def form_of(self, address: Any) -> Any:
        return address.form if isinstance(address, Held) else self.parent.form_of(address)

    def fetch(self, address: Any, form: int) -> Any:
        return address.slots[form] if isinstance(address, Held) else self.parent.fetch(address, form)

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        return (
            release(self, addresses) if isinstance(addresses, Held) else self.parent.read(engine, addresses)
        )
