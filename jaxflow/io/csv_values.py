"""Turning a CSV column's text into numbers, dates or booleans, without guessing."""

import contextlib
import datetime
import functools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxflow.core.errors import FormatError
from jaxflow.core.extras import import_extra
from jaxflow.io.csv_cells import GAPS, chunked_text, text_bytes
from jaxflow.io.csv_plain import PlainReader, are_exact

_SAMPLE_CELLS = 2000
_WHOLE = r"\d+|[1-9]\d{0,2}([GROUP]\d{3})+"
_NUMBER = rf"(?i)^[+-]?((({_WHOLE})([MARK]\d*)?|[MARK]\d+)(e[+-]?\d+)?|inf|infinity)$"
_NUMBERS = {mark: _NUMBER.replace("MARK", mark).replace("GROUP", group) for mark, group in (".,", ",.")}
# Typeset numbers: full-width digits, a true minus sign, and no-break spaces between thousands.
_TYPESET = str.maketrans("０１２３４５６７８９．－−", "0123456789.--", "\xa0\u2009\u202f")
_PATTERNS = {mark: re.compile(pattern, re.ASCII) for mark, pattern in _NUMBERS.items()}
_DAYS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_DATE = r"^(\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}|[A-Za-z]{3,9} \d\d?, \d{4})([ T][\d:.+APMZ -]+)?$"


def is_number(cell: str) -> bool:
    cell = cell if cell.isascii() else cell.translate(_TYPESET)
    return bool(_PATTERNS["."].match(cell) or _PATTERNS[","].match(cell))


