"""Reading a pass several elements at a time, ahead of whoever consumes them."""

import collections
import functools
import itertools
import queue
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxflow.core.blocks import join, take_rows
from jaxflow.core.engine import Engine
from jaxflow.core.errors import Error
from jaxflow.core.keys import Key
from jaxflow.data.functions.traced import weakly
from jaxflow.data.options import AUTOTUNE, Settings
from jaxflow.data.protocol.buffered import read_first
from jaxflow.data.protocol.cursor import faults_in, raise_fault
from jaxflow.data.protocol.shapes import slice_runs
from jaxflow.data.protocol.stage import INFINITE, Stage, discard
from jaxflow.data.readers.workers import ThreadedEngine
from jaxflow.data.saved.states import Position, like

# Reading that keeps this pace, give or take the slack, gains less from a thread than handing over the GIL costs.
_QUICK_ELEMENT_SECONDS, _QUICK_BYTE_SECONDS, _SLACK_SECONDS = 2e-5, 2e-9, 1e-2
_QUICK_CHUNK_SECONDS = 5e-4
# A chunk holds its first element back until its last has come. So chunks of a generator, which may wait for
# its records, are only this share of what it has given since it last took this long.
_HELD_BACK_SHARE, _LONG_WAIT_SECONDS = 16, 0.05


@dataclass
class Chunk:
    """`count` elements from `start` on. After the `last` chunk the pass ends, by raising `error` if there is one."""

    start: Position
    end: Position
    count: int
    payload: Any
    last: bool
    runs: Any = None
    error: Exception | None = None

    def position(self, offset: int) -> Position:
        """Where a reader stands that has used `offset` of these elements."""
        if offset == self.count and self.error is None:
            return self.end
        return Position(self.start.key, self.start.cursor, offset, self.start.before)


