"""`to_arrays`: a whole pass, stacked."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Array, Element
from jaxflow.core.blocks import dense, join, rows_by_shape
from jaxflow.core.device import inside_jit, is_traced, to_device
from jaxflow.core.errors import DataError, UsageError
from jaxflow.core.keys import Key
from jaxflow.core.ragged import Ragged
from jaxflow.core.spec import RaggedSpec, Spec, field_name, is_numeric
from jaxflow.data.options import Settings
from jaxflow.data.protocol.extent import UNKNOWN
from jaxflow.data.protocol.stage import Stage, walk
from jaxflow.data.readers import jit
from jaxflow.data.readers.python import blocks


def require_an_end(stage: Stage, reader: str) -> None:
    if stage.extent.endless:
        raise UsageError(
            f"{reader}() needs a dataset that ends.\n    put it before repeat(), or add .take(count)"
        )


def to_arrays(stage: Stage, settings: Settings, key: Key) -> Element:
    require_an_end(stage, "to_arrays")
    if stage.dependencies.role == "arrays":
        return jax.tree.structure(stage.spec).unflatten(stage.dependencies.arrays)
    length, traits = stage.extent.length, stage.traits
    traced = inside_jit() or (not traits.host_reason and is_traced((stage, key)))
    if traced:
        jit.require_one_shape(stage, "to_arrays")
        if length == UNKNOWN:
            raise UsageError("Inside jit, to_arrays() needs a dataset of known length. Use reduce().")
    if (traced or not (traits.host_reason or traits.prefers_host)) and stage.shapes.single and length >= 0:
        if (
            stage.extent.cursor_is_index
            and 0 < length * stage.cost.element_bytes <= 16 * settings.chunk_bytes
        ):
            return jit.elements_at(stage, key, jnp.arange(length, dtype=np.int32), stage.shapes.usual)
        if traced:
            return jit.fold(stage, settings, key, lambda carry, element: (carry, element), None)[1]
    pieces = list(blocks(stage, settings, key))
    if not pieces:
        pieces = [jax.tree.map(lambda s: np.zeros([0, *(n or 0 for n in s.shape)], s.dtype), stage.spec)]
    columns, structure = jax.tree.flatten_with_path(join(pieces))
    specs = [None] * len(columns) if settings.eager else jax.tree.leaves(stage.spec)

    def stacked(path: jax.tree_util.KeyPath, column: np.ndarray, spec: Spec | None) -> Array:
        varies = len(rows_by_shape([column], len(column))) > 1
        if isinstance(spec, RaggedSpec) or (settings.eager and varies and stage.shapes.single):
            return Ragged.from_list(column)
        if varies:
            raise DataError(
                f"to_arrays() cannot stack {field_name(path)}, whose shape varies. Call it before batch(), "
                "or batch with drop_remainder=True or pad_remainder=True."
            )
        return dense(column, "to_arrays()")

    leaves = [stacked(path, column, spec) for (path, column), spec in zip(columns, specs, strict=True)]
    arrays = structure.unflatten(leaves)
    on_device = all(isinstance(leaf, np.ndarray) and is_numeric(leaf.dtype) for leaf in leaves)
    from_host = any(not each.inputs and each.traits.host_reason for each in walk(stage))
    return to_device(arrays, "to_arrays()") if on_device and not from_host else arrays
