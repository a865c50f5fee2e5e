"""How each leaf of an element is laid out as a column of Arrow."""

import ast
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxflow.core.aliases import ElementSpec
from jaxflow.core.errors import DataError
from jaxflow.core.extras import import_extra
from jaxflow.core.spec import field_name

Shape = tuple[int | None, ...]
ArrowArray: TypeAlias = Any

_ARROW_NUMBERS = frozenset(
    [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    + ["float16", "float32", "float64"]
)


@dataclass(frozen=True)
class Field:
    """A row is a run of *items*, each a number or a string. They lie in up to four buffers, in this order:

    - `offsets`, where `shape` has a None: where each row starts, counted in `step` items;
    - `text`, for strings: the byte at which each item starts;
    - `values`: the items;
    - `shapes`, where more than the first size may vary: each row's shape.
    """

    name: str
    dtype: np.dtype
    shape: Shape

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "US"

    @property
    def keeps_shapes(self) -> bool:
        return None in self.shape[1:]

    @cached_property
    def step(self) -> int:
        return 1 if self.keeps_shapes else math.prod(size for size in self.shape if size is not None)

    @cached_property
    def buffers(self) -> tuple[str, ...]:
        has = {
            "offsets": None in self.shape,
            "text": self.is_text,
            "values": True,
            "shapes": self.keeps_shapes,
        }
        return tuple(name for name in has if has[name])

    def arrow_array(self, rows: int, buffers: dict[str, np.ndarray]) -> ArrowArray:
        """The column that holds these buffers, with no copy."""
        pa = import_extra("pyarrow", "tables")
        held = {name: pa.py_buffer(buffer) for name, buffer in buffers.items()}
        steps = int(buffers["offsets"][-1]) if "offsets" in buffers else rows
        sizes = [] if self.keeps_shapes else [size for size in self.shape if size is not None]
        own = [held[name] for name in ("text", "values") if name in held]
        array = pa.Array.from_buffers(self._item_type(), steps * self.step, [None, *own])
        if self.dtype == bool:  # Arrow's plain booleans are bits, which cannot be mapped as NumPy's bytes.
            array = pa.ExtensionArray.from_storage(pa.bool8(), array)
        while sizes:
            kind = pa.list_(array.type, sizes.pop())
            array = pa.Array.from_buffers(kind, steps * math.prod(sizes), [None], children=[array])
        if "offsets" in held:
            kind = pa.large_list(array.type)
            array = pa.Array.from_buffers(kind, rows, [None, held["offsets"]], children=[array])
        if self.keeps_shapes:
            shapes = pa.FixedSizeListArray.from_arrays(pa.array(buffers["shapes"]), len(self.shape))
            array = pa.StructArray.from_arrays([array, shapes], ["data", "shape"])
        return array

    def _item_type(self) -> object:
        pa, dtype = import_extra("pyarrow", "tables"), self.dtype
        if self.is_text:
            return pa.large_string() if dtype.kind == "U" else pa.large_binary()
        if dtype.kind in "Mm":
            unit, count = np.datetime_data(dtype)
            if count == 1 and unit in ("s", "ms", "us", "ns"):
                return pa.timestamp(unit) if dtype.kind == "M" else pa.duration(unit)
            return pa.int64()
        if dtype.name in _ARROW_NUMBERS:
            return pa.from_numpy_dtype(dtype)
        return pa.int8() if dtype.kind == "b" else pa.binary(dtype.itemsize)


def fields_of(spec: ElementSpec, is_guessed: bool) -> tuple[Field, ...]:
    """Every shard has one schema, so where the spec is only a guess each size is stored as if it varied."""
    leaves = jax.tree.leaves_with_path(spec)
    names = [jax.tree_util.keystr(path, simple=True, separator=".") or "value" for path, _ in leaves]
    if len(set(names)) < len(names):
        names = [f"{name}#{number}" for number, name in enumerate(names)]
    for path, leaf in leaves:
        if not isinstance(leaf.dtype, np.dtype):
            raise DataError(
                f"save() cannot store {field_name(path)}, which is a PRNG key.\n"
                "    save jax.random.key_data(key), and call jax.random.wrap_key_data in a map() after it"
            )
        if leaf.dtype.hasobject:
            raise DataError(
                f"save() cannot store {field_name(path)}, which holds Python objects.\n"
                "    turn them into numbers, text or bytes with host_map()"
            )
    return tuple(
        Field(_printable(name), leaf.dtype, (None,) * len(leaf.shape) if is_guessed else leaf.shape)
        for name, (_, leaf) in zip(names, leaves, strict=True)
    )


def _printable(name: str) -> str:
    return name.encode("utf-8", "backslashreplace").decode()


def dtype_text(dtype: np.dtype) -> str:
    """Its name or, for records, the list that a `.npy` file would hold."""
    if dtype.type is np.void:
        return repr(np.lib.format.dtype_to_descr(dtype)) if dtype.names else f"V{dtype.itemsize}"
    return dtype.name


def dtype_from(text: str) -> np.dtype:
    dtype = np.lib.format.descr_to_dtype(ast.literal_eval(text)) if text[0] == "[" else np.dtype(text)
    if dtype.hasobject or dtype_text(dtype) != text or not (dtype.itemsize or dtype.kind in "US"):
        raise ValueError(f"{text!r} is not a dtype that save() writes")
    return dtype
