"""Records that stay in their files and are read by number."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxflow.core.errors import ChangedFileError, FormatError
from jaxflow.core.paths import File, Pieces, in_parallel, pieces_of
from jaxflow.io.framing import Framing, unskippable
from jaxflow.io.indexes import indexes_of
from jaxflow.io.runs import offsets_of
from jaxflow.io.spool import Spool

# Seeded block shuffles depend on this.
_BLOCK_BYTES = 1 << 21
# The most of one compressed file that is loaded into memory. More goes to a temporary file.
_MOST_IN_MEMORY = 1 << 25
# Between two records of a URL, so many bytes cost less than another request.
_GAP_BYTES = 1 << 12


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
        for offsets, _, is_plain in self._indexes:
            cuts = np.flatnonzero(np.diff(offsets[: -1 if is_plain else 0] // _BLOCK_BYTES)) + 1
            counts += np.diff([0, *cuts, len(offsets) - 1]).tolist()
        return list(filter(None, counts))

    def read(self, rows: np.ndarray) -> list[bytes]:
        """Any rows, in any order."""
        unique, inverse = np.unique(rows, return_inverse=True)
        cuts = np.searchsorted(unique, self._firsts)
        numbers = np.flatnonzero(np.diff(cuts)).tolist()

        def of_file(number: int) -> list[bytes]:
            return self._records(number, unique[cuts[number] : cuts[number + 1]])

        waits = any(self.files[number].location.local is None for number in numbers)
        records = list(itertools.chain.from_iterable(in_parallel(of_file, numbers, 8 if waits else 1)))
        return [records[place] for place in inverse.tolist()]

    def load(self, rows: np.ndarray) -> tuple[Callable[[np.ndarray], list[bytes]], int]:
        """What gives any of these ascending rows of one block, by their places among them; and its memory."""
        number = self._file_of(rows[0])
        starts, stops = self._spans(number, rows)
        size = int((stops - starts).sum())
        if self._indexes[number].is_plain or size <= _MOST_IN_MEMORY:
            records = self._records(number, rows)
            return lambda places: [records[place] for place in places.tolist()], size + 41 * len(rows)
        spool = self._spool if 2 * size < self._indexes[number].offsets[-1] else Spool()

        def read(places: np.ndarray) -> list[bytes]:
            ranges = zip(starts[places].tolist(), stops[places].tolist(), strict=True)
            return spool.read(self.files[number], self._unpacked(number), ranges)

        read(rows[:0])
        return read, _MOST_IN_MEMORY

    def in_order(self) -> Iterator[tuple[np.ndarray, list[bytes]]]:
        """All the rows and their records, a few megabytes at a time."""
        for file, first, pieces in zip(self.files, self._firsts, pieces_of(self.files), strict=False):
            for run in self.framing.runs(self.framing.unpacked(pieces, file)[0], file):
                if records := run.records():
                    yield first + np.arange(len(records)), records
                    first += len(records)

    def _file_of(self, row: int) -> int:
        return int(np.searchsorted(self._firsts, row, side="right")) - 1

    def _spans(self, number: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offsets, own = self._indexes[number].offsets, rows - self._firsts[number]
        return offsets[own], offsets[own + 1]

    def _records(self, number: int, rows: np.ndarray) -> list[bytes]:
        """Distinct, ascending rows of one file."""
        file, index = self.files[number], self._indexes[number]
        starts, stops = self._spans(number, rows)
        if not index.is_plain:
            if self._wasted[number] > index.offsets[-1]:
                ranges = zip(starts.tolist(), stops.tolist(), strict=True)
                return self._spool.read(file, self._unpacked(number), ranges)
            self._wasted[number] += int(stops[-1] - (stops - starts).sum())
            return list(_picked(self._unpacked(number, stops[-1]), starts.tolist(), stops.tolist()))
        # Neighbours are read together.
        is_first = np.append(True, starts[1:] - stops[:-1] > _GAP_BYTES * (file.location.local is None))
        firsts, owners = starts[is_first], np.cumsum(is_first) - 1
        data = file.read_apart(list(zip(firsts.tolist(), stops[np.roll(is_first, -1)].tolist(), strict=True)))
        if len(data) == len(rows):
            return data
        spans = zip(owners.tolist(), *(np.stack([starts, stops]) - firsts[owners]).tolist(), strict=True)
        return [data[owner][start:stop] for owner, start, stop in spans]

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
