"""`flat_map` run in Python: for a function that cannot be traced, and for any that a host pipeline meets."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from jaxflow.core import counter
from jaxflow.core.blocks import elements_of, interleave, own_copy, take_rows
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import DataError, FatalRecordError, UsageError
from jaxflow.core.keys import Key
from jaxflow.core.spec import merge_specs
from jaxflow.data.functions.records import MAX_FAILURES, RECORD_BYTES, record_error
from jaxflow.data.functions.tiled import call_eagerly
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.protocol.buffered import blank_held, first_block, hold, read_first, release
from jaxflow.data.protocol.cursor import REJECTED, Fault, Held, Scratch, has_fault
from jaxflow.data.protocol.keys import at_position, beneath, branch
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import INFINITE, UNKNOWN, Pulled, Stage, Unary, pytree, static
from jaxflow.data.stages.ignore_errors import SKIPPABLE, IgnoreErrors


@pytree
class HostFlatMap(Unary):
    """`offsets` says where each inner dataset starts, and `total` counts them all, where these were worked out.

    A pulled address holds its element. A located one is `(outer address, inner key, inner index, outer index)`.
    """

    function: UserFunction | None
    offsets: Any = None
    total: int | None = static(default=None)
    skips_errors: bool = static(default=False)

    name = "flat_map"
    streams = inspects = computed = True

    @cached_property
    def label(self) -> str:
        return self.function.label if self.function else f"{self.name}()"

    @cached_property
    def host_reason(self) -> str | None:
        return f"{self.label}, whose function is not traced"

    @cached_property
    def inners(self) -> list[Stage]:
        """Inner datasets that show what all of them are like."""
        block = first_block(IgnoreErrors(self.parent))
        return [self.inner_on_host(element) for element in ([] if block is None else elements_of(block))]

    def inner_on_host(self, element: Any) -> Stage:
        assert self.function is not None
        traces = self.function.traces
        if self.function.eager:
            return traces.finish(call_eagerly(self.function, self.parent, element)[0], None, self.label)
        try:
            result = traces.apply((own_copy(element),))[0]
        except Exception as error:
            raise record_error(self.label, repr(element)[:300], error) from error
        return traces.finish(result, None, self.label)

    @cached_property
    def length(self) -> int:
        if self.total is not None:
            return self.total
        return INFINITE if self.parent.length == INFINITE else UNKNOWN

    @cached_property
    def unsure(self) -> bool:
        return self.parent.unsure or self.length == INFINITE

    @cached_property
    def bound(self) -> int | None:
        return self.total

    @cached_property
    def reach(self) -> int:
        return 0 if self.offsets is None else self.length

    @cached_property
    def depth(self) -> int:
        return self.parent.depth + max((inner.depth for inner in self.inners), default=0)

    @cached_property
    def random(self) -> bool:
        return self.parent.random or any(inner.random for inner in self.inners)

    @cached_property
    def stable(self) -> bool:
        return self.parent.stable and all(inner.stable for inner in self.inners)

    @cached_property
    def waits(self) -> bool:
        return any(stage.waits for stage in [self.parent, *self.inners])

    def draws(self) -> list[tuple[Any, Any]]:
        label = self.name, self.parent.depth, self.salt
        return self.parent.draws() + beneath(
            label, [draw for inner in self.inners[:1] for draw in inner.draws()]
        )

    @cached_property
    def forms(self) -> Forms:
        return Forms()

    @cached_property
    def telling(self) -> tuple[int, ...]:
        return self.forms.known

    @cached_property
    def guessed(self) -> bool:
        return True

    def layout(self, form: int) -> Any:
        if not self.inners:
            raise DataError(f"{self.label} has no input from which to learn the spec of its elements.")
        return merge_specs([inner.spec for inner in self.inners], self.label)

    @cached_property
    def footprint(self) -> int:
        return max((inner.footprint for inner in self.inners), default=RECORD_BYTES)

    def inner_key(self, key: Key, position: counter.Counter) -> Key:
        return at_position(branch(key, self.name, self.parent.depth, *self.salt), "inner", position)

    def outer_index(self, engine: Engine, indices: Any) -> tuple[Any, Any]:
        """The outer element that each index falls in, and the index within it."""
        offsets = engine.xp.asarray(self.offsets)
        outer = (engine.xp.searchsorted(offsets, indices, side="right") - 1).astype(indices.dtype)
        return outer, indices - engine.take(offsets, outer).astype(indices.dtype)

    def locate(self, engine: Engine, key: Key, indices: Any) -> Any:
        outer, inner = self.outer_index(engine, indices)
        return (
            self.parent.locate(engine, key, outer),
            self.inner_key(key, counter.from_index(outer)),
            inner,
            outer,
        )

    def blank(self, engine: Engine, size: int, located: bool = False) -> Any:
        if not located:
            return blank_held(engine, self, size)
        zero, bits = engine.arange(size) * 0, engine.xp.zeros((2, size), np.uint32)
        return self.parent.blank(engine, size, True), (bits[0], bits[1]), zero, zero.copy()

    def open(self, engine: Engine, key: Key) -> Any:
        return self.parent.start(engine, key), counter.counter(), None, Fault(np.int32(0))

    def advance(self, engine: Any, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        outer, position, current, fault = cursor
        out, count, idle = self.blank(engine, capacity), 0, 0
        while count < want and not has_fault((outer, current, fault)):
            if current is None:
                outer, address, got = self.parent.pull(engine, key, outer, 1, 1)
                if not got:
                    break
                current = address, None, Scratch(None)
            address, inner_cursor, scratch = current
            inner, inner_key = (
                scratch.value or self._open_inner(engine, address),
                self.inner_key(key, position),
            )
            ask, got = int(want) - count, 0
            if inner is not None:
                start = inner.start(engine, inner_key) if inner_cursor is None else inner_cursor
                inner_cursor, addresses, got = inner.pull(engine, inner_key, start, ask, ask)
                out.slots[count : count + got] = hold(engine, inner, addresses, got).slots[:got]
            count, idle, current = (
                count + int(got),
                0 if got else idle + 1,
                (address, inner_cursor, Scratch(inner)),
            )
            if got < ask and not has_fault(inner_cursor):
                position, current = counter.add(position, 1), None
            if self.parent.may_not_end and idle > min(engine.max_rejections, MAX_FAILURES):
                fault = Fault(np.int32(REJECTED))
        return (outer, position, current, fault), out, engine.integer(count)

    def _open_inner(self, engine: HostEngine, address: Any) -> Stage | None:
        try:
            inner = self.inner_on_host(elements_of(read_first(self.parent, engine, address, 1))[0])
        except SKIPPABLE as error:
            if not self.skips_errors or isinstance(error, FatalRecordError):
                raise
            engine.note_skipped(error)
            return None
        return IgnoreErrors(inner) if self.skips_errors else inner

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        if isinstance(addresses, Held):
            return release(self, addresses)
        outer, (high, low), indices, _ = addresses
        _, firsts, groups = np.unique(np.stack([addresses[3], high, low]), True, True, axis=1)
        parts = []
        for group, element in enumerate(elements_of(self.parent.read(engine, take_rows(outer, firsts)))):
            inner, key = self.inner_on_host(element), (high[firsts[group]], low[firsts[group]])
            rows = np.flatnonzero(groups.reshape(-1) == group)
            if inner.indexable:
                found = inner.locate(engine, key, indices[rows])
            else:
                size = int(indices[rows].max()) + 1
                found = take_rows(
                    inner.pull(engine, key, inner.start(engine, key), size, size)[1], indices[rows]
                )
            parts.append((rows, inner.read(engine, found)))
        return interleave(parts)


def as_stage(unwrap: Callable[[Any], Stage | None]) -> Callable[[Any, Any, str], Stage]:
    """The `Finish` of a flat_map's function. `unwrap` gives a dataset's stage, or None for anything else."""

    def finish(result: Any, element: Any, label: str) -> Stage:
        stage = unwrap(result)
        if stage is None:
            raise UsageError(
                f"{label} must return a Dataset, not {type(result).__name__}.\n"
                "    write:  return jf.Dataset.from_tensor_slices(...)"
            )
        if stage.host_reason and element is not None:
            raise NeedsHost(f"{label} returns a dataset with {stage.host_reason}.")
        return stage

    return finish


class NeedsHost(UsageError):
    """A traced flat_map function returned a host dataset."""
