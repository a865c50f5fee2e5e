"""The batches of a run: what `fit` makes of its data arguments, and where it has got to in them."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.columns import ArrayColumn
from jaxflow.core.errors import UsageError
from jaxflow.core.spec import is_numeric
from jaxflow.data.dataset import Dataset
from jaxflow.data.readers.feed import Feed, Segment

DEFAULT_BATCH_SIZE = 32
_STREAMED_BYTES = 2**26


def as_batches(data: Any, batch_size: int | None, shuffle: bool, name: str = "data") -> Dataset:
    """`data` as it is, or batched if it is arrays or there is a `batch_size`."""
    if not isinstance(data, Dataset):
        if not isinstance(data, tuple | Mapping | np.ndarray | jax.Array):
            raise UsageError(
                f"{name} must be a Dataset or a tuple of arrays such as (x, y), not {type(data).__name__}. "
                "For a Python iterator of batches, use Dataset.from_generator(make_iterator)."
            )
        data = Dataset.from_tensor_slices(data)
        batch_size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    if batch_size is None:
        return data
    return (data.shuffle() if shuffle else data).batch(integer(batch_size, "batch_size", 1))


def for_one_pass(data: Any) -> Any:
    """`data`, with large NumPy arrays left on the host: one pass gains nothing from a whole copy of them."""
    if not isinstance(data, tuple | Mapping):
        return data
    leaves = jax.tree.leaves(data, is_leaf=lambda node: isinstance(node, list))
    if not all(type(leaf) is np.ndarray and leaf.ndim and is_numeric(leaf.dtype) for leaf in leaves):
        return data
    return jax.tree.map(ArrayColumn, data) if sum(x.nbytes for x in leaves) >= _STREAMED_BYTES else data


def as_validation_batches(data: Any, train: Dataset, batch_size: int | None) -> Dataset:
    """Validation data, which `batch_size` batches unless its elements already look like `train`'s."""

    def rank(dataset: Dataset) -> int:
        return len(jax.tree.leaves(dataset.element_spec)[0].shape)

    if isinstance(data, Dataset) and batch_size is not None and rank(data) == rank(train):
        return data
    return as_batches(data, batch_size, False, "validation_data")


class Cursor:
    """A position in the passes over a dataset. With `runs_on`, the end of one pass starts the next."""

    def __init__(self, data: Dataset, seed: Any, steps: int, mesh: Any, runs_on: bool = False) -> None:
        self.data, self.seed, self.steps, self.mesh, self.runs_on = data, seed, steps, mesh, runs_on
        self.feed: Any = None

    def start(self, number: int) -> None:
        """Go to the start of a pass."""
        self.close()
        self.number = number
        self.feed = self._open(number)

    def next(self, limit: int) -> Segment | None:
        segment = self.feed.next(limit)
        if segment is None and self.runs_on:
            self.start(self.number + 1)
            segment = self.feed.next(limit)
        return segment

    def get_state(self, buffer: bytearray | None = None) -> Any:
        return {"pass": self.number, "feed": self.feed.get_state(buffer)}

    def set_state(self, state: Any) -> None:
        """Go to a state of `get_state`, with any `buffer` that it filled, or to a `count` of batches in a `pass`."""
        self.start(state["pass"])
        if "count" in state:
            self.feed.skip_to(state["count"])
        else:
            self.feed.set_state(state["feed"], state.get("buffer"))

    def close(self) -> None:
        if self.feed is not None:
            self.feed.close()
            self.feed = None

    def _open(self, number: int) -> Any:
        return Feed(self.data, seed=self.seed, epoch=number, steps=self.steps, mesh=self.mesh)
