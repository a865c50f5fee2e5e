"""Decoding images on the host, and resizing them with TensorFlow's corner rules."""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxflow.core.errors import DataError
from jaxflow.core.extras import import_extra
from jaxflow.graph.graphdef.nodes import Node
from jaxflow.graph.graphdef.ops.table import Op, anywhere, on_host
from jaxflow.graph.graphdef.values import checked_shape

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def _decode(node: Node, contents: np.ndarray) -> np.ndarray:
    """As in TensorFlow, each decoder reads all three formats, and ignores EXIF orientation."""
    pillow = import_extra("PIL.Image", "images")
    if contents.ndim:
        raise ValueError("it takes the bytes of one file")
    try:
        with pillow.open(io.BytesIO(contents.item()), formats=["JPEG", "PNG", "BMP"]) as image:
            if image.width * image.height > pillow.MAX_IMAGE_PIXELS:
                raise ValueError(f"{image.width} x {image.height} pixels are too many")
            return _pixels(node, image, contents.item())
    except (
        OSError,
        SyntaxError,
        ValueError,
        pillow.DecompressionBombError,
        pillow.DecompressionBombWarning,
    ) as error:
        raise DataError(
            f"The graph's {node} needs the bytes of a whole JPEG, PNG or BMP file, not its name ({error})."
        ) from error


