"""The common kinds of JPEG, decoded with less work than Pillow does and to the same pixels."""

import functools
import importlib
import importlib.util
from typing import NamedTuple

import numpy as np

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _RESTARTS, _EXIF = 0xC0, 0xC1, 0xC2, 0xDA, 0xDD, 0xE1
_LEFT_OVER = "extraneous bytes before marker 0xd9"
# simplejpeg takes a size, not a factor, and for a narrower image two factors can give one size.
_LEAST_WIDTH = 8


@functools.cache
def matches_pillow() -> bool:
    """Whether simplejpeg is installed, and Pillow uses the same library. Another one rounds otherwise."""
    features = importlib.import_module("PIL.features")
    return bool(importlib.util.find_spec("simplejpeg") and features.check_feature("libjpeg_turbo"))


def reduction_within(most: float) -> int:
    """The largest factor, up to `most`, by which the decoder can quickly shrink both sides."""
    return next((factor for factor in (8, 4, 2) if factor <= most), 1)


class Jpeg(NamedTuple):
    """A grey or three-channel JPEG of 8 bits that is not cut short."""

    content: bytes
    height: int
    width: int
    channels: int
    has_exif: bool
    height_at: int  # where the header states the height
    is_one_run: bool  # Its rows are stored from top to bottom, with no markers between.

    @classmethod
    def of(cls, content: bytes, most_pixels: int | None) -> "Jpeg | None":
        """None for anything else, which is for Pillow to read or to refuse."""
        if not content.startswith(_START):
            return None
        at, frame, has_exif, has_restarts = len(_START), 0, False, False
        while at + 10 < len(content) and content[at] == 0xFF and (marker := content[at + 1]) != _SCAN:
            if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
                frame = at
            has_exif |= marker == _EXIF and content.startswith(b"Exif", at + 4)
            has_restarts |= marker == _RESTARTS
            at += 2 + _number(content, at + 2)
        if not frame or not content.startswith(bytes([0xFF, _SCAN]), at) or content.rfind(_END, at + 5) < 0:
            return None
        bits, channels = content[frame + 4], content[frame + 9]
        height, width = _number(content, frame + 5), _number(content, frame + 7)
        is_too_large = most_pixels is not None and height * width > most_pixels
        if bits != 8 or channels not in (1, 3) or not height or width < _LEAST_WIDTH or is_too_large:
            return None
        is_one_run = content[frame + 1] != _PROGRESSIVE and content[at + 4] == channels and not has_restarts
        return cls(content, height, width, channels, has_exif, frame + 5, is_one_run)

    def pixels(self, reduction: int, rows: int | None = None, *, padded: bool = False) -> np.ndarray | None:
        """The image as stored, shrunk by `reduction`, or None if it is damaged. It may end after `rows` rows.

        With `padded`, a colour pixel has a fourth byte, as inside Pillow.
        """
        import simplejpeg

        content, height = self.content, self.height
        # Colour is interpolated between rows, so a few more are needed.
        if rows is not None and self.is_one_run and rows + 2 * reduction < height:
            # The decoder stops at the height in the header, and then complains of the data that is left over.
            height, whole = rows + 2 * reduction, memoryview(content)
            content = b"".join([whole[: self.height_at], height.to_bytes(2), whole[self.height_at + 2 :]])
        colours, depth = ("GRAY", 1) if self.channels == 1 else ("RGBX", 4) if padded else ("RGB", 3)
        shape = -(-height // reduction), -(-self.width // reduction), depth
        pixels = np.empty(shape, np.uint8)
        try:
            simplejpeg.decode_jpeg(content, colours, min_height=shape[0], min_width=shape[1], buffer=pixels)
        except ValueError as error:
            if height == self.height or not str(error).endswith(_LEFT_OVER):
                return None
        return pixels


def _number(content: bytes, at: int) -> int:
    return content[at] << 8 | content[at + 1]
