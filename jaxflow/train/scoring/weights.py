"""Weights on examples: how they are given, how they combine, and how many rows count."""

import collections
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflow.core.errors import DataError
from jaxflow.core.padding import Masked, Padded
from jaxflow.train.aliases import Array, Batch, Weight
from jaxflow.train.scoring import sums


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weighted:
    """Return this as a loss or a log to weigh its entries. The result is Σ weight·values / Σ weight.

    That mean is taken over the batch for the gradient, and over the epoch for the history. `weight` matches the
    leading axes of `values`, and entries of weight 0 never count. If `values` is a scalar, it is taken as a
    mean already, and `weight` is the number of things that it averages, such as tokens.

    Examples:
        >>> def objective(model, batch, *, key, step, training):
        ...     return jf.Weighted(model(batch["x"]), batch["weight"]), model, {}
        >>> trainer = jf.Trainer(optax.sgd(0.1), objective=objective)
        >>> data = {"x": np.array([1.0, 5.0]), "weight": np.array([3.0, 1.0])}
        >>> trainer.evaluate(jf.Model(lambda w, x: w * x, 1.0), data, verbose=0)
        {'loss': 2.0}
    """

    values: ArrayLike
    weight: ArrayLike


def align(weight: Weight, shape: tuple[int, ...], what: str) -> jax.Array:
    """`weight`, with axes added so that it applies along the leading axes of an array of `shape`."""
    weight = jnp.asarray(weight)
    sizes = weight.shape
    while len(sizes) > len(shape) and sizes[-1] == 1:
        sizes = sizes[:-1]
    if len(sizes) > len(shape) or any(a not in (1, b) for a, b in zip(sizes, shape, strict=False)):
        raise DataError(f"Weights of shape {weight.shape} do not match the leading axes of {what}, {shape}.")
    return weight.reshape(sizes + (1,) * (len(shape) - len(sizes)))


def product(a: Weight, b: Weight) -> Weight:
    """The product of two weights that align on leading axes. Either may be None or `Padded`."""
    if isinstance(a, Padded):
        a = product(a.data, a.mask)
    if a is None or b is None or isinstance(a, Mapping | tuple):
        return b if a is None else a
    a, b = sorted((jnp.asarray(a, sums.dtype()), jnp.asarray(b, sums.dtype())), key=jnp.ndim)
    return align(a, b.shape, "the mask") * b if b.ndim else a * b


def unmasked(batch: Batch) -> tuple[Batch, Weight]:
    """A batch's data, and its mask if it has one."""
    return (batch.data, batch.mask) if isinstance(batch, Masked) else (batch, None)


def leading_sizes(batch: Batch) -> list[int]:
    """The number of rows of each array in a batch, smallest first."""
    return sorted(np.shape(leaf)[0] for leaf in jax.tree.leaves(batch) if np.ndim(leaf))


def count_rows(batch: Batch) -> Array:
    """The real rows in a batch: the leading size that most arrays have, and the smallest of such."""
    if isinstance(batch, Masked):
        return jnp.sum(batch.mask)
    return collections.Counter(leading_sizes(batch) or [1]).most_common(1)[0][0]


class RowGuesses:
    """Warns once `count_rows` has had to guess for batches of two shapes: only then can it change a figure."""

    def __init__(self) -> None:
        self._first_guessed: list[int] | None = None

    def note(self, batch: Batch, what: str) -> None:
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
