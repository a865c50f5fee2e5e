"""An iterator's position as JSON.

Version 1 has `pipeline` (what it belongs to), `key`, `cursor`, `skip` (elements to drop from that
cursor on), `position`, `host` (which engine made the cursor) and a `crc32` of those last five.
"""

import base64
import json
import zlib
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.columns import object_array
from jaxflow.core.errors import RecordError, StateError
from jaxflow.core.keys import Key
from jaxflow.data.identity import difference, outline
from jaxflow.data.stages.cursor import Fault, Held, Row, Scratch
from jaxflow.data.stages.stage import Stage

VERSION = 1


@dataclass(frozen=True)
class Position:
    """`skip` elements past `cursor`, which is `before` elements into the pass."""

    key: Key
    cursor: Any
    skip: int = 0
    before: int = 0


def to_json(stage: Stage, at: Position) -> dict[str, Any]:
    cursor, skip = (np.int32(at.before + at.skip), 0) if stage.counted else (at.cursor, at.skip)
    body = {
        "key": [int(half) for half in jax.device_get(at.key)],
        "cursor": _encode(cursor),
        "skip": skip,
        "position": at.before + at.skip,
        "host": stage.runs_on_host and not stage.counted,
    }
    return {"version": VERSION, "pipeline": outline(stage), **body, "crc32": _checksum(body)}


def from_json(stage: Stage, state: Any) -> Position:
    try:
        if state["version"] > VERSION:
            raise StateError(f"This iterator state has format version {state['version']}. Upgrade jaxflow.")
        body = {name: state[name] for name in ("key", "cursor", "skip", "position", "host")}
        if _checksum(body) != state["crc32"]:
            raise StateError(
                "This iterator state was changed after get_state() made it: its checksum is wrong."
            )
        change = difference(state["pipeline"], outline(stage))
    except (KeyError, TypeError, IndexError) as error:
        raise StateError(
            f"This is not a state from get_state() ({type(error).__name__}: {error})."
        ) from error
    if not change and body["host"] != (stage.runs_on_host and not stage.counted):
        change = "one of them is read on the host (as in eager mode) and the other is not"
    if change:
        raise StateError(f"This state belongs to another pipeline: {change}. Build the pipeline as it was.")
    key = np.uint32(body["key"][0]), np.uint32(body["key"][1])
    return Position(key, _decode(body["cursor"]), body["skip"], body["position"] - body["skip"])


def like(template: Any, cursor: Any) -> Any:
    """A decoded cursor in the structure and dtypes of `template`, with its scratch space zeroed."""

    def is_scratch(node: Any) -> bool:
        return isinstance(node, Scratch)

    def fill(shape: Any, saved: Any) -> Any:
        if is_scratch(shape):
            return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), shape)
        if jax.dtypes.issubdtype(shape.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(saved)
        return np.asarray(saved, shape.dtype).reshape(shape.shape)

    shapes, structure = jax.tree.flatten(template, is_leaf=is_scratch)
    try:
        saved = jax.tree.leaves(cursor, is_leaf=is_scratch)
        return structure.unflatten([fill(*pair) for pair in zip(shapes, saved, strict=True)])
    except ValueError as error:
        raise StateError(f"This state belongs to another pipeline: its buffers differ ({error}).") from error


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def _encode(node: Any) -> Any:
    match node:
        case None | str():
            return node
        case bytes():
            return {"bytes": base64.b64encode(node).decode()}
        case jax.tree_util.PyTreeDef():
            return None
        case Scratch():
            return {"scratch": True}
        case RecordError():
            return {"error": str(node)}
        case Fault():
            return {"fault": int(jax.device_get(node.code))}
        case Held():
            return {"held": [_encode(node.form), _encode(node.kept_slots())]}
        case tuple() | Row():
            return [_encode(each) for each in node]
        case dict():
            return {"dict": [[name, _encode(value)] for name, value in node.items()]}
    if not hasattr(node, "__array__") and not np.isscalar(node):
        return _encode(tuple(jax.tree.leaves(node)))  # A node of a held element, such as Masked.
    if isinstance(node, jax.Array) and jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key):
        node = jax.random.key_data(node)
    array = np.asarray(jax.device_get(node))
    if array.dtype == object:
        return {"objects": [_encode(each) for each in array.flat], "shape": list(array.shape)}
    return {
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "data": base64.b64encode(array.tobytes()).decode(),
    }


def _decode(node: Any) -> Any:
    match node:
        case None | str():
            return node
        case list():
            return tuple(map(_decode, node))
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"scratch": _}:
            return Scratch(None)
        case {"error": message}:
            return RecordError(message)
        case {"fault": code}:
            return Fault(np.int32(code))
        case {"held": [form, slots]}:
            return Held(_decode(form), _decode(slots))
        case {"dict": items}:
            return {name: _decode(value) for name, value in items}
        case {"objects": items, "shape": shape}:
            return object_array(map(_decode, items)).reshape(shape)
    return np.frombuffer(base64.b64decode(node["data"]), node["dtype"]).reshape(node["shape"])[()]
