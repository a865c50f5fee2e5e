"""Going through many of a stage's elements, in pieces that fit the memory budget."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.core.aliases import Address, Array, Block, Cursor
from jaxflow.core.blocks import take_rows
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import Error, WorkError
from jaxflow.core.keys import Key, run_key
from jaxflow.data.protocol.buffered import buffered_bytes, fetch_first
from jaxflow.data.protocol.stage import Pulled, Stage, Unary, first_cursor, pull

_MOST_AT_ONCE = 2**14
# Going through fewer elements than this costs less than planning a way past them.
FAR = 4096


def pieces(
    stage: Stage, engine: HostEngine, key: Key, cursor: Cursor, count: float = math.inf
) -> Iterator[Pulled]:
    """The pulls that take `count` elements on the host, or all that are left."""
    while count > 0:
        ask = int(min(engine.piece_size(stage), count, _MOST_AT_ONCE))
        cursor, addresses, got = pull(stage, engine, key, cursor, ask, ask)
        engine.note_piece(stage, ask, buffered_bytes(addresses))
        yield cursor, addresses, int(got)
        count = count - ask if got == ask else 0


def cursor_at(stage: Stage, engine: Engine, key: Key, count: int) -> Cursor:
    """A cursor `count` elements in. A stream that can go there directly has a method `open_at` for it."""
    if stage.extent.cursor_is_index:
        return engine.integer(min(count, stage.extent.length))
    if isinstance(stage, Unary) and (type(stage).open, type(stage).advance) == (Unary.open, Unary.advance):
        return cursor_at(stage.parent, engine, key, count)
    direct = getattr(stage, "open_at", lambda *_: None)(engine, key, count)
    return discard(stage, engine, key, stage.open(engine, key), count) if direct is None else direct


class _Discarding(NamedTuple):
    cursor: Cursor
    blocks_left: Array
    ask: Array
    more: Array


def discard(stage: Stage, engine: Engine, key: Key, cursor: Cursor, count: int) -> Cursor:
    """The cursor `count` elements on."""
    if isinstance(engine, HostEngine) or not count:
        for piece in pieces(stage, engine, key, cursor, count):  # type: ignore[arg-type]
            cursor = piece[0]
        return cursor
    block = min(count, max(2**20 // stage.cost.address_bytes, 1), 4096)

    def skip(at: _Discarding) -> _Discarding:
        cursor, _, got = pull(stage, engine, key, at.cursor, at.ask, block)
        return _Discarding(cursor, at.blocks_left - 1, engine.integer(block), got == at.ask)

    blocks, rest = divmod(count - 1, block)
    start = _Discarding(
        cursor, engine.integer(min(blocks + 1, MAX_INDEX)), engine.integer(rest + 1), np.True_
    )
    return engine.loop(lambda at: (at.blocks_left > 0) & at.more, skip, start).cursor


def fetch_apart(
    fetch_block: Callable[[Address], Block],
    addresses: Address,
    count: int,
    errors: tuple[type[Error], ...] = (Error,),
) -> Iterator[Block | Error]:
    """The block of the first `count` elements or, if that fails, the block or the error of each in turn."""
    try:
        whole = [fetch_block(take_rows(addresses, slice(count)))] if count else []
    except errors as error:
        whole = [error] if count == 1 or isinstance(error, WorkError) else []
    yield from whole
    for row in range(0 if whole else count):
        yield from fetch_apart(fetch_block, take_rows(addresses, slice(row, row + 1)), 1, errors)


def parts_of(
    stage: Stage, engine: HostEngine, addresses: Address, count: int, errors: tuple[type[Error], ...]
) -> Iterator[Block | Error]:
    """`fetch_apart` on a stage. One that can go on past a record that fails has a method of that name for it."""
    if hasattr(stage, "fetch_apart"):
        return stage.fetch_apart(engine, addresses, count, errors)
    return fetch_apart(functools.partial(stage.fetch_block, engine), addresses, count, errors)


def first_addresses(stage: Stage, count: int) -> tuple[HostEngine, Address, int]:
    """The engine to fetch them with, and up to `count` first elements. A generator loses none to this look."""
    engine, key = HostEngine(peeks=True), run_key(0, 0)
    _, addresses, got = pull(stage, engine, key, first_cursor(stage, engine, key), count, max(count, 1))
    return engine, addresses, int(got)


def first_block(stage: Stage, count: int = 1) -> Block | None:
    with jax.core.eval_context():
        return fetch_first(stage, *first_addresses(stage, count))
