"""A model or a function as one file: its programs, its weights, and what was fitted beside it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxflow.core.errors import ArgumentError, DataError, Error, FormatError, UsageError, listing
from jaxflow.core.files import PathLike
from jaxflow.core.keys import is_key
from jaxflow.core.meshes import automatic, chosen_sharding, context_mesh, mesh_free, no_mesh
from jaxflow.core.padding import Masked
from jaxflow.core.paths import Location, StorageOptions, locate
from jaxflow.core.processes import whole
from jaxflow.core.spec import Spec
from jaxflow.core.storage import Stored, load_arrays, save_arrays
from jaxflow.graph.exported import Flat
from jaxflow.graph.function import Function
from jaxflow.graph.loaded import LoadedForward, LoadedModel, LoadedProgram
from jaxflow.graph.portable import UnrunnableError, deserialize, serialize
from jaxflow.graph.program import TracedProgram, output_positions
from jaxflow.graph.structure import decode, encode, plain, restorer
from jaxflow.graph.tracing import abstract, shape_from, tracing_errors
from jaxflow.train.model.model import Model, _Stateless

__all__ = ["load", "save"]

KIND, VERSION = "model", 1


def save(
    model: Model | Function,
    path: PathLike,
    example: Any = None,
    *,
    preprocessing: Any = None,
    class_names: Sequence[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Write a `Model` or a `Function` as one file that runs without its code, at any batch size.

    `example` shows what a model takes: a batch of inputs, a dataset of batches, or `Spec`s, whose `None`
    sizes stay open. A traced or loaded function knows its inputs already. `preprocessing` is a fitted
    layer of `jf.preprocessing`, or a dict or list of them, and `metadata` is anything that JSON can hold.
    A loaded model keeps these and its `class_names`, unless they are given anew. If the weights are
    split among processes, every one of those must call this.

    Examples:
        >>> import tempfile, os
        >>> path = os.path.join(tempfile.mkdtemp(), "double.jf")
        >>> jf.save(jf.Model(lambda w, x: w * x, jnp.float32(2)), path, np.zeros(1, np.float32))
        >>> jf.load(path)(jnp.arange(3.0)).tolist()
        [0.0, 2.0, 4.0]
    """
    if not isinstance(model, Model | Function):
        raise UsageError(
            f"save takes a jf.Model or a jf.Function first, not {type(model).__name__}. "
            "Of a training run, save run.model; of a Python function, save jf.trace(fn, *specs)."
        )
    target = locate(path, storage_options)
    given = {"preprocessing": preprocessing, "class_names": class_names, "metadata": metadata}
    kept = {name: getattr(model, name, None) if value is None else value for name, value in given.items()}
    arrays: dict[str, Any] = {}
    shardings = map(chosen_sharding, jax.tree.leaves(model.params))
    mesh = context_mesh() or next((s.mesh for s in shardings if isinstance(s, NamedSharding)), None)
    with no_mesh():
        info = {"jax": jax.__version__, **_store_attachments(arrays, **kept)}
        store = _store_function if isinstance(model, Function) else _store_model
        info |= store(arrays, model, example, mesh)  # type: ignore[arg-type]
    save_arrays(target, KIND, VERSION, info, arrays)


def load(
    path: PathLike | Location, *, weights_only: bool = False, storage_options: StorageOptions = None
) -> Any:
    """Load a `Model` or `Function` that `jf.save` wrote, with its `class_names`, `preprocessing` and `metadata`.

    Loading runs nothing. With `weights_only`, the result is a dict of those three and the `params` and
    `state` as NumPy arrays, which works even where this version of JAX cannot run the program.
    """
    path = locate(path, storage_options)
    if str(path).lower().endswith((".pb", ".pbtxt")) and not is_saved(path):
        raise FormatError(f"{path} was not written by jf.save. For a frozen graph, use jf.load_graphdef.")
    stored = load_arrays(path, KIND, VERSION)
    try:
        contents = decode(stored.info["weights"], stored.arrays.__getitem__) | _attachments(stored)
        return contents if weights_only else _rebuild(stored, contents, str(path))
    except UnrunnableError as error:
        raise FormatError(
            f"JAX {jax.__version__} cannot run the program in {path}, which JAX {stored.info.get('jax')} "
            f"wrote ({error}).\nUse that version, or save the model again. The weights and preprocessing still open:\n"
            f"    jf.load({str(path)!r}, weights_only=True)"
        ) from error
    except Error:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise FormatError(f"{path} is damaged: its description makes no sense ({error!r}).") from error


def is_saved(path: PathLike | Location) -> bool:
    """Whether `path` starts as a safetensors file does: a length of eight bytes, then JSON."""
    try:
        return locate(path).file().read(4, 10) == b'\0\0\0\0{"'
    except OSError:
        return False


