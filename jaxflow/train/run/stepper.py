"""Takes the steps of an epoch or an evaluation, a chunk at a time, one chunk ahead of the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxflow.train.callbacks.callback import Hooks
from jaxflow.train.run.cursor import Cursor
from jaxflow.train.run.placement import Placement
from jaxflow.train.run.program import MAX_STEPS, Mode, Outline, Program
from jaxflow.train.run.progress import Progress
from jaxflow.train.scoring.totals import Totals, check_labels


class Stepper:
    """Owns the state, which each dispatch donates to the next. `phase` is "train" or "test"."""

    def __init__(
        self, program: Program, place: Placement, hooks: Hooks, phase: str, state: Any, chunk: int | None
    ) -> None:
        self.program, self.place, self.hooks, self.phase = program, place, hooks, phase
        self.state, self.chunk = state, chunk
        self.outline: Outline | None = None
        self.batch: Any = None
        self.halts = phase == "train" and hooks.halts
        self.step_logs = hooks.wants_steps(phase)
        put = functools.lru_cache(MAX_STEPS)(lambda *pair: place.put(np.array(pair, np.int32)))
        self._bounds = program.bounds.setdefault(place.default, put)
        self.fixed: Any = None  # what every step is given besides the state
        self.on_prepared: Callable[[Outline], None] = lambda outline: None
        self.reset()

    def reset(self) -> None:
        """Begin an epoch."""
        self.totals: Any = None
        self.steps = 0
        self.diverged = False
        self.hid_nan = False  # whether a weight of 0 has kept a NaN out of a finite loss
        self._unread: list[jax.Array] = []  # the same, for the latest dispatches

    def prepare(self, batch: Any) -> Outline:
        """Learn from the shapes of a batch how to run."""
        self.batch = batch
        outline = self.program.outline(self.state, batch, self.fixed, self.place.platform)
        # A state that starts as integer zero and then adds floats must be float from the start.
        self.state = jax.tree.map(
            lambda leaf, after: leaf if leaf.dtype == after.dtype else leaf.astype(after.dtype),
            self.state,
            outline.state,
        )
        self.mode = Mode(
            outline.looped, self.step_logs, self.halts, self.place.layout(self.state), outline.weighted
        )
        self.empty = self.place.put(outline.totals)
        self.outline = outline
        self.on_prepared(outline)
        return outline

    def run(
        self, cursor: Cursor, limit: int | None, progress: Progress, between: Callable[[], int | None]
    ) -> None:
        """Step until the data ends, `limit` steps are taken or a callback stops the run.

        `between` is called between chunks, and returns how many steps may pass before its next call.
        """
        if self.outline is not None and self.hooks.callbacks:
            self.program.check_current(self.state, self.fixed)
        while not (self.diverged or (self.phase == "train" and self.hooks.stopped)):
            allowed = between()
            if self.steps == limit or self.diverged:
                break
            remaining = None if limit is None else limit - self.steps
            segment = cursor.next(min(n for n in (self._chunk(), allowed, remaining) if n is not None))
            if segment is None:
                break
            outline = self.outline or self.prepare(self.program.batch_shapes(segment.batches))
            if self.step_logs:
                self.hooks.call(f"on_{self.phase}_batch_begin", self.steps, {})
            before, done = self.empty if self.totals is None else self.totals, self.steps
            bounds = self._bounds(segment.start, segment.stop)
            self.state, self.totals, last, hid_nan = self.program.run(
                self.mode, self.state, before, self.fixed, segment.batches, bounds
            )
            if hid_nan is not None:
                self._unread.append(hid_nan)
            self.steps += segment.stop - segment.start
            if self.step_logs or (self.halts and not self.mode.looped):
                before, done = self.totals, self.steps
            elif not outline.looped and done % outline.steps:
                continue
            if done:
                self._inspect(before)
                progress.update(done, functools.partial(self.program.result, before))
            if self.step_logs:
                self.hooks.call(f"on_{self.phase}_batch_end", done - 1, self.program.result(last))
        if self.step_logs:
            self.program.check_current(self.state, self.fixed)
        self.wait()

    def wait(self) -> None:
        """Catch up with the device."""
        if self.totals is not None:
            self._inspect(self.totals)

    def _inspect(self, totals: Totals) -> None:
        check_labels(jax.device_get(totals.bad_label))
        if finished := len(self._unread) - (totals is not self.totals and bool(self._unread)):
            self.hid_nan |= any(jax.device_get(self._unread[:finished]))
            del self._unread[:finished]
        if self.halts and jax.device_get(totals.diverged):
            self.diverged, self.steps = True, int(jax.device_get(totals.steps))

    def _chunk(self) -> int:
        if self.outline is None or self.step_logs or not self.outline.looped:
            return 1
        return self.chunk or self.outline.steps
