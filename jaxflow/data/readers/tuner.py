"""How many threads a function gets under `AUTOTUNE`: more than one only if a trial shows that they are faster."""

import collections
import statistics
from typing import NamedTuple

from jaxflow.core.pools.pool import core_count

# Below this many seconds a call is cheaper than handing it to a thread.
_WORTH_A_THREAD = 100e-6
_MAX_THREADS = 32
# The calls that run alone take about this long. A trial takes longer, to span several handovers of the GIL.
_ALONE_SECONDS, _MOST_ALONE = 4e-3, 16
_TRIAL_SECONDS, _TRIAL_CALLS_EACH = 16e-3, 4
_LEAST_GAIN = 1.15
_MOST_BLOCKS_BETWEEN_TRIALS = 16


class Stretch(NamedTuple):
    """Some calls to be made next, and whether their times are wanted."""

    calls: int
    threads: int
    is_timed: bool = False


class _Trial(NamedTuple):
    threads: int  # as many as would keep the cores busy
    seconds_alone: float  # for each call


class Tuner:
    """Now and then it times a few calls alone, and then a few on threads. Code that holds the GIL loses that race."""

    def __init__(self) -> None:
        self._verdicts: collections.deque[int] = collections.deque(maxlen=3)
        self._trial: _Trial | None = None
        self._calls_alone, self._calls_in_trial, self._trials, self._blocks_to_wait = 1, 0, 0, 0

    def plan(self, left: int) -> Stretch:
        """The first of the `left` calls that remain of a block."""
        if (trial := self._trial) is not None and left > 1:
            return Stretch(min(self._calls_in_trial, left), trial.threads, is_timed=True)
        # A median, so that one call that imports or warms a cache decides nothing for long.
        threads = statistics.median_low(list(self._verdicts) or [1])
        if trial is not None or self._blocks_to_wait > 0:
            return Stretch(left, threads)
        # As a block begins, the consumer is using the cores for the last one. So trials come at the end.
        if self._verdicts and (before := left - self._calls_alone - self._calls_in_trial) > 0:
            return Stretch(before, threads)
        return Stretch(min(self._calls_alone, left), 1, is_timed=True)

    def note_block(self) -> None:
        self._blocks_to_wait -= 1

    def note_times(self, stretch: Stretch, wall: float, cpu: float) -> None:
        """`cpu` is the time of the calling thread."""
        each, cores = max(wall, 1e-9) / stretch.calls, core_count()
        if stretch.threads == 1:
            self._calls_alone = min(max(int(_ALONE_SECONDS / each), 1), _MOST_ALONE)
            threads = min(max(round(cores * wall / max(cpu, 1e-6)), cores), max(_MAX_THREADS, cores))
            if each < _WORTH_A_THREAD or threads == 1:
                self._settle(1)
            else:
                self._calls_in_trial = max(_TRIAL_CALLS_EACH * threads, int(_TRIAL_SECONDS / each))
                self._trial = _Trial(threads, each)
        elif (trial := self._trial) is not None:
            self._settle(trial.threads if trial.seconds_alone > _LEAST_GAIN * each else 1)

    def _settle(self, threads: int) -> None:
        self._verdicts.append(threads)
        self._trial, self._trials = None, self._trials + 1
        self._blocks_to_wait = min(max(2 * (self._trials - 2), 1), _MOST_BLOCKS_BETWEEN_TRIALS)
