"""What a batch contributes to an epoch's figures, and their running totals."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.device import is_traced
from jaxflow.core.errors import DataError, UsageError
from jaxflow.core.padding import Masked
from jaxflow.train.scoring import sums
from jaxflow.train.scoring.weights import RowGuesses, Weighted, align, count_rows, product

# A compiled step cannot raise, so it keeps (largest bad label, number of classes) for the host to name.
NO_LABEL = np.iinfo(np.int32).min


class Share(NamedTuple):
    """One batch's part in a mean."""

    total: Any
    weight: Any

    @property
    def mean(self) -> Any:
        return self.total / jnp.where(self.weight == 0, 1, self.weight)


class Scores(NamedTuple):
    """What one step found. The loss is the sum of the means of `losses`."""

    losses: dict[str, Share]
    logs: dict[str, Share]
    metric_inputs: dict[str, tuple[Any, Any, Any]]
    bad_label: Any = None
    hid_nan: Any = None  # whether a weight of 0 kept a NaN out of a finite loss; None without weights


class Totals(NamedTuple):
    """The sums of all the `Scores` so far."""

    steps: Any
    losses: dict[str, Any]
    logs: dict[str, Any]
    metrics: dict[str, Any]
    bad_label: Any
    diverged: Any


def weighted(values: Any, weight: Any, what: str) -> Weighted:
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


def share(part: Weighted, batch: Any, guesses: RowGuesses, what: str) -> Share:
    """The weighted sum of `part`. A scalar with no weight stands for the mean of `batch`."""
    rows = count_rows(batch)
    values, weight = jnp.asarray(part.values), part.weight
    least = jnp.float32 if jnp.issubdtype(values.dtype, jnp.floating) else sums.dtype()
    values = values.astype(jnp.promote_types(values.dtype, least))
    if weight is not None:
        weight = align(weight, values.shape, what) if values.ndim or np.ndim(weight) else jnp.asarray(weight)
        weight = jnp.broadcast_to(weight.astype(values.dtype), values.shape)
        return Share((weight * jnp.where(weight != 0, values, 0)).sum(), weight.sum())
    if values.ndim == 0:
        guesses.note(batch, what)
        return Share(values * rows, jnp.asarray(rows, values.dtype))
    return Share(values.sum(), jnp.asarray(float(values.size), values.dtype))


def log_shares(logs: Any, batch: Any, guesses: RowGuesses, source: str) -> dict[str, Share]:
    """The logs of a user's function, weighted so that their totals are means over examples."""
    if logs is None:
        return {}
    if not isinstance(logs, Mapping):
        raise UsageError(f"The logs of {source} must be a dict of numbers, not {type(logs).__name__}.")
    mask = batch.mask if isinstance(batch, Masked) else None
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


def empty_totals(scores: Scores, metrics: Mapping[str, Any]) -> Totals:
    """The totals before any step, for scores with these names."""
    zero = np.zeros((2, 2), sums.dtype())
    return Totals(
        steps=np.int32(0),
        losses=dict.fromkeys(scores.losses, zero),
        logs=dict.fromkeys(scores.logs, zero),
        metrics={name: metric.init() for name, metric in metrics.items()},
        bad_label=np.array([NO_LABEL, 0], np.int32),
        diverged=np.False_,
    )


def add_scores(totals: Totals | None, scores: Scores, metrics: Mapping[str, Any]) -> Totals:
    """`totals` after one more step."""
    totals = empty_totals(scores, metrics) if totals is None else totals
    if totals.logs.keys() != scores.logs.keys():
        raise UsageError(f"Every step must log the same names, not {[*totals.logs]} and {[*scores.logs]}.")

    def add(before: dict[str, Any], shares: dict[str, Share]) -> dict[str, Any]:
        return {name: sums.add(before[name], jnp.stack(shares[name])) for name in before}

    def update(name: str) -> Any:
        before = totals.metrics[name]
        after = metrics[name].update(before, *scores.metric_inputs[name])
        if jax.tree.structure(before) != jax.tree.structure(after):
            raise UsageError(f"The metric {name!r} must return from update() a state like that of init().")
        return after

    return totals._replace(
        steps=totals.steps + 1,
        losses=add(totals.losses, scores.losses),
        logs=add(totals.logs, scores.logs),
        metrics={name: update(name) for name in metrics},
        bad_label=worse_label(totals.bad_label, scores.bad_label),
    )


def worse_label(a: Any, b: Any) -> Any:
    if a is None or b is None:
        return b if a is None else a
    return jnp.where(b[0] > a[0], b, a)


def has_diverged(scores: Scores) -> Any:
    """Whether the loss, or any log of a step that has no loss, is NaN or infinite."""
    watched = scores.losses or ({"loss": scores.logs["loss"]} if "loss" in scores.logs else scores.logs)
    return ~jnp.isfinite(jnp.array([part.total for part in watched.values()])).all()


def check_labels(bad_label: np.ndarray) -> None:
    """Raise if a step met a label out of range. A sweep has a row for each run."""
    for label, classes in np.reshape(bad_label, (-1, 2)).tolist():
        if label != NO_LABEL:
            raise DataError(
                f"The label {label} is out of range: the model scores {classes} classes, so labels run from "
                f"0 to {classes - 1}. Renumber the labels or widen the model's last layer. To skip entries, "
                "give them weight 0. If your loss skips them itself, or the targets are not classes, give the "
                "Trainer check_labels=False."
            )


def results(totals: Totals, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The figures: floats and NumPy arrays, or traced arrays if `totals` is traced."""
    traced = is_traced(totals)
    if not traced:
        totals = jax.device_get(totals)
        check_labels(totals.bad_label)
    xp: Any = jnp if traced else np

    def mean(state: Any) -> Any:
        total, weight = sums.value(state)
        return xp.where(weight == 0, xp.nan, total / xp.where(weight == 0, 1, weight))

    parts = {name: mean(state) for name, state in totals.losses.items()}
    figures = {}
    if parts:
        figures["loss"] = xp.where(totals.bad_label[0] == NO_LABEL, sum(parts.values()), xp.nan)
    figures |= {f"{name}_loss": value for name, value in parts.items() if name}
    figures |= {name: mean(totals.logs[name]) for name in sorted(totals.logs, key=lambda n: (n != "loss", n))}
    with jax.transfer_guard("allow"):  # a user's metric may compute its result with jax.numpy
        figures |= {name: metric.result(totals.metrics[name]) for name, metric in metrics.items()}
        if traced:
            return figures
        return {name: np.asarray(v) if np.ndim(v) else float(v) for name, v in figures.items()}
