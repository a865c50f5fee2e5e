"""Choosing the steps that fetches need, with each conditional and loop gathered into one step."""

from collections.abc import Callable, Collection, Sequence

from jaxflow.core.errors import ArgumentError, FormatError
from jaxflow.graph.graphdef.control import Body, Call, Conditional, Loop, Merge
from jaxflow.graph.graphdef.frames import MAX_DEPTH, Frames
from jaxflow.graph.graphdef.nodes import Graph, Node, Tensor, tensor_name
from jaxflow.graph.graphdef.ops import OPS
from jaxflow.graph.graphdef.reading import MAX_NODES
from jaxflow.graph.graphdef.steps import Constant, Kernel, Missing, Plan, Step

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
CONTROL_OPS = frozenset(
    "Enter Exit Merge NextIteration If StatelessIf Case StatelessCase While StatelessWhile "  # noqa: SIM905
    "PartitionedCall StatefulPartitionedCall".split()
)

Given = Callable[[Tensor], bool]


class Planner:
    """Makes plans for one graph. The planners of a file share its `functions`."""

    def __init__(self, graph: Graph, functions: dict[str, "Planner"]) -> None:
        self.graph, self.functions, self.nodes = graph, functions, graph.nodes
        self.frames = Frames(graph)
        self._bodies: dict[tuple[Tensor, ...], Body] = {}
        # The outputs of each node that the plan being made may read.
        self._wanted: dict[str, set[int]] = {}

    def plan(self, fetches: Sequence[Tensor], fed: Collection[Tensor]) -> Plan:
        """The plan for `fetches`. Its inputs are the fed tensors and the placeholders that it reads."""
        for tensor in fed:
            if self.frames.depths[tensor[0]]:
                raise ArgumentError(f"{tensor_name(tensor)!r} is inside a loop, so it cannot be fed.")
        for tensor in fetches:
            if self.frames.depths[tensor[0]]:
                raise ArgumentError(f"{tensor_name(tensor)!r} is inside a loop. Fetch one of its Exit nodes.")
        self._wanted = self.graph.reached_from(fetches, fed)
        return self._walk(fetches, lambda t: t in fed or self.nodes[t[0]].op in PLACEHOLDERS, 0)

    def _walk(self, outputs: Sequence[Tensor], is_given: Given, depth: int) -> Plan:
        if depth > MAX_DEPTH:
            raise FormatError(
                f"The graph nests functions, conditionals or loops more than {MAX_DEPTH} deep, or a function "
                "calls itself."
            )
        inputs: dict[Tensor, None] = {}
        steps: dict[str, Step] = {}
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
                head = self.frames.loop_test(node) if node.op == "Exit" else node
                if head.name not in steps:
                    step = steps[head.name] = self._step(node, is_given, depth + 1)
                    pending += [step, *reversed(step.inputs)]
                steps[head.name].want(item)
        plan = Plan(tuple(inputs), tuple(order), tuple(outputs))
        if plan.size > 4 * MAX_NODES:
            raise FormatError(f"With its functions written out, the graph has over {4 * MAX_NODES:,} nodes.")
        return plan

    def _step(self, node: Node, is_given: Given, depth: int) -> Step:
        match node.op.removeprefix("Stateless").removeprefix("Stateful"):
            case "Const":
                return Constant(node, ())
            case "Merge" if not self.frames.is_loop_merge(node):
                return self._merge(node, is_given, depth)
            case "Exit":
                return self._loop(self.frames.loop_test(node), depth)
            case "Merge" | "Enter" | "NextIteration":
                raise FormatError(f"The graph is damaged: {node} is read from outside its loop.")
            case "PartitionedCall":
                return self._call(node, [node["f"]], depth)
            case "If":
                return self._call(node, [node["else_branch"], node["then_branch"]], depth, chooses=True)
            case "Case":
                return self._call(node, node["branches"], depth, chooses=True)
            case "While":
                return self._while(node, depth)
        if node.op in self.functions:
            return self._call(node, [node.op], depth)
        return (Kernel if node.op in OPS else Missing)(node, node.inputs)

    # The function form.

    def _callee(self, name: str, caller: Node, count: int) -> "Planner":
        callee = self.functions.get(name) if isinstance(name, str) else None
        if callee is None or len(callee.graph.arguments) != count:
            raise FormatError(f"The graph is cut or damaged: it has no function {name!r} that fits {caller}.")
        if (last := max(self._wanted[caller.name])) >= len(callee.graph.results) and name != caller.get(
            "cond", ""
        ):
            raise ArgumentError(
                f"There is no tensor {tensor_name((caller.name, last))!r}: {caller} has fewer."
            )
        return callee

    def _body(self, results: Sequence[Tensor], depth: int) -> Body:
        """The part of this function that gives `results`. Its slots are the function's arguments."""
        key = tuple(results)
        if key not in self._bodies:
            slots = {tensor: slot for slot, tensor in enumerate(self.graph.arguments)}
            self._wanted = self.graph.reached_from(key)
            plan = self._walk(key, slots.__contains__, depth)
            self._bodies[key] = Body(plan, tuple(slots[tensor] for tensor in plan.inputs))
        return self._bodies[key]

    def _call(self, node: Node, names: Sequence[str], depth: int, *, chooses: bool = False) -> Step:
        ports, arguments = sorted(self._wanted[node.name]), node.inputs[chooses:]
        callees = [self._callee(name, node, len(arguments)) for name in names]
        bodies = [callee._body([callee.graph.results[port] for port in ports], depth) for callee in callees]
        read = sorted({slot for body in bodies for slot in body.slots})
        inputs = [*node.inputs[:chooses], *(arguments[slot] for slot in read)]
        bodies = [_renumbered(body, read, chooses) for body in bodies]
        step = Conditional(node, inputs, bodies) if chooses else Call(node, inputs, bodies[0])
        step.positions = {(node.name, port): position for position, port in enumerate(ports)}
        return step

    def _while(self, node: Node, depth: int) -> Loop:
        tester, updater = (self._callee(node[name], node, len(node.inputs)) for name in ("cond", "body"))
        graph = updater.graph
        if len(graph.results) != len(graph.arguments) or len(tester.graph.results) != 1:
            raise FormatError(f"The graph is damaged: the functions of {node} return the wrong values.")
        test = tester._body(tester._conditions(tester.graph.results[0]), depth)
        read = sorted({*test.slots, *self._wanted[node.name]})
        while True:  # The body may read more loop variables, whose own updates it must then compute.
            changing = [slot for slot in read if graph.source(graph.results[slot]) != graph.arguments[slot]]
            body = updater._body([graph.results[slot] for slot in changing], depth)
            if set(body.slots) <= set(read):
                break
            read = sorted({*read, *body.slots})
        inputs = [node.inputs[slot] for slot in read]
        step = Loop(
            node, inputs, _renumbered(test, read), _renumbered(body, read), list(map(read.index, changing))
        )
        step.positions = {(node.name, slot): position for position, slot in enumerate(read)}
        return step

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
        guards = [self.frames.guards_of(tensor) for tensor in node.inputs]
        choices = (
            [(p, side) for p, side in guards[0] if (p, 1 - side) in guards[1]] if len(guards) == 2 else []
        )
        if not choices:
            raise FormatError(f"The inputs of {node} are not the two branches of one Switch.")
        predicate, first_side = min(choices)
        arguments = {predicate: 0}

        def branch(side: int) -> Body:
            def is_outside(tensor: Tensor) -> bool:
                return is_given(tensor) or (predicate, side) not in self.frames.guards_of(tensor)

            def is_entry(tensor: Tensor) -> bool:
                return is_outside(tensor) or self.frames.predicate(self.nodes[tensor[0]]) == predicate

            plan = self._walk([node.inputs[side ^ first_side]], is_entry, depth)
            outer = [t if is_outside(t) else self.nodes[t[0]].inputs[0] for t in plan.inputs]
            return Body(plan, tuple(arguments.setdefault(tensor, len(arguments)) for tensor in outer))

        branches = [branch(0), branch(1)]
        return Merge(node, list(arguments), branches, flipped=bool(first_side))

    def _loop(self, test: Node, depth: int) -> Loop:
        """The loop that `test` controls."""
        slots: dict[str, int] = {}
        variables: list[Node] = []

        def is_entry(tensor: Tensor) -> bool:
            node = self.nodes[tensor[0]]
            return node.op == "Enter" or self.frames.is_loop_merge(node) or self.frames.is_loop_switch(node)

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
        exits = {
            (n.name, 0): slot(n.inputs[0]) for n in self.frames.exits[test.name] if n.name in self._wanted
        }
        while True:  # The body may read more loop variables, whose own updates it must then compute.
            count = len(variables)
            advance = body([source(merge, "NextIteration") for merge in variables])
            if len(variables) == count:
                break
        inputs = [source(self.nodes[name], "Enter") for name in slots]
        step = Loop(test, inputs, conditions, advance, [slots[merge.name] for merge in variables])
        step.positions = exits
        return step


def _renumbered(body: Body, kept: Sequence[int], start: int = 0) -> Body:
    """`body` for a step that takes only the arguments `kept`, from position `start`."""
    positions = {slot: position for position, slot in enumerate(kept, start)}
    return Body(body.plan, tuple(positions[slot] for slot in body.slots))
