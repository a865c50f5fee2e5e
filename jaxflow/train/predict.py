"""`Model.predict`: run a model over arrays or a dataset, and join its outputs on the host."""

import itertools
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxflow.core.arguments import integer
from jaxflow.core.device import is_traced, narrow
from jaxflow.core.errors import ArgumentError, DataError, UsageError
from jaxflow.core.keys import Seed
from jaxflow.core.meshes import (
    automatic,
    chosen_sharding,
    context_mesh,
    in_device_memory,
    is_offloaded,
    mesh_of,
    names_axes,
    no_mesh,
    using_mesh,
)
from jaxflow.core.processes import Processes, whole
from jaxflow.core.ragged import Ragged
from jaxflow.core.spec import field_name
from jaxflow.data.protocol.stage import walk
from jaxflow.train.aliases import Array, Batch, Data, KeyPath, Outputs, PyTree
from jaxflow.train.hooks import Callback, Hooks, ReadOnlyHost
from jaxflow.train.scoring.weights import count_rows, leading_sizes, unmasked


def predict(
    infer: Callable[[PyTree, Batch], Outputs],
    model: PyTree,
    data: Data,
    batch_size: int | None,
    steps: int | None,
    seed: Seed,
    callbacks: Sequence[Callback],
) -> Outputs:
    """See `Model.predict`. `infer(model, x)` is the model's compiled call."""
    is_dataset = hasattr(data, "element_spec")
    if is_traced(model if is_dataset else (model, data)):
        raise UsageError("predict returns NumPy arrays, so it cannot run under jit or vmap. Call model(x).")
    batch_size = None if batch_size is None else integer(batch_size, "batch_size", 1)
    steps = None if steps is None else integer(steps, "steps", 1)
    if is_dataset:
        _warn_if_shuffled(data)
        batches = _dataset_batches(data, batch_size, steps, seed)
    else:
        batches = itertools.islice(_array_batches(data, batch_size or 32), steps)

    callers_mesh = context_mesh()
    mesh = _mesh_for(model, callers_mesh)
    processes = Processes(mesh if any(map(_is_split, jax.tree.leaves(model))) else None)
    parts: list[Outputs] = []
    with Hooks(callbacks, ReadOnlyHost(model)) as hooks, processes.failing_together(), no_mesh():
        model = jax.device_put(_placed(model, None)) if mesh is None else _placed(model, mesh)
        hooks.call("on_predict_begin", {})
        for number, (x, mask) in enumerate(_agreed(batches, processes)):
            hooks.call("on_predict_batch_begin", number, {})
            x = x if mesh is None else _placed(x, mesh)
            with using_mesh(mesh if callers_mesh else None):
                outputs = jax.tree.map(whole, infer(model, x))
            _check_rows(outputs, x)
            if mask is not None:
                outputs = _real_rows(outputs, np.asarray(mask))
            if parts:
                # One batch behind, so that the device stays busy and holds two outputs at most.
                parts[-1] = jax.device_get(parts[-1])
            parts.append(outputs)
            if callers_mesh and hooks.wants_steps("predict"):
                # The caller's mesh would refuse arrays that are not its own.
                outputs = jax.device_get(outputs)
            hooks.call("on_predict_batch_end", number, {"outputs": outputs})
        if not parts:
            raise DataError("predict: the dataset is empty.")
        joined = jax.tree.map_with_path(_join, *parts)
        hooks.call("on_predict_end", {})
    return joined


def _warn_if_shuffled(data: Data) -> None:
    if names := [
        each.name for each in walk(data._stage) if each.name in ("shuffle", "block_shuffle", "sample")
    ]:
        warnings.warn(
            f"predict: the data goes through {names[0]}(), so the rows of the result are not in the source's order, "
            f"and will not match its labels or ids.\n    predict on the data as it was before {names[0]}()",
            stacklevel=4,
        )


def _is_split(leaf: Array) -> bool:
    return names_axes(chosen_sharding(leaf))


def _mesh_for(model: PyTree, default: Mesh | None) -> Mesh | None:
    """The mesh to run on. Of a model that is replicated over processes, each can run its own copy."""
    shardings = [s for s in map(chosen_sharding, jax.tree.leaves(model)) if isinstance(s, NamedSharding)]
    usable = [*filter(names_axes, shardings), *(s for s in shardings if s.is_fully_addressable)]
    mesh = mesh_of(usable[0]) if usable else default
    return None if mesh is None else automatic(mesh)


