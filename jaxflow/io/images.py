"""Image files, and folders of them."""

import contextlib
import functools
import io
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxflow.core.arguments import image_size_from
from jaxflow.core.errors import ArgumentError, FormatError, UsageError, shown
from jaxflow.core.extras import import_extra
from jaxflow.core.files import PathLike, file_errors
from jaxflow.core.paths import Location, StorageOptions, locate
from jaxflow.core.spec import Spec
from jaxflow.data.dataset import Dataset
from jaxflow.io.folders import decoded_files, labelled_files
from jaxflow.io.jpeg import Jpeg, matches_pillow, reduction_within
from jaxflow.io.orientation import Turn
from jaxflow.io.raw_pixels import stored_values

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm")
# Pillow opens more, but some of those formats start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_FILTERS = {"nearest": 0, "lanczos3": 1, "bilinear": 2, "bicubic": 3, "area": 4}

_Box = tuple[float, float, float, float]  # left, top, right, bottom
_Opened = tuple[Any, _Box | None, Turn]  # a Pillow image, its exact extent if it was shrunk, and its turn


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
    return decoder.decode(*content_of(path_or_bytes, storage_options, "decode_image()"))


def read_image_folder(
    directory: PathLike | Location,
    *,
    image_size: int | Sequence[int] | None = None,
    channels: int = 3,
    class_names: Sequence[str] | None = None,
    interpolation: str = "bilinear",
    crop_to_aspect_ratio: bool = False,
    decode: bool = True,
    storage_options: StorageOptions = None,
) -> Dataset:
    """`(image, label)` for each image in a folder that has a subfolder for each class.

    Images are decoded on a thread pool when they are needed, as by `decode_image`; without
    `image_size` each keeps its size. `class_names` picks the subfolders and sets their labels; by
    default it is `jf.io.class_names(directory)`. Files come sorted by class, so shuffle them.
    With `decode=False` each image is its file's bytes, for `decode_random_crop`. No file is opened
    where only the labels are used.
    """
    decoder = ImageDecoder.of(channels, image_size, interpolation, crop_to_aspect_ratio)
    if not decode and decoder != DEFAULT_DECODER:
        raise ArgumentError(
            "read_image_folder(decode=False) gives the files' bytes, so it cannot resize or convert them.\n"
            "    give those arguments to decode_image() or decode_random_crop(), in a host_map()"
        )
    folder = locate(directory, storage_options)
    files = labelled_files(folder, IMAGE_SUFFIXES, class_names)
    if not decode:
        return decoded_files(files, _read_bytes, Spec((), bytes))
    function = decoder if folder.local else functools.partial(_decode_fetched, decoder)
    return decoded_files(files, function, decoder.spec)


class FileBytes(bytes):
    """The bytes of a file with its path, so that whatever decodes them later can name a damaged one."""

    path: str


