"""Learning how long sequences are without reading them, so that padding and packing can be planned."""

from collections.abc import Callable

import numpy as np

from jaxflow.core.aliases import Address
from jaxflow.core.columns import ArrayColumn
from jaxflow.core.ragged import Ragged
from jaxflow.core.sequences import Offsets, lengths_of

Measure = Callable[[Address], np.ndarray]  # the length at each of some host addresses


def measure_of(holder: object, leaf: int) -> Measure | None:
    """How to measure one leaf of the elements of a stage or a column. One that can tell has a method `measure`."""
    if isinstance(holder, Ragged):
        return lambda rows: (holder.offsets[rows + 1] - holder.offsets[rows]).astype(np.int64)
    if isinstance(holder, ArrayColumn) and holder.spec.shape[:1] == (None,):  # as of a cache in memory
        return lambda rows: lengths_of(holder.read(rows))
    return getattr(holder, "measure", lambda _: None)(leaf)


def offsets_of(column: object) -> Offsets | None:
    """The offsets of a column of sequences. One that keeps them has a method `stored_offsets`."""
    if isinstance(column, Ragged):
        return Offsets.of(column.offsets)
    return getattr(column, "stored_offsets", lambda: None)()
