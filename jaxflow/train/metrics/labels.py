"""Reading outputs and targets as classes, and reporting labels that are not classes."""

import abc
import copy
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.errors import DataError
from jaxflow.train.aliases import Array, Figure, Outputs, Sum, Targets, Weight
from jaxflow.train.metrics.metric import Metric
from jaxflow.train.scoring import sums

# A compiled step cannot raise, so the state keeps the largest bad label for `result` to name.
_NO_LABEL = np.finfo(np.float32).min
_UNREADABLE = np.finfo(np.float32).max


class Counts(NamedTuple):
    """The state of a classification metric."""

    total: Sum
    bad_label: Array


class Examples(NamedTuple):
    """A batch as classes. `scores` has a last axis of classes unless `binary`; the others have not."""

    scores: jax.Array
    binary: bool
    labels: jax.Array
    given_weight: jax.Array
    broken: jax.Array  # whether a score is NaN
    bad_label: jax.Array

    @property
    def weight(self) -> jax.Array:
        """NaN where an example that counts has a NaN score, so that the figure is NaN too."""
        return jnp.where(self.broken & (self.given_weight != 0), jnp.nan, self.given_weight)

    @property
    def classes(self) -> int:
        return 2 if self.binary else self.scores.shape[-1]

    def predicted(self, threshold: float | None) -> jax.Array:
        chosen = self.scores > (threshold or 0) if self.binary else self.scores.argmax(-1)
        return chosen.astype(jnp.int32)


@dataclass(frozen=True)
class ClassMetric(Metric):
    """A metric computed from weighted counts of classes."""

    _skips_bad_labels: bool = field(default=False, init=False, repr=False)

    @abc.abstractmethod
    def _shape(self) -> tuple[int, ...]:
        """The shape of the counts."""

    @abc.abstractmethod
    def _count(self, total: Sum, examples: Examples) -> jax.Array:
        """`total` with these examples counted."""

    @abc.abstractmethod
    def _figure(self, counts: Array) -> Figure:
        """The result, from the counts."""

    def _rank(self) -> int:
        return np.ndim(self._figure(np.ones(self._shape())))

    def init(self) -> Counts:
        return Counts(sums.zeros(self._shape()), jax.device_put(_NO_LABEL))

    def update(self, state: Counts, outputs: Outputs, targets: Targets, weight: Weight = None) -> Counts:
        examples = self._examples(*self._arrays(outputs, targets, weight))
        return Counts(self._count(state.total, examples), jnp.maximum(state.bad_label, examples.bad_label))

    def merge(self, a: Counts, b: Counts) -> Counts:
        return Counts(sums.merge(a.total, b.total), jnp.maximum(a.bad_label, b.bad_label))

    def result(self, state: Counts) -> Figure:
        return self._figure(self._counts(state))

    def _histogram(self, cells: jax.Array, weight: jax.Array) -> jax.Array:
        """Counts from the number of each example's cell in them."""
        return histogram(math.prod(self._shape()), cells, weight).reshape(self._shape())

    def _counts(self, state: Counts) -> Array:
        """The counts, which are all NaN if an output was, or if a traced state has a bad label."""
        counts = sums.value(state.total)
        if isinstance(counts, jax.core.Tracer):
            return jnp.where((state.bad_label != _NO_LABEL) | jnp.isnan(counts).any(), jnp.nan, counts)
        name, label = type(self).__name__, float(np.asarray(state.bad_label))
        if label == _UNREADABLE:
            raise DataError(
                f"{name} met a label that is NaN, or a row of one-hot targets that does not sum to 1. If "
                "each output is its own yes or no, give threshold=0.0; to skip rows, give them weight 0."
            )
        if label != _NO_LABEL:
            raise DataError(
                f"{name} met the label {label:.9g}, which is out of range. With n scores an example, labels "
                "are whole numbers from 0 to n - 1; with one score, 0 or 1. To skip rows, give them weight 0, "
                "or give the Trainer check_labels=False."
            )
        return np.where(np.isnan(counts).any(), np.nan, counts)

    def _examples(self, outputs: jax.Array, targets: jax.Array, weight: Weight) -> Examples:
        one_score = outputs.ndim < 2 or outputs.shape[-1] == 1
        binary = one_score or getattr(self, "threshold", None) is not None
        shape = outputs.shape if binary and outputs.shape[1:][-1:] != (1,) else outputs.shape[:-1]
        if targets.shape in (shape, (*shape, 1)):
            given = targets.reshape(shape).astype(jnp.float32)
            labels = (given > 0.5 if binary else targets.reshape(shape)).astype(jnp.int32)
            in_range = given <= 1 if binary else (labels < outputs.shape[-1]) & (labels == given)
            valid = (given >= 0) & in_range
            given = jnp.where(jnp.isfinite(given), given, _UNREADABLE)
        elif targets.shape == outputs.shape:
            labels, given = targets.argmax(-1).astype(jnp.int32), jnp.asarray(_UNREADABLE)
            valid = jnp.abs(targets.sum(-1, dtype=jnp.float32) - 1) < 0.05
        else:
            wanted = f"{shape}" if binary else f"{shape} (labels) or {outputs.shape} (one-hot)"
            raise DataError(
                f"{type(self).__name__}: outputs of shape {outputs.shape} need targets of shape {wanted}, "
                f"not {targets.shape}."
            )
        scores = outputs.reshape(shape) if binary else outputs
        weight = self._spread(weight, shape)
        if (ignore := getattr(self, "ignore", None)) is not None:
            weight = jnp.where((given if given.ndim else labels) == ignore, 0, weight)
        if self._skips_bad_labels and jnp.issubdtype(targets.dtype, jnp.integer):
            weight = jnp.where(valid, weight, 0)
        broken = jnp.isnan(scores) if binary else jnp.isnan(scores).any(-1)
        bad_label = _largest(jnp.where((weight != 0) & ~valid, given, _NO_LABEL))
        return Examples(scores, binary, jnp.where(valid, labels, 0), weight, broken, bad_label)


def _largest(labels: jax.Array) -> jax.Array:
    """The maximum of float32 labels, taken as int32: XLA then has one collective for it and the loss's."""

    def in_order(bits: Array) -> Array:  # negative floats count the other way; this is its own inverse
        return bits ^ ((bits >> 31) & np.int32(2**31 - 1))

    largest = in_order(labels.view(np.int32)).max(initial=in_order(_NO_LABEL.view(np.int32)))
    return in_order(largest).view(np.float32)


def skipping_bad_labels(metric: object) -> object:
    """`metric` over the entries whose labels are classes, for a loss that masks the others itself."""
    if isinstance(metric, ClassMetric):
        metric = copy.copy(metric)
        object.__setattr__(metric, "_skips_bad_labels", True)
    return metric


def histogram(size: int, cells: jax.Array, weight: jax.Array) -> jax.Array:
    """The total weight in each of `size` cells."""
    return jnp.zeros(size, sums.dtype()).at[cells].add(weight, mode="promise_in_bounds")
