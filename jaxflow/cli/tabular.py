"""Tables and CTF files as a matrix of float32 inputs and a vector of labels."""

import argparse
import collections
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxflow.cli.kinds import csv_options, kind_of
from jaxflow.cli.labels import as_names, describe_labels, is_gap, named_label
from jaxflow.core.columns import ArrayColumn, Column
from jaxflow.core.errors import ArgumentError, DataError
from jaxflow.core.paths import Location
from jaxflow.core.ragged import Ragged
from jaxflow.io.csv import csv_columns
from jaxflow.io.ctf import ctf_columns, infer_streams
from jaxflow.io.opening import warn
from jaxflow.io.parquet import parquet_columns
from jaxflow.io.streams import SparseColumn, Stream
from jaxflow.io.table import find_column

Recipe = dict[str, Any]
_MAX_CATEGORIES, _MAX_VALUES = 100, 1 << 29
_ID_NAME = r"(?i:(^|[\W_])(id|idx|index)$|^id[\W_]|^unnamed: 0$)|[a-z](Id|ID)$"


def read_table(
    path: Path | Location, columns: list[str] | None, options: dict[str, Any]
) -> dict[str, Column]:
    return (
        parquet_columns(path, columns)
        if kind_of(path) == "parquet"
        else csv_columns(path, columns=columns, **options)
    )


def read_streams(
    path: Path | Location, streams: list[Any] | None, options: dict[str, Any]
) -> dict[str, Column]:
    if streams is None and options.get("dialect") == "anndotnet":
        raise ArgumentError(
            "The anndotnet dialect needs --streams, because a line does not show a sample's size."
        )
    return ctf_columns(
        path, infer_streams(path) if streams is None else [Stream(*s) for s in streams], **options
    )


def ctf_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"dialect": args.dialect, "max_errors": args.max_errors}


def label_stream(columns: dict[str, Column], name: str | None, path: Path | Location) -> str:
    """The stream that is named, or is called like labels, or else is the narrowest."""
    if name is not None:
        return find_column(name, columns, path)
    return named_label(columns) or min(reversed(columns), key=lambda name: columns[name].spec.shape[-1])


def stream_labels(column: Column, place: str) -> np.ndarray:
    """The one value of each sequence, or the place of its one 1."""
    if len(column.spec.shape) > 1:
        raise DataError(f"{place} has several samples in a sequence, so it cannot be a label. Use --label.")
    if isinstance(column, SparseColumn):
        samples = column.samples
        if (np.diff(samples.offsets) == 1).all() and (samples.values == 1).all():
            return samples.indices
    elif isinstance(column, ArrayColumn):
        values = column.array
        if values.shape[1] == 1:
            return values[:, 0]
        if ((values == 1).sum(1) == 1).all() and ((values != 0).sum(1) == 1).all():
            return values.argmax(1)
    raise DataError(f"{place} is neither one value nor one-hot, so it cannot be a label. Use --label.")


def ctf_recipe(path: Path, args: argparse.Namespace) -> tuple[Recipe, dict[str, Column]]:
    columns = read_streams(path, args.streams, ctf_options(args))
    label = label_stream(columns, args.label, path)
    if len(columns) < 2:
        raise DataError(f"{path} has only the stream |{label}, and training needs inputs and labels.")
    place, dim = f"{path}: stream {label!r}", columns[label].spec.shape[-1]
    values = stream_labels(columns[label], place)
    one_hot = {"task": "classification", "classes": [str(number) for number in range(dim)]}
    streams = {name: [name, c.spec.shape[-1], isinstance(c, SparseColumn)] for name, c in columns.items()}
    recipe = {
        "kind": "ctf",
        "options": ctf_options(args),
        "label": streams.pop(label),
        "inputs": list(streams.values()),
    }
    return recipe | (one_hot if dim > 1 else describe_labels(values, args.task, place)), columns


def stream_inputs(columns: dict[str, Column], names: list[str], path: Path) -> np.ndarray:
    """These streams side by side. A sequence stands in as the mean of its samples."""
    rows = len(columns[names[0]])
    _check_size(rows, sum(columns[name].spec.shape[-1] for name in names), path)
    parts = []
    for column in (columns[name] for name in names):
        if isinstance(column, ArrayColumn):
            parts.append(column.array)
        elif isinstance(column, Ragged):
            parts.append(np.add.reduceat(column.values, column.offsets[:-1]) / column.lengths[:, None])
        elif isinstance(column, SparseColumn):
            samples, bounds = column.samples, np.arange(rows + 1) if column.bounds is None else column.bounds
            owners = np.repeat(np.arange(rows), np.diff(samples.offsets[bounds]))
            parts.append(np.zeros((rows, samples.shape[1]), np.float32))
            np.add.at(parts[-1], (owners, samples.indices), samples.values / np.diff(bounds)[owners])
    return _finite(
        parts[0].astype(np.float32, copy=False) if len(parts) == 1 else np.hstack(parts, dtype=np.float32),
        path,
    )


