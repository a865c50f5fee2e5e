"""TFRecord files, read without TensorFlow."""

import array
import contextlib
import math
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxflow.core.aliases import Block
from jaxflow.core.columns import Column, object_array
from jaxflow.core.errors import ArgumentError, FormatError, UsageError
from jaxflow.core.extras import import_extra
from jaxflow.core.ragged import Ragged
from jaxflow.core.spec import RaggedSpec, Spec
from jaxflow.data.dataset import Dataset
from jaxflow.io.example_wire import BYTES, FLOAT, INT64, Examples, MalformedExampleError
from jaxflow.io.opening import GZIP_MAGIC, Paths, expand_paths, open_bytes
from jaxflow.io.runs import offsets_of, ranges
from jaxflow.io.spans import Spans

_HEADER = struct.Struct("<QI")
_KINDS = {"S": BYTES, "U": BYTES, "f": FLOAT, "i": INT64, "u": INT64, "b": INT64}
_DTYPES = {BYTES: "bytes", FLOAT: "float32", INT64: "int64"}
_PIECE_BYTES = 1 << 22


class NotAnExampleError(FormatError):
    """A sound record holds another kind of message."""


def read_tfrecord(
    paths: Paths,
    features: Mapping[str, Spec] | Sequence[str] | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
    raw: bool = False,
) -> Dataset:
    """The `tf.train.Example` records of TFRecord files, as dicts. Checksums are verified.

    Files may be plain, gzip or zlib. Opening them reads each record's header, and a record is read
    and parsed when it is needed, so the dataset has a length and can be shuffled whole.

    Args:
        paths: A path, a glob pattern or a list of either.
        features: A dict from name to `jf.Spec`. A first size of `None` takes any number of values,
            and the dtype `str` decodes UTF-8. With a list of names, or `None` for all of them, the
            specs are found by parsing the files once: a feature has a fixed shape if every record
            has the same number of values.
        defaults: The value of a fixed-shape feature in records that lack it. Without one, a float
            is NaN and anything else is an error.
        raw: Yield each record's bytes, for records that are not Examples.
    """
    if raw and (features is not None or defaults):
        raise ArgumentError("raw=True yields bytes, so it takes neither features nor defaults.")
    records = _Records(Spans(expand_paths(paths), _unpack, _index))
    if raw:
        return Dataset.from_tensor_slices(records)
    if not isinstance(features, Mapping):
        features = _infer(records, [features] if isinstance(features, str) else features)
    return Dataset.from_tensor_slices(_Features(records, features, defaults or {}))


def _masked(crc: Any) -> Any:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _length_checksum(length: int) -> int:
    return _masked(import_extra("google_crc32c", "tfrecord").value(length.to_bytes(8, "little")))


def _unpack(path: Path) -> Iterator[bytes] | None:
    with open(path, "rb") as file:
        head = file.read(_HEADER.size)
    # A length can begin like a compressed file, so its checksum is asked first.
    if len(head) == _HEADER.size and _length_checksum(_HEADER.unpack(head)[0]) == _HEADER.unpack(head)[1]:
        return None
    if head[:2] == GZIP_MAGIC:
        return _sound_pieces(path, _gunzip(path))
    # A zlib header names deflate and a window of up to 2**15 bytes, and is a multiple of 31.
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return _sound_pieces(path, _inflate(path)) if is_zlib else None


