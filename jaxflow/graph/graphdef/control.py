"""Calls, conditionals and loops, whichever form the graph wrote them in."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.errors import DataError, Error
from jaxflow.graph.graphdef.nodes import Node, Tensor
from jaxflow.graph.graphdef.ops.lists import TensorList
from jaxflow.graph.graphdef.steps import Context, Kernel, Plan, Step, steps_for
from jaxflow.graph.graphdef.values import NeedsValue, is_known, is_symbolic, known, operand

MAX_COUNTED = 4096
MAX_UNROLLED = 256
MAX_HOST_ITERATIONS = 1_000_000


@dataclass(frozen=True)
class Body:
    """A plan inside a step. `slots` says which of the step's arguments each input of the plan is."""

    plan: Plan
    slots: tuple[int, ...]

    def __call__(self, context: Context, args: Sequence[Any]) -> list[Any]:
        return context.call(self.plan, context, [args[slot] for slot in self.slots])


class Call(Step):
    """A call of a library function."""

    def __init__(self, node: Node, inputs: Sequence[Tensor], body: Body) -> None:
        super().__init__(node, inputs, [body.plan])
        self.body = body

    def compute(self, context: Context, args: list[Any]) -> Sequence[Any]:
        return self.body(context, args)


class Conditional(Step):
    """The branch that the first argument chooses: false then true, or by number for a Case."""

    def __init__(self, node: Node, inputs: Sequence[Tensor], branches: Sequence[Body]) -> None:
        super().__init__(node, inputs, [branch.plan for branch in branches])
        self.branches = branches

    @property
    def certain_plans(self) -> Sequence[Plan]:
        return ()

    def compute(self, context: Context, args: list[Any]) -> Sequence[Any]:
        choice = operand(args[0]) if is_symbolic(args[0]) else args[0]
        if not isinstance(choice, jax.core.Tracer):
            return self.branches[int(self._index(np, known(choice)))](context, args)
        if context.on_host:
            raise NeedsValue(choice)
        branches = [lambda body=body: jax.tree.map(operand, body(context, args)) for body in self.branches]
        try:
            return jax.lax.switch(self._index(jnp, choice), branches)
        except (Error, TypeError) as error:
            # The branches differ in shape, or one fails, and it may be the one that is not taken.
            raise NeedsValue(choice) from error

    def _index(self, xp: Any, choice: Any) -> Any:
        last = len(self.branches) - 1
        if self.node.op.endswith("Case"):
            return xp.where((choice < 0) | (choice > last), last, choice)
        return (choice.astype(bool) if choice.ndim == 0 else xp.asarray(choice.size > 0)).astype(np.int32)


class Merge(Conditional):
    """A conditional in the Switch and Merge form. Its second output is the number of the live input."""

    def __init__(self, node: Node, inputs: Sequence[Tensor], branches: Sequence[Body], flipped: bool) -> None:
        super().__init__(node, inputs, branches)
        self.flipped = flipped

    def compute(self, context: Context, args: list[Any]) -> Sequence[Any]:
        return [*super().compute(context, args), (args[0] != np.asarray(self.flipped)).astype(np.int32)]


