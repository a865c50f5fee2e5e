"""Tables in CSV and other delimited text."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxflow.core.columns import ArrayColumn, Column
from jaxflow.core.errors import ArgumentError, FormatError, shown
from jaxflow.core.paths import Paths, StorageOptions, expand
from jaxflow.data.dataset import Dataset
from jaxflow.io.csv_cells import chunked_text, in_threads
from jaxflow.io.csv_doubts import check_guessed_header, check_rows, check_titles
from jaxflow.io.csv_plain import are_exact, joined
from jaxflow.io.csv_table import TextTable
from jaxflow.io.csv_values import TextColumn, decimal_mark, plain_reader
from jaxflow.io.opening import warn
from jaxflow.io.table import to_column


def read_csv(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    dtypes: Any = None,
    na_values: Any = None,
    delimiter: str | None = None,
    header: bool | None = None,
    names: Sequence[str] | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    skip_lines: Collection[int] = (),
    quotes: bool | None = None,
    encoding: str = "utf-8-sig",
    storage_options: StorageOptions = None,
) -> Dataset:
    """The rows of a table, plain, gzip or zstd, as dicts. The table is read into memory.

    The separator, header and decimal mark are found from the file; titles and empty rows are
    passed over. A column is int64, float64, bool, `datetime64` or `str`. A gap is NaN among
    numbers, which makes integers float64. Codes with leading zeros stay text. What is stated is not
    guessed: with `header`, `delimiter` and `dtypes`, no row is taken for a title, units or totals.

    Args:
        path: A path, a URL, a pattern or a list of those.
        columns: The columns to read, in any letter case. Others are not parsed.
        dtypes: A dtype for all columns, or a dict with one for some.
        na_values: Further marks of a gap, for all columns or as a dict for some. Among numbers and
            dates, `NA`, `n/a`, `null`, `?` and the like are always gaps. A gap in text is `""`.
        delimiter: The character between cells.
        header: Whether the first row names the columns. Without one they are `column_0`, ...
        names: Names for the columns, in place of the file's.
        decimal: `"."` or `","`. The other may set off thousands.
        date_format: The `strptime` format of dates such as `01/02/2024`, which have two readings.
        skip_lines: Numbers of lines to leave out, counted from 1.
        quotes: Whether double quotes enclose cells.
        storage_options: What fsspec needs to reach a URL.
    """
    return Dataset.from_tensor_slices(csv_columns(**locals()))


def csv_columns(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    dtypes: Any = None,
    na_values: Any = None,
    delimiter: str | None = None,
    header: bool | None = None,
    names: Sequence[str] | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    skip_lines: Collection[int] = (),
    quotes: bool | None = None,
    encoding: str = "utf-8-sig",
    storage_options: StorageOptions = None,
) -> dict[str, Column]:
    """The columns of `read_csv`, in the file's order."""
    if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0'):
        raise ArgumentError(f"delimiter must be one ASCII character, not {shown(delimiter)}.")
    if decimal not in (None, ".", ","):
        raise ArgumentError(f'decimal must be "." or ",", not {shown(decimal)}.')
    if header is not None and not isinstance(header, bool):
        raise ArgumentError(
            f"header must be True, False or None, not {shown(header)}. To pass lines, use skip_lines."
        )
    if not isinstance(skip_lines, Collection):
        raise ArgumentError(f"skip_lines lists line numbers, as in [1, 2], not {shown(skip_lines)}.")
    if columns is not None and not (columns := _listed(columns)):
        raise ArgumentError("columns is empty. Name at least one, or pass None for all.")
    marks = na_values.values() if isinstance(na_values, Mapping) else [na_values]
    gaps = [str(mark) for some in marks for mark in _listed(some)]
    layout: dict[str, Any] = {
        "delimiter": delimiter,
        "header": header,
        "skip_lines": skip_lines,
        "quotes": quotes,
    }
    is_cut_as_stated = header is not None and delimiter is not None
    is_stated = is_cut_as_stated and dtypes is not None
    tables = [
        TextTable(file, **layout, encoding=encoding, gaps=gaps, is_stated=is_stated)
        for file in expand(path, storage_options)
    ]
    first, chosen = tables[0], _chosen(tables, columns, names)
    mark = decimal or decimal_mark(cell for row in first.layout.sample for cell in row.cells)
    stated_dtypes, stated_marks = _by_column(dtypes, first), _by_column(na_values, first)
    dtype_of = {name: _checked_dtype(stated_dtypes.get(number), name) for name, number in chosen[0].items()}
    marks_of = {name: list(map(str, _listed(stated_marks.get(number)))) for name, number in chosen[0].items()}
    may_be_plain = {
        name: (marks_of[name], dtype is None and date_format is None)
        for name, dtype in dtype_of.items()
        if mark != "," and (dtype is None or dtype.kind in "iuf")
    }
    found = []
    for table, numbers in zip(tables, chosen, strict=True):
        found.append(_read(table, numbers, may_be_plain))
        if not is_stated:
            check_rows(table, refuse=not is_cut_as_stated)
        check_titles(table)
        if header is None:
            check_guessed_header(table, numbers.values())

    # From here on, each column's pieces are let go as soon as it has been converted.
    plain = _plain_in_all(found)
    texts: dict[str, list[Any]] = {name: [] for name in chosen[0] if name not in plain}
    for table, numbers in zip(tables, chosen, strict=True):
        table.read([numbers[name] for name in texts])
        for name, parts in texts.items():
            parts.append(table.cells[numbers[name]])
        table.cells.clear()

    def place(row: int) -> str:
        for table in tables:
            if row < len(table):
                return f"{table.path}, line {table.line_of(row)}"
            row -= len(table)
        return str(first.path)

    def text_of(name: str) -> Any:
        parts = texts.pop(name, None) or [
            table.text_of([numbers[name]])[numbers[name]]
            for table, numbers in zip(tables, chosen, strict=True)
        ]
        return chunked_text([chunk for part in parts for chunk in part.chunks])

    def convert(name: str) -> tuple[Any, list[str]]:
        values = joined(plain.pop(name)) if name in plain else None
        reading = marks_of[name], mark, bool(decimal), date_format, first.delimiter
        text = TextColumn(name, functools.partial(text_of, name), values, place, *reading)
        return text.typed(dtype_of[name]), text.warnings

    result = {}
    for (name, dtype), (values, warnings) in zip(
        dtype_of.items(), in_threads(convert, dtype_of), strict=True
    ):
        for message in warnings:
            warn(message)
        result[name] = column = to_column(values, f"{first.path}: column {name!r}")
        if dtype is not None and dtype.kind == "M" and isinstance(column, ArrayColumn):
            result[name] = ArrayColumn(column.array.astype(dtype))
    return result


