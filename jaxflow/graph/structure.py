"""Pytrees as JSON, so that a file can describe them without naming any class."""

from collections.abc import Callable
from typing import Any

import jax

from jaxflow.core.errors import ArgumentError
from jaxflow.core.padding import Masked, Padded

_SEQUENCES = {"list": list, "tuple": tuple}
_RECORDS = {"Masked": Masked, "Padded": Padded}


def plain(tree: Any) -> Any:
    """`tree` with each node of the user's own type, named tuples included, replaced by a dict."""
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    children = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)[0]
    if type(tree) in (list, tuple, Masked, Padded):
        parts = [plain(child) for _, child in children]
        return type(tree)(parts) if isinstance(tree, list | tuple) else type(tree)(*parts)
    if type(tree) is dict:
        return {key: plain(child) for key, child in tree.items()}
    return {jax.tree_util.keystr(path, simple=True): plain(child) for path, child in children}


def restorer(tree: Any) -> Callable[[Any], Any]:
    """The inverse of `plain`, for trees shaped like `tree`."""
    structure = jax.tree.structure(tree)
    order = jax.tree.leaves(plain(jax.tree.unflatten(structure, range(structure.num_leaves))))

    def restore(simple: Any) -> Any:
        leaves = dict(zip(order, jax.tree.leaves(simple), strict=True))
        return jax.tree.unflatten(structure, [leaves[index] for index in range(len(order))])

    return restore


def encode(tree: Any, encode_leaf: Callable[[Any], Any]) -> Any:
    """A plain tree as JSON."""
    if tree is None:
        return None
    if isinstance(tree, dict):
        if odd := [key for key in tree if not isinstance(key, str | int)]:
            raise ArgumentError(f"Only dicts with string or integer keys can be saved, not {odd[0]!r}.")
        return ["dict", [[key, encode(child, encode_leaf)] for key, child in tree.items()]]
    if isinstance(tree, list | tuple | Masked | Padded):
        children = tree if isinstance(tree, list | tuple) else vars(tree).values()
        return [type(tree).__name__, [encode(child, encode_leaf) for child in children]]
    return ["leaf", encode_leaf(tree)]


def decode(encoded: Any, decode_leaf: Callable[[Any], Any]) -> Any:
    """The inverse of `encode`."""
    if encoded is None:
        return None
    kind, content = encoded
    if kind == "leaf":
        return decode_leaf(content)
    if kind == "dict":
        return {key: decode(child, decode_leaf) for key, child in content}
    children = [decode(child, decode_leaf) for child in content]
    return _SEQUENCES[kind](children) if kind in _SEQUENCES else _RECORDS[kind](*children)
