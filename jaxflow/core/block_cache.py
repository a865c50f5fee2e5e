"""The blocks of lazy columns that one reader has in memory.

Whoever goes through blocks in a known order (a lane of `block_shuffle`, or plain reading in order) says where
on its `Route` it is. The blocks there are loaded and kept, and the next ones are loaded behind them, as far as
the budget allows. A block is dropped when nobody is at it or before it. None of this can change an element:
whatever is not in memory, or failed to load, is read from the column.
"""

import collections
import contextlib
import functools
import heapq
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxflow.core.aliases import Block
from jaxflow.core.columns import Column
from jaxflow.core.lazy import LazyColumn, Loaded, merged
from jaxflow.core.spec import spec_bytes
from jaxflow.core.workers import Workers, users_code

# For each block that has been read, so many are loaded ahead. A look at a few elements so loads none.
_EAGERNESS = 4
# A place that so many reads have passed over is given up: at a route's end, or where memory is short.
_BRIEFLY, _LONG = 4, 64
# So few rows do not show by themselves whether they are read in order.
_FEW = 16


class Route(NamedTuple):
    """Numbered blocks that are read one after another."""

    owner: object  # the stage or column that is read
    lane: int
    order: Hashable  # with the two above, tells one route from another
    end: int  # the number past the last block
    depth: int  # how many blocks are worth having ahead
    rows: Callable[[int], list[tuple[LazyColumn, np.ndarray]]]  # what a block is made from


@dataclass(eq=False)
class _Piece:
    """Distinct, ascending rows of one block of one column."""

    column: LazyColumn
    rows: np.ndarray
    users: dict[Hashable, int] = field(default_factory=dict)  # how many blocks off each is; 0 if it is there
    is_shuffled: bool = False  # whether a lane has asked for it
    is_started: bool = False
    done: threading.Event = field(default_factory=threading.Event)
    loaded: Loaded | None = None  # stays None if loading failed
    charged: int = 0  # the bytes that count against the budget for what is ahead

    def __post_init__(self) -> None:
        self.start, self.stop = int(self.rows[0]), int(self.rows[-1]) + 1
        self.name: Hashable = id(self.column), self.start, self.stop, len(self.rows)

    @property
    def distance(self) -> int:
        return min(self.users.values(), default=0)


@dataclass(eq=False)
class _Place:
    """Where on a route a reader is: it needs the blocks from `first` to before `stop`."""

    owner: weakref.ref[object]
    order: Hashable
    began: float
    is_in_order: bool
    first: int = 0
    stop: int = 0
    ahead: int = 0
    pieces: dict[int, list[_Piece]] = field(default_factory=dict)
    passed_over: int = 0  # how often in a row its lane was read elsewhere
    last_read: int = 0
    is_finished: bool = False


