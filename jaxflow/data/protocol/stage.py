"""The protocol that every stage follows."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Address, Array, Block, Cursor, Element, ElementSpec
from jaxflow.core.columns import array_fingerprint
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import Error, UsageError
from jaxflow.core.fingerprint import ValueDigest, host_array
from jaxflow.core.keys import Key
from jaxflow.core.spec import merge_specs
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import Extent
from jaxflow.data.protocol.keys import Randomness
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.traits import Cost, Traits

Pulled = tuple[Cursor, Address, Array]  # the next cursor, addresses, and how many of them are real


class Filling(NamedTuple):
    """A pull that is being put together in a loop."""

    cursor: Cursor
    out: Address
    count: Array


class Stage(abc.ABC):
    """One step of a pipeline: an immutable pytree.

    *Which* elements come next is kept apart from *what* they are. Order is worked out on addresses, by
    `locate` or by `open` and `advance`, which are written once against an `Engine`. Only then does `fetch`
    (compiled) or `fetch_block` (on the host) turn addresses into elements. Every stage keeps these laws:

    - Pulling `a` elements and then `b` gives what pulling `a + b` does, and what `locate` gives there.
    - A pull gives fewer than were wanted only at the end, and nothing when it is repeated there.
    - A cursor is never changed in place, so a pull can be repeated from it.
    - `fetch` and `fetch_block` give the same elements, and depend on nothing but the address.

    Read an input through the function `pull`, and from one place only, or the program doubles with every stage.
    """

    name: ClassVar[str]

    @property
    def inputs(self) -> tuple["Stage", ...]:
        return ()

    def describe(self) -> str:
        """The stage and its parameters, such as "batch(4)". Saved states hold this text, so it may not change."""
        fields = [(field.name, getattr(self, field.name)) for field in dataclasses.fields(self)]  # type: ignore[arg-type]
        shown = [f"{name}={_text(value)}" for name, value in fields if name not in ("parent", "parts")]
        return f"{self.name}({', '.join(shown)})"

    # What readers and later stages ask

    @cached_property
    @abc.abstractmethod
    def extent(self) -> Extent: ...

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes()

    @cached_property
    def randomness(self) -> Randomness:
        return Randomness.of([stage.randomness for stage in self.inputs])

    @cached_property
    def traits(self) -> Traits:
        return Traits.of([stage.traits for stage in self.inputs])

    @cached_property
    def cost(self) -> Cost:
        elements, addresses, guesses = zip(*(stage.cost for stage in self.inputs), strict=True)
        return Cost(sum(elements), sum(addresses), any(guesses))

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies()

    @abc.abstractmethod
    def variant_spec(self, variant: int) -> ElementSpec:
        """The spec of the elements of one of `shapes`."""

    @cached_property
    def spec(self) -> ElementSpec:
        """The spec that fits every element, with None where a size varies."""
        spec = merge_specs(map(self.variant_spec, self.shapes.representative), self.describe())
        if self.shapes.open and any(leaf.shape[:1] not in ((), (None,)) for leaf in jax.tree.leaves(spec)):
            # A size may only seem fixed, as that of `batch[:4]` does, until the batch is very short.
            with contextlib.suppress(Error):
                return merge_specs([spec, self.variant_spec(self.shapes.count - 1)], self.describe())
        return spec

    # Order

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        """The addresses at `indices`, all below `extent.indexable_prefix`. `key` is one key, or one for each."""
        raise _missing(self, "locate")

    def open(self, engine: Engine, key: Key) -> Cursor:
        """A cursor at the first element. Like `advance`, it is not used where `extent.cursor_is_index`."""
        raise _missing(self, "open")

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        """The next `want` elements, in `capacity >= want` addresses, all of which can be fetched."""
        raise _missing(self, "advance")

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        """Filler addresses like those of a pull, or like those of `locate`."""
        return engine.xp.zeros(size, engine.arange(0).dtype)

    # Elements

    def variant_of(self, address: Address) -> Array:
        """The variant of the element at one address. Only asked where `shapes` is not `single`."""
        raise _missing(self, "variant_of")

    def fetch(self, address: Address, variant: int) -> Element:
        """The element at one address, traced. What does not depend on the address is shared under vmap."""
        raise _missing(self, "fetch")

    @abc.abstractmethod
    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        """The elements at one or more addresses, on the host."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Unary(Stage):
    """A stage with one input. It passes everything through, but a half-written change is an error."""

    parent: Stage

    def __init_subclass__(cls) -> None:
        # Each of these would otherwise be skipped, in silence, by some way of reading.
        for written, needed in [
            ("fetch", ["fetch_block"]),
            ("fetch_block", ["fetch", "traits"]),
            ("variant_spec", ["fetch_block"]),
            ("advance", ["locate", "extent"]),
        ]:
            if _overrides(cls, written) and not any(_overrides(cls, each) for each in needed):
                raise UsageError(
                    f"The stage {cls.__name__} has {written}, so it needs {' or '.join(needed)} too."
                )

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return (self.parent,)

    @cached_property
    def extent(self) -> Extent:
        extent = self.parent.extent
        if _overrides(type(self), "advance") or not _overrides(type(self), "locate"):
            return extent
        if not extent.indexable:
            raise _missing(self, "advance")
        return dataclasses.replace(extent, prefers_sequential=False)

    @cached_property
    def shapes(self) -> Shapes:
        reorders = _overrides(type(self), "locate") or _overrides(type(self), "advance")
        return self.parent.shapes.unordered() if reorders else self.parent.shapes

    def variant_spec(self, variant: int) -> ElementSpec:
        return self.parent.variant_spec(variant)

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        if _overrides(type(self), "advance"):
            raise _missing(self, "locate")
        return self.parent.locate(engine, key, indices)

    def open(self, engine: Engine, key: Key) -> Cursor:
        return first_cursor(self.parent, engine, key)

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        if _overrides(type(self), "locate"):
            raise _missing(self, "advance")
        return pull(self.parent, engine, key, cursor, want, capacity)

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        return self.parent.blank(engine, size, located or self.extent.cursor_is_index)

    def variant_of(self, address: Address) -> Array:
        return self.parent.variant_of(address)

    def fetch(self, address: Address, variant: int) -> Element:
        return self.parent.fetch(address, variant)

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        return self.parent.fetch_block(engine, addresses)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Combining(Stage):
    """A stage with several inputs."""

    parts: tuple[Stage, ...]

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return self.parts


