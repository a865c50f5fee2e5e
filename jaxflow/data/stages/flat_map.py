"""`flat_map` of a traced function: a dataset for each element, end to end."""

import functools
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core import counter
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.device import to_device
from jaxflow.core.engine import Engine
from jaxflow.core.errors import UsageError
from jaxflow.core.keys import Key
from jaxflow.core.spec import spec_bytes, spec_of
from jaxflow.data.functions.traced import weakly
from jaxflow.data.protocol.buffered import branches, hold, renumber, zeros
from jaxflow.data.protocol.cursor import REJECTED, Fault, Held, Scratch, has_fault
from jaxflow.data.protocol.numbering import Numbering
from jaxflow.data.protocol.shapes import MAX_RUNS, Forms
from jaxflow.data.protocol.stage import INFINITE, Pulled, Stage, form_at, pytree
from jaxflow.data.stages.host_flat_map import HostFlatMap
from jaxflow.data.stages.map import EAGER
from jaxflow.data.stages.slice import Limit


@pytree
class FlatMap(HostFlatMap):
    """A *template* is the inner stage for one form of the input, with specs in place of its arrays."""

    def template(self, form: int) -> Stage:
        assert self.function is not None
        return self.function.program(self.parent.layout(form))[0].output

    def expand(self, element: Any) -> Stage:
        """The inner stage of a traced element."""
        assert self.function is not None
        return self.function(element)

    def fixed_leaves(self, form: int) -> dict[int, Any]:
        """The inner stage's arrays that the function merely closes over, which need not be carried."""
        assert self.function is not None
        program, constants = self.function.program(self.parent.layout(form))
        known = {
            id(variable): value for variable, value in zip(program.jaxpr.constvars, constants, strict=True)
        }
        computed = (leaf for leaf, source in enumerate(program.sources) if source is None)
        return {
            leaf: known[id(v)]
            for leaf, v in zip(computed, program.jaxpr.outvars, strict=True)
            if id(v) in known
        }

    def inner_on_host(self, element: Any) -> Stage:
        assert self.function is not None
        if self.function.eager:
            return super().inner_on_host(element)
        element = to_device(element, self.label)
        template = self.function.program(jax.tree.map(spec_of, element))[0].output
        return jax.tree.structure(template).unflatten(_inner_arrays(weakly(self.function), element))

    @cached_property
    def outer_forms(self) -> tuple[int, ...]:
        return self.parent.telling

    @cached_property
    def inners(self) -> list[Stage]:
        return [self.template(form) for form in self.outer_forms]

    @cached_property
    def numbering(self) -> Numbering:
        return Numbering(self.inners)

    @cached_property
    def host_reason(self) -> str | None:
        if self.parent.host_reason or (self.function and self.function.eager):
            return self.parent.host_reason or EAGER
        varied = self.parent.forms.open and not self.forms.single
        return (
            f"{self.label} over batches of unknown sizes (see drop_remainder and pad_remainder)"
            if varied
            else None
        )

    @cached_property
    def runs_on_host(self) -> bool:
        return super().runs_on_host or any(inner.runs_on_host or inner.forms.open for inner in self.inners)

    @cached_property
    def guessed(self) -> bool:
        return self.parent.guessed

    @cached_property
    def sizes(self) -> dict[int, int] | None:
        """The inner length for each form of the input, if these are all known."""
        if (
            self.parent.forms.open
            or self.guessed
            or any(inner.length < 0 or inner.unsure for inner in self.inners)
        ):
            return None
        return {form: inner.length for form, inner in zip(self.outer_forms, self.inners, strict=True)}

    @cached_property
    def length(self) -> int:
        sizes, runs = self.sizes, self.parent.runs()
        if sizes and runs is not None:
            return sum(sizes[form] * count for form, count in runs)
        if sizes and len(set(sizes.values())) == 1 and (self.parent.length >= 0 or not max(sizes.values())):
            return max(sizes.values()) * self.parent.length
        endless = self.parent.length > 0 and all(inner.length == INFINITE for inner in self.inners)
        return INFINITE if endless else super().length

    @cached_property
    def unsure(self) -> bool:
        if self.parent.unsure or any(inner.unsure for inner in self.inners):
            return True
        return self.parent.length == INFINITE and not (self.sizes and min(self.sizes.values()))

    @cached_property
    def bound(self) -> int | None:
        bounds = [inner.bound for inner in self.inners if inner.bound is not None]
        if self.length >= 0 or self.guessed or self.parent.bound is None or len(bounds) < len(self.inners):
            return self.length if self.length >= 0 else None
        return None if self.parent.forms.open and self.function else self.parent.bound * max(bounds)

    @cached_property
    def may_not_end(self) -> bool:
        return self.bound is None and any(stage.may_not_end for stage in [self.parent, *self.inners])

    @cached_property
    def stride(self) -> int:
        """The length that all inner datasets have, but perhaps for a shorter last; else 0."""
        runs = self.parent.runs()
        if not self.sizes:
            return 0
        most = max(self.sizes.values())
        short = [run for run in runs or () if self.sizes[run[0]] < most]
        return (
            most
            if min(self.sizes.values()) == most or (runs and short == [(runs[-1][0], 1)] == [runs[-1]])
            else 0
        )

    @cached_property
    def reach(self) -> int:
        if not self.stride:
            return super().reach
        return min(self.length if self.parent.indexable else self.parent.reach * self.stride, MAX_INDEX)

    def outer_index(self, engine: Engine, indices: Any) -> tuple[Any, Any]:
        return (
            (indices // self.stride, indices % self.stride)
            if self.stride
            else super().outer_index(engine, indices)
        )

    @cached_property
    def forms(self) -> Forms:
        runs = self.parent.runs()
        if runs is None or self.parent.length > MAX_RUNS:
            return self.numbering.forms()
        return self.numbering.forms(
            [self.outer_forms.index(form) for form, count in runs for _ in range(count)]
        )

    @cached_property
    def telling(self) -> tuple[int, ...]:
        return self.numbering.telling()

    def layout(self, form: int) -> Any:
        return self.numbering.layout(form)

    @cached_property
    def address_bytes(self) -> int:
        return max(spec_bytes([self.layout(form) for form in self.forms.known]), 4)

    @cached_property
    def footprint(self) -> int:
        return max(self.address_bytes, *(inner.footprint for inner in self.inners))

    def _table(self, form: int) -> dict[int, int]:
        """This stage's form for each form of the inner dataset of an outer `form`."""
        if form in self.outer_forms:
            branches(self.template(form))
            return self.numbering.table(self.outer_forms.index(form))
        inner = self.template(form)
        if not inner.forms.single or inner.layout(inner.forms.known[0]) != self.layout(self.forms.known[0]):
            raise UsageError(
                f"{self.label} gives several shapes. Batch with drop_remainder or pad_remainder."
            )
        return {inner.forms.known[0]: self.forms.known[0]}

    # Reading by index

    def _found(self, address: Any, form: int) -> tuple[Stage, Any]:
        inner = self.expand(self.parent.fetch(address[0], form))
        return inner, nth(inner, address[1], address[2])

    def form_of(self, address: Any) -> Any:
        if isinstance(address, Held):
            return address.form
        result = jnp.int32(0)
        for form in branches(self.parent):
            its = renumber(form_at(*self._found(address, form)), self._table(form))
            result = jnp.where(form_at(self.parent, address[0]) == form, its, result)
        return result

    def fetch(self, address: Any, form: int) -> Any:
        if isinstance(address, Held):
            return address.slots[form]
        result = None
        for index, its in self.numbering.members(form).items():
            inner, found = self._found(address, self.outer_forms[index])
            element, chosen = (
                inner.fetch(found, its),
                form_at(self.parent, address[0]) == self.outer_forms[index],
            )
            result = element if result is None else Engine().where(chosen, element, result)
        return result

    # Reading in order

    def _carried(self, inner: Stage, form: int) -> list[Any]:
        fixed = self.fixed_leaves(form)
        return [None if at in fixed else leaf for at, leaf in enumerate(jax.tree.leaves(inner))]

    def _inner(self, carried: list[Any], form: int) -> Stage:
        fixed = self.fixed_leaves(form)
        return jax.tree.structure(self.template(form)).unflatten(
            [fixed.get(at, x) for at, x in enumerate(carried)]
        )

    def open(self, engine: Engine, key: Key) -> Any:
        if engine.on_host:
            return super().open(engine, key)
        arrays, cursors = {}, {}
        for form in branches(self.parent):
            arrays[form] = zeros(self._carried(self.template(form), form))
            start = jax.eval_shape(lambda x, form=form: self._inner(x, form).start(engine, key), arrays[form])
            cursors[form] = zeros(start)
        return {
            "outer": self.parent.start(engine, key),
            "address": self.parent.blank(engine, 1),
            "position": counter.counter(),
            "active": np.False_,
            "inner": cursors,
            "arrays": Scratch((np.False_, arrays)),
            "fault": Fault(np.int32(0)),
        }

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        if engine.on_host:
            return super().advance(engine, key, cursor, want, capacity)
        forms = branches(self.parent)
        # One more than an inner dataset holds, so that the pull which empties it also shows that.
        block = min(capacity, max((inner.bound or capacity) + 1 for inner in self.inners))

        def serve(form: int | None, at: Any, fresh: Any, ask: Any) -> Any:
            held = self.blank(engine, block)
            if form is None:
                return at, held, jnp.int32(0)
            (loaded, arrays), inner_key = at["arrays"].value, self.inner_key(key, at["position"])

            def load() -> list[Any]:
                address = jax.tree.map(lambda leaf: leaf[0], at["address"])
                return self._carried(self.expand(self.parent.fetch(address, form)), form)

            carried = engine.cond(fresh | ~loaded, load, lambda: arrays[form])
            inner = self._inner(carried, form)
            start = engine.cond(fresh, lambda: inner.start(engine, inner_key), lambda: at["inner"][form])
            moved, addresses, got = inner.pull(engine, inner_key, start, ask, block)
            found = hold(engine, inner, addresses, got, self._table(form))
            at = at | {
                "inner": at["inner"] | {form: moved},
                "arrays": Scratch((np.True_, arrays | {form: carried})),
            }
            return at, Held(found.form, held.slots | found.slots), got

        def step(state: Any) -> Any:
            at, out, count, idle, _ = state
            fresh, ask = ~at["active"], jnp.minimum(want - count, block)
            outer, address, found = engine.cond(
                fresh,
                lambda: self.parent.pull(engine, key, at["outer"], jnp.int32(1), 1),
                lambda: (at["outer"], at["address"], jnp.int32(1)),
            )
            form = form_at(self.parent, jax.tree.map(lambda leaf: leaf[0], address))
            index = jnp.where(
                found > 0, renumber(form, {form: i for i, form in enumerate(forms)}), len(forms)
            )
            cases = [functools.partial(serve, form) for form in [*forms, None]]
            at, held, got = jax.lax.switch(
                index, cases, at | {"outer": outer, "address": address}, fresh, ask
            )
            idle, finished = jnp.where(got > 0, 0, idle + 1), (got < ask) & (found > 0)
            at |= {"active": got == ask, "position": counter.add(at["position"], finished)}
            if self.parent.may_not_end:
                at["fault"] = Fault(jnp.where(idle > engine.max_rejections, np.int32(REJECTED), np.int32(0)))
            return at, engine.write(out, held, count), count + got, idle, found > 0

        start = cursor, self.blank(engine, capacity + block), jnp.int32(0), jnp.int32(0), np.True_
        cursor, out, count, _, _ = engine.loop(lambda s: (s[2] < want) & s[4] & ~has_fault(s[0]), step, start)
        return cursor, jax.tree.map(lambda leaf: leaf[:capacity], out), count


@jax.jit
def _inner_arrays(function: Any, element: Any) -> list[Any]:
    return jax.tree.leaves(function(element))


def walk_to(inner: Stage, key: Key, index: Any) -> tuple[Any, Any]:
    """Pull up to and including `index`. Returns the last address, and how many elements there were."""
    engine, block = Engine(), min(inner.bound or 64, 64)

    def step(state: Any) -> Any:
        cursor, _, count, _ = state
        ask = jnp.minimum(index - count, block - 1) + 1
        cursor, addresses, got = inner.pull(engine, key, cursor, ask, block)
        return cursor, engine.take(addresses, got - 1), count + got, got == ask

    start = inner.start(engine, key), engine.take(inner.blank(engine, 1), 0), jnp.int32(0), np.True_
    return engine.loop(lambda state: (state[2] <= index) & state[3], step, start)[1:3]


def nth(inner: Stage, key: Key, index: Any) -> Any:
    """The address of one element of an inner dataset."""
    whole = inner.parent if isinstance(inner, Limit) else inner
    if whole.reach not in (whole.length, MAX_INDEX):
        return walk_to(inner, key, index)[0]
    return Engine().take(whole.locate(Engine(), key, jnp.clip(index, 0, max(whole.reach - 1, 0))[None]), 0)
