"""The shape and dtype of each array in an element."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.errors import DataError


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Spec:
    """The shape and dtype of one field of an element. `None` is a size that varies, and the dtype `str` is text.

    Examples:
        >>> Spec((None, 3), "float32")
        Spec((None, 3), float32)
    """

    shape: tuple[int | None, ...]
    dtype: Any

    def __init__(self, shape: Iterable[int | None], dtype: Any) -> None:
        sizes = tuple(None if size is None else integer(size, "A size in a Spec", 0) for size in shape)
        if not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
            dtype = np.dtype(dtype)
            dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
            dtype = {"U": np.dtype(str), "T": np.dtype(str), "S": np.dtype(bytes)}.get(dtype.kind, dtype)
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name})"


class RaggedSpec(Spec):
    """The spec of a `Ragged` column's rows, on which traced functions may not compute."""


def is_numeric(dtype: Any) -> bool:
    """Whether arrays of this dtype can live on a device."""
    return not isinstance(dtype, np.dtype) or dtype.kind not in "OUSTMm"


def device_dtype(dtype: Any) -> Any:
    """The dtype that values of this one have on a device, if they can go there."""
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) if is_numeric(dtype) else dtype


def spec_of(value: Any) -> Spec:
    """The spec of one array, string or scalar."""
    if isinstance(value, str | bytes):
        return Spec((), str if isinstance(value, str) else bytes)
    if not hasattr(value, "dtype"):
        value = np.asarray(value)
    if value.dtype == object and value.size and isinstance(value.flat[0], str | bytes):
        return Spec(value.shape, spec_of(value.flat[0]).dtype)
    return Spec(value.shape, value.dtype)


def merge_specs(specs: Iterable[Any], place: str) -> Any:
    """The most specific spec that fits every one of `specs`, which are pytrees of `Spec`."""
    first, *others = specs
    for other in others:
        if jax.tree.structure(first) != jax.tree.structure(other):
            raise DataError(f"{place}: elements must have one structure, but there are {first} and {other}.")

    def merge(path: Any, *leaves: Spec) -> Spec:
        if len({(len(leaf.shape), device_dtype(leaf.dtype)) for leaf in leaves}) > 1:
            found = " and ".join(dict.fromkeys(map(repr, leaves)))
            raise DataError(
                f"{place}: {field_name(path)} must have one rank and dtype, but there are {found}. "
                "Cast or reshape it with map()."
            )
        kind = RaggedSpec if any(isinstance(leaf, RaggedSpec) for leaf in leaves) else Spec
        axes = zip(*(leaf.shape for leaf in leaves), strict=True)
        widest = max((leaf.dtype for leaf in leaves), key=lambda dtype: dtype.itemsize)
        return kind([sizes[0] if len(set(sizes)) == 1 else None for sizes in axes], widest)

    return jax.tree.map_with_path(merge, first, *others)


def spec_bytes(spec: Any) -> int:
    """The size of an element, with a guess for strings and for sizes that vary."""
    return sum(
        math.prod(128 if size is None else size for size in leaf.shape) * (leaf.dtype.itemsize or 128)
        for leaf in jax.tree.leaves(spec)
    )


def size_varies(spec: Any) -> bool:
    """Whether `spec_bytes` has to guess."""
    return any(None in leaf.shape or not is_numeric(leaf.dtype) for leaf in jax.tree.leaves(spec))


def field_name(path: Any) -> str:
    """How messages refer to the leaf at a pytree path."""
    return f"field {jax.tree_util.keystr(path)}" if path else "the element"
