"""Ops on strings, which are `bytes` and stay on the host."""

import base64
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxflow.graph.graphdef.nodes import Node
from jaxflow.graph.graphdef.ops.table import on_host


def _each(fn: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    together = np.broadcast(*arrays)
    return np.array([fn(*items) for items in together], object).reshape(together.shape)


def _in_bytes(node: Node) -> None:
    if node.get("unit", "BYTE") != "BYTE":
        raise ValueError("only the unit BYTE is supported")


def _substring(node: Node, *args: np.ndarray) -> Any:
    def cut(text: bytes, start: int, length: int) -> bytes:
        if abs(start) > len(text):
            raise ValueError(f"position {start} is outside a string of {len(text)} bytes")
        return text[start:] if length < 0 else text[start:][:length]

    _in_bytes(node)
    return _each(cut, *args)


def _length(node: Node, texts: np.ndarray) -> Any:
    _in_bytes(node)
    return _each(len, texts).astype(np.int32)


def _join(node: Node, *texts: np.ndarray) -> Any:
    separator = node.get("separator", "").encode(errors="surrogateescape")
    return _each(lambda *parts: separator.join(parts), *texts)


def _decode_raw(node: Node, texts: np.ndarray) -> Any:
    dtype = node["out_type"]
    stored = dtype.newbyteorder("<" if node.get("little_endian", True) else ">")
    rows = np.stack([np.frombuffer(text, stored) for text in texts.flat])
    return rows.reshape(*texts.shape, rows.shape[1]).astype(dtype)


OPS = {
    "Substr": on_host(_substring),
    "StringLength": on_host(_length),
    "StringJoin": on_host(_join),
    "DecodeRaw": on_host(_decode_raw),
    "DecodeBase64": on_host(lambda node, texts: _each(lambda t: base64.urlsafe_b64decode(t + b"=="), texts)),
}
