"""How a stage's elements lie in the blocks in which its sources store them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxflow.core.columns import Column
from jaxflow.core.lazy import LazyColumn, edges_of
from jaxflow.core.spec import spec_bytes
from jaxflow.data.protocol.stage import Stage, Unary

Positions = np.ndarray  # int64, distinct and ascending
StoredRows = list[tuple[LazyColumn, Positions]]


class StoredBlocks(NamedTuple):
    """A stage that moves its input's elements, but keeps neighbours together, gives this from `stored_blocks()`."""

    edges: Positions | None = None  # each block's first position, and then the length; None if there are none
    columns: tuple[LazyColumn, ...] = ()  # those that a reader loads ahead
    rows: Callable[[Positions], StoredRows] = lambda positions: []  # what is read of them, for these elements

    def through(
        self, count_before: Callable[[Positions], np.ndarray], made_from: Callable[[Positions], Positions]
    ) -> "StoredBlocks":
        """As a later stage sees them.

        `count_before` tells how many of that stage's elements begin before each of its input's positions, and
        `made_from` which of its input's elements go into some of its own.
        """
        edges = None if self.edges is None else np.unique(count_before(self.edges))
        return StoredBlocks(edges, self.columns, lambda positions: self.rows(made_from(positions)))


def stored_blocks(stage: Stage) -> StoredBlocks:
    if not (stage.traits.host_reason and stage.extent.indexable and stage.extent.length):
        return StoredBlocks()
    if hasattr(stage, "stored_blocks"):
        return stage.stored_blocks()
    if keeps_positions(stage):
        return stored_blocks(stage.inputs[0])
    return StoredBlocks() if stage.inputs else blocks_of([column for _, column in stage.dependencies.columns])


def keeps_positions(stage: Stage) -> bool:
    """Whether element i is made from the input's element i alone, as in a map."""
    kind = type(stage)
    return getattr(stage, "keeps_positions", kind.locate is Unary.locate and kind.advance is Unary.advance)


def blocks_of(columns: list[Column]) -> StoredBlocks:
    """Where columns are cut differently, the blocks are those of the one whose rows are largest."""
    lazy = tuple(column for column in columns if isinstance(column, LazyColumn) and column.loads_ahead)
    stored = sorted(
        (each for each in columns if each.blocks is not None), key=lambda each: -spec_bytes(each.spec)
    )
    edges = edges_of(stored[0].blocks) if stored else None  # type: ignore[arg-type]
    return StoredBlocks(edges, lazy, lambda rows: [(column, rows) for column in lazy])
