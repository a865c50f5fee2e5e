"""Reading a dataset in Python."""

import abc
import functools
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxflow.core.aliases import Address, Array, Block, Element, Json
from jaxflow.core.blocks import block_of, block_size, elements_of, is_itemised, own_leaf, take_rows, to_numpy
from jaxflow.core.columns import object_array
from jaxflow.core.device import inside_jit
from jaxflow.core.engine import HostEngine
from jaxflow.core.heap import keep_freed_memory
from jaxflow.core.keys import Key
from jaxflow.core.meshes import no_mesh
from jaxflow.core.spec import spec_bytes
from jaxflow.data.functions.deferred import deferred
from jaxflow.data.functions.tiled import Tiles, finish_block
from jaxflow.data.functions.traced import weakly
from jaxflow.data.options import Settings
from jaxflow.data.protocol.keys import Randomness
from jaxflow.data.protocol.stage import Stage, usual_spec
from jaxflow.data.readers.chunks import Chunk, Chunks, DeviceChunks, chunk_size
from jaxflow.data.readers.host_chunks import HostChunking, HostChunks
from jaxflow.data.readers.jit import Carry, Step
from jaxflow.data.readers.separating import MOST_OUTPUTS, device_elements, most_separate, on_device, unstack
from jaxflow.data.saved import states
from jaxflow.data.saved.states import Position

_MOST_STACKED = 2**16
# A shorter pass over host data saves less, by moving its elements in groups, than compiling that costs.
_WORTH_COMPILING = 1024
# Asking whether JAX is tracing takes longer than handing out a small element, so only the first few ask.
_WATCHED_CALLS = 64


