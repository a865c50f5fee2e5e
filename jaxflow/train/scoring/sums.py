"""Running sums that stay exact without 64-bit floats.

A sum of shape `s` is one float32 array of shape `(2, *s)`: the rounded sum, and what rounding lost.
Counts are exact up to 2**47, where a plain float32 stops at 2**24. With `jax_enable_x64` it is float64.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.train.aliases import Array, Sum

# The most entries that one float32 reduction can count exactly.
EXACT_ENTRIES = 2**24

_widest: contextvars.ContextVar[type] = contextvars.ContextVar("widest", default=np.float64)


def dtype() -> np.dtype:
    """The dtype of sums, and of the weights and errors that go into them."""
    return jax.dtypes.canonicalize_dtype(_widest.get())


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """Sum in float32 even with `jax_enable_x64`, as in the step that a checkpoint records."""
    token = _widest.set(np.float32)
    try:
        yield
    finally:
        _widest.reset(token)


def zeros(shape: tuple[int, ...] = ()) -> Sum:
    """An empty sum."""
    return jax.device_put(np.zeros((2, *shape), dtype()))


def add(total: Sum, amount: Array) -> jax.Array:
    """`total` plus `amount`, an array of the sum's shape."""
    return _add(total[0], jnp.asarray(amount, dtype()), total[1])


def merge(a: Sum, b: Sum) -> jax.Array:
    """The sum of two sums."""
    return _add(a[0], b[0], a[1] + b[1])


def value(total: Sum) -> Array:
    """The sum: NumPy float64 when it is concrete, and of `dtype()` under `jit` or `vmap`."""
    if not isinstance(total, jax.core.Tracer):
        total = np.asarray(total, np.float64)
    return total[0] + total[1]


def mean(total: Sum) -> Array:
    """The mean, from a sum of weighted values beside the sum of their weights."""
    return ratio(*value(total))


def namespace(array: Array) -> Any:
    """`jax.numpy` for a traced array, and NumPy for a concrete one."""
    return jnp if isinstance(array, jax.core.Tracer) else np


def ratio(top: Array, bottom: Array, empty: float = np.nan) -> Array:
    """`top / bottom`, or `empty` where `bottom` is zero."""
    xp = namespace(bottom)
    return xp.where(bottom == 0, empty, top / xp.where(bottom == 0, 1, bottom))[()]


def _add(a: Array, b: Array, lost: Array) -> jax.Array:
    # Knuth's two-sum finds the rounding error of a + b; the last line keeps the low word small.
    rounded = a + b
    finite = jnp.isfinite(rounded)
    from_b = rounded - a
    lost = jnp.where(finite, (a - (rounded - from_b)) + (b - from_b) + lost, 0)
    high = rounded + lost
    return jnp.stack([high, jnp.where(finite, lost - (high - rounded), 0)])
