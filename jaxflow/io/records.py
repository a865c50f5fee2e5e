"""Undecoded records that share one run of bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxflow.io.runs import offsets_of

Bytes = bytes | memoryview


@dataclass(frozen=True, eq=False)
class Records:
    """Record `i` is `data[starts[i]:stops[i]]`, so choosing records copies no bytes and makes no Python object."""

    data: Bytes
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, contents: Sequence[Bytes]) -> "Records":
        offsets = offsets_of(np.fromiter(map(len, contents), np.int64, len(contents)))
        return cls(b"".join(contents), offsets[:-1], offsets[1:])

    @classmethod
    def joined(cls, parts: Sequence["Records"]) -> "Records":
        if len(parts) == 1:
            return parts[0]
        whole = cls.of([part.data for part in parts])
        shifts = whole.starts.repeat([len(part) for part in parts])
        starts, stops = zip(*((part.starts, part.stops) for part in parts), strict=True)
        return cls(whole.data, np.concatenate(starts) + shifts, np.concatenate(stops) + shifts)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, places: np.ndarray | slice) -> "Records":
        return Records(self.data, self.starts[places], self.stops[places])

    @property
    def nbytes(self) -> int:
        return len(self.data) + 16 * len(self)

    def contents(self) -> list[bytes]:
        data = bytes(self.data)
        return [data[a:b] for a, b in zip(self.starts.tolist(), self.stops.tolist(), strict=True)]
