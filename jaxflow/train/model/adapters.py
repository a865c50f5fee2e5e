"""Flax and Equinox modules as the stateful function of a `Model`.

An adapter holds what is not an array. It is part of the model's tree structure and is equal by
value, so two modules built alike share their compiled programs.
"""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxflow.core.errors import UsageError, shown
from jaxflow.core.extras import import_extra
from jaxflow.core.keys import has_key_dtype
from jaxflow.train.aliases import (
    Applied,
    Array,
    Batch,
    KeyPath,
    Module,
    Outputs,
    Params,
    PyTree,
    State,
    TreeDef,
)
from jaxflow.train.trees import nodes_of

Call = Callable[..., Outputs] | None
Parts = tuple[Callable[..., Applied], Params, State]

# The usual names of a mode, each with its value in training.
_MODES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "inference": False,
    "use_running_average": False,
}


def _modes(names: Iterable[str], training: bool) -> dict[str, bool]:
    return {name: _MODES[name] == training for name in names if name in _MODES}


def _parameters(module: Module) -> Mapping[str, Any]:
    if not callable(module):
        raise UsageError(
            f"{type(module).__name__} has no __call__, so say how to run it.\n"
            "    write:  call=lambda module, x, *, key, training: module.method(x)"
        )
    return inspect.signature(module.__call__).parameters


def _copy(tree: PyTree) -> PyTree:
    """New containers for the same arrays: both libraries change some of theirs in place."""
    return jax.tree.map(lambda leaf: leaf, tree)


def _updated(old: PyTree, new: PyTree) -> PyTree:
    """The values of `new` in the structure of `old`, which leaves out what a call sowed."""
    values = dict(jax.tree.leaves_with_path(new))
    return jax.tree.map_with_path(lambda path, _: values[path], old)


def _methods(classes: Iterable[type]) -> list[object]:
    bases = dict.fromkeys(base for kind in classes for base in kind.__mro__)
    own = (
        base
        for base in bases
        if base.__module__.partition(".")[0] not in ("flax", "equinox", "jax", "builtins")
    )
    members = (inspect.getattr_static(base, name) for base in own for name in vars(base))
    # Equinox wraps each method in an object that keeps it as `method`.
    return [each for each in (getattr(m, "method", m) for m in members) if inspect.isfunction(each)]


def flax_parts(module: Module, variables: PyTree, call: Call) -> Parts:
    """The function, parameters and state of an NNX or Linen module."""
    # Linen comes first: it imports on JAX releases that NNX has not caught up with.
    if not isinstance(module, import_extra("flax.linen", "flax").Module):
        return _nnx_parts(module, variables, call)
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise UsageError(
            'A Linen module needs all its variables: a dict with "params" in it.\n'
            "    write:  Model.from_flax(module, module.init(key, x))"
        )
    state = {name: tree for name, tree in variables.items() if name != "params"}
    return _Linen(module, call), _copy(variables["params"]), _copy(state)


def _nnx_parts(module: Module, variables: PyTree, call: Call) -> Parts:
    nnx = import_extra("flax.nnx", "flax")
    if not isinstance(module, nnx.Module):
        raise UsageError(f"from_flax takes an NNX or Linen module, not {shown(module)}.")
    if variables is not None:
        raise UsageError("An NNX module holds its own variables. Write Model.from_flax(module).")
    graph, params, streams, state = nnx.split(module, nnx.Param, nnx.RngState, ...)
    leaves, structure = jax.tree.flatten(streams)
    shapes = tuple((leaf.shape, has_key_dtype(leaf)) for leaf in leaves)
    classes = tuple({type(node): None for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module)})
    return _NNX(graph, structure, shapes, call, classes), _copy(params), _copy(state)


