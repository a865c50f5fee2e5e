"""From a model and a batch to a loss: weights, masks, labels and the shapes that must agree."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, DataError, Error, UsageError
from jaxflow.core.padding import Masked, Padded
from jaxflow.train.model.model import Model
from jaxflow.train.scoring import sums
from jaxflow.train.scoring.totals import NO_LABEL, Scores, Share, log_shares, share, weighted, worse_label
from jaxflow.train.scoring.weights import RowGuesses, Weighted, align, count_rows, product

Loss = Callable[[Any, Any], Any]
Objective = Callable[..., tuple[Any, Model, Any]]
_BINARY_LOSSES = (optax.losses.sigmoid_binary_cross_entropy, optax.losses.sigmoid_focal_loss)


class Scored(NamedTuple):
    """What scoring a batch gives."""

    model: Model
    scores: Scores
    weighted: list[Weighted]  # the losses that have weights


@dataclass(frozen=True)
class Scorer:
    """A `Trainer`'s loss or objective with its metrics, in one mode."""

    loss: Any
    objective: Objective | None
    metrics: Mapping[str, Any]
    check_labels: bool
    training: bool
    guesses: RowGuesses = field(default_factory=RowGuesses)

    def __call__(self, model: Model, batch: Any, key: jax.Array, step: Any, classes: Any = None) -> Scored:
        """`classes` is the table of class weights, or None."""
        if self.objective is None:
            return self._by_loss(model, batch, key, classes)
        return self._by_objective(self.objective, model, batch, key, step)

    def _by_loss(self, model: Model, batch: Any, key: jax.Array, classes: Any) -> Scored:
        """Score a batch `(x, y)` or `(x, y, weight)`."""
        data, mask = (batch.data, batch.mask) if isinstance(batch, Masked) else (batch, None)
        if not isinstance(data, tuple) or len(data) not in (2, 3):
            raise DataError(
                f"A Trainer with a loss takes batches (x, y) or (x, y, weight), not {_shapes(data)}. Rearrange "
                "them with map(), or give the Trainer an objective=, which takes any batch."
            )
        if any(np.ndim(leaf) == 0 for leaf in jax.tree.leaves(data[1])):
            raise DataError(
                f"{_shapes(data)} is one example, not a batch. Add batch(n), or give batch_size=."
            )
        x, targets, weight = (*data, None)[:3]
        outputs, updated = model.apply(x, key=key, training=self.training)
        _check_padding(model, updated, mask)
        loss = self.loss
        if callable(loss):
            weight = product(weight, mask)
            terms = {"": self._term(loss, outputs, targets, weight, classes)}
        elif classes is not None:
            raise ArgumentError(
                "class_weight is for a single loss. Put a weight for each output in the batches."
            )
        else:
            names = list(loss) if isinstance(loss, Mapping) else range(len(loss))
            several = isinstance(weight, Mapping | tuple)
            weights = {n: product(_pick(weight, n, "weights") if several else weight, mask) for n in names}
            terms = {
                str(n): self._term(
                    loss[n], _pick(outputs, n, "outputs"), _pick(targets, n, "targets"), weights[n], None
                )
                for n in names
            }
            weight = weights if several else product(weight, mask)
        bad_label = functools.reduce(worse_label, (term.bad_label for term in terms.values()), None)
        losses = {name: term.share for name, term in terms.items()}
        scores = Scores(losses, {}, dict.fromkeys(self.metrics, (outputs, targets, weight)), bad_label)
        return Scored(updated, scores, [term.part for term in terms.values() if term.part.weight is not None])

    def _by_objective(
        self, objective: Objective, model: Model, batch: Any, key: jax.Array, step: Any
    ) -> Scored:
        """Score any batch. The objective logs `(outputs, targets)` under the name of each metric."""
        data, mask = (batch.data, batch.mask) if isinstance(batch, Masked) else (batch, None)
        result = objective(model, data, key=key, step=step, training=self.training)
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

    def _term(self, loss: Loss, outputs: Any, targets: Any, weight: Any, classes: Any) -> "_Term":
        if isinstance(targets, Padded):
            targets, weight = targets.data, product(weight, targets.mask)
            outputs = outputs.data if isinstance(outputs, Padded) else outputs
        if isinstance(weight, Mapping | tuple):
            raise DataError(
                "A weight for each output needs a loss for each: give loss= a dict or tuple of them."
            )
        bad_label = _bad_label(loss, outputs, targets, weight) if self.check_labels else None
        aligned = targets
        if _is_array(outputs) and _is_array(targets):
            if (
                weight is not None
                and jnp.issubdtype(targets.dtype, jnp.inexact)
                and weight.ndim <= targets.ndim
            ):
                # A gap in an entry that does not count would still make the gradient NaN.
                skipped = align(weight, targets.shape, "the targets") == 0
                aligned = jnp.where(skipped & ~jnp.isfinite(targets), 0, targets)
            aligned = _match_last_axis(loss, outputs, aligned)
        part = _call(loss, outputs, aligned)
        values = jnp.asarray(part.values)
        _check_broadcast(loss, outputs, aligned, values.shape, count_rows(targets))
        if part.weight is not None and bad_label is not None:
            bad_label = _bad_label(loss, outputs, targets, product(part.weight, weight))
        if classes is not None:
            weight = product(weight, _class_weights(classes, outputs, targets, values))
        part = weighted(part, weight, "The loss")
        return _Term(part, share(part, targets, self.guesses, "The loss"), bad_label)


