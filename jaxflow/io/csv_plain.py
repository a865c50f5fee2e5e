"""Numbers and dates written as programs write them, which Arrow converts with no pattern matching."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxflow.core.extras import import_extra
from jaxflow.io.csv_cells import USUAL_GAPS, has_empty, text_bytes


@dataclass(frozen=True)
class PlainReader:
    """Converts one column, a piece at a time."""

    na_values: Collection[str]
    #: "float64" or "date32", if the first cells settle that. Arrow can then convert as it parses.
    kind: str | None

    def values(self, cells: Any) -> Any:
        """An array of text as one of numbers or dates, or None if a cell needs a closer look."""
        pa, pc = import_extra("pyarrow", "tables"), import_extra("pyarrow.compute", "tables")
        data, bounds = text_bytes(cells)
        has_letters = data.max(initial=0) > ord("9")
        if len(cells) and (self.na_values or has_letters or _has_gaps(data, bounds)):
            is_gap = pc.is_in(cells, pa.array([*USUAL_GAPS, *self.na_values], cells.type))
            cells = pc.if_else(is_gap, pa.scalar(None, cells.type), cells) if is_gap.true_count else cells
            # A null keeps its bytes, and those of "NA" or "." would pass for a float's.
            data, bounds = text_bytes(cells.drop_null())
            has_letters = data.max(initial=0) > ord("9")
        is_whole = not (has_letters or (data == ord(".")).any())
        if is_whole and not self.kind and len(data) and _has_leading_zeros(data, bounds):
            return None
        try:
            numbers = cells.cast(self.kind or ("int64" if is_whole else "float64"))
        except pa.ArrowInvalid:
            return None
        # A gap in an unusual case, such as "nAn", must not make floats of integers.
        return None if has_letters and not self.kind and pc.any(pc.is_nan(numbers)).as_py() else numbers


class Gathered:
    """A column's numbers or dates, copied into one array as they come, so that the next piece reuses their memory."""

    def __init__(self, expected_pieces: int) -> None:
        self._expected_pieces, self._count = expected_pieces, 0
        self._values = np.empty(0)
        self._validity: list[Any] = []
        self._kind: Any = None

    def add(self, part: Any) -> None:
        if not len(part):
            return
        pa, start, stop = import_extra("pyarrow", "tables"), self._count, self._count + len(part)
        kind = part.type if self._kind in (None, part.type) else pa.float64()
        dtype = {pa.int64(): np.int64, pa.float64(): np.float64, pa.date32(): np.int32}[kind]
        if stop > len(self._values) or kind != self._kind:
            # Room that is never written to takes no memory.
            count = max(2 * stop, len(part) * self._expected_pieces * 5 // 4)
            room: np.ndarray = np.frombuffer(pa.allocate_buffer(count * kind.byte_width), dtype)
            room[:start] = self._values[:start]
            self._values, self._kind = room, kind
        part = part if part.type == kind else part.cast(kind, safe=False)
        self._values[start:stop] = np.frombuffer(part.buffers()[1], dtype)[part.offset :][: len(part)]
        self._validity.append(part.is_valid())
        self._count = stop

    def whole(self) -> Any:
        pa = import_extra("pyarrow", "tables")
        if not self._count:
            return pa.array([], pa.int64())
        buffers = [pa.concat_arrays(self._validity).buffers()[1], pa.py_buffer(self._values[: self._count])]
        return pa.Array.from_buffers(self._kind, self._count, buffers)


def are_exact(parts: Sequence[Any]) -> bool:
    """Whether these arrays make a column of one kind that has a value, and rounds no integer."""
    pa, pc = import_extra("pyarrow", "tables"), import_extra("pyarrow.compute", "tables")
    if not (filled := [part for part in parts if part.null_count < len(part)]):
        return False
    if len({pa.types.is_date(part.type) for part in parts}) > 1:
        return False
    # Gaps make integers floats.
    if any(part.null_count for part in parts) and all(pa.types.is_integer(part.type) for part in parts):
        return all(pc.max(pc.abs(part)).as_py() <= 2**53 for part in filled)
    return True


def joined(parts: Sequence[Any]) -> Any:
    pa = import_extra("pyarrow", "tables")
    kind = parts[0].type if all(part.type == parts[0].type for part in parts) else pa.float64()
    return parts[0] if len(parts) == 1 else pa.concat_arrays([part.cast(kind, safe=False) for part in parts])


def _has_gaps(data: np.ndarray, bounds: np.ndarray) -> bool:
    """Whether a cell is empty, or does not end in a digit."""
    return has_empty(bounds) or bool(data.min() < ord("0") and data.take(bounds[1:] - 1).min() < ord("0"))


def _has_leading_zeros(data: np.ndarray, bounds: np.ndarray) -> bool:
    rows = np.flatnonzero(data.take(bounds[:-1], mode="clip") == ord("0"))
    return bool((bounds[rows + 1] - bounds[rows] > 1).any())
