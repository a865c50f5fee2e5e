"""Columns whose rows are fetched or decoded when they are read, a block at a time."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.core.aliases import Block, ElementSpec
from jaxflow.core.blocks import block_bytes, merge_rows, take_rows
from jaxflow.core.columns import Column
from jaxflow.core.sequences import Sequences, lengths_of, stretches_of
from jaxflow.core.spec import Spec


class Loaded(NamedTuple):
    """Some rows of a column, in memory. `read` takes positions among those rows."""

    read: Callable[[np.ndarray], Block]
    nbytes: int

    @classmethod
    def of(cls, block: Block) -> "Loaded":
        return cls(functools.partial(take_rows, block), block_bytes(block))


class LazyColumn(Column):
    """Write `read_block` and set `blocks`, besides `spec`, `__len__` and `fingerprint`.

    A reader then loads blocks ahead on several threads, and keeps them while it needs them. So a column
    keeps no rows itself. With `blocks` left as None, any rows may be asked for together.
    """

    loads_ahead = True  # False where a row is as quick to read as it would be from memory
    reads_whole_blocks = True  # False where a row can be had without the rest of its block
    most_loads = 8  # how many blocks are worth loading at once

    @abc.abstractmethod
    def read_block(self, rows: np.ndarray) -> Block:
        """One or more rows, in any order and with repeats, that all lie in one block."""

    def load(self, rows: np.ndarray) -> Loaded:
        """Distinct, ascending rows of one block, to be kept for later.

        Override this to keep them undecoded, so that each process decodes only those that it takes.
        """
        return Loaded.of(self.read_block(rows))

    def without(self, leaves: set[int]) -> Column:
        """This column, free to give `blanks` for some leaves of its spec. Override this if that saves work."""
        return _Blank(self) if len(leaves) == len(jax.tree.leaves(self.spec)) else self

    @functools.cached_property
    def edges(self) -> np.ndarray:
        """The first row of each block that has rows, and then the length."""
        return edges_of([len(self)] if self.blocks is None else self.blocks)

    def by_block(self, rows: np.ndarray) -> list[np.ndarray]:
        """For each block that these rows touch, where in `rows` its own stand."""
        owners = np.searchsorted(self.edges, rows, side="right")
        if (owners == owners[:1]).all():
            return [np.arange(len(rows))]
        order = np.argsort(owners, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)

    def cut_by_block(self, ascending: np.ndarray) -> list[np.ndarray]:
        """These rows, cut wherever a block ends."""
        if not len(ascending):
            return []
        first, last = self.edges.searchsorted((ascending[0], ascending[-1]), "right").tolist()
        if first == last:
            return [ascending]
        return list(filter(len, np.split(ascending, ascending.searchsorted(self.edges[first:last]))))

    def read(self, rows: np.ndarray) -> Block:
        if not len(rows):
            return jax.tree.map(no_rows, self.spec)
        return merged([(group, self.read_block(rows[group])) for group in self.by_block(rows)])


class _Blank(Column):
    def __init__(self, column: Column) -> None:
        self._column = column

    @property
    def spec(self) -> ElementSpec:
        return self._column.spec

    def __len__(self) -> int:
        return len(self._column)

    def read(self, rows: np.ndarray) -> Block:
        return jax.tree.map(lambda spec: blanks(spec, len(rows)), self.spec)

    def fingerprint(self) -> str:
        return self._column.fingerprint()


def edges_of(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where blocks of these sizes start, and where the last ends. Empty ones are left out."""
    return np.unique(np.append(0, np.cumsum(counts, dtype=np.int64)))


def no_rows(spec: Spec) -> np.ndarray:
    return np.zeros(
        [0, *(size or 0 for size in spec.shape)], object if spec.dtype.kind in "US" else spec.dtype
    )


def blanks(spec: Spec, count: int) -> np.ndarray:
    """Rows of zeros or of empty text, all one in memory."""
    empty = no_rows(spec)
    row = np.zeros(empty.shape[1:], spec.dtype).astype(empty.dtype)
    return np.broadcast_to(row, (count, *row.shape))


def merged(parts: Sequence[tuple[np.ndarray, Block]]) -> Block:
    """Like `merge_rows`, but sequences are copied into one array, so that they keep no block alive."""
    if len(parts) == 1:
        return parts[0][1]
    places = [rows for rows, _ in parts]

    def merge(*columns: np.ndarray | Sequences) -> np.ndarray | Sequences:
        if not all(isinstance(column, Sequences) for column in columns):
            return merge_rows(list(zip(places, columns, strict=True)))
        values = np.concatenate([stretch for column in columns for stretch in stretches_of(column)])
        lengths = np.concatenate([lengths_of(column) for column in columns])
        stops = np.cumsum(lengths)
        return Sequences(values, stops - lengths, stops)[np.argsort(np.concatenate(places))]

    return jax.tree.map(merge, *(block for _, block in parts))
