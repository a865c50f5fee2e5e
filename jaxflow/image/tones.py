"""Operations on colour and tone, as Pillow defines them.

They work on **levels**: `[height, width, 1 or 3]` from 0 to 255, as uint8 or as floats.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.device import is_traced
from jaxflow.core.errors import ArgumentError, DataError, shown
from jaxflow.core.fusion import unfused_on_cpu
from jaxflow.image.arguments import ends
from jaxflow.image.pixels import in_steps, lines_of, stored_as, wide_floats

# The shares of red, green and blue in grey (ITU-R BT.601), in 65,536ths.
_LUMA = 19595, 38470, 7471


class ValueRange(NamedTuple):
    """The values of black and of white in an image."""

    black: float
    white: float

    @classmethod
    def of(cls, image: jax.Array, given: Sequence[float] | None, name: str) -> "ValueRange":
        """The range of an image with a channel axis, after checking that its colours can be changed."""
        if image.shape[2] not in (1, 3):
            raise DataError(f"{name} takes a grey or an RGB image, channels last, not shape {image.shape}.")
        if given is None and image.dtype != np.uint8 and not jnp.issubdtype(image.dtype, jnp.floating):
            raise DataError(
                f"{name} cannot tell what is white in an image of {image.dtype}.\n"
                "    give value_range=(black, white), or make it uint8"
            )
        usual = 0, 255 if image.dtype == np.uint8 else 1
        found = cls(*ends(usual if given is None else given, "value_range"))
        if found.black == found.white:
            raise ArgumentError(f"value_range must be (black, white) with black < white, not {shown(given)}.")
        if not is_traced(image) and found._is_far_from(np.asarray(image)):
            raise DataError(
                f"{name} expects values from {found.black:g} to {found.white:g}, but the image has "
                f"{np.min(np.asarray(image))} to {np.max(np.asarray(image))}.\n"
                "    give value_range=(black, white), and normalize afterwards"
            )
        return found

    def levels(self, values: jax.Array) -> jax.Array:
        if self._is_levels(values):
            return values
        return (wide_floats(values) - self.black) * (255 / (self.white - self.black))

    def restore(self, levels: jax.Array, original: jax.Array) -> jax.Array:
        """`levels` in the units and dtype of `original`: all NaN if its values belie the range."""
        if self._is_levels(original):
            return levels
        values = stored_as(levels / 255 * (self.white - self.black) + self.black, original.dtype)
        if not jnp.issubdtype(values.dtype, jnp.floating):
            return values
        return jnp.where(self._is_far_from(original), np.nan, values)

    def _is_levels(self, values: jax.Array) -> bool:
        return values.dtype == np.uint8 and self == (0, 255)

    def _is_far_from(self, image: jax.Array | np.ndarray) -> jax.Array | np.bool_:
        # Noise and bicubic resizing overshoot a little, and that is no mistake.
        width = self.white - self.black
        return (image.min() < self.black - width) | (image.max() > self.white + width)


def brightness(image: jax.Array, factor: jax.Array) -> jax.Array:
    return _away_from(jnp.zeros((), image.dtype), image, factor)


def contrast(image: jax.Array, factor: jax.Array) -> jax.Array:
    return _away_from(_like(image, wide_floats(_grey(image)).mean()), image, factor)


def saturation(image: jax.Array, factor: jax.Array) -> jax.Array:
    return _away_from(_grey(image), image, factor)


def sharpness(image: jax.Array, factor: jax.Array) -> jax.Array:
    """Away from a blur in which a pixel counts five times and each neighbour once. The border stays."""
    if min(image.shape[:2]) < 3:
        return image
    # In the flat image, a neighbour is a fixed number of values away, so that each is one long slice.
    flat, depth, row = image.reshape(-1), image.shape[2], image[0].size
    padded = unfused_on_cpu(lambda: jnp.pad(flat, row + depth))
    padded = padded.astype(np.int16) if image.dtype == np.uint8 else padded
    starts = [down * row + across * depth for down in range(3) for across in range(3)]
    around = [padded[start : start + flat.size] for start in starts]
    blurred = _like(image, wide_floats(functools.reduce(jnp.add, around, 4 * around[4])) / 13)
    rows, columns = np.pad(np.ones(len(image) - 2, bool), 1), np.pad(np.ones(row - 2 * depth, bool), depth)
    inner = unfused_on_cpu(lambda: jnp.logical_and(rows[:, None], columns[None])).reshape(-1)
    return unfused_on_cpu(lambda: jnp.where(inner, _away_from(blurred, flat, factor), flat)).reshape(
        image.shape
    )


def hue(image: jax.Array, turns: jax.Array) -> jax.Array:
    """Every colour moved round the colour wheel, where a third of a turn takes red to green."""
    if image.shape[2] == 1:
        return image
    red, green, blue = _planes(wide_floats(image))
    most = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = most - jnp.minimum(jnp.minimum(red, green), blue)
    # The angle is in sixths of a turn, times the chroma, which spares a division.
    beyond_red = jnp.where(most == green, 2 * chroma + blue - red, 4 * chroma + red - green)
    angle = jnp.where(most == red, green - blue, beyond_red) + in_steps(6 * turns, 4096) * chroma

    def channel(own_angle: int) -> jax.Array:
        apart = abs(angle - own_angle * chroma)
        apart = jnp.minimum(apart, abs(6 * chroma - apart))
        return _like(image, most - jnp.clip(apart - chroma, 0, chroma))

    return jnp.stack(unfused_on_cpu(lambda: [channel(0), channel(2), channel(4)]), -1)


def posterize(image: jax.Array, bits: jax.Array) -> jax.Array:
    """Only the highest `bits` of each level are kept."""
    kept = (0xFF00 >> bits.astype(np.int32)).astype(np.uint8)
    return (_whole(image) & kept).astype(image.dtype)


def solarize(image: jax.Array, threshold: jax.Array) -> jax.Array:
    """Levels from `threshold` up are inverted."""
    return jnp.where(_whole(image) >= jnp.ceil(threshold).astype(np.uint8), 255 - image, image)


def auto_contrast(image: jax.Array, _: jax.Array) -> jax.Array:
    """Each channel is stretched to reach from black to white."""
    lines, depth = lines_of(image)
    least = wide_floats(lines.min(0).reshape(-1, depth).min(0))
    width = wide_floats(lines.max(0).reshape(-1, depth).max(0)) - least
    offset, factor = jnp.where(width > 0, least, 0), 255 / jnp.where(width > 0, width, 255)
    offset, factor = unfused_on_cpu(
        lambda: [jnp.tile(each, (1, image.shape[1])) for each in (offset, factor)]
    )
    return _like(image, (wide_floats(lines) - offset) * factor).reshape(image.shape)


def equalize(image: jax.Array, _: jax.Array) -> jax.Array:
    """Each channel's levels are spread so that all are about equally common."""
    (lines, depth), width = lines_of(_whole(image)), image.shape[1]
    # Each channel has its own 256 bins.
    bins = unfused_on_cpu(lambda: lines + np.tile(np.arange(depth, dtype=np.int32) * 256, (1, width)))
    chosen = jnp.zeros(depth * 256, np.int32).at[bins]
    counts = chosen.add(1, mode="promise_in_bounds", wrap_negative_indices=False).reshape(depth, 256)
    darker = counts.cumsum(1, np.int32) - counts
    step = jnp.where(counts > 0, darker, 0).max(1, keepdims=True) // 255
    spread = jnp.minimum(jax.lax.div(darker + step // 2, jnp.maximum(step, 1)), 255)
    table = unfused_on_cpu(lambda: jnp.where(step > 0, spread, np.arange(256)[None]).astype(image.dtype))
    found = table.reshape(-1).at[bins].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return found.reshape(image.shape)


def _like(image: jax.Array, values: jax.Array) -> jax.Array:
    """Floats as levels of the image's dtype."""
    return stored_as(values, np.uint8) if image.dtype == np.uint8 else jnp.clip(values, 0, 255)


def _whole(image: jax.Array) -> jax.Array:
    return image if image.dtype == np.uint8 else stored_as(image, np.uint8)


def _planes(image: jax.Array) -> list[jax.Array]:
    return [image[..., channel] for channel in range(3)]


def _grey(image: jax.Array) -> jax.Array:
    if image.shape[2] == 1:
        return image
    red, green, blue = (
        wide_floats(plane) * share for plane, share in zip(_planes(image), _LUMA, strict=True)
    )
    return unfused_on_cpu(lambda: _like(image, (red + green + blue) / 65536))[..., None]


def _away_from(plain: jax.Array, image: jax.Array, factor: jax.Array) -> jax.Array:
    """`plain` at a factor of 0, `image` at 1, and further from `plain` above that."""
    base = wide_floats(plain)
    factor = in_steps(factor, 4096) if image.dtype == np.uint8 else factor
    return _like(image, base + factor * (wide_floats(image) - base))
