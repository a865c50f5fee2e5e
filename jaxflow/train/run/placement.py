"""Where arrays live: on one device, or on a mesh that may span processes.

Every transfer here is explicit, so that training passes under `jax.transfer_guard`.
"""

import contextlib
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxflow.core.device import is_traced, narrow
from jaxflow.core.errors import ArgumentError, UsageError, shown
from jaxflow.core.keys import is_key
from jaxflow.core.meshes import (
    automatic,
    chosen_sharding,
    context_mesh,
    is_offloaded,
    mesh_of,
    names_axes,
    no_mesh,
    using_mesh,
)
from jaxflow.core.processes import Processes, from_host, shards_moved, whole
from jaxflow.train.aliases import Array, PyTree, Shapes

Place: TypeAlias = "Sharding | jax.Device | None"  # None is JAX's default device


class Placement:
    """The devices of one run. `mesh` is the argument of `fit`; `tree` is what it starts from, or its shapes."""

    def __init__(self, mesh: Mesh | str | None, tree: PyTree) -> None:
        if is_traced(tree):
            raise UsageError(
                "fit, evaluate and loop run in Python, not under jit, vmap or grad. There, use "
                "trainer.step and trainer.test_step; for many runs at once, use jf.sweep."
            )
        self.callers_mesh = context_mesh()
        chosen = [sharding for leaf in jax.tree.leaves(tree) if (sharding := chosen_sharding(leaf))]
        named = [sharding for sharding in chosen if isinstance(sharding, NamedSharding)]
        implied = next((mesh_of(s) for s in named if names_axes(s) or is_offloaded(s)), self.callers_mesh)
        if mesh is None:
            mesh = implied
        elif isinstance(mesh, str) and mesh == "auto":
            mesh = implied or (mesh_of(named[0]) if named else Mesh(np.array(jax.devices()), ("data",)))
        elif not isinstance(mesh, Mesh):
            raise ArgumentError(f'mesh must be a jax.sharding.Mesh, "auto" or None, not {shown(mesh)}.')
        self.mesh = automatic(mesh) if isinstance(mesh, Mesh) else None
        # Where the batches go, and where an array goes that has no place of its own.
        self.devices = self.mesh or next(
            (next(iter(s.device_set)) for s in chosen if s.num_devices == 1), None
        )
        self.default: Place = NamedSharding(self.mesh, PartitionSpec()) if self.mesh else self.devices
        self.processes = Processes(self.mesh)
        self.shared, self.is_leader = self.processes.shared, self.processes.is_leader

    @property
    def platform(self) -> str:
        device: Any = self.mesh.devices.flat[0] if self.mesh else self.devices
        return (device or self.put(np.int32(0)).device).platform

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        """The context for a step. If the caller has set a mesh, the step may name its axes."""
        return using_mesh(self.mesh if self.callers_mesh else None)

    def put(self, tree: PyTree) -> PyTree:
        """A copy of `tree` that may be donated. Leaves keep their sharding and their kind of memory."""
        return jax.tree.map(lambda leaf: self.move(leaf, self.place_of(leaf)), tree)

    def view(self, tree: PyTree) -> PyTree:
        """`tree` on these devices, to be read only: what is already in place is not copied."""
        return jax.tree.map(lambda leaf: self.move(leaf, self.place_of(leaf), copy=False), tree)

    def for_caller(self, tree: PyTree) -> PyTree:
        """The run's `tree`, not copied, with the types of axes that the caller's `jax.set_mesh` demands."""
        mesh = self.callers_mesh
        if mesh is None or automatic(mesh) != self.mesh:
            return jax.tree.map(lambda leaf: leaf, tree)
        with no_mesh():
            return jax.tree.map(lambda x: self.move(x, self.place_of(x).update(mesh=mesh), copy=False), tree)  # type: ignore[union-attr]

    def shardings(self, tree: PyTree) -> tuple[Any, ...] | None:
        """The replicated sharding and then that of each leaf, if there is a mesh."""
        return None if self.mesh is None else (self.default, *map(self.place_of, jax.tree.leaves(tree)))

    def shapes(self, tree: PyTree) -> Shapes:
        """What `put(tree)` would give, as shapes with shardings. Leaves are arrays or shapes."""

        def shape(leaf: Array) -> jax.ShapeDtypeStruct:
            place = self.place_of(leaf)
            if place is not None and not isinstance(place, Sharding):
                place = NamedSharding(Mesh([place], ("data",)), PartitionSpec())
            kind = jax.typeof(leaf) if not hasattr(leaf, "dtype") else leaf
            dtype = jax.dtypes.canonicalize_dtype(kind.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct(kind.shape, dtype, sharding=place)

        return jax.tree.map(shape, tree)

    def place_of(self, leaf: Array) -> Place:
        """Where the run keeps an array that comes as `leaf` does."""
        own = chosen_sharding(leaf)
        if self.mesh is None:
            return own if is_offloaded(own) else self.default
        spec = PartitionSpec()
        if isinstance(own, NamedSharding) and not own.is_fully_replicated:
            if own.mesh.shape != self.mesh.shape:
                raise ArgumentError(
                    f"A parameter is sharded over a mesh of shape {dict(own.mesh.shape)}, but the run's has "
                    f"shape {dict(self.mesh.shape)}. Shard all over one mesh, and pass that or leave mesh= out."
                )
            spec = own.spec
        return NamedSharding(self.mesh, spec, memory_kind=own.memory_kind if is_offloaded(own) else None)  # type: ignore[union-attr]

    def move(self, leaf: Array, place: Place, copy: bool = True) -> Array:
        """`leaf` at `place`. With `copy`, it shares no buffer with any other array."""
        if is_key(leaf):
            words = self.move(jax.random.key_data(leaf), place, copy)
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
        if isinstance(leaf, jax.Array) and not leaf.weak_type:
            on_mesh = isinstance(leaf.sharding, NamedSharding)
            if self.shared:
                direct = leaf.sharding.is_equivalent_to(place, leaf.ndim)  # type: ignore[arg-type]
            else:
                direct = leaf.is_fully_addressable and (self.mesh is not None or not on_mesh)
            if is_offloaded(leaf.sharding):
                if isinstance(place, Sharding) and leaf.sharding.is_equivalent_to(place, leaf.ndim):
                    leaf = jax.device_put(leaf, place)
                    return jnp.copy(leaf) if copy else leaf
                if names_axes(leaf.sharding) and leaf.sharding.with_memory_kind("device") == place:
                    return shards_moved(leaf, place)  # type: ignore[arg-type]
            elif direct:
                if self.mesh is not None and leaf.sharding != place:
                    leaf = jax.device_put(leaf, place)  # This reuses a buffer, whatever may_alias says.
                elif self.mesh is None and not copy and place is not None:
                    leaf = leaf if leaf.committed and leaf.device == place else jax.device_put(leaf, place)
                return jax.device_put(leaf, place, may_alias=False) if copy else leaf
        return from_host(np.array(narrow(jax.device_get(whole(leaf)), "The state")), place)
