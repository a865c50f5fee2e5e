"""From a model and a batch to a loss: weights, masks, labels and the shapes that must agree."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, DataError, Error, UsageError
from jaxflow.core.padding import Masked, Padded
from jaxflow.train.model import Model
from jaxflow.train.totals import NO_LABEL, Scores, Share, align, count_rows, log_shares, share, worse_label

Loss = Callable[[Any, Any], Any]
_BINARY_LOSSES = (optax.losses.sigmoid_binary_cross_entropy, optax.losses.sigmoid_focal_loss)


def score_loss(
    loss: Any, metrics: Mapping[str, Any], model: Model, batch: Any, key: Any, training: bool, classes: Any
) -> tuple[Model, Scores]:
    """Score a batch `(x, y)` or `(x, y, weight)`. `classes` is the table of class weights, or None."""
    data, mask = (batch.data, batch.mask) if isinstance(batch, Masked) else (batch, None)
    if not isinstance(data, tuple) or len(data) not in (2, 3):
        raise DataError(
            f"A Trainer with a loss takes batches (x, y) or (x, y, weight), not {_shapes(data)}. Rearrange "
            "them with map(), or give the Trainer an objective=, which takes any batch."
        )
    if any(np.ndim(leaf) == 0 for leaf in jax.tree.leaves(data[1])):
        raise DataError(f"{_shapes(data)} is one example, not a batch. Add batch(n), or give batch_size=.")
    x, targets, weight = (*data, None)[:3]
    outputs, updated = model.apply(x, key=key, training=training)
    _check_padding(model, updated, mask)
    if callable(loss):
        weight = _product(weight, mask)
        parts = {"": _term(loss, outputs, targets, weight, classes)}
    elif classes is not None:
        raise ArgumentError("class_weight is for a single loss. Put a weight for each output in the batches.")
    else:
        names = list(loss) if isinstance(loss, Mapping) else range(len(loss))
        several = isinstance(weight, Mapping | tuple)
        weights = {n: _product(_pick(weight, n, "weights") if several else weight, mask) for n in names}
        parts = {
            str(n): _term(
                loss[n], _pick(outputs, n, "outputs"), _pick(targets, n, "targets"), weights[n], None
            )
            for n in names
        }
        weight = weights if several else _product(weight, mask)
    bad_label = None
    for _, found in parts.values():
        bad_label = worse_label(bad_label, found)
    losses = {name: part for name, (part, _) in parts.items()}
    return updated, Scores(losses, {}, dict.fromkeys(metrics, (outputs, targets, weight)), bad_label)


def score_objective(
    objective: Any, metrics: Mapping[str, Any], model: Model, batch: Any, key: Any, training: bool, step: Any
) -> tuple[Model, Scores]:
    """Score any batch. The objective logs `(outputs, targets)` under the name of each metric."""
    data, mask = (batch.data, batch.mask) if isinstance(batch, Masked) else (batch, None)
    result = objective(model, data, key=key, step=step, training=training)
    if not isinstance(result, tuple) or len(result) != 3 or not isinstance(result[1], Model):
        raise UsageError("An objective must return (loss, model, logs).\n    write:  return loss, model, {}")
    loss, updated, logs = result
    _check_padding(model, updated, mask)
    inputs = {}
    for name in metrics:
        given = logs.get(name) if isinstance(logs, Mapping) else None
        if not isinstance(given, tuple) or len(given) not in (2, 3):
            raise UsageError(
                f"The objective must log what the metric {name!r} is to compare.\n"
                f"    write:  return loss, model, {{{name!r}: (outputs, targets)}}"
            )
        inputs[name] = (*given[:2], _product((*given, None)[2], mask))
    if inputs:
        logs = {name: value for name, value in logs.items() if name not in inputs}
    shares = log_shares(logs, batch, "an objective")
    if "loss" in shares:
        raise UsageError('An objective\'s loss is logged as "loss" already. Give that log another name.')
    return updated, Scores({"": share(loss, mask, count_rows(data), "The objective's loss")}, shares, inputs)


def class_weight_table(class_weight: Any) -> np.ndarray | None:
    """`{label: weight}` as an array, with 1 for the labels that it leaves out."""
    if class_weight is None:
        return None
    if not isinstance(class_weight, Mapping) or not class_weight:
        raise UsageError(f"class_weight must be a dict such as {{0: 1.0, 1: 5.0}}, not {class_weight!r}.")
    labels = [integer(label, "A label in class_weight", 0) for label in class_weight]
    table = np.ones(max(labels) + 1, np.float32)
    table[labels] = list(class_weight.values())
    if not (np.isfinite(table) & (table >= 0)).all():
        raise ArgumentError(f"The weights in class_weight must be finite and not negative: {class_weight}.")
    return table


def _term(loss: Loss, outputs: Any, targets: Any, weight: Any, classes: Any) -> tuple[Share, Any]:
    """One loss's weighted sum, and its worst label."""
    if isinstance(targets, Padded):
        targets, weight = targets.data, _product(weight, targets.mask)
        outputs = outputs.data if isinstance(outputs, Padded) else outputs
    if isinstance(weight, Mapping | tuple):
        raise DataError("A weight for each output needs a loss for each: give loss= a dict or tuple of them.")
    bad_label = _bad_label(loss, outputs, targets, weight)
    rows, aligned = count_rows(targets), targets
    if _is_array(outputs) and _is_array(targets):
        if weight is not None and jnp.issubdtype(targets.dtype, jnp.floating) and weight.ndim <= targets.ndim:
            # A gap in an entry that does not count would still make the gradient NaN.
            skipped = align(weight, targets.shape, "the targets") == 0
            aligned = jnp.where(skipped & ~jnp.isfinite(targets), 0, targets)
        aligned = _match_last_axis(loss, outputs, aligned)
    values = _call(loss, outputs, aligned)
    _check_broadcast(loss, outputs, aligned, values.shape, rows)
    if classes is not None:
        weight = _product(weight, _class_weights(classes, outputs, targets, values))
    return share(values, weight, rows, "The loss"), bad_label


