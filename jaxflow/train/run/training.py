"""The epochs of one run: validation, callbacks, history and checkpoints around the steps."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.keys import seed_words
from jaxflow.core.meshes import no_mesh, using_mesh
from jaxflow.data.dataset import Dataset
from jaxflow.data.readers.feed import Feed
from jaxflow.train.aliases import Json, Logs, Params, PyTree, Ranks, Shapes, State, StepInputs
from jaxflow.train.checkpoint.backend import Snapshot
from jaxflow.train.checkpoint.checkpoint import as_checkpoint, best_of
from jaxflow.train.checkpoint.identity import Describe, RunIdentity
from jaxflow.train.hooks import Figures, Hooks
from jaxflow.train.run.agreement import check_same_data, check_same_start
from jaxflow.train.run.cursor import FeedCursor
from jaxflow.train.run.history import EndedEpoch, EpochRecords
from jaxflow.train.run.interrupts import Interrupts
from jaxflow.train.run.lending import Lender
from jaxflow.train.run.logbook import Logbook
from jaxflow.train.run.passes import Passes, steps_in
from jaxflow.train.run.placement import Placement
from jaxflow.train.run.program import MAX_STEPS, Plan, StepProgram
from jaxflow.train.run.progress import Progress
from jaxflow.train.run.resume import Moment, Resumer, saved_totals
from jaxflow.train.run.settings import Settings, seed_number
from jaxflow.train.run.span import Span, optional_count
from jaxflow.train.run.stepper import Stepper
from jaxflow.train.state import DataPosition, Run, TrainState, frozen_leaves

# The input is named as the bottleneck once the device has waited this long, and for this share of the run.
STARVED_SECONDS, STARVED_SHARE = 1.0, 0.5


class Validation(NamedTuple):
    """What scores the state after each epoch; by default, nothing."""

    run: Callable[["Training"], Logs] = lambda training: {}
    # Raises what can be foreseen, and gives the figures that `run` will, or None if only running tells.
    rehearse: Callable[["Training"], Ranks | None] = lambda training: {}
    data: Mapping[str, Dataset] = {}  # each set, under the words by which errors name it


class Job(NamedTuple):
    """What differs between `fit`, `loop` and `sweep`."""

    program: StepProgram
    # From the seed, the number of the pass, and what to add to a step's index in the epoch for that in the pass.
    step_inputs: Callable[[int, int, int], StepInputs]
    validation: Validation
    params: Callable[[State], Params] | None = None  # the part of the state that an optimiser trains
    describe: Describe | None = None
    make_feed: Callable[..., object] = Feed
    # Makes the first state from what `Training` is given. What nothing else holds is then not held twice.
    start: Callable[[PyTree], State] = lambda state: state


class Training:
    """One call of `fit` or `loop`. It owns the epoch, and the parts that do the rest."""

    def __init__(self, job: Job, given: PyTree, data: Dataset, settings: Settings) -> None:
        self.job, self.data = job, data
        self.placement = Placement(settings.mesh, given)
        self.is_leader = self.placement.is_leader
        self.span = Span.of(
            settings.epochs, settings.steps, settings.steps_per_epoch, settings.validate_every
        )
        chunk = optional_count(settings.steps_per_execution, "steps_per_execution")
        if self.span.steps is None and self.span.steps_per_epoch is None:
            steps_in(data, "fit", "steps= or steps_per_epoch")
        self.checkpoint = as_checkpoint(settings.checkpoint)
        self.progress = Progress(settings.verbose, self.is_leader)
        self.hooks = Hooks(settings.callbacks, self)
        self.log_every = optional_count(settings.log_every, "log_every")
        self.logbook = Logbook(self.hooks.log_every(self.log_every), job.program, self.placement, self.hooks)
        self._may_starve = data._stage.traits.runs_on_host
        self.resumer: Resumer | None = None
        self._total: int | None = None  # the steps that the epoch under way will have, if that is known

        self.stepper = Stepper(
            job.program,
            self.placement,
            self.hooks,
            "train",
            None,
            chunk=chunk,
            on_planned=self._rehearse,
            logbook=self.logbook,
        )
        lender = Lender(self.stepper, self.placement)
        self.lend_state, self.replace_state, self.reclaim_state = lender.lend, lender.replace, lender.reclaim
        with no_mesh():
            lender.start(lambda: job.start(given))
            self._count_on(settings, given._position if isinstance(given, TrainState) else None)
        self.cursor = FeedCursor(data, self.seed, chunk or MAX_STEPS, self.placement.devices, job.make_feed)
        self.passes = Passes(self.span, self.cursor)
        stepper, params = self.stepper, job.params
        self.records = EpochRecords(job.program, self.progress, params and (lambda: params(stepper.state)))

    def _count_on(self, settings: Settings, position: DataPosition | None) -> None:
        """Take the seed, the epoch and the step from the arguments, or else from the state."""
        state = self.stepper.state
        carries_on = isinstance(state, TrainState)
        seed, epoch, step = jax.device_get((state.seed, state.epoch, state.step)) if carries_on else (0, 0, 0)
        self.seed: int = seed_number(seed if settings.seed is None else settings.seed)
        self.epoch = integer(
            epoch if settings.initial_epoch is None else settings.initial_epoch, "initial_epoch", 0
        )
        self.steps_before = self.saved_at = self.logbook.step = int(step)
        unchanged = (self.seed, self.epoch) == (seed_number(seed), epoch)
        self.position = position if unchanged else None
        if carries_on:
            seed, epoch = self.placement.put((np.array(seed_words(self.seed)), np.int32(self.epoch)))
            self.stepper.state = state.replace(seed=seed, epoch=epoch)

    @property
    def step(self) -> int:
        return self.steps_before + self.stepper.steps

    def run(self) -> Run:
        stepper = self.stepper
        with self.placement.processes.failing_together(), no_mesh(), contextlib.ExitStack() as stack:
            stack.callback(self.cursor.close)
            stack.callback(self.progress.close)
            snapshot = identity = None
            if self.checkpoint is not None and self.job.describe:
                identity = RunIdentity(
                    stepper.state, self.data, self.seed, self.span.steps_per_epoch, self._describe
                )
            self._check_same_run(identity and identity.pipeline)
            if self.checkpoint and identity:
                self.resumer = Resumer(self.checkpoint, identity, self.placement.processes)
                stack.callback(self.resumer.close)
                snapshot = self.resumer.find(stepper.state)
                self.interrupts = Interrupts(self.placement.processes)
                stack.callback(self.interrupts.close)
            stack.enter_context(self.hooks)
            self.hooks.call("on_train_begin", {})
            stepper.inputs = self._step_inputs()
            if self.resumer and snapshot and snapshot.info["epoch"] >= self.epoch:
                self._resume(self.resumer, snapshot)
            else:
                self.passes.seek(self.position, self.epoch, bool(stepper.steps), exactly=False)
            del snapshot
            while not self.hooks.stopped and self._has_epoch() and self._run_epoch():
                pass
            self._drain()
            if self.resumer:
                self.resumer.wait()
                self.check_signals(wait=True)
            self.hooks.call(
                "on_train_end", {name: values[-1] for name, values in self.records.history.items()}
            )
            self.position = self.passes.position() if self.passes.keep_place else None
            self.reclaim_state()
        state = self.placement.for_caller(stepper.state)
        if isinstance(state, TrainState):
            state = state.replace(_position=self.position)
        return Run(state, self.records.history, self.seed, logs=self.logbook.columns)

    def check_signals(self, wait: bool = False) -> None:
        """If any process has been told to stop, save and leave."""
        if self.resumer and (number := self.interrupts.agreed(wait or self.hooks.wants_steps("train"))):
            self._drain()
            self.stepper.wait()
            self._save_steps()
            self.resumer.wait()
            self.progress.close()
            self.progress.say(f"Stopped at step {self.step}; the same call resumes from {self.checkpoint}")
            self.interrupts.leave(number)

    def _check_same_run(self, pipeline: Json) -> None:
        processes = self.placement.processes
        settings = {
            "seed": self.seed,
            **self.span._asdict(),
            "initial_epoch": self.epoch,
            "steps_per_execution": self.stepper.chunk,
            "use of validation": self.job.validation != Validation(),
            "validation sets": list(self.job.validation.data),
            "use of batch hooks": [self.hooks.wants_steps("train"), self.hooks.wants_steps("test")],
            "log_every": self.logbook.every,
            "use of on_logs": self.logbook.every and self.hooks.listens_to_logs(),
            "use of TerminateOnNaN": self.hooks.halts,
            "number of frozen arrays": len(frozen_leaves(self.stepper.state)),
            "use of a checkpoint": self.checkpoint is not None,
            "every_steps": self.checkpoint and self.checkpoint.every_steps,
        }
        check_same_start(processes, settings, self.stepper.state, "state")
        check_same_data(processes, self.data, "the data", pipeline)
        for name, validation_data in self.job.validation.data.items():
            check_same_data(processes, validation_data, name)

    def _describe(self, state: Shapes, batch: Shapes) -> Json:
        with self.placement.tracing():
            return self.job.describe and self.job.describe(state, batch)

    def _step_inputs(self) -> StepInputs:
        cursor = self.cursor
        place = (
            (cursor.number, cursor.taken - self.stepper.steps) if self.passes.are_counted else (self.epoch, 0)
        )
        return self.placement.view(self.job.step_inputs(self.seed, *place))

    def _resume(self, resumer: Resumer, snapshot: Snapshot) -> None:
        stepper = self.stepper
        state, moment, self.records.history = resumer.restore(snapshot, stepper.state)
        self.replace_state(state)
        del state
        self.reclaim_state()
        self.epoch, self.position = moment.epoch, moment.position or self.position
        self.hooks.set_states(moment.callbacks)
        # An epoch that is already longer than a new steps_per_epoch is counted afresh from here.
        is_under_way = 0 < moment.steps_in_epoch <= (self.span.steps_per_epoch or moment.steps_in_epoch)
        self.logbook.step = moment.step
        if is_under_way or moment.logs:
            batch = resumer.identity.batch
            with self.placement.tracing():
                empty = stepper.prepare(self._first_batch() if batch is None else batch).totals
        if is_under_way:
            stepper.begin_epoch(self.placement.put(saved_totals(snapshot, empty)), moment.steps_in_epoch)
        self.steps_before, self.saved_at = moment.step - stepper.steps, moment.step
        self.progress.say(f"Resuming from {snapshot.source}")
        if moment.logs:
            self.logbook.set_state(moment.logs)
        self.passes.seek(self.position, self.epoch, bool(stepper.steps), exactly=True)

    def _first_batch(self) -> Shapes:
        self.cursor.start(0)
        segment = self.cursor.next(1)
        assert segment is not None  # The order is that of a run which had batches.
        return self.job.program.batch_shapes(segment.batches)

    def _rehearse(self, plan: Plan) -> None:
        """Raise before the first step what would be raised at the end of the first epoch."""
        figures = self.job.program.ranks(plan.totals)
        validated = self.job.validation.rehearse(self)
        figures |= {f"val_{name}": rank for name, rank in (validated or {}).items()}
        foreseen, best = Figures(figures, validation_unknown=validated is None), best_of(self.checkpoint)
        if self.hooks.rehearse(foreseen) and best and not foreseen.may_gain(best.figure):
            best.check(foreseen.ranks)

    def _has_epoch(self) -> bool:
        """Whether there is an epoch to begin or to finish. A pass that the last one used up is left behind."""
        span, is_under_way = self.span, bool(self.stepper.steps)
        if span.steps is not None and self.step >= span.steps:
            return is_under_way and self.step == span.steps
        if not is_under_way:
            self.passes.leave_if(lambda: self.stepper.fetch(self.cursor, 0) is None)
        return self.passes.allow(self.epoch)

    def is_last_epoch(self) -> bool:
        """Whether the run is known to end with the steps that it has taken."""
        return self.passes.end_with(self.epoch, self.step)

    def _take_steps(self, limit: int | None) -> None:
        """The steps of an epoch, from as many passes as it takes."""
        stepper, cursor = self.stepper, self.cursor
        while True:
            stepper.inputs = self._step_inputs()
            with self.placement.tracing():
                stepper.run(cursor, limit, self.progress, self._between_chunks)
            if not self.passes.carry_on():
                return

    def _run_epoch(self) -> bool:
        """Returns whether there is data for another."""
        stepper, cursor, epoch = self.stepper, self.cursor, self.epoch
        if not stepper.steps:
            self.passes.begin_epoch(epoch)
            self.hooks.call("on_epoch_begin", epoch, {})
        limit = self.span.limit(self.step, stepper.steps)
        self._total = self.passes.expected_steps(stepper.steps, limit)
        if self.records.unread is None:
            self._show_epoch()
        self._take_steps(limit)
        if self.records.unread:
            self.records.catch_up()
            self._show_epoch()
        cut_short = stepper.diverged or self.hooks.stopped
        ran_out = not cut_short and cursor.ended and not cursor.taken
        if ran_out:
            warnings.warn(
                f"The data ran out at step {stepper.steps} of epoch {epoch + 1}, so training stopped. A "
                "generator must be made anew for each pass: give from_generator the function that makes it.",
                stacklevel=4,
            )
        if not stepper.steps:
            return False
        is_last = cut_short or ran_out or self.is_last_epoch()
        # If nothing acts on the figures, they are read once the device has the next epoch's first steps.
        is_watched = is_last or self.job.validation != Validation() or self.hooks.wants_epochs()
        if is_watched:
            self._drain()
        if stepper.diverged:
            for callback in self.hooks.callbacks:
                callback._on_divergence()
        elif cut_short:
            self._save_steps()  # so that a later call finishes this epoch
        with stepper.pace.paused() if is_watched else contextlib.nullcontext():
            self._end_epoch(is_last, is_watched)
        self.passes.leave_if(self.passes.is_over)
        if self.resumer and not cut_short:
            self._save(self.resumer)
        return not ran_out

    def _show_epoch(self) -> None:
        end = self.steps_before + self._total if self._total else 0
        self.progress.begin(self.span.title(self.epoch, end, self.passes.are_counted), self._total)

    def _end_epoch(self, is_last: bool, is_watched: bool) -> None:
        stepper = self.stepper
        ended = EndedEpoch(stepper.totals, stepper.hid_nan, stepper.steps)
        if is_watched:
            logs = self.records.read(ended, is_last)
            logs |= {f"val_{name}": value for name, value in self._validate().items()}
        if isinstance(stepper.state, TrainState):
            stepper.state = stepper.state.replace(epoch=self.placement.put(np.int32(self.epoch + 1)))
        if is_watched:
            self.progress.end(stepper.steps, logs)
            self.hooks.call("on_epoch_end", self.epoch, logs)
            self.records.add(logs)
        else:
            self.records.unread = ended
        self.epoch, self.steps_before = self.epoch + 1, self.step
        stepper.begin_epoch()

    def _drain(self) -> None:
        """Wait for the device, and read all that it has left."""
        self.stepper.drain()
        self.records.catch_up()
        self.logbook.deliver()

    def _validate(self) -> Logs:
        try:
            with using_mesh(self.placement.callers_mesh):
                return self.job.validation.run(self)
        except Exception:
            # The epoch's steps are sound, so keep them. Saving needs every process, and others may not fail.
            if self.resumer and not self.placement.shared and not self.hooks.stopped:
                self._save_steps()
                self.resumer.wait()
            raise

    def _between_chunks(self) -> int | None:
        self.reclaim_state()
        if self.stepper.steps and self.records.unread:
            self.records.catch_up()
            self._show_epoch()
        self.logbook.deliver(self.logbook.step - self.stepper.queued)
        self._tell_if_starved()
        allowed = self.logbook.allowed()
        if self.resumer is None or self.hooks.stopped:
            return allowed
        self.resumer.poll()
        self.check_signals()
        every = self.resumer.checkpoint.every_steps
        if every and self.step % every == 0 and self.stepper.steps != self._total:
            self._save_steps()
        return min(every - self.step % every, allowed or every) if every else allowed

    def _tell_if_starved(self) -> None:
        total = self.stepper.pace.total
        if self._may_starve and total.waited >= STARVED_SECONDS and total.input_wait >= STARVED_SHARE:
            self._may_starve = False
            self.progress.say(
                f"The input is the bottleneck: training has waited for data {total.input_wait:.0%} of the time. "
                "data.profile() names the slowest stage."
            )

    def _save_steps(self) -> None:
        """Save in the middle of an epoch, if there is anything new and sound to save."""
        if self.resumer and self.step != self.saved_at and self.stepper.steps and not self.stepper.diverged:
            self._save(self.resumer)

    def _save(self, resumer: Resumer) -> None:
        """Queue a copy of everything, to be written while training goes on."""
        stepper = self.stepper
        position = self.passes.position(bytearray()) if stepper.steps or self.passes.keep_place else None
        moment = Moment(
            self.step, self.epoch, stepper.steps, position, self.hooks.get_states(), self.logbook.get_state()
        )
        history = self.records.for_checkpoint(stepper.totals, self.hooks.halts)
        resumer.save(stepper.state, moment, stepper.totals, stepper.batch, history)
        self.saved_at = self.step