def first_cursor(stage: Stage, engine: Engine, key: Key) -> Cursor:
    return engine.integer(0) if stage.extent.cursor_is_index else stage.open(engine, key)


def pull(stage: Stage, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
    """The next `want` elements of any stage, as `Stage.advance` gives them."""
    if not stage.extent.cursor_is_index:
        return stage.advance(engine, key, cursor, want, capacity)
    xp, length = engine.xp, stage.extent.length
    count = xp.minimum(engine.integer(want), length - cursor)
    if length == 0 or (engine.on_host and not count):
        return cursor, stage.blank(engine, capacity), count
    first = xp.minimum(cursor, length - 1)
    indices = first + xp.minimum(engine.arange(capacity), length - 1 - first)
    return cursor + count, stage.locate(engine, key, indices), count


def walk(stage: Stage) -> Iterator[Stage]:
    """Every stage upstream, then this one."""
    for each in stage.inputs:
        yield from walk(each)
    yield stage


def rebuilt(stage: Stage, change: Callable[[Stage], Stage]) -> Stage:
    """The pipeline with `change` applied to every stage, from the sources on."""
    inputs = tuple(rebuilt(each, change) for each in stage.inputs)
    if inputs != stage.inputs:
        fields = {"parts": inputs} if isinstance(stage, Combining) else {"parent": inputs[0]}
        stage = dataclasses.replace(stage, **fields)  # type: ignore[type-var]
    return change(stage)


def usual_spec(stage: Stage) -> ElementSpec:
    """The spec of the commonest shape of element, such as a full batch."""
    return stage.variant_spec(stage.shapes.usual)


def variant_at(stage: Stage, address: Address) -> Array:
    return jnp.int32(stage.shapes.usual) if stage.shapes.single else stage.variant_of(address)


def name_only(stage: Stage) -> str:
    """The `describe` of a stage whose fields are all among its `dependencies`, or follow from its input."""
    return f"{stage.name}()"


def _overrides(kind: type, member: str) -> bool:
    return getattr(kind, member) is not getattr(Unary, member)


def _missing(stage: Stage, method: str) -> UsageError:
    return UsageError(f"The stage {stage.describe()} has no {method}(), which this way of reading it needs.")


def _text(value: object) -> str:
    if isinstance(value, np.ndarray | jax.Array):
        return "traced" if isinstance(value, jax.core.Tracer) else array_fingerprint(host_array(value))[:12]
    return ValueDigest()(value)[:12] if callable(value) else repr(value)
