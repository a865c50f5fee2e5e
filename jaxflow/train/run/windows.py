"""The device's part in step logs: the totals of each window of `log_every` steps, gathered as a dispatch runs.

Windows are rows of one table for each dtype, since every array costs a kernel in each step and a transfer.
"""

import collections
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.train.aliases import Array, Params
from jaxflow.train.run.span import MOST_STEPS
from jaxflow.train.scoring.totals import Totals

Table: TypeAlias = dict[str, Array]  # by dtype, with a row for each window

_MOST_WINDOWS, _TABLE_BYTES = 64, 2**18


class Window(NamedTuple):
    """The steps since the last log."""

    totals: Totals
    examples: Array
    grad_norm: Array  # of its last step
    is_complete: Array


class Carried(NamedTuple):
    """What one dispatch hands to the next."""

    table: Table  # the window under way, and an empty one
    clock: Array  # the run's step modulo `every`, and `every`

    @property
    def capacity(self) -> int:
        """The most windows that one dispatch may complete."""
        size = sum(rows.shape[1] * rows.dtype.itemsize for rows in self.table.values())
        return max(1, min(_MOST_WINDOWS, _TABLE_BYTES // size))

    def opened(self, steps: int | None) -> Table:
        """The table for a dispatch of so many `steps`, or of any number."""
        more = min(self.capacity, steps or _MOST_WINDOWS)
        return jax.tree.map(lambda x: jnp.concatenate([x[:1], jnp.repeat(x[1:], more, 0)]), self.table)

    def place(self, taken: Array) -> tuple[Array, Array]:
        """The row of the step that follows `taken` others in this dispatch, and the steps in it before that."""
        steps, every = self.clock[0] + taken, self.clock[1]
        return jax.lax.div(steps, every), jax.lax.rem(steps, every)

    def after(self, taken: Array, table: Table) -> "Carried":
        row, phase = self.place(taken)
        both = jax.tree.map(lambda old, new: jnp.stack([new, old[1]]), self.table, row_of(table, row))
        return Carried(both, jnp.stack([phase, self.clock[1]]))


def empty_window(totals: Totals) -> Window:
    """A window with these totals. In a sweep, each figure has an axis of runs, as `totals.steps` does."""
    zero = np.zeros(totals.steps.shape, np.float32)
    return Window(totals._replace(diverged=None), zero, zero, np.int32(0))


def first_carried(totals: Totals, step: int, every: int) -> Carried:
    """For a run that is at `step`, given empty `totals`."""
    table = {dtype: np.stack([row, row]) for dtype, row in packed(empty_window(totals), np).items()}
    every = min(every, MOST_STEPS)
    return Carried(table, np.array([step % every, every], np.int32))


def packed(window: Window, xp: object = jnp) -> Table:
    """One row of a table."""
    parts = collections.defaultdict(list)
    for leaf in jax.tree.leaves(window):
        parts[leaf.dtype.name].append(leaf.reshape(-1))
    return {dtype: xp.concatenate(leaves) for dtype, leaves in parts.items()}  # type: ignore[attr-defined]


def unpacked(rows: Table, like: Window) -> Window:
    """The inverse of `packed`. Of a whole table, it gives leaves with an axis of windows."""
    used: dict[str, int] = collections.defaultdict(int)

    def take(leaf: Array) -> Array:
        dtype = leaf.dtype.name
        start, used[dtype] = used[dtype], used[dtype] + leaf.size
        return rows[dtype][..., start : used[dtype]].reshape(rows[dtype].shape[:-1] + leaf.shape)

    return jax.tree.map(take, like)


def row_of(table: Table, row: Array) -> Table:
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, row, 0, False, allow_negative_indices=False), table
    )


def with_row(table: Table, row: Array, window: Window) -> Table:
    return jax.tree.map(
        lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, row, 0, allow_negative_indices=False),
        table,
        packed(window),
    )


@jax.jit
def norm(gradients: Params) -> Array:
    """The L2 norm over all leaves, summed in at least float32."""

    def squares(leaf: Array) -> Array:
        leaf = leaf.astype(np.float32) if leaf.dtype.itemsize < 4 else leaf
        return jnp.sum((leaf * leaf.conj()).real)

    return jnp.sqrt(sum(map(squares, jax.tree.leaves(gradients)), np.float32(0))).astype(np.float32)
