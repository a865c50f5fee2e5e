"""`split`: parts that share no row, whatever the run's seed and epoch."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property

import jax
import numpy as np

from jaxflow.core.aliases import Address, Array, Block, Element
from jaxflow.core.blocks import dense, join
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import ArgumentError, UsageError
from jaxflow.core.keys import Key, Seed, run_key
from jaxflow.core.permutation import permute
from jaxflow.core.pytree import pytree
from jaxflow.data.functions.deferred import Reordering
from jaxflow.data.functions.traced import UserFunction, as_element
from jaxflow.data.options import Settings
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import Extent
from jaxflow.data.protocol.keys import Draw
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.readers.python import blocks
from jaxflow.data.stages.lengths import resolved
from jaxflow.data.stages.map import Map
from jaxflow.data.stages.repeat import Repeat
from jaxflow.data.stages.shuffle import Shuffle
from jaxflow.data.stages.slice import Slice


@pytree
class SplitOrder(Shuffle):
    """The fixed order that `split` cuts into parts."""

    name = "split"


@pytree
class Select(Reordering):
    """Position i is the input's `rows[i]`: one part of a stratified split."""

    rows: Array

    name = "split"

    def describe(self) -> str:
        return f"split({self.extent.length} rows, stratified)"

    @cached_property
    def extent(self) -> Extent:
        return Extent.of(
            [self.parent.extent], self.rows.shape[0], self.rows.shape[0], prefers_sequential=False
        )

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies("select", choice=self.rows)

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        return self.parent.locate(engine, key, engine.take(self.rows, indices).astype(indices.dtype))


def split(
    stage: Stage,
    settings: Settings,
    fractions: Sequence[float],
    seed: Seed,
    stratify: Callable[..., Element] | None,
) -> list[Stage]:
    shares = np.asarray(fractions, np.float64)
    if shares.ndim != 1 or not (shares >= 0).all() or not math.isclose(shares.sum(), 1, abs_tol=1e-6):
        raise ArgumentError(
            f"split() takes fractions that add up to 1, such as [0.8, 0.2], not {fractions!r}."
        )
    if stage.randomness.random:
        raise ArgumentError(
            "split() comes after a stage that changes between epochs, so rows would move between the parts.\n"
            "    split first, then shuffle or augment each part"
        )
    if isinstance(stage, Repeat) and stage.count != 1:
        raise ArgumentError(
            "split() comes after repeat(), so a row would be in several parts.\n    split first"
        )
    stage = resolved(stage, settings)
    if not stage.extent.indexable:
        raise UsageError(
            f"split() needs random access, which {stage.describe()} does not give.\n    add .cache() first"
        )
    if stage.extent.length == 0:
        return [stage] * len(shares)
    order = SplitOrder(stage, Draw.of(seed), False)
    ends = [round(share * stage.extent.length) for share in itertools.accumulate(shares[:-1].tolist())]
    spans = list(itertools.pairwise([0, *ends, stage.extent.length]))
    if stratify is None:
        return [Slice(order, range(*span)) for span in spans]
    function = UserFunction.add(stratify, "split", stage, as_element, eager=settings.eager)
    with jax.core.eval_context():
        labels = join(list(blocks(Map(stage, function), settings, run_key(0, 0))))
        rows = permute(
            HostEngine(), order.draw.own_key(order.name), np.arange(stage.extent.length), stage.extent.length
        )
        parts = _allot(_classes(labels)[rows], [stop - start for start, stop in spans])
        chosen = [np.flatnonzero(parts == part).astype(np.int32) for part in range(len(shares))]
        return [Select(order, each if stage.traits.host_reason else jax.device_put(each)) for each in chosen]


def _classes(labels: Block) -> np.ndarray:
    """A number for each distinct label, which may be text, a vector or several fields."""
    columns = [dense(column, "split()'s stratify") for column in jax.tree.leaves(labels)]
    codes = [np.unique(column, return_inverse=True)[1].reshape(len(column), -1) for column in columns]
    return np.unique(np.concatenate(codes, axis=1), axis=0, return_inverse=True)[1].reshape(-1)


def _allot(classes: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """A part for each row, such that the parts have these sizes and each class is spread in proportion."""
    parts, left = np.zeros(len(classes), int), np.argsort(classes, kind="stable")
    for part, size in enumerate(sizes):
        # Evenly spaced picks from rows sorted by class take each class's share, to within one row.
        marks = (np.arange(len(left) + 1) * size + len(left) // 2) // max(len(left), 1)
        picked = np.diff(marks) > 0
        parts[left[picked]], left = part, left[~picked]
    return parts
