"""The file behind `cache(filename)`, which is read through a memory map.

Version 1: the 8 bytes `JAXFLOWC`, the header's length as a little-endian uint64, a JSON header, and then
raw arrays, each at a multiple of 64 bytes. Each field has `values`, flat. One whose rows differ in shape
also has `shapes`, and text is UTF-8 with `ends`, the end of each string.
"""

import json
import math
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, BinaryIO

import jax
import numpy as np

from jaxflow.core.aliases import Array, Block
from jaxflow.core.blocks import is_itemised, refuse_uneven_lists, to_numpy
from jaxflow.core.columns import ArrayColumn, Column, object_array
from jaxflow.core.errors import FormatError
from jaxflow.core.files import PathLike, atomic_write, clear_partials, file_errors, file_stamp
from jaxflow.core.nesting import parse_json
from jaxflow.core.sequences import Sequences
from jaxflow.core.spec import RaggedSpec, Spec, merge_specs
from jaxflow.data.protocol.measuring import Measure
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.saved.identity import contents_digest, rows_agree
from jaxflow.data.saved.structure import is_made_of, structure_from, structure_to
from jaxflow.data.sources.columns import Columns

MAGIC = b"JAXFLOWC"
VERSION = 1
_ALIGNMENT = 64
_PIECE_BYTES = 2**15
_STORED_KINDS = ("dict", "tuple", "Masked", "Padded")  # Any other structure is taken from the pipeline.


def cached_columns(
    stage: Stage, path: PathLike, read: Callable[[], Iterable[Any]], version: str | int | None
) -> Any:
    """The columns of the file at `path`, which is first written unless it holds this very pipeline.

    They map the very file that was checked or written, since another process may replace the one at `path`.
    """
    target = Path(path)
    with file_errors(path):
        clear_partials(target)
        before = contents_digest(stage, target, version)
        if target.exists():
            with open(path, "rb") as file:
                header = _read_header(file, path)
                if header is not None and before in header["pipelines"]:
                    columns = _columns(file, path, header, lambda: stage.spec)
                    if version is not None or rows_agree(stage, Columns(columns), "cache", path):
                        return columns
    # A function that counts its calls has changed by the end, but is the same function.
    return _write(path, stage, read(), lambda: [before, contents_digest(stage, target, version)])


def open_columns(path: PathLike, live_spec: Callable[[], Any]) -> Any:
    """The columns of a cache, whichever pipeline wrote it."""
    with file_errors(path), open(path, "rb") as file:
        return _columns(file, path, _read_header(file, path), live_spec)


def _columns(
    file: BinaryIO, path: PathLike, header: dict[str, Any] | None, live_spec: Callable[[], Any]
) -> Any:
    if header is None:
        raise FormatError(f"{path} is a cut or damaged cache. Delete it.")
    whole: Any = np.memmap(file, np.uint8, "r")
    whole.filename, whole.stamp = os.path.abspath(path), file_stamp(path, file)
    data = whole[header["start"] :]
    columns: list[Column] = []
    for field in header["fields"]:
        arrays = {
            name: data[start : start + size].view(dtype)
            for name, (start, size, dtype) in field["arrays"].items()
        }
        spec = (RaggedSpec if field["ragged"] else Spec)(field["shape"], field["dtype"])
        if len(arrays) == 1:
            columns.append(ArrayColumn(arrays["values"].reshape(header["rows"], *field["shape"])))
        else:
            columns.append(_StoredRows(spec, header["rows"], whole.stamp, **arrays))
    skeleton = live_spec() if header["structure"] is None else structure_from(header["structure"])
    return jax.tree.structure(skeleton).unflatten(columns)


def _read_header(file: BinaryIO, path: PathLike) -> dict[str, Any] | None:
    """The header, or None for a cache that is cut or damaged."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if not MAGIC.startswith(file.read(len(MAGIC))):
        raise FormatError(
            f"{path} exists and is not a jaxflow cache, so it was left alone. Choose another name."
        )
    length = int.from_bytes(file.read(8), "little")
    try:
        header = parse_json(file.read(min(length, size)), path)
        version, checksum = header["version"], header.pop("crc32")
        newer = version > VERSION
    except FormatError as error:
        raise FormatError(f"{error} Delete it, and it will be rebuilt.") from None
    except (ValueError, KeyError, TypeError):
        return None
    if checksum != zlib.crc32(json.dumps(header).encode()) and not newer:
        return None
    if newer:
        raise FormatError(f"{path} is a cache of format version {version}. Upgrade jaxflow, or delete it.")
    start = _aligned(16 + length)
    return header | {"start": start} if size == start + header["bytes"] else None


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class _Tape:
    """One array's bytes, as pieces of a temporary file that all arrays share."""

    def __init__(self, file: IO[bytes]) -> None:
        self.size, self._file = 0, file
        self._pieces: list[tuple[int, int]] = []
        self._waiting = bytearray()

    def write(self, raw: bytes) -> int:
        self.size += len(raw)
        self._waiting += raw
        if len(self._waiting) >= _PIECE_BYTES:
            self._pieces.append((self._file.tell(), self._file.write(self._waiting)))
            self._waiting.clear()
        return len(raw)

    def copy_to(self, out: BinaryIO) -> None:
        for start, size in self._pieces:
            self._file.seek(start)
            out.write(self._file.read(size))
        out.write(self._waiting)


