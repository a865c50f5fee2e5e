"""A pass over a dataset, prepared for a compiled loop of training steps."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxflow.core.aliases import Address, Array, Block, Element, Json, TreeDef
from jaxflow.core.blocks import block_size, dense, rows_by_shape, take_rows
from jaxflow.core.device import default_device, narrow
from jaxflow.core.keys import Seed, run_key
from jaxflow.core.meshes import no_mesh
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import Spec, device_dtype, field_name, spec_bytes, spec_of
from jaxflow.data.functions.chain import Chain, Linked, Pending
from jaxflow.data.functions.deferred import Share, deferred
from jaxflow.data.functions.traced import weakly
from jaxflow.data.functions.traces import ShapeCount
from jaxflow.data.options import Settings
from jaxflow.data.protocol.pulling import first_addresses
from jaxflow.data.protocol.stage import Stage, rebuilt
from jaxflow.data.protocol.traits import Cost
from jaxflow.data.readers import placing
from jaxflow.data.readers.chunks import Chunk, Chunks, DeviceChunks, chunk_size, resident_leaves
from jaxflow.data.readers.host_chunks import HostChunking, HostChunks
from jaxflow.data.readers.jit import step_fetch
from jaxflow.data.readers.placing import Place
from jaxflow.data.readers.python import Reader
from jaxflow.data.readers.sharing import warn_if_unshared
from jaxflow.data.saved import states

_Kept = TypeVar("_Kept")
# An accelerator finds the addresses of so many batches at once: the most, unless they stand for more bytes.
_FEWEST_AHEAD, _MOST_AHEAD, _BYTES_AHEAD = 256, 4096, 2**28


@pytree
class Batches:
    """An argument for a compiled program, inside which `at(i)` gives a batch.

    For device data, `shared` holds the dataset's arrays, `own` the batches' addresses, and `program` the
    structure of their `Fetch`. For host data, `own` holds the columns that were read, `program` the functions
    still to apply, and `shared` their arrays.
    """

    shared: list[Element]
    own: Address | list[Array]
    program: TreeDef | Chain = static()
    sharding: NamedSharding | None = static()

    def replace(self, **changes: Element) -> "Batches":
        return dataclasses.replace(self, **changes)

    def at(self, index: Array) -> Element:
        pick = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
        one = jax.tree.map(lambda leaf: pick(leaf, index), self.own)
        if isinstance(self.program, Chain):
            batch = self.program.element(self.shared, one)
        else:
            batch = self.program.unflatten(self.shared)(one)
        if (sharding := self.sharding) is None:
            return batch
        return jax.tree.map(
            lambda leaf: jax.lax.with_sharding_constraint(leaf, placing.fitted(sharding, leaf.shape)), batch
        )


class Segment(NamedTuple):
    """The batches `batches.at(start)` to `batches.at(stop - 1)`, which have one shape."""

    batches: Batches
    start: int
    stop: int


class Feeder:
    """Makes chunks, as a rule of at most `steps` batches, and turns each into segments at a place."""

    def __init__(self, stage: Stage, settings: Settings, steps: int, place: Place) -> None:
        self._stage, self._settings, self._steps, self._place = stage, settings, steps, place
        self._sharding = place if isinstance(place, NamedSharding) else None
        self._where = place or ("default", default_device())

    def chunks(self, host: bool) -> Chunks:
        stage, settings = self._stage, self._settings
        if not host:
            size = self._chunk_size(stage.cost.address_bytes, self._device_steps())
            return DeviceChunks(stage, settings, size, _addresses)
        own_rows = placing.own_rows(self._place)
        raw = self._remembered(("deferred", self._where), lambda: deferred(stage, own_rows))
        if own_rows:
            self._remembered("warned", lambda: warn_if_unshared(stage, raw))
        size = self._most(raw.cost)
        deliver = functools.partial(self._host_segments, raw.pending, size)
        alone = self._sharding is None or self._sharding.is_fully_addressable
        chunking = HostChunking(raw.fetch_block, deliver, raw.cost, size, "measured" if alone else "fixed")
        return HostChunks(stage, settings, chunking)

    def segments(self, chunk: Chunk) -> list[Segment]:
        if chunk.start.on_host:
            return chunk.payload
        own, edges = self._put_whole(chunk.payload), itertools.accumulate(count for _, count in chunk.runs)
        return [
            Segment(self._device_batches(own, variant), stop - count, stop)
            for (variant, count), stop in zip(chunk.runs, edges, strict=True)
        ]

    def _device_batches(self, addresses: Address, variant: int) -> Batches:
        def placed() -> tuple[list[Array], TreeDef]:
            stage = jax.tree.structure(weakly(self._stage)).unflatten(resident_leaves(self._stage))
            arrays, structure = jax.tree.flatten(step_fetch(stage, variant))
            return list(map(self._put_once, arrays)), structure

        shared, structure = self._remembered(("fetch", self._where, variant), placed)
        return Batches(shared, addresses, structure, self._sharding)

    def _chunk_size(self, element_bytes: int, most: int) -> int:
        """A step is compiled for each size of chunk, so chosen rows get that of the data they were chosen from."""

        def unchosen(stage: Stage) -> Stage:
            is_fewer = (
                stage.dependencies.role == "select" and stage.extent.length < stage.inputs[0].extent.length
            )
            return stage.inputs[0] if is_fewer else stage

        whole = rebuilt(self._stage, unchosen)
        return chunk_size(whole, self._settings.chunk_bytes, element_bytes, most)

    def _device_steps(self) -> int:
        """A stream is searched in a loop of unknown count, for which a GPU drains its queue: so search seldom."""
        if placing.platform_of(self._place) == "cpu":
            return self._steps
        # A filter may hold all that it tests.
        fitting = _BYTES_AHEAD // max(self._stage.cost.element_bytes, 1)
        return max(_FEWEST_AHEAD, min(_MOST_AHEAD, fitting))

    def _most(self, cost: Callable[[], Cost]) -> int:
        if self._settings.eager:
            return 1
        return self._chunk_size(cost().element_bytes, self._steps)

    def _host_segments(self, pending: tuple[Pending, ...], most: int, block: Block) -> list[Segment]:
        """A host block on the devices, in order."""
        segments, count = {}, block_size(block)
        for group in rows_by_shape(jax.tree.leaves(block), count):
            columns, structure = jax.tree.flatten_with_path(block, is_leaf=_is_share)
            specs = tuple(_batch_spec(column, group[0]) for _, column in columns)
            chain, shared, sent = self._remembered(
                (self._where, structure, specs), functools.partial(self._link, pending, structure, specs)
            )
            # Arrays of one shape always have as many rows, so that the step is compiled once for it.
            weight = spec_bytes([specs[slot] for slot in sent])
            size = min(most, max(2 * self._settings.chunk_bytes // max(weight, 1), 1))
            for rows in np.split(group, range(size, len(group), size)):
                own = [
                    self._send(path, column if len(rows) == count else take_rows(column, rows), size)
                    if slot in sent
                    else None
                    for slot, (path, column) in enumerate(columns)
                ]
                batches = Batches(shared, own, chain, self._sharding)
                starts = np.flatnonzero(np.diff(rows, prepend=-2) > 1).tolist()
                for start, stop in itertools.pairwise([*starts, len(rows)]):
                    segments[rows[start]] = Segment(batches, start, stop)
        return [segments[row] for row in sorted(segments)]

    def _link(
        self, pending: tuple[Pending, ...], structure: TreeDef, specs: tuple[Spec, ...]
    ) -> tuple[Chain, list[Element], set[int]]:
        """The program for batches of one shape, its arrays, and the columns that it needs."""
        linked = Linked(pending, structure.unflatten(specs))
        sent = {slot for slot in (*linked.read, *linked.chain.outputs) if slot < linked.columns}
        shapes = self._remembered("shapes", lambda: ShapeCount("The training step"))
        shapes.note(tuple(specs[slot].shape for slot in sorted(sent)))
        return linked.chain, jax.tree.map(self._put_once, linked.constants), sent

    def _put_once(self, array: Array) -> Array:
        return self._remembered((self._where, id(array)), lambda: self._put_whole(array))

    def _send(self, path: jax.tree_util.KeyPath, column: Block, count: int) -> Array:
        """A column of batches of one shape, filled up to `count` of them."""
        label = f"A batch's {field_name(path[1:])}".replace("'s the element", "")
        rows, size = (column.rows, len(column.whole[0])) if _is_share(column) else (column, None)
        array = narrow(dense(rows, label), label)
        if len(array) < count:
            array = np.concatenate([array, np.zeros((count - len(array), *array.shape[1:]), array.dtype)])
        return self._put_batches(array, size)

    def _put_batches(self, batches: np.ndarray, size: int | None) -> Array:
        return placing.put_batches(batches, self._place, size)

    def _put_whole(self, tree: Element) -> Element:
        return jax.tree.map(lambda array: placing.put_whole(array, self._place), tree)

    def _remembered(self, name: Hashable, make: Callable[[], _Kept]) -> _Kept:
        """`make()`, kept with the stage so that later epochs need not repeat it."""
        kept = vars(self._stage).setdefault("_for_feeds", {})
        if name not in kept:
            kept[name] = make()
        return kept[name]


class Feed(Reader):
    """Hands out the batches of `iterate(seed, epoch)` as segments, from a `Feeder`'s chunks.

    They are split over `mesh`, or lie on that one device, or on the default one for None.
    """

    def __init__(
        self, dataset: Any, *, seed: Seed, epoch: int, steps: int, mesh: "Mesh | jax.Device | None" = None
    ) -> None:
        self._feeder = Feeder(dataset._stage, dataset._settings, steps, placing.place_of(mesh))
        self._segments: list[Segment] = []
        self._offset = 0
        super().__init__(dataset._stage, dataset._settings, run_key(seed, epoch))

    def _chunks_on(self, host: bool) -> Chunks:
        return self._feeder.chunks(host)

    def next(self, limit: int) -> Segment | None:
        """The next 1 to `limit` batches, or None at the end of the pass."""
        if not self._segments:
            with no_mesh():
                if (chunk := self._next_chunk()) is None:
                    return None
                self._segments, self._offset = self._feeder.segments(chunk)[::-1], 0
        batches, start, stop = self._segments.pop()
        if stop - start > limit:
            self._segments.append(Segment(batches, start + limit, stop))
            stop = start + limit
        self._offset += stop - start
        return Segment(batches, start, stop)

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


class _Rehearsal(Feeder):
    """Gives shapes in place of arrays, so its devices need not exist."""

    def first(self) -> Batches | None:
        stage = self._stage
        if stage.traits.runs_on_host:
            raw, (engine, addresses, count) = deferred(stage), first_addresses(stage, 1)
            if not count:
                return None
            block = raw.fetch_block(engine, addresses)
            return self._host_segments(raw.pending, self._most(raw.cost), block)[0].batches
        chunks = self.chunks(host=False)
        assert isinstance(chunks, DeviceChunks)
        return self.segments(chunks.outline())[0].batches if stage.extent.length else None

    def _put_batches(self, batches: np.ndarray, size: int | None) -> Array:
        sharding = self._sharding and placing.fitted(self._sharding, batches.shape[1:], stacked=True)
        return self._shape(batches, sharding)

    def _put_whole(self, tree: Element) -> Element:
        place = self._sharding
        return jax.tree.map(lambda x: self._shape(x, place and placing.sharding_of_whole(x, place)), tree)

    def _shape(self, array: Array, sharding: NamedSharding | None) -> jax.ShapeDtypeStruct:
        one = self._place and jax.sharding.make_single_device_sharding(self._place) if not sharding else None
        return jax.ShapeDtypeStruct(array.shape, device_dtype(array.dtype), sharding=sharding or one)

    def _remembered(self, name: Hashable, make: Callable[[], _Kept]) -> _Kept:
        return make()


def first_shapes(dataset: Any, *, steps: int, mesh: "Mesh | jax.Device | None") -> Batches | None:
    """The first batches of such a `Feed` as shapes with shardings, or None if it has none. At most one is read."""
    with no_mesh():
        return _Rehearsal(dataset._stage, dataset._settings, steps, placing.place_of(mesh)).first()


def _addresses(stage: Stage, addresses: Address) -> Address:
    return addresses


def _is_share(node: object) -> bool:
    return isinstance(node, Share)


def _batch_spec(column: Block, row: int) -> Spec:
    """That of a whole batch, with other processes' rows."""
    if not _is_share(column):
        return spec_of(column[row])
    own = spec_of(column.rows[row])
    return Spec((len(column.whole[row]), *own.shape[1:]), own.dtype)
