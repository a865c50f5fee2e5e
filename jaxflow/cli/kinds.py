"""Telling what kind of data a path holds, and the flags that say how to read it."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxflow.core.errors import FormatError
from jaxflow.core.files import file_errors
from jaxflow.core.paths import Location, locate
from jaxflow.data.saved.shards.manifest import MANIFEST
from jaxflow.io.idx import find_idx_files
from jaxflow.io.images import IMAGE_SUFFIXES
from jaxflow.io.opening import as_path, open_bytes
from jaxflow.io.parquet_folders import parquet_files

_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".npy", ".npz"), "npy"),
    **dict.fromkeys((".tfrecord", ".tfrecords", ".record", ".tfrec"), "tfrecord"),
    **dict.fromkeys(IMAGE_SUFFIXES, "image"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tar", ".tgz"), "webdataset"),
    **dict.fromkeys((".h5", ".hdf5"), "hdf5"),
    ".ctf": "ctf",
}
_BY_START = {
    "jsonl": rb'(\xef\xbb\xbf)?\s*\{\s*"',
    "webdataset": rb".{257}ustar[\0 ][0 ][0\0]",
    "hdf5": rb"\x89HDF\r\n",
}
_ZARR = {"zarr.json", ".zarray", ".zgroup"}
_CTF_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d*[ \t]*\|[^\s|]+[ \t|]")
_MAP_LINE = re.compile(
    rb"\s*([^\t\n]*\t)?([^\t\n]*(%s)\t\d+\s|\d+\t[A-Za-z0-9+/]{64})"
    % "|".join(map(re.escape, IMAGE_SUFFIXES)).encode(),
    re.IGNORECASE,
)
_PARTS = {"train": r"train(ing)?", "test": r"test(ing)?|t10k", "valid": r"val(id(ation)?)?|dev"}
_CSV_FLAGS = ("delimiter", "header", "decimal", "date_format", "na_values", "skip_lines", "encoding")


def kind_of(path: Path | Location) -> str:
    """A file's format, by its suffix or else its start, or that of a folder, by what is in it."""
    path = locate(path)
    if path.is_folder():
        return _kind_of_folder(path)
    head = head_of(path)
    if kind := _by_suffix(path.name):
        return kind
    if kind := next((kind for kind, start in _BY_START.items() if re.match(start, head, re.DOTALL)), None):
        return kind
    if (
        (re.match(rb"\0\0[\x08-\x0e][\0-\x08]", head) and head[4:8] != bytes(4))
        or "idx" in Path(path.name).suffix
        or "ubyte" in path.name
    ):
        return "idx"
    if head[5:8] == bytes(3) or "tfrecord" in path.name:
        return "tfrecord"
    return "ctf" if _CTF_LINE.match(head) else "image-map" if _MAP_LINE.match(head) else "csv"


def head_of(path: Location) -> bytes:
    with open_bytes(path) as file:
        return file.read(1 << 16)


def shards_in(folder: Location, kind: str) -> list[Location]:
    return [each for each in folder.children() if _by_suffix(each.name) == kind and each.name[0] not in "._"]


def _by_suffix(name: str) -> str | None:
    return _BY_SUFFIX.get(Path(re.sub(r"\.(gz|zstd?)$", "", name.lower())).suffix)


def _kind_of_folder(folder: Location) -> str:
    names = {child.name for child in folder.children()}
    if MANIFEST in names:
        return "saved"
    if names & _ZARR:
        return "zarr"
    if find_idx_files(folder):
        return "idx-folder"
    if folder.local:
        in_classes: Iterable[Path] = folder.local.glob("[!._]*/**/*")
    else:
        in_classes = (Path(name) for name in folder.files() if "/" in name and name[0] not in "._")
    has_texts = False
    for file in in_classes:
        if file.suffix.lower() in IMAGE_SUFFIXES:
            return "image-folder"
        has_texts |= file.suffix == ".txt"
    if has_texts:
        return "text-folder"
    if any(name.endswith(".parquet") for name in names):
        return "parquet"
    if kind := next((kind for kind in ("webdataset", "jsonl") if shards_in(folder, kind)), None):
        return kind
    if parquet_files(folder):
        return "parquet"
    raise FormatError(
        f"{folder} holds neither IDX files named like train-images-idx3-ubyte, nor a subfolder of images "
        "or texts for each class, nor shards, nor a file for training and one for testing."
    )


def parts_of(data: Any) -> tuple[Path, Path | None]:
    """The training and test data at a path: a folder's two entries named so, or else the path itself."""
    path = as_path(data)
    if not path.is_dir() or find_idx_files(path) or any((path / name).exists() for name in _ZARR):
        return path, None
    with file_errors(path):
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    train, test, valid = (
        [entry for entry in entries if re.search(rf"(?i)(?<![a-z])({name})(?![a-z])", entry.name)]
        for name in _PARTS.values()
    )
    # A class may be called "train" too, but then it has no test part beside it.
    return (train[0], (test or valid)[0]) if len(train) == len(test or valid) == 1 else (path, None)


def add_reader_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--label", metavar="NAME", help="the column or stream that holds the labels")
    group = parser.add_argument_group("tables")
    group.add_argument("--columns", nargs="+", metavar="NAME", help="use only these, and the label")
    group.add_argument("--na-values", nargs="+", metavar="TEXT", help="further marks of a gap")
    group.add_argument("--delimiter", type=lambda text: text.replace("\\t", "\t"), metavar="CHARACTER")
    group.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether columns have names")
    group.add_argument("--decimal", choices=".,", metavar="MARK", help="a point or a comma")
    group.add_argument("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y")
    group.add_argument("--skip-lines", nargs="+", type=int, metavar="N", help="lines to leave out, from 1")
    group.add_argument("--encoding", help="if it is not UTF-8")
    add_ctf_flags(parser)


def add_ctf_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("CTF files")
    group.add_argument(
        "--streams", nargs="+", type=_stream, metavar="NAME:DIM[:sparse]", help="default: found from the file"
    )
    group.add_argument("--dialect", choices=("cntk", "anndotnet"), default="cntk")
    group.add_argument("--max-errors", type=int, default=0, metavar="N", help="faulty lines to pass")


def csv_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _CSV_FLAGS if getattr(args, name) is not None}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _stream(text: str) -> list[Any]:
    if not (parts := re.fullmatch(r"(.+?):(\d+)(?::(sparse|dense))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like features:784 or words:2000:sparse")
    return [parts[1], int(parts[2]), parts[3] == "sparse"]
