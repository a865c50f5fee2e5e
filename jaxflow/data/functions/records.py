"""Checking what plain Python code yields against an element spec."""

import contextlib
import reprlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxflow.core.aliases import Array, Block, Element, ElementSpec
from jaxflow.core.blocks import block_bytes, column_of, to_numpy
from jaxflow.core.engine import HostEngine
from jaxflow.core.errors import DataError, RecordError, UsageError
from jaxflow.core.spec import Spec, field_name, is_numeric, size_varies, spec_bytes, spec_of
from jaxflow.data.protocol.traits import Cost

# A record that Python handles on its own counts as at least this many bytes, which keeps chunks short.
RECORD_BYTES = 2**14
# The spec is guessed from the first of this many records that can be read.
SPEC_TRIES = 100
# A field that is None in this many records is taken to be None in all.
_NONE_TRIES = 8
# An endless dataset in which this many records in a row fail is taken to have no good ones.
MAX_FAILURES = 10_000
# These need no check, which would cost several times what reading a small record does.
_PYTHON_SCALARS = {(kind, np.dtype(kind)) for kind in (bool, int, float, str, bytes)}


class Conformer:
    """Holds a declared spec, or guesses one on first use from `samples`, which yields records or errors.

    Dtypes and ranks are enforced either way, sizes only where they were declared.
    """

    def __init__(
        self,
        label: str,
        declared: ElementSpec,
        samples: Callable[[], Iterator[object]],
        mend: str = "in your function",
    ) -> None:
        if declared is not None and not all(isinstance(leaf, Spec) for leaf in jax.tree.leaves(declared)):
            raise UsageError(
                f"{label}: element_spec must be a jf.Spec, or a tuple or dict of them, not {declared!r}."
            )
        self.label, self.guessed = label, declared is None
        self._spec, self._samples = declared, samples
        self._mend = mend
        self._flat: Any = None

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
            found = spec_of(_array(value, path))
            return (
                _Untyped(found.shape, found.dtype) if isinstance(value, list) and 0 in found.shape else found
            )

        try:
            spec = jax.tree.map_with_path(
                leaf_spec, _plain(record), is_leaf=lambda node: isinstance(node, list)
            )
            if not jax.tree.leaves(spec):
                raise ValueError(f"it is {record!r}, which holds no array")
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

    @property
    def cost(self) -> Cost:
        spec = self.spec_or_none()
        return Cost(max(spec_bytes(spec), RECORD_BYTES), is_guess=self.guessed or size_varies(spec))

    @property
    def declared(self) -> ElementSpec:
        return None if self.guessed else self._spec

    def leaves(self, record: object, describe: Callable[[], str]) -> tuple[Array, ...]:
        """The leaves of `record`, as copies of the right dtypes."""
        if self._flat is None:
            self._flat = jax.tree.flatten_with_path(self.spec)
        specs, structure = self._flat
        try:
            values = structure.flatten_up_to(_plain(record))
            return tuple(
                [self._leaf(value, path, spec) for value, (path, spec) in zip(values, specs, strict=True)]
            )
        except (ValueError, TypeError, OverflowError) as error:
            origin = "the spec of the first element" if self.guessed else "element_spec"
            raise RecordError(
                f"{self.label}: {describe()} does not fit {origin}, {self.spec}: {error}\n"
                f"    mend it {self._mend}, pass an element_spec= that fits all, or skip it with ignore_errors()"
            ) from error

    def computed(
        self,
        engine: HostEngine,
        owner: Hashable,
        compute: Callable[[int], tuple[Array, ...]],
        count: int,
        workers: int,
    ) -> Block:
        """The block whose row `i` has the leaves `compute(i)`, computed on the engine's threads."""
        self.spec_or_none()  # before the threads need it
        block = self.block(engine.run_all(owner, compute, range(count), workers))
        engine.note_bytes(block_bytes(block))
        return block

    def block(self, rows: list[tuple[Array, ...]]) -> Block:
        return jax.tree.structure(self.spec).unflatten(
            [column_of(items) for items in zip(*rows, strict=True)]
        )

    def _leaf(self, value: Array, path: jax.tree_util.KeyPath, spec: Spec) -> Array:
        if (
            isinstance(value, np.ndarray | np.generic)
            and value.dtype == spec.dtype
            and value.shape == spec.shape
        ):
            return np.array(value) if value.ndim else np.asarray(value)[()]
        if not spec.shape and (type(value), spec.dtype) in _PYTHON_SCALARS:
            return value if spec.dtype.kind in "US" else spec.dtype.type(value)
        leaf = _array(value, path)
        if isinstance(value, list) and not value and spec.shape and (self.guessed or not spec.shape[0]):
            return np.zeros([0, *(size or 0 for size in spec.shape[1:])], _host_dtype(spec))
        found = spec_of(leaf)
        if isinstance(spec, _Untyped) and 0 not in found.shape and found.dtype.kind != "f":
            raise ValueError(
                f"{field_name(path)} is {found}, but was empty in the first {SPEC_TRIES} records"
            )
        fits = len(found.shape) == len(spec.shape) and (
            self.guessed
            or all(size in (None, actual) for size, actual in zip(spec.shape, found.shape, strict=True))
        )
        if isinstance(leaf, str | bytes):
            if fits and found.dtype == spec.dtype:
                return leaf
        elif fits and spec.dtype.kind in "US":
            if found.dtype == spec.dtype or not leaf.size:
                return leaf.astype(object)
        elif (
            fits
            and spec.dtype != object
            and (not leaf.size or is_numeric(found.dtype) == is_numeric(spec.dtype))
        ):
            with np.errstate(invalid="ignore"):
                cast = leaf.astype(spec.dtype) if found.dtype.kind != "c" or spec.dtype.kind == "c" else None
                # A guessed dtype may not round an integer either, as float32 does an id.
                exact = spec.dtype.kind in "iub" or (self.guessed and found.dtype.kind in "iu")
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
    if isinstance(first, _Untyped) and type(later) is Spec and later.shape:
        return Spec((None, *later.shape[1:]), later.dtype)
    return first


def _plain(record: Element) -> Element:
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


def record_error(label: str, record: str, error: Exception) -> RecordError:
    failure = RecordError(
        f"{label} failed on {record}: {type(error).__name__}: {error}\n"
        "    repair the record, or skip such records with ignore_errors()"
    )
    failure.__cause__ = error
    return failure
