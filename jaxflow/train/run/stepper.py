"""Takes the steps of an epoch or an evaluation, a chunk at a time, one chunk ahead of the host."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from jaxflow.data.readers.feed import Segment
from jaxflow.train.aliases import Array, PyTree, Shapes, State, StepInputs
from jaxflow.train.hooks import Hooks
from jaxflow.train.run.cursor import FeedCursor
from jaxflow.train.run.logbook import Logbook
from jaxflow.train.run.pace import Gauge, Pace
from jaxflow.train.run.placement import Placement
from jaxflow.train.run.program import MAX_STEPS, Mode, Plan, StepProgram, Tally
from jaxflow.train.run.progress import Progress
from jaxflow.train.scoring.totals import Totals, check_labels
from jaxflow.train.state import joined_state, parted_state


@dataclass
class Stepper:
    """Holds the state, which each dispatch donates to the next, and the totals of the epoch under way.

    Between dispatches its owner may replace `state` and `inputs`. It alone writes the other fields.
    """

    program: StepProgram
    placement: Placement
    hooks: Hooks
    phase: str  # "train" or "test"
    state: State
    inputs: StepInputs = None
    chunk: int | None = None  # the most steps in a segment, if the user has said
    on_planned: Callable[[Plan], None] = lambda plan: None
    logbook: Logbook | None = None

    def __post_init__(self) -> None:
        self._halts = self.phase == "train" and self.hooks.halts
        self._step_logs = self.hooks.wants_steps(self.phase)
        put = self.placement.put
        kept = functools.lru_cache(2 * MAX_STEPS)(lambda *pair: put(np.array(pair, np.int32)))
        self._bounds = self.program.bounds.setdefault(self.placement.default, kept)
        self._plan: Plan | None = None
        self._nothing_hidden: Array = None
        self.batch: Shapes = None
        self.pace = self.logbook.pace if self.logbook else Pace()
        self._gauge = Gauge(self.pace)
        self.queued = 0  # the steps of the last segment, unless the host has waited for them
        self._marker: Array = None  # ready once the device has taken them
        self.begin_epoch()

    def begin_epoch(self, totals: PyTree = None, steps: int = 0) -> None:
        """Start to count afresh, or from a checkpoint's `totals` of so many `steps`."""
        self.totals, self.steps, self.diverged = totals, steps, False
        self.hid_nan = self._nothing_hidden  # whether a weight of 0 has kept a NaN out of a finite loss

    def prepare(self, batch: Shapes) -> Plan:
        """Learn from the shapes of a batch how to run."""
        plan = self.program.plan(self.state, batch, self.inputs, self.placement.platform)
        # A state that starts as integer zero and then adds floats must be float from the start.
        self.state = jax.tree.map(
            lambda leaf, like: leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype),
            self.state,
            plan.state,
        )
        self._mode = Mode(
            plan.looped,
            None,
            self._step_logs,
            self._halts,
            self.placement.shardings(parted_state(self.state)[0]),
        )
        self._empty = self.placement.put(plan.totals)
        self.hid_nan = self._nothing_hidden = self.placement.put(np.False_) if plan.weighted else None
        self.batch, self._plan = batch, plan
        if self.logbook:
            self.logbook.prepare(plan)
        self.on_planned(plan)
        return plan

    def run(
        self, cursor: FeedCursor, limit: int | None, progress: Progress, between: Callable[[], int | None]
    ) -> None:
        """Step until the data ends, `limit` steps are taken or a callback stops the run.

        `between` is called between chunks, and returns how many steps may pass before its next call.
        """
        if self._plan is not None and self.hooks.callbacks:
            self.program.check_current(self.state, self.inputs)
        progress.gauge = self._gauge
        while not self._is_stopped():
            allowed = between()
            if self.steps == limit or self._is_stopped():
                break
            remaining = None if limit is None else limit - self.steps
            segment = self.fetch(cursor, min(n for n in (self._chunk(), allowed, remaining) if n is not None))
            if segment is None:
                break
            plan = self._plan or self.prepare(self.program.batch_shapes(segment.batches))
            if self._step_logs:
                self.hooks.call(f"on_{self.phase}_batch_begin", self.steps, {})
            before, done = self._empty if self.totals is None else self.totals, self.steps
            last = self._dispatch(plan, segment, before)
            self._pass_marker(self.totals.steps, self.steps - done)
            if self._step_logs:
                self.drain()
                before, done = self.totals, self.steps
            if done:
                self._inspect(before)
                progress.update(done, functools.partial(self.program.result, before))
            if last is not None:
                self.hooks.call(f"on_{self.phase}_batch_end", done - 1, self.program.result(last))
        if self._step_logs:
            self.program.check_current(self.state, self.inputs)
        if self._halts:
            self.wait()

    def fetch(self, cursor: FeedCursor, limit: int) -> Segment | None:
        """`cursor.next`. It counts as a wait for data only if the device has run out of work by its end."""
        start = time.perf_counter()
        segment = cursor.next(limit)
        if self._marker is None or self._marker.is_ready():
            self.pace.waited(time.perf_counter() - start)
        return segment

    def drain(self) -> None:
        """Wait for the steps that are queued."""
        self._pass_marker(None, 0)

    def _pass_marker(self, marker: Array, steps: int) -> None:
        """Wait for the segment before that of so many `steps`, which has just been queued."""
        if self._marker is not None:
            self._marker.block_until_ready()
        self.pace.finished(self.queued)
        self._marker, self.queued = marker, steps

    def _is_stopped(self) -> bool:
        return self.diverged or (self.phase == "train" and self.hooks.stopped)

    def _dispatch(self, plan: Plan, segment: Segment, totals: Totals) -> Totals | None:
        """Queue the steps of a segment. For batch hooks, returns the totals of the last step alone."""
        batches, start, stop = segment
        while start < stop:
            mode = self._mode._replace(steps=plan.count_for(stop - start))
            count = mode.steps or stop - start
            state, frozen = parted_state(self.state)
            state, (totals, self.hid_nan, last, carried, table) = self.program.run(
                mode,
                state,
                Tally(totals, self.hid_nan, carried=self.logbook.carried if self.logbook else None),
                self.inputs,
                batches,
                self._bounds(start, count),
                frozen,
            )
            self.state = joined_state(state, frozen)
            start, self.totals, self.steps = start + count, totals, self.steps + count
            if self.logbook:
                self.logbook.note(count, carried, table)
        return last

    def wait(self) -> None:
        """Catch up with the device."""
        if self.totals is not None:
            self._inspect(self.totals)

    def _inspect(self, totals: Totals) -> None:
        check_labels(jax.device_get(totals.bad_label))
        if self._halts and jax.device_get(totals.diverged):
            self.diverged, self.steps = True, int(jax.device_get(totals.steps))

    def _chunk(self) -> int:
        if self._plan is None or self._step_logs:
            return 1
        return self.chunk or self._plan.steps
