"""Reading the units of a `save`, and writing each as shards."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

from jaxflow.core.blocks import take_rows
from jaxflow.core.keys import run_key
from jaxflow.data.options import Settings
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.readers.chunks import Chunk, chunk_size
from jaxflow.data.readers.host_chunks import HostChunking, chunks_from
from jaxflow.data.readers.workers import ThreadedEngine
from jaxflow.data.saved import states
from jaxflow.data.saved.shards.fields import Field
from jaxflow.data.saved.shards.folder import Folder, Marker, Plan
from jaxflow.data.saved.shards.writing import ShardWriter
from jaxflow.data.stages.save_units import Units

_MOST_AT_ONCE = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """All that a process needs to write any unit. A worker calls it."""

    units: Units
    settings: Settings
    fields: tuple[Field, ...]
    folder: Folder
    plan: Plan

    label = "save()'s pipeline"

    def __call__(self, unit: int, finished: list[Marker]) -> list[Marker]:
        markers = list(finished)
        with UnitWriter(self) as writer:
            writer.write(unit, markers, lambda rows: None)
        return markers


class UnitWriter:
    """Writes one unit after another. A shard is synced or uploaded while the next is being computed."""

    def __init__(self, job: Job) -> None:
        self._job, self.engine = job, ThreadedEngine(job.settings)
        self._closing: Future[None] | None = None

    def __enter__(self) -> "UnitWriter":
        return self

    def __exit__(self, failure: type | None, *details: object) -> None:
        with contextlib.closing(self.engine):
            if failure is None:
                self._wait()
            elif self._closing is not None:
                wait([self._closing])

    def write(self, unit: int, markers: list[Marker], note_rows: Callable[[int], None]) -> None:
        """Carry on from a unit's finished shards. The markers of the others have joined them once this exits."""
        job, stage = self._job, self._job.units.stage_of(unit)
        number, written = len(markers), sum(sum(each.shard.blocks) for each in markers if each.shard)
        start = (
            states.from_json(stage, markers[-1].state) if markers else states.Position(run_key(0, 0), None)
        )
        chunks = self._chunks(stage, start)
        chunk, used = None, 0
        while True:
            if chunk is None or used == chunk.count:
                chunk, used = next(chunks, None), 0
            if chunk is None:
                self._wait()
                return self._mark(Marker(unit, number, None, [], None), markers)
            place = job.folder.shard_place(unit, number)
            with contextlib.ExitStack() as opened:
                file = opened.enter_context(place.write())
                shard = ShardWriter(file, place.name, job.fields, job.units.shard_rows(written))
                while chunk is not None and not shard.is_full:
                    note_rows(taken := shard.add(take_rows(chunk.payload, slice(used, None))))
                    used += taken
                    if used == chunk.count and (chunk.last or not shard.is_full):
                        chunk, used = next(chunks, None), 0
                state = None if chunk is None else states.to_json(stage, chunk.position(used))
                marker = Marker(unit, number, None, shard.shapes, state)
                self._wait()
                close = functools.partial(self._close, opened.pop_all(), shard, marker, markers)
                self._closing = self.engine.workers.submit(close)
            if state is None:
                return None
            number, written = number + 1, written + shard.rows

    def _chunks(self, stage: Stage, start: states.Position) -> Iterator[Chunk]:
        settings, cost = self._job.settings, self._job.units.stage.cost
        size = (
            1
            if settings.eager
            else chunk_size(stage, settings.chunk_bytes, cost.element_bytes, _MOST_AT_ONCE)
        )
        chunking = HostChunking(stage.fetch_block, lambda block: block, lambda: cost, size)
        for chunk in chunks_from(stage, self.engine, start, chunking):
            if chunk.count:
                yield chunk
            if chunk.error is not None:
                raise chunk.error

    def _close(
        self, opened: contextlib.ExitStack, shard: ShardWriter, marker: Marker, markers: list[Marker]
    ) -> None:
        with opened:
            marker = dataclasses.replace(marker, shard=shard.finish())
            self._job.folder.require_current(self._job.plan)
        self._mark(marker, markers)

    def _mark(self, marker: Marker, markers: list[Marker]) -> None:
        self._job.folder.mark(self._job.plan, marker)
        markers.append(marker)

    def _wait(self) -> None:
        if self._closing is not None:
            self._closing.result()
