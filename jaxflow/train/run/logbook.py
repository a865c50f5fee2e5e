"""The host's part in step logs: reading the windows that the device has finished, and telling the callbacks."""

import collections
import math
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.core.errors import UsageError
from jaxflow.train.aliases import Figure, Logs, PyTree
from jaxflow.train.checkpoint.leaves import signature_of
from jaxflow.train.hooks import Hooks
from jaxflow.train.run import windows
from jaxflow.train.run.pace import Gauge, Pace, Reading
from jaxflow.train.run.placement import Placement
from jaxflow.train.run.program import Plan, StepProgram
from jaxflow.train.run.windows import Carried, Table

MOST_KEPT_ENTRIES = 1024  # of one figure in `run.logs`


class _Unread(NamedTuple):
    """A dispatch's table, whose first rows are the logs of these steps."""

    steps: range
    table: Table


class Logbook:
    """The step logs of a run. It is told of each dispatch, and reads it once a later one keeps the device busy."""

    def __init__(self, every: int | None, program: StepProgram, placement: Placement, hooks: Hooks) -> None:
        self.every, self._program, self._placement, self._hooks = every, program, placement, hooks
        self.step = 0  # with the steps that are queued
        self.carried: Carried | None = None
        self.columns: dict[str, list[Figure]] = {}
        self.pace = Pace()
        self._gauge = Gauge(self.pace)
        self._unread: collections.deque[_Unread] = collections.deque()
        self._may_stop = every is not None and hooks.listens_to_logs()
        self._stop_at: int | None = None
        self._plan: Plan | None = None

    def prepare(self, plan: Plan) -> None:
        self._plan, self._empty = plan, windows.empty_window(plan.totals)
        self.carried = self._placement.put(plan.carried(self.step, self.every))
        if self._hooks.host.log_every and "step" in self._program.ranks(plan.totals):
            raise UsageError("run.logs keeps the step's number under 'step'. Give your figure another name.")

    def note(self, count: int, carried: Carried | None, table: Table | None) -> None:
        """`count` more steps have been queued, and will leave these."""
        before, self.step, self.carried = self.step, self.step + count, carried
        if (
            (every := self.every)
            and table
            and (steps := range(before + every - before % every, self.step + 1, every))
        ):
            for rows in table.values():
                rows.copy_to_host_async()
            self._unread.append(_Unread(steps, table))

    def allowed(self) -> int | None:
        """The most steps in the next segment."""
        if self.every is None or self.carried is None:
            return None
        limits = [self.every * self.carried.capacity]
        if self._may_stop:
            limits.append(self._reach(self.step) - self.step)
        if self._stop_at is not None:
            limits.append(self._stop_at - self.step)
        return min(limits)

    def deliver(self, through: float = math.inf, pace: Reading | None = None) -> None:
        """Give the callbacks the logs of the steps up to `through`, and stop the run if it is time to."""
        while self._unread and self._unread[0].steps[-1] <= through:
            steps, table = self._unread.popleft()
            leaves, structure = jax.tree.flatten(windows.unpacked(jax.device_get(table), self._empty))
            reading = pace or self._gauge.read()
            rows = [structure.unflatten(row) for row in zip(*(x[: len(steps)] for x in leaves), strict=True)]
            rows = [window for window in rows if window.is_complete]  # All are, unless the run diverged.
            figures = self._program.results([window.totals for window in rows])
            for step, window, logs in zip(steps, rows, figures, strict=False):
                self._log(step, window, logs, reading)
        if self._stop_at is not None and self.step >= self._stop_at:
            self._stop_at = None
            self._hooks.stop_as_asked()

    def get_state(self) -> PyTree:
        """For a checkpoint, with no wait for the device: what is unread is saved unread."""
        if self._plan is None or not (self.every or self.columns):
            return None
        return {
            "columns": {name: np.array(values) for name, values in self.columns.items()},
            "signature": signature_of(self._empty, "window"),
            "window": self.carried.table if self.carried else None,
            "unread": [(steps.start, steps.stop, steps.step, table) for steps, table in self._unread],
            "pace": tuple(self._gauge.read()),
            "stop_at": self._stop_at,
        }

    def set_state(self, state: PyTree) -> None:
        """Call it after `prepare`. If the figures have changed, the windows that were under way are dropped."""
        self.columns = {name: list(x) if x.ndim > 1 else x.tolist() for name, x in state["columns"].items()}
        self._stop_at = state["stop_at"] if self._may_stop else None
        if state["signature"] == signature_of(self._empty, "window"):
            if self.carried and state["window"]:
                self.carried = self.carried._replace(table=self._placement.put(state["window"]))
            self._unread.extend(_Unread(range(*steps), table) for *steps, table in state["unread"])
        self.deliver(pace=Reading(*state["pace"]))

    def _reach(self, step: int) -> int:
        """The furthest that a segment may go from `step` if a log may stop the run. Early ones are short."""
        assert self._plan is not None and self.every is not None
        return step + min(self._plan.steps, max(self.every, step // 2))

    def _log(self, step: int, window: windows.Window, logs: Logs, pace: Reading) -> None:
        assert self._plan is not None
        if self._plan.has_gradients:
            logs.setdefault("grad_norm", window.grad_norm.tolist())
        rows = window.examples.item(0) / window.totals.steps.item(0)
        logs.setdefault("examples_per_second", rows * pace.steps_per_second)
        logs.setdefault("input_wait", pace.input_wait)
        if self._hooks.call_on_logs(step, logs) and self._stop_at is None:
            # A log is read after its own segment and the next are queued. However they were cut, this is not passed.
            self._stop_at = self._reach(self._reach(step - 1)) if self._may_stop else self.step
        self._keep(step, logs)

    def _keep(self, step: int, logs: Logs) -> None:
        """Add a row to the columns. What one row has and another lacks is NaN there."""
        row = {name: kept for name, value in logs.items() if (kept := _kept(value)) is not None}
        steps = self.columns.setdefault("step", [])
        for name in [name for name in row if name not in self.columns]:
            self.columns[name] = [row[name] * math.nan] * len(steps)
        for name, values in self.columns.items():
            value = step if name == "step" else row.get(name)
            if values and (value is None or getattr(value, "shape", ()) != getattr(values[0], "shape", ())):
                value = values[0] * math.nan
            values.append(value)


def _kept(value: Figure) -> float | np.ndarray | None:
    """A figure as `run.logs` holds it, or None if it is large or is not numbers."""
    if type(value) is float:
        return value
    try:
        array = np.asarray(jax.device_get(value))
    except ValueError:
        return None
    if array.size > MOST_KEPT_ENTRIES or not np.can_cast(array.dtype, np.float64):
        return None
    return array.astype(np.float64) if array.ndim else float(array)
