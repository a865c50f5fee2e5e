"""The units of work of a `save`: fixed ranges of its source, each with the maps and filters that follow."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxflow.core.spec import spec_bytes
from jaxflow.data.protocol.stage import Stage, Unary, rebuilt, walk
from jaxflow.data.protocol.stored_blocks import stored_blocks
from jaxflow.data.saved.shards.writing import SHARD_BYTES
from jaxflow.data.sources.unindexed import Unindexed, with_indexes
from jaxflow.data.stages.flat_map import FlatMapping, PythonFlatMap
from jaxflow.data.stages.ignore_errors import IgnoreErrors
from jaxflow.data.stages.lengths import Countable, planned
from jaxflow.data.stages.slice import Slice

# Work is cut into this many units, unless they would be too quick to be worth a file, or too large for one.
_UNITS, _MOST_BYTES = 64, SHARD_BYTES // 2
_LEAST_BYTES, _LEAST_COPIED_BYTES = 2**17, 2**24  # of elements that are computed, and that are only copied
# So many files can be divided as they are. Fewer are first indexed, and then divided by rows.
_ENOUGH_FILES = 16
_ROLES = ("map", "host_map", "filter")


class Units(NamedTuple):
    """They follow from the pipeline alone, so the shards are the same whoever writes them."""

    stage: Stage
    edges: list[int]  # where each starts, and the last ends. A stream has none, and is one unit.

    @classmethod
    def of(cls, stage: Stage) -> "Units":
        stage = planned(stage)
        source = _row_by_row(stage)[0]
        if isinstance(source, Unindexed) and len(source.files.sizes) >= _ENOUGH_FILES:
            return cls(stage, _file_edges(source.files.sizes))
        if _row_by_row(rebuilt(stage, _as_if_indexed))[0].extent.cursor_is_index:
            stage = with_indexes(stage)
            return cls(stage, _row_edges(stage))
        return cls(stage, [])

    @property
    def numbers(self) -> range:
        return range(max(len(self.edges) - 1, 1))

    @property
    def counted_in(self) -> str:
        return "files" if self.edges and isinstance(_row_by_row(self.stage)[0], Unindexed) else "rows"

    def stage_of(self, unit: int) -> Stage:
        if len(self.numbers) == 1:
            return self.stage
        (source, *following), (start, stop) = _row_by_row(self.stage), self.edges[unit : unit + 2]
        part: Stage = (
            Unindexed(source.files.part(start, stop))
            if isinstance(source, Unindexed)
            else Slice(source, range(start, stop))
        )
        for each in following:
            uncounted = {"table": None, "total": None} if isinstance(each, Countable) else {}
            part = dataclasses.replace(each, parent=part, **uncounted)  # type: ignore[type-var]
            if isinstance(each, PythonFlatMap):  # It would call its function to learn its spec again.
                vars(part).update(inners=each.inners, _inner_spec=each._inner_spec)
        return part

    def shard_rows(self, written: int) -> float:
        """A stream's shards start small, so that little is lost to a kill, and grow, so that there are few."""
        return np.inf if self.edges else max(64, _least_rows(self.stage), written // 4)


def _row_by_row(stage: Stage) -> list[Stage]:
    """The stages at the end that cannot be read by index but take each row on its own, after the one they read."""
    if stage.extent.cursor_is_index or not isinstance(stage, Unary):
        return [stage]
    is_row_by_row = isinstance(stage, IgnoreErrors | FlatMapping) or stage.dependencies.role in _ROLES
    draws = stage.randomness.depth > stage.parent.randomness.depth  # A key depends on the position.
    return [*_row_by_row(stage.parent), stage] if is_row_by_row and not draws else [stage]


def _as_if_indexed(stage: Stage) -> Stage:
    return dataclasses.replace(stage, supposed_length=2**20) if isinstance(stage, Unindexed) else stage


def _row_edges(stage: Stage) -> list[int]:
    source, *following = _row_by_row(stage)
    rows, expands = source.extent.length, any(isinstance(each, FlatMapping) for each in following)
    most = _MOST_BYTES // max(spec_bytes(source.spec), spec_bytes(stage.spec), 1)
    size = max(min(max(-(-rows // _UNITS), 1 if expands else _least_rows(stage)), most), 1)
    edges = np.arange(size, rows, size)
    if (stored := stored_blocks(source).edges) is not None:
        # A block of the source that two units share would be read twice.
        after = np.searchsorted(stored, edges)
        low, high = stored[after - 1], stored[after]
        nearest = np.where(edges - low < high - edges, low, high)
        edges = np.where(abs(nearest - edges) <= size, nearest, edges)
    return [0, *sorted(set(edges.tolist()) - {0, rows}), rows]


def _file_edges(sizes: Sequence[int]) -> list[int]:
    starts = np.cumsum([0, *sizes])
    units = starts[:-1] // max(min(-(-starts[-1] // _UNITS), _MOST_BYTES), 1)
    return [0, *(np.flatnonzero(np.diff(units)) + 1).tolist(), len(sizes)]


def _least_rows(stage: Stage) -> int:
    is_computed = stage.traits.computed or any(each.traits.inspects for each in walk(stage))
    return (_LEAST_BYTES if is_computed else _LEAST_COPIED_BYTES) // max(stage.cost.element_bytes, 1)
