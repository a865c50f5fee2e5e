"""`padded_batch` and `bucket_by_sequence_length`: batches of sequences, at a few fixed widths."""

import bisect
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core.blocks import column_of, dense, is_itemised, own_copy
from jaxflow.core.columns import object_array
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import ArgumentError, DataError
from jaxflow.core.keys import Key
from jaxflow.core.padding import Padded
from jaxflow.core.spec import Spec, field_name
from jaxflow.data.functions.tiled import Measured
from jaxflow.data.functions.traced import call
from jaxflow.data.protocol.buffered import blank_held, first_block, hold, release
from jaxflow.data.protocol.cursor import Held
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import INFINITE, UNKNOWN, Pulled, Stage, Unary, pytree, static
from jaxflow.data.stages.window import Window

_NARROWEST = 8
_SAMPLE = 64
_READ_AHEAD = 256


class Padding:
    """Which leaves of an element are sequences, and how each is padded."""

    def __init__(self, parent: Stage, label: str, shapes: Any, values: Any) -> None:
        self.label = label
        paths, self.structure = jax.tree.flatten_with_path(parent.spec)
        self.names, self.specs = [field_name(path) for path, _ in paths], [spec for _, spec in paths]
        self.widths = [_leading(shape) for shape in self._per_leaf(shapes, "padded_shapes")]
        self.values = self._per_leaf(values, "padding_values")
        self.varies = [spec.shape[:1] == (None,) for spec in self.specs]
        if not any(self.varies) and parent.guessed and (sample := first_block(parent, _SAMPLE)) is not None:
            self.varies = [
                is_itemised(c) and bool(s.shape)
                for c, s in zip(jax.tree.leaves(sample), self.specs, strict=True)
            ]
        if not any(self.varies):
            self.varies = [bool(spec.shape) for spec in self.specs]
        if not isinstance(shapes, int):
            self.varies = [
                v or w not in (None, *s.shape[:1])
                for v, w, s in zip(self.varies, self.widths, self.specs, strict=True)
            ]
        if not any(self.varies):
            raise DataError(f"{label}: elements like {parent.spec} hold no sequence. Use batch().")

    def _per_leaf(self, given: Any, name: str) -> list[Any]:
        if given is None or np.isscalar(given):
            return [given] * self.structure.num_leaves
        try:
            return list(self.structure.flatten_up_to(given))
        except ValueError as error:
            raise ArgumentError(
                f"{self.label}: {name} must be one value or match the element ({error})"
            ) from error

    def __str__(self) -> str:
        return f"widths={self.widths}, values={[None if v is None else np.asarray(v).tolist() for v in self.values]}"

    def layout(self, rows: int | None) -> Any:
        return self.structure.unflatten(
            Padded(Spec((rows, width, *spec.shape[1:]), spec.dtype), Spec((rows,), np.int32))
            if varies
            else Spec((rows, *spec.shape), spec.dtype)
            for spec, width, varies in zip(self.specs, self.widths, self.varies, strict=True)
        )

    def batches(self, block: Any, counts: Any, floors: Any) -> Any:
        """The block of padded batches of `counts` rows each. A batch's width is its floor, if that is enough."""
        cuts = np.cumsum(counts)[:-1]
        leaves: list[Any] = []
        for leaf, column in enumerate(jax.tree.leaves(block)):
            pieces = np.split(column, cuts)
            if self.varies[leaf]:
                padded = [self._pad(leaf, piece, floor) for piece, floor in zip(pieces, floors, strict=True)]
                leaves.append(Padded(*map(column_of, zip(*padded, strict=True))))
            else:
                leaves.append(
                    column_of([dense(piece, f"{self.label}: {self.names[leaf]}") for piece in pieces])
                )
        return self.structure.unflatten(leaves)

    def _pad(self, leaf: int, rows: np.ndarray, floor: int) -> tuple[np.ndarray, np.ndarray]:
        place, items = f"{self.label}: {self.names[leaf]}", [np.asarray(row) for row in rows]
        lengths = np.fromiter(map(len, items), np.int32, len(items))
        longest, width = int(lengths.max()), self.widths[leaf]
        if width is None:
            width = floor if 0 < floor >= longest else max(_NARROWEST, 1 << (longest - 1).bit_length())
        if longest > width:
            raise DataError(
                f"{place} has {longest} steps, more than padded_shapes allows ({width}). Cut it first."
            )
        if len({item.shape[1:] for item in items}) > 1:
            raise DataError(f"{place} varies on more than its first axis, and only that one is padded.")
        steps, value = np.concatenate(items), self.values[leaf]
        value = (
            value
            if value is not None
            else self.specs[leaf].dtype.type().item()
            if steps.dtype == object
            else 0
        )
        if steps.dtype.kind in "iub" and np.asarray(value).astype(steps.dtype) != value:
            raise DataError(
                f"{place} has dtype {steps.dtype}, which cannot hold the padding value {value!r}."
            )
        data = np.full((len(items), width, *steps.shape[1:]), value, steps.dtype)
        data[np.arange(width) < lengths[:, None]] = steps
        return data, lengths


