"""Reading the CNTK Text Format."""

import collections
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.columns import ArrayColumn, Column
from jaxflow.core.errors import ArgumentError, FormatError, shown
from jaxflow.core.files import PathLike
from jaxflow.core.paths import Location, StorageOptions, locate
from jaxflow.core.ragged import Ragged
from jaxflow.core.spec import Spec
from jaxflow.data.dataset import Dataset
from jaxflow.io.ctf_lines import Finding, ParsedLines, Samples
from jaxflow.io.opening import open_text, warn
from jaxflow.io.runs import offsets_of
from jaxflow.io.streams import SparseArray, SparseColumn, Stream, checked_streams

# Small enough for a piece's index arrays to stay in the CPU's cache.
_PIECE_CHARACTERS = 1 << 18
_MAX_LINE_CHARACTERS = 1 << 28


def read_ctf(
    path: PathLike,
    streams: Sequence[Stream],
    *,
    dialect: Literal["cntk", "anndotnet"] = "cntk",
    dtype: Any = "float32",
    max_errors: int = 0,
    skip_sequence_ids: bool = False,
    storage_options: StorageOptions = None,
) -> Dataset:
    """The sequences of a CNTK Text Format file, each a dict from stream name to array.

    The file, plain, gzip or zstd, is parsed into memory at once, and sparse streams stay sparse
    there. See `Stream` for the shapes.

    Args:
        dialect: With `"anndotnet"`, a line is a whole sequence, whose values are cut into samples.
        dtype: float32 or float64.
        max_errors: How many faulty lines to pass with a warning. A faulty sample is dropped, and
            so is a sequence that is left with no sample of some stream.
        skip_sequence_ids: Make each line a sequence, whatever its id.
    """
    streams = checked_streams(streams)
    columns = ctf_columns(
        locate(path, storage_options), streams, dialect, dtype, max_errors, skip_sequence_ids
    )
    return Dataset.from_tensor_slices(StreamColumns(streams, columns))


def ctf_columns(
    path: PathLike | Location,
    streams: Sequence[Stream],
    dialect: str = "cntk",
    dtype: Any = "float32",
    max_errors: int = 0,
    skip_sequence_ids: bool = False,
) -> dict[str, Column]:
    """The columns of `read_ctf`, in the order of `streams`."""
    streams, max_errors = checked_streams(streams), integer(max_errors, "max_errors", 0)
    if dialect not in ("cntk", "anndotnet"):
        raise ArgumentError(f'dialect must be "cntk" or "anndotnet", not {shown(dialect)}.')
    if dialect == "anndotnet" and any(stream.sparse for stream in streams):
        raise ArgumentError('The "anndotnet" dialect has no sparse streams.')
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise ArgumentError(f'dtype must be "float32" or "float64", not {shown(dtype)}.')

    faults = _Faults(path, max_errors)
    pieces, stores = [], [bytearray() for _ in streams]
    for piece in _parse(path, streams, np.dtype(dtype), dialect == "anndotnet"):
        faults.add(piece.faults)
        pieces.append(piece)
        # Values move at once to memory that grows in place, so that they are never held twice.
        for store, part in zip(stores, piece.samples, strict=True):
            store += part.values.tobytes()
            part.values = part.values[:0].copy()
    starts = _sequence_starts(path, pieces, skip_sequence_ids)
    samples = [
        _join([piece.samples[number] for piece in pieces], store) for number, store in enumerate(stores)
    ]
    owners = [np.searchsorted(starts, part.lines, side="right") - 1 for part in samples]
    lengths = [np.bincount(owner, minlength=len(starts)) for owner in owners]
    for stream, length in zip(streams, lengths, strict=True):
        if not length.any():
            raise FormatError(
                f"{path} has no sample of |{stream.field}. Its first lines name {stream_names(path)}."
            )
        if stream.sequence is False and length.max() > 1:
            raise FormatError(
                f"{path}, line {starts[np.argmax(length > 1)]}: |{stream.field} is declared with "
                "sequence=False, but has several samples in this sequence."
            )
        if not length.all():
            faults.add([Finding(starts[length == 0], f"the sequence has no sample of |{stream.field}")])
    faults.report()
    _report_remarks(path, pieces)

    complete = np.all(lengths, axis=0)
    return {
        stream.name: _column(stream, part, complete[owner], length[complete])
        for stream, part, owner, length in zip(streams, samples, owners, lengths, strict=True)
    }


class StreamColumns(Column):
    """The columns of a CTF file, with the streams they were read as."""

    def __init__(self, streams: Sequence[Stream], columns: dict[str, Column]) -> None:
        self.streams, self.columns = streams, columns

    @property
    def spec(self) -> dict[str, Spec]:
        return {name: column.spec for name, column in self.columns.items()}

    def __len__(self) -> int:
        return len(self.columns[self.streams[0].name])

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: column.read(rows) for name, column in self.columns.items()}

    def fingerprint(self) -> str:
        return repr({name: column.fingerprint() for name, column in self.columns.items()})


def stream_names(path: PathLike | Location) -> list[str]:
    """The streams on a file's first lines."""
    text = next(_pieces(path), b"")
    return [
        name.decode(errors="replace") for name in dict.fromkeys(re.findall(rb"\|([^\0- |#][^\0- |]*)", text))
    ]


