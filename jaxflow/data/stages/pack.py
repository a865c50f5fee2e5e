"""`pack`: sequences put into rows of one length, cut where a row ends or else kept whole.

Rows are first planned from the sequences' lengths (`core/packing.py`). Where those can be had without
reading, nothing is read until a row is fetched, so that each process reads only what is in its own rows.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, get_args

import jax
import numpy as np

from jaxflow.core import packing
from jaxflow.core.aliases import Address, Block, Cursor, ElementSpec
from jaxflow.core.arguments import integer
from jaxflow.core.blocks import block_size, join, merge_rows, take_rows
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import ArgumentError, DataError, FatalRecordError, shown
from jaxflow.core.keys import Key
from jaxflow.core.packing import Plan
from jaxflow.core.pytree import pytree, static
from jaxflow.core.sequences import Offsets
from jaxflow.core.spec import spec_bytes
from jaxflow.data.protocol.buffered import BufferedBlock, gather
from jaxflow.data.protocol.cursor import Lookahead
from jaxflow.data.protocol.extent import Extent
from jaxflow.data.protocol.host_stream import Context, HostStream
from jaxflow.data.protocol.pulling import FAR, cursor_at
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage, Unary, pull
from jaxflow.data.protocol.traits import Cost
from jaxflow.data.stages.pack_indexed import IndexedPack, indexed_pack
from jaxflow.data.stages.pack_rule import Overlong, Rule, measure_all

# How many sequences are measured at once where rows are cut: one for each step that is wanted, within these bounds.
_FEWEST_MEASURED, _MOST_MEASURED = 4096, 16384


@dataclass(frozen=True)
class _Taken:
    """Consecutive sequences: their addresses if they can be measured, and else their block."""

    held: Address | Block
    lengths: np.ndarray

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.append(0, np.cumsum(self.lengths))

    def __len__(self) -> int:
        return int(self.offsets[-1])


@dataclass(frozen=True, eq=False, kw_only=True)
class _Unread(BufferedBlock):
    """Rows that are planned, over the sequences at `addresses`."""

    stage: "Pack"
    addresses: Address
    plan: Plan

    def __len__(self) -> int:
        return self.plan.row_count

    def row(self, index: int) -> list[np.ndarray]:
        block = self.stage.read_planned(HostEngine(), [(self, np.array([index]))])
        return [column[0] for column in jax.tree.leaves(block)]


class _Cutting(NamedTuple):
    input: Lookahead  # over the steps of the input's sequences


class _Fitting(NamedTuple):
    input: Cursor
    taken: int  # sequences


@pytree
class Pack(HostStream, Unary):
    rule: Rule = static()

    name = "pack"
    shapes = Shapes()

    def describe(self) -> str:
        return str(self.rule)

    @cached_property
    def extent(self) -> Extent:
        return self.parent.extent.regrouped(bound=None)

    @cached_property
    def cost(self) -> Cost:
        return Cost(spec_bytes(self.spec))

    def variant_spec(self, variant: int) -> ElementSpec:
        return self.rule.spec(self.parent)

    @cached_property
    def _measure(self) -> Callable[[Address], np.ndarray] | None:
        return measure_all(self.parent)

    @property
    def reads_to_order(self) -> bool:
        return self._measure is None

    @cached_property
    def by_index(self) -> IndexedPack | None:
        """The same rows with random access, if they are the same in every epoch and can be planned."""
        return indexed_pack(self.parent, self.rule)

    def start(self, context: Context) -> _Cutting | _Fitting:
        first = context.start(self.parent)
        return _Cutting(Lookahead(first)) if self.rule.split else _Fitting(first, 0)

    def open_at(self, engine: Engine, key: Key, count: int) -> Cursor | None:
        if count < FAR or self.by_index is None:
            return None
        sequence, rest = self.by_index.layout.way_to(count)
        inner = cursor_at(self.parent, engine, key, sequence)
        return (
            _Cutting(Lookahead(inner, rest))
            if self.rule.split
            else Lookahead(_Fitting(inner, sequence), rest)
        )

    def read(self, context: Context, state: Cursor, want: int) -> tuple[Cursor, Block | None]:
        return self._cut(context, state[0], want) if self.rule.split else self._fit(context, *state)

    def _cut(self, context: Context, at: Lookahead, want: int) -> tuple[_Cutting, Block | None]:
        held: list[Address | Block] = []
        size, lengths, first, total = self.rule.size, [], 0, 0
        take = functools.partial(self._take, context, min(max(want * size, _FEWEST_MEASURED), _MOST_MEASURED))
        while total < want * size and (at := at.loaded(take)).unused:
            taken, steps = at.items, min(at.unused, want * size - total)
            start, last = np.searchsorted(taken.offsets, [at.used, at.used + steps - 1], "right") - 1
            first = first if held else at.used - taken.offsets[start]
            held.append(take_rows(taken.held, slice(start, last + 1)))
            lengths.append(taken.lengths[start : last + 1])
            at, total = at.using(steps), total + steps
        if not total:
            return _Cutting(at), None
        taken, begins = _Taken(join(held), np.concatenate(lengths)), first + np.arange(0, total, size)
        plan = packing.end_to_end(Offsets.of(taken.offsets), begins, np.minimum(begins + size, first + total))
        return _Cutting(at), self._rows(taken, plan)

    def _fit(self, context: Context, cursor: Cursor, before: int) -> tuple[_Fitting, Block | None]:
        cursor, taken, passed = self._take_some(context, self.rule.buffer_size, cursor)
        after = _Fitting(cursor, int(before) + passed)
        if taken is None:
            return after, None
        try:
            plan = self.rule.fitted(taken.lengths, after.taken - len(taken.lengths))
        except DataError as error:
            # Returned, so that the rows before it are delivered. Skipping it would lose its whole group.
            return after, FatalRecordError(str(error))
        return after, self._rows(taken, plan)

    def _take(self, context: Context, count: int, cursor: Cursor) -> tuple[Cursor, _Taken | None]:
        return self._take_some(context, count, cursor)[:2]

    def _take_some(self, context: Context, count: int, cursor: Cursor) -> tuple[Cursor, _Taken | None, int]:
        """The next sequences of which at least one is not empty, and how many were gone through for them."""
        parent, rule, passed = self.parent, self.rule, 0
        while True:
            if self._measure:
                cursor, addresses, got = pull(parent, context.engine, context.key, cursor, count, count)
                held = take_rows(addresses, slice(int(got))) if got else None
            elif rule.split:
                cursor, held = context.read_ahead(parent, cursor)
            else:
                cursor, held = context.read(parent, cursor, count)
            if held is None:
                return cursor, None, passed
            lengths = (self._measure or rule.lengths_in)(held)
            passed += len(lengths)
            if lengths.any():
                return cursor, _Taken(held, lengths), passed
            if parent.extent.may_not_end and passed > context.engine.max_rejections:
                raise DataError(f"pack() met {passed} empty sequences in a row in an endless dataset.")

    def _rows(self, taken: _Taken, plan: Plan) -> Block:
        if self._measure:
            return _Unread((), stage=self, addresses=taken.held, plan=plan)
        return self.rule.rows(plan, taken.held)

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        if not self._measure:
            return gather(self, addresses)
        (block, _), *others = runs = addresses.runs()
        if (
            isinstance(block, _Unread)
            and not others
            and np.array_equal(addresses.rows, np.arange(len(block)))
        ):
            return self.rule.rows(block.plan, self.parent.fetch_block(engine, block.addresses))
        places: dict[_Unread | None, list[int]] = collections.defaultdict(list)
        for block, span in runs:
            places[block if isinstance(block, _Unread) else None] += range(span.start, span.stop)
        parts = []
        if restored := places.pop(None, None):  # These were read when their buffer was saved.
            parts.append((np.array(restored), gather(self, take_rows(addresses, restored))))
        if unread := [(block, addresses.rows[rows]) for block, rows in places.items() if block is not None]:
            parts.append((np.concatenate(list(places.values())), self.read_planned(engine, unread)))
        if len(parts) == 1 and (np.diff(parts[0][0]) < 0).any():
            return take_rows(parts[0][1], np.argsort(parts[0][0]))
        return merge_rows(parts)

    def read_planned(self, engine: HostEngine, parts: Sequence[tuple[_Unread, np.ndarray]]) -> Block:
        """Some rows of each of these blocks, end to end. A sequence that is in several of them is read once."""
        plans, addresses = [], []
        for block, rows in parts:
            plan, needed = block.plan.rows(rows).renumbered()
            plans.append(plan)
            addresses.append(take_rows(block.addresses, needed))
        firsts = [0, *itertools.accumulate(map(block_size, addresses[:-1]))]
        return self.rule.rows(Plan.joined(plans, firsts), self.parent.fetch_block(engine, join(addresses)))


def packed(stage: Stage, length: int, split: bool, overlong: Overlong, buffer_size: int) -> Stage:
    if overlong not in get_args(Overlong):
        raise ArgumentError(
            f'pack()\'s overlong must be "error", "truncate" or "split", not {shown(overlong)}.'
        )
    if split and overlong == "truncate":
        raise ArgumentError(
            'pack() cuts a long sequence over several rows, so overlong="truncate" would do nothing.\n'
            '    write:  pack(length, split=False, overlong="truncate")'
        )
    size, group = integer(length, "pack()'s length", 1), integer(buffer_size, "pack()'s buffer_size", 1)
    packing = Pack(stage, Rule(size) if split else Rule(size, False, overlong, group))
    _ = packing.spec  # raises unless the elements are sequences
    return packing
