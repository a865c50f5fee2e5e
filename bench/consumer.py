"""The jitted step that every pipeline feeds, and the check of what it adds up."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Totals(NamedTuple):
    """The sum of all rows, and `[rows, sum of the labels, a hash of the order]`."""

    values: Any
    counts: Any


def no_totals(row_shape: tuple[int, ...]) -> Totals:
    return jax.device_put(Totals(np.zeros(row_shape, np.float32), np.zeros(3, np.int32)))


def add_batch(totals: Totals, batch: Any) -> Totals:
    values, labels = batch
    rows, label_sum, order = totals.counts
    counts = jnp.stack([rows + len(labels), label_sum + labels.sum(), order * 31 + labels[0]])
    return Totals(totals.values + values.astype(np.float32).sum(0), counts)


jitted_add_batch = jax.jit(add_batch)


def consume(batches: Iterable[Any], row_shape: tuple[int, ...]) -> Totals:
    totals = no_totals(row_shape)
    for values, labels in batches:
        totals = jitted_add_batch(totals, (values, labels))
    return totals


def check_totals(results: list[Totals], labels: np.ndarray, mean: np.ndarray, tolerance: float) -> None:
    """Every pass saw each row once, and its mean row is `mean`."""
    for totals in results:
        np.testing.assert_array_equal(totals.counts[:2], [len(labels), labels.sum()])
        np.testing.assert_allclose(totals.values / len(labels), mean, atol=tolerance)


def check_reshuffled(results: list[Totals]) -> None:
    assert len({int(totals.counts[2]) for totals in results}) > 1, "Every pass had the same order."
