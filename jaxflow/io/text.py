"""Lines of text files, and folders of texts."""

import codecs
import functools
import io
from collections.abc import Sequence

import numpy as np

from jaxflow.core.columns import object_array
from jaxflow.core.files import PathLike
from jaxflow.core.paths import File, Location, Paths, StorageOptions, find_files, locate
from jaxflow.core.spec import Spec
from jaxflow.data.dataset import Dataset
from jaxflow.io.compression import is_compressed, unpacked_pieces
from jaxflow.io.folders import decoded_files, labelled_files
from jaxflow.io.lines import Lines
from jaxflow.io.opening import decoding_errors, open_text
from jaxflow.io.records import Records
from jaxflow.io.shards import Decoder, Place, Shards, indexed_on_opening


def read_text_lines(
    paths: Paths, *, encoding: str = "utf-8", storage_options: StorageOptions = None
) -> Dataset:
    """The lines of text files, plain, gzip or zstd, as `str` without their line ends.

    `paths` is a path, a URL, a pattern or a list of those. LF and CRLF end a line, and so does CR in a file
    that has no LF. Empty lines are kept. Lines are read when they are needed. Plain files on disk are indexed
    on opening, and others when `len`, indexing or shuffling needs it. An index is kept for later runs.
    """
    shards = text_shards(find_files(paths, storage_options), encoding)
    if all(map(_is_plain_on_disk, shards.files)):
        return Dataset.from_tensor_slices(indexed_on_opening(shards.files, shards.framing, shards.decoder))
    shards.was_indexed_on_opening = all(file.location.local for file in shards.files)
    return shards.dataset()


def text_shards(files: Sequence[File], encoding: str) -> Shards:
    with decoding_errors(files[0], encoding):
        is_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    return Shards("read_text_lines", files, Lines(None if is_utf8 else encoding), _Lines(encoding))


def read_text_folder(
    directory: PathLike | Location,
    *,
    class_names: Sequence[str] | None = None,
    encoding: str = "utf-8-sig",
    storage_options: StorageOptions = None,
) -> Dataset:
    """`(text, label)` for each `.txt` file in a folder that has a subfolder for each class.

    `class_names` picks the subfolders and sets their labels; by default it is
    `jf.io.class_names(directory)`. Files come sorted by class, so shuffle them for training.
    """
    folder = locate(directory, storage_options)
    files = labelled_files(folder, [".txt"], class_names)
    read = functools.partial(_read_labelled if folder.local else _decode_labelled, encoding=encoding)
    return decoded_files(files, read, Spec((), str))


def _read_labelled(path: str, label: np.int32, *, encoding: str) -> tuple[str, np.int32]:
    with open_text(path, encoding) as file:
        return file.read(), label


def _decode_labelled(file: tuple[str, bytes], label: np.int32, *, encoding: str) -> tuple[str, np.int32]:
    url, content = file
    with decoding_errors(url, encoding):
        return io.TextIOWrapper(
            io.BytesIO(b"".join(unpacked_pieces(iter([content]), url))), encoding
        ).read(), label


def _is_plain_on_disk(file: File) -> bool:
    if file.location.local is None:
        return False
    with file.open(buffered=False) as opened:
        return not is_compressed(opened.read(4))


class _Lines(Decoder):
    spec = Spec((), str)

    def __init__(self, encoding: str) -> None:
        self.encoding = encoding

    def fingerprint(self, stamps: str) -> str:
        return f"lines:{self.encoding}:{stamps}"

    def __call__(self, records: Records, place: Place) -> np.ndarray:
        data, lines = bytes(records.data), list[str]()
        try:
            for start, stop in zip(
                records.starts.tolist(), _without_line_ends(records).tolist(), strict=True
            ):
                lines.append(data[start:stop].decode())
        except UnicodeDecodeError:
            with decoding_errors(f"{place(len(lines))},", "utf-8"):
                raise
        return object_array(lines)


def _without_line_ends(lines: Records) -> np.ndarray:
    """Where each line stops, but for its LF, CRLF or CR."""
    codes, stops = np.frombuffer(lines.data, np.uint8), lines.stops
    for end in b"\n\r":
        stops = stops - ((stops > lines.starts) & (codes[stops - 1] == end))
    return stops
