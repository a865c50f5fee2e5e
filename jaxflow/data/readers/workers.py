"""The host engine that readers use: it has the reader's one pool of threads, and notes what reading costs."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from jaxflow.core.block_cache import BlockCache
from jaxflow.core.engine import HostEngine
from jaxflow.core.pools import ExecutorChoice, Pool, open_pool
from jaxflow.core.thread_settings import ThreadSettings
from jaxflow.core.workers import Workers, users_code
from jaxflow.data.options import AUTOTUNE, Settings
from jaxflow.data.readers.tuner import Tuner

_log = logging.getLogger("jaxflow")

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class ThreadedEngine(HostEngine):
    def __init__(self, settings: Settings, tuners: dict[Hashable, Tuner] | None = None) -> None:
        super().__init__(settings.max_rejections, settings.chunk_bytes, on_demand=settings.prefetch == 0)
        self.workers = Workers()
        self.blocks = BlockCache(
            self.workers, settings.memory_budget // 2, loads_ahead=settings.prefetch != 0
        )
        self.skipped = 0
        self.waited, self.largest_block = 0.0, 0  # since the chunk began
        self._tuners = {} if tuners is None else tuners
        self._pools: dict[tuple[ExecutorChoice, int], Pool] = {}
        self._eager = settings.eager
        self._lock = threading.Lock()
        self.as_caller = ThreadSettings().applied

    def run_all(
        self, owner: Hashable, work: Callable[[_Item], _Result], items: Sequence[_Item], workers: int
    ) -> list[_Result]:
        if workers != AUTOTUNE:
            return self._run_on(workers, work, items)
        tuner, results = self._tuners.setdefault(owner, Tuner()), list[_Result]()
        while len(results) < len(items):
            stretch = tuner.plan(len(items) - len(results))
            wall, cpu = time.perf_counter(), time.thread_time()
            results += self._run_on(stretch.threads, work, items[len(results) : len(results) + stretch.calls])
            if stretch.is_timed:
                tuner.note_times(stretch, time.perf_counter() - wall, time.thread_time() - cpu)
        tuner.note_block()
        return results

    def _run_on(
        self, threads: int, work: Callable[[_Item], _Result], items: Sequence[_Item]
    ) -> list[_Result]:
        results: list[Any] = [None] * len(items)
        jobs = iter(enumerate(items))
        failures: dict[int, Exception] = {}

        def drain() -> None:
            with users_code():
                for at, item in jobs:
                    try:
                        results[at] = work(item)
                    except Exception as error:
                        failures[at] = error
                    if failures or self.workers.closed:
                        return

        def help_out() -> None:
            with self.as_caller():
                drain()

        with users_code():
            helpers = [self.workers.submit(help_out) for _ in range(min(threads, len(items)) - 1)]
            drain()
            for helper in helpers:
                helper.result()
        if self.workers.closed:
            raise InterruptedError("The reader was closed.")
        if failures:
            raise failures[min(failures)]
        return results

    def pool(self, executor: ExecutorChoice, workers: int) -> Pool | None:
        if executor == "threads" or self._eager:
            return None
        with self._lock:
            if (pool := self._pools.get((executor, workers))) is None:
                pool = self._pools[executor, workers] = open_pool(
                    executor, None if workers == AUTOTUNE else workers
                )
                self.workers.on_close(pool.close)
        if self.workers.closed:
            pool.close()
        return pool

    @property
    def has_pools(self) -> bool:
        return bool(self._pools)

    def note_wait(self, seconds: float) -> None:
        self.waited += seconds

    def note_bytes(self, size: int) -> None:
        self.largest_block = max(self.largest_block, size)

    def note_skipped(self, error: Exception) -> None:
        with self._lock:
            if not self.skipped:
                _log.warning("ignore_errors() is skipping a record: %s", str(error).splitlines()[0])
            self.skipped += 1

    def close(self) -> None:
        if self.skipped > 1 and not self.workers.closed:
            _log.warning("ignore_errors() skipped %d records.", self.skipped)
        self.workers.close()
