"""Comparing the leaves of elements with each other and with specs."""

import functools
import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf
from jaxflow.core.keys import has_key_dtype

Leaf = Any  # an array or a text


def is_text(leaf: Leaf) -> bool:
    return isinstance(leaf, str | bytes)


def without_key(leaf: Leaf) -> Leaf:
    return jax.random.key_data(leaf) if has_key_dtype(leaf) else leaf


def on_host(leaf: Leaf) -> Leaf:
    """A copy that later reading cannot change."""
    return leaf if is_text(leaf) else np.array(without_key(leaf))


def as_array(leaf: Leaf) -> np.ndarray:
    array = np.asarray(without_key(leaf))
    return np.array(leaf, object) if array.dtype.kind in "UST" else array


def spec_of(leaf: Leaf) -> "jf.Spec":
    array = as_array(leaf)
    first = array.flat[0] if array.size else ""
    textual = array.dtype == object and is_text(first)
    return jf.Spec(array.shape, (str if isinstance(first, str) else bytes) if textual else array.dtype)


def _is_same_on_device(first: np.dtype, second: np.dtype) -> bool:
    """Host data keeps 64 bits where the device has 32, and a mixture of the two has both."""
    return first == second or (
        first.kind == second.kind
        and first.kind in "iufc"
        and jax.dtypes.canonicalize_dtype(first) == jax.dtypes.canonicalize_dtype(second)
    )


def fits(leaf: Leaf, spec: "jf.Spec") -> bool:
    if has_key_dtype(spec):
        return True
    found = spec_of(leaf)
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


def scale_of(field: list[Leaf]) -> float:
    """The size of a field's floats, up to 1. Beside it, what a subtraction leaves over is rounding."""
    if is_text(field[0]) or not _rounding(field[0].dtype):
        return 0.0
    sizes = np.abs(_flat(field))
    return min(float(sizes[np.isfinite(sizes)].max(initial=0)), 1.0)


def fits_device(field: list[Leaf]) -> bool:
    """False for integers that need 64 bits where JAX has 32, which only `as_numpy_iterator` can give."""
    if is_text(field[0]) or field[0].dtype.kind not in "iu":
        return True
    values = _flat(field)
    return bool((values.astype(jax.dtypes.canonicalize_dtype(values.dtype)) == values).all())


def leaf_difference(found: np.ndarray, wanted: np.ndarray, scale: float, same_dtypes: bool) -> str | None:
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
