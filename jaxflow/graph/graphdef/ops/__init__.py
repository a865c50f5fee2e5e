"""Every op that can run, gathered from a table for each family."""

from typing import Any

import numpy as np

from jaxflow.graph.graphdef.nodes import STRING, Node
from jaxflow.graph.graphdef.ops import (
    arithmetic,
    arrays,
    detection,
    gradients,
    images,
    indexing,
    lists,
    network,
    random,
    sequences,
    strings,
)

_FAMILIES = (
    arithmetic,
    arrays,
    detection,
    gradients,
    images,
    indexing,
    lists,
    network,
    random,
    sequences,
    strings,
)
OPS = {name: op for family in _FAMILIES for name, op in family.OPS.items()}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Only what is in OPS ever runs. These are named so that the error can say that their absence is deliberate.
NEVER_RUN = _names(
    "ReadFile WriteFile MatchingFiles Save SaveV2 SaveSlices Restore RestoreV2 RestoreSlice MergeV2Checkpoints "
    "ImmutableConst InitializeTableFromTextFile InitializeTableFromTextFileV2 WholeFileReaderV2 "
    "TextLineReaderV2 TFRecordReaderV2 ReaderReadV2 TFRecordDataset TextLineDataset PrintV2 "
    "PyFunc PyFuncStateless EagerPyFunc XlaCallModule"
)
# The ops that keep an open size symbolic, so that it can still be part of a shape.
SIZE_ARITHMETIC = _names(
    "Add AddV2 Sub Mul FloorDiv FloorMod Prod Cast Identity Shape Size Rank Pack Unpack Concat ConcatV2 "
    "Reshape ExpandDims Squeeze Slice StridedSlice Gather GatherV2"
)
_BOOLEAN = _names(
    "Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot All Any IsNan IsInf "
    "IsFinite"
)
_BYTES_TO_PIXELS = _names("DecodeJpeg DecodePng DecodeBmp DecodeImage")
_FLOAT32 = _names("ResizeBilinear ResizeBicubic ResizeArea CropAndResize")
# The ops whose attribute T is not the type of their first output.
_OTHER_THAN_T = _names(
    "Where ArgMax ArgMin Shape ShapeN Size Rank CTCGreedyDecoder CTCBeamSearchDecoder NonMaxSuppressionV2 "
    "NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5 Bitcast If StatelessIf"
)


def output_number(node: Node, output: str) -> int:
    """Where the output that a library function calls `output` starts among those of `node`."""
    names = OPS[node.op].outputs if node.op in OPS else ("output", "value_index")
    if output not in names:
        return 0
    return names.index(output) * (node["top_paths"] if node.op == "CTCBeamSearchDecoder" else 1)


def output_dtype(node: Node, port: int) -> Any:
    """The dtype of an output of `node`, or `None` if its attributes do not tell."""
    if port and node.op not in ("Split", "SplitV", "Unpack", "Switch"):
        return None
    if node.op in _BOOLEAN or node.op in _FLOAT32:
        return np.dtype(bool if node.op in _BOOLEAN else np.float32)
    if node.op in _BYTES_TO_PIXELS:
        return node.get("dtype", np.dtype(np.uint8))
    if node.op in ("ReadFile", "Substr", "StringJoin"):
        return STRING
    for name in ("DstT", "dtype", "out_type", "output_type", "Tparams", "T"):
        if name in node.attributes and (name != "T" or node.op not in _OTHER_THAN_T):
            return node[name] if isinstance(node[name], np.dtype) else None
    return None