class Loop(Step):
    """A while loop. The body's outputs replace the arguments at `changing`, and it returns all arguments.

    The outputs of the `test` are conditions that must all hold for another pass.
    """

    def __init__(
        self, node: Node, inputs: Sequence[Tensor], test: Body, body: Body, changing: Sequence[int]
    ) -> None:
        super().__init__(node, inputs, [test.plan, body.plan])
        self.test, self.body, self.changing = test, body, changing

    @property
    def suits_host(self) -> bool:
        return all(step.suits_host for plan in self.plans for step in plan.steps)

    def compute(self, context: Context, args: list[Any]) -> Sequence[Any]:
        if context.on_host:
            return self._in_python(context, args, MAX_HOST_ITERATIONS)
        count, is_exact = self._count(context, args)
        if count == 0:
            return args
        try:
            return self._compiled(context, args, count, is_exact)
        except NeedsValue:
            if count is None or not is_exact or count > MAX_UNROLLED:
                raise
        return self._in_python(context, args, count)  # The body may need only its counter's value.

    def _with(self, args: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        changed = dict(zip(self.changing, state, strict=True))
        return [changed.get(slot, arg) for slot, arg in enumerate(args)]

    def _in_python(self, context: Context, args: list[Any], limit: int) -> list[Any]:
        for index in range(limit + 1):
            if not all(known(condition) for condition in self.test(context, args)):
                return args
            args = self._with(args, self.body(context.at_iteration(index), args))
        raise DataError(f"The loop at {self.node} has not ended after {limit:,} passes.")

    def _count(self, context: Context, args: list[Any]) -> tuple[int | None, bool]:
        """A bound on the number of passes from the known values alone, and whether it is the number."""
        is_exact = True
        test_steps, body_steps = self.test.plan.steps, self.body.plan.steps
        for count in range(MAX_COUNTED):
            conditions, test_steps = _known_outputs(self.test, test_steps, context, args)
            decided = [bool(condition) for condition in conditions if condition is not None]
            is_exact &= len(decided) == len(conditions)
            if not decided:
                break
            if not all(decided):
                return count, is_exact
            state, body_steps = _known_outputs(self.body, body_steps, context, args)
            after = self._with(args, state)
            if is_exact and all(_same(args[slot], after[slot]) for slot in self.changing):
                raise DataError(f"The loop at {self.node} never ends.")
            args = after
        return None, False

    def _compiled(self, context: Context, args: list[Any], count: int | None, is_exact: bool) -> list[Any]:
        def more(carry: Any) -> Any:
            conditions = self.test(context, self._with(args, carry[1]))
            return jnp.all(jnp.stack([jnp.asarray(operand(c), bool).reshape(()) for c in conditions]))

        def advance(carry: Any) -> Any:
            state = _carried(self.body(context.at_iteration(carry[0]), self._with(args, carry[1])))
            if _layout(state) != _layout(carry[1]):
                raise NeedsValue
            return carry[0] + 1, state

        start = (np.int32(0), _carried(self._filled(context, args)))
        if count is None:
            return self._with(args, jax.lax.while_loop(more, advance, start)[1])

        # Unlike a while_loop, a scan has a gradient.
        def scanned(carry: Any, _: None) -> Any:
            return advance(carry) if is_exact else jax.lax.cond(
                more(carry), advance, lambda c: c, carry
            ), None

        return self._with(args, jax.lax.scan(scanned, start, length=count)[0][1])

    def _filled(self, context: Context, args: list[Any]) -> list[Any]:
        """The first state, with zeros in each empty list, shaped like what the body will write there."""
        state = [args[slot] for slot in self.changing]
        empty = [isinstance(value, TensorList) and value.item_shape() is None for value in state]
        if not any(empty):
            return state

        def once(others: list[Any]) -> Any:
            given = iter(others)
            first = [value if is_empty else next(given) for value, is_empty in zip(state, empty, strict=True)]
            return list(itertools.compress(self.body(context, self._with(args, first)), empty))

        others = _carried([value for value, is_empty in zip(state, empty, strict=True) if not is_empty])
        written = iter(jax.eval_shape(lambda others: jax.tree.map(operand, once(others)), others))
        return [
            value.with_item_shape(next(written).item_shape()) if is_empty else value
            for value, is_empty in zip(state, empty, strict=True)
        ]


def _known_outputs(
    body: Body, steps: Sequence[Step], context: Context, args: Sequence[Any]
) -> tuple[list[Any], Any]:
    """The outputs that follow from small known arguments (`None` for the rest), and the steps to them."""
    pairs = zip(body.plan.inputs, (args[slot] for slot in body.slots), strict=True)
    values = {tensor: value for tensor, value in pairs if _is_small(value)}
    for step in steps:
        is_simple = not step.plans and (not isinstance(step, Kernel) or step.suits_host)
        if is_simple and all(_is_small(values.get(tensor)) for tensor in step.inputs):
            step.run(context, values)
    outputs = [values[tensor] if _is_small(values.get(tensor)) else None for tensor in body.plan.outputs]
    found = [tensor for tensor, value in zip(body.plan.outputs, outputs, strict=True) if value is not None]
    return outputs, steps_for(steps, found)


def _is_small(value: Any) -> bool:
    return is_known(value) and value.size <= 64


def _same(before: Any, after: Any) -> bool:
    return before is after or (is_known(before) and is_known(after) and np.array_equal(before, after))


def _carried(state: Sequence[Any]) -> list[Any]:
    dense = [value.dense() if isinstance(value, TensorList) else value for value in state]
    return jax.tree.map(lambda value: jnp.asarray(operand(value)), dense)


def _layout(state: Sequence[Any]) -> Any:
    return jax.tree.structure(state), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state)]
