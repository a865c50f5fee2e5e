"""Batches of whole sequences whose steps add up to at most a size: CNTK's minibatches."""

from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.core.aliases import Block, Cursor, Element, ElementSpec
from jaxflow.core.blocks import block_of, elements_of
from jaxflow.core.padding import Masked
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import Spec, field_name
from jaxflow.data.protocol.cursor import Lookahead
from jaxflow.data.protocol.extent import UNKNOWN, Extent
from jaxflow.data.protocol.host_stream import Context, HostStream
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Unary
from jaxflow.data.protocol.traits import Cost
from jaxflow.data.stages.padded_batch import Padding


class SequencePadding(Padding):
    """Pads with zeros just the leaves that `varies` marks, which may be none."""

    def __init__(self, spec: ElementSpec, varies: list[bool]) -> None:
        paths, self.structure = jax.tree.flatten_with_path(spec)
        self.names, self.specs = [field_name(path) for path, _ in paths], [leaf for _, leaf in paths]
        self.label, self.varies = "MinibatchSource", varies
        self.widths, self.values = [None] * len(paths), [None] * len(paths)


class _State(NamedTuple):
    input: Lookahead
    weight: int  # of all that has been handed out


@pytree
class Minibatches(HostStream, Unary):
    """The input's elements are `(data, sequences)`, and each weighs as much as its longest of `sequences`."""

    size: int = static()
    limit: int | None = static()
    pad_rows: bool = static()
    padding: Padding = static()

    name = "minibatches"
    shapes = Shapes()

    def describe(self) -> str:
        return f"minibatches({self.size}, limit={self.limit}, pad_rows={self.pad_rows})"

    @cached_property
    def extent(self) -> Extent:
        extent = self.parent.extent
        return extent.regrouped() if self.limit is None else Extent.of([extent], UNKNOWN, 0, bound=self.limit)

    @cached_property
    def cost(self) -> Cost:
        return Cost(max(self.size // 16, 1) * self.parent.cost.element_bytes, is_guess=True)

    def variant_spec(self, variant: int) -> ElementSpec:
        batch = self.padding.batch_spec(None)
        return Masked(batch, Spec((None,), bool)) if self.pad_rows else batch

    def start(self, context: Context) -> _State:
        return _State(Lookahead(context.start(self.parent)), 0)

    def read(self, context: Context, state: _State, want: int) -> tuple[_State, Block | None]:
        def load(cursor: Cursor) -> tuple[Cursor, list[Element] | None]:
            cursor, block = context.read_ahead(self.parent, cursor)
            return cursor, None if block is None else elements_of(block)

        (at, total), batches = state, []
        for _ in range(want):
            group: list[Element] = []
            room = self.size
            while room > 0 and (self.limit is None or total < self.limit):
                if not (at := at.loaded(load)).unused:
                    break
                data, sequences = at.items[at.used]
                weight = max([1, *map(len, sequences)])
                if group and weight > room:
                    break
                group.append(data)
                at, room, total = at.using(1), room - weight, total + weight
            if not group:
                break
            batches.append(self._batch(group))
        return _State(at, total), block_of(batches, self.name) if batches else None

    def _batch(self, group: list[Element]) -> Element:
        rows = 1 << (len(group) - 1).bit_length() if self.pad_rows else len(group)
        block = block_of(group + group[-1:] * (rows - len(group)), self.name)
        batch = jax.tree.map(lambda column: column[0], self.padding.batches(block, [rows], [0]))
        return Masked(batch, np.arange(rows) < len(group)) if self.pad_rows else batch
