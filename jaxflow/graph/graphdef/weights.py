"""Which constants of a frozen graph are weights: freezing leaves no mark on them."""

from collections import defaultdict
from typing import Any

import jax
import numpy as np

from jaxflow.graph.graphdef.nodes import Graph, Node, is_known_type
from jaxflow.graph.graphdef.reading import GraphFile

# The inputs that hold a batch norm's running mean and variance.
_STATISTICS = {
    "BatchNormWithGlobalNormalization": (1, 2),
    "FusedBatchNorm": (3, 4),
    "FusedBatchNormV2": (3, 4),
    "FusedBatchNormV3": (3, 4),
}
_COPIES = ("Identity", "Enter", "Switch", "Reshape", "Cast")
_ARITHMETIC = ("Add", "AddV2", "Sub", "Mul", "RealDiv", "Round", "Floor", "Ceil", "Identity")

Readers = dict[str, list[tuple[Node, int]]]


def find_weights(file: GraphFile) -> dict[str, Any]:
    """The float arrays and frozen float variables, apart from statistics and what sets a size."""
    weights = {}
    for graph in file.graphs:
        readers = _readers(graph)
        for node in graph.nodes.values():
            if node.op == "Const" and _is_float(node) and _is_weight(node, readers):
                weights[node.full_name] = node["value"]
    with jax.ensure_compile_time_eval():
        return jax.device_put(weights)


def _readers(graph: Graph) -> Readers:
    readers: Readers = defaultdict(list)
    for node in graph.nodes.values():
        for position, (name, _) in enumerate(node.inputs):
            readers[name].append((node, position))
    return readers


def _is_float(node: Node) -> bool:
    if "value" not in node.attributes or not is_known_type(node.attributes["value"].tensor.dtype):
        return False
    dtype = node["value"].dtype
    return jax.dtypes.issubdtype(dtype, np.floating) and jax.dtypes.canonicalize_dtype(dtype) == dtype


def _is_weight(node: Node, readers: Readers) -> bool:
    value = node["value"]
    # A frozen variable is read through an Identity, and a scalar without one is a number in a formula.
    if not value.size or (
        value.ndim == 0 and all(reader.op != "Identity" for reader, _ in readers[node.name])
    ):
        return False
    for reader, position in _uses(node, readers, _COPIES):
        is_variance = reader.op in ("Add", "AddV2") and any(r.op == "Rsqrt" for r, _ in readers[reader.name])
        if is_variance or position in _STATISTICS.get(reader.op, ()):
            return False
    return value.size > 8 or not any(
        reader.op == "Cast" and reader["DstT"].kind == "i" for reader, _ in _uses(node, readers, _ARITHMETIC)
    )


def _uses(node: Node, readers: Readers, through: tuple[str, ...]) -> set[tuple[Node, int]]:
    """The nodes that read `node`, directly or by way of up to three of the ops `through`."""
    uses = nearest = set(readers[node.name])
    for _ in range(3):
        nearest = {use for reader, _ in nearest if reader.op in through for use in readers[reader.name]}
        uses = uses | nearest
    return uses
