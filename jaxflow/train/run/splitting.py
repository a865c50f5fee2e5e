"""`fsdp`: a model with its large arrays split over the devices."""

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxflow.core.arguments import integer
from jaxflow.core.device import is_traced, strong
from jaxflow.core.errors import ArgumentError, UsageError, shown
from jaxflow.core.meshes import chosen_sharding, is_offloaded, names_axes, no_mesh
from jaxflow.train.aliases import Array, KeyPath, PyTree
from jaxflow.train.model.model import Model
from jaxflow.train.run.placement import Placement
from jaxflow.train.trees import shapes_of

_WORTH_A_WARNING = 2**20  # values in an array that stays whole
# While `trainer.lower` traces the function that makes a model, the mesh that it was given.
_sizing: ContextVar[Mesh | str | None] = ContextVar("sizing", default=None)


def fsdp(
    model_or_make: Model | Callable[[], Model], mesh: Mesh | None = None, *, min_size: int = 4096
) -> Model:
    """Split each large array of a model over the devices, for a model that does not fit on one.

    It returns the split model. `fit` then splits the optimiser's state in the same way.

    Args:
        model_or_make: A model, or a function of no arguments that makes one. The function is traced, and each
            device computes only its own part, so no array is ever whole on one.
        mesh: By default that of `jax.set_mesh`, else all devices. On `jf.testing.absent_gpus`, or given a
            model of shapes, the result holds shapes, for `trainer.lower`.
        min_size: An array with fewer values stays whole on every device.

    Examples:
        >>> model = jf.fsdp(lambda: jf.models.mlp([784, 128, 10]))
        >>> kernel = model.params[0]["kernel"]
        >>> kernel.sharding.shard_shape(kernel.shape) == (784 // jax.device_count(), 128)
        True
    """
    min_size = integer(min_size, "min_size", 0)
    if not isinstance(mesh, Mesh | None) and mesh != "auto":
        raise ArgumentError(f"fsdp: mesh must be a jax.sharding.Mesh or None, not {shown(mesh)}.")
    if isinstance(model_or_make, Model):
        model, program = model_or_make, None
    else:
        check_maker(model_or_make, "fsdp", "jf.fsdp(lambda: make_model(key))")
        with no_mesh():
            program, model = jax.make_jaxpr(lambda: _made(model_or_make), return_shape=True)()
    if _sizing.get() and is_traced(model):
        model = shapes_of(jax.tree.map(jax.typeof, model))
    if not _sizing.get() and is_traced(program.consts if program else model):
        raise UsageError("fsdp places arrays on devices, so it cannot run under jit, vmap or grad.")
    placement = Placement(mesh or _sizing.get() or "auto", () if program else model)
    assert placement.mesh is not None
    rule = _Rule(placement.mesh, min_size)
    shardings = jax.tree.map_with_path(rule.sharding, model)
    if rule.left_whole:
        warnings.warn(
            f"fsdp: no axis of {', '.join(rule.left_whole[:3])} is a multiple of {placement.mesh.size}, so "
            "every device holds all of it. Pad it, as is usual for a vocabulary.",
            stacklevel=2,
        )
    has_shapes = not program and any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(model))
    if has_shapes or _sizing.get() or _is_absent(placement.mesh):
        shapes = Placement(None, ()).shapes(model)
        return jax.tree.map(lambda shape, sharding: shape.update(sharding=sharding), shapes, shardings)
    with no_mesh():
        if program:
            # As arguments, the arrays that the function made with NumPy are split too. Constants would be whole.
            constants = _placed(
                program.consts, jax.tree.map_with_path(rule.sharding, program.consts), placement
            )
            leaves, structure = jax.tree.flatten(shardings)
            run = jax.jit(lambda given: jax.core.eval_jaxpr(program.jaxpr, given), out_shardings=leaves)
            model = structure.unflatten(run(constants))
        else:
            model = _placed(model, shardings, placement)
    return placement.for_caller(model)


@contextlib.contextmanager
def sizing(mesh: Mesh | str | None) -> Iterator[None]:
    """In here `fsdp` gives shapes, by default on `mesh`."""
    token = _sizing.set(mesh or "auto")
    try:
        yield
    finally:
        _sizing.reset(token)


def check_maker(make: Callable[[], Model], caller: str, example: str) -> None:
    try:
        inspect.signature(make).bind()
    except (TypeError, ValueError):
        raise UsageError(
            f"{caller} takes a jf.Model, or a function of no arguments that makes one, not "
            f"{type(make).__name__}.\n    write:  {example}"
        ) from None


class _Rule:
    """Splits an array along its longest axis that the devices divide."""

    def __init__(self, mesh: Mesh, min_size: int) -> None:
        self._mesh, self._min_size = mesh, min_size
        self.left_whole: list[str] = []

    def sharding(self, path: KeyPath, leaf: Array) -> NamedSharding:
        own, shape = chosen_sharding(leaf), getattr(leaf, "shape", ())
        if isinstance(own, NamedSharding) and names_axes(own) and own.mesh.shape == self._mesh.shape:
            spec = own.spec
        else:
            spec = self._spec(shape)
            if not spec and self._mesh.size > 1 and math.prod(shape) >= max(self._min_size, _WORTH_A_WARNING):
                self.left_whole.append(f"model{jax.tree_util.keystr(path)} {shape}")
        return NamedSharding(self._mesh, spec, memory_kind=own.memory_kind if is_offloaded(own) else None)  # type: ignore[union-attr]

    def _spec(self, shape: tuple[int, ...]) -> PartitionSpec:
        devices, names = self._mesh.size, self._mesh.axis_names
        divided = [axis for axis, length in enumerate(shape) if length % devices == 0]
        if devices == 1 or not divided or math.prod(shape) < max(self._min_size, 1):
            return PartitionSpec()
        # Of equals the last, since the first axis of stacked layers is the one that a scan slices.
        axis = max(reversed(divided), key=lambda axis: shape[axis])
        return PartitionSpec(*[None] * axis, names if len(names) > 1 else names[0])


def _made(make: Callable[[], Model]) -> Model:
    model = make()
    if not isinstance(model, Model):
        raise UsageError(
            f"fsdp: the function must return a jf.Model, not {type(model).__name__}. "
            "Wrap it with jf.Model(apply, params), Model.from_flax or Model.from_equinox."
        )
    return jax.tree.map(lambda leaf: strong(jax.numpy.asarray(leaf)), model)


def _placed(tree: PyTree, shardings: PyTree, placement: Placement) -> PyTree:
    return jax.tree.map(lambda leaf, sharding: placement.move(leaf, sharding, copy=False), tree, shardings)


def _is_absent(mesh: Mesh) -> bool:
    device = mesh.devices.flat[0]
    try:
        return device not in jax.devices(device.platform)
    except RuntimeError:  # there is no such back end
        return True
