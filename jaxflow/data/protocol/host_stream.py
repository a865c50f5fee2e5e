"""The protocol of stages that must see elements on the host to work out what comes next."""

import abc
from functools import cached_property
from typing import NamedTuple

from jaxflow.core.aliases import Address, Array, Block, Cursor
from jaxflow.core.blocks import block_bytes
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import RecordError
from jaxflow.core.keys import Key
from jaxflow.data.protocol.buffered import BlockRows, BufferedBlock, fetch_first, gather
from jaxflow.data.protocol.cursor import Lookahead
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Pulled, Stage, first_cursor, pull
from jaxflow.data.protocol.traits import Traits

# The most elements that a stream takes ahead from its input: of stored rows, and of any others.
_STORED_AHEAD, _COMPUTED_AHEAD = 4096, 256


class Context(NamedTuple):
    """What a stream reads its inputs through. The engine has the reader's threads and its byte budget."""

    engine: HostEngine
    key: Key

    def start(self, stage: Stage) -> Cursor:
        return first_cursor(stage, self.engine, self.key)

    def read(self, stage: Stage, cursor: Cursor, count: int) -> tuple[Cursor, Block | None]:
        """The next `count` elements of `stage`: fewer at the end, and None past it."""
        cursor, addresses, got = pull(stage, self.engine, self.key, cursor, count, count)
        return cursor, fetch_first(stage, self.engine, addresses, got)

    def read_ahead(self, stage: Stage, cursor: Cursor) -> tuple[Cursor, Block | None]:
        """Like `read`, with as many elements as are worth taking at once and fit the budget."""
        stored = stage.extent.indexable_prefix and not stage.traits.computed
        count = min(self.engine.piece_size(stage), _STORED_AHEAD if stored else _COMPUTED_AHEAD)
        cursor, block = self.read(stage, cursor, 1 if self.engine.on_demand and stage.traits.waits else count)
        self.engine.note_piece(stage, count, block_bytes(block))
        return cursor, block


class HostStream(Stage):
    """A stage that gives blocks of elements, one after another, as a function of a small state.

    A stream writes `start` and `read`. This base cuts its blocks to what is pulled, keeps the rest for the
    next pull, and turns rows into addresses. Where a block ends may depend on `want`, but what the elements
    are may not: to resume, the base reads again from a saved state and drops the rows that were used.
    """

    @abc.abstractmethod
    def start(self, context: Context) -> Cursor:
        """The state before the first element: a named tuple of inputs' cursors and integers."""

    @abc.abstractmethod
    def read(self, context: Context, state: Cursor, want: int) -> tuple[Cursor, Block | RecordError | None]:
        """The next state, and one or more elements (about `want`), or None at the end.

        An error that is returned stands for one element, and is raised only if that is fetched. A restored
        state is a plain tuple.
        """

    @cached_property
    def traits(self) -> Traits:
        return Traits.of([each.traits for each in self.inputs], f"{self.name}()", inspects=bool(self.inputs))

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(guessed=any(each.shapes.guessed for each in self.inputs))

    def open(self, engine: Engine, key: Key) -> Cursor:
        assert isinstance(engine, HostEngine)
        return self.start(Context(engine, key))

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        assert isinstance(engine, HostEngine)
        # Until something has been read, the cursor is the bare state.
        at = cursor if isinstance(cursor, Lookahead) else Lookahead(cursor)
        addresses, count, held = BlockRows.blank(capacity), 0, 0

        def load(state: Cursor) -> tuple[Cursor, BufferedBlock | None]:
            state, block = self.read(Context(engine, key), state, int(want) - count)
            return state, BufferedBlock.of(block)

        while count < want and (at := at.loaded(load)).unused:
            block, taken = at.items, min(at.unused, int(want) - count)
            addresses.put(count, block, at.used, taken)
            at, count, held = at.using(taken), count + taken, held + block.nbytes * taken // len(block)
        engine.note_bytes(held)
        return at, addresses, engine.integer(count)

    def blank(self, engine: Engine, size: int, located: bool = False) -> Address:
        return BlockRows.blank(size)

    def fetch_block(self, engine: HostEngine, addresses: Address) -> Block:
        return gather(self, addresses)
