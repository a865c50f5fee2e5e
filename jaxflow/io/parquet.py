"""Parquet tables."""

from collections.abc import Sequence
from typing import Any

from jaxflow.core.columns import Column
from jaxflow.core.errors import ArgumentError, FormatError
from jaxflow.core.extras import import_extra
from jaxflow.core.files import file_errors
from jaxflow.data.dataset import Dataset
from jaxflow.io.opening import Paths, expand_paths
from jaxflow.io.table import find_column, to_column


def read_parquet(paths: Paths, *, columns: Sequence[str] | None = None) -> Dataset:
    """The rows of Parquet files, as dicts. The chosen columns are read into memory.

    `paths` is a path, a glob pattern, a folder of `.parquet` files, or a list of those. A gap is NaN
    in a numeric column, which is then float, NaT in dates, and empty in text. A list column is a
    sequence, and a struct `a` with a field `b` is the column `"a.b"`.
    """
    return Dataset.from_tensor_slices(parquet_columns(paths, columns))


def parquet_columns(paths: Paths, columns: Sequence[str] | None = None) -> dict[str, Column]:
    """The columns of `read_parquet`, in the file's order."""
    pa, pq = import_extra("pyarrow", "tables"), import_extra("pyarrow.parquet", "tables")
    columns = [columns] if isinstance(columns, str) else columns
    if columns is not None and not columns:
        raise ArgumentError("columns is empty. Name at least one, or pass None for all.")
    files, tables = [], []
    for path in expand_paths(paths):
        files += (sorted(path.rglob("[!._]*.parquet")) or [path]) if path.is_dir() else [path]
    for path in files:
        with file_errors(path), open(path, "rb") as file:
            try:
                parquet = pq.ParquetFile(file, page_checksum_verification=True)
                names = _flatten(pa, parquet.schema_arrow.empty_table()).column_names
                found = {name: find_column(name, names, path) for name in columns or names}
                table = _flatten(pa, parquet.read(list(dict.fromkeys(found.values())) if columns else None))
                table.validate(full=True)
            except (pa.ArrowException, OSError, UnicodeError) as error:
                raise FormatError(f"{path} is damaged or is not a Parquet file ({error}).") from error
        tables.append(pa.table({name: table[stored] for name, stored in found.items()}))
        if set(found) != set(tables[0].column_names):
            raise FormatError(
                f"{path} has the columns {names}, but {files[0]} has {tables[0].column_names}. "
                "Pick common ones with columns=[...]."
            )
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise FormatError(
            f"{files[0]} and the files after it differ in a column's type ({error})."
        ) from error
    return {name: to_column(table[name], f"{files[0]}: column {name!r}") for name in table.column_names}


def _flatten(pa: Any, table: Any) -> Any:
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table
