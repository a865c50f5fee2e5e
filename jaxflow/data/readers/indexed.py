"""`at` and `ds[i]`: elements by index."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Array, Element
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.device import inside_jit, is_traced
from jaxflow.core.engine import HostEngine
from jaxflow.core.errors import OutOfRangeError, UsageError
from jaxflow.core.keys import Key
from jaxflow.core.meshes import no_mesh, unsplit
from jaxflow.data.functions.traced import with_eager
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.readers import jit
from jaxflow.data.readers.python import fetcher
from jaxflow.data.readers.separating import device_elements, on_device


def checked_indices(stage: Stage, indices: Array) -> Array:
    """`indices`, counted from the start. One out of range is an error or, if it is traced, is clamped."""
    if indices.dtype.kind not in "iu" and indices.size:
        raise UsageError(f"Indices into a dataset must be integers, not {indices.dtype}.")
    prefix = stage.extent.indexable_prefix
    size = prefix if stage.extent.indexable else 0
    if is_traced(indices):
        from_start = jnp.where(indices < 0, indices.astype(np.int32) + size, indices)
        return jnp.clip(from_start, 0, max(prefix - 1, 0))
    outside = indices[(indices < -size) | (indices >= prefix)]
    if outside.size:
        limit = f"a dataset of {size} elements" if stage.extent.indexable else f"0 to {prefix - 1}"
        raise OutOfRangeError(f"Index {outside.flat[0]} is outside {limit}.")
    return indices.astype(np.int64) % (size or MAX_INDEX)


def elements_at(stage: Stage, key: Key, indices: Array) -> Element:
    traced = is_traced(indices)
    indices = checked_indices(stage, unsplit(jnp.asarray(indices)) if traced else np.asarray(indices))
    on_host = stage.traits.host_reason or stage.traits.prefers_host
    if on_host and not (traced or inside_jit() or is_traced(key)):
        return _read_at(stage, key, indices)
    stage, indices = with_eager(stage, False), indices.astype(np.int32)
    jit.require_device(stage)
    variants = set(stage.shapes.known)
    if not stage.shapes.single and not traced and not is_traced((stage, key)):
        with jax.core.eval_context():
            variants = set(jit.variants_at(stage, key, indices).tolist()) or {stage.shapes.usual}
    elif not traced and stage.shapes.runs:
        kinds, counts = np.transpose(stage.shapes.runs)
        variants = set(kinds[np.searchsorted(np.cumsum(counts), indices.reshape(-1), "right")].tolist())
    if len(variants) != 1 or (traced and stage.shapes.open):
        jit.require_one_shape(stage, "at")
    return jit.elements_at(stage, key, indices, variants.pop())


def _read_at(stage: Stage, key: Key, indices: np.ndarray) -> Element:
    engine = HostEngine()
    with no_mesh():
        fetch = fetcher(stage, functools.partial(on_device, in_groups=False))
        elements = device_elements(fetch(engine, stage.locate(engine, key, indices.reshape(-1))))
    if not indices.ndim:
        return elements[0]

    def stack(*leaves: Array) -> Array:
        stacked = jnp.stack(leaves) if isinstance(leaves[0], jax.Array) else np.array(leaves, dtype=object)
        return stacked.reshape(indices.shape + stacked.shape[1:])

    return jax.tree.map(stack, *elements)
