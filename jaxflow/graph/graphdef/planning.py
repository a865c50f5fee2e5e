"""Choosing the steps that fetches need, with each conditional and loop gathered into one step."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence

from jaxflow.core.errors import ArgumentError, FormatError
from jaxflow.graph.graphdef.control import Body, Call, Conditional, Loop, Merge
from jaxflow.graph.graphdef.nodes import Graph, Node, Tensor, tensor_name
from jaxflow.graph.graphdef.ops import OPS
from jaxflow.graph.graphdef.reading import MAX_NODES
from jaxflow.graph.graphdef.steps import Constant, Kernel, Missing, Plan, Step

MAX_DEPTH = 32
PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
CONTROL_OPS = frozenset(
    "Enter Exit Merge NextIteration If StatelessIf Case StatelessCase While StatelessWhile "  # noqa: SIM905
    "PartitionedCall StatefulPartitionedCall".split()
)

Given = Callable[[Tensor], bool]
# The predicate of a Switch, and which of its outputs a tensor comes from.
Guard = tuple[Tensor, int]


class Planner:
    """Makes plans for one graph. The planners of a file share its `functions`."""

    def __init__(self, graph: Graph, functions: dict[str, "Planner"]) -> None:
        self.graph, self.functions, self.nodes = graph, functions, graph.nodes
        self._bodies: dict[tuple[Tensor, ...], Body] = {}

    def plan(self, fetches: Sequence[Tensor], fed: Collection[Tensor]) -> Plan:
        """The plan for `fetches`. Its inputs are the fed tensors and the placeholders that it reads."""
        for tensor in fed:
            if self._depths[tensor[0]]:
                raise ArgumentError(f"{tensor_name(tensor)!r} is inside a loop, so it cannot be fed.")
        for tensor in fetches:
            if self._depths[tensor[0]]:
                raise ArgumentError(f"{tensor_name(tensor)!r} is inside a loop. Fetch one of its Exit nodes.")
        return self._walk(fetches, lambda t: t in fed or self.nodes[t[0]].op in PLACEHOLDERS, 0)

    def is_internal(self, node: Node) -> bool:
        """Whether `node` lies inside a loop or a branch, where it does not always have a value."""
        return bool(self._depths[node.name] or self._guards_of((node.name, 0)))

    def _walk(self, outputs: Sequence[Tensor], is_given: Given, depth: int) -> Plan:
        if depth > MAX_DEPTH:
            raise FormatError(
                f"The graph nests functions, conditionals or loops more than {MAX_DEPTH} deep, or a function "
                "calls itself."
            )
        inputs: dict[Tensor, None] = {}
        steps: dict[str, Step] = {}
        exits: dict[str, int] = {}
        order: list[Step] = []
        pending: list[Tensor | Step] = list(reversed(outputs))
        while pending:
            item = pending.pop()
            if isinstance(item, Step):
                order.append(item)
            elif is_given(item):
                inputs[item] = None
            else:
                node = self.nodes[item[0]]
                head = self._loop_test(node) if node.op == "Exit" else node
                if head.name not in steps:
                    if node.op == "Exit":
                        step: Step = self._loop(head, exits, depth + 1)
                    else:
                        step = self._step(node, is_given, depth + 1)
                    steps[head.name] = step
                    pending += [step, *reversed(step.inputs)]
                steps[head.name].outputs[item] = exits.get(node.name, item[1])
        plan = Plan(tuple(inputs), tuple(order), tuple(outputs))
        if plan.size > 4 * MAX_NODES:
            raise FormatError(f"With its functions written out, the graph has over {4 * MAX_NODES:,} nodes.")
        return plan

    def _step(self, node: Node, is_given: Given, depth: int) -> Step:
        match node.op.removeprefix("Stateless").removeprefix("Stateful"):
            case "Const":
                return Constant(node, ())
            case "Merge" if not self._is_loop_merge(node):
                return self._merge(node, is_given, depth)
            case "Merge" | "Enter" | "NextIteration":
                raise FormatError(f"The graph is damaged: {node} is read from outside its loop.")
            case "PartitionedCall":
                return Call(node, self._function(node["f"], node, 0, depth))
            case "If" | "Case" as kind:
                names = [node["else_branch"], node["then_branch"]] if kind == "If" else node["branches"]
                return Conditional(node, node.inputs, [self._function(n, node, 1, depth) for n in names])
            case "While":
                return self._while(node, depth)
        if node.op in self.functions:
            return Call(node, self._function(node.op, node, 0, depth))
        return (Kernel if node.op in OPS else Missing)(node, node.inputs)

    # The function form.

    def _callee(self, name: str, caller: Node, skipped: int) -> "Planner":
        callee = self.functions.get(name) if isinstance(name, str) else None
        if callee is None or len(callee.graph.arguments) != len(caller.inputs) - skipped:
            raise FormatError(f"The graph is cut or damaged: it has no function {name!r} that fits {caller}.")
        return callee

    def _function(self, name: str, caller: Node, skipped: int, depth: int) -> Body:
        callee = self._callee(name, caller, skipped)
        body = callee._body(callee.graph.results, depth)
        return Body(body.plan, tuple(slot + skipped for slot in body.slots))

    def _body(self, results: Sequence[Tensor], depth: int) -> Body:
        key = tuple(results)
        if key not in self._bodies:
            slots = {tensor: slot for slot, tensor in enumerate(self.graph.arguments)}
            plan = self._walk(key, slots.__contains__, depth)
            self._bodies[key] = Body(plan, tuple(slots[tensor] for tensor in plan.inputs))
        return self._bodies[key]

    def _while(self, node: Node, depth: int) -> Loop:
        test, body = self._callee(node["cond"], node, 0), self._callee(node["body"], node, 0)
        graph = body.graph
        if len(graph.results) != len(graph.arguments) or len(test.graph.results) != 1:
            raise FormatError(f"The graph is damaged: the functions of {node} return the wrong values.")
        changing = [i for i, result in enumerate(graph.results) if graph.source(result) != graph.arguments[i]]
        return Loop(
            node,
            node.inputs,
            test._body(test._conditions(test.graph.results[0]), depth),
            body._body([graph.results[index] for index in changing], depth),
            changing,
        )

    def _conditions(self, tensor: Tensor) -> list[Tensor]:
        """The operands of the LogicalAnd nodes that make `tensor`: any known one bounds the loop."""
        found: dict[Tensor, bool] = {}
        pending = [tensor]
        while pending:
            if (tensor := self.graph.source(pending.pop())) not in found:
                node = self.nodes[tensor[0]]
                found[tensor] = node.op != "LogicalAnd"
                pending += [] if found[tensor] else node.inputs
        return [tensor for tensor, is_leaf in found.items() if is_leaf]

    # The Switch and Merge form.

    def _merge(self, node: Node, is_given: Given, depth: int) -> Step:
        if len(node.inputs) == 1:
            return Kernel(Node(node.name, "Identity", node.inputs, (), {}, node.scope), node.inputs)
        guards = [self._guards_of(tensor) for tensor in node.inputs]
        choices = (
            [(p, side) for p, side in guards[0] if (p, 1 - side) in guards[1]] if len(guards) == 2 else []
        )
        if not choices:
            raise FormatError(f"The inputs of {node} are not the two branches of one Switch.")
        predicate, first_side = min(choices)
        arguments = {predicate: 0}

        def branch(side: int) -> Body:
            def is_outside(tensor: Tensor) -> bool:
                return is_given(tensor) or (predicate, side) not in self._guards_of(tensor)

            def is_entry(tensor: Tensor) -> bool:
                return is_outside(tensor) or self._predicate(self.nodes[tensor[0]]) == predicate

            plan = self._walk([node.inputs[side ^ first_side]], is_entry, depth)
            outer = [t if is_outside(t) else self.nodes[t[0]].inputs[0] for t in plan.inputs]
            return Body(plan, tuple(arguments.setdefault(tensor, len(arguments)) for tensor in outer))

        branches = [branch(0), branch(1)]
        return Merge(node, list(arguments), branches, flipped=bool(first_side))

    def _loop(self, test: Node, exits: dict[str, int], depth: int) -> Loop:
        """The loop that `test` controls. Records in `exits` which of its results each Exit node is."""
        slots: dict[str, int] = {}
        variables: list[Node] = []

        def is_entry(tensor: Tensor) -> bool:
            node = self.nodes[tensor[0]]
            return node.op == "Enter" or self._is_loop_merge(node) or self._is_loop_switch(node)

        def slot(tensor: Tensor) -> int:
            node = self.nodes[tensor[0]]
            node = self.nodes[node.inputs[0][0]] if node.op == "Switch" else node
            if node.name not in slots:
                slots[node.name] = len(slots)
                variables.extend([node] if node.op == "Merge" else [])
            return slots[node.name]

        def body(outputs: Sequence[Tensor]) -> Body:
            plan = self._walk(outputs, is_entry, depth)
            return Body(plan, tuple(map(slot, plan.inputs)))

        def source(node: Node, op: str) -> Tensor:
            """What the Enter or NextIteration before `node` reads."""
            for candidate in (node, *(self.nodes[name] for name, _ in node.inputs)):
                if candidate.op == op and candidate.inputs:
                    return candidate.inputs[0]
            raise FormatError(f"The graph is damaged: {node} has no {op} before it.")

        conditions = body(self._conditions((test.name, 0)))
        exits.update({node.name: slot(node.inputs[0]) for node in self._exits[test.name]})
        while True:  # The body may read more loop variables, whose own updates it must then compute.
            count = len(variables)
            advance = body([source(merge, "NextIteration") for merge in variables])
            if len(variables) == count:
                break
        inputs = [source(self.nodes[name], "Enter") for name in slots]
        return Loop(test, inputs, conditions, advance, [slots[merge.name] for merge in variables])

    def _is_loop_merge(self, node: Node) -> bool:
        return node.op == "Merge" and any(self.nodes[name].op == "NextIteration" for name, _ in node.inputs)

    def _is_loop_switch(self, node: Node) -> bool:
        return (
            node.op == "Switch" and len(node.inputs) == 2 and self.nodes[node.inputs[1][0]].op == "LoopCond"
        )

    def _predicate(self, node: Node) -> Tensor | None:
        """What a conditional's Switch tests."""
        if node.op != "Switch" or len(node.inputs) != 2 or self._is_loop_switch(node):
            return None
        return self.graph.source(node.inputs[1])

    def _loop_test(self, exit: Node) -> Node:
        if not exit.inputs or not self._is_loop_switch(switch := self.nodes[exit.inputs[0][0]]):
            raise FormatError(f"The graph is damaged: {exit} does not follow a loop's Switch.")
        return self.nodes[switch.inputs[1][0]]

    @functools.cached_property
    def _exits(self) -> dict[str, list[Node]]:
        exits: dict[str, list[Node]] = {}
        for node in self.nodes.values():
            if node.op == "Exit":
                exits.setdefault(self._loop_test(node).name, []).append(node)
        return exits

    @functools.cached_property
    def _depths(self) -> dict[str, int]:
        """How many loops each node is inside."""
        depths: dict[str, int] = {}
        for node in self.nodes.values():
            around = max((depths.get(name, 0) for name in _read_by(node)), default=0)
            depths[node.name] = max(around + (node.op == "Enter") - (node.op == "Exit"), 0)
        return depths

    def _guards_of(
        self, tensor: Tensor, guards: dict[str, frozenset[Guard]] | None = None
    ) -> frozenset[Guard]:
        """The branches that `tensor` lies in."""
        around = (self._guards if guards is None else guards)[tensor[0]]
        predicate = self._predicate(self.nodes[tensor[0]])
        return around if predicate is None else around | {(predicate, tensor[1])}

    @functools.cached_property
    def _guards(self) -> dict[str, frozenset[Guard]]:
        guards: dict[str, frozenset[Guard]] = {}
        for node in self.nodes.values():
            each = [self._guards_of(tensor, guards) for tensor in node.inputs if tensor[0] in guards]
            if node.op == "Merge" and each:
                each = [frozenset.intersection(*each)]
            guards[node.name] = frozenset().union(*each, *(guards.get(name, ()) for name in node.controls))
            if len(guards[node.name]) > 4 * MAX_DEPTH:
                raise FormatError(f"The graph nests conditionals more than {MAX_DEPTH} deep at {node}.")
        return guards


def _read_by(node: Node) -> Iterable[str]:
    return (*(name for name, _ in node.inputs), *node.controls)
