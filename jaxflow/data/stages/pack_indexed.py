"""`pack` with random access. It takes the stream's place when a length, an index or a whole shuffle is asked for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxflow.core import packing
from jaxflow.core.aliases import Address, Array, Block, ElementSpec
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import Key, run_key
from jaxflow.core.packing import Plan
from jaxflow.core.pytree import pytree, static
from jaxflow.core.sequences import Offsets
from jaxflow.core.spec import spec_bytes
from jaxflow.data.protocol.extent import Extent, check_length
from jaxflow.data.protocol.measuring import Measure, offsets_of
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage, Unary
from jaxflow.data.protocol.stored_blocks import StoredBlocks, keeps_positions, stored_blocks
from jaxflow.data.protocol.traits import Cost, Traits
from jaxflow.data.stages.pack_rule import Rule, measure_all
from jaxflow.data.stages.slice import Slice

_MEASURED_AT_ONCE = 2**16
# Nothing upstream is random, so any key gives the same.
_KEY = run_key(0, 0)


@dataclass(frozen=True, eq=False)
class _Cut:
    """The sequences' offsets are the whole plan."""

    offsets: Offsets
    size: int

    def __len__(self) -> int:
        return -(-self.offsets.total // self.size)

    def plan(self, rows: np.ndarray) -> Plan:
        begins = rows.astype(np.int64) * self.size
        return packing.end_to_end(self.offsets, begins, np.minimum(begins + self.size, self.offsets.total))

    def rows_before(self, sequences: np.ndarray) -> np.ndarray:
        return -(-self.offsets.before(sequences) // self.size)

    def way_to(self, row: int) -> tuple[int, int]:
        """The sequence in which a row begins, and how many of its steps come before the row."""
        step = min(row * self.size, self.offsets.total)
        sequence = self.offsets.find(np.array([max(step - 1, 0)])) if step else np.zeros(1, np.int64)
        return int(sequence[0]), step - int(self.offsets.before(sequence)[0])


@dataclass(frozen=True, eq=False)
class _Fitted:
    whole: Plan
    group_size: int
    first_rows: np.ndarray  # of each group, and then the number of rows

    def __len__(self) -> int:
        return self.whole.row_count

    def plan(self, rows: np.ndarray) -> Plan:
        return self.whole.rows(rows)

    def rows_before(self, sequences: np.ndarray) -> np.ndarray:
        """A group's rows mix its sequences, so they all count as beginning with its first."""
        return self.first_rows[-(-sequences // self.group_size)]

    def way_to(self, row: int) -> tuple[int, int]:
        """The first sequence of a row's group, and how many of the group's rows come before the row."""
        group = int(np.searchsorted(self.first_rows, row, "right")) - 1
        return group * self.group_size, min(row, len(self)) - int(self.first_rows[group])


@pytree
class IndexedPack(Unary):
    """An address is a row's number."""

    rule: Rule = static()
    layout: _Cut | _Fitted = static()

    name = "pack"
    shapes = Shapes()

    def describe(self) -> str:
        return str(self.rule)

    @cached_property
    def extent(self) -> Extent:
        length = check_length(len(self.layout), self.describe())
        return Extent.of([self.parent.extent], length, length, prefers_sequential=False)

    @cached_property
    def traits(self) -> Traits:
        return Traits.of([self.parent.traits], "pack()", inspects=True)

    reads_to_order = False

    @cached_property
    def cost(self) -> Cost:
        return Cost(spec_bytes(self.spec))

    def variant_spec(self, variant: int) -> ElementSpec:
        return self.rule.spec(self.parent)

    def locate(self, engine: Engine, key: Key, indices: Array) -> Address:
        return indices

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        return engine.arange(size) * 0

    def stored_blocks(self) -> StoredBlocks:
        layout = self.layout
        return stored_blocks(self.parent).through(
            layout.rows_before, lambda rows: np.unique(layout.plan(rows).sequences)
        )

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        plan, needed = self.layout.plan(addresses).renumbered()
        return self.rule.rows(plan, self.parent.fetch_block(engine, self.parent.locate(engine, _KEY, needed)))


def indexed_pack(stage: Stage, rule: Rule) -> IndexedPack | None:
    fixed = stage.extent.cursor_is_index and not stage.randomness.random
    if not fixed or (measure := measure_all(stage)) is None:
        return None
    if rule.split:
        offsets = _stored_offsets(stage) or Offsets.of(
            np.cumsum(np.concatenate([[0], *_lengths(stage, measure, _MEASURED_AT_ONCE)]))
        )
        return IndexedPack(stage, rule, _Cut(offsets, rule.size))
    size = rule.buffer_size
    firsts = range(0, stage.extent.length, size)
    groups = zip(_lengths(stage, measure, size), firsts, strict=True)
    plans = [rule.fitted(lengths, first).compact() for lengths, first in groups]
    first_rows = np.cumsum([0, *(plan.row_count for plan in plans)])
    return IndexedPack(stage, rule, _Fitted(Plan.joined(plans, firsts).compact(), size, first_rows))


def _lengths(stage: Stage, measure: Measure, count: int) -> Iterator[np.ndarray]:
    engine, length = HostEngine(), stage.extent.length
    for first in range(0, length, count):
        yield measure(stage.locate(engine, _KEY, np.arange(first, min(first + count, length))))


def _stored_offsets(stage: Stage, leaf: int = 0) -> Offsets | None:
    """The offsets that a source keeps for one field, if the stage has a stretch of them in their own order."""
    if isinstance(stage, Slice) and stage.positions.step == 1:
        whole = _stored_offsets(stage.parent, leaf)
        return whole and whole.between(stage.positions.start, stage.positions.start + stage.extent.length)
    if not stage.inputs:
        columns = stage.dependencies.columns
        return offsets_of(columns[leaf][1]) if leaf < len(columns) else None
    if not keeps_positions(stage):
        return None
    traced = stage.dependencies.trace()
    source = traced[0].sources[leaf] if traced else leaf
    return None if source is None else _stored_offsets(stage.inputs[0], source)
