"""The dotted names of a model's arrays, such as `layer1.0.conv.weight`. Files of weights store them."""

import collections

import jax
from jax.tree_util import GetAttrKey

from jaxflow.core.errors import UsageError
from jaxflow.train.aliases import KeyPath, Params, State


def parameter_names(forward: object, params: Params) -> list[str]:
    """A name for each leaf. `forward` is the model's function, which may be an adapter."""
    return [_dotted(forward, path) or "params" for path, _ in jax.tree.leaves_with_path(params)]


def array_names(forward: object, params: Params, state: State) -> list[str]:
    """Those of the parameters, then those of the state. They share one namespace, as in PyTorch."""
    if hasattr(forward, "state_paths"):
        paths = forward.state_paths(params, state)
    else:
        paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    names, others = parameter_names(forward, params), [_dotted(forward, path) or "state" for path in paths]
    names += others if set(names).isdisjoint(others) else [f"state.{name}" for name in others]
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise UsageError(f"{count} arrays of this model have the name {name!r}. Give one another key.")
    return names


def _dotted(forward: object, path: KeyPath) -> str:
    if getattr(forward, "boxes_arrays", False) and path[-1:] == (GetAttrKey("value"),):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator=".")
