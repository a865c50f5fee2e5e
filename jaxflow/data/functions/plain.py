"""A user's plain Python function, run over a block: row by row, or on batches. A worker process is sent this."""

import dataclasses
import itertools
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxflow.core.aliases import Array, Block, Element, ElementSpec
from jaxflow.core.blocks import block_size, column_of, elements_of, is_itemised, own_copy, own_leaf, take_rows
from jaxflow.core.columns import object_array
from jaxflow.core.errors import UsageError, WorkError
from jaxflow.core.padding import Masked
from jaxflow.core.pools import serving
from jaxflow.core.pools.pickling import Portable, Reduced, portable_error
from jaxflow.core.ragged import Ragged
from jaxflow.core.sequences import Sequences, compacted, lengths_of
from jaxflow.data.functions.calling import call, unmasked
from jaxflow.data.functions.records import MISFITS, Conformer, as_pytree

Keys = tuple[np.ndarray, np.ndarray] | None  # the halves of each row's key
RunAll = Callable[[Callable[[int], Any], range], list[Any]]  # `work` on each row number, in order


class Failure(Exception):
    """The function raised `error` on a row or, if it `misfits`, its result broke the spec."""

    def __init__(self, row: int, error: Exception, misfits: bool = False) -> None:
        self.row, self.error, self.misfits = row, error, misfits

    def __reduce__(self) -> Reduced:
        return Failure, (self.row, portable_error(self.error), self.misfits)


Part = Block | Failure


def in_turn(work: Callable[[int], Any], rows: range) -> list[Any]:
    results, progress = [], serving.progress
    for row in rows:
        progress[0] = row
        results.append(work(row))
    return results


