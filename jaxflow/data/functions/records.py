"""Checking what plain Python code yields against an element spec."""

import contextlib
import dataclasses
import functools
import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import jax
import numpy as np

from jaxflow.core.aliases import Array, Block, Element, ElementSpec, TreeDef
from jaxflow.core.blocks import column_of, is_itemised, leaves_like, to_numpy
from jaxflow.core.columns import object_array
from jaxflow.core.errors import DataError, RecordError, UsageError, shown
from jaxflow.core.ragged import Ragged
from jaxflow.core.sequences import Sequences, compacted
from jaxflow.core.spec import RaggedSpec, Spec, field_name, is_numeric, size_varies, spec_bytes, spec_of
from jaxflow.data.protocol.traits import Cost

# A record that Python handles on its own counts as at least this many bytes, which keeps chunks short.
RECORD_BYTES = 2**14
# The spec is guessed from the first of this many records that can be read.
SPEC_TRIES = 100
# A field that is None in this many records is taken to be None in all.
_NONE_TRIES = 8
# An endless dataset in which this many records in a row fail is taken to have no good ones.
MAX_FAILURES = 10_000
# What `Conformer.checked` and `Conformer.columns` raise.
MISFITS = (ValueError, TypeError, OverflowError)
_REPAIR_RECORD = "repair the record, or skip such records with ignore_errors()"

Check = Callable[[Array], Array]  # from the value of one field to a leaf of an element


