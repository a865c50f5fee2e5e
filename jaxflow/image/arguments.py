"""Checks on what the transforms are given."""

import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Array
from jaxflow.core.device import is_traced
from jaxflow.core.errors import ArgumentError, DataError, UsageError, shown

Size = int | Sequence[int]
# The two ends of a range, or how far it reaches to either side of "no change".
Range = float | Sequence[float]
Fill = float | Sequence[float] | Array


def one_image(image: Array, name: str) -> jax.Array:
    image = jnp.asarray(image)
    if image.ndim not in (2, 3) or not image.size:
        raise DataError(
            f"{name} takes one image, [height, width] or [height, width, channels], not shape {image.shape}. "
            "Put it before batch(), or use jax.vmap."
        )
    return image


def number(value: object, name: str) -> float:
    """`value` as a finite Python float."""
    if is_traced(value):
        raise UsageError(f"{name} must be a Python number, not a traced value.")
    if isinstance(value, np.ndarray | jax.Array) and value.shape == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ArgumentError(f"{name} must be a finite number, not {shown(value)}.")
    return float(value)


def ends(value: Range, name: str, *, positive: bool = False) -> tuple[float, float]:
    """A range that is given as `(low, high)`."""
    if not isinstance(value, Sequence) or len(value) != 2:
        raise ArgumentError(f"{name} must be (low, high), not {shown(value)}.")
    low, high = (number(end, name) for end in value)
    if low > high or (positive and low <= 0):
        raise ArgumentError(
            f"{name} must be (low, high) with {'0 < ' * positive}low <= high, not {shown(value)}."
        )
    return low, high


def around(centre: float, value: Range, name: str) -> tuple[float, float]:
    """A range that is given as `(low, high)`, or as its reach to either side of `centre`."""
    if isinstance(value, Sequence):
        return ends(value, name)
    if (reach := number(value, name)) < 0:
        raise ArgumentError(f"{name} must be at least 0, or (low, high), not {shown(value)}.")
    return centre - reach, centre + reach


def check_interpolation(interpolation: str, choices: Sequence[str], image: jax.Array, name: str) -> None:
    if interpolation not in choices:
        raise ArgumentError(f"interpolation must be one of {tuple(choices)}, not {shown(interpolation)}.")
    is_pixels = jnp.issubdtype(image.dtype, jnp.floating) or (image.dtype != bool and image.itemsize <= 2)
    if interpolation != "nearest" and not is_pixels:
        raise DataError(
            f"{name} would blend neighbouring {image.dtype} values.\n"
            '    for a mask, give interpolation="nearest"; make an image uint8 or float32'
        )


def fill_pixel(fill_value: Fill, image: jax.Array, name: str) -> jax.Array:
    """`fill_value` with one value for each channel, in the dtype of an image that has a channel axis."""
    given: Array = jnp.asarray(fill_value) if is_traced(fill_value) else np.asarray(fill_value)
    if given.shape not in ((), (1,), image.shape[-1:]) or given.dtype.kind in "OUS":
        raise ArgumentError(
            f"{name}: fill_value must be a number, or one for each of {image.shape[-1]} channels, "
            f"not {shown(fill_value)}."
        )
    with np.errstate(invalid="ignore"):
        fill = given.astype(image.dtype)
    if not is_traced(fill) and not jnp.issubdtype(image.dtype, jnp.floating) and (fill != given).any():
        raise ArgumentError(
            f"{name}: fill_value={fill_value!r} does not fit {image.dtype}. Choose another, or change the dtype."
        )
    return jnp.broadcast_to(fill, image.shape[-1:])
