"""Progress: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxflow.core.errors import ArgumentError, shown
from jaxflow.train.aliases import Figure, Logs
from jaxflow.train.run.pace import SPAN_SECONDS, Gauge

BAR_SECONDS, LINE_SECONDS = 0.2, 30.0


class Progress:
    """Shows one epoch or evaluation at a time. `verbose` is 0 (nothing), 1 (a bar), 2 (lines) or "auto"."""

    def __init__(self, verbose: int | str, is_leader: bool = True) -> None:
        if verbose not in ("auto", 0, 1, 2):
            raise ArgumentError(
                f'verbose must be "auto", 0 (silent), 1 (a bar) or 2 (lines), not {shown(verbose)}.'
            )
        self.silent = not verbose or not is_leader
        self.has_bar = verbose != 2 and not self.silent and sys.stdout.isatty()
        self.bar: Any = None
        self.gauge: Gauge | None = None

    def begin(self, title: str, total: int | None) -> None:
        self.title, self.total = title, total
        self.began = self.shown = time.monotonic()
        if self.has_bar:
            from rich import console, progress

            self.bar = progress.Progress(
                progress.TextColumn(title),
                progress.BarColumn(bar_width=24),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                progress.TextColumn("{task.description}", markup=False),
                console=console.Console(file=sys.stdout),
                auto_refresh=False,
                transient=True,
            )
            self.task = self.bar.add_task("", total=total)
            self.bar.start()

    def update(self, steps: int, read_logs: Callable[[], Logs]) -> None:
        """Note that `steps` are done. The logs are read only if it is time to show them."""
        if self.silent or time.monotonic() - self.shown < (BAR_SECONDS if self.bar else LINE_SECONDS):
            return
        text = self._rate(SPAN_SECONDS) + _figures(read_logs())
        if self.bar:
            self.bar.update(self.task, completed=steps, description=text, refresh=True)
        else:
            self.say(f"{self.title}  step {steps}/{self.total or '?'}  {text}")
        self.shown = time.monotonic()

    def end(self, steps: int, logs: Logs) -> None:
        self.close()
        seconds = time.monotonic() - self.began
        self.say(f"{self.title}  {steps} steps  {seconds:.1f}s  {self._rate(0)}{_figures(logs)}")

    def _rate(self, least_seconds: float) -> str:
        reading = self.gauge and self.gauge.read()
        if not reading or not reading.steps or reading.seconds <= least_seconds:
            return ""
        rate = reading.steps_per_second
        return f"{rate:,.0f} steps/s  " if rate >= 100 else f"{rate:.3g} steps/s  "

    def say(self, line: str) -> None:
        if not self.silent:
            print(line.rstrip(), flush=True)

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
            self.bar = None


def _figures(logs: Logs) -> str:
    return "  ".join(f"{name} {text}" for name, value in logs.items() if (text := _figure(value)))


def _figure(value: Figure) -> str:
    if isinstance(value, list) and np.ndim(value) == 1:  # the runs of a sweep
        finite = [number for number in value if np.isfinite(number)] or [np.nan]
        return f"{_figure(min(finite))} to {_figure(max(finite))}"
    if not isinstance(value, float):
        return ""
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"
