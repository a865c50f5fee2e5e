"""What a minibatch holds for one stream."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxflow.core.columns import object_array
from jaxflow.core.device import narrow
from jaxflow.core.errors import DataError
from jaxflow.core.spec import is_numeric


@dataclass(frozen=True, eq=False)
class MinibatchData:
    """One stream's part of a minibatch.

    `lengths` has each sequence's number of samples. `sweep_end` is whether the minibatch reached
    the last sequence of a sweep.
    """

    name: str
    lengths: np.ndarray
    sweep_end: bool
    _items: list[Any] = field(repr=False)
    _is_sequence: bool = field(repr=False)

    @property
    def num_sequences(self) -> int:
        """How many sequences there are."""
        return len(self.lengths)

    @property
    def num_samples(self) -> int:
        """How many steps the sequences have in all, without padding."""
        return int(self.lengths.sum())

    @property
    def mask(self) -> np.ndarray:
        """CNTK's codes, of shape `(sequences, longest)`: 2 at a first step, 1 after it, 0 at padding."""
        steps = np.arange(self.lengths.max())
        return ((steps < self.lengths[:, None]) * (1 + (steps == 0))).astype(np.int8)

    @functools.cached_property
    def data(self) -> Any:
        """A JAX array of shape `(sequences, ...)`, or for a stream of sequences `(sequences, longest, ...)`.

        Sequences are padded with zeros at the end. Text and dates stay in a NumPy array.
        """
        if isinstance(self._items[0], str | bytes):
            return object_array(self._items)
        items = [np.asarray(item) for item in self._items]
        shapes = list(dict.fromkeys(item.shape[self._is_sequence :] for item in items))
        if len(shapes) > 1:
            raise DataError(
                f"Stream {self.name!r} has samples of shapes {shapes[0]} and {shapes[1]}. Resize them, or if "
                "they are sequences, declare it with jf.io.Stream(..., sequence=True)."
            )
        if self._is_sequence:
            array = np.zeros((len(items), self.lengths.max(), *shapes[0]), items[0].dtype)
            array[self.mask > 0] = np.concatenate(items)
        else:
            array = np.array(items)
        return jax.device_put(narrow(array, f"Stream {self.name!r}")) if is_numeric(array.dtype) else array
