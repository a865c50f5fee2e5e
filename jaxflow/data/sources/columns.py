"""`from_tensor_slices` and `from_tensors`: arrays go to the device if they all can, and else stay as columns."""

import dataclasses
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core.aliases import Address, Block, Element, ElementSpec
from jaxflow.core.blocks import block_bytes, to_numpy
from jaxflow.core.columns import ArrayColumn, Column, mapped_file, object_array
from jaxflow.core.device import to_device
from jaxflow.core.engine import HostEngine
from jaxflow.core.errors import DataError
from jaxflow.core.lazy import LazyColumn
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import device_dtype, field_name, is_numeric
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import check_length
from jaxflow.data.protocol.measuring import Measure, measure_of
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.protocol.stored_blocks import StoredBlocks, blocks_of
from jaxflow.data.protocol.traits import Traits
from jaxflow.data.protocol.unused import Leaves, left_blank
from jaxflow.data.sources.arrays import Constant, RowSource, Slices
from jaxflow.data.sources.lazy_arrays import is_sliceable, lazy_column


@pytree
class Columns(RowSource):
    columns: Element = static()  # a pytree of `Column`
    unused: Leaves = static(default=frozenset())

    name = "from_tensor_slices"
    traits = Traits.of([], "host columns (a memory map, a file, strings or a Ragged)")

    def row_count(self) -> int:
        return len(jax.tree.leaves(self.columns)[0])

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies(columns=jax.tree.leaves_with_path(self.columns))

    def variant_spec(self, variant: int) -> ElementSpec:
        return jax.tree.map(lambda column: column.spec, self.columns)

    def measure(self, leaf: int) -> Measure | None:
        columns = jax.tree.leaves(self.columns)
        return measure_of(
            *[(each, i) for each in columns for i in range(len(jax.tree.leaves(each.spec)))][leaf]
        )

    @cached_property
    def can_skip_fields(self) -> bool:
        return any(isinstance(column, LazyColumn) for column in jax.tree.leaves(self.columns))

    def without(self, leaves: Leaves) -> Stage:
        saves = self.can_skip_fields and leaves != self.unused
        return dataclasses.replace(self, unused=leaves) if saves else self

    @cached_property
    def _needed(self) -> Element:
        """The columns, with blanks in place of what is lazy and unused."""
        (columns, structure), needed, start = jax.tree.flatten(self.columns), [], 0
        for column in columns:
            count = len(jax.tree.leaves(column.spec))
            own = {leaf - start for leaf in self.unused if start <= leaf < start + count}
            needed.append(column.without(own) if own and isinstance(column, LazyColumn) else column)
            start += count
        return structure.unflatten(needed)

    def stored_blocks(self) -> StoredBlocks:
        edges = blocks_of(jax.tree.leaves(self.columns)).edges
        return blocks_of(jax.tree.leaves(self._needed))._replace(edges=edges)

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        columns = self._needed if left_blank(self.unused, engine) else self.columns
        block = jax.tree.map(lambda column: engine.read(column, addresses), columns)
        if self.cost.is_guess:
            engine.note_bytes(block_bytes(block))
        return block


def _as_one_array(value: Any) -> np.ndarray:
    """A list, table or other array-like as one array, unless that would round integers that lie among floats."""
    array = np.asarray(value)
    names = getattr(value, "column_names", getattr(value, "columns", None))
    repair = (
        "Give each column its own dtype, with dict(frame)" if names is not None else "Make separate arrays"
    )
    if (
        array.dtype == object
        and names is not None
        and not all(isinstance(x, str | bytes) for x in array.flat)
    ):
        raise DataError(f"is a table whose columns have different types. {repair}.")
    if array.dtype.kind != "f" or not array.size or not (np.abs(array) > 2**24).any():
        return array
    if names is not None:
        parts = [np.asarray(value[name]) for name in names]
        integers = [
            item for part in parts if part.dtype.kind in "iu" for item in part[np.abs(part) > 2**24].tolist()
        ]
    else:
        items = np.array(value, dtype=object)[np.abs(array) > 2**24]
        integers = [int(item) for item in items if isinstance(item, int | np.integer)]
    dtype = device_dtype(array.dtype)
    for integer in integers:
        if int(dtype.type(integer)) != integer:
            raise DataError(
                f"has the integer {integer} among floats, and {dtype.name} would round it. {repair}."
            )
    return array