class Reader(abc.ABC):
    """A pass over chunks, with a position that can be saved."""

    def __init__(self, stage: Stage, settings: Settings, key: Key) -> None:
        self._stage, self._settings, self._key = stage, settings, key
        self._lock = threading.RLock()
        self._start: Position | None = Position(key, None, on_host=stage.traits.runs_on_host)
        self._chunk: Chunk | None = None
        self._closed = False
        self._use_engine(stage.traits.runs_on_host)
        keep_freed_memory()

    @abc.abstractmethod
    def _chunks_on(self, host: bool) -> Chunks: ...

    @abc.abstractmethod
    def _used(self) -> int:
        """How many of the current chunk's elements have been handed out."""

    def _use_engine(self, host: bool) -> None:
        self._chunks, self._on_host = self._chunks_on(host), host
        weakref.finalize(self, self._chunks.close)

    def _seek(self) -> None:
        if self._start is not None:
            with no_mesh():
                self._chunks.seek(self._start)
            self._start = None

    def _go_to(self, at: Position) -> None:
        self._start, self._chunk, self._closed = at, None, False
        if at.on_host != self._on_host:
            self._chunks.close()
            self._use_engine(at.on_host)
        self._seek()

    def _position(self) -> Position:
        self._seek()
        chunk = self._chunk
        return self._chunks.at if chunk is None else chunk.position(min(self._used(), chunk.count))

    def _next_chunk(self) -> Chunk | None:
        """The next chunk with elements in it, or None at the end."""
        if self._closed:
            return None
        self._seek()
        while self._chunk is None or not self._chunk.last:
            with no_mesh():
                self._chunk = self._chunks.next()
            if self._chunk.count:
                return self._chunk
        self._chunks.close()
        if self._chunk.error is not None:
            raise self._chunk.error
        return None

    @property
    def skipped(self) -> int:
        """How many records `ignore_errors` has left out, up to where this iterator has read ahead."""
        return self._chunks.skipped

    def close(self) -> None:
        """Stop reading ahead. Dropping the last reference to the iterator does this too."""
        self._closed = True
        self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class DatasetIterator(Reader):
    """What `iterate` and `as_numpy_iterator` return."""

    def __init__(self, stage: Stage, settings: Settings, key: Key, numpy: bool) -> None:
        self._numpy, self._given = numpy, stage
        super().__init__(stage, settings, key)
        self._left: Iterator[Element] = iter(())  # of the current chunk
        self._ready: Iterator[Element] = self._left  # the same, once the first calls have been watched
        self._calls = 0
        self._trace: object = get_opaque_trace_state()
        self.after_first: Callable[[], None] | None = None

    def _chunks_on(self, host: bool) -> Chunks:
        stage, settings = self._stage, self._settings
        if not host:
            most = _MOST_STACKED if self._numpy else most_separate(usual_spec(stage))
            return DeviceChunks(
                stage,
                settings,
                elements_in_a_chunk(stage, settings, most, host),
                _stacked if self._numpy else _separate,
            )
        size = elements_in_a_chunk(stage, settings, _MOST_STACKED if self._numpy else 1024, host)
        deliver: Callable[[Block], list[Element]]
        if self._numpy:
            fetch, deliver = fetcher(stage), _host_elements
        else:
            in_groups = not 0 <= stage.extent.length < _WORTH_COMPILING
            fetch = fetcher(stage, functools.partial(on_device, in_groups=in_groups))
            deliver = _group_mover(stage) if in_groups else device_elements
            size = size - size % MOST_OUTPUTS or size
        return HostChunks(stage, settings, HostChunking(fetch, deliver, lambda: stage.cost, size, "gradual"))

    def __iter__(self) -> "DatasetIterator":
        return self

    def __next__(self) -> Element:
        # Taking from a list's iterator is atomic, so threads need the lock only to refill it.
        for element in self._ready:
            return element
        self._warn_if_traced()
        with self._lock:
            while True:
                if self._calls and self.after_first and operator.length_hint(self._left):
                    notify, self.after_first = self.after_first, None
                    notify()
                for element in self._left:
                    self._calls += 1
                    self._ready = self._left if self._calls > _WATCHED_CALLS else self._ready
                    return element
                with no_mesh():
                    if (chunk := self._next_chunk()) is None:
                        raise StopIteration
                    self._left = iter(self._elements(chunk))

    def _warn_if_traced(self) -> None:
        if self._trace is not None and get_opaque_trace_state() != self._trace and inside_jit():
            self._trace = None
            warnings.warn(
                "next() was called on an iterator while JAX was tracing, as inside jit or lax.scan. It runs "
                "once, so the compiled code will see this one element at every step.\n"
                "    write:  ds.scan(step, initial),  or pass the element in as an argument",
                stacklevel=3,
            )

    def _elements(self, chunk: Chunk) -> list[Element]:
        return list(chunk.payload) if self._on_host else _device_elements(self._stage, chunk, self._numpy)

    def _used(self) -> int:
        assert self._chunk is not None
        return self._chunk.count - operator.length_hint(self._left)

    def get_state(self) -> dict[str, Json]:
        """The position after the last element handed out, as JSON-serialisable data."""
        with self._lock:
            return states.to_json(self._stage, self._position())

    def set_state(self, state: dict[str, Json]) -> None:
        """Carry on from a state of a pipeline built alike, with the seed and epoch that it had."""
        with self._lock:
            stage = states.stage_for(self._given, state)
            at = states.from_json(stage, state)
            if stage is not self._stage:
                self._stage = stage
                self._chunks.close()
                self._use_engine(at.on_host)
            self._go_to(at)
            self._ready, self._left, self.after_first = iter(()), iter(()), None


class _BlockReader(Reader):
    def _chunks_on(self, host: bool) -> Chunks:
        stage, settings = self._stage, self._settings
        size = elements_in_a_chunk(stage, settings, _MOST_STACKED, host)
        if not host:
            return DeviceChunks(stage, settings, size, _stacked)
        return HostChunks(
            stage, settings, HostChunking(fetcher(stage), lambda block: block, lambda: stage.cost, size)
        )

    def _used(self) -> int:
        return 0

    def __iter__(self) -> Iterator[Block]:
        with self:
            while (chunk := self._next_chunk()) is not None:
                if self._on_host:
                    yield chunk.payload
                elif self._stage.shapes.single:
                    yield take_rows(jax.device_get(chunk.payload[0]), slice(chunk.count))
                else:
                    yield block_of(_device_elements(self._stage, chunk, True), self._stage.describe())


