"""Numbers as the indices of the bins that they fall in."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, shown
from jaxflow.preprocessing.encoding import encode
from jaxflow.preprocessing.layer import Layer, Seen
from jaxflow.preprocessing.reading import Piece, blocks

_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False, repr=False)
class Discretization(Layer):
    """Turns numbers into the indices of bins. It works in `map` and under `jit`.

    Bin `i` holds `bin_boundaries[i - 1] <= x < bin_boundaries[i]`, and the last also holds NaN.

    Give `bin_boundaries`, or give `num_bins` and `adapt`, which pools all columns and finds quantiles
    whose ranks are off by at most `epsilon` of the data. `output_mode` is "int", "one_hot",
    "multi_hot" or "count".

    Examples:
        >>> jf.preprocessing.Discretization(num_bins=4).adapt(np.arange(1, 11)).bin_boundaries
        (2.5, 5.0, 7.5)
    """

    bin_boundaries: Any = None
    _: KW_ONLY
    num_bins: int | None = None
    epsilon: float = 0.01
    output_mode: str = "int"

    def __post_init__(self) -> None:
        self._choice("output_mode", "int", "one_hot", "multi_hot", "count")
        if (self.bin_boundaries is None) == (self.num_bins is None):
            raise ArgumentError("Discretization takes either bin_boundaries, or num_bins to adapt to.")
        if not 0 < self.epsilon < 1:
            raise ArgumentError(f"epsilon must be between 0 and 1, not {self.epsilon}.")
        if self.num_bins is not None:
            self._set("num_bins", integer(self.num_bins, "num_bins", 1))
            return
        edges = np.asarray(self.bin_boundaries, np.float64)
        if edges.ndim != 1 or np.isnan(edges).any() or (edges[1:] < edges[:-1]).any():
            raise ArgumentError(
                f"bin_boundaries must be a list in rising order, not {shown(self.bin_boundaries)}."
            )
        self._set("bin_boundaries", tuple(edges.tolist()))

    def __call__(self, x: Any) -> Any:
        """The int32 bin of each number, or its float32 encoding."""
        self._require_fitted()
        x, xp = self._numbers(x)
        edges = np.array(self.bin_boundaries)
        if x.dtype.kind in "iu":
            # Compared as integers, since float32 cannot tell large ones apart.
            limits = np.iinfo(x.dtype)
            whole = [math.ceil(max(edge, limits.min)) for edge in self.bin_boundaries if edge <= limits.max]
            edges = np.array(whole, x.dtype)
        elif x.dtype != np.float64:
            x, edges = x.astype(np.float32), edges.clip(-_LARGEST, _LARGEST).astype(np.float32)
        bins = xp.asarray(xp.searchsorted(edges, x, side="right"), np.int32)
        return encode(bins, self.output_mode, len(self.bin_boundaries) + 1)

    def _given(self) -> str | None:
        return "bin_boundaries" if self.num_bins is None else None

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | ({} if self._given() else {"bin_boundaries": None})

    def _having(self, seen: Seen) -> Self:
        order = np.argsort(seen["values"], kind="stable")
        ranks = np.cumsum(2.0 ** seen["levels"][order])
        bins = self.num_bins or 1
        edges = np.interp(np.arange(1, bins) * ranks[-1] / bins, ranks, seen["values"][order])
        fitted = super()._having(seen)
        fitted._set("bin_boundaries", tuple(edges.tolist()))
        return fitted

    def _summarise(self, data: Iterator[Piece], seen: Seen) -> Seen:
        for block, _ in blocks(data):
            values = self._numbers(block)[0].astype(np.float64).reshape(-1)
            values = values[~np.isnan(values)].clip(-_LARGEST, _LARGEST)
            if values.size:
                seen = _sketch(seen, values, capacity=math.ceil(64 / self.epsilon))
        return seen


def _sketch(seen: Seen, values: np.ndarray, capacity: int) -> Seen:
    """Munro and Paterson's summary, with `values` added. A value at level `h` stands for `2**h` of them.

    A full level passes every second value up, which moves a rank by at most `2**h`. That happens at
    most `n / (capacity * 2**h)` times, so each level adds at most `n / capacity` to the error.
    """
    old, heights = seen.get("values", values[:0]), seen.get("levels", np.zeros(0, np.uint8))
    levels: list[np.ndarray] = []
    while values.size or len(levels) <= heights.max(initial=0):
        level = np.concatenate([old[heights == len(levels)], values])
        paired = len(level) // 2 * 2 if len(level) > capacity else 0
        values = np.sort(level[:paired])[len(levels) % 2 :: 2]
        levels.append(level[paired:])
    heights = np.repeat(np.arange(len(levels), dtype=np.uint8), [len(level) for level in levels])
    return {"values": np.concatenate(levels), "levels": heights}
