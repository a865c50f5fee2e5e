"""Running a plan as compiled stages, with the host between them where a value is needed.

Most graphs are one stage. Tracing finds the steps that cannot be compiled: those on strings, those whose
result varies in size, and those whose shape depends on data. They run in NumPy, and so does whatever after
them can, which keeps a new size from costing a new compilation.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxflow.graph.graphdef.nodes import Tensor
from jaxflow.graph.graphdef.steps import Context, Plan, Step, evaluate, steps_for
from jaxflow.graph.graphdef.values import NeedsValue, is_symbolic, operand
from jaxflow.graph.program import Place

# The most elements in an input that is compiled in, once for each value, when a shape depends on it.
MAX_COMPILED_IN = 16

Values = dict[Tensor, Any]


def run_plan(
    plan: Plan, params: Any, seed: Any, args: Sequence[Any], place: Place, *, from_host: bool = False
) -> list[Any]:
    """The outputs of `plan`. `from_host` says that the sizes of `args` may differ from call to call."""
    plan.check_ops()

    def call(inner: Plan, context: Context, args: Sequence[Any]) -> list[Any]:
        return run_plan(inner, params, context.seed, args, place, from_host=True)

    values = dict(zip(plan.inputs, args, strict=True))
    blocked: frozenset[Step] = frozenset()
    from_host = from_host or not all(map(_fits_device, args))
    while True:
        if from_host:
            for step in _rest(plan, values).host_steps(blocked):
                step.run(Context(params, seed, call, on_host=True), values)
        rest = _rest(plan, values)
        if not rest.steps:
            return [values[tensor] for tensor in plan.outputs]
        values = {tensor: values[tensor] for tensor in rest.reads}
        blocked, from_host = rest.run_stage(params, seed, values, place), True


def _rest(plan: Plan, values: Values) -> "_Rest":
    have = frozenset(values)
    if have not in plan.cache:
        plan.cache[have] = _Rest(plan, have)
    return plan.cache[have]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Found:
    """What tracing a stage found: the steps that must wait, and the values that needed no device."""

    blocked: frozenset[Step]
    known: Values


class _CompileIn(Exception):
    """Tracing found inputs that must be known, and starts again."""


class _Rest:
    """What is left of a plan once some tensors have values."""

    def __init__(self, plan: Plan, have: frozenset[Tensor]) -> None:
        self.outputs = plan.outputs
        self.steps = steps_for(plan.steps, plan.outputs, have)
        self.reads = sorted(have.intersection(_read(self.steps) | set(plan.outputs)))
        self._compiled_in: set[Tensor] = set()
        self._stage = jax.jit(self._trace, static_argnums=0)
        self.host_steps = functools.cache(self._host_steps)

    @functools.cached_property
    def _constants(self) -> set[Step]:
        """Steps on constants alone. Whoever needs them repeats them, so no stage has to return them."""
        return set(_reachable([step for step in self.steps if step.suits_host], set()))

    def _host_steps(self, blocked: frozenset[Step]) -> list[Step]:
        ready = _reachable([s for s in self.steps if s.suits_host or s in blocked], set(self.reads))
        wanted = [t for step in ready if step in blocked or step not in self._constants for t in step.outputs]
        return steps_for(ready, [*wanted, *self.outputs], self.reads)

    def run_stage(self, params: Any, seed: Any, values: Values, place: Place) -> frozenset[Step]:
        """Add to `values` what one compiled program can compute, and return the steps that stopped it."""
        while True:
            traced, fixed, withheld = {}, [], []
            for tensor, value in values.items():
                if not _fits_device(value):
                    withheld.append(tensor)
                elif tensor in self._compiled_in and not isinstance(value, jax.core.Tracer):
                    fixed.append((tensor, value.dtype, value.shape, np.asarray(value).tobytes()))
                else:
                    traced[tensor] = jax.tree.map(operand, value)
            eligible = [t for t in traced if _is_small(values[t])]
            try:
                static = (tuple(fixed), tuple(withheld), frozenset(eligible))
                computed, found = self._stage(static, params, seed, place(traced))
            except _CompileIn as request:
                self._compiled_in.update(request.args[0])
            else:
                values.update(computed | found.known)
                return found.blocked

    def _trace(self, static: Any, params: Any, seed: Any, traced: Values) -> tuple[Values, _Found]:
        fixed, withheld, eligible = static
        values = traced | {t: np.frombuffer(data, dtype).reshape(shape) for t, dtype, shape, data in fixed}
        context, blocked, waiting = Context(params, seed, evaluate), set(), []
        for step in self.steps:
            absent = [tensor for tensor in step.inputs if tensor not in values]
            try:
                if not absent:
                    step.run(context, values)
                    continue
                if all(tensor in withheld for tensor in absent):
                    blocked.add(step)
            except NeedsValue as need:
                sources = self._sources([t for t in step.inputs if values[t] is need.value], values)
                if sources and sources <= eligible:
                    raise _CompileIn(sources) from None
                blocked.add(step)
            waiting.append(step)
        repeated = {t for step in self._constants for t in step.outputs} if waiting else set()
        wanted = ((_read(waiting) - repeated) | set(self.outputs)).intersection(values).difference(self.reads)
        computed = {t: jax.tree.map(operand, values[t]) for t in wanted if _has_tracer(values[t])}
        return computed, _Found(frozenset(blocked), {t: values[t] for t in wanted if t not in computed})

    def _sources(self, tensors: list[Tensor], values: Values) -> set[Tensor]:
        """The inputs and weights whose values `tensors` were computed from."""
        pending = set(tensors)
        for step in reversed(self.steps):
            made = pending.intersection(step.outputs)
            if made and (traced := [t for t in step.inputs if _has_tracer(values[t])]):
                pending = (pending - made).union(traced)
        return pending


def _reachable(steps: Sequence[Step], have: set[Tensor]) -> list[Step]:
    reached = []
    for step in steps:
        if have.issuperset(step.inputs):
            reached.append(step)
            have.update(step.outputs)
    return reached


def _read(steps: Sequence[Step]) -> set[Tensor]:
    return {tensor for step in steps for tensor in step.inputs}


def _fits_device(value: Any) -> bool:
    def fits(leaf: Any) -> bool:
        if leaf.dtype == object:
            return is_symbolic(leaf)
        return leaf.dtype.kind not in "fc" or jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype

    return all(map(fits, jax.tree.leaves(value)))


def _is_small(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_array and value.size <= MAX_COMPILED_IN and value.dtype != object


def _has_tracer(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
