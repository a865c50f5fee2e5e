"""Elements from a Python iterator."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import RecordError, StateError
from jaxflow.core.keys import Key
from jaxflow.data.stages.conform import Conformer, record_error
from jaxflow.data.stages.cursor import Held, Scratch
from jaxflow.data.stages.elements import PeekingEngine, blank_held, release
from jaxflow.data.stages.stage import UNKNOWN, Pulled, Stage, pytree, static

_LABEL = "from_generator()"
_END = object()


class _Pass:
    """One run of the iterator. It keeps what was only peeked at for whoever really reads it."""

    def __init__(self, make_iterator: Callable[[], Iterable[Any]]) -> None:
        self._records = self._run(make_iterator)
        self.peeked: list[Any] = []
        self.position = 0

    @staticmethod
    def _run(make_iterator: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        count = 0
        try:
            for record in make_iterator():
                yield record
                count += 1
        except Exception as error:
            yield record_error(_LABEL, f"record {count}", error)

    def peek(self, position: int) -> Any:
        while len(self.peeked) <= position:
            record = next(self._records, _END)
            # A generator may fill one buffer again and again.
            self.peeked.append(jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, record))
        return self.peeked[position]

    def read(self) -> Any:
        record = self.peeked.pop(0) if self.peeked else next(self._records, _END)
        self.position += record is not _END
        return record


class Passes:
    """Starts runs of the iterator. The run that was peeked at goes to the next reader, so nothing is lost."""

    def __init__(self, make_iterator: Callable[[], Iterable[Any]]) -> None:
        self.make_iterator = make_iterator
        self._waiting = _Pass(make_iterator)
        self._lock = threading.Lock()

    def peek(self, position: int) -> Any:
        with self._lock:
            return self._waiting.peek(position)

    def claim(self) -> _Pass:
        with self._lock:
            claimed, self._waiting = self._waiting, _Pass(self.make_iterator)
        return claimed


@pytree
class Generator(Stage):
    passes: Passes = static()
    conformer: Conformer = static()

    name = "from_generator"
    host_reason = _LABEL
    length = UNKNOWN
    reach = 0

    @classmethod
    def of(cls, make_iterator: Callable[[], Iterable[Any]], element_spec: Any) -> "Generator":
        passes = Passes(make_iterator)
        return cls(
            passes, Conformer(_LABEL, element_spec, lambda: (r for r in [passes.peek(0)] if r is not _END))
        )

    @cached_property
    def guessed(self) -> bool:
        return self.conformer.guessed

    @cached_property
    def footprint(self) -> int:
        return self.conformer.footprint

    def layout(self, form: int) -> Any:
        return self.conformer.spec

    def open(self, engine: Engine, key: Key) -> Any:
        return engine.integer(0), Scratch(None)

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        position, run = int(cursor[0]), cursor[1].value
        held, count = self.blank(engine, capacity), 0
        structure = jax.tree.structure(self.conformer.spec_or_none())
        peeking = isinstance(engine, PeekingEngine)
        if want and not peeking and (run is None or run.position != position):
            run = self._replayed(position)
        while (
            count < want
            and (record := self.passes.peek(position + count) if peeking else run.read()) is not _END
        ):
            try:
                if not isinstance(record, RecordError):
                    record = (
                        structure,
                        self.conformer.leaves(
                            record, functools.partial("record {}".format, position + count)
                        ),
                    )
            except RecordError as error:
                record = error
            held.slots[count] = record
            count += 1
        return (engine.integer(position + count), Scratch(run)), held, engine.integer(count)

    def _replayed(self, position: int) -> _Pass:
        run = self.passes.claim()
        while run.position < position:
            if run.read() is _END:
                raise StateError(
                    f"{_LABEL} ended after {run.position} records, but the saved state is at record {position}. "
                    "To resume, make_iterator must yield the same records each time it is called."
                )
        return run

    def blank(self, engine: Engine, size: int, located: bool = False) -> Held:
        return blank_held(engine, self, size)

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        # A failure is held like a record, so that the records before it are delivered first.
        for record in addresses.slots:
            if isinstance(record, RecordError):
                raise record
        return release(self, addresses)
