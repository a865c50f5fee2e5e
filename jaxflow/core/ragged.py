"""A column of sequences of differing lengths."""

import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.columns import Column, array_fingerprint
from jaxflow.core.errors import DataError, OutOfRangeError
from jaxflow.core.sequences import Sequences
from jaxflow.core.spec import RaggedSpec, Spec, spec_of


class Ragged(Column):
    """Sequences of different lengths, such as tokenised texts, stored end to end in one array.

    Sequence `i` is `values[offsets[i]:offsets[i + 1]]`. Both arrays may be memory maps. Give it to
    `Dataset.from_tensor_slices` for a dataset of the sequences.

    Examples:
        >>> [row.tolist() for row in Ragged.from_list([[1, 2], [], [3]])]
        [[1, 2], [], [3]]
    """

    def __init__(self, values: Any, offsets: Any) -> None:
        self.values = np.asarray(values)
        self.offsets = np.asarray(offsets)
        if self.values.dtype.kind in "UST":
            self.values = self.values.astype(object)
        offsets = self.offsets
        if self.values.ndim == 0 or offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not offsets.size:
            raise DataError(
                "Ragged takes an array of values and a 1-D integer array with one offset more than there "
                f"are sequences, not {spec_of(self.values)} and {spec_of(offsets)}."
            )
        if offsets[0] < 0 or offsets[-1] > len(self.values) or (offsets[1:] < offsets[:-1]).any():
            raise DataError(
                f"Ragged's offsets must never decrease, and must lie between 0 and {len(self.values)}, "
                "the number of values."
            )

    @classmethod
    def from_list(cls, arrays: Iterable[Any]) -> "Ragged":
        """Copy a list of sequences into a `Ragged`."""
        if isinstance(arrays, list) and (ids := _joined_ids(arrays)) is not None:
            return cls(ids, np.cumsum([0, *map(len, arrays)], dtype=np.int64))
        rows = [np.asarray(row) for row in arrays]
        # An empty list has dtype float64, which must not spread to the others.
        filled = [row for row in rows if row.size] or rows[:1] or [np.zeros(0, np.int32)]
        for number, row in enumerate(rows):
            if row.ndim == 0 or (row.size and row.shape[1:] != filled[0].shape[1:]):
                raise DataError(
                    f"Ragged.from_list: item {number} has shape {row.shape}. Items must be sequences "
                    "that differ in their first axis alone."
                )
        return cls(np.concatenate(filled), np.cumsum([0, *map(len, rows)], dtype=np.int64))

    @property
    def lengths(self) -> np.ndarray:
        """The length of each sequence."""
        return np.diff(self.offsets)

    @property
    def spec(self) -> Spec:
        return RaggedSpec((None, *self.values.shape[1:]), spec_of(self.values).dtype)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = integer(index, "An index into a Ragged")
        if not -len(self) <= index < len(self):
            raise OutOfRangeError(f"Index {index} is outside a Ragged of {len(self)} sequences.")
        return self.read(np.array([index % len(self)]))[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (
            row
            for at in range(0, len(self), 4096)
            for row in self.read(np.arange(at, min(at + 4096, len(self))))
        )

    def __repr__(self) -> str:
        return f"Ragged({len(self)} sequences of {self.spec})"

    def read(self, rows: np.ndarray) -> Sequences:
        starts, stops = (self.offsets[at].astype(np.int64, copy=False) for at in (rows, rows + 1))
        return Sequences(self.values, starts, stops)

    def fingerprint(self) -> str:
        return array_fingerprint(self.values) + array_fingerprint(self.offsets)


def _joined_ids(rows: list[Any]) -> np.ndarray | None:
    """Lists of token ids end to end, or None for anything else. NumPy takes eight times as long over them."""
    if not all(type(row) is list for row in rows) or type(next(filter(None, rows), [None])[0]) is not int:
        return None
    joined = array.array("Q")  # Only its unsigned types are quick.
    try:
        for row in rows:
            joined.fromlist(row)
    except (TypeError, OverflowError):
        return None
    ids = np.frombuffer(joined, np.int64)
    return ids if ids.min() >= 0 else None
