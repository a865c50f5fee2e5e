"""The parameters that `train_only` chooses, and the rest. Each part is shaped like the whole, with None for gaps."""

import functools
from fnmatch import fnmatchcase

import jax

from jaxflow.core.errors import ArgumentError, UsageError, listing, shown
from jaxflow.train.aliases import Params, TreeDef
from jaxflow.train.model.names import parameter_names

Patterns = tuple[str, ...]  # none at all stand for every parameter


def checked(patterns: Patterns, forward: object, params: Params) -> Patterns:
    """A user's patterns, in a form that is equal for equal choices."""
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError(
            f"train_only takes one or more patterns, each a string, not {shown(patterns)}.\n"
            '    write:  model.train_only("head.*", "*.bias")'
        )
    names = parameter_names(forward, params)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ArgumentError(
                f"train_only: {pattern!r} matches no parameter. A pattern must match a whole name, with * for any "
                f"part of it. The names are {listing(names, str)}."
            )
    return tuple(sorted(set(patterns))) if any(are_frozen(patterns, forward, params)) else ()


def are_frozen(patterns: Patterns, forward: object, params: Params) -> tuple[bool, ...]:
    """For each leaf of `params`."""
    return _are_frozen(patterns, type(forward), jax.tree.structure(params))  # type: ignore[arg-type]


@functools.lru_cache(32)  # A run asks at every dispatch.
def _are_frozen(patterns: Patterns, forward: type, structure: TreeDef) -> tuple[bool, ...]:
    names = parameter_names(forward, structure.unflatten(range(structure.num_leaves)))
    return tuple(not any(fnmatchcase(name, pattern) for pattern in patterns) for name in names)


def parted(patterns: Patterns, forward: object, params: Params) -> tuple[Params, Params]:
    """The trained part and the frozen part."""
    if not patterns:
        return params, None
    leaves, structure = jax.tree.flatten(params)
    pairs = list(zip(leaves, are_frozen(patterns, forward, params), strict=True))
    return (
        structure.unflatten(None if is_frozen else leaf for leaf, is_frozen in pairs),
        structure.unflatten(leaf if is_frozen else None for leaf, is_frozen in pairs),
    )


def filled(part: Params, rest: Params) -> Params:
    """`part`, with the leaves of `rest` in its gaps."""
    return jax.tree.map(
        lambda own, other: other if own is None else own, part, rest, is_leaf=lambda x: x is None
    )