def _chosen(
    tables: Sequence[TextTable], columns: Sequence[str] | None, names: Sequence[str] | None
) -> list[dict[str, int]]:
    """For each table, the number of each column to read."""
    first, chosen = tables[0], []
    for table in tables:
        if names is not None:
            if not len(set(names)) == len(names) == len(table.numbers):
                raise ArgumentError(
                    f"{table.path} needs {len(table.numbers)} different names, not {shown(names)}."
                )
            table.numbers = dict(zip(names, table.numbers.values(), strict=True))
        if columns is None and len(table.numbers) != len(first.numbers):
            raise FormatError(
                f"{table.path} has the columns {list(table.numbers)}, but {first.path} has {list(first.numbers)}."
            )
        chosen.append({name: table.number_of(name) for name in columns or first.numbers})
    return chosen


def _read(
    table: TextTable, numbers: Mapping[str, int], may_be_plain: Mapping[str, tuple[list[str], bool]]
) -> dict[str, Any]:
    """Read a table, and give its plain columns. `may_be_plain` has `plain_reader`'s options for each candidate."""
    rows = [row.cells for row in table.layout.sample if len(row.cells) == table.layout.width]
    readers = {
        numbers[name]: reader
        for name, options in may_be_plain.items()
        if (reader := plain_reader((row[numbers[name]] for row in rows), *options))
    }
    plain = table.read_plain(numbers.values(), readers)
    return {name: plain[number] for name, number in numbers.items() if number in plain}


def _plain_in_all(found: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each table's part of the columns that are plain in all. It empties `found`."""
    names = [name for name in found[0] if all(name in each for each in found)]
    plain = {name: [each[name] for each in found] for name in names}
    found.clear()
    return {name: parts for name, parts in plain.items() if are_exact(parts)}


def _listed(values: Any) -> list[Any]:
    if values is None:
        return []
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _by_column(option: Any, table: TextTable) -> dict[int, Any]:
    if isinstance(option, Mapping):
        return {table.number_of(name): value for name, value in option.items()}
    return dict.fromkeys(table.numbers.values(), option)


def _checked_dtype(dtype: Any, name: str) -> np.dtype | None:
    try:
        if dtype is None or np.dtype(dtype).kind in "biufUSM":
            return None if dtype is None else np.dtype(dtype)
    except TypeError:
        pass
    raise ArgumentError(
        f"The dtype of {name!r} must be a number type, bool, str, bytes or datetime64, not {shown(dtype)}."
    )
