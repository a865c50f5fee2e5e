"""`padded_batch`: batches of sequences, at a few fixed widths."""

from collections.abc import Callable
from functools import cached_property

import jax
import numpy as np

from jaxflow.core.aliases import Address, Array, Block, Element, ElementSpec
from jaxflow.core.arguments import integer
from jaxflow.core.blocks import column_of, dense, is_itemised, leaves_like, refuse_uneven_lists
from jaxflow.core.errors import ArgumentError, DataError, shown
from jaxflow.core.padding import Padded
from jaxflow.core.pytree import pytree, static
from jaxflow.core.sequences import cut, lengths_of, stretches_of
from jaxflow.core.spec import Spec, field_name
from jaxflow.data.functions.deferred import Deferred, undeferred
from jaxflow.data.protocol.measuring import Measure, measure_of
from jaxflow.data.protocol.pulling import first_block
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.protocol.traits import Traits
from jaxflow.data.stages.batch import Stack
from jaxflow.data.stages.lanes import check_lanes

_NARROWEST = 8
_SAMPLES = 4, 64  # how many elements to look at, first and at most


class Padding:
    """Which leaves of an element are sequences, and how each is padded."""

    def __init__(self, parent: Stage, label: str, shapes: Element, values: Element) -> None:
        self.label = label
        paths, self.structure = jax.tree.flatten_with_path(parent.spec)
        self.names, self.specs = [field_name(path) for path, _ in paths], [spec for _, spec in paths]
        self.widths = [_leading(shape) for shape in self._per_leaf(shapes, "padded_shapes")]
        self.values = self._per_leaf(values, "padding_values")
        self.varies = [spec.shape[:1] == (None,) for spec in self.specs]
        if not any(self.varies):
            self.varies = _likely_sequences(parent, self.specs)
        if not isinstance(shapes, int):
            self.varies = [
                v or w not in (None, *s.shape[:1])
                for v, w, s in zip(self.varies, self.widths, self.specs, strict=True)
            ]
        if not any(self.varies):
            raise DataError(f"{label}: elements like {parent.spec} hold no sequence. Use batch().")

    def _per_leaf(self, given: Element, name: str) -> list[Array]:
        if given is None or np.isscalar(given):
            return [given] * self.structure.num_leaves
        try:
            return leaves_like(self.structure, given)
        except ValueError as error:
            raise ArgumentError(
                f"{self.label}: {name} must be one value or match the element ({error})"
            ) from error

    def __str__(self) -> str:
        return f"widths={self.widths}, values={[None if v is None else np.asarray(v).tolist() for v in self.values]}"

    def batch_spec(self, rows: int | None) -> ElementSpec:
        return self.structure.unflatten(
            Padded(Spec((rows, width, *spec.shape[1:]), spec.dtype), Spec((rows,), np.int32))
            if varies
            else Spec((rows, *spec.shape), spec.dtype)
            for spec, width, varies in zip(self.specs, self.widths, self.varies, strict=True)
        )

    def batches(self, block: Block, counts: Array, floors: Array) -> Block:
        """The block of padded batches of `counts` rows each. A batch's width is its floor, if that is enough.

        `floors` has one for each batch, or a row of them for each leaf.
        """
        pairs = zip(jax.tree.leaves(block), self.varies, strict=True)
        refuse_uneven_lists(
            self.structure.unflatten(each if varies else None for each, varies in pairs), self.label
        )
        leaves: list[Block] = []
        floors = np.broadcast_to(floors, (len(self.specs), len(counts))).tolist()
        for leaf, column in enumerate(jax.tree.leaves(block)):
            pieces = cut(column, counts)
            if self.varies[leaf]:
                padded = [
                    self._pad(leaf, piece, floor) for piece, floor in zip(pieces, floors[leaf], strict=True)
                ]
                leaves.append(Padded(*map(column_of, zip(*padded, strict=True))))
            else:
                leaves.append(
                    column_of([dense(piece, f"{self.label}: {self.names[leaf]}") for piece in pieces])
                )
        return self.structure.unflatten(leaves)

    def _pad(self, leaf: int, rows: np.ndarray, floor: int) -> tuple[np.ndarray, np.ndarray]:
        label, stretches = f"{self.label}: {self.names[leaf]}", stretches_of(rows)
        lengths = lengths_of(rows).astype(np.int32)
        longest, width = int(lengths.max()), self.widths[leaf]
        if width is None:
            width = floor if 0 < floor >= longest else _width_for(longest)
        if longest > width:
            raise DataError(
                f"{label} has {longest} steps, more than padded_shapes allows ({width}). Cut it first."
            )
        if len({each.shape[1:] for each in stretches}) > 1:
            raise DataError(f"{label} varies on more than its first axis, and only that one is padded.")
        steps, value = np.concatenate(stretches), self.values[leaf]
        if value is None:
            value = self.specs[leaf].dtype.type().item() if steps.dtype == object else 0
        if steps.dtype.kind in "iub" and np.asarray(value).astype(steps.dtype) != value:
            raise DataError(
                f"{label} has dtype {steps.dtype}, which cannot hold the padding value {shown(value)}."
            )
        data = np.full((len(rows), width, *steps.shape[1:]), value, steps.dtype)
        data[np.arange(width) < lengths[:, None]] = steps
        return data, lengths