def _store_model(arrays: dict[str, Any], model: Model, example: Any, mesh: Mesh | None) -> dict[str, Any]:
    if example is None and not isinstance(model, LoadedModel):
        raise ArgumentError("save needs an example of the model's input: jf.save(model, path, x[:1]).")
    x = abstract(model.input_spec if example is None else _input_of(example), open_batch=True)  # type: ignore[attr-defined]
    original = {"params": model.params, "state": model.state}
    weights, restore = _storable(original)
    restore_x = restorer(x)
    forward = model._forward
    is_plain = isinstance(forward, _Stateless) or (
        isinstance(forward, LoadedForward) and not forward.training
    )

    def apply(weights: Any, x: Any, key: Any = None, *, training: bool = False) -> Any:
        key = None if key is None else jax.random.wrap_key_data(key, impl="threefry2x32")
        given = restore(weights)
        thawed = model.tree_unflatten(forward, (given["params"], given["state"]))  # to keep every gradient
        outputs, after = thawed.apply(restore_x(x), key=key, training=training)
        return (outputs, _storable(after.state)[0]) if training else outputs

    arguments = {"x": plain(x)} | ({} if is_plain else {"key": jax.ShapeDtypeStruct((2,), np.uint32)})
    programs = {"inference": _store_program(arrays, "inference", apply, weights, arguments, mesh)}
    if not is_plain:
        programs["training"] = _store_program(
            arrays, "training", lambda *args: apply(*args, training=True), weights, arguments, mesh
        )
    return {"kind": "model", "weights": _store_weights(arrays, weights), "programs": programs}


def _store_function(
    arrays: dict[str, Any], function: Function, example: Any, mesh: Mesh | None
) -> dict[str, Any]:
    program = function._program
    arguments = (
        program.arguments if isinstance(program, TracedProgram) else _graph_arguments(function, example)
    )
    restore = restorer(tuple(arguments.values()))

    def call(weights: Any, *args: Any) -> Any:
        return Function(program, weights["params"])(*restore(args))

    weights = {"params": function.params, "state": None}
    stored = _store_program(arrays, "inference", call, weights, plain(arguments), mesh)
    if isinstance(program, TracedProgram):
        stored["needs"] = program.needs
    stored["sole_output"] = function.outputs[0] if function.outputs else "output"
    return {"kind": "function", "weights": _store_weights(arrays, weights), "programs": {"inference": stored}}


def _graph_arguments(function: Function, example: Any) -> dict[str, Any]:
    """A frozen graph's inputs: as it declares them, with what it leaves open taken from `example`."""
    specs = function.inputs
    if example is not None and not isinstance(example, Mapping):
        example = dict(zip(specs, example if isinstance(example, tuple) else (example,), strict=False))
    for name, spec in specs.items():
        if example is not None and name in example:
            shape = abstract(example[name], open_batch=spec is None or spec.shape[:1] == (None,))
            specs[name] = Spec([size if isinstance(size, int) else None for size in shape.shape], shape.dtype)
    if unknown := [name for name, spec in specs.items() if spec is None]:
        raise ArgumentError(
            f"The graph does not state the shape of {listing(unknown)}: give save an example."
        )
    return dict(zip(specs, abstract(tuple(specs.values())), strict=True))


def _input_of(example: Any) -> Any:
    """An example as it is, or the spec of a dataset's `x` with its batch size open."""
    if not hasattr(example, "element_spec"):
        return example
    spec = example.element_spec
    spec = spec.data if isinstance(spec, Masked) else spec
    spec = spec[0] if type(spec) is tuple else spec
    return jax.tree.map(lambda leaf: Spec((None, *leaf.shape[1:]), leaf.dtype), spec)