def _sound_pieces(path: Path, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """The same pieces, but an archive of something else is refused before it fills the disk."""
    first = next(pieces, b"")
    if (
        len(first) >= _HEADER.size
        and _length_checksum(_HEADER.unpack_from(first)[0]) != _HEADER.unpack_from(first)[1]
    ):
        raise FormatError(
            f"{path} is not a TFRecord file: once unpacked, its first header has a wrong checksum."
        )
    yield first
    yield from pieces


def _gunzip(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece


def _inflate(path: Path) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    with open(path, "rb") as file, contextlib.suppress(zlib.error):
        while not inflater.eof and (piece := file.read(1 << 14)):
            yield inflater.decompress(piece)
        if inflater.eof and not inflater.unused_data and not file.read(1):
            return
    raise FormatError(f"{path} is a cut or damaged zlib file, or is not a TFRecord file. Fetch it again.")


def _index(path: Path, content: memoryview) -> np.ndarray:
    offsets, at, size = array.array("q", [0]), 0, len(content)
    checksums: dict[int, int] = {}
    while at + _HEADER.size <= size:
        length, checksum = _HEADER.unpack_from(content, at)
        if (
            checksums.get(length) != checksum
            and checksums.setdefault(length, _length_checksum(length)) != checksum
        ):
            raise FormatError(
                f"{path} is damaged or is not a TFRecord file: the header of record {len(offsets) - 1}, "
                f"at byte {at}, has a wrong checksum."
            )
        if at + length + 16 > size:
            break
        at += length + 16
        offsets.append(at)
    if at != size:
        raise FormatError(
            f"{path} is cut short inside record {len(offsets) - 1}, at byte {at}. Fetch it again."
        )
    return np.asarray(offsets)


class _Records(Column):
    """The verified payloads of records."""

    def __init__(self, spans: Spans) -> None:
        self.spans = spans

    @property
    def spec(self) -> Spec:
        return Spec((), bytes)

    def __len__(self) -> int:
        return len(self.spans)

    def fingerprint(self) -> str:
        return f"tfrecord:{self.spans.fingerprint()}"

    def read(self, rows: np.ndarray) -> np.ndarray:
        data, starts, stops = self._verified(rows)
        return object_array(
            [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
        )

    @contextlib.contextmanager
    def examples(self, rows: np.ndarray) -> Iterator[Examples]:
        try:
            yield Examples(*self._verified(rows))
        except MalformedExampleError as error:
            text = "it is not a tf.train.Example. Read its bytes with raw=True"
            raise NotAnExampleError(*self.error(rows[error.row], text).args) from None

    def error(self, row: int, text: str) -> FormatError:
        path, number = self.spans.locate(row)
        return FormatError(f"{path}, record {number}: {text}.")

    def _verified(self, rows: np.ndarray) -> tuple[bytes, np.ndarray, np.ndarray]:
        data, starts, stops = self.spans.read(rows)
        starts, stops = starts + _HEADER.size, stops - 4
        if len(rows):
            crc = import_extra("google_crc32c", "tfrecord").value
            found = [
                crc(data[start:stop]) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
            ]
            stored = sliding_window_view(np.frombuffer(data, np.uint8), 4)[stops].view("<u4").ravel()
            if (wrong := _masked(np.array(found, np.uint32)) != stored).any():
                raise self.error(
                    rows[np.argmax(wrong)],
                    "its checksum is wrong, so it is damaged. Fetch the file again, or skip the record by "
                    "giving features as specs and calling ignore_errors()",
                )
        return data, starts, stops


def _infer(records: _Records, wanted: Sequence[str] | None) -> dict[str, Spec]:
    names: set[bytes] = set()
    kinds: dict[bytes, int] = {}
    # For each feature: the numbers of values that records have, and how many records were counted.
    sizes: dict[bytes, set[int]] = {}
    seen: dict[bytes, int] = {}
    for rows in records.spans.blocks(1 << 20):
        with records.examples(rows) as examples:
            names |= (present := examples.names())
            for name in sorted(present if wanted is None else present & {name.encode() for name in wanted}):
                if not len((lists := examples.lists(name)).tag):
                    continue
                kind = kinds.setdefault(name, int(lists.tag[0]))
                if (other := lists.tag != kind).any():
                    text = (
                        f"feature {name!r} holds {_DTYPES[lists.tag[other][0]]}, but {_DTYPES[kind]} before"
                    )
                    raise records.error(
                        rows[lists.row[other][0]], f"{text}. Leave it out with features=[...]"
                    )
                sizes.setdefault(name, set()).update(np.unique(examples.values(lists, kind)[1]).tolist())
                seen[name] = seen.get(name, 0) + len(rows)
    known = sorted(name.decode(errors="surrogateescape") for name in names)
    if missing := [name for name in wanted or () if name not in known]:
        raise ArgumentError(f"No record of {records.spans.paths[0]} has {missing}. The features are {known}.")
    if not known:
        raise FormatError(
            f"{records.spans.paths[0]} has no record with a feature, so there is nothing to infer. "
            "Give features as a dict of jf.Spec, or pass raw=True."
        )

    def spec(name: bytes) -> Spec:
        size = min(sizes[name]) if seen.get(name) == len(records) and len(sizes[name]) == 1 else None
        return Spec(() if size == 1 else (size,), _DTYPES[kinds.get(name, FLOAT)])

    return {name: spec(name.encode(errors="surrogateescape")) for name in wanted or known}


class _Features(Column):
    """Examples as dicts of arrays."""

    def __init__(self, records: _Records, specs: Mapping[str, Spec], defaults: Mapping[str, Any]) -> None:
        self.records, self.specs, self.defaults = records, {}, {}
        if not specs:
            raise ArgumentError("features is empty. Name at least one, or pass None for all.")
        for name, spec in specs.items():
            if not isinstance(spec, Spec) or spec.dtype.kind not in _KINDS or {None, 0} & {*spec.shape[1:]}:
                raise UsageError(
                    f"Feature {name!r} needs a jf.Spec of numbers, bytes or str whose first size alone "
                    f'may be None, such as jf.Spec((), "int64"), not {spec!r}.'
                )
            self.specs[name] = RaggedSpec(spec.shape, spec.dtype) if None in spec.shape else spec
        gaps = {
            name: np.nan for name, spec in specs.items() if spec.dtype.kind == "f" and None not in spec.shape
        }
        for name, value in {**gaps, **defaults}.items():
            try:
                dtype = object if specs[name].dtype.kind in "SU" else specs[name].dtype
                self.defaults[name] = np.broadcast_to(np.asarray(value, dtype), specs[name].shape)  # type: ignore[arg-type]
            except (KeyError, TypeError, ValueError, OverflowError):
                raise ArgumentError(
                    f"The default {value!r} of {name!r} must fit a feature of fixed shape among {dict(specs)}."
                ) from None

    @property
    def spec(self) -> dict[str, Spec]:
        return self.specs

    def __len__(self) -> int:
        return len(self.records)

    def fingerprint(self) -> str:
        defaults = {name: value.tolist() for name, value in self.defaults.items()}
        return f"{self.records.fingerprint()}{self.specs}{defaults}"

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        with self.records.examples(rows) as examples:
            return {name: self._feature(examples, rows, name, spec) for name, spec in self.specs.items()}

    def _feature(self, examples: Examples, rows: np.ndarray, name: str, spec: Spec) -> Block:
        def refuse(place: Any, text: str) -> FormatError:
            return self.records.error(rows[place], f"feature {name!r} is read as {spec}, but {text}")

        kind, lists = _KINDS[spec.dtype.kind], examples.lists(name.encode(errors="surrogateescape"))
        if (other := lists.tag != kind).any():
            raise refuse(lists.row[other][0], f"holds {_DTYPES[lists.tag[other][0]]}")
        values, counts = examples.values(lists, kind)
        if spec.dtype.kind == "U":
            for place, value in enumerate(values):
                try:
                    values[place] = value.decode()
                except UnicodeDecodeError:
                    raise refuse(np.searchsorted(np.cumsum(counts), place, "right"), "is not UTF-8") from None
        elif kind != BYTES and values.dtype != spec.dtype:
            exact, values = values, values.astype(spec.dtype)
            if kind == INT64 and len(lost := np.flatnonzero(values != exact)):
                raise refuse(np.searchsorted(np.cumsum(counts), lost[0], "right"), f"holds {exact[lost[0]]}")

        shape = [size for size in spec.shape if size is not None]
        size = math.prod(shape)
        if None in spec.shape:
            if (odd := counts % size > 0).any():
                raise refuse(np.argmax(odd), f"has {counts[odd][0]} values")
            return Ragged(values.reshape(-1, *shape), offsets_of(counts // size)).read(np.arange(len(rows)))
        if (odd := (counts != size) & ((counts > 0) | (name not in self.defaults))).any():
            repair = "" if counts[odd][0] else f"Give it a value with defaults={{{name!r}: ...}}. "
            raise refuse(
                np.argmax(odd), f"has {counts[odd][0]} values. {repair}A first size of None takes any number"
            )
        if len(values) < len(rows) * size:
            filled = np.tile(self.defaults[name].ravel(), len(rows))
            filled[ranges(np.arange(len(rows)) * size, counts)] = values
            values = filled
        return values.reshape(len(rows), *shape)
