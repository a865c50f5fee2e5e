"""CNTK's image map files: a line for each image, with its label."""

import base64
import binascii
import functools
import os
import posixpath
import re
import threading
import zipfile
import zlib
from collections.abc import Sequence

import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.columns import ArrayColumn
from jaxflow.core.errors import BrokenFileError, FormatError, MissingFileError
from jaxflow.core.files import PathLike, file_errors, file_stamp
from jaxflow.core.paths import Location, StorageOptions, locate
from jaxflow.data.dataset import Dataset
from jaxflow.io.folders import FileColumn, decoded_files
from jaxflow.io.images import ImageDecoder
from jaxflow.io.opening import open_text

_LABEL = re.compile(r"\d{1,9}(\.\d*)?([eE]\+?\d{1,2})?", re.ASCII)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{32,}={0,2}")
_IN_ARCHIVE = re.compile(r"(.*?\.zip)@/(.*)", re.IGNORECASE)
# A location is a path, or has two parts around a NUL, which no path holds.
_MEMBER, _INLINE = "\0member:", "\0base64:"
_MAX_MEMBER_BYTES = 1 << 30


def read_image_map(
    path: PathLike | Location,
    *,
    num_classes: int | None = None,
    image_size: int | Sequence[int] | None = None,
    channels: int = 3,
    interpolation: str = "bilinear",
    crop_to_aspect_ratio: bool = False,
    encoding: str = "utf-8-sig",
    storage_options: StorageOptions = None,
) -> Dataset:
    """`(image, label)` for each line of a CNTK image map, decoded as by `decode_image`.

    A line is `[key TAB] path TAB label`, or `[key TAB] label TAB base64`. A path may start with
    `...` for the map's folder and may point into an archive, as `images.zip@/cat.jpg`. A relative
    path is looked for in the working directory, as CNTK does, and then beside the map; in a map at
    a URL, only beside it.
    With `num_classes`, a label beyond it is an error.
    """
    decoder = ImageDecoder.of(channels, image_size, interpolation, crop_to_aspect_ratio)
    listing = locate(path, storage_options)
    locations, labels = map_entries(listing, num_classes, encoding)
    decode = functools.partial(_decode, decoder) if listing.local else _Beside(listing, decoder)
    return decoded_files((locations, ArrayColumn(np.array(labels, np.int32))), decode, decoder.spec)


def map_entries(
    path: PathLike | Location, num_classes: int | None = None, encoding: str = "utf-8-sig"
) -> tuple[FileColumn, list[int]]:
    """Where each image of a map is, and its label."""
    limit = 2**31 if num_classes is None else integer(num_classes, "num_classes", 1)
    path = locate(path)
    folder = str(path.absolute().parent) if path.local else None
    locations, labels, files = [], [], dict[str, None]()
    with open_text(path, encoding) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            place, cells = (
                f"{path}, line {number}",
                [cell.strip().strip('"') for cell in line.strip().split("\t")],
            )
            source, label = cells[1:3] if len(cells) > 2 else [*cells, ""][:2]
            if _LABEL.fullmatch(source) and _BASE64.fullmatch(label):
                location, label = f"{place}{_INLINE}{label}", source
            elif _LABEL.fullmatch(label) and float(label).is_integer() and "\0" not in source:
                source = re.sub(r"\\+", "/", source)
                archived = _IN_ARCHIVE.fullmatch(source)
                location = _find(archived[1] if archived else source, folder)
                files[location] = None
                location += f"{_MEMBER}{archived[2]}" if archived else ""
            else:
                raise FormatError(
                    f"{place}: expected a path, a tab and a label of 0 or more, not {line.strip()[:80]!r}. "
                    "An image map has no header, and only tabs separate its columns."
                )
            labels.append(int(float(label)))
            locations.append(location)
            if labels[-1] >= limit:
                raise FormatError(f"{place}: label {label} is out of range for {num_classes} classes.")
    if not locations:
        raise FormatError(f"{path} lists no images.")
    return FileColumn(locations, files), labels


def _find(name: str, folder: str | None) -> str:
    if folder is None:
        return posixpath.normpath(name.removeprefix(".../").lstrip("/"))
    if name.startswith(".../"):
        return os.path.join(folder, name[4:].lstrip("/"))
    # A missing file is reported when it is read, where ignore_errors() can skip it.
    return os.path.abspath(name) if os.path.exists(name) else os.path.join(folder, name)


def _decode(decoder: ImageDecoder, location: str, label: np.int32) -> tuple[np.ndarray, np.int32]:
    if _INLINE in location:
        place, text = location.split(_INLINE)
        try:
            return decoder.decode(base64.b64decode(text + "=="), f"{place},"), label
        except binascii.Error as error:
            raise FormatError(f"{place}: the image is not base64 ({error}).") from None
    if _MEMBER in location:
        archive, member = location.split(_MEMBER)
        return decoder.decode(_read_member(archive, member), f"{archive}@/{member}"), label
    return decoder(location, label)


class _Beside:
    """Decodes the entries of a map at a URL."""

    def __init__(self, listing: Location, decoder: ImageDecoder) -> None:
        self.folder, self.decoder = listing.parent, decoder

    def __call__(self, location: str, label: np.int32) -> tuple[np.ndarray, np.int32]:
        if _INLINE in location:
            return _decode(self.decoder, location, label)
        if _MEMBER in location:
            raise BrokenFileError(
                f"{self.folder / location.split(_MEMBER)[0]} is a zip archive at a URL. Copy it and the map to a disk."
            )
        file = self.folder / location
        return self.decoder.decode(file.read_bytes(), str(file)), label


@functools.lru_cache(16)
def _open_archive(path: str, stamp: str, process: int) -> "tuple[zipfile.ZipFile, threading.Lock]":
    """A forked process opens its own, or it would share the file's position with its parent."""
    return zipfile.ZipFile(path), threading.Lock()


def _read_member(path: str, member: str) -> bytes:
    try:
        with file_errors(path):
            archive, lock = _open_archive(path, file_stamp(path), os.getpid())
            if archive.getinfo(member).file_size > _MAX_MEMBER_BYTES:
                raise FormatError(f"{path}@/{member} unpacks to over 1 GiB, which is too large for an image.")
            with lock:
                return archive.read(member)
    except KeyError:
        raise MissingFileError(f"{path} has no member {member!r}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise FormatError(f"{path} is a damaged or encrypted zip archive ({error}).") from error
