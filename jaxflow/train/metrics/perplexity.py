"""The perplexity of a language model."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.train.aliases import Array, Figure, Sum
from jaxflow.train.metrics.labels import ClassMetric, Examples
from jaxflow.train.metrics.metric import accumulate, weighted_sum
from jaxflow.train.scoring import sums


@dataclass(frozen=True, kw_only=True)
class Perplexity(ClassMetric):
    """e to the power of the mean cross-entropy over all tokens, so it is the same at any batch size.

    Outputs are logits, or probabilities with `from_logits=False`. Give padding and prompts weight 0.

    Examples:
        >>> metric = jf.metrics.Perplexity()
        >>> round(float(metric.result(metric.update(metric.init(), jnp.zeros((2, 5, 8)), jnp.ones((2, 5), int)))), 3)
        8.0
    """

    from_logits: bool = True

    def _shape(self) -> tuple[int, ...]:
        return (2,)

    def _count(self, total: Sum, examples: Examples) -> jax.Array:
        scores = examples.scores.astype(sums.dtype())
        if examples.binary:
            scores = jnp.stack([jnp.zeros_like(scores) if self.from_logits else 1 - scores, scores], -1)
        own = jnp.take_along_axis(scores, examples.labels[..., None], -1, mode="promise_in_bounds")[..., 0]
        surprise = jax.nn.logsumexp(scores, -1) - own if self.from_logits else -jnp.log(own)
        return accumulate(total, weighted_sum, surprise, examples.given_weight)

    def _figure(self, counts: Array) -> Figure:
        with np.errstate(over="ignore"):
            return sums.namespace(counts).exp(sums.ratio(*counts))
