"""Changing an image's values, and not their places."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Array
from jaxflow.core.device import is_traced
from jaxflow.core.errors import ArgumentError, DataError, shown
from jaxflow.core.keys import Seed
from jaxflow.image import tones
from jaxflow.image.arguments import Fill, Range, around, one_image
from jaxflow.image.choosing import Operation, apply_chosen
from jaxflow.image.draws import below, random_bits, uniform
from jaxflow.image.pixels import floats, with_channels


def normalize(image: Array, mean: Fill, std: Fill) -> jax.Array:
    """`(image - mean) / std` as floats. Each is a number or one for each channel, in the image's units."""
    image = floats(jnp.asarray(image))
    if not is_traced(std) and not (np.asarray(std) > 0).all():
        raise ArgumentError(f"normalize: std must be positive, not {shown(std)}.")

    def by_channel(given: Fill, name: str) -> jax.Array:
        value = jnp.asarray(given, image.dtype)
        if value.size != 1 and (image.ndim < 3 or value.shape != image.shape[-1:]):
            raise DataError(f"normalize: {name} has shape {value.shape}, but the image has {image.shape}.")
        return value.reshape((1,) * (image.ndim - 1) + (-1,))

    return (image - by_channel(mean, "mean")) / by_channel(std, "std")


def color_jitter(
    key: Seed,
    image: Array,
    *,
    brightness: Range = 0,
    contrast: Range = 0,
    saturation: Range = 0,
    hue: Range = 0,
    value_range: Sequence[float] | None = None,
) -> jax.Array:
    """The image with each of these changed by a uniform random amount, in a random order. The dtype is kept.

    Args:
        brightness: The range of a factor, `(low, high)`. A number `a` stands for `(max(1 - a, 0), 1 + a)`.
        contrast: Likewise. At 0 the image is one grey.
        saturation: Likewise. At 0 it has no colour.
        hue: The range of a turn of the colour wheel, within `(-0.5, 0.5)`. `a` stands for `(-a, a)`.
        value_range: The values of black and white: by default `(0, 255)` for uint8 and `(0, 1)` for floats.
            An image far outside it is an error, or comes back as NaN where it is traced.

    Examples:
        >>> jf.image.color_jitter(0, jnp.array([[10, 200]], jnp.uint8), brightness=(1.5, 1.5)).tolist()
        [[15, 255]]
    """
    image = one_image(image, "color_jitter")
    pixels = with_channels(image)
    values = tones.ValueRange.of(pixels, value_range, "color_jitter")
    turns = around(0, hue, "hue")
    if np.abs(turns).max() > 0.5:
        raise ArgumentError(f"hue is a share of a turn, from -0.5 to 0.5, not {shown(hue)}.")
    factors: dict[Callable[[Array, Array], Array], tuple[float, float]] = {
        tones.brightness: _factors(brightness, "brightness"),
        tones.contrast: _factors(contrast, "contrast"),
        tones.saturation: _factors(saturation, "saturation"),
    }
    changes = [change for change in factors.items() if change[1] != (1, 1)]
    changes += [(tones.hue, turns)] if turns != (0, 0) else []
    bits = random_bits(key, "color jitter", len(changes) + 1)
    return _jitter(bits, pixels, values, tuple(changes)).reshape(image.shape) if changes else image


def _factors(value: Range, name: str) -> tuple[float, float]:
    low, high = around(1, value, name)
    if low < 0 and isinstance(value, Sequence):
        raise ArgumentError(f"{name} is a factor, so it cannot be negative: {value!r}. 1 changes nothing.")
    return max(low, 0), high


@functools.partial(jax.jit, static_argnums=(2, 3))
def _jitter(
    bits: jax.Array,
    image: jax.Array,
    values: tones.ValueRange,
    changes: Sequence[tuple[Operation, tuple[float, float]]],
) -> jax.Array:
    operations, ranges = zip(*changes, strict=True)
    amounts = jnp.stack([uniform(each, *ends) for each, ends in zip(bits[1:], ranges, strict=True)])
    orders = jnp.array(list(itertools.permutations(range(len(changes)))), np.int32)
    order = orders[below(bits[0], len(orders))]
    return values.restore(apply_chosen(operations, values.levels(image), order, amounts[order]), image)