def _read_bytes(file: str | tuple[str, bytes], label: np.int32) -> tuple[FileBytes, np.int32]:
    path, content = (file, _read(file)) if isinstance(file, str) else file
    named = FileBytes(content)
    named.path = path
    return named, label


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
            raise ArgumentError(f"channels must be 1, 3 or 4, not {shown(channels)}.")
        if interpolation not in _FILTERS:
            raise ArgumentError(f"interpolation must be one of {list(_FILTERS)}, not {shown(interpolation)}.")
        return cls(
            channels, None if size is None else image_size_from(size, "image_size"), interpolation, crop
        )

    @property
    def spec(self) -> Spec:
        return Spec((*(self.size or (None, None)), self.channels), np.uint8)

    def __call__(self, path: str, label: np.int32) -> tuple[np.ndarray, np.int32]:
        return self.decode(_read(path), path), label

    def decode(self, content: bytes, place: str) -> np.ndarray:
        pil = _pillow()
        with _image_errors(place):
            image, box, turn = self._jpeg(pil, content, place) or self._opened(pil, content)
            pixels = np.array(self._resized(self._loaded(pil, image), box, turn))
        return np.ascontiguousarray(turn.upright(pixels.reshape(*pixels.shape[:2], -1)))

    def _opened(self, pil: Any, content: bytes) -> _Opened:
        image = pil.open(io.BytesIO(content), formats=_FORMATS)
        # One call of the decoder, which releases the GIL, takes the whole file.
        image.decodermaxblock = len(content)
        turn, drafted = Turn.of(image), None
        # A JPEG at least twice as large as needed is scaled down while it is decoded.
        if self.size is not None and self.interpolation != "nearest":
            drafted = image.draft(None, turn.sides(*self.size)[::-1])
        return image, drafted[1] if drafted else None, turn

    def _jpeg(self, pil: Any, content: bytes, place: str) -> _Opened | None:
        """The same as `_opened`, but quicker, for most JPEGs."""
        if not (matches_pillow() and (jpeg := plain_jpeg(content))):
            return None
        turn, reduction = jpeg_turn(jpeg, place), 1
        if self.size is not None and self.interpolation != "nearest":
            height, width = turn.sides(*self.size)
            reduction = reduction_within(min(jpeg.height / height, jpeg.width / width))
        if (pixels := jpeg.pixels(reduction, padded=True)) is None:
            return None
        image = pil.new(_MODES[jpeg.channels], pixels.shape[1::-1], None)
        image.frombytes(pixels, "raw", "L" if jpeg.channels == 1 else "RGBX")
        return image, (0, 0, jpeg.width / reduction, jpeg.height / reduction), turn

    def _resized(self, image: Any, box: _Box | None, turn: Turn) -> Any:
        if self.size is None:
            return image
        size = turn.sides(*self.size)[::-1]
        width, height = box[2:] if box else image.size
        scale = min(width / size[0], height / size[1])
        left, top = max(width - size[0] * scale, 0) / 2, max(height - size[1] * scale, 0) / 2
        box = (left, top, width - left, height - top) if self.crop else box
        return image.resize(size, _FILTERS[self.interpolation], box)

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


DEFAULT_DECODER = ImageDecoder(3, None, "bilinear", False)  # whole images, in RGB


class _RawDecoder(ImageDecoder):
    def _loaded(self, pil: Any, image: Any) -> Any:
        return stored_values(pil, image)


def content_of(
    file: PathLike | Location | bytes, storage_options: StorageOptions, caller: str
) -> tuple[bytes, str]:
    """The bytes of an image, and what to call it in an error."""
    if isinstance(file, FileBytes):
        return file, file.path
    if isinstance(file, bytes | bytearray | memoryview):
        return bytes(file), f"The image of {len(file)} bytes"
    if isinstance(file, Mapping):
        raise UsageError(
            f"{caller} takes an image's bytes or its path, not a dict of {list(file)}.\n"
            '    for a Hugging Face image, write:  row["image"]["bytes"]'
        )
    if isinstance(file, np.ndarray):
        raise UsageError(
            f"{caller} takes an image's bytes or its path, not an array of shape {file.shape}.\n"
            "    for the bytes of a folder's files, write:  read_image_folder(path, decode=False)"
        )
    location = locate(file, storage_options)
    return location.read_bytes(), str(location)


def plain_jpeg(content: bytes) -> Jpeg | None:
    return Jpeg.of(content, _pillow().MAX_IMAGE_PIXELS)


def jpeg_turn(jpeg: Jpeg, place: str) -> Turn:
    if not jpeg.has_exif:
        return Turn()
    with _image_errors(place):
        return Turn.of(_pillow().open(io.BytesIO(jpeg.content), formats=_FORMATS))


@functools.cache
def _pillow() -> Any:
    return import_extra("PIL.Image", "images")


def _read(path: str) -> bytes:
    with file_errors(path), open(path, "rb", buffering=0) as file:
        return file.read()


@contextlib.contextmanager
def _image_errors(place: str) -> Iterator[None]:
    pil = _pillow()
    try:
        yield
    except FormatError:
        raise
    except pil.UnidentifiedImageError:
        raise FormatError(f"{place} is not an image in one of the formats {', '.join(_FORMATS)}.") from None
    except (pil.DecompressionBombError, pil.DecompressionBombWarning) as error:
        raise FormatError(
            f"{place} is too large: {error} Raise PIL.Image.MAX_IMAGE_PIXELS to read it."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise FormatError(f"{place} is a cut, damaged or unsupported image ({error}).") from error
