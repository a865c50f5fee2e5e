"""`ds[indices]` and `ds[mask]`: chosen rows, of which `split` and `folds` make their parts too."""

from collections.abc import Sequence
from functools import cached_property

import jax
import numpy as np

from jaxflow.core.aliases import Address, Array
from jaxflow.core.device import is_traced, to_host
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import ArgumentError, UsageError
from jaxflow.core.keys import Key
from jaxflow.core.pytree import pytree
from jaxflow.data.functions.deferred import Reordering
from jaxflow.data.options import Settings
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import Extent, check_length
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.protocol.stored_blocks import StoredBlocks, keeps_positions, stored_blocks
from jaxflow.data.readers.indexed import checked_indices
from jaxflow.data.stages.lengths import indexed


@pytree
class Select(Reordering):
    """Position i is the input's `rows[i]`."""

    rows: Array

    name = "select"

    def describe(self) -> str:
        return f"{self.name}({self.extent.length} rows)"

    @cached_property
    def extent(self) -> Extent:
        length = self.rows.shape[0]
        return Extent.of([self.parent.extent], length, length, prefers_sequential=False)

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies("select", choice=self.rows)

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        return self.parent.locate(engine, key, engine.take(self.rows, indices).astype(indices.dtype))

    def stored_blocks(self) -> StoredBlocks:
        rows = np.asarray(self.rows)
        if (rows[1:] < rows[:-1]).any():
            return StoredBlocks()
        return stored_blocks(self.parent).through(
            lambda edges: np.searchsorted(rows, edges), lambda own: np.unique(rows[own]).astype(np.int64)
        )


@pytree
class Omit(Reordering):
    """The input without some rows. Only those take memory, so k folds need no more of it than two."""

    kept_before: Array  # for each row that is left out, in order, how many of the rows before it are kept

    name = "omit"

    def describe(self) -> str:
        return f"omit({self.kept_before.shape[0]} rows)"

    @cached_property
    def extent(self) -> Extent:
        length = self.parent.extent.length - self.kept_before.shape[0]
        return Extent.of([self.parent.extent], length, length, prefers_sequential=False)

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies("select", choice=self.kept_before)

    def _rows_at(self, engine: Engine, indices: Array) -> Array:
        omitted = engine.xp.searchsorted(engine.xp.asarray(self.kept_before), indices, side="right")
        return indices + omitted.astype(indices.dtype)

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        return self.parent.locate(engine, key, self._rows_at(engine, indices))

    def stored_blocks(self) -> StoredBlocks:
        omitted = np.asarray(self.kept_before) + np.arange(len(self.kept_before))
        return stored_blocks(self.parent).through(
            lambda edges: edges - np.searchsorted(omitted, edges),
            lambda own: self._rows_at(HostEngine(), own),
        )


def beside(stage: Stage, table: np.ndarray) -> Array:
    """`table` where `stage` is read: on the host, or on the device."""
    with jax.core.eval_context():
        return table if stage.traits.host_reason else jax.device_put(table)


def only(stage: Stage, rows: np.ndarray) -> Stage:
    return Select(stage, beside(stage, rows.astype(np.int32)))


def without(stage: Stage, rows: np.ndarray) -> Stage:
    """`rows` must be distinct and ascending."""
    return Omit(stage, beside(stage, (rows - np.arange(len(rows))).astype(np.int32)))


def repeats_rows(stage: Stage) -> bool:
    """Whether the pipeline ends in maps of chosen rows, among which one was chosen twice."""
    while stage.inputs and keeps_positions(stage):
        stage = stage.inputs[0]
    return (
        isinstance(stage, Select)
        and not is_traced(stage.rows)
        and len(np.unique(stage.rows)) < len(stage.rows)
    )


def is_choice(index: object) -> bool:
    """Whether `ds[index]` chooses rows. A traced array reads elements, as it did in the first release."""
    return isinstance(index, list | range) or (bool(getattr(index, "ndim", 0)) and not is_traced(index))


def selected(stage: Stage, settings: Settings, choice: Sequence[int] | Array) -> Stage:
    if is_traced(choice):
        raise UsageError(
            "ds[indices] needs indices that are known now.\n    for traced ones, write:  ds.at(indices)"
        )
    try:
        rows = np.asarray(to_host(choice) if isinstance(choice, jax.Array) else choice)
    except ValueError as error:
        raise ArgumentError("ds[indices] takes one flat list of integers or booleans.") from error
    if rows.ndim != 1:
        raise ArgumentError(
            f"ds[indices] takes an array with one axis, not one of shape {rows.shape}.\n"
            "    to read elements stacked in that shape, write:  ds.at(indices)"
        )
    stage = indexed(stage, settings)
    if rows.dtype == bool:
        if len(rows) != stage.extent.length:
            has = stage.extent.length if stage.extent.indexable else "no known number of"
            raise ArgumentError(
                f"ds[mask] was given {len(rows)} booleans, but the dataset has {has} elements."
            )
        rows = np.flatnonzero(rows)
    check_length(len(rows), "ds[indices]")
    return only(stage, checked_indices(stage, rows))
