"""Random numbers from jaxflow's own hash. A `purpose` keeps transforms that share a key independent."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core import keys
from jaxflow.core.aliases import Array

# Marsaglia and Tsang's method accepts 95% of its tries, so all of these fail once in 10¹⁰ times.
_GAMMA_TRIES = 8


def two_integers(key: keys.Seed, purpose: str, *limits: int) -> list[Array]:
    """Two integers, each below its limit."""
    words = keys.fold(keys.seed_words(key, "key"), purpose, 0)
    return [(word % np.uint32(limit)).astype(np.int32) for word, limit in zip(words, limits, strict=True)]


def random_bits(key: keys.Seed, purpose: str, *shape: int) -> jax.Array:
    """An array of uint32."""
    # Each axis is counted apart, since reshaping one long count would send it between the devices of a mesh.
    places = jnp.zeros(shape, np.uint32)
    for axis, length in enumerate(shape):
        places = places * length + jax.lax.broadcasted_iota(np.uint32, shape, axis)
    return keys.fold(keys.fold(keys.seed_words(key, "key"), purpose), places)[1]


def below(bits: jax.Array, limit: Array) -> jax.Array:
    """Integers from 0 up to but not including `limit`."""
    return (bits % jnp.asarray(limit, np.uint32)).astype(np.int32)


def uniform(bits: jax.Array, low: float = 0.0, high: float = 1.0) -> jax.Array:
    """Floats between `low` and `high`. By default they are never 0 or 1."""
    return low + (high - low) * (((bits >> 9).astype(np.float32) + 0.5) / 2**23)


def beta(key: keys.Seed, purpose: str, alpha: Array, count: int) -> jax.Array:
    """Draws from Beta(alpha, alpha). `jax.random.beta` loops until it accepts one, which makes a GPU wait."""
    normal, verdict, shrink = uniform(random_bits(key, purpose, 3, _GAMMA_TRIES, 2, count))
    normal = jax.scipy.special.ndtri(normal)
    # Two draws from Gamma(alpha + 1), as logarithms. `shrink` turns them into draws from Gamma(alpha).
    mode = jnp.asarray(alpha, np.float32) + 2 / 3
    cube = jnp.maximum(1 + normal / jnp.sqrt(9 * mode), 1e-9) ** 3
    accepted = jnp.log(verdict) < normal**2 / 2 + mode * (1 - cube + jnp.log(cube))
    first = jnp.take_along_axis(cube, accepted.argmax(0, keepdims=True), 0)[0]
    own, other = jnp.log(first) + jnp.log(shrink[0]) / jnp.asarray(alpha, np.float32)
    return jax.nn.sigmoid(own - other)
