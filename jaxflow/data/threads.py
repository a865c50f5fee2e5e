"""The host engine that readers use: it has threads, and counts the records it skips."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxflow.core.engine import HostEngine
from jaxflow.data.options import AUTOTUNE

_log = logging.getLogger("jaxflow")

# Below this many seconds a call is cheaper than handing it to a thread.
_WORTH_A_THREAD = 100e-6
_MAX_WORKERS = 32


class ThreadedEngine(HostEngine):
    def __init__(self, max_rejections: int) -> None:
        super().__init__(max_rejections)
        self.skipped: list[str] = []
        self._pools: dict[Any, tuple[int, ThreadPoolExecutor]] = {}
        self._closed = False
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
                if failures or self._closed:
                    return

        def help_out() -> None:
            with self.as_caller():
                drain()

        if owner not in self._pools and len(items) > 1:
            if workers == AUTOTUNE:
                results[0], workers = _measured(work, next(jobs)[1])
            self._pools[owner] = workers, ThreadPoolExecutor(workers, "jaxflow-worker")
        workers, pool = self._pools.get(owner, (1, None))
        helpers = [pool.submit(help_out) for _ in range(min(workers, len(items)) - 1)] if pool else []
        drain()
        for helper in helpers:
            helper.result()
        if self._closed:
            raise InterruptedError("The reader was closed.")
        if failures:
            raise failures[min(failures)]
        return results

    def note_skipped(self, error: Exception) -> None:
        if not self.skipped:
            _log.warning("ignore_errors() is skipping a record: %s", str(error).splitlines()[0])
        self.skipped.append(type(error).__name__)

    def close(self) -> None:
        if len(self.skipped) > 1 and not self._closed:
            _log.warning("ignore_errors() skipped %d records.", len(self.skipped))
        self._closed = True
        for _, pool in list(self._pools.values()):
            pool.shutdown(wait=False)


def _measured(work: Callable[[Any], Any], item: Any) -> tuple[Any, int]:
    """The result of one call, and how many workers calls like it can keep busy."""
    wall, cpu = time.perf_counter(), time.thread_time()
    result = work(item)
    wall, cpu = time.perf_counter() - wall, time.thread_time() - cpu
    if wall < _WORTH_A_THREAD:
        return result, 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return result, min(max(round(cores * wall / max(cpu, 1e-6)), cores), max(_MAX_WORKERS, cores))
