"""An iterator's position as JSON.

It has `pipeline` (what it belongs to), `key`, `cursor`, `skip` (elements to drop from that
cursor on), `position`, `host` (which engine made the cursor) and a `crc32` of those last five.
The bytes of arrays are in base64 or, in a checkpoint, are spans of a separate buffer.
"""

import base64
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Array, Cursor, ElementSpec, Json
from jaxflow.core.blocks import column_of
from jaxflow.core.columns import native, object_array
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import FatalRecordError, RecordError, StateError
from jaxflow.core.keys import Key, has_key_dtype, is_key
from jaxflow.core.nesting import check_depth
from jaxflow.data.protocol.buffered import BlockRows, Buffered, BufferedBlock
from jaxflow.data.protocol.cursor import Fault, Lookahead, MixedRows, Scratch
from jaxflow.data.protocol.pulling import discard
from jaxflow.data.protocol.stage import Stage, first_cursor
from jaxflow.data.saved import schedules, states_v1
from jaxflow.data.saved.identity import difference, signature
from jaxflow.data.sources.unindexed import with_indexes

VERSION = 2
Store = Callable[[bytes], Json]
Load = Callable[[Json], bytes]


@dataclass(frozen=True)
class Position:
    """`skip` elements past `cursor`, which is `before` elements into the pass."""

    key: Key
    cursor: Cursor
    skip: int = 0
    before: int = 0
    on_host: bool = False  # which engine the cursor is for


def to_json(stage: Stage, at: Position, buffer: bytearray | None = None) -> dict[str, Json]:
    """With a `buffer`, bytes are appended to it, and `from_json` needs it too."""

    def store(raw: bytes) -> str | list[int]:
        if buffer is None:
            return base64.b64encode(raw).decode()
        buffer.extend(raw)
        return [len(buffer) - len(raw), len(buffer)]

    is_index = stage.extent.cursor_is_index
    cursor, skip = (np.int32(at.before + at.skip), 0) if is_index else (at.cursor, at.skip)
    body = {
        "key": [int(half) for half in jax.device_get(at.key)],
        "cursor": _encode(cursor, store),
        "skip": skip,
        "position": at.before + at.skip,
        "host": at.on_host and not is_index,
    }
    return {"version": VERSION, "pipeline": signature(stage), **body, "crc32": _checksum(body)}


def stage_for(stage: Stage, state: Json) -> Stage:
    """The pipeline to which a state refers. The first release numbered the lines of gzip files on opening."""
    match state:
        case {"pipeline": {"stages": list(saved)}} if saved != signature(stage)["stages"]:
            return with_indexes(stage, only_as_released=True)
    return stage


def from_json(stage: Stage, state: Json, buffer: np.ndarray | None = None) -> Position:
    at = _decoded(stage, state, buffer)
    if change := weights_passed(stage, state, buffer):
        raise StateError(
            f"This state belongs to another pipeline: {change}. Change the weights further ahead."
        )
    return at


def weights_passed(stage: Stage, state: Json, buffer: np.ndarray | None) -> str | None:
    """A sentence on a mixture whose weights have changed for rows that this state has begun, if there is one."""
    if not (changes := schedules.changed(stage, state["pipeline"].get("schedules", []))):
        return None
    at = _decoded(stage, state, buffer)
    if stage.extent.cursor_is_index:
        return schedules.passed(stage, changes, at.cursor)
    engine, cursor = HostEngine() if at.on_host else Engine(), at.cursor
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        if not at.on_host:
            cursor = like(jax.eval_shape(lambda: first_cursor(stage, engine, at.key)), cursor)
        cursor = discard(stage, engine, at.key, cursor, at.skip)
        further = discard(stage, engine, at.key, cursor, 1) if schedules.is_inside_a_block(cursor) else None
        return schedules.passed(stage, changes, (cursor, further))


def _decoded(stage: Stage, state: Json, buffer: np.ndarray | None) -> Position:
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
        change = difference(state["pipeline"], signature(stage))
    except (KeyError, TypeError, IndexError) as error:
        raise StateError(
            f"This is not a state from get_state() ({type(error).__name__}: {error})."
        ) from error
    on_host = stage.traits.runs_on_host if stage.extent.cursor_is_index else body["host"]
    if not change and on_host not in (stage.traits.runs_on_host, stage.traits.needs_host):
        change = "one of them is read on the host (as in eager mode) and the other is not"
    if change:
        raise StateError(f"This state belongs to another pipeline: {change}. Build the pipeline as it was.")
    key = np.uint32(body["key"][0]), np.uint32(body["key"][1])
    cursor = states_v1.migrated(body["cursor"]) if state["version"] == 1 and body["host"] else body["cursor"]
    return Position(key, _decode(cursor, load), body["skip"], body["position"] - body["skip"], on_host)


