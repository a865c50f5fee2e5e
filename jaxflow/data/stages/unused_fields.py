"""Leaving unread the lazy fields that a `map` neither uses nor passes on."""

import dataclasses

import jax

from jaxflow.core.lazy import LazyColumn
from jaxflow.data.functions.deferred import Reordering
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.protocol.stage import Stage, rebuilt, walk
from jaxflow.data.sources.columns import Columns


def narrowed_for(function: UserFunction, parent: Stage) -> Stage:
    """`parent`, with blanks in the fields that make no difference to `function`."""
    source = parent
    while _keeps_fields(source):
        source = source.inputs[0]
    is_lazy = isinstance(source, Columns) and any(
        isinstance(each, LazyColumn) for _, each in source.dependencies.columns
    )
    if not is_lazy or function.eager or parent.shapes.open:
        return parent
    unused = frozenset(range(len(jax.tree.leaves(parent.spec))))
    for spec in map(parent.variant_spec, parent.shapes.known):
        if not function.serves(spec):
            return parent
        program = function.program(spec)[0]
        unused = frozenset(leaf for leaf in unused if not program.used[leaf] and leaf not in program.sources)
    return _with_unused(parent, unused) if unused else parent


def with_all_fields(stage: Stage) -> Stage:
    """For `ignore_errors`, whose elements must not depend on which fields are used."""
    is_narrowed = any(isinstance(each, Columns) and each.unused for each in walk(stage))
    return _with_unused(stage, frozenset()) if is_narrowed else stage


def _with_unused(stage: Stage, unused: frozenset[int]) -> Stage:
    return rebuilt(
        stage, lambda each: dataclasses.replace(each, unused=unused) if isinstance(each, Columns) else each
    )


def _keeps_fields(stage: Stage) -> bool:
    return isinstance(stage, Reordering) or (
        stage.name == "window" and getattr(stage, "remainder", None) != "pad"
    )
