"""Named streams of vectors, and the columns that hold sparse ones."""

import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.columns import Column, array_fingerprint, object_array
from jaxflow.core.errors import ArgumentError, UsageError, shown
from jaxflow.core.spec import RaggedSpec, Spec
from jaxflow.io.runs import offsets_of, ranges

# A block of rows this narrow costs less dense than as one Python object for each row.
_NARROW = 256


@dataclass(frozen=True)
class Stream:
    """One input of a CTF file: samples of `dim` numbers, written densely or as `index:value`.

    The file calls it `alias`, if given, and elements call it `name`. With `defines_mb_size`, a
    `MinibatchSource` counts the samples of this stream alone.

    Its elements have shape `(samples, dim)` if `sequence` is true and `(dim,)` if it is false.
    By default it is a sequence unless every sequence of the file has exactly one sample of it.

    Examples:
        >>> jf.io.Stream("words", 2000, sparse=True, alias="x").field
        'x'
    """

    name: str
    dim: int
    sparse: bool = False
    alias: str | None = None
    defines_mb_size: bool = False
    _: KW_ONLY
    sequence: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", integer(self.dim, f"The dim of stream {self.name!r}", 1))
        if self.dim >= 2**31:
            raise ArgumentError(f"The dim of stream {self.name!r} must be below 2**31, not {self.dim}.")
        if not isinstance(self.name, str) or not isinstance(self.field, str):
            raise UsageError(
                f"A stream's name and alias must be strings, not {shown(self.name)}, {shown(self.alias)}."
            )
        if not re.fullmatch(r"[^\0- |#][^\0- |]*", self.field):
            raise ArgumentError(
                f"{self.field!r} cannot name a stream in a file, where a name has no spaces or bars and "
                "does not start with #. Give the stream an alias that does."
            )

    @property
    def field(self) -> str:
        """The stream's name in the file."""
        return self.alias or self.name


def checked_streams(streams: Any) -> tuple[Stream, ...]:
    """One stream or several as a tuple, refusing clashes between them."""
    streams = tuple(streams) if isinstance(streams, Iterable) else (streams,)
    if not streams or not all(isinstance(stream, Stream) for stream in streams):
        raise UsageError(
            'streams must list at least one jf.io.Stream, as in [jf.io.Stream("features", 784)], '
            f"not {shown(streams)}."
        )
    for names in ([stream.name for stream in streams], [stream.field for stream in streams]):
        if len(set(names)) < len(names):
            raise ArgumentError(f"Each stream needs a name and an alias of its own, but there are {names}.")
    if len(sizing := [stream.name for stream in streams if stream.defines_mb_size]) > 1:
        raise ArgumentError(f"Only one stream can have defines_mb_size, but {sizing} do.")
    return streams


class SparseArray:
    """Sparse samples, dense under `np.asarray`. Sample `i` has the entries `offsets[i]:offsets[i + 1]`."""

    __slots__ = ("indices", "offsets", "shape", "values")

    def __init__(
        self, indices: np.ndarray, values: np.ndarray, offsets: np.ndarray, shape: tuple[int, ...]
    ) -> None:
        self.indices, self.values, self.offsets, self.shape = indices, values, offsets, shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        dense = np.zeros(self.shape, dtype or self.dtype)
        starts = np.repeat(np.arange(len(self.offsets) - 1) * self.shape[-1], np.diff(self.offsets))
        np.add.at(dense.reshape(-1), starts + self.indices, self.values.astype(dense.dtype, copy=False))
        return dense

    def __repr__(self) -> str:
        return f"SparseArray({len(self.values)} entries, shape {self.shape}, {self.dtype})"


class SparseColumn(Column):
    """Row `i` is the samples `bounds[i]:bounds[i + 1]`, or without `bounds` the sample `i`."""

    def __init__(self, samples: SparseArray, bounds: np.ndarray | None) -> None:
        self.samples, self.bounds = samples, bounds

    @property
    def spec(self) -> Spec:
        dim, dtype = self.samples.shape[1], self.samples.dtype
        return Spec((dim,), dtype) if self.bounds is None else RaggedSpec((None, dim), dtype)

    def __len__(self) -> int:
        return len(self.samples) if self.bounds is None else len(self.bounds) - 1

    def read(self, rows: np.ndarray) -> np.ndarray:
        samples, dim = self.samples, self.samples.shape[1]
        if self.bounds is not None:
            spans = zip(self.bounds[rows].tolist(), self.bounds[rows + 1].tolist(), strict=True)
            return object_array([self._cut(start, stop, (stop - start, dim)) for start, stop in spans])
        if dim > _NARROW:
            return object_array([self._cut(row, row + 1, (dim,)) for row in rows.tolist()])
        counts = samples.offsets[rows + 1] - samples.offsets[rows]
        entries = ranges(samples.offsets[rows], counts)
        block = SparseArray(
            samples.indices[entries], samples.values[entries], offsets_of(counts), (len(rows), dim)
        )
        return np.asarray(block)

    def fingerprint(self) -> str:
        arrays = (self.samples.indices, self.samples.values, self.samples.offsets, self.bounds)
        return f"{self.spec}" + "".join(array_fingerprint(array) for array in arrays if array is not None)

    def _cut(self, start: int, stop: int, shape: tuple[int, ...]) -> SparseArray:
        offsets = self.samples.offsets[start : stop + 1]
        entries = slice(offsets[0], offsets[-1])
        return SparseArray(
            self.samples.indices[entries], self.samples.values[entries], offsets - offsets[0], shape
        )
