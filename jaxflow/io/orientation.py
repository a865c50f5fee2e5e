"""How an image that was stored on its side, or mirrored, is turned upright."""

from typing import Any, NamedTuple

import numpy as np

_ORIENTATION = 274


class Turn(NamedTuple):
    """The stored rows and columns are reversed first, and then swapped."""

    flips_rows: bool = False
    flips_columns: bool = False
    transposes: bool = False

    @classmethod
    def of(cls, image: Any) -> "Turn":
        """What the EXIF tag of a Pillow image asks for. Pillow turns a TIFF itself."""
        tag = image.getexif().get(_ORIENTATION) if "exif" in image.info else None
        return cls(tag in (3, 4, 6, 7), tag in (2, 3, 7, 8), tag in (5, 6, 7, 8))

    def sides(self, first: int, second: int) -> tuple[int, int]:
        """A height and a width as they are on the other side of the turn."""
        return (second, first) if self.transposes else (first, second)

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        flipped = pixels[:: -1 if self.flips_rows else 1, :: -1 if self.flips_columns else 1]
        return flipped.swapaxes(0, 1) if self.transposes else flipped
