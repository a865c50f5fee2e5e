"""Calling a user's function that was written for explicit axes, from a step whose axes are automatic."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxflow.core.device import is_traced
from jaxflow.core.errors import Error
from jaxflow.train.aliases import Array, Batch, PyTree

_Result = TypeVar("_Result")


def on_either_axes(function: Callable[[PyTree, Batch], _Result], held: PyTree, batch: Batch) -> _Result:
    """`function(held, batch)`. If the automatic axes of a mesh that is set refuse it, they are made explicit.

    That is so if it gives an `out_sharding`, or reads an array that was made inside `jax.set_mesh`. It then
    gets `held` whole, and the rows of `batch` split over the first axis.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.explicit_axes or mesh.manual_axes or not is_traced((held, batch)):
        return function(held, batch)

    def rows(leaf: Array) -> PartitionSpec:
        divides = np.ndim(leaf) and np.shape(leaf)[0] % mesh.axis_sizes[0] == 0
        return PartitionSpec(mesh.axis_names[0]) if divides else PartitionSpec()

    try:
        return function(held, batch)
    except ValueError as error:
        # JAX has no class for these errors, but each of them shows the type of the axes.
        if isinstance(error, Error) or "Auto" not in str(error):
            raise
    specs = jax.tree.map(lambda leaf: PartitionSpec(), held), jax.tree.map(rows, batch)
    return jax.sharding.explicit_axes(function, in_sharding=specs)(held, batch)
