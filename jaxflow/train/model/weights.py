"""A model's arrays, by name, to and from plain safetensors."""

import collections
import difflib
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.columns import native
from jaxflow.core.device import is_traced, to_device
from jaxflow.core.errors import DataError, FileError, StateError, UsageError, listing
from jaxflow.core.keys import has_key_dtype
from jaxflow.core.meshes import chosen_sharding, mesh_of, no_mesh
from jaxflow.core.paths import Location, Paths, StorageOptions
from jaxflow.core.processes import Processes, from_host, whole
from jaxflow.core.tensor_files import Tensor, read_tensors, require_storable, widest_first
from jaxflow.train.aliases import Array
from jaxflow.train.model.weight_files import find_weights, write_weights

Rename: TypeAlias = Callable[[str, np.ndarray], tuple[str, Array] | Mapping[str, Array] | None]


def load(
    own: Mapping[str, Array],
    path: Paths,
    rename: Rename | None,
    strict: bool,
    storage_options: StorageOptions,
) -> list[Array]:
    """The values of `own`, each replaced by the file's and placed as it was."""
    if rename is not None and not callable(rename):
        raise UsageError(
            f"rename must be a function, not a {type(rename).__name__}.\n"
            "    write:  rename=lambda name, array: (names.get(name, name), array)"
        )
    files, match, loaded = find_weights(path, storage_options), _Match(own, strict), dict(own)
    if rename is None:  # The headers tell it all, so nothing is read in vain.
        for tensors in files.values():
            tensors[:] = [tensor for tensor in tensors if match.offer(tensor.name, tensor.name, tensor)]
        match.check(path)
    for file, tensors in files.items():
        for source, stored in read_tensors(file, tensors):
            for name, array in _renamed(rename, source, stored):
                if rename is None or match.offer(source, name, array):
                    with no_mesh():
                        loaded[name] = _placed(array, own[name], f"{source} in {file}")
    match.check(path)
    return list(loaded.values())


def save(arrays: Mapping[str, Array], target: Location, max_shard_bytes: int) -> None:
    """If the arrays span processes, all call this, and return once the leader has written them."""
    if is_traced(list(arrays.values())) or any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays.values()):
        raise UsageError(
            "save_weights needs values, so it cannot take shapes or run under jit, vmap or grad."
        )
    with no_mesh():
        arrays = widest_first({name: _storable(leaf) for name, leaf in arrays.items()})
        require_storable(arrays, target)
        shared = (x.sharding for x in arrays.values() if not getattr(x, "is_fully_addressable", True))
        processes = Processes(next(map(mesh_of, shared), None))
        values, failure = (_on_host(leaf) for leaf in arrays.values()), None
        with processes.failing_together():
            try:
                if processes.is_leader:
                    write_weights(target, arrays, values, max_shard_bytes)
            except FileError as error:
                if not processes.shared:
                    raise
                failure = str(error)
            if processes.shared:
                collections.deque(values, maxlen=0)  # Every process takes part in gathering each array.
                if failure := processes.first(failure):
                    processes.refuse(FileError(failure))


