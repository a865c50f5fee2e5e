"""`from_source`: records that are read by number, in Python."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core.aliases import Address, Array, Block, Element, ElementSpec
from jaxflow.core.blocks import block_bytes
from jaxflow.core.columns import ArrayColumn
from jaxflow.core.engine import HostEngine
from jaxflow.core.errors import RecordError, UsageError, shown
from jaxflow.core.pytree import pytree, static
from jaxflow.core.source import as_column
from jaxflow.data.functions.records import SPEC_TRIES, Conformer, record_error
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import check_length
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.protocol.traits import Cost, Traits
from jaxflow.data.sources.arrays import RowSource
from jaxflow.data.sources.columns import slices_of
from jaxflow.data.sources.resumable import from_stream, is_resumable

_MEND = "with from_source(..., transform=), which gets each record untouched"


@pytree
class Records(RowSource):
    """Any object with `__len__` and `__getitem__`."""

    source: Any = static()
    size: int = static()
    conformer: Conformer = static()
    workers: int = static()
    transform: Callable[[Any], Element] | None = static()

    name = "from_source"
    traits = Traits.of([], "from_source()", computed=True)

    def row_count(self) -> int:
        return self.size

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(guessed=self.conformer.guessed)

    @cached_property
    def cost(self) -> Cost:
        return self.conformer.cost()

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies(function=self.transform, records=self.source, declared=self.conformer.declared)

    def variant_spec(self, variant: int) -> ElementSpec:
        return self.conformer.spec

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        rows = addresses.tolist()
        together = self._read_together(rows)

        def load(at: int) -> Sequence[Array]:
            source, index = (self.source, rows[at]) if together is None else (together, at)
            record = _element(source, index, self.transform, rows[at])
            return self.conformer.leaves(record, lambda: f"record {rows[at]}")

        self.conformer.spec_or_none()  # before the threads need it
        block = self.conformer.block(engine.run_all(type(self.source), load, range(len(rows)), self.workers))
        engine.note_bytes(block_bytes(block))
        return block

    def advice(self) -> str:
        if self.transform is not None:
            return 'Move work from its transform to host_map(..., executor="processes"), or cache() the data.'
        return "If reading is thread-safe try num_parallel_calls=jf.AUTOTUNE, or cache() the data."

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


def from_source(
    source: Any, element_spec: ElementSpec, workers: int, transform: Callable[[Any], Element] | None
) -> Stage:
    if transform is not None and not callable(transform):
        raise UsageError(f"from_source()'s transform must be a function, not {shown(transform)}.")
    if is_resumable(source):
        return from_stream(source, element_spec, transform, _MEND)
    as_it_is = element_spec is None and transform is None
    if as_it_is and isinstance(source, np.ndarray | jax.Array) and source.dtype != object and source.ndim:
        array = np.asarray(source)
        fields = {name: ArrayColumn(array[name]) for name in array.dtype.names or ()}
        return slices_of(fields or ArrayColumn(array))
    if (column := as_column(source)) is not None and as_it_is:
        return slices_of(column)
    if column is not None and not hasattr(source, "__getitem__"):
        raise UsageError(
            "A jf.Source has a spec of its own, and reads whole batches. Change its elements with host_map()."
        )
    if transform is None and hasattr(source, "iloc") and source.ndim == 2:
        raise UsageError(
            "from_source() was given a table, whose rows would lose their columns' names and dtypes.\n"
            "    write:  from_tensor_slices(dict(frame))"
        )
    if isinstance(source, dict | str | bytes) or not all(
        hasattr(source, x) for x in ("__len__", "__getitem__")
    ):
        raise UsageError(
            f"from_source() needs records that can be read by number, not a {type(source).__name__}. "
            "Use from_tensor_slices() for columns, or from_generator() for an iterator."
        )
    size = check_length(len(source), "from_source()")

    def samples() -> Iterator[object]:
        for row in range(min(size, SPEC_TRIES)):
            try:
                yield _element(source, row, transform, row)
            except RecordError as error:
                yield error

    return Records(source, size, Conformer("from_source()", element_spec, samples, _MEND), workers, transform)
