"""Where a stage runs, and what reading it costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Traits:
    """All but `inspects` hold for a stage if they hold for one of its inputs."""

    host_reason: str | None = None  # why the pipeline cannot be part of a compiled program
    needs_host: bool = False  # Python readers must use the host engine, which compiles shapes as they come
    prefers_host: bool = False  # they had better, since the program would take long to compile
    computed: bool = False  # fetching an element twice costs more than a second gather
    waits: bool = False  # the next element may not exist yet, as with a generator that reads a queue
    inspects: bool = False  # this stage looks at its input's elements to work out its order

    @classmethod
    def of(cls, inputs: Sequence["Traits"], host_reason: str | None = None, **own: bool) -> "Traits":
        """The traits of a stage with these `inputs`, and `own` ones besides."""
        reason = host_reason or next((each.host_reason for each in inputs if each.host_reason), None)
        own["needs_host"] = own.get("needs_host") or bool(reason)
        for name in ("needs_host", "prefers_host", "computed", "waits"):
            own[name] = own.get(name) or any(getattr(each, name) for each in inputs)
        return cls(reason, **own)

    @property
    def runs_on_host(self) -> bool:
        return self.needs_host or self.prefers_host


class Cost(NamedTuple):
    """About how many bytes it takes to compute an element, and to hold its address."""

    element_bytes: int
    address_bytes: int = 4
    is_guess: bool = False  # sizes vary or were never declared, so a reader must measure
