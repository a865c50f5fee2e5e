"""Checking what is fed to a function against what it takes."""

import difflib
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxflow.core.device import is_traced, narrow
from jaxflow.core.errors import ArgumentError, DataError, listing
from jaxflow.core.spec import Spec, is_numeric


def unknown_name(what: str, name: Any, known: Collection[str], hint: str = "") -> ArgumentError:
    """The error for a name that does not exist, listing those that do."""
    close = difflib.get_close_matches(str(name), known, 3)
    guess = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    return ArgumentError(f"There is no {what} {name!r}.{guess} The {what}s are: {listing(known)}.{hint}")


def conform(value: Any, dtype: Any, place: str) -> Any:
    """`value` as an array of `dtype`. Python numbers and lists are converted; arrays must match already."""
    if isinstance(value, list) and is_traced(value):
        value = jax.numpy.asarray(value)
    if isinstance(value, jax.Array):
        loose = jax.typeof(value).weak_type
    else:
        loose = not hasattr(value, "dtype")
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise DataError(f"{place} is not an array: {error}") from error
    if is_numeric(value.dtype):
        if loose and (value.size == 0 or _rank(value.dtype) <= _rank(dtype)):
            cast = value.astype(dtype)
            if isinstance(value, np.ndarray) and _rank(dtype) == 1 and not np.array_equal(cast, value):
                raise DataError(f"{place} holds integers that do not fit {dtype}.")
            return cast
        if isinstance(value, np.ndarray):
            value = narrow(value, place)
        if value.dtype == dtype:
            return value
    raise DataError(f"{place} must have dtype {dtype}, not {value.dtype}. Convert it with .astype().")


def check_shape(shape: tuple[Any, ...], spec: Spec, place: str) -> None:
    """Refuse a shape that `spec` does not allow."""
    if len(shape) != len(spec.shape) or any(
        size not in (None, found) for size, found in zip(spec.shape, shape, strict=True)
    ):
        lacks_batch = spec.shape[:1] == (None,) and len(shape) == len(spec.shape) - 1
        hint = " For one example, add the batch axis: x[None]." if lacks_batch else ""
        raise DataError(f"{place} must have shape {spec.shape}, not {shape}.{hint}")


def open_spec(array: Any) -> Spec:
    """The spec of an array or abstract value, with `None` for each symbolic size."""
    return Spec([None if jax.export.is_symbolic_dim(size) else size for size in array.shape], array.dtype)


def _rank(dtype: Any) -> int:
    kinds = (np.bool_, np.integer, np.floating, np.complexfloating)
    return next((rank for rank, kind in enumerate(kinds) if jax.dtypes.issubdtype(dtype, kind)), -1)
