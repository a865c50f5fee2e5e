"""`zip`: the inputs' elements side by side."""

import math
from functools import cached_property
from typing import Any

from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import Key
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import INFINITE, UNKNOWN, Combining, Pulled, form_at, pytree, static


@pytree
class Zip(Combining):
    """A form is the inputs' forms as the digits of one number."""

    structure: Any = static()

    name = "zip"

    def describe(self) -> str:
        return f"zip({len(self.parts)} inputs)"

    @cached_property
    def length(self) -> int:
        lengths = [part.length for part in self.parts]
        if UNKNOWN in lengths and 0 not in lengths:
            return UNKNOWN
        return min((length for length in lengths if length >= 0), default=INFINITE)

    @cached_property
    def bound(self) -> int | None:
        return min((part.bound for part in self.parts if part.bound is not None), default=None)

    @cached_property
    def may_not_end(self) -> bool:
        return all(part.may_not_end for part in self.parts)

    @cached_property
    def reach(self) -> int:
        return min(part.reach for part in self.parts)

    @cached_property
    def host_reason(self) -> str | None:
        crowded = "a zip of too many shapes" if self.forms.count > MAX_INDEX else None
        return super().host_reason or crowded

    @cached_property
    def _places(self) -> list[int]:
        return [math.prod(part.forms.count for part in self.parts[:i]) for i in range(len(self.parts) + 1)]

    def _join(self, forms: Any) -> Any:
        return sum(form * place for form, place in zip(forms, self._places, strict=False))

    def _split(self, form: int) -> list[int]:
        return [
            form // place % part.forms.count for part, place in zip(self.parts, self._places, strict=False)
        ]

    @cached_property
    def forms(self) -> Forms:
        usual = [part.forms.known[0] for part in self.parts]
        count, varied = self._places[-1], [i for i, part in enumerate(self.parts) if not part.forms.single]
        runs = [part.runs(self.length) for part in self.parts] if self.length > 0 else [None]
        if varied and None not in runs:
            return Forms.in_order(count, self._side_by_side(runs))
        if len(varied) == 1 and not self.parts[varied[0]].forms.open:
            at = varied[0]
            known = (self._join([*usual[:at], form, *usual[at + 1 :]]) for form in self.parts[at].forms.known)
            return Forms(count, tuple(known))
        # Which shapes meet is not known, and a function may fail on a pair that never does.
        return Forms(count, (self._join(usual),), open=bool(varied))

    @cached_property
    def telling(self) -> tuple[int, ...]:
        if not self.forms.open:
            return self.forms.known
        tellings = [part.telling for part in self.parts]
        return tuple(
            self._join([each[min(i, len(each) - 1)] for each in tellings])
            for i in range(max(map(len, tellings)))
        )

    def _side_by_side(self, runs: list[Any]) -> list[tuple[int, int]]:
        queues, joined = [[list(run) for run in reversed(each)] for each in runs], []
        while all(queues):
            size = min(queue[-1][1] for queue in queues)
            joined.append((self._join([queue[-1][0] for queue in queues]), size))
            for queue in queues:
                queue[-1][1] -= size
                if not queue[-1][1]:
                    queue.pop()
        return joined

    def layout(self, form: int) -> Any:
        return self.structure.unflatten(
            [p.layout(f) for p, f in zip(self.parts, self._split(form), strict=True)]
        )

    def locate(self, engine: Engine, key: Key, indices: Any) -> Any:
        return tuple(part.locate(engine, key, indices) for part in self.parts)

    def open(self, engine: Engine, key: Key) -> Any:
        return tuple(part.start(engine, key) for part in self.parts)

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        cursors, addresses = [], []
        for part, inner in zip(self.parts, cursor, strict=True):
            inner, pulled, want = part.pull(engine, key, inner, want, capacity)
            cursors.append(inner)
            addresses.append(pulled)
        return tuple(cursors), tuple(addresses), want

    def blank(self, engine: Engine, size: int, located: bool = False) -> Any:
        return tuple(part.blank(engine, size, located or self.counted) for part in self.parts)

    def form_of(self, address: Any) -> Any:
        return self._join(map(form_at, self.parts, address))

    def fetch(self, address: Any, form: int) -> Any:
        pieces = zip(self.parts, address, self._split(form), strict=True)
        return self.structure.unflatten([part.fetch(inner, its) for part, inner, its in pieces])

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        return self.structure.unflatten(
            [p.read(engine, a) for p, a in zip(self.parts, addresses, strict=True)]
        )
