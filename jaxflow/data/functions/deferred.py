"""Moving a host pipeline's last traced maps into the training step.

The host then sends what it read (bytes, not the floats made from them), the maps fuse with the step,
and each of several processes can read its own rows alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.core.aliases import Address, Block, Element
from jaxflow.core.engine import HostEngine
from jaxflow.core.keys import Key, jax_key
from jaxflow.core.pytree import pytree, static
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.protocol.measuring import Measure, measure_of
from jaxflow.data.protocol.stage import Stage, Unary
from jaxflow.data.protocol.traits import Cost

OwnRows = Callable[[int], np.ndarray] | None  # from a batch's size to the rows that this process needs


@pytree
class Pending:
    """A function still to apply to each element, or to each row of a batch."""

    function: UserFunction
    per_row: bool = static()


class Deferred(NamedTuple):
    """A way to fetch `(raw elements, a key for each of pending)` at a stage's addresses."""

    fetch_block: Callable[[HostEngine, Address], Block]
    pending: tuple[Pending, ...]
    cost: Callable[[], Cost]


def deferred(stage: Stage, own_rows: OwnRows, batched: bool = False) -> Deferred:
    """A stage that can leave work undone, or let its input do so, has a method `defer` with these arguments."""
    found = getattr(stage, "defer", lambda *_: None)(own_rows, batched)
    return found or Deferred(
        lambda engine, addresses: (stage.fetch_block(engine, addresses), ()), (), lambda: stage.cost
    )


class Reordering(Unary):
    """A stage whose addresses and elements are its input's."""

    def defer(self, own_rows: OwnRows, batched: bool) -> Deferred:
        return deferred(self.parent, own_rows, batched)

    def measure(self, leaf: int) -> Measure | None:
        return measure_of(self.parent, leaf)


def finish(pending: tuple[Pending, ...], raw: Element) -> Element:
    """The real element, from one that was deferred."""
    element, keys = raw
    for one, key in zip(pending, keys, strict=True):

        def apply(element: Element, key: Key | None, function: UserFunction = one.function) -> Element:
            return function(element, *(() if key is None else (jax_key(key),)))

        element = (jax.vmap(apply) if one.per_row else apply)(element, key)
    return element
