"""The protocol that every stage follows.

*Which* elements come next is kept apart from *what* they are. Order is worked out on **addresses**,
small pytrees of integers with one row per element: `locate` finds them by index, and `pull` takes the
next ones from a cursor. Both are written once, against an `Engine`. Only then does `fetch` (compiled)
or `read` (on the host) turn addresses into elements.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import ArgumentError, Error
from jaxflow.core.keys import Key
from jaxflow.core.spec import merge_specs
from jaxflow.data.protocol.shapes import Forms, Runs

INFINITE = -1
UNKNOWN = -2

Pulled = tuple[Any, Any, Any]
_Class = TypeVar("_Class", bound=type)


def static(**keywords: Any) -> Any:
    """A field that is part of the compiled program, not an argument to it."""
    return dataclasses.field(metadata={"static": True}, **keywords)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: _Class) -> _Class:
    """Make a class a frozen dataclass and a pytree."""
    jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))
    return cls


class Stage:
    """One step of a pipeline: an immutable pytree. The defaults suit a stage that changes nothing."""

    name: ClassVar[str]

    @property
    def inputs(self) -> tuple["Stage", ...]:
        return ()

    def with_inputs(self, inputs: Sequence["Stage"]) -> "Stage":
        return self

    def describe(self) -> str:
        """The stage and its parameters. Saved states hold this text, so it may not change."""
        return f"{self.name}()"

    def walk(self) -> Iterator["Stage"]:
        """Every stage upstream, then this one."""
        for stage in self.inputs:
            yield from stage.walk()
        yield self

    def rebuilt(self, change: Callable[["Stage"], "Stage"]) -> "Stage":
        """The pipeline with `change` applied to every stage, from the sources on."""
        inputs = [stage.rebuilt(change) for stage in self.inputs]
        same = all(new is old for new, old in zip(inputs, self.inputs, strict=True))
        return change(self if same else self.with_inputs(inputs))

    # How many elements there are

    @cached_property
    def length(self) -> int:
        """A count, `INFINITE` or `UNKNOWN`."""
        return self.inputs[0].length

    @cached_property
    def unsure(self) -> bool:
        """Whether `length` rests on an endless filter never running dry."""
        return any(stage.unsure for stage in self.inputs)

    @cached_property
    def bound(self) -> int | None:
        """At most how many elements there are."""
        return self.length if self.length >= 0 else self.inputs[0].bound if self.inputs else None

    @cached_property
    def may_not_end(self) -> bool:
        """Whether an endless `repeat` upstream may go on for ever."""
        return self.bound is None and (self.length == INFINITE or any(s.may_not_end for s in self.inputs))

    @property
    def endless(self) -> bool:
        """Whether reading a whole pass would never return, as far as can be told without reading."""
        stops = any(stage.name == "take_while" for stage in self.walk())
        return self.length == INFINITE or (self.may_not_end and not stops)

    @cached_property
    def reach(self) -> int:
        """How many of the first elements `locate` can find."""
        return self.inputs[0].reach

    @property
    def indexable(self) -> bool:
        return self.reach == self.length

    @cached_property
    def streams(self) -> bool:
        """Whether reading in order by index would repeat work."""
        return any(stage.streams for stage in self.inputs)

    @property
    def counted(self) -> bool:
        """Whether the cursor is just an index."""
        return self.indexable and not self.streams

    # Randomness

    @cached_property
    def depth(self) -> int:
        """The number of random stages up to here."""
        return max((stage.depth for stage in self.inputs), default=0)

    @cached_property
    def salt(self) -> tuple[int, ...]:
        """The shards taken up to here, so that each draws afresh."""
        return tuple(number for stage in self.inputs for number in stage.salt)

    @cached_property
    def random(self) -> bool:
        """Whether the elements or their order depend on the seed and epoch."""
        return any(stage.random for stage in self.inputs)

    @cached_property
    def stable(self) -> bool:
        """Whether every seed gives the same elements, if in another order."""
        return not self.random

    def draws(self) -> list[tuple[Any, Any]]:
        """`(token, signature)` for each random stage. Equal signatures draw alike; None means seeded."""
        return [draw for stage in self.inputs for draw in stage.draws()]

    # What the elements are like

    @cached_property
    def forms(self) -> Forms:
        return self.inputs[0].forms if self.inputs else Forms()

    @cached_property
    def telling(self) -> tuple[int, ...]:
        """Enough forms to show which sizes vary."""
        return self.inputs[0].telling if self.forms.open else self.forms.known

    def runs(self, limit: int | None = None) -> Runs | None:
        """The exact order of forms, if known. `limit` stands in for the length of an endless stage."""
        if not self.forms.single:
            return self.forms.runs
        size = limit if self.length == INFINITE else self.length
        return None if size is None or size < 0 else ((self.forms.known[0], size),)

    def layout(self, form: int) -> Any:
        """The spec of elements of this form."""
        return self.inputs[0].layout(form)

    @cached_property
    def spec(self) -> Any:
        spec = merge_specs(map(self.layout, self.telling), self.describe())
        if self.forms.open and any(leaf.shape[:1] not in ((), (None,)) for leaf in jax.tree.leaves(spec)):
            # A size may only seem fixed, as that of `batch[:4]` does, until the batch is very short.
            with contextlib.suppress(Error):
                return merge_specs([spec, self.layout(self.forms.count - 1)], self.describe())
        return spec

    @cached_property
    def guessed(self) -> bool:
        """Whether `layout` comes from looking at a first element, so that later shapes may differ."""
        return any(stage.guessed for stage in self.inputs)

    @cached_property
    def footprint(self) -> int:
        """About how many bytes it takes to compute an element."""
        return sum(stage.footprint for stage in self.inputs)

    @cached_property
    def address_bytes(self) -> int:
        return sum(stage.address_bytes for stage in self.inputs) or 4

    @cached_property
    def computed(self) -> bool:
        """Whether fetching an element twice costs more than a second gather."""
        return any(stage.computed for stage in self.inputs)

    # Where it runs

    @cached_property
    def host_reason(self) -> str | None:
        """Why the pipeline cannot be part of a compiled program, if it cannot."""
        return next((stage.host_reason for stage in self.inputs if stage.host_reason), None)

    @cached_property
    def waits(self) -> bool:
        """Whether the next element may not exist yet, as with a generator that reads a queue."""
        return any(stage.waits for stage in self.inputs)

    @property
    def inspects(self) -> bool:
        """Whether `pull` looks at the input's elements."""
        return False

    @cached_property
    def runs_on_host(self) -> bool:
        """Whether Python readers use the host engine, which compiles a shape only once it appears."""
        return bool(self.host_reason) or any(
            stage.runs_on_host or (self.inspects and stage.forms.open) for stage in self.inputs
        )

    # Order

    def locate(self, engine: Engine, key: Key, indices: Any) -> Any:
        """The addresses of elements below `reach`. `key` is one key, or one for each index."""
        return self.inputs[0].locate(engine, key, indices)

    def start(self, engine: Engine, key: Key) -> Any:
        """A cursor at the first element."""
        return engine.integer(0) if self.counted else self.open(engine, key)

    def pull(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        """The next `want` elements as `(cursor, addresses, count)`.

        There are `capacity >= want` addresses, of which the first `count` matter and all can be fetched.
        `count < want` only at the end. Pulling `a` and then `b` gives what pulling `a + b` does.
        """
        if not self.counted:
            return self.advance(engine, key, cursor, want, capacity)
        xp = engine.xp
        count = xp.minimum(engine.integer(want), self.length - cursor)
        if self.length == 0:
            return cursor, self.blank(engine, capacity), count
        first = xp.minimum(cursor, self.length - 1)
        indices = first + xp.minimum(engine.arange(capacity), self.length - 1 - first)
        return cursor + count, self.locate(engine, key, indices), count

    def open(self, engine: Engine, key: Key) -> Any:
        """`start`, for a stage that is not `counted`."""
        return self.inputs[0].start(engine, key)

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        """`pull`, for a stage that is not `counted`. Call an input's `pull` from one place only."""
        return self.inputs[0].pull(engine, key, cursor, want, capacity)

    def blank(self, engine: Engine, size: int, located: bool = False) -> Any:
        """Filler addresses like those of `pull`, or like those of `locate`."""
        if self.inputs:
            return self.inputs[0].blank(engine, size, located or self.counted)
        return engine.xp.zeros(size, engine.arange(0).dtype)

    def skipped(self, engine: Engine, key: Key, count: int) -> Any:
        """A cursor `count` elements in."""
        if self.counted:
            return engine.integer(min(count, self.length))
        return (
            discard(self, engine, key, self.start(engine, key), count) if count else self.start(engine, key)
        )

    # Elements

    def form_of(self, address: Any) -> Any:
        """The form of the element at one address. Only asked when `forms` is not `single`."""
        return self.inputs[0].form_of(address)

    def fetch(self, address: Any, form: int) -> Any:
        """The element at one address, traced. What does not depend on the address is shared under vmap."""
        return self.inputs[0].fetch(address, form)

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        """The block of elements at one or more addresses, on the host."""
        return self.inputs[0].read(engine, addresses)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Unary(Stage):
    """A stage with one input."""

    parent: Stage

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return (self.parent,)

    def with_inputs(self, inputs: Sequence[Stage]) -> Stage:
        return dataclasses.replace(self, parent=inputs[0])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Combining(Stage):
    """A stage with several inputs."""

    parts: tuple[Stage, ...]

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return self.parts

    def with_inputs(self, inputs: Sequence[Stage]) -> Stage:
        return dataclasses.replace(self, parts=tuple(inputs))


def check_length(length: int, place: str) -> int:
    if length > MAX_INDEX:
        raise ArgumentError(
            f"{place} has {length} elements, and an indexable dataset holds at most {MAX_INDEX}. "
            "Group them into rows, or concatenate() several datasets."
        )
    return length


def form_at(stage: Stage, address: Any) -> Any:
    return jnp.int32(stage.forms.known[0]) if stage.forms.single else stage.form_of(address)


def discard(stage: Stage, engine: Engine, key: Key, cursor: Any, count: int) -> Any:
    """The cursor `count` elements on."""
    block = min(count, max(2**20 // stage.address_bytes, 1), 4096)

    def skip(state: Any) -> Any:
        cursor, blocks, ask, _ = state
        cursor, _, got = stage.pull(engine, key, cursor, ask, engine.capacity(ask, block))
        return cursor, blocks - 1, engine.integer(block), got == ask

    blocks, rest = divmod(count - 1, block)
    start = cursor, engine.integer(min(blocks + 1, MAX_INDEX)), engine.integer(rest + 1), np.True_
    return engine.loop(lambda state: (state[1] > 0) & state[3], skip, start)[0]
