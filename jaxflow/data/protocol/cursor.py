"""The special parts of cursors and addresses. Everything else in them is tuples, dicts and integers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core.columns import object_array
from jaxflow.core.errors import DataError

REJECTED, OVERFLOWED = 1, 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fault:
    """Why a stream had to stop, or 0. Compiled code cannot raise, so the reader does."""

    code: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scratch:
    """Something a stage can rebuild, and so leaves out of a saved state.

    Restored, it is None on the host and all zeros on the device.
    """

    value: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Held:
    """An address that holds the element itself.

    On the device, `slots` has a place for each form and `form` says which is in use.
    On the host, it is an object array of `(treedef, leaves)`, or of a `Promise` whose row is in `form`.
    """

    form: Any
    slots: Any

    def kept_slots(self) -> Any:
        """`slots`, with each promise replaced by its element."""
        if self.form is None or not isinstance(self.slots, np.ndarray):
            return self.slots
        pairs = zip(self.slots.flat, self.form.flat, strict=True)
        kept = (slot.element(row) if isinstance(slot, Promise) else slot for slot, row in pairs)
        return object_array(kept).reshape(self.slots.shape)


@dataclass(eq=False)
class Promise:
    """A block of `count` elements that is built when it is read, so that a reader of it all needs no copy."""

    build: Callable[[], Any]
    count: int

    @cached_property
    def _flat(self) -> tuple[list[np.ndarray], Any]:
        return jax.tree.flatten(self.build())

    def element(self, row: int) -> tuple[Any, "Row"]:
        columns, structure = self._flat
        return structure, Row(columns, row)


class Row:
    """The leaves of a held element, left where they are in a block's columns."""

    __slots__ = ("columns", "index")

    def __init__(self, columns: list[np.ndarray], index: int) -> None:
        self.columns, self.index = columns, index

    def __iter__(self) -> Iterator[Any]:
        return (column[self.index] for column in self.columns)


def faults_in(cursor: Any) -> list[Any]:
    nodes = jax.tree.leaves(cursor, is_leaf=lambda node: isinstance(node, Fault | Scratch))
    return [node.code for node in nodes if isinstance(node, Fault)]


def has_fault(cursor: Any) -> Any:
    return sum(faults_in(cursor), np.int32(0)) > 0


def raise_fault(codes: list[Any], max_rejections: int) -> None:
    """Raise the error that the first nonzero of `codes` stands for."""
    for code in jax.device_get(codes):
        if code == REJECTED:
            raise DataError(
                f"An endless dataset rejected {max_rejections} elements in a row, so its filter or flat_map "
                "may never let another through. Check its function, or raise the limit with "
                "with_options(jf.Options(max_rejections=...))."
            )
        if code == OVERFLOWED:
            raise DataError(
                "enumerate() has counted past what JAX's int32 can hold.\n"
                '    first call:  jax.config.update("jax_enable_x64", True)'
            )
