"""Arrow columns as the columns of a dataset."""

import functools
import unicodedata
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from jaxflow.core.columns import ArrayColumn, Column, array_fingerprint, object_array
from jaxflow.core.errors import ArgumentError, DataError
from jaxflow.core.extras import import_extra
from jaxflow.core.lazy import no_rows
from jaxflow.core.ragged import Ragged
from jaxflow.core.spec import RaggedSpec, Spec
from jaxflow.io.opening import warn
from jaxflow.io.runs import offsets_of

ArrowArray = Any  # an array, a chunked array or a scalar of pyarrow's
ArrowType = Any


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
    pa = import_extra("pyarrow", "tables")
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    kind, types = array.type, pa.types
    if types.is_dictionary(kind):
        return to_column(array.dictionary_decode(), place)
    if _is_list(kind):
        is_fixed = types.is_fixed_size_list(kind) and not array.null_count
        return _listed(
            to_column(array.flatten(), place), _lengths(array), kind.list_size if is_fixed else None
        )
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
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


def spec_of_type(kind: ArrowType, place: str) -> Spec:
    """The spec that `to_column` gives to an array of this type that has no gaps."""
    pa = import_extra("pyarrow", "tables")
    if not _is_list(kind):
        return to_column(pa.array([], kind), place).spec
    items = spec_of_type(kind.value_type, place)
    shape = (kind.list_size if pa.types.is_fixed_size_list(kind) else None, *items.shape)
    return (RaggedSpec if None in shape else Spec)(shape, items.dtype)


def to_declared(array: ArrowArray, spec: Spec, place: str) -> Column:
    """Like `to_column`, where the spec is settled. Values that it cannot hold are an error."""
    pa = import_extra("pyarrow", "tables")

    def misfit(fault: str, shape: tuple[int | None, ...] = spec.shape, dtype: str = "float64") -> DataError:
        return DataError(
            f"{place} {fault}, which {spec} cannot hold.\n"
            f'    give it another spec in element_spec={{name: spec}}, such as jf.Spec({shape}, "{dtype}")'
        )

    def wrong_type() -> DataError:
        own = spec_of_type(array.type, place)
        return misfit(f"has the type {array.type}", own.shape, own.dtype.name)

    def converted(values: ArrowArray, shape: tuple[int | None, ...]) -> Column:
        if pa.types.is_null(values.type):
            blank = pa.large_string() if spec.dtype.kind in "US" else pa.float64()
            values = values.cast(pa.large_list(pa.null()) if shape else blank)
        if bool(shape) != _is_list(values.type):
            raise wrong_type()
        if not shape:
            return scalars(values)
        lengths = _lengths(values)
        if shape[0] is not None and len(odd := lengths[lengths != shape[0]]):
            fault = "has a gap" if values.null_count else f"has a list of {odd[0]} values"
            raise misfit(fault, (None,) * len(spec.shape), spec.dtype.name)
        return _listed(converted(values.flatten(), shape[1:]), lengths, shape[0])

    def scalars(values: ArrowArray) -> Column:
        if spec.dtype.kind == "S" and pa.types.is_large_string(values.type):
            values = values.cast(pa.large_binary())
        if values.null_count and spec.dtype.kind in "biu":
            raise misfit("has a gap")
        is_whole = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)
        column = to_column(values.drop_null() if is_whole else values, place)
        if column.spec.dtype == spec.dtype and len(column) == len(values):
            return column
        if _family(column.spec.dtype) != _family(spec.dtype):
            raise wrong_type()
        given, is_exact = column.read(np.arange(len(column))), is_whole or spec.dtype.kind in "biu"
        with np.errstate(invalid="ignore", over="ignore"):
            cast = given.astype(spec.dtype)
            changed = (cast.astype(given.dtype) != given) | ((cast < 0) != (given < 0)) if is_exact else False
        if np.any(changed):
            raise misfit(f"has the value {given[changed][0]}", dtype=given.dtype.name)
        if len(cast) < len(values):
            cast, present = np.full(len(values), np.nan, spec.dtype), cast
            cast[values.is_valid().to_numpy(zero_copy_only=False)] = present
        return ArrayColumn(cast)

    return converted(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array, spec.shape)


def is_ready(kind: ArrowType) -> bool:
    """Whether `to_numpy` alone makes a block of a flat column of this type that has no gaps."""
    types = import_extra("pyarrow", "tables").types
    tests = (
        types.is_integer,
        types.is_floating,
        types.is_boolean,
        types.is_large_string,
        types.is_large_binary,
    )
    return any(test(kind) for test in tests)


