"""`map` and `random_map`."""

from collections.abc import Callable
from functools import cached_property

import jax

from jaxflow.core.aliases import Address, Array, Block, Element, ElementSpec, TreeDef
from jaxflow.core.blocks import elements_of
from jaxflow.core.counter import Counter
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import TraceError
from jaxflow.core.keys import Key, jax_key
from jaxflow.core.padding import Padded
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import RaggedSpec, size_varies, spec_bytes, spec_of
from jaxflow.data.functions.chain import Compiled, Pending
from jaxflow.data.functions.deferred import Deferred, OwnRows, deferred
from jaxflow.data.functions.results import as_element
from jaxflow.data.functions.tiled import call_on_block
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.options import Settings
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.fetching import Fetch, fetch_of
from jaxflow.data.protocol.keys import Draw, Randomness, at_position
from jaxflow.data.protocol.measuring import Measure, measure_of
from jaxflow.data.protocol.pulling import first_block
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage, Unary, name_only, usual_spec
from jaxflow.data.protocol.traits import Cost, Traits
from jaxflow.data.protocol.unused import Leaves, left_blank
from jaxflow.data.stages.enumerate import Numbered
from jaxflow.data.stages.repeat import in_each_pass
from jaxflow.data.stages.unused_fields import narrowed_for, unused_inputs, with_inputs, without

_SMALL_BYTES = 2**16


@pytree
class _Mapping:
    """The fetch of a map. Two that compute the same on other arrays have one structure."""

    given: Fetch
    constants: list[Array]
    compiled: Compiled = static()
    outputs: tuple[tuple[int | None, ...], TreeDef] = static()  # which its key does not cover
    keyed: bool = static()

    def __call__(self, address: Address) -> Element:
        arguments = (self.given(address[0]), jax_key(address[1])) if self.keyed else self.given(address)
        program, inputs = self.compiled.program(), jax.tree.leaves(arguments)
        assert program is not None
        return program.assemble(program.compute(self.constants, inputs), inputs)


@pytree
class Map(Unary):
    function: UserFunction
    unused: Leaves = static(default=frozenset(), kw_only=True)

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
        result = self._mapping(variant)(address)
        for other in self.parent.shapes.known[1:] if self._merges_variants else ():
            is_other = self.parent.variant_of(self.split(address)[0]) == other
            result = Engine().where(is_other, self._mapping(other)(address), result)
        return result

    def bare_fetch(self, variant: int) -> Fetch | None:
        return None if self._merges_variants else self._mapping(variant)

    def _mapping(self, variant: int) -> Fetch:
        program, constants = self.function.program(self.parent.variant_spec(variant))
        outputs = program.sources, jax.tree.structure(program.output)
        return _Mapping(
            fetch_of(self.parent, variant), constants, Compiled(program), outputs, self.function.keyed
        )

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        inner, keys = self.split(addresses)
        block = self.parent.fetch_block(engine, inner)
        return call_on_block(self.function, self.parent, block, keys, left_blank(self.unused, engine))

    def without(self, leaves: Leaves) -> Stage:
        parent = without(self.parent, unused_inputs(self.function, self.parent, leaves))
        return with_inputs(self, [parent], unused=leaves)

    def measure(self, leaf: int) -> Measure | None:
        given = usual_spec(self.parent)
        if self.function.eager or not self.function.serves(given):
            return None
        source = self.function.program(given)[0].sources[leaf]  # the input's leaf that is passed on here
        if source is None or source == len(jax.tree.leaves(given)):  # It is computed, or is the key.
            return None
        measure = measure_of(self.parent, source)
        return None if measure is None else lambda addresses: measure(self.split(addresses)[0])

    def _can_wait(self, batched: bool) -> bool:
        """Whether the function may be left to the reader, which compiles for each shape of its input."""
        parent = self.parent
        # The map may be what gives elements of several shapes one shape, so that they can be batched.
        if self.function.eager or (batched and (self.shapes.guessed or not parent.shapes.single)):
            return False
        given = usual_spec(parent)
        specs = jax.tree.leaves(given)
        # An element far beyond its footprint holds a whole array of `from_tensors`, which must not be sent with each.
        if spec_bytes(given) > 2 * parent.cost.element_bytes + _SMALL_BYTES:
            return False
        if not any(None in spec.shape for spec in specs):
            return True
        if batched or any(isinstance(spec, RaggedSpec) for spec in specs):
            return False
        nodes = jax.tree.leaves(given, is_leaf=lambda node: isinstance(node, Padded))
        has_few_shapes = any(isinstance(node, Padded) for node in nodes)
        if not self.function.serves(given):
            return has_few_shapes or size_varies(usual_spec(self))
        used = zip(specs, self.function.program(given)[0].used, strict=False)
        return has_few_shapes and not any(None in spec.shape and is_used for spec, is_used in used)

    def defer(self, own_rows: OwnRows, batched: bool) -> Deferred | None:
        if not self._can_wait(batched):
            return None
        raw = deferred(self.parent, own_rows, batched)

        def fetch_block(engine: HostEngine, addresses: Address) -> Block:
            inner, key = self.split(addresses)
            block, keys = raw.fetch_block(engine, inner)
            return block, (*keys, key)

        return raw._replace(
            fetch_block=fetch_block, pending=(*raw.pending, Pending.of(self.function, self.parent))
        )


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
        narrowed_for(function, stage),
        lambda parent: RandomMap(parent, function, draw) if draw else Map(parent, function),
    )
