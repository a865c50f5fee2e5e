"""From a model and a batch to its scores, by a loss or by an objective."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.errors import ArgumentError, DataError, UsageError
from jaxflow.train.aliases import Array, Batch, Logs, Metrics, PyTree, Weight
from jaxflow.train.axes import on_either_axes
from jaxflow.train.model.model import Model
from jaxflow.train.scoring.losses import loss_term, shapes_text
from jaxflow.train.scoring.totals import Scores, log_shares, share, weighted, worst_label
from jaxflow.train.scoring.weights import RowGuesses, Weighted, product, unmasked
from jaxflow.train.trees import parts_of

Objective = Callable[..., tuple[Array, Model, Logs]]


class Scored(NamedTuple):
    """What scoring a batch gives."""

    model: Model
    scores: Scores
    weighted: list[Weighted]  # the losses that have weights


@dataclass(frozen=True)
class Scorer:
    """A `Trainer`'s loss or objective with its metrics, in one mode."""

    loss: PyTree  # a function, or a dict or tuple of them
    objective: Objective | None
    metrics: Metrics
    check_labels: bool
    training: bool
    guesses: RowGuesses = field(default_factory=RowGuesses)

    def __call__(
        self, model: Model, batch: Batch, key: jax.Array, step: Array, classes: Array = None
    ) -> Scored:
        """`classes` is the table of class weights, or None."""
        if self.objective is None:
            return self._by_loss(model, batch, key, classes)
        return self._by_objective(self.objective, model, batch, key, step)

    def _by_loss(self, model: Model, batch: Batch, key: jax.Array, classes: Array) -> Scored:
        """Score a batch `(x, y)` or `(x, y, weight)`."""
        data, mask = unmasked(batch)
        if not isinstance(data, tuple) or len(data) not in (2, 3):
            raise DataError(
                f"A Trainer with a loss takes batches (x, y) or (x, y, weight), not {shapes_text(data)}. Rearrange "
                "them with map(), or give the Trainer an objective=, which takes any batch."
            )
        if any(np.ndim(leaf) == 0 for leaf in jax.tree.leaves(data[1])):
            raise DataError(
                f"{shapes_text(data)} is one example, not a batch. Add batch(n), or give batch_size=."
            )
        x, targets, weight = (*data, None)[:3]
        outputs, updated = model.apply(x, key=key, training=self.training)
        _check_padding(model, updated, mask)
        score = functools.partial(loss_term, self.check_labels, self.guesses)
        if callable(self.loss):
            weight = product(weight, mask)
            terms = {"": score(self.loss, outputs, targets, weight, classes)}
        elif classes is not None:
            raise ArgumentError(
                "class_weight is for a single loss. Put a weight for each output in the batches."
            )
        else:
            several, terms, weights = isinstance(weight, Mapping | tuple), {}, {}
            for name, loss in parts_of(self.loss).items():
                weights[name] = product(_pick(weight, name, "weights") if several else weight, mask)
                pair = _pick(outputs, name, "outputs"), _pick(targets, name, "targets")
                terms[str(name)] = score(loss, *pair, weights[name], None)
            weight = weights if several else product(weight, mask)
        losses = {name: term.share for name, term in terms.items()}
        bad_label = worst_label(term.bad_label for term in terms.values())
        scores = Scores(losses, {}, dict.fromkeys(self.metrics, (outputs, targets, weight)), bad_label)
        return Scored(updated, scores, [term.part for term in terms.values() if term.part.weight is not None])

    def _by_objective(
        self, objective: Objective, model: Model, batch: Batch, key: jax.Array, step: Array
    ) -> Scored:
        """Score any batch. The objective logs `(outputs, targets)` under the name of each metric."""
        data, mask = unmasked(batch)

        def call(held: PyTree, data: Batch) -> PyTree:
            model, key, step = held
            return objective(model, data, key=key, step=step, training=self.training)

        result = on_either_axes(call, (model, key, step), data)
        if not isinstance(result, tuple) or len(result) != 3 or not isinstance(result[1], Model):
            raise UsageError(
                "An objective must return (loss, model, logs).\n    write:  return loss, model, {}"
            )
        loss, updated, logs = result
        _check_padding(model, updated, mask)
        inputs = {}
        for name in self.metrics:
            given = logs.get(name) if isinstance(logs, Mapping) else None
            if not isinstance(given, tuple) or len(given) not in (2, 3):
                raise UsageError(
                    f"The objective must log what the metric {name!r} is to compare.\n"
                    f"    write:  return loss, model, {{{name!r}: (outputs, targets)}}"
                )
            inputs[name] = (*given[:2], product((*given, None)[2], mask))
        if inputs:
            logs = {name: value for name, value in logs.items() if name not in inputs}
        shares = log_shares(logs, batch, self.guesses, "an objective")
        if "loss" in shares:
            raise UsageError('An objective\'s loss is logged as "loss" already. Give that log another name.')
        what = "The objective's loss"
        part = weighted(loss, mask, what)
        scores = Scores({"": share(part, data, self.guesses, what)}, shares, inputs)
        return Scored(updated, scores, [] if part.weight is None else [part])


def _check_padding(before: Model, after: Model, mask: Weight) -> None:
    pairs = zip(jax.tree.leaves(before.state), jax.tree.leaves(after.state), strict=False)
    if mask is not None and any(a is not b and jnp.issubdtype(b.dtype, jnp.floating) for a, b in pairs):
        raise UsageError(
            "This model keeps statistics of its batches, and the padded rows of a Masked batch would count "
            "in them. Train without pad_remainder=True: fit takes a short last batch as it is."
        )


def _pick(tree: PyTree, name: str | int, what: str) -> PyTree:
    if name not in parts_of(tree):
        raise DataError(f"There is a loss for output {name!r}, but the {what} are {shapes_text(tree)}.")
    return tree[name]
