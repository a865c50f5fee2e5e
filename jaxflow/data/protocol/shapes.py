"""Which shapes a stage's elements come in.

A *form* is a small integer that stands for one set of shapes, such as "a full batch" or "the short
last batch". Compiled code fetches elements one form at a time.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Runs = tuple[tuple[int, int], ...]

# Past this many changes of form, their order is no longer tracked.
MAX_RUNS = 1024
# A compiled program branches over at most this many forms that might appear.
MAX_BRANCHES = 128


@dataclass(frozen=True)
class Forms:
    """Forms are numbered below `count`.

    `known` lists those that appear, the usual one first. If `open`, any other may appear too.
    `runs` is their exact order as `(form, count)` pairs, where that is known.
    """

    count: int = 1
    known: tuple[int, ...] = (0,)
    open: bool = False
    runs: Runs | None = None

    @classmethod
    def in_order(cls, count: int, runs: Iterable[tuple[int, int]], usual: int = 0) -> "Forms":
        """The forms of a stage whose elements come in exactly these runs."""
        groups = itertools.groupby((run for run in runs if run[1]), key=lambda run: run[0])
        merged = tuple((form, sum(size for _, size in group)) for form, group in groups)
        known = tuple(dict.fromkeys(form for form, _ in sorted(merged, key=lambda run: -run[1])))
        return cls(count, known or (usual,), False, merged if len(merged) <= MAX_RUNS else None)

    @property
    def single(self) -> bool:
        return len(self.known) == 1 and not self.open

    @property
    def possible(self) -> Sequence[int]:
        return range(self.count) if self.open else self.known

    def unordered(self) -> "Forms":
        return Forms(self.count, self.known, self.open)


def slice_runs(runs: Runs, positions: range) -> list[tuple[int, int]]:
    """The runs of the elements at `positions`."""
    ascending = positions if positions.step > 0 else positions[::-1]
    picked, start = [], 0
    for form, size in runs:
        before, through = (
            len(range(ascending.start, min(end, ascending.stop), ascending.step))
            for end in (start, start + size)
        )
        if through > before:
            picked.append((form, through - before))
        start += size
    return picked if positions.step > 0 else picked[::-1]
