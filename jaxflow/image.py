"""Traceable image transforms. An image is `[height, width, channels]` or `[height, width]`.

The random ones take a key first, as `Dataset.random_map` gives it. Crops, flips and cutout draw with
jaxflow's own hash, so a key gives the same image on every JAX version.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core import keys
from jaxflow.core.arguments import integer
from jaxflow.core.device import is_traced
from jaxflow.core.errors import ArgumentError, DataError
from jaxflow.core.fusion import unfused

__all__ = ["center_crop", "cutout", "mixup", "normalize", "random_crop", "random_flip", "resize"]

Size = int | Sequence[int]

_METHODS = ("bilinear", "nearest", "bicubic", "lanczos3", "lanczos5")
_FLIPS = {"horizontal": (1,), "vertical": (0,), "horizontal_and_vertical": (1, 0)}


def resize(image: Any, size: Size, *, interpolation: str = "bilinear", antialias: bool = False) -> jax.Array:
    """The image at `size`, an int or `(height, width)`, with its range of values kept.

    Integers become float32, except with "nearest". The other choices of `interpolation` are "bicubic",
    "lanczos3" and "lanczos5". Give `antialias=True` when shrinking by much.

    >>> jf.image.resize(jnp.zeros((28, 28, 3), jnp.uint8), (14, 20)).shape
    (14, 20, 3)
    """
    image = _image(image, "resize")
    if interpolation not in _METHODS:
        raise ArgumentError(f"interpolation must be one of {_METHODS}, not {interpolation!r}.")
    image = image if interpolation == "nearest" else _floats(image)
    return jax.image.resize(image, (*_pair(size, "size"), *image.shape[2:]), interpolation, antialias)


def normalize(image: Any, mean: Any, std: Any) -> jax.Array:
    """`(image - mean) / std` as floats. Each is a number or one for each channel, in the image's units."""
    image = _floats(jnp.asarray(image))
    if not is_traced(std) and not (np.asarray(std) > 0).all():
        raise ArgumentError(f"normalize: std must be positive, not {std}.")

    def by_channel(value: Any, name: str) -> jax.Array:
        value = jnp.asarray(value, image.dtype)
        if value.size != 1 and (image.ndim < 3 or value.shape != image.shape[-1:]):
            raise DataError(f"normalize: {name} has shape {value.shape}, but the image has {image.shape}.")
        return value.reshape((1,) * (image.ndim - 1) + (-1,))

    return (image - by_channel(mean, "mean")) / by_channel(std, "std")


def center_crop(image: Any, size: Size) -> jax.Array:
    """The middle `size` of the image. An odd margin loses its extra pixel at the bottom or right."""
    image = _image(image, "center_crop")
    height, width = _crop_size(size, image.shape, "center_crop")
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return image[top : top + height, left : left + width]


def random_crop(key: Any, image: Any, size: Size, *, padding: Size = 0, fill_value: Any = 0) -> jax.Array:
    """A piece of `size` from anywhere in the image, after `padding` pixels are added on every side.

    >>> jf.image.random_crop(jax.random.key(0), jnp.ones((32, 32, 3)), 32, padding=4).shape
    (32, 32, 3)
    """
    image, (rows, columns) = _image(image, "random_crop"), _pair(padding, "padding", 0)
    padded = image.shape[0] + 2 * rows, image.shape[1] + 2 * columns
    height, width = _crop_size(size, padded, "random_crop")
    top, left = _draw(key, "crop", padded[0] - height + 1, padded[1] - width + 1)
    lines, depth = _lines(image)
    margins = [(rows, rows, 0), (columns * depth, columns * depth, 0)]

    def crop() -> jax.Array:
        whole = jax.lax.pad(lines, jnp.asarray(fill_value, image.dtype), margins)
        start, shape = (top, left * depth), (height, width * depth)
        return jax.lax.dynamic_slice(whole, start, shape, allow_negative_indices=False)

    return unfused(crop).reshape(height, width, *image.shape[2:])


def random_flip(key: Any, image: Any, *, mode: str = "horizontal") -> jax.Array:
    """The image, mirrored half of the time: "horizontal", "vertical" or "horizontal_and_vertical"."""
    image = _image(image, "random_flip")
    if mode not in _FLIPS:
        raise ArgumentError(f"mode must be one of {tuple(_FLIPS)}, not {mode!r}.")
    coins = _draw(key, "flip", 2, 2)

    def flip(image: jax.Array, axis: int) -> jax.Array:
        return unfused(lambda: jnp.where(coins[axis] == 1, jnp.flip(image, axis), image))

    return functools.reduce(flip, _FLIPS[mode], image)


