"""The structure of an element as JSON: "leaf", or `[kind, names, children]`."""

import collections
import functools
from collections.abc import Collection

import jax

from jaxflow.core.aliases import ElementSpec, Json
from jaxflow.core.padding import Masked, Padded
from jaxflow.core.spec import Spec

_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict}
_SEQUENCES = {"tuple": tuple, "list": list}
_PAIRS = {"Masked": Masked, "Padded": Padded}


def structure_to(node: ElementSpec) -> Json:
    """A node of the user's own class has the kind "object", and the names that JAX gives its children."""
    if isinstance(node, Spec):
        return "leaf"
    if node is None:
        return ["None", [], []]
    kind, names = type(node).__name__, []
    if type(node) is _MAPPINGS.get(kind) and all(type(name) in (str, int, float, bool) for name in node):
        names, children = list(node), list(node.values())
    elif type(node) is _SEQUENCES.get(kind):
        children = list(node)
    elif type(node) is _PAIRS.get(kind):
        children = list(vars(node).values())
    elif isinstance(node, tuple) and hasattr(node, "_fields"):
        kind, names, children = "namedtuple", [kind, *node._fields], list(node)
    else:
        found = jax.tree.leaves_with_path(node, is_leaf=lambda each: each is not node)
        kind, names = "object", [jax.tree_util.keystr(path, simple=True) for path, _ in found]
        children = [child for _, child in found]
    return [kind, names, [structure_to(child) for child in children]]


def is_made_of(encoded: Json, kinds: Collection[str]) -> bool:
    """Whether every node has one of these kinds, and only text for names."""
    if encoded == "leaf":
        return True
    kind, names, children = encoded
    is_named_by_text = all(isinstance(name, str) for name in names)
    return kind in kinds and is_named_by_text and all(is_made_of(child, kinds) for child in children)


def structure_from(encoded: Json) -> object:
    """A pytree with 0 for each leaf. No class is imported: an object becomes an `OrderedDict` of its children."""
    if encoded == "leaf":
        return 0
    kind, names, children = encoded
    children = [structure_from(child) for child in children]
    if kind in (*_MAPPINGS, "object"):
        return _MAPPINGS.get(kind, collections.OrderedDict)(zip(names, children, strict=True))
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](children)
    if kind == "namedtuple":
        return _named_tuple(*names)(*children)
    return None if kind == "None" else _PAIRS[kind](*children)


@functools.cache  # JAX tells structures apart by their classes, and two loaded datasets should concatenate.
def _named_tuple(name: str, *fields: str) -> type:
    return collections.namedtuple(name if name.isidentifier() else "Element", fields, rename=True)
