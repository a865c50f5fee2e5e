"""The limit on how deeply stored JSON may nest, which keeps its readers from running out of stack."""

import json
from typing import Any

from jaxflow.core.errors import Error, FormatError

MAX_DEPTH = 200


def parse_json(text: str | bytes, place: object) -> Any:
    """`json.loads`, within the limit."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise FormatError(_too_deep(place)) from None
    check_depth(value, place, FormatError)
    return value


def check_depth(value: object, place: object, error: type[Error]) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = {id(node): node for node in level if isinstance(node, dict | list | tuple)}.values()
        if not nested:
            return
        level = [child for node in nested for child in (node.values() if isinstance(node, dict) else node)]
    raise error(_too_deep(place))


def _too_deep(place: object) -> str:
    return f"{place} nests lists and dicts more than {MAX_DEPTH} deep, which is jaxflow's limit for what it stores."
