"""Indices as one-hot, multi-hot or count vectors."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def encode(indices: Any, mode: str, width: int) -> Any:
    """int32 `indices` in an `output_mode`. Negative ones stand for nothing.

    "one_hot" adds an axis, or replaces a last axis of size 1; the other modes pool the last axis.
    """
    if mode == "int":
        return indices
    if indices.ndim == 0 or (mode == "one_hot" and indices.shape[1:][-1:] != (1,)):
        indices = indices[..., None]
    leading = indices.shape[:-1]
    cells = indices.reshape(math.prod(leading), indices.shape[-1])
    if isinstance(indices, jax.Array):
        rows = jnp.arange(cells.shape[0])[:, None]
        counts: Any = jnp.zeros((cells.shape[0], width), np.float32)
        counts = counts.at[rows, jnp.maximum(cells, 0)].add((cells >= 0).astype(np.float32))
    else:
        counts = np.zeros((len(cells), width), np.float32)
        np.add.at(counts, (np.nonzero(cells >= 0)[0], cells[cells >= 0]), np.float32(1))
    return (counts.clip(0, 1) if mode == "multi_hot" else counts).reshape(*leading, width)
