"""Reading a pass several elements at a time: what a chunk is, and chunks that a compiled program pulls."""

import collections
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np

from jaxflow.core.aliases import Address, Array, Cursor, TreeDef
from jaxflow.core.device import default_device, on_default_device
from jaxflow.core.engine import Engine
from jaxflow.core.keys import Key, run_key
from jaxflow.data.functions.traced import weakly
from jaxflow.data.options import Settings
from jaxflow.data.protocol.cursor import fault_error, faults_in
from jaxflow.data.protocol.shapes import slice_runs
from jaxflow.data.protocol.stage import Stage, first_cursor, pull
from jaxflow.data.saved.states import Position, like

Payload: TypeAlias = Any  # whatever a reader has its chunks' elements made into


@dataclass
class Chunk:
    """`count` elements from `start` on. After the `last` chunk the pass ends, by raising `error` if there is one."""

    start: Position
    end: Position
    count: int
    payload: Payload
    last: bool
    runs: Sequence[tuple[int, int]] = ()
    error: Exception | None = None

    def position(self, offset: int) -> Position:
        """Where a reader stands that has used `offset` of these elements."""
        if offset == self.count and self.error is None:
            return self.end
        return dataclasses.replace(self.start, skip=offset)


class Chunks(Protocol):
    at: Position  # where the last `seek` went

    @property
    def skipped(self) -> int: ...

    def seek(self, at: Position) -> None:
        """Go to `at`, whose cursor is None at the start of a pass."""

    def next(self) -> Chunk: ...

    def close(self) -> None: ...


def chunk_size(stage: Stage, budget: int, element_bytes: int, most: int) -> int:
    bound = stage.extent.bound
    return max(min(budget // max(element_bytes, 1), most, most if bound is None else bound), 1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _start(structure: TreeDef, engine: Engine, leaves: list[Array], key: Key) -> Cursor:
    return first_cursor(structure.unflatten(leaves), engine, key)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _pull(
    structure: TreeDef,
    engine: Engine,
    size: int,
    deliver: Callable[[Stage, Address], Payload],
    leaves: list[Array],
    key: Key,
    cursor: Cursor,
    want: Array,
) -> tuple[Cursor, Payload, tuple[Array, Array]]:
    stage = structure.unflatten(leaves)
    cursor, addresses, count = pull(stage, engine, key, cursor, want, size)
    variants = None if stage.shapes.single else jax.vmap(stage.variant_of)(addresses)
    return cursor, deliver(stage, addresses), (count, variants)


def resident_leaves(stage: Stage) -> list[Array]:
    """The stage's arrays. Any that lie on an earlier default device are copied to the present one, once."""
    kept, device = vars(stage).setdefault("_resident", {}), default_device()
    if device not in kept:
        kept[device] = [on_default_device(leaf) for leaf in jax.tree.leaves(weakly(stage))]
    return kept[device]


class DeviceChunks:
    """Chunks whose payload is `deliver(stage, addresses)`, compiled together with the pull."""

    skipped = 0

    def __init__(
        self, stage: Stage, settings: Settings, size: int, deliver: Callable[[Stage, Address], Payload]
    ) -> None:
        self.stage, self.size, self._deliver = stage, size, deliver
        self._engine = Engine(settings.max_rejections)
        self._leaves, self._structure = jax.tree.flatten(weakly(stage))
        self._ahead = 0 if settings.prefetch == 0 else 1
        self._queue: collections.deque[tuple[Position, Cursor, Payload, Array]] = collections.deque()

    def seek(self, at: Position) -> None:
        key, stage = jax.device_put(at.key), self.stage
        self._leaves = resident_leaves(stage)
        if stage.extent.cursor_is_index:
            cursor = np.int32(at.before)
        elif at.cursor is None:
            cursor = _start(self._structure, self._engine, self._leaves, key)
        else:
            cursor = like(_start.eval_shape(self._structure, self._engine, self._leaves, key), at.cursor)
        cursor, self._want = jax.tree.map(on_default_device, (cursor, np.int32(self.size)))
        for done in range(0, at.skip, self.size):
            cursor = self._dispatch(key, cursor, jax.device_put(np.int32(min(self.size, at.skip - done))))[0]
        self.at = self._next = Position(key, cursor, 0, at.before + at.skip)
        self._runs = None if faults_in(cursor) else stage.shapes.order(stage.extent.length, sys.maxsize)
        self._queue.clear()

    def _dispatch(self, key: Key, cursor: Cursor, want: Array) -> tuple[Cursor, Payload, Array]:
        return _pull(self._structure, self._engine, self.size, self._deliver, self._leaves, key, cursor, want)

    def next(self) -> Chunk:
        length = self.stage.extent.length
        while not self._queue or (len(self._queue) <= self._ahead and not 0 <= length <= self._next.before):
            start = self._next
            cursor, payload, facts = self._dispatch(start.key, start.cursor, self._want)
            self._next = Position(start.key, cursor, 0, start.before + self.size)
            self._queue.append((start, cursor, payload, facts))
        start, cursor, payload, facts = self._queue.popleft()
        # Where the order of shapes is known, there is no need to wait for the device.
        if self._runs is None:
            runs = self._observe(*jax.device_get(facts))
        else:
            runs = slice_runs(self._runs, range(start.before, start.before + self.size))
        count = sum(size for _, size in runs)
        end = Position(start.key, cursor, 0, start.before + count)
        error = fault_error(cursor, self._engine.max_rejections) if count < self.size else None
        return Chunk(start, end, count, payload, count < self.size or end.before == length, runs, error)

    def outline(self) -> Chunk:
        """Without running anything: a chunk of the first element, with shapes for its payload."""
        structure, engine, key = self._structure, self._engine, run_key(0, 0)
        cursor = _start.eval_shape(structure, engine, self._leaves, key)
        pulled = _pull.eval_shape(
            structure, engine, self.size, self._deliver, self._leaves, key, cursor, np.int32(1)
        )
        runs = self.stage.shapes.runs or [(self.stage.shapes.usual, 1)]
        return Chunk(Position(key, None), Position(key, None), 1, pulled[1], False, [(runs[0][0], 1)])

    def _observe(self, count: Array, variants: Array) -> list[tuple[int, int]]:
        if variants is None:
            return [(self.stage.shapes.usual, int(count))] if count else []
        return [
            (variant, len(list(group))) for variant, group in itertools.groupby(variants[:count].tolist())
        ]

    def close(self) -> None:
        self._queue.clear()
