"""What a `Trainer` computes, as pure functions of a state and a batch."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxflow.core.arguments import integer
from jaxflow.core.device import is_traced, strong
from jaxflow.core.errors import ArgumentError, UsageError, shown
from jaxflow.core.keys import Seed, fold, jax_key, seed_words
from jaxflow.data.saved.identity import program_identity
from jaxflow.train.aliases import Array, Batch, Json, Metrics, Params, PyTree, State
from jaxflow.train.metrics.labels import skipping_bad_labels
from jaxflow.train.model import average
from jaxflow.train.model.average import Decay
from jaxflow.train.model.gradient import Gradient, differentiate
from jaxflow.train.model.microbatches import Microbatches
from jaxflow.train.model.model import Model
from jaxflow.train.model.optimizer import Optimizer
from jaxflow.train.model.scorer import Scored, Scorer
from jaxflow.train.run.program import step_program
from jaxflow.train.scoring import sums
from jaxflow.train.scoring.gaps import hides_nan, without_gaps
from jaxflow.train.scoring.losses import class_weight_table
from jaxflow.train.scoring.totals import Scores, add_scores, total_loss
from jaxflow.train.state import Run, TrainState
from jaxflow.train.trees import parts_of


class TestInputs(NamedTuple):
    """The step inputs of an evaluation."""

    model: Model
    step: Array
    seed: Array


class TrainerSteps:
    """The steps that the arguments of a `Trainer` define, and their compiled programs."""

    def __init__(
        self,
        optimizer: Any,
        loss: PyTree,
        metrics: Any,
        objective: Any,
        ema: Decay | None,
        check_labels: bool,
        microbatches: int,
    ) -> None:
        self._optimizer, self._objective, self._ema = Optimizer(optimizer), objective, ema
        functions = [objective] if loss is None else list(parts_of(loss).values()) or [loss]
        _check_arguments(loss, objective, functions, metrics)
        if ema is not None:
            average.check_decay(ema)
        self.metrics: Metrics = {
            name: each if check_labels else skipping_bad_labels(each)
            for name, each in (metrics or {}).items()
        }
        self._parts = Microbatches(integer(microbatches, "microbatches", 1), self.metrics)
        self._training_scorer = Scorer(loss, objective, self.metrics, check_labels, training=True)
        self._testing_scorer = Scorer(loss, objective, self.metrics, check_labels, training=False)
        updating = self._optimizer.user_functions() + [ema] * callable(ema)
        self.training = step_program(self.train, self.metrics, functions + updating)
        self.testing = step_program(self.test, self.metrics, functions)
        self._identities: dict[object, tuple[Json, Json]] = {}

    def init(self, model: Model, seed: Seed) -> TrainState:
        check_model(model)
        # An optimiser makes its state from Python scalars, which a transfer guard would refuse.
        with jax.transfer_guard("allow"):
            model = jax.tree.map(lambda leaf: strong(jnp.asarray(leaf)), model)
            opt_state, words = self._optimizer.init(model._trained), seed_words(seed)
            scored = self._optimizer.scored_params(opt_state, model._trained)
            averages = self._ema is not None or scored is not None
            return TrainState(
                model=model,
                opt_state=opt_state,
                step=jax.device_put(np.int32(0)),
                epoch=jax.device_put(np.int32(0)),
                seed=jnp.asarray(words) if is_traced(seed) else jax.device_put(np.array(words)),
                lr_scale=jax.device_put(np.float32(1)),
                ema=average.first_average(model._trained) if averages else None,
                ema_state=self.first_ema_state(model),
            )

    def first_ema_state(self, model: Model) -> State:
        return None if self._ema is None else average.first_average(model.state)

    def _loss(
        self, model: Model, batch: Batch, key: jax.Array, step: Array, table: Array
    ) -> tuple[Array, Scored]:
        scored = self._scored(self._training_scorer, model, batch, key, step, table)
        return total_loss(scored.scores.losses), scored

    def _scored(
        self, scorer: Scorer, model: Model, batch: Batch, key: jax.Array, step: Array, table: Array = None
    ) -> Scored:
        score = functools.partial(scorer, step=step, classes=table)
        if self._parts.count == 1:
            return score(model, batch, key)
        return self._parts.scored(score, model, batch, key, scorer.training)

    def differentiate(self, model: Model, batch: Batch, step: Array, seed: Array, table: Array) -> Gradient:
        batch, key = without_gaps(batch, has_targets=self._objective is None), _key(seed, "train", step)
        if self._parts.count == 1:
            return differentiate(lambda model: self._loss(model, batch, key, step, table), model)
        score = functools.partial(self._training_scorer, step=step, classes=table)
        return self._parts.gradient(score, model, batch, key)

    def train(self, state: TrainState, batch: Batch, index: Array, table: Array) -> tuple[TrainState, Scores]:
        """One update. `table` has the class weights, or is None."""
        found = self.differentiate(state.model, batch, state.step, state.seed, table)
        params, opt_state = self._optimizer.step(found, state.opt_state, state.model._trained, state.lr_scale)
        model = found.updated(params)
        averages = self._averages(state, model, opt_state)
        scores = found.scored.scores
        if (hidden := hides_nan(found.scored.weighted)) is not None:
            scores = scores._replace(hid_nan=hidden & jnp.isfinite(found.value))
        state = TrainState(
            model, opt_state, state.step + 1, state.epoch, state.seed, state.lr_scale, *averages
        )
        return state, scores._replace(gradients=found.params)

    def _averages(self, before: TrainState, model: Model, opt_state: State) -> tuple[Params, State]:
        """`ema` and `ema_state`, once a step has made this model and optimiser's state."""
        scored = self._optimizer.scored_params(opt_state, model._trained)
        if self._ema is None:
            return None if scored is None else optax.tree.cast_like(scored, before.ema), before.ema_state
        count, new_count = map(self._optimizer.updates_made, (before.opt_state, opt_state))
        rate = average.rate_of(self._ema, before.step if count is None else count, new_count)
        return (
            average.moved_params(before.ema, model._trained if scored is None else scored, rate),
            None if before.ema_state is None else average.moved_state(before.ema_state, model.state, rate),
        )

    def test(self, nothing: State, batch: Batch, index: Array, inputs: TestInputs) -> tuple[State, Scores]:
        model, step, seed = inputs
        scored = self._scored(self._testing_scorer, model, batch, _key(seed, "test", index), step)
        return nothing, scored.scores._replace(hid_nan=None)

    def class_weights(self, class_weight: object) -> np.ndarray | None:
        if class_weight is not None and self._objective is not None:
            raise ArgumentError("class_weight needs a loss=. An objective applies its own weights.")
        return class_weight_table(class_weight)

    def describe(self, state: TrainState, batch: Batch, table: Array) -> Json:
        """What a checkpoint records of this trainer, to tell when it is resumed by another."""

        def update(params: Params, gradients: Params, *count: Array) -> State:
            opt_state = self._optimizer.init(params)
            updated = self._optimizer.update(gradients, opt_state, params, jnp.float32(1), optax.tree.sum)
            return (updated, self._ema(*count)) if callable(self._ema) else updated

        def score(model: Model, batch: Batch, step: Array) -> PyTree:
            with sums.in_float32():
                key = _key(np.zeros(2, np.uint32), "train", step)
                value, scored = self._loss(model, batch, key, step, None)
                return value, scored.model.state, add_scores(None, scored.scores, self.metrics)

        leaves, structure = jax.tree.flatten((state, batch))
        params, shapes = state.model._trained, (structure, *leaves)
        if shapes not in self._identities:
            self._identities[shapes] = (
                program_identity(update, params, params, *[state.step] * callable(self._ema)),
                program_identity(score, state.model, batch, state.step),
            )
        optimizer, step = self._identities[shapes]
        weights = None if table is None else table.astype(np.float32).tolist()
        ema = "a schedule" if callable(self._ema) else self._ema and float(self._ema)
        return {
            "optimizer": {"ema": ema, "program": optimizer},
            "step": {
                "metrics": sorted(self.metrics),
                "class_weight": weights,
                "microbatches": self._parts.count,
                "program": step,
            },
        }


