"""Elements from a Python iterator."""

import functools
import inspect
import itertools
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import FatalRecordError, RecordError, StateError
from jaxflow.core.keys import Key
from jaxflow.core.workers import users_code
from jaxflow.data.functions.records import MAX_FAILURES, SPEC_TRIES, Conformer, record_error
from jaxflow.data.protocol.buffered import PeekingEngine, blank_held, release
from jaxflow.data.protocol.cursor import Held, Scratch
from jaxflow.data.protocol.stage import UNKNOWN, Pulled, Stage, pytree, static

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
        count = failures = 0
        try:
            iterator = iter(make_iterator())
        except Exception as error:
            yield _fatal(0, error, "")
            return
        while True:
            try:
                record, failures = next(iterator), 0
            except StopIteration:
                return
            except Exception as error:
                failures += 1
                if failures >= MAX_FAILURES or not _survives(iterator, error):
                    yield _fatal(
                        count, error, f" as did the {failures - 1} before it" * (failures >= MAX_FAILURES)
                    )
                    return
                record = record_error(_LABEL, f"record {count}", error)
            yield record
            count += 1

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


def _survives(iterator: Iterator[Any], error: Exception) -> bool:
    """Whether an iterator goes on with the next record after raising, as `map` does."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    # An error that passes through a generator ends it, also behind map() or a class's __next__.
    behind = itertools.dropwhile(lambda frame: frame.f_code.co_name == "__next__", frames)
    if (first := next(behind, None)) and first.f_code.co_flags & inspect.CO_GENERATOR:
        return False
    # A text file loses a whole buffer to a byte that it cannot decode.
    loses_buffer = first is not None and first.f_globals.get("__name__") == "codecs"
    return not (loses_buffer or isinstance(iterator, itertools.islice | types.GeneratorType))


def _fatal(number: int, error: Exception, also: str) -> FatalRecordError:
    failure = FatalRecordError(
        f"{_LABEL} failed on record {number}{also}: {type(error).__name__}: {error}\n"
        "    Its iterator cannot go on after that, so ignore_errors() would lose every later record. Catch the "
        "error inside the generator, or yield raw records and parse them in host_map()."
    )
    failure.__cause__ = error
    return failure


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
    waits = True

    @classmethod
    def of(cls, make_iterator: Callable[[], Iterable[Any]], element_spec: Any) -> "Generator":
        passes = Passes(make_iterator)

        def samples() -> Iterator[Any]:
            return itertools.takewhile(lambda record: record is not _END, map(passes.peek, range(SPEC_TRIES)))

        return cls(passes, Conformer(_LABEL, element_spec, samples))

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

    def advance(self, engine: Any, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        began = time.perf_counter()
        with users_code():
            pulled = self._advance(engine, cursor, want, capacity)
        engine.note_wait(time.perf_counter() - began)
        return pulled

    def _advance(self, engine: Engine, cursor: Any, want: Any, capacity: int) -> Pulled:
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