class BlockCache:
    def __init__(self, workers: Workers, budget: int, loads_ahead: bool = True) -> None:
        self._workers, self._budget, self._loads_ahead = workers, budget, loads_ahead
        self._lock = threading.Lock()
        self._places: dict[tuple[int, int], list[_Place]] = {}
        self._pieces: dict[int, dict[Hashable, _Piece]] = collections.defaultdict(dict)  # for each column
        self._queue: list[tuple[int, int, weakref.ref[_Piece]]] = []  # a heap, with the nearest first
        self._tickets = itertools.count()
        self._row_bytes: weakref.WeakKeyDictionary[Column, float] = weakref.WeakKeyDictionary()
        self._last_rows: weakref.WeakKeyDictionary[Column, int] = weakref.WeakKeyDictionary()
        self._reads = self._loaders = self._bytes_ahead = 0
        workers.on_close(self._close)

    def follow(self, route: Route, first: int, stop: int, span: tuple[float, float], finished: bool) -> None:
        """Say that blocks `first` to `stop - 1` are about to be read. `span` is how far along, in blocks."""
        with self._lock:
            places = self._places.setdefault((id(route.owner), route.lane), [])
            for each in places:
                each.passed_over += 1
            near = (
                each
                for each in places
                if each.owner() is route.owner
                and each.order == route.order
                and each.first <= first <= each.stop
            )
            if (place := min(near, key=lambda each: first - each.first, default=None)) is None:
                place = _Place(
                    weakref.ref(route.owner), route.order, span[0], isinstance(route.owner, Column)
                )
                places.append(place)
            place.passed_over, place.last_read, place.is_finished = 0, self._reads, finished
            ahead = min(int(_EAGERNESS * abs(span[1] - place.began)), route.depth, route.end - stop)
            wanted = first, stop, ahead * self._loads_ahead
            if wanted != (place.first, place.stop, place.ahead) or len(places) > 1:
                place.first, place.stop, place.ahead = wanted
                self._claim(place, route)
                self._give_up_places()
                self._start_loaders()

    def read(self, column: Column, rows: np.ndarray) -> Block:
        """What `column.read(rows)` gives."""
        if not (isinstance(column, LazyColumn) and column.loads_ahead and len(rows)):
            return column.read(rows)
        self._reads += 1
        found, missing = self._find(column, rows)
        is_announced = not missing.size and all(piece.is_shuffled for piece, _, _ in found)
        if not is_announced and self._follow_in_order(column, rows):
            found, missing = self._find(column, rows)
        parts = [self._take(piece, places, own) for piece, places, own in found]
        if missing.size:
            missing.sort()
            parts += [(missing[places], block) for places, block in self._scattered(column, rows[missing])]
        return merged(parts)

    # Which pieces are kept

    def _claim(self, place: _Place, route: Route | None) -> None:
        """Keep the blocks at and ahead of a place, and no others. Without a route, keep none."""
        before, place.pieces = place.pieces, {}
        for number in range(place.first, place.stop + place.ahead) if route else ():
            place.pieces[number] = before.pop(number, []) or self._pieces_of(route.rows(number))  # type: ignore[union-attr]
            for piece in place.pieces[number]:
                piece.is_shuffled |= not place.is_in_order
                self._use(piece, (place, number), max(number + 1 - place.stop, 0))
        for number, pieces in before.items():
            for piece in pieces:
                self._use(piece, (place, number), None)

    def _pieces_of(self, stored: list[tuple[LazyColumn, np.ndarray]]) -> list[_Piece]:
        pieces = []
        for column, rows in stored:
            known = self._pieces[id(column)]
            for part in column.cut_by_block(rows):
                piece = _Piece(column, part)
                pieces.append(known.setdefault(piece.name, piece))
        return pieces

    def _use(self, piece: _Piece, user: Hashable, distance: int | None) -> None:
        """Note how far off a user of a piece is, or with None that it has gone."""
        if distance is None:
            piece.users.pop(user, None)
        elif piece.users.get(user) != distance:
            piece.users[user] = distance
            if not piece.is_started:
                heapq.heappush(self._queue, (distance, next(self._tickets), weakref.ref(piece)))
        self._charge(piece)
        known = self._pieces.get(id(piece.column), {})
        if not piece.users and known.get(piece.name) is piece:
            del known[piece.name]
            if not known:
                del self._pieces[id(piece.column)]

    def _size(self, piece: _Piece) -> int:
        return piece.loaded.nbytes if piece.loaded else self._guess(piece.column, len(piece.rows))

    def _guess(self, column: Column, count: int) -> int:
        return int(count * (self._row_bytes.get(column) or spec_bytes(column.spec)))

    def _charge(self, piece: _Piece) -> None:
        size = self._size(piece) if piece.is_started and piece.distance else 0
        self._bytes_ahead, piece.charged = self._bytes_ahead + size - piece.charged, size

    def _give_up_places(self) -> None:
        """A reader does not say when it leaves a route, so those that it seems to have left are let go."""
        room = self._budget
        every = [(name, place) for name, places in self._places.items() for place in places]
        for name, place in sorted(every, key=lambda each: -each[1].last_read):
            idle = self._reads - place.last_read
            if place.is_in_order and idle > _LONG:  # A window is the user's own buffer, and is not counted.
                room -= sum(self._size(piece) for piece in place.pieces.get(place.first, ()))
            is_left = place.passed_over > _BRIEFLY or (place.is_finished and idle > _BRIEFLY)
            if is_left or place.owner() is None or (place.is_in_order and room < 0):
                self._claim(place, None)
                self._places[name].remove(place)
                if not self._places[name]:
                    del self._places[name]

    def _close(self) -> None:
        # No lock: the garbage collector may call this on a thread that holds it.
        self._places, self._pieces = {}, collections.defaultdict(dict)

    # Loading

    def _start_loaders(self) -> None:
        while (piece := self._next_piece(self._loaders)) is not None:
            self._loaders += 1
            try:
                self._workers.submit(functools.partial(self._load_while_wanted, weakref.ref(piece)))
            except InterruptedError:
                piece.done.set()

    def _next_piece(self, loaders: int) -> _Piece | None:
        """The nearest piece that is wanted, marked as started, if there is room and need for one more load."""
        while self._queue and not self._workers.closed:
            piece = self._queue[0][2]()
            if piece is not None and piece.users and not piece.is_started:
                is_full = self._bytes_ahead and self._bytes_ahead + self._size(piece) > self._budget
                is_blind = piece.column not in self._row_bytes
                if loaders >= piece.column.most_loads or (piece.distance and (is_full or is_blind)):
                    return None
                piece.is_started = True
                self._charge(piece)
                return piece
            heapq.heappop(self._queue)
        return None

    def _load_while_wanted(self, first: weakref.ref[_Piece]) -> None:
        piece = first()  # The job, which lasts as long as this loop, must not keep it.
        while True:
            if piece is not None:
                self._load(piece)
            with self._lock:
                piece = self._next_piece(self._loaders - 1)
                self._loaders -= piece is None
                self._start_loaders()
            if piece is None:
                return

    def _load(self, piece: _Piece) -> None:
        try:
            # An error is for whoever reads the very row at fault, and so is raised by reading it again.
            with users_code(), contextlib.suppress(Exception):
                piece.loaded = piece.column.load(piece.rows)
            with self._lock:
                if piece.loaded:
                    self._row_bytes[piece.column] = piece.loaded.nbytes / len(piece.rows)
                self._charge(piece)
        finally:
            piece.done.set()

    # Reading

    def _find(
        self, column: LazyColumn, rows: np.ndarray
    ) -> tuple[list[tuple[_Piece, np.ndarray, np.ndarray]], np.ndarray]:
        """Each kept piece that has some of `rows`, with their places in `rows` and in it; and the other places."""
        with self._lock:
            pieces = list(self._pieces.get(id(column), {}).values())
        if not pieces:
            return [], np.arange(len(rows))
        order, is_missing, found = np.argsort(rows), np.ones(len(rows), bool), []
        ascending = rows[order]
        cuts = ascending.searchsorted([edge for piece in pieces for edge in (piece.start, piece.stop)])
        for piece, (low, high) in zip(pieces, cuts.reshape(-1, 2).tolist(), strict=True):
            if low == high:
                continue
            wanted, places, has = ascending[low:high], order[low:high], is_missing[low:high]
            if piece.stop - piece.start == len(piece.rows):
                own = wanted - piece.start
            else:
                own = piece.rows.searchsorted(wanted)
                has = has & (piece.rows[own] == wanted)
            if len(places := places[has]):
                found.append((piece, places, own[has]))
                is_missing[low:high] &= ~has
        if len(found) == 1 and len(found[0][1]) == len(rows):
            # It will not be merged, so it must be in order.
            piece, _, own = found[0]
            found = [(piece, np.arange(len(rows)), own[np.argsort(order)])]
        return found, order[is_missing]

    def _take(self, piece: _Piece, places: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, Block]:
        if not piece.done.is_set():
            with self._lock:
                is_mine, piece.is_started = not piece.is_started, True
            if is_mine:
                self._load(piece)
            with users_code():
                piece.done.wait()
        return places, piece.loaded.read(own) if piece.loaded else piece.column.read(piece.rows[own])

    def _scattered(self, column: LazyColumn, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Block]]:
        """Rows that are in no piece. If each costs a block, the blocks are read side by side, and not kept."""
        groups = column.by_block(rows) if column.reads_whole_blocks else ()
        if len(groups) < 2:
            yield np.arange(len(rows)), column.read(rows)
            return
        wanted = [np.unique(rows[group], return_inverse=True) for group in groups]
        pieces = [_Piece(column, distinct) for distinct, _ in wanted]
        with self._lock:
            for piece in pieces:
                self._use(piece, "scattered", 0)
            self._start_loaders()
        for piece, group, (_, own) in zip(pieces, groups, wanted, strict=True):
            yield self._take(piece, group, own)

    def _follow_in_order(self, column: LazyColumn, rows: np.ndarray) -> bool:
        """If these rows mostly ascend through neighbouring blocks, keep those blocks and load the next."""
        previous, self._last_rows[column] = self._last_rows.get(column), int(rows[-1])
        if column.blocks is None:
            return False
        edges, low, high = column.edges, int(rows.min()), int(rows.max())
        first, stop = (np.searchsorted(edges, [low, high], side="right") - [1, 0]).tolist()
        seen = rows if len(rows) > _FEW or previous is None else np.append(previous, rows)
        ascends = 4 * np.count_nonzero(seen[1:] < seen[:-1]) < len(seen) - 1
        is_in_order = bool(ascends) and _are_neighbours(np.searchsorted(edges, seen, side="right"))
        if stop - first <= 2:  # A block that must be read whole is worth keeping in any order.
            is_worth_it = is_in_order or column.reads_whole_blocks
        else:
            is_worth_it = is_in_order and self._guess(column, int(edges[stop] - edges[first])) <= self._budget
        if not is_worth_it:
            return False

        def stored(number: int) -> list[tuple[LazyColumn, np.ndarray]]:
            return [(column, np.arange(edges[number], edges[number + 1]))]

        count, scale = len(edges) - 1, (len(edges) - 1) / len(column)
        route = Route(column, 0, None, count, column.most_loads if is_in_order else 0, stored)
        self.follow(route, first, stop, (low * scale, high * scale), high + 1 == len(column))
        return True


def _are_neighbours(blocks: np.ndarray) -> bool:
    """Whether no block between the lowest and the highest is left out."""
    return bool(np.ptp(blocks) < len(blocks) and np.bincount(blocks - blocks.min()).all())
