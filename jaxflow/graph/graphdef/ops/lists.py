"""TensorArray and TensorList ops. A TensorArray's flow tensor carries the list, and its handle nothing."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.graph.graphdef.nodes import Node
from jaxflow.graph.graphdef.ops.table import Op, anywhere
from jaxflow.graph.graphdef.values import (
    NeedsValue,
    as_value,
    checked_shape,
    device_dtype,
    known,
    operand,
    sizes,
)

_MOST_ITEMS = 2**24


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class TensorList:
    """Arrays, either stacked or as a tuple with `None` where nothing has been written."""

    items: Any
    dtype: Any = field(metadata={"static": True})
    declared_shape: Any = field(default=None, metadata={"static": True})
    grows: bool = field(default=False, metadata={"static": True})

    @property
    def length(self) -> Any:
        """The number of items."""
        return len(self.items) if isinstance(self.items, tuple) else self.items.shape[0]

    def item_shape(self) -> tuple[Any, ...] | None:
        """The shape of an item, if one has been written or the graph states it in full."""
        if not isinstance(self.items, tuple):
            return self.items.shape[1:]
        written = next((item.shape for item in self.items if item is not None), None)
        is_stated = self.declared_shape is not None and -1 not in self.declared_shape
        return self.declared_shape if written is None and is_stated else written

    def with_item_shape(self, shape: Any) -> "TensorList":
        """The list, with zeros of `shape` for what has not been written, if it knew no shape."""
        if shape is None or shape == -1 or self.item_shape() is not None:
            return self
        return dataclasses.replace(self, declared_shape=tuple(shape))

    def stack(self) -> Any:
        """The items as one array."""
        if not isinstance(self.items, tuple):
            return self.items
        if all(item is None for item in self.items):
            return self._zeros(len(self.items))
        return _joined("stack", [self._zeros() if item is None else item for item in self.items])

    def dense(self) -> "TensorList":
        """The list in the one form that a compiled loop can carry."""
        shapes = {item.shape for item in jax.tree.leaves(self.items)}
        if self.item_shape() is None or len(shapes) > 1:
            raise NeedsValue
        return TensorList(self.stack(), self.dtype, None, self.grows)

    def read(self, index: Any) -> Any:
        """One item."""
        if isinstance(index, jax.core.Tracer):
            return jax.lax.dynamic_index_in_dim(operand(self.dense().items), index, keepdims=False)
        item = self.items[self._checked(index)]
        return self._zeros() if item is None else as_value(item)

    def write(self, index: Any, item: Any) -> "TensorList":
        """The list with one item replaced, or added if the list grows."""
        if isinstance(index, jax.core.Tracer):
            dense = self.with_item_shape(item.shape).dense()
            if self.grows or dense.item_shape() != item.shape:
                raise NeedsValue(index)
            items = jax.lax.dynamic_update_index_in_dim(operand(dense.items), operand(item), index, 0)
            return dataclasses.replace(dense, items=items)
        whole = self.resized(max(self.length, int(index) + 1) if self.grows else self.length)
        index = whole._checked(index)
        return dataclasses.replace(whole, items=(*whole.items[:index], item, *whole.items[index + 1 :]))

    def resized(self, length: int) -> "TensorList":
        """The list as a tuple, cut or extended to `length`."""
        if not 0 <= length <= _MOST_ITEMS:
            raise ValueError(f"a list cannot have {length} items")
        items = self.items[:length]
        items = items if isinstance(items, tuple) else tuple(map(as_value, items))
        return dataclasses.replace(self, items=items + (None,) * (length - len(items)))

    def gather(self, indices: Any) -> Any:
        """The items at `indices`, as one array."""
        if _is_whole(indices, self.length):
            return self.stack()
        if isinstance(indices, jax.core.Tracer):
            return jnp.asarray(operand(self.dense().items))[indices]
        return dataclasses.replace(self, items=tuple(map(self.read, indices))).stack()

    def scatter(self, indices: Any, rows: Any) -> "TensorList":
        """The list with `rows` written at `indices`."""
        if _is_whole(indices, self.length):
            return dataclasses.replace(self, items=rows)
        if isinstance(indices, jax.core.Tracer) and not self.grows:
            dense = self.with_item_shape(rows.shape[1:]).dense()
            return dataclasses.replace(
                dense, items=jnp.asarray(operand(dense.items)).at[indices].set(operand(rows))
            )
        for index, row in zip(known(indices), rows, strict=True):
            self = self.write(index, as_value(row))
        return self

    def _checked(self, index: Any) -> int:
        if not 0 <= int(index) < self.length:
            raise ValueError(f"index {index} is outside a list of {self.length}")
        return int(index)

    def _zeros(self, *leading: Any) -> Any:
        shape = self.item_shape()
        if shape is None:
            raise ValueError("it reads an item that was never written, and whose shape is not stated")
        shape = checked_shape((*leading, *shape))
        if any(map(jax.export.is_symbolic_dim, shape)):
            return jnp.zeros(shape, device_dtype(self.dtype))
        return np.broadcast_to(np.array(b"" if self.dtype == object else 0, self.dtype), shape)


def _is_whole(indices: Any, length: int) -> bool:
    return isinstance(indices, np.ndarray) and np.array_equal(indices, np.arange(length))


def _joined(how: str, items: Any) -> Any:
    if any(isinstance(item, jax.core.Tracer) for item in items):
        return getattr(jnp, how)([operand(item) for item in items])
    return getattr(np, how)(items)


def _new(dtype: Any, shape: Any, length: Any, grows: bool = False) -> TensorList:
    return TensorList((), dtype, None, grows).resized(length).with_item_shape(shape)


def _new_array(node: Node, length: Any) -> Any:
    shape, grows = node.get("element_shape", None), node.get("dynamic_size", False)
    return np.int32(0), _new(node["dtype"], shape, length, grows)


def _length(items: TensorList) -> Any:
    return sizes([items.length], np.int32)[0]


def _item_shape(items: TensorList, dtype: Any) -> Any:
    shape = items.item_shape() or items.declared_shape
    return np.array(-1, dtype) if shape is None else sizes(shape, dtype)


def _concat(items: TensorList) -> Any:
    parts = [items.read(index) for index in range(items.length)]
    return _joined("concatenate", parts), np.array([part.shape[0] for part in parts], np.int64)


def _set_item(node: Node, items: TensorList, index: Any, item: Any) -> TensorList:
    if node.get("resize_if_index_out_of_bounds", False) and known(index) >= items.length:
        items = items.resized(int(index) + 1)
    return items.write(index, item)


def _scattered(node: Node, rows: Any, indices: Any, shape: Any, length: int = -1) -> TensorList:
    length = max(length, int(known(indices).max(initial=-1)) + 1)
    return _new(node["element_dtype"], shape, length).scatter(indices, rows)


def _op(kernel: Any, static: tuple[int, ...] = (), outputs: tuple[str, ...] = ()) -> Op:
    return anywhere(lambda xp, *args: kernel(*args), static, tuple(range(4)), outputs)


OPS = {
    "TensorArrayV3": _op(_new_array, (0,), ("handle", "flow")),
    "TensorArrayReadV3": _op(lambda node, handle, index, items: items.read(index)),
    "TensorArrayWriteV3": _op(lambda node, handle, index, item, items: items.write(index, item)),
    "TensorArrayGatherV3": _op(
        lambda node, handle, indices, items: items.with_item_shape(node.get("element_shape", None)).gather(
            indices
        )
    ),
    "TensorArrayScatterV3": _op(lambda node, handle, indices, rows, items: items.scatter(indices, rows)),
    "TensorArrayConcatV3": _op(lambda node, handle, items: _concat(items), (), ("value", "lengths")),
    "TensorArraySizeV3": _op(lambda node, handle, items: _length(items)),
    "EmptyTensorList": _op(lambda node, shape, most: _new(node["element_dtype"], shape, 0), (0,)),
    "TensorListReserve": _op(lambda node, shape, length: _new(node["element_dtype"], shape, length), (0, 1)),
    "TensorListFromTensor": _op(lambda node, rows, shape: TensorList(rows, node["element_dtype"])),
    "TensorListGetItem": _op(
        lambda node, items, index, shape: items.with_item_shape(shape).read(index), (2,)
    ),
    "TensorListSetItem": _op(_set_item),
    "TensorListStack": _op(lambda node, items, shape: items.with_item_shape(shape).stack(), (1,)),
    "TensorListGather": _op(lambda node, items, at, shape: items.with_item_shape(shape).gather(at), (2,)),
    "TensorListScatter": _op(_scattered, (2,)),
    "TensorListScatterV2": _op(_scattered, (2, 3)),
    "TensorListScatterIntoExistingList": _op(lambda node, items, rows, at: items.scatter(at, rows)),
    "TensorListConcatV2": _op(lambda node, items, *shapes: _concat(items), (), ("tensor", "lengths")),
    "TensorListLength": _op(lambda node, items: _length(items)),
    "TensorListElementShape": _op(lambda node, items: _item_shape(items, node["shape_type"])),
    "TensorListResize": _op(lambda node, items, length: items.resized(length), (1,)),
    "TensorListPushBack": _op(
        lambda node, items, item: items.resized(items.length + 1).write(items.length, item)
    ),
    "TensorListPopBack": _op(
        lambda node, items, shape: (items.resized(items.length - 1), items.read(items.length - 1)),
        (),
        ("output_handle", "tensor"),
    ),
}
