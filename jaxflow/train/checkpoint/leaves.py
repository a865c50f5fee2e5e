"""Pytrees as named arrays and JSON, which is how they are stored."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxflow.core.errors import StateError, UsageError
from jaxflow.core.keys import is_key
from jaxflow.core.meshes import chosen_sharding, names_axes
from jaxflow.core.processes import from_host, shards_moved
from jaxflow.train.aliases import Array, Json, KeyPath, PyTree, State
from jaxflow.train.model.average import first_average
from jaxflow.train.state import TrainState


def by_name(tree: PyTree, prefix: str) -> dict[str, Array]:
    return {prefix + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def named_leaves(tree: PyTree, prefix: str) -> dict[str, Array]:
    """Each leaf under its path, with keys as their words."""
    return {k: jax.random.key_data(v) if is_key(v) else v for k, v in by_name(tree, prefix).items()}


def from_named(template: PyTree, arrays: Mapping[str, np.ndarray], prefix: str) -> PyTree:
    """The inverse of `named_leaves`. Leaves that `arrays` lacks, or has in another shape, are kept."""

    def fill(path: KeyPath, leaf: Array) -> Array:
        array = arrays.get(prefix + jax.tree_util.keystr(path))
        if array is not None and is_key(leaf):
            return jax.random.wrap_key_data(jax.device_put(array), impl=jax.random.key_impl(leaf))
        return array if array is not None and array.shape == np.shape(leaf) else leaf

    return jax.tree.map_with_path(fill, template)


def saved_state(template: State, arrays: Mapping[str, np.ndarray]) -> State:
    """The state in `arrays`. An average that the saved run did not keep starts from its model."""
    state = from_named(template, arrays, "state")
    if not isinstance(state, TrainState):
        return state
    for field, part in (("ema", "params"), ("ema_state", "state")):
        if not any(name.startswith(f"state.{field}") for name in arrays):
            first = first_average(from_named(getattr(template, field), arrays, f"state.model.{part}"))
            state = state.replace(**{field: first})
    return state


def signature_of(tree: PyTree, prefix: str) -> dict[str, str]:
    """The dtype and shape of each leaf."""
    types = {name: jax.typeof(leaf) for name, leaf in by_name(tree, prefix).items()}
    return {name: f"{kind.dtype}{list(kind.shape)}" for name, kind in types.items()}


def signature_difference(saved: Mapping[str, str], current: Mapping[str, str]) -> str | None:
    for name in {**saved, **current}:
        if saved.get(name) != current.get(name):
            return f"{name} was {saved.get(name, 'absent')}, and is now {current.get(name, 'absent')}."
    return None


def with_weights(model: PyTree, prefix: str, saved: Json, arrays: dict[str, Array], source: object) -> PyTree:
    """`model` with the `arrays` that were read from `source`, if their `saved` signature is its own."""
    if difference := signature_difference(saved, signature_of(model, prefix)):
        raise StateError(f"{source} holds the weights of another model: {difference}")
    return from_named(model, arrays, prefix)


def placed_like(tree: PyTree, template: PyTree) -> PyTree:
    """`tree`, which has been read from a file, with each leaf where that of `template` was put."""

    def place(leaf: Array, like: Array) -> jax.Array:
        if leaf is like and isinstance(leaf, jax.Array):  # it was not read
            return leaf
        if is_key(leaf):
            return jax.random.wrap_key_data(
                place(jax.random.key_data(leaf), like), impl=jax.random.key_impl(leaf)
            )
        if isinstance(leaf, jax.Array) and names_axes(leaf.sharding):  # it was read by shards
            return shards_moved(leaf, like.sharding)
        return from_host(jax.device_get(leaf), chosen_sharding(like))

    return jax.tree.map(place, tree, template)


def encode(value: PyTree, name: str, arrays: dict[str, Array]) -> Json:
    """`value` as JSON, with its arrays moved into `arrays`. The result shares nothing that can change."""
    if isinstance(value, np.generic) or value is None or isinstance(value, str | int | float):
        return value.item() if isinstance(value, np.generic) else value
    if is_key(value):
        return {
            "key": encode(jax.random.key_data(value), name, arrays),
            "impl": str(jax.random.key_impl(value)),
        }
    if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind not in "OUSTMm":
        arrays[name] = value.copy() if isinstance(value, np.ndarray) else value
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


def decode(value: Json, arrays: Mapping[str, np.ndarray]) -> PyTree:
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
