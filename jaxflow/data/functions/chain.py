"""Traced functions that are applied one after another to a host element, as one program over its columns."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax

from jaxflow.core.aliases import Array, Element, ElementSpec, TreeDef
from jaxflow.core.keys import jax_key
from jaxflow.core.spec import RaggedSpec, Spec, is_numeric
from jaxflow.core.tracing import TracedFunction, is_opaque
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.protocol.stage import Stage, usual_spec

# A part of an element: which child of which structure, from the root on.
Within = tuple[tuple[TreeDef, int], ...]


class Pending(NamedTuple):
    """A function still to apply to an element or a part of it, or to each of its rows."""

    function: UserFunction
    opaque: tuple[Spec | None, ...]  # the spec of each leaf whose values the function cannot see
    per_row: bool = False
    within: Within = ()

    @classmethod
    def of(cls, function: UserFunction, parent: Stage) -> "Pending":
        """`function`, on the elements of `parent`."""
        declared = usual_spec(parent)
        any_size = function.serves(declared)

        def is_hidden(spec: Spec) -> bool:
            return is_opaque(spec) if any_size else isinstance(spec, RaggedSpec) or not is_numeric(spec.dtype)

        return cls(function, tuple(spec if is_hidden(spec) else None for spec in jax.tree.leaves(declared)))


class Compiled:
    """A program as JAX's cache sees it: equal to any other that computes the same, and not kept alive.

    So a `map` that is built again for each inner dataset of a `flat_map` is compiled once.
    """

    def __init__(self, program: TracedFunction) -> None:
        self.program, self._key = weakref.ref(program), program.key

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Compiled) and self._key == other._key


class _Call(NamedTuple):
    compiled: Compiled
    inputs: tuple[int, ...]  # slots
    key: tuple[int, ...]  # the slots of its two words, if the function takes one
    rows: int | None  # how many, if it is applied to each

    def results(self, constants: Sequence[Array], slots: list[Array]) -> list[Array]:
        """Its key, if it takes one, and then what it computes."""
        program = self.compiled.program()
        assert program is not None
        keys = [jax_key((slots[self.key[0]], slots[self.key[1]]))] if self.key else []
        compute = functools.partial(program.compute, constants)
        if self.rows is not None:
            compute = jax.vmap(compute, axis_size=self.rows)  # type: ignore[assignment]
        inputs = [
            slots[slot] if used else None for slot, used in zip(self.inputs, program.used, strict=False)
        ]
        return [*keys, *compute([*inputs, *keys])]


@dataclass(frozen=True)
class Chain:
    """Works on numbered slots: first the raw element's columns, and then the results of each call."""

    calls: tuple[_Call, ...]
    outputs: tuple[int, ...]  # the slot of each leaf of the element
    structure: TreeDef

    def slots(self, constants: Sequence[Sequence[Array]], columns: Sequence[Array]) -> list[Array]:
        """Every slot, traced. A column that no call reads may be None."""
        slots = list(columns)
        for call, its in zip(self.calls, constants, strict=True):
            slots += call.results(its, slots)
        return slots

    def element(self, constants: Sequence[Sequence[Array]], columns: Sequence[Array]) -> Element:
        slots = self.slots(constants, columns)
        return self.structure.unflatten(slots[slot] for slot in self.outputs)


@dataclass(frozen=True)
class _Value:
    slot: int
    spec: Spec


class Linked:
    """The chain of `pending` functions for a raw element of one spec, which is `(element, a key for each)`."""

    def __init__(self, pending: Sequence[Pending], raw: ElementSpec) -> None:
        self.specs: list[Spec] = []  # of each slot
        self.read: dict[int, UserFunction] = {}  # the slots whose values are needed, and by which function
        self.constants: list[list[Array]] = []  # of each call
        self.functions: list[UserFunction] = []
        self.keys: dict[int, UserFunction] = {}  # by slot, whose key it holds
        self._calls: list[_Call] = []
        element, keys = jax.tree.map(self._value, raw)
        self.columns = len(self.specs)
        for one, key in zip(pending, keys, strict=True):
            element = _changed(element, one.within, functools.partial(self._call, one, key or ()))
        values, structure = jax.tree.flatten(element)
        self.chain = Chain(tuple(self._calls), tuple(value.slot for value in values), structure)

    def _value(self, spec: Spec) -> _Value:
        self.specs.append(spec)
        return _Value(len(self.specs) - 1, spec)

    def _call(self, one: Pending, key: Sequence[_Value], element: Element) -> Element:
        values, structure = jax.tree.flatten(element)
        rows = values[0].spec.shape[: one.per_row]
        given = (
            hidden or Spec(value.spec.shape[len(rows) :], value.spec.dtype)
            for value, hidden in zip(values, one.opaque, strict=True)
        )
        program, constants = one.function.program(structure.unflatten(given))
        if None not in program.sources and len(values) not in program.sources:
            return program.assemble([], values)
        inputs, words = (tuple(value.slot for value in each) for each in (values, key))
        self._calls.append(_Call(Compiled(program), inputs, words, rows[0] if rows else None))
        needed = (slot for slot, used in zip(inputs, program.used, strict=False) if used)
        self.read = dict.fromkeys((*needed, *words), one.function) | self.read
        self.constants.append(constants)
        self.functions.append(one.function)

        def result(spec: Spec) -> _Value:
            return self._value(Spec((*rows, *spec.shape), spec.dtype))

        if key:
            values.append(result(program.inputs[-1]))
            self.keys[values[-1].slot] = one.function
        specs = zip(jax.tree.leaves(program.output), program.sources, strict=True)
        return program.assemble([result(spec) for spec, source in specs if source is None], values)


def _changed(element: Element, within: Within, change: Callable[[Element], Element]) -> Element:
    if not within:
        return change(element)
    structure, child = within[0]
    parts = structure.flatten_up_to(element)
    parts[child] = _changed(parts[child], within[1:], change)
    return structure.unflatten(parts)
