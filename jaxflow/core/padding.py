"""Elements that carry padding, and say where it is."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Masked:
    """A batch with padded rows: `mask[i]` is true where row `i` of every array in `data` is real."""

    data: Any
    mask: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Padded:
    """Sequences padded at the end: row `i` of `data` has `length[i]` real steps.

    Examples:
        >>> Padded(np.zeros((2, 3)), np.array([1, 3])).mask.tolist()
        [[True, False, False], [True, True, True]]
    """

    data: Any
    length: Any

    @property
    def mask(self) -> Any:
        """True at the real steps; its shape is that of `length`, then the padded width."""
        xp = jnp if isinstance(self.length, jax.Array) else np
        length = xp.asarray(self.length)
        width = jax.tree.leaves(self.data)[0].shape[length.ndim]
        return xp.arange(width).reshape((1,) * length.ndim + (width,)) < length[..., None]
