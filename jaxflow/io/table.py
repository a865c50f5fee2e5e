"""Arrow columns as the columns of a dataset."""

import functools
import unicodedata
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxflow.core.columns import ArrayColumn, Column, object_array
from jaxflow.core.errors import ArgumentError, DataError
from jaxflow.core.extras import import_extra
from jaxflow.core.ragged import Ragged
from jaxflow.core.spec import Spec
from jaxflow.io.opening import warn
from jaxflow.io.runs import offsets_of


def find_column(name: str, names: Collection[str], place: Any) -> str:
    """The one of `names` that is `name`, or else differs from it only in case, spacing or character width."""

    def loose(text: str) -> str:
        return "".join(unicodedata.normalize("NFKC", str(text)).casefold().replace("_", " ").split())

    matches = [name] if name in names else [other for other in names if loose(other) == loose(name)]
    if len(matches) != 1:
        raise ArgumentError(f"{place} has no column {name!r}. Its columns are {list(names)}.")
    return matches[0]


def to_column(array: Any, place: str) -> Column:
    """An Arrow array's values. A gap becomes NaN, NaT, an empty string or an empty sequence."""
    pa, pc = import_extra("pyarrow", "tables"), import_extra("pyarrow.compute", "tables")
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    kind, types = array.type, pa.types
    if types.is_dictionary(kind):
        return to_column(array.dictionary_decode(), place)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        items, lengths = (
            to_column(array.flatten(), place),
            pc.list_value_length(array).fill_null(0).to_numpy(),
        )
        if isinstance(items, ArrayColumn):
            if not types.is_fixed_size_list(kind) or array.null_count:
                return Ragged(items.array, offsets_of(lengths))
            shape = (kind.list_size, *items.array.shape[1:])
            return ArrayColumn(items.array.reshape(len(array), *shape), Spec(shape, items.spec.dtype))
    elif types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return _Texts(array.cast(pa.large_string()), str)
    elif types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return _Texts(array.cast(pa.large_binary()), bytes)
    elif types.is_time(kind):
        return to_column(array.cast(pa.time64("ns")).view(pa.duration("ns")), place)
    elif types.is_temporal(kind) or types.is_floating(kind):
        return ArrayColumn(array.to_numpy(zero_copy_only=False))
    elif types.is_decimal(kind) or types.is_null(kind):
        return to_column(array.cast(pa.float64()), place)
    elif types.is_integer(kind) or types.is_boolean(kind):
        if array.null_count:
            _check_exact(array.drop_null().to_numpy(zero_copy_only=False), place)
        return ArrayColumn(
            (array.cast(pa.float64()) if array.null_count else array).to_numpy(zero_copy_only=False)
        )
    raise DataError(f"{place} has the type {kind}, which is not an array. Leave it out with columns=[...].")


class _Texts(ArrayColumn):
    """Strings or bytes that stay in Arrow's buffers until they are read, at a fraction of Python's size."""

    def __init__(self, texts: Any, dtype: type) -> None:
        self._texts, self._spec = texts.fill_null(dtype()) if texts.null_count else texts, Spec((), dtype)

    @functools.cached_property
    def array(self) -> np.ndarray:  # type: ignore[override]
        # Equal values share one Python object.
        coded = self._texts.dictionary_encode()
        return object_array(coded.dictionary.to_pylist())[coded.indices.to_numpy()]

    def __len__(self) -> int:
        return len(self._texts)

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._texts.take(rows).to_numpy(zero_copy_only=False)


def _check_exact(integers: np.ndarray, place: str) -> None:
    """Integers with gaps become floats: say so where that changes one."""
    if integers.size and max(-int(integers.min()), int(integers.max())) > 2**53:
        raise DataError(
            f"{place} has gaps, so it becomes float64, which cannot hold its integers beyond 2**53. "
            "Fill the gaps, or leave it out with columns=[...]."
        )
    if len(rounded := integers[integers.astype(np.float32) != integers.astype(np.float64)]):
        warn(
            f"{place} has gaps, so its integers become float64. They are exact on the host, but on a "
            f"device float32 rounds {rounded[0]} unless jax_enable_x64 is set."
        )
