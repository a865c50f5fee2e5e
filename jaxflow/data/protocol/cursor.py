"""The special parts of cursors. Everything else in them is named tuples, integers and addresses."""

from collections.abc import Callable, Sized
from typing import Any

import jax
import numpy as np

from jaxflow.core.aliases import Array, Cursor
from jaxflow.core.counter import Counter
from jaxflow.core.errors import DataError
from jaxflow.core.pytree import pytree

REJECTED, OVERFLOWED, EMPTY_PART = np.int32(1), np.int32(2), np.int32(3)


@pytree
class Fault:
    """Why a stream had to stop, or 0. Compiled code cannot raise, so the reader does."""

    code: Array = np.int32(0)


@pytree
class MixedRows:
    """How many rows a `mix` has given, marked so that a restored cursor can be held against new weights."""

    count: Counter
    mixture: Array


@pytree
class Scratch:
    """Something a stage can rebuild, and so leaves out of a saved state.

    Restored, it is None on the host and all zeros on the device.
    """

    value: Any = None


NOTHING = Scratch()


@pytree
class Lookahead:
    """A place in something that is read ahead in blocks: `used` items past `state`.

    Only those two are saved, and a resumed reader loads the block again, wherever it is then cut.
    """

    state: Cursor
    used: int = 0
    ahead: Scratch = NOTHING  # the state after the block, and its items

    @property
    def items(self) -> Any:
        """The block that is loaded, if one is."""
        return self.ahead.value and self.ahead.value[1]

    @property
    def unused(self) -> int:
        return len(self.items) - self.used if self.ahead.value else 0

    def loaded(self, load: Callable[[Cursor], tuple[Cursor, Sized | None]]) -> "Lookahead":
        """The same place, with `items[used]` the next item. At the end, where `load` gives None, none is `unused`."""
        state, used, ahead = self.state, self.used, self.ahead.value
        while True:
            after, items = ahead = ahead or load(state)
            if items is None:
                return Lookahead(after)
            if used < len(items):
                return Lookahead(state, used, Scratch(ahead))
            state, used, ahead = after, used - len(items), None

    def using(self, count: int) -> "Lookahead":
        """The place `count` items on in the block that is loaded."""
        if count == self.unused:
            return Lookahead(self.ahead.value[0])
        return Lookahead(self.state, self.used + count, self.ahead)


def faults_in(cursor: Cursor) -> list[Array]:
    nodes = jax.tree.leaves(cursor, is_leaf=lambda node: isinstance(node, Fault | Scratch))
    return [node.code for node in nodes if isinstance(node, Fault)]


def has_fault(cursor: Cursor) -> Array:
    return sum(faults_in(cursor), np.int32(0)) > 0


def fault_error(cursor: Cursor, max_rejections: int) -> DataError | None:
    """The error that the first fault in `cursor` stands for."""
    for code in jax.device_get(faults_in(cursor)):
        if code == REJECTED:
            return DataError(
                f"An endless dataset rejected {max_rejections} elements in a row, so its filter or flat_map "
                "may never let another through. Check its function, or raise the limit with "
                "with_options(jf.Options(max_rejections=...))."
            )
        if code == EMPTY_PART:
            return DataError("One of the datasets given to mix() turned out to be empty. Leave it out.")
        if code == OVERFLOWED:
            return DataError(
                "enumerate() has counted past what JAX's int32 can hold.\n"
                '    first call:  jax.config.update("jax_enable_x64", True)'
            )
    return None
