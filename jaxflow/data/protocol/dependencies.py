"""What a stage's elements depend on besides its inputs and the text of its `describe()`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import jax

from jaxflow.core.aliases import Array, ElementSpec
from jaxflow.core.columns import Column
from jaxflow.core.shares import Schedule
from jaxflow.core.tracing import TracedFunction

Role = Literal[
    "arrays", "generate", "map", "host_map", "reshuffle", "slice", "limit", "select", "sample", "filter"
]


@dataclass(frozen=True)
class Dependencies:
    """From these, checkpoints and caches tell whether a pipeline is still the same."""

    role: Role | None = None  # what the stage does to rows, where sameness or leaks turn on it
    function: Callable[..., object] | None = None  # the user's own
    trace: Callable[[], tuple[TracedFunction, list[Array]] | None] = lambda: None  # its program and constants
    arrays: Sequence[jax.Array] = ()
    columns: Sequence[tuple[object, Column]] = ()  # each with its path in the element
    records: object = None  # what was given to from_source
    choice: Array = None  # the array that says which rows, or how many
    schedule: Schedule | None = None  # the weights of a mixture
    kept: int | None = None  # how many elements the function was found to give
    declared: ElementSpec = None  # the element_spec that the user gave
