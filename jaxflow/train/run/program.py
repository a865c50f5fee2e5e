"""The compiled program that takes many steps in one dispatch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxflow.core.errors import UsageError
from jaxflow.data.readers.feed import Batches
from jaxflow.train.aliases import (
    Array,
    Batch,
    Logs,
    Metrics,
    Params,
    PyTree,
    Ranks,
    Shapes,
    State,
    StepInputs,
)
from jaxflow.train.metrics.metric import Mean, ranks_of
from jaxflow.train.model.staleness import Watch
from jaxflow.train.run import windows
from jaxflow.train.run.counted import counted_loop
from jaxflow.train.run.windows import Carried, Table, Window
from jaxflow.train.scoring.totals import Scores, Totals, add_scores, empty_totals, figures_of, has_diverged
from jaxflow.train.scoring.weights import count_rows
from jaxflow.train.state import joined_state, parted_state
from jaxflow.train.trees import shapes_of

# step(state, batch, index within the epoch, step inputs) -> (state, scores)
Step = Callable[[State, Batch, Array, StepInputs], tuple[State, Scores]]
# advance(state, totals or None before the first step, batch, step inputs) -> (state, totals, scores)
Advance = Callable[[State, Totals | None, Batch, StepInputs], tuple[State, Totals, Scores]]

MAX_STEPS = 256
# The arithmetic in one dispatch: a fraction of a second, so that progress and Ctrl-C stay prompt.
CPU_FLOPS, ACCELERATOR_FLOPS = 2e10, 5e12
# A GPU asks the host at every turn of a loop whose count is not compiled in. So accelerators loop this
# many times or once: enough to hide the cost of a dispatch, and leaving few steps to be taken singly.
COUNTED_STEPS = 16


class Mode(NamedTuple):
    """The choices that each make a program of their own."""

    looped: bool  # False: one step, with no loop around it
    steps: int | None  # in a dispatch, or None for any number
    step_logs: bool  # also return the totals of the last step alone
    halts: bool  # take no step after one whose loss is not finite
    shardings: tuple[NamedSharding, ...] | None  # that of the totals, then of each leaf of the state


class Plan(NamedTuple):
    """What tracing one step shows."""

    state: Shapes
    totals: Totals  # empty
    looped: bool
    counts: tuple[int, ...] | None  # the steps that a dispatch may take, most first; None for any number
    steps: int  # between two waits for the device
    weighted: bool  # whether the step sets `Scores.hid_nan`
    has_gradients: bool

    def carried(self, step: int, every: int | None) -> Carried | None:
        """What a training program is first given for step logs, or None if it is compiled without them.

        Keeping the gradients for their norm costs a small model on a CPU up to a tenth, even in steps with no log.
        """
        return windows.first_carried(self.totals, step, every) if every else None

    def count_for(self, steps: int) -> int | None:
        """The `Mode.steps` of the next dispatch, when `steps` are to be taken."""
        return None if self.counts is None else next(count for count in self.counts if count <= steps)


class Tally(NamedTuple):
    """What each step hands to the next, besides the state."""

    totals: Totals
    hid_nan: Array  # whether any step's `Scores.hid_nan` was set; None without weights
    last: Totals | None = None  # of the latest step alone, with `Mode.step_logs`
    carried: Carried | None = None  # for step logs, if the program has them
    table: Table | None = None  # the windows of this dispatch, if so


class StepProgram:
    """The compiled loops over a step. With a `watch`, they raise once a variable that the step reads changes."""

    def __init__(self, advance: Advance, metrics: Metrics, watch: Watch | None = None) -> None:
        self._advance, self._metrics, self._watch = advance, metrics, watch
        self.run = jax.jit(self._run, static_argnums=0, donate_argnums=1)
        # For each device or sharding, what keeps `run`'s bounds there, so that later runs need not send them.
        self.bounds: dict[object, Callable[[int, int], jax.Array]] = {}
        self._first = jax.jit(lambda batches: batches.at(0))
        self._trace = jax.jit(advance).trace

    def check_current(self, state: State, inputs: StepInputs) -> None:
        """Raise if what was compiled no longer is what the user's functions compute."""
        if self._watch is not None:
            self._watch.check(state, inputs)

    def result(self, totals: Totals) -> Logs:
        return self.results([jax.device_get(totals)])[0]

    def results(self, many: list[Totals]) -> list[Logs]:
        """The figures of totals that are on the host."""
        with jax.transfer_guard("allow"):  # a user's metric may compute its result with jax.numpy
            return [self._figures(totals) for totals in many]

    def _figures(self, totals: Totals) -> Logs:
        return figures_of(totals, self._metrics)

    def ranks(self, totals: Totals) -> Ranks:
        """The names that `result` will give, each with its number of axes."""
        names = [f"{name}_loss" for name in totals.losses if name]
        ranks = dict.fromkeys(["loss"] * bool(totals.losses) + names + sorted(totals.logs), 0)
        return ranks | ranks_of(self._metrics)

    def batch_shapes(self, batches: Batches) -> Shapes:
        return shapes_of(self._first.eval_shape(batches))

    def one_run(self, batch: Shapes) -> Shapes:
        """The shapes of one run's part of a batch."""
        return batch

    def each_run(self, function: Callable) -> Callable:
        """A function of one run's arrays, as one of the program's."""
        return function

    def plan(self, state: State, batch: Shapes, inputs: StepInputs, platform: str) -> Plan:
        """Trace one step, and choose how to run it by a rule that no timing enters."""
        shapes = shapes_of(state), None, batch, shapes_of(inputs)
        traced = self._trace(*shapes) if self._watch is None else self._watch.trace(self._trace, *shapes)
        after, totals, scores = traced.out_info
        _check_carried(state, after)
        with jax.transfer_guard("allow"):  # a user's metric may make its first state with jax.numpy
            empty = jax.device_get(empty_totals(scores, self._metrics))
        empty = jax.tree.map(
            lambda zero, like: np.broadcast_to(zero, like.shape).astype(like.dtype), empty, totals
        )
        flops, convolves = _work(traced.jaxpr)
        budget = CPU_FLOPS if platform == "cpu" else ACCELERATOR_FLOPS
        steps = max(1, min(MAX_STEPS, int(budget / max(flops, 1))))
        # XLA's CPU convolutions can be much slower inside a loop, and an accelerator's long steps need none.
        looped = not convolves if platform == "cpu" else steps >= COUNTED_STEPS
        counts = (1,) if not looped else None if platform == "cpu" else (COUNTED_STEPS, 1)
        weighted, has_gradients = scores.hid_nan is not None, scores.gradients is not None
        return Plan(after, empty, looped, counts, steps, weighted, has_gradients)

    def _run(
        self,
        mode: Mode,
        state: State,
        tally: Tally,
        inputs: StepInputs,
        batches: Batches,
        bounds: Array,
        frozen: Params = None,
    ) -> tuple[State, Tally]:
        """`bounds[1]` steps from batch `bounds[0]`. All counts have one loop body, so any cut gives the same bits.

        `state` and `frozen` are those of `parted_state`.
        """

        def step(taken: Array, kept: State, before: Tally) -> tuple[State, Tally]:
            given, base, step_inputs = jax.tree.map(_in_memory, (kept, frozen, inputs))
            batch = batches.at(bounds[0] + taken)
            state, totals, scores = self._advance(
                joined_state(given, base), before.totals, batch, step_inputs
            )
            state = parted_state(state)[0]
            after = Tally(
                totals._replace(diverged=has_diverged(scores)) if mode.halts else totals,
                None if before.hid_nan is None else before.hid_nan | scores.hid_nan.any(),
                add_scores(None, scores, self._metrics) if mode.step_logs else None,
                table=carried and self._with_step(before, carried, taken, batch, scores),
            )
            if mode.halts and mode.steps:  # such a dispatch cannot end early, so its steps are undone
                undo = functools.partial(jnp.where, before.totals.diverged)
                state, after = jax.tree.map(undo, (given, before), (state, after))
            return jax.tree.map(
                lambda new, old: _in_memory(new, jax.typeof(old).memory_space), state, kept
            ), after

        def goes_on(carry: tuple[Array, State, Tally]) -> Array:
            has_more = carry[0] < bounds[1]
            return has_more & ~carry[2].totals.diverged if mode.halts else has_more

        carried, last = tally.carried, tally.totals if mode.step_logs else None
        tally = Tally(tally.totals, tally.hid_nan, last, table=carried and carried.opened(mode.steps))
        if not mode.looped:
            state, tally = step(0, state, tally)
        elif mode.steps:
            state, tally = counted_loop(mode.steps, step, state, tally)
        else:
            start = np.int32(0), state, tally
            _, state, tally = jax.lax.while_loop(goes_on, lambda carry: (carry[0] + 1, *step(*carry)), start)
        if carried and tally.table:
            tally = tally._replace(carried=carried.after(bounds[1], tally.table))
        if mode.shardings is not None:
            leaves, structure = jax.tree.flatten(state)
            state = structure.unflatten(map(jax.lax.with_sharding_constraint, leaves, mode.shardings[1:]))
            tally = jax.lax.with_sharding_constraint(tally, mode.shardings[0])
        return state, tally

    def _with_step(
        self, before: Tally, carried: Carried, taken: Array, batch: Batch, scores: Scores
    ) -> Table:
        """The table of windows, with one more step in that which is under way."""
        assert before.table is not None
        row, phase = carried.place(taken)
        window = windows.unpacked(windows.row_of(before.table, row), windows.empty_window(before.totals))
        is_due, norm = phase + 1 == carried.clock[1], window.grad_norm
        if scores.gradients is not None:
            measure, unmeasured = self.each_run(windows.norm), np.zeros(norm.shape, np.float32)
            # A GPU would ask the host which branch to take, so it measures every step.
            norm = jax.lax.platform_dependent(
                scores.gradients,
                cpu=lambda x: jax.lax.cond(is_due, measure, lambda _: unmeasured, x),
                default=measure,
            )

        def add(totals: Totals, examples: Array, batch: Batch, scores: Scores) -> tuple[Totals, Array]:
            return add_scores(totals, scores, self._metrics), examples + jnp.float32(count_rows(batch))

        totals, examples = self.each_run(add)(window.totals, window.examples, batch, scores)
        return windows.with_row(before.table, row, Window(totals, examples, norm, is_due.astype(np.int32)))


