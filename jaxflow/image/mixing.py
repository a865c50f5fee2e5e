"""Mixing the images of a batch with one another, and their labels likewise."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core import keys
from jaxflow.core.aliases import Array
from jaxflow.core.arguments import integer
from jaxflow.core.device import is_traced
from jaxflow.core.errors import ArgumentError, DataError, shown
from jaxflow.image.draws import below, beta, random_bits
from jaxflow.image.pixels import floats


def mixup(
    key: keys.Seed, images: Array, labels: Array, *, alpha: float = 0.2, num_classes: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Each image of a batch blended with another, and its label likewise, by a share from Beta(alpha, alpha).

    Labels are one-hot, or integers with `num_classes` given. They come back as probabilities, for
    `optax.softmax_cross_entropy`; a label out of range comes back as NaN.
    """
    images, labels = floats(jnp.asarray(images)), jnp.asarray(labels)
    _check(images, labels, alpha, "mixup", images.ndim >= 2)
    labels = _soft(labels, num_classes, "mixup")
    share_key, order_key = jax.random.split(keys.jax_key(keys.seed_words(key, "key")))
    share = jax.random.beta(share_key, alpha, alpha, (len(images),))
    partner = jax.random.permutation(order_key, len(images))
    return _blend(images, partner, share), _blend(floats(labels), partner, share)


def cutmix(
    key: keys.Seed, images: Array, labels: Array, *, alpha: float = 1.0, num_classes: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Each image of a batch with a box pasted in from another, and its label blended by the box's area.

    A box is centred on any pixel, covers a share of the image drawn from Beta(alpha, alpha), and is cut off at the
    edges. The images keep their dtype. Labels are as for `mixup`, or are masks of the images' height and width,
    which get the same boxes pasted in.

    Examples:
        >>> images, labels = jnp.zeros((8, 32, 32, 3), jnp.uint8), jnp.arange(8)
        >>> jf.image.cutmix(jax.random.key(0), images, labels, num_classes=10)[1].shape
        (8, 10)
    """
    images, labels = jnp.asarray(images), jnp.asarray(labels)
    _check(images, labels, alpha, "cutmix", images.ndim in (3, 4) and images.size > 0)
    if labels.ndim > 2 and labels.shape[:3] != images.shape[:3]:
        raise DataError(f"cutmix: masks of shape {labels.shape} do not fit images of shape {images.shape}.")
    labels = labels if labels.ndim > 2 else floats(_soft(labels, num_classes, "cutmix"))
    count, height, width = images.shape[:3]
    order, *centres = random_bits(key, "cutmix", 3, count)
    partner, side = jnp.argsort(order), jnp.sqrt(beta(key, "cutmix area", alpha, count))

    def covered(bits: jax.Array, length: int) -> jax.Array:
        offsets = jax.lax.iota(np.int32, length)[None] - below(bits, length)[:, None]
        half = (side * (length / 2)).astype(np.int32)[:, None]
        return (offsets >= -half) & (offsets < half)

    rows, columns = covered(centres[0], height), covered(centres[1], width)

    def paste(batch: jax.Array) -> jax.Array:
        lines = batch.reshape(count, height, -1)
        inside = rows[:, :, None] & columns.repeat(lines.shape[2] // width, 1)[:, None]
        return jnp.where(inside, lines[partner], lines).reshape(batch.shape)

    if labels.ndim > 2:
        return paste(images), paste(labels)
    kept = 1 - rows.sum(1) * columns.sum(1) / (height * width)
    return paste(images), _blend(labels, partner, kept)


def _check(images: jax.Array, labels: jax.Array, alpha: float, name: str, is_batch: bool) -> None:
    if not is_traced(alpha) and not alpha > 0:
        raise ArgumentError(f"alpha must be positive, not {shown(alpha)}.")
    if not is_batch or images.shape[:1] != labels.shape[:1]:
        raise DataError(
            f"{name} takes a batch, not images of shape {images.shape} and labels of shape {labels.shape}. "
            "Put it after batch()."
        )


def _soft(labels: jax.Array, num_classes: int | None, name: str) -> jax.Array:
    """Labels that can be blended."""
    if labels.ndim == 1 and num_classes is not None:
        hot = jax.nn.one_hot(labels.astype(jnp.int32), integer(num_classes, "num_classes", 1))
        return jnp.where(hot.any(-1, keepdims=True), hot, jnp.nan)
    if labels.shape[1:] in ((), (1,)) and not jnp.issubdtype(labels.dtype, jnp.floating):
        raise DataError(f"{name} cannot blend integer labels. Give labels of shape [B] and num_classes=.")
    return labels


def _blend(batch: jax.Array, partner: jax.Array, share: jax.Array) -> jax.Array:
    own = share.reshape((-1,) + (1,) * (batch.ndim - 1)).astype(batch.dtype)
    return own * batch + (1 - own) * batch[partner]
