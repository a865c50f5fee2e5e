"""Each way of reading a dataset, as a plain sequence of elements."""

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jaxflow as jf
from jaxflow.core.aliases import Element
from jaxflow.testing.leaves import on_host, without_key


def closed(iterator: Any) -> Iterator[Element]:
    """The iterator's elements. It stops reading ahead once this is dropped."""
    with contextlib.closing(iterator):
        yield from iterator


def read_numpy(dataset: "jf.Dataset") -> Iterator[Element]:
    yield from closed(dataset.as_numpy_iterator())


def leaves_pickled(wrapped: dict[str, Element]) -> bytes:
    return pickle.dumps([on_host(leaf) for leaf in jax.tree.leaves(wrapped)])


def rows_of(stacked: Element) -> Iterator[Element]:
    leaves, structure = jax.tree.flatten(stacked)
    columns = [leaf if isinstance(leaf, jf.Ragged) else on_host(leaf) for leaf in leaves]
    return map(structure.unflatten, zip(*columns, strict=True))


class _Recorder:
    """Keeps the elements that compiled code is given, whatever their shapes."""

    def __init__(self) -> None:
        self._seen: dict[int, Element] = {}

    def record(self, count: jax.Array, element: Element) -> jax.Array:
        jax.debug.callback(self._keep, count, jax.tree.map(without_key, element))
        return count + 1

    def _keep(self, count: jax.Array, element: Element) -> None:
        self._seen[int(count)] = jax.tree.map(np.array, element)

    def elements(self, count: jax.Array) -> list[Element]:
        jax.block_until_ready(count)
        jax.effects_barrier()
        return [self._seen[number] for number in range(int(count))]


def fed_to_loop(dataset: "jf.Dataset") -> list[Element]:
    recorder = _Recorder()
    run = jf.loop(
        lambda count, x, _: (recorder.record(count, x), {}), np.int32(0), dataset, seed=0, verbose=0
    )
    return recorder.elements(run.state)


def reduced(dataset: "jf.Dataset") -> list[Element]:
    recorder = _Recorder()
    return recorder.elements(jax.jit(lambda data: data.reduce(np.int32(0), recorder.record, seed=0))(dataset))


def stepped(dataset: "jf.Dataset") -> Iterator[Element]:
    step = jax.jit(lambda data, state: data.next(state))
    state, element, ok = step(dataset, dataset.init(seed=0))
    while ok:
        yield element
        state, element, ok = step(dataset, state)


def scanned(dataset: "jf.Dataset") -> Iterator[Element]:
    return rows_of(jax.jit(lambda data: data.scan(lambda carry, x: (carry, x), 0, seed=0)[1])(dataset))


def gathered(dataset: "jf.Dataset", indices: Sequence[int]) -> Iterator[Element]:
    return rows_of(jax.jit(lambda data, at: data.at(at, seed=0))(dataset, np.array(indices, np.int32)))
