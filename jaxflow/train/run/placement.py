"""Where arrays live: on one device, or on a mesh that may span processes.

Every transfer here is explicit, so that training passes under `jax.transfer_guard`.
"""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxflow.core.device import narrow
from jaxflow.core.errors import ArgumentError, UsageError
from jaxflow.train.aliases import Array, PyTree
from jaxflow.train.trees import is_key, whole


class Placement:
    """The devices of one run. `mesh` is the argument of `fit`; `tree` is the state it starts from."""

    def __init__(self, mesh: Mesh | str | None, tree: PyTree) -> None:
        arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            raise UsageError(
                "fit, evaluate and loop run in Python, not under jit, vmap or grad. There, use "
                "trainer.step and trainer.test_step; for many runs at once, use jf.sweep."
            )
        if isinstance(mesh, str) and mesh == "auto":
            meshes = (array.sharding.mesh for array in arrays if _is_spread(array))  # type: ignore[attr-defined]
            mesh = next(meshes, None) or Mesh(np.array(jax.devices()), ("data",))
        self.mesh: Mesh | None = None
        self.default: Any
        if isinstance(mesh, Mesh):
            self.mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
            self.default = NamedSharding(self.mesh, PartitionSpec())
        elif mesh is None:
            chosen = (array.device for array in arrays if array.committed and not _is_spread(array))
            self.default = next(chosen, None)
        else:
            raise ArgumentError(f'mesh must be a jax.sharding.Mesh, "auto" or None, not {mesh!r}.')
        self.shared = self.mesh is not None and self.mesh.is_multi_process
        self.is_leader = not self.shared or jax.process_index() == 0

    @property
    def platform(self) -> str:
        if self.mesh is not None:
            return self.mesh.devices.flat[0].platform
        return next(iter(self.put(np.int32(0)).devices())).platform

    def put(self, tree: PyTree, like: PyTree = None) -> PyTree:
        """A copy of `tree` that may be donated. Leaves keep their sharding, or take that of `like`'s."""
        return jax.tree.map(self._put, tree, tree if like is None else like)

    def view(self, tree: PyTree) -> PyTree:
        """`tree` on these devices, to be read only: what is already in place is not copied."""
        return jax.tree.map(lambda leaf: self._put(leaf, leaf, copy=False), tree)

    def shardings(self, tree: PyTree) -> tuple[NamedSharding, ...] | None:
        """The replicated sharding and then that of each leaf, if there is a mesh."""
        return None if self.mesh is None else (self.default, *map(self._sharding, jax.tree.leaves(tree)))

    def gather(self, value: int) -> list[int]:
        """What each process has for this number. Returns once all of them have asked."""
        if not self.shared:
            return [value]
        with jax.transfer_guard("allow"):
            return np.asarray(multihost_utils.process_allgather(np.int32(value))).tolist()

    def _sharding(self, leaf: Array) -> Any:
        if self.mesh is None or not _is_spread(leaf) or leaf.sharding.is_fully_replicated:
            return self.default
        if leaf.sharding.mesh.shape != self.mesh.shape:
            raise ArgumentError(
                f"A parameter is sharded over a mesh of shape {dict(leaf.sharding.mesh.shape)}, but "
                f'mesh= has shape {dict(self.mesh.shape)}. Pass the parameters\' mesh, or mesh="auto".'
            )
        return NamedSharding(self.mesh, leaf.sharding.spec)

    def _put(self, leaf: Array, like: PyTree, copy: bool = True) -> Array:
        if is_key(leaf):
            data = jax.random.key_data(leaf)
            return jax.random.wrap_key_data(self._put(data, data, copy), impl=jax.random.key_impl(leaf))
        sharding = self._sharding(like)
        if isinstance(leaf, jax.Array) and not leaf.weak_type:
            if self.shared:
                direct = leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
            else:
                direct = leaf.is_fully_addressable and (self.mesh is not None or not _is_spread(leaf))
            if direct:
                # Spreading an array over a mesh reuses its buffer, whatever may_alias says.
                moved = leaf if self.mesh is None else jax.device_put(leaf, sharding)
                return jax.device_put(moved, sharding, may_alias=not copy)
        array = np.array(narrow(jax.device_get(whole(leaf)), "The state"))
        if self.shared:  # device_put would compare the value across processes, and wait for them
            return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
        return jax.device_put(array, sharding)


def _is_spread(leaf: Array) -> bool:
    return isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding)
