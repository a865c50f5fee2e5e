"""Resizing an image, or a random part of it."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Array
from jaxflow.core.arguments import image_size_from
from jaxflow.core.errors import ArgumentError, DataError, shown
from jaxflow.core.fusion import unfused_on_cpu
from jaxflow.core.keys import Seed
from jaxflow.image.arguments import Size, check_interpolation, ends, one_image
from jaxflow.image.draws import below, random_bits, uniform
from jaxflow.image.pixels import floats, in_steps, stored_as, wide_floats

_METHODS = ("bilinear", "nearest", "bicubic", "lanczos3", "lanczos5")
_TRIES = 10


def resize(
    image: Array, size: Size, *, interpolation: str = "bilinear", antialias: bool = False
) -> jax.Array:
    """The image at `size`, an int or `(height, width)`, with its range of values kept.

    Integers become float32, except with "nearest". The other choices of `interpolation` are "bicubic",
    "lanczos3" and "lanczos5". Give `antialias=True` when shrinking by much.

    Examples:
        >>> jf.image.resize(jnp.zeros((28, 28, 3), jnp.uint8), (14, 20)).shape
        (14, 20, 3)
    """
    image = one_image(image, "resize")
    if interpolation not in _METHODS:
        raise ArgumentError(f"interpolation must be one of {_METHODS}, not {shown(interpolation)}.")
    image = image if interpolation == "nearest" else floats(image)
    return jax.image.resize(
        image, (*image_size_from(size, "size"), *image.shape[2:]), interpolation, antialias
    )


def random_resized_crop(
    key: Seed,
    image: Array,
    size: Size,
    *,
    scale: Sequence[float] = (0.08, 1.0),
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    interpolation: str = "bilinear",
    antialias: bool = True,
) -> jax.Array:
    """A random box of the image, resized to `size`, in the image's dtype. The box is drawn as in torchvision.

    Args:
        scale: The range of the box's share of the image's area.
        ratio: The range of its width over its height.
        interpolation: "bilinear", "bicubic", or "nearest", with which a mask keeps its own values.
        antialias: Whether a box that shrinks is averaged, as by Pillow, or only sampled.

    Examples:
        >>> jf.image.random_resized_crop(jax.random.key(0), jnp.ones((48, 64, 3), jnp.uint8), 32).shape
        (32, 32, 3)
    """
    image, sizes = one_image(image, "random_resized_crop"), image_size_from(size, "size")
    check_interpolation(interpolation, _METHODS[:3], image, "random_resized_crop")
    scales, ratios = ends(scale, "scale", positive=True), ends(ratio, "ratio", positive=True)
    if scales[0] > 1:
        raise ArgumentError(f"scale is a share of the image's area, so it cannot start above 1: {scale!r}.")
    if any(old * new >= 2**29 for old, new in zip(image.shape, sizes, strict=False)):
        raise DataError(f"random_resized_crop cannot take {image.shape[:2]} to {sizes}. Use smaller sizes.")
    bits = random_bits(key, "resized crop", _TRIES + 1, 2)
    return _resized_crop(bits, image, sizes, scales, ratios, interpolation, bool(antialias))


@functools.partial(jax.jit, static_argnums=range(2, 7))
def _resized_crop(
    bits: jax.Array,
    image: jax.Array,
    size: tuple[int, int],
    scale: tuple[float, float],
    ratio: tuple[float, float],
    interpolation: str,
    antialias: bool,
) -> jax.Array:
    (top, left), (height, width) = _box(bits, image.shape[0], image.shape[1], scale, ratio)
    # Only whole rows are quick to gather, so the columns take their turn as rows.
    for start, length, count in ((top, height, size[0]), (left, width, size[1])):
        image = _transposed(_resized_rows(image, start, length, count, interpolation, antialias))
    return image


def _transposed(image: jax.Array) -> jax.Array:
    turned = image.swapaxes(0, 1)
    # Flat rows make a CPU really move the pixels, and not just read them out of order later.
    return unfused_on_cpu(lambda: turned.reshape(len(turned), -1)).reshape(turned.shape)


def _box(
    bits: jax.Array, height: int, width: int, scale: tuple[float, float], ratio: tuple[float, float]
) -> tuple[jax.Array, jax.Array]:
    """The corner and size of the first try that fits, or else of the largest central box within `ratio`."""
    area = height * width * uniform(bits[:-1, 0], *scale)
    aspect = jnp.exp(uniform(bits[:-1, 1], math.log(ratio[0]), math.log(ratio[1])))
    tries = jnp.round(jnp.sqrt(jnp.stack([area / aspect, area * aspect], 1))).astype(np.int32)
    whole = np.array([height, width], np.int32)
    fits = ((tries > 0) & (tries <= whole[None])).all(1)
    central = np.clip([round(width / ratio[0]), round(height * ratio[1])], 1, whole).astype(np.int32)
    size = jnp.where(fits.any(), tries[fits.argmax()], central)
    return jnp.where(fits.any(), below(bits[-1], whole - size + 1), (whole - size) // 2), size


def _resized_rows(
    image: jax.Array, start: jax.Array, length: jax.Array, count: int, interpolation: str, antialias: bool
) -> jax.Array:
    """`length` rows from `start`, as `count` rows."""
    lines, shape = image.reshape(len(image), -1), (count, *image.shape[1:])
    # Places are exact integers, in units of which an old row is `row` high.
    row = 2 * count
    centres = (2 * jax.lax.iota(np.int32, count) + 1) * length
    if interpolation == "nearest":
        return lines.take(start + centres // row, 0, mode="clip").reshape(shape)
    radius, kernel = (1, _triangle) if interpolation == "bilinear" else (2, _cubic)
    spread = 2 * jnp.maximum(length, count) if antialias else row
    taps = math.ceil(2 * radius * (max(len(image) / count, 1) if antialias else 1))
    rows = ((centres - radius * spread + count) // row)[None] + jax.lax.iota(np.int32, taps)[:, None]
    weights = kernel(abs(rows * row + count - centres[None]).astype(np.float32) / spread)
    if antialias:
        weights = jnp.where((rows >= 0) & (rows < length), weights, 0)
    weights /= weights.sum(0, keepdims=True)
    if image.itemsize == 1:
        weights = in_steps(weights, 2**15)
    rows, weights = unfused_on_cpu(lambda: (start + jnp.clip(rows, 0, length - 1), weights))

    def blend() -> jax.Array:
        parts = (wide_floats(lines.take(rows[n], 0, mode="clip")) * weights[n, :, None] for n in range(taps))
        return stored_as(functools.reduce(jnp.add, parts), image.dtype)

    return unfused_on_cpu(blend).reshape(shape)


def _triangle(distance: jax.Array) -> jax.Array:
    return jnp.maximum(1 - distance, 0)


def _cubic(distance: jax.Array) -> jax.Array:
    """The Catmull-Rom spline."""
    near = 1 + distance**2 * (1.5 * distance - 2.5)
    far = 0.5 * (1 - distance) * (2 - distance) ** 2
    return jnp.where(distance < 1, near, jnp.where(distance < 2, far, 0))
