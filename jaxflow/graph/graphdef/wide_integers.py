"""Arithmetic on 64-bit integers, which JAX does in 32 bits unless it is asked."""

import jax
import numpy as np

from jaxflow.graph.graphdef.nodes import Node
from jaxflow.io.opening import warn

# The ops whose result may need more bits than their inputs.
_GROWING = frozenset(
    {"Add", "AddV2", "AddN", "BiasAdd", "Sub", "Mul", "Pow", "Square", "SquaredDifference", "Neg", "Abs"}
    | {"Sum", "Prod", "Mean", "Cumsum", "Cumprod", "EuclideanNorm", "LeftShift", "PopulationCount"}
    | {"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"}
    | {"SegmentSum", "UnsortedSegmentSum", "ScatterNd", "TensorScatterAdd"}
)
_INT64, _UINT64 = 9, 23  # as DataType numbers


def may_outgrow_32_bits(node: Node) -> bool:
    """Whether `node` can make a 64-bit integer that 32 bits do not hold, from inputs that they do."""

    def type_of(name: str) -> int:
        return node.attributes[name].type if name in node.attributes else 0

    if node.op == "Cast":
        if type_of("DstT") not in (_INT64, _UINT64):
            return False
        narrow = np.int32 if type_of("DstT") == _INT64 else np.uint32
        return not (type_of("SrcT") and np.can_cast(node["SrcT"], narrow))
    if type_of("T") == _UINT64 and node.op in ("Invert", "RightShift"):
        return True
    return node.op in _GROWING and type_of("T") in (_INT64, _UINT64)


def warn_if_narrowed(node: Node) -> None:
    """To be called as `node` goes to the device."""
    if may_outgrow_32_bits(node) and not jax.config.jax_enable_x64:
        warn(
            f"The graph's {node} computes 64-bit integers. Under jit, grad, vmap, predict, fit or save they "
            "have 32 bits, and a larger value wraps round. Call the function directly, or\n"
            '    before loading it, call:  jax.config.update("jax_enable_x64", True)'
        )