def rows_of(array: ArrowArray, rows: np.ndarray) -> ArrowArray:
    """Like `take`, which would copy even a run of rows."""
    is_run = len(rows) > 0 and bool((rows[1:] - rows[:-1] == 1).all())
    return array.slice(int(rows[0]), len(rows)) if is_run else array.take(rows)


def _family(dtype: np.dtype) -> str:
    return dtype.kind if dtype.kind in "USMmO" else "number"


def flat_columns(table: Any) -> Iterator[tuple[str, ArrowArray]]:
    """A table's columns, with one for each field of a struct, and with offsets wide enough for any size."""
    pa = import_extra("pyarrow", "tables")
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_primitive(column.type):
            yield name, column
            continue
        chunks = [list(_flat(name, chunk)) for chunk in column.chunks or [pa.nulls(0, column.type)]]
        for pieces in zip(*chunks, strict=True):
            yield pieces[0][0], pa.chunked_array([piece for _, piece in pieces])


def _flat(name: str, array: ArrowArray) -> Iterator[tuple[str, ArrowArray]]:
    pa, kind = import_extra("pyarrow", "tables"), array.type
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        yield from _flat(name, array.storage)
    elif types.is_dictionary(kind):
        ((_, values),) = _flat(name, array.dictionary)
        yield name, values.take(array.indices)
    elif types.is_struct(kind):
        for field, child in zip(kind, array.flatten(), strict=True):
            yield from _flat(f"{name}.{field.name}", child)
    elif types.is_map(kind):
        yield from _flat(name, array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    elif types.is_fixed_size_list(kind):
        size = kind.list_size
        for own, items in _flat(name, array.values.slice(array.offset * size, len(array) * size)):
            yield own, pa.FixedSizeListArray.from_arrays(items, size, mask=array.is_null())
    elif _is_list(kind):
        offsets = offsets_of(_lengths(array))
        for own, items in _flat(name, array.flatten()):
            yield own, pa.LargeListArray.from_arrays(offsets, items)
    elif types.is_string(kind) or types.is_string_view(kind):
        yield name, array.cast(pa.large_string())
    elif types.is_binary(kind) or types.is_binary_view(kind):
        yield name, array.cast(pa.large_binary())
    else:
        yield name, array


def _is_list(kind: ArrowType) -> bool:
    types = import_extra("pyarrow", "tables").types
    tests = (
        types.is_list,
        types.is_large_list,
        types.is_fixed_size_list,
        types.is_list_view,
        types.is_large_list_view,
    )
    return any(test(kind) for test in tests)


def _lengths(lists: ArrowArray) -> np.ndarray:
    return import_extra("pyarrow.compute", "tables").list_value_length(lists).fill_null(0).to_numpy()


def _listed(items: Column, lengths: np.ndarray, size: int | None) -> Column:
    """`items` in runs of these lengths, which are all `size` if that is given."""
    if not isinstance(items, ArrayColumn):
        return _Nested(items, offsets_of(lengths), size)
    if size is None:
        return Ragged(items.array, offsets_of(lengths))
    shape = (size, *items.array.shape[1:])
    return ArrayColumn(items.array.reshape(len(lengths), *shape), Spec(shape, items.spec.dtype))


class _Nested(Column):
    """Lists of sequences. A row is one array if its sequences have one shape, and else an object array of them."""

    def __init__(self, items: Column, offsets: np.ndarray, size: int | None) -> None:
        self._items, self._offsets = items, offsets
        self._spec = RaggedSpec((size, *items.spec.shape), items.spec.dtype)

    @property
    def spec(self) -> Spec:
        return self._spec

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, rows: np.ndarray) -> np.ndarray:
        return object_array(self._row(np.arange(*self._offsets[row : row + 2])) for row in rows.tolist())

    def _row(self, numbers: np.ndarray) -> np.ndarray:
        items, spec = list(self._items.read(numbers)), self._items.spec
        if not items:
            return no_rows(spec)
        is_even = all(item.shape == items[0].shape and item.ndim == len(spec.shape) for item in items)
        return np.stack(items) if is_even else object_array(map(np.array, items))

    def fingerprint(self) -> str:
        return self._items.fingerprint() + array_fingerprint(self._offsets)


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
        return rows_of(self._texts, rows).to_numpy(zero_copy_only=False)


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
