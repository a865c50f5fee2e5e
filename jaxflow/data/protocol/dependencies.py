"""What a stage's elements depend on besides its inputs and the text of its `describe()`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax

from jaxflow.core.columns import Column
from jaxflow.core.tracing import Program
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.sources.arrays import Constant, Slices
from jaxflow.data.sources.columns import Columns, Records
from jaxflow.data.sources.generator import Generator
from jaxflow.data.stages.filter import Filter
from jaxflow.data.stages.host_flat_map import HostFlatMap
from jaxflow.data.stages.host_map import HostMap
from jaxflow.data.stages.map import Map
from jaxflow.data.stages.padded_batch import Bucket
from jaxflow.data.stages.shuffle import Shuffle
from jaxflow.data.stages.slice import Limit, Select, Slice

Traced = tuple[Program, list[Any]]
Role = Literal["generate", "map", "host_map", "reshuffle", "slice", "limit", "select", "filter"]


@dataclass(frozen=True)
class Dependencies:
    role: Role | None = None  # what the stage does to rows, where sameness or leaks turn on it
    function: Callable[..., Any] | None = None  # the user's own
    trace: Callable[[], Traced | None] = lambda: None  # its program and constants, if one serves
    arrays: Sequence[jax.Array] = ()
    columns: Sequence[tuple[Any, Column]] = ()  # each with its path in the element
    records: Any = None  # the object given to from_source
    choice: Any = None  # the array that says which rows, or how many
    kept: int | None = None  # how many elements the function was found to give
    declared: Any = None  # the element_spec that the user gave


def dependencies(stage: Stage) -> Dependencies:
    match stage:
        case Slices() | Constant():
            return Dependencies(arrays=jax.tree.leaves(stage))
        case Columns():
            return Dependencies(columns=jax.tree.leaves_with_path(stage.columns))
        case Records():
            return Dependencies(function=stage.transform, records=stage.source, declared=_declared(stage))
        case Generator():
            return Dependencies("generate", stage.passes.make_iterator, declared=_declared(stage))
        case HostMap():
            return Dependencies("host_map", stage.function, declared=_declared(stage))
        case Bucket():
            return Dependencies(function=_plain(stage.measure))
        case Shuffle() if stage.reshuffle:
            return Dependencies("reshuffle")
        case Slice():
            return Dependencies("slice")
        case Limit():
            return Dependencies("limit", choice=stage.count)
        case Select():
            return Dependencies("select", choice=stage.rows)
    function = getattr(stage, "function", None)
    traced = isinstance(function, UserFunction) and not function.eager and type(stage) is not HostFlatMap
    return Dependencies(
        "map" if isinstance(stage, Map) else "filter" if isinstance(stage, Filter) else None,
        _plain(function),
        lambda: _program(function, stage.inputs[0]) if traced else None,
        kept=stage.total if isinstance(stage, Filter | HostFlatMap) else None,
    )


def reads_generator(stage: Stage) -> bool:
    return any(dependencies(each).role == "generate" for each in stage.walk())


def _declared(stage: Records | Generator | HostMap) -> Any:
    return None if stage.conformer.guessed else stage.conformer.spec


def _plain(function: Any) -> Callable[..., Any] | None:
    return function.traces.function if isinstance(function, UserFunction) else function


def _program(function: Any, parent: Stage) -> Traced | None:
    layout = parent.layout(parent.forms.known[0])
    return function.program(layout) if function.serves(layout) else None
