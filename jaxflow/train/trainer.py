"""`Trainer`: an optimiser, a loss and metrics, with the programs compiled from them."""

from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxflow.core.device import is_traced, to_device
from jaxflow.core.errors import ArgumentError, DataError, UsageError
from jaxflow.core.keys import Seed
from jaxflow.data.dataset import Dataset
from jaxflow.train.aliases import Batch, Data, Logs, Metrics, Params, PyTree
from jaxflow.train.checkpoint.checkpoint import Checkpoint
from jaxflow.train.hooks import Callback, Hooks, ReadOnlyHost
from jaxflow.train.model.model import Model
from jaxflow.train.model.scorer import Objective
from jaxflow.train.run.cursor import as_batches, for_one_pass
from jaxflow.train.run.evaluation import Evaluation, usual_batch, validation
from jaxflow.train.run.lowering import first_state, lower, model_of
from jaxflow.train.run.placement import Placement
from jaxflow.train.run.progress import Progress
from jaxflow.train.run.settings import Settings, seed_number
from jaxflow.train.run.span import optional_count
from jaxflow.train.run.steps import TrainerSteps, test_inputs
from jaxflow.train.run.training import Job, Training
from jaxflow.train.scoring.gaps import warn_of_nan_params
from jaxflow.train.scoring.totals import Totals, add_scores, check_labels, empty_totals, results
from jaxflow.train.state import Run, TrainState


