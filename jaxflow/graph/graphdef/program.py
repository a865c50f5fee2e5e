"""A frozen graph as the program of a `Function`: names, feeds and fetches."""

import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.device import inside_jit, is_traced, narrow
from jaxflow.core.errors import ArgumentError, DataError, FormatError, TraceError, listing
from jaxflow.core.spec import Spec
from jaxflow.graph.feeds import check_shape, conform, unknown_name
from jaxflow.graph.graphdef.nodes import STRING, Node, Tensor, parse_tensor, tensor_name
from jaxflow.graph.graphdef.ops import NEVER_RUN, OPS, output_dtype
from jaxflow.graph.graphdef.ops.lists import TensorList
from jaxflow.graph.graphdef.planning import CONTROL_OPS, PLACEHOLDERS, Planner
from jaxflow.graph.graphdef.reading import GraphFile
from jaxflow.graph.graphdef.staging import run_plan
from jaxflow.graph.graphdef.steps import Plan
from jaxflow.graph.graphdef.values import NeedsValue, device_dtype, is_text, operand
from jaxflow.graph.program import Place

_INPUT_OPS = (*PLACEHOLDERS, "PlaceholderWithDefault")
_NO_RESULT = ("Const", "NoOp", "Assert", *_INPUT_OPS)
# Building a loop leaves some of these unread.
_LEFTOVERS = ("TensorArrayV3", "TensorListReserve", "TensorListFromTensor", "EmptyTensorList")
_VARIANT = 21  # the DataType of a TensorList
# Before this producer version, a placeholder's empty shape meant an unknown one.
_SCALAR_SHAPES_SINCE = 22


