"""A pass over a dataset, prepared for a compiled loop of training steps."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxflow.core.aliases import Address, Array, Block, Element, Json, TreeDef
from jaxflow.core.blocks import block_bytes, block_size, dense, rows_by_shape, take_rows
from jaxflow.core.device import narrow
from jaxflow.core.keys import Seed, run_key
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import field_name
from jaxflow.data.functions.deferred import OwnRows, Pending, deferred, finish
from jaxflow.data.functions.traced import ShapeCount, weakly
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.readers.chunks import Chunks, DeviceChunks, chunk_size
from jaxflow.data.readers.host_chunks import HostChunking, HostChunks
from jaxflow.data.readers.jit import fetch_for_step
from jaxflow.data.readers.python import Reader
from jaxflow.data.saved import states

Devices: TypeAlias = "Mesh | jax.Device | None"
_Kept = TypeVar("_Kept")


@pytree
class Batches:
    """An argument for a compiled program, inside which `at(i)` gives a batch.

    For device data, `shared` holds the dataset's arrays and `own` the batches' addresses.
    For host data, `own` holds the rows that were read, and `shared` the functions still to apply.
    """

    shared: list[Array]
    own: Address | Element
    structure: TreeDef = static()
    variant: int | None = static()
    mesh: Mesh | None = static()

    def replace(self, **changes: Element) -> "Batches":
        return dataclasses.replace(self, **changes)

    def at(self, index: Array) -> Element:
        one = jax.tree.map(
            lambda leaf: jax.lax.dynamic_index_in_dim(
                leaf, index, keepdims=False, allow_negative_indices=False
            ),
            self.own,
        )
        program = self.structure.unflatten(self.shared)
        batch = finish(program, one) if self.variant is None else fetch_for_step(program, one, self.variant)
        if self.mesh is None:
            return batch
        return jax.tree.map(
            lambda leaf: jax.lax.with_sharding_constraint(leaf, _split(self.mesh, leaf.shape, 0)), batch
        )


class Segment(NamedTuple):
    """The batches `batches.at(start)` to `batches.at(stop - 1)`, which have one shape."""

    batches: Batches
    start: int
    stop: int


class Feed(Reader):
    """Hands out the batches of `iterate(seed, epoch)` as segments, from chunks of at most `steps`.

    They are split over `mesh`, or lie on that one device, or on the default one for None.
    """

    def __init__(self, dataset: Any, *, seed: Seed, epoch: int, steps: int, mesh: Devices = None) -> None:
        self._steps, self._mesh, self._offset = steps, mesh, 0
        self._segments: list[Segment] = []
        super().__init__(dataset._stage, dataset._settings, run_key(seed, epoch))

    def _chunks_on(self, host: bool) -> Chunks:
        stage, settings, mesh = self._stage, self._settings, self._mesh
        chunks: Chunks
        program: Stage | tuple[Pending, ...]
        if host:
            raw = _remembered(stage, ("deferred", mesh), lambda: deferred(stage, _own_rows(mesh)))
            size = (
                1
                if settings.eager
                else chunk_size(stage, settings.chunk_bytes, raw.cost().element_bytes, self._steps)
            )
            shapes = _remembered(stage, "shapes", lambda: ShapeCount("The training step"))
            deliver = functools.partial(
                _by_shape, most=size, budget=settings.chunk_bytes, mesh=mesh, shapes=shapes
            )
            chunking = HostChunking(
                raw.fetch_block, deliver, raw.cost, size, "fixed" if _own_rows(mesh) else "measured"
            )
            program, chunks = raw.pending, HostChunks(stage, settings, chunking)
        else:
            size = chunk_size(stage, settings.chunk_bytes, stage.cost.address_bytes, self._steps)
            program, chunks = weakly(stage), DeviceChunks(stage, settings, size, _addresses)
        leaves, self._structure = jax.tree.flatten(program)
        self._shared = _remembered(stage, ("shared", mesh, host), lambda: _replicated(leaves, mesh))
        return chunks

    def next(self, limit: int) -> Segment | None:
        """The next 1 to `limit` batches, or None at the end of the pass."""
        if not self._segments and not self._refill():
            return None
        batches, start, stop = self._segments.pop()
        if stop - start > limit:
            self._segments.append(Segment(batches, start + limit, stop))
            stop = start + limit
        self._offset += stop - start
        return Segment(batches, start, stop)

    def _refill(self) -> bool:
        chunk = self._next_chunk()
        if chunk is None:
            return False
        if self._on_host:
            spans: list[tuple[Element, int | None, int, int]] = [
                (own, None, start, stop) for own, start, stop in chunk.payload
            ]
        else:
            own, ends = (
                _replicated(chunk.payload, self._mesh),
                np.cumsum([count for _, count in chunk.runs]).tolist(),
            )
            spans = [
                (own, variant, end - count, end)
                for (variant, count), end in zip(chunk.runs, ends, strict=True)
            ]
        self._offset, mesh = 0, self._mesh if isinstance(self._mesh, Mesh) else None
        self._segments = [
            Segment(Batches(self._shared, own, self._structure, variant, mesh), start, stop)
            for own, variant, start, stop in reversed(spans)
        ]
        return True

    def _used(self) -> int:
        return self._offset

    def get_state(self, buffer: bytearray | None = None) -> dict[str, Json]:
        """With a `buffer`, the bytes of arrays are appended to it, and are not in the JSON."""
        return states.to_json(self._stage, self._position(), buffer)

    def set_state(self, state: dict[str, Json], buffer: np.ndarray | None = None) -> None:
        self._go_to(states.from_json(self._stage, state, buffer))
        self._segments = []

    def skip_to(self, count: int) -> None:
        """Go to `count` batches into this pass."""
        self._go_to(states.after(self._stage, self._key, count))
        self._segments = []


def _addresses(stage: Stage, addresses: Address) -> Address:
    return addresses


def _remembered(stage: Stage, name: Hashable, make: Callable[[], _Kept]) -> _Kept:
    """`make()`, kept with the stage so that later epochs need not repeat it."""
    kept = vars(stage).setdefault("_for_feeds", {})
    if name not in kept:
        kept[name] = make()
    return kept[name]


def _split(mesh: Mesh, shape: tuple[int, ...], axis: int) -> NamedSharding:
    """Over the mesh's first axis if that divides the array's `axis`, else whole on every device."""
    name = mesh.axis_names[0]
    divides = len(shape) > axis and shape[axis] % mesh.shape[name] == 0
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, name) if divides else PartitionSpec())


def _own_rows(mesh: Devices) -> OwnRows:
    """For several processes, a function from a batch's size to the rows that this one's devices hold."""
    if not isinstance(mesh, Mesh) or jax.process_count() == 1:
        return None

    def rows(size: int) -> np.ndarray:
        spans = _split(mesh, (size,), 0).addressable_devices_indices_map((size,)).values()
        return np.unique(np.concatenate([np.arange(size)[span] for span in spans]))

    return rows


def _placed(array: Array, sharding: NamedSharding) -> jax.Array:
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, jax.device_get(array).__getitem__)


def _replicated(tree: Element, mesh: Devices) -> Element:
    if not isinstance(mesh, Mesh):
        return tree if mesh is None else jax.device_put(tree, mesh)
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(
        lambda x: x if x.sharding.device_set == whole.device_set and x.committed else _placed(x, whole), tree
    )


def _by_shape(
    block: Block, most: int, budget: int, mesh: Devices, shapes: ShapeCount
) -> list[tuple[Element, int, int]]:
    """A host block on the device, as `(arrays, start, stop)` in order.

    Arrays of one shape always have as many rows, so that the step is compiled once for it.
    """

    def move(path: jax.tree_util.KeyPath, column: np.ndarray, size: int) -> jax.Array:
        label = f"A batch's {field_name(path[1:])}".replace("'s the element", "")
        array = narrow(dense(column, label), label)
        if len(array) < size:
            array = np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])
        if isinstance(mesh, Mesh):
            return _placed(array, _split(mesh, array.shape, 1))
        return jax.device_put(array, mesh)

    spans, count = [], block_size(block)
    for group in rows_by_shape(jax.tree.leaves(block), count):
        first = take_rows(block, slice(group[0], group[0] + 1))
        shapes.note(tuple(np.shape(column[0]) for column in jax.tree.leaves(first)))
        size = min(most, max(2 * budget // max(block_bytes(first), 1), 1))
        for rows in np.split(group, range(size, len(group), size)):
            some = block if len(rows) == count else take_rows(block, rows)
            own = jax.tree.map_with_path(functools.partial(move, size=size), some)
            starts = np.flatnonzero(np.diff(rows, prepend=-2) > 1).tolist()
            spans += [
                (rows[start], own, start, stop) for start, stop in itertools.pairwise([*starts, len(rows)])
            ]
    return [span[1:] for span in sorted(spans, key=lambda span: span[0])]
