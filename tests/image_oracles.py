"""Augmentations by Pillow and the standard library, with the draws given."""

import colorsys
import math

import numpy as np
from PIL import Image, ImageEnhance, ImageOps
from sklearn.datasets import load_sample_image

PHOTO = np.asarray(Image.fromarray(load_sample_image("china.jpg")).resize((46, 33))) // 5 * 4 + 20
# Each pixel holds its own row and column.
PLACES = np.stack(np.indices(PHOTO.shape[:2]), -1).astype(np.uint8)
FILTERS = {name: Image.Resampling[name.upper()] for name in ("nearest", "bilinear", "bicubic")}
ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "contrast": ImageEnhance.Contrast,
    "saturation": ImageEnhance.Color,
    "sharpness": ImageEnhance.Sharpness,
}


def enhanced(image, name, amount):
    if name != "hue":
        return np.asarray(ENHANCERS[name](Image.fromarray(image)).enhance(amount))
    # Pillow's own hues have only 8 bits.
    pixels = (colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(-1, 3).tolist())
    turned = [colorsys.hsv_to_rgb((hue + amount) % 1, *rest) for hue, *rest in pixels]
    return np.round(turned).astype(np.uint8).reshape(image.shape)


def transformed(image, matrix, interpolation, fill):
    picture = Image.fromarray(image)
    options = {"resample": FILTERS[interpolation], "fillcolor": (fill,) * len(picture.mode)}
    return np.asarray(picture.transform(picture.size, Image.Transform.AFFINE, list(matrix), **options))


def rand_augmented(image, name, strength, interpolation="nearest", fill=0):
    """One operation of RandAugment, at a strength from -1 to 1."""
    picture, (height, width) = Image.fromarray(image), image.shape[:2]
    matrices = {
        "shear_x": (1, 0.3 * strength, 0, 0, 1, 0),
        "shear_y": (1, 0, 0, 0.3 * strength, 1, 0),
        "translate_x": (1, 0, int(strength * width * 150 / 331), 0, 1, 0),
        "translate_y": (1, 0, 0, 0, 1, int(strength * height * 150 / 331)),
    }
    if name in matrices:
        return transformed(image, matrices[name], interpolation, fill)
    if name in ENHANCERS:
        return enhanced(image, name, 1 + 0.9 * strength)
    fills = (fill,) * len(picture.mode)
    others = {
        "identity": lambda: picture,
        "rotate": lambda: picture.rotate(30 * strength, FILTERS[interpolation], fillcolor=fills),
        "posterize": lambda: ImageOps.posterize(picture, round(8 - 4 * abs(strength))),
        "solarize": lambda: ImageOps.solarize(picture, 255 * (1 - abs(strength))),
        "auto_contrast": lambda: ImageOps.autocontrast(picture),
        "equalize": lambda: ImageOps.equalize(picture),
    }
    return np.asarray(others[name]())


def random_box(rng, height, width, scale=(0.08, 1), ratio=(3 / 4, 4 / 3)):
    """The top, left, height and width of an ImageNet crop, where ten tries do not all fail."""
    while True:
        area, aspect = height * width * rng.uniform(*scale), math.exp(rng.uniform(*np.log(ratio)))
        high, wide = round((area / aspect) ** 0.5), round((area * aspect) ** 0.5)
        if 0 < high <= height and 0 < wide <= width:
            return rng.integers(height - high + 1), rng.integers(width - wide + 1), high, wide
