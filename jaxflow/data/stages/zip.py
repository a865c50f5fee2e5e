"""`zip`: the inputs' elements side by side."""

import dataclasses
import itertools
import operator
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property

import jax
import numpy as np

from jaxflow.core.aliases import Address, Array, Block, Cursor, Element, ElementSpec, TreeDef
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import ArgumentError
from jaxflow.core.keys import Key
from jaxflow.core.pytree import pytree, static
from jaxflow.data.functions.deferred import Deferred, OwnRows, deferred, side_by_side
from jaxflow.data.protocol.extent import INFINITE, UNKNOWN, Extent
from jaxflow.data.protocol.measuring import Measure, measure_of
from jaxflow.data.protocol.shapes import Runs, Shapes
from jaxflow.data.protocol.stage import Combining, Pulled, Stage, first_cursor, pull, variant_at
from jaxflow.data.protocol.stored_blocks import StoredBlocks, stored_blocks
from jaxflow.data.protocol.traits import Traits


@pytree
class Zip(Combining):
    """A variant is the inputs' variants as the digits of one number."""

    structure: TreeDef = static()

    name = "zip"

    def describe(self) -> str:
        return f"zip({len(self.parts)} inputs)"

    @cached_property
    def extent(self) -> Extent:
        extents = [part.extent for part in self.parts]
        lengths = [each.length for each in extents]
        shortest = min((length for length in lengths if length >= 0), default=INFINITE)
        return Extent.of(
            extents,
            UNKNOWN if UNKNOWN in lengths and shortest else shortest,
            min(each.indexable_prefix for each in extents),
            bound=min((each.bound for each in extents if each.bound is not None), default=None),
            may_not_end=all(each.may_not_end for each in extents),
        )

    @cached_property
    def traits(self) -> Traits:
        crowded = not super().traits.host_reason and self._digit_values[-1] > MAX_INDEX
        return Traits.of(
            [part.traits for part in self.parts], "a zip of too many shapes" if crowded else None
        )

    @cached_property
    def _digit_values(self) -> list[int]:
        return list(itertools.accumulate((part.shapes.count for part in self.parts), operator.mul, initial=1))

    def _join(self, variants: Iterable[Array]) -> Array:
        return sum(variant * value for variant, value in zip(variants, self._digit_values, strict=False))

    def _split(self, variant: int) -> list[int]:
        return [
            variant // value % part.shapes.count
            for part, value in zip(self.parts, self._digit_values, strict=False)
        ]

    @cached_property
    def shapes(self) -> Shapes:
        each, length = [part.shapes for part in self.parts], self.extent.length
        usual, varied = (
            [shapes.usual for shapes in each],
            [i for i, shapes in enumerate(each) if not shapes.single],
        )
        zipped = Shapes(
            self._digit_values[-1], (self._join(usual),), guessed=any(shapes.guessed for shapes in each)
        )
        runs = (
            [part.shapes.order(part.extent.length, length) for part in self.parts] if length > 0 else [None]
        )
        if not varied:
            return zipped
        if None not in runs:
            return zipped.in_order(self._side_by_side([each or () for each in runs]))
        if len(varied) == 1 and not each[at := varied[0]].open:
            known = (self._join([*usual[:at], variant, *usual[at + 1 :]]) for variant in each[at].known)
            return dataclasses.replace(zipped, known=tuple(known))
        # Which shapes meet is not known, and a function may fail on a pair that never does.
        shown = [shapes.representative for shapes in each]
        examples = (
            self._join(some[min(i, len(some) - 1)] for some in shown) for i in range(max(map(len, shown)))
        )
        return dataclasses.replace(zipped, examples=tuple(examples))

    def _side_by_side(self, runs: list[Runs]) -> list[tuple[int, int]]:
        queues, joined = [[list(run) for run in reversed(each)] for each in runs], []
        while all(queues):
            size = min(queue[-1][1] for queue in queues)
            joined.append((self._join([queue[-1][0] for queue in queues]), size))
            for queue in queues:
                queue[-1][1] -= size
                if not queue[-1][1]:
                    queue.pop()
        return joined

    def variant_spec(self, variant: int) -> ElementSpec:
        pieces = zip(self.parts, self._split(variant), strict=True)
        return self.structure.unflatten([part.variant_spec(its) for part, its in pieces])

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        return tuple(part.locate(engine, key, indices) for part in self.parts)

    def stored_blocks(self) -> StoredBlocks:
        """The blocks are those of the first input that has any."""
        each = list(map(stored_blocks, self.parts))
        edges = (
            np.unique(np.minimum(its.edges, self.extent.length)) for its in each if its.edges is not None
        )
        return StoredBlocks(
            next(edges, None),
            tuple(column for its in each for column in its.columns),
            lambda own: [found for its in each for found in its.rows(own)],
        )

    def open(self, engine: Engine, key: Key) -> Cursor:
        return tuple(first_cursor(part, engine, key) for part in self.parts)

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        cursors, addresses = [], []
        for part, inner in zip(self.parts, cursor, strict=True):
            inner, pulled, want = pull(part, engine, key, inner, want, capacity)
            cursors.append(inner)
            addresses.append(pulled)
        return tuple(cursors), tuple(addresses), want

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        return tuple(part.blank(engine, size, located or self.extent.cursor_is_index) for part in self.parts)

    def variant_of(self, address: Address) -> Array:
        return self._join(map(variant_at, self.parts, address))

    def fetch(self, address: Address, variant: int) -> Element:
        pieces = zip(self.parts, address, self._split(variant), strict=True)
        return self.structure.unflatten([part.fetch(inner, its) for part, inner, its in pieces])

    def measure(self, leaf: int) -> Measure | None:
        counts = [len(jax.tree.leaves(part.spec)) for part in self.parts]
        index, its = [(index, its) for index, count in enumerate(counts) for its in range(count)][leaf]
        measure = measure_of(self.parts[index], its)
        return None if measure is None else lambda addresses: measure(addresses[index])

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        pieces = zip(self.parts, addresses, strict=True)
        return self.structure.unflatten([part.fetch_block(engine, inner) for part, inner in pieces])

    def defer(self, own_rows: OwnRows, batched: bool) -> Deferred:
        return side_by_side(self.structure, [deferred(part, own_rows, batched) for part in self.parts])


def zipped(parts: Sequence[Stage], structure: TreeDef) -> Stage:
    seen: dict[Hashable, tuple[int, int]] = {}
    for index, part in enumerate(parts):
        for token, signature in part.randomness.draws:
            other, identity = seen.setdefault(signature, (index, token.identity))
            if signature is not None and other != index and identity != token.identity:
                raise ArgumentError(
                    f"zip(): inputs {other} and {index} each have a random stage of their own with no seed, and "
                    "the two would draw alike.\n    for independent draws give them different seeds, as in "
                    "seed=1 and seed=2\n    to keep them aligned give them the same seed, or zip first"
                )
    return Zip(tuple(parts), structure)