class GraphProgram:
    """Runs any part of a graph, keeping a plan for each choice of feeds and fetches."""

    def __init__(self, file: GraphFile, inputs: Any, outputs: Any) -> None:
        self._file, self._nodes = file, file.graph.nodes
        functions: dict[str, Planner] = {}
        functions.update({name: Planner(graph, functions) for name, graph in file.functions.items()})
        self._planner = Planner(file.graph, functions)
        self._plans: dict[Any, Plan] = {}
        self.outputs = tuple(self._names(outputs) if outputs is not None else self._unread())
        if inputs is None:
            read = file.graph.reached_from(map(self._tensor, self.outputs))
            inputs = [name for name, node in self._nodes.items() if node.op in PLACEHOLDERS and name in read]
        self.inputs = {name: self._spec(self._tensor(name)) for name in self._names(inputs)}

    def run(
        self, params: Any, feeds: Mapping[str, Any], fetches: Sequence[str], seed: Any, place: Place
    ) -> list[Any]:
        fed = {self._tensor(name): value for name, value in feeds.items()}
        if len(fed) < len(feeds):
            raise ArgumentError(f"One tensor is fed under two names, among {listing(feeds)}.")
        plan = self._plan(tuple(map(self._tensor, fetches)), frozenset(fed))
        plan.check_ops()
        if unfed := [self._describe(tensor_name(tensor)) for tensor in plan.inputs if tensor not in fed]:
            raise ArgumentError(f"Fetching {listing(fetches)} needs a value for: {'; '.join(unfed)}.")
        args = [self._feed(tensor, fed[tensor]) for tensor in plan.inputs]
        seed = seed.astype(np.uint32) if isinstance(seed, jax.Array) else np.uint32(seed % 2**32)
        try:
            # TensorFlow broadcasts across ranks, and overflows and divides by zero in silence.
            with jax.numpy_rank_promotion("allow"), np.errstate(all="ignore"):
                if plan.needs_wide_integers and not (is_traced((params, seed, args)) or inside_jit()):
                    values = self._run_wide(plan, params, seed, args, place)
                else:
                    values = run_plan(plan, params, seed, args, place)
        except NeedsValue as need:
            raise TraceError(
                f"The graph's {need.node} needs the values of its inputs, because it runs on the host or they "
                "decide a size, so it cannot be under jit, grad, vmap, predict, fit or save.\n"
                "Call the function directly, or feed and fetch tensors on one side of that node."
            ) from need
        return [_result(name, value, place) for name, value in zip(fetches, values, strict=True)]

    def assemble(self, values: Sequence[Any]) -> Any:
        return values[0] if len(values) == 1 else dict(zip(self.outputs, values, strict=True))

    def summary(self) -> str:
        optional = [name for name, node in self._nodes.items() if node.op == "PlaceholderWithDefault"]
        counts = collections.Counter(node.op for graph in self._file.graphs for node in graph.nodes.values())
        del counts["_Arg"]
        known = {*OPS, *CONTROL_OPS, *_NO_RESULT, *self._file.functions}
        lines = [
            "inputs:",
            *(f"  {self._describe(name)}" for name in self.inputs),
            *(f"  {self._describe(name)}  (optional)" for name in optional if name not in self.inputs),
            "outputs:",
            *(f"  {name}  {self._nodes[parse_tensor(name)[0]].op}" for name in self.outputs),
            "ops:",
        ]
        for op, count in sorted(counts.items()):
            remark = "" if op in known else "  (never run)" if op in NEVER_RUN else "  (not supported)"
            lines.append(f"  {op}  {count}{remark}")
        return "\n".join(lines)

    def dtype_of(self, name: str) -> Any:
        """The dtype of a tensor, or `None` if the graph does not state it."""
        node, port = self._tensor(name)
        with contextlib.suppress(FormatError):  # a resource or a quantised type
            return output_dtype(self._nodes[node], port)

    def _run_wide(self, plan: Plan, params: Any, seed: Any, args: list[Any], place: Place) -> list[Any]:
        """Run with 64 bits, as TensorFlow does. Results that have them come back on the host, to be checked."""
        dtypes = [self.dtype_of(tensor_name(tensor)) for tensor in plan.inputs]
        with jax.enable_x64(True):
            args = [
                arg.astype(dtype) if dtype is not None and dtype.kind in "iu" else arg
                for arg, dtype in zip(args, dtypes, strict=True)
            ]
            values = run_plan(plan, params, seed, args, place)
        return [np.asarray(v) if isinstance(v, jax.Array) and v.dtype.itemsize >= 8 else v for v in values]

    def _plan(self, fetches: tuple[Tensor, ...], fed: frozenset[Tensor]) -> Plan:
        if (fetches, fed) not in self._plans:
            self._plans[fetches, fed] = self._planner.plan(fetches, fed)
        return self._plans[fetches, fed]

    def _unread(self) -> list[str]:
        read = {name for node in self._nodes.values() for name, _ in node.inputs}
        read |= {name for node in self._nodes.values() for name in node.controls}
        return [
            name
            for name, node in self._nodes.items()
            if name not in read
            and not (node.op in _NO_RESULT or _is_leftover(node) or self._planner.frames.is_internal(node))
        ]

    def _names(self, names: str | Sequence[str]) -> list[str]:
        return [tensor_name(self._tensor(name)) for name in ([names] if isinstance(names, str) else names)]

    def _tensor(self, name: str) -> Tensor:
        tensor = parse_tensor(str(name))
        node = self._nodes.get(tensor[0])
        if node is None:
            ends = [name for name, node in self._nodes.items() if node.op in PLACEHOLDERS] + self._unread()
            raise unknown_name("tensor", name, self._nodes, f"\nInputs and outputs: {listing(ends)}.")
        if tensor[1] and node.op in _NO_RESULT:
            raise ArgumentError(f"There is no tensor {name!r}: {node} has only output 0.")
        return tensor

    def _spec(self, tensor: Tensor) -> Spec | None:
        node = self._nodes[tensor[0]]
        shape = node.get("shape", None) if node.op in _INPUT_OPS else None
        is_old = node.op == "Placeholder" and self._file.producer < _SCALAR_SHAPES_SINCE
        dtype = self.dtype_of(tensor_name(tensor))
        if not isinstance(shape, tuple) or (is_old and not shape) or dtype is None:
            return None
        return Spec([None if size < 0 else size for size in shape], bytes if dtype == STRING else dtype)

    def _describe(self, name: str) -> str:
        tensor = parse_tensor(name)
        dtype = self.dtype_of(name)
        unknown = "any shape" if dtype is None else f"{'bytes' if dtype == STRING else dtype} of any shape"
        return f"{name}  {self._spec(tensor) or unknown}"

    def _feed(self, tensor: Tensor, value: Any) -> Any:
        place, dtype = f"Input {tensor_name(tensor)!r}", self.dtype_of(tensor_name(tensor))
        if dtype == STRING or (dtype is None and _holds_text(value)):
            value = _strings(value, place)
        elif dtype is not None:
            value = conform(value, device_dtype(dtype), place)
        elif not isinstance(value, jax.Array):
            value = narrow(value, place)
        if (spec := self._spec(tensor)) is not None:
            check_shape(value.shape, spec, place)
        return value


def _is_leftover(node: Node) -> bool:
    copies_a_list = node.op == "Identity" and "T" in node.attributes and node.attributes["T"].type == _VARIANT
    return copies_a_list or node.op in _LEFTOVERS


def _holds_text(value: Any) -> bool:
    return not isinstance(value, jax.Array) and np.asarray(value).dtype.kind in "OSTU"


def _strings(value: Any, place: str) -> np.ndarray:
    # Through NumPy's own string types, bytes would lose their trailing zeros.
    array = None if isinstance(value, jax.Array) else np.array(value, object)
    if array is None or not all(isinstance(item, str | bytes) for item in array.flat):
        raise DataError(f"{place} takes bytes or str, or equal lists of them, not {type(value).__name__}.")
    encoded = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
    return np.array(encoded, object).reshape(array.shape)


def _result(name: str, value: Any, place: Place) -> Any:
    if isinstance(value, TensorList):
        raise ArgumentError(f"{name!r} is a list of tensors. Fetch the node that stacks or gathers it.")
    if is_text(value):
        return value.item() if value.ndim == 0 else value.copy()
    return value if isinstance(value, jax.Array) else place(jnp.array(operand(value, f"Output {name!r}")))
