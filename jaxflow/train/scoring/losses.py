"""One loss on outputs and targets: its weights, its labels and the shapes that must agree."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, DataError, Error, UsageError, shown
from jaxflow.core.padding import Padded
from jaxflow.train.aliases import Array, Outputs, PyTree, Shapes, Targets, Weight
from jaxflow.train.axes import on_either_axes
from jaxflow.train.scoring import sums
from jaxflow.train.scoring.totals import NO_LABEL, Share, share, weighted, worst_label
from jaxflow.train.scoring.weights import RowGuesses, Weighted, align, count_rows, product
from jaxflow.train.trees import parts_of

Loss = Callable[[Outputs, Targets], Array]
_BINARY_LOSSES = (optax.losses.sigmoid_binary_cross_entropy, optax.losses.sigmoid_focal_loss)


class Term(NamedTuple):
    """One loss: its values, their sum, and its worst label."""

    part: Weighted
    share: Share
    bad_label: Array


def loss_term(
    check_labels: bool,
    guesses: RowGuesses,
    loss: Loss,
    outputs: Outputs,
    targets: Targets,
    weight: Weight,
    classes: Array,
) -> Term:
    """One loss on one output. `classes` is the table of class weights, or None."""
    if isinstance(targets, Padded):
        targets, weight = targets.data, product(weight, targets.mask)
        outputs = outputs.data if isinstance(outputs, Padded) else outputs
    if isinstance(weight, Mapping | tuple):
        raise DataError("A weight for each output needs a loss for each: give loss= a dict or tuple of them.")
    bad_label = _bad_label(loss, outputs, targets, weight) if check_labels else None
    aligned = targets
    if _is_array(outputs) and _is_array(targets):
        if weight is not None and jnp.issubdtype(targets.dtype, jnp.inexact) and weight.ndim <= targets.ndim:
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
    return Term(part, share(part, targets, guesses, "The loss"), bad_label)


def class_weight_table(class_weight: object) -> np.ndarray | None:
    """`{label: weight}` as an array, with 1 for the labels that it leaves out."""
    if class_weight is None:
        return None
    if not isinstance(class_weight, Mapping) or not class_weight:
        raise UsageError(
            f"class_weight must be a dict such as {{0: 1.0, 1: 5.0}}, not {shown(class_weight)}."
        )
    labels = [integer(label, "A label in class_weight", 0) for label in class_weight]
    table = np.ones(max(labels) + 1, sums.dtype())
    table[labels] = list(class_weight.values())
    if not (np.isfinite(table) & (table >= 0)).all():
        raise ArgumentError(f"The weights in class_weight must be finite and not negative: {class_weight}.")
    return table


def _apply(loss: Loss, outputs: Outputs, targets: Targets) -> PyTree:
    return on_either_axes(lambda _, pair: loss(*pair), None, (outputs, targets))


def _call(loss: Loss, outputs: Outputs, targets: Targets) -> Weighted:
    try:
        values = _apply(loss, outputs, targets)
    except (ValueError, TypeError, AssertionError) as error:
        if isinstance(error, Error | jax.errors.JAXTypeError):
            raise
        raise DataError(
            f"The loss cannot compare outputs {shapes_text(outputs)} with targets {shapes_text(targets)}: {error}"
        ) from error
    if not (_is_array(values) or isinstance(values, Weighted)):
        raise UsageError(
            f"A loss must return one array, not {type(values).__name__}. For several outputs, give loss= a "
            "dict or tuple with a function for each. For values with weights, return jf.Weighted(values, weight)."
        )
    return weighted(values, None, "The loss")


def _match_last_axis(loss: Loss, outputs: Outputs, targets: Targets) -> Targets:
    """`targets` with a last axis of size 1 added or removed, if the loss would broadcast or fail without."""
    columns = {(*outputs.shape, 1), (*outputs.shape[:-1], 1)} - {outputs.shape}
    if outputs.shape == (*targets.shape, 1):
        other = targets[..., None]
    elif targets.ndim > 1 and targets.shape in columns:
        other = targets[..., 0]
    else:
        return targets
    with jax.numpy_rank_promotion("raise"):
        return other if _try_shapes(loss, outputs, targets) is None else targets


def _try_shapes(loss: Loss, outputs: Shapes, targets: Shapes) -> tuple[int, ...] | None:
    """The shape of the loss, or None if it refuses these shapes."""
    try:
        return np.shape(
            jax.tree.leaves(jax.eval_shape(lambda *pair: _apply(loss, *pair), outputs, targets))[0]
        )
    except (ValueError, TypeError, AssertionError):
        return None


def _check_broadcast(
    loss: Loss, outputs: Outputs, targets: Targets, shape: tuple[int, ...], rows: int
) -> None:
    """Refuse a loss with two axes of examples. An axis may match by chance: another batch size tells."""
    if rows < 2 or shape.count(rows) < 2:
        return

    def widen(leaf: Array) -> Array:
        sizes = (rows + 1, *leaf.shape[1:]) if leaf.shape[:1] == (rows,) else leaf.shape
        return jax.ShapeDtypeStruct(sizes, leaf.dtype)

    wider = _try_shapes(loss, *jax.tree.map(widen, (outputs, targets))) or ()
    if wider[1:] != shape[1:]:
        raise DataError(
            f"The loss broadcast outputs {shapes_text(outputs)} and targets {shapes_text(targets)} to {shape}, "
            "comparing each example with the others' targets. Give outputs and targets one shape; a loss "
            "that is meant to pair examples belongs in an objective=."
        )


def _bad_label(loss: Loss, outputs: Outputs, targets: Targets, weight: Weight) -> Array:
    """The largest label out of range and the number of classes, or None if the targets are not labels."""
    if isinstance(targets, Mapping | tuple) and type(outputs) is type(targets):
        given = parts_of(outputs)
        pairs = ((given[name], part) for name, part in parts_of(targets).items() if name in given)
        return worst_label(_bad_label(loss, *pair, weight) for pair in pairs)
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


def _class_weights(table: jax.Array, outputs: Outputs, targets: Targets, values: jax.Array) -> jax.Array:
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


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def shapes_text(tree: PyTree) -> str:
    text = jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(np.shape(leaf))}", tree)
    return str(text).replace("'", "")
