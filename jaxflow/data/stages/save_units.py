"""The units of work of a `save`: fixed ranges of source rows, each with the maps and filters that follow."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxflow.core.blocks import take_rows
from jaxflow.core.keys import run_key
from jaxflow.core.spec import spec_bytes
from jaxflow.data.options import Settings
from jaxflow.data.protocol.stage import Stage, Unary
from jaxflow.data.protocol.stored_blocks import stored_blocks
from jaxflow.data.readers.chunks import Chunk, chunk_size
from jaxflow.data.readers.host_chunks import HostChunking, chunks_from
from jaxflow.data.readers.workers import ThreadedEngine
from jaxflow.data.saved import states
from jaxflow.data.saved.shards.fields import Field
from jaxflow.data.saved.shards.folder import Folder, Marker, Markers, Plan
from jaxflow.data.saved.shards.writing import SHARD_BYTES, ShardWriter
from jaxflow.data.stages.flat_map import FlatMapping
from jaxflow.data.stages.ignore_errors import IgnoreErrors
from jaxflow.data.stages.lengths import Countable
from jaxflow.data.stages.slice import Slice

# Work is cut into this many units, unless they would be too quick to be worth a file, or too large for one.
_UNITS, _LEAST_BYTES, _MOST_BYTES = 64, 2**17, SHARD_BYTES // 2
_MOST_AT_ONCE = 2**16


def unit_edges(stage: Stage) -> list[int]:
    """Where each unit starts, and the last ends. A stream that cannot be cut has none, and is one unit."""
    source, *following = _row_by_row(stage)
    if not source.extent.cursor_is_index:
        return []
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


def unfinished_units(plan: Plan, markers: Markers) -> list[int]:
    return [unit for unit in range(max(len(plan.edges) - 1, 1)) if not _is_finished(markers.get(unit, []))]


def unit_stage(stage: Stage, edges: Sequence[int], unit: int) -> Stage:
    if len(edges) <= 2:
        return stage
    source, *following = _row_by_row(stage)
    part: Stage = Slice(source, range(edges[unit], edges[unit + 1]))
    for each in following:
        uncounted = {"table": None, "total": None} if isinstance(each, Countable) else {}
        part = dataclasses.replace(each, parent=part, **uncounted)  # type: ignore[type-var]
        if isinstance(each, FlatMapping):  # It would call its function again, and judge by another element.
            vars(part).update(inners=each.inners, _inner_spec=each._inner_spec)
    return part


def _row_by_row(stage: Stage) -> list[Stage]:
    """The last stage that can be read by index, if only stages that take each row on its own follow; then those."""
    is_row_by_row = (
        isinstance(stage, Unary)
        and (
            stage.dependencies.role in ("map", "host_map", "filter")
            or isinstance(stage, IgnoreErrors | FlatMapping)
        )
        and stage.randomness.depth == stage.parent.randomness.depth  # A key depends on the position.
    )
    return (
        [*_row_by_row(stage.inputs[0]), stage]
        if is_row_by_row and not stage.extent.cursor_is_index
        else [stage]
    )


def _least_rows(stage: Stage) -> int:
    return _LEAST_BYTES // max(stage.cost.element_bytes, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class UnitWriter:
    """All that a process needs to write any unit."""

    stage: Stage
    settings: Settings
    fields: tuple[Field, ...]
    folder: Folder
    plan: Plan

    label = "save()'s pipeline"

    def __call__(self, unit: int, finished: list[Marker]) -> list[Marker]:
        with contextlib.closing(ThreadedEngine(self.settings)) as engine:
            return self.write(engine, unit, finished, lambda rows: None)

    def write(
        self, engine: ThreadedEngine, unit: int, finished: list[Marker], note_rows: Callable[[int], None]
    ) -> list[Marker]:
        """Write a unit's shards from the `finished` ones on, and give the markers of all."""
        stage, markers = unit_stage(self.stage, self.plan.edges, unit), list(finished)
        start = (
            states.from_json(stage, markers[-1].state) if markers else states.Position(run_key(0, 0), None)
        )
        chunks = self._chunks(engine, stage, start)
        chunk, used = next(chunks, None), 0
        while chunk is not None:
            place = self.folder.shard_place(unit, len(markers))
            with place.write() as file:
                writer = ShardWriter(file, place.name, self.fields, self._most_rows(markers))
                while chunk is not None and not writer.is_full:
                    taken = writer.add(take_rows(chunk.payload, slice(used, None)))
                    note_rows(taken)
                    used += taken
                    if used == chunk.count and (chunk.last or not writer.is_full):
                        chunk, used = next(chunks, None), 0
                shard = writer.finish()
                self.folder.require_current(self.plan)
            state = None if chunk is None else states.to_json(stage, chunk.position(used))
            markers.append(Marker(unit, len(markers), shard, writer.shapes, state))
            self.folder.mark(self.plan, markers[-1])
            if chunk is not None and used == chunk.count:
                chunk, used = next(chunks, None), 0
        if not _is_finished(markers):
            markers.append(Marker(unit, len(markers), None, [], None))
            self.folder.mark(self.plan, markers[-1])
        return markers

    def _chunks(self, engine: ThreadedEngine, stage: Stage, start: states.Position) -> Iterator[Chunk]:
        settings, cost = self.settings, lambda: self.stage.cost
        size = (
            1
            if settings.eager
            else chunk_size(stage, settings.chunk_bytes, cost().element_bytes, _MOST_AT_ONCE)
        )
        for chunk in chunks_from(
            stage, engine, start, HostChunking(stage.fetch_block, lambda x: x, cost, size)
        ):
            if chunk.count:
                yield chunk
            if chunk.error is not None:
                raise chunk.error

    def _most_rows(self, markers: list[Marker]) -> float:
        """A stream's shards start small, so that little is lost to a kill, and grow, so that there are few."""
        written = sum(sum(each.shard.blocks) for each in markers if each.shard)
        return math.inf if self.plan.edges else max(64, _least_rows(self.stage), written // 4)


def _is_finished(markers: Sequence[Marker]) -> bool:
    return bool(markers) and markers[-1].state is None
