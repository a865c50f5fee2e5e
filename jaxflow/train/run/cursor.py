"""The batches of a run: what `fit` makes of its data arguments, and where it has got to in them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.columns import ArrayColumn
from jaxflow.core.errors import UsageError
from jaxflow.core.spec import is_numeric
from jaxflow.data.dataset import Dataset
from jaxflow.data.readers.feed import Feed, Segment
from jaxflow.data.sources.unindexed import with_indexes
from jaxflow.train.aliases import Data
from jaxflow.train.state import DataPosition

DEFAULT_BATCH_SIZE = 32
_STREAMED_BYTES = 2**26


def as_batches(data: Data, batch_size: int | None, shuffle: bool, name: str = "data") -> Dataset:
    """`data` as it is, or batched if it is arrays or there is a `batch_size`."""
    if not isinstance(data, Dataset):
        if not isinstance(data, tuple | Mapping | np.ndarray | jax.Array):
            raise UsageError(
                f"{name} must be a Dataset or a tuple of arrays such as (x, y), not {type(data).__name__}. "
                "For a Python iterator of batches, use Dataset.from_generator(make_iterator)."
            )
        data = Dataset.from_tensor_slices(data)
        batch_size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    elif (stage := with_indexes(data._stage, only_as_released=True)) is not data._stage:
        data = data._then(stage)  # Checkpoints of the first release hold row numbers.
    if batch_size is None:
        return data
    return (data.shuffle() if shuffle else data).batch(integer(batch_size, "batch_size", 1))


def for_one_pass(data: Data) -> Data:
    """`data`, with large NumPy arrays left on the host: one pass gains nothing from a whole copy of them."""
    if not isinstance(data, tuple | Mapping):
        return data
    leaves = jax.tree.leaves(data, is_leaf=lambda node: isinstance(node, list))
    if not all(type(leaf) is np.ndarray and leaf.ndim and is_numeric(leaf.dtype) for leaf in leaves):
        return data
    return jax.tree.map(ArrayColumn, data) if sum(x.nbytes for x in leaves) >= _STREAMED_BYTES else data


def as_validation_batches(data: Data, train: Dataset, batch_size: int | None, name: str) -> Dataset:
    """Validation data, which `batch_size` batches unless its elements already look like `train`'s."""

    def rank(dataset: Dataset) -> int:
        return len(jax.tree.leaves(dataset.element_spec)[0].shape)

    if isinstance(data, Dataset) and batch_size is not None and rank(data) == rank(train):
        return data
    return as_batches(data, batch_size, False, name)


@dataclass
class FeedCursor:
    """Reads the passes over a dataset, `steps` batches at most to a chunk."""

    data: Dataset
    seed: int
    steps: int
    devices: "jax.sharding.Mesh | jax.Device | None"
    make_feed: Callable[..., Any] = Feed
    number: int = 0  # of the pass
    taken: int = 0  # the batches of it that have been handed out
    ended: bool = False  # whether it has been found to have no more
    _feed: Any = None

    def start(self, number: int) -> None:
        """Go to the start of a pass, which is opened when it is first read."""
        self.close()
        self.number, self.taken, self.ended = number, 0, False

    def next(self, limit: int) -> Segment | None:
        """Up to `limit` batches of this pass, or None at its end. A limit of 0 only looks."""
        segment = self._opened().next(limit)
        self.ended = segment is None
        self.taken += 0 if segment is None else segment.stop - segment.start
        return segment

    def position(self, buffer: bytearray | None = None) -> DataPosition:
        """With a `buffer`, the bytes of arrays are appended to it, and are not in the JSON."""
        feed = None if self._feed is None else self._feed.get_state(buffer)
        return DataPosition(self.number, feed, buffer)

    def seek(self, position: DataPosition) -> None:
        self.start(position.pass_number)
        if position.feed is None:
            return
        if position.recount:
            self._opened().skip_to(position.feed["position"])
        else:
            self._opened().set_state(position.feed, position.buffer)
        self.taken = position.feed["position"]

    def close(self) -> None:
        if self._feed is not None:
            self._feed.close()
            self._feed = None

    def _opened(self) -> Any:
        if self._feed is None:
            self._feed = self.make_feed(
                self.data, seed=self.seed, epoch=self.number, steps=self.steps, mesh=self.devices
            )
        return self._feed
