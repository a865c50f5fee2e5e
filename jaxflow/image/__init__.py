"""Traceable image transforms. An image is `[height, width, channels]` or `[height, width]`.

The random ones take a key first, as `Dataset.random_map` gives it. All but `mixup` draw with jaxflow's own hash,
so a key gives the same draws on every JAX version.
"""

from jaxflow.image.colors import color_jitter, normalize
from jaxflow.image.crops import center_crop, cutout, random_crop, random_flip
from jaxflow.image.mixing import cutmix, mixup
from jaxflow.image.policy import rand_augment
from jaxflow.image.resizing import random_resized_crop, resize
from jaxflow.image.tiling import grid
from jaxflow.image.warping import affine

__all__ = [
    "affine",
    "center_crop",
    "color_jitter",
    "cutmix",
    "cutout",
    "grid",
    "mixup",
    "normalize",
    "rand_augment",
    "random_crop",
    "random_flip",
    "random_resized_crop",
    "resize",
]
