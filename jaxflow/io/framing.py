"""Finding the records of a file that has no index, by going through it."""

import abc
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxflow.core.errors import BrokenFileError, FormatError
from jaxflow.core.paths import File, Pieces
from jaxflow.io.compression import is_compressed, peeked, refuse_other_archives, unpacked_pieces
from jaxflow.io.records import Bytes, Records

_MOST_RECORD_BYTES, _MAPPED_BYTES = 1 << 31, 1 << 22


class Mark(NamedTuple):
    """A place between two records of a file's unpacked bytes."""

    offset: int = 0
    number: int = 0  # how many records and blank lines come before it


class Cut(NamedTuple):
    """The whole records at the front of some bytes."""

    offsets: np.ndarray  # where each starts, and where the rest of the bytes does
    numbers: np.ndarray | None = None  # the same in lines, from 0, if some lines are no records


class Run(NamedTuple):
    """Neighbouring records. Their `offsets` and `numbers`, as in `Cut`, count from the file's start."""

    data: Bytes
    start: int  # the offset of `data`
    offsets: np.ndarray
    numbers: np.ndarray

    @property
    def end(self) -> Mark:
        return Mark(int(self.offsets[-1]), int(self.numbers[-1]))

    def records(self) -> Records:
        offsets = self.offsets - self.start
        return Records(self.data, offsets[:-1], offsets[1:])


class Framing(abc.ABC):
    """How a format lays records end to end."""

    name: str  # Indexes are kept under it, so it must change if the records would.
    unit: str  # what messages call a record
    counts_from = 1

    @abc.abstractmethod
    def cut(self, data: Bytes, at: Mark, file: File, is_last: bool) -> Cut:
        """The whole records in bytes that begin `at` a place. If they are the file's last, none may be left."""

    def unpacked(self, pieces: Pieces, file: File) -> tuple[Pieces, bool]:
        """What `cut` is given of a whole file, and whether those are the file's own bytes."""
        head, pieces = peeked(pieces)
        refuse_other_archives(head, file)
        return (unpacked_pieces(pieces, file), False) if is_compressed(head) else (pieces, True)

    def findings(self, run: Run) -> set[str]:
        """Anything that a decoder should learn from a pass over all the records. An index keeps it."""
        return set()

    def place(self, file: File, number: int) -> str:
        return f"{file}, {self.unit} {number + self.counts_from}"

    def runs(self, pieces: Pieces, file: File, at: Mark = Mark()) -> Iterator[Run]:  # noqa: B008
        """The records in unpacked pieces that begin `at` a place. The last run may have none."""
        waiting, size, tried = [], 0, 0
        for piece in itertools.chain(pieces, [None]):
            waiting.append(piece or b"")
            size += len(waiting[-1])
            if piece is not None and size < 2 * tried:  # A long record is not searched again for each piece.
                continue
            if tried > _MOST_RECORD_BYTES:
                raise self._too_long(file, at)
            data = b"".join(filter(None, waiting))
            run = self._run(data, at, file, piece is None)
            at, waiting = run.end, [data[run.end.offset - run.start :]]
            size = tried = len(waiting[0])
            if len(run.offsets) > 1 or piece is None:
                yield run

    def mapped_runs(self, content: memoryview, file: File) -> Iterator[Run]:
        """`runs` of a whole file that is mapped. Nothing is copied, and bytes that `cut` passes over are not read."""
        at, size, is_last = Mark(), _MAPPED_BYTES, False
        while not is_last:
            is_last = at.offset + size >= len(content)
            yield (run := self._run(content[at.offset : at.offset + size], at, file, is_last))
            if run.end == at and size > _MOST_RECORD_BYTES:
                raise self._too_long(file, at)
            at, size = run.end, 2 * size if run.end == at else _MAPPED_BYTES

    def _run(self, data: Bytes, at: Mark, file: File, is_last: bool) -> Run:
        offsets, numbers = self.cut(data, at, file, is_last)
        numbers = np.arange(at.number, at.number + len(offsets)) if numbers is None else numbers + at.number
        return Run(data, at.offset, offsets + at.offset, numbers)

    def _too_long(self, file: File, at: Mark) -> BrokenFileError:
        return BrokenFileError(f"{self.place(file, at.number)} is longer than the limit of 2 GiB.")


def unskippable(error: FormatError) -> FormatError:
    """The same error, for damage that hides the records after it."""
    return error if isinstance(error, BrokenFileError) else BrokenFileError(*error.args)


def from_offset(pieces: Pieces, offset: int) -> Pieces:
    for piece in pieces:
        if offset < len(piece):
            yield piece[offset:]
        offset = max(offset - len(piece), 0)
