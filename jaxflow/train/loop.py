"""`loop`: epochs, callbacks and checkpoints around a step function of one's own."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import jax
import numpy as np

from jaxflow.core.errors import UsageError
from jaxflow.core.keys import Seed, fold, jax_key, run_key
from jaxflow.data.saved.identity import program_identity
from jaxflow.train.aliases import Array, Batch, Data, Figure, Json, Logs, PyTree, State, StepInputs
from jaxflow.train.axes import on_either_axes
from jaxflow.train.checkpoint.checkpoint import Checkpoint
from jaxflow.train.hooks import Callback
from jaxflow.train.run.cursor import as_batches
from jaxflow.train.run.evaluation import by_set
from jaxflow.train.run.program import step_program
from jaxflow.train.run.settings import Settings
from jaxflow.train.run.training import Job, Training, Validation
from jaxflow.train.scoring import sums
from jaxflow.train.scoring.totals import Scores, log_shares
from jaxflow.train.scoring.weights import RowGuesses
from jaxflow.train.state import Run


def loop(
    step: Callable[[State, Batch, jax.Array], tuple[State, PyTree]],
    state: State,
    data: Data,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: Seed | None = None,
    steps_per_epoch: int | None = None,
    initial_epoch: int | None = None,
    validate: Callable[[State], Mapping[str, Figure]] | None = None,
    validate_every: int | None = None,
    log_every: int | None = None,
    callbacks: Iterable[Callback] = (),
    checkpoint: Checkpoint | None = None,
    steps_per_execution: int | None = None,
    mesh: jax.sharding.Mesh | str | None = None,
    verbose: int | str = "auto",
) -> Run:
    """Train with a step of your own, and keep the epochs, callbacks, checkpoints and devices of `fit`.

    `step(state, batch, key)` returns `(state, logs)`, and is compiled together with the data pipeline. `state`
    is any pytree of arrays; the one that you pass stays usable. `key` is different for each seed, pass and
    step.

    `logs` is a dict. Each value is a mean over the batch, an array with a row for each example, or a
    `jf.Weighted`. The history has their means over each epoch's examples.

    `validate(state)` is called after each epoch. The dict that it returns is logged with the prefix `val_`, and
    a dict within it is a named validation set. The other arguments are those of `Trainer.fit`.

    Examples:
        >>> def step(total, batch, key):
        ...     return total + batch.sum(), {"mean": batch.mean()}
        >>> run = jf.loop(step, 0, jf.Dataset.range(5).batch(4), epochs=2, verbose=0)
        >>> int(run.state), run.history
        (20, {'mean': [2.0, 2.0]})
    """
    if not callable(step):
        raise UsageError(f"loop takes a function step(state, batch, key) first, not {type(step).__name__}.")
    if validate and not callable(validate):
        raise UsageError(f"validate must be a function of the state, not {type(validate).__name__}.")
    settings, guesses = Settings.among(locals()), RowGuesses()

    def scored(state: State, batch: Batch, index: Array, pass_key: Array) -> tuple[State, Scores]:
        key = jax_key(fold((pass_key[0], pass_key[1]), "step", index))
        result = on_either_axes(lambda held, batch: step(held[0], batch, held[1]), (state, key), batch)
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError("A step must return (state, logs).\n    write:  return state, {}")
        return result[0], Scores({}, log_shares(result[1], batch, guesses, "a step"), {})

    def describe(state: State, batch: Batch) -> Json:
        key = (np.uint32(0), np.uint32(0))
        with sums.in_float32():
            identity = program_identity(lambda state, batch: scored(state, batch, 0, key), state, batch)
        return {"step": {"program": identity}}

    def inputs(seed: int, number: int, offset: int) -> StepInputs:
        return np.array(run_key(seed, number)), np.int32(offset)

    def in_pass(state: State, batch: Batch, index: Array, inputs: StepInputs) -> tuple[State, Scores]:
        pass_key, offset = inputs
        return scored(state, batch, index + offset, pass_key)

    program = step_program(in_pass, {}, [step])
    validation = (
        Validation(partial(_validated, validate), lambda training: None) if validate else Validation()
    )
    job = Job(program, inputs, validation, describe=describe)
    return Training(job, state, as_batches(data, batch_size, shuffle), settings).run()


def _validated(validate: Callable[[State], Mapping[str, Figure]], training: Training) -> Logs:
    logs = validate(training.lend_state())
    if not training.is_last_epoch():
        training.job.program.check_current(training.stepper.state, None)
    if not isinstance(logs, Mapping):
        raise UsageError(f"validate must return a dict of numbers, not {type(logs).__name__}.")
    sets: dict[str | None, Mapping[str, Figure]] = {
        name: v for name, v in logs.items() if isinstance(v, Mapping)
    }
    logs = by_set({None: {name: v for name, v in logs.items() if name not in sets}, **sets})
    return {name: v if np.ndim(v) else float(v) for name, v in jax.device_get(logs).items()}
