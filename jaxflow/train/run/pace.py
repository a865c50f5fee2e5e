"""How fast a run goes, and how much of its time it waits for data. Nothing that changes a result reads it."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

SPAN_SECONDS = 1.0  # Steps are seen to finish a chunk at a time, so a shorter span would be mostly noise.


class Reading(NamedTuple):
    """Some time in a run, the steps finished in it, and the part of it spent waiting for data."""

    seconds: float = 0.0
    steps: int = 0
    waited: float = 0.0

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.seconds if self.seconds else 0.0

    @property
    def input_wait(self) -> float:
        return min(self.waited / self.seconds, 1.0) if self.seconds else 0.0

    def since(self, earlier: "Reading") -> "Reading":
        return Reading(
            self.seconds - earlier.seconds, self.steps - earlier.steps, self.waited - earlier.waited
        )


class Pace:
    """A clock that starts once the first steps are queued, and so leaves out their compilation."""

    def __init__(self) -> None:
        self.total = Reading()
        self._began: float | None = None
        self._waited = 0.0

    def waited(self, seconds: float) -> None:
        if self._began is not None:
            self._waited += seconds

    def finished(self, steps: int) -> None:
        """Note that the device has done so many more steps."""
        now = time.perf_counter()
        self._began = now if self._began is None else self._began
        self.total = Reading(now - self._began, self.total.steps + steps, self._waited)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._began is not None:
            self._began += time.perf_counter() - start


class Gauge:
    """Reads a pace since it was last read, or over a second or two if that was more recently."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._older = self._newer = pace.total

    def read(self) -> Reading:
        total = self._pace.total
        if total.seconds - self._newer.seconds >= SPAN_SECONDS and total.steps > self._newer.steps:
            self._older, self._newer = self._newer, total
        return total.since(self._older)
