"""The digests that stand for frozen parameters in a checkpoint. They are stored, so they may never change.

The devices compute them. Being sums, they are the same however an array is split.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.errors import StateError, UsageError, listing
from jaxflow.core.keys import is_key, mix, word
from jaxflow.core.meshes import no_mesh
from jaxflow.train.aliases import Array, State
from jaxflow.train.checkpoint.leaves import by_name
from jaxflow.train.state import parted_state


def frozen_by_name(state: State) -> dict[str, Array]:
    return by_name(parted_state(state)[1], "state.model.params")


def digest_of(array: Array) -> str:
    """16 hex digits. If `array` is split among processes, all must call this."""
    with no_mesh(), jax.transfer_guard("allow"):
        array = jax.random.key_data(array) if is_key(array) else jnp.asarray(array)
        sums = _sums(array.addressable_data(0) if array.is_fully_replicated else array)
        return "".join(f"{int(each):08x}" for each in jax.device_get(sums))


def check_base(saved: Mapping[str, str], digests: Mapping[str, str], source: str) -> None:
    """Refuse frozen parameters that are not those which the checkpoint was trained on."""
    if other := [name for name in saved if digests[name] != saved[name]]:
        raise StateError(
            f"{source} was trained on another base. It holds only a digest of each frozen parameter, and "
            f"{len(other)} of {len(saved)} have other values now: {listing(_short(other), str)}. Load the weights that "
            "the run began with, or use a new folder for a new run."
        )


def check_same_frozen(saved: Mapping[str, str], digests: Mapping[str, str], source: str) -> None:
    """`check_base`, for a run that is to go on, and so must freeze the same parameters."""
    if changed := sorted(saved.keys() ^ digests.keys()):
        raise StateError(
            f"{source} is from a run with another train_only: {listing(_short(changed), str)} would be frozen in only "
            "one of the two.\n    to go on from its weights, in a new folder:  model = checkpoint.load(model)"
        )
    check_base(saved, digests, source)


def check_loadable(saved: Mapping[str, str], own: Mapping[str, Array], source: str) -> None:
    """`check_base`, for the arrays of a model that is to get the checkpoint's others."""
    if any(isinstance(own[name], jax.ShapeDtypeStruct) for name in saved):
        raise UsageError(
            f"{source} does not hold the frozen parameters, so load needs their values, not shapes."
        )
    check_base(saved, {name: digest_of(own[name]) for name in saved}, source)


def _short(names: list[str]) -> list[str]:
    return [name.removeprefix("state.model.") for name in names]


@jax.jit
def _sums(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    words = _words(jax.device_put(array, jax.memory.Space.Device))
    index: Array = np.uint32(0)
    for axis in range(words.ndim):
        index += jax.lax.broadcasted_iota(np.uint32, words.shape, axis) * word(
            math.prod(words.shape[axis + 1 :])
        )
    hashed = mix(words ^ mix(index + np.uint32(1)))
    return hashed.sum(dtype=np.uint32), mix(hashed).sum(dtype=np.uint32)


def _words(array: jax.Array) -> jax.Array:
    """The bits of each value as a uint32, or as two along a new last axis if there are 64."""
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], -1)
    if array.dtype != bool:
        array = jax.lax.bitcast_convert_type(
            array, jnp.dtype(f"uint{min(jax.dtypes.itemsize_bits(array.dtype), 32)}")
        )
    return array.astype(np.uint32)
