"""Running a traced function over a block of host elements: compiled, or one by one in eager mode."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxflow.core.aliases import Array, Block, Element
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
from jaxflow.core.device import default_device, host_device, narrow, on_default_device
from jaxflow.core.errors import DataError
from jaxflow.core.keys import Key, jax_key
from jaxflow.core.lazy import blanks
from jaxflow.core.meshes import no_mesh
from jaxflow.core.opaque import Opaque
from jaxflow.core.sequences import Measured, lengths_of
from jaxflow.core.spec import RaggedSpec, Spec, field_name, spec_bytes, spec_of
from jaxflow.data.functions.chain import Chain, Linked, Pending
from jaxflow.data.functions.traced import UserFunction
from jaxflow.data.protocol.stage import Stage, walk
from jaxflow.data.protocol.unused import Leaves

# Blocks go through in tiles of one size, so that a function is compiled once for each shape
# and an element's bits do not depend on the size of the block it came in.
_TILE_BYTES = 2**19
_TILE_ROWS = 2048
# vmap unrolls a callback, such as jax.debug.print, so a whole tile of them would take a minute to compile.
_TILE_ROWS_WITH_EFFECTS = 4


def call_on_block(
    function: UserFunction, parent: Stage, block: Block, keys: Key | None = None, unused: Leaves = frozenset()
) -> Block:
    """The block of `function`'s results on a block of `parent`'s elements, computed on the host's CPU.

    The `unused` leaves of the result are not computed, but blank.
    """
    if function.eager:
        extra: list[Array] = (
            [()] * block_size(block) if keys is None else [(jax_key(key),) for key in zip(*keys, strict=True)]
        )
        results = [
            _eager_element(function, parent, *pair) for pair in zip(elements_of(block), extra, strict=True)
        ]
        return block_of(results, function.label)
    pending = Pending.of(function, parent)
    with no_mesh(), jax.default_device(host_device()):
        run = functools.partial(Tiles.to_host, force=True, unused=unused)
        return finish_block([pending], (block, (keys,)), run, pending.opaque)


def finish_block(
    pending: Sequence[Pending],
    raw: Block,
    run: Callable[["Tiles"], Block],
    opaque: Sequence[Spec | None] = (),
) -> Block:
    """The real elements, from deferred ones. `run` gets those of each shape, not counting `opaque` columns."""
    columns, structure = jax.tree.flatten(raw)
    hidden = [*opaque, *[None] * (len(columns) - len(opaque))]
    shaped = [
        c for c, spec in zip(columns, hidden, strict=True) if not (spec or isinstance(c[0], str | bytes))
    ]
    groups, parts = rows_by_shape(shaped, len(columns[0])), []
    for rows in groups:
        some = columns if len(groups) == 1 else take_rows(columns, rows)
        specs = structure.unflatten([spec or spec_of(c[0]) for c, spec in zip(some, hidden, strict=True)])
        linked = Linked(pending, specs)
        tiles = Tiles(linked, some, [path[1:] for path, _ in jax.tree.leaves_with_path(specs)])
        parts.append((rows, run(tiles) if linked.chain.calls else tiles.block({})))
    return merge_rows(parts)


class Tiles:
    """Columns whose rows have one shape, and the chain of functions to run over them."""

    def __init__(self, linked: Linked, columns: list[Block], paths: list[jax.tree_util.KeyPath]) -> None:
        for slot in linked.keys.keys() & linked.chain.outputs:
            raise DataError(
                f"{linked.keys[slot].label} returns its key, which a host pipeline cannot hold.\n"
                "    return jax.random.key_data(key), and call wrap_key_data where it is used"
            )
        if linked.functions:
            linked.functions[0].traces.compiled_for.note(
                tuple(linked.specs[slot] for slot in sorted(linked.read))
            )
        self.linked, self.size, self._columns = linked, len(columns[0]), columns
        self._inputs = [
            self._input(slot, path) if slot in linked.read else None for slot, path in enumerate(paths)
        ]
        self._shared = tuple(each is not None and len(each) < self.size for each in self._inputs)
        # The slots that come out of the program: the rest of the element is columns that are only passed on.
        self.computed = tuple(dict.fromkeys(slot for slot in linked.chain.outputs if slot >= linked.columns))

    def _input(self, slot: int, path: jax.tree_util.KeyPath) -> np.ndarray:
        column, label = self._columns[slot], f"{self.linked.read[slot].label}: {field_name(path)}"
        if None in self.linked.specs[slot].shape:
            return lengths_of(column).astype(np.int32)
        # from_tensors() gives one array for all rows, which must not be copied for each.
        is_shared = not is_itemised(column) and column.strides[0] == 0
        return narrow(column[:1] if is_shared else dense(column, label), label)

    @property
    def _has_effects(self) -> bool:
        programs = (call.compiled.program() for call in self.linked.chain.calls)
        return any(each and each.jaxpr.effects for each in programs)

    @property
    def most(self) -> int:
        """How many rows fit a tile."""
        linked = self.linked
        pairs = zip(self._inputs, self._shared, strict=True)
        sent = sum(each[:1].nbytes for each, shared in pairs if each is not None and not shared)
        weight = max(sent, spec_bytes([linked.specs[slot] for slot in self.computed]), 1)
        most = _TILE_ROWS_WITH_EFFECTS if self._has_effects else _TILE_ROWS
        return min(2 ** int(math.log2(max(_TILE_BYTES / weight, 1))), most)

    def run(
        self, tile: int, slots: tuple[int, ...], then: Callable[..., list[Array]] = list, force: bool = False
    ) -> list[list[Array]]:
        """For each tile, `then` of these slots, on the default device. The last is filled up with its last row."""
        pairs = zip(self.linked.functions, self.linked.constants, strict=True)
        constants = [[_resident(function, array, force) for array in arrays] for function, arrays in pairs]
        results = []
        with jax.transfer_guard_host_to_device("allow"):
            for start in range(0, self.size, tile):
                stop = start + tile
                rows = (
                    slice(start, stop)
                    if stop <= self.size
                    else np.arange(start, stop).clip(max=self.size - 1)
                )
                some = [
                    each if each is None else each[0] if shared else each[rows]
                    for each, shared in zip(self._inputs, self._shared, strict=True)
                ]
                results.append(_run_tile(self.linked.chain, slots, then, self._shared, tile, constants, some))
        return results

    def block(self, results: dict[int, Block]) -> Block:
        """The elements, given the columns of the slots that were computed."""
        chain = self.linked.chain
        return chain.structure.unflatten(
            results[slot][: self.size] if slot in results else self._columns[slot] for slot in chain.outputs
        )

    def to_host(self, force: bool = False, unused: Leaves = frozenset()) -> Block:
        """The elements as a host block, with blanks in the `unused` leaves."""
        needed = {slot for leaf, slot in enumerate(self.linked.chain.outputs) if leaf not in unused}
        blank = {slot: blanks(self.linked.specs[slot], self.size) for slot in set(self.computed) - needed}
        self.computed = tuple(slot for slot in self.computed if slot in needed)
        tiles = self.run(self.most, self.computed, force=force) if self.computed or self._has_effects else []
        pieces = zip(*jax.device_get(tiles), strict=True)
        columns = (each[0] if len(each) == 1 else np.concatenate(each) for each in pieces)
        return self.block(blank | dict(zip(self.computed, columns, strict=True)))


def _resident(function: UserFunction, array: Array, force: bool) -> Array:
    """An array that the function closes over, copied to the default device once if it must be."""
    force = force or not getattr(array, "is_fully_addressable", True)  # A reading thread runs no collectives.
    copies, name = vars(function).setdefault("_copies", {}), (id(array), default_device(), force)
    if name not in copies:
        copies[name] = on_default_device(array, force)
    return copies[name]


@functools.partial(jax.jit, static_argnums=range(5))
def _run_tile(
    chain: Chain,
    slots: tuple[int, ...],
    then: Callable[..., list[Array]],
    shared: tuple[bool, ...],
    tile: int,
    constants: list[list[Array]],
    inputs: list[Array],
) -> list[Array]:
    def one(inputs: list[Array]) -> list[Array]:
        values = chain.slots(constants, inputs)
        return [values[slot] for slot in slots]

    return then(jax.vmap(one, ([None if each else 0 for each in shared],), axis_size=tile)(inputs))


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
