"""The ImageNet crop, made while decoding."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxflow.core.arguments import image_size_from
from jaxflow.core.errors import ArgumentError, UsageError, shown
from jaxflow.core.extras import import_extra
from jaxflow.core.files import PathLike
from jaxflow.core.paths import Location
from jaxflow.io.images import DEFAULT_DECODER, content_of, jpeg_turn, plain_jpeg
from jaxflow.io.jpeg import Jpeg, reduction_within
from jaxflow.io.orientation import Turn

_TRIES = 10
_library = functools.cache(functools.partial(import_extra, extra="crops"))
_this_thread = threading.local()


class _Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def decode_random_crop(
    rng: np.random.Generator,
    data: bytes | PathLike | Location,
    size: int | Sequence[int],
    *,
    scale: Sequence[float] = (0.08, 1.0),
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    antialias: bool = True,
) -> np.ndarray:
    """A random window of an image file, resized to `size`, as uint8 of shape `(height, width, 3)`.

    Windows are distributed as by torchvision's `RandomResizedCrop`. It reads what `decode_image` reads, and is
    quickest on JPEG, which it shrinks while decoding and does not decode below the window.

    Args:
        rng: The generator that `host_map(..., random=True)` passes.
        data: The file's bytes, or its path.
        size: `(height, width)`, or one number for both.
        scale: The least and the greatest share of the image's area.
        ratio: The least and the greatest width ÷ height.
        antialias: Widen the bilinear filter when shrinking, as Pillow does. False is a little quicker.
    """
    if not isinstance(rng, np.random.Generator):
        raise UsageError(
            f"decode_random_crop() takes a NumPy Generator first, not {type(rng).__name__}.\n"
            "    write:  host_map(lambda rng, data, label: ..., random=True)"
        )
    size, scale, ratio = image_size_from(size, "size"), _bounds(scale, "scale"), _bounds(ratio, "ratio")
    content, place = content_of(data, None, "decode_random_crop()")
    for needed in ("PIL.Image", "simplejpeg"):
        _library(needed)
    # Always as many, so that what is drawn from `rng` afterwards does not depend on the image.
    draws = rng.random(2 * _TRIES + 2).tolist()

    if jpeg := plain_jpeg(content):
        turn = jpeg_turn(jpeg, place)
        box = _drawn(draws, *turn.sides(jpeg.height, jpeg.width), scale, ratio)
        crop = _of_jpeg(jpeg, _as_stored(box, turn, jpeg), turn.sides(*size), antialias)
        if crop is not None:
            return np.ascontiguousarray(turn.upright(crop))
    pixels = DEFAULT_DECODER.decode(content, place)
    return _resized(pixels, _drawn(draws, pixels.shape[0], pixels.shape[1], scale, ratio), 1, size, antialias)


def _bounds(pair: Sequence[float], name: str) -> tuple[float, float]:
    try:
        low, high = map(float, pair)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (0 <= low <= high < math.inf and (high if name == "scale" else low) > 0):
        raise ArgumentError(
            f"{name} must be two positive numbers, the least and the greatest, not {shown(pair)}."
        )
    return low, high


def _drawn(
    draws: list[float], height: int, width: int, scale: tuple[float, float], ratio: tuple[float, float]
) -> _Box:
    """The first window that fits, or else the largest central one. Seeded runs rely on every step of this."""
    for at in range(0, 2 * _TRIES, 2):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * draws[at])
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[at + 1]
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(draws[-2] * (height - rows + 1)), int(draws[-1] * (width - columns + 1))
            return _Box(top, left, rows, columns)
    rows, columns = max(min(round(width / ratio[0]), height), 1), max(min(round(height * ratio[1]), width), 1)
    return _Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def _as_stored(box: _Box, turn: Turn, jpeg: Jpeg) -> _Box:
    """Where a window of the upright image lies in the file's own rows and columns."""
    (top, left), (height, width) = turn.sides(box.top, box.left), turn.sides(box.height, box.width)
    return _Box(
        jpeg.height - top - height if turn.flips_rows else top,
        jpeg.width - left - width if turn.flips_columns else left,
        height,
        width,
    )


def _of_jpeg(jpeg: Jpeg, box: _Box, size: tuple[int, int], antialias: bool) -> np.ndarray | None:
    reduction = reduction_within(min(box.height / size[0], box.width / size[1]))
    pixels = jpeg.pixels(reduction, box.top + box.height)
    return None if pixels is None else _resized(pixels, box, reduction, size, antialias)


def _resized(
    pixels: np.ndarray, box: _Box, reduction: int, size: tuple[int, int], antialias: bool
) -> np.ndarray:
    """The window, in RGB, from pixels that are already smaller than the image by `reduction`."""
    resize = _antialiased if antialias else _aliased
    top, left, height, width = (each / reduction for each in box)
    crop = resize(pixels, top, left, height, width, size).reshape(*size, -1)
    return crop if crop.shape[2] == 3 else np.concatenate([crop] * 3, axis=2)


def _aliased(
    pixels: np.ndarray, top: float, left: float, height: float, width: float, size: tuple[int, int]
) -> np.ndarray:
    window = pixels[int(top + 0.5) : int(top + height + 0.5), int(left + 0.5) : int(left + width + 0.5)]
    return _library("cv2").resize(window, size[::-1])


def _antialiased(
    pixels: np.ndarray, top: float, left: float, height: float, width: float, size: tuple[int, int]
) -> np.ndarray:
    """Pillow's bilinear filter to within one level, in a third of its time."""
    library = _library("cykooz_resizer")
    if not hasattr(_this_thread, "resizer"):  # It keeps its working memory from one image to the next.
        _this_thread.resizer = library.Resizer()
        _this_thread.options = library.ResizeOptions(
            library.ResizeAlg.convolution(library.FilterType.bilinear)
        )
    window = pixels[int(top) : math.ceil(top + height), int(left) : math.ceil(left + width)]
    rows, columns, channels = window.shape
    kind = library.PixelType.U8x3 if channels == 3 else library.PixelType.U8
    source = library.ImageData(columns, rows, kind, window.reshape(rows, -1).tobytes())
    result = library.ImageData(size[1], size[0], kind)
    _this_thread.options.crop_box = library.CropBox(left % 1, top % 1, width, height)
    _this_thread.resizer.resize(source, result, _this_thread.options)
    return np.frombuffer(bytearray(result.get_buffer()), np.uint8)
