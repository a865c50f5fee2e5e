"""`bucket_by_sequence_length`: padded batches of sequences of similar length."""

import bisect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.core.aliases import Address, Array, Block, Cursor, ElementSpec
from jaxflow.core.arguments import integer
from jaxflow.core.blocks import join, own_leaf, take_rows
from jaxflow.core.columns import object_array
from jaxflow.core.engine import HostEngine
from jaxflow.core.errors import ArgumentError
from jaxflow.core.pytree import pytree, static
from jaxflow.core.sequences import Measured, lengths_of
from jaxflow.data.functions.calling import call
from jaxflow.data.protocol.buffered import BlockRows, gather
from jaxflow.data.protocol.cursor import NOTHING, Scratch
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import INFINITE, Extent
from jaxflow.data.protocol.host_stream import Context, HostStream
from jaxflow.data.protocol.stage import Stage, Unary
from jaxflow.data.protocol.traits import Cost
from jaxflow.data.stages.lanes import check_lanes
from jaxflow.data.stages.padded_batch import Padding


class _State(NamedTuple):
    input: Cursor
    waiting: BlockRows  # the elements whose batches are not yet full, in the order they came
    buckets: Scratch  # the bucket of each of them


@pytree
class Bucket(HostStream, Unary):
    """A row of its blocks is a bucket's number and each field's sequences, which are padded when fetched."""

    measure: Callable[..., int] | None = static()
    boundaries: tuple[int, ...] = static()
    sizes: tuple[int, ...] = static()
    drop_remainder: bool = static()
    padding: Padding = static()

    name = "bucket_by_sequence_length"

    def describe(self) -> str:
        return f"{self.name}({self.boundaries}, {self.sizes}, {self.padding}, drop_remainder={self.drop_remainder})"

    @cached_property
    def extent(self) -> Extent:
        return self.parent.extent.regrouped()

    @cached_property
    def cost(self) -> Cost:
        return Cost(max(self.sizes) * self.parent.cost.element_bytes, is_guess=True)

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies(function=self.measure)

    def variant_spec(self, variant: int) -> ElementSpec:
        whole = (self.drop_remainder or self.extent.length == INFINITE) and len(set(self.sizes)) == 1
        return self.padding.batch_spec(self.sizes[0] if whole else None)

    def start(self, context: Context) -> _State:
        return _State(context.start(self.parent), BlockRows.blank(0), NOTHING)

    def read(self, context: Context, state: _State, want: int) -> tuple[_State, Block | None]:
        cursor, waiting, known = state
        blocks = [gather(self.parent, waiting)] if len(waiting.rows) else []
        buckets = (
            known.value if known.value is not None else [b for block in blocks for b in self._buckets(block)]
        )
        while True:
            cursor, more = context.read_ahead(self.parent, cursor)
            if more is not None:
                blocks, buckets = [*blocks, more], buckets + self._buckets(more)
            if (batches := self._batches(np.array(buckets, int), ended=more is None)) or more is None:
                break
        if not batches:
            return _State(cursor, BlockRows.blank(0), NOTHING), None
        block, left = join(blocks), np.setdiff1d(np.arange(len(buckets)), np.concatenate(batches))
        waiting = BlockRows.of(take_rows(block, left) if len(left) else None, len(left))
        fields = [object_array(column[rows] for rows in batches) for column in jax.tree.leaves(block)]
        numbers = np.array([buckets[rows[0]] for rows in batches])
        return _State(cursor, waiting, Scratch([buckets[row] for row in left])), (numbers, *fields)

    def _buckets(self, block: Block) -> list[int]:
        columns = list(zip(jax.tree.leaves(block), self.padding.varies, strict=True))
        if self.measure is None:
            lengths: Array = np.max([lengths_of(column) for column, varies in columns if varies], axis=0)
        else:
            given = [
                [own_leaf(np.asarray(x)).view(Measured) if varies else own_leaf(x) for x in column]
                for column, varies in columns
            ]
            lengths = [
                int(call(self.measure, self.padding.structure.unflatten(row)))
                for row in zip(*given, strict=True)
            ]
        return [bisect.bisect_right(self.boundaries, length) for length in lengths]

    def _batches(self, buckets: np.ndarray, ended: bool) -> list[np.ndarray]:
        """The rows of each full batch, in the order that they filled up, and at the end the short ones."""
        full, short = [], []
        for bucket, size in enumerate(self.sizes):
            rows = np.flatnonzero(buckets == bucket)
            *whole, rest = np.split(rows, range(size, len(rows) + 1, size))
            full += whole
            short += [rest] if ended and len(rest) and not self.drop_remainder else []
        return sorted(full, key=lambda rows: rows[-1]) + short

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        buckets, *fields = addresses.columns()
        block = self.padding.structure.unflatten([join(list(field)) for field in fields])
        return self.padding.batches(
            block, list(map(len, fields[0])), [(*self.boundaries, 0)[i] for i in buckets]
        )


def bucketed(
    stage: Stage,
    measure: Callable[..., int] | None,
    boundaries: Sequence[int],
    sizes: Array,
    padding: Padding,
    drop_remainder: bool,
) -> Stage:
    check_lanes(stage, None, "bucket_by_sequence_length()")
    edges = tuple(integer(edge, "A bucket boundary", 1) for edge in boundaries)
    if sorted(set(edges)) != list(edges):
        raise ArgumentError(f"bucket_boundaries must increase, but they are {list(edges)}.")
    sizes = [sizes] * (len(edges) + 1) if np.ndim(sizes) == 0 else sizes
    if len(sizes) != len(edges) + 1:
        raise ArgumentError(
            f"{len(edges)} boundaries make {len(edges) + 1} buckets, but there are {len(sizes)} batch sizes."
        )
    counts = tuple(integer(n, "A bucket's batch size", 1) for n in sizes)
    return Bucket(stage, measure, edges, counts, drop_remainder, padding)
