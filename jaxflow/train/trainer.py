"""`Trainer`: an optimiser, a loss and metrics, with the programs compiled from them."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxflow.core.device import is_traced, strong, to_device
from jaxflow.core.errors import ArgumentError, UsageError
from jaxflow.core.keys import fold, jax_key, seed_words
from jaxflow.data.saved.identity import program_identity
from jaxflow.train.callbacks.callback import Callback, Hooks
from jaxflow.train.checkpoint.checkpoint import Checkpoint
from jaxflow.train.metrics.labels import ClassMetric, SkippingBadLabels
from jaxflow.train.model.gradient import Gradient, LossOfModel, differentiate
from jaxflow.train.model.model import Model
from jaxflow.train.model.optimizer import Optimizer
from jaxflow.train.run.cursor import as_batches, for_one_pass
from jaxflow.train.run.evaluation import Evaluated, Evaluation, Validation, validation
from jaxflow.train.run.placement import Placement
from jaxflow.train.run.program import Program
from jaxflow.train.run.progress import Progress
from jaxflow.train.run.training import Job, Settings, Training, seed_number
from jaxflow.train.scoring import sums
from jaxflow.train.scoring.losses import Objective, Scored, Scorer, class_weight_table
from jaxflow.train.scoring.totals import Scores, Totals, add_scores, check_labels, results
from jaxflow.train.scoring.weights import hides_nan, warn_of_nan_params, without_gaps
from jaxflow.train.state import Run, TrainState


class Trainer:
    """Trains and evaluates models. It holds the compiled programs, so a second `fit` compiles nothing.

    Args:
        optimizer: An optax optimiser. The few that need a step of one's own are refused.
        loss: `loss(outputs, targets)`, unreduced as optax's are, for batches `(x, y)` or
            `(x, y, weight)`. For a model with several outputs, a dict or tuple of them, which are added.
        metrics: A dict of `jf.metrics`, or of anything with `init`, `update` and `result`.
        objective: In place of `loss`, for any batch:
            `objective(model, batch, *, key, step, training) -> (loss, model, logs)`. The loss and each log
            may be `jf.Weighted`.
        ema: The decay, such as 0.999, of an average of the weights, which validation then uses.
        check_labels: Whether a label outside the classes is an error. Give False if the loss masks such
            labels itself; the metrics of classes then skip them.

    >>> model = jf.Model(lambda w, x: w * x, jnp.float32(0))
    >>> trainer = jf.Trainer(optax.sgd(0.1), optax.squared_error)
    >>> x = np.linspace(-1, 1, 64)
    >>> run = trainer.fit(model, (x, 3 * x), epochs=20, batch_size=8, verbose=0)
    >>> round(float(run.model.params), 3)
    3.0
    """

    def __init__(
        self,
        optimizer: Any,
        loss: Any = None,
        metrics: Mapping[str, Any] | None = None,
        *,
        objective: Objective | None = None,
        ema: float | None = None,
        check_labels: bool = True,
    ) -> None:
        self._optimizer = Optimizer(optimizer)
        _check_arguments(loss, metrics, objective, ema)
        self._objective, self._ema = objective, ema
        self._metrics = {
            name: SkippingBadLabels(metric)
            if isinstance(metric, ClassMetric) and not check_labels
            else metric
            for name, metric in (metrics or {}).items()
        }
        self._training_scorer = Scorer(loss, objective, self._metrics, check_labels, training=True)
        self._testing_scorer = Scorer(loss, objective, self._metrics, check_labels, training=False)
        functions = _functions(objective if loss is None else loss)
        self._training = Program(
            self._train_step, self._metrics, functions + self._optimizer.user_functions()
        )
        self._testing = Program(self._test_step, self._metrics, functions)
        self._identities: dict[Any, tuple[Any, Any]] = {}

    def fit(
        self,
        model: Model | TrainState,
        data: Any,
        *,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: Any = None,
        steps_per_epoch: int | None = None,
        initial_epoch: int | None = None,
        validation_data: Any = None,
        validation_steps: int | None = None,
        allow_overlap: bool = False,
        class_weight: Mapping[int, float] | None = None,
        callbacks: Iterable[Callback] = (),
        checkpoint: Checkpoint | None = None,
        steps_per_execution: int | None = None,
        mesh: jax.sharding.Mesh | str | None = None,
        verbose: int | str = "auto",
    ) -> Run:
        """Train, and return a run with `.model`, `.state` and `.history`. `model` itself is unchanged.

        Args:
            model: A model, or an earlier run's `state` to carry on from.
            data: A dataset of batches, read as it is, or a tuple of arrays.
            epochs: The total, counting those that a state or checkpoint has finished.
            batch_size: Batch `data` first; 32 for arrays. It is the size over all devices.
            shuffle: Whether to shuffle before that batching.
            seed: Epoch `e` reads `data.iterate(seed, epoch=e)`. The state's, else 0, by default.
            steps_per_epoch: End an epoch after so many steps; the next carries on where it ended.
            initial_epoch: The number of the first epoch. The state's, else 0, by default.
            validation_data: Evaluated after each epoch, and logged with the prefix `val_`.
            validation_steps: Evaluate only its first so many batches.
            allow_overlap: Skip the check that refuses validation data whose rows may be trained on.
            class_weight: `{label: weight}`, applied to the training loss. Other labels weigh 1.
            callbacks: See `jf.callbacks`.
            checkpoint: Where to save, and to resume from.
            steps_per_execution: The most steps in one dispatch. It changes no result.
            mesh: A mesh whose first axis splits each batch, or "auto" for all devices.
            verbose: 0 for silence, 1 for a bar, 2 for lines; "auto" is a bar on a terminal.
        """
        batches, table = as_batches(data, batch_size, shuffle), self._class_weights(class_weight)
        check = validation(
            self._testing, batches, validation_data, batch_size, validation_steps, allow_overlap
        )
        job = Job(
            self._training,
            fixed=lambda seed, epoch: table,
            validation=Validation(check, _test_inputs) if check else None,
            params=lambda state: state.model.params,
            describe=lambda state, batch: self._describe(state, batch, table),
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
        return Training(job, self._start(model), batches, settings).run()

    def evaluate(
        self,
        model: Model | TrainState,
        data: Any,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        seed: Any = 0,
        callbacks: Iterable[Callback] = (),
        mesh: jax.sharding.Mesh | str | None = None,
        verbose: int | str = "auto",
    ) -> dict[str, Any]:
        """The loss and metrics over `data`, or its first `steps` batches, as exact means over examples.

        The values are floats, or NumPy arrays for metrics such as the confusion matrix. The other
        arguments are those of `fit`; nothing is shuffled.
        """
        inputs = _test_inputs(model, seed)
        place = Placement(mesh, inputs)
        batches = as_batches(for_one_pass(data), batch_size, False)
        evaluation = Evaluation(self._testing, batches, steps, seed_number(seed), "evaluate", "steps")
        with Hooks(callbacks, Evaluated(model, int(jax.device_get(inputs[1])), place.is_leader)) as hooks:
            return evaluation.run(inputs, place, hooks, Progress(verbose, place.is_leader), lambda: None)

    def init(self, model: Model, seed: Any = 0) -> TrainState:
        """The state before the first `step`. Each step's key comes from `seed` and the step's number."""
        _check_model(model)
        # An optimiser makes its state from Python scalars, which a transfer guard would refuse.
        with jax.transfer_guard("allow"):
            model = jax.tree.map(lambda leaf: strong(jnp.asarray(leaf)), model)
            opt_state = self._optimizer.init(model.params)
            averages = (
                self._ema is not None or self._optimizer.scored_params(opt_state, model.params) is not None
            )
            return TrainState(
                model=model,
                opt_state=opt_state,
                step=jax.device_put(np.int32(0)),
                epoch=jax.device_put(np.int32(0)),
                seed=jnp.asarray(seed_words(seed))
                if is_traced(seed)
                else jax.device_put(np.array(seed_words(seed))),
                lr_scale=jax.device_put(np.float32(1)),
                ema=jax.tree.map(_widened, model.params) if averages else None,
            )

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, dict[str, Any]]:
        """One update, the same as `fit` makes, and the loss and metrics of this batch.

        A label out of range raises; under `jit`, where nothing can, it makes the logged loss NaN.
        """
        if not isinstance(state, TrainState):
            raise UsageError("step takes a state, not a model.\n    first call:  state = trainer.init(model)")
        state, scores = self._train_step(state, to_device(batch, "The batch"), None, None)
        logs = results(add_scores(None, scores, self._metrics), self._metrics)
        if not is_traced((state, logs)) and np.isfinite(logs["loss"]):
            warn_of_nan_params(state.model.params)
        return state, logs

    def gradients(self, model: Model | TrainState, batch: Any) -> Any:
        """The gradient of the training loss, shaped like `model.params`.

        Given a state, it is the gradient that the next `step` would use; given a model, the first.
        For complex parameters it is the conjugate of `jax.grad`'s, which is what optax expects.
        """
        model, step, seed = (
            (model.model, model.step, model.seed) if isinstance(model, TrainState) else (_test_inputs(model))
        )
        found = self._differentiate(model, to_device(batch, "The batch"), step, seed, None)
        scores = found.scored.scores
        if scores.bad_label is not None and not is_traced(scores.bad_label):
            check_labels(jax.device_get(scores.bad_label))
        return found.params

    def test_step(self, model: Model | TrainState, batch: Any, totals: Totals | None = None) -> Totals:
        """`totals` with one more batch scored, in inference mode. Read them with `result`."""
        index = np.int32(0) if totals is None else totals.steps
        _, scores = self._test_step((), to_device(batch, "The batch"), index, _test_inputs(model))
        return add_scores(totals, scores, self._metrics)

    def result(self, totals: Totals) -> dict[str, Any]:
        """The loss and metrics of all the batches that `test_step` added to `totals`."""
        if not isinstance(totals, Totals):
            raise UsageError(f"result takes what test_step returned, not {type(totals).__name__}.")
        return results(totals, self._metrics)

    def _loss_of(self, batch: Any, step: Any, seed: Any, table: Any) -> LossOfModel:
        key = jax_key(fold((seed[0], seed[1]), "train", step))

        def loss(model: Model) -> tuple[Any, Scored]:
            scored = self._training_scorer(model, batch, key, step, table)
            return sum(part.mean for part in scored.scores.losses.values()), scored

        return loss

    def _differentiate(self, model: Model, batch: Any, step: Any, seed: Any, table: Any) -> Gradient:
        batch = without_gaps(batch, has_targets=self._objective is None)
        return differentiate(self._loss_of(batch, step, seed, table), model)

    def _train_step(self, state: TrainState, batch: Any, index: Any, table: Any) -> tuple[TrainState, Scores]:
        found = self._differentiate(state.model, batch, state.step, state.seed, table)
        params, opt_state = self._optimizer.step(
            found.params, state.opt_state, state.model.params, found.value, found.loss, state.lr_scale
        )
        model = found.updated(params)
        scored = self._optimizer.scored_params(opt_state, model.params)
        if self._ema is None:
            ema = None if scored is None else optax.tree.cast_like(scored, state.ema)
        else:
            rate, latest = 1 - self._ema, model.params if scored is None else scored
            ema = jax.tree.map(lambda mean, param: mean + rate * (param - mean), state.ema, latest)
        scores = found.scored.scores
        if (hidden := hides_nan(found.scored.weighted)) is not None:
            scores = scores._replace(hid_nan=hidden & jnp.isfinite(found.value))
        return TrainState(
            model, opt_state, state.step + 1, state.epoch, state.seed, state.lr_scale, ema
        ), scores

    def _test_step(self, nothing: Any, batch: Any, index: Any, inputs: Any) -> tuple[Any, Scores]:
        model, step, seed = inputs
        key = jax_key(fold((seed[0], seed[1]), "test", index))
        return nothing, self._testing_scorer(model, batch, key, step).scores

    def _start(self, model: Model | TrainState) -> TrainState:
        if not isinstance(model, TrainState):
            return self.init(model)
        expected = jax.eval_shape(self.init, model.model)
        if jax.tree.structure(expected) != jax.tree.structure(model):
            raise ArgumentError(
                "This state was made by a Trainer with another optimiser or ema. To train its model with "
                "this one, pass state.model."
            )
        return model

    def _class_weights(self, class_weight: Any) -> np.ndarray | None:
        if class_weight is not None and self._objective is not None:
            raise ArgumentError("class_weight needs a loss=. An objective applies its own weights.")
        return class_weight_table(class_weight)

    def _describe(self, state: TrainState, batch: Any, table: Any) -> dict[str, dict[str, Any]]:
        """What a checkpoint records of this trainer, to tell when it is resumed by another."""

        def update(params: Any, gradients: Any) -> Any:
            opt_state = self._optimizer.init(params)
            return self._optimizer.update(gradients, opt_state, params, jnp.float32(1), optax.tree.sum)

        def score(model: Model, batch: Any, step: Any) -> Any:
            with sums.in_float32():
                value, scored = self._loss_of(batch, step, np.zeros(2, np.uint32), None)(model)
                return value, scored.model.state, add_scores(None, scored.scores, self._metrics)

        leaves, structure = jax.tree.flatten((state, batch))
        params, shapes = state.model.params, (structure, *leaves)
        if shapes not in self._identities:
            self._identities[shapes] = (
                program_identity(update, params, params),
                program_identity(score, state.model, batch, state.step),
            )
        optimizer, step = self._identities[shapes]
        weights = None if table is None else table.astype(np.float32).tolist()
        return {
            "optimizer": {"ema": self._ema and float(self._ema), "program": optimizer},
            "step": {"metrics": sorted(self._metrics), "class_weight": weights, "program": step},
        }


def _test_inputs(model: Model | TrainState, seed: Any = 0) -> tuple[Model, Any, Any]:
    words = np.array(seed_words(seed))
    if isinstance(model, TrainState):
        return model.eval_model, model.step, words
    _check_model(model)
    return model, np.int32(0), words


def _widened(param: jax.Array) -> jax.Array:
    """`param` in at least float32, in which an average does not stall."""
    return param.astype(jnp.promote_types(param.dtype, jnp.float32))


def _check_model(model: Any) -> None:
    if not isinstance(model, Model):
        hint = (
            "Pass run.model, or run.state to carry on."
            if isinstance(model, Run)
            else ("Wrap it with jf.Model(apply, params), Model.from_flax or Model.from_equinox.")
        )
        raise UsageError(f"A Trainer takes a jf.Model, not {type(model).__name__}. {hint}")


def _functions(given: Any) -> list[Any]:
    """A loss, or the losses of several outputs, as a list."""
    if isinstance(given, Mapping):
        return list(given.values())
    return list(given) if isinstance(given, tuple | list) else [given]


def _check_arguments(loss: Any, metrics: Any, objective: Any, ema: Any) -> None:
    if (loss is None) == (objective is None):
        raise ArgumentError("Give a Trainer either a loss or an objective.")
    given = objective if loss is None else loss
    functions = [objective] if loss is None else _functions(loss)
    if not functions or not all(map(callable, functions)):
        raise UsageError(f"A loss is a function, such as optax.squared_error, not {given!r}.")
    if not isinstance(metrics, Mapping | None):
        raise UsageError(
            f'metrics must be a dict such as {{"accuracy": jf.metrics.Accuracy()}}, not {metrics!r}.'
        )
    for name, metric in (metrics or {}).items():
        if not isinstance(name, str) or name == "loss":
            raise ArgumentError(f"{name!r} cannot be the name of a metric.")
        if isinstance(metric, type) or not all(
            hasattr(metric, part) for part in ("init", "update", "result")
        ):
            raise UsageError(
                f"The metric {name!r} must be an object with init, update and result, such as "
                f"jf.metrics.Accuracy() or jf.metrics.Mean(function), not {metric!r}."
            )
    if ema is not None and not is_traced(ema) and not 0 <= ema < 1:
        raise ArgumentError(f"ema is a decay of at least 0 and below 1, such as 0.999, not {ema}.")
