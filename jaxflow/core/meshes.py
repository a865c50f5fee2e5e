"""Keeping a dataset the same value inside `jax.set_mesh` and outside it.

On a mesh with explicit axes a sharding is part of an array's type, and every gather must say where its result
goes. Two rules spare the stages that: a traced function names no mesh, and what a stage takes from its
arrays is whole on every device.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, new_jaxpr_eqn
from jax.extend.core.primitives import copy_p, dynamic_update_slice_p
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxflow.core.aliases import Array, Element

Parameter: TypeAlias = Any  # of a primitive

_NO_MESH = AbstractMesh((), ())


@contextlib.contextmanager
def no_mesh() -> Iterator[None]:
    """Run operations now, outside any trace and whatever mesh the caller has set."""
    with jax.core.eval_context(), jax.set_mesh(None):
        yield


def context_mesh() -> Mesh | None:
    """The mesh that `jax.set_mesh` has set on this thread, if any."""
    with jax.core.eval_context():
        mesh = jax.sharding.get_mesh()
    return None if mesh.empty else mesh


def using_mesh(mesh: Mesh | None) -> contextlib.AbstractContextManager[object]:
    """`jax.set_mesh(mesh)` for a `with`, which costs nothing if that is how things stand."""
    return contextlib.nullcontext() if mesh == context_mesh() else jax.set_mesh(mesh)


def automatic(mesh: Mesh) -> Mesh:
    """The same devices, with axes whose shardings the compiler works out."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def is_split(array: Array) -> bool:
    """Whether an array's type says that it is split over devices."""
    return isinstance(array, jax.Array) and any(jax.typeof(array).sharding.spec)


def chosen_sharding(leaf: Array) -> Sharding | None:
    """Where somebody has put an array, or means to put one of this `ShapeDtypeStruct`."""
    return getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None


def names_axes(sharding: Sharding | None) -> bool:
    """Whether `sharding` splits over an axis of a mesh, be that axis explicit or automatic."""
    return isinstance(sharding, NamedSharding) and any(axis is not None for axis in sharding.spec)


def mesh_of(sharding: NamedSharding) -> Mesh:
    """That of a real array, which is never abstract."""
    return sharding.mesh  # type: ignore[return-value]


def is_offloaded(sharding: Sharding | None) -> bool:
    """Whether `sharding` keeps an array in the host's memory.

    JAX 0.12's `device_put` cannot copy one that a CPU program has made, but another program can.
    """
    return sharding is not None and sharding.memory_kind not in (None, "device")


@jax.jit
def in_device_memory(array: jax.Array) -> jax.Array:
    return jax.device_put(array, jax.memory.Space.Device)


def _whole(array: Array) -> NamedSharding:
    return NamedSharding(jax.typeof(array).sharding.mesh, PartitionSpec())


def whole_here() -> NamedSharding | None:
    """The sharding in the type of an array that is made now, if the caller has set a mesh with explicit axes."""
    mesh = jax.sharding.get_abstract_mesh()
    return NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None


def unsplit(tree: Element) -> Element:
    """`tree`, with each array that is split made whole on every device."""
    return jax.tree.map(lambda x: jax.sharding.reshard(x, _whole(x)) if is_split(x) else x, tree)


def on_one_mesh(*arrays: Array) -> list[Array]:
    """These whole arrays, for an operation that minds if the type of one names a mesh and another's does not."""
    named = [array for array in arrays if not jax.typeof(array).sharding.mesh.empty]
    if len(named) in (0, len(arrays)):
        return list(arrays)
    return [jax.sharding.reshard(array, _whole(named[0])) for array in arrays]


def take(array: Array, rows: Array) -> Array:
    """These rows of an array, clamped to those that exist. Of a split array, only they are made whole."""
    gather = functools.partial(jnp.take, axis=0, mode="clip")
    return (jax.sharding.auto_axes(gather, out_sharding=_whole(array)) if is_split(array) else gather)(
        array, rows
    )


def mesh_free(jaxpr: Jaxpr, constants: Sequence[Array]) -> Jaxpr:
    """A program that runs on any devices, from one that was traced under a mesh or closes over arrays on one."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(each).sharding.mesh for each in constants)]
    if all(mesh.empty for mesh in meshes) or any(mesh.manual_axes for mesh in meshes):
        return jaxpr
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        return _freed(jaxpr)


def run_anywhere(jaxpr: Jaxpr, constants: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
    """The results of a `mesh_free` program, on arrays whose types may name a mesh."""
    constants = unsplit(constants)
    # This one operation refuses to join such an array with one that the program makes.
    if any(each.primitive is dynamic_update_slice_p for each in jaxpr.eqns):
        constants, inputs = jax.tree.map(_off_mesh, (constants, inputs))
    return jax.core.eval_jaxpr(jaxpr, constants, *inputs)


def _off_mesh(array: Array) -> Array:
    if not jax.typeof(array).sharding.mesh.explicit_axes:
        return array
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        copy = jax.make_jaxpr(jax.jit(copy_p.bind))(jax.ShapeDtypeStruct(array.shape, array.dtype))
    return jax.core.eval_jaxpr(copy.jaxpr, (), array)[0]


def _freed(jaxpr: Jaxpr) -> Jaxpr:
    equations = [each.replace(invars=list(map(_freed_literal, each.invars))) for each in jaxpr.eqns]
    outputs = list(map(_freed_literal, jaxpr.outvars))
    return jaxpr.replace(eqns=list(map(_freed_equation, equations)), outvars=outputs)


def _freed_literal(atom: Var | Literal) -> Var | Literal:
    if not isinstance(atom, Literal) or jax.typeof(atom.val).sharding.mesh.empty:
        return atom
    value = np.asarray(atom.val)
    return Literal(value, jax.typeof(value))


def _freed_equation(old: JaxprEqn) -> JaxprEqn:
    if old.primitive.name == "shard_map":  # It names its own mesh, and cannot do without.
        return old
    if old.primitive.name in ("reshard", "sharding_constraint"):
        return new_jaxpr_eqn(old.invars, old.outvars, copy_p, {}, old.effects, old.source_info)
    parameters = {name: _freed_parameter(value) for name, value in old.params.items()}
    return new_jaxpr_eqn(old.invars, old.outvars, old.primitive, parameters, old.effects, old.source_info)


def _freed_parameter(value: Parameter) -> Parameter:
    if isinstance(value, ClosedJaxpr):
        return _retraced(value.jaxpr, value.consts)
    if isinstance(value, Jaxpr):
        return _retraced(value, ()).jaxpr
    if isinstance(value, NamedSharding):
        return None
    if isinstance(value, Mesh):
        with no_mesh():
            return jax.sharding.get_mesh()
    return tuple(map(_freed_parameter, value)) if type(value) is tuple else value


def _retraced(jaxpr: Jaxpr, constants: Sequence[Array]) -> ClosedJaxpr:
    """An inner program is not traced again when it runs, so the types of its variables count too."""
    types: list[Array] = [variable.aval for variable in jaxpr.invars]
    inputs = [jax.ShapeDtypeStruct(each.shape, each.dtype, weak_type=each.weak_type) for each in types]
    return jax.make_jaxpr(lambda *inputs: jax.core.eval_jaxpr(_freed(jaxpr), constants, *inputs))(*inputs)
