"""The program of a run, lowered on shapes alone: nothing is allocated, and the devices may be absent."""

import contextlib
from collections.abc import Callable

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxflow.core.errors import ArgumentError, DataError, UsageError
from jaxflow.core.meshes import chosen_sharding, context_mesh, names_axes, no_mesh
from jaxflow.data.dataset import Dataset
from jaxflow.data.readers.feed import first_shapes
from jaxflow.train.aliases import Array, KeyPath, PyTree, Shapes, StepInputs
from jaxflow.train.hooks import Hooks
from jaxflow.train.model.model import Model
from jaxflow.train.model.optimizer import offloaded_with
from jaxflow.train.run.placement import Placement
from jaxflow.train.run.program import MAX_STEPS, Mode, StepProgram, Tally
from jaxflow.train.run.splitting import check_maker, sizing
from jaxflow.train.run.steps import check_model
from jaxflow.train.state import TrainState, parted_state
from jaxflow.train.trees import shapes_of


def lower(
    program: StepProgram,
    state: Shapes,
    inputs: StepInputs,
    data: Dataset,
    placement: Placement,
    hooks: Hooks,
    chunk: int | None,
    log_every: int | None,
) -> jax.stages.Lowered:
    """The longest dispatch of a training `Stepper` that is given these, for the first shape of batch."""
    batches = first_shapes(data, steps=chunk or MAX_STEPS, mesh=placement.devices)
    if batches is None:
        raise DataError("lower: the dataset is empty, or is a generator that is spent.")
    state, inputs = placement.shapes((state, inputs))
    step_logs = hooks.wants_steps("train")
    with placement.tracing():
        plan = program.plan(state, program.batch_shapes(batches), inputs, placement.platform)
        state = jax.tree.map(lambda leaf, like: leaf.update(dtype=like.dtype), state, plan.state)
        state, frozen = parted_state(state)
        most = min([1 if step_logs else chunk or plan.steps, *map(len, jax.tree.leaves(batches.own))])
        mode = Mode(plan.looped, plan.count_for(most), step_logs, hooks.halts, placement.shardings(state))
        carried, bounds = plan.carried(0, hooks.log_every(log_every)), np.zeros(2, np.int32)
        tally = Tally(plan.totals, np.False_ if plan.weighted else None, carried=carried)
        return program.run.lower(
            mode, state, placement.shapes(tally), inputs, batches, placement.shapes(bounds), frozen
        )


def model_of(given: Model | TrainState | Callable[[], Model], mesh: Mesh | str | None) -> Model | TrainState:
    """What was given, or the shapes that it makes. Shapes that were traced name no devices, and get the mesh's."""
    model = given if isinstance(given, Model | TrainState) else _made_by(given, mesh)
    known = mesh if isinstance(mesh, Mesh) else context_mesh()

    def with_devices(leaf: Array) -> Array:
        sharding = chosen_sharding(leaf)
        if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, Mesh):
            return leaf
        if known is None and names_axes(sharding):
            raise ArgumentError(
                "lower: the model is split over an abstract mesh. Give mesh=, with the devices."
            )
        return _at(leaf, None if known is None else sharding.update(mesh=known))

    return jax.tree.map(with_devices, model)


def _made_by(make: Callable[[], Model], mesh: Mesh | str | None) -> Model:
    check_maker(make, "lower", "trainer.lower(lambda: make_model(key), data)")
    planned: dict[KeyPath, jax.ShapeDtypeStruct] = {}  # the shapes that `fsdp` gave, which jit cannot return

    def arrays() -> Model:
        model = make()
        leaves = jax.tree.leaves_with_path(model)
        planned.update((path, leaf) for path, leaf in leaves if isinstance(leaf, jax.ShapeDtypeStruct))
        return jax.tree.map_with_path(lambda path, leaf: 0 if path in planned else leaf, model)

    with sizing(mesh):
        traced = jax.jit(arrays).trace()
    model = jax.tree.map_with_path(planned.get, traced.out_info)
    check_model(model)
    if not _is_split(model) and (_splits(traced.jaxpr) or _is_split(traced.jaxpr.consts)):
        raise UsageError(
            "lower: this function splits arrays over a mesh, and tracing it does not tell how. Give the shapes.\n"
            "    write:  model = jax.tree.map(lambda x, s: x.update(sharding=s), jax.eval_shape(make), shardings)"
        )
    return model


def _is_split(tree: PyTree) -> bool:
    return any(names_axes(chosen_sharding(leaf)) for leaf in jax.tree.leaves(tree))


def _splits(jaxpr: Jaxpr | ClosedJaxpr) -> bool:
    parameters = jax.tree.leaves([equation.params for equation in jaxpr.eqns])
    return any(_splits(each) if hasattr(each, "eqns") else names_axes(each) for each in parameters)


def first_state(
    start: Callable[[PyTree], TrainState], model: Model | TrainState, placement: Placement
) -> Shapes:
    """The shapes of `start(model)`, placed as its arrays would be."""
    model, mesh = placement.shapes(model), placement.mesh
    with no_mesh():
        state = shapes_of(jax.eval_shape(start, shapes_of(model)))
        if isinstance(model, TrainState):
            return model
        if mesh is not None and _is_split(model):
            # Over explicit axes, shapes pass their shardings on through `zeros_like`, as real arrays do.
            explicit = mesh.abstract_mesh.update(axis_types=(AxisType.Explicit,) * len(mesh.axis_names))
            # They refuse an optimiser that joins the parameters, as `optax.flatten` does. Its state is whole.
            with jax.sharding.use_abstract_mesh(explicit), contextlib.suppress(Exception):
                state = _on_mesh(jax.eval_shape(start, _on_mesh(model, explicit)), mesh)
    opt_state, ema = offloaded_with(model.params, (state.opt_state, state.ema), _at)
    return state.replace(model=model, opt_state=opt_state, ema=ema)


def _at(shape: jax.ShapeDtypeStruct, sharding: Sharding | None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding)


def _on_mesh(shapes: Shapes, mesh: Mesh | AbstractMesh) -> Shapes:
    def moved(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return _at(leaf, NamedSharding(mesh, leaf.sharding.spec if leaf.sharding else PartitionSpec()))

    return jax.tree.map(moved, shapes)
