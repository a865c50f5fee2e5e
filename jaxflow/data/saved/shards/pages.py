"""The bytes of a saved dataset's shards. Each page of them is checked before any of it is used."""

import abc
import collections
import itertools
import math
import operator
import os
import threading
import zlib
from collections.abc import Sequence

import numpy as np

from jaxflow.core.errors import ChangedFileError, Error, LostFileError, MissingFileError
from jaxflow.core.extras import import_extra
from jaxflow.core.files import file_errors
from jaxflow.core.nesting import parse_json
from jaxflow.core.paths import File, Location, in_parallel
from jaxflow.core.sequences import Places, Scattered, Sequences, joined_ranges, ranges
from jaxflow.data.saved.shards.manifest import Shard

Numbers = np.ndarray  # int64
REPAIR = '\n    restore it from a copy, or save the dataset again with if_exists="replace"'

# From this many bytes on, ranges are quicker to copy one by one than through an index of each word.
_LONG_RANGE = 512
_MOST_MAPS = 2**14  # a quarter of what Linux allows a process
_STAMP = operator.attrgetter("st_size", "st_mtime_ns")
_KEPT_BYTES = 2**24
_PARALLEL_SHARDS = 16


class Pages(abc.ABC):
    """Work is done for all shards at once, since a shuffled read takes a few rows from each of many."""

    def __init__(self, shards: Sequence[Shard], files: Sequence[File], buffers: int) -> None:
        self.shards, self.files = shards, files
        counts = [len(shard.blocks) for shard in shards]
        self.shard_of = np.repeat(np.arange(len(shards)), counts)  # for each block
        self._first_block = np.cumsum([0, *counts])
        self._first_page = np.cumsum([0, *(-(-shard.tail // shard.page) for shard in shards)])
        self._shift = np.array([shard.page.bit_length() - 1 for shard in shards], np.int64)
        # These are filled in as shards are first read, and take no memory until then.
        self._has_index = np.zeros(len(shards), bool)
        self._places = np.zeros((buffers, 2, len(self.shard_of)), np.int64)
        self._checksums = np.zeros(self._first_page[-1], np.uint32)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.shards, self.files, len(self._places))

    def gather(
        self,
        blocks: Numbers,
        buffer: int,
        starts: Numbers,
        stops: Numbers,
        width: int,
        *,
        again: bool = False,
    ) -> np.ndarray:
        """The bytes of ranges of items, `width` bytes each, end to end. Range i is in a buffer of `blocks[i]`.

        `again` says that these blocks were read a moment ago, so that their files need no second look.
        """
        shards, starts, stops = self._located(blocks, buffer, starts, stops, width)
        if not (is_filled := starts < stops).all():
            shards, starts, stops = shards[is_filled], starts[is_filled], stops[is_filled]
        if not len(starts):
            return np.zeros(0, np.uint8)
        shards, starts, stops = joined_ranges(shards, starts, stops)
        cuts = _cuts(shards)
        sources, moved = self._sources(shards, cuts, starts, stops, again)
        return _copied(sources, cuts, moved, stops - starts, math.gcd(width, 8))

    def in_place(
        self, blocks: Numbers, buffer: int, starts: Numbers, stops: Numbers, dtype: np.dtype
    ) -> Sequences | None:
        """Like `gather` with `again`, but with no copy, if the shards are mapped."""
        width = dtype.itemsize
        if self.is_remote or 8 % width:
            return None
        shards, starts, stops = self._located(blocks, buffer, starts, stops, width)
        cuts = _cuts(shards)
        # An empty range at the very end would start on no page.
        maps, _ = self._sources(shards, cuts, np.minimum(starts, stops - 1), stops, True)
        arrays, starts, stops = [each.view(dtype) for each in maps], starts // width, stops // width
        if len(arrays) == 1:
            return Sequences(arrays[0], starts, stops)
        return Scattered(Places(arrays, _owners(cuts), starts, stops))

    def _located(
        self, blocks: Numbers, buffer: int, starts: Numbers, stops: Numbers, width: int
    ) -> tuple[Numbers, Numbers, Numbers]:
        """The shard of each range of items, and the bytes at which it starts and stops there."""
        shards = self.shard_of[blocks]
        if not self._has_index[shards].all():
            unread = np.unique(shards[~self._has_index[shards]]).tolist()
            list(in_parallel(self._read_index, unread, _PARALLEL_SHARDS if self.is_remote else 1))
        first, size = self._places[buffer, 0][blocks], self._places[buffer, 1][blocks]
        if (is_wrong := (starts < 0) | (stops < starts) | (stops > size // width)).any():
            raise self.damaged(
                shards[is_wrong][0], "its rows do not lie where the manifest and its offsets say"
            )
        return shards, first + starts * width, first + stops * width

    def damaged(self, shard: int, cause: str) -> Error:
        return ChangedFileError(
            f"{self.files[shard]} is damaged, or was changed after save(): {cause}.{REPAIR}"
        )

    @property
    def is_remote(self) -> bool:
        return isinstance(self, _FetchedPages)

    @abc.abstractmethod
    def _sources(
        self, shards: Numbers, cuts: list[int], starts: Numbers, stops: Numbers, again: bool
    ) -> tuple[list[np.ndarray], Numbers]:
        """For the ranges between each two `cuts`, checked bytes that hold them; and where each range starts there."""

    def _pages(self, shards: Numbers, starts: Numbers, stops: Numbers) -> tuple[Numbers, Numbers]:
        """The first and the last page of each range. They are numbered through all the shards."""
        shift, before = self._shift[shards], self._first_page[shards]
        return before + (starts >> shift), before + ((stops - 1) >> shift)

    def _check(self, shard: int, page: int, data: bytes | np.ndarray) -> None:
        if zlib.crc32(data) != self._checksums[page]:  # type: ignore[arg-type]
            start = self._span(shard, page)[0]
            raise self.damaged(shard, f"the checksum of bytes {start:,} to {start + len(data):,} is wrong")

    def _span(self, shard: int, page: int) -> tuple[int, int]:
        entry = self.shards[shard]
        start = (page - int(self._first_page[shard])) * entry.page
        return start, min(start + entry.page, entry.tail)

    def _read_index(self, number: int) -> None:
        shard = self.shards[number]
        tail = self.files[number].read(shard.tail)
        if zlib.crc32(tail) != shard.crc32:
            raise self.damaged(number, "the checksum of its last bytes is not the one in the manifest")
        blocks, pages = (slice(*each[number : number + 2]) for each in (self._first_block, self._first_page))
        try:
            index = parse_json(tail[shard.index[0] - shard.tail : shard.index[1] - shard.tail], shard.name)
            places = np.array(index["buffers"], np.int64).reshape(len(shard.blocks), len(self._places), 2)
            checksums = np.array(index["crc32"], np.uint32).reshape(pages.stop - pages.start)
            starts, sizes = places[..., 0], places[..., 1]
            if (
                (places < 0).any()
                or (sizes > shard.tail - starts).any()
                or (starts % 8).any()
                or not starts.all()
            ):
                raise ValueError("a buffer lies outside the file")
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise self.damaged(number, f"its index does not fit the manifest ({error})") from None
        self._places[:, :, blocks], self._checksums[pages] = places.transpose(1, 2, 0), checksums
        self._has_index[number] = True


class _MappedPages(Pages):
    def __init__(self, shards: Sequence[Shard], files: Sequence[File], buffers: int) -> None:
        super().__init__(shards, files, buffers)
        self._is_checked = np.zeros(len(self._checksums), bool)
        self._paths = [str(file.location) for file in files]
        self._stamps = [(file.size, int(file.version)) for file in files]
        self._maps: dict[int, np.ndarray] = {}

    def _sources(
        self, shards: Numbers, cuts: list[int], starts: Numbers, stops: Numbers, again: bool
    ) -> tuple[list[np.ndarray], Numbers]:
        numbers = shards[cuts[:-1]].tolist()
        if not again:
            self._look_at(numbers)
        maps = [self._mapped(number) for number in numbers]
        first, last = self._pages(shards, starts, stops)
        is_unsure = np.flatnonzero(~(self._is_checked[first] & self._is_checked[last]) | (last - first > 1))
        pages = ranges(first[is_unsure], (last - first + 1)[is_unsure])
        if len(pages := pages[~self._is_checked[pages]]):
            pages, map_of = np.unique(pages), dict(zip(numbers, maps, strict=True))
            owners = np.searchsorted(self._first_page, pages, side="right") - 1
            for shard, page in zip(owners.tolist(), pages.tolist(), strict=True):
                self._check(shard, page, map_of[shard][slice(*self._span(shard, page))])
            self._is_checked[pages] = True
        return maps, starts

    def _look_at(self, shards: list[int]) -> None:
        """Touching a map past the end of a file that has been cut kills the process, so each read looks first."""
        for shard in shards:
            try:
                is_same = _STAMP(os.stat(self._paths[shard])) == self._stamps[shard]
            except OSError:
                is_same = False
            if not is_same:
                self.files[shard].open().close()  # raises, saying what became of it

    def _mapped(self, shard: int) -> np.ndarray:
        if (mapped := self._maps.get(shard)) is None:
            # Unlike Python's own, pyarrow's maps hold no file open.
            path = self._paths[shard]
            with file_errors(path), import_extra("pyarrow", "tables").memory_map(path) as file:
                mapped = np.frombuffer(file.read_buffer(self.shards[shard].tail), np.uint8)
            if len(self._maps) >= _MOST_MAPS:
                self._maps.clear()
            self._maps[shard] = mapped
        return mapped


class _FetchedPages(Pages):
    """The latest small reads are kept, since offsets are read for a row's length and again for its values."""

    def __init__(self, shards: Sequence[Shard], files: Sequence[File], buffers: int) -> None:
        super().__init__(shards, files, buffers)
        self._kept: collections.OrderedDict[int, bytes] = collections.OrderedDict()
        self._kept_bytes, self._lock = 0, threading.Lock()

    def _sources(
        self, shards: Numbers, cuts: list[int], starts: Numbers, stops: Numbers, again: bool
    ) -> tuple[list[np.ndarray], Numbers]:
        def fetched(span: slice) -> tuple[np.ndarray, Numbers]:
            shard, own = int(shards[span.start]), starts[span]
            first, last = self._pages(shards[span], own, stops[span])
            pages, size = np.unique(ranges(first, last - first + 1)), self.shards[shard].page
            places = np.searchsorted(pages, first) * size + own % size
            return np.frombuffer(b"".join(self._fetch(shard, pages.tolist())), np.uint8), places

        spans = itertools.starmap(slice, itertools.pairwise(cuts))
        sources, places = zip(*in_parallel(fetched, spans, _PARALLEL_SHARDS), strict=True)
        return list(sources), np.concatenate(places)

    def _fetch(self, shard: int, pages: list[int]) -> list[bytes]:
        found = {page: data for page in pages if (data := self._kept.get(page)) is not None}
        missing = [page for page in pages if page not in found]
        fetched = self.files[shard].read_ranges([self._span(shard, page) for page in missing])
        for page, data in zip(missing, fetched, strict=True):
            self._check(shard, page, data)
            found[page] = data
        # Of a long run only the ends are kept, which it shares with the buffers beside it.
        is_short = len(pages) * self.shards[shard].page <= _KEPT_BYTES // 16
        with self._lock:
            for page in pages if is_short else (pages[0], pages[-1]):
                self._kept_bytes += len(found[page]) - len(self._kept.pop(page, b""))
                self._kept[page] = found[page]
            while self._kept_bytes > _KEPT_BYTES:
                self._kept_bytes -= len(self._kept.popitem(last=False)[1])
        return [found[page] for page in pages]


def open_pages(folder: Location, shards: Sequence[Shard], buffers: int) -> Pages:
    """It sees that every shard is there, and has its size."""
    folder = folder.absolute()
    try:
        listed = {} if folder.local else {child.name: child for child in folder.children()}
    except Error:  # Some may read a bucket's files, but not list them.
        listed = {}

    def file_of(shard: Shard) -> File:
        place = listed.get(shard.name) or folder / shard.name
        try:
            file = place.file()
        except MissingFileError:
            raise LostFileError(f"{place} is missing, and the manifest beside it lists it.{REPAIR}") from None
        if file.size != shard.bytes:
            cause = "was cut short" if file.size < shard.bytes else "was changed"
            raise ChangedFileError(
                f"{place} {cause}: save() wrote {shard.bytes:,} bytes, and it has {file.size:,}.{REPAIR}"
            )
        return file

    files = list(in_parallel(file_of, shards, 1 if folder.local else 32))
    return (_MappedPages if folder.local else _FetchedPages)(shards, files, buffers)


def _cuts(shards: Numbers) -> list[int]:
    """Where each run of one shard starts, and where the last ends."""
    return [0, *(np.flatnonzero(shards[1:] != shards[:-1]) + 1).tolist(), len(shards)]


def _owners(cuts: list[int]) -> Numbers:
    return np.arange(len(cuts) - 1).repeat(np.diff(cuts))


def _copied(
    sources: list[np.ndarray], cuts: list[int], starts: Numbers, sizes: Numbers, word: int
) -> np.ndarray:
    """Ranges of bytes, end to end. A single one is not copied. All are made of whole words."""
    if len(starts) == 1:
        return sources[0][starts[0] : starts[0] + sizes[0]]
    if sizes.sum() >= _LONG_RANGE * len(sizes):
        return Places(sources, _owners(cuts), starts, starts + sizes).joined()
    counts, dtype = sizes // word, np.dtype(f"u{word}")
    index, ends = ranges(starts // word, counts), np.append(0, np.cumsum(counts))[cuts].tolist()
    words = [source.view(dtype)[index[a:b]] for source, a, b in zip(sources, ends, ends[1:], strict=False)]
    return np.concatenate(words).view(np.uint8)
