"""`loop`: epochs, callbacks and checkpoints around a step function of one's own."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxflow.core.errors import UsageError
from jaxflow.core.keys import fold, jax_key, run_key
from jaxflow.data.saved.identity import program_identity
from jaxflow.train.callbacks.callback import Callback
from jaxflow.train.checkpoint.checkpoint import Checkpoint
from jaxflow.train.run.cursor import as_batches
from jaxflow.train.run.program import Program
from jaxflow.train.run.training import Job, Settings, Training
from jaxflow.train.scoring import sums
from jaxflow.train.scoring.totals import Scores, log_shares
from jaxflow.train.scoring.weights import RowGuesses
from jaxflow.train.state import Run


def loop(
    step: Callable[[Any, Any, jax.Array], tuple[Any, Any]],
    state: Any,
    data: Any,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: Any = None,
    steps_per_epoch: int | None = None,
    initial_epoch: int | None = None,
    validate: Callable[[Any], Mapping[str, Any]] | None = None,
    callbacks: Iterable[Callback] = (),
    checkpoint: Checkpoint | None = None,
    steps_per_execution: int | None = None,
    mesh: jax.sharding.Mesh | str | None = None,
    verbose: int | str = "auto",
) -> Run:
    """Run `step(state, batch, key) -> (state, logs)` over `data`, compiled together with it.

    `state` is any pytree of arrays, and stays usable. `key` is fresh for each seed, epoch and step.
    `logs` is a dict of numbers, each the mean over a batch, or of arrays with a row for each example,
    or `jf.Weighted`; the history has their means over examples. `validate(state)` is called after each epoch,
    and the dict it returns is logged with the prefix `val_`. The other arguments are those of `Trainer.fit`.

    >>> def step(total, batch, key):
    ...     return total + batch.sum(), {"mean": batch.mean()}
    >>> run = jf.loop(step, 0, jf.Dataset.range(5).batch(4), epochs=2, verbose=0)
    >>> int(run.state), run.history
    (20, {'mean': [2.0, 2.0]})
    """
    if not callable(step):
        raise UsageError(f"loop takes a function step(state, batch, key) first, not {type(step).__name__}.")

    guesses = RowGuesses()

    def scored(state: Any, batch: Any, index: Any, epoch_key: Any) -> tuple[Any, Scores]:
        result = step(state, batch, jax_key(fold((epoch_key[0], epoch_key[1]), "step", index)))
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError("A step must return (state, logs).\n    write:  return state, {}")
        return result[0], Scores({}, log_shares(result[1], batch, guesses, "a step"), {})

    def describe(state: Any, batch: Any) -> dict[str, dict[str, Any]]:
        key = (np.uint32(0), np.uint32(0))
        with sums.in_float32():
            program = program_identity(lambda state, batch: scored(state, batch, 0, key), state, batch)
        return {"step": {"program": program}}

    job = Job(
        Program(scored, {}, [step]),
        fixed=lambda seed, epoch: np.array(run_key(seed, epoch)),
        validation=_OwnValidation(validate) if validate else None,
        describe=describe,
    )
    settings = Settings(
        epochs=epochs,
        seed=seed,
        steps_per_epoch=steps_per_epoch,
        initial_epoch=initial_epoch,
        callbacks=callbacks,
        checkpoint=checkpoint,
        steps_per_execution=steps_per_execution,
        mesh=mesh,
        verbose=verbose,
    )
    return Training(job, state, as_batches(data, batch_size, shuffle), settings).run()


@dataclass(frozen=True)
class _OwnValidation:
    function: Callable[[Any], Mapping[str, Any]]

    def rehearse(self, training: Training) -> None:
        """Its figures are not known until it runs."""
        if not callable(self.function):
            raise UsageError(f"validate must be a function of the state, not {type(self.function).__name__}.")

    def run(self, training: Training) -> dict[str, Any]:
        logs = self.function(training.copy_state())
        if training.epoch + 1 < training.epochs:
            training.job.program.check_current(training.stepper.state, None)
        if not isinstance(logs, Mapping):
            raise UsageError(f"validate must return a dict of numbers, not {type(logs).__name__}.")
        return {name: v if np.ndim(v) else float(v) for name, v in jax.device_get(dict(logs)).items()}
