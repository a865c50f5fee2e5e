"""The Parquet files that paths stand for, and the columns that the names of their folders give them."""

import urllib.parse
from collections.abc import Iterable
from typing import NamedTuple

from jaxflow.core.errors import FormatError
from jaxflow.core.extras import import_extra
from jaxflow.core.files import PathLike
from jaxflow.core.paths import File, Location, Paths, StorageOptions, expand, in_parallel, locate
from jaxflow.io.parquet_file import starts_as_parquet
from jaxflow.io.table import ArrowArray

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


class Part(NamedTuple):
    file: File
    keys: dict[str, ArrowArray]  # the scalar that each of its `key=value` folders stands for


def find_parts(paths: Paths, storage_options: StorageOptions) -> list[Part]:
    """The files meant, without those in the scratch folder of a Spark or Hadoop job, unless it is named."""
    patterns = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    found = expand(patterns, storage_options)
    if not any("_temporary" in str(pattern) for pattern in patterns):
        found = [
            each for each in found if "_temporary" not in str(each).replace("\\", "/").split("/")
        ] or found
    return [part for location in found for part in _parts_at(location)]


def parquet_files(folder: PathLike | Location) -> dict[str, File]:
    """The Parquet files at any depth of a folder, whatever their suffix, by name and in Arrow's order."""
    files = locate(folder).files()
    visible = [name for name in files if not any(part[0] in "._" for part in name.split("/"))]
    doubtful = [name for name in visible if not name.endswith(".parquet")]
    verdicts = dict(
        zip(doubtful, in_parallel(starts_as_parquet, map(files.__getitem__, doubtful)), strict=True)
    )
    return {name: files[name] for name in visible if verdicts.get(name, True)}


def _parts_at(location: Location) -> list[Part]:
    if not location.is_folder():
        return [Part(location.file(), {})]
    files = parquet_files(location)
    if not files:
        raise FormatError(f"{location} is a folder with no Parquet files in it.")
    folders = [[each.partition("=") for each in name.split("/")[:-1] if "=" in each] for name in files]
    texts = [
        {urllib.parse.unquote(key): urllib.parse.unquote(value) for key, _, value in each} for each in folders
    ]
    keys = {
        key: _typed([own.get(key) for own in texts]) for key in dict.fromkeys(k for own in texts for k in own)
    }
    return [
        Part(file, {key: values[i] for key, values in keys.items()}) for i, file in enumerate(files.values())
    ]


def _typed(texts: list[str | None]) -> ArrowArray:
    """As pyarrow takes them: 32-bit integers if they all are, and else text."""
    pa = import_extra("pyarrow", "tables")
    array = pa.array([None if text == _NO_VALUE else text for text in texts], pa.large_string())
    try:
        return array.cast(pa.int32())
    except pa.ArrowInvalid:
        return array