class _Term(NamedTuple):
    """One loss: its values, their sum, and its worst label."""

    part: Weighted
    share: Share
    bad_label: Any


def class_weight_table(class_weight: Any) -> np.ndarray | None:
    """`{label: weight}` as an array, with 1 for the labels that it leaves out."""
    if class_weight is None:
        return None
    if not isinstance(class_weight, Mapping) or not class_weight:
        raise UsageError(f"class_weight must be a dict such as {{0: 1.0, 1: 5.0}}, not {class_weight!r}.")
    labels = [integer(label, "A label in class_weight", 0) for label in class_weight]
    table = np.ones(max(labels) + 1, sums.dtype())
    table[labels] = list(class_weight.values())
    if not (np.isfinite(table) & (table >= 0)).all():
        raise ArgumentError(f"The weights in class_weight must be finite and not negative: {class_weight}.")
    return table


def _call(loss: Loss, outputs: Any, targets: Any) -> Weighted:
    try:
        values = loss(outputs, targets)
    except (ValueError, TypeError, AssertionError) as error:
        if isinstance(error, Error | jax.errors.JAXTypeError):
            raise
        raise DataError(
            f"The loss cannot compare outputs {_shapes(outputs)} with targets {_shapes(targets)}: {error}"
        ) from error
    if not (_is_array(values) or isinstance(values, Weighted)):
        raise UsageError(
            f"A loss must return one array, not {type(values).__name__}. For several outputs, give loss= a "
            "dict or tuple with a function for each. For values with weights, return jf.Weighted(values, weight)."
        )
    return weighted(values, None, "The loss")


def _match_last_axis(loss: Loss, outputs: Any, targets: Any) -> Any:
    """`targets` with a last axis of size 1 added or removed, if the loss would broadcast or fail without."""
    if outputs.shape == (*targets.shape, 1):
        other = targets[..., None]
    elif (
        targets.ndim > 1
        and targets.shape[-1] == 1
        and targets.shape[:-1] in (outputs.shape, outputs.shape[:-1])
    ):
        if targets.shape == outputs.shape:
            return targets
        other = targets[..., 0]
    else:
        return targets
    try:
        with jax.numpy_rank_promotion("raise"):
            jax.eval_shape(lambda *pair: loss(*pair), outputs, targets)
    except (ValueError, TypeError, AssertionError):
        return other
    return targets


