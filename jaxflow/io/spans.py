"""Records that stay in their files and are read by number."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxflow.core.errors import ChangedFileError, FormatError
from jaxflow.core.paths import File, Pieces, in_parallel, pieces_of
from jaxflow.io.framing import Framing, unskippable
from jaxflow.io.indexes import indexes_of
from jaxflow.io.records import Records
from jaxflow.io.runs import offsets_of
from jaxflow.io.spool import Spool

# Seeded block shuffles depend on this.
_BLOCK_BYTES = 1 << 21
# The most of one compressed file that is loaded into memory. More goes to a temporary file.
_MOST_IN_MEMORY = 1 << 25
# Between two records, so many bytes cost less than another read. On a disk, their sum is held down too.
_GAP_BYTES, _ALL_GAPS_BYTES = 1 << 12, 1 << 23


class Spans:
    """The records of several files, each a span of bytes. No file is held open, since there may be thousands.

    A compressed file can only be read from its start, so it is one block. If it is unpacked again and again
    for a few records each time, it is kept unpacked in a temporary file.
    """

    def __init__(self, files: Sequence[File], framing: Framing, keep_indexes: bool = True) -> None:
        self.files, self.framing = files, framing
        self._indexes = indexes_of(files, framing, keep_indexes)
        self._firsts = offsets_of(np.array([len(index.offsets) - 1 for index in self._indexes]))
        self.is_plain = all(index.is_plain for index in self._indexes)
        self.findings = set[str]().union(*(index.findings for index in self._indexes))
        self._spool = Spool()
        self._wasted = [0] * len(files)  # bytes that were unpacked and not wanted

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def place(self, row: int) -> str:
        """The file of a record, and its number there."""
        number = self._file_of(row)
        return self.framing.place(
            self.files[number], self._indexes[number].number_of(row - self._firsts[number])
        )

    def blocks(self) -> list[int]:
        """How many records there are in each unit that is read together."""
        counts: list[int] = []
        for index in self._indexes:
            starts = index.offsets[: -1 if index.is_plain else 0]
            cuts = starts.searchsorted(np.arange(_BLOCK_BYTES, index.offsets[-1], _BLOCK_BYTES)).tolist()
            edges = [0, *cuts, len(index.offsets) - 1]
            counts += [stop - start for start, stop in itertools.pairwise(edges)]
        return list(filter(None, counts))

    def read(self, rows: np.ndarray) -> Records:
        """Any rows, in any order."""
        unique, inverse = np.unique(rows, return_inverse=True)
        cuts = np.searchsorted(unique, self._firsts)
        numbers = np.flatnonzero(np.diff(cuts)).tolist()

        def of_file(number: int) -> Records:
            return self._records(number, unique[cuts[number] : cuts[number + 1]], gap)

        waits = any(self.files[number].location.local is None for number in numbers)
        gap = _GAP_BYTES if waits else min(_GAP_BYTES, _ALL_GAPS_BYTES // len(rows))
        return Records.joined(list(in_parallel(of_file, numbers, 8 if waits else 1)))[inverse]

    def load(self, rows: np.ndarray) -> tuple[Callable[[np.ndarray], Records], int]:
        """What gives any of these ascending rows of one block, by their places among them; and its memory."""
        number = self._file_of(rows[0])
        starts, stops = self._spans(number, rows)
        if self._indexes[number].is_plain or (size := int((stops - starts).sum())) <= _MOST_IN_MEMORY:
            records = self._records(number, rows, _GAP_BYTES)
            return records.__getitem__, records.nbytes
        spool = self._spool if 2 * size < self._indexes[number].offsets[-1] else Spool()

        def read(places: np.ndarray) -> Records:
            ranges = zip(starts[places].tolist(), stops[places].tolist(), strict=True)
            return Records.of(spool.read(self.files[number], self._unpacked(number), ranges))

        read(rows[:0])
        return read, _MOST_IN_MEMORY

    def in_order(self) -> Iterator[tuple[np.ndarray, Records]]:
        """All the rows and their records, a few megabytes at a time."""
        for file, first, pieces in zip(self.files, self._firsts, pieces_of(self.files), strict=False):
            for run in self.framing.runs(self.framing.unpacked(pieces, file)[0], file):
                if records := run.records():
                    yield first + np.arange(len(records)), records
                    first += len(records)

    def _file_of(self, row: int) -> int:
        return int(np.searchsorted(self._firsts, row, side="right")) - 1

    def _spans(self, number: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where distinct, ascending rows of one file start and stop."""
        offsets, first = self._indexes[number].offsets, self._firsts[number]
        if rows[-1] - rows[0] + 1 == len(rows):
            run = offsets[rows[0] - first : rows[-1] - first + 2]
            return run[:-1], run[1:]
        return offsets[rows - first], offsets[rows - first + 1]

    def _records(self, number: int, rows: np.ndarray, gap: int) -> Records:
        """Distinct, ascending rows of one file. Those that are at most `gap` bytes apart are read together."""
        file, index = self.files[number], self._indexes[number]
        starts, stops = self._spans(number, rows)
        if not index.is_plain:
            if self._wasted[number] > index.offsets[-1]:
                ranges = zip(starts.tolist(), stops.tolist(), strict=True)
                return Records.of(self._spool.read(file, self._unpacked(number), ranges))
            self._wasted[number] += int(stops[-1] - (stops - starts).sum())
            return Records.of([*_picked(self._unpacked(number, stops[-1]), starts.tolist(), stops.tolist())])
        if rows[-1] - rows[0] + 1 == len(rows):
            return Records(file.read(starts[0], stops[-1]), starts - starts[0], stops - starts[0])
        is_first = np.append(True, starts[1:] - stops[:-1] > gap)
        firsts, lasts = starts[is_first], stops[np.append(is_first[1:], True)]
        data = b"".join(file.read_apart(list(zip(firsts.tolist(), lasts.tolist(), strict=True))))
        shifts = (firsts - offsets_of(lasts - firsts)[:-1])[np.cumsum(is_first) - 1]
        return Records(data, starts - shifts, stops - shifts)

    def _unpacked(self, number: int, needed: int | None = None) -> Pieces:
        file, size, whole = self.files[number], 0, self._indexes[number].offsets[-1]
        is_a_look = needed is not None and 8 * needed < whole
        try:
            for piece in self.framing.unpacked(next(pieces_of([file], gradually=is_a_look)), file)[0]:
                size += len(piece)
                yield piece
        except FormatError as error:
            raise unskippable(error) from error.__cause__
        if size < whole:
            raise ChangedFileError(f"{file} changed after it was indexed. Open it again.")


def _picked(pieces: Pieces, starts: list[int], stops: list[int]) -> Iterator[bytes]:
    """Ascending ranges of a stream, which is read no further than the last."""
    done, end, begun = 0, 0, list[bytes]()
    for piece in pieces:
        first, end = end, end + len(piece)
        whole = bisect.bisect_right(stops, end, done)
        if begun and whole > done:
            yield b"".join([*begun, piece[: stops[done] - first]])
            done, begun = done + 1, []
        for start, stop in zip(starts[done:whole], stops[done:whole], strict=True):
            yield piece[start - first : stop - first]
        if (done := whole) == len(stops):
            return
        if starts[done] < end:
            begun.append(piece[max(starts[done] - first, 0) :])
