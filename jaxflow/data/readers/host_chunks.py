"""Chunks that Python pulls and fetches, on a background thread where that helps."""

import functools
import queue
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np

from jaxflow.core.aliases import Address, Block
from jaxflow.core.blocks import block_bytes, block_size, join
from jaxflow.core.engine import HostEngine
from jaxflow.core.errors import Error
from jaxflow.data.options import AUTOTUNE, Settings
from jaxflow.data.protocol.cursor import fault_error
from jaxflow.data.protocol.pulling import discard, fetch_apart
from jaxflow.data.protocol.stage import Stage, first_cursor, pull
from jaxflow.data.protocol.traits import Cost
from jaxflow.data.readers.chunks import Chunk, Payload
from jaxflow.data.readers.workers import ThreadedEngine
from jaxflow.data.saved.states import Position

# Reading that keeps this pace, give or take the slack, gains less from a thread than handing over the GIL costs.
_QUICK_CHUNK_SECONDS, _QUICK_ELEMENT_SECONDS, _QUICK_BYTE_SECONDS, _SLACK_SECONDS = 5e-4, 2e-5, 2e-9, 1e-2
# A chunk holds its first element back until its last has come. So chunks of a generator, which may wait for
# its records, are only this share of what it has given since it last took this long.
_HELD_BACK_SHARE, _LONG_WAIT_SECONDS = 16, 0.05
# Chunks of Python's records are short, in case each is slow. Where a chunk proves brief, they grow to this many.
_BRIEF_SECONDS, _BRIEF_ROWS = 0.02, 1024


@dataclass(frozen=True)
class HostChunking:
    """How a reader wants a pass cut."""

    fetch_block: Callable[[HostEngine, Address], Block]
    deliver: Callable[[Block], Payload]
    cost: Callable[[], Cost]  # not asked in eager mode, where that would call the user's function
    most: int
    # "gradual" chunks grow from one element, so that a peek reads little. "measured" ones are as large as the
    # budget allows. "fixed" ones are cut alike in every process.
    sizes: Literal["gradual", "measured", "fixed"] = "measured"


