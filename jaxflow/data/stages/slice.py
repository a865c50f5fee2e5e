"""`take`, `skip`, `shard`, slices and the parts of `split`."""

import sys
from functools import cached_property
from typing import Any

from jaxflow.core import counter
from jaxflow.core.engine import Engine
from jaxflow.core.keys import Key
from jaxflow.data.protocol.shapes import Forms, slice_runs
from jaxflow.data.protocol.stage import INFINITE, UNKNOWN, Pulled, Unary, pytree, static

END = sys.maxsize


@pytree
class Slice(Unary):
    """Position i is the input's `positions[i]`, as far as the input goes. `END` means no stop."""

    positions: range = static()
    is_shard: bool = static(default=False)

    name = "slice"

    def describe(self) -> str:
        start, stop, step = self.positions.start, self.positions.stop, self.positions.step
        if self.is_shard:
            return f"shard({step}, {start})"
        if step == 1 and (start == 0 or stop == END):
            return f"skip({start})" if stop == END else f"take({stop})"
        return f"slice({start}, {None if stop == END else stop}, {step})"

    def within(self, size: int) -> range:
        """The positions below `size`. Descending ones were made to fit the input."""
        span = self.positions
        return range(span.start, min(span.stop, size), span.step) if span.step > 0 else span

    @cached_property
    def length(self) -> int:
        size = self.parent.length
        if size >= 0:
            return len(self.within(size))
        if self.positions.stop != END and (size == INFINITE or not self.positions):
            return len(self.positions)
        return size

    @cached_property
    def bound(self) -> int | None:
        if self.parent.bound is None:
            return None if self.positions.stop == END else len(self.positions)
        return len(self.within(self.parent.bound))

    @cached_property
    def reach(self) -> int:
        return len(self.within(self.parent.reach))

    @cached_property
    def streams(self) -> bool:
        return self.parent.streams and self.positions.step > 0

    @cached_property
    def salt(self) -> tuple[int, ...]:
        return self.parent.salt + ((self.positions.step, self.positions.start) if self.is_shard else ())

    @cached_property
    def address_bytes(self) -> int:
        return self.parent.address_bytes * (1 if self.counted else self.positions.step)

    @cached_property
    def forms(self) -> Forms:
        forms = self.parent.forms
        return (
            Forms.in_order(forms.count, slice_runs(forms.runs, self.positions), forms.known[0])
            if forms.runs
            else forms
        )

    def locate(self, engine: Engine, key: Key, indices: Any) -> Any:
        step = self.positions.step if self.reach > 1 else 0
        return self.parent.locate(engine, key, self.positions.start + indices * step)

    def open(self, engine: Engine, key: Key) -> Any:
        return self.parent.skipped(engine, key, self.positions.start), counter.counter()

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        (inner, taken), step = cursor, self.positions.step
        if self.positions.stop != END:
            want = engine.xp.minimum(want, counter.remaining(engine, taken, len(self.positions)))
        inner, addresses, got = self.parent.pull(engine, key, inner, want * step, capacity * step)
        count = (got + step - 1) // step
        picked = addresses if step == 1 else engine.take(addresses, engine.arange(capacity) * step)
        return (inner, counter.add(taken, count)), picked, count


@pytree
class Limit(Unary):
    """`take` of a traced count."""

    count: Any

    name = "take"
    length = UNKNOWN
    reach = 0
    may_not_end = False

    @cached_property
    def forms(self) -> Forms:
        return self.parent.forms.unordered()

    def open(self, engine: Engine, key: Key) -> Any:
        return self.parent.start(engine, key), engine.integer(0)

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        (inner, taken), limit = cursor, engine.integer(self.count)
        want = engine.xp.where(limit == -1, want, engine.xp.clip(limit - taken, 0, want))
        inner, addresses, count = self.parent.pull(engine, key, inner, want, capacity)
        return (inner, taken + count), addresses, count


@pytree
class Select(Unary):
    """Position i is the input's `rows[i]`: one part of a stratified split."""

    rows: Any

    name = "split"
    streams = False

    def describe(self) -> str:
        return f"split({self.length} rows, stratified)"

    @cached_property
    def length(self) -> int:
        return int(self.rows.shape[0])

    @cached_property
    def reach(self) -> int:
        return self.length

    @cached_property
    def forms(self) -> Forms:
        return self.parent.forms.unordered()

    def locate(self, engine: Engine, key: Key, indices: Any) -> Any:
        return self.parent.locate(engine, key, engine.take(self.rows, indices).astype(indices.dtype))


@pytree
class Kept(Unary):
    """The rows of a padded batch that its mask keeps."""

    mask: Any

    name = "kept"
    length = UNKNOWN
    reach = 0

    def open(self, engine: Engine, key: Key) -> Any:
        return engine.integer(0)

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        ends = engine.xp.cumsum(self.mask, dtype=cursor.dtype)
        rows = engine.xp.searchsorted(ends, cursor + engine.arange(capacity), side="right")
        count = engine.xp.minimum(want, ends[-1] - cursor)
        return cursor + count, engine.xp.where(rows < len(ends), rows, 0).astype(cursor.dtype), count
