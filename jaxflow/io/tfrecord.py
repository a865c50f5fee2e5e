"""TFRecord files, read without TensorFlow."""

import array
import contextlib
import math
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxflow.core.aliases import Block
from jaxflow.core.columns import object_array
from jaxflow.core.errors import ArgumentError, FormatError, UsageError, shown
from jaxflow.core.extras import import_extra
from jaxflow.core.paths import File, Paths, Pieces, StorageOptions, find_files
from jaxflow.core.ragged import Ragged
from jaxflow.core.spec import RaggedSpec, Spec
from jaxflow.data.dataset import Dataset
from jaxflow.io.compression import peeked
from jaxflow.io.example_wire import BYTES, FLOAT, INT64, Examples, MalformedExampleError
from jaxflow.io.framing import Cut, Framing, Mark
from jaxflow.io.records import Bytes, Records
from jaxflow.io.runs import offsets_of, ranges
from jaxflow.io.shards import Decoder, IndexedRecords, Place, indexed_on_opening
from jaxflow.io.spans import Spans

_HEADER, _LENGTH = struct.Struct("<QI"), struct.Struct("<Q")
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
    storage_options: StorageOptions = None,
) -> Dataset:
    """The `tf.train.Example` records of TFRecord files, as dicts. Checksums are verified.

    Files may be plain, gzip, zlib or zstd. Opening them builds an index, which is kept for later runs. A
    record is parsed when it is needed, so the dataset has a length and can be shuffled whole.

    Args:
        paths: A path, a URL, a pattern or a list of those.
        features: A dict from name to `jf.Spec`. A first size of `None` takes any number of values,
            and the dtype `str` decodes UTF-8. With a list of names, or `None` for all of them, the
            specs are found by parsing the files once: a feature has a fixed shape if every record
            has the same number of values.
        defaults: The value of a fixed-shape feature in records that lack it. Without one, a float
            is NaN and anything else is an error.
        raw: Yield each record's bytes, for records that are not Examples.
        storage_options: What fsspec needs to reach a URL.
    """
    if raw and (features is not None or defaults):
        raise ArgumentError("raw=True yields bytes, so it takes neither features nor defaults.")
    records = indexed_on_opening(find_files(paths, storage_options), _Frames(), _Payloads())
    if raw:
        return Dataset.from_tensor_slices(records)
    if not isinstance(features, Mapping):
        features = _infer(records.spans, [features] if isinstance(features, str) else features)
    return Dataset.from_tensor_slices(IndexedRecords(records.spans, _Features(features, defaults or {})))


def _masked(crc: Any) -> Any:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _numbers_at(data: Bytes, offsets: np.ndarray, dtype: str) -> np.ndarray:
    """The number that begins at each offset."""
    count = max(len(data) + 1 - np.dtype(dtype).itemsize, 0)
    return np.ndarray(count, dtype, data, strides=(1,))[offsets]


def _length_checksum(length: int) -> int:
    return _masked(import_extra("google_crc32c", "tfrecord").value(length.to_bytes(8, "little")))


def _is_header(head: bytes) -> bool:
    return (
        len(head) >= _HEADER.size
        and _length_checksum(_HEADER.unpack_from(head)[0]) == _HEADER.unpack_from(head)[1]
    )


def _inflated(pieces: Pieces, file: File) -> Pieces:
    inflater = zlib.decompressobj()
    with contextlib.suppress(zlib.error):
        for piece in pieces:
            while piece and not inflater.unused_data:
                yield inflater.decompress(piece, _PIECE_BYTES)
                piece = inflater.unconsumed_tail
        yield inflater.flush()
        if inflater.eof and not inflater.unused_data:
            return
    raise FormatError(f"{file} is a cut or damaged zlib file, or is not a TFRecord file. Fetch it again.")