def is_date(cell: str) -> bool:
    return bool(re.match(_DATE, cell))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark that these cells show, if they show just one."""
    fits = ([mark for mark, pattern in _PATTERNS.items() if pattern.match(cell)] for cell in cells)
    marks = {found[0] for found in fits if len(found) == 1}
    return marks.pop() if len(marks) == 1 else None


def plain_reader(
    first_cells: Iterable[str], na_values: Collection[str], may_be_dates: bool
) -> PlainReader | None:
    """The reader for a column that starts with these cells, if all but its gaps are numbers, or ISO dates."""
    filled = [cell for cell in first_cells if cell.lower() not in GAPS and cell not in na_values]
    if not filled:  # A column of gaps alone is judged by its text, and would have to be read again.
        return None
    if all(map(is_number, filled)):
        is_float = not na_values and any("." in cell for cell in filled)
        return PlainReader(na_values, "float64" if is_float else None)
    if may_be_dates and not na_values and all(map(_ISO_DAY.fullmatch, filled)):
        return PlainReader((), "date32")
    return None


@dataclass
class TextColumn:
    """A column of trimmed cells. `place` names a row's file and line; `decimal` is the table's mark.

    Where the cells were all `plain` numbers or dates, `read_text` is called only to show one in an error.
    """

    name: str
    read_text: Callable[[], Any]
    plain: Any
    place: Callable[[int], str]
    na_values: Collection[str]
    decimal: str | None
    decimal_is_stated: bool
    date_format: str | None
    delimiter: str

    def __post_init__(self) -> None:
        self.pa, self.pc = import_extra("pyarrow", "tables"), import_extra("pyarrow.compute", "tables")
        #: What the user is to be told. Columns are converted on threads, and warned of in order.
        self.warnings: list[str] = []

    @functools.cached_property
    def chunks(self) -> Any:
        return self.read_text()

    @functools.cached_property
    def cells(self) -> Any:
        """The text, empty at the `na_values`."""
        cells = self.chunks.combine_chunks()
        if not self.na_values:
            return cells
        marked = self.pc.is_in(cells, self.pa.array(self.na_values, cells.type))
        return self.pc.if_else(marked, "", cells)

    @functools.cached_property
    def values(self) -> Any:
        """The cells, null at the gaps."""
        pc, values = self.pc, self.cells
        if pc.min(pc.binary_length(values)).as_py() in range(max(map(len, GAPS)) + 1):
            values = pc.if_else(
                pc.is_in(pc.ascii_lower(values), self.pa.array(GAPS, values.type)), None, values
            )
        typeset = f"[{''.join(map(chr, _TYPESET))}]"
        if _highest_byte(values) > 127 and pc.any(pc.match_substring_regex(values, typeset)).as_py():
            values = self._mapped(values, lambda text: text.translate(_TYPESET))
        return values

    def typed(self, dtype: np.dtype | None) -> Any:
        """An Arrow array of `dtype`, or else of the type that the cells show."""
        plain = None if self.plain is None else self._without_markers(self.plain)
        if dtype is None:
            return self._inferred() if plain is None else plain
        if dtype.kind in "US":
            return self._text() if dtype.kind == "U" else self.cells.cast(self.pa.large_binary())
        if dtype.kind == "M":
            typed = self._dates(required=True)
            if typed is None:
                raise self._error(
                    0, "is read as dates, but no one format fits it. State it with date_format="
                )
            return typed
        typed = self._booleans() if dtype.kind == "b" else plain
        if typed is None:
            mark, fits = self._best_mark()
            if not fits.all():
                repair = "Repair the cell, or make it a gap with na_values="
                raise self._error(np.argmin(fits), f"is read as {dtype}, but holds {{}}. {repair}")
            self._doubts_comma(mark, may_be_text=False)
            typed = self._numbers(mark, keep_codes=False)
        if dtype.kind != "f" and typed.null_count:
            row = self.pc.index(typed.is_null(), True).as_py()
            raise self._error(row, f"is read as {dtype}, which cannot hold the gap {{}}. Read it as float")
        exact = typed.to_numpy(zero_copy_only=False)
        with np.errstate(all="ignore"):
            values = exact.astype(dtype)
        if (lost := np.isinf(values) & ~np.isinf(exact) if dtype.kind == "f" else values != exact).any():
            raise self._error(np.argmax(lost), f"is read as {dtype}, which cannot hold {{}}")
        return self.pa.array(values)

    def _inferred(self) -> Any:
        if len(self.chunks) > _SAMPLE_CELLS:
            # Words in most of a sample settle that these are not numbers, without a look at every cell.
            step = len(self.chunks) // 20
            runs = [
                self.chunks.slice(start, _SAMPLE_CELLS // 20) for start in range(0, len(self.chunks), step)
            ]
            sample = replace(self, read_text=lambda: chunked_text([c for run in runs for c in run.chunks]))
            words = sample.values.filter(~(sample._matches(_NUMBERS["."]) | sample._matches(_NUMBERS[","])))
            if len(words) > 0.75 * (len(sample.values) - sample.values.null_count):
                typed = None if sample._booleans() is None else self._booleans()
                if typed is None and (self.date_format or any(map(is_date, words[:20].to_pylist()))):
                    typed = self._dates(required=False)
                return self._text() if typed is None else typed
        pc, filled = self.pc, len(self.values) - self.values.null_count
        if not filled:
            # A column of nothing but "NA" may well be Namibia.
            is_blank = pc.all(pc.is_in(pc.ascii_lower(self.cells), self.pa.array(["", "nan", "?"]))).as_py()
            return self.values.cast(self.pa.float64()) if is_blank is not False else self._text()
        mark, fits = self._best_mark()
        if fits.all():
            numbers = (
                None if self._doubts_comma(mark, may_be_text=True) else self._numbers(mark, keep_codes=True)
            )
            return self._text() if numbers is None else numbers
        if (typed := self._booleans()) is not None or (typed := self._dates(required=False)) is not None:
            return typed
        others = self.values.filter(~fits)
        if len(others) <= filled / 10 or (len(others) < filled / 2 and len(others.unique()) <= 3):
            self._warn_of_text(np.argmin(fits))
        return self._text()

    def _warn_of_text(self, row: Any) -> None:
        repair = "If it is a gap, list it in na_values=; if the column is text, say so with dtypes="
        self.warnings.append(
            str(self._error(row, f"is mostly numbers, but was kept as text because of {{}}. {repair}"))
        )

    def _doubts_comma(self, mark: str, may_be_text: bool) -> bool:
        """Warn of a guessed decimal comma that may be part of a list or set off thousands. True to keep text."""
        # Semicolons are what programs put between numbers with decimal commas.
        if mark != "," or self.decimal_is_stated or self.delimiter == ";":
            return False
        is_filled = self.values.is_valid().to_numpy(zero_copy_only=False)
        is_marked, has_comma = self._matches("[.,]") & is_filled, self._matches(",") & is_filled
        is_double = is_marked & self._matches(_NUMBERS["."])
        is_rare = is_marked.any() and 2 * has_comma.sum() <= is_filled.sum()
        if not is_rare and not (is_double.any() and self.delimiter == ","):
            return False
        is_text = bool(may_be_text and is_rare and is_double.any() and self.delimiter == ",")
        outcome = "was kept as text" if is_text else "was read with a decimal comma"
        repair = 'Pass decimal="," or decimal=".", or dtypes= if it is text'
        row = np.argmax(is_double if is_double.any() else is_marked)
        self.warnings.append(
            str(self._error(row, f"holds {{}}, which has more than one reading, and {outcome}. {repair}"))
        )
        return is_text

    def _error(self, row: Any, text: str) -> FormatError:
        cell = repr(self.cells[int(row)].as_py()[:60]) if len(self.cells) else ""
        return FormatError(f"{self.place(int(row))}: column {self.name!r} {text.replace('{}', cell)}.")

    def _text(self) -> Any:
        if _highest_byte(self.cells) < 0xCC:  # The accents that combine start at U+0300.
            return self.cells
        # An accent may be typed as one character or as two, and must not make two categories.
        return self._mapped(self.cells, lambda text: unicodedata.normalize("NFC", text))

    def _mapped(self, cells: Any, change: Callable[[str], str]) -> Any:
        coded = cells.dictionary_encode()
        changed = self.pa.array(map(change, coded.dictionary.to_pylist()), self.pa.large_string())
        return changed.take(coded.indices)

    def _matches(self, pattern: str) -> np.ndarray:
        return (
            self.pc.match_substring_regex(self.values, pattern).fill_null(True).to_numpy(zero_copy_only=False)
        )

    def _best_mark(self) -> tuple[str, np.ndarray]:
        """The decimal mark under which the most cells are numbers or gaps, and which cells those are."""
        mark = self.decimal or "."
        fits = self._matches(_NUMBERS[mark])
        if not self.decimal_is_stated and not (fits.all() and self.decimal):
            other = ",."[mark == ","]
            has_commas = self.pc.match_substring(self.values, ",").fill_null(False)
            if not fits.all() or self.pc.any(has_commas).as_py():
                also = self._matches(_NUMBERS[other])
                if fits.all() and also.all():
                    raise self._error(
                        self.pc.index(has_commas, True).as_py(),
                        "holds {}, in which the comma may be a decimal mark or set off thousands. "
                        'Pass decimal="," or decimal="."',
                    )
                if also.sum() > fits.sum():
                    return other, also
        return mark, fits

    def _numbers(self, mark: str, keep_codes: bool) -> Any:
        """The cells as int64 or float64. With `keep_codes`, None where that would lose digits."""
        pa, pc, texts = self.pa, self.pc, self.values
        for old, new in ((",."[mark == ","], ""), (",", "."), ("+", "")):
            if pc.any(pc.match_substring(texts, old)).as_py():
                texts = pc.replace_substring(texts, old, new)
        numbers = None
        if pc.all(pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))).as_py():
            numbers = self._integers(texts)
            if keep_codes and (self._are_codes(texts) or numbers is None or not are_exact([numbers])):
                return None
        return self._without_markers(texts.cast(pa.float64()) if numbers is None else numbers)

    def _are_codes(self, texts: Any) -> bool:
        """Whether whole numbers have leading zeros. Few of them, among other widths, may be gaps."""
        pc, widths = self.pc, self.pc.binary_length(texts)
        is_padded = pc.and_(pc.starts_with(texts, "0"), pc.greater(widths, 1))
        if 0 < is_padded.true_count < is_padded.false_count and len(widths.drop_null().unique()) > 1:
            self._warn_of_text(pc.index(is_padded, True).as_py())
        return is_padded.true_count > 0

    def _without_markers(self, numbers: Any) -> Any:
        pa, pc = self.pa, self.pc
        # A gap marked -200 may also be written -200.0.
        if markers := [float(value) for value in self.na_values if re.fullmatch(r"-?\d+\.?\d*", value)]:
            numbers = pc.if_else(
                pc.is_in(numbers.cast(pa.float64(), safe=False), pa.array(markers)), None, numbers
            )
        return numbers

    def _integers(self, texts: Any) -> Any:
        for dtype in ("int64", "uint64"):
            try:
                return texts.cast(dtype)
            except self.pa.ArrowInvalid:
                continue
        return None

    def _booleans(self) -> Any:
        lower = self.pc.ascii_lower(self.values)
        if self.pc.all(self.pc.is_in(lower.drop_null(), self.pa.array(["true", "false"]))).as_py():
            return self.pc.equal(lower, "true")
        return None

    def _dates(self, required: bool) -> Any:
        pa, first = (
            self.pa,
            (self.values.drop_null() if self.values.null_count else self.values)[:1].to_pylist(),
        )
        if self.date_format and _parse_dates(first, self.date_format):
            formats = [self.date_format]
        elif first and is_date(first[0]):
            stamps = [pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("s", "us", "ns")]
            for kind in (pa.date32(), *stamps):
                with contextlib.suppress(pa.ArrowInvalid):
                    pa.array(first).cast(kind)
                    return self.values.cast(kind)
            formats = [day + time for day in _DAYS for time in _TIMES if _parse_dates(first, day + time)]
        else:
            return None
        coded, row = self.values.dictionary_encode(), self.pc.index(self.values.is_valid(), True).as_py()
        texts = coded.dictionary.to_pylist()
        readings = {form: dates for form in formats if (dates := _parse_dates(texts, form))}
        if len(set(map(tuple, readings.values()))) == 1:
            form, dates = next(iter(readings.items()))
            has_time = any(code in form for code in ("%H", "%I", "%X", "%c"))
            kind = pa.timestamp("us" if "%f" in form else "s") if has_time else pa.date32()
            return pa.array(dates, pa.timestamp("us")).cast(kind).take(coded.indices)
        if not formats:
            return None
        if readings:
            text = f"holds dates like {{}} that fit each of {list(readings)}. Pick one with date_format="
        else:
            odd = next(text for text in texts if not _parse_dates([text], formats[0]))
            row = self.pc.index(self.values, odd).as_py()
            text = f"starts with dates like {first[0]!r}, but holds {{}}. Repair it, or list it in na_values="
        if required:
            raise self._error(row, text)
        self.warnings.append(f"{self._error(row, text)} Until then the column is text.")
        return None


def _highest_byte(cells: Any) -> int:
    return int(text_bytes(cells)[0].max(initial=0))


def _parse_dates(texts: list[str], form: str) -> list[datetime.datetime] | None:
    # Arrow's own strptime turns 31 February into March.
    try:
        return [datetime.datetime.strptime(text, form) for text in texts]
    except (ValueError, re.error):
        return None
