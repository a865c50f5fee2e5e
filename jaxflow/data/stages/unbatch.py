"""`unbatch`: a flat_map into each element's rows."""

from functools import cached_property
from typing import Any

import jax

from jaxflow.core.blocks import take_rows, to_numpy
from jaxflow.core.errors import DataError
from jaxflow.core.padding import Masked
from jaxflow.core.spec import Spec, field_name
from jaxflow.data.protocol.stage import Stage, pytree
from jaxflow.data.sources.arrays import Slices
from jaxflow.data.sources.columns import rows_of
from jaxflow.data.stages.empty import or_empty
from jaxflow.data.stages.flat_map import FlatMap
from jaxflow.data.stages.slice import Kept


@pytree
class Unbatch(FlatMap):
    name = "unbatch"

    @cached_property
    def outer_forms(self) -> tuple[int, ...]:
        # A short batch has rows like a full one's, so no other shape needs to be traced.
        return self.parent.forms.known

    @cached_property
    def guessed(self) -> bool:
        layouts = jax.tree.leaves([self.parent.layout(form) for form in self.outer_forms])
        return self.parent.guessed or any(spec.shape[:1] == (None,) for spec in layouts)

    def template(self, form: int) -> Stage:
        layout = self.parent.layout(form)
        _check_rows(layout)
        layout = jax.tree.map(lambda s: Spec((1, *s.shape[1:]), s.dtype) if s.shape[0] is None else s, layout)
        if isinstance(layout, Masked):
            return Kept(or_empty(Slices(layout.data)), layout.mask)
        return or_empty(Slices(layout))

    def expand(self, element: Any) -> Stage:
        if isinstance(element, Masked):
            return Kept(or_empty(Slices(element.data)), element.mask)
        return or_empty(Slices(element))

    def fixed_leaves(self, form: int) -> dict[int, Any]:
        return {}

    def inner_on_host(self, element: Any) -> Stage:
        element = jax.tree.map(to_numpy, element)
        _check_rows(element)
        return or_empty(
            rows_of(take_rows(element.data, element.mask) if isinstance(element, Masked) else element)
        )


def _check_rows(element: Any) -> None:
    shapes = {
        field_name(path): getattr(leaf, "shape", ()) for path, leaf in jax.tree.leaves_with_path(element)
    }
    if () in shapes.values() or len({shape[:1] for shape in shapes.values()} - {(None,)}) > 1:
        found = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise DataError(f"unbatch() needs every array to have the same number of rows, but {found}.")
