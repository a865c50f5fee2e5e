"""Writing one shard: an Arrow IPC file of blocks, and then an index of their buffers and checksums."""

import json
import math
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO, TypeAlias

import jax
import numpy as np

from jaxflow.core.aliases import Block
from jaxflow.core.blocks import block_size, is_itemised, refuse_uneven_lists, take_rows, to_numpy
from jaxflow.core.columns import object_array
from jaxflow.core.errors import DataError
from jaxflow.core.extras import import_extra
from jaxflow.core.sequences import Sequences, lengths_of, stretches_of
from jaxflow.core.spec import device_dtype
from jaxflow.data.saved.shards.fields import Field, Shape
from jaxflow.data.saved.shards.manifest import Shard

ArrowBatch: TypeAlias = Any

# Where blocks end decides the order of a `block_shuffle`, so it follows from the elements and from no option.
BLOCK_BYTES, SHARD_BYTES = 2**22, 2**28
_PAGES, _SMALLEST_PAGE, _LARGEST_PAGE = 1024, 2**10, 2**16


class ShardWriter:
    """Takes rows until it `is_full`, and holds one block of them in memory."""

    def __init__(self, file: BinaryIO, name: str, fields: Sequence[Field], most_rows: float) -> None:
        self._file, self._name, self._most_rows = file, name, most_rows
        self._columns = [_ColumnWriter(field) for field in fields]
        self._blocks: list[int] = []
        self._buffers: list[int] = []
        self._steps: list[list[int]] = [[] for _ in fields]
        self.rows = self._waiting_rows = self._waiting_bytes = 0
        self._pa = import_extra("pyarrow", "tables")
        options = self._pa.ipc.IpcWriteOptions(allow_64bit=True)
        self._writer = self._pa.ipc.new_file(file, self._batch()[0].schema, options=options)

    @property
    def is_full(self) -> bool:
        return self.rows >= self._most_rows or (not self._waiting_rows and self._file.tell() >= SHARD_BYTES)

    @property
    def shapes(self) -> list[Shape | None]:
        """For each field, the shape that fits every row so far."""
        return [column.seen for column in self._columns]

    def add(self, block: Block) -> int:
        """Take as many of the block's first rows as there is room for, and say how many that was."""
        refuse_uneven_lists(block, "save()")
        columns = list(map(_as_arrays, jax.tree.leaves(block)))
        sizes = (_row_bytes(column, own.field) for column, own in zip(columns, self._columns, strict=True))
        ends, start = np.append(0, np.cumsum(sum(sizes, np.ones(block_size(block), np.int64)))), 0
        while start < len(ends) - 1 and not self.is_full:
            filling = np.searchsorted(ends, ends[start] + BLOCK_BYTES - self._waiting_bytes)
            stop = int(min(filling, len(ends) - 1, start + self._most_rows - self.rows))
            for own, column in zip(self._columns, take_rows(columns, slice(start, stop)), strict=True):
                own.add(column)
            self.rows, self._waiting_rows = self.rows + stop - start, self._waiting_rows + stop - start
            self._waiting_bytes, start = self._waiting_bytes + ends[stop] - ends[start], stop
            if self._waiting_bytes >= BLOCK_BYTES:
                self._write_block()
        return start

    def finish(self) -> Shard:
        if self._waiting_rows:
            self._write_block()
        file, tail = self._file, self._file.tell()
        page = min(max(1 << (tail // _PAGES).bit_length(), _SMALLEST_PAGE), _LARGEST_PAGE)
        file.seek(0)
        checksums = [zlib.crc32(file.read(min(page, tail - start))) for start in range(0, tail, page)]
        index = json.dumps({"buffers": self._buffers, "crc32": checksums}, separators=(",", ":")).encode()
        self._writer.write_batch(self._batch()[0], custom_metadata={"jaxflow.index": index})
        self._writer.close()
        file.seek(tail)
        ending = file.read()
        start = tail + ending.index(index)
        size, place = tail + len(ending), [start, start + len(index)]
        return Shard(self._name, size, self._blocks, self._steps, page, tail, place, zlib.crc32(ending))

    def _batch(self) -> tuple[ArrowBatch, list[dict[str, np.ndarray]]]:
        """The rows that wait, as a record batch, and each field's buffers."""
        buffers = [column.take() for column in self._columns]
        fields = [column.field for column in self._columns]
        arrays = [
            each.arrow_array(self._waiting_rows, own) for each, own in zip(fields, buffers, strict=True)
        ]
        batch = self._pa.RecordBatch.from_arrays(arrays, [field.name for field in fields])
        return batch, buffers

    def _write_block(self) -> None:
        batch, fields = self._batch()
        self._writer.write_batch(batch)
        for steps, own in zip(self._steps, fields, strict=True):
            steps += own["offsets"][-1:].tolist() if "offsets" in own else []
        buffers = [buffer for own in fields for buffer in own.values()]
        # Arrow ends a batch with its buffers, depth first, each padded to 8 bytes. With no nulls, there are no others.
        ends = np.cumsum([buffer.nbytes + -buffer.nbytes % 8 for buffer in buffers])
        for start, buffer in zip(self._file.tell() - ends[-1] + np.append(0, ends), buffers, strict=False):
            self._buffers += [int(start), buffer.nbytes]
        self._blocks.append(self._waiting_rows)
        self._waiting_rows = self._waiting_bytes = 0


class _ColumnWriter:
    """Copies of one field's rows. It keeps nothing of the blocks that they came in."""

    def __init__(self, field: Field) -> None:
        self.field = field
        self.seen: Shape | None = None
        self._raw = {name: bytearray() for name in field.buffers}  # with sizes in place of offsets

    def add(self, column: np.ndarray | Sequences) -> None:
        field, raw = self.field, self._raw
        shapes = _shapes(column)
        self._note(shapes)
        if "offsets" in raw:
            raw["offsets"] += (shapes.prod(axis=1) if field.keeps_shapes else shapes[:, 0]).tobytes()
        if "shapes" in raw:
            raw["shapes"] += shapes.tobytes()
        for piece in stretches_of(column) if field.shape and is_itemised(column) else [np.asarray(column)]:
            if field.is_text:
                texts = [x.encode("utf-8", "surrogatepass") if isinstance(x, str) else x for x in piece.flat]
                raw["text"] += np.fromiter(map(len, texts), np.int64, len(texts)).tobytes()
                raw["values"] += b"".join(texts)
            elif piece.size:
                raw["values"] += self._cast(piece).ravel().view(np.uint8).data

    def take(self) -> dict[str, np.ndarray]:
        """The buffers of the rows so far, which are then forgotten."""
        raw, self._raw = self._raw, {name: bytearray() for name in self._raw}
        buffers = {name: np.frombuffer(raw[name], np.uint8 if name == "values" else np.int64) for name in raw}
        return buffers | {
            name: np.append(0, np.cumsum(buffers[name])) for name in ("offsets", "text") if name in raw
        }

    def _cast(self, piece: np.ndarray) -> np.ndarray:
        dtype = self.field.dtype
        if piece.dtype == dtype:
            return piece
        # Parts of a dataset may hold one field in 32 and in 64 bits. Single values may come as Python objects.
        if piece.dtype != object and device_dtype(piece.dtype.newbyteorder("=")) != device_dtype(dtype):
            raise DataError(
                f"save(): {self.field.name} should be {dtype.name}, but some of it is {piece.dtype}."
            )
        cast = piece.astype(dtype)
        if dtype.kind in "iu" and (cast != piece).any():
            raise DataError(
                f"save(): {self.field.name} should be {dtype.name}, but some of it does not fit that."
            )
        return cast

    def _note(self, shapes: np.ndarray) -> None:
        least, most, stored = shapes.min(axis=0).tolist(), shapes.max(axis=0).tolist(), self.field.shape
        shape = tuple(low if low == high else None for low, high in zip(least, most, strict=True))
        if len(shape) != len(stored) or common_shape([shape, stored]) != stored:
            raise DataError(
                f"save(): {self.field.name} should have the shape {stored}, but some of it has {shape}.\n"
                "    give host_map() an element_spec= with None for each size that varies"
            )
        self.seen = common_shape([shape, self.seen or shape])


def common_shape(shapes: Sequence[Sequence[int | None]]) -> Shape:
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))


def _as_arrays(column: np.ndarray | Sequences) -> np.ndarray | Sequences:
    """A column whose rows are NumPy's own, where some may be sparse or still on a device."""
    if isinstance(column, Sequences) or not is_itemised(column):
        return column
    return (
        column if set(map(type, column)) <= {str, bytes, np.ndarray} else object_array(map(to_numpy, column))
    )


def _shapes(column: np.ndarray | Sequences) -> np.ndarray:
    """The shape of each row."""
    if isinstance(column, Sequences):
        shapes = np.tile(np.array(column.values.shape, np.int64), (len(column), 1))
        shapes[:, 0] = lengths_of(column)
        return shapes
    if is_itemised(column) and isinstance(column[0], np.ndarray):
        return np.array([row.shape for row in column], np.int64)
    return np.broadcast_to(np.array(column.shape[1:], np.int64), (len(column), column.ndim - 1))


def _row_bytes(column: np.ndarray | Sequences, field: Field) -> np.ndarray | int:
    """About how much each row takes, with a character counted as a byte."""
    index_bytes = 8 * (len(field.buffers) - 1)
    if field.is_text and not field.shape:
        return index_bytes + lengths_of(column)
    if field.is_text:
        return index_bytes + np.array([8 * row.size + sum(map(len, row.flat)) for row in column], np.int64)
    if None not in field.shape:
        return math.prod(field.shape) * field.dtype.itemsize  # type: ignore[arg-type]
    return index_bytes + _shapes(column).prod(axis=1) * field.dtype.itemsize
