"""IDX, the container of MNIST and its relatives."""

import gzip
import io
import math
import re
import struct
from typing import Any

import numpy as np

from jaxflow.core.errors import ArgumentError, DataError, FormatError, MissingFileError
from jaxflow.core.files import PathLike
from jaxflow.core.paths import Location, StorageOptions, locate
from jaxflow.data.dataset import Dataset
from jaxflow.io.folders import require_folder
from jaxflow.io.opening import open_bytes

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: "i2", 0x0C: "i4", 0x0D: "f4", 0x0E: "f8"}
_CODES = {np.dtype(name): code for code, name in _DTYPES.items()}
_MAX_RANK, _MAX_BYTES = 32, 1 << 36
# No stream of deflate unpacks to more than this many times its size.
_MAX_GZIP_RATIO = 1032
_FILE_NAME = re.compile(
    r"(?P<prefix>.*?)(?P<part>train|t10k|test)[-_.](?P<role>images|labels)([-_.]idx\d?([-_.]\w+?)?)?(\.gz|\.zst)?",
    re.IGNORECASE,
)


def read_idx(path: PathLike | Location, *, storage_options: StorageOptions = None) -> np.ndarray:
    """The array in an IDX file, plain, gzip or zstd, in the machine's byte order."""
    path = locate(path, storage_options)
    with open_bytes(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or magic[3] > _MAX_RANK:
            raise FormatError(
                f"{path} is not an IDX file: it starts with {magic!r}, not with two zero bytes, "
                f"a type code and a rank of at most {_MAX_RANK}."
            )
        sizes = file.read(4 * magic[3])
        if len(sizes) < 4 * magic[3]:
            raise FormatError(f"{path} is cut short inside its IDX header. Fetch it again.")
        shape, dtype = struct.unpack(f">{magic[3]}I", sizes), np.dtype(_DTYPES[magic[2]])
        expected = math.prod(shape) * dtype.itemsize
        promise = f"its header promises {dtype} of shape {shape}, which is {expected} bytes"
        if expected > _MAX_BYTES:
            raise FormatError(f"{path} is damaged or too large: {promise}, and at most 64 GiB are read.")
        ratio = _MAX_GZIP_RATIO if isinstance(file, gzip.GzipFile) else 1
        is_bounded = (
            isinstance(file, gzip.GzipFile | io.BufferedReader) and path.local and path.local.is_file()
        )
        if is_bounded and expected > (size := path.file().size) * ratio:
            raise FormatError(
                f"{path} is cut or damaged: {promise}, but the file has {size}. Fetch it again."
            )
        # Read in pieces, so that memory follows what is there and not what the header claims.
        body = bytearray()
        try:
            while piece := file.read(min(1 << 22, expected + 1 - len(body))):
                body += piece
        except MemoryError:
            raise FormatError(f"{path} is damaged or too large: {promise}, more than memory holds.") from None
    if len(body) != expected or math.prod(filter(None, shape)) >= 2**60:
        found = "more follow" if len(body) > expected else f"{len(body)} follow"
        raise FormatError(f"{path} is cut or damaged: {promise}, but {found}. Fetch it again.")
    return np.frombuffer(body, dtype.newbyteorder(">")).astype(dtype, copy=False).reshape(shape)


def write_idx(path: PathLike, array: Any, *, storage_options: StorageOptions = None) -> None:
    """Write an array as an IDX file, gzipped if `path` ends in `.gz`.

    IDX has uint8, int8, int16, int32, float32 and float64. Other integers are stored as int32
    if they fit, booleans as uint8 and float16 as float32.
    """
    target, array = locate(path, storage_options), np.asarray(array)
    dtype = array.dtype.newbyteorder("=")
    if dtype not in _CODES:
        dtype = np.dtype({"b": "u1", "f": "f4"}.get(dtype.kind, "i4"))
        if array.dtype.kind not in "biuf" or not np.array_equal(array.astype(dtype), array, equal_nan=True):
            raise DataError(
                f"Cannot write {path}: IDX cannot hold these {array.dtype} values. "
                f"Cast them to one of {', '.join(map(str, _CODES))}."
            )
    if array.ndim > _MAX_RANK or max(array.shape, default=0) >= 2**32:
        raise DataError(f"Cannot write {path}: IDX cannot hold the shape {array.shape}.")
    header = struct.pack(f">HBB{array.ndim}I", 0, _CODES[dtype], array.ndim, *array.shape)
    content = header + array.astype(dtype.newbyteorder(">"), copy=False).tobytes()
    with target.write() as file:
        file.write(gzip.compress(content, 6, mtime=0) if target.name.lower().endswith(".gz") else content)


def read_mnist(
    directory: PathLike, *, prefix: str | None = None, storage_options: StorageOptions = None
) -> tuple[Dataset, Dataset]:
    """The `(train, test)` datasets of `(image, label)` in a folder of four IDX files, on the device.

    The files are named like `train-images-idx3-ubyte.gz` and `t10k-labels.idx1-ubyte`. Labels
    become int32. Where a folder holds several sets, `prefix` picks one: `"emnist-letters"`.
    Files named `emnist-...` store their images transposed, and are turned upright.
    """
    files = find_idx_files(locate(directory, storage_options), prefix)
    train, test = (read_idx_part(directory, files, part) for part in ("train", "test"))
    if train[0].shape[1:] != test[0].shape[1:]:
        raise FormatError(
            f"{files['train', 'images']} has images of shape {train[0].shape[1:]}, but "
            f"{files['test', 'images']} has {test[0].shape[1:]}. They are not of one set."
        )
    return Dataset.from_tensor_slices(train), Dataset.from_tensor_slices(test)


def find_idx_files(
    directory: PathLike | Location, prefix: str | None = None
) -> dict[tuple[str, str], Location]:
    """A folder's IDX files, by `("train" or "test", "images" or "labels")`."""
    sets: dict[str, dict[tuple[str, str], Location]] = {}
    require_folder(folder := locate(directory))
    # Sorted, an unpacked file comes before its archive. Some unpackers put it in a folder of its name.
    for path in folder.children():
        if (name := _FILE_NAME.fullmatch(path.name)) and path.name[0] != ".":
            path = path / path.name if path.is_folder() else path
            if path.exists() and not path.is_folder():
                key = "train" if name["part"].lower() == "train" else "test", name["role"].lower()
                sets.setdefault(name["prefix"].rstrip("-_."), {}).setdefault(key, path)
    if prefix is None and len(sets) < 2:
        return next(iter(sets.values()), {})
    if prefix is None or prefix.rstrip("-_.") not in sets:
        raise ArgumentError(f"{directory} holds the IDX sets {sorted(sets)}. Pick one with prefix=.")
    return sets[prefix.rstrip("-_.")]


def read_idx_part(
    directory: PathLike | Location, files: dict[tuple[str, str], Location], part: str
) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of the training or the test part of what `find_idx_files` found."""
    for role, rank in (("images", 3), ("labels", 1)):
        if (part, role) not in files:
            raise MissingFileError(
                f"{directory} has no {part} {role}: expected a file named like "
                f"{part.replace('test', 't10k')}-{role}-idx{rank}-ubyte, with or without .gz. "
                "To read a single file, use read_idx."
            )
    image_file, label_file = files[part, "images"], files[part, "labels"]
    images, labels = read_idx(image_file), read_idx(label_file)
    if images.ndim < 2 or labels.ndim != 1 or labels.dtype.kind == "f" or len(images) != len(labels):
        raise FormatError(
            f"{image_file} (shape {images.shape}) and {label_file} ({labels.dtype}, shape {labels.shape}) "
            "do not match: there must be one integer label for each image."
        )
    if image_file.name.lower().startswith("emnist") and images.ndim == 3:
        images = images.swapaxes(1, 2)
    return images, labels.astype(np.int32)
