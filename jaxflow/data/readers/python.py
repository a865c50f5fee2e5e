"""Reading a dataset in Python."""

import functools
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxflow.core.blocks import block_of, block_size, elements_of, is_itemised, own_leaf, to_numpy
from jaxflow.core.columns import object_array
from jaxflow.core.device import inside_jit
from jaxflow.core.heap import keep_freed_memory
from jaxflow.core.keys import Key
from jaxflow.core.spec import spec_bytes
from jaxflow.data.options import Settings
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.readers.chunks import Chunk, DeviceChunks, HostChunks, chunk_size
from jaxflow.data.readers.separating import MOST_OUTPUTS, device_elements, most_separate, unstack
from jaxflow.data.saved import states
from jaxflow.data.saved.states import Position

_MOST_STACKED = 2**16
# A shorter pass over host data saves less, by moving its elements in groups, than compiling that costs.
_WORTH_COMPILING = 1024
# Asking whether JAX is tracing takes longer than handing out a small element, so only the first few ask.
_WATCHED_CALLS = 256


class Reader:
    """A pass over chunks, with a position that can be saved."""

    def __init__(self, stage: Stage, key: Key, chunks: DeviceChunks | HostChunks) -> None:
        self._stage, self._chunks = stage, chunks
        self._start: Position | None = Position(key, None)
        self._chunk: Chunk | None = None
        self._closed = False
        self._lock = threading.RLock()
        weakref.finalize(self, chunks.close)
        keep_freed_memory()

    def _used(self) -> int:
        """How many of the current chunk's elements have been handed out."""
        raise NotImplementedError

    def _seek(self) -> None:
        if self._start is not None:
            self._chunks.seek(self._start)
            self._start = None

    def _next_chunk(self) -> Chunk | None:
        """The next chunk with elements in it, or None at the end."""
        if self._closed:
            return None
        self._seek()
        while self._chunk is None or not self._chunk.last:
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
        return len(self._chunks.skipped)

    def get_state(self) -> dict[str, Any]:
        """The position after the last element handed out, as JSON-serialisable data."""
        with self._lock:
            self._seek()
            chunk = self._chunk
            at = self._chunks.at if chunk is None else chunk.position(min(self._used(), chunk.count))
            return states.to_json(self._stage, at)

    def set_state(self, state: dict[str, Any]) -> None:
        """Carry on from a state of a pipeline built alike, with the seed and epoch that it had."""
        self._start, self._chunk, self._closed = states.from_json(self._stage, state), None, False
        self._seek()

    def close(self) -> None:
        """Stop reading ahead. Dropping the last reference to the iterator does this too."""
        self._closed = True
        self._chunks.close()

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()


