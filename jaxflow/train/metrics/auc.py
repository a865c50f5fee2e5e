"""The area under the ROC curve, from histograms of the scores."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxflow.core.arguments import integer
from jaxflow.core.errors import DataError
from jaxflow.train.aliases import Array, Figure, Sum
from jaxflow.train.metrics.labels import ClassMetric, Counts, Examples
from jaxflow.train.metrics.metric import accumulate
from jaxflow.train.scoring import sums
from jaxflow.train.scoring.sums import ratio


@dataclass(frozen=True, kw_only=True)
class AUC(ClassMetric):
    """The area under the ROC curve, for two classes. The outputs have one score for each example, or two.

    Logits `z` fall into `num_bins` bins of equal width in `z / (1 + |z|)`, and a pair within one bin
    counts as a tie. So the error is at most half the share of such pairs, which `error_bound` gives.
    `from_logits=False` takes probabilities. The result is NaN until both classes have been seen.
    """

    num_bins: int = 2048
    from_logits: bool = True

    def __post_init__(self) -> None:
        integer(self.num_bins, "num_bins", 2)

    def error_bound(self, state: Counts) -> Figure:
        """The most by which `result(state)` can differ from the exact area."""
        negative, positive = self._counts(state)
        return ratio((negative * positive).sum() / 2, negative.sum() * positive.sum())

    def _shape(self) -> tuple[int, ...]:
        return (2, self.num_bins)

    def _count(self, total: Sum, examples: Examples) -> jax.Array:
        if examples.classes != 2:
            raise DataError(
                f"AUC is for two classes, but the outputs score {examples.classes}. Give it the score of "
                "one class, and targets that say whether each example is of that class."
            )
        z = examples.scores.astype(sums.dtype())
        if self.from_logits:
            z = z if examples.binary else z[..., 1] - z[..., 0]
        else:
            z = jax.scipy.special.logit(z if examples.binary else z[..., 1])
        # A logit given as a probability is NaN by now, and must not pass as a score.
        weight = jnp.where(jnp.isnan(z) & (examples.weight != 0), jnp.nan, examples.weight)
        squashed = jnp.nan_to_num(jnp.sign(z) * (1 - 1 / (1 + jnp.abs(z))))
        bins = jnp.minimum(((squashed + 1) * (self.num_bins / 2)).astype(jnp.int32), self.num_bins - 1)
        return accumulate(total, self._histogram, examples.labels * self.num_bins + bins, weight)

    def _figure(self, counts: Array) -> Figure:
        negative, positive = counts
        return ratio((positive * (negative.cumsum() - negative / 2)).sum(), negative.sum() * positive.sum())
