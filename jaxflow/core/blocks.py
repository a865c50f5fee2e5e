"""Between elements and blocks (see `columns`) on the host."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxflow.core.aliases import Array, Element, TreeDef
from jaxflow.core.columns import object_array
from jaxflow.core.errors import DataError
from jaxflow.core.sequences import Scattered, Sequences, are_alike, compacted
from jaxflow.core.spec import field_name, is_numeric

# A read-only row this large, such as a whole mapped corpus, is not worth copying so that it can be written to.
_TOO_LARGE_TO_COPY = 2**24
# Several times as quick as sys.getsizeof.
_size_of = operator.methodcaller("__sizeof__")
_LEAVES = (str, bytes, np.generic, np.ndarray)


def is_itemised(column: Any) -> bool:
    """Whether a column gives one Python object for each row."""
    return column.dtype == object and column.ndim == 1


def has_uneven_lists(column: Any) -> bool:
    """Whether some row is an array of arrays, as a list of lists that differ in length is read."""
    if isinstance(column, Sequences) or column.dtype != object or not len(column):
        return False
    return isinstance(column[0], np.ndarray) and any(map(_holds_arrays, column))


def _holds_arrays(row: Any) -> bool:
    return (
        isinstance(row, np.ndarray) and row.dtype == object and isinstance(next(row.flat, None), np.ndarray)
    )


def refuse_uneven_lists(block: Any, stage: str) -> None:
    for path, column in jax.tree.leaves_with_path(block):
        if has_uneven_lists(column):
            raise DataError(
                f"{stage} needs arrays, but {field_name(path)} holds a list of lists that differ in length.\n"
                "    pad them with host_map(), or give their values and their lengths as two fields"
            )


def block_size(block: Any) -> int:
    return len(jax.tree.leaves(block)[0])


def block_bytes(block: Any) -> int:
    """About how much memory a block takes."""
    total = 0
    for column in jax.tree.leaves(block):
        if isinstance(column, Sequences):
            total += column.nbytes
        elif column.dtype != object:
            total += column.nbytes if column.strides[0] else column[:1].nbytes
        elif column.size:
            items = column.flat[:: 1 if column.size <= 256 else column.size // 64].tolist()
            sizes = map(_size_of if isinstance(items[0], str | bytes) else _item_bytes, items)
            total += sum(sizes) * column.size // len(items)
    return total


def _item_bytes(item: Any) -> int:
    return item.nbytes if hasattr(item, "nbytes") else sys.getsizeof(item)


def column_of(items: Sequence[Any] | np.ndarray) -> np.ndarray:
    """A dense array if `items` are NumPy values of one shape, else an object array."""
    first = items[0]
    if isinstance(first, np.ndarray | np.generic) and not isinstance(first, str | bytes):
        kind, shape = type(first), first.shape
        if set(map(type, items)) == {kind} and (
            isinstance(first, np.generic) or all(item.shape == shape for item in items)
        ):
            return np.array(items, dtype=object if first.dtype == object else None)
    return object_array(items)


def dense(column: Any, place: str) -> np.ndarray:
    """A column as one array, which its rows' shapes must allow."""
    if not is_itemised(column) or not len(column) or not hasattr(column[0], "shape"):
        return np.asarray(column)
    shapes = list(dict.fromkeys(item.shape for item in column))
    if len(shapes) > 1:
        raise DataError(
            f"{place} has shapes {shapes[0]} and {shapes[1]}, which cannot be stacked. "
            "Use padded_batch(), or give the elements one shape first, with host_map() or from_source(transform=)."
        )
    return np.array([np.asarray(item) for item in column], dtype=column[0].dtype)


def leaves_like(structure: TreeDef, tree: Element) -> list[Array]:
    """`structure.flatten_up_to(tree)`, whose own error would print all of `tree`."""
    try:
        return structure.flatten_up_to(tree)  # type: ignore[no-any-return]
    except ValueError:
        found = jax.tree.structure(tree, is_leaf=lambda node: isinstance(node, list))
        raise ValueError(f"it has the structure {found}, not {structure}") from None