def _storable(tree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`tree` in plain containers with its keys as integers, and the way back."""
    restore = restorer(tree)

    def wrap(old: Any, new: Any) -> Any:
        return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if is_key(old) else new

    bare = jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf), tree)
    return plain(bare), lambda stored: jax.tree.map(wrap, tree, restore(stored))


def _store_weights(arrays: dict[str, Any], weights: Any) -> Any:
    def store(path: Any, array: Any) -> str:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        while name in arrays:  # {"a/b": ...} beside {"a": {"b": ...}}
            name += "_"
        arrays[name] = jax.device_get(whole(array))
        return name

    return encode(jax.tree.map_with_path(store, weights), str)


def _store_program(
    arrays: dict[str, Any],
    name: str,
    fn: Callable[..., Any],
    weights: Any,
    arguments: dict[str, Any],
    mesh: Mesh | None,
) -> dict[str, Any]:
    shapes, structure = jax.tree.flatten((weights, *arguments.values()))
    results = []

    def flat(*leaves: Any) -> list[Any]:
        outputs = plain(jax.tree.map(jnp.asarray, fn(*jax.tree.unflatten(structure, leaves))))
        results.append(jax.tree.map(lambda out: jax.ShapeDtypeStruct(out.shape, out.dtype), outputs))
        return jax.tree.leaves(outputs)

    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in shapes]
    with tracing_errors("The model"):
        arrays[f"program/{name}"] = serialize(flat if mesh is None else _off_mesh(flat, shapes, mesh), shapes)

    def describe(shape: Any) -> Any:
        if not isinstance(shape.dtype, np.dtype):
            raise ArgumentError("A saved function cannot take or return a PRNG key: use jax.random.key_data.")
        return [[size if isinstance(size, int) else str(size) for size in shape.shape], shape.dtype.name]

    return {"arguments": encode(arguments, describe), "results": encode(results[0], describe)}


def _off_mesh(fn: Flat, shapes: list[jax.ShapeDtypeStruct], mesh: Mesh) -> Flat:
    """`fn` without what it says about `mesh`, which would tie its program to that many devices."""

    def traced(mesh: AbstractMesh) -> tuple[Jaxpr, list[Any]]:
        with jax.sharding.use_abstract_mesh(mesh):
            closed = jax.make_jaxpr(fn)(*shapes)
            return mesh_free(closed.jaxpr, closed.consts), jax.device_get(list(map(whole, closed.consts)))

    axes = automatic(mesh).abstract_mesh
    try:
        jaxpr, constants = traced(axes)
    except ValueError:  # An explicit axis divides an open size only if its own is 1.
        jaxpr, constants = traced(axes.update(axis_sizes=(1,) * len(axes.axis_names)))
    return lambda *leaves: jax.core.eval_jaxpr(jaxpr, constants, *leaves)


def _store_attachments(
    arrays: dict[str, Any], preprocessing: Any, class_names: Any, metadata: Any
) -> dict[str, Any]:
    if isinstance(class_names, str):
        raise UsageError(f"class_names must be a list of names, not the one string {class_names!r}.")
    try:
        metadata = json.loads(json.dumps(dict(metadata or {})))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"metadata must be a dict that JSON can hold: {error}.") from error
    layers: list[Any] = []

    def store(layer: Any) -> Any:
        from jaxflow.preprocessing.stored import to_stored

        info, own = to_stored(layer)
        prefix = f"preprocessing/{len(layers)}/"
        layers.append(layer)
        arrays.update({prefix + name: array for name, array in own.items()})
        return {"info": info, "arrays": {name: prefix + name for name in own}}

    return {
        "preprocessing": encode(preprocessing, store),
        "class_names": None if class_names is None else [str(name) for name in class_names],
        "metadata": metadata,
    }


def _attachments(stored: Stored) -> dict[str, Any]:
    def layer(description: Any) -> Any:
        from jaxflow.preprocessing.stored import from_stored

        arrays = {own: stored.arrays[name] for own, name in description["arrays"].items()}
        return from_stored(description["info"], arrays)

    return {
        "preprocessing": decode(stored.info["preprocessing"], layer),
        "class_names": stored.info["class_names"],
        "metadata": stored.info["metadata"],
    }


def _rebuild(stored: Stored, contents: dict[str, Any], place: str) -> Any:
    info, arrays = stored.info, stored.arrays
    scope = jax.export.SymbolicScope()

    def shape(description: Any) -> Any:
        return shape_from(description[0], jnp.dtype(description[1]), scope)

    programs = {}
    for name, program in info["programs"].items():
        exported = deserialize(arrays[f"program/{name}"], place)
        if wide := [a.dtype for a in exported.in_avals if jax.dtypes.canonicalize_dtype(a.dtype) != a.dtype]:
            raise DataError(
                f'{place} computes in {wide[0]}.\n    first call:  jax.config.update("jax_enable_x64", True)'
            )
        arguments, results = decode(program["arguments"], shape), decode(program["results"], shape)
        sole_output = program.get("sole_output", "output")
        needs = program.get("needs") or dict.fromkeys(
            output_positions(results, sole_output), tuple(arguments)
        )
        programs[name] = LoadedProgram(exported, arguments, results, needs, sole_output)
    inference = programs["inference"]
    inference.class_names, inference.metadata = contents["class_names"], contents["metadata"]
    inference.preprocessing = contents["preprocessing"]
    params, state = jax.device_put((contents["params"], contents["state"]))
    if info["kind"] == "function":
        return Function(inference, params)
    return LoadedModel.tree_unflatten(LoadedForward(inference, programs.get("training")), (params, state))
