"""Finding the table in a CSV file from its first rows: its separator, its titles and its header."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jaxflow.core.errors import FormatError
from jaxflow.core.paths import Location
from jaxflow.io.csv_cells import GAPS
from jaxflow.io.csv_values import is_number

# Of separators that fit equally well, the one less likely to be inside a value comes first.
_DELIMITERS = "\t;|,"
_SAMPLE_ROWS, _MAX_COLUMNS = 200, 100_000


class Row(NamedTuple):
    line: int
    cells: list[str]


def find_delimiter(text: str) -> str | None:
    """The separator that gives the most rows one width, or None for numbers set apart by spaces."""
    shares = {}
    for delimiter in _DELIMITERS:
        if rows := _sample(text, delimiter, True):
            width, share = _usual_width(rows)
            shares[delimiter] = share * (width > 1)
    if any(shares.values()):
        return max(shares, key=shares.__getitem__)
    last = [cell for row in _sample(text, "\t", False)[-1:] for cell in row.cells[0].split()]
    return None if len(last) > 1 and all(map(is_number, last)) else ","


class Layout:
    """What the start of a file shows: the table's `width`, its `head` row if any, and a `sample` of the rest.

    With `is_stated`, no row of the table's width is taken for a title.
    """

    def __init__(
        self,
        path: Location,
        text: str,
        *,
        delimiter: str,
        quotes: bool,
        header: bool | None,
        gaps: Collection[str],
        is_stated: bool,
    ) -> None:
        self.path, self.delimiter, self.quotes = path, delimiter, quotes
        self._gaps = {*GAPS, *(gap.lower() for gap in gaps)}
        rows = _sample(text, delimiter, quotes)
        if not rows:
            raise FormatError(f"{path} is empty: it has no header and no rows.")
        self.width = _usual_width(rows)[0]
        if self.width > _MAX_COLUMNS:
            raise FormatError(f"{path} has {self.width} columns, and at most {_MAX_COLUMNS:,} are read.")
        start = self._after_titles(rows, header, is_stated)
        self.sample = rows[start:]
        has_header = self._looks_like_header(self.sample) if header is None else header
        #: Whether words above a column of numbers show where the table starts.
        self.is_evident = self._heads_numbers(self.sample)
        #: The rows passed over that may as well be part of the table.
        self.doubtful_titles = [] if self.is_evident or self._are_set_apart(rows, start) else rows[:start]
        self.head = self.sample.pop(0) if has_header else None

    def second_header(self) -> Row | None:
        """The first row of data, if it looks like units or further names."""
        if self.head is None or len(self.sample) < 3 or len(row := self.sample[0].cells) != self.width:
            return None
        cells = [row[column] for column in self._numeric_columns(self.sample[1:])]
        words = sum(map(self._is_text, cells))
        is_wordy = words > 1 or (words and not re.search(r"\d", "".join(row)))
        is_odd = (is_wordy and not any(map(is_number, cells))) or (cells and set(row) <= {"", "-"})
        return self.sample[0] if is_odd else None

    def width_error(self, row: Row) -> FormatError:
        return FormatError(
            f"{self.path}, line {row.line}: found {len(row.cells)} cell(s), but most rows have {self.width} "
            f"when cut at {self.delimiter!r}. Repair the line, leave it out with skip_lines=[{row.line}], "
            "or name the separator with delimiter=."
        )

    def _is_text(self, cell: str) -> bool:
        return cell.lower() not in self._gaps and not is_number(cell)

    def _after_titles(self, rows: list[Row], header: bool | None, is_stated: bool) -> int:
        """Where the table starts. A title has fewer cells than the table, or few of them filled."""
        start = next(number for number, row in enumerate(rows) if len(row.cells) == self.width)
        if header is not False and not is_stated:
            guess = self._after_sparse_rows(rows, start)
            start = guess if header is None or self._heads_numbers(rows[guess:]) else start
        # Without a header below them, lines that do not fit may be the header or damaged data.
        is_header = all(self._is_text(cell) for cell in rows[start].cells if cell)
        if start and not is_header and not self._are_set_apart(rows, start):
            raise self.width_error(rows[0])
        return start

    def _after_sparse_rows(self, rows: list[Row], start: int) -> int:
        filled = [sum(map(bool, row.cells)) for row in rows]
        usual = sorted(filled[start:])[len(filled[start:]) // 2]
        for number in range(start, min(start + 20, len(rows) - 1)):
            cells = [cell for cell in rows[number].cells if cell]
            if filled[number] >= usual and all(map(self._is_text, cells)):
                # Above a table of text alone, only a single cell is taken for a title.
                is_single = max(filled[start:number], default=1) == 1 < usual - 1
                return (
                    number
                    if is_single or number == start or self._numeric_columns(rows[number + 1 :])
                    else start
                )
            if filled[number] > max(usual // 2, min(2, usual - 1)) or not self._is_text(cells[0]):
                break
            if filled[number] < usual and rows[number + 1].line > rows[number].line + 1:
                start = number + 1
        return start

    def _are_set_apart(self, rows: list[Row], start: int) -> bool:
        """Whether the rows before `start` are comments, or words above an empty line."""
        openings = [row.cells[0] for row in rows[:start]]
        return all(cell.startswith("#") for cell in openings) or (
            rows[start].line > rows[start - 1].line + 1 and all(map(self._is_text, openings))
        )

    def _heads_numbers(self, rows: list[Row]) -> bool:
        first, *below = (row.cells for row in rows)
        columns = zip(*(cells for cells in below if len(cells) == self.width), strict=True)
        return any(
            self._is_text(name) and self._are_numbers(cells)
            for name, cells in zip(first, columns, strict=False)
        )

    def _numeric_columns(self, rows: list[Row]) -> list[int]:
        columns = zip(*(row.cells for row in rows if len(row.cells) == self.width), strict=True)
        return [number for number, cells in enumerate(columns) if self._are_numbers(cells)]

    def _are_numbers(self, cells: Collection[str]) -> bool:
        others = [cell for cell in cells if not is_number(cell)]
        return len(cells) - len(others) > 4 * sum(cell.lower() not in self._gaps for cell in others)

    def _looks_like_header(self, rows: list[Row]) -> bool:
        first = rows[0].cells
        numbers = [cell for cell in first if is_number(cell)]
        above_numbers = [first[column] for column in self._numeric_columns(rows[1:])]
        words = sum(map(self._is_text, above_numbers))
        are_years = all(re.fullmatch(r"(19|20)\d\d", cell) for cell in numbers)
        could_be_names = (len(numbers) > 1 and are_years and numbers == sorted(set(numbers))) or (
            len(numbers) > 2 and numbers == [str(number) for number in range(len(numbers))]
        )
        if words and (could_be_names or words >= len(numbers)):
            return True
        if not numbers and (not above_numbers or not first[0]):
            return True
        if numbers and not words and not could_be_names:
            return False
        raise FormatError(
            f"{self.path}, line {rows[0].line}: {first[:6]} could be the names of the columns or a row "
            "of data. Say which with header=True or header=False."
        )


def _sample(text: str, delimiter: str, quotes: bool) -> list[Row]:
    return list(itertools.islice(rows_of(text, delimiter, quotes), _SAMPLE_ROWS))


def rows_of(text: str, delimiter: str, quotes: bool, first_line: int = 1) -> Iterator[Row]:
    """The rows that hold something. They end early at a cell beyond the csv module's limit."""
    # That limit is global, so a longer run of plain text is shortened instead.
    plain = rf'[^"\n{re.escape(delimiter)}]'
    lines = (
        re.sub(rf"({plain}{{1000}}){plain}+", r"\1", line) if len(line) > 100_000 else line
        for line in map(re.Match.group, re.finditer(r".+\n?|\n", text))
    )
    quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader, line = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True), first_line  # type: ignore[arg-type]
    with contextlib.suppress(csv.Error):
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(line, cells)
            line = reader.line_num + first_line


def _usual_width(rows: list[Row]) -> tuple[int, float]:
    """The commonest number of cells, of equally common ones the first row's, and its share of the rows."""
    width, count = collections.Counter(len(row.cells) for row in rows).most_common(1)[0]
    return width, count / len(rows)
