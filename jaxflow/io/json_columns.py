"""JSON values as the columns of a block, and the spec that fits them."""

import collections
import itertools
import json
import reprlib
from collections.abc import Iterable

import jax
import numpy as np

from jaxflow.core.aliases import Block, ElementSpec, Json
from jaxflow.core.columns import object_array
from jaxflow.core.sequences import Sequences
from jaxflow.core.spec import RaggedSpec, Spec
from jaxflow.io.runs import offsets_of

MOST_DEPTH = 32
_NULL = type(None)


class UnseenSpec(RaggedSpec):
    """The spec of a field of which no value was seen."""


class MisfitError(Exception):
    """A value does not fit its field. If it `is_sound`, a spec that was guessed is at fault, and not the value."""

    def __init__(self, value: Json, is_sound: bool = False) -> None:
        super().__init__("is missing or null" if value is None else f"holds {reprlib.repr(value)}")
        self.is_sound = is_sound
        self.path: tuple[str, ...] = ()


def spec_for(values: list[Json], depth: int = 0) -> ElementSpec:
    """The spec for the commonest kind among these values. A list of objects becomes an object of lists."""
    if depth > MOST_DEPTH:
        raise RecursionError
    kinds = collections.Counter(float if type(value) is int else type(value) for value in values)
    has_gaps = bool(kinds.pop(_NULL, 0))
    kind = max(kinds, key=kinds.__getitem__, default=None)
    if kind is dict:
        objects = [value for value in values if type(value) is dict] + [{}] * has_gaps
        keys = dict.fromkeys(itertools.chain(*objects))
        fields = {key: spec_for([each.get(key) for each in objects], depth + 1) for key in keys}
        return {key: field for key, field in fields.items() if field != {}}
    if kind is list:
        items = spec_for([item for value in values if type(value) is list for item in value], depth + 1)
        return jax.tree.map(
            lambda leaf: (UnseenSpec if type(leaf) is UnseenSpec else RaggedSpec)(
                (None, *leaf.shape), leaf.dtype
            ),
            items,
        )
    if kind is None:
        return UnseenSpec((), np.float64)
    if kind is str or (kind is bool and not has_gaps):
        return Spec((), kind)
    if has_gaps or any(type(value) is float for value in values):
        return Spec((), np.float64)
    return Spec((), np.uint64 if max(value for value in values if type(value) is int) >= 2**63 else np.int64)


def fields_of(
    columns: dict[str, list[Json]], spec: dict[str, ElementSpec], is_declared: bool, unknown: set[str]
) -> Block:
    """Gaps become NaN, empty text or empty lists. Inner keys that a guessed spec lacks are added to `unknown`."""
    block = {}
    for key, field in spec.items():
        members, inner = columns[key], set[str]()
        try:
            if isinstance(field, Spec):
                block[key] = _column(members, field.shape, field.dtype, is_declared)
            else:
                block[key] = fields_of(
                    {name: _members(members, name) for name in field}, field, is_declared, inner
                )
                inner |= set() if is_declared else keys_with_values(members, field)
        except MisfitError as misfit:
            misfit.path = (key, *misfit.path)
            raise
        unknown |= {f"{key}.{name}" for name in inner}
    return block


def keys_with_values(values: list[Json], known: Iterable[str]) -> set[str]:
    """The keys of these objects, or lists of them, that are not `known` and hold something."""
    objects = [value for value in values if type(value) is dict]
    others = set().union(*objects).difference(known)
    found = {key for key in others if any(each.get(key) not in (None, {}, []) for each in objects)}
    if len(objects) < len(values) and (lists := [value for value in values if type(value) is list]):
        found |= keys_with_values(list(itertools.chain(*lists)), known)
    return found


def _members(values: list[Json], key: str) -> list[Json]:
    try:
        return list(map(dict.get, values, itertools.repeat(key)))
    except TypeError:
        _require(values, dict, list, _NULL)
        return [
            _members(value, key) if type(value) is list else None if value is None else value.get(key)
            for value in values
        ]


def _require(values: list[Json], *allowed: type) -> set[type]:
    kinds = set(map(type, values))
    if not kinds.issubset(allowed):
        odd = next(value for value in values if type(value) not in allowed)
        raise MisfitError(odd, is_sound=odd is None)
    return kinds


def _column(values: list[Json], shape: tuple[int | None, ...], dtype: np.dtype, is_declared: bool) -> Block:
    if not shape:
        return (_texts if dtype.kind in "US" else _numbers)(values, dtype, is_declared)
    if _NULL in _require(values, list, _NULL):
        values = [value or [] for value in values]
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    if shape[0] is not None and (lengths != shape[0]).any():
        raise MisfitError(values[np.argmax(lengths != shape[0])])
    items = _column(list(itertools.chain.from_iterable(values)), shape[1:], dtype, is_declared)
    offsets = offsets_of(lengths)
    if None in shape[1:]:
        empty = np.zeros([0, *(size or 0 for size in shape[1:])], object if dtype.kind in "US" else dtype)
        spans = itertools.pairwise(offsets.tolist())
        return object_array(_stacked(list(items[start:stop]), empty) for start, stop in spans)
    if shape[0] is None:
        return Sequences(items, offsets[:-1], offsets[1:])
    return items.reshape(len(values), shape[0], *items.shape[1:])


def _stacked(lists: list[np.ndarray], empty: np.ndarray) -> np.ndarray:
    """One array if these have one shape, and else an array of arrays."""
    if len({(each.shape, each.dtype) for each in lists}) > 1:
        return object_array(lists)
    return np.stack(lists) if lists else empty


def _texts(values: list[Json], dtype: np.dtype, is_declared: bool) -> np.ndarray:
    if (set(map(type, values)) if is_declared else _require(values, str, _NULL)) != {str}:
        values = [
            value if type(value) is str else "" if value is None else json.dumps(value, ensure_ascii=False)
            for value in values
        ]
    return object_array(
        values if dtype.kind == "U" else (each.encode(errors="surrogatepass") for each in values)
    )


def _numbers(values: list[Json], dtype: np.dtype, is_declared: bool) -> np.ndarray:
    if dtype.kind == "b":
        _require(values, bool)
    elif dtype.kind == "M":
        _require(values, str, _NULL)
    elif dtype.kind in "iu":
        if float in _require(values, int, float, *[bool] * is_declared):
            _refuse(value for value in values if type(value) is float and not value.is_integer())
            values = list(map(int, values))
    elif int in _require(values, int, float, bool, _NULL) and not is_declared:
        _refuse(value for value in values if type(value) is int and abs(value) > 2**53)
    try:
        return np.array(values, dtype if dtype.kind in "biuM" else np.float64).astype(dtype, copy=False)
    except (OverflowError, ValueError):
        raise MisfitError(values[0] if len(values) == 1 else values, is_sound=True) from None


def _refuse(values: Iterable[Json]) -> None:
    for value in values:
        raise MisfitError(value, is_sound=True)
