"""One pass of scoring, for `evaluate` and for validation."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxflow.core.errors import ArgumentError, DataError, Error, UsageError, shown
from jaxflow.core.meshes import no_mesh
from jaxflow.core.spec import device_dtype, is_numeric
from jaxflow.data.dataset import Dataset
from jaxflow.data.saved.identity import check_no_leak
from jaxflow.train.aliases import Data, Figure, Logs, Ranks, Shapes, StepInputs
from jaxflow.train.hooks import Hooks
from jaxflow.train.run.agreement import check_same_data, check_same_start
from jaxflow.train.run.cursor import FeedCursor, as_validation_batches
from jaxflow.train.run.passes import steps_in
from jaxflow.train.run.placement import Placement
from jaxflow.train.run.program import MAX_STEPS, StepProgram
from jaxflow.train.run.progress import Progress
from jaxflow.train.run.span import optional_count
from jaxflow.train.run.stepper import Stepper
from jaxflow.train.run.training import Training, Validation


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
            stepper.drain()
        if not stepper.steps:
            raise DataError(f"{self.caller}: the dataset is empty, or is a generator that is spent.")
        logs = self.program.result(stepper.totals)
        progress.end(stepper.steps, logs)
        hooks.call("on_test_end", logs)
        return logs


def validation(
    program: StepProgram, inputs: Callable[[Stepper], StepInputs], train: Dataset, given: Mapping[str, Any]
) -> Validation:
    """The passes that the `given` arguments of `fit` ask for. Their step inputs come from training's stepper."""
    if given["validation_data"] is None:
        return Validation()
    evaluations = {}
    for name, data in _sets(given["validation_data"]).items():
        label = "validation_data" if name is None else f"validation_data[{name!r}]"
        batches = as_validation_batches(data, train, given["batch_size"], label)
        if not given["allow_overlap"]:
            with _naming(label, only_if=name is not None):
                check_no_leak(train, batches)
        evaluations[name] = Evaluation(
            program, batches, given["validation_steps"], 0, label, "validation_steps"
        )

    def run(training: Training) -> Logs:
        placement, logs = training.placement, {}
        with placement.tracing():
            placed = placement.view(inputs(training.stepper))
            for name, each in evaluations.items():
                with _naming(each.caller, only_if=name is not None):
                    logs[name] = each.score(
                        placed, placement, training.hooks, Progress(0), training.check_signals
                    )
        return by_set(logs)

    def rehearse(training: Training) -> Ranks | None:
        """Trace a step, reading no data, so that a mistake shows now and not after an epoch."""
        stepper, ranks = training.stepper, {}
        for name, each in evaluations.items():
            if (batch := usual_batch(each.data, stepper.program.one_run(stepper.batch))) is not None:
                with _naming(each.caller):
                    plan = program.plan((), batch, inputs(stepper), training.placement.platform)
                    ranks[name] = program.ranks(plan.totals)
        return by_set(ranks) if len(ranks) == len(evaluations) else None

    return Validation(run, rehearse, {each.caller: each.data for each in evaluations.values()})


def by_set(sets: Mapping[str | None, Mapping[str, Figure]]) -> Logs:
    """The figures of all the sets in one dict, each after the name of its set, if that has one."""
    joined: Logs = {}
    for prefix, figures in sets.items():
        for own, value in figures.items():
            name = own if prefix is None else f"{prefix}_{own}"
            if name in joined:
                raise ArgumentError(
                    f"Two validation figures would be named val_{name}. Rename the set {prefix!r}."
                )
            joined[name] = value
    return joined


def _sets(data: Data) -> Mapping[str | None, Data]:
    """A dict of datasets as it is. Anything else, a dict of arrays too, is one set with no name."""
    if not isinstance(data, Mapping) or not any(isinstance(each, Dataset) for each in data.values()):
        return {None: data}
    for name, each in data.items():
        if not isinstance(name, str) or not name:
            raise ArgumentError(f'A validation set needs a name such as "web", not {shown(name)}.')
        if not isinstance(each, Dataset):
            raise UsageError(
                f"validation_data[{name!r}] must be a Dataset, as the other sets are, not {type(each).__name__}.\n"
                "    write:  jf.Dataset.from_tensor_slices(x, y).batch(32)"
            )
    return data


@contextlib.contextmanager
def _naming(label: str, only_if: bool = True) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if only_if:
            error.add_note(f"This is in {label}.")
        raise


def usual_batch(data: Dataset, trained_on: Shapes) -> Shapes:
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