class DatasetIterator(Reader):
    """What `iterate` and `as_numpy_iterator` return."""

    def __init__(self, stage: Stage, settings: Settings, key: Key, numpy: bool) -> None:
        chunks: DeviceChunks | HostChunks
        if stage.runs_on_host:
            size = _size(stage, settings, _MOST_STACKED if numpy else 1024)
            size = size - size % MOST_OUTPUTS or size
            chunks = HostChunks(stage, settings, size, 1, _host_elements if numpy else _mover(stage))
        else:
            most = _MOST_STACKED if numpy else most_separate(stage.layout(stage.forms.known[0]))
            chunks = DeviceChunks(
                stage, settings, _size(stage, settings, most), _stacked if numpy else _separate
            )
        super().__init__(stage, key, chunks)
        self._numpy = numpy
        self._ready: Iterator[Any] = iter(())
        self.after_first: Callable[[], None] | None = None
        self._held_back: list[Any] = []
        self._trace: object = get_opaque_trace_state()
        self._watched = _WATCHED_CALLS

    def __iter__(self) -> "DatasetIterator":
        return self

    def __next__(self) -> Any:
        if self._watched > 0:
            self._watched -= 1
            self._warn_if_traced()
        # Taking from a list's iterator is atomic, so threads need the lock only to refill it.
        for element in self._ready:
            return element
        self._warn_if_traced()
        with self._lock, jax.core.eval_context():
            for element in self._ready:
                return element
            return self._refill()

    def _warn_if_traced(self) -> None:
        if self._trace is not None and get_opaque_trace_state() != self._trace and inside_jit():
            self._trace = None
            warnings.warn(
                "next() was called on an iterator while JAX was tracing, as inside jit or lax.scan. It runs "
                "once, so the compiled code will see this one element at every step.\n"
                "    write:  ds.scan(step, initial),  or pass the element in as an argument",
                stacklevel=3,
            )

    def _refill(self) -> Any:
        """The first of the next elements. The others are left ready."""
        if self._held_back:
            elements, self._held_back = self._held_back, []
        elif (chunk := self._next_chunk()) is None:
            raise StopIteration
        else:
            elements = self._elements(chunk)
            if self.after_first and chunk.start.before == 0:
                elements, self._held_back = elements[:1], elements[1:]
                return elements[0]
        if self.after_first:
            notify, self.after_first = self.after_first, None
            self._held_back = elements  # in case the warning is an error
            notify()
            self._held_back = []
        ready = iter(elements)
        first, self._ready = next(ready), ready
        return first

    def _elements(self, chunk: Chunk) -> list[Any]:
        if isinstance(self._chunks, HostChunks):
            return list(chunk.payload)
        fetched, addresses = chunk.payload
        if self._numpy:
            fetched = elements_of(jax.tree.map(lambda column: column[: chunk.count], jax.device_get(fetched)))
        elements, start = fetched[: chunk.count], 0
        for form, count in chunk.runs:
            for row in range(start, start + count) if form != self._stage.forms.known[0] else ():
                index = jax.device_put(np.int32(row))
                element = _fetch_row(self._chunks.structure, form, self._chunks.leaves, addresses, index)
                elements[row] = (
                    jax.tree.map(lambda x: x[()], jax.device_get(element)) if self._numpy else element
                )
            start += count
        return list(elements)

    def _used(self) -> int:
        assert self._chunk is not None
        return self._chunk.count - operator.length_hint(self._ready) - len(self._held_back)

    def set_state(self, state: dict[str, Any]) -> None:
        """Carry on from a state of a pipeline built alike, with the seed and epoch that it had."""
        with self._lock:
            super().set_state(state)
            self._ready, self._held_back, self.after_first = iter(()), [], None


def blocks(stage: Stage, settings: Settings, key: Key) -> Iterator[Any]:
    """A whole pass, as host blocks."""
    size = _size(stage, settings, _MOST_STACKED)
    if not stage.runs_on_host and not stage.forms.single:
        iterator = DatasetIterator(stage, settings, key, numpy=True)
        while elements := [element for _, element in zip(range(size), iterator, strict=False)]:
            yield block_of(elements, stage.describe())
        return
    on_host = stage.runs_on_host
    chunks = (
        HostChunks(stage, settings, size, size, lambda block: block)
        if on_host
        else DeviceChunks(stage, settings, size, _stacked)
    )
    with Reader(stage, key, chunks) as reader:
        while (chunk := reader._next_chunk()) is not None:
            yield (
                chunk.payload
                if on_host
                else jax.tree.map(lambda c, n=chunk.count: c[:n], jax.device_get(chunk.payload[0]))
            )


def _size(stage: Stage, settings: Settings, most: int) -> int:
    if settings.eager:
        return 1
    size = stage.footprint
    if not stage.runs_on_host:
        size = max(size, stage.address_bytes, spec_bytes(stage.layout(stage.forms.known[0])))
    return chunk_size(stage, settings.chunk_bytes, size, most)


def _stacked(stage: Stage, addresses: Any) -> Any:
    """Every element as if it had the usual form, and the addresses of any that do not."""
    elements = jax.vmap(lambda address: stage.fetch(address, stage.forms.known[0]))(addresses)
    return elements, None if stage.forms.single else addresses


def _separate(stage: Stage, addresses: Any) -> Any:
    elements, kept = _stacked(stage, addresses)
    return unstack(elements), kept


@functools.partial(jax.jit, static_argnums=(0, 1))
def _fetch_row(structure: Any, form: int, leaves: Any, addresses: Any, row: Any) -> Any:
    return structure.unflatten(leaves).fetch(jax.tree.map(lambda leaf: leaf[row], addresses), form)


def _mover(stage: Stage) -> Callable[[Any], list[Any]]:
    if 0 <= stage.length < _WORTH_COMPILING:
        return device_elements
    usual = functools.cache(lambda: {s.shape for s in jax.tree.leaves(stage.layout(stage.forms.known[0]))})
    return lambda block: device_elements(block, usual() if block_size(block) >= MOST_OUTPUTS else ())


def _host_elements(block: Any) -> list[Any]:
    def real(column: np.ndarray) -> np.ndarray:
        return object_array(own_leaf(to_numpy(row)) for row in column) if is_itemised(column) else column

    return elements_of(jax.tree.map(real, block))
