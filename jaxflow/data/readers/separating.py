"""Turning a stack of elements into device arrays of their own, with few dispatches."""

import functools
import itertools
from collections.abc import Container
from typing import Any

import jax
import numpy as np

from jaxflow.core.aliases import Block
from jaxflow.core.blocks import block_size, dense, elements_of, is_device_ready, is_itemised
from jaxflow.core.columns import object_array
from jaxflow.core.device import narrow
from jaxflow.core.spec import field_name, spec_bytes, spec_of
from jaxflow.data.functions.tiled import Tiles

# Each array handed out is an output of a compiled program, and outputs are slow to compile.
MOST_OUTPUTS = 32
# Beside a large element a dispatch costs little, and a chunk of several would leave the CPU's cache.
_SMALL_BYTES, _LARGE_BYTES = 2**16, 2**20


def most_separate(spec: Any) -> int:
    """How many elements one dispatch may hand out."""
    return 1 if spec_bytes(spec) >= _LARGE_BYTES else max(MOST_OUTPUTS // len(jax.tree.leaves(spec)), 1)


def unstack(elements: Any) -> list[Any]:
    """The rows of a pytree of traced arrays."""
    columns, structure = jax.tree.flatten(elements)
    count = block_size(elements)
    if spec_bytes(list(map(spec_of, columns))) >= count * _SMALL_BYTES:
        rows = zip(*map(jax.numpy.unstack, columns), strict=True)
    else:
        # Rows that XLA cannot see through share one compiled copy. Large ones are better written in place.
        columns, hidden = jax.lax.optimization_barrier((columns, list(np.arange(count, dtype=np.int32))))
        pick = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
        rows = zip(*([pick(column, row) for row in hidden] for column in columns), strict=True)
    return list(map(structure.unflatten, rows))


_compiled_unstack = jax.jit(unstack)


def on_device(tiles: Tiles, in_groups: bool) -> Block:
    """The block of a host pipeline's last maps, in which what they read or compute is an array on the device."""
    linked = tiles.linked
    slots = tuple(
        slot for slot in sorted(set(linked.chain.outputs)) if slot in (*tiles.computed, *linked.read)
    )
    specs = [linked.specs[slot] for slot in slots]
    tile = min(tiles.most, most_separate(specs)) if in_groups and slots else 1
    # A power of two, so that chunks are whole tiles.
    rows = itertools.chain.from_iterable(
        tiles.run(1 << tile.bit_length() - 1, slots, unstack) if slots else ()
    )
    return tiles.block(dict(zip(slots, map(object_array, zip(*rows, strict=True)), strict=True)))


def device_elements(block: Any, usual_shapes: Container[Any] = ()) -> list[Any]:
    """A host block's elements, with their numbers on the device. Text and dates stay as they are.

    Small rows of `usual_shapes` move in groups, which is faster but compiles once for each shape.
    """

    def move(path: Any, column: np.ndarray) -> np.ndarray:
        if isinstance(column[0], jax.Array) or not is_device_ready(column[0]):
            return column
        label = f"The dataset's {field_name(path)}".replace("'s the ", "'s ")
        column = (
            object_array(narrow(row, label) for row in column)
            if is_itemised(column)
            else narrow(column, label)
        )
        rows: list[jax.Array] = []
        for start in range(0, len(column), MOST_OUTPUTS):
            group = column[start : start + MOST_OUTPUTS]
            if len(group) == MOST_OUTPUTS and _are_small_and_usual(group, usual_shapes):
                rows += _compiled_unstack(dense(group, label))
            else:
                rows += jax.device_put(list(group))
        return object_array(rows)

    with jax.transfer_guard_host_to_device("allow"):
        return elements_of(jax.tree.map_with_path(move, block))


def _are_small_and_usual(rows: np.ndarray, usual_shapes: Container[Any]) -> bool:
    shape = rows[0].shape
    alike = not is_itemised(rows) or all(row.shape == shape for row in rows)
    return alike and shape in usual_shapes and rows[0].nbytes < _SMALL_BYTES