def test_inputs(model: Model | TrainState, seed: Seed = 0) -> TestInputs:
    words = np.array(seed_words(seed))
    if isinstance(model, TrainState):
        return TestInputs(model.eval_model, model.step, words)
    check_model(model)
    return TestInputs(model, np.int32(0), words)


def _key(seed: Array, purpose: str, number: Array) -> jax.Array:
    return jax_key(fold((seed[0], seed[1]), purpose, number))


def check_model(model: PyTree) -> None:
    if not isinstance(model, Model):
        hint = "Wrap it with jf.Model(apply, params), Model.from_flax or Model.from_equinox."
        if isinstance(model, Run):
            hint = "Pass run.model, or run.state to carry on."
        raise UsageError(f"A Trainer takes a jf.Model, not {type(model).__name__}. {hint}")


def _check_arguments(loss: object, objective: object, functions: list, metrics: Any) -> None:
    if (loss is None) == (objective is None):
        raise ArgumentError("Give a Trainer either a loss or an objective.")
    if not all(map(callable, functions)):
        given = objective if loss is None else loss
        raise UsageError(f"A loss is a function, such as optax.squared_error, not {shown(given)}.")
    if not isinstance(metrics, Mapping | None):
        raise UsageError(
            f'metrics must be a dict such as {{"accuracy": jf.metrics.Accuracy()}}, not {shown(metrics)}.'
        )
    for name, metric in (metrics or {}).items():
        if not isinstance(name, str) or name == "loss":
            raise ArgumentError(f"{name!r} cannot be the name of a metric.")
        if isinstance(metric, type) or not all(
            hasattr(metric, part) for part in ("init", "update", "result")
        ):
            raise UsageError(
                f"The metric {name!r} must be an object with init, update and result, such as "
                f"jf.metrics.Accuracy() or jf.metrics.Mean(function), not {shown(metric)}."
            )
