"""`Model.predict`: run a model over arrays or a dataset, and join its outputs on the host."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.device import is_traced, narrow
from jaxflow.core.errors import ArgumentError, DataError, UsageError
from jaxflow.core.keys import Seed
from jaxflow.core.ragged import Ragged
from jaxflow.core.spec import field_name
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
        batches = _dataset_batches(data, batch_size, steps, seed)
    else:
        batches = itertools.islice(_array_batches(data, batch_size or 32), steps)

    model = jax.device_put(model)
    parts: list[Outputs] = []
    with Hooks(callbacks, ReadOnlyHost(model)) as hooks:
        hooks.call("on_predict_begin", {})
        for number, (x, mask) in enumerate(batches):
            hooks.call("on_predict_batch_begin", number, {})
            outputs = infer(model, x)
            _check_rows(outputs, x)
            if mask is not None:
                outputs = _real_rows(outputs, np.asarray(mask))
            if parts:
                # One batch behind, so that the device stays busy and holds two outputs at most.
                parts[-1] = jax.device_get(parts[-1])
            parts.append(outputs)
            hooks.call("on_predict_batch_end", number, {"outputs": outputs})
        if not parts:
            raise DataError("predict: the dataset is empty.")
        joined = jax.tree.map_with_path(_join, *parts)
        hooks.call("on_predict_end", {})
    return joined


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
