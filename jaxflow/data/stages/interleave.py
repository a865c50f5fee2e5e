"""`interleave`: several inner datasets open at once, which take turns."""

from collections.abc import Callable
from typing import NamedTuple

from jaxflow.core import counter
from jaxflow.core.aliases import Block, Cursor, Element
from jaxflow.core.arguments import integer
from jaxflow.core.counter import Counter
from jaxflow.core.errors import UsageError, shown
from jaxflow.core.pytree import pytree, static
from jaxflow.data.functions.calling import label_of
from jaxflow.data.options import AUTOTUNE
from jaxflow.data.protocol.buffered import BlockRows, BufferedBlock, fetch_first
from jaxflow.data.protocol.cursor import REJECTED, Fault, Lookahead, has_fault
from jaxflow.data.protocol.dependencies import Dependencies
from jaxflow.data.protocol.host_stream import Context
from jaxflow.data.protocol.stage import Stage, pull
from jaxflow.data.stages.inner_datasets import Expanding, OpenInner, call_in_python


class _Slot(NamedTuple):
    position: Counter  # of its element in the input
    inner: Lookahead  # over an `OpenInner`


class _State(NamedTuple):
    input: Cursor
    opened: Counter
    slots: tuple[_Slot, ...]  # the one whose turn it is comes first
    given: int  # by that one, in this turn
    fault: Fault


@pytree
class Interleave(Expanding):
    function: Callable[..., object] = static()
    cycle_length: int = static()
    block_length: int = static()
    workers: int = static()
    skips_errors: bool = static(default=False)

    name = "interleave"

    def describe(self) -> str:
        return f"interleave({self.cycle_length}, {self.block_length})"

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies(function=self.function)

    @property
    def label(self) -> str:
        return label_of(self.name, self.function)

    def expand_on_host(self, element: Element) -> Stage:
        return call_in_python(self.function, element, self.label)

    def start(self, context: Context) -> _State:
        return _State(context.start(self.parent), counter.counter(), (), 0, Fault())

    def read(self, context: Context, state: _State, want: int) -> tuple[_State, Block | None]:
        cursor, opened, saved, given, fault = state
        slots, engine, ended = [_Slot(*slot) for slot in saved], context.engine, 0
        while not has_fault((cursor, fault)):
            # An inner dataset that has ended is replaced at the back, where its next turn would have been.
            while len(slots) < self.cycle_length:
                cursor, address, got = pull(self.parent, engine, context.key, cursor, 1, 1)
                if not got:
                    break
                slots.append(_Slot(opened, Lookahead(OpenInner(address))))
                opened = counter.add(opened, 1)
            if slots and not slots[0].inner.unused:
                slots = self._loaded(context, slots, want)
            if not slots or slots[0].inner.unused or has_fault(slots[0].inner):
                break
            slots, given, ended = slots[1:], 0, ended + 1
            fault = Fault(REJECTED * self.has_stalled(engine, ended))
        rows, count = BlockRows.blank(want), 0
        while slots and count < want and slots[0].inner.unused:
            position, at = slots.pop(0)
            taken = min(self.block_length - given, at.unused, want - count)
            rows.put(count, at.items, at.used, taken)
            given, count = (given + taken) % self.block_length, count + taken
            slots.insert(0 if given else len(slots), _Slot(position, at.using(taken)))
        return _State(cursor, opened, tuple(slots), given, fault), fetch_first(self, engine, rows, count)

    def _loaded(self, context: Context, slots: list[_Slot], want: int) -> list[_Slot]:
        """The slots, with those that had nothing at hand read side by side."""
        # No more than the others still hold, so that they run out together and are read together.
        size = max(slot.inner.unused for slot in slots) or -(-want // len(slots))

        def load(slot: _Slot) -> _Slot:
            def read(inner: OpenInner) -> tuple[OpenInner, BufferedBlock | None]:
                inner, block = self.read_inner(context, slot.position, inner, size)
                return inner, BufferedBlock.of(block)

            return _Slot(slot.position, slot.inner.loaded(read))

        return context.engine.run_all(self.name, load, slots, self.workers)


def interleaved(
    stage: Stage, function: Callable[..., object], cycle_length: int, block_length: int, workers: int
) -> Stage:
    if not callable(function):
        raise UsageError(f"interleave() takes a function, not {shown(function)}.")
    # Not AUTOTUNE, as tf.data allows: the order would then depend on the machine.
    cycle, block = integer(cycle_length, "cycle_length", 1), integer(block_length, "block_length", 1)
    return Interleave(stage, function, cycle, block, cycle if workers == AUTOTUNE else workers)
