"""Well-known data sets, each as `(train, test)`.

All but `digits` are downloaded on first use, checked against a fixed SHA-256 and kept in
`~/.cache/jaxflow`, or in the folder that `JAXFLOW_CACHE` names. `base_url`, or `JAXFLOW_MIRROR`,
names another server that has the same files. With `path`, a copy of your own is read as it is.
"""

import contextlib
import json
import os
import pickle
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.columns import ArrayColumn
from jaxflow.core.errors import Error, FileError, FormatError
from jaxflow.core.extras import import_extra
from jaxflow.core.files import PathLike, file_errors
from jaxflow.core.ragged import Ragged
from jaxflow.data.dataset import Dataset
from jaxflow.io.idx import read_mnist
from jaxflow.io.opening import as_path
from jaxflow.io.runs import offsets_of

__all__ = ["cifar10", "digits", "fashion_mnist", "imdb", "imdb_word_index", "mnist"]

_KERAS = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
_TORONTO = "https://www.cs.toronto.edu/~kriz/"
_CIFAR = "cifar-10-python.tar.gz"
_HASHES = {
    "mnist": {"mnist.npz": "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"},
    "fashion_mnist": {
        "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    },
    "cifar10": {_CIFAR: "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"},
    "imdb": {"imdb.npz": "69664113be75683a8fe16e3ed0ab59fda8886cb3cd7ada244f7d9544e4676b9f"},
    "imdb_word_index": {"imdb_word_index.json": "md5:bfafd718b763782e994055a2d397834f"},
}


def digits() -> tuple[Dataset, Dataset]:
    """Handwritten digits: 1,437 and 360 pairs of a uint8 8×8 image, valued 0 to 16, and a label.

    They come with scikit-learn, so no network is needed; every fifth is in the test set. The data
    is E. Alpaydin and C. Kaynak's, from the UCI repository.

    Examples:
        >>> train, test = jf.datasets.digits()
        >>> len(train), len(test)
        (1437, 360)
    """
    data = import_extra("sklearn.datasets", "demo").load_digits()
    is_test = np.arange(len(data.target)) % 5 == 0
    return _labelled(data.images[~is_test], data.target[~is_test]), _labelled(
        data.images[is_test], data.target[is_test]
    )


def mnist(path: PathLike | None = None, *, base_url: str | None = None) -> tuple[Dataset, Dataset]:
    """MNIST (LeCun and Cortes): 60,000 and 10,000 pairs of a uint8 28×28 image and a digit.

    `path` is `mnist.npz`, or a folder with that file or with the four IDX files.
    """
    if path is not None and as_path(path).is_dir() and not (as_path(path) / "mnist.npz").exists():
        return read_mnist(path)
    file = _locate("mnist", path, base_url)
    with _archive_errors(file), open(file, "rb") as stream, np.load(stream) as arrays:
        return _labelled(arrays["x_train"], arrays["y_train"]), _labelled(arrays["x_test"], arrays["y_test"])


def fashion_mnist(path: PathLike | None = None, *, base_url: str | None = None) -> tuple[Dataset, Dataset]:
    """Fashion-MNIST (Zalando Research): 60,000 and 10,000 pairs of a uint8 28×28 image and one of 10 labels.

    `path` is a folder with the four IDX files.
    """
    return read_mnist(_download("fashion_mnist", base_url) if path is None else path)


def cifar10(path: PathLike | None = None, *, base_url: str | None = None) -> tuple[Dataset, Dataset]:
    """CIFAR-10 (Krizhevsky): 50,000 and 10,000 pairs of a uint8 32×32×3 image and one of 10 labels.

    `path` is `cifar-10-python.tar.gz`, a folder with that file, or the unpacked folder.
    """
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    folders = [] if path is None else [as_path(path), as_path(path) / "cifar-10-batches-py"]
    folder = next((folder for folder in folders if (folder / "test_batch").is_file()), None)
    source, batches = folder or _locate("cifar10", path, base_url), {}
    with _archive_errors(source):
        if folder is not None:
            for name in names:
                with open(folder / name, "rb") as file:
                    batches[name] = _ArrayUnpickler(file, encoding="bytes").load()
        else:
            with tarfile.open(source) as archive:
                for member in archive:
                    if (name := Path(member.name).name) in names and (content := archive.extractfile(member)):
                        batches[name] = _ArrayUnpickler(content, encoding="bytes").load()

        def part(names: list[str]) -> Dataset:
            images, labels = (
                np.concatenate([_rebuilt(batches[name][key]) for name in names])
                for key in (b"data", b"labels")
            )
            return _labelled(images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels)

        return part(names[:5]), part(names[5:])


def imdb(
    path: PathLike | None = None,
    *,
    num_words: int | None = None,
    skip_top: int = 0,
    maxlen: int | None = None,
    seed: int = 113,
    start_char: int | None = 1,
    oov_char: int | None = 2,
    index_from: int = 3,
    base_url: str | None = None,
) -> tuple[Dataset, Dataset]:
    """IMDB reviews (Maas et al.): twice 25,000 pairs of a sequence of int32 word ids and a label, 0 or 1.

    The ids and the order are Keras's: an id is a word's rank plus `index_from`, after a first
    `start_char`. An id below `skip_top` or from `num_words` up becomes `oov_char`, or is removed if
    that is None. Reviews of `maxlen` ids or more are left out. Unlike Keras, without `num_words`
    it keeps the rarest word too. `path` is `imdb.npz` or a folder with it.
    """
    limit = 2**31 if num_words is None else integer(num_words, "num_words", 1)
    longest = np.inf if maxlen is None else integer(maxlen, "maxlen", 1)
    random, file = np.random.RandomState(integer(seed, "seed", 0)), _locate("imdb", path, base_url)
    start = np.array([] if start_char is None else [start_char], np.int32)

    def part(reviews: np.ndarray, labels: np.ndarray) -> Dataset:
        order = [row for row in random.permutation(len(reviews)) if len(reviews[row]) + len(start) < longest]
        if not order:
            raise FormatError(f"{file} has no review shorter than maxlen={maxlen}.")
        ids = np.concatenate(
            [piece for row in order for piece in (start, np.array(reviews[row], np.int32) + index_from)]
        )
        offsets = offsets_of(np.array([len(reviews[row]) + len(start) for row in order]))
        is_known = (ids >= skip_top) & (ids < limit)
        words = (
            Ragged(ids[is_known], offsets_of(is_known)[offsets])
            if oov_char is None
            else Ragged(np.where(is_known, ids, oov_char), offsets)
        )
        return Dataset.from_tensor_slices((words, ArrayColumn(labels[order].astype(np.int32))))

    with _archive_errors(file), zipfile.ZipFile(file) as archive:
        train, test = (
            [_read_array(archive, f"{axis}_{name}.npy") for axis in "xy"] for name in ("train", "test")
        )
        return part(*train), part(*test)


def imdb_word_index(path: PathLike | None = None, *, base_url: str | None = None) -> dict[str, int]:
    """The rank of each word of `imdb`, from 1. Its id there is the rank plus `index_from`."""
    file = _locate("imdb_word_index", path, base_url)
    with _archive_errors(file):
        return dict(json.loads(file.read_bytes()))


def _labelled(images: np.ndarray, labels: np.ndarray) -> Dataset:
    return Dataset.from_tensor_slices((images.astype(np.uint8, copy=False), labels.astype(np.int32)))


def _locate(name: str, path: PathLike | None, base_url: str | None) -> Path:
    """The one file of a data set."""
    found = _download(name, base_url) if path is None else as_path(path)
    return found / next(iter(_HASHES[name])) if found.is_dir() else found


def _download(name: str, base_url: str | None) -> Path:
    pooch = import_extra("pooch", "download")
    folder = as_path(os.environ.get("JAXFLOW_CACHE") or pooch.os_cache("jaxflow")) / name
    base_url = base_url or os.environ.get("JAXFLOW_MIRROR") or (_TORONTO if name == "cifar10" else _KERAS)
    for file, digest in _HASHES[name].items():
        url = f"{base_url.rstrip('/')}/{file}"
        try:
            pooch.retrieve(url, digest, file, folder)
        except ValueError as error:
            raise FormatError(
                f"{url} did not give the expected file, and nothing was kept. {error}"
            ) from error
        except OSError as error:
            raise FileError(
                f"Cannot download {url} into {folder} ({error}). Try again, name a mirror with base_url=, "
                "or pass the path of a copy."
            ) from error
    return folder


@contextlib.contextmanager
def _archive_errors(path: Path) -> Iterator[None]:
    damage = (pickle.UnpicklingError, tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, MemoryError)
    try:
        with file_errors(path):
            yield
    except Error:
        raise
    except (
        *damage,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise FormatError(
            f"{path} is damaged or is not this data set ({error!r}). Fetch it again."
        ) from error


class _Call:
    """What a pickle passed to one of NumPy's functions, kept as plain data instead of being run."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ArrayUnpickler(pickle.Unpickler):
    """Builds lists, dicts, numbers and `_Call`s, and can import or call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("ndarray", "dtype", "_reconstruct"):
            return _Call
        raise pickle.UnpicklingError(f"its pickle asks for {module}.{name}, which was not run")


def _rebuilt(value: Any) -> Any:
    """A pickled array as an array of numbers or a list of objects."""
    if not isinstance(value, _Call):
        return value
    _, shape, dtype, is_fortran, data = value.state
    if isinstance(data, list):
        return [_rebuilt(item) for item in data]
    numbers = np.frombuffer(data, np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1]))
    return numbers.reshape(shape, order="F" if is_fortran else "C")


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    formats = np.lib.format
    file: IO[bytes]
    with archive.open(name) as file:
        read_header = (
            formats.read_array_header_1_0
            if formats.read_magic(file) == (1, 0)
            else formats.read_array_header_2_0
        )
        if read_header(file)[2].hasobject:
            return _rebuilt(_ArrayUnpickler(file, encoding="bytes").load())
        file.seek(0)
        return formats.read_array(file)