class _Match:
    """Compares the tensors that are offered with a model's own, and keeps what differs for one error."""

    def __init__(self, own: Mapping[str, Array], strict: bool) -> None:
        self._own, self._strict = own, strict
        self._sources: dict[str, str] = {}  # for each of the model's names that was offered, the file's
        self._extra: list[str] = []
        self._misshapen: list[str] = []

    def offer(self, source: str, name: str, tensor: Tensor | np.ndarray) -> bool:
        """Whether `tensor`, which the file calls `source`, fits the model's array of this `name`."""
        if name not in self._own:
            self._extra.append(name)
            return False
        if (other := self._sources.get(name)) is not None:
            raise UsageError(
                f"rename gave the name {name!r} to both {other} and {source}. Return None for one."
            )
        self._sources[name], like = source, _stored_like(self._own[name])
        fits = tensor.shape == like.shape and _kind(tensor.dtype) == _kind(like.dtype)
        if not fits:
            self._misshapen.append(
                f"{name} ({tensor.dtype}{list(tensor.shape)} given, {like.dtype}{list(like.shape)} needed)"
            )
        return fits

    def check(self, path: object) -> None:
        missing, extra = [name for name in self._own if name not in self._sources], self._extra
        if not self._strict and self._sources:
            # A mere shape has no value to keep.
            missing, extra = (
                [name for name in missing if isinstance(self._own[name], jax.ShapeDtypeStruct)],
                [],
            )
        found = {"missing from the file": missing, "not in the model": extra, "misshapen": self._misshapen}
        lines = [f"  {len(names)} {what}: {listing(names, str)}" for what, names in found.items() if names]
        if not lines:
            return
        if any(name.startswith(("model.params", "state.model.params")) for name in extra):
            lines.append("A file of ModelCheckpoint or Checkpoint is read by that class's own load.")
        elif extra and (near := difflib.get_close_matches(extra[0], missing, 1)):
            lines.append(f"Perhaps the file's {extra[0]} is the model's {near[0]}.")
        lines.append("rename= can change a tensor's name or layout, or return None to leave it out.")
        if self._strict:
            lines.append("With strict=False, missing arrays keep their values and extra ones are ignored.")
        raise StateError("\n".join([f"The weights in {path} do not fit this model.", *lines]))


def _renamed(rename: Rename | None, name: str, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    try:
        result = (name, array) if rename is None else rename(name, array)
    except Exception as error:
        error.add_note(f"rename was given {name}, which is {array.dtype}{list(array.shape)}.")
        raise
    pairs = () if result is None else result.items() if isinstance(result, Mapping) else [result]
    for pair in pairs:
        match pair:
            case (str(new), value) if hasattr(value, "dtype"):
                yield new, np.asarray(value)
            case _:
                raise UsageError(
                    f"rename must return (name, array), a dict of arrays by name, or None, but for {name} it "
                    f"returned a {type(result).__name__}.\n    write:  return new_name, array"
                )


def _kind(dtype: np.dtype) -> type:
    """Within a kind, dtypes are converted. Across kinds, as for quantised weights, that would give nonsense."""
    return next((kind for kind in (jnp.floating, jnp.complexfloating) if jnp.issubdtype(dtype, kind)), int)


def _stored_like(leaf: Array) -> jax.ShapeDtypeStruct:
    """The shape and dtype that a file's tensor must take on. A key is stored as its words."""
    if has_key_dtype(leaf):
        return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    kind = leaf if hasattr(leaf, "dtype") else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, jax.dtypes.canonicalize_dtype(kind.dtype))


def _placed(array: np.ndarray, like: Array, source: str) -> Array:
    array = _converted(array, _stored_like(like).dtype, source)
    if is_traced(like):  # as in the function that `fsdp` traces, which then splits such constants
        placed: Array = array
    elif (sharding := chosen_sharding(like)) is None:
        placed = to_device(array, source)
    else:
        placed = from_host(array, sharding).block_until_ready()  # or the host's copies could pile up
    return jax.random.wrap_key_data(placed, dtype=like.dtype) if has_key_dtype(like) else placed


def _converted(array: np.ndarray, dtype: np.dtype, source: str) -> np.ndarray:
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
        lost = result != array if _kind(dtype) is int else np.isfinite(array) & ~np.isfinite(result)
    if lost.any():
        raise DataError(
            f"{source} holds {array[lost][0]}, which does not fit the model's {dtype}. Give the model a wider "
            "dtype there; 64 bits need jax_enable_x64."
        )
    return result


def _storable(leaf: Array) -> Array:
    if has_key_dtype(leaf):
        return jax.random.key_data(leaf)
    if isinstance(leaf, jax.Array):
        return leaf
    return native(np.asarray(leaf, None if hasattr(leaf, "dtype") else jax.typeof(leaf).dtype))


def _on_host(leaf: Array) -> np.ndarray:
    # Through a copy: an array keeps the values that were fetched from it, and so the host would fill up.
    return jax.device_get(jnp.copy(whole(leaf))) if isinstance(leaf, jax.Array) else leaf
