"""Files of records as a dataset: read in order as they are, and by number once they have an index."""

import abc
import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence, Set

import numpy as np

from jaxflow.core.aliases import Block, ElementSpec
from jaxflow.core.columns import object_array
from jaxflow.core.errors import FileError, FormatError
from jaxflow.core.lazy import LazyColumn, Loaded
from jaxflow.core.paths import File, in_parallel, pieces_of
from jaxflow.data.dataset import Dataset, _dataset
from jaxflow.data.sources.unindexed import Bookmark, RecordFiles, Undecoded, Unindexed
from jaxflow.io.framing import Framing, Mark, from_offset, unskippable
from jaxflow.io.records import Records
from jaxflow.io.spans import Spans

Place = Callable[[int], str]  # names one of some records, by its file and number

_WORTH_KEEPING, _QUICKLY_READ = 1 << 24, 1 << 22
_SAMPLED_FILES, _SAMPLED_BYTES = 4, 1 << 18


class Decoder(abc.ABC):
    spec: ElementSpec

    @abc.abstractmethod
    def __call__(self, records: Records, place: Place) -> Block: ...

    @abc.abstractmethod
    def fingerprint(self, stamps: str) -> str:
        """Text that changes when the elements do, given text that changes when the files do."""

    def given(self, findings: Set[str]) -> "Decoder":
        """The decoder for files in all of whose records the framing found this."""
        return self


class IndexedRecords(LazyColumn):
    """Blocks are kept undecoded, so that each process decodes only the rows that it takes."""

    def __init__(self, spans: Spans, decoder: Decoder) -> None:
        self.spans, self.decoder, self.blocks = spans, decoder, spans.blocks()
        self.reads_whole_blocks = any(file.location.local is None for file in spans.files)
        self.most_loads = 8 if self.reads_whole_blocks else 2

    @property
    def spec(self) -> ElementSpec:
        return self.decoder.spec

    def __len__(self) -> int:
        return len(self.spans)

    def fingerprint(self) -> str:
        return _fingerprint(self.spans.files, self.decoder)

    def read(self, rows: np.ndarray) -> Block:
        return self.read_block(rows) if len(rows) else super().read(rows)

    def read_block(self, rows: np.ndarray) -> Block:
        return self._decoded(self.spans.read(rows), rows)

    def load(self, rows: np.ndarray) -> Loaded:
        records, size = self.spans.load(rows)
        return Loaded(lambda places: self._decoded(records(places), rows[places]), size)

    def _decoded(self, records: Records, rows: np.ndarray) -> Block:
        return self.decoder(records, lambda at: self.spans.place(rows[at]))


class Shards(RecordFiles):
    """A bookmark is a file's number, a `Mark` in it, and whether its bytes are plain, so that it can be sought."""

    def __init__(self, reader: str, files: Sequence[File], framing: Framing, decoder: Decoder) -> None:
        self.reader, self.files, self.framing, self.decoder = reader, files, framing, decoder
        self.spec, self.sizes = decoder.spec, [file.size for file in files]
        self._indexed: IndexedRecords | None = None

    def dataset(self) -> Dataset:
        return _dataset(Unindexed(self))

    def describe(self) -> str:
        sizes = np.array(self.sizes, "<i8")
        return f"{self.reader}({len(sizes)} files, {sizes.sum()} bytes, {zlib.crc32(sizes.tobytes()):08x})"

    def fingerprint(self) -> str:
        return _fingerprint(self.files, self.decoder)

    def part(self, start: int, stop: int) -> "Shards":
        return Shards(self.reader, self.files[start:stop], self.framing, self.decoder)

    def indexed(self) -> IndexedRecords:
        if self._indexed is None:
            spans = Spans(self.files, self.framing)
            column = IndexedRecords(spans, self.decoder.given(spans.findings))
            column.reads_whole_blocks |= not (column.spans.is_plain or self.was_indexed_on_opening)
            self._indexed = column
        return self._indexed

    def scan(self, bookmark: Bookmark) -> Iterator[tuple[Bookmark, Undecoded]]:
        first, offset, line, is_plain = bookmark or (0, 0, 0, False)
        at = Mark(offset, line)
        fetched = pieces_of(self.files[first:], offset * is_plain, gradually=True)
        try:
            for number, pieces in enumerate(fetched, first):
                file = self.files[number]
                if not (at.offset and is_plain):
                    pieces, is_plain = self.framing.unpacked(pieces, file)
                    pieces = from_offset(pieces, at.offset)
                for run in self.framing.runs(pieces, file, at):
                    if records := run.records().contents():
                        columns = [object_array(records), np.full(len(records), number), run.numbers[:-1]]
                        yield (number, *run.end, int(is_plain)), columns
                at = Mark()
        except FormatError as error:
            raise unskippable(error) from error.__cause__

    def decode(self, records: Undecoded) -> Block:
        contents, files, numbers = records
        return self.decoder(
            Records.of(contents.tolist()), lambda at: self.framing.place(self.files[files[at]], numbers[at])
        )


def indexed_on_opening(files: Sequence[File], framing: Framing, decoder: Decoder) -> IndexedRecords:
    """Small files on disk are quicker to index than their index is to keep."""
    return IndexedRecords(Spans(files, framing, keep_indexes=not _are_small(files, _WORTH_KEEPING)), decoder)


def findings_if_small(files: Sequence[File], framing: Framing) -> set[str] | None:
    """What the framing finds in all the records, if they are soon read. Damage is left for the real reading."""
    if not _are_small(files, _QUICKLY_READ):
        return None
    findings = set[str]()
    for file in files:
        with contextlib.suppress(FormatError):
            for run in framing.runs(framing.unpacked(next(pieces_of([file])), file)[0], file):
                findings |= framing.findings(run)
                if run.end.offset > 16 * _QUICKLY_READ:  # It was packed unusually well.
                    return None
    return findings


def _are_small(files: Sequence[File], most_bytes: int) -> bool:
    return all(file.location.local for file in files) and sum(file.size for file in files) <= most_bytes


def sample(files: Sequence[File], framing: Framing) -> list[bytes]:
    """The first records of a few files, spread over all of them. Damage is left for the real reading to report."""
    count = min(len(files), _SAMPLED_FILES)
    chosen = [files[number] for number in np.linspace(0, len(files) - 1, count, dtype=int)]
    failures: list[Exception] = []

    def first_records(file: File) -> list[bytes]:
        records: list[bytes] = []
        try:
            pieces = framing.unpacked(next(pieces_of([file], gradually=True)), file)[0]
            for run in framing.runs(pieces, file):
                # Whatever the compression, the same records are taken.
                taken = int(np.searchsorted(run.offsets[:-1], _SAMPLED_BYTES // count))
                records += run.records()[: taken or int(not records)].contents()
                if run.end.offset >= _SAMPLED_BYTES // count:
                    break
        except (FormatError, FileError) as error:
            failures.append(error)
        return records

    found = list(itertools.chain.from_iterable(in_parallel(first_records, chosen)))
    if not (found or failures):
        with contextlib.closing(in_parallel(first_records, files, 8)) as others:
            found = next(filter(None, others), [])
    if failures and (not found or any(isinstance(each, FileError) for each in failures)):
        raise failures[0]
    return found


def _fingerprint(files: Sequence[File], decoder: Decoder) -> str:
    return decoder.fingerprint("|".join(file.stamp for file in files))