def _leading(shape: Any) -> int | None:
    size = next(iter(shape), None) if isinstance(shape, tuple | list) else shape
    return None if size is None or size < 0 else int(size)


@pytree
class PaddedBatch(Window):
    padding: Padding = static()

    name = "padded_batch"
    host_reason = "padded_batch()"

    def describe(self) -> str:
        return f"padded_batch({self.size}, {self.padding}, drop_remainder={self.remainder == 'drop'})"

    def layout(self, form: int) -> Any:
        return self.padding.layout(self.width - form)

    def stack(self, block: Any, counts: np.ndarray) -> Any:
        return self.padding.batches(block, counts, counts * 0)


@pytree
class Bucket(Unary):
    """The cursor holds the elements waiting in each bucket, and the full batches not yet handed out."""

    measure: Callable[..., Any] | None = static()
    boundaries: tuple[int, ...] = static()
    sizes: tuple[int, ...] = static()
    drop_remainder: bool = static()
    padding: Padding = static()

    name = "bucket_by_sequence_length"
    host_reason = "bucket_by_sequence_length()"
    reach = 0
    inspects = True
    forms = Forms()
    telling = (0,)

    def describe(self) -> str:
        return f"{self.name}({self.boundaries}, {self.sizes}, {self.padding}, drop_remainder={self.drop_remainder})"

    @cached_property
    def length(self) -> int:
        return INFINITE if self.parent.length == INFINITE else UNKNOWN

    @cached_property
    def footprint(self) -> int:
        return max(self.sizes) * self.parent.footprint

    def layout(self, form: int) -> Any:
        whole = (self.drop_remainder or self.length == INFINITE) and len(set(self.sizes)) == 1
        return self.padding.layout(self.sizes[0] if whole else None)

    def _length(self, leaves: Iterable[Any]) -> int:
        if self.measure is None:
            return max(
                leaf.shape[0] for leaf, varies in zip(leaves, self.padding.varies, strict=True) if varies
            )
        given = [
            np.asarray(x).view(Measured) if v else x
            for x, v in zip(own_copy(list(leaves)), self.padding.varies, strict=True)
        ]
        return int(call(self.measure, self.padding.structure.unflatten(given)))

    def open(self, engine: Engine, key: Key) -> Any:
        return self.parent.start(engine, key), tuple(np.empty(0, object) for _ in self.sizes), ()

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        inner, waiting, ready = cursor[0], [list(bucket) for bucket in cursor[1]], list(cursor[2])
        got = _READ_AHEAD
        while len(ready) < want and got == _READ_AHEAD:
            inner, addresses, got = self.parent.pull(engine, key, inner, _READ_AHEAD, _READ_AHEAD)
            for item in hold(engine, self.parent, addresses, got).slots[:got]:
                bucket = bisect.bisect_right(self.boundaries, self._length(item[1]))
                waiting[bucket].append(item)
                if len(waiting[bucket]) == self.sizes[bucket]:
                    ready.append((np.int64(bucket), object_array(waiting[bucket])))
                    waiting[bucket] = []
        if got < _READ_AHEAD:
            ready += [
                (np.int64(i), object_array(w)) for i, w in enumerate(waiting) if w and not self.drop_remainder
            ]
            waiting = [[] for _ in waiting]
        out, count = self.blank(engine, capacity), min(int(want), len(ready))
        out.slots[:count] = object_array(ready[:count])
        return (inner, tuple(map(object_array, waiting)), tuple(ready[count:])), out, engine.integer(count)

    def blank(self, engine: Engine, size: int, located: bool = False) -> Held:
        return blank_held(engine, self, size)

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        buckets, batches = zip(*addresses.slots, strict=True)
        block = release(self.parent, Held(None, np.concatenate(batches)))
        return self.padding.batches(
            block, list(map(len, batches)), [(*self.boundaries, 0)[i] for i in buckets]
        )
