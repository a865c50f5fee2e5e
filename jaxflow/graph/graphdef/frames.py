"""Which loops and branches each node lies in, in a graph of Switch and Merge nodes."""

import functools
from collections.abc import Iterable

from jaxflow.core.errors import FormatError
from jaxflow.graph.graphdef.nodes import Graph, Node, Tensor

MAX_DEPTH = 32

# The predicate of a Switch, and which of its outputs a tensor comes from.
Guard = tuple[Tensor, int]


class Frames:
    """The control flow of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, graph.nodes

    def is_internal(self, node: Node) -> bool:
        """Whether `node` lies inside a loop or a branch, where it does not always have a value."""
        return bool(self.depths[node.name] or self.guards_of((node.name, 0)))

    def is_loop_merge(self, node: Node) -> bool:
        return node.op == "Merge" and any(self.nodes[name].op == "NextIteration" for name, _ in node.inputs)

    def is_loop_switch(self, node: Node) -> bool:
        return (
            node.op == "Switch" and len(node.inputs) == 2 and self.nodes[node.inputs[1][0]].op == "LoopCond"
        )

    def predicate(self, node: Node) -> Tensor | None:
        """What a conditional's Switch tests."""
        if node.op != "Switch" or len(node.inputs) != 2 or self.is_loop_switch(node):
            return None
        return self.graph.source(node.inputs[1])

    def loop_test(self, exit: Node) -> Node:
        if not exit.inputs or not self.is_loop_switch(switch := self.nodes[exit.inputs[0][0]]):
            raise FormatError(f"The graph is damaged: {exit} does not follow a loop's Switch.")
        return self.nodes[switch.inputs[1][0]]

    @functools.cached_property
    def exits(self) -> dict[str, list[Node]]:
        exits: dict[str, list[Node]] = {}
        for node in self.nodes.values():
            if node.op == "Exit":
                exits.setdefault(self.loop_test(node).name, []).append(node)
        return exits

    @functools.cached_property
    def depths(self) -> dict[str, int]:
        """How many loops each node is inside."""
        depths: dict[str, int] = {}
        for node in self.nodes.values():
            around = max((depths.get(name, 0) for name in _read_by(node)), default=0)
            depths[node.name] = max(around + (node.op == "Enter") - (node.op == "Exit"), 0)
        return depths

    def guards_of(
        self, tensor: Tensor, guards: dict[str, frozenset[Guard]] | None = None
    ) -> frozenset[Guard]:
        """The branches that `tensor` lies in."""
        around = (self._guards if guards is None else guards)[tensor[0]]
        predicate = self.predicate(self.nodes[tensor[0]])
        return around if predicate is None else around | {(predicate, tensor[1])}

    @functools.cached_property
    def _guards(self) -> dict[str, frozenset[Guard]]:
        guards: dict[str, frozenset[Guard]] = {}
        for node in self.nodes.values():
            each = [self.guards_of(tensor, guards) for tensor in node.inputs if tensor[0] in guards]
            if node.op == "Merge" and each:
                each = [frozenset.intersection(*each)]
            guards[node.name] = frozenset().union(*each, *(guards.get(name, ()) for name in node.controls))
            if len(guards[node.name]) > 4 * MAX_DEPTH:
                raise FormatError(f"The graph nests conditionals more than {MAX_DEPTH} deep at {node}.")
        return guards


def _read_by(node: Node) -> Iterable[str]:
    return (*(name for name, _ in node.inputs), *node.controls)
