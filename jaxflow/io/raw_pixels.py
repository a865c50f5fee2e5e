"""The numbers that an image file stores, where Pillow would turn them into colours or shades."""

from typing import Any

import numpy as np

_GREY_STEPS = {"L;2": 85, "L;4": 17}


def stored_values(pil: Any, image: Any) -> Any:
    """An image that is not yet loaded, as one whose pixels are its file's own values."""
    tile: Any = image.tile[0] if image.tile else [None] * 4
    codec, _, _, arguments = tile
    layout = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    if image.mode in ("RGB", "RGBA") and ";16" in str(layout) and image.format != "BMP":
        raise ValueError("it has several channels of 16 bits, of which Pillow keeps only 8")
    image.load()
    if image.mode == "1":
        return pil.fromarray(np.asarray(image).astype(np.uint8))
    # Pillow stretches shades of fewer bits over its whole range.
    step: float = _GREY_STEPS.get(str(layout)[:3], 1)
    if codec in ("ppm", "ppm_plain") and image.mode != "F":
        step = (65535 if image.mode == "I" else 255) / arguments[-1]
    if step == 1 and image.mode != "I;16B":
        return image
    pixels = np.asarray(image)
    return pil.fromarray(np.rint(pixels / step).astype(pixels.dtype.newbyteorder("=")))
