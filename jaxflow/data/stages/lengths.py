"""Working out the lengths that `filter` and `flat_map` leave, by running their functions over the data.

That of `pack` comes from its plan.
"""

import abc
import contextlib
import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.device import is_traced
from jaxflow.core.engine import HostEngine
from jaxflow.core.errors import UsageError
from jaxflow.core.keys import run_key
from jaxflow.data.options import Settings
from jaxflow.data.protocol.extent import INFINITE, UNKNOWN
from jaxflow.data.protocol.pulling import pieces
from jaxflow.data.protocol.stage import Stage, Unary, first_cursor, rebuilt, walk
from jaxflow.data.readers.python import blocks
from jaxflow.data.readers.workers import ThreadedEngine
from jaxflow.data.sources.unindexed import Unindexed, with_indexes
from jaxflow.data.stages.empty import or_empty
from jaxflow.data.stages.unused_fields import for_counting

# Device data up to this long is counted when a stage is added. The rest waits until the count is needed.
_AT_ONCE = 2**25


class Countable(Unary):
    """A stage that gives any number of elements for each of its input's.

    Once they are counted it has their `total` and, if their order is fixed, a `table` to find them by index.
    """

    total: int | None

    @abc.abstractmethod
    def counts(self) -> Stage | None:
        """A stage whose elements say how many there are for each input, if that can be had."""

    @abc.abstractmethod
    def table_from(self, counts: np.ndarray) -> np.ndarray: ...


def resolved_if_cheap(stage: Stage, settings: Settings) -> Stage:
    cheap = not stage.traits.host_reason and stage.inputs[0].extent.length <= _AT_ONCE
    return _resolved(stage, settings) if cheap else stage


def resolved(stage: Stage, settings: Settings) -> Stage:
    """The pipeline with every length worked out that can be."""
    stage = _with_useful_indexes(stage)
    if stage.extent.indexable:
        return stage
    return rebuilt(stage, lambda each: or_empty(_resolved(_planned(each), settings)))


def planned(stage: Stage) -> Stage:
    """The pipeline with the lengths that can be worked out without reading an element."""
    return stage if stage.extent.indexable else rebuilt(stage, lambda each: or_empty(_planned(each)))


def _planned(stage: Stage) -> Stage:
    return getattr(stage, "by_index", None) or stage


def _with_useful_indexes(stage: Stage) -> Stage:
    """Indexing files means reading them, so it is done only if that can give a length or random access."""
    if stage.extent.indexable or not any(isinstance(each, Unindexed) for each in walk(stage)):
        return stage
    supposed = _as_if_counted(stage).extent
    return with_indexes(stage) if supposed.length >= 0 or not supposed.is_stream else stage


def _as_if_counted(stage: Stage) -> Stage:
    """A pipeline that cannot be read, but whose extent tells what counting would be good for."""

    def counted(each: Stage) -> Stage:
        if isinstance(each, Unindexed):
            return _replaced(each, supposed_length=2**20)
        return _replaced(each, total=1) if _counts(each) else each

    return rebuilt(stage, counted)


def indexed(stage: Stage, settings: Settings) -> Stage:
    """The pipeline, ready to be read by index."""
    stage = stage if stage.extent.indexable_prefix else resolved(stage, settings)
    if stage.extent.is_stream:
        culprit = next(each for each in walk(stage) if each.extent.is_stream)
        raise UsageError(
            f"This dataset can only be read in order, because of {culprit.describe()}.\n"
            "    iterate over it, use next() or reduce(), or add .cache()"
        )
    return stage


def cardinality(stage: Stage, settings: Settings) -> int:
    """The number of elements. One that was put off is counted by reading no further than the dataset goes."""
    if stage.extent.length == UNKNOWN and stage.extent.bound is None:
        stage = _with_useful_indexes(stage)
    if stage.extent.length != UNKNOWN or (stage := planned(stage)).extent.length != UNKNOWN:
        return stage.extent.sure_length
    supposed = _as_if_counted(stage).extent.sure_length
    if supposed == UNKNOWN:
        return UNKNOWN
    with contextlib.closing(ThreadedEngine(settings)) as engine, jax.core.eval_context():
        stage = stage if settings.eager else for_counting(stage)
        total = count_elements(stage, engine, 1 if supposed == INFINITE else math.inf)
    return INFINITE if total and supposed == INFINITE else total


def count_elements(stage: Stage, engine: HostEngine, most: float = math.inf) -> int:
    key = run_key(0, 0)
    return sum(count for *_, count in pieces(stage, engine, key, first_cursor(stage, engine, key), most))


def _replaced(stage: Any, **fields: object) -> Stage:
    return dataclasses.replace(stage, **fields)


def _counts(stage: Stage) -> Stage | None:
    if not isinstance(stage, Countable) or stage.extent.length != UNKNOWN:
        return None
    can = (
        0 <= stage.parent.extent.sure_length <= MAX_INDEX and stage.randomness.stable and not is_traced(stage)
    )
    return stage.counts() if can else None


def _resolved(stage: Any, settings: Settings) -> Stage:
    if (counting := _counts(stage)) is None:
        return stage
    with jax.core.eval_context():
        counts = np.concatenate([np.zeros(0, bool), *blocks(counting, settings, run_key(0, 0))])
        total = int(counts.sum())
        if stage.randomness.random or not stage.parent.extent.indexable or total > MAX_INDEX:
            return _replaced(stage, total=total)
        table = stage.table_from(counts).astype(np.int32)
        return _replaced(
            stage, total=total, table=table if stage.parent.traits.host_reason else jax.device_put(table)
        )