def blocks(stage: Stage, settings: Settings, key: Key) -> Iterator[Block]:
    """A whole pass, as host blocks."""
    return iter(_BlockReader(stage, settings, key))


def elements_in_a_chunk(stage: Stage, settings: Settings, most: int, host: bool) -> int:
    if settings.eager:
        return 1
    cost = stage.cost
    # Host addresses are the lesser part, unless the pipeline has hundreds of inputs.
    others = [cost.address_bytes // 4] if host else [cost.address_bytes, spec_bytes(usual_spec(stage))]
    return chunk_size(stage, settings.chunk_bytes, max(cost.element_bytes, *others), most)


def _device_elements(stage: Stage, chunk: Chunk, numpy: bool) -> list[Element]:
    fetched, addresses = chunk.payload
    if numpy:
        fetched = elements_of(take_rows(jax.device_get(fetched), slice(chunk.count)))
    elements, start = list(fetched[: chunk.count]), 0
    for variant, count in chunk.runs:
        for row in range(start, start + count) if variant != stage.shapes.usual else ():
            element = _fetch_row(weakly(stage), variant, addresses, jax.device_put(np.int32(row)))
            elements[row] = jax.tree.map(lambda x: x[()], jax.device_get(element)) if numpy else element
        start += count
    return elements


def _stacked(stage: Stage, addresses: Address) -> tuple[Element, Address]:
    """Every element as if it had the usual shape, and the addresses of any that do not."""
    elements = jax.vmap(lambda address: stage.fetch(address, stage.shapes.usual))(addresses)
    return elements, None if stage.shapes.single else addresses


def _separate(stage: Stage, addresses: Address) -> tuple[list[Element], Address]:
    elements, kept = _stacked(stage, addresses)
    return unstack(elements), kept


@functools.partial(jax.jit, static_argnums=1)
def _fetch_row(stage: Stage, variant: int, addresses: Address, row: Array) -> Element:
    return stage.fetch(jax.tree.map(lambda leaf: leaf[row], addresses), variant)


def fetcher(
    stage: Stage, run: Callable[[Tiles], Block] = Tiles.to_host
) -> Callable[[HostEngine, Address], Block]:
    """`stage.fetch_block`, but with the pipeline's last maps left to `run`, on the default device."""
    raw = deferred(stage)
    if not raw.pending:
        return stage.fetch_block
    return lambda engine, addresses: finish_block(raw.pending, raw.fetch_block(engine, addresses), run)


def _group_mover(stage: Stage) -> Callable[[Block], list[Element]]:
    usual = functools.cache(lambda: {spec.shape for spec in jax.tree.leaves(usual_spec(stage))})
    return lambda block: device_elements(block, usual() if block_size(block) >= MOST_OUTPUTS else ())


def _host_elements(block: Block) -> list[Element]:
    def real(column: np.ndarray) -> np.ndarray:
        if not is_itemised(column) or (type(column) is np.ndarray and set(map(type, column)) <= {str, bytes}):
            return column
        return object_array(own_leaf(to_numpy(row)) for row in column)

    return elements_of(jax.tree.map(real, block))


def count_bare_read(randomness: Randomness) -> None:
    unique = list({token.identity: token for token, _ in randomness.draws}.values())
    for token in unique:
        token.bare_reads += 1
    if any(token.bare_reads > 1 for token in unique):
        warnings.warn(
            "A bare `for` loop always reads epoch 0, so this one repeats the order and draws of an earlier loop. "
            "For a fresh epoch write:  for batch in dataset.iterate(epoch=epoch)",
            stacklevel=3,
        )


def fold_in_python(iterator: DatasetIterator, step: Step, carry: Carry) -> tuple[Carry, Element]:
    outputs = []
    for element in iterator:
        carry, output = step(carry, element)
        outputs.append(output)
    return carry, jax.tree.map(lambda *each: jnp.asarray(np.stack(each)), *outputs) if outputs else None