def _call(loss: Loss, outputs: Any, targets: Any) -> jax.Array:
    try:
        values = loss(outputs, targets)
    except (ValueError, TypeError, AssertionError) as error:
        if isinstance(error, Error | jax.errors.JAXTypeError):
            raise
        raise DataError(
            f"The loss cannot compare outputs {_shapes(outputs)} with targets {_shapes(targets)}: {error}"
        ) from error
    if not _is_array(values):
        raise UsageError(
            f"A loss must return one array, not {type(values).__name__}. For several outputs, give loss= a "
            "dict or tuple with a function for each."
        )
    return jnp.asarray(values)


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
        wider = jax.eval_shape(lambda *pair: loss(*pair), *jax.tree.map(widen, (outputs, targets))).shape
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
    if weight is not None and weight.ndim <= labels.ndim:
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
    return table.at[labels.astype(jnp.int32)].get(mode="fill", fill_value=1)


def _check_padding(before: Model, after: Model, mask: Any) -> None:
    pairs = zip(jax.tree.leaves(before.state), jax.tree.leaves(after.state), strict=False)
    if mask is not None and any(a is not b and jnp.issubdtype(b.dtype, jnp.floating) for a, b in pairs):
        raise UsageError(
            "This model keeps statistics of its batches, and the padded rows of a Masked batch would count "
            "in them. Train without pad_remainder=True: fit takes a short last batch as it is."
        )


def _product(a: Any, b: Any) -> Any:
    """The product of two weights that align on leading axes. Either may be None or `Padded`."""
    if isinstance(a, Padded):
        a = _product(a.data, a.mask)
    if a is None or b is None or isinstance(a, Mapping | tuple):
        return b if a is None else a
    a, b = sorted((jnp.asarray(a, jnp.float32), jnp.asarray(b, jnp.float32)), key=jnp.ndim)
    return align(a, b.shape, "the mask") * b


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
