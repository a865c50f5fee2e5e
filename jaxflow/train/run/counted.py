"""A loop of steps as accelerators want it: with a count that is compiled in, and few kernels for the figures."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from jaxflow.train.aliases import Array, PyTree, State

# step(steps taken, state, figures) -> (state, figures)
LoopStep = Callable[[Array, State, PyTree], tuple[State, PyTree]]

# XLA would unroll a loop of one turn, and might then round its step otherwise than in a longer loop.
_STAY_A_LOOP = {"skip-simplify-while-loops_trip-count-one": "true"}
_MOST_PACKED, _PACKED_DTYPES = 256, (np.float32, np.int32, np.bool_)


def counted_loop(count: int, step: LoopStep, state: State, figures: PyTree) -> tuple[State, PyTree]:
    """`count` steps. Between them the small figures lie in one array, since each array costs a kernel or two."""
    like, structure = jax.tree.flatten(figures)
    small = [n for n, leaf in enumerate(like) if leaf.size <= _MOST_PACKED and leaf.dtype in _PACKED_DTYPES]

    def pack(figures: PyTree) -> PyTree:
        leaves = jax.tree.leaves(figures)
        words = [_as(leaves[n], np.int32).reshape(-1) for n in small]
        others = [None if n in small else leaf for n, leaf in enumerate(leaves)]
        return jnp.concatenate([np.zeros(0, np.int32), *words]), others

    def unpack(packed: PyTree) -> PyTree:
        words, leaves = packed[0], list(packed[1])
        for n in small:
            own, words = jnp.split(words, [like[n].size])
            leaves[n] = _as(own.reshape(like[n].shape), like[n].dtype)
        return structure.unflatten(leaves)

    def turn(carry: PyTree) -> PyTree:
        taken, state, packed = carry
        state, figures = step(taken, state, unpack(packed))
        return taken + 1, state, pack(figures)

    # Not fori_loop, which JAX itself unrolls for one turn.
    start = np.int32(0), state, pack(figures)
    _, state, packed = jax.lax.while_loop(lambda carry: carry[0] < count, turn, start)
    return state, unpack(set_xla_metadata(packed, **_STAY_A_LOOP))  # marking its results marks the loop


def _as(array: jax.Array, dtype: type) -> jax.Array:
    """The same bits, or the same truth."""
    return array.astype(dtype) if np.bool_ in (array.dtype, dtype) else array.view(dtype)
