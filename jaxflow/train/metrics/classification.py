"""Metrics of predicted classes."""

import abc
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, DataError, shown
from jaxflow.train.aliases import Array, Figure, Sum
from jaxflow.train.metrics.labels import ClassMetric, Examples, histogram
from jaxflow.train.metrics.metric import accumulate, weighted_sum
from jaxflow.train.scoring.sums import namespace, ratio


@dataclass(frozen=True)
class _HitRate(ClassMetric):
    @abc.abstractmethod
    def _hits(self, examples: Examples) -> jax.Array: ...

    def _shape(self) -> tuple[int, ...]:
        return (2,)

    def _count(self, total: Sum, examples: Examples) -> jax.Array:
        # With the NaN among the hits, the sum of the weights is often a constant, and needs no kernel.
        hits = jnp.where(examples.broken, np.float32(np.nan), self._hits(examples))
        return accumulate(total, weighted_sum, hits, examples.given_weight)

    def _figure(self, counts: Array) -> Figure:
        return ratio(*counts)


@dataclass(frozen=True, kw_only=True)
class Accuracy(_HitRate):
    """The share of examples whose highest score is at their label, which is an integer or one-hot.

    With one score an example (outputs `[B]` or `[B, 1]`), its sign decides. With a `threshold`,
    every output is its own yes or no: use 0.5 for probabilities, and 0.0 for multi-label logits.
    """

    threshold: float | None = None

    def _hits(self, examples: Examples) -> jax.Array:
        return examples.predicted(self.threshold) == examples.labels


@dataclass(frozen=True, kw_only=True)
class ErrorRate(Accuracy):
    """The share of examples that `Accuracy` counts as wrong."""

    def _hits(self, examples: Examples) -> jax.Array:
        return ~super()._hits(examples)


@dataclass(frozen=True)
class TopKAccuracy(_HitRate):
    """The share of examples whose label is among the `k` highest scores. Ties go to the lower class."""

    k: int = 5

    def __post_init__(self) -> None:
        integer(self.k, "k", 1)

    def _hits(self, examples: Examples) -> jax.Array:
        if examples.binary:
            raise DataError("TopKAccuracy needs a score for each class, and got one score. Use Accuracy.")
        scores, labels = examples.scores, examples.labels[..., None]
        own = jnp.take_along_axis(scores, labels, -1, mode="promise_in_bounds")
        classes = jax.lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)
        return jnp.where(classes < labels, scores >= own, scores > own).sum(-1) < self.k


def _check_classes(metric: "ConfusionMatrix | _PerClass", examples: Examples) -> None:
    if examples.classes != metric.num_classes:
        name = type(metric).__name__
        raise DataError(
            f"{name} counts {metric.num_classes} classes, but the outputs score {examples.classes}.\n"
            f"    write:  {name}(num_classes={examples.classes})"
        )


@dataclass(frozen=True)
class ConfusionMatrix(ClassMetric):
    """A matrix whose entry `[i, j]` is the weight of the examples of class `i` predicted as `j`."""

    num_classes: int
    threshold: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        integer(self.num_classes, "num_classes", 2)

    def _shape(self) -> tuple[int, ...]:
        return (self.num_classes, self.num_classes)

    def _count(self, total: Sum, examples: Examples) -> jax.Array:
        _check_classes(self, examples)
        cells = examples.labels * self.num_classes + examples.predicted(self.threshold)
        return accumulate(total, self._histogram, cells, examples.weight)

    def _figure(self, counts: Array) -> Figure:
        return counts


@dataclass(frozen=True, kw_only=True)
class _PerClass(ClassMetric):
    num_classes: int = 2
    average: str | None = "auto"
    threshold: float | None = None

    def __post_init__(self) -> None:
        integer(self.num_classes, "num_classes", 2)
        if self.average not in ("auto", "macro", "micro", "weighted", None):
            raise ArgumentError(
                f'average must be "auto", "macro", "micro", "weighted" or None, not {shown(self.average)}.'
            )

    @abc.abstractmethod
    def _divisor(self, hits: Array, predicted: Array, actual: Array) -> Array: ...

    def _shape(self) -> tuple[int, ...]:
        return (3, self.num_classes)

    def _count(self, total: Sum, examples: Examples) -> jax.Array:
        _check_classes(self, examples)

        def count(predicted: jax.Array, labels: jax.Array, weight: jax.Array) -> jax.Array:
            rows = [(labels, weight * (predicted == labels)), (predicted, weight), (labels, weight)]
            return jnp.stack([histogram(self.num_classes, *row) for row in rows])

        return accumulate(total, count, examples.predicted(self.threshold), examples.labels, examples.weight)

    def _figure(self, counts: Array) -> Figure:
        hits, predicted, actual = counts
        divisor = self._divisor(hits, predicted, actual)
        if self.average == "micro":
            return ratio(hits.sum(), divisor.sum())
        xp = namespace(counts)
        scores = xp.where(actual.sum() == 0, xp.nan, ratio(hits, divisor, empty=0))
        if self.average is None:
            return scores
        if self.average == "auto" and self.num_classes == 2:
            return scores[1]
        shares = actual if self.average == "weighted" else xp.sign(predicted + actual)
        return ratio((scores * shares).sum(), shares.sum())


@dataclass(frozen=True, kw_only=True)
class Precision(_PerClass):
    """The share of a class's predictions that are right; 0 for a class that is never predicted.

    `average="auto"` gives that of class 1 when there are two classes, and "macro" otherwise. "macro"
    is the mean over the classes that occur or are predicted, "weighted" weighs them by their examples,
    "micro" pools their counts, and `None` gives one figure a class. `threshold` is as in `Accuracy`.
    """

    def _divisor(self, hits: Array, predicted: Array, actual: Array) -> Array:
        return predicted


@dataclass(frozen=True, kw_only=True)
class Recall(_PerClass):
    """The share of a class's examples that are found. It takes the arguments of `Precision`."""

    def _divisor(self, hits: Array, predicted: Array, actual: Array) -> Array:
        return actual


@dataclass(frozen=True, kw_only=True)
class F1Score(_PerClass):
    """The harmonic mean of a class's precision and recall. It takes the arguments of `Precision`."""

    def _divisor(self, hits: Array, predicted: Array, actual: Array) -> Array:
        return (predicted + actual) / 2


@dataclass(frozen=True)
class MeanIoU(_PerClass):
    """Mean intersection over union, for segmentation. It is scikit-learn's Jaccard score.

    A class's score is the number of pixels both labelled and predicted as it, over the number that are either.
    The mean is over the classes that occur or are predicted. Outputs have a last axis of classes.
    Pixels labelled `ignore`, such as 255, do not count; if that is a class, it is left out of the mean too.
    `average` and `threshold` are as in `Precision`.

    Examples:
        >>> metric, scores = jf.metrics.MeanIoU(2, ignore=255), jnp.eye(2)[jnp.array([0, 0, 1, 1])]
        >>> float(metric.result(metric.update(metric.init(), scores, jnp.array([0, 1, 1, 255]))))
        0.5
    """

    num_classes: int = field()
    ignore: int | None = None
    average: str | None = field(default="macro", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ignore is not None:
            integer(self.ignore, "ignore")

    def _divisor(self, hits: Array, predicted: Array, actual: Array) -> Array:
        return predicted + actual - hits

    def _figure(self, counts: Array) -> Figure:
        is_ignored, xp = np.arange(self.num_classes) == self.ignore, namespace(counts)
        figure = super()._figure(counts * ~is_ignored[None])
        return xp.where(is_ignored, xp.nan, figure) if self.average is None else figure
