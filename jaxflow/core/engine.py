"""The loop primitives with which a stage is written once, for the device and for the host."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Block
from jaxflow.core.block_cache import BlockCache
from jaxflow.core.columns import Column
from jaxflow.core.meshes import on_one_mesh
from jaxflow.core.pools import ExecutorChoice, Pool


@dataclass(frozen=True)
class Engine:
    """Runs a pipeline as part of an XLA program."""

    max_rejections: int = 1_000_000

    on_host = False
    xp = jnp

    def integer(self, value: Any) -> Any:
        return jnp.asarray(value, np.int32)

    def arange(self, count: int) -> Any:
        return jax.lax.iota(np.int32, count)

    def capacity(self, want: Any, most: int) -> int:
        """The number of rows to set aside for `want` elements, of which there are at most `most`."""
        return most

    def loop(self, going: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
        return jax.lax.while_loop(going, body, state)

    def times(self, count: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
        return jax.lax.fori_loop(np.int32(0), np.int32(count), body, state)

    def cond(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return jax.lax.cond(condition, then, otherwise)

    def count_reached(self, edges: Sequence[int], values: Any) -> Any:
        """For each of `values`, how many of the ascending `edges` it is at or above."""
        return sum((values >= values.dtype.type(edge) for edge in edges), jnp.zeros(values.shape, np.int32))

    def take(self, tree: Any, rows: Any) -> Any:
        """These rows of every leaf, clamped to those that exist."""
        return jax.tree.map(lambda leaf: jnp.take(leaf, rows, axis=0, mode="clip"), tree)

    def where(self, condition: Any, then: Any, otherwise: Any) -> Any:
        """Choose between two trees: whole, or row by row."""

        def choose(a: Any, b: Any) -> Any:
            shape = np.shape(condition) + (1,) * (np.ndim(a) - np.ndim(condition))
            return self.xp.where(self.xp.reshape(condition, shape), a, b)

        return jax.tree.map(choose, then, otherwise)

    def write(self, tree: Any, values: Any, start: Any) -> Any:
        """`tree` with `values` from row `start` on, where they must fit. The host writes in place."""

        def put(target: Any, source: Any) -> Any:
            target, source = on_one_mesh(target, source)
            return jax.lax.dynamic_update_slice_in_dim(target, source, start, 0)

        return jax.tree.map(put, tree, values)

    def scatter(self, tree: Any, values: Any, rows: Any, keep: Any) -> Any:
        """A copy of `tree` with `values[i]` at row `rows[i]` wherever `keep[i]`."""
        return jax.tree.map(
            lambda a, b: a.at[jnp.where(keep, rows, len(a))].set(b, mode="drop"), tree, values
        )

    def append(self, tree: Any, count: Any, values: Any, keep: Any) -> tuple[Any, Any]:
        """Put the kept `values` after the first `count` rows of `tree`; also give the new count."""
        ends = count + jnp.cumsum(keep, dtype=np.int32)
        return self.scatter(tree, values, ends - 1, keep), ends[-1]


class HostEngine(Engine):
    """Runs a pipeline in Python, on NumPy arrays."""

    on_host = True
    xp = np  # type: ignore[assignment]
    # An engine that has threads keeps lazy columns' blocks, and loads ahead.
    blocks: BlockCache | None = None

    def __init__(
        self,
        max_rejections: int = Engine.max_rejections,
        chunk_bytes: int = 4 * 2**20,
        *,
        peeks: bool = False,
        on_demand: bool = False,
    ) -> None:
        super().__init__(max_rejections)
        self.chunk_bytes = chunk_bytes
        self.peeks = peeks  # a generator keeps what it gives, for the next reader
        self.on_demand = on_demand  # nothing is to be taken from a generator before it is asked for
        self._pieces: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def read(self, column: Column, rows: np.ndarray) -> Block:
        return column.read(rows) if self.blocks is None else self.blocks.read(column, rows)

    def rows_within_budget(self, rows: int, size: int) -> int:
        """How many rows to take at once, where `rows` of them took `size` bytes."""
        # With some slack, so that rows whose size was estimated well are cut as was planned.
        return max(self.chunk_bytes * 5 // 4 * rows // max(size, 1), 1)

    def piece_size(self, stage: object) -> int:
        """How many of a stage's elements to take at once: one at first, and more while they prove small."""
        return self._pieces.get(stage, 1)

    def note_piece(self, stage: object, rows: int, size: int) -> None:
        self._pieces[stage] = min(64 * self.piece_size(stage), self.rows_within_budget(rows, size))

    def note_bytes(self, size: int) -> None:
        """Called with the size of each block that is computed on the way to a chunk."""

    def run_all(
        self, owner: Any, work: Callable[[Any], Any], items: Sequence[Any], workers: int
    ) -> list[Any]:
        """`work` on each of `items`, in order. An engine that has threads uses `workers` of them.

        Calls with an equal `owner` are taken to be alike, when it chooses how many.
        """
        return [work(item) for item in items]

    def pool(self, executor: ExecutorChoice, workers: int) -> Pool | None:
        """The reader's pool for an executor, or None if the work is to be done in this process."""
        return None

    def note_wait(self, seconds: float) -> None:
        """Called with the time that a generator took to give its records."""

    def note_skipped(self, error: Exception) -> None:
        """Called for each record that `ignore_errors` leaves out."""

    def integer(self, value: Any) -> Any:
        return np.int64(value)

    def arange(self, count: int) -> Any:
        return np.arange(count, dtype=np.int64)

    def capacity(self, want: Any, most: int) -> int:
        return max(int(want), 1)

    def loop(self, going: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
        while going(state):
            state = body(state)
        return state

    def times(self, count: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
        for step in range(count):
            state = body(np.int64(step), state)
        return state

    def cond(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return then() if condition else otherwise()

    def count_reached(self, edges: Sequence[int], values: Any) -> Any:
        return np.searchsorted(np.array(edges, values.dtype), values, side="right")

    def take(self, tree: Any, rows: Any) -> Any:
        return jax.tree.map(lambda leaf: np.asarray(leaf).take(rows, axis=0, mode="clip"), tree)

    def write(self, tree: Any, values: Any, start: Any) -> Any:
        for target, source in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
            target[start : start + len(source)] = source
        return tree

    def scatter(self, tree: Any, values: Any, rows: Any, keep: Any) -> Any:
        def put(target: np.ndarray, source: np.ndarray) -> np.ndarray:
            target = target.copy()
            target[rows[keep]] = source[keep]
            return target

        return jax.tree.map(put, tree, values)

    def append(self, tree: Any, count: Any, values: Any, keep: Any) -> tuple[Any, Any]:
        rows = np.flatnonzero(keep)
        return self.write(tree, self.take(values, rows), count), count + len(rows)
