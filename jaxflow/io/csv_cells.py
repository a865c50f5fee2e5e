"""The body of a CSV file as columns, parsed by Arrow a piece at a time."""

import collections
import contextlib
import functools
import itertools
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jaxflow.core.extras import import_extra
from jaxflow.io.csv_text import with_lf

Item = TypeVar("Item")
Result = TypeVar("Result")

#: What marks a gap among numbers or dates, in any letter case. In a column of text these are text.
GAPS = ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "?", "-", ".", "\\n")
USUAL_GAPS = tuple({"NaN", *GAPS, *map(str.upper, GAPS), *map(str.title, GAPS)})


def in_threads(fn: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on as many threads as Arrow uses. Each makes its own item, which is then in its core's cache."""
    count, source = import_extra("pyarrow", "tables").cpu_count(), iter(items)

    def next_result(turn: threading.Event, next_turn: threading.Event) -> list[Result]:
        turn.wait()
        try:
            taken = list(itertools.islice(source, 1))
        finally:
            next_turn.set()
        return list(map(fn, taken))

    turn = threading.Event()
    turn.set()
    pending: collections.deque[Future[list[Result]]] = collections.deque()
    with ThreadPoolExecutor(count) as pool:
        while True:
            while len(pending) < 2 * count:
                next_turn = threading.Event()
                pending.append(pool.submit(next_result, turn, next_turn))
                turn = next_turn
            if not (results := pending.popleft().result()):
                return
            yield results.pop()


def chunked_text(parts: Sequence[Any]) -> Any:
    pa = import_extra("pyarrow", "tables")
    return pa.chunked_array(parts, pa.large_string())


def text_bytes(cells: Any) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of an Arrow array of `large_string`, and where each cell starts and the last stops."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int64)[cells.offset : cells.offset + len(cells) + 1]
    return np.frombuffer(data or b"", np.uint8)[: bounds[-1]], bounds


def has_empty(bounds: np.ndarray) -> bool:
    return bool((bounds[1:] == bounds[:-1]).any())


def trimmed(cells: Any) -> Any:
    """An Arrow array of text without spaces at the ends of its cells, and with LF for each line end.

    Raises `ArrowInvalid` unless it is UTF-8.
    """
    pc = import_extra("pyarrow.compute", "tables")
    data, bounds = text_bytes(cells)
    # As signed bytes, whatever is beyond ASCII sorts below the space too.
    signed = data.view(np.int8)
    if (lowest := signed.min(initial=127)) > ord(" "):
        return cells
    if lowest < 0:
        cells.validate(full=True)
    if lowest < ord(" ") and (data == ord("\r")).any():
        cells = pc.replace_substring_regex(cells, "\r\n?", "\n")
    at_ends = min(signed.take(bounds, mode="clip").min(), signed.take(bounds - 1, mode="clip").min())
    return cells if at_ends > ord(" ") else pc.utf8_trim_whitespace(cells)


@dataclass(frozen=True)
class PieceParser:
    """Cuts pieces of whole rows into cells."""

    width: int
    delimiter: str
    quotes: bool
    #: The columns that seem to have no gaps. One of them shows that a row is not empty, with the rest unread.
    filled: Sequence[int]

    def cells(self, piece: bytes, numbers: Sequence[int], kinds: Mapping[int, str]) -> list[Any]:
        """The trimmed text of these columns, in the rows that hold something in any column.

        Those in `kinds` come as that Arrow type, if the piece has no odd cell and no row that may be empty.
        """
        pa, pc = import_extra("pyarrow", "tables"), import_extra("pyarrow.compute", "tables")
        witnessed = [*numbers, *(self.filled[:1] if set(numbers).isdisjoint(self.filled) else [])]
        if kinds and self.filled:
            with contextlib.suppress(pa.ArrowInvalid):
                columns = self._parsed(piece, witnessed, kinds)
                if any(map(_has_no_gap, columns.values())):
                    return [columns[number] for number in numbers]
        for read in (witnessed, range(self.width)):
            columns = self._texts(piece, read)
            if not any(map(_has_no_gap, columns.values())):
                is_filled = functools.reduce(pc.or_, (pc.not_equal(cells, "") for cells in columns.values()))
                if not pc.all(is_filled).as_py():
                    if len(read) == self.width:
                        return [columns[number].filter(is_filled) for number in numbers]
                    continue
            break
        return [columns[number] for number in numbers]

    def _texts(self, piece: bytes, numbers: Sequence[int]) -> dict[int, Any]:
        try:
            return self._parsed(piece, numbers, {})
        except import_extra("pyarrow", "tables").ArrowInvalid:
            # Rows of bare separators need not have the table's width.
            bare = rb"\n[ \t%s]++(?=\n|\Z)" % re.escape(self.delimiter.encode())
            return self._parsed(re.sub(bare, b"", b"\n" + with_lf(piece)), numbers, {})

    def _parsed(self, rows: bytes, numbers: Sequence[int], kinds: Mapping[int, str]) -> dict[int, Any]:
        pa, arrow = import_extra("pyarrow", "tables"), import_extra("pyarrow.csv", "tables")
        table = arrow.read_csv(
            pa.BufferReader(rows or b"\n"),
            arrow.ReadOptions(
                column_names=list(map(str, range(self.width))),
                block_size=min(len(rows) + 1, 1 << 28),
                use_threads=False,
            ),
            arrow.ParseOptions(
                delimiter=self.delimiter,
                quote_char=self.quotes and '"',
                newlines_in_values=self.quotes and len(rows) >= 1 << 28,
            ),
            arrow.ConvertOptions(
                column_types={str(number): kinds.get(number, "large_string") for number in numbers},
                include_columns=list(map(str, numbers)),
                null_values=USUAL_GAPS,
                check_utf8=False,  # `trimmed` does, for the few columns that are not ASCII.
            ),
        )
        arrays = (each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table.columns)
        return {
            number: cells if number in kinds else trimmed(cells)
            for number, cells in zip(numbers, arrays, strict=True)
        }


def is_text(cells: Any) -> bool:
    return import_extra("pyarrow", "tables").types.is_large_string(cells.type)


def _has_no_gap(cells: Any) -> bool:
    return not (has_empty(text_bytes(cells)[1]) if is_text(cells) else cells.null_count)
