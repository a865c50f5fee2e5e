"""Finding the image in a sample, and drawing samples: as characters, or as a labelled grid in a PNG file."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxflow import io
from jaxflow.cli.labels import as_names, named_label
from jaxflow.core.aliases import Element
from jaxflow.core.errors import DataError, FormatError
from jaxflow.core.extras import import_extra
from jaxflow.core.files import atomic_write
from jaxflow.image import grid

if TYPE_CHECKING:
    from PIL.ImageFont import FreeTypeFont

_SHADES, _THUMBNAIL = " .:-=+*#%@", 24
# In pixels: the side of a tile, the height of a line of text, and the gap between tiles.
_TILE, _LINE, _GAP = 128, 22, 8
_COLUMNS, _WHITE = 8, 255


class Samples(NamedTuple):
    """Some of a dataset's images, as uint8 RGB."""

    title: str
    images: list[np.ndarray]
    captions: list[str]


def image_in(sample: Element) -> np.ndarray | None:
    """A sample's image as uint8 RGB: an array of two or three axes, or a square number of many values."""
    is_named = isinstance(sample, dict)
    for value in sample.values() if is_named else sample if isinstance(sample, tuple) else [sample]:
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "uif":
            continue
        if value.ndim == 1 and len(value) >= 64 and math.isqrt(len(value)) ** 2 == len(value):
            value = value.reshape(math.isqrt(len(value)), -1, 1)
        elif value.ndim == 2 and not is_named:
            value = value[..., None]
        if value.ndim == 3 and value.shape[2] in (1, 3) and value.size and np.isfinite(value).all():
            if value.dtype != np.uint8 or value.shape[2] == 1:
                value = (value.astype(float) - value.min()) * (
                    255 / (float(value.max()) - float(value.min()) or 1)
                )
            return np.broadcast_to(value.astype(np.uint8), (*value.shape[:2], 3))
    return None


def encoded_image_in(sample: Element) -> np.ndarray | None:
    """The first field that holds an image file's bytes, decoded."""
    for value in jax.tree.leaves(sample):
        if isinstance(value, bytes):
            with contextlib.suppress(DataError, FormatError):
                return io.decode_image(value)
    return None


def label_in(sample: Element, field: str | None) -> str | None:
    """The label that a sample carries: in `field`, in a field named like one, or as the second of a pair."""
    if isinstance(sample, dict):
        value = sample.get(field or named_label(sample) or "cls")
    else:
        value = sample[1] if isinstance(sample, tuple) and len(sample) > 1 else None
    if isinstance(value, bytes | str):
        return (value.decode(errors="replace") if isinstance(value, bytes) else value).strip()
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        return as_names(np.ravel(value))[0]
    return None


def thumbnails(images: Sequence[np.ndarray], captions: Sequence[str]) -> Iterator[str]:
    """Lines of characters that show the images, four abreast."""
    for first in range(0, len(images), 4):
        # A character is about twice as high as it is wide.
        tiles = [_sampled(image, _THUMBNAIL // 2, _THUMBNAIL).mean(2) for image in images[first : first + 4]]
        for rows in zip(*tiles, strict=True):
            yield "  ".join("".join(_SHADES[int(v * len(_SHADES) / 256)] for v in row) for row in rows)
        yield "  ".join(text[:_THUMBNAIL].center(_THUMBNAIL) for text in captions[first : first + 4])


def save_picture(parts: Sequence[Samples], path: Path) -> None:
    """Write each part's title, and below it a grid of its images with their captions."""
    pillow = import_extra("PIL.Image", "images")
    grids = [
        np.asarray(grid(np.stack(tiles), columns=_COLUMNS, padding=_GAP, fill_value=_WHITE))
        for tiles in (list(map(_tile, part.images, part.captions)) for part in parts)
    ]
    width = max(3 * _TILE, *(each.shape[1] for each in grids))
    bands = []
    for part, tiles in zip(parts, grids, strict=True):
        bands.append(_line(part.title, width, is_title=True))
        bands.append(np.pad(tiles, [(0, 0), (0, width - tiles.shape[1]), (0, 0)], constant_values=_WHITE))
    with atomic_write(path) as file:
        pillow.fromarray(np.concatenate(bands)).save(file, "PNG")


def _sampled(image: np.ndarray, height: int, width: int) -> np.ndarray:
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for new, old in zip((height, width), image.shape, strict=False)
    )
    return image[rows][:, columns]


def _tile(image: np.ndarray, caption: str) -> np.ndarray:
    """The image in its own proportions, over its caption. A small one shows its pixels."""
    pillow, zoom = import_extra("PIL.Image", "images"), _TILE / max(image.shape[:2])
    height, width = (max(round(side * zoom), 1) for side in image.shape[:2])
    method = pillow.Resampling.NEAREST if zoom > 1 else pillow.Resampling.LANCZOS
    tile = pillow.new("RGB", (_TILE, _TILE), "gainsboro")
    tile.paste(
        pillow.fromarray(image).resize((width, height), method), ((_TILE - width) // 2, (_TILE - height) // 2)
    )
    return np.concatenate([np.asarray(tile), _line(caption, _TILE)])


def _line(text: str, width: int, is_title: bool = False) -> np.ndarray:
    """A line of text, which loses its middle if it is too long."""
    font, room = _font(15 if is_title else 13), width - 2 * _GAP * is_title
    shown, kept = text[:width], min(len(text) // 2, width // 4)
    while font.getlength(shown) > room:
        kept -= 1
        shown = f"{text[:kept]}…{text[len(text) - kept :]}"
    line = import_extra("PIL.Image", "images").new("RGB", (width, _LINE), "white")
    place, anchor = ((_GAP, _LINE), "ld") if is_title else ((width / 2, _LINE / 2), "mm")
    import_extra("PIL.ImageDraw", "images").Draw(line).text(place, shown, "black", font, anchor)
    return np.asarray(line)


def _font(size: int) -> "FreeTypeFont":
    fonts = import_extra("PIL.ImageFont", "images")
    try:
        return fonts.truetype("DejaVuSans.ttf", size)  # It has more alphabets than Pillow's own.
    except OSError:
        return fonts.load_default(size)
