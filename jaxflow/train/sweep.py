"""`sweep`: many runs as one vectorised program."""

import copy
import dataclasses
import functools
import itertools
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxflow.core.arguments import integer
from jaxflow.core.device import narrow
from jaxflow.core.errors import ArgumentError, TraceError, UsageError, shown
from jaxflow.core.keys import Seed
from jaxflow.train.aliases import Batch, Data, Figure, PyTree, State, StepInputs, TreeDef
from jaxflow.train.checkpoint.checkpoint import as_checkpoint
from jaxflow.train.checkpoint.digests import digest_of
from jaxflow.train.hooks import Callback
from jaxflow.train.model.model import Model
from jaxflow.train.run.cursor import as_batches
from jaxflow.train.run.evaluation import validation
from jaxflow.train.run.program import advancing
from jaxflow.train.run.settings import Settings
from jaxflow.train.run.stacked import OutOfStep, StackedFeed, StackedProgram, stack, unstack
from jaxflow.train.run.steps import TrainerSteps, test_inputs
from jaxflow.train.run.training import Job, Training
from jaxflow.train.scoring.totals import Totals
from jaxflow.train.state import Run, TrainState, frozen_leaves
from jaxflow.train.trainer import Trainer, steps_of
from jaxflow.train.trees import shapes_of

Make = Callable[..., tuple[Trainer, Model]]
# Frozen parameters that all runs have in common, by their place among the leaves.
Shared = dict[int, jax.Array]
Point = tuple[int, dict[str, float]]  # a run's seed and hyperparameters


def sweep(
    make: Make,
    data: Data,
    *,
    seeds: Iterable[int],
    hyperparams: Mapping[str, Iterable[float]] | None = None,
    max_parallel: int | None = None,
    **fit_arguments: Any,
) -> list[Run]:
    """Train a run for each seed and each combination of `hyperparams`, side by side in one program.

    `make(seed, **hyperparams)` returns `(trainer, model)`. It is also called with traced values, so a
    hyperparameter may be a rate or a weight, but not a size. Each run matches, to rounding,
    `trainer.fit(model, data, seed=seed, **fit_arguments)`, and has `.seed` and `.hyperparams`. The
    last hyperparameter varies fastest and the seed slowest. `max_parallel` bounds the runs in memory.
    To sweep the peak of an optax schedule, make it with a peak of 1 and pass `lambda n: rate * schedule(n)`.

    With `callbacks`, `checkpoint` or `mesh`, the runs go one after another. `callbacks` may be a
    function like `make`, and each run's checkpoints go in a folder of its own.

    Examples:
        >>> def make(seed, rate):
        ...     return jf.Trainer(optax.sgd(rate), optax.squared_error), jf.models.mlp([1, 1], seed=seed)
        >>> x = np.linspace(-1, 1, 64)[:, None]
        >>> runs = jf.sweep(make, (x, x), seeds=[0, 1], hyperparams={"rate": [0.0, 0.3]}, epochs=9, verbose=0)
        >>> min(runs, key=lambda run: run.history["loss"][-1]).hyperparams
        {'rate': 0.3}
    """
    defaults = Trainer.fit.__kwdefaults__ or {}
    known = set(defaults) - {"seed"}
    if unknown := sorted(set(fit_arguments) - known):
        raise UsageError(
            f"sweep got {unknown}, but takes seeds= and these arguments of fit: {sorted(known)}."
        )
    points = _grid(seeds, hyperparams or {})
    size = len(points) if max_parallel is None else integer(max_parallel, "max_parallel", 1)
    if any(fit_arguments.get(name) for name in ("callbacks", "checkpoint", "mesh")):
        return [_fit_alone(make, data, point, fit_arguments) for point in points]

    together = _Together(make, data, points[0], defaults | fit_arguments)
    runs = []
    for start in range(0, len(points), size):
        group = points[start : start + size]
        try:
            runs += together.fit(group)
        except OutOfStep:
            for _, same_seed in itertools.groupby(group, key=lambda point: point[0]):
                runs += together.fit(list(same_seed))
    return runs


