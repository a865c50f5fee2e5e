"""A graph's nodes, with their attributes and constants as Python and NumPy values."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxflow.core.errors import FormatError

Tensor = tuple[str, int]

MAX_BYTES = 2**31
STRING = np.dtype(object)

# DataType's numbers, each with the field of TensorProto that lists values of that type.
_TYPES: dict[int, tuple[Any, str]] = {
    1: (np.float32, "float_val"),
    2: (np.float64, "double_val"),
    3: (np.int32, "int_val"),
    4: (np.uint8, "int_val"),
    5: (np.int16, "int_val"),
    6: (np.int8, "int_val"),
    7: (STRING, "string_val"),
    8: (np.complex64, "scomplex_val"),
    9: (np.int64, "int64_val"),
    10: (np.bool_, "bool_val"),
    14: (jnp.bfloat16, "half_val"),
    17: (np.uint16, "int_val"),
    18: (np.complex128, "dcomplex_val"),
    19: (np.float16, "half_val"),
    22: (np.uint32, "uint32_val"),
    23: (np.uint64, "uint64_val"),
}
_REFERENCE = 100
_REQUIRED: Any = object()


@dataclass(eq=False)
class Node:
    """One op of a graph. `node["strides"]` is an attribute that must be there."""

    name: str
    op: str
    inputs: tuple[Tensor, ...]
    controls: tuple[str, ...]
    attributes: Any
    scope: str = ""
    _decoded: dict[str, Any] = field(default_factory=dict)

    @property
    def full_name(self) -> str:
        """The name, after that of the library function that holds the node."""
        return self.scope + self.name

    def __getitem__(self, name: str) -> Any:
        return self.get(name, _REQUIRED)

    def get(self, name: str, default: Any) -> Any:
        """An attribute, or the default that TensorFlow gives it."""
        if name not in self._decoded:
            if name not in self.attributes:
                if default is _REQUIRED:
                    raise FormatError(f"{self} lacks its attribute {name!r}: the graph is damaged.")
                return default
            try:
                self._decoded[name] = _attribute(self.attributes[name])
            except (ValueError, OverflowError) as error:
                raise FormatError(f"Attribute {name!r} of {self} cannot be read: {error}.") from error
        return self._decoded[name]

    def __str__(self) -> str:
        return f"node {self.full_name!r} ({self.op})"


@dataclass(eq=False)
class Graph:
    """Nodes in dependency order. A library function's graph also has arguments and results."""

    nodes: dict[str, Node]
    arguments: tuple[Tensor, ...] = ()
    results: tuple[Tensor, ...] = ()

    def source(self, tensor: Tensor) -> Tensor:
        """The tensor that `tensor` is a plain copy of."""
        while (node := self.nodes[tensor[0]]).op in ("Identity", "LoopCond") and node.inputs:
            tensor = node.inputs[0]
        return tensor

    def reached_from(self, tensors: Iterable[Tensor], stops: Collection[Tensor] = ()) -> dict[str, set[int]]:
        """The outputs of each node that `tensors` may depend on, short of `stops`."""
        reached: dict[str, set[int]] = {}
        pending = list(tensors)
        while pending:
            name, port = tensor = pending.pop()
            if tensor not in stops:
                pending += () if name in reached else self.nodes[name].inputs
                reached.setdefault(name, set()).add(port)
        return reached


def tensor_name(tensor: Tensor) -> str:
    """`name`, or `name:1`."""
    return f"{tensor[0]}:{tensor[1]}" if tensor[1] else tensor[0]


def parse_tensor(name: str) -> Tensor:
    """The node and the output number in `name` or `name:1`."""
    node, colon, port = name.rpartition(":")
    return (node, int(port)) if colon and port.isdecimal() and len(port) < 10 else (name, 0)


def constant_bytes(node: Node) -> int:
    """The memory that a Const node asks for, without allocating it."""
    if "value" not in node.attributes:
        return 0
    tensor = node.attributes["value"].tensor
    itemsize = np.dtype(_TYPES.get(tensor.dtype, (np.int8,))[0]).itemsize
    return math.prod(max(dim.size, 1) for dim in tensor.tensor_shape.dim) * itemsize


def is_known_type(number: int) -> bool:
    """Whether a DataType is one of those that NumPy can hold."""
    return number % _REFERENCE in _TYPES


def _attribute(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "list":
        kinds = [name for name in ("i", "f", "b", "s", "type", "shape", "func") if getattr(value.list, name)]
        return [_scalar(name, item) for name in kinds[:1] for item in getattr(value.list, name)]
    return None if kind is None else _scalar(kind, getattr(value, kind))


def _scalar(kind: str, value: Any) -> Any:
    match kind:
        case "s":
            return value.decode(errors="surrogateescape")
        case "type":
            return _dtype(value)
        case "shape":
            return None if value.unknown_rank else tuple(max(dim.size, -1) for dim in value.dim)
        case "tensor":
            return _array(value)
        case "func":
            return value.name
    return value


def _dtype(number: int) -> np.dtype:
    if not is_known_type(number):
        raise ValueError(f"data type {number} is not supported (quantised and resource types are not)")
    return np.dtype(_TYPES[number % _REFERENCE][0])


def _array(tensor: Any) -> np.ndarray:
    dtype, shape = _dtype(tensor.dtype), [dim.size for dim in tensor.tensor_shape.dim]
    size = math.prod(shape)
    if min(shape, default=0) < 0 or size * dtype.itemsize > MAX_BYTES:
        raise ValueError(f"no constant can have shape {shape}")
    if content := tensor.tensor_content:
        if dtype == STRING or len(content) != size * dtype.itemsize:
            raise ValueError(f"{len(content)} bytes do not make a {dtype} array of shape {shape}")
        return np.frombuffer(content, dtype).reshape(shape)
    listed = list(getattr(tensor, _TYPES[tensor.dtype % _REFERENCE][1]))
    if dtype.name in ("float16", "bfloat16"):
        values = np.array(listed, np.uint16).view(dtype)
    elif dtype.kind == "c":
        values = np.array(listed, np.finfo(dtype).dtype).view(dtype)
    else:
        values = np.array(listed, dtype)
    if len(values) > max(size, 1):
        raise ValueError(f"{len(values)} values do not fit shape {shape}")
    # A short list is extended with its last value, and an empty one means zeros.
    last = values[-1:] if len(values) else np.array([b"" if dtype == STRING else 0], dtype)
    if len(values) <= 1:
        return np.broadcast_to(last.reshape(()), shape)
    return np.concatenate([values, np.broadcast_to(last, size - len(values))]).reshape(shape)
