"""Showing how far a long job has come."""

import sys
import time

_QUIET_SECONDS, _TERMINAL_SECONDS, _LOG_SECONDS = 2.0, 0.2, 30.0


class Progress:
    """A line on standard error, as in "Indexing: 3 of 8 files". A job that ends quickly shows nothing."""

    def __init__(self, title: str, total: int | None, unit: str) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._done, self._is_shown, self._due = 0, False, time.monotonic() + _QUIET_SECONDS
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty()

    def add(self, count: int = 1) -> None:
        self._done += count
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + (_TERMINAL_SECONDS if self._on_terminal else _LOG_SECONDS)
            self._show("\r" if self._on_terminal else "\n")

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_shown:
            self._show("\n")

    def _show(self, end: str) -> None:
        self._is_shown = True
        total = "" if self._total is None else f" of {self._total:,}"
        print(f"{self._title}: {self._done:,}{total} {self._unit}", end=end, file=sys.stderr, flush=True)
