"""The program and the batches of several runs, stacked along a leading axis."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.dataset import Dataset
from jaxflow.data.readers.feed import Batches, Feed, Segment
from jaxflow.train.aliases import Array, Batch, Json, Logs, PyTree, Shapes
from jaxflow.train.run.program import StepProgram
from jaxflow.train.scoring.totals import Totals
from jaxflow.train.trees import shapes_of


class StackedProgram(StepProgram):
    """A program whose state and totals have a leading axis of runs. Each figure is a list."""

    def _figures(self, totals: Totals) -> Logs:
        lanes = [jax.tree.map(lambda leaf, n=n: leaf[n], totals) for n in range(len(totals.steps))]
        figures = [StepProgram._figures(self, lane) for lane in lanes]
        names = dict.fromkeys(name for lane in figures for name in lane)
        return {name: [lane.get(name, np.nan) for lane in figures] for name in names}

    def each_run(self, function: Callable) -> Callable:
        return jax.vmap(function)

    def one_run(self, batch: Shapes) -> Shapes:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), batch)


def stack(trees: list[PyTree]) -> PyTree:
    """The trees along a new leading axis. They go in one by one, so more of them compile no more."""
    stacked = _repeat(trees[0], len(trees))
    for lane, tree in enumerate(trees[1:], 1):
        stacked = _set_lane(stacked, tree, _lane_number(lane))
    return stacked


def unstack(leaves: list[jax.Array]) -> list[list[jax.Array]]:
    """The inverse of `stack`."""
    return [_get_lane(leaves, _lane_number(lane)) for lane in range(len(leaves[0]))]


def _lane_number(lane: int) -> jax.Array:
    return jax.device_put(np.int32(lane))


@functools.partial(jax.jit, static_argnums=1)
def _repeat(tree: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), tree)


@functools.partial(jax.jit, donate_argnums=0)
def _set_lane(stacked: PyTree, tree: PyTree, lane: jax.Array) -> PyTree:
    return jax.tree.map(
        lambda whole, leaf: jax.lax.dynamic_update_index_in_dim(whole, leaf, lane, 0), stacked, tree
    )


@jax.jit
def _get_lane(stacked: PyTree, lane: jax.Array) -> PyTree:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, lane, keepdims=False), stacked)


class OutOfStep(Exception):
    """The seeds' batches differ in number or shape, as after a random filter."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _StackedBatches:
    """The batches of several seeds, which share the dataset's arrays. `lanes` has each run's seed's index."""

    first: Batches
    owns: list[PyTree]
    lanes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def at(self, index: Array) -> Batch:
        batches = jax.vmap(lambda own: self.first.replace(own=own).at(index))(self.owns)
        if self.lanes == tuple(range(len(self.lanes))):
            return batches
        return jax.tree.map(lambda leaf: leaf[np.array(self.lanes)], batches)


class StackedFeed:
    """A feed whose batches have a row for each of `seeds`, which take the place of the run's one `seed`."""

    def __init__(self, seeds: list[int], data: Dataset, *, seed: int, **options: Any) -> None:
        self.feeds = {each: Feed(data, seed=each, **options) for each in dict.fromkeys(seeds)}
        self.lanes = tuple(map(list(self.feeds).index, seeds))

    def next(self, limit: int) -> Segment | None:
        segments = [feed.next(limit) for feed in self.feeds.values()]
        if not any(segments):
            return None
        first, *others = (s and (s.start, s.stop, jax.tree.flatten(shapes_of(s.batches))) for s in segments)
        if any(other != first for other in others):
            raise OutOfStep
        batches, start, stop = segments[0]  # type: ignore[misc]
        owns = stack([segment.batches.own for segment in segments if segment])
        stacked: PyTree = _StackedBatches(batches, owns, self.lanes)
        return Segment(stacked, start, stop)

    def get_state(self, buffer: bytearray | None) -> Json:
        return {seed: feed.get_state(buffer) for seed, feed in self.feeds.items()}

    def close(self) -> None:
        for feed in self.feeds.values():
            feed.close()
