"""Shifting and scaling to mean 0 and variance 1."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, DataError, UsageError
from jaxflow.preprocessing.layer import Layer, Seen, read_only
from jaxflow.preprocessing.reading import Piece, blocks


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Normalization(Layer):
    """Scales numbers to mean 0 and variance 1. It takes one element or a batch, in `map` and under `jit` too.

    The result is `(x - mean) / max(sqrt(variance), 1e-7)`. A constant column is only shifted, as in scikit-learn.
    `axis` names the axes that have statistics of their own, and `None` pools everything. Give `mean`
    and `variance`, or `adapt`; either way they can be read back. `invert=True` undoes the scaling.

    Examples:
        >>> jf.preprocessing.Normalization().adapt([[1.0, 0.0], [np.nan, 4.0], [3.0, 8.0]]).mean.tolist()
        [2.0, 4.0]
    """

    axis: int | tuple[int, ...] | None = -1
    mean: Any = None
    variance: Any = None
    invert: bool = False
    _version = 2

    def __post_init__(self) -> None:
        if self.axis is not None:
            axes = tuple(integer(axis, "axis") for axis in np.atleast_1d(self.axis).tolist())
            self._set("axis", axes if np.ndim(self.axis) else axes[0])
        if (self.mean is None) != (self.variance is None):
            raise ArgumentError("Normalization takes both mean and variance, or neither.")
        if self.mean is not None:
            mean, variance = np.asarray(self.mean, np.float64), np.asarray(self.variance, np.float64)
            if mean.ndim and variance.ndim and mean.shape != variance.shape:
                raise ArgumentError(f"mean has shape {mean.shape}, but variance has {variance.shape}.")
            if not (np.isfinite(mean + variance).all() and (variance >= 0).all()):
                raise ArgumentError("mean and variance must be finite, and variance not negative.")
            self._set_moments(*np.broadcast_arrays(mean, variance))

    def __call__(self, x: Any) -> Any:
        """`x` scaled, as float32. NaN stays NaN."""
        self._require_fitted()
        x, xp = self._numbers(x)
        shape, mean = [1] * x.ndim, self.mean
        if mean.size > 1:
            axes = self._seen["axes"].tolist() if self._seen else self._kept_axes(x.ndim)
            if -min(axes, default=0) > x.ndim or tuple(x.shape[axis] for axis in axes) != mean.shape:
                raise DataError(
                    f"Normalization has statistics of shape {mean.shape} for axes {axes}, which do not "
                    f"fit an array of shape {x.shape}."
                )
            for axis in axes:
                shape[axis] = x.shape[axis]
        mean, scale = mean.reshape(shape), self._scale().reshape(shape)
        if xp is not np or x.dtype == np.float32:
            # A constant column must round as its mean does, to come out as 0.
            dtype = np.float64 if x.dtype == np.float64 else np.float32
            x, mean, scale = x.astype(dtype), mean.astype(dtype), scale.astype(dtype)
        return (x * scale + mean if self.invert else (x - mean) / scale).astype(np.float32)

    def merge(self, other: "Normalization") -> Self:
        """The value that adapting to the data of both would give."""
        if not (self._seen and isinstance(other, Normalization) and other._seen):
            raise UsageError("Normalization.merge joins two values that adapt returned.")
        return self._having(_combine(self._seen, other._seen))

    def inverse(self) -> Self:
        """The same statistics, applied the other way: for turning predictions back into units."""
        self._require_fitted()
        flipped = type(self)(**self._settings() | {"invert": not self.invert})
        flipped = flipped._having(self._seen) if self._seen else flipped
        flipped._set("_version", self._version)
        return flipped

    def _scale(self) -> np.ndarray:
        deviation = np.sqrt(self.variance)
        # A spread within float64's rounding is none. Version 1 divided a constant column by the floor.
        rounding = np.minimum(16 * np.finfo(np.float64).eps * np.abs(self.mean), 1e-7)
        return np.where((deviation <= rounding) & (self._version > 1), 1, np.maximum(deviation, 1e-7))

    def _given(self) -> str | None:
        return "mean" if self.mean is not None and not self._seen else None

    def _settings(self) -> dict[str, Any]:
        moments = {k: getattr(self, k).tolist() if self._given() else None for k in ("mean", "variance")}
        return super()._settings() | moments

    def _set_moments(self, mean: Any, variance: Any) -> None:
        self._set("mean", read_only(mean))
        self._set("variance", read_only(variance))

    def _having(self, seen: Seen) -> Self:
        if not seen["count"].all():
            column = np.argwhere(seen["count"] == 0)[0].tolist()
            raise DataError(f"Normalization.adapt: column {column} holds only gaps. Drop it, or fill it.")
        fitted = super()._having(seen)
        fitted._set_moments(seen["mean"], seen["squares"] / seen["count"])
        return fitted

    def _kept_axes(self, rank: int) -> list[int]:
        """Counted from the end, so that they are the same for an element and for a batch."""
        axes = [] if self.axis is None else np.atleast_1d(self.axis).tolist()
        if any(not -rank <= axis < rank for axis in axes):
            raise DataError(f"Normalization(axis={self.axis}) does not fit data with {rank} axes.")
        return sorted({axis % rank - rank for axis in axes})

    def _summarise(self, data: Iterator[Piece], seen: Seen) -> Seen:
        for block, rank in blocks(data):
            block = self._numbers(block)[0].astype(np.float64)
            axes = [] if block.ndim == 1 else self._kept_axes(rank)
            if -block.ndim in axes:
                raise ArgumentError(f"Normalization(axis={self.axis}) keeps the axis of rows. Use axis=-1.")
            if np.isinf(block).any():
                raise DataError("Normalization.adapt met an infinite value. Clip it, or make it NaN.")
            if block.size:
                moments = _moments(block, axes)
                seen = _combine(seen, moments) if seen else moments
        return seen


def _moments(block: np.ndarray, kept: list[int]) -> Seen:
    pooled = tuple(axis for axis in range(-block.ndim, 0) if axis not in kept)
    real = ~np.isnan(block)
    count = real.sum(pooled, keepdims=True)
    # Measured from a real value, a constant column has exactly that mean and no variance.
    pivot = np.nan_to_num(np.fmax.reduce(block, pooled, keepdims=True))
    shifted = np.where(real, block - pivot, 0)
    offset = shifted.sum(pooled, keepdims=True) / np.maximum(count, 1)
    squares = np.square(shifted - offset).sum(pooled, where=real)
    mean = (pivot + offset).squeeze(pooled)
    return {
        "axes": np.array(kept, np.int64),
        "count": count.squeeze(pooled),
        "mean": mean,
        "squares": squares,
    }


def _combine(a: Seen, b: Seen) -> Seen:
    """Chan's rule, which stays accurate when the mean dwarfs the spread."""
    if a["mean"].shape != b["mean"].shape or not np.array_equal(a["axes"], b["axes"]):
        raise DataError(
            f"Normalization cannot join statistics of shapes {a['mean'].shape} and {b['mean'].shape}: the "
            "kept axes must have one size. For batches or sequences of single numbers, give axis=None."
        )
    count, delta = a["count"] + b["count"], b["mean"] - a["mean"]
    share = b["count"] / np.maximum(count, 1)
    squares = a["squares"] + b["squares"] + delta**2 * a["count"] * share
    return {"axes": a["axes"], "count": count, "mean": a["mean"] + delta * share, "squares": squares}
