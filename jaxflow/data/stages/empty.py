"""A stage known to have no elements, so that no other stage has to handle that case."""

from functools import cached_property
from typing import Any

from jaxflow.core.engine import Engine
from jaxflow.core.keys import Key
from jaxflow.data.protocol.buffered import zeros
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import Stage, Unary, pytree


@pytree
class Empty(Unary):
    name = "empty"
    length = reach = footprint = 0
    unsure = streams = random = False
    forms = Forms()

    @cached_property
    def spec(self) -> Any:
        return self.parent.spec

    def layout(self, form: int) -> Any:
        return self.parent.layout(self.parent.forms.known[0])

    def locate(self, engine: Engine, key: Key, indices: Any) -> Any:
        return indices

    def blank(self, engine: Engine, size: int, located: bool = False) -> Any:
        return engine.arange(size)

    def fetch(self, address: Any, form: int) -> Any:
        return zeros(self.layout(form))


def or_empty(stage: Stage) -> Stage:
    return Empty(stage) if stage.length == 0 and not isinstance(stage, Empty) else stage
