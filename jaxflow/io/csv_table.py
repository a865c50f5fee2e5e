"""One CSV file as named columns of text, and the line that each row came from."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from jaxflow.core.errors import FormatError
from jaxflow.core.extras import import_extra
from jaxflow.core.paths import Location
from jaxflow.io.csv_cells import PieceParser, chunked_text, in_threads, is_text
from jaxflow.io.csv_layout import Layout, Row, find_delimiter, rows_of
from jaxflow.io.csv_plain import Gathered, PlainReader
from jaxflow.io.csv_text import (
    PIECE_BYTES,
    StrayQuoteError,
    line_pieces,
    quoted_pieces,
    spaces_as_tabs,
    with_lf,
    without_lines,
)
from jaxflow.io.opening import decoding_errors
from jaxflow.io.table import find_column


class TextTable:
    """One file's table. `read` fills `cells`, which has an Arrow column of trimmed text by column number."""

    def __init__(
        self,
        path: Location,
        *,
        delimiter: str | None,
        header: bool | None,
        skip_lines: Collection[int],
        quotes: bool | None,
        encoding: str,
        gaps: Collection[str],
        is_stated: bool,
    ) -> None:
        self.path, self._encoding, self._skipped = path, encoding, set(skip_lines)
        # A pipe can be read only once.
        self._piped = (
            None if path.local is None or path.local.is_file() else list(line_pieces(path, encoding))
        )
        self._is_spaced = self._is_fenced = False
        start = self._decoded(next(self._lines(), b""))
        if "\0" in start[:8]:
            raise FormatError(f'{path} starts with NUL bytes: it is not text, or needs encoding="utf-16-le".')
        # Excel's hint, and the fence round a table copied from Markdown.
        hint = re.match(r'"?sep=(.)"?(?=\n)', start, re.IGNORECASE)
        self._is_fenced = bool(re.match(r"```\w*\n", start))
        if hint or self._is_fenced:
            self._skipped.add(1)
            start = self._decoded(next(self._lines()))
        found = delimiter or (hint[1] if hint else find_delimiter(start))
        self.delimiter, self._is_spaced = found or "\t", found is None
        self._quotes = quotes is not False
        if quotes is None and self.delimiter == "\t":
            # In tab-separated text, quotes are often just characters.
            try:
                for _ in quoted_pieces(self._lines(), b"\t"):
                    pass
            except StrayQuoteError:
                self._quotes = False
        self.layout = Layout(
            path,
            self._decoded(next(filter(bytes.strip, self._whole_rows(self._lines())), b"")),
            delimiter=self.delimiter,
            quotes=self._quotes,
            header=header,
            gaps=gaps,
            is_stated=is_stated,
        )
        columns = zip(*(row.cells for row in self.layout.sample), strict=False)
        filled = [number for number, cells in enumerate(columns) if all(cells)]
        self._parser = PieceParser(self.layout.width, self.delimiter, self._quotes, filled)
        self.cells: dict[int, Any] = {}
        self._row_counts: list[int] = []
        self._last_piece = b""
        #: The number of the column that has each name.
        self.numbers = self._named()

    def __len__(self) -> int:
        """The number of rows, once a column has been read."""
        return sum(self._row_counts)

    def number_of(self, name: str) -> int:
        return self.numbers[find_column(name, self.numbers, self.path)]

    def read(self, numbers: Collection[int]) -> None:
        """Add these columns to `cells`."""
        self.cells |= self.text_of(sorted(set(numbers) - set(self.cells)))

    def text_of(self, numbers: Sequence[int]) -> dict[int, Any]:
        """These columns, read from the file."""
        parts: dict[int, list[Any]] = {number: [] for number in numbers}
        for number, cells in self._read(numbers, {}):
            parts[number].append(cells)
        return {number: chunked_text(parts[number]) for number in numbers}

    def read_plain(self, numbers: Collection[int], readers: Mapping[int, PlainReader]) -> dict[int, Any]:
        """The columns that their readers can convert. Others may be left in `cells`.

        A piece's text is let go while it is still in the processor's cache, which saves time and memory.
        """
        pieces = 1 + (self.path.local.stat().st_size // PIECE_BYTES if self.path.local else 0)
        gathered: dict[int, Gathered] = collections.defaultdict(lambda: Gathered(pieces))
        texts: dict[int, list[Any]] = collections.defaultdict(list)
        already_read = (
            (number, _converted(readers, number, cells))
            for number in readers.keys() & self.cells.keys()
            for cells in self.cells[number].chunks
        )
        unread = self._read(sorted(set(numbers) - set(self.cells)), readers)
        for number, cells in itertools.chain(unread, already_read):
            if is_text(cells):
                texts[number].append(cells)
            else:
                gathered[number].add(cells)
        self.cells |= {
            number: chunked_text(parts) for number, parts in texts.items() if number not in gathered
        }
        return {number: column.whole() for number, column in gathered.items() if number not in texts}

    def _read(self, numbers: Sequence[int], readers: Mapping[int, PlainReader]) -> Iterator[tuple[int, Any]]:
        """Each of these columns' numbers with its cells, piece by piece."""
        kinds = {number: reader.kind for number, reader in readers.items() if reader.kind}

        def parse(numbered: tuple[int, bytes]) -> tuple[bytes, list[Any]]:
            columns = zip(numbers, self._parsed(*numbered, numbers, kinds), strict=True)
            return numbered[1], [_converted(readers, number, cells) for number, cells in columns]

        if not numbers:
            return
        counts = []
        for piece, cells in in_threads(parse, enumerate(self._body())):
            counts.append(len(cells[0]))
            self._last_piece = piece if counts[-1] else self._last_piece
            yield from zip(numbers, cells, strict=True)
        self._row_counts = counts

    def last_row(self) -> list[str]:
        """All the cells of the last row, once a column has been read."""
        if len(self.cells) == self.layout.width:
            return [self.cells[number][-1].as_py() for number in range(self.layout.width)]
        columns = self._parsed(len(self._row_counts) - 1, self._last_piece, range(self.layout.width), {})
        return [cells[-1].as_py() for cells in columns]

    def line_of(self, row: int) -> int:
        """The line on which a row of `cells` starts."""
        for number, count in enumerate(self._row_counts):
            if row < count:
                return next(itertools.islice(self._rows_in(number), row, None), Row(0, [])).line
            row -= count
        return 0

    def _lines(self) -> Iterator[bytes]:
        pieces = without_lines(self._piped or line_pieces(self.path, self._encoding), self._skipped)
        if self._is_fenced:
            pieces = (re.sub(rb"(?m)^```\s*\Z", b"", piece) for piece in pieces)
        return map(spaces_as_tabs, pieces) if self._is_spaced else pieces

    def _whole_rows(self, lines: Iterator[bytes]) -> Iterator[bytes]:
        count = 0
        try:
            for piece in quoted_pieces(lines, self.delimiter.encode()) if self._quotes else lines:
                yield piece
                count += 1
        except StrayQuoteError as error:
            before = itertools.chain(itertools.islice(self._whole_rows(self._lines()), count), [error.before])
            raise FormatError(
                f"{self.path}, line {_line_after(before)}: a quote opens a cell but does not close at the "
                "cell's end. Repair it, or pass quotes=False if quotes are plain text in this file."
            ) from None

    def _body(self) -> Iterator[bytes]:
        """The pieces with the titles and the header emptied."""
        if not (sample := self.layout.sample):
            return iter(())
        return without_lines(self._whole_rows(self._lines()), range(1, sample[0].line))

    def _rows_in(self, number: int) -> Iterator[Row]:
        pieces = self._body()
        line = _line_after(itertools.islice(pieces, number))
        return rows_of(self._decoded(next(pieces, b"")), self.delimiter, self._quotes, line)

    def _parsed(
        self, number: int, piece: bytes, columns: Sequence[int], kinds: Mapping[int, str]
    ) -> list[Any]:
        try:
            return self._parser.cells(piece, columns, kinds)
        except import_extra("pyarrow", "tables").ArrowException as error:
            if misfit := next((r for r in self._rows_in(number) if len(r.cells) != self.layout.width), None):
                raise self.layout.width_error(misfit) from None
            raise FormatError(f"{self.path} cannot be read as a table ({error}).") from error

    def _decoded(self, piece: bytes) -> str:
        with decoding_errors(self.path, self._encoding):
            return with_lf(piece).decode()

    def _named(self) -> dict[str, int]:
        pc = import_extra("pyarrow.compute", "tables")
        head, width = self.layout.head, self.layout.width
        given = [unicodedata.normalize("NFC", cell) for cell in head.cells] if head else [""] * width
        # Stray separators leave unnamed, empty columns. Without a header only the last ones can go.
        rows = [row.cells for row in self.layout.sample if len(row.cells) == width]
        stray = {n for n, name in enumerate(given) if not name and not any(row[n] for row in rows)}
        self.read(stray and range(width))
        stray = {n for n in stray if not pc.any(pc.not_equal(self.cells[n], "")).as_py()}
        kept = [number for number in range(width) if number not in stray] or [0]
        kept = kept if head else list(range(kept[-1] + 1))
        # JAX sorts a dict's keys, so numbers are padded to keep the columns in order.
        digits, names = len(str(kept[-1])), {}
        for number in kept:
            name = given[number] or f"column_{number:0{digits}}"
            while name in names:
                name += f"_{number}"
            names[name] = number
        return names


def _converted(readers: Mapping[int, PlainReader], number: int, cells: Any) -> Any:
    values = readers[number].values(cells) if number in readers and is_text(cells) else None
    return cells if values is None else values


def _line_after(pieces: Iterator[bytes]) -> int:
    return 1 + sum(with_lf(piece).count(b"\n") for piece in pieces)
