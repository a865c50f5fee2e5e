"""Where a pipeline of host data with random access starts."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core.blocks import to_numpy
from jaxflow.core.columns import ArrayColumn, Column, mapped_file, object_array
from jaxflow.core.device import to_device
from jaxflow.core.engine import HostEngine
from jaxflow.core.errors import DataError, RecordError
from jaxflow.core.spec import device_dtype, field_name, is_numeric
from jaxflow.data.functions.records import SPEC_TRIES, Conformer, record_error
from jaxflow.data.protocol.stage import Stage, check_length, pytree, static
from jaxflow.data.sources.arrays import Constant, Slices, Source

_MEND = "with from_source(..., transform=), which gets each record untouched"


@pytree
class Columns(Source):
    columns: Any = static()

    name = "from_tensor_slices"
    host_reason = "host columns (a memory map, a file, strings or a Ragged)"

    @cached_property
    def length(self) -> int:
        return len(jax.tree.leaves(self.columns)[0])

    def layout(self, form: int) -> Any:
        return jax.tree.map(lambda column: column.spec, self.columns)

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        return jax.tree.map(lambda column: column.read(addresses), self.columns)


@pytree
class Records(Source):
    """Any object with `__len__` and `__getitem__`."""

    source: Any = static()
    size: int = static()
    conformer: Conformer = static()
    workers: int = static()
    transform: Callable[[Any], Any] | None = static()

    name = "from_source"
    host_reason = "from_source()"
    computed = True

    @classmethod
    def of(cls, source: Any, element_spec: Any, workers: int, transform: Any) -> "Records":
        size = check_length(len(source), "from_source()")

        def samples() -> Iterator[Any]:
            for row in range(min(size, SPEC_TRIES)):
                try:
                    yield _element(source, row, transform, row)
                except RecordError as error:
                    yield error

        return cls(source, size, Conformer("from_source()", element_spec, samples, _MEND), workers, transform)

    @cached_property
    def length(self) -> int:
        return self.size

    @cached_property
    def guessed(self) -> bool:
        return self.conformer.guessed

    @cached_property
    def footprint(self) -> int:
        return self.conformer.footprint

    def layout(self, form: int) -> Any:
        return self.conformer.spec

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        rows = addresses.tolist()
        together = self._read_together(rows)
        self.conformer.spec_or_none()

        def load(at: int) -> Any:
            source, index = (self.source, rows[at]) if together is None else (together, at)
            record = _element(source, index, self.transform, rows[at])
            return self.conformer.leaves(record, lambda: f"record {rows[at]}")

        return self.conformer.block(engine.run_all(self, load, range(len(rows)), self.workers))

    def _read_together(self, rows: list[int]) -> Any:
        """The records, if the source reads batches as PyTorch's and Hugging Face's datasets do."""
        try:
            records = self.source.__getitems__(rows) if hasattr(self.source, "__getitems__") else None
        except Exception:
            return None  # Reading one by one names the record at fault.
        return records if isinstance(records, list) and len(records) == len(rows) else None


def _element(source: Any, index: int, transform: Callable[[Any], Any] | None, row: int) -> Any:
    try:
        # pandas looks a number up among its labels, not its positions.
        record = getattr(source, "iloc", source)[index]
        return record if transform is None else transform(record)
    except Exception as error:
        raise record_error("from_source()", f"record {row}", error) from error


def _as_one_array(value: Any) -> np.ndarray:
    """A list, table or other array-like as one array, unless that would round integers that lie among floats."""
    array = np.asarray(value)
    names = getattr(value, "column_names", getattr(value, "columns", None))
    repair = (
        "Give each column its own dtype, with dict(frame)" if names is not None else "Make separate arrays"
    )
    if (
        array.dtype == object
        and names is not None
        and not all(isinstance(x, str | bytes) for x in array.flat)
    ):
        raise DataError(f"is a table whose columns have different types. {repair}.")
    if array.dtype.kind != "f" or not array.size or not (np.abs(array) > 2**24).any():
        return array
    if names is not None:
        parts = [np.asarray(value[name]) for name in names]
        integers = [
            item for part in parts if part.dtype.kind in "iu" for item in part[np.abs(part) > 2**24].tolist()
        ]
    else:
        items = np.array(value, dtype=object)[np.abs(array) > 2**24]
        integers = [int(item) for item in items if isinstance(item, int | np.integer)]
    dtype = device_dtype(array.dtype)
    for integer in integers:
        if int(dtype.type(integer)) != integer:
            raise DataError(
                f"has the integer {integer} among floats, and {dtype.name} would round it. {repair}."
            )
    return array


def _arrays(tree: Any, place: str) -> tuple[Any, bool]:
    """`tree` with lists as arrays, and whether it has to stay on the host."""

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and type(leaf) is not np.ndarray and np.ma.is_masked(leaf):
            raise DataError(
                f"{place}: {field_name(path)} has masked values. Replace them with .filled(value)."
            )
        if isinstance(leaf, Column | jax.Array | np.ndarray):
            return leaf
        items = jax.tree.leaves(leaf) if isinstance(leaf, list) else []
        if any(isinstance(item, jax.core.Tracer) for item in items):
            return jax.numpy.asarray(leaf)
        try:
            if any(isinstance(item, str | bytes) for item in items):
                if len({isinstance(item, str) for item in items}) > 1 or not all(
                    isinstance(i, str | bytes) for i in items
                ):
                    raise ValueError("it mixes text with other values")
                array = np.array(leaf, dtype=object)
                if array.size != len(items):
                    raise ValueError("its rows differ in length")
                return array
            return np.array(leaf, dtype=object) if isinstance(leaf, str | bytes) else _as_one_array(leaf)
        except DataError as error:
            raise DataError(f"{place}: {field_name(path)} {error}") from None
        except ValueError as error:
            raise DataError(
                f"{place}: {field_name(path)} is not one array ({error}). A list is an array: use a tuple or "
                "dict for several fields, and jf.Ragged.from_list() for sequences of differing lengths."
            ) from error

    tree = jax.tree.map_with_path(convert, tree, is_leaf=lambda node: isinstance(node, list))
    leaves = jax.tree.leaves_with_path(tree)
    if not leaves:
        raise DataError(f"{place} was given no arrays.")
    for path, leaf in leaves:
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:
            odd = next((item for item in leaf.flat if not isinstance(item, str | bytes)), "")
            if isinstance(odd, int) and abs(odd) >= 2**63:
                raise DataError(f"{place}: {field_name(path)} holds {odd}, too big even with jax_enable_x64.")
            if not isinstance(odd, str):
                raise DataError(
                    f"{place}: {field_name(path)} holds a {type(odd).__name__} object, not numbers or text. "
                    "Use NaN for a gap, jf.Ragged.from_list() for sequences, or from_source() for records."
                )
    return tree, any(
        isinstance(x, Column) or not is_numeric(x.dtype) or mapped_file(x) is not None for _, x in leaves
    )


def slices_of(tree: Any) -> Stage:
    """The stage whose elements are the rows of these arrays, on the device if they all can be."""
    place = "from_tensor_slices()"
    tree, on_host = _arrays(tree, place)
    sizes = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not isinstance(leaf, Column) and leaf.ndim == 0:
            raise DataError(
                f"{place}: {field_name(path)} is a scalar, which has no rows. Use from_tensors()."
            )
        sizes[field_name(path)] = check_length(len(leaf), place)
    if len(set(sizes.values())) > 1:
        counts = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise DataError(f"{place}: all arrays must have the same number of rows, but {counts}.")
    if not on_host:
        return Slices(to_device(tree, place))
    return Columns(jax.tree.map(lambda x: x if isinstance(x, Column) else ArrayColumn(np.asarray(x)), tree))


def constant_of(tree: Any) -> Stage:
    """The stage whose one element is `tree`."""
    tree, on_host = _arrays(tree, "from_tensors()")
    if not on_host:
        return Constant(to_device(tree, "from_tensors()"))
    return Columns(jax.tree.map(lambda leaf: ArrayColumn(np.asarray(leaf)[None]), tree))


def rows_of(element: Any) -> Stage:
    """The stage over the rows of one host element."""

    def column(leaf: Any) -> Column:
        return ArrayColumn(object_array([leaf]) if isinstance(leaf, str | bytes) else to_numpy(leaf))

    return Columns(jax.tree.map(column, element))
