"""The `host_map` by which a reader turns `(file, label)` into `(content, label)`."""

import dataclasses
from collections.abc import Callable

from jaxflow.core.aliases import Address, Block
from jaxflow.core.engine import HostEngine
from jaxflow.core.lazy import blanks
from jaxflow.core.pytree import pytree, static
from jaxflow.core.spec import Spec
from jaxflow.data.functions.calling import label_of
from jaxflow.data.functions.records import Conformer
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.protocol.unused import Leaves, left_blank
from jaxflow.data.sources.columns import Columns
from jaxflow.data.stages.host_map import HostMap, Running

_CONTENT = frozenset({0})


@pytree
class Decode(HostMap):
    """Its function is known to pass the label on, so no file is opened if the content is unused."""

    unused: Leaves = static(default=frozenset())

    can_skip_fields = True

    def without(self, leaves: Leaves) -> Stage:
        return dataclasses.replace(self, unused=_CONTENT) if _CONTENT & leaves - self.unused else self

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        if not left_blank(self.unused, engine):
            return super().fetch_block(engine, addresses)
        assert isinstance(self.parent, Columns)
        rows = addresses[0]
        return blanks(self.spec[0], len(rows)), engine.read(self.parent.columns[1], rows)


def decoded(files: Stage, function: Callable[..., object], spec: tuple[Spec, Spec]) -> Stage:
    """`function(file, label)` for each row of two columns."""
    return Decode(files, function, Running(), None, Conformer(label_of("host_map", function), spec))
