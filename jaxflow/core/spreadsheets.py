"""Cells for CSV files that people open in a spreadsheet."""

import re
from typing import TypeVar

Value = TypeVar("Value")

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NEGATIVE_NUMBER = re.compile(r"-([0-9]+\.?[0-9]*|\.[0-9]+)")


def as_cell(value: Value) -> Value | str:
    """`value`, after an apostrophe if it is text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS) and not _NEGATIVE_NUMBER.fullmatch(value):
        return f"'{value}"
    return value
