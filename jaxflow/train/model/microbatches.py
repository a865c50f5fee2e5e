"""The scores and the gradient of a whole batch, found one part at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxflow.core.device import is_traced
from jaxflow.train.aliases import Array, Batch, Metrics, Params, PyTree, State
from jaxflow.train.model.gradient import Gradient, differentiate, overwritten_leaves, with_leaves
from jaxflow.train.model.model import Model
from jaxflow.train.model.parts import Visited, over_parts
from jaxflow.train.model.scorer import Scored
from jaxflow.train.scoring.gaps import hides_nan
from jaxflow.train.scoring.totals import NO_LABEL, Measured, Scores, Share, total_loss, worst_label

# score(model, batch, key)
Score = Callable[[Model, Batch, jax.Array], Scored]


class _Carry(NamedTuple):
    """What passes from part to part."""

    state: State  # the model's
    measured: dict[str, State]  # the states of the metrics that can merge
    bad_label: Array


class _Amounts(NamedTuple):
    """What is added up over the parts."""

    losses: dict[str, Share]
    logs: dict[str, Share]
    hidden_nans: Array
    gradients: Params


@dataclass(frozen=True)
class Microbatches:
    """Takes each batch in `count` parts."""

    count: int
    metrics: Metrics

    def scored(self, score: Score, model: Model, batch: Batch, key: jax.Array, training: bool) -> Scored:
        """What `score` finds in the whole batch. In `training`, each part gets the state that the last one left."""

        def visit(carry: _Carry, number: Array, part: Batch) -> PyTree:
            scored = score(model.replace(state=carry.state), part, jax.random.fold_in(key, number))
            return self._noted(carry, scored if training else scored._replace(model=model), None)

        # A line search differentiates this, and must not keep every part's activations either.
        visit = jax.checkpoint(visit, prevent_cse=False) if training and is_traced(model) else visit
        return self._joined(model, over_parts(visit, self._first(model), batch, self.count))

    def gradient(self, score: Score, model: Model, batch: Batch, key: jax.Array) -> Gradient:
        """The gradient of the whole batch's loss, by the chain rule through the sums over its parts."""

        def losses_at(params: Params) -> dict[str, Share]:
            return self.scored(score, model._with_trained(params), batch, key, training=True).scores.losses

        # The slope for a loss's sum is 1 over the batch's weight. That for its weight is used only if parameters
        # set the weights. So this pass is compiled down to adding up weights, unless they need the model.
        slopes = jax.grad(total_loss)(losses_at(model._trained))

        marked = overwritten_leaves(model)

        def visit(carry: tuple[_Carry, list[Array]], number: Array, part: Batch) -> PyTree:
            def loss(model: Model) -> tuple[Array, Scored]:
                scored = score(model, part, jax.random.fold_in(key, number))
                return optax.tree.vdot(slopes, scored.scores.losses), scored

            before, overwritten = carry[0], dict(zip(marked, carry[1], strict=True))
            found = differentiate(loss, with_leaves(model.replace(state=before.state), overwritten))
            after, amounts, kept = self._noted(before, found.scored, _unless_empty(found))
            return (after, list(found.overwritten.values())), amounts, kept

        visited = over_parts(visit, (self._first(model), list(marked.values())), batch, self.count)
        last, overwritten = visited.carry
        scored = self._joined(model, visited._replace(carry=last))
        value, gradients = total_loss(scored.scores.losses), visited.total.gradients
        return Gradient(
            value,
            scored,
            optax.tree.cast_like(gradients, model._trained),
            dict(zip(marked, overwritten, strict=True)),
            lambda params: total_loss(losses_at(params)),
        )

    def _first(self, model: Model) -> _Carry:
        states = {name: metric.init() for name, metric in self.metrics.items() if hasattr(metric, "merge")}
        return _Carry(model.state, states, np.array([NO_LABEL, 0], np.int32))

    def _noted(self, before: _Carry, scored: Scored, gradients: Params) -> tuple[_Carry, _Amounts, PyTree]:
        """One part's results. Its outputs are kept only for a metric that cannot merge."""
        scores, inputs = scored.scores, scored.scores.metric_inputs
        measured = {
            name: self.metrics[name].update(state, *inputs[name]) for name, state in before.measured.items()
        }
        return (
            _Carry(scored.model.state, measured, worst_label([before.bad_label, scores.bad_label])),
            _Amounts(scores.losses, scores.logs, hides_nan(scored.weighted), gradients),
            {name: each for name, each in inputs.items() if name not in measured},
        )

    def _joined(self, model: Model, visited: Visited) -> Scored:
        (state, measured, bad_label), (losses, logs, hidden_nans, _), kept = visited
        inputs = {
            name: Measured(measured[name]) if name in measured else [part[name] for part in kept]
            for name in self.metrics
        }
        hid_nan = None if hidden_nans is None else (hidden_nans > 0) & jnp.isfinite(total_loss(losses))
        return Scored(model.replace(state=state), Scores(losses, logs, inputs, bad_label, hid_nan), [])


def _unless_empty(found: Gradient) -> Params:
    """A part's gradient. If its loss is `Weighted(mean, count)` and the count is 0, that of 0 / 0 is left out."""
    if all(np.ndim(loss.values) for loss in found.scored.weighted):
        return found.params
    counts = jnp.array([share.weight != 0 for share in found.scored.scores.losses.values()]).any()
    return jax.tree.map(lambda leaf: jnp.where(counts, leaf, 0), found.params)