def _grid(seeds: Iterable[int], hyperparams: Mapping[str, Iterable[float]]) -> list[Point]:
    axes = {}
    for name, values in [("seeds", seeds), *hyperparams.items()]:
        axes[name] = np.asarray(list(values) if isinstance(values, Iterable) else values)
        if axes[name].ndim != 1 or not axes[name].size or axes[name].dtype.kind not in "iufb":
            raise ArgumentError(
                f"sweep: {name} must be a list of numbers, such as range(4), not {shown(values)}."
            )
    numbers = [integer(seed, "A seed", 0) for seed in axes.pop("seeds").tolist()]
    combinations = itertools.product(numbers, *(values.tolist() for values in axes.values()))
    return [(int(seed), dict(zip(axes, values, strict=True))) for seed, *values in combinations]


def _make(make: Make, seed: Seed, hyperparams: dict[str, float]) -> tuple[Trainer, Model]:
    made = make(seed, **hyperparams)
    if not isinstance(made, tuple) or len(made) != 2 or not isinstance(made[0], Trainer):
        raise UsageError(f"sweep: make must return (trainer, model), not {shown(made)}.")
    return made


def _fit_alone(make: Make, data: Data, point: Point, arguments: dict[str, Any]) -> Run:
    seed, hyperparams = point
    callbacks = arguments.get("callbacks") or ()
    if callable(callbacks):
        callbacks = callbacks(seed, **hyperparams)
    elif any(isinstance(callback, Callback) and callback._writes_files for callback in callbacks):
        raise ArgumentError(
            "sweep: the runs would overwrite each other's files. Make the callbacks for each run.\n"
            '    write:  callbacks=lambda seed, **hyperparams: [CSVLogger(f"{seed}-{hyperparams}.csv")]'
        )
    if checkpoint := as_checkpoint(arguments.get("checkpoint")):
        name = ",".join(f"{name}={value}" for name, value in {"seed": seed, **hyperparams}.items())
        checkpoint = copy.copy(checkpoint)
        checkpoint.directory /= name
    trainer, model = _make(make, seed, hyperparams)
    own: dict[str, Any] = {"seed": seed, "callbacks": callbacks, "checkpoint": checkpoint}
    run = trainer.fit(model, data, **{**arguments, **own})
    return dataclasses.replace(run, hyperparams=hyperparams)


def _of_lane(figure: Figure, lane: int) -> Figure:
    """One run's part of a step log's figure. The step and the times are those of all."""
    if not np.ndim(figure):
        return figure
    return figure[lane] if figure.ndim > 1 else float(figure[lane])


