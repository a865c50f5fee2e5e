"""Holding back Ctrl-C and SIGTERM until a checkpoint is written."""

import signal
import threading
from typing import Any, NoReturn


class Interrupts:
    """While open, notes the first signal in `received`. A second one acts at once, as it usually does."""

    def __init__(self) -> None:
        self.received = 0
        self._handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)

    def close(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def leave(self, number: int) -> NoReturn:
        """Let the signal have its usual effect, and exit if its own handler does not."""
        self.close()
        signal.raise_signal(number)
        raise SystemExit(128 + number)

    def _note(self, number: int, frame: object) -> None:
        self.received = number
        self.close()
