"""The compiled program that takes many steps in one dispatch."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.errors import UsageError
from jaxflow.train.metrics.labels import SkippingBadLabels
from jaxflow.train.metrics.metric import Mean, Metric
from jaxflow.train.model.staleness import Watch
from jaxflow.train.scoring.totals import Scores, Totals, add_scores, empty_totals, has_diverged, results

# step(state, batch, index within the epoch, what no step changes) -> (state, scores)
Step = Callable[[Any, Any, Any, Any], tuple[Any, Scores]]

MAX_STEPS = 256
# The arithmetic in one dispatch: a fraction of a second, so that progress and Ctrl-C stay prompt.
CPU_FLOPS, ACCELERATOR_FLOPS = 2e10, 5e12


class Mode(NamedTuple):
    """The choices that each make a program of their own."""

    looped: bool  # False: one step, with no loop around it
    step_logs: bool  # also return the totals of the last step alone
    halts: bool  # take no step after one whose loss is not finite
    layout: tuple[Any, ...] | None  # the sharding of the totals, then of each leaf of the state
    weighted: bool = False  # also return whether any step's `Scores.hid_nan` was set


class Outline(NamedTuple):
    """What tracing one step shows."""

    state: Any
    totals: Totals
    looped: bool
    steps: int  # in one dispatch or, if not looped, between two waits for the device
    weighted: bool


class Program:
    """A step, its metrics, and the compiled loops over it.

    `functions` are the user's that the step calls. If a variable that they read changes, the program raises.
    """

    def __init__(self, step: Step, metrics: Mapping[str, Any], functions: Sequence[Any] = ()) -> None:
        self._step = step
        updates = [metric.fn if isinstance(metric, Mean) else metric.update for metric in metrics.values()]
        self._watch = Watch([*functions, *updates], self._trace_afresh) if functions else None
        # Jitted, so that outlining the step and compiling it share one trace.
        self.step = jax.jit(self._checked_step, inline=True)
        self.metrics = metrics
        self.run = jax.jit(self._run, static_argnums=0, donate_argnums=1)
        # For each device or sharding, what keeps `run`'s bounds there, so that later runs need not send them.
        self.bounds: dict[Any, Callable[[int, int], jax.Array]] = {}
        self._first = jax.jit(lambda batches: batches.at(0))
        self._traced = jax.jit(self.advance)

    def advance(self, state: Any, totals: Any, batch: Any, fixed: Any) -> tuple[Any, Totals, Scores]:
        """One step. `totals` may be None, before the first."""
        state, scores = self.step(state, batch, jnp.int32(0) if totals is None else totals.steps, fixed)
        return state, add_scores(totals, scores, self.metrics), scores

    def afresh(self) -> "Program":
        """The same step, with nothing traced yet."""
        return Program(self._step, self.metrics)

    def check_current(self, state: Any, fixed: Any) -> None:
        """Raise if what was compiled no longer is what the user's functions compute."""
        if self._watch is not None:
            self._watch.check(state, fixed)

    def empty(self, scores: Scores) -> Totals:
        return empty_totals(scores, self.metrics)

    def result(self, totals: Totals) -> dict[str, Any]:
        return results(totals, self.metrics)

    def figures(self, totals: Totals) -> dict[str, int]:
        """The names that `result` will give, each with its number of axes."""
        names = [f"{name}_loss" for name in totals.losses if name]
        ranks = dict.fromkeys(["loss"] * bool(totals.losses) + names + sorted(totals.logs), 0)
        for name, metric in self.metrics.items():
            ranks[name] = metric._rank() if isinstance(metric, Metric | SkippingBadLabels) else 0
        return ranks

    def batch_shapes(self, batches: Any) -> Any:
        return shapes_of(self._first.eval_shape(batches))

    def one_run(self, batch: Any) -> Any:
        """The shapes of one run's part of a batch."""
        return batch

    def outline(self, state: Any, batch: Any, fixed: Any, platform: str) -> Outline:
        """The shapes that a step returns, its empty totals, and the fixed rule for how to run it."""
        shapes, trace = (shapes_of(state), None, batch, shapes_of(fixed)), self._traced.trace
        traced = trace(*shapes) if self._watch is None else self._watch.trace(trace, *shapes)
        after, totals, scores = traced.out_info
        _check_carried(state, after)
        with jax.transfer_guard("allow"):  # a user's metric may make its first state with jax.numpy
            empty = jax.device_get(self.empty(scores))
        empty = jax.tree.map(
            lambda zero, like: np.broadcast_to(zero, like.shape).astype(like.dtype), empty, totals
        )
        flops, convolves = _work(traced.jaxpr)
        # XLA's CPU convolutions can be much slower inside a loop than alone.
        looped = not (platform == "cpu" and convolves)
        budget = CPU_FLOPS if platform == "cpu" else ACCELERATOR_FLOPS
        steps = max(1, min(MAX_STEPS, int(budget / max(flops, 1))))
        return Outline(after, empty, looped, steps, scores.hid_nan is not None)

    def _checked_step(self, state: Any, batch: Any, index: Any, fixed: Any) -> tuple[Any, Scores]:
        self.check_current(state, fixed)  # this runs when a new shape is traced
        return self._step(state, batch, index, fixed)

    def _trace_afresh(self, *shapes: Any) -> jax.stages.Traced:
        return self.afresh()._traced.trace(*shapes)

    def _run(self, mode: Mode, state: Any, totals: Totals, fixed: Any, batches: Any, bounds: Any) -> Any:
        """The steps from `bounds[0]` up to `bounds[1]`. These are traced, so any cut gives the same bits."""

        def body(carry: Any) -> Any:
            index, state, totals, last, hid_nan = carry
            state, totals, scores = self.advance(state, totals, batches.at(index), fixed)
            if mode.halts:
                totals = totals._replace(diverged=has_diverged(scores))
            if mode.step_logs:
                last = add_scores(None, scores, self.metrics)
            if mode.weighted:
                hid_nan |= scores.hid_nan.any()
            return index + 1, state, totals, last, hid_nan

        def goes_on(carry: Any) -> Any:
            index, _, totals, *_ = carry
            return (index < bounds[1]) & ~totals.diverged if mode.halts else index < bounds[1]

        carry = (
            bounds[0],
            state,
            totals,
            totals if mode.step_logs else None,
            np.False_ if mode.weighted else None,
        )
        _, state, totals, last, hid_nan = (
            jax.lax.while_loop(goes_on, body, carry) if mode.looped else body(carry)
        )
        if mode.layout is not None:
            leaves, structure = jax.tree.flatten(state)
            state = structure.unflatten(map(jax.lax.with_sharding_constraint, leaves, mode.layout[1:]))
            totals, last, hid_nan = jax.lax.with_sharding_constraint((totals, last, hid_nan), mode.layout[0])
        return state, totals, last, hid_nan


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def _check_carried(before: Any, after: Any) -> None:
    if jax.tree.structure(before) != jax.tree.structure(after):
        raise UsageError(
            "A step must return a state with the structure it was given, but "
            f"{jax.tree.structure(before)} became {jax.tree.structure(after)}."
        )
    for (path, old), new in zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True):
        if old.shape != new.shape:
            raise UsageError(
                f"A step must keep the shapes in its state, but state{jax.tree_util.keystr(path)} went "
                f"from {old.shape} to {new.shape}."
            )


def _work(jaxpr: Any) -> tuple[float, bool]:
    """Roughly the arithmetic in a traced program, and whether it has a convolution."""
    flops, convolves = 0.0, False
    for equation in jaxpr.eqns:
        size = sum(math.prod(getattr(output.aval, "shape", ())) for output in equation.outvars)
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            size *= 2 * math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        elif equation.primitive.name == "conv_general_dilated":
            kernel = equation.invars[1].aval.shape
            size *= 2 * math.prod(kernel) / max(kernel[equation.params["dimension_numbers"].rhs_spec[0]], 1)
            convolves = True
        flops += size
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    inner_flops, inner_convolves = _work(inner)
                    flops += inner_flops * equation.params.get("length", 1)
                    convolves |= inner_convolves
    return flops, convolves
