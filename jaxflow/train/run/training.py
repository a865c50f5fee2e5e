"""The epochs of one run: validation, callbacks, history and checkpoints around the steps."""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, StateError, UsageError
from jaxflow.core.keys import seed_words
from jaxflow.data.dataset import Dataset
from jaxflow.train.callbacks.callback import Figures, Hooks
from jaxflow.train.checkpoint.checkpoint import as_checkpoint
from jaxflow.train.checkpoint.leaves import outline_difference, outline_of
from jaxflow.train.run.cursor import Cursor
from jaxflow.train.run.interrupts import Interrupts
from jaxflow.train.run.placement import Placement
from jaxflow.train.run.program import MAX_STEPS, Outline, Program
from jaxflow.train.run.progress import Progress
from jaxflow.train.run.resume import Describe, Resumer
from jaxflow.train.run.stepper import Stepper
from jaxflow.train.scoring.weights import warn_of_nan_params
from jaxflow.train.state import Run, TrainState


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments that `fit`, `loop` and `sweep` share."""

    epochs: int = 1
    seed: Any = None
    steps_per_epoch: int | None = None
    initial_epoch: int | None = None
    callbacks: Any = ()
    checkpoint: Any = None
    steps_per_execution: int | None = None
    mesh: Any = None
    verbose: int | str = "auto"


class Validates(Protocol):
    """What scores the state after each epoch."""

    def rehearse(self, training: "Training") -> dict[str, int] | None:
        """Raise what can be foreseen. Return the names of the figures with their ranks, if they are known."""

    def run(self, training: "Training") -> dict[str, Any]: ...


@dataclass(frozen=True)
class Job:
    """What differs between `fit`, `loop` and `sweep`."""

    program: Program
    fixed: Callable[[int, int], Any]  # (seed, epoch) -> what each step of that epoch is given
    validation: Validates | None = None
    params: Callable[[Any], Any] | None = None  # state -> the parameters that an optimiser trains
    describe: Describe | None = None
    cursor: Callable[..., Cursor] = Cursor


class Training:
    """One call of `fit` or `loop`."""

    def __init__(self, job: Job, state: Any, data: Dataset, settings: Settings) -> None:
        self.job, self.data = job, data
        self.place = Placement(settings.mesh, state)
        self.is_leader = self.place.is_leader
        self.epochs = integer(settings.epochs, "epochs", 0)
        self.steps_per_epoch = optional_count(settings.steps_per_epoch, "steps_per_epoch")
        self.chunk = optional_count(settings.steps_per_execution, "steps_per_execution")
        self.total = self.steps_per_epoch or steps_in(data, "fit", "steps_per_epoch")
        self.checkpoint = as_checkpoint(settings.checkpoint)
        self.progress = Progress(settings.verbose, self.is_leader)
        self.hooks = Hooks(settings.callbacks, self)
        self.history: dict[str, list[Any]] = {}

        carries_on = isinstance(state, TrainState)
        seed, epoch, step = jax.device_get((state.seed, state.epoch, state.step)) if carries_on else (0, 0, 0)
        self.seed = seed_number(seed if settings.seed is None else settings.seed)
        self.epoch = integer(
            epoch if settings.initial_epoch is None else settings.initial_epoch, "initial_epoch", 0
        )
        self.steps_before = self.saved_at = int(step)
        unchanged = carries_on and (self.seed, self.epoch) == (seed_number(seed), epoch)
        self.position = state._position if unchanged and self.steps_per_epoch else None
        if carries_on:
            state = state.replace(seed=np.array(seed_words(self.seed)), epoch=np.int32(self.epoch))

        self.stepper = Stepper(
            job.program, self.place, self.hooks, "train", self.place.put(state), self.chunk
        )
        self.stepper.on_prepared = self._rehearse
        self.looks_for_nan = job.params is not None
        runs_on = self.steps_per_epoch is not None
        self.cursor = job.cursor(data, self.seed, self.chunk or MAX_STEPS, self.place.mesh, runs_on)
        self.resumer: Resumer | None = None

    @property
    def step(self) -> int:
        return self.steps_before + self.stepper.steps

    def copy_state(self) -> Any:
        return self.place.put(self.stepper.state)

    def replace_state(self, state: Any) -> None:
        current = self.stepper.state
        if jax.tree.structure(state) != jax.tree.structure(current):
            raise UsageError(f"A hook may return None or a changed state, not {jax.tree.structure(state)}.")
        state = self.place.put(state, like=current)
        if difference := outline_difference(outline_of(current, "state"), outline_of(state, "state")):
            raise UsageError(f"A hook must keep the shapes and dtypes of the state: {difference}")
        self.stepper.state = state

    def run(self) -> Run:
        with contextlib.ExitStack() as stack:
            stack.callback(self.cursor.close)
            stack.callback(self.progress.close)
            found = None
            if self.checkpoint is not None and self.job.describe is not None:
                self.resumer = stack.enter_context(
                    contextlib.closing(Resumer(self.checkpoint, self, self.job.describe))
                )
                found = self.resumer.find()
                self.interrupts = stack.enter_context(contextlib.closing(Interrupts()))
            stack.enter_context(self.hooks)
            self.hooks.call("on_train_begin", {})
            self.stepper.fixed = self._fixed()
            if self.resumer and found:
                self.resumer.restore(found[1])
                self.progress.say(f"Resuming from {found[0]}")
            self._seek(exactly=found is not None)
            del found
            while self.epoch < self.epochs and not self.hooks.stopped and self._run_epoch():
                pass
            if self.resumer:
                self.resumer.wait()
                self.check_signals()
            self.hooks.call("on_train_end", {name: values[-1] for name, values in self.history.items()})
            self.position = self.cursor.get_state() if self.cursor.runs_on else None
        state = self.stepper.state
        if isinstance(state, TrainState):
            state = state.replace(_position=self.position)
        return Run(state, self.history, self.seed)

    def check_signals(self) -> None:
        """If any process has been told to stop, save and leave."""
        if self.resumer is None:
            return
        if self.place.shared:
            self.stepper.wait()
        if number := max(self.place.gather(self.interrupts.received)):
            self._save_steps()
            self.resumer.wait()
            self.progress.close()
            self.progress.say(f"Stopped at step {self.step}; the same call resumes from {self.checkpoint}")
            self.interrupts.leave(number)

    def _fixed(self) -> Any:
        return self.place.put(self.job.fixed(self.seed, self.epoch))

    def _rehearse(self, outline: Outline) -> None:
        """Raise before the first step what would be raised at the end of the first epoch."""
        figures = self.job.program.figures(outline.totals)
        validated = {} if self.job.validation is None else self.job.validation.rehearse(self)
        figures |= {f"val_{name}": rank for name, rank in (validated or {}).items()}
        self.hooks.rehearse(Figures(figures, validation_unknown=validated is None))

    def _seek(self, exactly: bool) -> None:
        """Go to where the checkpoint or the state left the data. A state may have been given other data."""
        if self.position is not None:
            with contextlib.nullcontext() if exactly else contextlib.suppress(StateError):
                return self.cursor.set_state(self.position)
        if self.cursor.runs_on:
            self.cursor.start(self.epoch)

    def _run_epoch(self) -> bool:
        """Returns whether there is data for another."""
        stepper, epoch = self.stepper, self.epoch
        if not stepper.steps:
            if not self.cursor.runs_on:
                self.cursor.start(epoch)
            self.hooks.call("on_epoch_begin", epoch, {})
        stepper.fixed = self._fixed()
        self.progress.begin(f"epoch {epoch + 1}/{self.epochs}", self.total)
        stepper.run(self.cursor, self.steps_per_epoch, self.progress, self._between_chunks)
        cut_short = stepper.diverged or self.hooks.stopped
        ran_out = not cut_short and stepper.steps < (self.steps_per_epoch or 1)
        if ran_out:
            warnings.warn(
                f"The data ran out at step {stepper.steps} of epoch {epoch + 1}, so training stopped. A "
                "generator must be made anew for each pass: give from_generator the function that makes it.",
                stacklevel=4,
            )
        if not stepper.steps:
            return False
        if stepper.diverged:
            for callback in self.hooks.callbacks:
                callback._on_divergence()
        elif cut_short:
            self._save_steps()  # so that a later call finishes this epoch
        self._end_epoch()
        if self.resumer and not cut_short:
            self.resumer.save()
            self.saved_at = self.step
        return not ran_out

    def _end_epoch(self) -> None:
        stepper = self.stepper
        logs = self.job.program.result(stepper.totals)
        self._look_for_nan(logs)
        logs |= {f"val_{name}": value for name, value in self._validate().items()}
        if isinstance(stepper.state, TrainState):
            stepper.state = stepper.state.replace(epoch=self.place.put(np.int32(self.epoch + 1)))
        self.progress.end(stepper.steps, logs)
        self.hooks.call("on_epoch_end", self.epoch, logs)
        for name, value in logs.items():
            self.history.setdefault(name, []).append(_plain(value))
        self.epoch, self.steps_before = self.epoch + 1, self.step
        stepper.reset()

    def _validate(self) -> dict[str, Any]:
        try:
            return {} if self.job.validation is None else self.job.validation.run(self)
        except Exception:
            # The epoch's steps are sound, so keep them. Saving needs every process, and others may not fail.
            if self.resumer and not self.place.shared and not self.hooks.stopped:
                self._save_steps()
                self.resumer.wait()
            raise

    def _look_for_nan(self, logs: dict[str, Any]) -> None:
        """NaN parameters show in the next step's loss, but not why; and the last step has no next."""
        if self.job.params is None or not self.looks_for_nan:
            return
        is_last = self.epoch + 1 == self.epochs or self.hooks.stopped
        if self.stepper.hid_nan or (is_last and np.isfinite(logs["loss"]).all()):
            self.looks_for_nan = not warn_of_nan_params(self.job.params(self.stepper.state))

    def _between_chunks(self) -> int | None:
        if self.resumer is None:
            return None
        self.resumer.poll()
        self.check_signals()
        every = self.resumer.checkpoint.every_steps
        if every and self.step % every == 0 and self.stepper.steps != self.total:
            self._save_steps()
        return every and every - self.step % every

    def _save_steps(self) -> None:
        """Save in the middle of an epoch, if there is anything new and sound to save."""
        if self.resumer and self.step != self.saved_at:
            self.stepper.wait()
            if not self.stepper.diverged and self.stepper.steps:
                self.resumer.save()
                self.saved_at = self.step


def optional_count(value: Any, name: str) -> int | None:
    return None if value is None else integer(value, name, 1)


def steps_in(data: Dataset, caller: str, limit: str) -> int | None:
    """The batches in a pass, if that is known. Counting them would read the data an extra time."""
    if data._is_endless:
        raise ArgumentError(
            f"{caller}: the dataset is endless. Give {limit}=, add take(n) or remove repeat()."
        )
    return data._known_length


def seed_number(seed: Any) -> int:
    high, low = seed_words(seed)
    return int(high) << 32 | int(low)


def _plain(value: Any) -> Any:
    value = jax.device_get(value) if isinstance(value, jax.Array) else value
    return value.item() if isinstance(value, np.ndarray | np.generic) and not value.ndim else value