def table_recipe(path: Path, args: argparse.Namespace) -> tuple[Recipe, dict[str, Column]]:
    options = csv_options(args)
    columns = read_table(path, args.columns and [*args.columns, *filter(None, [args.label])], options)
    label = (
        find_column(args.label, columns, path) if args.label else named_label(columns) or list(columns)[-1]
    )
    inputs: dict[str, list[Any] | None] = {}
    unused = []
    for name, column in columns.items():
        if name == label:
            continue
        if not isinstance(column, ArrayColumn) or column.spec.dtype.kind == "S" or is_gap(column.array).all():
            unused.append(name)
        elif column.array.dtype != object:
            inputs[name] = None
        elif column.array.ndim == 1 and len(counts := collections.Counter(column.array)) <= max(
            len(column) // 4, 10
        ):
            inputs[name] = sorted(value for value, _ in counts.most_common(_MAX_CATEGORIES))
        else:
            unused.append(name)
    recipe = {"kind": "table", "options": options, "label": label, "inputs": list(inputs.items())}
    recipe |= describe_labels(table_labels(columns, label, path), args.task, f"{path}: column {label!r}")
    if unused:
        warn(f"{path}: the columns {unused} are not used: they are empty, or hold ids, free text or lists.")
    if ids := [name for name in inputs if _looks_like_id(name, columns[name])]:
        warn(
            f"{path}: the columns {ids} look like ids or row numbers, and are used as inputs. If the rows are "
            "sorted, they give the label away, and the test score is too high. Choose inputs with --columns."
        )
    if not inputs:
        raise DataError(f"{path} has no column of numbers or categories beside the label {label!r}.")
    # Another file must be read alike, even if its few codes look like numbers. Its lines differ.
    texts = [name for name in (*inputs, label) if columns[name].spec.dtype.kind == "U"]
    options.pop("skip_lines", None)
    return recipe | {"texts": texts}, columns


def _looks_like_id(name: str, column: Column) -> bool:
    """Whether it is named like an id, or its numbers or times only rise or only fall, or count the rows."""
    if not isinstance(column, ArrayColumn) or column.array.ndim != 1 or column.array.dtype.kind not in "iufM":
        return False
    values = column.array[~is_gap(column.array)]
    distinct = np.unique(values)
    if re.search(_ID_NAME, name) and len(distinct) > len(values) / 10:
        return True
    is_whole = values.dtype.kind != "f" or (distinct == np.round(distinct)).all()
    if len(values) < 10 or len(distinct) < len(values) or not is_whole:
        return False
    is_count = values.dtype.kind != "M" and distinct[-1].item() - distinct[0].item() < 1.1 * len(values)
    return bool(is_count or (values == distinct).all() or (values == distinct[::-1]).all())


def table_labels(columns: dict[str, Column], label: str, path: Path) -> np.ndarray:
    column = columns[label]
    if not isinstance(column, ArrayColumn) or column.array.ndim != 1 or column.spec.dtype.kind == "S":
        raise DataError(f"{path}: column {label!r} is {column.spec}, so it cannot be a label. Use --label.")
    return column.array


def table_inputs(columns: dict[str, Column], inputs: list[Any], path: Path) -> np.ndarray:
    """Numbers as they are with NaN for a gap, dates as days, and categories one-hot (all 0 if unknown)."""
    _check_size(len(columns[inputs[0][0]]), sum(len(categories or [0]) for _, categories in inputs), path)
    parts = []
    for name, categories in inputs:
        column = columns[name]
        if not isinstance(column, ArrayColumn) or (categories is None and column.array.dtype == object):
            raise DataError(f"{path}: column {name!r} must hold numbers, but it is {column.spec}.")
        values = column.array
        if categories is not None:
            numbers = {category: number for number, category in enumerate(categories)}
            codes = np.array([numbers.get(value, -1) for value in as_names(values)])
            values = codes[:, None] == np.arange(len(categories))
        elif values.dtype.kind in "Mm":
            values = (values - np.zeros((), values.dtype)) / np.timedelta64(1, "D")
        with np.errstate(over="ignore"):
            values = values.astype(np.float32).reshape(len(values), int(np.prod(values.shape[1:])))
        parts.append(_finite(values, f"{path}: column {name!r}"))
    return np.hstack(parts)


def _check_size(rows: int, width: int, path: Path) -> None:
    if not rows:
        raise DataError(f"{path} has no rows.")
    if rows * width > _MAX_VALUES:
        raise DataError(
            f"{path} makes {rows:,} rows of {width:,} inputs, and the command line holds at most "
            f"{_MAX_VALUES:,} values. Train on it from Python, where it is made dense a batch at a time."
        )


def _finite(values: np.ndarray, place: Any) -> np.ndarray:
    if (infinite := np.isinf(values)).any():
        raise DataError(
            f"{place} holds a value that is infinite as float32, in row {np.argmax(infinite.any(1)) + 1}."
        )
    return values
