"""Checks for your own pipelines, sources and programs, to call from any test framework."""

import contextlib
import functools
import itertools
import json
import operator
import pickle
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf
from jaxflow.core.absent import absent_gpus

__all__ = ["absent_gpus", "check_dataset"]

Element = Any  # a pytree of arrays and text
Leaf = Any

# The first reading is kept, up to these sizes, and the other readers are held to it.
_MOST_ELEMENTS, _MOST_BYTES = 10_000, 2**27
# Up to this many elements go through every reader, and are resumed at every position.
_SHORT = 64
_SPREAD, _AFTER_RESUMING = 12, 4
# Compiled readers cost a compilation for each shape.
_MOST_SHAPES = 2
_END = object()


def check_dataset(dataset: "jf.Dataset | jf.Source", expected: Iterable[Element] | None = None) -> None:
    """Raise `AssertionError` unless every way of reading `dataset` agrees, and every resume is exact.

    `dataset` may also be a `Source`. Its length and `element_spec` must be true. Floats may differ by rounding,
    and NaN equals NaN. Long or endless data is checked on its first elements and at a spread of positions.

    `expected` is the elements at seed 0 and epoch 0, or the first few if there is no end. Without it,
    a mistake that every reader shares, such as a lost last row, cannot be seen.

    >>> jf.testing.check_dataset(jf.Dataset.range(5).batch(2), expected=[[0, 1], [2, 3], [4]])
    """
    if not isinstance(dataset, jf.Dataset):
        with _blaming("from_source()"):
            dataset = jf.Dataset.from_source(dataset)
    check = _Check(dataset)
    check.length()
    check.spec()
    if expected is not None:
        check.against(expected)
    check.iterators()
    check.resuming()
    if check.elements:
        check.indexing()
        check.compiled_readers()


