"""`take_while`."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxflow.core.aliases import Array, Cursor
from jaxflow.core.engine import Engine
from jaxflow.core.keys import Key
from jaxflow.core.pytree import pytree
from jaxflow.data.functions.results import as_decision
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.options import Settings
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import UNKNOWN, Extent
from jaxflow.data.protocol.stage import Pulled, Stage, first_cursor, pull
from jaxflow.data.stages.filter import PredicateStage


class _Taking(NamedTuple):
    input: Cursor
    going: Array


@pytree
class TakeWhile(PredicateStage):
    name = "take_while"

    @cached_property
    def extent(self) -> Extent:
        return Extent.of([self.parent.extent], UNKNOWN, 0, stops_itself=True)

    @property
    def dependencies(self) -> Dependencies:
        return self.function.dependencies(self.parent, None)

    def open(self, engine: Engine, key: Key) -> Cursor:
        return _Taking(first_cursor(self.parent, engine, key), np.True_)

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        inner, going = cursor
        inner, addresses, got = pull(self.parent, engine, key, inner, want * going, capacity)
        addresses, passed = self.test(engine, addresses, got, capacity)
        count = engine.integer((engine.xp.cumsum(~passed) == 0).sum())
        return _Taking(inner, going & (count == got)), addresses, count


def taken_while(stage: Stage, settings: Settings, predicate: Callable[..., Array]) -> Stage:
    return TakeWhile(
        stage, UserFunction.add(predicate, "take_while", stage, as_decision, eager=settings.eager)
    )
