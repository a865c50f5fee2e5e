"""Frozen TensorFlow graphs, run on JAX."""

from collections.abc import Sequence

from jaxflow.core.files import PathLike
from jaxflow.core.paths import Location, StorageOptions, locate
from jaxflow.graph.function import Function
from jaxflow.graph.graphdef.program import GraphProgram
from jaxflow.graph.graphdef.reading import read_graph
from jaxflow.graph.graphdef.weights import find_weights

__all__ = ["load_graphdef"]


def load_graphdef(
    path: PathLike | Location,
    *,
    inputs: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] | None = None,
    storage_options: StorageOptions = None,
) -> Function:
    """A frozen TensorFlow graph, binary or text, as a `Function`. TensorFlow is not needed.

    `run` feeds and fetches any tensor, as `"name"` or `"name:1"`. A plain call takes `inputs` and returns
    `outputs` (a dict if there are several). By default those are the placeholders, and the nodes that
    nothing reads; `summary()` lists them.
    """
    file = read_graph(locate(path, storage_options))
    return Function(GraphProgram(file, inputs, outputs), find_weights(file))
