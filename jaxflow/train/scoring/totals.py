"""What a batch contributes to an epoch's figures, and their running totals."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.device import is_traced
from jaxflow.core.errors import DataError, UsageError
from jaxflow.train.aliases import (
    Array,
    Batch,
    Figure,
    Logs,
    Metrics,
    Outputs,
    Params,
    State,
    Sum,
    Targets,
    Weight,
)
from jaxflow.train.scoring import sums
from jaxflow.train.scoring.weights import RowGuesses, Weighted, align, count_rows, product, unmasked

# A compiled step cannot raise, so it keeps (largest bad label, number of classes) for the host to name.
NO_LABEL = np.iinfo(np.int32).min


class Share(NamedTuple):
    """One batch's part in a mean."""

    total: Array
    weight: Array

    @property
    def mean(self) -> Array:
        return self.total / jnp.where(self.weight == 0, 1, self.weight)


class Measured(NamedTuple):
    """A metric's state for one batch alone, to be merged into the total."""

    state: State


Compared: TypeAlias = tuple[Outputs, Targets, Weight]  # what a metric's `update` is given


class Scores(NamedTuple):
    """What one step found. The loss is the sum of the means of `losses`."""

    losses: dict[str, Share]
    logs: dict[str, Share]
    metric_inputs: Mapping[str, Compared | list[Compared] | Measured]  # the last two for a batch in parts
    bad_label: Array = None
    hid_nan: Array = None  # whether a weight of 0 kept a NaN out of a finite loss; None without weights
    gradients: Params = None  # what the optimiser was given; read only at the steps that log their norm


class Totals(NamedTuple):
    """The sums of all the `Scores` so far."""

    steps: Array
    losses: dict[str, Sum]
    logs: dict[str, Sum]
    metrics: dict[str, State]
    bad_label: Array
    diverged: Array


def weighted(values: Array, weight: Weight, what: str) -> Weighted:
    """What a user's function returned, as one real array with `weight` times any weight of its own."""
    if isinstance(values, Weighted):
        values, weight = values.values, product(values.weight, weight)
    if not (hasattr(values, "dtype") or isinstance(values, float | int | complex)):
        raise UsageError(
            f"{what} must be a number or one array of numbers, not {type(values).__name__}.\n"
            "    for values with weights, write:  jf.Weighted(values, weight)"
        )
    if jnp.iscomplexobj(values):
        raise DataError(f"{what} is complex, and must be real.\n    write:  jnp.abs(outputs - targets) ** 2")
    return Weighted(values, weight)


def share(part: Weighted, batch: Batch, guesses: RowGuesses, what: str) -> Share:
    """The weighted sum of `part`. A scalar with no weight stands for the mean of `batch`."""
    rows = count_rows(batch)
    values, weight = jnp.asarray(part.values), part.weight
    least = jnp.float32 if jnp.issubdtype(values.dtype, jnp.floating) else sums.dtype()
    values = values.astype(jnp.promote_types(values.dtype, least))
    if weight is not None:
        if np.ndim(weight) and not values.ndim:
            raise DataError(
                f"{what} is a scalar, so weights and masks cannot be applied to it. Return a value for "
                "each example: remove the final mean() or sum()."
            )
        weight = jnp.broadcast_to(align(weight, values.shape, what).astype(values.dtype), values.shape)
        return Share((weight * jnp.where(weight != 0, values, 0)).sum(), weight.sum())
    if values.ndim == 0:
        guesses.note(batch, what)
        return Share(values * rows, jnp.asarray(rows, values.dtype))
    return Share(values.sum(), jnp.asarray(float(values.size), values.dtype))


def log_shares(logs: object, batch: Batch, guesses: RowGuesses, source: str) -> dict[str, Share]:
    """The logs of a user's function, weighted so that their totals are means over examples."""
    if logs is None:
        return {}
    if not isinstance(logs, Mapping):
        raise UsageError(f"The logs of {source} must be a dict of numbers, not {type(logs).__name__}.")
    _, mask = unmasked(batch)
    shares = {}
    for name, value in logs.items():
        if not isinstance(name, str):
            raise UsageError(f"The logs of {source} must map names to numbers, but {name!r} is not a name.")
        what = f"The log {name!r} of {source}"
        part = weighted(value, None, what)
        if np.ndim(part.values):
            part = weighted(part, mask, what)
        shares[name] = share(part, batch, guesses, what)
    return shares


def total_loss(losses: dict[str, Share]) -> Array:
    return sum(part.mean for part in losses.values())


