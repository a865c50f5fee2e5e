"""Sequences padded to one length, and sliding windows over a time series."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.columns import ArrayColumn, mapped_file
from jaxflow.core.device import to_device
from jaxflow.core.errors import ArgumentError, DataError, shown
from jaxflow.core.spec import Spec, is_numeric
from jaxflow.data.dataset import Dataset


def pad_sequences(
    sequences: Any,
    maxlen: int | None = None,
    *,
    dtype: Any = "int32",
    padding: str = "pre",
    truncating: str = "pre",
    value: Any = 0,
) -> np.ndarray:
    """One array from lists, a `Ragged` or a dataset of sequences, each cut or padded to `maxlen`.

    `maxlen` defaults to the longest. As in Keras, padding goes in front, a long sequence keeps its
    end ("post" changes either), and floats are cut to integers unless `dtype` says otherwise.

    Examples:
        >>> jf.preprocessing.pad_sequences([[1, 2, 3], [4], []], maxlen=2).tolist()
        [[2, 3], [0, 4], [0, 0]]
    """
    for name, side in (("padding", padding), ("truncating", truncating)):
        if side not in ("pre", "post"):
            raise ArgumentError(f'{name} must be "pre" or "post", not {shown(side)}.')
    if hasattr(sequences, "element_spec"):
        if sequences._is_endless:
            raise ArgumentError("pad_sequences: the dataset is endless. Use padded_batch, or take().")
        if not isinstance(sequences.element_spec, Spec):
            raise DataError(
                "pad_sequences takes a dataset of sequences alone, and this has several fields.\n"
                "    write:  pad_sequences(dataset.map(lambda x, y: x), ...)"
            )
        sequences = sequences.as_numpy_iterator()
    rows = [np.asarray(row) for row in sequences]
    step = next((row.shape[1:] for row in rows if row.size), ())
    for number, row in enumerate(rows):
        if row.ndim == 0 or (row.size and row.shape[1:] != step):
            raise DataError(
                f"pad_sequences: item {number} has shape {row.shape}. Items must be sequences that differ "
                "in their first axis alone."
            )
    width = max(map(len, rows), default=0) if maxlen is None else integer(maxlen, "maxlen", 0)
    dtype = np.dtype(dtype if is_numeric(np.dtype(dtype)) else object)
    padded = np.full((len(rows), width, *step), _fitting(np.asarray(value), dtype, "value"), dtype)
    for number, row in enumerate(rows):
        kept = row[max(len(row) - width, 0) :] if truncating == "pre" else row[:width]
        if kept.size:
            start = width - len(kept) if padding == "pre" else 0
            padded[number, start : start + len(kept)] = _fitting(kept, dtype, f"item {number}")
    return padded


def _fitting(values: np.ndarray, dtype: np.dtype, place: str) -> np.ndarray:
    if dtype.kind != "O" and not is_numeric(values.dtype):
        raise DataError(f"pad_sequences: {place} is not numeric. Give dtype=object, or look the words up.")
    if dtype.kind in "iu" and not np.can_cast(values.dtype, dtype):
        for extreme in (values.min().item(), values.max().item()):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise DataError(f"pad_sequences: {place} holds {extreme}, which is no {dtype}. Give dtype=.")
    return values


def timeseries_dataset_from_array(
    data: Any,
    targets: Any,
    sequence_length: int,
    *,
    sequence_stride: int = 1,
    sampling_rate: int = 1,
    batch_size: int | None = 128,
    shuffle: bool = False,
    seed: Any = None,
    start_index: int | None = None,
    end_index: int | None = None,
) -> Dataset:
    """Batches of `(window, target)`, or of windows if `targets` is `None`. No window is stored.

    A window starts at every `sequence_stride`-th row `i`, and holds `sequence_length` rows that are
    `sampling_rate` apart. Its target is `targets[i]`, so shift the targets to forecast. Both arrays
    are first cut to `[start_index:end_index]`, and may be dicts or tuples of arrays, or memory maps.

    Examples:
        >>> x = np.arange(5)
        >>> windows, targets = jf.preprocessing.timeseries_dataset_from_array(x, x[2:], 2)[0]
        >>> windows.tolist(), targets.tolist()
        ([[0, 1], [1, 2], [2, 3]], [2, 3, 4])
    """
    place = "timeseries_dataset_from_array"
    rate, stride = integer(sampling_rate, "sampling_rate", 1), integer(sequence_stride, "sequence_stride", 1)
    span = (integer(sequence_length, "sequence_length", 1) - 1) * rate + 1
    data, rows = _series(data, "data")
    targets, labelled = _series(targets, "targets") if targets is not None else (None, rows)
    first = 0 if start_index is None else integer(start_index, "start_index", 0)
    end = rows if end_index is None else integer(end_index, "end_index", 0)
    if not first <= end <= rows:
        raise ArgumentError(f"{place}: [{start_index}:{end_index}] does not lie within the {rows} rows.")
    starts = range(first, max(first, min(end - span + 1, labelled)), stride)
    leaves = jax.tree.leaves((data, targets))
    if any(mapped_file(leaf) is not None or not is_numeric(leaf.dtype) for leaf in leaves) or not starts:
        picked = slice(starts.start, starts.stop, stride)
        windows = jax.tree.map(lambda x: ArrayColumn(_windows(np.asarray(x), span, rate)[picked]), data)
        labels = jax.tree.map(lambda y: ArrayColumn(np.asarray(y)[picked]), targets)
        dataset = Dataset.from_tensor_slices(windows if targets is None else (windows, labels))
    else:
        data, targets = to_device((data, targets), place)

        def cut(start: jax.Array) -> Any:
            window = jax.tree.map(lambda x: x[start + jnp.arange(0, span, rate)], data)
            return window if targets is None else (window, jax.tree.map(lambda y: y[start], targets))

        dataset = Dataset.range(starts.start, starts.stop, stride).map(cut)
    dataset = dataset.shuffle(seed=seed) if shuffle else dataset
    return dataset if batch_size is None else dataset.batch(batch_size)


def _series(tree: Any, name: str) -> tuple[Any, int]:
    """`tree` with arrays for leaves, and their number of rows."""
    tree = jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, jax.Array) else np.asarray(leaf),
        tree,
        is_leaf=lambda node: not isinstance(node, Mapping | tuple),
    )
    shapes = [leaf.shape for leaf in jax.tree.leaves(tree)]
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise DataError(f"{name} must be arrays with one row for each time step, not of shapes {shapes}.")
    return tree, shapes[0][0]


def _windows(series: np.ndarray, span: int, rate: int) -> np.ndarray:
    """A view whose row `i` is the window that starts at `i`."""
    if len(series) < span:
        return np.empty((0, len(range(0, span, rate)), *series.shape[1:]), series.dtype)
    return np.moveaxis(np.lib.stride_tricks.sliding_window_view(series, span, 0), -1, 1)[:, ::rate]
