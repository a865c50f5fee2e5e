"""Draws augmentations.jpg, for images.md. It needs the `demo` and `plot` extras.

The photograph, which comes with scikit-learn, is by danielbuechele, under CC BY 2.0:
https://www.flickr.com/photos/danielbuechele/6061409035/
"""

import sys
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

import jaxflow as jf

COUNT, SIDE = 7, 112


def rows() -> dict[str, jax.Array]:
    """For each transform, what it makes of the photograph under several keys."""
    photograph, keys = load_sample_image("china.jpg")[:, :427], jax.random.split(jax.random.key(3), COUNT)
    small = jf.image.resize(photograph, SIDE, antialias=True) / 255
    transforms = {
        "random_resized_crop": lambda key: jf.image.random_resized_crop(key, photograph, SIDE) / 255,
        "affine": lambda key: jf.image.affine(
            key, small, degrees=30, translate=0.1, scale=(0.7, 1.3), shear=15
        ),
        "color_jitter": lambda key: jf.image.color_jitter(
            key, small, brightness=0.4, contrast=0.4, saturation=0.8, hue=0.2
        ),
        "rand_augment": lambda key: jf.image.rand_augment(key, small, magnitude=15, fill_value=0.5),
        "cutout": lambda key: jf.image.cutout(key, small, 48, fill_value=0.5),
    }
    found = {name: jax.vmap(transform)(keys) for name, transform in transforms.items()}
    batch, labels = found["color_jitter"], np.eye(COUNT)
    found["cutmix\nof the third row"] = jf.image.cutmix(keys[0], batch, labels)[0]
    found["mixup\nof the third row"] = jf.image.mixup(keys[0], batch, labels, alpha=4.0)[0]
    return found


def draw(path: Path) -> None:
    found = rows()
    sheet = jf.image.grid(np.concatenate(list(found.values())), columns=COUNT, padding=4, fill_value=1)
    figure = Figure(figsize=(10, 10), dpi=100)
    axes = figure.subplots()
    axes.imshow(np.clip(sheet, 0, 1))
    axes.set_yticks((np.arange(len(found)) + 0.5) * (SIDE + 4), list(found), fontsize=11)
    axes.set(xticks=[], frame_on=False)
    axes.tick_params(length=0)
    figure.savefig(path, bbox_inches="tight", pil_kwargs={"quality": 80})


if __name__ == "__main__":
    draw(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("augmentations.jpg"))
