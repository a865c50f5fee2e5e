"""Lines of text files, and folders of texts."""

import codecs
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxflow.core.columns import Column, object_array
from jaxflow.core.errors import FormatError
from jaxflow.core.files import PathLike
from jaxflow.core.spec import Spec
from jaxflow.data.dataset import Dataset
from jaxflow.io.folders import labelled_files
from jaxflow.io.opening import GZIP_MAGIC, Paths, decoding_errors, expand_paths, open_text
from jaxflow.io.spans import Spans

_PIECE_BYTES = 1 << 22


def read_text_lines(paths: Paths, *, encoding: str = "utf-8") -> Dataset:
    """The lines of text files, plain or gzipped, as `str` without their line ends.

    `paths` is a path, a glob pattern or a list of either. LF and CRLF end a line, and so does CR
    in a file that has no LF. Empty lines are kept. Lines are read from disk when they are needed.
    """
    with decoding_errors(paths, encoding):
        is_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    unpack = functools.partial(_as_utf8, encoding=None if is_utf8 else encoding)
    return Dataset.from_tensor_slices(_Lines(Spans(expand_paths(paths), unpack, _line_offsets), encoding))


def read_text_folder(
    directory: PathLike, *, class_names: Sequence[str] | None = None, encoding: str = "utf-8-sig"
) -> Dataset:
    """`(text, label)` for each `.txt` file in a folder that has a subfolder for each class.

    `class_names` picks the subfolders and sets their labels; by default it is
    `jf.io.class_names(directory)`. Files come sorted by class, so shuffle them for training.
    """
    files = Dataset.from_tensor_slices(labelled_files(directory, [".txt"], class_names))
    read = functools.partial(_read_labelled, encoding=encoding)
    return files.host_map(read, element_spec=(Spec((), str), Spec((), np.int32)))


def _read_labelled(path: str, label: np.int32, *, encoding: str) -> tuple[str, np.int32]:
    with open_text(path, encoding) as file:
        return file.read(), label


def _as_utf8(path: Path, encoding: str | None) -> Iterator[bytes] | None:
    def pieces() -> Iterator[bytes]:
        with open_text(path, encoding or "utf-8", newline="") as file:
            while text := file.read(_PIECE_BYTES):
                yield text.encode()

    with open(path, "rb") as file:
        return pieces() if encoding or file.read(2) == GZIP_MAGIC else None


def _line_offsets(path: Path, content: memoryview) -> np.ndarray:
    if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        # Only its first line would fail as UTF-8. The others would come out with a NUL between the letters.
        raise FormatError(f'{path} is UTF-16 text. Save it as UTF-8, or pass encoding="utf-16".')
    data = np.frombuffer(content, np.uint8)
    for line_end in b"\n\r":
        ends = [
            np.flatnonzero(data[start : start + _PIECE_BYTES] == line_end) + start + 1
            for start in range(0, len(data), _PIECE_BYTES)
        ]
        if any(map(len, ends)):
            break
    offsets = np.concatenate([[3 if content[:3] == codecs.BOM_UTF8 else 0], *ends])
    return offsets if offsets[-1] == len(data) else np.append(offsets, len(data))


class _Lines(Column):
    def __init__(self, spans: Spans, encoding: str) -> None:
        self.spans, self.encoding = spans, encoding

    @property
    def spec(self) -> Spec:
        return Spec((), str)

    def __len__(self) -> int:
        return len(self.spans)

    def fingerprint(self) -> str:
        return f"lines:{self.encoding}:{self.spans.fingerprint()}"

    def read(self, rows: np.ndarray) -> np.ndarray:
        data, starts, stops = self.spans.read(rows)
        lines: list[str] = []
        try:
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                lines.append(data[start:stop].decode().removesuffix("\n").removesuffix("\r"))
        except UnicodeDecodeError:
            path, number = self.spans.locate(rows[len(lines)])
            with decoding_errors(f"{path}, line {number + 1},", "utf-8"):
                raise
        return object_array(lines)
