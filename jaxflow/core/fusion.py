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
    return _apart(compute) if jax.default_backend() == "cpu" and inside_jit() else compute()


def unfused_on_cpu(compute: Callable[[], Any], elsewhere: Callable[[], Any] | None = None) -> Any:
    """`unfused(compute)` in a program compiled for a CPU, and `elsewhere()` or `compute()` in any other.

    Here the program's own platform decides. `unfused` goes by JAX's default, and so keeps the trace of a
    user's function, by which a cache knows it, as it is.
    """
    if not inside_jit():
        return compute()
    traced = jax.jit(compute)
    return jax.lax.platform_dependent(cpu=lambda: _apart(traced), default=elsewhere or traced)


def _apart(compute: Callable[[], Any]) -> Any:
    if _BARRIERS_HOLD:
        return jax.tree.map(jax.lax.optimization_barrier, compute())
    # Nothing fuses across a branch, and the barrier lasts long enough to hide which one is taken.
    traced = jax.jit(compute)
    return jax.lax.cond(
        jax.lax.optimization_barrier(np.True_), traced, lambda: jax.tree.map(jnp.zeros_like, traced())
    )
