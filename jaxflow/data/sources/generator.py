"""Elements from a Python iterator."""

import functools
import inspect
import itertools
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.core.aliases import Array, Block, Cursor, ElementSpec
from jaxflow.core.errors import FatalRecordError, RecordError, StateError, UsageError
from jaxflow.core.pytree import pytree, static
from jaxflow.core.workers import users_code
from jaxflow.data.functions.records import MAX_FAILURES, SPEC_TRIES, Conformer, record_error
from jaxflow.data.protocol.cursor import NOTHING, Scratch
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.extent import UNKNOWN, Extent
from jaxflow.data.protocol.host_stream import Context, HostStream
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage, name_only
from jaxflow.data.protocol.traits import Cost, Traits

MakeIterator = Callable[[], Iterable[object]]

_LABEL = "from_generator()"
_END = object()


class Pass:
    """One run of the iterator. It keeps what was only peeked at for whoever really reads it."""

    def __init__(self, make_iterator: MakeIterator, label: str, first: int = 0) -> None:
        self.make_iterator, self._label = make_iterator, label
        self._records = self._run(make_iterator, label, first)
        self._is_stuck = False
        self.peeked: list[object] = []
        self.position = first

    @staticmethod
    def _run(make_iterator: MakeIterator, label: str, count: int) -> Iterator[object]:
        failures = 0
        try:
            iterator = iter(make_iterator())
        except Exception as error:
            yield _fatal(label, count, error, "")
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
                        label,
                        count,
                        error,
                        f" as did the {failures - 1} before it" * (failures >= MAX_FAILURES),
                    )
                    return
                record = record_error(label, f"record {count}", error)
            yield record
            count += 1

    def peek(self, position: int) -> object:
        while len(self.peeked) <= position:
            record = next(self._records, _END)
            # A generator may fill one buffer again and again.
            self.peeked.append(jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, record))
        return self.peeked[position]

    def read(self) -> object:
        record = self.peeked.pop(0) if self.peeked else next(self._records, _END)
        self.position += record is not _END
        self._is_stuck = record is _END or isinstance(record, FatalRecordError)
        return record

    def put_back(self, record: object) -> None:
        self.peeked.insert(0, record)
        self.position -= 1

    def stands_at(self, position: int) -> bool:
        """Whether the iterator itself has just given the record before `position`."""
        return self.position == position and not (self.peeked or self._is_stuck)

    def moved_to(self, position: int) -> "Pass":
        while self.position < position:
            if self.read() is _END:
                raise StateError(
                    f"{self._label} ended after {self.position} records, but the saved state is at record "
                    f"{position}. To resume, it must yield the same records each time it is read."
                )
        return self


def _survives(iterator: Iterator[object], error: Exception) -> bool:
    """Whether an iterator goes on with the next record after raising, as `map` does."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    # An error that passes through a generator ends it, also behind map() or a class's __next__.
    behind = itertools.dropwhile(lambda frame: frame.f_code.co_name == "__next__", frames)
    if (first := next(behind, None)) and first.f_code.co_flags & inspect.CO_GENERATOR:
        return False
    # A text file loses a whole buffer to a byte that it cannot decode.
    loses_buffer = first is not None and first.f_globals.get("__name__") == "codecs"
    return not (loses_buffer or isinstance(iterator, itertools.islice | types.GeneratorType))


def _fatal(label: str, number: int, error: Exception, also: str) -> FatalRecordError:
    failure = FatalRecordError(
        f"{label} failed on record {number}{also}: {type(error).__name__}: {error}\n"
        "    Its iterator cannot go on after that, so ignore_errors() would lose every later record. Catch the "
        "error inside the generator, or yield raw records and parse them in host_map()."
    )
    failure.__cause__ = error
    return failure


class Passes:
    """Starts runs of the iterator. The run that was peeked at goes to the next reader, so nothing is lost."""

    def __init__(self, make_iterator: MakeIterator, label: str) -> None:
        self.make_iterator, self._label = make_iterator, label
        self._waiting = Pass(make_iterator, label)
        self._lock = threading.Lock()

    def peek(self, position: int) -> object:
        with self._lock:
            return self._waiting.peek(position)

    def samples(self) -> Iterator[object]:
        return itertools.takewhile(lambda record: record is not _END, map(self.peek, range(SPEC_TRIES)))

    def claim(self) -> Pass:
        with self._lock:
            claimed, self._waiting = self._waiting, Pass(self.make_iterator, self._label)
        return claimed


class _State(NamedTuple):
    position: int
    run: Scratch  # the `Pass` that stands there


@pytree
class Generator(HostStream):
    passes: Passes = static()
    conformer: Conformer = static()

    name = "from_generator"
    describe = name_only
    extent = Extent.of([], UNKNOWN, 0)
    traits = Traits.of([], _LABEL, waits=True)

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(guessed=self.conformer.guessed)

    @cached_property
    def cost(self) -> Cost:
        return self.conformer.cost()

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies("generate", self.passes.make_iterator, declared=self.conformer.declared)

    def variant_spec(self, variant: int) -> ElementSpec:
        return self.conformer.spec

    def start(self, context: Context) -> Cursor:
        return _State(0, NOTHING)

    def read(self, context: Context, state: Cursor, want: int) -> tuple[Cursor, Block | RecordError | None]:
        position, run, peeks = int(state[0]), state[1].value, context.engine.peeks
        rows: list[Sequence[Array]] = []
        failure, began = None, time.perf_counter()
        with users_code():
            self.conformer.spec_or_none()
            if not peeks and (run is None or run.position != position):
                run = self.resumed(context, state)
            for number in range(position, position + want):
                if (record := self.passes.peek(number) if peeks else run.read()) is _END:
                    break
                try:
                    if isinstance(record, RecordError):
                        raise record
                    rows.append(self.conformer.leaves(record, functools.partial("record {}".format, number)))
                except RecordError as error:
                    failure = error
                    break
        context.engine.note_wait(time.perf_counter() - began)
        if not rows:
            return self.moved(state, position + (failure is not None), run), failure
        if failure and not peeks:
            run.put_back(failure)
        return self.moved(state, position + len(rows), run), self.conformer.block(rows)

    def resumed(self, context: Context, state: Cursor) -> Pass:
        """A run that stands where `state` says."""
        return self.passes.claim().moved_to(int(state[0]))

    def moved(self, state: Cursor, position: int, run: Pass | None) -> Cursor:
        return _State(position, Scratch(run))

    def advice(self) -> str:
        return (
            "A stream has one reader. Have it yield raw records and do the work in host_map(), or save() it."
        )


def from_generator(make_iterator: MakeIterator, element_spec: ElementSpec) -> Stage:
    if not callable(make_iterator):
        raise UsageError(
            "from_generator() calls its argument for each pass, so it needs the function, not an iterator.\n"
            "    write:  from_generator(records)  or  from_generator(lambda: records(path))"
        )
    passes = Passes(make_iterator, _LABEL)
    return Generator(passes, Conformer(_LABEL, element_spec, passes.samples))
