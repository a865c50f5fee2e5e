"""Numbers written as programs write them, which Arrow converts with no pattern matching."""

from collections.abc import Collection
from typing import Any

import numpy as np

from jaxflow.core.extras import import_extra
from jaxflow.io.csv_cells import text_bytes


def plain_numbers(cells: Any, gaps: Collection[str], na_values: Collection[str]) -> Any:
    """Chunked text as an int64 or float64 array, or None if a cell needs a closer look."""
    pa, pc = import_extra("pyarrow", "tables"), import_extra("pyarrow.compute", "tables")
    marks, parts, has_codes = pa.array([*gaps, *na_values], pa.large_string()), [], False
    kind = pa.int64()
    for chunk in filter(len, cells.chunks):
        data, bounds = text_bytes(chunk)
        if na_values or data.max(initial=0) > ord("9") or _has_gaps(data, bounds):
            is_gap = pc.is_in(chunk, marks)
            chunk = pc.if_else(is_gap, pa.scalar(None, chunk.type), chunk) if is_gap.true_count else chunk
            data, bounds = text_bytes(chunk)
        if kind == pa.int64() and (data.max(initial=0) > ord("9") or (data == ord(".")).any()):
            kind = pa.float64()
        if kind == pa.int64() and len(data):
            is_zero = data.take(bounds[:-1], mode="clip") == ord("0")
            has_codes = has_codes or bool((is_zero & (np.diff(bounds) > 1)).any())
        try:
            parts.append(chunk.cast(kind))
        except pa.ArrowInvalid:
            return None
    if has_codes or not parts:
        return None
    return pa.concat_arrays([part.cast(kind, safe=False) for part in parts])


def _has_gaps(data: np.ndarray, bounds: np.ndarray) -> bool:
    """Whether a cell is empty, or does not end in a digit."""
    return bool((bounds[1:] == bounds[:-1]).any() or data.take(bounds[1:] - 1).min() < ord("0"))