def _untraceable(error: Exception) -> TraceError:
    """For an error of `make` on traced values."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    schedules = [
        f.f_code.co_name for f in frames if f.f_globals.get("__name__", "").startswith("optax.schedules")
    ]
    if not schedules or schedules[0] not in optax.schedules.__dict__:
        return TraceError(
            "sweep calls make with a traced seed and hyperparameters, so they cannot set a size or "
            f"steer a Python `if`. Loop over such choices around the sweep.\n{error}"
        )
    return TraceError(
        f"sweep calls make with traced hyperparameters, but optax.{schedules[0]} needs Python numbers. To sweep "
        "the rate, make the schedule with a peak of 1 and scale it.\n"
        f"    write:  schedule = optax.{schedules[0]}(...)  # with 1.0 in place of the rate\n"
        "            optimizer = optax.adam(lambda n: rate * schedule(n))\n"
        "    for a number of steps, loop over the choices around the sweep"
    )


def _without_shared(leaves: list[jax.Array], shared: Shared) -> list[jax.Array]:
    return [leaf for n, leaf in enumerate(leaves) if n not in shared]


def _with_shared(own: list[jax.Array], shared: Shared) -> list[jax.Array]:
    rest = iter(own)
    return [shared[n] if n in shared else next(rest) for n in range(len(own) + len(shared))]


class _Together:
    """Trains groups of runs. Its state is the stacked leaves of theirs, since each has its own functions.

    The `Shared` leaves are not stacked. They come with the runs' points, as the inputs of each step.
    """

    def __init__(self, make: Make, data: Data, point: Point, given: Mapping[str, Any]) -> None:
        steps = steps_of(_make(make, *point)[0])
        self.make, self.settings = make, Settings.among(given)
        self.batches = as_batches(data, given["batch_size"], given["shuffle"])
        self.table = steps.class_weights(given["class_weight"])
        self.training = StackedProgram(jax.vmap(self._train, (0, 0, 0, (0, None))), steps.metrics)
        testing = StackedProgram(jax.vmap(self._test, (0, 0, None, ((0, None), 0))), steps.metrics)
        self.validation = validation(
            testing, lambda stepper: (stepper.inputs, stepper.state), self.batches, given
        )

    def fit(self, points: list[Point]) -> list[Run]:
        seeds = [seed for seed, _ in points]
        structures, leaves, shared = self._first_states(points)
        grid = jax.tree.map(lambda *values: narrow(values, "sweep: a seed or hyperparameter"), *points)
        job = Job(
            self.training,
            step_inputs=lambda *place: (grid, shared),
            validation=self.validation,
            params=lambda leaves: structures[0].unflatten(_with_shared(leaves, shared)).model._trained,
            make_feed=functools.partial(StackedFeed, seeds),
            start=lambda given: given[0],
        )
        leaves = stack(leaves)
        training = Training(job, (leaves, shared), self.batches, self.settings)
        del leaves
        whole = training.run()
        epoch = jax.device_put(np.int32(training.epoch))
        runs = []
        for lane, (structure, own) in enumerate(zip(structures, unstack(whole.state), strict=True)):
            history = {name: [values[lane] for values in epochs] for name, epochs in whole.history.items()}
            position = training.position
            position = position and position._replace(feed=position.feed and position.feed[seeds[lane]])
            state = structure.unflatten(_with_shared(own, shared)).replace(epoch=epoch, _position=position)
            logs = {name: [_of_lane(x, lane) for x in values] for name, values in whole.logs.items()}
            runs.append(Run(state, history, *points[lane], logs))
        return runs

    def _first_states(self, points: list[Point]) -> tuple[list[TreeDef], list[list[jax.Array]], Shared]:
        """The structure of each run's state, its own leaves, and the rest."""
        structures: list[TreeDef] = []
        runs: list[list[jax.Array]] = []
        for seed, hyperparams in points:
            trainer, model = _make(self.make, seed, hyperparams)
            state = trainer.init(model, seed)
            leaves, structure = jax.tree.flatten(state)
            if not runs:
                first, shared = leaves, {n: leaves[n] for n in sorted(frozen_leaves(state))}
            if shapes_of(leaves) != shapes_of(first) or not shared.keys() <= frozen_leaves(state):
                raise ArgumentError(
                    "sweep: the runs' models differ in shape, or in what they freeze. Make a sweep for each kind."
                )
            shared = {
                n: x for n, x in shared.items() if leaves[n] is x or digest_of(leaves[n]) == digest_of(x)
            }
            structures.append(structure)
            # This drops the run's own copy of the base.
            runs.append([shared.get(n, leaf) for n, leaf in enumerate(leaves)])
        return structures, [_without_shared(leaves, shared) for leaves in runs], shared

    def _rebuild(self, inputs: tuple[Point, Shared], leaves: State) -> tuple[TrainerSteps, TrainState]:
        point, leaves = inputs[0], _with_shared(leaves, inputs[1])
        try:
            trainer, model = _make(self.make, *point)
            return steps_of(trainer), jax.tree.structure(trainer.init(model)).unflatten(leaves)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, TypeError) as error:
            raise _untraceable(error) from error

    def _train(self, leaves: State, totals: Totals | None, batch: Batch, inputs: StepInputs) -> PyTree:
        steps, state = self._rebuild(inputs, leaves)
        state, totals, scores = advancing(steps.train, steps.metrics)(state, totals, batch, self.table)
        return _without_shared(jax.tree.leaves(state), inputs[1]), totals, scores

    def _test(self, nothing: State, totals: Totals | None, batch: Batch, inputs: StepInputs) -> PyTree:
        steps, state = self._rebuild(*inputs)
        return advancing(steps.test, steps.metrics)(nothing, totals, batch, test_inputs(state))