def after(stage: Stage, key: Key, count: int) -> Position:
    """The position `count` elements into a pass, which a stream reaches by going through them."""
    cursor, skip, before = (np.int32(count), 0, count) if stage.extent.cursor_is_index else (None, count, 0)
    return Position(key, cursor, skip, before, stage.traits.runs_on_host)


def like(template: Cursor, cursor: Cursor) -> Cursor:
    """A decoded cursor in the structure and dtypes of `template`, with its scratch space zeroed."""

    def is_scratch(node: object) -> bool:
        return isinstance(node, Scratch)

    def fill(shape: ElementSpec, saved: Array) -> Array:
        if is_scratch(shape):
            return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), shape)
        if has_key_dtype(shape):
            return jax.random.wrap_key_data(saved)
        return np.asarray(saved, shape.dtype).reshape(shape.shape)

    shapes, structure = jax.tree.flatten(template, is_leaf=is_scratch)
    try:
        saved = jax.tree.leaves(cursor, is_leaf=is_scratch)
        return structure.unflatten([fill(*pair) for pair in zip(shapes, saved, strict=True)])
    except ValueError as error:
        raise StateError(f"This state belongs to another pipeline: its buffers differ ({error}).") from error


def _checksum(body: dict[str, Json]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def _encode(node: Cursor, store: Store) -> Json:
    match node:
        case None | str():
            return node
        case bytes():
            return {"bytes": store(node)}
        case Scratch():
            return {"scratch": True}
        case Fault():
            return {"fault": int(jax.device_get(node.code))}
        case MixedRows():
            return {"mixed": [int(each) for each in jax.device_get((*node.count, node.mixture))]}
        case Lookahead():
            return {"lookahead": [_encode(node.state, store), _encode(node.used, store)]}
        case Buffered():
            return {"held": [_encode(node.variant, store), _encode(node.slots, store)]}
        case BlockRows():
            pairs = zip(node.blocks.flat, node.rows.flat, strict=True)
            return {"rows": [_encode_row(*pair, store) for pair in pairs], "shape": list(node.rows.shape)}
        case tuple():
            return [_encode(each, store) for each in node]
        case dict():
            return {"dict": [[name, _encode(value, store)] for name, value in node.items()]}
    if not hasattr(node, "__array__") and not np.isscalar(node):
        return _encode(tuple(jax.tree.leaves(node)), store)  # A node of a buffered element, such as Masked.
    if is_key(node):
        node = jax.random.key_data(node)
    array = native(np.asarray(jax.device_get(node)))
    if array.dtype == object:
        return {"objects": [_encode(each, store) for each in array.flat], "shape": list(array.shape)}
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": store(array.tobytes())}


def _encode_row(block: BufferedBlock | None, row: int, store: Store) -> Json:
    if block is not None and block.error:
        return {"error": str(block.error), "fatal": isinstance(block.error, FatalRecordError)}
    return block and [_encode(leaf, store) for leaf in block.row(row)]


def _decode_row(node: Json, load: Load) -> BufferedBlock | None:
    if isinstance(node, dict):
        return BufferedBlock.of((FatalRecordError if node.get("fatal") else RecordError)(node["error"]))
    return node and BufferedBlock([column_of([_decode(leaf, load)]) for leaf in node])


def _decode(node: Json, load: Load) -> Cursor:
    match node:
        case None | str():
            return node
        case list():
            return tuple([_decode(each, load) for each in node])
        case {"bytes": stored}:
            return load(stored)
        case {"scratch": _}:
            return Scratch(None)
        case {"fault": code}:
            return Fault(np.int32(code))
        case {"mixed": [high, low, mixture]}:
            return MixedRows((np.uint32(high), np.uint32(low)), np.uint32(mixture))
        case {"lookahead": [state, used]}:
            return Lookahead(_decode(state, load), int(_decode(used, load)))
        case {"held": [variant, slots]}:
            return Buffered(_decode(variant, load), _decode(slots, load))
        case {"rows": rows, "shape": shape}:
            blocks = object_array([_decode_row(row, load) for row in rows]).reshape(shape)
            return BlockRows(blocks, np.zeros(shape, np.int64))
        case {"dict": items}:
            return {name: _decode(value, load) for name, value in items}
        case {"objects": items, "shape": shape}:
            return object_array([_decode(each, load) for each in items]).reshape(shape)
    return np.frombuffer(load(node["data"]), node["dtype"]).reshape(node["shape"])[()]
