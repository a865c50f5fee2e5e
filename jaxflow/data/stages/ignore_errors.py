"""`ignore_errors`: leave out the records that cannot be read."""

import dataclasses
from functools import cached_property
from typing import Any

from jaxflow.core.blocks import take_rows
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import DataError, FatalRecordError, FileError, FormatError, RecordError
from jaxflow.core.keys import Key
from jaxflow.data.functions.records import MAX_FAILURES
from jaxflow.data.protocol.buffered import blank_held, hold, release
from jaxflow.data.protocol.cursor import Held
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import INFINITE, UNKNOWN, Pulled, Stage, Unary, pytree

SKIPPABLE = (RecordError, FormatError, FileError)


@pytree
class IgnoreErrors(Unary):
    name = "ignore_errors"
    reach = 0
    inspects = True

    @cached_property
    def length(self) -> int:
        return INFINITE if self.parent.length == INFINITE else UNKNOWN

    @cached_property
    def unsure(self) -> bool:
        return self.parent.unsure or self.length == INFINITE

    @cached_property
    def forms(self) -> Forms:
        return self.parent.forms.unordered()

    def advance(self, engine: Any, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        out, count, failures = self.blank(engine, capacity), 0, 0
        while (ask := int(want) - count) > 0:
            cursor, addresses, got = self.parent.pull(engine, key, cursor, ask, ask)
            pending = [slice(0, int(got))] if got else []
            while pending:
                rows = pending.pop()
                size = rows.stop - rows.start
                try:
                    out.slots[count : count + size] = hold(
                        engine, self.parent, take_rows(addresses, rows), size
                    ).slots
                    count, failures = count + size, 0
                except SKIPPABLE as error:
                    if size > 1:
                        pending += [slice(row, row + 1) for row in reversed(range(rows.start, rows.stop))]
                        continue
                    if isinstance(error, FatalRecordError):
                        raise
                    engine.note_skipped(error)
                    failures += 1
                    if self.parent.may_not_end and failures >= min(MAX_FAILURES, engine.max_rejections):
                        raise DataError(
                            f"ignore_errors() skipped {failures} records in a row. The last: {error}"
                        ) from error
            if got < ask:
                break
        return cursor, out, engine.integer(count)

    def blank(self, engine: Engine, size: int, located: bool = False) -> Held:
        return blank_held(engine, self, size)

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        return release(self, addresses)


def ignoring_errors(stage: Stage) -> Stage:
    """`stage` without its failing records, which stages that read ahead must be spared too."""

    def spare(upstream: Stage) -> Stage:
        if not upstream.inspects or upstream.counted or isinstance(upstream, IgnoreErrors):
            return upstream
        if hasattr(upstream, "skips_errors"):
            upstream = dataclasses.replace(upstream, skips_errors=True)  # type: ignore[type-var]
        parent = upstream.inputs[0]
        return (
            upstream
            if upstream.reach or isinstance(parent, IgnoreErrors)
            else upstream.with_inputs([IgnoreErrors(parent)])
        )

    return IgnoreErrors(stage.rebuilt(spare))
