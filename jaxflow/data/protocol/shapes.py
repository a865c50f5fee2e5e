"""Which shapes a stage's elements come in.

A *variant* is a small integer that stands for one set of shapes, such as "a full batch" or "the short
last batch". Compiled code fetches elements one variant at a time.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from jaxflow.data.protocol.extent import INFINITE

Runs = tuple[tuple[int, int], ...]

# Past this many changes of variant, their order is no longer tracked.
MAX_RUNS = 1024
# A compiled program branches over at most this many variants that might appear.
MAX_BRANCHES = 128


@dataclass(frozen=True)
class Shapes:
    count: int = 1  # variants are numbered below this
    known: tuple[int, ...] = (0,)  # those that surely appear, the usual one first
    examples: tuple[int, ...] = ()  # only if any other may appear too: enough to show which sizes vary
    runs: Runs | None = None  # their exact order as (variant, count) pairs, where that is known
    guessed: bool = False  # the spec comes from a first element, so later sizes may differ

    @property
    def usual(self) -> int:
        return self.known[0]

    @property
    def open(self) -> bool:
        return bool(self.examples)

    @property
    def single(self) -> bool:
        return len(self.known) == 1 and not self.open

    @property
    def possible(self) -> Sequence[int]:
        return range(self.count) if self.open else self.known

    @property
    def representative(self) -> tuple[int, ...]:
        return self.examples or self.known

    def unordered(self) -> "Shapes":
        return replace(self, runs=None)

    def in_order(self, runs: Iterable[tuple[int, int]]) -> "Shapes":
        """The shapes of a stage whose elements come in exactly these runs."""
        groups = itertools.groupby((run for run in runs if run[1]), key=lambda run: run[0])
        merged = tuple((variant, sum(size for _, size in group)) for variant, group in groups)
        known = tuple(dict.fromkeys(variant for variant, _ in sorted(merged, key=lambda run: -run[1])))
        tracked = merged if len(merged) <= MAX_RUNS else None
        return replace(self, known=known or self.known[:1], examples=(), runs=tracked)

    def order(self, length: int, limit: int | None = None) -> Runs | None:
        """The runs of a stage of this length, if they are known. `limit` stands in for an endless one's."""
        if not self.single:
            return self.runs
        size = limit if length == INFINITE else length
        return None if size is None or size < 0 else ((self.usual, size),)


def slice_runs(runs: Runs, positions: range) -> list[tuple[int, int]]:
    """The runs of the elements at `positions`."""
    ascending = positions if positions.step > 0 else positions[::-1]
    picked, start = [], 0
    for variant, size in runs:
        before, through = (
            len(range(ascending.start, min(end, ascending.stop), ascending.step))
            for end in (start, start + size)
        )
        if through > before:
            picked.append((variant, through - before))
        start += size
    return picked if positions.step > 0 else picked[::-1]