class _Check:
    """A dataset, and what `as_numpy_iterator()` gave the first time."""

    def __init__(self, dataset: "jf.Dataset") -> None:
        self.dataset = dataset
        with _blaming("cardinality()"):
            self.cardinality = dataset.cardinality()
        self.elements: list[Element] = []
        self.is_whole, size = True, 0
        most = 4 * _SHORT if self.cardinality == jf.INFINITE else _MOST_ELEMENTS
        with _blaming("as_numpy_iterator()", self.elements):
            for element in _read(dataset):
                if len(self.elements) == most or size > _MOST_BYTES:
                    self.is_whole = False
                    break
                self.elements.append(jax.tree.map(_on_host, element))
                size += sum(len(x) if _is_text(x) else x.nbytes for x in jax.tree.leaves(self.elements[-1]))
        self.is_short = self.is_whole and len(self.elements) <= _SHORT
        self.head = range(min(len(self.elements), _SHORT))
        self.spread = sorted({*np.linspace(0, len(self.elements) - 1, _SPREAD).astype(int).tolist()})
        fields = [list(field) for field in zip(*map(jax.tree.leaves, self.elements), strict=False)]
        self.scales = list(map(_scale, fields))
        self.fits_device = all(map(_fits_device, fields))

    def length(self) -> None:
        stated, count = self.cardinality, len(self.elements)
        is_true = stated == count if self.is_whole else stated == jf.INFINITE or stated > count
        if stated != jf.UNKNOWN and not is_true:
            raise AssertionError(
                f"cardinality() is {'INFINITE' if stated == jf.INFINITE else stated}, but as_numpy_iterator() "
                f"gave {'' if self.is_whole else 'more than '}{count} elements."
            )

    def spec(self) -> None:
        if not self.elements:
            return
        with _blaming("element_spec"):
            declared = self.dataset.element_spec
        specs, structure = jax.tree.flatten_with_path(declared)
        for position, element in enumerate(self.elements):
            leaves, found = jax.tree.flatten(element)
            if found != structure:
                raise AssertionError(f"element_spec is {declared}, but element {position} is {found}.")
            for (path, spec), leaf in zip(specs, leaves, strict=True):
                if not _fits(leaf, spec):
                    raise AssertionError(
                        f"element_spec{jax.tree_util.keystr(path)} is {spec}, but element {position} has "
                        f"{_spec_of(leaf)}. State a spec that fits every element, with None where a size varies."
                    )

    def against(self, expected: Iterable[Element]) -> None:
        may_not_end = not self.is_whole and self.cardinality < 0
        if may_not_end:
            expected = itertools.islice(expected, max(len(self.elements), operator.length_hint(expected)))
        elements = _read(self.dataset)
        for position, wanted in enumerate(itertools.chain(expected, [] if may_not_end else [_END])):
            with _blaming("as_numpy_iterator()", range(position)):
                found = next(elements, _END)
            if problem := self._difference(found, wanted, same_dtypes=False):
                raise AssertionError(
                    f"as_numpy_iterator() differs from `expected` at element {position}: {problem}."
                )

    def iterators(self) -> None:
        dataset, every = self.dataset, range(len(self.elements))
        self.agree("A second as_numpy_iterator()", lambda: _read(dataset), every, self.is_whole)
        self.agree("prefetch(0)", lambda: _read(dataset.prefetch(0)), self.head, self.is_short)
        for size in (1, 1000):
            small = functools.partial(_read, dataset.with_options(jf.Options(chunk_bytes=size)))
            self.agree(f"Options(chunk_bytes={size})", small, self.head, self.is_short)
        if self.fits_device:
            self.agree("iterate()", lambda: _closed(dataset.iterate()), self.head, self.is_short)

        def while_reading_on() -> Iterator[Element]:
            return (pair[0] for pair in _read(jf.Dataset.zip(dataset, dataset.skip(1))))

        if len(self.elements) > 1:
            self.agree(
                "zip(dataset, dataset.skip(1)), which holds two batches at once,",
                while_reading_on,
                self.head[:-1],
            )

    def resuming(self) -> None:
        count = len(self.elements)
        stops = range(count + 1) if self.is_short else {1, count, *self.spread}
        states = {}
        with _blaming("get_state()"), contextlib.closing(self.dataset.as_numpy_iterator()) as iterator:
            for position in range(count + 1):
                if position in stops:
                    states[position] = json.dumps(iterator.get_state())
                next(iterator, None)

        def resumed(state: str) -> Iterator[Element]:
            iterator = self.dataset.as_numpy_iterator(seed=1, epoch=1)  # The state must bring its own.
            iterator.set_state(json.loads(state))
            return _closed(iterator)

        for start, state in states.items():
            stop = count if self.is_short else min(start + _AFTER_RESUMING, count)
            read = functools.partial(resumed, state)
            self.agree(
                f"Resuming after {start} elements", read, range(start, stop), self.is_whole and stop == count
            )

    def indexing(self) -> None:
        # As bytes, elements of any shapes and dtypes can be asked for in one call.
        pickled = jf.Dataset.zip({"element": self.dataset}).host_map(
            _pickled, element_spec=jf.Spec((), bytes)
        )
        structure = jax.tree.structure(self.elements[0])

        def unpickled(indices: Sequence[int]) -> Iterator[Element]:
            return (structure.unflatten(pickle.loads(each)) for each in pickled.at(np.array(indices), seed=0))

        scattered = np.random.default_rng(0).permutation(sorted({*self.head, *self.spread})).tolist()
        repeated = [*scattered[:3], *scattered[2::-1], scattered[0]]
        with _blaming("Indexing"):
            try:
                pickled.at(np.array([0]), seed=0)
            except jf.UsageError:
                return  # It can only be read in order.
            if self.cardinality > len(self.elements):
                list(unpickled([min(self.cardinality, 2**31 - 1) - 1]))
        for name, indices in [("in scattered order", scattered), ("with repeats", repeated)]:
            self.agree(f"Indexing {name}", functools.partial(unpickled, indices), indices)
        if self.fits_device:
            few = scattered[:3]
            self.agree("dataset[i]", lambda: (self.dataset[index] for index in few), few)

    def compiled_readers(self) -> None:
        leaves = jax.tree.leaves(self.elements[0])
        if not self.fits_device or any(_is_text(x) or x.dtype.kind in "OMm" for x in leaves):
            return
        shapes = [tuple(x.shape for x in jax.tree.leaves(self.elements[i])) for i in self.head]
        count = max(n for n in range(len(shapes) + 1) if len(set(shapes[:n])) <= _MOST_SHAPES)
        ends = self.is_whole and count == len(self.elements)
        dataset, first = self.dataset if ends else self.dataset.take(count), range(count)
        self.agree("jf.loop", functools.partial(_fed_to_loop, dataset), first, True)
        self.agree("reduce() under jit", functools.partial(_reduced, dataset), first, True, optional=True)
        if len(set(shapes[:count])) == 1:
            self.agree("next() under jit", functools.partial(_stepped, dataset), first, True, optional=True)
            self.agree("scan() under jit", functools.partial(_scanned, dataset), first, True, optional=True)
            self.agree("to_arrays()", lambda: _rows(dataset.to_arrays()), first, True)
            indices = [*first[::-1], 0]
            self.agree(
                "at() under jit", functools.partial(_gathered, dataset, indices), indices, optional=True
            )

    def agree(
        self,
        reader: str,
        read: Callable[[], Iterable[Element]],
        positions: Sequence[int],
        ends: bool = False,
        optional: bool = False,
    ) -> None:
        """`read()` must give the elements at `positions`, and with `ends` no more. An `optional` one may refuse."""
        found: list[Element] = []
        with _blaming(reader):
            try:
                found += itertools.islice(itertools.chain(read(), [_END]), len(positions) + ends)
            except jf.UsageError:
                if not optional:
                    raise
        for number, element in enumerate(found):
            is_extra = number == len(positions)
            position = len(self.elements) if is_extra else positions[number]
            if problem := self._difference(element, _END if is_extra else self.elements[position]):
                raise AssertionError(
                    f"{reader} differs from the first as_numpy_iterator() at element {position}: {problem}."
                )

    def _difference(self, found: Element, wanted: Element, same_dtypes: bool = True) -> str | None:
        if found is _END or wanted is _END:
            return None if found is wanted else "it has ended" if found is _END else "it should have ended"
        leaves, structure = jax.tree.flatten_with_path(found)
        try:
            others = structure.flatten_up_to(wanted)
        except (ValueError, TypeError):
            return f"it has the structure {structure}, unlike {reprlib.repr(wanted)}"
        for (path, leaf), other, scale in zip(leaves, others, self.scales, strict=False):
            if problem := _leaf_difference(_as_array(leaf), _as_array(other), scale, same_dtypes):
                return f"element{jax.tree_util.keystr(path)}{problem}"
        return None


