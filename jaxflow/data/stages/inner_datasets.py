"""What `flat_map`, `unbatch` and `interleave` share: a dataset for each element of the input."""

import abc
import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from jaxflow.core.aliases import Address, Block, Cursor, Element, ElementSpec
from jaxflow.core.blocks import elements_of, own_copy
from jaxflow.core.counter import Counter
from jaxflow.core.engine import HostEngine
from jaxflow.core.errors import DataError, UsageError, shown
from jaxflow.core.keys import Key
from jaxflow.data.functions.calling import call
from jaxflow.data.functions.records import MAX_FAILURES, RECORD_BYTES, SPEC_TRIES, record_error
from jaxflow.data.protocol.buffered import fetch_first
from jaxflow.data.protocol.cursor import NOTHING, Scratch
from jaxflow.data.protocol.extent import Extent
from jaxflow.data.protocol.host_stream import Context, HostStream
from jaxflow.data.protocol.keys import Randomness, at_position, branch
from jaxflow.data.protocol.pulling import first_block
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage, Unary
from jaxflow.data.protocol.traits import Cost, Traits
from jaxflow.data.stages.ignore_errors import SKIPPABLE, IgnoreErrors, skip

_SKIPPED = object()  # in place of an inner dataset that could not be built


class OpenInner(NamedTuple):
    """An inner dataset that is being read. It is built again from its element's address after a resume."""

    address: Address
    cursor: Cursor = None  # None until it is first read
    stage: Scratch = NOTHING


class Expanding(HostStream, Unary):
    """A stage that calls `expand_on_host` for each element, and reads the datasets that it gets."""

    skips_errors: bool

    @abc.abstractmethod
    def expand_on_host(self, element: Element) -> Stage: ...

    @property
    @abc.abstractmethod
    def label(self) -> str: ...

    @cached_property
    def inners(self) -> list[Stage]:
        """Inner datasets that show what all of them are like."""
        block = first_block(IgnoreErrors(self.parent))
        return [self.expand_on_host(element) for element in ([] if block is None else elements_of(block))]

    @cached_property
    def extent(self) -> Extent:
        may_not_end = any(stage.extent.may_not_end for stage in [self.parent, *self.inners])
        return self.parent.extent.thinned(bound=None, may_not_end=may_not_end)

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(guessed=True)

    @cached_property
    def randomness(self) -> Randomness:
        outer, inner = self.parent.randomness, Randomness.of([each.randomness for each in self.inners])
        first = Randomness.of([each.randomness for each in self.inners[:1]]).beneath(
            (self.name, outer.depth, outer.salt)
        )
        stable = outer.stable and all(each.randomness.stable for each in self.inners)
        return Randomness(
            outer.depth + inner.depth,
            outer.salt,
            outer.random or inner.random,
            stable,
            outer.draws + first.draws,
        )

    @cached_property
    def traits(self) -> Traits:
        reason, waits = (
            f"{self.label}, whose function is not traced",
            any(each.traits.waits for each in self.inners),
        )
        return Traits.of([self.parent.traits], reason, inspects=True, computed=True, waits=waits)

    @cached_property
    def cost(self) -> Cost:
        return Cost(
            max((inner.cost.element_bytes for inner in self.inners), default=RECORD_BYTES), is_guess=True
        )

    def variant_spec(self, variant: int) -> ElementSpec:
        return self._inner_spec

    @cached_property
    def _inner_spec(self) -> ElementSpec:
        """That of the first inner dataset that can tell it: an empty file cannot."""
        with contextlib.suppress(DataError, IndexError):
            return self.inners[0].spec
        block = first_block(IgnoreErrors(self.parent), SPEC_TRIES)
        for element in [] if block is None else elements_of(block)[1:]:
            with contextlib.suppress(DataError):
                return self.expand_on_host(element).spec
        if self.inners:
            return self.inners[0].spec  # raises, and says why
        raise DataError(f"{self.label} has no input from which to learn the spec of its elements.")

    def inner_key(self, key: Key, position: Counter) -> Key:
        outer = self.parent.randomness
        return at_position(branch(key, self.name, outer.depth, *outer.salt), "inner", position)

    def read_inner(
        self, context: Context, position: Counter, inner: OpenInner, count: int
    ) -> tuple[OpenInner, Block | None]:
        """The next `count` elements of the inner dataset of the input's element at `position`."""
        address, cursor, built = inner
        stage = self._build(context.engine, address) if built.value is None else built.value
        if stage is _SKIPPED:
            return OpenInner(address, cursor, Scratch(stage)), None
        inside = Context(context.engine, self.inner_key(context.key, position))
        cursor, block = inside.read(stage, inside.start(stage) if cursor is None else cursor, count)
        return OpenInner(address, cursor, Scratch(stage)), block

    def _build(self, engine: HostEngine, address: Address) -> Any:
        try:
            inner = self.expand_on_host(elements_of(fetch_first(self.parent, engine, address, 1))[0])
        except SKIPPABLE as error:
            if not self.skips_errors:
                raise
            skip(engine, error)
            return _SKIPPED
        return IgnoreErrors(inner) if self.skips_errors else inner

    def has_stalled(self, engine: HostEngine, empty_in_a_row: int) -> bool:
        return self.parent.extent.may_not_end and empty_in_a_row > min(engine.max_rejections, MAX_FAILURES)


def call_in_python(function: Callable[..., object], element: Element, label: str) -> Stage:
    """The stage of the dataset that a user's function builds from a host element."""
    try:
        result = call(function, own_copy(element))
    except Exception as error:
        raise record_error(label, shown(element), error) from error
    return as_stage(result, None, label)


def as_stage(result: object, element: Element, label: str) -> Stage:
    """The `Finish` of a function that returns a dataset. `element` is None unless it is being traced."""
    stage = getattr(result, "_stage", None)
    if not isinstance(stage, Stage):
        raise UsageError(
            f"{label} must return a Dataset, not {type(result).__name__}.\n"
            "    write:  return jf.Dataset.from_tensor_slices(...)"
        )
    if element is not None and stage.traits.host_reason:
        raise NeedsHost(f"{label} returns a dataset with {stage.traits.host_reason}.")
    return stage


class NeedsHost(UsageError):
    """A traced flat_map function returned a host dataset."""