class _Frames(Framing):
    name, unit, counts_from = "tfrecord", "record", 0

    def unpacked(self, pieces: Pieces, file: File) -> tuple[Pieces, bool]:
        head, pieces = peeked(pieces)
        # A length can begin like a compressed file, so its checksum is asked first.
        if _is_header(head):
            return pieces, True
        # A zlib header names deflate and a window of up to 2**15 bytes, and is a multiple of 31.
        if len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
            return _inflated(pieces, file), False
        return super().unpacked(pieces, file)

    def cut(self, data: Bytes, at: Mark, file: File, is_last: bool) -> Cut:
        starts, end, last, length_at = array.array("q"), 0, len(data) - _HEADER.size, _LENGTH.unpack_from
        while end <= last:
            starts.append(end)
            end += length_at(data, end)[0] + 16
        offsets = np.asarray(starts)
        # A wrong length leads to nonsense, all of which lies after its own header.
        lengths, which = np.unique(_numbers_at(data, offsets, "<u8"), return_inverse=True)
        checksum = import_extra("google_crc32c", "tfrecord").value
        checksums = _masked(np.fromiter(map(checksum, lengths.view("V8").tolist()), np.uint32))
        if len(wrong := np.flatnonzero(checksums[which] != _numbers_at(data, offsets + 8, "<u4"))):
            raise FormatError(
                f"{file} is damaged or is not a TFRecord file: the header of record "
                f"{at.number + wrong[0]}, at byte {at.offset + offsets[wrong[0]]}, has a wrong checksum."
            )
        offsets = np.append(offsets, end) if end <= len(data) else offsets
        end = int(offsets[-1])
        if is_last and end != len(data):
            raise FormatError(
                f"{file} is cut short inside record {at.number + len(offsets) - 1}, at byte {at.offset + end}. "
                "Fetch it again."
            )
        return Cut(offsets)


class _Payloads(Decoder):
    spec = Spec((), bytes)

    def fingerprint(self, stamps: str) -> str:
        return f"tfrecord:{stamps}"

    def __call__(self, records: Records, place: Place) -> np.ndarray:
        return object_array(_verified(records, place).contents())


def _verified(records: Records, place: Place) -> Records:
    """The payloads, each of which is still followed by its checksum."""
    payloads = Records(records.data, records.starts + _HEADER.size, records.stops - 4)
    checksum = import_extra("google_crc32c", "tfrecord").value
    found = np.fromiter(map(checksum, payloads.contents()), np.uint32, len(records))
    if (wrong := _masked(found) != _numbers_at(records.data, payloads.stops, "<u4")).any():
        raise FormatError(
            f"{place(int(np.argmax(wrong)))}: its checksum is wrong, so it is damaged. Fetch the file again, or "
            "skip the record by giving features as specs and calling ignore_errors()."
        )
    return payloads


@contextlib.contextmanager
def _examples(records: Records, place: Place) -> Iterator[Examples]:
    payloads = _verified(records, place)
    try:
        yield Examples(bytes(payloads.data), payloads.starts, payloads.stops)
    except MalformedExampleError as error:
        raise NotAnExampleError(
            f"{place(error.row)}: it is not a tf.train.Example. Read its bytes with raw=True."
        ) from None


def _infer(spans: Spans, wanted: Sequence[str] | None) -> dict[str, Spec]:
    names: set[bytes] = set()
    kinds: dict[bytes, int] = {}
    # For each feature: the numbers of values that records have, and how many records were counted.
    sizes: dict[bytes, set[int]] = {}
    seen: dict[bytes, int] = {}
    for rows, records in spans.in_order():
        with _examples(records, lambda at, rows=rows: spans.place(rows[at])) as examples:  # type: ignore[misc]
            names |= (present := examples.names())
            for name in sorted(present if wanted is None else present & {name.encode() for name in wanted}):
                if not len((lists := examples.lists(name)).tag):
                    continue
                kind = kinds.setdefault(name, int(lists.tag[0]))
                if (other := lists.tag != kind).any():
                    text = (
                        f"feature {name!r} holds {_DTYPES[lists.tag[other][0]]}, but {_DTYPES[kind]} before"
                    )
                    raise FormatError(
                        f"{spans.place(rows[lists.row[other][0]])}: {text}. Leave it out with features=[...]."
                    )
                sizes.setdefault(name, set()).update(np.unique(examples.values(lists, kind)[1]).tolist())
                seen[name] = seen.get(name, 0) + len(rows)
    known = sorted(name.decode(errors="surrogateescape") for name in names)
    if missing := [name for name in wanted or () if name not in known]:
        raise ArgumentError(f"No record of {spans.files[0]} has {missing}. The features are {known}.")
    if not known:
        raise FormatError(
            f"{spans.files[0]} has no record with a feature, so there is nothing to infer. "
            "Give features as a dict of jf.Spec, or pass raw=True."
        )

    def spec(name: bytes) -> Spec:
        size = min(sizes[name]) if seen.get(name) == len(spans) and len(sizes[name]) == 1 else None
        return Spec(() if size == 1 else (size,), _DTYPES[kinds.get(name, FLOAT)])

    return {name: spec(name.encode(errors="surrogateescape")) for name in wanted or known}


