"""Plans, their steps, and running one from start to end."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.errors import ArgumentError, DataError, Error, FormatError
from jaxflow.graph.graphdef.nodes import Node, Tensor, tensor_name
from jaxflow.graph.graphdef.ops import NEVER_RUN, OPS, SIZE_ARITHMETIC
from jaxflow.graph.graphdef.values import NeedsValue, as_value, is_symbolic, known, operand
from jaxflow.graph.graphdef.wide_integers import may_outgrow_32_bits, warn_if_narrowed


@dataclass(frozen=True)
class Context:
    """What every step can reach. `call(plan, context, args)` runs a branch, a loop's body or a function."""

    params: dict[str, Any]
    seed: Any
    call: Callable[..., list[Any]]
    on_host: bool = False

    def at_iteration(self, index: Any) -> "Context":
        """The context of one pass of a loop, whose random ops draw afresh."""
        index = index.astype(np.uint32) if isinstance(index, jax.Array) else np.uint32(index)
        return dataclasses.replace(self, seed=self.seed * np.uint32(2654435761) + index + np.uint32(1))


class Step:
    """One node, or a whole conditional or loop. `outputs` maps the tensors wanted of it to its results."""

    def __init__(self, node: Node, inputs: Sequence[Tensor], plans: Sequence["Plan"] = ()) -> None:
        self.node, self.inputs, self.plans = node, tuple(inputs), tuple(plans)
        self.outputs: dict[Tensor, int] = {}
        # Which result each tensor is, where that is not its output number.
        self.positions: dict[Tensor, int] = {}

    def want(self, tensor: Tensor) -> None:
        """Make `tensor` one of its outputs."""
        self.outputs[tensor] = self.positions.get(tensor, tensor[1])

    @property
    def suits_host(self) -> bool:
        """Whether it can run in NumPy, with nothing to compile."""
        return True

    @property
    def certain_plans(self) -> Sequence["Plan"]:
        """The plans inside it that cannot be passed over."""
        return self.plans

    def compute(self, context: Context, args: list[Any]) -> Sequence[Any]:
        """Its results."""
        raise NotImplementedError

    def run(self, context: Context, values: dict[Tensor, Any]) -> None:
        """Add its outputs to `values`."""
        args = [values[tensor] for tensor in self.inputs]
        try:
            results = self.compute(context, args)
        except NeedsValue as need:
            need.node = need.node or self.node
            raise
        except Error:
            raise
        except (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError) as error:
            given = ", ".join(f"{arg.dtype}{list(arg.shape)}" for arg in args if hasattr(arg, "shape"))
            raise DataError(f"The graph's {self.node} cannot take ({given}): {error}") from error
        for tensor, index in self.outputs.items():
            if index >= len(results):
                raise ArgumentError(
                    f"There is no tensor {tensor_name(tensor)!r}: {self.node} has {len(results)} output(s)."
                )
            if results[index] is None:
                raise DataError(
                    f"{tensor_name(tensor)!r} has no value: it starts a branch that is not taken."
                )
            values[tensor] = results[index]


class Kernel(Step):
    """A node with an entry in the table of ops."""

    @property
    def suits_host(self) -> bool:
        return OPS[self.node.op].where in ("anywhere", "host")

    def compute(self, context: Context, args: list[Any]) -> Sequence[Any]:
        op, node = OPS[self.node.op], self.node
        if op.where == "host":
            if any(isinstance(arg, jax.core.Tracer) or is_symbolic(arg) for arg in args):
                raise NeedsValue
            args = [np.asarray(arg) for arg in args]
        elif context.on_host:
            args = [np.asarray(arg) if _is_concrete(arg) else arg for arg in args]
        static = {index % len(args) for index in op.static if -len(args) <= index < len(args)}
        for index in static:
            args[index] = known(args[index]).tolist()
        operands = [index for index in range(len(args)) if index not in static]
        on_device = op.where in ("device", "random") or any(
            isinstance(args[index], jax.Array)
            or (is_symbolic(args[index]) and node.op not in SIZE_ARITHMETIC)
            for index in operands
        )
        if on_device:
            warn_if_narrowed(node)
            for index in operands:
                args[index] = args[index] if index in op.as_given else operand(args[index])
        if op.where == "anywhere":
            result = op.kernel(jnp if on_device else np, node, *args)
        elif op.where == "random":
            name = np.uint32(zlib.crc32(node.full_name.encode()))
            result = op.kernel(jax.random.fold_in(jax.random.key(context.seed), name), node, *args)
        else:
            result = op.kernel(node, *args)
        return [as_value(value) for value in (result if isinstance(result, list | tuple) else [result])]