def advancing(step: Step, metrics: Metrics) -> Advance:
    """`step`, followed by adding its scores to the totals."""
    # Jitted, so that planning and compiling share one trace; and a new function, so that no earlier call does.
    jitted = jax.jit(lambda *arguments: step(*arguments), inline=True)

    def advance(state: State, totals: Totals | None, batch: Batch, inputs: StepInputs) -> PyTree:
        state, scores = jitted(state, batch, jnp.int32(0) if totals is None else totals.steps, inputs)
        return state, add_scores(totals, scores, metrics), scores

    return advance


def step_program(step: Step, metrics: Metrics, functions: Sequence[object]) -> StepProgram:
    """The program of a step that calls these `functions` of the user's."""
    updates = [metric.fn if isinstance(metric, Mean) else metric.update for metric in metrics.values()]
    watch = Watch([*functions, *updates], lambda *shapes: jax.jit(advancing(step, metrics)).trace(*shapes))

    def checked(state: State, batch: Batch, index: Array, inputs: StepInputs) -> tuple[State, Scores]:
        watch.check(state, inputs)  # this runs when a new shape is traced
        return step(state, batch, index, inputs)

    return StepProgram(advancing(checked, metrics), metrics, watch)


def _in_memory(leaf: Array, space: object = jax.memory.Space.Device) -> Array:
    """A leaf may be kept in the host's memory, but a step computes in the device's."""
    return leaf if jax.typeof(leaf).memory_space == space else jax.device_put(leaf, space)


def _check_carried(before: State, after: State) -> None:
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
