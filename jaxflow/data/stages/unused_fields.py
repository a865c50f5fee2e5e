"""Leaving unread the fields that a traced function neither uses nor passes on."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax

from jaxflow.data.functions.deferred import Reordering
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.protocol.stage import Combining, Stage, walk
from jaxflow.data.protocol.unused import Leaves
from jaxflow.data.stages.concatenate import Choice
from jaxflow.data.stages.enumerate import Enumerate
from jaxflow.data.stages.zip import Zip


def narrowed_for(function: UserFunction, parent: Stage) -> Stage:
    """`parent`, with blanks in the fields that make no difference to `function`."""
    return without(parent, unused_inputs(function, parent))


def for_counting(stage: Stage) -> Stage:
    """`stage`, with blanks in all the fields that make no difference to the number of its elements."""
    return without(stage, frozenset(range(_leaf_count(stage)))) if _can_skip(stage) else stage


def unused_inputs(function: UserFunction, parent: Stage, unused_outputs: Leaves = frozenset()) -> Leaves:
    """The leaves of `parent`'s elements that only these leaves of the function's result depend on, if any."""
    if not _can_skip(parent) or function.eager or parent.shapes.open or parent.shapes.guessed:
        return frozenset()
    unused = frozenset(range(_leaf_count(parent)))
    for spec in map(parent.variant_spec, parent.shapes.known):
        if not function.serves(spec):
            return frozenset()
        unused -= function.program(spec)[0].needed_inputs(unused_outputs)
    return unused


def without(stage: Stage, leaves: Leaves) -> Stage:
    """`stage`, free to give blanks in these leaves. It is the same object if that saves nothing."""
    if not leaves:
        return stage
    if hasattr(stage, "without"):
        return stage.without(leaves)
    return with_inputs(stage, [*map(without, stage.inputs, _in_each_input(stage, leaves))])


def with_inputs(stage: Stage, inputs: Sequence[Stage], **fields: object) -> Stage:
    """`stage` on these inputs and with these fields, or `stage` itself if the inputs are its own."""
    if tuple(inputs) == stage.inputs:
        return stage
    fields |= {"parts": tuple(inputs)} if isinstance(stage, Combining) else {"parent": inputs[0]}
    return dataclasses.replace(stage, **fields)  # type: ignore[type-var]


def _in_each_input(stage: Stage, leaves: Leaves) -> list[Leaves]:
    """Where these leaves come from, in a stage that passes its inputs' on."""
    if isinstance(stage, Reordering | Choice) or stage.name in ("take", "hold"):
        return [leaves] * len(stage.inputs)
    if isinstance(stage, Zip | Enumerate):
        edges = itertools.accumulate(
            map(_leaf_count, stage.inputs), initial=int(isinstance(stage, Enumerate))
        )
        return [
            frozenset(leaf - start for leaf in leaves if start <= leaf < stop)
            for start, stop in itertools.pairwise(edges)
        ]
    if stage.name == "window" and getattr(stage, "remainder", None) != "pad":
        if any(isinstance(each, Choice) for each in walk(stage)):
            # A blank of varying size is empty, and would not stack with another input's real rows.
            specs = jax.tree.leaves(stage.inputs[0].spec)
            return [frozenset(leaf for leaf in leaves if None not in specs[leaf].shape)]
        return [leaves]
    return [frozenset()] * len(stage.inputs)


def _can_skip(stage: Stage) -> bool:
    return any(getattr(each, "can_skip_fields", False) for each in walk(stage))


def _leaf_count(stage: Stage) -> int:
    return len(jax.tree.leaves(stage.spec))
