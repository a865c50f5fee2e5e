"""`host_map`: plain Python on each element, on a pool of threads."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterator
from functools import cached_property

import jax
import numpy as np

from jaxflow.core.aliases import Address, Array, Block, Element, ElementSpec
from jaxflow.core.blocks import elements_of, own_copy
from jaxflow.core.counter import Counter
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import ArgumentError, RecordError, UsageError
from jaxflow.core.keys import Key, Seed, run_key
from jaxflow.core.padding import Masked
from jaxflow.core.pytree import pytree, static
from jaxflow.data.functions.records import SPEC_TRIES, Conformer, record_error
from jaxflow.data.functions.traced import call, label_of, unmasked
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.keys import Draw, Randomness, at_position
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage, first_cursor, pull, walk
from jaxflow.data.protocol.traits import Cost, Traits
from jaxflow.data.stages.enumerate import Numbered
from jaxflow.data.stages.repeat import in_each_pass

_SHORT = reprlib.Repr()
_SHORT.maxstring = 300


@pytree
class HostMap(Numbered):
    function: Callable[..., object] = static()
    workers: int = static()
    draw: Draw | None
    conformer: Conformer = static()

    name = "host_map"

    def describe(self) -> str:
        return f"host_map(random=True, {self.draw})" if self.draw else "host_map()"

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(guessed=self.conformer.guessed)

    @cached_property
    def randomness(self) -> Randomness:
        return self.parent.randomness.drawing(self.draw, self.name) if self.draw else self.parent.randomness

    @cached_property
    def traits(self) -> Traits:
        return Traits.of([self.parent.traits], self.conformer.label, computed=True)

    @cached_property
    def cost(self) -> Cost:
        return Cost._make(map(max, super().cost, self.conformer.cost))

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies("host_map", self.function, declared=self.conformer.declared)

    def variant_spec(self, variant: int) -> ElementSpec:
        return self.conformer.spec

    def tag(self, engine: Engine, key: Key, position: Counter) -> Address:
        keys = self.draw and at_position(self.draw.key(key, self.name, self.randomness), "element", position)
        return position[1], keys

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        elements = elements_of(self.parent.fetch_block(engine, addresses[0]))

        def compute(row: int) -> tuple[Array, ...]:
            result = self._call(elements[row], addresses, row)
            return self.conformer.leaves(
                result, lambda: "its result on " + self._name(elements[row], addresses, row)
            )

        # By its code, since a flat_map makes the function anew for each inner dataset.
        owner = getattr(self.function, "__code__", self.conformer.label)
        return self.conformer.computed(engine, owner, compute, len(elements), self.workers)

    def _call(self, element: Element, addresses: Address, row: int) -> object:
        keys = addresses[1][1]
        first = (
            () if keys is None else (np.random.Generator(np.random.PCG64([int(half[row]) for half in keys])),)
        )
        try:
            result = call(self.function, own_copy(unmasked(element)), *first)
        except Exception as error:
            raise record_error(self.conformer.label, self._name(element, addresses, row), error) from error
        return dataclasses.replace(element, data=result) if isinstance(element, Masked) else result

    def _name(self, element: Element, addresses: Address, row: int) -> str:
        """The record's row in its source where the address shows it, else its position here."""
        first = jax.tree.leaves(addresses[0])[0]
        direct = (
            first.ndim == 1 and first.dtype != object and all(len(stage.inputs) < 2 for stage in walk(self))
        )
        name = f"record {first[row]}" if direct else f"element {addresses[1][0][row]} of its input"
        texts = [_SHORT.repr(leaf) for leaf in jax.tree.leaves(element) if isinstance(leaf, str)]
        return f"{name} ({', '.join(texts[:3])})" if texts else name

    def samples(self) -> Iterator[object]:
        """The function's results, or its errors, on the first elements."""
        engine, key = HostEngine(peeks=True), run_key(0, 0)
        cursor = first_cursor(self, engine, key)
        for _ in range(SPEC_TRIES):
            try:
                with jax.core.eval_context():
                    cursor, addresses, count = pull(self, engine, key, cursor, 1, 1)
                    if not count:
                        return
                    sample = self._call(
                        elements_of(self.parent.fetch_block(engine, addresses[0]))[0], addresses, 0
                    )
            except RecordError as error:
                sample = error
            yield sample


def host_mapped(
    stage: Stage,
    function: Callable[..., object],
    workers: int,
    spec: ElementSpec,
    random: bool,
    seed: Seed | None,
) -> Stage:
    if not callable(function):
        raise UsageError(f"host_map() takes a function, not {function!r}.")
    if seed is not None and not random:
        raise ArgumentError("host_map() was given a seed, which only random=True uses.")
    label, draw = label_of("host_map", function), Draw.of(seed) if random else None

    def add(parent: Stage) -> Stage:
        # The samples come from a twin, since a stage that referred to itself would keep its data until a collection.
        twin = HostMap(parent, function, workers, draw, Conformer(label, None, lambda: iter(())))
        return dataclasses.replace(twin, conformer=Conformer(label, spec, twin.samples))

    return in_each_pass(stage, add)
