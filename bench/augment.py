"""The two augmentations, as each library's users write them: a flip; and a crop, flip and cutout.

Fashion-MNIST's images, which have no channel axis, get the first. CIFAR-sized ones get the second.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.inputs import HOLE, PAD, SIDE


def expected_mean(images: np.ndarray) -> np.ndarray:
    """The mean augmented image, from the mathematics."""
    mean = images.mean(0) / 255
    mean = (mean + mean[:, ::-1]) / 2
    if mean.ndim == 2:
        return mean
    padded = np.pad(mean, [(PAD, PAD), (PAD, PAD), (0, 0)])
    shifts = range(2 * PAD + 1)
    mean = np.mean([padded[top : top + SIDE, left : left + SIDE] for top in shifts for left in shifts], 0)
    covered = _stripes(np, np.arange(SIDE)).mean(0)
    return mean * (1 - np.outer(covered, covered))[..., None]


def _stripes(xp: Any, centres: Any) -> Any:
    """For each centre, which rows or columns the cutout covers."""
    offsets = xp.arange(SIDE) - xp.expand_dims(centres, -1) + HOLE // 2
    return (offsets >= 0) & (offsets < HOLE)


def numpy_image(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    image = image[:, ::-1] if rng.random() < 0.5 else image
    if image.ndim == 3:
        top, left, row, column = rng.integers(0, [2 * PAD + 1, 2 * PAD + 1, SIDE, SIDE]).tolist()
        padded = np.zeros((SIDE + 2 * PAD, SIDE + 2 * PAD, 3), np.uint8)
        padded[PAD:-PAD, PAD:-PAD] = image
        image, half = padded[top : top + SIDE, left : left + SIDE], HOLE // 2
        image[max(row - half, 0) : row + half, max(column - half, 0) : column + half] = 0
    return image * np.float32(1 / 255)


def numpy_batch(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`images` is a gathered copy, and is changed."""
    count = len(images)
    flipped = rng.random(count) < 0.5
    images[flipped] = images[flipped, :, ::-1]
    if images.ndim == 4:
        padded = np.pad(images, [(0, 0), (PAD, PAD), (PAD, PAD), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (SIDE, SIDE, 3), (1, 2, 3))
        images = windows[np.arange(count), *rng.integers(0, 2 * PAD + 1, (2, count)), 0]
        down, across = _stripes(np, rng.integers(0, SIDE, (2, count)))
        images *= ~(down[:, :, None] & across.repeat(3, 1)[:, None, :]).reshape(images.shape)
    return images * np.float32(1 / 255)


def apart(compute: Callable[[], jax.Array]) -> jax.Array:
    """`compute()` in a kernel of its own, which a CPU runs far faster than one fused with its neighbours."""
    if jax.default_backend() != "cpu":
        return compute()
    if jax.__version_info__ >= (0, 11, 1):
        return jax.lax.optimization_barrier(compute())
    return jax.lax.cond(jax.lax.optimization_barrier(True), compute, lambda: jnp.zeros_like(compute()))


def jax_rows(images: jax.Array, some: jax.Array) -> jax.Array:
    """`images[some]`, in the way that XLA runs fastest on a CPU."""
    if jax.default_backend() != "cpu":
        return images[some]
    flat = apart(lambda: images.reshape(len(images), -1).take(some, 0, mode="clip"))
    return flat.reshape(-1, *images.shape[1:])


def jax_image(key: jax.Array, image: jax.Array) -> jax.Array:
    if image.ndim == 2:
        return apart(lambda: jnp.where(jax.random.bernoulli(key), image[:, ::-1], image) / 255.0)
    return _jax_cifar(jax.random.bits(key, (5,)), image)


def jax_batch(key: jax.Array, images: jax.Array) -> jax.Array:
    if images.ndim == 3:
        flipped = jax.random.bernoulli(key, shape=(len(images), 1, 1))
        return apart(lambda: jnp.where(flipped, images[..., ::-1], images) / 255.0)
    return jax.vmap(_jax_cifar)(jax.random.bits(key, (len(images), 5)), images)


def _jax_cifar(bits: jax.Array, image: jax.Array) -> jax.Array:
    """The crop and the cutout work on flat rows, which vectorise."""
    top, left, row, column, coin = (bits % np.uint32([2 * PAD + 1] * 2 + [SIDE] * 2 + [2])).astype(np.int32)
    lines, margins = image.reshape(SIDE, -1), [(PAD, PAD), (3 * PAD, 3 * PAD)]
    cropped = apart(lambda: jax.lax.dynamic_slice(jnp.pad(lines, margins), (top, 3 * left), lines.shape))
    cropped = cropped.reshape(image.shape)
    flipped = apart(lambda: jnp.where(coin, cropped[:, ::-1], cropped)).reshape(lines.shape)
    across = jnp.arange(3 * SIDE) - 3 * (column - HOLE // 2)
    hole = _stripes(jnp, row)[:, None] & ((across >= 0) & (across < 3 * HOLE))[None]
    return apart(lambda: jnp.where(hole, 0, flipped) / 255.0).reshape(image.shape)


def tensorflow_image(image: Any) -> Any:
    import tensorflow as tf

    image = tf.cast(image, tf.float32) / 255
    if len(image.shape) == 2:
        return tf.image.random_flip_left_right(image[..., None])[..., 0]
    image = tf.image.random_crop(tf.pad(image, [(PAD, PAD), (PAD, PAD), (0, 0)]), (SIDE, SIDE, 3))
    return _tensorflow_cutout(tf.image.random_flip_left_right(image)[None])[0]


def tensorflow_batch(images: Any) -> Any:
    import tensorflow as tf

    count = tf.shape(images)[0]
    flipped = tf.random.uniform([count]) < 0.5
    if len(images.shape) == 3:
        return tf.cast(tf.where(flipped[:, None, None], tf.reverse(images, [2]), images), tf.float32) / 255
    down, across = tf.unstack(tf.random.uniform((2, count, 1), 0, 2 * PAD + 1, tf.int32) + tf.range(SIDE))
    images = tf.gather(tf.pad(images, [(0, 0), (PAD, PAD), (PAD, PAD), (0, 0)]), down, axis=1, batch_dims=1)
    images = tf.gather(images, tf.where(flipped[:, None], across[:, ::-1], across), axis=2, batch_dims=1)
    return _tensorflow_cutout(tf.cast(images, tf.float32) / 255)


def _tensorflow_cutout(images: Any) -> Any:
    import tensorflow as tf

    offsets = tf.range(SIDE) - tf.random.uniform((2, tf.shape(images)[0], 1), 0, SIDE, tf.int32) + HOLE // 2
    down, across = tf.unstack((offsets >= 0) & (offsets < HOLE))
    return images * tf.cast(~(down[:, :, None] & across[:, None, :]), tf.float32)[..., None]
