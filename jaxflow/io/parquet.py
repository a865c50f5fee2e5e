"""Parquet tables."""

from collections.abc import Iterable, Sequence
from pathlib import Path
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
    sequence, and a struct `a` with a field `b` is the column `"a.b"`. Within a folder, a subfolder
    named `label=3` gives its rows that column, and names that start with `_` or `.` are passed over.
    """
    return Dataset.from_tensor_slices(parquet_columns(paths, columns))


def parquet_columns(paths: Paths, columns: Sequence[str] | None = None) -> dict[str, Column]:
    """The columns of `read_parquet`, in the file's order."""
    pa, pq = import_extra("pyarrow", "tables"), import_extra("pyarrow.parquet", "tables")
    columns = [columns] if isinstance(columns, str) else columns
    if columns is not None and not columns:
        raise ArgumentError("columns is empty. Name at least one, or pass None for all.")
    parts = [part for path in _without_unfinished(paths) for part in _parts(path)]
    files, tables = [path for path, _ in parts], []
    for path, keys in parts:
        with file_errors(path), open(path, "rb") as file:
            try:
                parquet = pq.ParquetFile(file, page_checksum_verification=True)
                own = _flatten(pa, parquet.schema_arrow.empty_table()).column_names
                names = list(dict.fromkeys([*own, *keys]))
                found = {name: find_column(name, names, path) for name in columns or names}
                wanted = [name for name in dict.fromkeys(found.values()) if name in own]
                table = _flatten(pa, parquet.read(wanted if columns else None))
                table.validate(full=True)
            except (pa.ArrowException, OSError, UnicodeError) as error:
                raise FormatError(f"{path} is damaged or is not a Parquet file ({error}).") from error
        rows = parquet.metadata.num_rows
        tables.append(
            pa.table(
                {
                    name: table[key] if key in own else pa.repeat(keys[key], rows)
                    for name, key in found.items()
                }
            )
        )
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


def parquet_files(folder: Path) -> list[Path]:
    """The Parquet files at any depth of a folder, whatever their suffix, in Arrow's order."""
    with file_errors(folder):
        visible = (
            path
            for path in sorted(folder.rglob("[!._]*"), key=Path.as_posix)
            if path.is_file() and not any(part[0] in "._" for part in path.relative_to(folder).parts)
        )
        return [path for path in visible if path.suffix == ".parquet" or _starts_as_parquet(path)]


def _starts_as_parquet(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def _without_unfinished(paths: Paths) -> list[Path]:
    """The paths meant, without those in the scratch folder of a Spark or Hadoop job, unless it is named."""
    patterns = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    found = expand_paths(patterns)
    is_named = any("_temporary" in str(pattern) for pattern in patterns)
    return [path for path in found if is_named or "_temporary" not in path.parts] or found


def _parts(path: Path) -> list[tuple[Path, dict[str, Any]]]:
    """The files at a path, each with the Arrow scalars that its `key=value` folders stand for."""
    files = (path.is_dir() and parquet_files(path)) or [path]
    if not any("=" in str(file.relative_to(path).parent) for file in files):
        return [(file, {}) for file in files]
    pa, arrow = import_extra("pyarrow", "tables"), import_extra("pyarrow.dataset", "tables")
    try:
        whole = arrow.dataset(
            [file.absolute().as_posix() for file in files],
            format="parquet",
            partitioning="hive",
            partition_base_dir=path.absolute().as_posix(),
        )
        keys = [arrow.get_partition_keys(part.partition_expression) for part in whole.get_fragments()]
    except (pa.ArrowException, OSError) as error:
        raise FormatError(f"{path} is damaged or is not a partitioned Parquet table ({error}).") from error
    return [
        (
            file,
            {field.name: pa.scalar(own.get(field.name), field.type) for field in whole.partitioning.schema},
        )
        for file, own in zip(files, keys, strict=True)
    ]


def _flatten(pa: Any, table: Any) -> Any:
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table
