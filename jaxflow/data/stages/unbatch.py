"""`unbatch`: a flat_map into each element's rows."""

from functools import cached_property

import jax

from jaxflow.core.aliases import Array, Cursor, Element
from jaxflow.core.blocks import take_rows, to_numpy
from jaxflow.core.engine import Engine
from jaxflow.core.errors import DataError
from jaxflow.core.keys import Key
from jaxflow.core.padding import Masked
from jaxflow.core.pytree import pytree
from jaxflow.core.spec import Spec, field_name
from jaxflow.data.options import Settings
from jaxflow.data.protocol.extent import UNKNOWN, Extent
from jaxflow.data.protocol.stage import Pulled, Stage, Unary, name_only
from jaxflow.data.sources.arrays import Slices
from jaxflow.data.sources.columns import rows_of
from jaxflow.data.stages.batch import Stack
from jaxflow.data.stages.empty import or_empty
from jaxflow.data.stages.flat_map_traced import FlatMap
from jaxflow.data.stages.lengths import resolved_if_cheap


@pytree
class Unmasked(Unary):
    """The rows of a padded batch that its mask keeps."""

    mask: Array

    name = "kept"
    describe = name_only

    @cached_property
    def extent(self) -> Extent:
        return Extent.of([self.parent.extent], UNKNOWN, 0)

    def open(self, engine: Engine, key: Key) -> Cursor:
        return engine.integer(0)

    def advance(self, engine: Engine, key: Key, cursor: Cursor, want: Array, capacity: int) -> Pulled:
        ends = engine.xp.cumsum(self.mask, dtype=cursor.dtype)
        rows = engine.xp.searchsorted(ends, cursor + engine.arange(capacity), side="right")
        count = engine.xp.minimum(want, ends[-1] - cursor)
        return cursor + count, engine.xp.where(rows < len(ends), rows, 0).astype(cursor.dtype), count


@pytree
class Unbatch(FlatMap):
    """It has no `function`."""

    name = "unbatch"
    label = "unbatch()"

    @cached_property
    def outer_variants(self) -> tuple[int, ...]:
        # A short batch has rows like a full one's, so no other shape needs to be traced.
        return self.parent.shapes.known

    @cached_property
    def sizes_are_guessed(self) -> bool:
        specs = jax.tree.leaves([self.parent.variant_spec(variant) for variant in self.outer_variants])
        return self.parent.shapes.guessed or any(spec.shape[:1] == (None,) for spec in specs)

    def template(self, variant: int) -> Stage:
        spec = self.parent.variant_spec(variant)
        _check_rows(spec)
        return self.expand(
            jax.tree.map(lambda s: Spec((1, *s.shape[1:]), s.dtype) if s.shape[0] is None else s, spec)
        )

    def expand(self, element: Element) -> Stage:
        if isinstance(element, Masked):
            return Unmasked(or_empty(Slices(element.data)), element.mask)
        return or_empty(Slices(element))

    def closed_over(self, variant: int) -> dict[int, Array]:
        return {}

    def expand_on_host(self, element: Element) -> Stage:
        element = jax.tree.map(to_numpy, element)
        _check_rows(element)
        return or_empty(
            rows_of(take_rows(element.data, element.mask) if isinstance(element, Masked) else element)
        )


def _check_rows(element: Element) -> None:
    shapes = {
        field_name(path): getattr(leaf, "shape", ()) for path, leaf in jax.tree.leaves_with_path(element)
    }
    if () in shapes.values() or len({shape[:1] for shape in shapes.values()} - {(None,)}) > 1:
        found = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise DataError(f"unbatch() needs every array to have the same number of rows, but {found}.")


def unbatched(stage: Stage, settings: Settings) -> Stage:
    if type(stage) is Stack and stage.is_batch and stage.remainder != "drop":
        return stage.parent
    rows = Unbatch(stage, None)  # type: ignore[arg-type]
    if not rows.inners[0].extent.length or not isinstance(stage, Slices):
        return resolved_if_cheap(rows, settings)
    return Slices(
        jax.tree.map(lambda array: array.reshape(rows.extent.length, *array.shape[2:]), stage.arrays)
    )