@dataclasses.dataclass(frozen=True, eq=False)
class PlainFunction:
    function: Callable[..., object]
    conformer: Conformer
    batch_size: int | None
    # For each field of the input, whether a batch of it is a `Ragged` whatever its lengths.
    ragged: Sequence[bool]
    decides: bool = False  # It is a predicate.
    portable: Portable | None = None  # what is pickled in place of `function`

    @property
    def label(self) -> str:
        return self.conformer.label

    def __reduce__(self) -> Reduced:
        function = self.portable or self.function
        return PlainFunction, (function, self.conformer, self.batch_size, self.ragged, self.decides)

    def __call__(self, block: Block, keys: Keys, goes_on: bool, run_all: RunAll = in_turn) -> list[Part]:
        """The results in order: blocks, and a `Failure` for the first row that fails or, if it `goes_on`, each."""
        for leaf in jax.tree.leaves((block, self.conformer.spec)):
            if not hasattr(leaf, "dtype"):
                raise UsageError(
                    f"{self.label}: a worker does not know {type(leaf).__name__} as a pytree.\n"
                    "    define and register it in a module that workers can import, or use a dict or a NamedTuple"
                )
        try:
            if self.batch_size is None:
                return self._by_rows(block, keys, goes_on, run_all)
            starts = range(0, block_size(block), self.batch_size)
            return [*itertools.chain(*run_all(lambda start: self._batch_at(block, start, goes_on), starts))]
        except Failure as failure:
            return [failure]

    def sample(self, block: Block, keys: Keys) -> object:
        """The unchecked result on a block of one row, from which to learn the spec."""
        try:
            if self.batch_size is None:
                return self._on_element(own_copy(elements_of(block)[0]), keys, 0)
            return _first_row(self._on_batch(block))
        except WorkError:
            raise
        except Exception as error:
            return Failure(0, error)

    def _by_rows(self, block: Block, keys: Keys, goes_on: bool, run_all: RunAll) -> list[Part]:
        elements, checked = elements_of(block), self.conformer.checked
        holds_arrays = any(isinstance(column[0], np.ndarray) for column in jax.tree.leaves(block))
        # A small record, such as a line of JSON, costs little more than the calls on the way to its function.
        is_direct = not (holds_arrays or keys or self.decides or isinstance(block, Masked | tuple))

        def compute(row: int) -> Sequence[Array] | Failure:
            try:
                if is_direct:
                    result = self.function(elements[row])
                else:
                    result = self._on_element(
                        own_copy(elements[row]) if holds_arrays else elements[row], keys, row
                    )
            except WorkError:
                raise
            except Exception as error:
                return _given(Failure(row, error), goes_on)
            try:
                return checked(result)
            except MISFITS as error:
                return _given(Failure(row, error, misfits=True), goes_on)

        parts: list[Part] = []
        for kind, run in itertools.groupby(run_all(compute, range(len(elements))), type):
            rows = list(run)
            parts += rows if kind is Failure else [self.conformer.block(rows)]
        return parts

    def _on_element(self, element: Element, keys: Keys, row: int) -> object:
        if keys is None:
            result = call(self.function, unmasked(element))
        else:
            generator = np.random.Generator(np.random.PCG64([int(half[row]) for half in keys]))
            result = call(self.function, unmasked(element), generator)
        if self.decides:
            return result if type(result) is bool else self._decision(result, 0)
        return dataclasses.replace(element, data=result) if isinstance(element, Masked) else result

    def _batch_at(self, block: Block, start: int, goes_on: bool, size: int | None = None) -> list[Part]:
        batch = take_rows(block, slice(start, start + (size or self.batch_size)))  # type: ignore[operator]
        count, misfits = block_size(batch), False
        try:
            result, misfits = self._on_batch(batch), True
            return [self.conformer.columns(result)]
        except WorkError:
            raise
        except Exception as error:
            if count == 1:
                return [_given(Failure(start, error, misfits), goes_on)]
        return [
            part for row in range(start, start + count) for part in self._batch_at(block, row, goes_on, 1)
        ]

    def _on_batch(self, block: Block) -> Element:
        columns, structure = jax.tree.flatten(block)
        batch = structure.unflatten(map(_own_column, columns, self.ragged))
        result = as_pytree(call(self.function, unmasked(batch)))
        self._check_count(result, len(columns[0]))
        if self.decides:
            return self._decision(result, 1)
        if not isinstance(block, Masked):
            return result
        if isinstance(result, list):
            return [Masked(*pair) for pair in zip(result, block.mask, strict=True)]
        return Masked(result, block.mask)

    def _check_count(self, result: Element, count: int) -> None:
        for field in jax.tree.leaves(result, is_leaf=_is_list) or [result]:
            has_rows = (
                hasattr(field, "__len__")
                and not isinstance(field, str | bytes)
                and getattr(field, "ndim", None) != 0
            )
            if not has_rows or len(field) != count:
                found = f"{len(field)} results" if has_rows else reprlib.repr(field)
                raise WorkError(
                    f"{self.label} was given a batch of {count}, and returned {found}. With batch_size=, it must "
                    "return one result for each row: an array, a list or a jf.Ragged, or a tuple or dict of them.\n"
                    "    to drop rows use host_filter(), and to change their number batch().host_map().unbatch()"
                )

    def _decision(self, result: Array, rank: int) -> np.ndarray:
        """Anything but a boolean is a mistake in the predicate, which skipping records must not hide."""
        items = result if isinstance(result, list) and rank else [result]
        are_booleans = all(type(item) is bool or getattr(item, "dtype", None) == np.bool_ for item in items)
        if not are_booleans or np.ndim(result) != rank:
            raise WorkError(
                f"{self.label} must return one boolean for each element, not {reprlib.repr(result)}.\n"
                "    write a comparison, or bool(...)"
            )
        return np.asarray(result)[()]


def _given(failure: Failure, goes_on: bool) -> Failure:
    if not goes_on:
        raise failure
    return failure


def _is_list(node: object) -> bool:
    return isinstance(node, list)


def _own_column(column: Array, is_ragged: bool) -> Array:
    """A field of a batch, which the function may change: an array if its rows stack, else a `Ragged` if it can be."""
    if isinstance(column, Sequences):
        column = compacted(column)
        return Ragged(column.values, np.append(0, column.stops))
    if not is_itemised(column):
        return Ragged.from_list(column) if is_ragged else np.array(column)
    if not hasattr(column[0], "shape"):
        return np.array(column)
    rows = list(map(np.asarray, column))
    if len({row.shape[1:] for row in rows}) > 1:
        return object_array(map(own_leaf, rows))
    return Ragged.from_list(rows) if is_ragged or np.ptp(lengths_of(column)) else column_of(rows)


def _first_row(result: Element) -> object:
    def first(field: Array) -> object:
        if isinstance(field, Ragged):
            return field.read(np.arange(1))
        return field[0] if isinstance(field, list) else np.asarray(field)[0]

    return jax.tree.map(first, result, is_leaf=_is_list)


def ragged_fields(specs: Iterable[ElementSpec]) -> list[bool]:
    """For each field, whether any of these specs says that its rows are sequences of varying length."""
    fields = zip(*map(jax.tree.leaves, specs), strict=True)
    return [
        any(each.shape[:1] == (None,) and None not in each.shape[1:] for each in field) for field in fields
    ]
