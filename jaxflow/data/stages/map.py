"""`map` and `random_map`."""

from collections.abc import Callable
from functools import cached_property

import jax

from jaxflow.core.aliases import Address, Block, Element, ElementSpec
from jaxflow.core.blocks import elements_of
from jaxflow.core.counter import Counter
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import TraceError
from jaxflow.core.keys import Key, jax_key
from jaxflow.core.pytree import pytree
from jaxflow.core.spec import size_varies, spec_bytes, spec_of
from jaxflow.data.functions.deferred import Deferred, OwnRows, Pending, deferred
from jaxflow.data.functions.tiled import call_on_block
from jaxflow.data.functions.traced import UserFunction, as_element, weakly
from jaxflow.data.options import Settings
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.keys import Draw, Randomness, at_position
from jaxflow.data.protocol.measuring import Measure, measure_of
from jaxflow.data.protocol.pulling import first_block
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage, Unary, name_only, usual_spec
from jaxflow.data.protocol.traits import Cost, Traits
from jaxflow.data.stages.enumerate import Numbered
from jaxflow.data.stages.repeat import in_each_pass


@pytree
class Map(Unary):
    function: UserFunction

    name = "map"
    describe = name_only

    def split(self, address: Address) -> tuple[Address, Key | None]:
        """The input's address, and the key for the function."""
        return address, None

    @cached_property
    def _merges_variants(self) -> bool:
        """Whether the function gives one shape for all of its input's, as a sum over a batch does."""
        shapes = self.parent.shapes
        if shapes.open or shapes.single or self.function.eager:
            return False
        first, *others = map(self.variant_spec, shapes.known)
        return all(other == first for other in others)

    @cached_property
    def shapes(self) -> Shapes:
        return self.parent.shapes.in_order([]).unordered() if self._merges_variants else self.parent.shapes

    @cached_property
    def randomness(self) -> Randomness:
        return self.parent.randomness

    @cached_property
    def traits(self) -> Traits:
        return self.function.traits(self.parent, computed=True)

    @cached_property
    def cost(self) -> Cost:
        cost = super().cost
        return cost._replace(element_bytes=max(cost.element_bytes, spec_bytes(usual_spec(self))))

    @property
    def dependencies(self) -> Dependencies:
        return self.function.dependencies(self.parent, "map")

    def variant_spec(self, variant: int) -> ElementSpec:
        try:
            return self.function.output(self.parent.variant_spec(variant))
        except TraceError:
            # An eager function need not be traceable.
            if not self.function.eager or self._sample is None:
                raise
            return jax.tree.map(spec_of, elements_of(self._sample)[0])

    @cached_property
    def _sample(self) -> Block | None:
        return first_block(self)

    def fetch(self, address: Address, variant: int) -> Element:
        inner, key = self.split(address)
        keys = () if key is None else (jax_key(key),)
        result = self.function(self.parent.fetch(inner, variant), *keys)
        for other in self.parent.shapes.known[1:] if self._merges_variants else ():
            alternative = self.function(self.parent.fetch(inner, other), *keys)
            result = Engine().where(self.parent.variant_of(inner) == other, alternative, result)
        return result

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        inner, keys = self.split(addresses)
        return call_on_block(self.function, self.parent, self.parent.fetch_block(engine, inner), keys)

    def measure(self, leaf: int) -> Measure | None:
        given = usual_spec(self.parent)
        if self.function.eager or not self.function.serves(given):
            return None
        source = self.function.program(given)[0].sources[leaf]  # the input's leaf that is passed on here
        if source not in range(len(jax.tree.leaves(given))) or not (
            measure := measure_of(self.parent, source)
        ):
            return None
        return lambda addresses: measure(self.split(addresses)[0])

    def defer(self, own_rows: OwnRows, batched: bool) -> Deferred | None:
        # The map may be what gives elements of several shapes one shape, so that they can be batched.
        if self.function.eager or (batched and (self.shapes.guessed or not self.parent.shapes.single)):
            return None
        specs = jax.tree.leaves(usual_spec(self.parent))
        if size_varies(specs):
            return None
        # A column that the function drops need not be sent, and may not fit the device.
        program = self.function.program(usual_spec(self.parent))[0]
        if not all(program.used[leaf] or leaf in program.sources for leaf in range(len(specs))):
            return None
        raw = deferred(self.parent, own_rows, batched)

        def fetch_block(engine: HostEngine, addresses: Address) -> Block:
            inner, key = self.split(addresses)
            block, keys = raw.fetch_block(engine, inner)
            return block, (*keys, key)

        return Deferred(fetch_block, (*raw.pending, Pending(weakly(self.function), False)), raw.cost)


@pytree
class RandomMap(Map, Numbered):
    draw: Draw

    name = "random_map"

    def describe(self) -> str:
        return f"random_map({self.draw})"

    @cached_property
    def randomness(self) -> Randomness:
        return self.parent.randomness.drawing(self.draw, self.name)

    def tag(self, engine: Engine, key: Key, position: Counter) -> Address:
        return at_position(self.draw.key(key, self.name, self.randomness), "element", position)

    def split(self, address: Address) -> tuple[Address, Key | None]:
        return address


def mapped(
    stage: Stage, settings: Settings, map_func: Callable[..., Element], draw: Draw | None = None
) -> Stage:
    name = "random_map" if draw else "map"
    function = UserFunction.add(map_func, name, stage, as_element, eager=settings.eager, keyed=bool(draw))
    return in_each_pass(
        stage, lambda parent: RandomMap(parent, function, draw) if draw else Map(parent, function)
    )
