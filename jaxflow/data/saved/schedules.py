"""Whether a saved position still holds after the weights of a `mix` were changed.

It does if the two schedules agree on every period that the run has begun.
"""

import zlib
from collections.abc import Iterator

import jax
import numpy as np

from jaxflow.core.aliases import Cursor, Json
from jaxflow.core.shares import Schedule
from jaxflow.data.protocol.cursor import Lookahead, MixedRows
from jaxflow.data.protocol.stage import Stage, walk


def mixture_label(stage: Stage) -> np.uint32:
    """What marks a mixture's place in a cursor, whatever its weights."""
    return np.uint32(zlib.crc32("\n".join(each.describe() for each in walk(stage)).encode()))


def recorded(stage: Stage) -> list[Json]:
    return [[list(each.firsts), list(map(list, each.weights))] for _, each in _mixtures(stage)]


def changed(stage: Stage, saved: list[Json]) -> dict[Stage, int]:
    """The mixtures whose weights are not the `recorded` ones, each with the first row that may differ."""
    olds = [Schedule(tuple(firsts), tuple(map(tuple, weights))) for firsts, weights in saved]
    pairs = zip(_mixtures(stage), olds, strict=False)
    return {mixture: int(new.agrees_until(old)) for (mixture, new), old in pairs if new != old}


def passed(stage: Stage, changes: dict[Stage, int], cursor: Cursor) -> str | None:
    """A sentence on a change that `cursor`, with all that it has read ahead, has gone past."""
    repeated = {each for above in walk(stage) if above.name == "repeat" for each in walk(above)}
    for mixture, row in changes.items():
        marks = [each for each in _nodes(cursor, MixedRows) if each.mixture == mixture_label(mixture)]
        given = max((int(each.count[0]) << 32 | int(each.count[1]) for each in marks), default=None)
        if given is None or mixture in repeated:
            return f"{sentence(mixture, row)}, and it is not read just once and in order"
        if given > row:
            return f"{sentence(mixture, row)}, and the run has reached row {given}"
    return None


def sentence(mixture: Stage, row: int) -> str:
    return f"the weights of {mixture.describe()} differ in the period that begins at row {row}"


def is_inside_a_block(cursor: Cursor) -> bool:
    """Whether a mixture was read ahead of `cursor`, for a block that is partly used."""
    return any(
        (each.used and _nodes(each.state, MixedRows)) or is_inside_a_block(each.state)
        for each in _nodes(cursor, Lookahead)
    )


def _nodes(cursor: Cursor, kind: type) -> list[Cursor]:
    leaves = jax.tree.leaves(cursor, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in leaves if isinstance(node, kind)]


def _mixtures(stage: Stage) -> Iterator[tuple[Stage, Schedule]]:
    return ((each, schedule) for each in walk(stage) if (schedule := each.dependencies.schedule))
