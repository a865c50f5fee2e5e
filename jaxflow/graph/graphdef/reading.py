"""Reading a binary or text GraphDef, and refusing one that is cut, cyclic or oversized."""

import graphlib
from dataclasses import dataclass
from typing import Any

from jaxflow.core.errors import FormatError, listing
from jaxflow.core.extras import import_extra
from jaxflow.core.paths import Location
from jaxflow.graph.graphdef.nodes import MAX_BYTES, Graph, Node, Tensor, constant_bytes, parse_tensor
from jaxflow.graph.graphdef.ops import output_number

MAX_NODES = 500_000
MAX_TEXT_BYTES = 2**28
_SAVED_MODEL_START = b"\x08\x01\x12"


@dataclass(frozen=True)
class GraphFile:
    """The main graph, the functions of its library, and the version of what produced them."""

    graph: Graph
    functions: dict[str, Graph]
    producer: int

    @property
    def graphs(self) -> list[Graph]:
        """The main graph, then the functions."""
        return [self.graph, *self.functions.values()]


def read_graph(path: Location) -> GraphFile:
    """The graph in the file at `path`."""
    message = _parse(path)
    count = len(message.node) + sum(len(function.node_def) for function in message.library.function)
    if count > MAX_NODES:
        raise FormatError(f"{path} has {count:,} nodes, and the limit is {MAX_NODES:,}.")
    nodes = [_node(node, [parse_tensor(name) for name in _data_inputs(node)]) for node in message.node]
    file = GraphFile(
        Graph(_ordered(nodes, path)),
        {function.signature.name: _function(function, path) for function in message.library.function},
        message.versions.producer,
    )
    size = sum(constant_bytes(n) for graph in file.graphs for n in graph.nodes.values() if n.op == "Const")
    if size > MAX_BYTES:
        raise FormatError(f"The constants of {path} would take {size:,} bytes, and the limit is 2 GiB.")
    return file


def _parse(path: Location) -> Any:
    message = import_extra("tensorboard.compat.proto.graph_pb2", "graphdef").GraphDef()
    from google.protobuf import text_format
    from google.protobuf.message import DecodeError

    if path.is_folder():
        raise FormatError(f"{path} is a folder. Give a frozen .pb file; a SavedModel must be frozen first.")
    file = path.file()
    if (size := file.size) >= MAX_BYTES:
        raise FormatError(f"{path} has {size:,} bytes, and no GraphDef can reach 2 GiB.")
    content = file.read()
    if content.startswith(_SAVED_MODEL_START):
        raise FormatError(
            f"{path} is a SavedModel, whose weights are in other files. Freeze it first, with TensorFlow's "
            "convert_variables_to_constants_v2."
        )
    try:
        message.ParseFromString(content)
    except DecodeError:
        message.Clear()
        try:
            text = content.decode("utf-8-sig")
            if size > MAX_TEXT_BYTES:
                raise FormatError(f"{path} is text of {size:,} bytes, and the limit is 256 MiB.") from None
            text_format.Parse(text, message, allow_unknown_field=True)
        except (UnicodeDecodeError, RecursionError):
            raise FormatError(f"{path} is cut short or damaged, or is not a GraphDef.") from None
        except text_format.ParseError as error:
            raise FormatError(
                f"{path} is cut short or damaged, or is not a GraphDef. As text: {str(error)[:200]!r}"
            ) from None
    if not message.node:
        raise FormatError(f"{path} holds no nodes: it is empty, or is not a GraphDef.")
    return message


def _data_inputs(node: Any) -> list[str]:
    return [name for name in node.input if not name.startswith("^")]


def _node(node: Any, inputs: list[Tensor], scope: str = "") -> Node:
    controls = tuple(name[1:] for name in node.input if name.startswith("^"))
    op = node.op
    if op in ("RefSwitch", "RefMerge", "RefEnter", "RefExit", "RefNextIteration", "RefIdentity"):
        op = op.removeprefix("Ref")
    return Node(node.name, op, tuple(inputs), controls, node.attr, scope)


def _function(function: Any, path: Location) -> Graph:
    scope = f"{function.signature.name}/"
    bare = {node.name: _node(node, [], scope) for node in function.node_def}

    def tensor(reference: str) -> Tensor:
        """Inside a function, an output is written `node:output_name:index`."""
        first, index = parse_tensor(reference)
        name, _, output = first.partition(":")
        return name, index + (output_number(bare[name], output) if name in bare else 0)

    arguments = [Node(arg.name, "_Arg", (), (), {}, scope) for arg in function.signature.input_arg]
    body = [_node(node, [tensor(name) for name in _data_inputs(node)], scope) for node in function.node_def]
    nodes = _ordered(arguments + body, path)
    results = tuple(tensor(function.ret.get(arg.name, "")) for arg in function.signature.output_arg)
    if any(name not in nodes for name, _ in results):
        raise FormatError(f"{path} is damaged: function {scope[:-1]!r} returns a tensor that it lacks.")
    return Graph(nodes, tuple((node.name, 0) for node in arguments), results)


def _ordered(nodes: list[Node], path: Location) -> dict[str, Node]:
    """The nodes by name, each after those that it reads, apart from a loop's way back."""
    by_name: dict[str, Node] = {}
    for node in nodes:
        if by_name.setdefault(node.name, node) is not node:
            raise FormatError(f"{path} is damaged: it has two nodes named {node.name!r}.")
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for node in nodes:
        sorter.add(node.name)
    for node in nodes:
        for name in (*(name for name, _ in node.inputs), *node.controls):
            if name not in by_name:
                raise FormatError(f"{path} is cut short or damaged: {node} reads {name!r}, which it lacks.")
            if (by_name[name].op, node.op) != ("NextIteration", "Merge"):
                sorter.add(node.name, name)
    try:
        return {name: by_name[name] for name in sorter.static_order()}
    except graphlib.CycleError as error:
        raise FormatError(f"{path} has a cycle that is not a loop: {listing(error.args[1])}.") from None