class Conformer:
    """Holds a declared spec, or guesses one on first use from `samples`, which yields records or errors.

    Dtypes and ranks are enforced either way, sizes only where they were declared.
    """

    def __init__(
        self,
        label: str,
        declared: ElementSpec,
        samples: Callable[[], Iterable[object]] = tuple,
        mend: str = "in your function",
    ) -> None:
        if declared is not None and not all(isinstance(leaf, Spec) for leaf in jax.tree.leaves(declared)):
            raise UsageError(
                f"{label}: element_spec must be a jf.Spec, or a tuple or dict of them, not {shown(declared)}."
            )
        self.label, self.guessed = label, declared is None
        self._spec, self._samples = declared, samples
        self._mend = mend

    def __getstate__(self) -> dict[str, object]:
        """With the spec learnt, so that a worker needs neither the samples nor the pipeline behind them."""
        state = {"label": self.label, "guessed": self.guessed, "_mend": self._mend}
        return state | {"_spec": self.spec_or_none(), "_samples": tuple}

    def spec_or_none(self) -> ElementSpec:
        if self._spec is None:
            self._spec = self._guess()
        return self._spec

    def _guess(self) -> ElementSpec:
        """The spec of the first record. For a None or an empty list, which tell no dtype, later ones are asked."""
        spec, failures = None, []
        for number, sample in enumerate(self._samples()):
            try:
                if isinstance(sample, Exception):
                    raise sample
                found = self._spec_of(sample, number)
            except RecordError as error:
                failures.append(error)
                continue
            with contextlib.suppress(ValueError):  # Reading names a record of another structure.
                spec = found if spec is None else jax.tree.map(_settled, spec, found, is_leaf=_is_none)
            leaves = jax.tree.leaves(spec, is_leaf=_is_none)
            if not any(
                isinstance(leaf, _Untyped) or (leaf is None and number < _NONE_TRIES) for leaf in leaves
            ):
                break
        if spec is None and failures:
            raise failures[0]
        return spec

    def _spec_of(self, record: object, number: int) -> ElementSpec:
        def leaf_spec(path: jax.tree_util.KeyPath, value: Array) -> Spec:
            if isinstance(value, Sequences):  # a row of a batch that was returned as a Ragged
                found = spec_of(value[0])
                return (RaggedSpec if value[0].size else _Untyped)((None, *found.shape[1:]), found.dtype)
            found = spec_of(_array(value, path))
            return (
                _Untyped(found.shape, found.dtype) if isinstance(value, list) and 0 in found.shape else found
            )

        try:
            spec = jax.tree.map_with_path(
                leaf_spec, as_pytree(record), is_leaf=lambda node: isinstance(node, list)
            )
            if not jax.tree.leaves(spec):
                raise ValueError(f"it is {shown(record)}, which holds no array")
        except (ValueError, TypeError) as error:
            raise RecordError(
                f"{self.label}: record {number} cannot be an element: {error}\n"
                f"    mend it {self._mend}, or skip it with ignore_errors()"
            ) from error
        return spec

    @property
    def spec(self) -> ElementSpec:
        if self.spec_or_none() is None:
            raise DataError(
                f"{self.label} has no elements from which to learn their spec. Pass element_spec=."
            )
        return self._spec

    def cost(self, least: int = RECORD_BYTES) -> Cost:
        spec = self.spec_or_none()
        return Cost(max(spec_bytes(spec), least), is_guess=self.guessed or size_varies(spec))

    @property
    def declared(self) -> ElementSpec:
        return None if self.guessed else self._spec

    def leaves(self, record: object, describe: Callable[[], str]) -> Sequence[Array]:
        """What `checked` gives, or an error that names the record."""
        try:
            return self.checked(record)
        except MISFITS as error:
            raise self.misfit_error(describe(), error) from error

    def checked(self, record: object) -> Sequence[Array]:
        """The leaves of `record` as `block` takes them: copies, whose values fit the dtypes."""
        structure, checks = self._checks
        values = leaves_like(structure, record if type(record) is dict else as_pytree(record))
        return list(map(operator.call, checks, values))

    def misfit_error(self, record: str, error: Exception) -> RecordError:
        origin = "the spec of the first element" if self.guessed else "element_spec"
        failure = RecordError(
            f"{self.label}: {record} does not fit {origin}, {self.spec}: {error}\n"
            f"    mend it {self._mend}, pass an element_spec= that fits all, or skip it with ignore_errors()"
        )
        failure.__cause__ = error
        return failure

    def block(self, rows: Sequence[Sequence[Array]]) -> Block:
        specs, structure = jax.tree.flatten(self.spec)
        return structure.unflatten(list(map(_stacked, zip(*rows, strict=True), specs)))

    def columns(self, batch: object) -> Block:
        """The block of a list of records, or of a batch that has all the rows of each field together."""
        if isinstance(batch, list):
            return self.block(list(map(self.checked, batch)))
        structure, checks = self._checks
        fields = zip(leaves_like(structure, batch), jax.tree.leaves_with_path(self.spec), checks, strict=True)
        return structure.unflatten(
            [self._column(field, path, spec, check) for field, (path, spec), check in fields]
        )

    def _column(self, field: Array, path: jax.tree_util.KeyPath, spec: Spec, check: Check) -> Array:
        if isinstance(field, Ragged) and spec.shape and (self.guessed or spec.shape[0] is None):
            rows = compacted(field.read(np.arange(len(field))))
            if not len(rows.values):
                return dataclasses.replace(rows, values=check([]))
            if rows.values.dtype == spec.dtype and rows.values.shape[1:] == spec.shape[1:]:
                return rows
            return dataclasses.replace(rows, values=check(rows.values))
        if not isinstance(field, list | Ragged) and not is_itemised(field := _array(field, path)):
            return _leaf(field, path, type(spec)((len(field), *spec.shape), spec.dtype), self.guessed)
        return _stacked(list(map(check, field)), spec)

    @cached_property
    def _checks(self) -> tuple[TreeDef, list[Check]]:
        fields, structure = jax.tree.flatten_with_path(self.spec)
        return structure, [self._check_of(path, spec) for path, spec in fields]

    def _check_of(self, path: jax.tree_util.KeyPath, spec: Spec) -> Check:
        """`_leaf`, behind a test for the commonest values, since it costs several times what parsing them does."""
        slowly = functools.partial(_leaf, path=path, spec=spec, guessed=self.guessed)
        dtype, shape = spec.dtype, spec.shape
        if isinstance(spec, _Untyped) or not isinstance(dtype, np.dtype) or dtype.kind not in "biufUS":
            return slowly
        if dtype.kind in "US":
            text = str if dtype.kind == "U" else bytes
            if shape == (None,) or (len(shape) == 1 and self.guessed):
                return lambda x: (
                    object_array(x) if type(x) is list and set(map(type, x)) == {text} else slowly(x)
                )
            if shape:
                return slowly
            return lambda x: x if isinstance(x, text) and not isinstance(x, np.generic) else slowly(x)
        if not shape:  # Python's numbers stay as they are, for `block` to convert all at once.
            if dtype.kind not in "iu":
                kinds = {bool if dtype.kind == "b" else float, dtype.type}
                return lambda x: x if type(x) in kinds else slowly(x)
            kinds, low, high = {int, dtype.type}, np.iinfo(dtype).min, np.iinfo(dtype).max
            return lambda x: x if type(x) in kinds and low <= x <= high else slowly(x)
        any_length = self.guessed or shape[0] is None

        def check(value: Array) -> Array:
            if type(value) is not np.ndarray and (type(value) is not list or len(shape) > 1):
                return slowly(value)
            try:
                array = np.array(value)
            except ValueError:
                return slowly(value)
            fits = array.shape == shape or (any_length and array.ndim and array.shape[1:] == shape[1:])
            return array if fits and array.dtype == dtype else slowly(value)

        return check


