"""`ignore_errors`: leave out the records that cannot be read."""

import dataclasses
from functools import cached_property
from typing import Any

from jaxflow.core.aliases import Block, Cursor
from jaxflow.core.blocks import join
from jaxflow.core.engine import HostEngine
from jaxflow.core.errors import DataError, Error, FatalRecordError, FileError, FormatError, RecordError
from jaxflow.core.pytree import pytree
from jaxflow.data.functions.records import MAX_FAILURES
from jaxflow.data.protocol.extent import Extent
from jaxflow.data.protocol.host_stream import Context, HostStream
from jaxflow.data.protocol.pulling import parts_of
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage, Unary, pull, rebuilt
from jaxflow.data.protocol.traits import Traits
from jaxflow.data.protocol.unused import with_all_fields

SKIPPABLE = (RecordError, FormatError, FileError)


@pytree
class IgnoreErrors(HostStream, Unary):
    """Its state is its input's cursor."""

    name = "ignore_errors"

    @cached_property
    def extent(self) -> Extent:
        return self.parent.extent.thinned()

    @cached_property
    def shapes(self) -> Shapes:
        return self.parent.shapes.unordered()

    @cached_property
    def traits(self) -> Traits:
        return Traits.of([self.parent.traits], inspects=True, needs_host=True)

    def start(self, context: Context) -> Cursor:
        return context.start(self.parent)

    def read(self, context: Context, state: Cursor, want: int) -> tuple[Cursor, Block | None]:
        engine, failures, got = context.engine, 0, want
        blocks: list[Block] = []
        while got == want and not blocks:
            state, addresses, got = pull(self.parent, engine, context.key, state, want, want)
            for part in parts_of(self.parent, engine, addresses, int(got), SKIPPABLE):
                if not isinstance(part, Error):
                    blocks.append(part)
                    continue
                skip(engine, part)
                failures += not blocks
                if self.parent.extent.may_not_end and failures >= min(MAX_FAILURES, engine.max_rejections):
                    raise DataError(
                        f"ignore_errors() skipped {failures} records in a row. The last: {part}"
                    ) from part
        return state, join(blocks) if blocks else None


def skip(engine: HostEngine, error: Error) -> None:
    if isinstance(error, FatalRecordError):
        raise error
    engine.note_skipped(error)


def ignoring_errors(stage: Stage) -> Stage:
    """`stage` without its failing records, which stages that read ahead must be spared too."""

    def spare(upstream: Any) -> Stage:
        if (
            not upstream.traits.inspects
            or upstream.extent.cursor_is_index
            or isinstance(upstream, IgnoreErrors)
        ):
            return upstream
        changes: dict[str, object] = {"skips_errors": True} if hasattr(upstream, "skips_errors") else {}
        if not (upstream.extent.indexable_prefix or isinstance(upstream.parent, IgnoreErrors)):
            changes["parent"] = IgnoreErrors(upstream.parent)
        return dataclasses.replace(upstream, **changes)

    return IgnoreErrors(rebuilt(with_all_fields(stage), spare)) if stage.traits.host_reason else stage
