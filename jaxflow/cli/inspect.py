"""`jaxflow inspect`: what a data file, a folder or a model holds."""

import argparse
import collections
import contextlib
import json
import math
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from jaxflow import datasets, io
from jaxflow.cli import pictures, tabular
from jaxflow.cli.array_stores import arrays_in
from jaxflow.cli.kinds import add_reader_flags, csv_options, head_of, kind_of, parts_of, positive, shards_in
from jaxflow.cli.labels import as_names, is_gap, named_label
from jaxflow.cli.pictures import Samples
from jaxflow.core.aliases import Element
from jaxflow.core.columns import ArrayColumn, Column
from jaxflow.core.errors import ArgumentError, DataError, printable
from jaxflow.core.paths import Location, expand, find_files, locate
from jaxflow.data.dataset import Dataset
from jaxflow.graph.opening import describe, is_model_file
from jaxflow.io.compression import is_compressed
from jaxflow.io.folders import labelled_files
from jaxflow.io.idx import find_idx_files, read_idx_part
from jaxflow.io.image_map import map_entries
from jaxflow.io.images import IMAGE_SUFFIXES
from jaxflow.io.parquet import parquet_columns
from jaxflow.io.table import find_column
from jaxflow.io.text import text_shards
from jaxflow.io.tfrecord import NotAnExampleError

# How many samples are printed and how many are drawn, unless --samples says, and how many classes are listed.
_PRINTED, _DRAWN, _MAX_CLASSES = 4, 24, 50
# Files on disk up to this size in all are read whole, for their length and classes.
_SMALL_BYTES = 1 << 22
_SHARDED = ("jsonl", "webdataset", "text", "parquet")


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "inspect",
        help="describe data or a model",
        description="Show data's spec, length, class counts and samples, or a model's inputs and outputs.",
    )
    parser.add_argument(
        "path",
        metavar="PATH",
        help="a data file, folder, URL or pattern, `digits`, a saved model or a .pb graph",
    )
    parser.add_argument(
        "--samples",
        type=positive,
        metavar="N",
        help=f"how many to show (default: {_PRINTED}, and {_DRAWN} in a picture)",
    )
    parser.add_argument(
        "--picture", type=Path, metavar="FILE", help="also draw a labelled grid of images, as PNG"
    )
    parser.add_argument(
        "--storage-options", type=_json_object, metavar="JSON", help="what fsspec needs to reach a URL"
    )
    add_reader_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.picture and args.picture.suffix.lower() != ".png":
        raise ArgumentError(f"--picture writes PNG, so name it like {args.picture.with_suffix('.png')}.")
    images: list[Samples] = []
    if args.path == "digits" and not Path(args.path).exists():
        for name, data in zip(("train", "test"), datasets.digits(), strict=True):
            images += _show(f"digits, {name}", data, np.asarray(data.to_arrays()[1]), args)
    else:
        found = expand(args.path, args.storage_options)
        if len(found) > 1 and (kind := _kind_of(found[0])) in _SHARDED and not found[0].is_folder():
            images += _show_shards(args.path, found, kind, args)
        else:
            images += [image for each in found for image in _inspect(each, args)]
    if args.picture:
        _save_picture(images, args)


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(options := json.loads(text), dict):
            return options
    raise argparse.ArgumentTypeError("""it is not a JSON object, such as '{"anon": true}'""")


def _inspect(location: Location, args: argparse.Namespace) -> list[Samples]:
    """Print what a file or folder holds, and return the images for a picture."""
    if not location.is_folder() and is_model_file(location):
        print(describe(location))
        return []
    images = []
    for path in [locate(each) for each in parts_of(location.local) if each] if location.local else [location]:
        kind = _kind_of(path)
        if kind in _SHARDED:
            is_listed = path.is_folder() and kind != "parquet"
            images += _show_shards(str(path), shards_in(path, kind) if is_listed else [path], kind, args)
        elif kind in ("hdf5", "zarr"):
            _show_arrays(path, kind, args)
        elif kind == "idx-folder":
            files = find_idx_files(path)
            for part in sorted({part for part, _ in files}, reverse=True):
                pixels, labels = read_idx_part(path, files, part)
                images += _show(
                    f"{path} (idx), {part}", Dataset.from_tensor_slices((pixels, labels)), labels, args
                )
        else:
            images += _show(f"{path} ({kind})", *_open(path, kind, args), args)
    return images


