"""One pass of scoring, for `evaluate` and for validation."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jaxflow.core.errors import DataError, Error
from jaxflow.core.spec import device_dtype, is_numeric
from jaxflow.data.dataset import Dataset
from jaxflow.data.saved.identity import check_no_leak
from jaxflow.train.callbacks.callback import Hooks
from jaxflow.train.run.cursor import Cursor, as_validation_batches
from jaxflow.train.run.placement import Placement
from jaxflow.train.run.program import MAX_STEPS, Program, shapes_of
from jaxflow.train.run.progress import Progress
from jaxflow.train.run.stepper import Stepper
from jaxflow.train.run.training import Training, optional_count, steps_in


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


def validation(
    program: Program,
    train: Dataset,
    data: Any,
    batch_size: int | None,
    steps: int | None,
    allow_overlap: bool,
) -> Evaluation | None:
    """The pass over the `validation_data` of `fit` or `sweep`."""
    if data is None:
        return None
    batches = as_validation_batches(data, train, batch_size)
    if not allow_overlap:
        check_no_leak(train, batches)
    return Evaluation(program, batches, steps, 0, "validation_data", "validation_steps")


@dataclass(frozen=True)
class Validation:
    """An evaluation after each epoch. `inputs` makes what its steps are given from the training state."""

    evaluation: Evaluation
    inputs: Callable[[Any], Any]

    def rehearse(self, training: Training) -> dict[str, int] | None:
        """Trace a step, reading no data, so that a mistake shows now and not after an epoch."""
        program, batch = (
            self.evaluation.program,
            _usual_batch(self.evaluation.data, training.job.program.one_run(training.stepper.batch)),
        )
        if batch is None:
            return None
        fixed = shapes_of(self.inputs(training.stepper.state))
        try:
            return program.figures(program.outline((), batch, fixed, training.place.platform).totals)
        except Error as error:
            error.add_note("This is in validation_data.")
            raise

    def run(self, training: Training) -> dict[str, Any]:
        fixed = self.inputs(training.stepper.state)
        # Processes agree about signals through a collective, which must not overlap the evaluation's.
        between = (lambda: None) if training.place.shared else training.check_signals
        return self.evaluation.run(fixed, training.place, training.hooks, Progress(0), between)


def _usual_batch(data: Dataset, trained_on: Any) -> Any:
    """The shapes of a batch of `data`, or None. A size that only reading would tell is the training batch's."""
    specs, structure = jax.tree.flatten(data._usual_spec)
    if not all(is_numeric(spec.dtype) for spec in specs):
        return None
    shapes = [spec.shape for spec in specs]
    if any(None in shape for shape in shapes):
        others = [leaf.shape for leaf in jax.tree.leaves(trained_on)]
        if list(map(len, others)) != list(map(len, shapes)):
            return None
        shapes = [
            tuple(other if size is None else size for size, other in zip(*pair, strict=True))
            for pair in zip(shapes, others, strict=True)
        ]
    dtypes = [device_dtype(spec.dtype) for spec in specs]
    return structure.unflatten(map(jax.ShapeDtypeStruct, shapes, dtypes))
