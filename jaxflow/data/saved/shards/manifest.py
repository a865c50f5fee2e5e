"""The manifest, which lists a saved dataset's fields and shards, and the checked JSON in which it is kept."""

import contextlib
import json
import math
import re
import reprlib
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property

import jax

from jaxflow.core.aliases import Json
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.errors import Error, FormatError
from jaxflow.core.nesting import check_depth, parse_json
from jaxflow.core.paths import Location
from jaxflow.core.spec import RaggedSpec, Spec
from jaxflow.data.saved.shards.fields import Field, Shape, dtype_from, dtype_text
from jaxflow.data.saved.structure import structure_from

VERSION = 1
# pyarrow passes over names that start with an underscore.
MANIFEST = "_jaxflow_manifest.json"
SHARD_NAME = re.compile(r"part-[0-9]{7,}-[0-9]{5,}-[0-9a-f]{16}\.arrow")

_MOST_BYTES = 2**48  # of a shard or a row, so that no sum of them overflows
_MOST_AXES = 32
_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    SyntaxError,
    OverflowError,
    RecursionError,
    MemoryError,
)


class NewerFormatError(FormatError):
    """A later release wrote this, so it is not to be taken for damaged."""


@dataclass(frozen=True)
class Shard:
    name: str
    bytes: int
    blocks: list[int]  # the rows of each record batch
    steps: list[list[int]]  # for each field that has offsets, the last in each block: its tokens, say
    page: int  # how many bytes each checksum in the index is for
    tail: int  # where the blocks end
    index: list[int]  # where in the tail the index starts and stops
    crc32: int  # of the tail

    @classmethod
    def from_json(cls, entry: Json) -> "Shard":
        shard = cls(**entry)
        _require(SHARD_NAME.fullmatch(shard.name), "a shard's name", shard.name)
        _require(_are_counts([shard.bytes, shard.page, shard.tail, shard.crc32]), "a size", entry)
        _require(_are_counts(shard.blocks, 1, MAX_INDEX) and shard.blocks, "a shard's blocks", shard.blocks)
        _require(all(map(_are_counts, shard.steps)), "a shard's steps", shard.steps)
        _require(shard.page >= 1024 and shard.page.bit_count() == 1, "a page size", shard.page)
        start, stop = shard.index
        is_inside = _are_counts(shard.index) and 0 < shard.tail <= start < stop <= shard.bytes
        _require(is_inside and shard.tail % 8 == 0, "the place of an index", shard.index)
        return shard


@dataclass(frozen=True)
class Manifest:
    id: str  # of the plan that it completes
    pipelines: list[str]  # digests, before and after the pipeline ran
    signature: Json
    structure: Json
    fields: tuple[Field, ...]
    specs: tuple[Spec, ...]
    shards: list[Shard]

    @cached_property
    def blocks(self) -> list[int]:
        return [rows for shard in self.shards for rows in shard.blocks]

    @property
    def rows(self) -> int:
        return sum(self.blocks)

    def to_json(self) -> dict[str, Json]:
        fields = [
            {
                "name": field.name,
                "dtype": dtype_text(field.dtype),
                "stored": field.shape,
                "shape": spec.shape,
                "ragged": isinstance(spec, RaggedSpec),
            }
            for field, spec in zip(self.fields, self.specs, strict=True)
        ]
        named = {name: getattr(self, name) for name in ("id", "pipelines", "signature", "structure")}
        return named | {"rows": self.rows, "fields": fields, "shards": list(map(asdict, self.shards))}

    @classmethod
    def from_json(cls, body: Json) -> "Manifest":
        fields, specs = zip(*map(_field_from, body["fields"]), strict=True)
        shards = list(map(Shard.from_json, body["shards"]))
        found = cls(
            body["id"], list(body["pipelines"]), body["signature"], body["structure"], fields, specs, shards
        )
        leaves = len(jax.tree.leaves(structure_from(found.structure)))
        _require(leaves == len(fields), "the structure", found.structure)
        _require(found.rows == body["rows"] <= MAX_INDEX, "the number of rows", body["rows"])
        _require(len({shard.name for shard in shards}) == len(shards), "the list of shards", body["shards"])
        buffers = sum(len(field.buffers) for field in fields)
        for shard in shards:
            counts = [len(shard.blocks) * ("offsets" in field.buffers) for field in fields]
            fits = buffers * len(shard.blocks) <= shard.index[1] - shard.index[0]
            _require(fits and list(map(len, shard.steps)) == counts, "the entry of a shard", shard.name)
        return found


def write_json(place: Location, body: dict[str, Json]) -> None:
    body = {"format": "jaxflow.dataset", "version": VERSION} | body
    check_depth(body, f"What save() would write to {place}", FormatError)
    with place.write() as file:
        file.write(json.dumps(body | {"crc32": zlib.crc32(json.dumps(body).encode())}).encode())


@contextlib.contextmanager
def checked_json(place: Location) -> Iterator[Json]:
    """What `write_json` wrote. Whatever the block finds wrong with it is an error that names the file."""
    text = place.read_bytes()
    try:
        body = parse_json(text, place)
        _require(body["format"] == "jaxflow.dataset", "the format", body["format"])
        if body["version"] > VERSION:
            raise NewerFormatError(f"{place} has format version {body['version']}. Upgrade jaxflow.")
        if body.pop("crc32") != zlib.crc32(json.dumps(body).encode()):
            raise ValueError("its checksum is wrong")
        yield body
    except _MALFORMED as error:
        if isinstance(error, FormatError):
            raise
        cause = error if isinstance(error, ValueError | Error) else f"{type(error).__name__}: {error}"
        raise FormatError(
            f"{place} is damaged, or was not written by save(): {cause}.\n"
            '    restore it from a copy, or save the dataset again with if_exists="replace"'
        ) from None


def _field_from(entry: Json) -> tuple[Field, Spec]:
    dtype, stored, shape = (
        dtype_from(entry["dtype"]),
        _shape_from(entry["stored"]),
        _shape_from(entry["shape"]),
    )
    fits = len(stored) == len(shape) and all(a in (None, b) for a, b in zip(stored, shape, strict=True))
    size = math.prod(each or 1 for each in shape) * (dtype.itemsize or 8)
    _require(fits and size < _MOST_BYTES and (shape[:1] == (None,) or not entry["ragged"]), "a shape", shape)
    return Field(str(entry["name"]), dtype, stored), (RaggedSpec if entry["ragged"] else Spec)(shape, dtype)


def _shape_from(sizes: Json) -> Shape:
    known = [size for size in sizes if size is not None]
    _require(type(sizes) is list and len(sizes) <= _MOST_AXES and _are_counts(known), "a shape", sizes)
    return tuple(sizes)


def _are_counts(numbers: Json, least: int = 0, most: int = _MOST_BYTES) -> bool:
    return type(numbers) is list and all(type(each) is int and least <= each <= most for each in numbers)


def _require(holds: object, what: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{what} cannot be {reprlib.repr(value)}")
