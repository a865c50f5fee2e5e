"""One Parquet file: what its footer says, and its row groups as flat Arrow columns."""

import contextlib
import functools
import io
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxflow.core.errors import Error, FormatError, RecordError
from jaxflow.core.extras import import_extra
from jaxflow.core.paths import File
from jaxflow.core.paths.location import RangeReader
from jaxflow.io.table import ArrowArray, ArrowType, flat_columns

Metadata = Any  # pyarrow's FileMetaData

_MAGIC = b"PAR1"
# Columns that lie closer than this are fetched as one.
_GAP_BYTES = 4096


class DamagedRowsError(FormatError, RecordError):
    """A row group cannot be decoded. The others may well be sound."""


class Field(NamedTuple):
    """A column of the flat table, which is one of the file's own."""

    number: int
    type: ArrowType


class Summary(NamedTuple):
    """What a footer tells of a field."""

    has_gaps: bool  # False also where it cannot tell
    size: int  # at least about so many bytes, once decoded


@dataclass(eq=False)
class ParquetFile:
    file: File
    fields: dict[str, Field]
    counts: np.ndarray  # the rows of each row group
    footer_size: int
    checksum: int  # of the footer
    footer: bytes | None  # Without it, it is fetched again when needed.

    @classmethod
    def open(cls, file: File, footer_size: int) -> "ParquetFile":
        """`footer_size` is a guess, which saves a request if it is large enough."""
        footer = _read_footer(file, footer_size)
        with damage_in(file):
            metadata = _parsed(footer)
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            counts = np.array([group.num_rows for group in groups], np.int64)
            columns = list(flat_columns(metadata.schema.to_arrow_schema().empty_table()))
        if (
            (counts < 0).any()
            or sum(counts.tolist()) != metadata.num_rows
            or len(columns) != metadata.num_columns
        ):
            raise FormatError(f"{file} is damaged: its footer's counts of rows or columns do not add up.")
        fields = {name: Field(number, array.type) for number, (name, array) in enumerate(columns)}
        if len(fields) < len(columns):
            raise FormatError(f"{file} has two columns of one name, among {[name for name, _ in columns]}.")
        return cls(file, fields, counts, len(footer), zlib.crc32(footer), footer)

    def summary(self, name: str) -> Summary:
        types, (number, kind) = import_extra("pyarrow", "tables").types, self.fields[name]
        # In a list, the count of gaps takes in the empty lists.
        may_turn_float = types.is_integer(kind) or types.is_boolean(kind)
        has_gaps, size = types.is_null(kind), 0
        with damage_in(self.file):
            for group in range(len(self.counts)):
                chunk = _metadata(self).row_group(group).column(number)
                known = chunk.statistics if may_turn_float else None
                has_gaps |= bool(known is not None and known.has_null_count and known.null_count)
                width = kind.bit_width // 8 if types.is_primitive(kind) and not types.is_null(kind) else 1
                size += max(chunk.total_uncompressed_size, chunk.num_values * width)
        return Summary(has_gaps, size)

    def read(self, groups: Sequence[int], names: Sequence[str]) -> dict[str, ArrowArray]:
        """These fields of these row groups, each as a chunked array. No other bytes are fetched."""
        if not names:
            return {}
        pq, metadata = import_extra("pyarrow.parquet", "tables"), _metadata(self)
        numbers, place = [self.fields[name].number for name in names], self.file
        with damage_in(f"{place}, row group {groups[0]}," if len(groups) == 1 else place, DamagedRowsError):
            ranges = [_range(metadata.row_group(group).column(each)) for group in groups for each in numbers]
            source = _Fetched(self.file, ranges)
            reader = pq.ParquetFile(
                source, metadata=metadata, pre_buffer=False, page_checksum_verification=True
            )
            paths = [metadata.schema.column(number).path for number in numbers]
            table = reader.read_row_groups(groups, paths, use_threads=len(groups) > 1)
            columns = dict(flat_columns(table))
            if table.num_rows != self.counts[groups].sum():
                raise ValueError(f"it holds {table.num_rows} rows, which is not what its footer says")
            return {name: columns[name] for name in names}


@contextlib.contextmanager
def damage_in(place: object, kind: type[FormatError] = FormatError) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except (import_extra("pyarrow", "tables").ArrowException, OSError, ValueError, LookupError) as error:
        raise kind(f"{place} is damaged or is not a Parquet file ({error}).") from error


def starts_as_parquet(file: File) -> bool:
    return file.read(0, 4) == _MAGIC


def _read_footer(file: File, guess: int) -> bytes:
    """A file ends with its metadata, the length of that, and a mark."""
    tail = file.read(max(file.size - guess, 0))
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if tail[-4:] != _MAGIC or size + 4 > file.size:
        raise FormatError(f"{file} is damaged or is not a Parquet file: it does not end as one does.")
    return tail[-size:] if size <= len(tail) else file.read(file.size - size, file.size - len(tail)) + tail


def _parsed(footer: bytes) -> Metadata:
    pa, pq = import_extra("pyarrow", "tables"), import_extra("pyarrow.parquet", "tables")
    return pq.read_metadata(pa.BufferReader(footer))


@functools.lru_cache(8)
def _metadata(parquet: ParquetFile) -> Metadata:
    """Parsed, a footer is too large to keep for every file."""
    return _parsed(parquet.footer or _read_footer(parquet.file, parquet.footer_size))


def _range(chunk: Metadata) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    if start < 0 or chunk.total_compressed_size < 0:
        raise ValueError("a column lies outside the file")
    return start, start + chunk.total_compressed_size


class _Fetched(RangeReader):
    """A file with some ranges fetched beforehand and together, as pyarrow would ask for them one by one."""

    def __init__(self, file: File, ranges: list[tuple[int, int]]) -> None:
        super().__init__(file)
        self._ready = dict(zip(ranges, file.read_ranges(ranges, _GAP_BYTES), strict=True))

    def read(self, size: int = -1) -> bytes:
        start = self.tell()
        ready = self._ready.pop((start, start + size), None)
        data = self._file.read(start, None if size < 0 else start + size) if ready is None else ready
        self.seek(len(data), io.SEEK_CUR)
        return data
