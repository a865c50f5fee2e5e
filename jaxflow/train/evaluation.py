"""One pass of scoring, for `evaluate` and for validation."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxflow.core.errors import DataError
from jaxflow.data.dataset import Dataset
from jaxflow.train.callbacks.callback import Hooks
from jaxflow.train.cursor import Cursor
from jaxflow.train.parallel import Placement
from jaxflow.train.program import MAX_STEPS, Program
from jaxflow.train.progress import Progress
from jaxflow.train.stepper import Stepper
from jaxflow.train.training import Training, optional_count, steps_in


@dataclass
class Evaluated:
    """What the callbacks of `evaluate` are attached to."""

    state: Any
    step: int
    is_leader: bool

    def copy_state(self) -> Any:
        return self.state

    def replace_state(self, state: Any) -> None:
        """Evaluation changes nothing."""


class Evaluation:
    """Scores the first `steps` batches of `data`, or all. `limit` is the name of that argument."""

    def __init__(
        self, program: Program, data: Dataset, steps: int | None, seed: int, caller: str, limit: str
    ) -> None:
        self.program, self.data, self.seed, self.caller = program, data, seed, caller
        self.steps = optional_count(steps, limit)
        self.total = self.steps or steps_in(data, caller, limit)
        if self.total == 0:
            raise DataError(f"{caller}: the dataset is empty.")

    def run(
        self, fixed: Any, place: Placement, hooks: Hooks, progress: Progress, between: Callable[[], None]
    ) -> dict[str, Any]:
        stepper = Stepper(self.program, place, hooks, "test", (), None)
        stepper.fixed = place.view(fixed)
        hooks.call("on_test_begin", {})
        cursor = Cursor(self.data, self.seed, MAX_STEPS, place.mesh)
        with contextlib.closing(cursor), contextlib.closing(progress):
            cursor.start(0)
            progress.begin("evaluate", self.total)
            stepper.run(cursor, self.steps, progress, between)
        if not stepper.steps:
            raise DataError(f"{self.caller}: the dataset is empty, or is a generator that is spent.")
        logs = self.program.result(stepper.totals)
        progress.end(stepper.steps, logs)
        hooks.call("on_test_end", logs)
        return logs

    def validate(self, fixed: Any, training: Training) -> dict[str, Any]:
        # Processes agree about signals through a collective, which must not overlap the evaluation's.
        between = (lambda: None) if training.place.shared else training.check_signals
        return self.run(fixed, training.place, training.hooks, Progress(0), between)