class HostChunks:
    def __init__(self, stage: Stage, settings: Settings, chunking: HostChunking) -> None:
        self.stage, self._settings, self._chunking = stage, settings, chunking
        self._engine = ThreadedEngine(settings)

    @property
    def skipped(self) -> int:
        return self._engine.skipped

    def seek(self, at: Position) -> None:
        self.close()
        # Kept with the stage, so that each epoch need not find out anew how many threads pay.
        tuners = vars(self.stage).setdefault("_tuners", {})
        engine = self._engine = ThreadedEngine(self._settings, tuners)
        self.at = _reached(self.stage, engine, at)
        self._producer = _Producer(self.stage, engine, self.at, self._chunking)
        self._ready: _ReadAhead | None = None
        self._slack = _SLACK_SECONDS
        self._reached, self._interrupted = self.at, False

    def next(self) -> Chunk:
        if self._interrupted:
            self.seek(self._reached)
        try:
            chunk = self._next()
        except KeyboardInterrupt:
            # A notebook keeps the traceback, and with it this reader. Its workers should not live on for that.
            if self._engine.has_pools:
                self.close()
                self._interrupted = True
            raise
        self._reached = chunk.end
        return chunk

    def _next(self) -> Chunk:
        settings, producer = self._settings, self._producer
        if settings.eager or settings.prefetch == 0:
            return producer()
        if self._ready or self._slack < 0:
            return self._read_ahead().next()
        pace = _QUICK_ELEMENT_SECONDS + _QUICK_BYTE_SECONDS * self._chunking.cost().element_bytes
        due = time.perf_counter() + _QUICK_CHUNK_SECONDS + pace * producer.size
        chunk = producer()
        self._slack = min(self._slack + due - time.perf_counter(), _SLACK_SECONDS)
        if self._chunking.sizes != "gradual" and not chunk.last:
            self._read_ahead()
        elif settings.prefetch != AUTOTUNE:
            self._slack = -1
        return chunk

    def _read_ahead(self) -> "_ReadAhead":
        if self._ready is None:
            settings, rows = self._settings, self._producer.fitting
            if settings.prefetch == AUTOTUNE:
                chunks = settings.memory_budget // max(rows * self._producer.element_bytes, 1)
                depth = min(max(chunks // 4, 1), 3)
            else:
                depth = -(-settings.prefetch // rows)
            self._ready = _ReadAhead(self._producer, depth)
        return self._ready

    def close(self) -> None:
        self._engine.close()
        self._ready = None


def chunks_from(
    stage: Stage, engine: ThreadedEngine, at: Position, chunking: HostChunking
) -> Iterator[Chunk]:
    """The rest of a pass, on this thread, with an engine whose workers and blocks outlast it."""
    with engine.as_caller():
        producer = _Producer(stage, engine, _reached(stage, engine, at), chunking)
    while not producer.ended:
        yield producer()


def _reached(stage: Stage, engine: HostEngine, at: Position) -> Position:
    """The same position, with a cursor and nothing to skip."""
    high, low = jax.device_get(at.key)
    key = np.uint32(high), np.uint32(low)
    cursor = first_cursor(stage, engine, key) if at.cursor is None else at.cursor
    cursor = engine.integer(cursor) if stage.extent.cursor_is_index else cursor
    return Position(key, discard(stage, engine, key, cursor, at.skip), 0, at.before + at.skip, True)


class _ReadAhead:
    """Runs a producer on one of its engine's threads, up to `depth` chunks past the one in use."""

    def __init__(self, producer: "_Producer", depth: int) -> None:
        self._chunks: queue.SimpleQueue[Chunk | BaseException] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(depth):
            self._room.put(True)
        producer.engine.workers.submit(functools.partial(self._run, producer))
        producer.engine.workers.on_close(self.close)

    def _run(self, producer: "_Producer") -> None:
        try:
            while not producer.ended and self._room.get() and not producer.engine.workers.closed:
                self._chunks.put(producer())
        except BaseException as error:  # such as a generator's sys.exit()
            self._chunks.put(error)

    def next(self) -> Chunk:
        self._room.put(True)
        if isinstance(chunk := self._chunks.get(), BaseException):
            self._chunks.put(chunk)
            raise chunk
        return chunk

    def close(self) -> None:
        self._room.put(False)
        self._chunks.put(InterruptedError("The reader was closed."))


class _Producer:
    """Makes one chunk at each call. It does not refer to the reader, which can so be collected and closed."""

    def __init__(self, stage: Stage, engine: ThreadedEngine, at: Position, chunking: HostChunking) -> None:
        self.stage, self.engine, self.at, self.chunking = stage, engine, at, chunking
        self.most = self.fitting = 1 if engine.on_demand and stage.traits.waits else chunking.most
        unsure = self.most > 1 and chunking.sizes == "measured" and chunking.cost().is_guess
        self.size = 1 if unsure or chunking.sizes == "gradual" else self.most
        self.element_bytes, self.ended = 0, False
        self._prompt = 0  # elements given without a long wait

    def __call__(self) -> Chunk:
        start, size, engine, began = self.at, self.size, self.engine, time.perf_counter()
        chunk = Chunk(start, start, 0, None, True)
        engine.waited, engine.largest_block = 0.0, 0
        try:
            with engine.as_caller():
                cursor, addresses, count = pull(self.stage, engine, start.key, start.cursor, size, size)
                block, chunk.error = self._fetch(addresses, int(count))
                if block is not None:
                    chunk.payload, chunk.count = self.chunking.deliver(block), block_size(block)
                    engine.note_bytes(block_bytes(block))
        except Exception as error:
            chunk.error = error
        else:
            chunk.end = Position(start.key, cursor, 0, start.before + int(count), True)
            chunk.error = chunk.error or (
                fault_error(cursor, engine.max_rejections) if count < size else None
            )
            chunk.last = count < size or chunk.error is not None
        is_brief = 1 < size == self.most < _BRIEF_ROWS and time.perf_counter() - began < _BRIEF_SECONDS
        if is_brief and self.chunking.sizes == "gradual" and self.chunking.cost().is_guess:
            self.most = _BRIEF_ROWS
        self.at, self.size, self.ended = chunk.end, self._next_size(), chunk.last
        return chunk

    def _fetch(self, addresses: Address, count: int) -> tuple[Block | None, Error | None]:
        """The elements before the first that fails, and its error."""
        blocks, error = [], None
        for part in fetch_apart(functools.partial(self.chunking.fetch_block, self.engine), addresses, count):
            if isinstance(part, Error):
                error = part
                break
            blocks.append(part)
        return join(blocks) if blocks else None, error

    def _next_size(self) -> int:
        self.element_bytes = self.engine.largest_block // self.size
        if self.chunking.sizes != "fixed":
            self.fitting = min(
                self.most, self.engine.rows_within_budget(self.size, self.engine.largest_block)
            )
        if self.chunking.sizes != "gradual":
            return self.fitting
        if not self.stage.traits.waits:
            return min(4 * self.size, self.fitting)
        self._prompt = (
            self._prompt // 4 if self.engine.waited > _LONG_WAIT_SECONDS else self._prompt + self.size
        )
        return min(max(self._prompt // _HELD_BACK_SHARE, 1), self.fitting)