def _kind_of(path: Location) -> str:
    """A table is read whole, so large, packed or distant text counts as one only if it plainly is."""
    kind = kind_of(path)
    if (
        kind != "csv"
        or re.search(r"\.(csv|tsv|tab)\b", path.name.lower())
        or not (path.local is None or path.local.is_file())
    ):
        return kind
    if _is_small([path]) and not is_compressed(path.file().read(0, 4)):
        return kind
    lines = [line for line in head_of(path).split(b"\n")[:-1] if line.strip()]
    counts = [{line.count(mark) for line in lines} for mark in (b"\t", b",", b";")]
    return kind if any(len(each) == 1 and each != {0} for each in counts) else "text"


def _is_small(paths: list[Location]) -> bool:
    files = (
        file for path in paths for file in (path.files().values() if path.is_folder() else [path.file()])
    )
    return all(path.local for path in paths) and sum(file.size for file in files) <= _SMALL_BYTES


def _show_shards(name: str, paths: list[Location], kind: str, args: argparse.Namespace) -> list[Samples]:
    title, is_small = f"{name} ({kind})" + f", {len(paths):,} files" * (len(paths) > 1), _is_small(paths)
    if kind == "parquet" and is_small:
        return _show(title, *_labelled(parquet_columns(paths, args.columns), name, args), args)
    if kind == "parquet":
        data = io.read_parquet(paths, columns=args.columns, lazy=True)
    elif kind == "text":
        data = text_shards(find_files(paths), args.encoding or "utf-8").dataset()
    else:
        data = (io.read_jsonl if kind == "jsonl" else io.read_webdataset)(paths, columns=args.columns)
    length = len(data) if is_small or kind == "parquet" else "not counted, since that would read everything"
    return _show(title, data, None, args, length)


def _show_arrays(path: Location, kind: str, args: argparse.Namespace) -> None:
    with arrays_in(path, kind, args.storage_options) as arrays:
        print(f"{path} ({kind})")
        for name in [find_column(name, arrays, path) for name in args.columns or ()] or arrays:
            array, shape = arrays[name], arrays[name].shape or ()
            print(
                f"{name!r}: {array.dtype} of shape {shape}"
                + f", in chunks of {array.chunks}" * bool(array.chunks)
            )
            if shape and math.prod(shape[1:]) <= 1 << 20:
                for row in array[: args.samples or _PRINTED]:
                    print(" ", _brief(row))


def _open(path: Location, kind: str, args: argparse.Namespace) -> tuple[Dataset, np.ndarray | None]:
    """The data, and its labels if it has any."""
    if kind in ("image-folder", "text-folder"):
        is_text = kind == "text-folder"
        numbers = labelled_files(path, [".txt"] if is_text else IMAGE_SUFFIXES, None)[1].array
        data = (
            io.read_text_folder(path, encoding=args.encoding or "utf-8-sig")
            if is_text
            else io.read_image_folder(path)
        )
        return data, np.array(io.class_names(path), object)[numbers]
    if kind == "saved":
        return Dataset.load(str(path), storage_options=args.storage_options), None
    if kind == "image-map":
        return io.read_image_map(path), np.array(map_entries(path)[1])
    if kind == "image":
        return Dataset.from_tensors(io.decode_image(path)), None
    if kind == "idx":
        array = np.atleast_1d(io.read_idx(path))
        return Dataset.from_tensor_slices(ArrayColumn(array)), array if array.ndim == 1 else None
    if kind == "npy":
        return io.read_npy(path, columns=args.columns), None
    if kind == "tfrecord":
        return _open_records(path, args)
    if kind == "ctf":
        columns = tabular.read_streams(path, args.streams, tabular.ctf_options(args))
        try:
            labels = tabular.stream_labels(
                columns[tabular.label_stream(columns, args.label, path)], str(path)
            )
        except DataError:
            labels = None
        return Dataset.from_tensor_slices(columns), labels
    return _labelled(tabular.read_table(path, args.columns, csv_options(args)), str(path), args)


def _labelled(
    columns: dict[str, Column], path: str, args: argparse.Namespace
) -> tuple[Dataset, np.ndarray | None]:
    label: Column = columns[
        find_column(args.label, columns, path) if args.label else named_label(columns) or list(columns)[-1]
    ]
    return Dataset.from_tensor_slices(columns), label.array if isinstance(label, ArrayColumn) else None


