"""Pytrees as named arrays and JSON, which is how they are stored."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxflow.core.errors import UsageError
from jaxflow.train.run.placement import is_key, whole


def by_name(tree: Any, prefix: str) -> dict[str, Any]:
    return {prefix + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def named_leaves(tree: Any, prefix: str) -> dict[str, Any]:
    """Each leaf under its path, with keys as their words. Every process must call this."""
    return whole({k: jax.random.key_data(v) if is_key(v) else v for k, v in by_name(tree, prefix).items()})


def from_named(template: Any, arrays: Mapping[str, np.ndarray], prefix: str) -> Any:
    """The inverse of `named_leaves`. Leaves that `arrays` lacks, or has in another shape, are kept."""

    def fill(path: Any, leaf: Any) -> Any:
        array = arrays.get(prefix + jax.tree_util.keystr(path))
        if array is not None and is_key(leaf):
            return jax.random.wrap_key_data(jax.device_put(array), impl=jax.random.key_impl(leaf))
        return array if array is not None and array.shape == np.shape(leaf) else leaf

    return jax.tree.map_with_path(fill, template)


def outline_of(tree: Any, prefix: str) -> dict[str, str]:
    """The dtype and shape of each leaf."""
    types = {name: jax.typeof(leaf) for name, leaf in by_name(tree, prefix).items()}
    return {name: f"{kind.dtype}{list(kind.shape)}" for name, kind in types.items()}


def outline_difference(saved: Mapping[str, str], current: Mapping[str, str]) -> str | None:
    for name in {**saved, **current}:
        if saved.get(name) != current.get(name):
            return f"{name} was {saved.get(name, 'absent')}, and is now {current.get(name, 'absent')}."
    return None


def encode(value: Any, name: str, arrays: dict[str, Any]) -> Any:
    """`value` as JSON, with its arrays moved into `arrays`. The result shares nothing that can change."""
    if isinstance(value, np.generic) or value is None or isinstance(value, str | int | float):
        return value.item() if isinstance(value, np.generic) else value
    if is_key(value):
        return {
            "key": encode(jax.random.key_data(value), name, arrays),
            "impl": str(jax.random.key_impl(value)),
        }
    if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind not in "OUSTMm":
        arrays[name] = value.copy() if isinstance(value, np.ndarray) else whole(value)
        return {"array": name}
    if type(value) in (list, tuple):
        items = [encode(item, f"{name}[{number}]", arrays) for number, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        return {"dict": [encode(pair, f"{name}[{pair[0]!r}]", arrays)["tuple"] for pair in value.items()]}
    raise UsageError(
        f"A checkpoint cannot store {name}, which is a {type(value).__name__}. Use numbers, strings and "
        "arrays, in dicts, lists and tuples; jax.tree.leaves turns a model into a list."
    )


def decode(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The inverse of `encode`."""
    match value:
        case list():
            return [decode(item, arrays) for item in value]
        case {"array": name}:
            return arrays[name]
        case {"key": words, "impl": impl}:
            return jax.random.wrap_key_data(jax.device_put(decode(words, arrays)), impl=impl)
        case {"tuple": items}:
            return tuple(decode(items, arrays))
        case {"dict": pairs}:
            return dict(decode(pairs, arrays))
    return value