def chunk_size(stage: Stage, budget: int, element_bytes: int, most: int) -> int:
    return max(min(budget // max(element_bytes, 1), most, most if stage.bound is None else stage.bound), 1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _start(structure: Any, engine: Engine, leaves: Any, key: Key) -> Any:
    return structure.unflatten(leaves).start(engine, key)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _pull(
    structure: Any, engine: Engine, size: int, deliver: Any, leaves: Any, key: Key, cursor: Any, want: Any
) -> Any:
    stage = structure.unflatten(leaves)
    cursor, addresses, count = stage.pull(engine, key, cursor, want, size)
    forms = None if stage.forms.single else jax.vmap(stage.form_of)(addresses)
    return cursor, deliver(stage, addresses), (count, forms)


class DeviceChunks:
    """Chunks whose payload is `deliver(stage, addresses)`, compiled together with the pull."""

    def __init__(
        self, stage: Stage, settings: Settings, size: int, deliver: Callable[[Stage, Any], Any]
    ) -> None:
        self.stage, self.size, self._deliver = stage, size, deliver
        self._engine = Engine(settings.max_rejections)
        self.leaves, self.structure = jax.tree.flatten(weakly(stage))
        self._ahead = 0 if settings.prefetch == 0 else 1
        self._queue: collections.deque[Any] = collections.deque()
        self.skipped: list[str] = []

    def seek(self, at: Position) -> None:
        """Go to `at`, whose cursor is None at the start of a pass."""
        key = jax.device_put(at.key)
        if self.stage.counted:
            cursor = np.int32(at.before)
        elif at.cursor is None:
            cursor = _start(self.structure, self._engine, self.leaves, key)
        else:
            cursor = like(_start.eval_shape(self.structure, self._engine, self.leaves, key), at.cursor)
        cursor, self._want = jax.device_put((cursor, np.int32(self.size)))
        for done in range(0, at.skip, self.size):
            cursor = self._dispatch(key, cursor, jax.device_put(np.int32(min(self.size, at.skip - done))))[0]
        self.at = self._next = Position(key, cursor, 0, at.before + at.skip)
        self._foreseen = not faults_in(cursor) and self.stage.runs(0) is not None
        self._queue.clear()

    def _dispatch(self, key: Key, cursor: Any, want: Any) -> Any:
        return _pull(self.structure, self._engine, self.size, self._deliver, self.leaves, key, cursor, want)

    def next(self) -> Chunk:
        length = self.stage.length
        while not self._queue or (len(self._queue) <= self._ahead and not 0 <= length <= self._next.before):
            start = self._next
            cursor, payload, facts = self._dispatch(start.key, start.cursor, self._want)
            self._next = Position(start.key, cursor, 0, start.before + self.size)
            self._queue.append((start, cursor, payload, facts))
        start, cursor, payload, facts = self._queue.popleft()
        runs = self._foresee(start.before) if self._foreseen else self._observe(*jax.device_get(facts))
        count = sum(size for _, size in runs)
        end = Position(start.key, cursor, 0, start.before + count)
        chunk = Chunk(start, end, count, payload, count < self.size or end.before == length, runs)
        if count < self.size:
            chunk.error = _fault(cursor, self._engine)
        return chunk

    def _foresee(self, before: int) -> list[tuple[int, int]]:
        """The chunk's runs of forms, without waiting for the device."""
        if self.stage.length == INFINITE:
            return [(self.stage.forms.known[0], self.size)]
        return slice_runs(self.stage.runs() or (), range(before, before + self.size))

    def _observe(self, count: Any, forms: Any) -> list[tuple[int, int]]:
        if forms is None:
            return [(self.stage.forms.known[0], int(count))] if count else []
        return [(form, len(list(group))) for form, group in itertools.groupby(forms[:count].tolist())]

    def close(self) -> None:
        self._queue.clear()


def _fault(cursor: Any, engine: Engine) -> Error | None:
    try:
        raise_fault(faults_in(cursor), engine.max_rejections)
    except Error as error:
        return error
    return None


class HostChunks:
    """Chunks whose payload is `deliver(block)`, read on a background thread.

    Chunks start at `first` elements and grow, so that a peek reads little. If they have to grow,
    the thread starts after the first or, under AUTOTUNE, once reading proves slow.
    """

    def __init__(
        self, stage: Stage, settings: Settings, size: int, first: int, deliver: Callable[[Any], Any]
    ) -> None:
        self.stage, self.size, self._first, self._deliver = stage, size, first, deliver
        self._settings = settings
        if settings.eager or settings.prefetch == 0:
            self._ahead = 0
        elif settings.prefetch == AUTOTUNE:
            self._ahead = min(max(settings.memory_budget // max(size * stage.footprint, 1) - 1, 1), 3)
        else:
            self._ahead = -(-settings.prefetch // size)
        if settings.prefetch == 0 and stage.waits:
            self.size = self._first = 1
        self._ready: _ReadAhead | None = None
        self._engine = ThreadedEngine(settings.max_rejections)

    @property
    def skipped(self) -> list[str]:
        return self._engine.skipped

    def seek(self, at: Position) -> None:
        """Go to `at`, whose cursor is None at the start of a pass."""
        self.close()
        engine = self._engine = ThreadedEngine(self._settings.max_rejections)
        high, low = jax.device_get(at.key)
        key = np.uint32(high), np.uint32(low)
        cursor = self.stage.start(engine, key) if at.cursor is None else at.cursor
        if at.skip:
            cursor = discard(self.stage, engine, key, cursor, at.skip)
        self.at = Position(
            key, engine.integer(cursor) if self.stage.counted else cursor, 0, at.before + at.skip
        )
        self._producer = _Producer(self.stage, engine, self.at, self._first, self.size, self._deliver)
        self._threaded, self._slack = self._first == self.size, _SLACK_SECONDS

    def next(self) -> Chunk:
        if not self._ahead:
            chunk = self._producer()
        elif self._threaded:
            self._ready = self._ready or _ReadAhead(self._producer, self._ahead)
            chunk = self._ready.next()
        else:
            pace = _QUICK_ELEMENT_SECONDS + _QUICK_BYTE_SECONDS * self.stage.footprint
            due = time.perf_counter() + pace * self._producer.size + _QUICK_CHUNK_SECONDS
            chunk = self._producer()
            self._slack = min(self._slack + due - time.perf_counter(), _SLACK_SECONDS)
            self._threaded = self._settings.prefetch != AUTOTUNE or self._slack < 0
        return chunk

    def close(self) -> None:
        self._engine.close()
        self._ready = None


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


@dataclass
class _Producer:
    """Makes one chunk at each call. It does not refer to the reader, which can so be collected and closed."""

    stage: Stage
    engine: ThreadedEngine
    at: Position
    size: int
    most: int
    deliver: Callable[[Any], Any]
    ended: bool = False
    prompt: int = 0  # elements given without a long wait

    def __post_init__(self) -> None:
        self.paced = self.stage.waits and self.size < self.most

    def __call__(self) -> Chunk:
        start, size = self.at, self.size
        chunk = Chunk(start, start, 0, None, True)
        try:
            with self.engine.as_caller():
                cursor, addresses, count = self.stage.pull(self.engine, start.key, start.cursor, size, size)
                block, good, chunk.error = self._read(addresses, int(count))
                chunk.payload, chunk.count = self.deliver(block) if good else None, good
        except Exception as error:
            chunk.error = error
        else:
            chunk.end = Position(start.key, cursor, 0, start.before + int(count))
            chunk.error = chunk.error or (_fault(cursor, self.engine) if count < size else None)
            chunk.last = count < size or chunk.error is not None
        self.at, self.size, self.ended = chunk.end, min(size * 4, self.most), chunk.last
        if self.paced:
            self.prompt = self.prompt // 4 if self.engine.waited > _LONG_WAIT_SECONDS else self.prompt + size
            self.size, self.engine.waited = min(max(self.prompt // _HELD_BACK_SHARE, 1), self.most), 0.0
        return chunk

    def _read(self, addresses: Any, count: int) -> tuple[Any, int, Exception | None]:
        """The block of the elements before the first that fails, their number, and its error."""
        try:
            return read_first(self.stage, self.engine, addresses, count) if count else None, count, None
        except Error as error:
            failure = error
        blocks = []
        for row in range(count - 1):
            try:
                blocks.append(self.stage.read(self.engine, take_rows(addresses, slice(row, row + 1))))
            except Error as error:
                failure = error
                break
        return join(blocks) if blocks else None, len(blocks), failure