def infer_streams(path: PathLike | Location) -> list[Stream]:
    """Streams that fit a file: a dense one as wide as its first samples, a sparse one as its indices."""
    text, streams = next(_pieces(path), b"").decode(errors="replace"), []
    for name in stream_names(path):
        fields = re.findall(rf"\|{re.escape(name)}(?![^\0- |])([^|\n]*)", text)
        sparse, widest = any(":" in field for field in fields), max(len(field.split()) for field in fields)
        streams.append(Stream(name, 2**31 - 1 if sparse else max(widest, 1), sparse))
    if not streams:
        raise FormatError(f"{path} holds no CTF samples, which look like `|features 1 2 3`.")
    dims = {stream.name: 1 for stream in streams if stream.sparse}
    for piece in _parse(path, [s for s in streams if s.sparse], np.dtype(float), False) if dims else ():
        for name, samples in zip(dims, piece.samples, strict=True):
            dims[name] = max(dims[name], int(samples.indices.max(initial=0)) + 1)
    return [Stream(stream.name, dims.get(stream.name, stream.dim), stream.sparse) for stream in streams]


def _pieces(path: PathLike | Location) -> Iterator[bytes]:
    # Comments may be in any encoding, so bytes that are not UTF-8 pass through.
    with open_text(path, errors="surrogateescape") as file:
        while text := file.read(_PIECE_CHARACTERS):
            rest = file.readline(_MAX_LINE_CHARACTERS)
            if len(rest) == _MAX_LINE_CHARACTERS:
                raise FormatError(f"{path} has a line of over {_MAX_LINE_CHARACTERS:,} characters.")
            if "\0" in text:
                raise FormatError(
                    f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text."
                )
            yield (text + rest).replace("\xa0", " ").encode(errors="surrogateescape")


def _parse(
    path: PathLike | Location, streams: Sequence[Stream], dtype: np.dtype, anndotnet: bool
) -> Iterator[ParsedLines]:
    line, workers = 1, min(4, os.cpu_count() or 1)
    pending: collections.deque[Future[ParsedLines]] = collections.deque()
    with ThreadPoolExecutor(workers) as pool:
        for text in _pieces(path):
            pending.append(pool.submit(ParsedLines, text, line, streams, dtype, anndotnet))
            line += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


class _Faults:
    """The faulty lines so far, which raise once there are more than `allowed`."""

    def __init__(self, path: PathLike | Location, allowed: int) -> None:
        self.path, self.allowed = path, allowed
        self.lines: set[int] = set()
        self.first: Finding | None = None

    def add(self, findings: list[Finding]) -> None:
        for finding in findings:
            self.lines.update(finding.lines.tolist())
            if self.first is None or finding.lines[0] < self.first.lines[0]:
                self.first = finding
        if self.first is not None and len(self.lines) > self.allowed:
            raise FormatError(
                f"{self.path}, line {self.first.lines[0]}: {self.first.text}. Repair the file or the "
                f"streams, or pass faulty lines with max_errors= (it is {self.allowed}, and "
                f"{len(self.lines)} were found so far)."
            )

    def report(self) -> None:
        if self.first is not None:
            warn(
                f"{self.path}: {len(self.lines)} faulty line(s) were passed, dropping any sample that could "
                f"not be read. The first is line {self.first.lines[0]}: {self.first.text}."
            )


def _report_remarks(path: PathLike | Location, pieces: list[ParsedLines]) -> None:
    for kind in dict.fromkeys(kind for piece in pieces for kind in piece.remarks):
        found = [piece.remarks[kind] for piece in pieces if kind in piece.remarks]
        count = sum(len(finding.lines) for finding in found)
        warn(f"{path}, line {found[0].lines[0]}: {found[0].text}. This happens {count} time(s) in the file.")


def _sequence_starts(path: PathLike | Location, pieces: list[ParsedLines], skip_ids: bool) -> np.ndarray:
    """The first line with data of each sequence."""
    if not any(len(piece.lines) for piece in pieces):
        raise FormatError(f"{path} holds no CTF samples, which look like `|features 1 2 3`.")
    lines = np.concatenate([piece.lines for piece in pieces])
    id_lines = np.concatenate([piece.id_lines for piece in pieces])
    if skip_ids or not len(id_lines):
        return lines
    if id_lines[0] > lines[0]:
        warn(
            f"{path}, line {id_lines[0]}: sequence ids are ignored, because the first line has none, and "
            "each line is a sequence. Give the first line an id, or pass skip_sequence_ids=True."
        )
        return lines
    ids = np.concatenate([piece.ids for piece in pieces])
    opening = id_lines[np.concatenate([[True], ids[1:] != ids[:-1]])]
    sequence = np.searchsorted(opening, lines, side="right")
    return lines[np.diff(sequence, prepend=0) > 0]


def _join(parts: list[Samples], store: bytearray) -> Samples:
    values = np.frombuffer(store, parts[0].values.dtype).reshape(-1, *parts[0].values.shape[1:])
    lines, indices, counts = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("lines", "indices", "counts")
    )
    return Samples(lines, values, indices, counts)


def _column(stream: Stream, samples: Samples, keep: np.ndarray, lengths: np.ndarray) -> Column:
    bounds = offsets_of(lengths) if stream.sequence or (lengths != 1).any() else None
    if not stream.sparse:
        values = samples.values if keep.all() else samples.values[keep]
        return ArrayColumn(values) if bounds is None else Ragged(values, bounds)
    entries, counts = slice(None) if keep.all() else np.repeat(keep, samples.counts), samples.counts[keep]
    shape = len(counts), stream.dim
    return SparseColumn(
        SparseArray(samples.indices[entries], samples.values[entries], offsets_of(counts), shape), bounds
    )
