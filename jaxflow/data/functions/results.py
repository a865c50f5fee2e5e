"""What a traced function may return: an element, or a decision."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Array, Element
from jaxflow.core.device import to_device
from jaxflow.core.errors import TraceError, shown
from jaxflow.core.opaque import Opaque
from jaxflow.core.padding import Masked
from jaxflow.core.spec import Spec, field_name, spec_of

# Checks a function's result and gives it its final form: `finish(result, element, label)`.
Finish = Callable[[object, Element, str], Element]


def keep_mask(result: Element, element: Element, label: str) -> Element:
    """`result`, with the mask that `element` had."""
    if not jax.tree.leaves(result):
        raise TraceError(f"{label} returned {shown(result)}. It must return the new element.")
    if not isinstance(element, Masked):
        return result
    for path, leaf in jax.tree.leaves_with_path(result):
        if not isinstance(leaf, Opaque) and np.shape(leaf)[: element.mask.ndim] != element.mask.shape:
            raise TraceError(
                f"{label} was given a padded batch of {len(element.mask)} rows, but {field_name(path)} of its "
                f"result has shape {np.shape(leaf)}, so the mask no longer fits. Keep one row per example, "
                "or batch without pad_remainder."
            )
    return Masked(result, element.mask)


def as_element(result: Element, element: Element, label: str) -> Element:
    def convert(leaf: Array) -> Array:
        if isinstance(leaf, str | bytes):
            raise TraceError(f"{label} returned a new string, which only host_map(...) can do.")
        if isinstance(leaf, Opaque) or (isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type):
            return leaf
        return to_device(leaf, f"The result of {label}")

    return keep_mask(
        jax.tree.map(convert, result, is_leaf=lambda node: isinstance(node, list)), element, label
    )


def as_decision(result: Element, element: Element, label: str) -> Element:
    spec = jax.tree.map(spec_of, result)
    if spec != Spec((), bool):
        raise TraceError(
            f"{label} must return one boolean, not {spec}.\n    write a comparison, such as:  (x > 0).all()"
        )
    return jnp.asarray(result)
