"""Running a traced function over a block of host elements: compiled, or one by one in eager mode."""

import functools
import math
import weakref
from typing import Any

import jax
import numpy as np

from jaxflow.core.aliases import Array, Block, Element, ElementSpec
from jaxflow.core.blocks import (
    block_of,
    block_size,
    dense,
    elements_of,
    is_itemised,
    merge_rows,
    own_copy,
    rows_by_shape,
    take_rows,
    to_numpy,
)
from jaxflow.core.device import narrow
from jaxflow.core.errors import DataError
from jaxflow.core.keys import Key, jax_key
from jaxflow.core.opaque import Opaque
from jaxflow.core.sequences import Measured, lengths_of
from jaxflow.core.spec import RaggedSpec, Spec, field_name, is_numeric, spec_bytes
from jaxflow.core.tracing import TracedFunction, is_opaque
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.protocol.stage import Stage, usual_spec, walk

# Blocks go through in tiles of one size, so that a function is compiled once for each shape
# and an element's bits do not depend on the size of the block it came in.
_TILE_BYTES = 2**19
_TILE_ROWS = 2048


def call_on_block(function: UserFunction, parent: Stage, block: Block, keys: Key | None = None) -> Block:
    """The block of `function`'s results on a block of `parent`'s elements."""
    if function.eager:
        extra: list[Array] = (
            [()] * block_size(block) if keys is None else [(jax_key(key),) for key in zip(*keys, strict=True)]
        )
        results = [
            _eager_element(function, parent, *pair) for pair in zip(elements_of(block), extra, strict=True)
        ]
        return block_of(results, function.label)
    declared = usual_spec(parent)
    passes_on = function.serves(declared)
    columns, structure = jax.tree.flatten(block)
    # The spec of each column that the function sees as opaque, else None.
    opaque = [
        spec
        if (is_opaque(spec) if passes_on else isinstance(spec, RaggedSpec) or not is_numeric(spec.dtype))
        else None
        for spec in jax.tree.leaves(declared)
    ]
    groups = rows_by_shape(
        [c for c, spec in zip(columns, opaque, strict=True) if spec is None], len(columns[0])
    )
    parts = []
    for rows in groups:
        some, their_keys = (columns, keys) if len(groups) == 1 else take_rows((columns, keys), rows)
        rows_spec = structure.unflatten([spec or _row_spec(c) for c, spec in zip(some, opaque, strict=True)])
        parts.append((rows, _call_compiled(function, rows_spec, some, their_keys)))
    return merge_rows(parts)


def _row_spec(column: np.ndarray) -> Spec:
    return (
        Spec(column[0].shape, column[0].dtype)
        if is_itemised(column)
        else Spec(column.shape[1:], column.dtype)
    )


def _call_compiled(
    function: UserFunction, rows_spec: ElementSpec, columns: list[Array], keys: Key | None
) -> Block:
    program, constants = function.program(rows_spec)
    if len(columns) in program.sources:
        raise DataError(
            f"{function.label} returns its key, which a host pipeline cannot hold.\n"
            "    return jax.random.key_data(key), and call wrap_key_data where it is used"
        )
    if None not in program.sources:
        return program.assemble([], columns)
    function.traces.compiled_for.note(program.inputs)
    size = len(columns[0])
    inputs: list[Array] = []
    for (path, spec), column, used in zip(
        jax.tree.leaves_with_path(rows_spec), columns, program.used, strict=False
    ):
        label = f"{function.label}: {field_name(path)}"
        if not used:
            inputs.append(None)
        elif is_opaque(spec):
            inputs.append(lengths_of(column).astype(np.int32))
        else:
            # from_tensors() gives one array for all rows, which must not be copied for each.
            is_shared = not is_itemised(column) and column.strides[0] == 0
            inputs.append(narrow(column[:1] if is_shared else dense(column, label), label))
    shared = tuple(each is not None and len(each) < size for each in inputs)
    weight = spec_bytes([spec for spec, one in zip(program.inputs, shared, strict=False) if not one])
    tile = min(
        2 ** int(math.log2(max(_TILE_BYTES / max(weight, spec_bytes(program.output), 1), 1))), _TILE_ROWS
    )
    tiles = []
    for start in range(0, size, tile):
        whole = start + tile <= size
        rows = slice(start, start + tile) if whole else np.minimum(np.arange(start, start + tile), size - 1)
        some = [each[0] if one else take_rows(each, rows) for each, one in zip(inputs, shared, strict=True)]
        tiles.append(
            _run_tile(
                _Compiled(program), shared, tile, *jax.device_put((constants, some, take_rows(keys, rows)))
            )
        )
    pieces = zip(*jax.device_get(tiles), strict=True)
    return program.assemble(
        [(each[0] if len(each) == 1 else np.concatenate(each))[:size] for each in pieces], columns
    )


class _Compiled:
    """A program as JAX's cache sees it: equal to any other that computes the same, and not kept alive.

    So a `map` that is built again for each inner dataset of a `flat_map` is compiled once.
    """

    def __init__(self, program: TracedFunction) -> None:
        self.program, self._key = weakref.ref(program), program.key

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Compiled) and self._key == other._key


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_tile(
    compiled: Any, shared: tuple[bool, ...], tile: int, constants: Array, inputs: Array, keys: Key
) -> Block:
    program = compiled.program()

    def one(inputs: list[Array], key: Key | None) -> list[Array]:
        return program.compute(constants, inputs if key is None else [*inputs, jax_key(key)])

    return jax.vmap(one, ([None if one else 0 for one in shared], 0), axis_size=tile)(inputs, keys)


def call_eagerly(
    function: UserFunction, parent: Stage, element: Element, *key: Array
) -> tuple[object, Element, dict[int, Array]]:
    """The raw result on one host element, the element as it was passed, and its host leaves by `id`."""
    leaves, structure = jax.tree.flatten(element)
    # Asking for a spec may trace an eager function, so only ask where there can be sequences.
    sources = [stage.spec for stage in walk(parent) if not stage.inputs]
    has_sequences = any(isinstance(spec, RaggedSpec) for spec in jax.tree.leaves(sources))
    specs = jax.tree.leaves(parent.spec) if has_sequences else [None] * len(leaves)

    def present(leaf: Array, spec: Spec | None) -> Array:
        if isinstance(spec, RaggedSpec):
            return np.asarray(leaf).view(Measured)
        try:
            return jax.device_put(narrow(leaf, function.label))
        except DataError:
            return leaf  # It cannot go to the device, but it may only be passed on.

    copies = own_copy(leaves)
    given = list(map(present, copies, specs))
    result, presented = function.traces.apply((structure.unflatten(given), *key))
    return result, presented, dict(zip(map(id, given), copies, strict=True))


def _eager_element(
    function: UserFunction, parent: Stage, element: Element, key: tuple[Array, ...]
) -> Element:
    result, presented, originals = call_eagerly(function, parent, element, *key)
    passed_on = {
        id(leaf): Opaque("") for leaf in jax.tree.leaves(presented) if not isinstance(leaf, jax.Array)
    }
    originals |= {id(stand_in): originals[leaf] for leaf, stand_in in passed_on.items()}
    result = jax.tree.map(lambda leaf: passed_on.get(id(leaf), leaf), result)
    result = function.traces.finish(result, presented, function.label)
    return jax.tree.map(lambda leaf: originals[id(leaf)] if id(leaf) in originals else to_numpy(leaf), result)
