"""`split`: parts that share no row, whatever the run's seed and epoch."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from jaxflow.core.allotting import allot_groups, allot_rows, part_sizes, shuffled_range
from jaxflow.core.device import is_traced
from jaxflow.core.errors import ArgumentError, UsageError, shown
from jaxflow.core.keys import Key, Seed
from jaxflow.core.pytree import pytree
from jaxflow.data.options import Settings
from jaxflow.data.protocol.keys import Draw
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.stages.row_values import RowValues, fixed_rows, numbered
from jaxflow.data.stages.select import Select, beside, only, repeats_rows
from jaxflow.data.stages.shuffle import Shuffle
from jaxflow.data.stages.slice import Slice


@pytree
class SplitOrder(Shuffle):
    """The fixed order that `split` cuts into parts."""

    name = "split"


@pytree
class StratifiedPart(Select):
    name = "split"

    def describe(self) -> str:
        return f"split({self.extent.length} rows, stratified)"


def split(
    stage: Stage,
    settings: Settings,
    fractions: Sequence[float],
    seed: Seed,
    stratify: RowValues | None,
    groups: RowValues | None,
) -> list[Stage]:
    shares = np.asarray(fractions, np.float64)
    if shares.ndim != 1 or not (shares >= 0).all() or not math.isclose(shares.sum(), 1, abs_tol=1e-6):
        raise ArgumentError(
            f"split() takes fractions that add up to 1, such as [0.8, 0.2], not {shown(fractions)}."
        )
    stage = divisible(stage, settings, "split", groups)
    if stage.extent.length == 0:
        return [stage] * len(shares)
    order = SplitOrder(stage, Draw.of(seed), False)
    sizes = part_sizes(shares.tolist(), stage.extent.length)
    if stratify is None and groups is None:
        return [
            Slice(order, range(*span)) for span in itertools.pairwise(itertools.accumulate(sizes, initial=0))
        ]
    key, classes = own_key(order.draw, "split"), classes_of(stage, settings, stratify, "split")
    if groups is not None:
        parts = parts_by_group(stage, settings, key, classes, groups, shares, "split")
        return [only(stage, rows) for rows in rows_of_each(parts, len(shares))]
    parts = allot_rows(classes[shuffled_range(key, len(classes))], sizes)
    chosen = rows_of_each(parts, len(shares))
    return [StratifiedPart(order, beside(stage, rows.astype(np.int32))) for rows in chosen]


def divisible(stage: Stage, settings: Settings, method: str, groups: RowValues | None) -> Stage:
    """`stage` with random access, provided that no row could end up in two parts."""
    if groups is None and repeats_rows(stage):
        raise ArgumentError(
            f"{method}() comes after ds[indices] that repeat a row, so that row could be in several parts.\n"
            f"    call {method}() first, or keep the copies together with groups=indices"
        )
    return fixed_rows(stage, settings, method)


def own_key(draw: Draw, method: str) -> Key:
    if is_traced(draw):
        raise UsageError(f"{method}() chooses its rows now, so its seed cannot be traced.")
    return draw.own_key(method)


def classes_of(stage: Stage, settings: Settings, stratify: RowValues | None, method: str) -> np.ndarray:
    if stratify is None:
        return np.zeros(stage.extent.length, int)
    return numbered(stage, settings, stratify, method, "stratify")


def parts_by_group(
    stage: Stage,
    settings: Settings,
    key: Key,
    classes: np.ndarray,
    groups: RowValues,
    shares: np.ndarray,
    method: str,
) -> np.ndarray:
    """A part for each row. Every part whose share is not 0 gets a group."""
    numbers, wanted = numbered(stage, settings, groups, method, "groups"), np.flatnonzero(shares)
    if (count := numbers.max() + 1) < len(wanted):
        raise ArgumentError(
            f"{method}() cannot make {len(wanted)} parts out of {count} group{'s' * int(count > 1)}, "
            "since a group is never divided."
        )
    return wanted[allot_groups(key, classes, numbers, shares[wanted].tolist())]


def rows_of_each(parts: np.ndarray, count: int) -> list[np.ndarray]:
    """For each of `count` parts, its rows in ascending order."""
    return np.split(np.argsort(parts, kind="stable"), np.cumsum(np.bincount(parts, minlength=count))[:-1])
