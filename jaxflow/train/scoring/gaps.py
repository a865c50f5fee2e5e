"""NaN and infinity in entries of weight 0: keeping them out of the gradient, and noticing when that fails."""

import functools
import warnings
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.padding import Masked, Padded
from jaxflow.train.aliases import Array, Batch, Params, Weight
from jaxflow.train.scoring.weights import Weighted, align, count_rows, product, unmasked


def without_gaps(batch: Batch, has_targets: bool) -> Batch:
    """`batch`, with each NaN or infinity in a row that does not count replaced from a row that does.

    The loss skips such a row, but its gradient would not: 0 times NaN is NaN. With `has_targets`, the batch
    is `(x, y)` or `(x, y, weight)`; of any other batch only the mask is known.
    """
    data, mask = unmasked(batch)
    has_targets = has_targets and isinstance(data, tuple) and len(data) in (2, 3)
    factors = [mask]
    if has_targets:
        factors += [data[1].length if isinstance(data[1], Padded) else None, *data[2:]]
    counts = _counting_rows(factors, count_rows(data))
    if counts is None:
        return batch
    # On a mesh, argmax and indexing would each gather the batch.
    rank = jnp.where(counts, jnp.arange(len(counts), 0, -1, dtype=np.int32), 0)
    is_first = counts & (rank == rank.max())

    def fill(leaf: Array) -> Array:
        if leaf.shape[:1] != counts.shape or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        # A real row is in the model's domain, as zeros may not be.
        real = jnp.where(align(is_first, leaf.shape, "a batch"), leaf, 0).sum(0, keepdims=True)
        real = jnp.nan_to_num(real, posinf=0, neginf=0)
        return jnp.where(align(counts, leaf.shape, "a batch") | jnp.isfinite(leaf), leaf, real)

    data = (*jax.tree.map(fill, data[:2]), *data[2:]) if has_targets else jax.tree.map(fill, data)
    return data if mask is None else Masked(data, mask)


def _counting_rows(factors: list[Weight], rows: int) -> jax.Array | None:
    """The rows to which each of `factors` gives some weight, for some output. None if all count."""
    found = []
    for factor in factors:
        parts = jax.tree.leaves(factor, is_leaf=lambda node: node is None or isinstance(node, Padded))
        parts = [product(part, None) for part in parts]
        if rows and parts and all(np.shape(part)[:1] == (rows,) for part in parts):
            each = [(part != 0).any(tuple(range(1, part.ndim))) for part in parts]
            found.append(functools.reduce(jnp.logical_or, each))
    return functools.reduce(jnp.logical_and, found) if found else None


def hides_nan(losses: Iterable[Weighted]) -> Array:
    """Whether a weight of 0 keeps a NaN or an infinity out of a loss. None if there are no weights."""
    found = [
        ~jnp.isfinite(loss.values) & (align(loss.weight, np.shape(loss.values), "the loss") == 0)
        for loss in losses
        if np.ndim(loss.values)
    ]
    # On a mesh a sum shares the gradients' collective, where `any` would need its own.
    return sum(each.sum(dtype=np.float32) for each in found) > 0 if found else None


def warn_of_nan_params(params: Params) -> bool:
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
