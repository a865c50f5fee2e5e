"""One pass of scoring, for `evaluate` and for validation."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxflow.core.errors import DataError, Error
from jaxflow.core.meshes import no_mesh
from jaxflow.core.spec import device_dtype, is_numeric
from jaxflow.data.dataset import Dataset
from jaxflow.data.saved.identity import check_no_leak
from jaxflow.train.aliases import Logs, Ranks, Shapes, StepInputs
from jaxflow.train.hooks import Hooks
from jaxflow.train.run.agreement import check_same_data, check_same_start
from jaxflow.train.run.cursor import FeedCursor, as_validation_batches
from jaxflow.train.run.placement import Placement
from jaxflow.train.run.program import MAX_STEPS, StepProgram
from jaxflow.train.run.progress import Progress
from jaxflow.train.run.stepper import Stepper
from jaxflow.train.run.training import Training, Validation, optional_count, steps_in


class Evaluation:
    """Scores the first `steps` batches of `data`, or all. `limit` is the name of that argument."""

    def __init__(
        self, program: StepProgram, data: Dataset, steps: int | None, seed: int, caller: str, limit: str
    ) -> None:
        self.program, self.data, self.seed, self.caller = program, data, seed, caller
        self.steps = optional_count(steps, limit)
        self.total = self.steps or steps_in(data, caller, limit)
        if self.total == 0:
            raise DataError(f"{caller}: the dataset is empty.")

    def run(
        self, inputs: StepInputs, placement: Placement, hooks: Hooks, progress: Progress, between: Callable
    ) -> Logs:
        """`evaluate`: `score`, once the processes are known to agree."""
        processes = placement.processes
        with processes.failing_together(), no_mesh():
            inputs = placement.view(inputs)
            settings = {
                "seed": self.seed,
                "steps": self.steps,
                "use of batch hooks": hooks.wants_steps("test"),
            }
            check_same_start(processes, settings, inputs, "state")
            check_same_data(processes, self.data, "the data")
            with placement.tracing():
                return self.score(inputs, placement, hooks, progress, between)

    def score(
        self, inputs: StepInputs, placement: Placement, hooks: Hooks, progress: Progress, between: Callable
    ) -> Logs:
        stepper = Stepper(self.program, placement, hooks, "test", (), inputs)
        hooks.call("on_test_begin", {})
        cursor = FeedCursor(self.data, self.seed, MAX_STEPS, placement.devices)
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
    program: StepProgram, inputs: Callable[[Stepper], StepInputs], train: Dataset, given: Mapping[str, Any]
) -> Validation:
    """The pass that the `given` arguments of `fit` ask for. Its step inputs come from training's stepper."""
    if given["validation_data"] is None:
        return Validation()
    batches = as_validation_batches(given["validation_data"], train, given["batch_size"])
    if not given["allow_overlap"]:
        check_no_leak(train, batches)
    steps = given["validation_steps"]
    evaluation = Evaluation(program, batches, steps, 0, "validation_data", "validation_steps")

    def run(training: Training) -> Logs:
        placement = training.placement
        with placement.tracing():
            placed = placement.view(inputs(training.stepper))
            return evaluation.score(placed, placement, training.hooks, Progress(0), training.check_signals)

    def rehearse(training: Training) -> Ranks | None:
        """Trace a step, reading no data, so that a mistake shows now and not after an epoch."""
        stepper = training.stepper
        batch = _usual_batch(batches, stepper.program.one_run(stepper.batch))
        if batch is None:
            return None
        try:
            return program.ranks(program.plan((), batch, inputs(stepper), training.placement.platform).totals)
        except Error as error:
            error.add_note("This is in validation_data.")
            raise

    return Validation(run, rehearse, batches)


def _usual_batch(data: Dataset, trained_on: Shapes) -> Shapes:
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