def _pixels(node: Node, image: Any, contents: bytes) -> np.ndarray:
    is_grey = image.mode in ("1", "L", "LA", "I;16")
    channels = node.get("channels", 0) or (1 if is_grey else 3) + image.has_transparency_data
    dtype, ratio = node.get("dtype", np.dtype(np.uint8)), node.get("ratio", 1)
    if channels not in _MODES or (dtype.name, ratio) not in [
        ("uint16", 1),
        *(("uint8", r) for r in (1, 2, 4, 8)),
    ]:
        raise ValueError(f"{channels} channels of {dtype} at ratio {ratio} are not supported")
    if image.format == "JPEG":
        size = (max(image.width // ratio, 1), max(image.height // ratio, 1))
        image.draft("L" if channels == 1 else None, size)
    if image.mode == "I;16":  # Pillow's conversions would clip these.
        grey = np.asarray(image)
        planes = [grey] * (1 if channels < 3 else 3) + [np.full_like(grey, 65535)] * (1 - channels % 2)
        deep = np.stack(planes, -1)
        return deep if dtype == np.uint16 else (deep >> 8).astype(np.uint8)
    if dtype == np.uint16 and image.format == "PNG" and contents[24] == 16:  # the header's bit depth
        raise ValueError("colour PNGs are read to 8 bits only")
    if image.mode == "P":
        image = image.convert("RGBA")
    pixels = np.asarray(image.convert(_MODES[channels])).reshape(image.height, image.width, channels)
    return pixels.astype(np.uint16) * 257 if dtype == np.uint16 else pixels


def _scale(node: Node, old: int, new: int) -> np.float32:
    corners = node.get("align_corners", False) and new > 1
    return np.float32(old - corners) / np.float32(new - corners)


def _centres(node: Node, old: int, new: int) -> np.ndarray:
    """Where each new pixel lies among the old ones, in float32 so that ties fall as in TensorFlow."""
    half = np.float32(0.5 * node.get("half_pixel_centers", False))
    return (np.arange(new, dtype=np.float32) + half) * _scale(node, old, new) - half


def _nearest(xp: Any, node: Node, x: Any, size: list[int]) -> Any:
    checked_shape((x.shape[0], *size, x.shape[3]))
    half = np.float32(0.5 * node.get("half_pixel_centers", False))
    for axis, new in zip((1, 2), size, strict=True):
        position = (np.arange(new, dtype=np.float32) + half) * _scale(node, x.shape[axis], new)
        nearest = np.floor(position.astype(float) + 0.5 * node.get("align_corners", False)).astype(np.int32)
        x = xp.take(x, np.minimum(nearest, x.shape[axis] - 1), axis)
    return x


def _linear_taps(node: Node, old: int, new: int) -> tuple[Any, Any]:
    centres = _centres(node, old, new)
    below = np.floor(centres)
    return [below, np.ceil(centres)], [1 - (centres - below), centres - below]


def _cubic_taps(node: Node, old: int, new: int) -> tuple[Any, Any]:
    half_pixel, centres = node.get("half_pixel_centers", False), _centres(node, old, new)
    offsets, below, a = np.arange(-1, 3)[:, None], np.floor(centres), -0.5 if half_pixel else -0.75
    # TensorFlow looks its weights up in a table of 1024 steps.
    d = np.abs(offsets - np.rint((centres - below) * 1024) / 1024)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)
    positions = below + offsets
    if half_pixel:
        weights = weights * ((positions >= 0) & (positions < old))
        weights = weights / weights.sum(0)
    return positions, weights


def _area_taps(node: Node, old: int, new: int) -> tuple[Any, Any]:
    scale = _scale(node, old, new)
    edges = np.arange(new + 1, dtype=np.float32) * scale
    positions = np.floor(edges[:-1]) + np.arange(math.ceil(scale) + 1)[:, None]
    covered = np.minimum(positions + 1, edges[1:]) - np.maximum(positions, edges[:-1])
    return positions, np.maximum(covered, 0) / scale


def _resize(taps: Callable[[Node, int, int], tuple[Any, Any]]) -> Op:
    """A resize in which each new pixel is a weighted sum of a few old ones, one axis at a time."""

    def kernel(xp: Any, node: Node, x: Any, size: list[int]) -> Any:
        checked_shape((x.shape[0], *size, x.shape[3]))
        for axis, new in zip((1, 2), size, strict=True):
            old, along = x.shape[axis], (new,) + (1,) * (3 - axis)
            x = sum(
                xp.take(x, np.clip(positions, 0, old - 1).astype(np.int32), axis).astype(np.float32)
                * weights.astype(np.float32).reshape(along)
                for positions, weights in zip(*taps(node, old, new), strict=True)
            )
        return x

    return anywhere(kernel, static=(1,))


def _crop_and_resize(xp: Any, node: Node, x: Any, boxes: Any, images: Any, size: list[int]) -> Any:
    checked_shape((boxes.shape[0], *size, x.shape[3]))
    is_nearest = node.get("method", "bilinear") == "nearest"
    taps, inside = [], True
    for axis, new in enumerate(size):
        last, start, stop = np.float32(x.shape[axis + 1] - 1), boxes[:, axis, None], boxes[:, axis + 2, None]
        if new > 1:
            position = start * last + np.arange(new, dtype=np.float32) * ((stop - start) * last / (new - 1))
        else:
            position = (start + stop) / 2 * last
        position = xp.expand_dims(position, 2 - axis)
        inside = inside & (position >= 0) & (position <= last)
        position = xp.clip(position, 0, last)
        below = xp.floor(position + 0.5 * is_nearest)
        above = (position - below) * (not is_nearest)
        taps.append([(below, 1 - above), (xp.ceil(position), above)][: 2 - is_nearest])
    crops = sum(
        x[images[:, None, None], row.astype(np.int32), column.astype(np.int32)] * (down * across)[..., None]
        for row, down in taps[0]
        for column, across in taps[1]
    )
    outside = np.float32(node.get("extrapolation_value", 0.0))
    return xp.where(xp.asarray(inside)[..., None], crops, outside).astype(np.float32)


OPS = {
    **dict.fromkeys(["DecodeJpeg", "DecodePng", "DecodeBmp", "DecodeImage"], on_host(_decode)),
    "ResizeNearestNeighbor": anywhere(_nearest, static=(1,)),
    "ResizeBilinear": _resize(_linear_taps),
    "ResizeBicubic": _resize(_cubic_taps),
    "ResizeArea": _resize(_area_taps),
    "CropAndResize": anywhere(
        lambda xp, node, x, *args: _crop_and_resize(xp, node, xp.asarray(x), *args), static=(3,)
    ),
}
