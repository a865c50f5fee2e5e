"""`host_filter`: `filter` for plain Python."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from jaxflow.core.aliases import Address, Array
from jaxflow.core.blocks import block_size, take_rows
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import RecordError, WorkError
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import Spec
from jaxflow.data.functions.calling import label_of
from jaxflow.data.functions.records import Conformer
from jaxflow.data.protocol.buffered import BlockRows, BufferedBlock
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import Extent
from jaxflow.data.protocol.keys import Draw, Randomness
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.protocol.traits import Cost, Traits
from jaxflow.data.stages.filter import Filter
from jaxflow.data.stages.host_map import HostMap, Running


@pytree
class HostFilter(Filter):
    """It pulls through a `host_map` of its predicate, which numbers the elements and has their keys."""

    function: Callable[..., object] = static()  # type: ignore[assignment]
    running: Running = static(default=Running())
    draw: Draw | None = None

    name = "host_filter"

    def describe(self) -> str:
        return f"host_filter(random=True, {self.draw})" if self.draw else "host_filter()"

    @cached_property
    def tested(self) -> HostMap:
        conformer = Conformer(label_of(self.name, self.function), Spec((), bool))
        return HostMap(self.parent, self.function, self.running, self.draw, conformer, decides=True)

    @cached_property
    def extent(self) -> Extent:
        return self.parent.extent.thinned(self.total, self.table is not None)

    @cached_property
    def randomness(self) -> Randomness:
        return self.tested.randomness

    @cached_property
    def traits(self) -> Traits:
        return Traits.of([self.parent.traits], self.tested.conformer.label, inspects=True)

    @cached_property
    def cost(self) -> Cost:
        return self.parent.cost if self.extent.cursor_is_index else self.tested.cost

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies("filter", self.function)

    def advice(self) -> str:
        return self.tested.advice()

    def counts(self) -> Stage:
        return self.tested

    def test(self, engine: Engine, addresses: Address, count: Array, capacity: int) -> tuple[Address, Array]:
        """A record that fails is passed on as its error, which is raised, or skipped, when its turn comes."""
        assert isinstance(engine, HostEngine)
        kept, passed, at = BlockRows.blank(capacity), np.zeros(capacity, bool), 0
        for its, block in self.tested.inputs_apart(engine, addresses, int(count), (RecordError,)):
            if isinstance(block, WorkError):
                raise block
            first = at
            for part in (
                [block] if isinstance(block, RecordError) else self.tested.applied(engine, its, block, True)
            ):
                failed = isinstance(part, RecordError)
                rows = at + np.flatnonzero(True if isinstance(part, RecordError) else part)
                if len(rows):
                    kept.blocks[rows] = BufferedBlock.of(part if failed else take_rows(block, rows - first))
                    kept.rows[rows], passed[rows] = np.arange(len(rows)), True
                at += 1 if failed else block_size(part)
        return kept, passed


def host_filtered(
    stage: Stage, predicate: Callable[..., object], running: Running, draw: Draw | None
) -> Stage:
    return HostFilter(stage, predicate, running=running, draw=draw)
