"""`jaxflow predict`: a model's top labels, or its values, for files."""

import argparse
import contextlib
import csv
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxflow.cli.predictor import Predictor, add_model_flags, class_scores
from jaxflow.cli.sources import load_ids, load_inputs
from jaxflow.core.errors import ArgumentError, DataError, printable
from jaxflow.core.files import atomic_write
from jaxflow.core.spreadsheets import as_cell
from jaxflow.io.images import IMAGE_SUFFIXES
from jaxflow.io.opening import warn


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "predict",
        help="run a saved model or a frozen graph on files",
        description="Print a classifier's top labels for each input, or any other model's values.",
    )
    add_model_flags(parser)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="images, folders of them, tables, CTF, IDX or .npy files")
    add("--top", type=int, default=3, metavar="N", help="how many labels (default: 3); 0 gives the values")
    add("--csv", metavar="FILE", help="write CSV to this file, or to - for standard output")
    add("--id", metavar="COLUMN", help="a column of the input tables to copy beside each prediction")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.top < 0:
        raise ArgumentError(f"--top must be at least 0, not {args.top}.")
    if args.csv and Path(args.csv).resolve() in [Path(path).resolve() for path in (args.model, *args.inputs)]:
        raise ArgumentError(f"--csv {args.csv} would overwrite an input.")
    predictor = Predictor(args)
    results = predictor.run(
        pair for path in args.inputs for pair in _examples(predictor, Path(path), args.id)
    )
    rows = ((name, _fields(predictor, outputs, args.top)) for name, outputs in results)
    if not args.csv:
        for (name, *ids), fields in rows:
            print(printable(f"{ids[0] if ids else name}: {_sentence(fields)}"))
        return
    escaped = 0
    with _text_file(args.csv) as file:
        writer = csv.writer(file, lineterminator="\n")
        for index, ((name, *ids), fields) in enumerate(rows):
            if index == 0:
                if args.id in ("input", *fields):
                    raise ArgumentError(
                        f"--id {args.id} is also a column of the predictions. Rename it in the table."
                    )
                writer.writerow(map(_cell, ["input", *[args.id] * len(ids), *fields]))
            writer.writerow(map(_cell, [name, *ids, *fields.values()]))
            escaped += sum(as_cell(its) != its for its in ids)
    if escaped:
        warn(
            f"{escaped} id(s) in {args.id!r} start like a formula, and are written after an apostrophe so that "
            "a spreadsheet shows them as text. Remove it before joining on them."
        )


def _examples(
    predictor: Predictor, path: Path, id_column: str | None
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each input, after its name and, if there is a column of them, its id."""
    if id_column is None:
        return (((name,), x) for name, x in _named_inputs(predictor, path, None))
    ids = load_ids(path, predictor.recipe, id_column)
    pairs = zip(ids, _named_inputs(predictor, path, id_column), strict=True)
    return (((name, _plain(its) if isinstance(its, bytes) else str(its)), x) for its, (name, x) in pairs)


def _named_inputs(predictor: Predictor, path: Path, id_column: str | None) -> Iterator[tuple[str, Any]]:
    files = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    if images := [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]:
        yield from ((str(file), predictor.read_image(file)) for file in images)
    elif predictor.takes_bytes:
        yield str(path), predictor.read_image(path)
    else:
        data = load_inputs(path, predictor.recipe, id_column)
        if not len(data):
            raise DataError(f"{path} holds no examples.")
        yield from ((f"{path}[{row}]", x) for row, x in enumerate(data.as_numpy_iterator()))


def _fields(predictor: Predictor, outputs: dict[str, Any], top: int) -> dict[str, Any]:
    scores = class_scores(outputs, predictor) if top else None
    if scores is None:
        return {
            name: _plain(value.reshape(()) if value.size == 1 else value) for name, value in outputs.items()
        }
    if np.isnan(scores).any():
        raise DataError("The model's scores are NaN. Look for gaps in the input, or see them with --top 0.")
    fields: dict[str, Any] = {}
    for rank, label in enumerate(np.argsort(-scores, kind="stable")[:top], 1):
        suffix = f"_{rank}" if rank > 1 else ""
        fields |= {
            f"label{suffix}": predictor.name_of(label),
            f"probability{suffix}": _plain(np.exp(scores[label])),
        }
    return fields


def _plain(value: Any) -> Any:
    """An array as Python's numbers and strings, without the noise that widening a float32 adds."""
    if isinstance(value, np.ndarray) and value.ndim:
        return [_plain(item) for item in value]
    item = value.item() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(item, bytes):
        return item.decode(errors="backslashreplace")
    return float(f"{item:.7g}") if isinstance(item, float) else item


def _sentence(fields: dict[str, Any]) -> str:
    values = list(fields.values())
    if list(fields)[:2] == ["label", "probability"] and isinstance(values[0], str):
        return ", ".join(f"{label} ({p:.1%})" for label, p in zip(values[::2], values[1::2], strict=True))
    return (
        str(values[0])
        if len(values) == 1
        else "; ".join(f"{name} = {value}" for name, value in fields.items())
    )


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else as_cell(value)


@contextlib.contextmanager
def _text_file(name: str) -> Iterator[Any]:
    if name == "-":
        yield sys.stdout
        return
    with atomic_write(name) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        try:
            yield text
        finally:
            text.detach()