def _check_broadcast(loss: Loss, outputs: Any, targets: Any, shape: tuple[int, ...], rows: int) -> None:
    """Refuse a loss with two axes of examples. An axis may match by chance: another batch size tells."""
    if rows < 2 or shape.count(rows) < 2:
        return

    def widen(leaf: Any) -> Any:
        sizes = (rows + 1, *leaf.shape[1:]) if leaf.shape[:1] == (rows,) else leaf.shape
        return jax.ShapeDtypeStruct(sizes, leaf.dtype)

    try:
        result = jax.eval_shape(lambda *pair: loss(*pair), *jax.tree.map(widen, (outputs, targets)))
        wider = jax.tree.leaves(result)[0].shape
    except (ValueError, TypeError, AssertionError):
        wider = ()
    if wider[1:] != shape[1:]:
        raise DataError(
            f"The loss broadcast outputs {_shapes(outputs)} and targets {_shapes(targets)} to {shape}, "
            "comparing each example with the others' targets. Give outputs and targets one shape; a loss "
            "that is meant to pair examples belongs in an objective=."
        )


def _bad_label(loss: Loss, outputs: Any, targets: Any, weight: Any) -> Any:
    """The largest label out of range and the number of classes, or None if the targets are not labels."""
    if isinstance(targets, Mapping | tuple) and type(outputs) is type(targets):
        found = None
        pairs = targets.items() if isinstance(targets, Mapping) else enumerate(targets)
        for name, part in pairs:
            if name in (outputs if isinstance(outputs, Mapping) else range(len(outputs))):
                found = worse_label(found, _bad_label(loss, outputs[name], part, weight))
        return found
    if not (_is_array(outputs) and _is_array(targets) and jnp.issubdtype(targets.dtype, jnp.integer)):
        return None
    if loss in _BINARY_LOSSES:
        classes = 2
    elif outputs.ndim > 1 and targets.shape in (outputs.shape[:-1], (*outputs.shape[:-1], 1)):
        classes = outputs.shape[-1]
        if classes == 1 and loss is not optax.losses.softmax_cross_entropy_with_integer_labels:
            return None
    else:
        return None
    labels = targets.astype(jnp.result_type(targets.dtype, jnp.int32))
    bad = (labels < 0) | (labels >= classes)
    if weight is not None and np.ndim(weight) <= labels.ndim:
        bad &= align(weight, labels.shape, "the labels") != 0
    worst = jnp.where(bad, jnp.clip(labels, NO_LABEL + 1, -NO_LABEL - 1), NO_LABEL).max(initial=NO_LABEL)
    return jnp.stack([worst.astype(jnp.int32), jnp.int32(classes)])


def _class_weights(table: jax.Array, outputs: Any, targets: Any, values: jax.Array) -> jax.Array:
    if not (_is_array(outputs) and _is_array(targets)):
        raise ArgumentError("class_weight is for a single output. Put a weight in the batches instead.")
    classes = max(outputs.shape[-1], 2) if outputs.ndim > 1 else 2
    if len(table) > classes:
        raise ArgumentError(
            f"class_weight names the label {len(table) - 1}, but there are {classes} classes."
        )
    if targets.shape == outputs.shape and outputs.shape[1:][-1:] not in ((), (1,)):
        if values.shape == targets.shape:
            raise ArgumentError(
                "class_weight needs one class an example. Put a weight in the batches instead."
            )
        labels = targets.argmax(-1)
    else:
        labels = targets if jnp.issubdtype(targets.dtype, jnp.integer) else jnp.round(targets.astype(float))
    return table.at[labels.astype(jnp.int32)].get(mode="fill", fill_value=1, wrap_negative_indices=False)


def _check_padding(before: Model, after: Model, mask: Any) -> None:
    pairs = zip(jax.tree.leaves(before.state), jax.tree.leaves(after.state), strict=False)
    if mask is not None and any(a is not b and jnp.issubdtype(b.dtype, jnp.floating) for a, b in pairs):
        raise UsageError(
            "This model keeps statistics of its batches, and the padded rows of a Masked batch would count "
            "in them. Train without pad_remainder=True: fit takes a short last batch as it is."
        )


def _pick(tree: Any, name: Any, what: str) -> Any:
    names = (
        list(tree)
        if isinstance(tree, Mapping)
        else range(len(tree))
        if isinstance(tree, tuple | list)
        else ()
    )
    if name not in names:
        raise DataError(f"There is a loss for output {name!r}, but the {what} are {_shapes(tree)}.")
    return tree[name]


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def _shapes(tree: Any) -> str:
    text = jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(np.shape(leaf))}", tree)
    return str(text).replace("'", "")
