"""The host engine that readers use: it has threads, and counts the records it skips."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxflow.core.engine import HostEngine
from jaxflow.core.workers import Workers, users_code
from jaxflow.data.options import AUTOTUNE

_log = logging.getLogger("jaxflow")

# Below this many seconds a call is cheaper than handing it to a thread.
_WORTH_A_THREAD = 100e-6
_MAX_WORKERS = 32


class ThreadedEngine(HostEngine):
    def __init__(self, max_rejections: int) -> None:
        super().__init__(max_rejections)
        self.skipped: list[str] = []
        self.workers = Workers()
        self.waited = 0.0
        self._counts: dict[Any, int] = {}
        self._x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def as_caller(self) -> Iterator[None]:
        """JAX keeps this setting for each thread, and it decides dtypes."""
        with jax.enable_x64(self._x64):
            yield

    def run_all(
        self, owner: Any, work: Callable[[Any], Any], items: Sequence[Any], workers: int
    ) -> list[Any]:
        results: list[Any] = [None] * len(items)
        jobs = iter(enumerate(items))
        failures: dict[int, Exception] = {}

        def drain() -> None:
            for at, item in jobs:
                try:
                    results[at] = work(item)
                except Exception as error:
                    failures[at] = error
                if failures or self.workers.closed:
                    return

        def help_out() -> None:
            with self.as_caller(), users_code():
                drain()

        with users_code():
            if workers == AUTOTUNE and owner not in self._counts and len(items) > 1:
                results[0], self._counts[owner] = _measured(work, next(jobs)[1])
            count = min(self._counts.get(owner, workers), len(items))
            helpers = [self.workers.submit(help_out) for _ in range(count - 1)]
            drain()
            for helper in helpers:
                helper.result()
        if self.workers.closed:
            raise InterruptedError("The reader was closed.")
        if failures:
            raise failures[min(failures)]
        return results

    def note_wait(self, seconds: float) -> None:
        self.waited += seconds

    def note_skipped(self, error: Exception) -> None:
        if not self.skipped:
            _log.warning("ignore_errors() is skipping a record: %s", str(error).splitlines()[0])
        self.skipped.append(type(error).__name__)

    def close(self) -> None:
        if len(self.skipped) > 1 and not self.workers.closed:
            _log.warning("ignore_errors() skipped %d records.", len(self.skipped))
        self.workers.close()


def _measured(work: Callable[[Any], Any], item: Any) -> tuple[Any, int]:
    """The result of one call, and how many workers calls like it can keep busy."""
    wall, cpu = time.perf_counter(), time.thread_time()
    result = work(item)
    wall, cpu = time.perf_counter() - wall, time.thread_time() - cpu
    if wall < _WORTH_A_THREAD:
        return result, 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return result, min(max(round(cores * wall / max(cpu, 1e-6)), cores), max(_MAX_WORKERS, cores))
