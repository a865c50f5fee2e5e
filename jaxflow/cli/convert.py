"""`jaxflow convert`: IDX files to CTF, and back."""

import argparse
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxflow.cli import tabular
from jaxflow.cli.kinds import add_ctf_flags, kind_of, parts_of, positive
from jaxflow.core.columns import ArrayColumn
from jaxflow.core.errors import ArgumentError, DataError, FileError
from jaxflow.core.files import file_errors
from jaxflow.io import Stream, read_idx, write_ctf, write_idx
from jaxflow.io.idx import find_idx_files, read_idx_part

_MAX_DENSE_CLASSES = 1000


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "convert",
        help="convert IDX files to CTF, or back",
        description="Convert images and labels from IDX to the CNTK Text Format, or back. A folder of IDX "
        "files becomes train.ctf and test.ctf, with the streams |labels (one-hot) and |features.",
    )
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        type=Path,
        help="IDX files (their folder, or one of a pair), or CTF (a file or folder)",
    )
    add("target", metavar="TARGET", type=Path, help="a folder, or for one part a file ending in .ctf or .txt")
    add("--part", choices=("train", "test"), help="convert only this part; for a CTF file, which part it is")
    add("--shape", nargs="+", type=positive, metavar="N", help="of an image read from CTF (default: square)")
    add("--label", metavar="NAME", help="the CTF stream that holds the labels")
    add("--force", action="store_true", help="replace files that exist")
    add_ctf_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    train, test = parts_of(args.source)
    kind = kind_of(train)
    if kind in ("idx", "idx-folder"):
        _to_ctf(train, args)
    elif kind != "ctf":
        raise ArgumentError(f"{train} holds {kind} data, but convert takes IDX or CTF.")
    elif test is None:
        _to_idx(
            {args.part or ("test" if re.search("(?i)test|t10k|valid", train.name) else "train"): train}, args
        )
    else:
        _to_idx(
            {part: path for part, path in (("train", train), ("test", test)) if args.part in (None, part)},
            args,
        )


def _to_ctf(source: Path, args: argparse.Namespace) -> None:
    folder = source if source.is_dir() else source.parent
    files = find_idx_files(folder)
    present = [part for part in ("train", "test") if (part, "images") in files or (part, "labels") in files]
    if source.is_dir():
        parts = [args.part] if args.part else present
    elif not (
        parts := [part for (part, _), path in files.items() if source.name in (path.name, f"{path.name}.gz")]
    ):
        raise ArgumentError(
            f"{source} is not named like train-images-idx3-ubyte, so its labels cannot be found."
        )
    if args.target.name.lower().removesuffix(".gz").endswith((".ctf", ".txt")):
        targets = {parts[0]: args.target}
    else:
        targets = {part: args.target / f"{part}.ctf" for part in parts}
    arrays = {part: read_idx_part(folder, files, part) for part in targets}
    # Both parts must agree on the number of classes, even if one lacks the last.
    every = [read_idx(path) for (_, role), path in files.items() if role == "labels"]
    classes = max(int(labels.max(initial=0)) for labels in every) + 1
    if any((labels < 0).any() for _, labels in arrays.values()):
        raise DataError(f"{folder} has negative labels, which cannot be written one-hot.")
    _prepare(list(targets.values()), args.force)
    for part, (images, labels) in arrays.items():
        sparse, size = classes > _MAX_DENSE_CLASSES, math.prod(images.shape[1:])
        # With one class, a one-hot label could not be told from the number 1.
        streams = [Stream("labels", max(classes, 2), sparse), Stream("features", size)]
        one_hot = labels if sparse else np.eye(max(classes, 2), dtype=np.uint8)[labels]
        write_ctf(targets[part], {"labels": one_hot, "features": images.reshape(len(images), size)}, streams)
        print(
            f"wrote {targets[part]}: {len(labels):,} {part} examples, labels:{streams[0].dim} features:{size}"
        )


def _to_idx(sources: dict[str, Path], args: argparse.Namespace) -> None:
    arrays = {}
    for part, path in sources.items():
        columns = tabular.read_streams(path, args.streams, tabular.ctf_options(args))
        label = tabular.label_stream(columns, args.label, path)
        labels = tabular.stream_labels(columns.pop(label), f"{path}: stream {label!r}")
        if len(columns) != 1 or not isinstance(features := next(iter(columns.values())), ArrayColumn):
            found = {name: column.spec for name, column in columns.items()}
            raise DataError(
                f"IDX takes one dense stream of one sample beside the labels, but {path} has {found}. "
                "Pick streams with --streams."
            )
        size, side = features.array.shape[1], math.isqrt(features.array.shape[1])
        shape = args.shape or ([side, side] if side * side == size >= 16 else [size])
        if math.prod(shape) != size:
            raise ArgumentError(f"--shape {shape} does not fit the {size} values of a sample in {path}.")
        stem = part.replace("test", "t10k")
        arrays[args.target / f"{stem}-images-idx{len(shape) + 1}-ubyte"] = features.array.reshape(-1, *shape)
        arrays[args.target / f"{stem}-labels-idx1-ubyte"] = labels
    _prepare(list(arrays), args.force)
    for target, array in arrays.items():
        write_idx(target, array := _narrowest(array))
        print(f"wrote {target}: {array.dtype} of shape {array.shape}")


def _narrowest(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        casts = (array.astype(dtype) for dtype in (np.uint8, np.int32))
        return next((cast for cast in casts if np.array_equal(cast, array)), array)


def _prepare(targets: list[Path], force: bool) -> None:
    for target in targets:
        if target.exists() and not force:
            raise FileError(f"{target} exists. Pass --force to replace it.")
        with file_errors(target.parent, "create"):
            target.parent.mkdir(parents=True, exist_ok=True)
