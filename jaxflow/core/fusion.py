"""Keeping XLA from fusing copies that a CPU does faster apart."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.device import inside_jit

# Earlier releases drop barriers just before they fuse.
_BARRIERS_HOLD = jax.__version_info__ >= (0, 11, 1)


def unfused(compute: Callable[[], Any]) -> Any:
    """`compute()`, whose result a CPU writes to memory before anything reads it."""
    if jax.default_backend() != "cpu" or not inside_jit():
        return compute()
    if _BARRIERS_HOLD:
        return jax.tree.map(jax.lax.optimization_barrier, compute())
    # Nothing fuses across a branch, and the barrier lasts long enough to hide which one is taken.
    traced = jax.jit(compute)
    return jax.lax.cond(
        jax.lax.optimization_barrier(np.True_), traced, lambda: jax.tree.map(jnp.zeros_like, traced())
    )
