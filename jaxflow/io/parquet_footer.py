"""A Parquet footer, taken apart by row group.

pyarrow tells where a column lies only through accessors that end the process on a damaged footer, and it parses
a whole footer to read one row group. So the few numbers needed are read here, from Thrift's compact encoding.
"""

from typing import Any, NamedTuple

import numpy as np

MAGIC = b"PAR1"
CHUNK = np.dtype([(name, np.int64) for name in ("start", "stop", "values", "size", "gaps")])

Wanted = dict[int, "Wanted"]  # the fields of a struct to keep, by number, and what to keep of each
Value = Any

# Thrift's types.
_TRUE, _FALSE, _BYTE, _I16, _I64, _DOUBLE, _BINARY, _LIST, _SET, _STRUCT = 1, 2, 3, 4, 6, 7, 8, 9, 10, 12
# Field numbers in parquet.thrift: of FileMetaData, RowGroup, ColumnChunk, ColumnMetaData and Statistics.
_FILE_ROWS, _GROUPS = 3, 4
_COLUMNS, _ROWS = 1, 3
_METADATA = 3
_VALUES, _SIZE, _STORED_SIZE, _DATA_START, _DICTIONARY_START, _STATISTICS = 5, 6, 7, 9, 11, 12
_GAPS = 3

_OF_A_CHUNK: Wanted = {each: {} for each in (_VALUES, _SIZE, _STORED_SIZE, _DATA_START, _DICTIONARY_START)}
_OF_A_GROUP: Wanted = {_ROWS: {}, _COLUMNS: {_METADATA: _OF_A_CHUNK | {_STATISTICS: {_GAPS: {}}}}}


class Frame(NamedTuple):
    """All of a footer but its row groups and its count of rows, and so the same for files that are alike."""

    head: bytes
    tail: bytes

    def around(self, groups: bytes, count: int) -> bytes:
        """The end of a file that has only the `count` row groups that these bytes describe."""
        digits = bytearray([0xF0 | _STRUCT])
        while count >= 128:
            digits.append(count & 127 | 128)
            count >>= 7
        body = b"".join([self.head, digits, bytes([count]), groups, self.tail])
        return body + len(body).to_bytes(4, "little") + MAGIC


class Footer(NamedTuple):
    frame: Frame
    counts: np.ndarray  # the rows of each row group
    offsets: np.ndarray  # where in the footer each row group's description starts, and where the last stops
    chunks: np.ndarray  # a CHUNK for each row group and column. It has 0 gaps if it does not tell.


def parse_footer(data: bytes) -> Footer:
    """If `data` is no footer, this raises a ValueError, a LookupError, a TypeError or an OverflowError."""
    at, number, head, total = 0, 0, b"", None
    while True:
        before = at
        number, kind, start = _field(data, at, number)
        if (number, kind) == (_GROUPS, _LIST):
            head += data[before:start]
            break
        value, at = _value(data, start, kind, {}, 0)
        if (number, kind) == (_FILE_ROWS, _I64):
            total, head = value, head + data[before:start] + b"\0"
        else:
            head += data[before:at]
    length, _, at = _list_header(data, start)
    counts, offsets, chunks = [], [at], []
    for _ in range(length):
        group, at = _value(data, at, _STRUCT, _OF_A_GROUP, 0)
        counts.append(group[_ROWS])
        offsets.append(at)
        chunks.append(np.array([_chunk(column[_METADATA]) for column in group[_COLUMNS]], CHUNK))
    if min(counts, default=0) < 0 or sum(counts) != total:
        raise ValueError("its counts of rows do not add up")
    return Footer(
        Frame(head, data[at:]), np.array(counts, np.int64), np.array(offsets), np.array(chunks, CHUNK)
    )


def _chunk(fields: dict[int, Value]) -> tuple[int, ...]:
    start = fields[_DATA_START]
    if 0 < fields.get(_DICTIONARY_START, 0) < start:
        start = fields[_DICTIONARY_START]
    gaps = dict(fields.get(_STATISTICS, {})).get(_GAPS, 0)
    return start, start + fields[_STORED_SIZE], fields[_VALUES], fields[_SIZE], gaps


def _value(data: bytes, at: int, kind: int, wanted: Wanted, depth: int) -> tuple[Value, int]:
    """The value at `at`, and where it ends. Only integers, and lists and structs of them, are given."""
    if _I16 <= kind <= _I64:
        zigzag, at = _varint(data, at)
        return (zigzag >> 1) ^ -(zigzag & 1), at
    if kind == _BINARY:
        size, at = _varint(data, at)
        return None, at + size
    if kind in (_TRUE, _FALSE, _BYTE, _DOUBLE):
        return None, at + {_BYTE: 1, _DOUBLE: 8}.get(kind, 0)
    if depth > 32 or kind not in (_STRUCT, _LIST, _SET):
        raise ValueError(f"its footer makes no sense at byte {at}")
    if kind == _STRUCT:
        fields, number = {}, 0
        while data[at]:
            number, kind, at = _field(data, at, number)
            value, at = _value(data, at, kind, wanted.get(number, {}), depth + 1)
            if number in wanted:
                fields[number] = value
        return fields, at + 1
    (length, kind, at), items = _list_header(data, at), []
    for _ in range(length):
        item, at = _value(data, at, _BYTE if kind in (_TRUE, _FALSE) else kind, wanted, depth + 1)
        items.append(item)
    return items, at


def _field(data: bytes, at: int, previous: int) -> tuple[int, int, int]:
    """A field's number and type, and where its value starts."""
    step, kind = divmod(data[at], 16)
    if step:
        return previous + step, kind, at + 1
    number, at = _value(data, at + 1, _I16, {}, 0)
    return number, kind, at


def _list_header(data: bytes, at: int) -> tuple[int, int, int]:
    """A list's length, its items' type, and where they start."""
    length, kind = divmod(data[at], 16)
    length, at = _varint(data, at + 1) if length == 15 else (length, at + 1)
    if length > len(data) - at:
        raise ValueError(f"a list at byte {at} of its footer is too long")
    return length, kind, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if data[at] < 128:
        return data[at], at + 1
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return value, at
    raise ValueError(f"a number at byte {at} of its footer is too long")
