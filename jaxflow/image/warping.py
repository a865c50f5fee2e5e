"""Affine maps: turning, shifting, zooming and shearing."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Array
from jaxflow.core.errors import ArgumentError, shown
from jaxflow.core.fusion import unfused_on_cpu
from jaxflow.core.keys import Seed
from jaxflow.image.arguments import (
    Fill,
    Range,
    around,
    check_interpolation,
    ends,
    fill_pixel,
    number,
    one_image,
)
from jaxflow.image.draws import random_bits, uniform
from jaxflow.image.pixels import stored_as, wide_floats, with_channels

INTERPOLATIONS = ("bilinear", "nearest")
# Places are integers in 1024ths of a pixel, so that an image and its mask round them alike.
_BITS = 10
_PIXEL = 1 << _BITS


def affine(
    key: Seed,
    image: Array,
    *,
    degrees: Range = 0,
    translate: float | Sequence[float] = 0,
    scale: Sequence[float] = (1, 1),
    shear: Range = 0,
    vertical_shear: Range = 0,
    interpolation: str = "bilinear",
    fill_value: Fill = 0,
) -> jax.Array:
    """The image sheared, zoomed and turned about its centre, and then shifted, each by a uniform random amount.

    The shape and dtype are kept. An angle is a range `(low, high)` in degrees, and `a` stands for `(-a, a)`.

    Args:
        degrees: The turn, clockwise.
        translate: The largest shift, as a share of each side or as shares of `(height, width)`.
        scale: The range of the zoom. Above 1, things grow.
        shear: The angle by which upright lines lean to the right.
        vertical_shear: The angle by which level lines rise to the right.
        interpolation: "bilinear", or "nearest", with which a mask keeps its own values.
        fill_value: What shows where the image is not: a number, or one for each channel.

    Examples:
        >>> jf.image.affine(0, jnp.array([[1, 2], [3, 4]]), degrees=(90, 90), interpolation="nearest").tolist()
        [[3, 1], [4, 2]]
    """
    image = one_image(image, "affine")
    check_interpolation(interpolation, INTERPOLATIONS, image, "affine")
    shares = translate if isinstance(translate, Sequence) else (translate, translate)
    if len(shares) != 2 or not all(0 <= number(share, "translate") <= 1 for share in shares):
        raise ArgumentError(
            f"translate must be a share from 0 to 1, or such shares of (height, width), not {shown(translate)}."
        )
    shears = around(0, shear, "shear"), around(0, vertical_shear, "vertical_shear")
    if np.abs(shears).max() >= 90:
        raise ArgumentError(
            f"A shear must stay below 90 degrees, not {shown(shear)} and {shown(vertical_shear)}."
        )
    shifts = [around(0, share * side, "translate") for share, side in zip(shares, image.shape, strict=False)]
    ranges = around(0, degrees, "degrees"), *shears, ends(scale, "scale", positive=True), *shifts
    pixels = with_channels(image)
    fill = fill_pixel(fill_value, pixels, "affine")
    return _affine(random_bits(key, "affine", 6), pixels, fill, ranges, interpolation).reshape(image.shape)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _affine(
    bits: jax.Array, image: jax.Array, fill: jax.Array, ranges: Sequence[Sequence[float]], interpolation: str
) -> jax.Array:
    *angles, zoom, down, across = (uniform(each, *ends) for each, ends in zip(bits, ranges, strict=True))
    turn, lean, rise = map(jnp.radians, angles)
    # The way back, from a place in the result: undo the turn, the zoom, the rise and then the lean.
    cos, sin = jnp.cos(turn), jnp.sin(turn)
    x, y = jnp.stack([cos, sin]) / zoom, jnp.stack([-sin, cos]) / zoom
    y += jnp.tan(rise) * x
    x += jnp.tan(lean) * y
    linear = jnp.stack([x, y])
    centre = np.array(image.shape[1::-1], np.float32) / 2
    moved = centre + jnp.round(jnp.stack([across, down]))
    offset = centre - (linear * moved[None]).sum(1)
    return warp(image, jnp.concatenate([linear, offset[:, None]], 1), fill, interpolation)


def warp(image: jax.Array, matrix: jax.Array, fill: jax.Array, interpolation: str) -> jax.Array:
    """At each place (x, y), what the image has at `matrix @ (x, y, 1)`. Its top left corner is (0, 0)."""
    height, width, depth = image.shape
    x, y = (_places(row, height, width) for row in matrix)
    inside = (x >= 0) & (x < width * _PIXEL) & (y >= 0) & (y < height * _PIXEL)
    # The fill is one more pixel, after the last.
    pixels = unfused_on_cpu(lambda: jnp.concatenate([image.reshape(-1, depth), fill[None]]))

    def at(row: jax.Array, column: jax.Array) -> jax.Array:
        place = jnp.clip(row, 0, height - 1) * width + jnp.clip(column, 0, width - 1)
        place = unfused_on_cpu(lambda: jnp.where(inside, place, height * width))
        return pixels.at[place].get(mode="promise_in_bounds", wrap_negative_indices=False)

    if interpolation == "nearest":
        return unfused_on_cpu(lambda: at(y >> _BITS, x >> _BITS))
    x, y = x - _PIXEL // 2, y - _PIXEL // 2
    top, left = y >> _BITS, x >> _BITS
    corners = [at(top + down, left + across) for down in (0, 1) for across in (0, 1)]
    shares = [(place & (_PIXEL - 1))[..., None] for place in (x, y)]
    return unfused_on_cpu(lambda: _bilinear(corners, *shares))


def _places(row: jax.Array, height: int, width: int) -> jax.Array:
    """One coordinate of the place that each pixel's centre comes from."""
    across, down = (jax.lax.iota(np.float32, count) + 0.5 for count in (width, height))
    terms = (row[0] * across)[None], (row[1] * down)[:, None], row[2]
    a, b, c = unfused_on_cpu(
        lambda: [jnp.round(jnp.clip(term * _PIXEL, -(2**29), 2**29)).astype(np.int32) for term in terms]
    )
    return a + b + c


def _bilinear(corners: list[jax.Array], across: jax.Array, down: jax.Array) -> jax.Array:
    dtype = corners[0].dtype
    is_exact = dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.integer)
    a, b, c, d = (corner.astype(np.int32) if is_exact else wide_floats(corner) for corner in corners)
    upper, lower = a * (_PIXEL - across) + b * across, c * (_PIXEL - across) + d * across
    total = upper * (_PIXEL - down) + lower * down
    if is_exact:
        return ((total + _PIXEL**2 // 2) >> 2 * _BITS).astype(dtype)
    return stored_as(total / _PIXEL**2, dtype)