def _stacked(leaves: Sequence[Array], spec: Spec) -> np.ndarray:
    is_number = not spec.shape and spec.dtype.kind in "biuf"
    return np.array(leaves, spec.dtype) if is_number else column_of(leaves)


def _leaf(value: Array, path: jax.tree_util.KeyPath, spec: Spec, guessed: bool) -> Array:
    if isinstance(value, np.ndarray | np.generic) and value.dtype == spec.dtype and value.shape == spec.shape:
        return np.array(value) if value.ndim else np.asarray(value)[()]
    leaf = _array(value, path)
    if isinstance(value, list) and not value and spec.shape and (guessed or not spec.shape[0]):
        return np.zeros([0, *(size or 0 for size in spec.shape[1:])], _host_dtype(spec))
    found = spec_of(leaf)
    if isinstance(spec, _Untyped) and 0 not in found.shape and found.dtype.kind != "f":
        raise ValueError(f"{field_name(path)} is {found}, but was empty in the first {SPEC_TRIES} records")
    fits = len(found.shape) == len(spec.shape) and (
        guessed or all(size in (None, actual) for size, actual in zip(spec.shape, found.shape, strict=True))
    )
    if isinstance(leaf, str | bytes):
        if fits and found.dtype == spec.dtype:
            return leaf
    elif fits and spec.dtype.kind in "US":
        if found.dtype == spec.dtype or not leaf.size:
            return leaf.astype(object)
    elif (
        fits and spec.dtype != object and (not leaf.size or is_numeric(found.dtype) == is_numeric(spec.dtype))
    ):
        with np.errstate(invalid="ignore"):
            cast = leaf.astype(spec.dtype) if found.dtype.kind != "c" or spec.dtype.kind == "c" else None
            # A guessed dtype may not round an integer either, as float32 does an id.
            exact = spec.dtype.kind in "iub" or (guessed and found.dtype.kind in "iu")
            if cast is not None and (not exact or found.dtype == spec.dtype or (cast == leaf).all()):
                return cast
    raise ValueError(f"{field_name(path)} is {found}" + (f" ({value!r})" if not found.shape else ""))


class _Untyped(Spec):
    """The spec of a field that has only been seen as an empty list."""


def _is_none(node: object) -> bool:
    return node is None


def _settled(first: ElementSpec, later: ElementSpec) -> ElementSpec:
    if first is None:
        return later
    if isinstance(first, _Untyped) and type(later) in (Spec, RaggedSpec) and later.shape:
        return type(later)((None, *later.shape[1:]), later.dtype)
    return first


def as_pytree(record: Element) -> Element:
    """A mapping that JAX does not know, such as a tokeniser's result, would be read as the list of its keys."""
    is_unknown = (
        isinstance(record, Mapping) and not isinstance(record, dict) and jax.tree_util.all_leaves([record])
    )
    return dict(record) if is_unknown else record


def _array(value: Array, path: jax.tree_util.KeyPath) -> Array:
    try:
        leaf = None if isinstance(value, Mapping) else to_numpy(value)
    except ValueError as error:
        raise ValueError(f"{field_name(path)} is not one array ({error})") from error
    if not isinstance(leaf, np.ndarray | np.generic | str | bytes) or (
        isinstance(value, list) and spec_of(leaf).dtype == object and np.size(leaf)
    ):
        raise ValueError(f"{field_name(path)} is {reprlib.repr(value)}, not an array, a number or text")
    return leaf


def _host_dtype(spec: Spec) -> Array:
    return object if spec.dtype.kind in "US" else spec.dtype


def record_error(label: str, record: str, error: Exception, repair: str = _REPAIR_RECORD) -> RecordError:
    # Where the call is at fault, skipping would lose every record.
    advice = "" if isinstance(error, UsageError) else f"\n    {repair}"
    failure = RecordError(f"{label} failed on {record}: {type(error).__name__}: {error}{advice}")
    failure.__cause__ = error
    return failure
