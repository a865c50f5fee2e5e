"""`from_source` on a stream that can save its own place, such as Hugging Face's `IterableDataset`."""

import ast
import copy
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from jaxflow.core.aliases import Cursor, Element, ElementSpec
from jaxflow.core.keys import Key, run_key
from jaxflow.core.pytree import pytree, static
from jaxflow.data.functions.records import Conformer
from jaxflow.data.protocol.cursor import NOTHING, Scratch
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.host_stream import Context
from jaxflow.data.protocol.keys import Draw, Randomness
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.protocol.traits import Traits
from jaxflow.data.sources.generator import Generator, Pass, Passes

Stream = Any  # an iterable with `state_dict` and `load_state_dict`, and perhaps `set_epoch`
Transform = Callable[[Any], Element] | None

_LABEL = "from_source()"


def is_resumable(source: object) -> bool:
    kind = type(source)
    is_indexed = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    return not is_indexed and all(hasattr(kind, x) for x in ("__iter__", "state_dict", "load_state_dict"))


class _Place(NamedTuple):
    position: int
    run: Scratch
    saved_at: int  # the position at which the stream gave `saved`
    saved: str  # the `repr` of its `state_dict()`


class _Reading:
    """Makes the iterator of one pass, over a copy, since a stream keeps its epoch and its place in itself."""

    def __init__(
        self, stream: Stream, transform: Transform, epoch_shift: int = 0, state: object = None
    ) -> None:
        self.stream, self.transform, self.epoch_shift, self.state = stream, transform, epoch_shift, state

    def __call__(self) -> Iterator[object]:
        # Hugging Face's streams refer to a global table of connections, which grows while it is being copied.
        fields = getattr(self.stream, "__dict__", {})
        shared = {id(value): value for name, value in fields.items() if name.endswith("hffs_cache")}
        self.stream = stream = copy.deepcopy(self.stream, shared)
        if self.epoch_shift:
            stream.set_epoch(int(getattr(stream, "epoch", 0)) + self.epoch_shift)
        if self.state is not None:
            stream.load_state_dict(self.state)
        return iter(stream) if self.transform is None else map(self.transform, stream)


@pytree
class Resumable(Generator):
    stream: Stream = static()
    transform: Transform = static()
    draw: Draw | None  # if the stream shuffles
    trusts_state: bool = static()

    name = "from_source"
    traits = Traits.of([], _LABEL, waits=True, computed=True)

    def describe(self) -> str:
        return "from_source(shuffled stream)" if self.draw else "from_source(stream)"

    @cached_property
    def randomness(self) -> Randomness:
        return Randomness().drawing(self.draw, self.name) if self.draw else Randomness()

    @property
    def dependencies(self) -> Dependencies:
        stream = self.stream
        if _is_hugging_face(stream):  # Its other fields hold connections and shared memory.
            stream = (
                stream._ex_iterable,
                stream.features,
                stream._formatting,
                stream._distributed,
                stream.epoch,
            )
        return Dependencies("generate", self.transform, records=stream, declared=self.conformer.declared)

    def start(self, context: Context) -> _Place:
        return _Place(0, NOTHING, 0, "None")

    def resumed(self, context: Context, state: Cursor) -> Pass:
        place = _Place(*state)
        try:
            saved = ast.literal_eval(place.saved)
        except (ValueError, SyntaxError):  # It held more than plain values.
            saved = None
        reading = _Reading(self.stream, self.transform, self._epoch_shift(context.key), saved)
        return Pass(reading, _LABEL, 0 if saved is None else int(place.saved_at)).moved_to(
            int(place.position)
        )

    def moved(self, state: Cursor, position: int, run: Pass | None) -> _Place:
        place = _Place(*state)._replace(position=position, run=Scratch(run))
        if not self.trusts_state or run is None or not run.stands_at(position):
            return place
        return place._replace(saved_at=position, saved=repr(run.make_iterator.stream.state_dict()))  # type: ignore[attr-defined]

    def _epoch_shift(self, key: Key) -> int:
        """A number for `set_epoch` that is 0 at seed 0 and epoch 0, so that a bare loop has the stream's own order."""
        if self.draw is None:
            return 0
        now, first = (int(self.draw.key(run, self.name, self.randomness)[0]) for run in (key, run_key(0, 0)))
        return (now ^ first) >> 1


def _is_hugging_face(stream: Stream) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(stream).__mro__)


def _steps_of(step: object) -> Iterator[Any]:
    """The steps of a Hugging Face stream. It has no public way to tell whether it shuffles."""
    yield step
    for each in [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())]:
        yield from () if each is None else _steps_of(each)


def from_stream(stream: Stream, element_spec: ElementSpec, transform: Transform, mend: str) -> Stage:
    shuffles, trusts_state = hasattr(stream, "set_epoch"), True
    if _is_hugging_face(stream):
        buffers = [
            step.buffer_size for step in _steps_of(stream._ex_iterable) if hasattr(step, "buffer_size")
        ]
        # Its state leaves out the records that wait in a shuffle buffer, which only a replay brings back.
        shuffles, trusts_state = bool(buffers), all(size <= 1 for size in buffers)
    passes = Passes(lambda: _Reading(stream, transform)(), _LABEL)
    conformer = Conformer(_LABEL, element_spec, passes.samples, mend)
    return Resumable(passes, conformer, stream, transform, Draw.of(None) if shuffles else None, trusts_state)
