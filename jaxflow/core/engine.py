"""The loop primitives with which a stage is written once, for the device and for the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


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
        return jax.tree.map(lambda a, b: jax.lax.dynamic_update_slice_in_dim(a, b, start, 0), tree, values)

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

    def run_all(
        self, owner: Any, work: Callable[[Any], Any], items: Sequence[Any], workers: int
    ) -> list[Any]:
        """`work` on each of `items`, in order. An engine that has threads uses `workers` of them."""
        return [work(item) for item in items]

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
