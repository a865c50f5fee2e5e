"""The body of a CSV file as columns of text, parsed by Arrow a piece at a time."""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jaxflow.core.extras import import_extra
from jaxflow.io.csv_text import with_lf

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(fn: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on as many threads as Arrow uses, with few items in hand at a time."""
    count = import_extra("pyarrow", "tables").cpu_count()
    pending: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(count) as pool:
        for item in items:
            pending.append(pool.submit(fn, item))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def chunked_text(parts: Sequence[Any]) -> Any:
    pa = import_extra("pyarrow", "tables")
    return pa.chunked_array(parts, pa.large_string())


def text_bytes(cells: Any) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of an Arrow array of `large_string`, and where each cell starts and the last stops."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int64)[cells.offset : cells.offset + len(cells) + 1]
    return np.frombuffer(data or b"", np.uint8)[: bounds[-1]], bounds


def trimmed(cells: Any) -> Any:
    """An Arrow array of text without spaces at the ends of its cells, and with LF for each line end."""
    pc = import_extra("pyarrow.compute", "tables")
    data, bounds = text_bytes(cells)
    # As signed bytes, whatever is beyond ASCII sorts below the space too.
    signed = data.view(np.int8)
    if (lowest := signed.min(initial=127)) > ord(" "):
        return cells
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

    def cells(self, piece: bytes, numbers: Sequence[int]) -> list[Any]:
        """The trimmed text of these columns, in the rows that hold something in any column."""
        pc = import_extra("pyarrow.compute", "tables")
        witness = self.filled[:1] if set(numbers).isdisjoint(self.filled) else []
        for read in ([*numbers, *witness], range(self.width)):
            columns = self._parsed(piece, read)
            if all(not np.diff(text_bytes(cells)[1]).all() for cells in columns.values()):
                is_filled = functools.reduce(pc.or_, (pc.not_equal(cells, "") for cells in columns.values()))
                if not pc.all(is_filled).as_py():
                    if len(read) == self.width:
                        return [columns[number].filter(is_filled) for number in numbers]
                    continue
            break
        return [columns[number] for number in numbers]

    def _parsed(self, piece: bytes, numbers: Sequence[int]) -> dict[int, Any]:
        pa, arrow = import_extra("pyarrow", "tables"), import_extra("pyarrow.csv", "tables")
        names, chosen = list(map(str, range(self.width))), list(map(str, numbers))

        def parse(rows: bytes) -> Any:
            return arrow.read_csv(
                pa.BufferReader(rows or b"\n"),
                arrow.ReadOptions(
                    column_names=names, block_size=min(len(rows) + 1, 1 << 28), use_threads=False
                ),
                arrow.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char=self.quotes and '"',
                    newlines_in_values=self.quotes and len(rows) >= 1 << 28,
                ),
                arrow.ConvertOptions(
                    column_types=dict.fromkeys(chosen, pa.large_string()),
                    include_columns=chosen,
                    check_utf8=not rows.isascii(),  # One look at the piece is quicker than one at each cell.
                ),
            )

        try:
            table = parse(piece)
        except pa.ArrowInvalid:
            # Rows of bare separators need not have the table's width.
            bare = rb"\n[ \t%s]++(?=\n|\Z)" % re.escape(self.delimiter.encode())
            table = parse(re.sub(bare, b"", b"\n" + with_lf(piece)))
        return {
            number: trimmed(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
            for number, column in zip(numbers, table.columns, strict=True)
        }
