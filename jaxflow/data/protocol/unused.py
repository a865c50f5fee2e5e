"""Fields that no later stage looks at, in which a stage may give blanks and so save reading them.

Such a stage has `can_skip_fields`, a field `unused`, and a method `without(leaves)` that sets it or, if
nothing would be saved, returns the stage itself. One that applies a function has `without` to pass the news on.
"""

import dataclasses

from jaxflow.core.engine import HostEngine
from jaxflow.data.protocol.stage import Stage, rebuilt

Leaves = frozenset[int]  # places among the leaves of a stage's spec


def left_blank(unused: Leaves, engine: HostEngine) -> Leaves:
    """The few elements by which a checkpoint or a cache knows its data are always read whole."""
    return frozenset() if engine.peeks else unused


def with_all_fields(stage: Stage) -> Stage:
    """For `ignore_errors`, whose elements must not depend on which fields are used, and for eager functions."""

    def whole(each: Stage) -> Stage:
        is_narrowed = getattr(each, "unused", None)
        return dataclasses.replace(each, unused=frozenset()) if is_narrowed else each  # type: ignore[type-var]

    return rebuilt(stage, whole)
