"""Worker processes, which loky spawns without running the user's script again.

Each worker is a loky pool of one, so a death is pinned on the call that it had. Requests and replies go through a
file in memory, and only a signal through loky's pipes. That file has no name, so it cannot outlive its processes.
"""

import contextlib
import functools
import mmap
import os
import pickle
import queue
import re
import signal
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from multiprocessing.connection import Connection, Pipe
from typing import IO

from jaxflow.core.errors import UsageError
from jaxflow.core.extras import import_extra
from jaxflow.core.pools import serving
from jaxflow.core.pools.pickling import dump
from jaxflow.core.pools.pool import Pickles, Pool, Result, WorkerDied
from jaxflow.core.pools.serving import Reply, Request

_MOST_BY_DEFAULT = 32
_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    # Without this, JAX's CUDA plugin logs an error on finding no device.
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    # loky would restart a worker whose function loads a large model.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
}
# The shared file starts with `serving.progress`, one int64.
_HEADER = 8

_open_pools: "weakref.WeakSet[Processes]" = weakref.WeakSet()


class Processes(Pool):
    def __init__(self, workers: int | None) -> None:
        if os.name != "posix":
            raise UsageError('executor="processes" needs Linux or macOS. Pass a ProcessPoolExecutor instead.')
        cores = import_extra("loky", "processes").cpu_count()
        self.width = workers or min(cores, _MOST_BY_DEFAULT)
        threads = dict.fromkeys(set(_THREAD_COUNTS) - set(os.environ), str(max(cores // self.width, 1)))
        self._pickles = Pickles()
        self._idle: queue.SimpleQueue[_Worker | None] = queue.SimpleQueue()
        self._workers = [_Worker(_ENVIRONMENT | threads) for _ in range(self.width)]
        for worker in self._workers:
            self._idle.put(worker)
        _open_pools.add(self)
        _close_pools_at_exit()

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        worker = self._idle.get()
        try:
            if worker is None:
                raise InterruptedError("The reader was closed.")
            return self._pickles.call(worker.exchange, function, arguments)
        finally:
            self._idle.put(worker if self._workers else None)

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.end()
        with contextlib.suppress(queue.Empty):
            while True:
                self._idle.get_nowait()
        self._idle.put(None)


@functools.cache
def _close_pools_at_exit() -> None:
    """loky's own hook waits for calls that may never end. It runs before `atexit`, but after any added later."""
    threading._register_atexit(_close_pools)  # type: ignore[attr-defined]


def _close_pools() -> None:
    for pool in list(_open_pools):
        pool.close()


class _Worker:
    """The parent's side of one process."""

    def __init__(self, environment: dict[str, str]) -> None:
        # loky hands a Connection's descriptor on to the child, whatever it leads to.
        self._shared = Connection(_file_in_memory())
        watched, self._lifeline = Pipe(duplex=False)
        self._executor = import_extra("loky", "processes").ProcessPoolExecutor(
            1, initializer=_start, initargs=(self._shared, watched), env=environment
        )
        self._executor.submit(int)  # so that all the workers start side by side

    def exchange(self, request: Request) -> Reply:
        os.pwrite(self._shared.fileno(), b"\xff" * _HEADER, 0)
        _write(self._shared, request)
        try:
            self._executor.submit(_answer).result()
        except BrokenExecutor as error:
            code = re.search(r"exit codes of the workers are \{(.+)\}", str(error))
            died = WorkerDied("a worker process died" + (f" with {code[1]}" if code else ""))
            noted = int.from_bytes(os.pread(self._shared.fileno(), _HEADER, 0), sys.byteorder, signed=True)
            died.progress = noted if noted >= 0 else None
            raise died from None
        return _read(self._shared)  # type: ignore[return-value]

    def end(self) -> None:
        """The process ends as it would if this one were killed, and loky then clears up after it."""
        # Closing is not enough where a fork of this process holds the pipe open.
        with contextlib.suppress(OSError):
            self._lifeline.send_bytes(b"")


def _file_in_memory() -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("jaxflow-worker")
    else:
        descriptor, path = tempfile.mkstemp(prefix="jaxflow-worker")
        os.unlink(path)
    os.ftruncate(descriptor, _HEADER)
    return descriptor


def _opened(shared: Connection, mode: str) -> IO[bytes]:
    os.lseek(shared.fileno(), _HEADER, os.SEEK_SET)
    return open(shared.fileno(), mode, closefd=False)


def _write(shared: Connection, message: Request | Reply) -> None:
    with _opened(shared, "wb") as file:
        dump(message, file)


def _read(shared: Connection) -> Request | Reply:
    with _opened(shared, "rb") as file:
        return pickle.load(file)


# The child's side

_shared: Connection


def _start(shared: Connection, lifeline: Connection) -> None:
    import fcntl

    global _shared
    _shared, serving.progress = shared, memoryview(mmap.mmap(shared.fileno(), _HEADER)).cast("q")  # type: ignore[assignment]
    # Ctrl-C goes to the parent alone, which may want a few more elements before it saves a checkpoint.
    os.setsid()
    if sys.platform == "linux":
        # The kernel kills this process when the pipe stirs, even in a call that never gives up the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=_end_with, args=(lifeline,), daemon=True).start()


def _end_with(lifeline: Connection) -> None:
    lifeline.poll(None)
    os.killpg(0, signal.SIGKILL)  # with any process that the user's function started


def _answer() -> None:
    _write(_shared, serving.serve(functools.partial(_read, _shared)))  # type: ignore[arg-type]
    sys.stdout.flush()
