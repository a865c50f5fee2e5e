"""A pool of threads that cannot keep the process alive.

Python waits at exit for the threads of a `ThreadPoolExecutor`, for ever if one is in a generator that waits
on a queue. These threads are waited for too, since XLA does not survive being cut off, but only briefly
while they run the user's own Python.
"""

import atexit
import contextlib
import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

_GRACE_SECONDS = 1.0
_pools: "weakref.WeakSet[Workers]" = weakref.WeakSet()
_in_users_code: set[threading.Thread] = set()


class Workers:
    """Starts a thread whenever a job finds none idle, so whoever submits decides how many there are."""

    def __init__(self) -> None:
        self.closed = False
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._wakers: list[Callable[[], None]] = []
        _pools.add(self)

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if not self.closed and not self._idle.acquire(blocking=False):
                self._threads.append(threading.Thread(target=self._work, name="jaxflow-worker", daemon=True))
                self._threads[-1].start()
            self._jobs.put((future, job))
            if self.closed:  # The job may lie behind the signal to end, and never run.
                raise InterruptedError("The reader was closed.")
        return future

    def on_close(self, wake: Callable[[], None]) -> None:
        """Have `close` call `wake`, for a job that waits until it is told to end."""
        self._wakers.append(wake)

    def close(self) -> None:
        """Let each thread end after its job, without waiting for it."""
        # No lock: the garbage collector may call this on a thread that holds it.
        self.closed = True
        self._jobs.put(None)
        while self._wakers:
            self._wakers.pop()()

    def _work(self) -> None:
        while (item := self._jobs.get()) is not None:
            future, job = item
            try:
                settle = functools.partial(future.set_result, job())
            except BaseException as error:
                settle = functools.partial(future.set_exception, error)
            self._idle.release()
            settle()
            del item, future, job, settle
        self._jobs.put(None)


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    """Around Python of the user's own, which may never return."""
    thread = threading.current_thread()
    outermost = thread not in _in_users_code
    _in_users_code.add(thread)
    try:
        yield
    finally:
        if outermost:
            _in_users_code.discard(thread)


@atexit.register
def _finish() -> None:
    pools, deadline = list(_pools), time.monotonic() + _GRACE_SECONDS
    for pool in pools:
        pool.close()
    for thread in (thread for pool in pools for thread in pool._threads):
        while thread.is_alive() and (thread not in _in_users_code or time.monotonic() < deadline):
            thread.join(0.02)