class Constant(Step):
    """A Const node: one of the weights, or a value known while compiling."""

    def compute(self, context: Context, args: list[Any]) -> Sequence[Any]:
        weight = context.params.get(self.node.full_name)
        return [self.node["value"] if weight is None else weight]


class Missing(Step):
    """A node whose op is not in the table."""


@dataclass(eq=False)
class Plan:
    """The steps, in order, that lead from `inputs` to `outputs`."""

    inputs: tuple[Tensor, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Tensor, ...]
    cache: dict[Any, Any] = field(default_factory=dict)

    @functools.cached_property
    def size(self) -> int:
        """The number of steps, with every function written out where it is called."""
        return sum(1 + sum(plan.size for plan in step.plans) for step in self.steps)

    @functools.cached_property
    def lacks_ops(self) -> bool:
        """Whether it is certain to reach an op that is not in the table."""
        return any(
            isinstance(step, Missing) or any(plan.lacks_ops for plan in step.certain_plans)
            for step in self.steps
        )

    @functools.cached_property
    def needs_wide_integers(self) -> bool:
        """Whether 32 bits may be too few for an integer that it computes."""
        return any(
            may_outgrow_32_bits(step.node) or any(plan.needs_wide_integers for plan in step.plans)
            for step in self.steps
        )

    def missing_nodes(self) -> Iterable[Node]:
        """Its nodes whose ops are not in the table, in every branch."""
        for step in self.steps:
            if isinstance(step, Missing):
                yield step.node
            for plan in step.plans:
                yield from plan.missing_nodes()

    def check_ops(self) -> None:
        """Report together all the ops that it needs and cannot run."""
        if not self.lacks_ops:
            return
        nodes = {node.op: node for node in self.missing_nodes()}
        lines = []
        for refused, what in (
            (False, "are not supported"),
            (True, "touch files or run code, and are never run"),
        ):
            found = [
                f"{op} (node {node.full_name!r})"
                for op, node in nodes.items()
                if (op in NEVER_RUN) == refused
            ]
            if found:
                lines.append(f"The fetches need ops that {what}: {', '.join(sorted(found))}.")
        if any("Variable" in op or op == "VarHandleOp" for op in nodes):
            lines.append("The graph still has variables: freeze it first.")
        raise FormatError("\n".join([*lines, "Feed those nodes' outputs, or fetch tensors before them."]))


def evaluate(plan: Plan, context: Context, args: Sequence[Any]) -> list[Any]:
    """The outputs of `plan`, with every step traced into the current program."""
    plan.check_ops()
    values = dict(zip(plan.inputs, args, strict=True))
    for step in plan.steps:
        step.run(context, values)
    return [values[tensor] for tensor in plan.outputs]


def steps_for(steps: Sequence[Step], wanted: Iterable[Tensor], have: Collection[Tensor] = ()) -> list[Step]:
    """Those of `steps` that lead to the `wanted` tensors from the ones that we `have`."""
    pending, chosen = {tensor for tensor in wanted if tensor not in have}, []
    for step in reversed(steps):
        if not pending.isdisjoint(step.outputs):
            chosen.append(step)
            pending.update(tensor for tensor in step.inputs if tensor not in have)
    return chosen[::-1]


def _is_concrete(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
