"""64-bit positions as two uint32 words, because a repeated stream outgrows JAX's 32-bit integers."""

from typing import Any

import numpy as np

from jaxflow.core.engine import Engine
from jaxflow.core.keys import word

Counter = tuple[Any, Any]
MAX_INDEX = 2**31 - 1


def counter(value: int = 0) -> Counter:
    return word(value >> 32), word(value)


def from_index(indices: Any) -> Counter:
    return word(0), word(indices)


def add(position: Counter, amount: Any) -> Counter:
    """`position + amount`, for an amount (or an array of them) from 0 to `MAX_INDEX`."""
    with np.errstate(over="ignore"):
        low = position[1] + word(amount)
        return position[0] + word(low < position[1]), low


def remaining(engine: Engine, position: Counter, stop: int) -> Any:
    """`stop - position`, clamped to between 0 and `MAX_INDEX`."""
    high, low = counter(min(stop, 2**64 - 1))
    with np.errstate(over="ignore"):
        past = (position[0] > high) | ((position[0] == high) & (position[1] > low))
        far = high - position[0] - word(low < position[1]) > 0
        near = engine.xp.minimum(low - position[1], word(MAX_INDEX))
    return engine.integer(engine.xp.where(past, word(0), engine.xp.where(far, word(MAX_INDEX), near)))
