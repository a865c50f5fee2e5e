"""The program and the batches of several runs, stacked along a leading axis."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.readers.feed import Feed, Segment
from jaxflow.train.run.cursor import Cursor
from jaxflow.train.run.program import Program, shapes_of
from jaxflow.train.scoring.totals import Totals


class StackedProgram(Program):
    """A program whose state and totals have a leading axis of runs. Each figure is a list."""

    def __init__(self, advance: Any, metrics: Mapping[str, Any], batch_axis: int | None) -> None:
        self.advance = jax.vmap(advance, (0, 0, batch_axis, 0))  # type: ignore[method-assign]
        super().__init__(advance, metrics)

    def result(self, totals: Totals) -> dict[str, Any]:
        totals = jax.device_get(totals)
        lanes = [jax.tree.map(lambda leaf, n=n: leaf[n], totals) for n in range(len(totals.steps))]
        figures = [Program.result(self, lane) for lane in lanes]
        return {name: [lane[name] for lane in figures] for name in figures[0]}

    def one_run(self, batch: Any) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), batch)


def stack(trees: list[Any]) -> Any:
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
def _repeat(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), tree)


@functools.partial(jax.jit, donate_argnums=0)
def _set_lane(stacked: Any, tree: Any, lane: jax.Array) -> Any:
    return jax.tree.map(
        lambda whole, leaf: jax.lax.dynamic_update_index_in_dim(whole, leaf, lane, 0), stacked, tree
    )


@jax.jit
def _get_lane(stacked: Any, lane: jax.Array) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, lane, keepdims=False), stacked)


class OutOfStep(Exception):
    """The seeds' batches differ in number or shape, as after a random filter."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _StackedBatches:
    """The batches of several seeds, which share the dataset's arrays. `lanes` has each run's seed's index."""

    first: Any
    owns: list[Any]
    lanes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def at(self, index: Any) -> Any:
        batches = jax.vmap(lambda own: self.first.replace(own=own).at(index))(self.owns)
        if self.lanes == tuple(range(len(self.lanes))):
            return batches
        return jax.tree.map(lambda leaf: leaf[np.array(self.lanes)], batches)


class _Feeds:
    """A feed for each seed, read in step."""

    def __init__(self, feeds: dict[int, Feed], seeds: list[int]) -> None:
        self.feeds, self.lanes = feeds, tuple(map(list(feeds).index, seeds))

    def next(self, limit: int) -> Segment | None:
        segments = [feed.next(limit) for feed in self.feeds.values()]
        if not any(segments):
            return None
        first, *others = (s and (s.start, s.stop, jax.tree.flatten(shapes_of(s.batches))) for s in segments)
        if any(other != first for other in others):
            raise OutOfStep
        batches, start, stop = segments[0]  # type: ignore[misc]
        owns = stack([segment.batches.own for segment in segments if segment])
        stacked: Any = _StackedBatches(batches, owns, self.lanes)
        return Segment(stacked, start, stop)

    def get_state(self, buffer: Any) -> Any:
        return {seed: feed.get_state(buffer) for seed, feed in self.feeds.items()}

    def close(self) -> None:
        for feed in self.feeds.values():
            feed.close()


class StackedCursor(Cursor):
    """A cursor whose batches have a row for each of `seeds`."""

    def __init__(self, seeds: list[int], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.seeds = seeds

    def _open(self, number: int) -> _Feeds:
        feeds = {
            s: Feed(self.data, seed=s, epoch=number, steps=self.steps) for s in dict.fromkeys(self.seeds)
        }
        return _Feeds(feeds, self.seeds)