@dataclass(frozen=True)
class _NNX:
    graph: Any = field(hash=False)
    stream_structure: TreeDef = field(hash=False)
    stream_shapes: tuple[tuple[tuple[int, ...], bool], ...]
    call: Call
    classes: tuple[type, ...]

    boxes_arrays = True  # each is the `value` of a variable, which its name leaves out

    def __call__(self, params: Params, state: State, x: Batch, *, key: Array, training: bool) -> Applied:
        nnx = import_extra("flax.nnx", "flax")
        stream_key, key = jax.random.split(key)
        module = self.unwrap(params, state, stream_key)
        (module.train if training else module.eval)()
        if self.call is not None:
            outputs = self.call(module, x, key=key, training=training)
        else:
            names = _parameters(module)
            streams = {"rngs": nnx.Rngs(key)} if "rngs" in names else {}
            outputs = module(x, **_modes(names, training), **streams)
        return outputs, _updated(state, nnx.state(module)) if training else state

    def user_functions(self) -> list[object]:
        return [self.call, *_methods(self.classes)]

    def unwrap(self, params: Params, state: State, key: Array = None) -> PyTree:
        key = jax.random.key(0) if key is None else key
        key = key if has_key_dtype(key) else jax.random.wrap_key_data(key)
        streams = self.stream_structure.unflatten(
            jax.random.split(jax.random.fold_in(key, n), shape) if is_key else jnp.zeros(shape, jnp.uint32)
            for n, (shape, is_key) in enumerate(self.stream_shapes)
        )
        return import_extra("flax.nnx", "flax").merge(self.graph, _copy(params), streams, _copy(state))


@dataclass(frozen=True)
class _Linen:
    module: Module = field(hash=False)
    call: Call

    boxes_arrays = True  # as `with_partitioning` does

    def __call__(self, params: Params, state: State, x: Batch, *, key: Array, training: bool) -> Applied:
        # Linen draws from "params" for any stream that it was not given.
        dropout_key, other_key, key = jax.random.split(key, 3)

        def run(bound: Module) -> Outputs:
            if self.call is not None:
                return self.call(bound, x, key=key, training=training)
            return bound(x, **_modes(names, training))

        names = _parameters(self.module) if self.call is None else {}
        attributes = (item.name for item in dataclasses.fields(self.module) if item.name not in names)
        module = self.module.clone(**_modes(attributes, training))
        streams = {"dropout": dropout_key, "params": other_key}

        def apply(rngs: dict[str, jax.Array], mutable: list[str]) -> Applied:
            return module.apply(self.unwrap(params, state), method=run, rngs=rngs, mutable=mutable)

        if not training:
            return _with_the_least(apply, streams, list(state)), state
        outputs, changed = apply(streams, list(state))
        return outputs, _updated(state, changed)

    def user_functions(self) -> list[object]:
        linen, parts = import_extra("flax.linen", "flax"), [self.module]
        for part in parts:
            if isinstance(part, linen.Module):
                names = (item.name for item in dataclasses.fields(part) if item.name != "parent")
                parts += jax.tree.leaves([getattr(part, name, None) for name in names])
        return [self.call, *filter(callable, parts), *_methods(map(type, parts))]

    def unwrap(self, params: Params, state: State) -> PyTree:
        return _copy({"params": params, **state})


def _with_the_least(apply: Callable, streams: dict[str, jax.Array], collections: list[str]) -> Outputs:
    """The outputs of a Linen module that is given only the streams and mutable collections that it demands.

    Modules tell their mode by `has_rng` and `is_mutable_collection`, and `module.apply(variables, x)` has neither.
    """
    errors = import_extra("flax.errors", "flax")
    rngs: dict[str, jax.Array] = {}
    mutable: list[str] = []
    while True:
        try:
            return apply(rngs, mutable)[0]
        except errors.InvalidRngError as error:
            name = "dropout" if '"dropout"' in str(error) else "params"
            if name in rngs:
                raise
            rngs[name] = streams[name]
        except (
            errors.ModifyScopeVariableError,
            errors.ScopeVariableNotFoundError,
            errors.ScopeCollectionNotFound,
        ) as error:
            named = [name for name in collections if f'"{name}"' in str(error) and name not in mutable]
            if not named:
                raise
            mutable += named
            if "batch_stats" in named:
                warnings.warn(
                    "This module's batch norm uses each batch's statistics in inference mode too, so an output "
                    "depends on the other rows. Give the module a `train` argument, or set its mode in call=.",
                    stacklevel=2,
                )


