"""Turning a CSV column's text into numbers, dates or booleans, without guessing."""

import contextlib
import datetime
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxflow.core.errors import FormatError
from jaxflow.core.extras import import_extra
from jaxflow.io.opening import warn

#: What marks a gap among numbers or dates, in any letter case. In a column of text these are text.
GAPS = ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "?", "-", ".", "\\n")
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
_DATE = r"^(\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}|[A-Za-z]{3,9} \d\d?, \d{4})([ T][\d:.+APMZ -]+)?$"


def is_number(cell: str) -> bool:
    return any(pattern.match(cell.translate(_TYPESET)) for pattern in _PATTERNS.values())


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark that these cells show, if they show just one."""
    fits = ([mark for mark, pattern in _PATTERNS.items() if pattern.match(cell)] for cell in cells)
    marks = {found[0] for found in fits if len(found) == 1}
    return marks.pop() if len(marks) == 1 else None


@dataclass
class TextColumn:
    """A column of trimmed cells. `place` names a row's file and line; `decimal` is the table's mark."""

    name: str
    cells: Any
    place: Callable[[int], str]
    na_values: Collection[Any]
    decimal: str | None
    decimal_is_stated: bool
    date_format: str | None

    def __post_init__(self) -> None:
        self.pa, self.pc = import_extra("pyarrow", "tables"), import_extra("pyarrow.compute", "tables")
        pa, pc = self.pa, self.pc
        marked = pc.is_in(self.cells, pa.array(map(str, self.na_values), pa.large_string()))
        self.cells = pc.if_else(marked, "", self.cells)
        is_gap = pc.is_in(pc.ascii_lower(self.cells), pa.array(GAPS, pa.large_string()))
        #: The cells, null at the gaps.
        self.values = pc.if_else(is_gap, None, self.cells)
        if pc.any(pc.match_substring_regex(self.values, f"[{''.join(map(chr, _TYPESET))}]")).as_py():
            self.values = self._mapped(self.values, lambda text: text.translate(_TYPESET))

    def typed(self, dtype: np.dtype | None) -> Any:
        """An Arrow array of `dtype`, or else of the type that the cells show."""
        if dtype is None:
            return self._inferred()
        if dtype.kind in "US":
            return self._text() if dtype.kind == "U" else self.cells.cast(self.pa.large_binary())
        if dtype.kind == "M":
            typed = self._dates(required=True)
            if typed is None:
                raise self._error(
                    0, "is read as dates, but no one format fits it. State it with date_format="
                )
            return typed
        typed = self._booleans() if dtype.kind == "b" else None
        if typed is None:
            mark, fits = self._best_mark()
            if not fits.all():
                repair = "Repair the cell, or make it a gap with na_values="
                raise self._error(np.argmin(fits), f"is read as {dtype}, but holds {{}}. {repair}")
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
        pc, filled = self.pc, len(self.values) - self.values.null_count
        if not filled:
            # A column of nothing but "NA" may well be Namibia.
            is_blank = pc.all(pc.is_in(pc.ascii_lower(self.cells), self.pa.array(["", "nan", "?"]))).as_py()
            return self.values.cast(self.pa.float64()) if is_blank is not False else self._text()
        mark, fits = self._best_mark()
        if fits.all():
            numbers = self._numbers(mark, keep_codes=True)
            return self._text() if numbers is None else numbers
        if (typed := self._booleans()) is not None or (typed := self._dates(required=False)) is not None:
            return typed
        others = self.values.filter(~fits)
        if len(others) <= filled / 10 or (len(others) < filled / 2 and len(others.unique()) == 1):
            repair = "If it is a gap, list it in na_values=; if the column is text, say so with dtypes="
            warn(
                str(
                    self._error(
                        np.argmin(fits), f"is mostly numbers, but was kept as text because of {{}}. {repair}"
                    )
                )
            )
        return self._text()

    def _error(self, row: Any, text: str) -> FormatError:
        cell = repr(self.cells[int(row)].as_py()[:60]) if len(self.cells) else ""
        return FormatError(f"{self.place(int(row))}: column {self.name!r} {text.replace('{}', cell)}.")

    def _text(self) -> Any:
        if self.pc.all(self.pc.string_is_ascii(self.cells)).as_py() is not False:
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
        digits = pc.ascii_ltrim(texts, "-")
        if pc.all(pc.ascii_is_decimal(digits)).as_py():
            has_zeros = pc.and_(pc.starts_with(digits, "0"), pc.greater(pc.binary_length(digits), 1))
            if keep_codes and pc.any(has_zeros).as_py():
                return None
            numbers = self._integers(texts)
            if keep_codes and (
                numbers is None or (numbers.null_count and pc.max(pc.abs(numbers)).as_py() > 2**53)
            ):
                return None
        else:
            numbers = None
        numbers = texts.cast(pa.float64()) if numbers is None else numbers
        # A gap marked -200 may also be written -200.0.
        if markers := [float(value) for value in self.na_values if re.fullmatch(r"-?\d+\.?\d*", str(value))]:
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
        pa, first = self.pa, self.values.drop_null()[:1].to_pylist()
        if self.date_format and _parse_dates(first, self.date_format):
            formats = [self.date_format]
        elif first and re.match(_DATE, first[0]):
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
        warn(f"{self._error(row, text)} Until then the column is text.")
        return None


def _parse_dates(texts: list[str], form: str) -> list[datetime.datetime] | None:
    # Arrow's own strptime turns 31 February into March.
    try:
        return [datetime.datetime.strptime(text, form) for text in texts]
    except (ValueError, re.error):
        return None
