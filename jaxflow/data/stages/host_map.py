"""`host_map`: plain Python on each element, on a pool of threads."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core.blocks import elements_of, own_copy
from jaxflow.core.counter import Counter
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import RecordError
from jaxflow.core.keys import Key, run_key
from jaxflow.core.padding import Masked
from jaxflow.data.functions.records import SPEC_TRIES, Conformer, record_error
from jaxflow.data.functions.traced import call, label_of, unmasked
from jaxflow.data.protocol.buffered import PeekingEngine
from jaxflow.data.protocol.keys import Draw, Drawing, at_position
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import Combining, Stage, pytree, static
from jaxflow.data.stages.enumerate import Numbered

_SHORT = reprlib.Repr()
_SHORT.maxstring = 300


@pytree
class HostMap(Drawing, Numbered):
    function: Callable[..., Any] = static()
    workers: int = static()
    draw: Draw | None
    conformer: Conformer = static()

    name = "host_map"
    computed = True
    forms = Forms()

    @classmethod
    def of(
        cls, parent: Stage, function: Callable[..., Any], workers: int, spec: Any, draw: Draw | None
    ) -> "HostMap":
        conformer = Conformer(label_of(cls.name, function), spec, lambda: stage._samples())
        stage = cls(parent, function, workers, draw, conformer)
        return stage

    def describe(self) -> str:
        return f"host_map(random=True, {self.draw})" if self.draw else "host_map()"

    @cached_property
    def host_reason(self) -> str:
        return self.conformer.label

    @cached_property
    def stable(self) -> bool:
        return self.parent.stable and not self.drawing

    @cached_property
    def guessed(self) -> bool:
        return self.conformer.guessed

    @cached_property
    def footprint(self) -> int:
        return max(self.parent.footprint, self.conformer.footprint)

    def layout(self, form: int) -> Any:
        return self.conformer.spec

    def tag(self, engine: Engine, key: Key, position: Counter) -> Any:
        return position[1], at_position(self.stage_key(key), "element", position) if self.drawing else None

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        elements = elements_of(self.parent.read(engine, addresses[0]))
        self.conformer.spec_or_none()

        def compute(row: int) -> Any:
            result = self._call(elements[row], addresses, row)
            return self.conformer.leaves(
                result, lambda: "its result on " + self._name(elements[row], addresses, row)
            )

        return self.conformer.block(engine.run_all(self, compute, range(len(elements)), self.workers))

    def _call(self, element: Any, addresses: Any, row: int) -> Any:
        keys = addresses[1][1]
        first = (
            () if keys is None else (np.random.Generator(np.random.PCG64([int(half[row]) for half in keys])),)
        )
        try:
            result = call(self.function, own_copy(unmasked(element)), *first)
        except Exception as error:
            raise record_error(self.conformer.label, self._name(element, addresses, row), error) from error
        return dataclasses.replace(element, data=result) if isinstance(element, Masked) else result

    def _name(self, element: Any, addresses: Any, row: int) -> str:
        """The record's row in its source where the address shows it, else its position here."""
        first = jax.tree.leaves(addresses[0])[0]
        direct = (
            first.ndim == 1
            and first.dtype != object
            and not any(isinstance(s, Combining) for s in self.walk())
        )
        name = f"record {first[row]}" if direct else f"element {addresses[1][0][row]} of its input"
        texts = [_SHORT.repr(leaf) for leaf in jax.tree.leaves(element) if isinstance(leaf, str)]
        return f"{name} ({', '.join(texts[:3])})" if texts else name

    def _samples(self) -> Iterator[Any]:
        engine, key = PeekingEngine(), run_key(0, 0)
        cursor = self.start(engine, key)
        for _ in range(SPEC_TRIES):
            try:
                with jax.core.eval_context():
                    cursor, addresses, count = self.pull(engine, key, cursor, 1, 1)
                    if not count:
                        return
                    sample = self._call(elements_of(self.parent.read(engine, addresses[0]))[0], addresses, 0)
            except RecordError as error:
                sample = error
            yield sample
