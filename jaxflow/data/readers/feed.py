"""A pass over a dataset, prepared for a compiled loop of training steps."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxflow.core.blocks import block_size, dense, rows_by_shape, take_rows
from jaxflow.core.device import narrow
from jaxflow.core.keys import run_key
from jaxflow.core.spec import field_name
from jaxflow.data.functions.deferred import deferred, finish
from jaxflow.data.functions.traced import weakly
from jaxflow.data.protocol.stage import Stage, pytree, static
from jaxflow.data.readers.chunks import DeviceChunks, HostChunks, chunk_size
from jaxflow.data.readers.jit import fetch_for_step
from jaxflow.data.readers.python import Reader
from jaxflow.data.saved import states


@pytree
class Batches:
    """An argument for a compiled program, inside which `at(i)` gives a batch.

    For device data, `shared` holds the dataset's arrays and `own` the batches' addresses.
    For host data, `own` holds the rows that were read, and `shared` the functions still to apply.
    """

    shared: Any
    own: Any
    structure: Any = static()
    form: int | None = static()
    mesh: Mesh | None = static()

    def replace(self, **changes: Any) -> "Batches":
        return dataclasses.replace(self, **changes)

    def at(self, index: Any) -> Any:
        one = jax.tree.map(
            lambda leaf: jax.lax.dynamic_index_in_dim(
                leaf, index, keepdims=False, allow_negative_indices=False
            ),
            self.own,
        )
        program = self.structure.unflatten(self.shared)
        batch = finish(program, one) if self.form is None else fetch_for_step(program, one, self.form)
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
    """Hands out the batches of `iterate(seed, epoch)` as segments, from chunks of at most `steps`."""

    def __init__(self, dataset: Any, *, seed: Any, epoch: Any, steps: int, mesh: Mesh | None = None) -> None:
        stage, settings = dataset._stage, dataset._settings
        chunks: DeviceChunks | HostChunks
        if stage.runs_on_host:
            reading, program = _remembered(
                stage, ("deferred", mesh), lambda: deferred(stage, _own_rows(mesh))
            )
            size = 1 if settings.eager else chunk_size(stage, settings.chunk_bytes, reading.footprint, steps)
            chunks = HostChunks(
                reading, settings, size, size, functools.partial(_by_shape, size=size, mesh=mesh)
            )
        else:
            program = weakly(stage)
            chunks = DeviceChunks(
                stage,
                settings,
                chunk_size(stage, settings.chunk_bytes, stage.address_bytes, steps),
                _addresses,
            )
        self._key = run_key(seed, epoch)
        super().__init__(stage, self._key, chunks)
        leaves, self._structure = jax.tree.flatten(program)
        self._shared = _remembered(stage, ("shared", mesh), lambda: _replicated(leaves, mesh))
        self._mesh, self._offset = mesh, 0
        self._segments: list[Segment] = []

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
        if isinstance(self._chunks, HostChunks):
            spans = [(own, None, start, stop) for own, start, stop in chunk.payload]
        else:
            own, ends = (
                _replicated(chunk.payload, self._mesh),
                np.cumsum([count for _, count in chunk.runs]).tolist(),
            )
            spans = [
                (own, form, end - count, end) for (form, count), end in zip(chunk.runs, ends, strict=True)
            ]
        self._offset = 0
        self._segments = [
            Segment(Batches(self._shared, own, self._structure, form, self._mesh), start, stop)
            for own, form, start, stop in reversed(spans)
        ]
        return True

    def _used(self) -> int:
        return self._offset

    def get_state(self, buffer: bytearray | None = None) -> dict[str, Any]:
        """With a `buffer`, the bytes of arrays are appended to it, and are not in the JSON."""
        self._seek()
        chunk = self._chunk
        at = self._chunks.at if chunk is None else chunk.position(min(self._used(), chunk.count))
        return states.to_json(self._stage, at, buffer)

    def set_state(self, state: dict[str, Any], buffer: np.ndarray | None = None) -> None:
        self._go_to(states.from_json(self._stage, state, buffer))

    def skip_to(self, count: int) -> None:
        """Go to `count` batches into this pass."""
        self._go_to(states.after(self._stage, self._key, count))

    def _go_to(self, at: states.Position) -> None:
        self._start, self._chunk, self._closed, self._segments = at, None, False, []
        self._seek()


def _addresses(stage: Stage, addresses: Any) -> Any:
    return addresses


def _remembered(stage: Stage, name: Any, make: Any) -> Any:
    """`make()`, kept with the stage so that later epochs need not repeat it."""
    kept = vars(stage).setdefault("_for_feeds", {})
    if name not in kept:
        kept[name] = make()
    return kept[name]


def _split(mesh: Any, shape: tuple[int, ...], axis: int) -> NamedSharding:
    """Over the mesh's first axis if that divides the array's `axis`, else whole on every device."""
    name = mesh.axis_names[0]
    divides = len(shape) > axis and shape[axis] % mesh.shape[name] == 0
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, name) if divides else PartitionSpec())


def _own_rows(mesh: Mesh | None) -> Any:
    """For several processes, a function from a batch's size to the rows that this one's devices hold."""
    if mesh is None or jax.process_count() == 1:
        return None

    def rows(size: int) -> np.ndarray:
        spans = _split(mesh, (size,), 0).addressable_devices_indices_map((size,)).values()
        return np.unique(np.concatenate([np.arange(size)[span] for span in spans]))

    return rows


def _placed(array: Any, sharding: NamedSharding) -> Any:
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, jax.device_get(array).__getitem__)


def _replicated(tree: Any, mesh: Mesh | None) -> Any:
    if mesh is None:
        return tree
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(
        lambda x: x if x.sharding.device_set == whole.device_set and x.committed else _placed(x, whole), tree
    )


def _by_shape(block: Any, size: int, mesh: Mesh | None) -> list[tuple[Any, int, int]]:
    """A host block on the device, as `(arrays, start, stop)` in order. Arrays have `size` rows, to compile once."""
    spans = []
    for rows in rows_by_shape(jax.tree.leaves(block), block_size(block)):

        def move(path: Any, column: np.ndarray, rows: np.ndarray = rows) -> Any:
            place = f"A batch's {field_name(path[1:])}".replace("'s the element", "")
            array = narrow(
                dense(column if len(rows) == len(column) else take_rows(column, rows), place), place
            )
            if len(rows) < size:
                array = np.concatenate([array, np.zeros((size - len(rows), *array.shape[1:]), array.dtype)])
            return jax.device_put(array) if mesh is None else _placed(array, _split(mesh, array.shape, 1))

        own = jax.tree.map_with_path(move, block)
        starts = np.flatnonzero(np.diff(rows, prepend=-2) > 1).tolist()
        spans += [
            (rows[start], own, start, stop)
            for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True)
        ]
    return [span[1:] for span in sorted(spans, key=lambda span: span[0])]