def _placed(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """`tree` in the devices' own memory. JAX itself moves the leaves that nobody has put anywhere."""

    def place(leaf: Array) -> Array:
        if chosen_sharding(leaf) is None:
            return leaf
        leaf = in_device_memory(leaf) if is_offloaded(leaf.sharding) else leaf
        if mesh is None:
            return whole(leaf)
        if mesh.is_multi_process and leaf.is_fully_addressable:
            return jax.device_get(leaf)
        spec = leaf.sharding.spec if _is_split(leaf) else PartitionSpec()
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    return jax.tree.map(place, tree)


def _agreed(batches: Iterator[Batch], processes: Processes) -> Iterator[Batch]:
    """`batches`, as long as every process that holds a part of the model has the same."""
    for batch in itertools.chain(batches, [None]):
        if processes.shared:
            arrays = [jax.device_get(whole(leaf)) for leaf in jax.tree.leaves(batch)]
            mark = zlib.crc32(b"".join(array.tobytes() for array in arrays)) >> 1
            if sum(processes.highest([mark, -mark])):
                processes.refuse(
                    DataError(
                        "predict: the processes have different inputs, but each holds only a part of the model, "
                        "so they compute every row together. Give all of them the same data."
                    )
                )
        if batch is not None:
            yield batch


def _dataset_batches(data: Data, batch_size: int | None, steps: int | None, seed: Seed) -> Iterator[Batch]:
    if steps is None and data._is_endless:
        raise ArgumentError("predict: the dataset is endless. Give steps=, add take(n) or remove repeat().")
    if batch_size is not None:
        data = data.batch(batch_size)
    for batch in (data if steps is None else data.take(steps)).iterate(seed=seed):
        batch, mask = unmasked(batch)
        x = batch[0] if type(batch) is tuple else batch
        if any(np.ndim(leaf) == 0 for leaf in jax.tree.leaves(x)):
            raise DataError("predict reads a dataset of batches, and this has scalars. Give batch_size=.")
        yield _numbers(x), mask


def _array_batches(data: Data, batch_size: int) -> Iterator[Batch]:
    data, mask = unmasked(data)
    if any(isinstance(leaf, Ragged) for leaf in jax.tree.leaves(data, lambda node: isinstance(node, list))):
        raise DataError("predict cannot batch a Ragged. Use pad_sequences, or a dataset with padded_batch.")
    arrays = jax.tree.map(np.asarray, (data, mask), is_leaf=lambda node: isinstance(node, list))
    shapes = [leaf.shape for leaf in jax.tree.leaves(arrays)]
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise DataError(f"predict takes a dataset, or arrays with one number of rows, not shapes {shapes}.")
    # An empty input still runs once, which gives the outputs their shapes.
    for start in range(0, max(shapes[0][0], 1), batch_size):
        x, real = jax.tree.map(lambda leaf, start=start: leaf[start : start + batch_size], arrays)
        yield _numbers(x), real


def _numbers(x: Batch) -> Batch:
    def convert(path: KeyPath, leaf: Array) -> Array:
        return leaf if isinstance(leaf, jax.Array) else narrow(leaf, f"predict: {field_name(path)}")

    return jax.tree.map_with_path(convert, x)


def _check_rows(outputs: Outputs, x: Batch) -> None:
    sizes = {(size,) for size in leading_sizes(x)}
    for path, leaf in jax.tree.leaves_with_path(outputs):
        if leaf.shape[:1] not in sizes:
            raise DataError(
                f"predict needs a row of output for each row of input, but {count_rows(x)} rows gave "
                f"outputs{jax.tree_util.keystr(path)} of shape {leaf.shape}. "
                "If the dataset is not batched, give batch_size=."
            )


def _real_rows(outputs: Outputs, mask: np.ndarray) -> Outputs:
    return outputs if mask.all() else jax.tree.map(lambda leaf: np.asarray(leaf)[mask], outputs)


def _join(path: KeyPath, *parts: Array) -> np.ndarray:
    shapes = sorted({part.shape[1:] for part in parts})
    if len(shapes) > 1:
        raise DataError(
            f"predict cannot join outputs{jax.tree_util.keystr(path)}, whose rows have shapes {shapes}. "
            "Pad to one width with padded_batch(padded_shapes=...), or call model(x) on each batch."
        )
    return np.concatenate(parts)
