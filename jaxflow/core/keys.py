"""Keys: 64 bits of randomness as two uint32 words, derived with an integer hash of our own.

Seeded orders are a stored format, and `jax.random`'s bits change with its flags, so nothing
here may change. Every function works alike on NumPy and JAX arrays.
"""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.errors import ArgumentError, UsageError, shown

Key = tuple[Any, Any]
Seed = int | jax.Array

_SIXTEEN, _THIRTEEN, _FIRST, _SECOND, _GOLDEN = np.uint32([16, 13, 0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9])


def word(value: Any) -> Any:
    """An int, integer array or label as uint32."""
    if isinstance(value, str):
        value = zlib.crc32(value.encode())
    return np.uint32(value & 0xFFFFFFFF) if isinstance(value, int) else value.astype(np.uint32)


def mix(x: Any) -> Any:
    """A bijection of uint32 in which each input bit reaches every output bit (MurmurHash3's constants)."""
    if isinstance(x, np.ndarray) and x.ndim:  # Only NumPy's scalars warn of overflow.
        return _mix(x)
    with np.errstate(over="ignore"):
        return _mix(x)


def _mix(x: Any) -> Any:
    x = x ^ (x >> _SIXTEEN)
    x *= _FIRST
    x ^= x >> _THIRTEEN
    x *= _SECOND
    x ^= x >> _SIXTEEN
    return x


def fold(key: Key, *values: Any) -> Key:
    """A key unrelated to `key`, and to its fold with any other values."""
    high, low = key
    with np.errstate(over="ignore"):
        for value in values:
            high = _mix(high ^ word(value)) + low
            low = _mix(low + _GOLDEN) ^ _mix(high)
    return high, low


def is_key(value: object) -> bool:
    """Whether this is an array of JAX's typed keys."""
    return isinstance(value, jax.Array) and has_key_dtype(value)


def has_key_dtype(value: object) -> bool:
    """Like `is_key`, but also for the mere shape of such an array."""
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def seed_words(seed: Any, name: str = "seed") -> Key:
    """A seed, which is an int or a JAX key and may be traced, as two words.

    `jax.random.key(n)` gives the words of `n`.
    """
    if isinstance(seed, int | np.integer) and not isinstance(seed, bool):
        if not 0 <= int(seed) < 2**64:
            raise ArgumentError(f"{name} must be between 0 and 2**64 - 1, not {seed}.")
        return word(int(seed) >> 32), word(int(seed))
    if isinstance(seed, jax.Array | np.ndarray):
        if seed.shape == () and jax.dtypes.issubdtype(seed.dtype, jnp.integer):
            if not isinstance(seed, jax.core.Tracer):
                return seed_words(int(jax.device_get(seed)), name)
            return word(seed >> 32) if seed.dtype.itemsize == 8 else word(0), word(seed)
        data = seed
        if seed.shape == () and is_key(seed):
            with jax.ensure_compile_time_eval():
                data = jax.random.key_data(seed)
        if data.dtype == np.uint32 and data.shape in ((2,), (4,)):
            data = data if isinstance(data, jax.core.Tracer) else jax.device_get(data)
            return fold((data[0], data[1]), *data[2:])
    raise UsageError(f"{name} must be an int or one JAX key, not {shown(seed)}.")


def run_key(seed: Any, epoch: Any) -> Key:
    """The key of one pass over a dataset."""
    return fold((word("jaxflow"), word("run")), *seed_words(seed), *seed_words(epoch, "epoch"))


def jax_key(key: Key) -> jax.Array:
    """`key` as a JAX key, the same whatever JAX's default generator is."""
    return jax.random.wrap_key_data(jnp.stack(key, axis=-1), impl="threefry2x32")