def cutout(key: Any, image: Any, size: Size, *, fill_value: Any = 0) -> jax.Array:
    """The image with a patch of `size` filled in. Its centre is any pixel, so it may overhang the edge."""
    image, (height, width) = _image(image, "cutout"), _pair(size, "size", 0)
    row, column = _draw(key, "cutout", *image.shape[:2])
    down = jnp.arange(image.shape[0]) - (row - height // 2)
    lines, depth = _lines(image)
    across = jnp.arange(lines.shape[1]) - (column - width // 2) * depth
    inside = ((down >= 0) & (down < height))[:, None] & ((across >= 0) & (across < width * depth))[None]
    fill, _ = _lines(jnp.broadcast_to(jnp.asarray(fill_value, image.dtype), image.shape))
    return jnp.where(inside, fill, lines).reshape(image.shape)


def mixup(
    key: Any, images: Any, labels: Any, *, alpha: float = 0.2, num_classes: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Each image of a batch blended with another, and its label likewise, by a share from Beta(alpha, alpha).

    Labels are one-hot, or integers with `num_classes` given. They come back as probabilities, for
    `optax.softmax_cross_entropy`; a label out of range comes back as NaN.
    """
    images, labels = _floats(jnp.asarray(images)), jnp.asarray(labels)
    if not is_traced(alpha) and not alpha > 0:
        raise ArgumentError(f"alpha must be positive, not {alpha}.")
    if images.ndim < 2 or images.shape[:1] != labels.shape[:1]:
        raise DataError(
            f"mixup takes a batch, not images of shape {images.shape} and labels of shape {labels.shape}. "
            "Put it after batch()."
        )
    if labels.ndim == 1 and num_classes is not None:
        hot = jax.nn.one_hot(labels.astype(jnp.int32), integer(num_classes, "num_classes", 1))
        labels = jnp.where(hot.any(-1, keepdims=True), hot, jnp.nan)
    elif labels.shape[1:] in ((), (1,)) and not jnp.issubdtype(labels.dtype, jnp.floating):
        raise DataError("mixup cannot blend integer labels. Give labels of shape [B] and num_classes=.")
    share_key, order_key = jax.random.split(keys.jax_key(keys.seed_words(key, "key")))
    share = jax.random.beta(share_key, alpha, alpha, (len(images),))
    partner = jax.random.permutation(order_key, len(images))

    def blend(batch: jax.Array) -> jax.Array:
        own = share.reshape((-1,) + (1,) * (batch.ndim - 1)).astype(batch.dtype)
        return own * batch + (1 - own) * batch[partner]

    return blend(images), blend(_floats(labels))


def _image(image: Any, name: str) -> jax.Array:
    image = jnp.asarray(image)
    if image.ndim not in (2, 3) or not image.size:
        raise DataError(
            f"{name} takes one image, [height, width] or [height, width, channels], not shape {image.shape}. "
            "Put it before batch(), or use jax.vmap."
        )
    return image


def _lines(image: jax.Array) -> tuple[jax.Array, int]:
    """The image with flat rows, and the values to a pixel. A CPU cannot vectorise over a few channels."""
    lines = image.reshape(len(image), -1)
    return lines, lines.shape[1] // image.shape[1]


def _floats(array: jax.Array) -> jax.Array:
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(jnp.float32)


def _pair(size: Any, name: str, minimum: int = 1) -> tuple[int, int]:
    sizes = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sizes) != 2:
        raise ArgumentError(f"{name} must be an int or (height, width), without channels, not {size!r}.")
    return integer(sizes[0], name, minimum), integer(sizes[1], name, minimum)


def _crop_size(size: Size, shape: tuple[int, ...], name: str) -> tuple[int, int]:
    height, width = _pair(size, "size")
    if height > shape[0] or width > shape[1]:
        raise DataError(
            f"{name} cannot cut {height}×{width} from {shape[0]}×{shape[1]}. Resize or pad first."
        )
    return height, width


def _draw(key: Any, purpose: str, *limits: int) -> list[Any]:
    """Two integers, each below its limit. `purpose` keeps transforms that share a key independent."""
    words = keys.fold(keys.seed_words(key, "key"), purpose, 0)
    return [(word % np.uint32(limit)).astype(np.int32) for word, limit in zip(words, limits, strict=True)]
