"""Metrics of the distance between outputs and numeric targets."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxflow.core.arguments import integer
from jaxflow.core.errors import DataError
from jaxflow.train.aliases import Array, Figure, Outputs, State, Targets, Weight
from jaxflow.train.metrics.metric import Average, Metric
from jaxflow.train.scoring import sums
from jaxflow.train.scoring.sums import namespace, ratio


def _errors(
    metric: Metric, outputs: Outputs, targets: Targets, weight: Weight
) -> tuple[Array, Array, Weight]:
    """Outputs minus targets (its size, if complex), the targets in the same shape, and the weight."""
    outputs, targets, weight = metric._arrays(outputs, targets, weight)
    if outputs.shape not in (targets.shape, (*targets.shape, 1)) and targets.shape != (*outputs.shape, 1):
        raise DataError(
            f"{type(metric).__name__}: outputs of shape {outputs.shape} do not match targets of shape "
            f"{targets.shape}. They may differ only by a last axis of size 1."
        )
    dtype = jnp.result_type(outputs, targets, sums.dtype())
    targets = targets.reshape(outputs.shape).astype(dtype)
    errors = outputs.astype(dtype) - targets
    return jnp.abs(errors) if jnp.iscomplexobj(errors) else errors, targets, weight


@dataclass(frozen=True)
class MeanAbsoluteError(Average):
    """The mean of `|outputs - targets|` over all entries."""

    def update(self, state: State, outputs: Outputs, targets: Targets, weight: Weight = None) -> State:
        errors, _, weight = _errors(self, outputs, targets, weight)
        return self._add(state, jnp.abs(errors), weight)


@dataclass(frozen=True)
class RootMeanSquaredError(Average):
    """The root of the mean of `|outputs - targets| ** 2` over all entries."""

    def update(self, state: State, outputs: Outputs, targets: Targets, weight: Weight = None) -> State:
        errors, _, weight = _errors(self, outputs, targets, weight)
        return self._add(state, jnp.square(errors), weight)

    def result(self, state: State) -> Figure:
        return super().result(state) ** 0.5


@dataclass(frozen=True, kw_only=True)
class R2Score(Metric):
    """The share of the targets' variance that the outputs explain, averaged over `num_outputs` columns.

    `num_outputs=None` takes all entries as one column. A constant column scores 1 if it is predicted
    exactly and 0 if not, as in scikit-learn.
    """

    num_outputs: int | None = 1

    def __post_init__(self) -> None:
        if self.num_outputs is not None:
            integer(self.num_outputs, "num_outputs", 1)

    def init(self) -> State:
        # For each column: the weight, the mean, the squared deviations from it, and the squared errors.
        return sums.zeros((4, self.num_outputs or 1))

    def update(self, state: State, outputs: Outputs, targets: Targets, weight: Weight = None) -> State:
        errors, targets, weight = _errors(self, outputs, targets, weight)
        if jnp.iscomplexobj(targets):
            raise DataError(
                "R2Score takes real outputs and targets. For complex ones, use RootMeanSquaredError."
            )
        columns = errors.shape[-1] if errors.ndim > 1 and self.num_outputs else 1
        if columns != (self.num_outputs or 1):
            raise DataError(
                f"R2Score(num_outputs={self.num_outputs}) got outputs of shape {errors.shape}.\n"
                f"    write:  R2Score(num_outputs={columns})  or, to pool all entries,  num_outputs=None"
            )
        weight = self._spread(weight, errors.shape).reshape(-1, columns)
        errors, targets = errors.reshape(-1, columns), targets.reshape(-1, columns)

        def total(values: Array) -> jax.Array:
            return jnp.where(weight != 0, weight * values, 0).sum(0).astype(sums.dtype())

        # Deviations are taken from a real target, so a large offset costs no precision.
        count = weight.sum(0)
        pivot = jnp.where(weight != 0, targets, -jnp.inf).max(0, initial=-jnp.inf).astype(sums.dtype())
        pivot = jnp.where(count != 0, pivot, 0)
        shifted = targets - pivot[None]
        offset = total(shifted) / jnp.where(count != 0, count, 1)
        zero = jnp.zeros_like(count)
        high = jnp.stack([count, pivot, total((shifted - offset[None]) ** 2), total(errors**2)])
        batch = sums.add(jnp.stack([high, jnp.zeros_like(high)]), jnp.stack([zero, offset, zero, zero]))
        return self.merge(state, batch)

    def merge(self, a: State, b: State) -> State:
        # Chan's rule for combining two means and variances.
        empty = a[:1, :1] == 0
        a, b = jnp.where(empty, b, a), jnp.where(empty, a, b)
        count_a, count_b = a[0, 0], b[0, 0]
        share = count_b / jnp.where(count_b != 0, count_a + count_b, 1)
        delta = jnp.where(count_b != 0, (b[0, 1] - a[0, 1]) + (b[1, 1] - a[1, 1]), 0)
        zero = jnp.zeros_like(delta)
        moved = jnp.stack([zero, delta * share, delta**2 * count_a * share, zero])
        return sums.add(sums.merge(a, b.at[:, 1].set(0)), moved)

    def result(self, state: State) -> Figure:
        count, _, variation, squared_error = sums.value(state)
        xp = namespace(count)
        constant = xp.where(count == 0, xp.nan, 1 - xp.sign(squared_error))
        return xp.where(variation == 0, constant, 1 - ratio(squared_error, variation)).mean()
