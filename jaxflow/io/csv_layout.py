"""Finding the table in a CSV file: its separator, its header and its cells as text."""

import collections
import contextlib
import csv
import functools
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxflow.core.errors import FormatError
from jaxflow.core.extras import import_extra
from jaxflow.io.csv_values import GAPS, is_number
from jaxflow.io.opening import open_text

# Of separators that fit equally well, the one less likely to be inside a value comes first.
_DELIMITERS = "\t;|,"
_SAMPLE_ROWS, _SAMPLE_CHARACTERS, _MAX_COLUMNS = 200, 1 << 22, 100_000


class Row(NamedTuple):
    line: int
    cells: list[str]


class TextTable:
    """One file's table: `names`, and in `cells` an Arrow column of trimmed text for each."""

    def __init__(
        self,
        path: Path,
        *,
        delimiter: str | None,
        header: bool | None,
        skip_lines: Collection[int],
        quotes: bool | None,
        encoding: str,
        gaps: Collection[str],
    ) -> None:
        self.path, self._gaps = path, {*GAPS, *(gap.lower() for gap in gaps)}
        with open_text(path, encoding) as file:
            self._text = file.read()
        if "\0" in self._text[:8]:
            raise FormatError(f'{path} starts with NUL bytes: it is not text, or needs encoding="utf-16-le".')
        if skip_lines:
            lines, skipped = self._text.split("\n"), set(skip_lines)
            self._text = "\n".join("" if number in skipped else line for number, line in enumerate(lines, 1))
        # Excel's hint, and the fence round a table copied from Markdown. Line numbers stay as they are.
        if hint := re.match(r'"?sep=(.)"?(?=\n)', self._text, re.IGNORECASE):
            delimiter, self._text = delimiter or hint[1], self._text[hint.end() :]
        if fenced := re.fullmatch(r"```\w*(\n.*\n)```\s*", self._text, re.DOTALL):
            self._text = fenced[1]
        self.delimiter = delimiter or self._find_delimiter()
        self._quotes = self._settle_quotes(quotes)
        rows = self._sample(self.delimiter, self._quotes)
        if not rows:
            raise FormatError(f"{path} is empty: it has no header and no rows.")
        self._width = _usual_width(rows)[0]
        if self._width > _MAX_COLUMNS:
            raise FormatError(f"{path} has {self._width} columns, and at most {_MAX_COLUMNS:,} are read.")
        self.sample = self._without_titles(rows, header)
        self.has_header = self._looks_like_header(self.sample) if header is None else header
        head = self.sample.pop(0) if self.has_header else None
        self._first_line = self.sample[0].line if self.sample else None
        if head is not None:
            self._refuse_second_header()
        self.names, self.cells = self._named(head, self._read_cells())

    def line_of(self, row: int) -> int:
        """The line on which a row of `cells` starts."""
        return next(itertools.islice(self._body(), row, None), Row(self._text.count("\n") + 1, [])).line

    def _body(self) -> Iterator[Row]:
        return (
            row
            for row in _rows(self._text, self.delimiter, self._quotes)
            if row.line >= (self._first_line or 0)
        )

    def _sample(self, delimiter: str, quotes: bool) -> list[Row]:
        end = self._text.find("\n", _SAMPLE_CHARACTERS)
        return list(itertools.islice(_rows(self._text[: end + 1 or None], delimiter, quotes), _SAMPLE_ROWS))

    def _find_delimiter(self) -> str:
        shares = {}
        for delimiter in _DELIMITERS:
            if rows := self._sample(delimiter, True):
                width, share = _usual_width(rows)
                shares[delimiter] = share * (width > 1)
        if any(shares.values()):
            return max(shares, key=shares.__getitem__)
        last = [cell for row in self._sample("\t", False)[-1:] for cell in row.cells[0].split()]
        if len(last) > 1 and all(map(is_number, last)):
            self._text = re.sub(r"[ \t]+", "\t", re.sub(r"(?m)^[ \t]+|(?<![ \t])[ \t]++$", "", self._text))
            return "\t"
        return ","

    def _settle_quotes(self, quotes: bool | None) -> bool:
        """Whether quotes enclose cells. In tab-separated text they are often just characters."""
        if quotes is False or '"' not in self._text:
            return False
        edge, quoted = re.escape(self.delimiter) + r"\n", r'"(?:[^"]++|"")*+"'
        text = self._text
        if f'{self.delimiter} "' in text:
            text = re.sub(rf"(?<![^{edge}]) *+({quoted})", r"\1", text)
        sound = re.match(rf'(?:[^"]++|(?<![^{edge}]){quoted} *+(?![^{edge}])|(?<=[^{edge}])")*+', text)
        if sound is not None and sound.end() < len(text):
            if quotes is None and self.delimiter == "\t":
                return False
            line = text.count("\n", 0, sound.end()) + 1
            raise FormatError(
                f"{self.path}, line {line}: a quote opens a cell but does not close at the cell's end. "
                "Repair it, or pass quotes=False if quotes are plain text in this file."
            )
        self._text = text
        return True

    def _is_text(self, cell: str) -> bool:
        return cell.lower() not in self._gaps and not is_number(cell)

    def _without_titles(self, rows: list[Row], header: bool | None) -> list[Row]:
        """The rows from the header on. A title has fewer cells than the table, or few of them filled."""
        start = next(number for number, row in enumerate(rows) if len(row.cells) == self._width)
        filled = [sum(map(bool, row.cells)) for row in rows]
        usual = sorted(filled[start:])[len(filled[start:]) // 2]
        for number in range(start, min(start + 20, len(rows) - 1)):
            cells = [cell for cell in rows[number].cells if cell]
            if filled[number] >= usual and all(map(self._is_text, cells)) and header is not False:
                # Above a table of text alone, only a single cell is taken for a title.
                is_single = max(filled[start:number], default=1) == 1 < usual - 1
                start = number if is_single or self._numeric_columns(rows[number + 1 :]) else start
                break
            if filled[number] > max(usual // 2, min(2, usual - 1)) or not self._is_text(cells[0]):
                break
            if filled[number] < usual and rows[number + 1].line > rows[number].line + 1:
                start = number + 1
        # Without a header below them, lines that do not fit may be the header or damaged data.
        if start and not all(self._is_text(cell) for cell in rows[start].cells if cell):
            openings = [row.cells[0] for row in rows[:start]]
            is_set_apart = rows[start].line > rows[start - 1].line + 1 and all(map(self._is_text, openings))
            if not is_set_apart and not all(cell.startswith("#") for cell in openings):
                raise self._width_error(rows[0])
        return rows[start:]

    def _numeric_columns(self, rows: list[Row]) -> list[int]:
        columns = zip(*(row.cells for row in rows if len(row.cells) == self._width), strict=True)
        return [
            number
            for number, cells in enumerate(columns)
            if sum(map(is_number, cells)) > 4 * sum(map(self._is_text, cells))
        ]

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

    def _refuse_second_header(self) -> None:
        if len(self.sample) < 3 or len(row := self.sample[0].cells) != self._width:
            return
        cells = [row[column] for column in self._numeric_columns(self.sample[1:])]
        words = sum(map(self._is_text, cells))
        is_wordy = words > 1 or (words and not re.search(r"\d", "".join(row)))
        if (is_wordy and not any(map(is_number, cells))) or (cells and set(row) <= {"", "-"}):
            raise FormatError(
                f"{self.path}, line {self._first_line}: {row[:6]} stands above columns of numbers, so it "
                f"looks like units or a second header. Leave a line out with skip_lines=[{self._first_line}]."
            )

    def _width_error(self, row: Row) -> FormatError:
        return FormatError(
            f"{self.path}, line {row.line}: found {len(row.cells)} cell(s), but most rows have {self._width} "
            f"when cut at {self.delimiter!r}. Repair the line, leave it out with skip_lines=[{row.line}], "
            "or name the separator with delimiter=."
        )

    def _read_cells(self) -> list[Any]:
        pa, pc = import_extra("pyarrow", "tables"), import_extra("pyarrow.compute", "tables")
        arrow = import_extra("pyarrow.csv", "tables")
        if self._first_line is None:
            return [pa.chunked_array([], pa.large_string())] * self._width
        body = self._text.split("\n", self._first_line - 1)[-1].encode()
        names = [str(number) for number in range(self._width)]
        # Rows of bare separators need not have the table's width.
        body = re.sub(rb"\n[ \t%s]++(?=\n|\Z)" % re.escape(self.delimiter.encode()), b"", body)
        try:
            table = arrow.read_csv(
                pa.BufferReader(body),
                arrow.ReadOptions(column_names=names, block_size=min(len(body) + 1, 1 << 28)),
                arrow.ParseOptions(
                    delimiter=self.delimiter, quote_char=self._quotes and '"', newlines_in_values=self._quotes
                ),
                arrow.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
        except pa.ArrowException as error:
            if misfit := next((row for row in self._body() if len(row.cells) != self._width), None):
                raise self._width_error(misfit) from None
            raise FormatError(f"{self.path} cannot be read as a table ({error}).") from error
        columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
        is_filled = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
        return columns if pc.all(is_filled).as_py() else [column.filter(is_filled) for column in columns]

    def _named(self, head: Row | None, columns: list[Any]) -> tuple[list[str], list[Any]]:
        pc = import_extra("pyarrow.compute", "tables")
        given = [unicodedata.normalize("NFC", cell) for cell in head.cells] if head else [""] * self._width
        # Stray separators leave unnamed, empty columns. Without a header only the last ones can go.
        stray = {
            n for n, name in enumerate(given) if not name and not pc.any(pc.not_equal(columns[n], "")).as_py()
        }
        kept = [number for number in range(self._width) if number not in stray] or [0]
        kept = kept if head else list(range(kept[-1] + 1))
        # JAX sorts a dict's keys, so numbers are padded to keep the columns in order.
        digits, names = len(str(kept[-1])), {}
        for number in kept:
            name = given[number] or f"column_{number:0{digits}}"
            while name in names:
                name += f"_{number}"
            names[name] = columns[number]
        return list(names), list(names.values())


def _rows(text: str, delimiter: str, quotes: bool) -> Iterator[Row]:
    """The rows that hold something. They end early at a cell beyond the csv module's limit."""
    # That limit is global, so a longer run of plain text is shortened instead.
    plain = rf'[^"\n{re.escape(delimiter)}]'
    lines = (
        re.sub(rf"({plain}{{1000}}){plain}+", r"\1", line) if len(line) > 100_000 else line
        for line in io.StringIO(text)
    )
    quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader, line = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True), 1  # type: ignore[arg-type]
    with contextlib.suppress(csv.Error):
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(line, cells)
            line = reader.line_num + 1


def _usual_width(rows: list[Row]) -> tuple[int, float]:
    """The commonest number of cells, of equally common ones the first row's, and its share of the rows."""
    width, count = collections.Counter(len(row.cells) for row in rows).most_common(1)[0]
    return width, count / len(rows)