class _Spool:
    """One field's arrays, set aside until their sizes are known."""

    def __init__(self, spec: Spec, temporary: IO[bytes]) -> None:
        self.spec, self.text_bytes = spec, 0
        self.is_text = spec.dtype.kind in "US"
        self.seen: set[tuple[int, ...]] = set()
        self.tapes = {name: _Tape(temporary) for name in ("values", "shapes", "ends")}

    def add(self, column: np.ndarray) -> None:
        pieces = (
            [np.asarray(to_numpy(item), object if self.is_text else None)[None] for item in column]
            if is_itemised(column) and self.spec.shape
            else [column]
        )
        for piece in pieces:
            self.seen.add(piece.shape[1:])
            self.tapes["shapes"].write(np.array(piece.shape[1:], "<i8").tobytes() * len(piece))
            if self.is_text:
                texts = [x.encode("utf-8", "surrogatepass") if isinstance(x, str) else x for x in piece.flat]
                self.tapes["ends"].write(
                    (self.text_bytes + np.cumsum([len(x) for x in texts], dtype="<i8")).tobytes()
                )
                self.text_bytes += self.tapes["values"].write(b"".join(texts))
            else:
                self.tapes["values"].write(np.asarray(piece, self.spec.dtype).tobytes())

    def finish(self, start: int) -> tuple[dict[str, Any], list[_Tape], int]:
        """The field's entry in the header, its tapes in order, and where they end."""
        ragged = isinstance(self.spec, RaggedSpec)
        seen = [Spec(shape, self.spec.dtype) for shape in self.seen]
        spec = self.spec if ragged or not seen else merge_specs(seen, "cache()")
        dtypes = {"values": "uint8" if self.is_text else spec.dtype.name}
        dtypes |= {"shapes": "<i8"} if None in spec.shape else {}
        dtypes |= {"ends": "<i8"} if self.is_text else {}
        arrays = {}
        for name, dtype in dtypes.items():
            arrays[name] = start, self.tapes[name].size, dtype
            start = _aligned(start + self.tapes[name].size)
        entry = {"shape": spec.shape, "dtype": spec.dtype.name, "ragged": ragged, "arrays": arrays}
        return entry, [self.tapes[name] for name in dtypes], start


def _write(path: PathLike, stage: Stage, blocks: Iterable[Any], digests: Callable[[], list[str]]) -> Any:
    """Write the file, and return its columns."""
    with file_errors(path, "write"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=Path(path).parent) as temporary:
            spools, rows = [_Spool(spec, temporary) for spec in jax.tree.leaves(stage.spec)], 0
            for block in blocks:
                refuse_uneven_lists(block, "cache() to a file")
                for spool, column in zip(spools, jax.tree.leaves(block), strict=True):
                    spool.add(column)
                rows += len(column)
            fields, tapes, size = [], [], 0
            for spool in spools:
                entry, its_tapes, size = spool.finish(size)
                fields.append(entry)
                tapes += its_tapes
            header = {
                "version": VERSION,
                "pipelines": digests(),
                "rows": rows,
                "bytes": size,
                "fields": fields,
            }
            structure = structure_to(stage.spec)
            header["structure"] = structure if is_made_of(structure, _STORED_KINDS) else None
            text = json.dumps(header | {"crc32": zlib.crc32(json.dumps(header).encode())}).encode()
            with atomic_write(path) as out:
                out.write(MAGIC + len(text).to_bytes(8, "little") + text)
                for tape in tapes:
                    out.write(bytes(-out.tell() % _ALIGNMENT))
                    tape.copy_to(out)
                out.write(bytes(-out.tell() % _ALIGNMENT))
                out.flush()
                return _columns(out, path, _read_header(out, path), lambda: stage.spec)


class _StoredRows(Column):
    """A stored field of text, or of rows that differ in shape."""

    def __init__(
        self, spec: Spec, size: int, stamp: str, values: Array, shapes: Array = None, ends: Array = None
    ) -> None:
        self._spec, self._stamp, self._values = spec, stamp, np.asarray(values)
        self._ends: Array = ends if ends is None else np.asarray(ends)
        fixed = np.array(spec.shape, int) if shapes is None else shapes.reshape(size, len(spec.shape))
        self._shapes = np.broadcast_to(fixed, (size, len(spec.shape)))
        self._offsets = np.append(0, np.cumsum(self._shapes.prod(axis=1)))

    @property
    def spec(self) -> Spec:
        return self._spec

    def __len__(self) -> int:
        return len(self._shapes)

    def read(self, rows: np.ndarray) -> Block:
        starts, stops, step = self._offsets[rows], self._offsets[rows + 1], self._spec.shape[1:]
        if self._ends is None and all(step):
            values = self._values.reshape(-1, *step)
            width = math.prod(values.shape[1:])
            return Sequences(values, starts // width, stops // width)
        flat = (
            Sequences(self._values, starts, stops) if self._ends is None else map(self._texts, starts, stops)
        )
        return object_array(
            row.reshape(shape)[()] for row, shape in zip(flat, self._shapes[rows], strict=True)
        )

    def measure(self, leaf: int) -> Measure | None:
        return (lambda rows: self._shapes[rows, 0]) if self._spec.shape else None

    def _texts(self, start: int, stop: int) -> np.ndarray:
        raw = [
            self._values[self._ends[i - 1] if i else 0 : self._ends[i]].tobytes() for i in range(start, stop)
        ]
        return object_array(
            x.decode("utf-8", "surrogatepass") if self._spec.dtype.kind == "U" else x for x in raw
        )

    def fingerprint(self) -> str:
        return self._stamp
