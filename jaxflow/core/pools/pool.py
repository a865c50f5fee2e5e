"""What every pool does, and how those that pickle send a function only once."""

import abc
import hashlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from jaxflow.core.errors import WorkError
from jaxflow.core.pools.pickling import pickled_function
from jaxflow.core.pools.serving import Reply, Request
from jaxflow.core.thread_settings import ThreadSettings

Result = TypeVar("Result")


class WorkerDied(WorkError):
    """A call got no reply. `progress` is what it last noted in `serving.progress`, where that is known."""

    progress: int | None = None


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool(abc.ABC):
    """Is kept busy by `width` threads, each of which makes one call at a time."""

    width: int

    @abc.abstractmethod
    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """`function(*arguments)` on a worker, under this thread's JAX settings."""

    @abc.abstractmethod
    def close(self) -> None:
        """Give up the calls under way. It neither waits nor locks, since the garbage collector may call it."""


class Pickles:
    """The functions that a pool has been given, each pickled once."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[object, tuple[bytes, bytes]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def call(
        self,
        exchange: Callable[[Request], Reply],
        function: Callable[..., Result],
        arguments: tuple[object, ...],
    ) -> Result:
        """The result that `exchange` gets from a worker, which is sent the function only if it asks."""
        with self._lock:
            if function not in self._known:
                pickled = pickled_function(function, getattr(function, "label", "The function"))
                self._known[function] = hashlib.sha256(pickled).digest(), pickled
            digest, pickled = self._known[function]
        request = Request(digest, None, ThreadSettings(), arguments)
        if (reply := exchange(request)).lacks_function:
            reply = exchange(request._replace(pickled=pickled))
        if reply.error is not None:
            raise reply.error
        return reply.result  # type: ignore[return-value]