def _arrays(tree: Any, label: str, lazy: bool = False) -> tuple[Any, bool]:
    """`tree` with lists as arrays, and whether it has to stay on the host."""

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and type(leaf) is not np.ndarray and np.ma.is_masked(leaf):
            raise DataError(
                f"{label}: {field_name(path)} has masked values. Replace them with .filled(value)."
            )
        if isinstance(leaf, Column | jax.Array | np.ndarray):
            return leaf
        items = jax.tree.leaves(leaf) if isinstance(leaf, list) else []
        if any(isinstance(item, jax.core.Tracer) for item in items):
            return jax.numpy.asarray(leaf)
        try:
            if lazy and is_sliceable(leaf):
                return lazy_column(leaf)
            if lazy and hasattr(leaf, "keys"):
                raise DataError("is a group of arrays. Give a dict of those that you want.")
            if any(isinstance(item, str | bytes) for item in items):
                if len({isinstance(item, str) for item in items}) > 1 or not all(
                    isinstance(i, str | bytes) for i in items
                ):
                    raise ValueError("it mixes text with other values")
                array = np.array(leaf, dtype=object)
                if array.size != len(items):
                    raise ValueError("its rows differ in length")
                return array
            return np.array(leaf, dtype=object) if isinstance(leaf, str | bytes) else _as_one_array(leaf)
        except DataError as error:
            raise DataError(f"{label}: {field_name(path)} {error}") from None
        except ValueError as error:
            raise DataError(
                f"{label}: {field_name(path)} is not one array ({error}). A list is an array: use a tuple or "
                "dict for several fields, and jf.Ragged.from_list() for sequences of differing lengths."
            ) from error

    tree = jax.tree.map_with_path(convert, tree, is_leaf=lambda node: isinstance(node, list))
    leaves = jax.tree.leaves_with_path(tree)
    if not leaves:
        raise DataError(f"{label} was given no arrays.")
    for path, leaf in leaves:
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:
            odd = next((item for item in leaf.flat if not isinstance(item, str | bytes)), "")
            if isinstance(odd, int) and abs(odd) >= 2**63:
                raise DataError(f"{label}: {field_name(path)} holds {odd}, too big even with jax_enable_x64.")
            if not isinstance(odd, str):
                raise DataError(
                    f"{label}: {field_name(path)} holds a {type(odd).__name__} object, not numbers or text. "
                    "Use NaN for a gap, jf.Ragged.from_list() for sequences, or from_source() for records."
                )
    return tree, lazy or any(
        isinstance(x, Column) or not is_numeric(x.dtype) or mapped_file(x) is not None for _, x in leaves
    )


def slices_of(tree: Any, lazy: bool = False) -> Stage:
    """The stage whose elements are the rows of these arrays, on the device if they all can be."""
    label = "from_tensor_slices()"
    tree, on_host = _arrays(tree, label, lazy)
    sizes = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not isinstance(leaf, Column) and leaf.ndim == 0:
            raise DataError(
                f"{label}: {field_name(path)} is a scalar, which has no rows. Use from_tensors()."
            )
        sizes[field_name(path)] = check_length(len(leaf), label)
    if len(set(sizes.values())) > 1:
        counts = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise DataError(f"{label}: all arrays must have the same number of rows, but {counts}.")
    if not on_host:
        return Slices(to_device(tree, label))
    return Columns(jax.tree.map(lambda x: x if isinstance(x, Column) else ArrayColumn(np.asarray(x)), tree))


def constant_of(tree: Any) -> Stage:
    """The stage whose one element is `tree`."""
    tree, on_host = _arrays(tree, "from_tensors()")
    if not on_host:
        return Constant(to_device(tree, "from_tensors()"))
    return Columns(jax.tree.map(lambda leaf: ArrayColumn(np.asarray(leaf)[None]), tree))


def rows_of(element: Any) -> Stage:
    """The stage over the rows of one host element."""

    def column(leaf: Any) -> Column:
        return ArrayColumn(object_array([leaf]) if isinstance(leaf, str | bytes) else to_numpy(leaf))

    return Columns(jax.tree.map(column, element))