def equinox_parts(module: Module, state: State, call: Call) -> Parts:
    """The function, parameters and state of an Equinox module."""
    eqx = import_extra("equinox", "equinox")
    if not isinstance(module, eqx.Module) or not isinstance(state, eqx.nn.State | None):
        raise UsageError(
            f"from_equinox takes a module, and its eqx.nn.State if it has one, not a {type(module).__name__} "
            f"and {type(state).__name__}."
        )
    if state is None and nodes_of(module, eqx.nn.StateIndex):
        raise UsageError(
            "This module has stateful layers, such as batch norm, so it needs its state.\n"
            "    write:  Model.from_equinox(*eqx.nn.make_with_state(ModuleClass)(...))"
        )
    params, rest = eqx.partition(module, eqx.is_inexact_array)
    buffers, static = eqx.partition(rest, eqx.is_array)
    leaves, structure = jax.tree.flatten(static)
    return _Equinox(structure, tuple(leaves), call), params, {"buffers": buffers, "state": _copy(state)}


@dataclass(frozen=True)
class _Equinox:
    structure: TreeDef = field(hash=False)
    static: tuple[Any, ...] = field(hash=False)
    call: Call

    def __call__(self, params: Params, state: State, x: Batch, *, key: Array, training: bool) -> Applied:
        eqx = import_extra("equinox", "equinox")
        module = eqx.nn.inference_mode(self._module(params, state), not training)
        before = _copy(state["state"])
        if self.call is not None:
            given = {} if before is None else {"state": before}
            result = self.call(module, x, key=key, training=training, **given)
        else:
            names = _parameters(module)

            def run(example: Batch, key: Array) -> Outputs:
                options = _modes(names, training) | ({"key": key} if "key" in names else {})
                return module(example, **options) if before is None else module(example, before, **options)

            axis_name = next((norm.axis_name for norm in nodes_of(module, eqx.nn.BatchNorm)), "batch")
            keys = jax.random.split(key, jax.tree.leaves(x)[0].shape[0])
            result = jax.vmap(run, out_axes=0 if before is None else (0, None), axis_name=axis_name)(x, keys)
        if before is None:
            return result, state
        outputs, after = result
        return outputs, {**state, "state": after} if training else state

    def unwrap(self, params: Params, state: State) -> Module:
        module = self._module(params, state)
        return module if state["state"] is None else (module, _copy(state["state"]))

    def user_functions(self) -> list[object]:
        nodes = [self.structure]
        for node in nodes:
            nodes += node.children()
        classes = (data[0] for node in nodes if (data := node.node_data()))
        return [self.call, *self.static, *_methods(classes)]

    def state_paths(self, params: Params, state: State) -> list[KeyPath]:
        """For each leaf of `state`, its place in the module. An `eqx.nn.State` alone would only number them."""
        index = import_extra("equinox", "equinox").nn.StateIndex
        structure = jax.tree.structure(state)
        numbered = structure.unflatten(range(structure.num_leaves))
        paths = {number: path[1:] for path, number in jax.tree.leaves_with_path(numbered)}
        module = self._module(params, state)
        for place, node in jax.tree.leaves_with_path(module, is_leaf=lambda node: isinstance(node, index)):
            if isinstance(node, index):
                held = jax.tree.leaves_with_path(numbered["state"].get(node))
                paths |= {number: place + path for path, number in held}
        return list(paths.values())

    def _module(self, params: Params, state: State) -> Module:
        static = self.structure.unflatten(self.static)
        return import_extra("equinox", "equinox").combine(params, state["buffers"], static)
