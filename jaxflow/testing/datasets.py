"""`check_dataset`: every way of reading a dataset is held to its first reading."""

import contextlib
import functools
import itertools
import json
import operator
import pickle
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized

import jax
import numpy as np

import jaxflow as jf
from jaxflow.core.aliases import Element
from jaxflow.testing.leaves import (
    as_array,
    fits,
    fits_device,
    is_text,
    leaf_difference,
    on_host,
    scale_of,
    spec_of,
)
from jaxflow.testing.readers import (
    closed,
    fed_to_loop,
    gathered,
    leaves_pickled,
    read_numpy,
    reduced,
    rows_of,
    scanned,
    stepped,
)

# The first reading is kept, up to these sizes, and the other readers are held to it.
_MOST_ELEMENTS, _MOST_BYTES = 10_000, 2**27
# Up to this many elements go through every reader, and are resumed at every position.
_SHORT = 64
_SPREAD, _AFTER_RESUMING = 12, 4
# Compiled readers cost a compilation for each shape.
_MOST_SHAPES = 2
_END = object()


def check_dataset(dataset: "jf.Dataset | jf.Source", expected: Iterable[Element] | None = None) -> None:
    """Test a pipeline: raise `AssertionError` unless all ways of reading it agree, and it resumes exactly.

    `dataset` may also be a `Source`. Its length and `element_spec` must be true. Floats may differ by rounding,
    and NaN equals NaN. Long or endless data is checked on its first elements and at a spread of positions.

    `expected` is the elements at seed 0 and epoch 0, or the first few if there is no end. Without it,
    a mistake that every reader shares, such as a lost last row, cannot be seen.

    Examples:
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
            for element in read_numpy(dataset):
                if len(self.elements) == most or size > _MOST_BYTES:
                    self.is_whole = False
                    break
                self.elements.append(jax.tree.map(on_host, element))
                size += sum(len(x) if is_text(x) else x.nbytes for x in jax.tree.leaves(self.elements[-1]))
        self.is_short = self.is_whole and len(self.elements) <= _SHORT
        self.head = range(min(len(self.elements), _SHORT))
        self.spread = sorted({*np.linspace(0, len(self.elements) - 1, _SPREAD).astype(int).tolist()})
        fields = [list(field) for field in zip(*map(jax.tree.leaves, self.elements), strict=False)]
        self.scales = list(map(scale_of, fields))
        self.fits_device = all(map(fits_device, fields))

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
                if not fits(leaf, spec):
                    raise AssertionError(
                        f"element_spec{jax.tree_util.keystr(path)} is {spec}, but element {position} has "
                        f"{spec_of(leaf)}. State a spec that fits every element, with None where a size varies."
                    )

    def against(self, expected: Iterable[Element]) -> None:
        may_not_end = not self.is_whole and self.cardinality < 0
        if may_not_end:
            expected = itertools.islice(expected, max(len(self.elements), operator.length_hint(expected)))
        elements = read_numpy(self.dataset)
        for position, wanted in enumerate(itertools.chain(expected, [] if may_not_end else [_END])):
            with _blaming("as_numpy_iterator()", range(position)):
                found = next(elements, _END)
            if problem := self._difference(found, wanted, same_dtypes=False):
                raise AssertionError(
                    f"as_numpy_iterator() differs from `expected` at element {position}: {problem}."
                )

    def iterators(self) -> None:
        dataset, every = self.dataset, range(len(self.elements))
        self.agree("A second as_numpy_iterator()", lambda: read_numpy(dataset), every, self.is_whole)
        self.agree("prefetch(0)", lambda: read_numpy(dataset.prefetch(0)), self.head, self.is_short)
        for size in (1, 1000):
            small = functools.partial(read_numpy, dataset.with_options(jf.Options(chunk_bytes=size)))
            self.agree(f"Options(chunk_bytes={size})", small, self.head, self.is_short)
        if self.fits_device:
            self.agree("iterate()", lambda: closed(dataset.iterate()), self.head, self.is_short)

        def while_reading_on() -> Iterator[Element]:
            return (pair[0] for pair in read_numpy(jf.Dataset.zip(dataset, dataset.skip(1))))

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
            return closed(iterator)

        for start, state in states.items():
            stop = count if self.is_short else min(start + _AFTER_RESUMING, count)
            read = functools.partial(resumed, state)
            self.agree(
                f"Resuming after {start} elements", read, range(start, stop), self.is_whole and stop == count
            )

    def indexing(self) -> None:
        # As bytes, elements of any shapes and dtypes can be asked for in one call.
        pickled = jf.Dataset.zip({"element": self.dataset}).host_map(
            leaves_pickled, element_spec=jf.Spec((), bytes)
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
        if not self.fits_device or any(is_text(x) or x.dtype.kind in "OMm" for x in leaves):
            return
        shapes = [tuple(x.shape for x in jax.tree.leaves(self.elements[i])) for i in self.head]
        count = max(n for n in range(len(shapes) + 1) if len(set(shapes[:n])) <= _MOST_SHAPES)
        ends = self.is_whole and count == len(self.elements)
        dataset, first = self.dataset if ends else self.dataset.take(count), range(count)
        self.agree("jf.loop", functools.partial(fed_to_loop, dataset), first, True)
        self.agree("reduce() under jit", functools.partial(reduced, dataset), first, True, optional=True)
        if len(set(shapes[:count])) == 1:
            self.agree("next() under jit", functools.partial(stepped, dataset), first, True, optional=True)
            self.agree("scan() under jit", functools.partial(scanned, dataset), first, True, optional=True)
            self.agree("to_arrays()", lambda: rows_of(dataset.to_arrays()), first, True)
            indices = [*first[::-1], 0]
            self.agree(
                "at() under jit", functools.partial(gathered, dataset, indices), indices, optional=True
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
            if problem := leaf_difference(as_array(leaf), as_array(other), scale, same_dtypes):
                return f"element{jax.tree_util.keystr(path)}{problem}"
        return None


@contextlib.contextmanager
def _blaming(reader: str, read_so_far: Sized | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        place = "" if read_so_far is None else f" after {len(read_so_far)} elements"
        raise AssertionError(f"{reader} raised{place}: {type(error).__name__}: {error}") from error
