"""Files whose records can be read in order at once, but counted or reached by number only with an index."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxflow.core.aliases import Address, Block, ElementSpec
from jaxflow.core.columns import Column
from jaxflow.core.engine import HostEngine
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import spec_bytes
from jaxflow.core.workers import users_code
from jaxflow.data.protocol.cursor import NOTHING, Scratch
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import UNKNOWN, Extent
from jaxflow.data.protocol.host_stream import Context, HostStream
from jaxflow.data.protocol.stage import Stage, rebuilt, walk
from jaxflow.data.protocol.traits import Cost, Traits
from jaxflow.data.sources.columns import slices_of

Bookmark = tuple[int, ...]  # a place between two records; empty for the start
Undecoded = list[np.ndarray]  # columns with a row for each record


class RecordFiles(abc.ABC):
    spec: ElementSpec
    sizes: list[int]  # the bytes of each file
    was_indexed_on_opening = False  # by the first release, whose states and checkpoints hold row numbers

    @abc.abstractmethod
    def describe(self) -> str:
        """Text that differs for files in which a bookmark would mean something else."""

    @abc.abstractmethod
    def fingerprint(self) -> str: ...

    @abc.abstractmethod
    def part(self, start: int, stop: int) -> "RecordFiles":
        """The files from `start` up to `stop`, with the same spec."""

    @abc.abstractmethod
    def scan(self, bookmark: Bookmark) -> Iterator[tuple[Bookmark, Undecoded]]:
        """The records from a bookmark on, some at a time, with the bookmark that follows them."""

    @abc.abstractmethod
    def decode(self, records: Undecoded) -> Block: ...

    @abc.abstractmethod
    def indexed(self) -> Column:
        """The same elements, by number. The first call may read every file."""


@dataclass
class _Scan:
    at: Bookmark | None  # None while it is being read, and after it has failed
    blocks: Iterator[tuple[Bookmark, Undecoded]]


class _State(NamedTuple):
    bookmark: Bookmark
    scan: Scratch


@pytree
class Unindexed(HostStream):
    """Its addresses hold undecoded records, so what is skipped, or is another process's, is not decoded."""

    files: RecordFiles = static()
    supposed_length: int = static(default=UNKNOWN)

    name = "files"
    traits = Traits.of([], "files that are read when they are needed", computed=True)

    def describe(self) -> str:
        return self.files.describe()

    @cached_property
    def extent(self) -> Extent:
        return Extent.of([], self.supposed_length, max(self.supposed_length, 0))

    @cached_property
    def cost(self) -> Cost:
        return Cost(spec_bytes(self.files.spec), is_guess=True)

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies(records=self.files.fingerprint())

    def variant_spec(self, variant: int) -> ElementSpec:
        return self.files.spec

    def start(self, context: Context) -> _State:
        return _State((), NOTHING)

    def read(self, context: Context, state: _State, want: int) -> tuple[_State, Undecoded | None]:
        bookmark, scan = tuple(map(int, state[0])), state[1].value
        if scan is None or scan.at != bookmark:
            scan = _Scan(bookmark, self.files.scan(bookmark))
        scan.at = None
        with users_code():
            scan.at, records = next(scan.blocks, (bookmark, None))
        return _State(scan.at, Scratch(scan)), records

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        return self.files.decode(addresses.columns())


def with_indexes(stage: Stage, only_as_released: bool = False) -> Stage:
    """The same pipeline, on files that have a length and random access."""

    def is_wanted(each: Stage) -> bool:
        return isinstance(each, Unindexed) and (each.files.was_indexed_on_opening or not only_as_released)

    if not any(map(is_wanted, walk(stage))):
        return stage
    return rebuilt(stage, lambda each: slices_of(each.files.indexed()) if is_wanted(each) else each)  # type: ignore[attr-defined]