def empty_totals(scores: Scores | Totals, metrics: Metrics) -> Totals:
    """The totals before any step, with the names of these scores or totals."""
    zero = np.zeros((2, 2), sums.dtype())
    return Totals(
        steps=np.int32(0),
        losses=dict.fromkeys(scores.losses, zero),
        logs=dict.fromkeys(scores.logs, zero),
        metrics={name: metric.init() for name, metric in metrics.items()},
        bad_label=np.array([NO_LABEL, 0], np.int32),
        diverged=np.False_,
    )


def add_scores(totals: Totals | None, scores: Scores, metrics: Metrics) -> Totals:
    """`totals` after one more step."""
    totals = empty_totals(scores, metrics) if totals is None else totals
    if totals.logs.keys() != scores.logs.keys():
        raise UsageError(f"Every step must log the same names, not {[*totals.logs]} and {[*scores.logs]}.")

    def add(before: dict[str, Sum], shares: dict[str, Share]) -> dict[str, Sum]:
        return {name: sums.add(before[name], jnp.stack(shares[name])) for name in before}

    def update(name: str) -> State:
        before, given = totals.metrics[name], scores.metric_inputs[name]
        if isinstance(given, Measured):
            return metrics[name].merge(before, given.state)
        after = before
        for inputs in given if isinstance(given, list) else [given]:
            after = metrics[name].update(after, *inputs)
        if jax.tree.structure(before) != jax.tree.structure(after):
            raise UsageError(f"The metric {name!r} must return from update() a state like that of init().")
        return after

    return totals._replace(
        steps=totals.steps + 1,
        losses=add(totals.losses, scores.losses),
        logs=add(totals.logs, scores.logs),
        metrics={name: update(name) for name in metrics},
        bad_label=worst_label([totals.bad_label, scores.bad_label]),
    )


def worst_label(found: Iterable[Array]) -> Array:
    """The largest of some bad labels, each with its number of classes. None if all are None."""
    labels = [label for label in found if label is not None]
    return functools.reduce(lambda a, b: jnp.where(b[0] > a[0], b, a), labels) if labels else None


def has_diverged(scores: Scores) -> Array:
    """Whether the loss, or any log of a step that has no loss, is NaN or infinite."""
    watched = scores.losses or ({"loss": scores.logs["loss"]} if "loss" in scores.logs else scores.logs)
    return ~jnp.isfinite(jnp.array([part.total for part in watched.values()])).all()


def check_labels(bad_label: np.ndarray) -> None:
    """Raise if a step met a label out of range. A sweep has a row for each run."""
    for label, classes in bad_label.reshape(-1, 2).tolist():
        if label != NO_LABEL:
            raise DataError(
                f"The label {label} is out of range: the model scores {classes} classes, so labels run from "
                f"0 to {classes - 1}. Renumber the labels or widen the model's last layer. To skip entries, "
                "give them weight 0. If your loss skips them itself, or the targets are not classes, give the "
                "Trainer check_labels=False."
            )


def results(totals: Totals, metrics: Metrics) -> Logs:
    """The figures: floats and NumPy arrays, or traced arrays if `totals` is traced."""
    traced = is_traced(totals)
    with jax.transfer_guard("allow"):  # a user's metric may compute its result with jax.numpy
        return figures_of(totals if traced else jax.device_get(totals), metrics, traced)


def figures_of(totals: Totals, metrics: Metrics, traced: bool = False) -> Logs:
    """`results`, of totals that are on the host or traced, where transfers are already allowed."""
    if not traced:
        check_labels(totals.bad_label)
    xp = jnp if traced else np
    parts = {name: sums.mean(total) for name, total in totals.losses.items()}
    figures = {}
    if parts:
        figures["loss"] = xp.where(totals.bad_label[0] == NO_LABEL, sum(parts.values()), xp.nan)
    figures |= {f"{name}_loss": value for name, value in parts.items() if name}
    for name in sorted(totals.logs, key=lambda name: (name != "loss", name)):
        figures[name] = sums.mean(totals.logs[name])
    figures |= _metric_figures(totals, metrics, taken=figures)
    if traced:
        return figures
    return {name: np.asarray(v) if np.ndim(v) else float(v) for name, v in figures.items()}


def _metric_figures(totals: Totals, metrics: Metrics, taken: Logs) -> Logs:
    """Each metric's result. That of "errors" which is `{"mean": m}` gives the figure `errors_mean`."""
    figures: Logs = {}
    for own, metric in metrics.items():
        for name, value in _flattened(own, metric.result(totals.metrics[own])):
            if name in figures or (name != own and name in taken):
                raise UsageError(f"Two figures would be named {name!r}. Rename the metric {own!r}.")
            figures[name] = value
    return figures


def _flattened(name: str, result: Figure) -> list[tuple[str, Figure]]:
    if not isinstance(result, Mapping):
        return [(name, result)]
    return [pair for key, value in result.items() for pair in _flattened(f"{name}_{key}", value)]