def _open_records(path: Location, args: argparse.Namespace) -> tuple[Dataset, np.ndarray | None]:
    try:
        data = io.read_tfrecord(path, args.columns)
    except NotAnExampleError:
        return io.read_tfrecord(path, raw=True), None
    specs = data.element_spec
    label = find_column(args.label, specs, path) if args.label else named_label(specs)
    if label is None or specs[label].shape != ():
        return data, None
    return data, np.array(
        [row[label] for row in io.read_tfrecord(path, {label: specs[label]}).as_numpy_iterator()]
    )


def _show(
    title: str,
    data: Dataset,
    labels: np.ndarray | None,
    args: argparse.Namespace,
    length: int | str | None = None,
) -> list[Samples]:
    """Print a description, and return the images for a picture. With a `length`, only the first are read."""
    specs = data.element_spec
    print(f"{title}\nlength: {len(data) if length is None else length}")
    if isinstance(specs, dict):
        print("spec:", *(f"  {name!r}: {spec}" for name, spec in specs.items()), sep="\n")
    else:
        print(f"spec: {specs}")
    if labels is not None and labels.ndim == 1:
        known = labels[~is_gap(labels)]
        counts = collections.Counter(as_names(np.sort(known)))
        if 0 < len(counts) <= _MAX_CLASSES or (
            labels.dtype.kind in "iO" and 0 < len(counts) < len(labels) / 4
        ):
            print(f"classes: {len(counts)}")
            for name, count in list(counts.items())[:_MAX_CLASSES]:
                print(f"  {printable(name)}: {count}")
            print(end="  ...\n" * (len(counts) > _MAX_CLASSES))
    rows, samples = _samples(data, args.samples or _PRINTED, is_counted=length is None)
    images = [image for sample in samples if (image := pictures.image_in(sample)) is not None]
    print("samples:")
    if images:
        captions = [""] * len(images) if labels is None else as_names(labels[rows][: len(images)]).tolist()
        for line in pictures.thumbnails(images, list(map(printable, captions))):
            print(f"  {line}".rstrip())
    else:
        for sample in samples:
            print(" ", _brief(sample))
    sys.stdout.flush()
    return _for_picture(title, data, labels, args, is_counted=length is None) if args.picture else []


def _samples(data: Dataset, count: int, is_counted: bool) -> tuple[list[int], list[Element]]:
    """Some row numbers and their elements. They are spread over the data, since folders come sorted by class."""
    if not is_counted:
        samples = list(data.take(count).as_numpy_iterator())
        return list(range(len(samples))), samples
    step = max(len(data) // count, 1)
    found = list(data[::step].as_numpy_iterator())  # fewer than twice `count`
    count = min(count, len(found))
    chosen = [number * len(found) // count for number in range(count)]
    return [step * each for each in chosen], [found[each] for each in chosen]


def _for_picture(
    title: str, data: Dataset, labels: np.ndarray | None, args: argparse.Namespace, is_counted: bool
) -> list[Samples]:
    found = Samples(printable(title), [], [])
    for row, sample in zip(*_samples(data, args.samples or _DRAWN, is_counted), strict=True):
        image = pictures.image_in(sample)
        if (image := pictures.encoded_image_in(sample) if image is None else image) is not None:
            label = pictures.label_in(sample, args.label) if labels is None else as_names(labels[[row]])[0]
            found.images.append(image)
            found.captions.append(f"row {row}" if label is None else printable(label))
    return [found] if found.images else []


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        shown = {
            name: f"({_brief(each)})" if isinstance(each, dict) else _brief(each)
            for name, each in value.items()
        }
        return ", ".join(f"{printable(name)}={text}" for name, text in shown.items())
    if isinstance(value, tuple):
        return ", ".join(map(_brief, value))
    if isinstance(value, str | bytes):
        return repr(value[:60]) + "..." * (len(value) > 60)
    if np.ndim(value) == 0:
        return str(value)
    if value.dtype == object:
        return "[" + ", ".join([*map(_brief, value[:4]), *["..."] * (len(value) > 4)]) + "]"
    if np.prod(value.shape) > 1 << 20:
        return f"<{value.shape}>"
    return " ".join(np.array2string(np.asarray(value), threshold=8, edgeitems=2, precision=4).split())


def _save_picture(parts: list[Samples], args: argparse.Namespace) -> None:
    if not parts:
        raise ArgumentError(f"--picture draws images, and {args.path} holds none.")
    pictures.save_picture(parts, args.picture)
    print(f"saved {args.picture}")
