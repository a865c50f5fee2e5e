"""A stage known to have no elements, so that no other stage has to handle that case."""

import dataclasses
from functools import cached_property

from jaxflow.core.aliases import Address, Array, Block, Element, ElementSpec
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import OutOfRangeError
from jaxflow.core.keys import Key
from jaxflow.core.pytree import pytree
from jaxflow.data.protocol.buffered import zeros
from jaxflow.data.protocol.extent import Extent
from jaxflow.data.protocol.keys import Randomness
from jaxflow.data.protocol.measuring import Measure
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage, Unary, usual_spec
from jaxflow.data.protocol.traits import Cost


@pytree
class Empty(Unary):
    name = "empty"
    extent = Extent.of([], 0, 0)
    cost = Cost(0)

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(guessed=self.parent.shapes.guessed)

    @cached_property
    def randomness(self) -> Randomness:
        return dataclasses.replace(self.parent.randomness, random=False, stable=True)

    @cached_property
    def spec(self) -> ElementSpec:
        return self.parent.spec

    def variant_spec(self, variant: int) -> ElementSpec:
        return usual_spec(self.parent)

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        return indices

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        return engine.arange(size)

    def measure(self, leaf: int) -> Measure:
        return lambda addresses: 0 * addresses

    def fetch(self, address: Address, variant: int) -> Element:
        return zeros(self.variant_spec(variant))

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        raise OutOfRangeError("An empty dataset has no elements.")


def or_empty(stage: Stage) -> Stage:
    return Empty(stage) if stage.extent.length == 0 and not isinstance(stage, Empty) else stage
