"""An image's layout and dtype."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def lines_of(image: jax.Array) -> tuple[jax.Array, int]:
    """The image with flat rows, and the values to a pixel. A CPU cannot vectorise over a few channels."""
    lines = image.reshape(len(image), -1)
    return lines, lines.shape[1] // image.shape[1]


def with_channels(image: jax.Array) -> jax.Array:
    return image.reshape(*image.shape[:2], -1)


def floats(array: jax.Array) -> jax.Array:
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(jnp.float32)


def wide_floats(array: jax.Array) -> jax.Array:
    """`array` as float32, or as the float64 that it is."""
    return array if array.dtype == np.float64 else array.astype(np.float32)


def stored_as(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Floats as `dtype`: for integers, the nearest that it holds."""
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        values = jnp.clip(jnp.round(values), float(limits.min), float(limits.max))
    return values.astype(dtype)


def in_steps(values: jax.Array, steps: int) -> jax.Array:
    """`values` rounded to multiples of 1 / `steps`, a power of two.

    Sums of 8-bit pixels times such weights are exact in float32. So they do not depend on the order in which a
    compiler adds them, and every reader of a dataset rounds them to the same integers.
    """
    return jnp.round(values * steps) / steps
