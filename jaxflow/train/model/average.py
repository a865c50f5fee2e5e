"""The moving average of a model that `ema=` asks for."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.device import is_traced
from jaxflow.core.errors import ArgumentError, UsageError, shown
from jaxflow.train.aliases import Array, KeyPath, Params, PyTree, State
from jaxflow.train.model.gradient import OVERWRITTEN
from jaxflow.train.trees import widened

Decay: TypeAlias = float | Callable[[jax.Array], Array]  # a number, or a schedule


def check_decay(decay: Decay) -> None:
    """Refuse what is no decay. Of a schedule, only the first value can be seen."""
    with jax.transfer_guard("allow"):
        first = decay(jnp.int32(0)) if callable(decay) else decay
        if np.ndim(first) or not (hasattr(first, "dtype") or isinstance(first, int | float)):
            raise UsageError(
                f"ema is one number, or a function from a count of updates to one, not {shown(first)}."
            )
        if not is_traced(first) and not 0 <= first < 1:
            given = f"a schedule that starts at {first}" if callable(decay) else first
            raise ArgumentError(f"ema is a decay of at least 0 and below 1, such as 0.999, not {given}.")


def rate_of(decay: Decay, before: Array, after: Array | None) -> Array:
    """How far the average moves in a step, given the count of updates `before` it and, if it may stay, `after`."""
    rate = 1 - (decay(before) if callable(decay) else decay)
    return rate if after is None else jnp.where(after != before, rate, 0)


def first_average(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: widened(leaf) if _is_float(leaf) else leaf, tree)


def moved_params(average: Params, latest: Params, rate: Array) -> Params:
    return jax.tree.map(lambda mean, param: _moved(widened(mean), param, rate), average, latest)


def moved_state(average: State, latest: State, rate: Array) -> State:
    """Counts, keys and float8's scales are not averaged. Nor is an infinity, as in a mask or a running minimum."""

    def move(path: KeyPath, mean: jax.Array, value: jax.Array) -> jax.Array:
        if not _is_float(value):
            return value
        if OVERWRITTEN in path:
            return widened(value)
        return jnp.where(jnp.isfinite(mean), _moved(widened(mean), value, rate), value)

    return jax.tree.map_with_path(move, average, latest)


def _moved(mean: jax.Array, value: jax.Array, rate: Array) -> jax.Array:
    return (mean + rate * (value.astype(mean.dtype) - mean)).astype(mean.dtype)


def _is_float(leaf: jax.Array) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)
