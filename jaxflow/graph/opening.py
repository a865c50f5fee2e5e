"""Opening a file that may be a saved model or a frozen graph."""

from pathlib import Path
from typing import Any

import jax

from jaxflow.core.errors import FormatError, listing, printable
from jaxflow.core.files import PathLike
from jaxflow.core.paths import Location
from jaxflow.graph.graphdef import load_graphdef
from jaxflow.graph.saving import is_saved, load

GRAPH_SUFFIXES = (".pb", ".pbtxt", ".graphdef")


def is_model_file(path: PathLike | Location) -> bool:
    """Whether `path` looks like a file of `save`, or is named like a frozen graph."""
    return is_saved(path) or Path(str(path)).suffix.lower() in (*GRAPH_SUFFIXES, ".jf")


def is_graph(path: PathLike | Location) -> bool:
    """Whether `path` is to be read as a frozen graph."""
    return not is_saved(path) and Path(str(path)).suffix.lower() in GRAPH_SUFFIXES


def describe(path: PathLike | Location) -> str:
    """What a saved model or a frozen graph takes, gives and holds."""
    return "\n".join(map(printable, _description(path).split("\n")))


def _description(path: PathLike | Location) -> str:
    if is_graph(path):
        return f"{path}: a frozen TensorFlow graph\n{load_graphdef(path).summary()}"
    contents = load(path, weights_only=True)
    weights = jax.tree.leaves_with_path({part: contents[part] for part in ("params", "state")})
    lines = [f"{path}: a saved model"]
    try:
        model = load(path)
    except FormatError as error:
        lines += [str(error), "weights:"]
    else:
        lines.append(model.summary())
        lines += _attachments(model)
        lines.append("arrays:")
    for keys, array in weights:
        lines.append(
            f"  {jax.tree_util.keystr(keys, simple=True, separator='/')}  {array.dtype}{list(array.shape)}"
        )
    return "\n".join(lines)


def _attachments(model: Any) -> list[str]:
    layers = [type(layer).__name__ for layer in jax.tree.leaves(model.preprocessing, is_leaf=_is_layer)]
    parts = {"classes": model.class_names, "preprocessing": layers, "metadata": list(model.metadata)}
    return [f"{name}: {listing(values)}" for name, values in parts.items() if values]


def _is_layer(node: Any) -> bool:
    return hasattr(node, "adapt")
