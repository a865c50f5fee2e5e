"""One Parquet file: what its footer says, and its row groups as flat Arrow columns."""

import contextlib
import functools
import io
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from jaxflow.core.errors import Error, FormatError, RecordError
from jaxflow.core.extras import import_extra
from jaxflow.core.paths import File
from jaxflow.core.paths.location import Range, RangeReader
from jaxflow.io.parquet_footer import MAGIC, Frame, parse_footer
from jaxflow.io.table import ArrowArray, ArrowType, flat_columns

Metadata = Any  # pyarrow's FileMetaData

# Columns that lie closer than this are fetched as one.
_GAP_BYTES = 4096


class DamagedRowsError(FormatError, RecordError):
    """A row group cannot be decoded. The others may well be sound."""


class Field(NamedTuple):
    """A column of the flat table, which is one of the file's own."""

    path: str
    type: ArrowType


class ParquetFile:
    def __init__(self, file: File, footer_size: int) -> None:
        """`footer_size` is a guess, which saves a request if it is large enough."""
        self.file, data = file, _read_footer(file, footer_size)
        self.footer_size, self.checksum = len(data), zlib.crc32(data)
        self._footer: bytes | None = data
        with damage_in(file):
            frame, self.counts, self._offsets, chunks = parse_footer(data[:-8])
            self._frame, self.fields = _described(frame)
            chunks = chunks.reshape(len(self.counts), len(self.fields))
            if (
                (chunks["start"] < 0) | (chunks["stop"] < chunks["start"]) | (chunks["stop"] > file.size)
            ).any():
                raise ValueError("a column lies outside it")
        self._chunks = dict(zip(self.fields, chunks.T, strict=True))

    def has_gaps(self, name: str) -> bool:
        """False also where the footer cannot tell. In a list, it counts the empty lists too."""
        is_null = import_extra("pyarrow", "tables").types.is_null(self.fields[name].type)
        return is_null or bool(self._chunks[name]["gaps"].any())

    def size_of(self, name: str) -> int:
        """At least about so many bytes, once decoded."""
        types, kind, chunks = (
            import_extra("pyarrow", "tables").types,
            self.fields[name].type,
            self._chunks[name],
        )
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        width = kind.bit_width // 8 if types.is_primitive(kind) and not types.is_null(kind) else 8
        return max(sum(chunks["size"].tolist()), sum(chunks["values"].tolist()) * width)

    def keep_only(self, names: Collection[str], footer: bool) -> None:
        """Forget the other fields. Without the footer, a row group's part of it is fetched with its rows."""
        self._chunks = {name: chunks.copy() for name, chunks in self._chunks.items() if name in names}
        self._footer = self._footer if footer else None

    def read(self, groups: range, names: Sequence[str]) -> dict[str, ArrowArray]:
        """These fields of these row groups, each as a chunked array. No other bytes are fetched."""
        if not names:
            return {}
        pq, chosen = import_extra("pyarrow.parquet", "tables"), slice(groups.start, groups.stop)
        ranges = [each for name in names for each in self._chunks[name][chosen][["start", "stop"]].tolist()]
        first, last = self._offsets[[groups.start, groups.stop]].tolist()
        described: bytes | memoryview
        if self._footer is None:
            start = self.file.size - self.footer_size
            *contents, described = self.file.view_ranges([*ranges, (start + first, start + last)], _GAP_BYTES)
        else:
            contents, described = self.file.view_ranges(ranges, _GAP_BYTES), self._footer[first:last]
        source = _Fetched(self.file, dict(zip(ranges, contents, strict=True)))
        with damage_in(
            f"{self.file}, row group {groups[0]}," if len(groups) == 1 else self.file, DamagedRowsError
        ):
            metadata = _parsed(self._frame.around(bytes(described), len(groups)))
            reader = pq.ParquetFile(
                source, metadata=metadata, pre_buffer=False, page_checksum_verification=True
            )
            table = reader.read([self.fields[name].path for name in names], use_threads=len(groups) > 1)
            if table.num_rows != self.counts[chosen].sum():
                raise ValueError(f"it holds {table.num_rows} rows, which is not what its footer says")
            columns = dict(flat_columns(table))
            return {name: columns[name] for name in names}


@contextlib.contextmanager
def damage_in(place: object, kind: type[FormatError] = FormatError) -> Iterator[None]:
    """Around the decoding of a file's bytes, which can fail in nearly any way."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise kind(f"{place} is damaged or is not a Parquet file ({error}).") from error


def starts_as_parquet(file: File) -> bool:
    return file.read(0, 4) == MAGIC


def _read_footer(file: File, guess: int) -> bytes:
    """A file ends with its metadata, the length of that, and a mark."""
    tail = file.read(max(file.size - guess, 0))
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if tail[-4:] != MAGIC or size + 4 > file.size:
        raise FormatError(f"{file} is damaged or is not a Parquet file: it does not end as one does.")
    return tail[-size:] if size <= len(tail) else file.read(file.size - size, file.size - len(tail)) + tail


def _parsed(footer: bytes) -> Metadata:
    pa, pq = import_extra("pyarrow", "tables"), import_extra("pyarrow.parquet", "tables")
    return pq.read_metadata(pa.BufferReader(footer))


@functools.lru_cache(16)
def _described(frame: Frame) -> tuple[Frame, dict[str, Field]]:
    """The frame and its fields, both of which thousands of files may share."""
    schema = _parsed(frame.around(b"", 0)).schema
    columns = list(flat_columns(schema.to_arrow_schema().empty_table()))
    paths = [schema.column(number).path for number in range(len(schema))]
    fields = {name: Field(path, array.type) for (name, array), path in zip(columns, paths, strict=True)}
    if len(fields) < len(columns):
        raise ValueError(f"two of its columns have one name, among {[name for name, _ in columns]}")
    return frame, fields


class _Fetched(RangeReader):
    """A file with some ranges fetched beforehand and together, as pyarrow would ask for them one by one."""

    def __init__(self, file: File, ready: dict[Range, memoryview]) -> None:
        super().__init__(file)
        self._ready = ready

    def read(self, size: int | None = -1) -> bytes | memoryview:  # type: ignore[override]
        start = self.tell()
        if (ready := self._ready.pop((start, start + (size or 0)), None)) is None:
            return super().read(size)
        self.seek(len(ready), io.SEEK_CUR)
        return ready
