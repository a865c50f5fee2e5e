"""Weights on examples: how they are given, how they combine, and what a weight of 0 must keep out."""

import collections
import functools
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflow.core.errors import DataError
from jaxflow.core.padding import Masked, Padded
from jaxflow.train.scoring import sums


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weighted:
    """A loss or a log with weights. Its figure is Σ weight·values / Σ weight, over a batch and an epoch.

    `weight` aligns on the leading axes of `values`, and entries of weight 0 never count. A scalar
    `values` is a mean already, and `weight` is then what it is the mean of, such as a number of tokens.

    >>> def objective(model, batch, *, key, step, training):
    ...     return jf.Weighted(model(batch["x"]), batch["weight"]), model, {}
    >>> trainer = jf.Trainer(optax.sgd(0.1), objective=objective)
    >>> data = {"x": np.array([1.0, 5.0]), "weight": np.array([3.0, 1.0])}
    >>> trainer.evaluate(jf.Model(lambda w, x: w * x, 1.0), data, verbose=0)
    {'loss': 2.0}
    """

    values: ArrayLike
    weight: ArrayLike


def align(weight: Any, shape: tuple[int, ...], what: str) -> jax.Array:
    """`weight`, with axes added so that it applies along the leading axes of an array of `shape`."""
    weight = jnp.asarray(weight)
    sizes = weight.shape
    while len(sizes) > len(shape) and sizes[-1] == 1:
        sizes = sizes[:-1]
    if not shape:
        raise DataError(
            f"{what} is a scalar, so weights and masks cannot be applied to it. Return a value for each "
            "example: remove the final mean() or sum()."
        )
    if len(sizes) > len(shape) or any(a not in (1, b) for a, b in zip(sizes, shape, strict=False)):
        raise DataError(f"Weights of shape {weight.shape} do not match the leading axes of {what}, {shape}.")
    return weight.reshape(sizes + (1,) * (len(shape) - len(sizes)))


def product(a: Any, b: Any) -> Any:
    """The product of two weights that align on leading axes. Either may be None or `Padded`."""
    if isinstance(a, Padded):
        a = product(a.data, a.mask)
    if a is None or b is None or isinstance(a, Mapping | tuple):
        return b if a is None else a
    a, b = sorted((jnp.asarray(a, sums.dtype()), jnp.asarray(b, sums.dtype())), key=jnp.ndim)
    return align(a, b.shape, "the mask") * b if b.ndim else a * b


def leading_sizes(batch: Any) -> list[int]:
    """The number of rows of each array in a batch, smallest first."""
    return sorted(np.shape(leaf)[0] for leaf in jax.tree.leaves(batch) if np.ndim(leaf))


def count_rows(batch: Any) -> Any:
    """The real rows in a batch: the leading size that most arrays have, and the smallest of such."""
    if isinstance(batch, Masked):
        return jnp.sum(batch.mask)
    return collections.Counter(leading_sizes(batch) or [1]).most_common(1)[0][0]


class RowGuesses:
    """Warns once `count_rows` has had to guess for batches of two shapes: only then can it change a figure."""

    def __init__(self) -> None:
        self._first_guessed: list[int] | None = None

    def note(self, batch: Any, what: str) -> None:
        sizes = leading_sizes(batch)
        if len(set(sizes)) > 1 and not isinstance(batch, Masked):
            self._first_guessed = self._first_guessed or sizes
            if sizes != self._first_guessed:
                warnings.warn(
                    f"{what} is a scalar, and the batch's arrays have {sorted(set(sizes))} rows, so it is "
                    f"taken as the mean of {count_rows(batch)} examples. Return a value for each example, or "
                    "jf.Weighted(mean, count).",
                    stacklevel=2,
                )


def without_gaps(batch: Any, has_targets: bool) -> Any:
    """`batch`, with each NaN or infinity in a row that does not count replaced from a row that does.

    The loss skips such a row, but its gradient would not: 0 times NaN is NaN. With `has_targets`, the batch
    is `(x, y)` or `(x, y, weight)`; of any other batch only the mask is known.
    """
    data, mask = (batch.data, batch.mask) if isinstance(batch, Masked) else (batch, None)
    has_targets = has_targets and isinstance(data, tuple) and len(data) in (2, 3)
    factors = [mask]
    if has_targets:
        factors += [data[1].length if isinstance(data[1], Padded) else None, *data[2:]]
    counts = _counting_rows(factors, count_rows(data))
    if counts is None:
        return batch

    def fill(leaf: Any) -> Any:
        if leaf.shape[:1] != counts.shape or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        # A real row is in the model's domain, as zeros may not be.
        real = jnp.nan_to_num(leaf[counts.argmax()], posinf=0, neginf=0)
        return jnp.where(align(counts, leaf.shape, "a batch") | jnp.isfinite(leaf), leaf, real[None])

    data = (*jax.tree.map(fill, data[:2]), *data[2:]) if has_targets else jax.tree.map(fill, data)
    return data if mask is None else Masked(data, mask)


def _counting_rows(factors: list[Any], rows: int) -> jax.Array | None:
    """The rows to which each of `factors` gives some weight, for some output. None if all count."""
    found = []
    for factor in factors:
        parts = jax.tree.leaves(factor, is_leaf=lambda node: node is None or isinstance(node, Padded))
        parts = [product(part, None) for part in parts]
        if rows and parts and all(np.shape(part)[:1] == (rows,) for part in parts):
            each = [(part != 0).any(tuple(range(1, part.ndim))) for part in parts]
            found.append(functools.reduce(jnp.logical_or, each))
    return functools.reduce(jnp.logical_and, found) if found else None


def hides_nan(losses: Iterable[Weighted]) -> jax.Array | None:
    """Whether a weight of 0 keeps a NaN or an infinity out of a loss. None if there are no weights."""
    found = [
        (~jnp.isfinite(loss.values) & (align(loss.weight, np.shape(loss.values), "the loss") == 0)).any()
        for loss in losses
        if np.ndim(loss.values)
    ]
    return functools.reduce(jnp.logical_or, found) if found else None


def warn_of_nan_params(params: Any) -> bool:
    """Warn if an update from a finite loss has left NaN in `params`, and return whether it has."""
    for path, leaf in jax.tree.leaves_with_path(params):
        if jnp.issubdtype(leaf.dtype, jnp.inexact) and _has_nan(leaf):
            warnings.warn(
                f"A step whose loss was finite left NaN in params{jax.tree_util.keystr(path)}. The usual "
                "cause is a NaN or infinity in an input or output of weight 0, or behind jnp.where: the loss "
                "skips it, but its gradient does not. Replace it before the model sees it, as with "
                "jnp.nan_to_num(x). Otherwise look for sqrt, log or a norm at 0.",
                stacklevel=2,
            )
            return True
    return False


def _has_nan(array: jax.Array) -> bool:
    if array.is_fully_addressable and all(device.platform == "cpu" for device in array.devices()):
        return bool(np.isnan(jax.device_get(array)).any())  # compiles nothing
    return bool(jax.device_get(jnp.isnan(array).any()))
