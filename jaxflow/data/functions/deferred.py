"""Leaving a host pipeline's last traced maps to its reader, and a batch's rows to the processes that need them.

The host then sends what it read (bytes, not the floats made from them), the maps run on the accelerator,
in `fit` as part of the step, and each of several processes can read its own rows alone.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxflow.core.aliases import Address, Block, TreeDef
from jaxflow.core.engine import HostEngine
from jaxflow.core.pytree import pytree
from jaxflow.data.functions.chain import Pending
from jaxflow.data.protocol.measuring import Measure, measure_of
from jaxflow.data.protocol.stage import Stage, Unary
from jaxflow.data.protocol.traits import Cost

OwnRows = Callable[[int], np.ndarray] | None  # from a batch's size to the rows that this process needs


@pytree
class Share:
    """In a block, in place of a column of batches: this process's rows of each."""

    rows: Block
    # An empty array for each batch, as long as the whole of it, so that sizes count as shapes do.
    whole: Block


class Deferred(NamedTuple):
    """A way to fetch `(raw elements, a key for each of pending)` at a stage's addresses."""

    fetch_block: Callable[[HostEngine, Address], Block]
    pending: tuple[Pending, ...]
    cost: Callable[[], Cost]
    # The stages that need whole batches in every process, and why.
    unshared: tuple[tuple[Stage, str], ...] = ()


def deferred(stage: Stage, own_rows: OwnRows = None, batched: bool = False) -> Deferred:
    """A stage that can leave work undone, or let its input do so, has a method `defer` with these arguments."""
    found = getattr(stage, "defer", lambda *_: None)(own_rows, batched)
    if found or batched or not stage.traits.host_reason:
        return found or undeferred(stage)
    return undeferred(stage)._replace(unshared=((stage, "it works on whole batches"),))


def undeferred(stage: Stage) -> Deferred:
    return Deferred(
        lambda engine, addresses: (stage.fetch_block(engine, addresses), ()), (), lambda: stage.cost
    )


def side_by_side(structure: TreeDef, parts: Sequence[Deferred]) -> Deferred:
    """For an element that has these parts, and an address for each."""

    def fetch_block(engine: HostEngine, addresses: Address) -> Block:
        pairs = zip(parts, addresses, strict=True)
        blocks, keys = zip(*(part.fetch_block(engine, its) for part, its in pairs), strict=True)
        return structure.unflatten(blocks), sum(keys, ())

    def cost() -> Cost:
        elements, addresses, guesses = zip(*(part.cost() for part in parts), strict=True)
        return Cost(sum(elements), sum(addresses), any(guesses))

    pending = tuple(
        one._replace(within=((structure, child), *one.within))
        for child, part in enumerate(parts)
        for one in part.pending
    )
    return Deferred(fetch_block, pending, cost, sum((part.unshared for part in parts), ()))


class Reordering(Unary):
    """A stage whose addresses and elements are its input's."""

    def defer(self, own_rows: OwnRows, batched: bool) -> Deferred:
        return deferred(self.parent, own_rows, batched)

    def measure(self, leaf: int) -> Measure | None:
        return measure_of(self.parent, leaf)
