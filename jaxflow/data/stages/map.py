"""`map` and `random_map`."""

from functools import cached_property
from typing import Any

import jax

from jaxflow.core.blocks import elements_of
from jaxflow.core.counter import Counter
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import TraceError
from jaxflow.core.keys import Key, jax_key
from jaxflow.core.spec import spec_bytes, spec_of
from jaxflow.data.functions.tiled import call_on_block
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.protocol.buffered import first_block
from jaxflow.data.protocol.keys import Draw, Drawing, at_position
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import Unary, pytree
from jaxflow.data.stages.enumerate import Numbered

EAGER = "a function in eager mode"


@pytree
class Map(Unary):
    function: UserFunction

    name = "map"
    computed = True

    def split(self, address: Any) -> tuple[Any, Key | None]:
        """The input's address, and the key for the function."""
        return address, None

    @cached_property
    def host_reason(self) -> str | None:
        return self.parent.host_reason or (EAGER if self.function.eager else None)

    @cached_property
    def stable(self) -> bool:
        return self.parent.stable

    @cached_property
    def merges_forms(self) -> bool:
        """Whether the function gives one shape for all of its input's, as a sum over a batch does."""
        forms = self.parent.forms
        if forms.open or forms.single or self.function.eager:
            return False
        first, *others = (self.function.output(self.parent.layout(form)) for form in forms.known)
        return all(other == first for other in others)

    @cached_property
    def forms(self) -> Forms:
        return (
            Forms(self.parent.forms.count, self.parent.forms.known[:1])
            if self.merges_forms
            else self.parent.forms
        )

    def layout(self, form: int) -> Any:
        try:
            return self.function.output(self.parent.layout(form))
        except TraceError:
            # An eager function need not be traceable.
            if not self.function.eager or self._sample is None:
                raise
            return jax.tree.map(spec_of, elements_of(self._sample)[0])

    @cached_property
    def _sample(self) -> Any:
        return first_block(self)

    @cached_property
    def footprint(self) -> int:
        return max(self.parent.footprint, spec_bytes(self.layout(self.forms.known[0])))

    def fetch(self, address: Any, form: int) -> Any:
        inner, key = self.split(address)
        keys = () if key is None else (jax_key(key),)
        result = self.function(self.parent.fetch(inner, form), *keys)
        for other in self.parent.forms.known[1:] if self.merges_forms else ():
            alternative = self.function(self.parent.fetch(inner, other), *keys)
            result = Engine().where(self.parent.form_of(inner) == other, alternative, result)
        return result

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        inner, keys = self.split(addresses)
        return call_on_block(self.function, self.parent, self.parent.read(engine, inner), keys)


@pytree
class RandomMap(Drawing, Numbered, Map):
    draw: Draw

    name = "random_map"
    stable = False

    def describe(self) -> str:
        return f"random_map({self.draw})"

    def tag(self, engine: Engine, key: Key, position: Counter) -> Any:
        return at_position(self.stage_key(key), "element", position)

    def split(self, address: Any) -> tuple[Any, Key | None]:
        return address
