"""RandAugment (Cubuk, Zoph, Shlens and Le, 2020), with torchvision's operations and strengths."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Array
from jaxflow.core.arguments import integer
from jaxflow.core.device import is_traced
from jaxflow.core.errors import ArgumentError, UsageError, shown
from jaxflow.core.keys import Seed
from jaxflow.image import tones
from jaxflow.image.arguments import Fill, check_interpolation, fill_pixel, one_image
from jaxflow.image.choosing import Operation, apply_chosen
from jaxflow.image.draws import below, random_bits
from jaxflow.image.pixels import with_channels
from jaxflow.image.warping import INTERPOLATIONS, warp

_STRONGEST = 30
_MOVES = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
_TONES = {
    "brightness": tones.brightness,
    "saturation": tones.saturation,
    "contrast": tones.contrast,
    "sharpness": tones.sharpness,
    "posterize": tones.posterize,
    "solarize": tones.solarize,
    "auto_contrast": tones.auto_contrast,
    "equalize": tones.equalize,
}
_NAMES = ("identity", *_MOVES, *_TONES)


class _Settings(NamedTuple):
    """What a step's operation may need."""

    amount: jax.Array
    matrix: jax.Array
    fill: jax.Array


def rand_augment(
    key: Seed,
    image: Array,
    *,
    num_ops: int = 2,
    magnitude: int | jax.Array = 9,
    operations: Sequence[str] | None = None,
    interpolation: str = "nearest",
    fill_value: Fill = 0,
    value_range: Sequence[float] | None = None,
    is_mask: bool = False,
) -> jax.Array:
    """The image after `num_ops` operations, each drawn at random, as by torchvision's `RandAugment`.

    The shape and dtype are kept.

    Args:
        magnitude: How strong the operations are, an integer from 0 to 30. It may be traced, and is then clipped.
        operations: Those to draw from. By default all of "identity", "shear_x", "shear_y", "translate_x",
            "translate_y", "rotate", "brightness", "saturation", "contrast", "sharpness", "posterize", "solarize",
            "auto_contrast" and "equalize".
        interpolation: "nearest" or "bilinear", for the operations that move the image.
        fill_value: What shows where the image has moved away: a number, or one for each channel.
        value_range: The values of black and white, as for `color_jitter`.
        is_mask: Whether this is a mask of labels. It then moves as its image does, given the same key, `num_ops`,
            `magnitude` and `operations`, and keeps its own values.

    Examples:
        >>> key, image, mask = jax.random.key(0), jnp.ones((32, 32, 3), jnp.uint8), jnp.ones((32, 32), jnp.int32)
        >>> image = jf.image.rand_augment(key, image)
        >>> mask = jf.image.rand_augment(key, mask, is_mask=True, fill_value=-1)
    """
    image, steps = one_image(image, "rand_augment"), integer(num_ops, "num_ops", 0)
    pixels, names = with_channels(image), _NAMES if operations is None else tuple(operations)
    if not names or not all(name in _NAMES for name in names):
        raise ArgumentError(f"operations must be a list of some of {_NAMES}, not {shown(operations)}.")
    if is_traced(magnitude):
        if jnp.ndim(magnitude) or not jnp.issubdtype(jnp.result_type(magnitude), jnp.integer):
            raise UsageError(f"magnitude must be one integer, not {jax.typeof(magnitude)}.")
    elif integer(magnitude, "magnitude", 0) > _STRONGEST:
        raise ArgumentError(f"magnitude must be from 0 to {_STRONGEST}, not {magnitude}.")
    if not isinstance(is_mask, bool):
        raise UsageError("is_mask must be True or False. Give the mask a call of its own, with the same key.")
    interpolation = "nearest" if is_mask and interpolation in INTERPOLATIONS else interpolation
    check_interpolation(interpolation, INTERPOLATIONS, pixels, "rand_augment")
    values = None if is_mask else tones.ValueRange.of(pixels, value_range, "rand_augment")
    fill, bits = fill_pixel(fill_value, pixels, "rand_augment"), random_bits(key, "rand augment", steps)
    if not steps:
        return image
    return _augment(bits, pixels, fill, magnitude, names, interpolation, values).reshape(image.shape)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _augment(
    bits: jax.Array,
    image: jax.Array,
    fill: jax.Array,
    magnitude: jax.Array,
    names: tuple[str, ...],
    interpolation: str,
    values: tones.ValueRange | None,
) -> jax.Array:
    """With no `values` the image is a mask, which only moves."""

    def move(image: jax.Array, settings: _Settings) -> jax.Array:
        return warp(image, settings.matrix, settings.fill, interpolation)

    def operation(name: str) -> Operation:
        if name in _MOVES:
            return move
        if name == "identity" or values is None:
            return _unchanged
        return lambda image, settings: _TONES[name](image, settings.amount)

    # The moves differ only in their matrices, so they share one branch.
    by_name = {name: operation(name) for name in names}
    branches = tuple(dict.fromkeys(by_name.values()))
    # Each name has two entries, for its two directions. Their numbers are worked out here, at every magnitude.
    entries = [(name, sign / _STRONGEST) for name in names for sign in (1, -1)]
    rows = [[(name, unit * level) for name, unit in entries] for level in range(_STRONGEST + 1)]
    amounts = jnp.array([[_amount(*entry) for entry in row] for row in rows], np.float32)
    matrices = jnp.array([[_matrix(*entry, *image.shape[:2]) for entry in row] for row in rows], np.float32)
    drawn, level = below(bits, len(entries)), jnp.clip(magnitude, 0, _STRONGEST)
    choices = jnp.array([branches.index(by_name[name]) for name, _ in entries], np.int32)[drawn]
    levels, fill = (image, fill) if values is None else (values.levels(image), values.levels(fill))
    settings = _Settings(amounts[level][drawn], matrices[level][drawn], jnp.tile(fill, (len(bits), 1)))
    result = apply_chosen(branches, levels, choices, settings)
    return result if values is None else values.restore(result, image)


def _unchanged(image: jax.Array, _: _Settings) -> jax.Array:
    return image


def _amount(name: str, strength: float) -> float:
    """What an operation on tones is given, at a strength from -1 to 1."""
    if name == "posterize":
        return round(8 - 4 * abs(strength))
    if name == "solarize":
        return 255 * (1 - abs(strength))
    return 1 + 0.9 * strength


def _matrix(name: str, strength: float, height: int, width: int) -> list[list[float]]:
    """What `warp` is given, at a strength from -1 to 1."""
    if name == "rotate":
        cos, sin = math.cos(math.radians(30 * strength)), math.sin(math.radians(30 * strength))
        x, y = width / 2, height / 2
        return [[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]]
    shear, shift = 0.3 * strength, 150 / 331 * strength
    return [
        [1, shear * (name == "shear_x"), -int(shift * width) * (name == "translate_x")],
        [shear * (name == "shear_y"), 1, -int(shift * height) * (name == "translate_y")],
    ]
