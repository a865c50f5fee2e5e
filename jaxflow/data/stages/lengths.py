"""Working out the lengths that `filter` and `flat_map` leave, by running their functions over the data."""

import dataclasses
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core.blocks import elements_of
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.device import is_traced
from jaxflow.core.engine import HostEngine
from jaxflow.core.keys import run_key
from jaxflow.core.spec import Spec
from jaxflow.data.options import Settings
from jaxflow.data.protocol.buffered import branches
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import INFINITE, UNKNOWN, Stage, Unary, form_at, pytree
from jaxflow.data.readers.python import blocks
from jaxflow.data.readers.workers import ThreadedEngine
from jaxflow.data.stages.empty import or_empty
from jaxflow.data.stages.filter import Filter
from jaxflow.data.stages.flat_map import FlatMap, walk_to
from jaxflow.data.stages.host_flat_map import HostFlatMap
from jaxflow.data.stages.map import Map

# Device data up to this long is counted when a stage is added. The rest waits until the count is needed.
_AT_ONCE = 2**25


def resolved_if_cheap(stage: Stage, settings: Settings) -> Stage:
    cheap = not stage.host_reason and stage.inputs[0].length <= _AT_ONCE
    return _resolved(stage, settings) if cheap else stage


def resolved(stage: Stage, settings: Settings) -> Stage:
    """The pipeline with every length worked out that can be."""
    return stage if stage.indexable else stage.rebuilt(lambda each: or_empty(_resolved(each, settings)))


def cardinality(stage: Stage, settings: Settings) -> int:
    """The number of elements. One that was put off is counted by reading no further than the dataset goes."""
    if stage.length != UNKNOWN:
        return UNKNOWN if stage.unsure else stage.length

    def supposed(each: Stage) -> Stage:
        return dataclasses.replace(each, total=1) if _can_resolve(each) else each  # type: ignore[type-var]

    trial = stage.rebuilt(supposed)
    if trial.length == UNKNOWN or trial.unsure:
        return UNKNOWN
    engine, key, total = ThreadedEngine(settings.max_rejections), run_key(0, 0), 0
    size = (
        1
        if trial.length == INFINITE or settings.eager
        else max(settings.chunk_bytes // max(stage.footprint, 64), 1)
    )
    try:
        with jax.core.eval_context():
            cursor, count = stage.start(engine, key), size
            while count == size and not (total and trial.length == INFINITE):
                cursor, _, count = stage.pull(engine, key, cursor, size, size)
                total += int(count)
    finally:
        engine.close()
    return INFINITE if total and trial.length == INFINITE else total


def _can_resolve(stage: Stage) -> bool:
    if not isinstance(stage, Filter | HostFlatMap) or stage.length != UNKNOWN:
        return False
    parent = stage.parent
    if not 0 <= parent.length <= MAX_INDEX or parent.unsure or not stage.stable:
        return False
    if isinstance(stage, HostFlatMap):
        # Opening every inner dataset again for each element would be ruinous where they are files.
        traced = isinstance(stage, FlatMap) or (stage.function is not None and stage.function.eager)
        if not traced or any(inner.may_not_end for inner in stage.inners):
            return False
    return not is_traced(stage)


def _resolved(stage: Any, settings: Settings) -> Stage:
    if not _can_resolve(stage):
        return stage
    is_filter = isinstance(stage, Filter)
    with jax.core.eval_context():
        counting = Map(stage.parent, stage.function) if is_filter else _InnerLengths(stage)
        counts = np.concatenate([np.zeros(0, bool), *blocks(counting, settings, run_key(0, 0))])
        total = int(counts.sum())
        if stage.random or not stage.parent.indexable or total > MAX_INDEX:
            return dataclasses.replace(stage, total=total)
        table = (np.flatnonzero(counts) if is_filter else np.cumsum(counts) - counts).astype(np.int32)
        table = table if stage.parent.host_reason else jax.device_put(table)
    return dataclasses.replace(stage, total=total, **{"rows" if is_filter else "offsets": table})


@pytree
class _InnerLengths(Unary):
    """The length of each inner dataset of its parent, a flat_map."""

    name = "inner lengths"
    forms = Forms()

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return self.parent.inputs

    @cached_property
    def runs_on_host(self) -> bool:
        return self.parent.runs_on_host

    @cached_property
    def footprint(self) -> int:
        return self.inputs[0].footprint + 64 * self.parent.footprint

    def layout(self, form: int) -> Any:
        return Spec((), np.int32)

    def fetch(self, address: Any, form: int) -> Any:
        assert isinstance(self.parent, FlatMap)
        outer, length = self.inputs[0], jax.numpy.int32(0)
        for each in branches(outer):
            inner = self.parent.expand(outer.fetch(address, each))
            its = inner.length if inner.length >= 0 else walk_to(inner, run_key(0, 0), MAX_INDEX - 1)[1]
            length = jax.numpy.where(form_at(outer, address) == each, its, length)
        return length

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        assert isinstance(self.parent, HostFlatMap)
        lengths, key = [], run_key(0, 0)
        for element in elements_of(self.inputs[0].read(engine, addresses)):
            inner = self.parent.inner_on_host(element)
            length, count, cursor = max(inner.length, 0), 256, inner.start(engine, key)
            while inner.length < 0 and count == 256:
                cursor, _, count = inner.pull(engine, key, cursor, 256, 256)
                length += int(count)
            lengths.append(length)
        return np.array(lengths)
