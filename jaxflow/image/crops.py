"""Crops, flips and cutout, which move or replace whole pixels."""

import functools

import jax
import jax.numpy as jnp

from jaxflow.core.aliases import Array
from jaxflow.core.arguments import image_size_from
from jaxflow.core.errors import ArgumentError, DataError, shown
from jaxflow.core.fusion import unfused
from jaxflow.core.keys import Seed
from jaxflow.image.arguments import Fill, Size, one_image
from jaxflow.image.draws import two_integers
from jaxflow.image.pixels import lines_of

_FLIPS = {"horizontal": (1,), "vertical": (0,), "horizontal_and_vertical": (1, 0)}


def center_crop(image: Array, size: Size) -> jax.Array:
    """The middle `size` of the image. An odd margin loses its extra pixel at the bottom or right."""
    image = one_image(image, "center_crop")
    height, width = _crop_size(size, image.shape, "center_crop")
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return image[top : top + height, left : left + width]


def random_crop(key: Seed, image: Array, size: Size, *, padding: Size = 0, fill_value: Fill = 0) -> jax.Array:
    """A piece of `size` from anywhere in the image, after `padding` pixels are added on every side.

    Examples:
        >>> jf.image.random_crop(jax.random.key(0), jnp.ones((32, 32, 3)), 32, padding=4).shape
        (32, 32, 3)
    """
    image, (rows, columns) = one_image(image, "random_crop"), image_size_from(padding, "padding", 0)
    padded = image.shape[0] + 2 * rows, image.shape[1] + 2 * columns
    height, width = _crop_size(size, padded, "random_crop")
    top, left = two_integers(key, "crop", padded[0] - height + 1, padded[1] - width + 1)
    lines, depth = lines_of(image)
    margins = [(rows, rows, 0), (columns * depth, columns * depth, 0)]

    def crop() -> jax.Array:
        whole = jax.lax.pad(lines, jnp.asarray(fill_value, image.dtype), margins)
        start, shape = (top, left * depth), (height, width * depth)
        return jax.lax.dynamic_slice(whole, start, shape, allow_negative_indices=False)

    return unfused(crop).reshape(height, width, *image.shape[2:])


def random_flip(key: Seed, image: Array, *, mode: str = "horizontal") -> jax.Array:
    """The image, mirrored half of the time: "horizontal", "vertical" or "horizontal_and_vertical"."""
    image = one_image(image, "random_flip")
    if mode not in _FLIPS:
        raise ArgumentError(f"mode must be one of {tuple(_FLIPS)}, not {shown(mode)}.")
    coins = two_integers(key, "flip", 2, 2)

    def flip(image: jax.Array, axis: int) -> jax.Array:
        return unfused(lambda: jnp.where(coins[axis] == 1, jnp.flip(image, axis), image))

    return functools.reduce(flip, _FLIPS[mode], image)


def cutout(key: Seed, image: Array, size: Size, *, fill_value: Fill = 0) -> jax.Array:
    """The image with a patch of `size` filled in. Its centre is any pixel, so it may overhang the edge."""
    image, (height, width) = one_image(image, "cutout"), image_size_from(size, "size", 0)
    row, column = two_integers(key, "cutout", *image.shape[:2])
    down = jnp.arange(image.shape[0]) - (row - height // 2)
    lines, depth = lines_of(image)
    across = jnp.arange(lines.shape[1]) - (column - width // 2) * depth
    inside = ((down >= 0) & (down < height))[:, None] & ((across >= 0) & (across < width * depth))[None]
    fill, _ = lines_of(jnp.broadcast_to(jnp.asarray(fill_value, image.dtype), image.shape))
    return jnp.where(inside, fill, lines).reshape(image.shape)


def _crop_size(size: Size, shape: tuple[int, ...], name: str) -> tuple[int, int]:
    height, width = image_size_from(size, "size")
    if height > shape[0] or width > shape[1]:
        raise DataError(
            f"{name} cannot cut {height}×{width} from {shape[0]}×{shape[1]}. Resize or pad first."
        )
    return height, width
