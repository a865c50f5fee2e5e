"""Checking what plain Python code yields against an element spec."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxflow.core.blocks import column_of, to_numpy
from jaxflow.core.errors import DataError, RecordError, UsageError
from jaxflow.core.spec import Spec, field_name, is_numeric, spec_bytes, spec_of

# A record that Python handles on its own counts as at least this many bytes, which keeps chunks short.
RECORD_BYTES = 2**14
# The spec is guessed from the first of this many records that can be read.
SPEC_TRIES = 100


class Conformer:
    """Holds a declared spec, or guesses one on first use from `samples`, which yields records or errors.

    Dtypes and ranks are enforced either way, sizes only where they were declared.
    """

    def __init__(self, label: str, declared: Any, samples: Callable[[], Iterator[Any]]) -> None:
        if declared is not None and not all(isinstance(leaf, Spec) for leaf in jax.tree.leaves(declared)):
            raise UsageError(
                f"{label}: element_spec must be a jf.Spec, or a tuple or dict of them, not {declared!r}."
            )
        self.label, self.guessed = label, declared is None
        self._spec, self._samples = declared, samples
        self._flat: Any = None

    def spec_or_none(self) -> Any:
        if self._spec is None:
            failures = []
            for sample in self._samples():
                if not isinstance(sample, Exception):
                    self._spec = jax.tree.map(lambda leaf: spec_of(to_numpy(leaf)), sample, is_leaf=_is_array)
                    break
                failures.append(sample)
            if self._spec is None and failures:
                raise failures[0]
        return self._spec

    @property
    def spec(self) -> Any:
        if self.spec_or_none() is None:
            raise DataError(
                f"{self.label} has no elements from which to learn their spec. Pass element_spec=."
            )
        return self._spec

    @property
    def footprint(self) -> int:
        return max(spec_bytes(self.spec_or_none()), RECORD_BYTES)

    def leaves(self, record: Any, describe: Callable[[], str]) -> tuple[Any, ...]:
        """The leaves of `record`, as copies of the right dtypes."""
        if self._flat is None:
            self._flat = jax.tree.flatten_with_path(self.spec)
        specs, structure = self._flat
        try:
            values = structure.flatten_up_to(record)
            return tuple(
                [self._leaf(value, path, spec) for value, (path, spec) in zip(values, specs, strict=True)]
            )
        except (ValueError, TypeError, OverflowError) as error:
            origin = "the spec of the first element" if self.guessed else "element_spec"
            raise RecordError(
                f"{self.label}: {describe()} does not fit {origin}, {self.spec}: {error}\n"
                "    repair the record, pass an element_spec= that fits all, or skip it with ignore_errors()"
            ) from error

    def block(self, rows: list[tuple[Any, ...]]) -> Any:
        return jax.tree.structure(self.spec).unflatten(
            [column_of(items) for items in zip(*rows, strict=True)]
        )

    def _leaf(self, value: Any, path: Any, spec: Spec) -> Any:
        if (
            isinstance(value, np.ndarray | np.generic)
            and value.dtype == spec.dtype
            and value.shape == spec.shape
        ):
            return np.array(value) if value.ndim else np.asarray(value)[()]
        leaf = to_numpy(value)
        if not isinstance(leaf, np.ndarray | np.generic | str | bytes):
            raise ValueError(f"{field_name(path)} is {value!r}, not an array, a number or text")
        found = spec_of(leaf)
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
            if cast is not None and (
                spec.dtype.kind not in "iub" or found.dtype == spec.dtype or (cast == leaf).all()
            ):
                return cast
        raise ValueError(f"{field_name(path)} is {found}" + (f" ({value!r})" if not found.shape else ""))


def _is_array(node: Any) -> bool:
    return node is None or isinstance(node, list)


def record_error(label: str, record: str, error: Exception) -> RecordError:
    failure = RecordError(
        f"{label} failed on {record}: {type(error).__name__}: {error}\n"
        "    repair the record, or skip such records with ignore_errors()"
    )
    failure.__cause__ = error
    return failure