class _Features(Decoder):
    """Examples as dicts of arrays."""

    def __init__(self, specs: Mapping[str, Spec], defaults: Mapping[str, Any]) -> None:
        self.spec, self.defaults = {}, {}
        if not specs:
            raise ArgumentError("features is empty. Name at least one, or pass None for all.")
        for name, spec in specs.items():
            if not isinstance(spec, Spec) or spec.dtype.kind not in _KINDS or {None, 0} & {*spec.shape[1:]}:
                raise UsageError(
                    f"Feature {name!r} needs a jf.Spec of numbers, bytes or str whose first size alone "
                    f'may be None, such as jf.Spec((), "int64"), not {shown(spec)}.'
                )
            self.spec[name] = RaggedSpec(spec.shape, spec.dtype) if None in spec.shape else spec
        gaps = {
            name: np.nan for name, spec in specs.items() if spec.dtype.kind == "f" and None not in spec.shape
        }
        for name, value in {**gaps, **defaults}.items():
            try:
                dtype = object if specs[name].dtype.kind in "SU" else specs[name].dtype
                self.defaults[name] = np.broadcast_to(np.asarray(value, dtype), specs[name].shape)  # type: ignore[arg-type, type-var]
            except (KeyError, TypeError, ValueError, OverflowError):
                raise ArgumentError(
                    f"The default {shown(value)} of {name!r} must fit a feature of fixed shape among {dict(specs)}."
                ) from None

    def fingerprint(self, stamps: str) -> str:
        defaults = {name: value.tolist() for name, value in self.defaults.items()}
        return f"tfrecord:{stamps}{self.spec}{defaults}"

    def __call__(self, records: Records, place: Place) -> Block:
        with _examples(records, place) as examples:
            return {name: self._feature(examples, len(records), name, place) for name in self.spec}

    def _feature(self, examples: Examples, count: int, name: str, place: Place) -> Block:
        spec = self.spec[name]

        def refuse(row: Any, text: str) -> FormatError:
            return FormatError(f"{place(row)}: feature {name!r} is read as {spec}, but {text}.")

        kind, lists = _KINDS[spec.dtype.kind], examples.lists(name.encode(errors="surrogateescape"))
        if (other := lists.tag != kind).any():
            raise refuse(lists.row[other][0], f"holds {_DTYPES[lists.tag[other][0]]}")
        values, counts = examples.values(lists, kind)
        if spec.dtype.kind == "U":
            for at, value in enumerate(values):
                try:
                    values[at] = value.decode()
                except UnicodeDecodeError:
                    raise refuse(np.searchsorted(np.cumsum(counts), at, "right"), "is not UTF-8") from None
        elif kind != BYTES and values.dtype != spec.dtype:
            exact, values = values, values.astype(spec.dtype)
            if kind == INT64 and len(lost := np.flatnonzero(values != exact)):
                raise refuse(np.searchsorted(np.cumsum(counts), lost[0], "right"), f"holds {exact[lost[0]]}")

        shape = [size for size in spec.shape if size is not None]
        size = math.prod(shape)
        if None in spec.shape:
            if (odd := counts % size > 0).any():
                raise refuse(np.argmax(odd), f"has {counts[odd][0]} values")
            return Ragged(values.reshape(-1, *shape), offsets_of(counts // size)).read(np.arange(count))
        if (odd := (counts != size) & ((counts > 0) | (name not in self.defaults))).any():
            repair = "" if counts[odd][0] else f"Give it a value with defaults={{{name!r}: ...}}. "
            raise refuse(
                np.argmax(odd), f"has {counts[odd][0]} values. {repair}A first size of None takes any number"
            )
        if len(values) < count * size:
            filled = np.tile(self.defaults[name].ravel(), count)
            filled[ranges(np.arange(count) * size, counts)] = values
            values = filled
        return values.reshape(count, *shape)
