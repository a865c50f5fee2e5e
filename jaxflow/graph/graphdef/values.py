"""The values that flow through a graph.

What is known while compiling is a NumPy array, and keeps TensorFlow's 64-bit types. Everything else is a
JAX array. Strings are object arrays of `bytes`, and a shape with an open size is an object array too.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.device import narrow
from jaxflow.core.errors import DataError
from jaxflow.graph.graphdef.nodes import MAX_BYTES


class NeedsValue(Exception):
    """A step cannot be compiled, and must wait for its inputs' values. `value` is one that would do."""

    def __init__(self, value: Any = None) -> None:
        super().__init__()
        self.value = value
        self.node: Any = None


def known(value: Any) -> np.ndarray:
    """`value` as a NumPy array, if it is not being traced."""
    if isinstance(value, jax.core.Tracer):
        raise NeedsValue(value)
    return np.asarray(value)


def is_known(value: Any) -> bool:
    """Whether `value` is a NumPy array of definite numbers or strings."""
    return isinstance(value, np.ndarray) and not is_symbolic(value)


def is_text(value: Any) -> bool:
    """Whether `value` is an array of strings."""
    return isinstance(value, np.ndarray) and value.dtype == object and not is_symbolic(value)


def is_symbolic(value: Any) -> bool:
    """Whether `value` holds sizes, some of them open."""
    if not isinstance(value, np.ndarray) or value.dtype != object or not value.size:
        return False
    return not isinstance(value.flat[0], bytes)


def as_value(result: Any) -> Any:
    """A kernel's result as an array, where NumPy has unwrapped a scalar."""
    if isinstance(result, bytes) or jax.export.is_symbolic_dim(result):
        boxed = np.empty((), object)
        boxed[()] = result
        return boxed
    if isinstance(result, np.generic | int):
        return np.asarray(result)
    if is_symbolic(result) and not any(map(jax.export.is_symbolic_dim, result.flat)):
        return result.astype(np.int32)
    return result


def sizes(numbers: Sequence[Any], dtype: Any) -> np.ndarray:
    """A shape as a value."""
    if not any(map(jax.export.is_symbolic_dim, numbers)):
        return np.array(numbers, dtype)
    boxed = np.empty(len(numbers), object)
    for index, number in enumerate(numbers):
        boxed[index] = number
    return boxed


def device_dtype(dtype: Any) -> np.dtype:
    """The dtype that JAX computes in for `dtype`. Integers may narrow, but floats may not."""
    canonical = jax.dtypes.canonicalize_dtype(dtype)
    if canonical != dtype and np.dtype(dtype).kind in "fc":
        raise DataError(
            f"This graph computes in {np.dtype(dtype)}, which JAX does only on request.\n"
            '    before loading it, call:  jax.config.update("jax_enable_x64", True)'
        )
    return canonical


def operand(value: Any, place: str = "A tensor of the graph") -> Any:
    """`value` as JAX can take it."""
    if not isinstance(value, np.ndarray):
        return value
    if is_symbolic(value):
        return jnp.stack([jnp.asarray(size, int) for size in value.flat]).reshape(value.shape)
    if value.dtype == object:
        raise NeedsValue
    return value if device_dtype(value.dtype) == value.dtype else narrow(value, place)


def checked_shape(shape: Sequence[Any]) -> tuple[Any, ...]:
    """`shape`, unless it is negative or so large that only a damaged graph would ask for it."""
    definite = [size for size in shape if not jax.export.is_symbolic_dim(size)]
    if min(definite, default=0) < 0 or math.prod(definite) > MAX_BYTES // 2:
        raise ValueError(f"shape {tuple(shape)} is negative or has more than 2**30 elements")
    return tuple(shape)
