"""Holding back Ctrl-C and SIGTERM until a checkpoint is written."""

import collections
import ctypes
import os
import signal
import threading
from typing import NoReturn

import jax

from jaxflow.core.processes import Processes
from jaxflow.train.aliases import Array

_POLLS_UNDER_WAY = 2


class Interrupts:
    """While open, notes the first signal. A second one acts at once, as it usually does."""

    def __init__(self, processes: Processes) -> None:
        self._processes, self._received = processes, 0
        self._polls: collections.deque[Array] = collections.deque()
        self._displaced: dict[int, _Handler] = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._displaced[number] = _Handler(number)
                    signal.signal(number, self._note)

    def agreed(self, wait: bool = False) -> int:
        """The signal that stops the run, or 0. Every process gets the same answer from the same call.

        Unless told to `wait`, they go by an earlier poll, which the device has passed while it works on.
        """
        if wait or not self._processes.shared:
            return self._processes.highest([self._received])[0]
        self._polls.append(self._processes.poll([self._received]))
        return int(jax.device_get(self._polls.popleft())[0]) if len(self._polls) > _POLLS_UNDER_WAY else 0

    def close(self) -> None:
        while self._displaced:
            self._displaced.popitem()[1].restore()

    def leave(self, number: int) -> NoReturn:
        """Give the signal to the handler that it was meant for, and exit if that does not."""
        self.close()
        signal.raise_signal(number)
        raise SystemExit(128 + number)

    def _note(self, number: int, frame: object) -> None:
        self._received = number
        displaced = self._displaced.get(number)
        is_jaxs = number == signal.SIGTERM and displaced and displaced.is_hidden()
        self.close()
        if is_jaxs and jax.distributed.is_initialized():
            signal.raise_signal(number)  # JAX's handler only tells its preemption service.


class _Handler:
    """A signal's present handler, as Python and as the system know it.

    `jax.distributed.initialize` installs one for SIGTERM from C++, which `signal` can neither see nor put back.
    """

    def __init__(self, number: int) -> None:
        self._number, self._pythons, self._systems = number, signal.getsignal(number), _sigaction(number)

    def is_hidden(self) -> bool:
        """Whether it is neither the default nor one of Python's. Ask while one of Python's has displaced it."""
        return self._systems[0] not in (None, _sigaction(self._number)[0])

    def restore(self) -> None:
        signal.signal(self._number, self._pythons)
        _sigaction(self._number, self._systems)


def _sigaction(number: int, new: ctypes.Array | None = None) -> ctypes.Array:
    """The system's `struct sigaction` for a signal, which `new` then replaces. It starts with the handler."""
    old = (ctypes.c_void_p * 64)()  # larger than that of any system
    if os.name == "posix":
        ctypes.CDLL(None).sigaction(number, new, old)
    return old