@contextlib.contextmanager
def _blaming(reader: str, read_so_far: Sized | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        place = "" if read_so_far is None else f" after {len(read_so_far)} elements"
        raise AssertionError(f"{reader} raised{place}: {type(error).__name__}: {error}") from error


# Readers


def _closed(iterator: Any) -> Iterator[Element]:
    """The iterator's elements. It stops reading ahead once this is dropped."""
    with contextlib.closing(iterator):
        yield from iterator


def _read(dataset: "jf.Dataset") -> Iterator[Element]:
    yield from _closed(dataset.as_numpy_iterator())


def _pickled(wrapped: dict[str, Element]) -> bytes:
    return pickle.dumps([_on_host(leaf) for leaf in jax.tree.leaves(wrapped)])


def _rows(stacked: Element) -> Iterator[Element]:
    leaves, structure = jax.tree.flatten(stacked)
    columns = [leaf if isinstance(leaf, jf.Ragged) else _on_host(leaf) for leaf in leaves]
    return map(structure.unflatten, zip(*columns, strict=True))


class _Recorder:
    """Keeps the elements that compiled code is given, whatever their shapes."""

    def __init__(self) -> None:
        self._seen: dict[int, Element] = {}

    def record(self, count: jax.Array, element: Element) -> jax.Array:
        jax.debug.callback(self._keep, count, jax.tree.map(_without_key, element))
        return count + 1

    def _keep(self, count: jax.Array, element: Element) -> None:
        self._seen[int(count)] = jax.tree.map(np.array, element)

    def elements(self, count: jax.Array) -> list[Element]:
        jax.block_until_ready(count)
        jax.effects_barrier()
        return [self._seen[number] for number in range(int(count))]


def _fed_to_loop(dataset: "jf.Dataset") -> list[Element]:
    recorder = _Recorder()
    run = jf.loop(
        lambda count, x, _: (recorder.record(count, x), {}), np.int32(0), dataset, seed=0, verbose=0
    )
    return recorder.elements(run.state)


def _reduced(dataset: "jf.Dataset") -> list[Element]:
    recorder = _Recorder()
    return recorder.elements(jax.jit(lambda data: data.reduce(np.int32(0), recorder.record, seed=0))(dataset))


def _stepped(dataset: "jf.Dataset") -> Iterator[Element]:
    step = jax.jit(lambda data, state: data.next(state))
    state, element, ok = step(dataset, dataset.init(seed=0))
    while ok:
        yield element
        state, element, ok = step(dataset, state)


def _scanned(dataset: "jf.Dataset") -> Iterator[Element]:
    return _rows(jax.jit(lambda data: data.scan(lambda carry, x: (carry, x), 0, seed=0)[1])(dataset))


def _gathered(dataset: "jf.Dataset", indices: Sequence[int]) -> Iterator[Element]:
    return _rows(jax.jit(lambda data, at: data.at(at, seed=0))(dataset, np.array(indices, np.int32)))


# Leaves


def _is_text(leaf: Leaf) -> bool:
    return isinstance(leaf, str | bytes)


def _is_key(leaf: Leaf) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_key(leaf: Leaf) -> Leaf:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _on_host(leaf: Leaf) -> Leaf:
    """A copy that later reading cannot change."""
    return leaf if _is_text(leaf) else np.array(_without_key(leaf))


def _as_array(leaf: Leaf) -> np.ndarray:
    array = np.asarray(_without_key(leaf))
    return np.array(leaf, object) if array.dtype.kind in "UST" else array


def _spec_of(leaf: Leaf) -> "jf.Spec":
    array = _as_array(leaf)
    first = array.flat[0] if array.size else ""
    is_text = array.dtype == object and _is_text(first)
    return jf.Spec(array.shape, (str if isinstance(first, str) else bytes) if is_text else array.dtype)


def _is_same_on_device(first: np.dtype, second: np.dtype) -> bool:
    """Host data keeps 64 bits where the device has 32, and a mixture of the two has both."""
    return first == second or (
        first.kind == second.kind
        and first.kind in "iufc"
        and jax.dtypes.canonicalize_dtype(first) == jax.dtypes.canonicalize_dtype(second)
    )


def _fits(leaf: Leaf, spec: "jf.Spec") -> bool:
    if _is_key(spec):
        return True
    found = _spec_of(leaf)
    return (
        (_is_same_on_device(found.dtype, spec.dtype) or (0 in found.shape and spec.dtype.kind in "US"))
        and len(found.shape) == len(spec.shape)
        and all(size in (None, actual) for size, actual in zip(spec.shape, found.shape, strict=True))
    )


@functools.cache
def _rounding(dtype: np.dtype) -> float:
    """How far, relatively, two right computations in this dtype may differ."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    info = jnp.finfo(dtype)
    return float(info.eps) * (64 if info.bits >= 32 else 2)


def _flat(field: list[Leaf]) -> np.ndarray:
    return np.concatenate([leaf.reshape(-1) for leaf in field])


def _scale(field: list[Leaf]) -> float:
    """The size of a field's floats, up to 1. Beside it, what a subtraction leaves over is rounding."""
    if _is_text(field[0]) or not _rounding(field[0].dtype):
        return 0.0
    sizes = np.abs(_flat(field))
    return min(float(sizes[np.isfinite(sizes)].max(initial=0)), 1.0)


def _fits_device(field: list[Leaf]) -> bool:
    """False for integers that need 64 bits where JAX has 32, which only `as_numpy_iterator` can give."""
    if _is_text(field[0]) or field[0].dtype.kind not in "iu":
        return True
    values = _flat(field)
    return bool((values.astype(jax.dtypes.canonicalize_dtype(values.dtype)) == values).all())


def _leaf_difference(found: np.ndarray, wanted: np.ndarray, scale: float, same_dtypes: bool) -> str | None:
    if found.shape != wanted.shape and (same_dtypes or found.size or wanted.shape != found.shape[:1]):
        return f" has shape {found.shape}, not {wanted.shape}"
    dtypes = found.dtype, wanted.dtype
    if same_dtypes and not _is_same_on_device(*dtypes):
        return f" has dtype {found.dtype}, not {wanted.dtype}"
    if not found.size or (dtypes[0] == dtypes[1] and found.tobytes() == wanted.tobytes()):
        return None
    if _rounding(found.dtype) and wanted.dtype.kind not in "OMm":
        tolerance = max(map(_rounding, dtypes))
        with np.errstate(over="ignore", invalid="ignore"):
            # A float64 beyond float32's range is infinite on the device.
            narrowed = wanted.astype(found.dtype) if wanted.dtype.kind == found.dtype.kind else wanted
            wide = found.astype(complex), narrowed.astype(complex)
            same = np.isclose(*wide, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    else:
        same = (found == wanted) | ((found != found) & (wanted != wanted))
    if np.all(same):
        return None
    at = tuple(np.argwhere(~np.asarray(same))[0].tolist())
    shown = [
        reprlib.repr(array[at]) if array.dtype == object else str(array[at]) for array in (found, wanted)
    ]
    return f"{list(at) if at else ''} is {shown[0]}, not {shown[1]}"
