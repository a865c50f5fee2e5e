"""`flat_map` of a traced function, which can be part of a compiled program."""

import functools
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core import counter
from jaxflow.core.aliases import Address, Array, Cursor, Element, ElementSpec
from jaxflow.core.counter import MAX_INDEX, Counter
from jaxflow.core.device import is_traced, to_device
from jaxflow.core.engine import Engine
from jaxflow.core.errors import DataError, TraceError, UsageError
from jaxflow.core.keys import Key, run_key
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import size_varies, spec_bytes, spec_of
from jaxflow.data.functions.calling import label_of
from jaxflow.data.functions.tiled import call_eagerly
from jaxflow.data.functions.traced import EAGER, UserFunction, weakly
from jaxflow.data.functions.traces import Traces
from jaxflow.data.options import Settings
from jaxflow.data.protocol.buffered import Buffered, branches, buffer, renumber, zeros
from jaxflow.data.protocol.cursor import REJECTED, Fault, Scratch, has_fault
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import INFINITE, Extent
from jaxflow.data.protocol.numbering import Numbering
from jaxflow.data.protocol.shapes import MAX_RUNS, Runs, Shapes
from jaxflow.data.protocol.stage import Pulled, Stage, first_cursor, pull, usual_spec, variant_at
from jaxflow.data.protocol.traits import Cost, Traits
from jaxflow.data.stages.flat_map import FlatMapping, PythonFlatMap
from jaxflow.data.stages.inner_datasets import NeedsHost, as_stage
from jaxflow.data.stages.lengths import resolved_if_cheap
from jaxflow.data.stages.slice import Limit


class _Reading(NamedTuple):
    # Saved states hold these in this order.
    active: Array  # whether an inner dataset is open
    address: Address  # of its element
    arrays: Scratch  # whether they are loaded, and the open dataset's arrays for each variant of the input
    fault: Fault
    inner: dict[int, Cursor]  # for each variant of the input
    outer: Cursor
    position: Counter


class _Loop(NamedTuple):
    at: _Reading
    out: Buffered
    count: Array
    empty_in_a_row: Array
    more: Array