class Trainer:
    """Trains and evaluates models. It holds the compiled programs, so a second `fit` compiles nothing.

    Args:
        optimizer: An optax optimiser. A few, such as `contrib.dpsgd`, need a step written for `jf.loop`, and
            are refused.
        loss: `loss(outputs, targets)`, which returns a value for each example as optax's losses do. Batches
            are `(x, y)` or `(x, y, weight)`. For a model with several outputs, give a dict or tuple of
            losses, which are added.
        metrics: A dict of `jf.metrics`, or of anything with `init`, `update` and `result`.
        objective: In place of `loss`, for any batch:
            `objective(model, batch, *, key, step, training) -> (loss, model, logs)`. The loss and each log
            may be `jf.Weighted`.
        ema: The decay, such as 0.999, of an average of the weights and of batch norm's statistics, which
            validation then uses. It may be a schedule: a function of the number of updates made so far.
        check_labels: Whether a label outside the classes is an error. Give False if the loss masks such
            labels itself; the metrics of classes then skip them.
        microbatches: Accumulate gradients over this many parts of each batch, to save memory. Row `i` goes to
            part `i % microbatches`. There is still one update, the same as for the whole batch.

    Examples:
        >>> model = jf.Model(lambda w, x: w * x, jnp.float32(0))
        >>> trainer = jf.Trainer(optax.sgd(0.1), optax.squared_error)
        >>> x = np.linspace(-1, 1, 64)
        >>> run = trainer.fit(model, (x, 3 * x), epochs=20, batch_size=8, verbose=0)
        >>> round(float(run.model.params), 3)
        3.0
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformation | optax.MultiSteps,
        loss: PyTree = None,
        metrics: Metrics | None = None,
        *,
        objective: Objective | None = None,
        ema: float | optax.Schedule | None = None,
        check_labels: bool = True,
        microbatches: int = 1,
    ) -> None:
        self._steps = TrainerSteps(optimizer, loss, metrics, objective, ema, check_labels, microbatches)

    def fit(
        self,
        model: Model | TrainState,
        data: Data,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: Seed | None = None,
        steps_per_epoch: int | None = None,
        initial_epoch: int | None = None,
        validation_data: Data = None,
        validate_every: int | None = None,
        validation_steps: int | None = None,
        allow_overlap: bool = False,
        log_every: int | None = None,
        class_weight: Mapping[int, float] | None = None,
        callbacks: Iterable[Callback] = (),
        checkpoint: Checkpoint | None = None,
        steps_per_execution: int | None = None,
        mesh: jax.sharding.Mesh | str | None = None,
        verbose: int | str = "auto",
    ) -> Run:
        """Train a model, and return a run with `.model`, `.state`, `.history` and `.logs`. `model` is unchanged.

        Args:
            model: A model, or an earlier run's `state` to carry on from.
            data: A dataset of batches, read as it is, or a tuple of arrays.
            epochs: How many passes to make in all, counting those that a state or checkpoint has finished.
                1 by default.
            steps: In place of `epochs`, the total number of steps, over as many passes as that takes.
            batch_size: Batch `data` to this size, which is the total over all devices. For arrays it is 32 by
                default. Leave it out for a dataset that is already batched.
            shuffle: Whether to shuffle before that batching.
            seed: Decides the data's order, augmentation and dropout: pass `e` reads
                `data.iterate(seed, epoch=e)`. By default it is the state's seed, or 0.
            steps_per_epoch: End an epoch after so many steps; the next carries on where it ended.
            initial_epoch: The number of the first epoch. By default it is the state's count of epochs, or 0.
            validation_data: Evaluated after each epoch, and logged with the prefix `val_`. A dict of
                datasets is several sets, and `{"web": ...}` is logged with `val_web_`.
            validate_every: Validate after every so many steps, and after the last. Each such stretch is then
                an epoch for the history and callbacks. It changes no batch, and `epochs` still counts passes.
            validation_steps: Validate on only this many batches.
            allow_overlap: Skip the check that refuses validation data whose rows may be trained on.
            log_every: Every so many steps, give the figures since the last time to each callback's `on_logs`,
                and keep them in `run.logs`. The device does not wait for it.
            class_weight: `{label: weight}`, applied to the training loss. Other labels weigh 1.
            callbacks: See `jf.callbacks`.
            checkpoint: Where to save, and to resume from.
            steps_per_execution: The most steps queued at once. It changes no result.
            mesh: A mesh whose first axis splits each batch, or "auto" for all devices. By default, that
                of sharded parameters or of `jax.set_mesh`, if there is one.
            verbose: 0 for silence, 1 for a bar, 2 for lines; "auto" is a bar on a terminal.
        """
        arguments, own = locals(), self._steps
        batches, table = as_batches(data, batch_size, shuffle), own.class_weights(class_weight)
        job = Job(
            own.training,
            step_inputs=lambda *place: table,
            validation=validation(
                own.testing, lambda stepper: test_inputs(stepper.state), batches, arguments
            ),
            params=lambda state: state.model._trained,
            describe=lambda state, batch: own.describe(state, batch, table),
            start=self._start,
        )
        return Training(job, model, batches, Settings.among(arguments)).run()

    def evaluate(
        self,
        model: Model | TrainState,
        data: Data,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        seed: Seed = 0,
        callbacks: Iterable[Callback] = (),
        mesh: jax.sharding.Mesh | str | None = None,
        verbose: int | str = "auto",
    ) -> Logs:
        """Score a model: return a dict of the loss and metrics, as exact means over the examples of `data`.

        The values are floats, or NumPy arrays for metrics such as the confusion matrix. `steps` limits the
        number of batches. The other arguments are those of `fit`, but nothing is shuffled.
        """
        inputs = test_inputs(model, seed)
        placement = Placement(mesh, inputs)
        batches = as_batches(for_one_pass(data), batch_size, False)
        evaluation = Evaluation(self._steps.testing, batches, steps, seed_number(seed), "evaluate", "steps")
        progress = Progress(verbose, placement.is_leader)
        host = ReadOnlyHost(model, int(jax.device_get(inputs.step)), placement.is_leader)
        with Hooks(callbacks, host) as hooks:
            return evaluation.run(inputs, placement, hooks, progress, lambda: None)

    def lower(
        self,
        model: Model | TrainState | Callable[[], Model],
        data: Data,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        log_every: int | None = None,
        class_weight: Mapping[int, float] | None = None,
        callbacks: Iterable[Callback] = (),
        steps_per_execution: int | None = None,
        mesh: jax.sharding.Mesh | str | None = None,
    ) -> jax.stages.Lowered:
        """Return the program that `fit` would run, as JAX's `Lowered`, such as to learn how much memory it needs.

        No model is allocated, and no step is taken. The leaves of `model` may be `jax.ShapeDtypeStruct`s, with
        or without shardings, or `model` may be a function that makes one, which is only traced. The mesh may be
        made of `jf.testing.absent_gpus`. The other arguments are as in `fit`. If batches differ in shape, this
        is the program for the first.

        Examples:
            >>> trainer = jf.Trainer(optax.adam(0.1), optax.squared_error)
            >>> x = np.zeros((64, 1000), np.float32)
            >>> lowered = trainer.lower(lambda: jf.Model(lambda w, x: x @ w, jnp.eye(1000)), (x, x))
            >>> lowered.compile().memory_analysis().alias_size_in_bytes // 10**6  # the weights and Adam's moments
            12
        """
        model = model_of(model, mesh)
        placement, hooks = Placement(mesh, model), Hooks(callbacks, ReadOnlyHost(model))
        return lower(
            self._steps.training,
            first_state(self._start, model, placement),
            self._steps.class_weights(class_weight),
            as_batches(data, batch_size, shuffle),
            placement,
            hooks,
            optional_count(steps_per_execution, "steps_per_execution"),
            optional_count(log_every, "log_every"),
        )

    def init(self, model: Model, seed: Seed = 0) -> TrainState:
        """Make the first state for a loop of your own, to give to `step`.

        The PRNG key of each step comes from `seed` and the step's number.
        """
        return self._steps.init(model, seed)

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Logs]:
        """Train on one batch as `fit` would, and return `(state, logs)` with this batch's loss and metrics.

        A label out of range raises an error. Under `jit`, which cannot raise, it makes the logged loss NaN.
        """
        if not isinstance(state, TrainState):
            raise UsageError("step takes a state, not a model.\n    first call:  state = trainer.init(model)")
        state, scores = self._steps.train(state, to_device(batch, "The batch"), None, None)
        logs = results(add_scores(None, scores, self._steps.metrics), self._steps.metrics)
        if not is_traced((state, logs)) and np.isfinite(logs["loss"]):
            warn_of_nan_params(state.model._trained)
        return state, logs

    def gradients(self, model: Model | TrainState, batch: Batch) -> Params:
        """The gradient of the training loss, shaped like `model.params`, with None for those that are frozen.

        Given a state, it is the gradient that the next `step` would use; given a model, the first.
        For complex parameters it is the conjugate of `jax.grad`'s, which is what optax expects.
        """
        if isinstance(model, TrainState):
            step, seed, model = model.step, model.seed, model.model
        else:
            model, step, seed = test_inputs(model)
        found = self._steps.differentiate(model, to_device(batch, "The batch"), step, seed, None)
        if (label := found.scored.scores.bad_label) is not None and not is_traced(label):
            check_labels(jax.device_get(label))
        return found.params

    def test_step(self, model: Model | TrainState, batch: Batch, totals: Totals | None = None) -> Totals:
        """Score one batch in inference mode, and return `totals` with it added.

        Start from None, or from `empty_totals`. `result` turns the totals into the loss and metrics.
        """
        index = np.int32(0) if totals is None else totals.steps
        _, scores = self._steps.test((), to_device(batch, "The batch"), index, test_inputs(model))
        return add_scores(totals, scores, self._steps.metrics)

    def empty_totals(self, model: Model | TrainState, data: Dataset | Batch) -> Totals:
        """The totals before any `test_step`, for a loop such as `reduce`, whose carry cannot start as None.

        `data` is a dataset of batches, or one batch. Only its shapes are used.

        Examples:
            >>> trainer, model = jf.Trainer(optax.sgd(0.1), optax.squared_error), jf.Model(jnp.multiply, 2.0)
            >>> data = jf.Dataset.from_tensor_slices(np.ones(5), np.zeros(5)).batch(2)
            >>> empty = trainer.empty_totals(model, data)
            >>> trainer.result(data.reduce(empty, lambda totals, batch: trainer.test_step(model, batch, totals)))
            {'loss': 4.0}
        """
        batch = usual_batch(data, None) if isinstance(data, Dataset) else data
        if batch is None:
            raise DataError(
                f"empty_totals: only reading tells the shapes of these batches, {data.element_spec}. Give it one."
            )
        after = jax.eval_shape(lambda *given: self.test_step(*given), model, batch)
        empty = empty_totals(after, self._steps.metrics)
        return jax.tree.map(lambda zero, like: jnp.full(like.shape, zero, like.dtype), empty, after)

    def result(self, totals: Totals) -> Logs:
        """The loss and metrics of all the batches that `test_step` added to `totals`."""
        if not isinstance(totals, Totals):
            raise UsageError(f"result takes what test_step returned, not {type(totals).__name__}.")
        return results(totals, self._steps.metrics)

    def _start(self, model: Model | TrainState) -> TrainState:
        if not isinstance(model, TrainState):
            return self.init(model)
        expected = jax.eval_shape(self.init, model.model)
        # They differ when `ema` was set or removed by hand.
        if (expected.ema_state is None) != (model.ema_state is None):
            model = model.replace(ema_state=self._steps.first_ema_state(model.model))
        if jax.tree.structure(expected) != jax.tree.structure(model):
            raise ArgumentError(
                "This state was made by a Trainer with another optimiser or ema. To train its model with "
                "this one, pass state.model."
            )
        return model


def steps_of(trainer: Trainer) -> TrainerSteps:
    """The pure functions behind a trainer, from which a sweep builds a program of its own."""
    return trainer._steps
