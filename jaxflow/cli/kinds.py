"""Telling what kind of data a path holds, and the flags that say how to read it."""

import argparse
import re
from pathlib import Path
from typing import Any

from jaxflow.core.errors import FormatError
from jaxflow.core.files import file_errors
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
    ".ctf": "ctf",
}
_CTF_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d*[ \t]*\|[^\s|]+[ \t|]")
_MAP_LINE = re.compile(
    rb"\s*([^\t\n]*\t)?([^\t\n]*(%s)\t\d+\s|\d+\t[A-Za-z0-9+/]{64})"
    % "|".join(map(re.escape, IMAGE_SUFFIXES)).encode(),
    re.IGNORECASE,
)
_PARTS = {"train": r"train(ing)?", "test": r"test(ing)?|t10k", "valid": r"val(id(ation)?)?|dev"}
_CSV_FLAGS = ("delimiter", "header", "decimal", "date_format", "na_values", "skip_lines", "encoding")


def kind_of(path: Path) -> str:
    """`idx-folder`, `image-folder`, `text-folder`, or a file's format, by its suffix or else its start."""
    if path.is_dir():
        if find_idx_files(path):
            return "idx-folder"
        for file in path.glob("[!._]*/**/*"):
            if file.suffix.lower() in IMAGE_SUFFIXES:
                return "image-folder"
        if any(path.glob("[!._]*/**/*.txt")):
            return "text-folder"
        if parquet_files(path):
            return "parquet"
        raise FormatError(
            f"{path} holds neither IDX files named like train-images-idx3-ubyte, nor a subfolder of images "
            "or texts for each class, nor a file for training and one for testing."
        )
    with open_bytes(path) as file:
        head = file.read(1 << 16)
    if kind := _BY_SUFFIX.get(Path(path.name.lower().removesuffix(".gz")).suffix):
        return kind
    if (
        (re.match(rb"\0\0[\x08-\x0e][\0-\x08]", head) and head[4:8] != bytes(4))
        or "idx" in path.suffix
        or "ubyte" in path.name
    ):
        return "idx"
    if head[5:8] == bytes(3) or "tfrecord" in path.name:
        return "tfrecord"
    return "ctf" if _CTF_LINE.match(head) else "image-map" if _MAP_LINE.match(head) else "csv"


def parts_of(data: Any) -> tuple[Path, Path | None]:
    """The training and test data at a path: a folder's two entries named so, or else the path itself."""
    path = as_path(data)
    if not path.is_dir() or find_idx_files(path):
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
