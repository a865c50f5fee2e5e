"""A user's `Source` as a `Column`: read block by block, and held to its spec."""

import dataclasses
import hashlib
import reprlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxflow.core.aliases import Block, ElementSpec
from jaxflow.core.blocks import column_of
from jaxflow.core.columns import Column, Source, array_fingerprint, native, object_array
from jaxflow.core.errors import DataError, RecordError, UsageError, shown
from jaxflow.core.lazy import LazyColumn, no_rows
from jaxflow.core.ragged import Ragged
from jaxflow.core.sequences import Sequences
from jaxflow.core.spec import Spec, field_name, spec_bytes, spec_of

__all__ = ["CheckedSource", "Source", "as_column"]

Field = Any  # what a user's `read` gave for one leaf of the spec, or for one row of it

_DIGESTED_AT_ONCE = 2**22  # bytes


def as_column(source: Any) -> Column | None:
    """`source` as a column, or None if it is no source."""
    if isinstance(source, Column):
        return source
    looks_like_one = (
        hasattr(type(source), "__len__")
        and not hasattr(type(source), "__getitem__")
        and hasattr(source, "read")
        and hasattr(source, "spec")
    )
    return CheckedSource(source) if isinstance(source, Source) or looks_like_one else None


class CheckedSource(LazyColumn):
    """A batch that breaks the protocol is a `DataError`, and a `read` that raises is a `RecordError`.

    So `ignore_errors` skips damaged rows, and never hides a mistake in the source's code.
    """

    def __init__(self, source: Source) -> None:
        self.source, self.name = source, type(source).__name__
        self._spec, self._length = _declared_spec(source, self.name), len(source)
        self._fields, self._structure = jax.tree.flatten_with_path(self._spec)
        self.blocks = _declared_blocks(source, self.name, self._length)
        self.loads_ahead = self.blocks is not None

    @property
    def spec(self) -> ElementSpec:
        return self._spec

    def __len__(self) -> int:
        return self._length

    def fingerprint(self, may_read: bool = True) -> str:
        stated = self.source.fingerprint() if hasattr(self.source, "fingerprint") else None
        if not isinstance(stated, str | None):
            raise UsageError(f"{self.name}.fingerprint() must return a string, not {reprlib.repr(stated)}.")
        digest = hashlib.sha256(ascii((self.name, self._length, self._spec, stated)).encode())
        if stated is None and may_read:
            # The object's attributes cannot tell what is behind a connection or a handle. Only its rows can.
            step = max(1, _DIGESTED_AT_ONCE // max(spec_bytes(self._spec), 1024))
            for start in range(0, self._length, step):
                for part in self._digests(np.arange(start, min(start + step, self._length))):
                    digest.update(part.encode())
        return digest.hexdigest()

    def _digests(self, rows: np.ndarray) -> Iterator[str]:
        try:
            yield from (array_fingerprint(np.asarray(each)) for each in jax.tree.leaves(self.read(rows)))
        except RecordError:
            if len(rows) == 1:
                yield "unreadable"
            else:
                for half in np.array_split(rows, 2):
                    yield from self._digests(half)

    def read_block(self, rows: np.ndarray) -> Block:
        try:
            batch = self.source.read(np.array(rows, np.int64))  # A copy, which the source may sort.
        except Exception as error:
            raise RecordError(
                f"{self.name}.read() failed on {_named(rows)}: {type(error).__name__}: {error}\n"
                "    repair the data or read(), or skip such rows with ignore_errors()"
            ) from error
        try:
            fields = self._structure.flatten_up_to(batch)
        except (ValueError, TypeError):
            raise DataError(
                f"{self.name}.read() returned {reprlib.repr(batch)}, which lacks the structure of its spec, "
                f"{self._spec}. Return each field with all its rows, not a list of records."
            ) from None
        columns = []
        for field, (path, spec) in zip(fields, self._fields, strict=True):
            try:
                columns.append(_column(field, spec, len(rows)))
            except (ValueError, TypeError, OverflowError) as error:
                raise DataError(
                    f"{self.name}.read() of {_named(rows)}: {field_name(path)} does not fit {spec}: {error}.\n"
                    "    return one row for each index, repeats too, in the spec's shape and dtype; or mend the spec"
                ) from None
        return self._structure.unflatten(columns)


def _declared_spec(source: Source, name: str) -> ElementSpec:
    example = '    write:  spec = {"x": jf.Spec((3,), "float32"), "text": jf.Spec((), str)}'
    try:
        spec = source.spec
    except AttributeError as error:
        raise UsageError(f"{name} has no spec to say what one row is ({error}).\n{example}") from error
    leaves = jax.tree.leaves(spec)
    if not leaves or not all(
        isinstance(leaf, Spec) and isinstance(leaf.dtype, np.dtype) and leaf.dtype != object
        for leaf in leaves
    ):
        raise UsageError(
            f"{name}.spec must be a jf.Spec of numbers or text, or a tuple or dict of them, not {shown(spec)}."
            f"\n{example}"
        )
    return spec


def _declared_blocks(source: Source, name: str, length: int) -> tuple[int, ...] | None:
    blocks = getattr(source, "blocks", None)
    if blocks is None:
        return None
    counts = np.array(blocks, dtype=object)
    if counts.ndim != 1 or not all(isinstance(count, int | np.integer) and count >= 0 for count in counts):
        raise UsageError(
            f"{name}.blocks must be a list of the number of rows in each block, not {reprlib.repr(blocks)}."
        )
    sizes = tuple(map(int, counts))
    if sum(sizes) != length:
        raise DataError(
            f"{name}.blocks add up to {sum(sizes)} rows, but its length is {length}. "
            "Give the number of rows in each block, not where each starts."
        )
    return sizes


def _named(rows: np.ndarray) -> str:
    first = ", ".join(map(str, rows[:6].tolist()))
    return (
        f"row {first}" if len(rows) == 1 else f"rows {first}" + f" and {len(rows) - 6} more" * (len(rows) > 6)
    )


def _is_text(spec: Spec) -> bool:
    return spec.dtype.kind in "US"


def _column(field: Field, spec: Spec, count: int) -> np.ndarray | Sequences:
    """One field of a batch as a leaf of a block."""
    field = field.read(np.arange(len(field))) if isinstance(field, Ragged) else field
    if not isinstance(field, list | tuple | Sequences):
        if not np.ndim(field):
            raise ValueError(f"it is {reprlib.repr(field)}, not an array or a list of rows")
        field = np.asarray(field)
    if len(field) != count:
        raise ValueError(f"it has {len(field)} rows for {count} indices")
    if isinstance(field, np.ndarray) and (field.dtype != object or field.ndim > 1):
        return _checked(field, spec, field.shape[1:])
    if isinstance(field, Sequences) and spec.shape[:1] == (None,) and field.values.size:
        return dataclasses.replace(field, values=_checked(field.values, spec, field[0].shape))
    rows = [_row(row, spec) for row in field]
    return object_array(rows) if None in spec.shape else column_of(rows)


def _row(row: Field, spec: Spec) -> np.ndarray | str | bytes:
    if isinstance(row, str | bytes):
        if spec.shape or not isinstance(row, {"U": str, "S": bytes}.get(spec.dtype.kind, ())):
            raise ValueError(f"a row is {reprlib.repr(row)}")
        return row.item() if isinstance(row, np.generic) else row
    array = np.asarray(row, object if _is_text(spec) else None)
    if not array.size:
        # An empty list tells neither a dtype nor the sizes of its further axes.
        empty = no_rows(spec)
        is_bare = array.shape == (0,) and len(spec.shape) > 1
        array = np.zeros((0, *empty.shape[2:]) if is_bare else array.shape, empty.dtype)
    elif not hasattr(row, "dtype") and array.dtype.kind in "biuf" and not _is_text(spec):
        # Python's numbers have no width, so they take the spec's, if they keep their values.
        with np.errstate(invalid="ignore"):
            cast = array.astype(spec.dtype)
        if spec.dtype.kind in "biu" and (cast != array).any():
            raise ValueError(f"a row is {reprlib.repr(row)}")
        array = cast
    array = _checked(array, spec, array.shape)
    return array.item() if _is_text(spec) and not array.ndim else array


def _checked(array: np.ndarray, spec: Spec, row_shape: tuple[int, ...]) -> np.ndarray:
    """A view of `array` that cannot be written to, since it may be the source's own memory."""
    if len(row_shape) != len(spec.shape) or any(
        size not in (None, actual) for size, actual in zip(spec.shape, row_shape, strict=True)
    ):
        raise ValueError(f"a row has shape {row_shape}")
    if array.dtype == object and _is_text(spec):
        for item in array.flat:
            if not isinstance(item, str if spec.dtype.kind == "U" else bytes):
                raise ValueError(f"it holds {reprlib.repr(item)}")
    elif array.dtype != spec.dtype and spec_of(array).dtype != spec.dtype:
        raise ValueError(f"its dtype is {spec_of(array).dtype.name}")
    view = array.astype(object) if _is_text(spec) else native(array).view()
    view.flags.writeable = False
    return view