def _likely_sequences(parent: Stage, specs: list[Spec]) -> list[bool]:
    """Where no spec says that a leaf varies: those that are seen to, or else all that have an axis."""
    has_axis = [bool(spec.shape) for spec in specs]
    seen = has_axis
    for count in _SAMPLES if parent.shapes.guessed and sum(has_axis) > 1 else ():
        if (sample := first_block(parent, count)) is not None:
            seen = [
                axis and is_itemised(c) for axis, c in zip(has_axis, jax.tree.leaves(sample), strict=True)
            ]
        if seen == has_axis:
            break
    return seen if any(seen) else has_axis


def _width_for(longest: int) -> int:
    return max(_NARROWEST, 1 << (longest - 1).bit_length())


def _leading(shape: Array) -> int | None:
    size = next(iter(shape), None) if isinstance(shape, tuple | list) else shape
    return None if size is None or size < 0 else int(size)


@pytree
class PaddedBatch(Stack):
    padding: Padding = static()

    name = "padded_batch"

    def describe(self) -> str:
        return f"padded_batch({self.size}, {self.padding}, drop_remainder={self.remainder == 'drop'})"

    @cached_property
    def traits(self) -> Traits:
        return Traits.of([self.parent.traits], "padded_batch()")

    def variant_spec(self, variant: int) -> ElementSpec:
        return self.padding.batch_spec(self.width - variant)

    @cached_property
    def _measures(self) -> dict[int, Measure | None]:
        """For each leaf whose width follows from its longest sequence, how to learn that without reading."""
        padding, guessed = self.padding, self.parent.shapes.guessed
        return {
            leaf: measure_of(self.parent, leaf)
            for leaf, spec in enumerate(padding.specs)
            if padding.varies[leaf] and padding.widths[leaf] is None and (guessed or spec.shape[0] is None)
        }

    def stack(self, block: Block, counts: np.ndarray, whole: Address = None) -> Block:
        floors = np.zeros((len(self.padding.specs), len(counts)), int)
        for leaf, measure in self._measures.items():
            if whole is not None and measure:
                floors[leaf] = [
                    _width_for(int(each.max())) for each in cut(measure(self.real_rows(whole)), whole[1])
                ]
        return self.padding.batches(block, counts, floors)

    def deferred_rows(self) -> Deferred:
        return undeferred(self.parent)

    def why_whole(self, own_rows: Callable[[int], np.ndarray]) -> str | None:
        if None in self._measures.values():
            return "its width follows from lengths that only reading tells"
        return super().why_whole(own_rows)


def padded(stage: Stage, batch_size: int, shapes: Element, values: Element, drop_remainder: bool) -> Stage:
    size, padding = integer(batch_size, "batch_size", 1), Padding(stage, "padded_batch()", shapes, values)
    check_lanes(stage, size, f"padded_batch({size})")
    return PaddedBatch(stage, size, size, 1, "drop" if drop_remainder else "keep", padding)
