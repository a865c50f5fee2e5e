"""Image files, and folders of them."""

import functools
import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, FormatError
from jaxflow.core.extras import import_extra
from jaxflow.core.files import PathLike, file_errors
from jaxflow.core.paths import Location, StorageOptions, locate
from jaxflow.core.spec import Spec
from jaxflow.data.dataset import Dataset
from jaxflow.io.folders import labelled_files
from jaxflow.io.raw_pixels import stored_values

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm")
# Pillow opens more, but some of those formats start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_FILTERS = {"nearest": 0, "lanczos3": 1, "bilinear": 2, "bicubic": 3, "area": 4}
_ORIENTATION = 274
# Pillow's Transpose member that turns each EXIF orientation upright.
_UPRIGHT = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}


def decode_image(
    path_or_bytes: PathLike | Location | bytes,
    channels: int = 3,
    *,
    image_size: int | Sequence[int] | None = None,
    interpolation: str = "bilinear",
    crop_to_aspect_ratio: bool = False,
    raw: bool = False,
    storage_options: StorageOptions = None,
) -> np.ndarray:
    """An image as uint8 of shape `(height, width, channels)`, turned upright by its EXIF tag.

    It reads JPEG, PNG, BMP, GIF (the first frame), WebP, TIFF and PPM. Palettes and CMYK become
    RGB, 16-bit values keep their high byte, and alpha is dropped unless `channels` is 4.

    Args:
        channels: 1 (grey), 3 (RGB) or 4 (RGBA).
        image_size: `(height, width)`, or one number for both, to resize to with antialiasing.
        interpolation: `"bilinear"`, `"nearest"`, `"bicubic"`, `"area"` or `"lanczos3"`.
        crop_to_aspect_ratio: Cut the largest centred window of that shape, instead of stretching.
        raw: Keep the file's own values, channels and dtype, as a mask or a depth map needs: a palette's
            indices, and all 16 bits. `channels` is not used, and resizing takes the nearest pixel.
    """
    decoder = ImageDecoder.of(channels, image_size, interpolation, crop_to_aspect_ratio)
    if raw:
        decoder = _RawDecoder(channels, decoder.size, "nearest", crop_to_aspect_ratio)
    if isinstance(path_or_bytes, bytes | bytearray | memoryview):
        return decoder.decode(bytes(path_or_bytes), f"The image of {len(path_or_bytes)} bytes")
    location = locate(path_or_bytes, storage_options)
    return decoder.decode(location.read_bytes(), str(location))


def read_image_folder(
    directory: PathLike | Location,
    *,
    image_size: int | Sequence[int] | None = None,
    channels: int = 3,
    class_names: Sequence[str] | None = None,
    interpolation: str = "bilinear",
    crop_to_aspect_ratio: bool = False,
    storage_options: StorageOptions = None,
) -> Dataset:
    """`(image, label)` for each image in a folder that has a subfolder for each class.

    Images are decoded on a thread pool when they are needed, as by `decode_image`; without
    `image_size` each keeps its size. `class_names` picks the subfolders and sets their labels; by
    default it is `jf.io.class_names(directory)`. Files come sorted by class, so shuffle them.
    """
    decoder = ImageDecoder.of(channels, image_size, interpolation, crop_to_aspect_ratio)
    folder = locate(directory, storage_options)
    files = Dataset.from_tensor_slices(labelled_files(folder, IMAGE_SUFFIXES, class_names))
    decode = decoder if folder.local else functools.partial(_decode_fetched, decoder)
    return files.host_map(decode, element_spec=decoder.element_spec)


def _decode_fetched(
    decoder: "ImageDecoder", file: tuple[str, bytes], label: np.int32
) -> tuple[np.ndarray, np.int32]:
    return decoder.decode(file[1], file[0]), label


@dataclass(frozen=True)
class ImageDecoder:
    """Checked settings of `decode_image`. Calling it turns `(path, label)` into `(image, label)`."""

    channels: int
    size: tuple[int, int] | None
    interpolation: str
    crop: bool

    @classmethod
    def of(cls, channels: int, size: Any, interpolation: str, crop: bool) -> "ImageDecoder":
        import_extra("PIL.Image", "images")
        if channels not in _MODES:
            raise ArgumentError(f"channels must be 1, 3 or 4, not {channels!r}.")
        if interpolation not in _FILTERS:
            raise ArgumentError(f"interpolation must be one of {list(_FILTERS)}, not {interpolation!r}.")
        if size is not None:
            size = tuple(integer(side, "image_size", 1) for side in (size if np.ndim(size) else (size, size)))
            if len(size) != 2:
                raise ArgumentError(f"image_size must be (height, width), not {size}.")
        return cls(channels, size, interpolation, crop)

    @property
    def element_spec(self) -> tuple[Spec, Spec]:
        return Spec((*(self.size or (None, None)), self.channels), np.uint8), Spec((), np.int32)

    def __call__(self, path: str, label: np.int32) -> tuple[np.ndarray, np.int32]:
        return self.read(path), label

    def read(self, path: str) -> np.ndarray:
        with file_errors(path), open(path, "rb", buffering=0) as file:
            content = file.read()
        return self.decode(content, path)

    def decode(self, content: bytes, place: str) -> np.ndarray:
        pil = import_extra("PIL.Image", "images")
        try:
            image = pil.open(io.BytesIO(content), formats=_FORMATS)
            pixels = np.array(self._prepare(pil, image, len(content)))
        except pil.UnidentifiedImageError:
            raise FormatError(
                f"{place} is not an image in one of the formats {', '.join(_FORMATS)}."
            ) from None
        except (pil.DecompressionBombError, pil.DecompressionBombWarning) as error:
            raise FormatError(
                f"{place} is too large: {error} Raise PIL.Image.MAX_IMAGE_PIXELS to read it."
            ) from None
        except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
            raise FormatError(f"{place} is a cut, damaged or unsupported image ({error}).") from error
        return pixels.reshape(*pixels.shape[:2], -1)

    def _prepare(self, pil: Any, image: Any, content_bytes: int) -> Any:
        # One call of the decoder, which releases the GIL, takes the whole file.
        image.decodermaxblock = content_bytes
        # Pillow turns a TIFF itself.
        turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION)) if "exif" in image.info else None
        box = None
        if self.size is not None:
            size = self.size if turn in (2, 4, 5, 6) else self.size[::-1]
            # A JPEG at least twice as large as needed is scaled down while it is decoded.
            drafted = self.interpolation != "nearest" and image.draft(None, size)
            box = drafted[1] if drafted else None
        image = self._loaded(pil, image)
        if self.size is not None:
            width, height = box[2:] if box else image.size
            scale = min(width / size[0], height / size[1])
            left, top = max(width - size[0] * scale, 0) / 2, max(height - size[1] * scale, 0) / 2
            box = (left, top, width - left, height - top) if self.crop else box
            image = image.resize(size, _FILTERS[self.interpolation], box)
        return image if turn is None else image.transpose(turn)

    def _loaded(self, pil: Any, image: Any) -> Any:
        image.load()
        if image.mode.startswith("I"):
            image = pil.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError(
                "its pixels are floats, whose range is unknown; decode_image(raw=True) keeps them"
            )
        elif image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")
        return image if image.mode == _MODES[self.channels] else image.convert(_MODES[self.channels])


class _RawDecoder(ImageDecoder):
    def _loaded(self, pil: Any, image: Any) -> Any:
        return stored_values(pil, image)