def block_of(elements: Sequence[Any], place: str) -> Any:
    """The block of one or more elements whose leaves are NumPy values."""
    structure = jax.tree.structure(elements[0])
    try:
        rows = [leaves_like(structure, element) for element in elements]
    except ValueError as error:
        raise DataError(f"{place}: elements must have one structure ({error})") from error
    return structure.unflatten([column_of(items) for items in zip(*rows, strict=True)])


def elements_of(block: Any) -> list[Any]:
    columns, structure = jax.tree.flatten(block)
    if jax.tree_util.treedef_is_leaf(structure):
        return list(block)
    return list(map(structure.unflatten, zip(*columns, strict=True)))


def take_rows(block: Any, rows: Any) -> Any:
    return jax.tree.map(lambda column: column[rows], block)


def merge_rows(parts: Sequence[tuple[np.ndarray, Any]]) -> Any:
    """One block from `(rows, block)` pairs, whose rows together are `range(n)`."""
    if len(parts) == 1:
        return parts[0][1]
    size = sum(len(rows) for rows, _ in parts)

    def merge(*given: Any) -> np.ndarray | Sequences:
        if are_alike(given):
            order = np.empty(size, np.int64)
            order[np.concatenate([rows for rows, _ in parts])] = np.arange(size)
            return Scattered.of(given)[order]
        columns = _alike(given)
        merged = np.empty((size, *columns[0].shape[1:]), np.result_type(*{c.dtype for c in columns}))
        for (rows, _), column in zip(parts, columns, strict=True):
            merged[rows] = column
        return merged

    return jax.tree.map(merge, *(block for _, block in parts))


def join(blocks: Sequence[Any]) -> Any:
    """These blocks end to end."""
    if len(blocks) == 1:
        return blocks[0]

    def joined(*columns: Any) -> Any:
        if all(type(each) is Sequences and each.values is columns[0].values for each in columns):
            return Sequences(columns[0].values, *Scattered.of(columns).places[2:])
        return compacted(*columns) if are_alike(columns) else np.concatenate(_alike(columns))

    return jax.tree.map(joined, *blocks)


def _alike(columns: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Columns that can be merged: all dense with rows of one shape, or all with an object for each row."""
    if len({(column.shape[1:], column.dtype == object) for column in columns}) > 1:
        return [object_array(column) for column in columns]
    return columns


def rows_by_shape(columns: Sequence[np.ndarray], size: int) -> list[np.ndarray]:
    """The rows of a block, grouped so that each of `columns` has one shape in a group."""
    varied = [column for column in columns if is_itemised(column)]
    if not varied:
        return [np.arange(size)]
    groups: dict[Any, list[int]] = {}
    for row, items in enumerate(zip(*varied, strict=True)):
        groups.setdefault(tuple(getattr(item, "shape", ()) for item in items), []).append(row)
    return [np.array(rows) for rows in groups.values()]


def to_numpy(leaf: Any) -> Any:
    """A leaf that user code made, as a NumPy value, `str` or `bytes`."""
    if isinstance(leaf, str | bytes):
        return leaf.item() if isinstance(leaf, np.generic) else leaf
    array = np.asarray(leaf)
    if array.dtype.kind in "UST":
        # From the original, since NumPy's own strings lose trailing zeros and make text of numbers.
        array = np.array(leaf, dtype=object)
        kind = bytes if array.size and isinstance(array.flat[0], bytes) else str
        if not all(isinstance(item, kind) for item in array.flat):
            raise ValueError("it mixes text with other values")
    return array if array.ndim else array[()]


def own_leaf(leaf: Any) -> Any:
    """A leaf that plain Python may change, without changing its source or another element."""
    if not isinstance(leaf, np.ndarray) or (leaf.nbytes > _TOO_LARGE_TO_COPY and not leaf.flags.writeable):
        return leaf
    if _holds_arrays(leaf):
        return object_array(map(own_leaf, leaf.flat)).reshape(leaf.shape)
    return np.array(leaf)


def own_copy(element: Any) -> Any:
    if isinstance(element, _LEAVES):
        return own_leaf(element)
    return jax.tree.map(own_leaf, element)


def is_device_ready(leaf: Any) -> bool:
    """Whether a leaf of a host element is made of numbers."""
    return hasattr(leaf, "dtype") and is_numeric(leaf.dtype)
