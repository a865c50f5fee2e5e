"""Looking into pytrees."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxflow.core.keys import is_key
from jaxflow.train.aliases import PyTree, Shapes


def shapes_of(tree: PyTree) -> Shapes:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def nodes_of(tree: PyTree, kind: type) -> list[PyTree]:
    """The outermost parts of `tree` that are of this kind."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def parts_of(tree: PyTree) -> dict[str | int, PyTree]:
    """The items of a dict, tuple or list, such as several outputs, by key or index. Anything else has none."""
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    return dict(tree) if isinstance(tree, Mapping) else {}


def widened(leaf: jax.Array) -> jax.Array:
    """`leaf` in at least float32, in which a long sum or an average does not stall."""
    return (
        leaf
        if jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.dtype.itemsize >= 4
        else leaf.astype(jnp.float32)
    )


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` in the dtypes of `like`, whose leaves may be Python numbers."""

    def cast(leaf: jax.Array, other: jax.Array) -> jax.Array:
        return leaf if is_key(leaf) else leaf.astype(jnp.result_type(other))

    return jax.tree.map(cast, tree, like)
