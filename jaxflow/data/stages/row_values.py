"""A value for each row, as `stratify`, `groups` and `weights` give: an array, or a function of the element."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxflow.core.aliases import Block, Element
from jaxflow.core.blocks import block_size, dense, join
from jaxflow.core.device import is_traced, to_host
from jaxflow.core.errors import ArgumentError, DataError, TraceError, UsageError
from jaxflow.core.keys import run_key
from jaxflow.core.progress import Progress
from jaxflow.data.functions.results import as_element
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.options import AUTOTUNE, Settings
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.readers.python import blocks
from jaxflow.data.stages.host_map import checked_arguments, host_mapped
from jaxflow.data.stages.lengths import resolved
from jaxflow.data.stages.map import Map
from jaxflow.data.stages.repeat import Repeat
from jaxflow.data.stages.unused_fields import narrowed_for

RowValues = Callable[..., Element] | Sequence[object] | np.ndarray | jax.Array


def fixed_rows(stage: Stage, settings: Settings, method: str) -> Stage:
    """`stage` with random access, provided that each index stands for one row in every epoch."""
    if stage.randomness.random:
        raise ArgumentError(
            f"{method}() comes after a stage that changes between epochs, so its rows would not stay the same.\n"
            f"    call {method}() first, then shuffle or augment what it gives"
        )
    if isinstance(stage, Repeat) and stage.count != 1:
        raise ArgumentError(
            f"{method}() comes after repeat(), so it would meet each row several times.\n"
            f"    call {method}() first, then repeat()"
        )
    stage = resolved(stage, settings)
    if not stage.extent.indexable:
        raise UsageError(
            f"{method}() needs random access, which {stage.describe()} does not give.\n    add .cache() first"
        )
    return stage


def row_values(
    stage: Stage, settings: Settings, given: RowValues, method: str, name: str
) -> list[np.ndarray]:
    """The fields of the argument `name` of a `method`, each with a row for every element of `stage`."""
    label, length = f"{method}()'s {name}", stage.extent.length
    if is_traced(stage if callable(given) else given):
        raise UsageError(f"{label} must be known now, but it is traced.\n    call {method}() outside jit")
    if callable(given):
        computed = _computed(stage, settings, given, method, label)
        return [dense(column, label) for column in jax.tree.leaves(computed)]
    if isinstance(given, str):
        raise UsageError(
            f"{label} must be a function or an array, not a string.\n"
            f"    for a column, write:  {name}=lambda row: row[{given[:60]!r}]"
        )
    try:
        values = np.asarray(to_host(given) if isinstance(given, jax.Array) else given)
    except ValueError as error:
        raise ArgumentError(f"{label} must have values of one shape.") from error
    if not values.ndim:
        raise UsageError(
            f"{label} must be a function of the element or an array, not {type(given).__name__}."
        )
    if len(values) != length:
        raise ArgumentError(
            f"{label} has {len(values)} values, but the dataset has {length} elements.\n"
            "    give one for each element, or a function of the element"
        )
    return [values]


def numbered(stage: Stage, settings: Settings, given: RowValues, method: str, name: str) -> np.ndarray:
    """For each row, the rank of its value among the distinct ones. A value may be text, a vector or several fields."""
    numbers = np.zeros(stage.extent.length, np.int64)
    for field in row_values(stage, settings, given, method, name):
        for column in field.reshape(len(field), -1).T:
            try:
                distinct, ranks = np.unique(column, return_inverse=True)
            except TypeError as error:
                kinds = " and ".join(sorted({type(value).__name__ for value in column}))
                raise DataError(
                    f"{method}()'s {name} holds {kinds} values, which cannot be sorted.\n"
                    "    give all of them one type, and fill in any gaps"
                ) from error
            is_first = not numbers.any()
            numbers = (
                ranks if is_first else np.unique(numbers * len(distinct) + ranks, return_inverse=True)[1]
            )
    return numbers


def _computed(
    stage: Stage, settings: Settings, function: Callable[..., Element], method: str, label: str
) -> Block:
    """`function` of every element. Over host data it may be plain Python, as one that looks into a string is."""
    try:
        traced = UserFunction.add(function, method, stage, as_element, eager=settings.eager)
        results: Stage = Map(narrowed_for(traced, stage), traced)
    except TraceError:
        if not stage.traits.host_reason:
            raise
        how = checked_arguments(method, function, AUTOTUNE, False, None, None, "threads")
        results = host_mapped(stage, function, None, *how)
    found = []
    with jax.core.eval_context(), Progress(f"Reading {label}", stage.extent.length, "rows") as progress:
        for block in blocks(results, settings, run_key(0, 0)):
            found.append(block)
            progress.add(block_size(block))
    return join(found)
