"""An iterator's position as JSON.

Version 1 has `pipeline` (what it belongs to), `key`, `cursor`, `skip` (elements to drop from that
cursor on), `position`, `host` (which engine made the cursor) and a `crc32` of those last five.
The bytes of arrays are in base64 or, in a checkpoint, are spans of a separate buffer.
"""

import base64
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.columns import native, object_array
from jaxflow.core.errors import RecordError, StateError
from jaxflow.core.keys import Key
from jaxflow.core.nesting import check_depth
from jaxflow.data.protocol.cursor import Fault, Held, Row, Scratch
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.saved.identity import difference, outline

VERSION = 1


@dataclass(frozen=True)
class Position:
    """`skip` elements past `cursor`, which is `before` elements into the pass."""

    key: Key
    cursor: Any
    skip: int = 0
    before: int = 0


def to_json(stage: Stage, at: Position, buffer: bytearray | None = None) -> dict[str, Any]:
    """With a `buffer`, bytes are appended to it, and `from_json` needs it too."""

    def store(raw: bytes) -> str | list[int]:
        if buffer is None:
            return base64.b64encode(raw).decode()
        buffer.extend(raw)
        return [len(buffer) - len(raw), len(buffer)]

    cursor, skip = (np.int32(at.before + at.skip), 0) if stage.counted else (at.cursor, at.skip)
    body = {
        "key": [int(half) for half in jax.device_get(at.key)],
        "cursor": _encode(cursor, store),
        "skip": skip,
        "position": at.before + at.skip,
        "host": stage.runs_on_host and not stage.counted,
    }
    return {"version": VERSION, "pipeline": outline(stage), **body, "crc32": _checksum(body)}


def from_json(stage: Stage, state: Any, buffer: np.ndarray | None = None) -> Position:
    def load(stored: str | list[int]) -> bytes:
        if isinstance(stored, str) or buffer is None:
            return base64.b64decode(str(stored))
        return buffer[slice(*stored)].tobytes()

    check_depth(state, "This iterator state", StateError)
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
    return Position(key, _decode(body["cursor"], load), body["skip"], body["position"] - body["skip"])


def after(stage: Stage, key: Key, count: int) -> Position:
    """The position `count` elements into a pass, which a stream reaches by going through them."""
    return Position(key, np.int32(count), 0, count) if stage.counted else Position(key, None, count)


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


def _encode(node: Any, store: Callable[[bytes], str | list[int]]) -> Any:
    match node:
        case None | str():
            return node
        case bytes():
            return {"bytes": store(node)}
        case jax.tree_util.PyTreeDef():
            return None
        case Scratch():
            return {"scratch": True}
        case RecordError():
            return {"error": str(node)}
        case Fault():
            return {"fault": int(jax.device_get(node.code))}
        case Held():
            return {"held": [_encode(node.form, store), _encode(node.kept_slots(), store)]}
        case tuple() | Row():
            return [_encode(each, store) for each in node]
        case dict():
            return {"dict": [[name, _encode(value, store)] for name, value in node.items()]}
    if not hasattr(node, "__array__") and not np.isscalar(node):
        return _encode(tuple(jax.tree.leaves(node)), store)  # A node of a held element, such as Masked.
    if isinstance(node, jax.Array) and jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key):
        node = jax.random.key_data(node)
    array = native(np.asarray(jax.device_get(node)))
    if array.dtype == object:
        return {"objects": [_encode(each, store) for each in array.flat], "shape": list(array.shape)}
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": store(array.tobytes())}


def _decode(node: Any, load: Callable[[str | list[int]], bytes]) -> Any:
    match node:
        case None | str():
            return node
        case list():
            return tuple([_decode(each, load) for each in node])
        case {"bytes": stored}:
            return load(stored)
        case {"scratch": _}:
            return Scratch(None)
        case {"error": message}:
            return RecordError(message)
        case {"fault": code}:
            return Fault(np.int32(code))
        case {"held": [form, slots]}:
            return Held(_decode(form, load), _decode(slots, load))
        case {"dict": items}:
            return {name: _decode(value, load) for name, value in items}
        case {"objects": items, "shape": shape}:
            return object_array([_decode(each, load) for each in items]).reshape(shape)
    return np.frombuffer(load(node["data"]), node["dtype"]).reshape(node["shape"])[()]