@pytree
class FlatMap(FlatMapping):
    """A *template* is the inner stage for one variant of the input, with specs in place of its arrays."""

    function: UserFunction
    table: Array = None
    total: int | None = static(default=None)
    skips_errors: bool = static(default=False)

    @property
    def label(self) -> str:
        return self.function.label

    def template(self, variant: int) -> Stage:
        return self.function.program(self.parent.variant_spec(variant))[0].output

    def expand(self, element: Element) -> Stage:
        """The inner stage of a traced element."""
        return self.function(element)

    def expand_on_host(self, element: Element) -> Stage:
        if self.function.eager:
            return as_stage(call_eagerly(self.function, self.parent, element)[0], None, self.label)
        element = to_device(element, self.label)
        template = self.function.program(jax.tree.map(spec_of, element))[0].output
        return jax.tree.structure(template).unflatten(_inner_arrays(weakly(self.function), element))

    def closed_over(self, variant: int) -> dict[int, Array]:
        """The inner stage's arrays that the function merely closes over, which need not be carried."""
        program, constants = self.function.program(self.parent.variant_spec(variant))
        known = {
            id(variable): value for variable, value in zip(program.jaxpr.constvars, constants, strict=True)
        }
        computed = (leaf for leaf, source in enumerate(program.sources) if source is None)
        return {
            leaf: known[id(v)]
            for leaf, v in zip(computed, program.jaxpr.outvars, strict=True)
            if id(v) in known
        }

    @cached_property
    def outer_variants(self) -> tuple[int, ...]:
        return self.parent.shapes.representative

    @cached_property
    def inners(self) -> list[Stage]:
        return [self.template(variant) for variant in self.outer_variants]

    @cached_property
    def numbering(self) -> Numbering:
        return Numbering(self.inners)

    @cached_property
    def sizes_are_guessed(self) -> bool:
        return self.parent.shapes.guessed

    @cached_property
    def _outer_runs(self) -> Runs | None:
        return self.parent.shapes.order(self.parent.extent.length)

    @cached_property
    def _sizes(self) -> dict[int, int]:
        """The inner length for each variant of the input, or nothing unless they are all known."""
        sizes = {
            v: inner.extent.sure_length for v, inner in zip(self.outer_variants, self.inners, strict=True)
        }
        return {} if self.parent.shapes.open or self.sizes_are_guessed or min(sizes.values()) < 0 else sizes

    @cached_property
    def _stride(self) -> int:
        """The length that all inner datasets have, but perhaps for a shorter last; else 0."""
        most, runs = max(self._sizes.values(), default=0), self._outer_runs
        if not most or min(self._sizes.values()) == most:
            return most
        short = [run for run in runs or () if self._sizes[run[0]] < most]
        return most if runs and short == [(runs[-1][0], 1)] == [runs[-1]] else 0

    def _length(self) -> int:
        sizes, runs, outer = self._sizes, self._outer_runs, self.parent.extent.length
        if sizes and runs is not None:
            return sum(sizes[variant] * count for variant, count in runs)
        if len(set(sizes.values())) == 1 and (outer >= 0 or not max(sizes.values())):
            return max(sizes.values()) * outer
        return (
            INFINITE
            if outer > 0 and all(s.extent.length == INFINITE for s in self.inners)
            else super().extent.length
        )

    def _bound(self) -> int | None:
        bounds = [inner.extent.bound for inner in self.inners if inner.extent.bound is not None]
        outer = self.parent.extent.bound
        return (
            None
            if self.sizes_are_guessed or outer is None or len(bounds) < len(self.inners)
            else outer * max(bounds)
        )

    @cached_property
    def extent(self) -> Extent:
        outer, length = self.parent.extent, self._length()
        prefix = 0 if self.table is None else length
        if self._stride:
            prefix = min(length if outer.indexable else outer.indexable_prefix * self._stride, MAX_INDEX)
        extents = [outer, *(inner.extent for inner in self.inners)]
        bound = (
            length if length >= 0 else None if self.parent.shapes.open and self.function else self._bound()
        )
        may_stall = outer.length == INFINITE and not min(self._sizes.values(), default=0)
        return Extent.of(
            [outer],
            length,
            prefix,
            bound=bound,
            may_not_end=bound is None and any(each.may_not_end for each in extents),
            length_assumes_progress=may_stall or any(each.length_assumes_progress for each in extents),
            prefers_sequential=True,
        )

    @cached_property
    def shapes(self) -> Shapes:
        runs = self._outer_runs
        if runs is None or self.parent.extent.length > MAX_RUNS:
            return self.numbering.shapes(self.sizes_are_guessed)
        order = [self.outer_variants.index(variant) for variant, count in runs for _ in range(count)]
        return self.numbering.shapes(self.sizes_are_guessed, order)

    @cached_property
    def traits(self) -> Traits:
        reason = self.parent.traits.host_reason or (EAGER if self.function and self.function.eager else None)
        if not reason and self.parent.shapes.open and not self.shapes.single:
            reason = f"{self.label} over batches of unknown sizes (see drop_remainder and pad_remainder)"
        branches = not reason and any(
            s.traits.needs_host or s.shapes.open for s in [self.parent, *self.inners]
        )
        return Traits.of([self.parent.traits], reason, inspects=True, computed=True, needs_host=branches)

    @cached_property
    def cost(self) -> Cost:
        held = max(spec_bytes([self.variant_spec(variant) for variant in self.shapes.known]), 4)
        return Cost(
            max(held, *(inner.cost.element_bytes for inner in self.inners)), held, self.parent.cost.is_guess
        )

    @property
    def dependencies(self) -> Dependencies:
        return (
            self.function.dependencies(self.parent, None, self.total)
            if self.function
            else Dependencies(kept=self.total)
        )

    def variant_spec(self, variant: int) -> ElementSpec:
        return self.numbering.variant_spec(variant)

    def _renumbering(self, variant: int) -> dict[int, int]:
        """This stage's variant for each variant of the inner dataset of an outer `variant`."""
        inner = self.template(variant)
        if variant in self.outer_variants:
            branches(inner)  # raises if there are too many
            return self.numbering.table(self.outer_variants.index(variant))
        if not inner.shapes.single or usual_spec(inner) != usual_spec(self):
            raise UsageError(
                f"{self.label} gives several shapes. Batch with drop_remainder or pad_remainder."
            )
        return {inner.shapes.usual: self.shapes.usual}

    # Reading by index

    def outer_index(self, engine: Engine, indices: Array) -> tuple[Array, Array]:
        return (
            (indices // self._stride, indices % self._stride)
            if self._stride
            else super().outer_index(engine, indices)
        )

    def length_at(self, address: Address) -> Array:
        length = jnp.int32(0)
        for variant in branches(self.parent):
            inner = self.expand(self.parent.fetch(address, variant))
            its = (
                inner.extent.length
                if inner.extent.length >= 0
                else _walk_to(inner, run_key(0, 0), MAX_INDEX - 1).count
            )
            length = jnp.where(variant_at(self.parent, address) == variant, its, length)
        return length

    def _found(self, address: Address, variant: int) -> tuple[Stage, Address]:
        inner = self.expand(self.parent.fetch(address[0], variant))
        return inner, _nth(inner, address[1], address[2])

    def variant_of(self, address: Address) -> Array:
        if isinstance(address, Buffered):
            return address.variant
        result = jnp.int32(0)
        for variant in branches(self.parent):
            its = renumber(variant_at(*self._found(address, variant)), self._renumbering(variant))
            result = jnp.where(variant_at(self.parent, address[0]) == variant, its, result)
        return result

    def fetch(self, address: Address, variant: int) -> Element:
        if isinstance(address, Buffered):
            return address.slots[variant]
        result = None
        for index, its in self.numbering.members(variant).items():
            inner, found = self._found(address, self.outer_variants[index])
            element, chosen = (
                inner.fetch(found, its),
                variant_at(self.parent, address[0]) == self.outer_variants[index],
            )
            result = element if result is None else Engine().where(chosen, element, result)
        return result

    # Reading in order

    def _carried(self, inner: Stage, variant: int) -> list[Array]:
        shared = self.closed_over(variant)
        return [None if at in shared else leaf for at, leaf in enumerate(jax.tree.leaves(inner))]

    def _inner(self, carried: list[Array], variant: int) -> Stage:
        shared = self.closed_over(variant)
        return jax.tree.structure(self.template(variant)).unflatten(
            [shared.get(at, x) for at, x in enumerate(carried)]
        )

    def open(self, engine: Engine, key: Key) -> Cursor:
        if engine.on_host:
            return super().open(engine, key)
        arrays, cursors = {}, {}
        for variant in branches(self.parent):
            arrays[variant] = zeros(self._carried(self.template(variant), variant))
            start = jax.eval_shape(
                lambda x, v=variant: first_cursor(self._inner(x, v), engine, key), arrays[variant]
            )
            cursors[variant] = zeros(start)
        outer, blank = first_cursor(self.parent, engine, key), self.parent.blank(engine, 1)
        return _Reading(
            np.False_, blank, Scratch((np.False_, arrays)), Fault(), cursors, outer, counter.counter()
        )

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        if engine.on_host:
            return super().advance(engine, key, cursor, want, capacity)
        variants = branches(self.parent)
        # One more than an inner dataset holds, so that the pull which empties it also shows that.
        block = min(capacity, max((inner.extent.bound or capacity) + 1 for inner in self.inners))

        def serve(variant: int | None, at: _Reading, fresh: Array, ask: Array) -> Pulled:
            blank = self.blank(engine, block)
            if variant is None:
                return at, blank, jnp.int32(0)
            (loaded, arrays), inner_key = at.arrays.value, self.inner_key(key, at.position)

            def load() -> list[Array]:
                address = jax.tree.map(lambda leaf: leaf[0], at.address)
                return self._carried(self.expand(self.parent.fetch(address, variant)), variant)

            carried = engine.cond(fresh | ~loaded, load, lambda: arrays[variant])
            inner = self._inner(carried, variant)
            start = engine.cond(
                fresh, lambda: first_cursor(inner, engine, inner_key), lambda: at.inner[variant]
            )
            moved, addresses, got = pull(inner, engine, inner_key, start, ask, block)
            found = buffer(inner, addresses, self._renumbering(variant))
            at = at._replace(
                inner=at.inner | {variant: moved}, arrays=Scratch((np.True_, arrays | {variant: carried}))
            )
            return at, Buffered(found.variant, blank.slots | found.slots), got

        def step(state: _Loop) -> _Loop:
            at, fresh, ask = state.at, ~state.at.active, jnp.minimum(want - state.count, block)
            outer, address, found = engine.cond(
                fresh,
                lambda: tuple(pull(self.parent, engine, key, at.outer, jnp.int32(1), 1)),
                lambda: (at.outer, at.address, jnp.int32(1)),
            )
            variant = variant_at(self.parent, jax.tree.map(lambda leaf: leaf[0], address))
            index = jnp.where(
                found > 0, renumber(variant, {v: i for i, v in enumerate(variants)}), len(variants)
            )
            cases = [functools.partial(serve, each) for each in [*variants, None]]
            at, elements, got = jax.lax.switch(
                index, cases, at._replace(outer=outer, address=address), fresh, ask
            )
            empty, finished = jnp.where(got > 0, 0, state.empty_in_a_row + 1), (got < ask) & (found > 0)
            at = at._replace(active=got == ask, position=counter.add(at.position, finished))
            if self.parent.extent.may_not_end:
                at = at._replace(fault=Fault(REJECTED * (empty > engine.max_rejections)))
            return _Loop(
                at, engine.write(state.out, elements, state.count), state.count + got, empty, found > 0
            )

        start = _Loop(cursor, self.blank(engine, capacity + block), jnp.int32(0), jnp.int32(0), np.True_)
        end = engine.loop(lambda state: (state.count < want) & state.more & ~has_fault(state.at), step, start)
        return end.at, jax.tree.map(lambda leaf: leaf[:capacity], end.out), end.count


@jax.jit
def _inner_arrays(function: UserFunction, element: Element) -> list[Array]:
    return jax.tree.leaves(function(element))


class _Walk(NamedTuple):
    cursor: Cursor
    last: Address
    count: Array
    more: Array


def _walk_to(inner: Stage, key: Key, index: Array) -> _Walk:
    """Pull up to and including `index`."""
    engine, block = Engine(), min(inner.extent.bound or 64, 64)

    def step(at: _Walk) -> _Walk:
        ask = jnp.minimum(index - at.count, block - 1) + 1
        cursor, addresses, got = pull(inner, engine, key, at.cursor, ask, block)
        return _Walk(cursor, engine.take(addresses, got - 1), at.count + got, got == ask)

    start = _Walk(
        first_cursor(inner, engine, key), engine.take(inner.blank(engine, 1), 0), jnp.int32(0), np.True_
    )
    return engine.loop(lambda at: (at.count <= index) & at.more, step, start)


def _nth(inner: Stage, key: Key, index: Array) -> Address:
    """The address of one element of an inner dataset."""
    whole = inner.parent if isinstance(inner, Limit) else inner
    prefix = whole.extent.indexable_prefix
    if prefix not in (whole.extent.length, MAX_INDEX):
        return _walk_to(inner, key, index).last
    return Engine().take(whole.locate(Engine(), key, jnp.clip(index, 0, max(prefix - 1, 0))[None]), 0)


def flat_mapped(stage: Stage, settings: Settings, function: Callable[..., object]) -> Stage:
    failure = None
    if not settings.eager and not (stage.traits.host_reason and size_varies(stage.spec)):
        try:
            traced = UserFunction.add(function, "flat_map", stage, as_stage, eager=False, sees_mask=True)
            return resolved_if_cheap(FlatMap(stage, traced), settings)
        except (TraceError, UsageError) as error:
            failure = error
            if not callable(function) or (is_traced(stage) and not isinstance(error, NeedsHost)):
                raise
    traces = Traces(function, label_of("flat_map", function), as_stage, True)
    in_python = PythonFlatMap(stage, UserFunction((), traces, False, settings.eager))
    try:
        _ = in_python.inners
    except DataError as error:
        raise failure or error from error
    return in_python
