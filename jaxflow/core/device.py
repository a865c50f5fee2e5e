"""Moving values to the device without silent loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Array, Element
from jaxflow.core.errors import DataError, UsageError
from jaxflow.core.keys import has_key_dtype
from jaxflow.core.spec import field_name, is_numeric, spec_of


def is_traced(tree: Any) -> bool:
    """Whether any leaf of `tree` is a tracer of `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def inside_jit() -> bool:
    """Whether JAX operations are being staged into a program, not run."""
    return isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


def default_device() -> "jax.Device":
    """Where JAX now puts an array that is given no device."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def host_device() -> "jax.Device":
    """This process's first CPU device, or the default device if `JAX_PLATFORMS` leaves the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return default_device()


def on_default_device(array: Array, force: bool = False) -> jax.Array:
    """`array` where a program on the default device can read it without a copy at each dispatch.

    One that was put on devices of its own draws the program there, and is only moved by `force`.
    """
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return jax.device_put(array)
    if not (force if array.committed else array.devices() != {default_device()}):
        return array
    if has_key_dtype(array):
        data = on_default_device(jax.random.key_data(array), force)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    # By way of the host, since a copy between devices would be bound to its device.
    return jax.device_put(to_host(array))


def to_host(tree: Element) -> Element:
    """A dataset's arrays as NumPy's, without the help of other processes: a reading thread cannot ask for it."""
    for array in jax.tree.leaves(tree):
        if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
            raise UsageError(
                f"An array of {spec_of(array)} is split over several processes, but a stage that runs in Python "
                "needs it in each.\n    give each process the whole of it, or leave out the host stages"
            )
    return jax.device_get(tree)


def narrow(value: Any, place: str) -> np.ndarray:
    """`value` as a NumPy array of the dtype JAX gives it, refusing integers that would wrap."""
    array = np.asarray(value)
    if not is_numeric(array.dtype):
        if array.dtype == object and array.size and all(isinstance(item, int) for item in array.flat):
            raise DataError(f"{place} holds integers beyond 64 bits, which not even jax_enable_x64 allows.")
        raise DataError(
            f"{place} holds {spec_of(array).dtype.name} values, and only numbers can go to a device. "
            "Drop it with map(), or turn it into numbers with host_map()."
        )
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if array.dtype.kind in "iu" and dtype.itemsize < array.dtype.itemsize and array.size:
        limits = np.iinfo(dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise DataError(
                    f"{place} holds {extreme}, which does not fit JAX's {dtype.name}.\n"
                    '    first call:  jax.config.update("jax_enable_x64", True)'
                )
    return array.astype(dtype, copy=False)


def to_device(tree: Any, place: str) -> Any:
    """A pytree of JAX arrays that later changes to `tree`'s NumPy arrays do not reach. Lists are arrays."""

    def move(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, list) and is_traced(leaf):
            leaf = jnp.asarray(leaf)
        if isinstance(leaf, jax.Array):
            return strong(leaf)
        with jax.ensure_compile_time_eval():
            return jax.device_put(_private_copy(narrow(leaf, f"{place}: {field_name(path)}")))

    return jax.tree.map_with_path(move, tree, is_leaf=lambda node: isinstance(node, list))


def strong(array: Any) -> Any:
    """`array` without a weak type, which would change the dtypes computed from it."""
    return jax.lax.convert_element_type(array, array.dtype) if jax.typeof(array).weak_type else array


def _private_copy(array: np.ndarray) -> np.ndarray:
    # A CPU device adopts a buffer aligned to 64 bytes, so this is the only copy made.
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
