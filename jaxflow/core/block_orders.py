"""Blocks of rows laid end to end in a random order, which makes a *line*. A block's place in it is its *slot*.

These orders are a stored format: no result here may change.
"""

import functools
from dataclasses import dataclass

import numpy as np

from jaxflow.core.aliases import Array
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import Key, fold, word
from jaxflow.core.permutation import permute


@dataclass(frozen=True)
class EvenLine:
    """Blocks of `size` rows, but for a shorter last one. It needs no table, so `key` may be one for each place."""

    engine: Engine
    key: Key
    length: int
    size: int

    @property
    def count(self) -> int:
        return -(-self.length // self.size)

    @property
    def _tail(self) -> int:
        return self.length - (self.count - 1) * self.size

    @functools.cached_property
    def _last_slot(self) -> Array:
        """The last block draws its slot apart from the others, so that it is known which slot is short."""
        return (fold(self.key, "last")[0] % word(self.count)).astype(self.engine.arange(0).dtype)

    def block_in(self, slots: Array) -> Array:
        xp, others = self.engine.xp, self.count - 1
        among_others = xp.clip(slots - (slots > self._last_slot), 0, max(others - 1, 0))
        return xp.where(
            slots == self._last_slot, others, permute(self.engine, self.key, among_others, others)
        )

    def slot_at(self, places: Array) -> Array:
        is_later = places - self._tail >= self._last_slot * self.size
        return (places - is_later * self._tail) // self.size + is_later

    def start_of(self, slots: Array) -> Array:
        is_later = slots > self._last_slot
        return (slots - is_later * 1) * self.size + is_later * self._tail

    def rows_at(self, places: Array) -> Array:
        slots = self.slot_at(places)
        return self.block_in(slots) * self.size + (places - self.start_of(slots))


class UnevenLine:
    """Blocks between `edges`, on the host, in the order that as many even ones would have."""

    def __init__(self, key: Key, edges: np.ndarray) -> None:
        self.count = len(edges) - 1
        blocks = EvenLine(HostEngine(), key, self.count, 1).block_in(np.arange(self.count))
        self._first_rows, self._starts = edges[blocks], np.append(0, np.cumsum(np.diff(edges)[blocks]))

    def slot_at(self, places: Array) -> Array:
        return np.searchsorted(self._starts, places, side="right") - 1

    def start_of(self, slots: Array) -> Array:
        return self._starts[slots]

    def rows_at(self, places: Array) -> Array:
        slots = self.slot_at(places)
        return self._first_rows[slots] + (places - self._starts[slots])


Line = EvenLine | UnevenLine
