"""`MinibatchSource`: sweeps over a dataset, cut into minibatches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, StateError, UsageError, shown
from jaxflow.core.keys import Seed, seed_words
from jaxflow.data.dataset import Dataset
from jaxflow.data.stages.minibatches import Minibatches, SequencePadding
from jaxflow.io.streams import Stream
from jaxflow.minibatch.data import MinibatchData
from jaxflow.minibatch.fields import field_keys, holds_sequences, sizing_stream

_STATE_VERSION = 1
_MAX_EMPTY_SWEEPS = 1000
_END: Any = object()


class _Sweep:
    """One pass, with a look ahead. Its position is `since_saved` elements past the state `saved`."""

    def __init__(self, dataset: Dataset, seed: Seed, number: int) -> None:
        self.number, self._iterator = number, dataset.as_numpy_iterator(seed=seed, epoch=number)
        self.saved, self.since_saved, self._ahead = self._iterator.get_state(), 0, None

    def peek(self) -> Any:
        if self._ahead is None:
            self._ahead = next(self._iterator, _END)
        return self._ahead

    def advance(self, save: bool) -> None:
        """Pass the element that was peeked at. Saving is too slow to do for every one."""
        self._ahead, self.since_saved = None, 0 if save else self.since_saved + 1
        if save:
            self.saved = self._iterator.get_state()

    def restore(self, saved: dict[str, Any], skip: int) -> None:
        self._iterator.set_state(saved)
        self.saved, self.since_saved = saved, skip
        for _ in range(skip):
            if next(self._iterator, _END) is _END:
                raise StateError("This state lies past the end of the dataset, which must have changed.")


class MinibatchSource:
    """Hands out whole sequences in minibatches whose size is counted in samples, as CNTK does.

    It reads `dataset` in that dataset's order, so shuffle upstream: sweep `k` is
    `dataset.iterate(seed, epoch=k)`. A field whose first size varies is a sequence of samples, and
    any other is one sample.

    Args:
        dataset: A dataset of dicts, or of tuples whose fields `streams` names.
        streams: Names or `jf.io.Stream`s. They pick from a dict's fields, or name a tuple's, which
            for a pair are `"features"` and `"labels"` by default.
        max_sweeps: How many passes to make. By default the source is endless.
        max_samples: Instead, stop once this many samples have been passed.
        unit: What sizes count: `"samples"`, of a sequence's longest stream, or `"sequences"`.
        defines_mb_size: The one stream whose samples count. By default, any that was declared so.
        cross_sweeps: If false, a sweep ends with a short minibatch, as in ANNdotNET.
        seed: The seed of the dataset's random stages.

    Examples:
        >>> source = jf.MinibatchSource(jf.Dataset.from_tensor_slices({"x": np.arange(5)}), max_sweeps=1)
        >>> while batch := source.next_minibatch(3):
        ...     print(batch["x"].data.tolist(), batch["x"].sweep_end)
        [0, 1, 2] False
        [3, 4] True
    """

    def __init__(
        self,
        dataset: Dataset,
        streams: Sequence[str | Stream] | None = None,
        *,
        max_sweeps: int | None = None,
        max_samples: int | None = None,
        unit: Literal["samples", "sequences"] = "samples",
        defines_mb_size: str | None = None,
        cross_sweeps: bool = True,
        seed: Seed = 0,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise UsageError(f"MinibatchSource takes a jf.Dataset, not {type(dataset).__name__}.")
        if max_sweeps is not None and max_samples is not None:
            raise ArgumentError("Give max_sweeps or max_samples, not both.")
        if unit not in ("samples", "sequences"):
            raise ArgumentError(f'unit must be "samples" or "sequences", not {shown(unit)}.')
        self._dataset, self._seed, self._cross_sweeps = dataset, seed, cross_sweeps
        self._max_sweeps = None if max_sweeps is None else integer(max_sweeps, "max_sweeps", 0)
        self._max_samples = None if max_samples is None else integer(max_samples, "max_samples", 0)
        given = [streams] if isinstance(streams, str | Stream) else list(streams or ())
        declared = {stream.name: stream for stream in given if isinstance(stream, Stream)}
        self._keys = field_keys(dataset.element_spec, [s.name if isinstance(s, Stream) else s for s in given])
        self._sequences = [
            name for name, key in self._keys.items() if holds_sequences(dataset, key, declared.get(name))
        ]
        sizing = defines_mb_size or sizing_stream(dataset, list(declared.values()))
        if sizing not in (None, *self._keys) and unit == "samples":
            raise ArgumentError(
                f"Stream {shown(sizing)} defines the minibatch size, but the streams are {list(self._keys)}. "
                "Name one of them with defines_mb_size=."
            )
        self._counted = [name for name in self._sequences if unit == "samples" and sizing in (None, name)]
        self._identity = {"seed": [int(word) for word in seed_words(seed)], "counted": self._counted}
        self._sweep, self._position, self._passed = _Sweep(dataset, seed, 0), 0, 0
        self._rewind: dict[str, Any] | None = None

    @property
    def streams(self) -> tuple[str, ...]:
        """The names of the streams."""
        return tuple(self._keys)

    @property
    def current_position(self) -> int:
        """How many samples have been passed, over all sweeps and workers, counted as sizes are."""
        return self._position

    def next_minibatch(
        self, size: int, num_workers: int = 1, worker_rank: int = 0
    ) -> dict[str, MinibatchData]:
        """The next sequences that fit in `size`, by stream; an empty dict at the end.

        Each value has `.data`, `.num_samples`, `.num_sequences`, `.sweep_end`, `.lengths` and `.mask`.
        A sequence longer than `size` comes alone and whole. `size` is shared among the workers, each
        of which has a source of its own; sequence `i` of all the sweeps goes to worker `i % num_workers`.
        """
        num_workers, rank = integer(num_workers, "num_workers", 1), integer(worker_rank, "worker_rank", 0)
        size = integer(size, "The size of a minibatch, which the workers share,", num_workers)
        if rank >= num_workers:
            raise ArgumentError(f"worker_rank must be below num_workers, which is {num_workers}, not {rank}.")
        if self._rewind is not None:
            self.set_state(self._rewind)
        # After a failure the next call starts from here again, so the sequences already taken are not lost.
        self._rewind = self.get_state()
        taken, sweep_end = self._take(size // num_workers + (rank < size % num_workers), num_workers, rank)
        self._rewind = None
        return self._minibatch(taken, sweep_end)

    def _take(self, room: int, num_workers: int, rank: int) -> tuple[list[Any], bool]:
        taken: list[Any] = []
        sweep_end, first, empty_sweeps = False, self._passed, 0
        while room > 0 and not self._is_spent():
            if (element := self._sweep.peek()) is _END:
                # An empty sweep ends the source, unless a random filter may have more luck next time.
                if not self._dataset._is_random or (empty_sweeps := empty_sweeps + 1) > _MAX_EMPTY_SWEEPS:
                    break
                self._sweep = _Sweep(self._dataset, self._seed, self._sweep.number + 1)
                continue
            weight = max([1, *(len(element[self._keys[name]]) for name in self._counted)])
            if self._passed % num_workers == rank:
                if taken and weight > room:
                    break
                taken.append(element)
                room -= weight
            self._sweep.advance(save=self._passed == first)
            self._position, self._passed, empty_sweeps = self._position + weight, self._passed + 1, 0
            if self._sweep.peek() is _END:
                sweep_end, self._sweep = True, _Sweep(self._dataset, self._seed, self._sweep.number + 1)
                if taken and not self._cross_sweeps:
                    break
        return taken, sweep_end

    def full_batch(self) -> dict[str, MinibatchData]:
        """The whole first sweep as one minibatch. The source's position does not move."""
        if self._dataset._is_endless:
            raise ArgumentError("An endless dataset has no full batch. Leave out its repeat().")
        return self._minibatch(list(self._dataset.as_numpy_iterator(seed=self._seed)), True)

    def as_dataset(
        self,
        size: int,
        inputs: str | Sequence[str] | None = None,
        targets: str | Sequence[str] | None = None,
        *,
        pad_rows: bool = False,
    ) -> Dataset:
        """The minibatches as a dataset of `(inputs, targets)` for `fit`, from the source's start.

        A name gives that stream, and a list gives a dict; without `targets` an element is the inputs
        alone, which are all the streams by default. Sequences come as `jf.Padded`. One pass over the
        dataset is all the source's sweeps, so use `max_sweeps=1` for epochs, or `steps_per_epoch`.
        `fit` supplies the seed, and its checkpoints resume exactly.

        Each new shape compiles once. `pad_rows` keeps shapes few, by yielding `jf.Masked` batches.
        """
        size = integer(size, "The size of a minibatch", 1)
        groups = [self.streams if inputs is None else inputs, *([] if targets is None else [targets])]
        picks = tuple(group if isinstance(group, str) else {name: name for name in group} for group in groups)
        names = picks if targets is not None else picks[0]
        keys, counted = jax.tree.map(self._key, names), tuple(map(self._key, self._counted))
        varies = [name in self._sequences for name in jax.tree.leaves(names)]
        picked = self._dataset.map(_Pick(keys))
        if not self._cross_sweeps and self._max_samples is not None:
            raise ArgumentError(
                "as_dataset cannot combine max_samples with cross_sweeps=False. Use max_sweeps."
            )

        def swept(data: Dataset) -> Dataset:
            return data if self._max_sweeps == 1 else data.repeat(self._max_sweeps)

        def batched(data: Dataset) -> Dataset:
            if not counted and not any(varies):
                data = data if self._max_samples is None else data.take(self._max_samples)
                return data.batch(size, pad_remainder=pad_rows)
            padding = SequencePadding(picked.element_spec, varies)
            return data._then(Minibatches(data._stage, size, self._max_samples, pad_rows, padding))

        data = self._dataset.map(_Pick((keys, counted))) if counted or any(varies) else picked
        return batched(swept(data)) if self._cross_sweeps else swept(batched(data))

    def get_state(self) -> dict[str, Any]:
        """The source's position, as JSON-serialisable data for `set_state`."""
        return self._rewind or {
            "version": _STATE_VERSION,
            "source": self._identity,
            "position": self._position,
            "sequences": self._passed,
            "sweep": self._sweep.number,
            "iterator": self._sweep.saved,
            "skip": self._sweep.since_saved,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Carry on from `get_state` of a source made alike, at any minibatch size."""
        try:
            if state["version"] > _STATE_VERSION:
                raise StateError(f"This state has format version {state['version']}. Upgrade jaxflow.")
            source, saved = state["source"], state["iterator"]
            position, passed, number, skip = (
                int(state[name]) for name in ("position", "sequences", "sweep", "skip")
            )
        except (KeyError, TypeError) as error:
            raise StateError(f"This is not a state from MinibatchSource.get_state() ({error!r}).") from error
        if source != self._identity:
            raise StateError(
                f"This state belongs to a source with {source}, but this one has {self._identity}."
            )
        sweep = _Sweep(self._dataset, self._seed, number)
        sweep.restore(saved, skip)
        self._sweep, self._position, self._passed, self._rewind = sweep, position, passed, None

    def _key(self, name: str) -> Any:
        if name not in self._keys:
            raise ArgumentError(f"There is no stream {name!r}. The streams are {list(self._keys)}.")
        return self._keys[name]

    def _is_spent(self) -> bool:
        limits = (self._sweep.number, self._max_sweeps), (self._position, self._max_samples)
        return any(limit is not None and count >= limit for count, limit in limits)

    def _minibatch(self, elements: list[Any], sweep_end: bool) -> dict[str, MinibatchData]:
        minibatch = {}
        for name, key in self._keys.items() if elements else ():
            items, is_sequence = [element[key] for element in elements], name in self._sequences
            lengths = np.array([len(item) if is_sequence else 1 for item in items], np.int32)
            minibatch[name] = MinibatchData(name, lengths, sweep_end, items, is_sequence)
        return minibatch


@dataclass(frozen=True)
class _Pick:
    """Gives a pytree of keys the element's fields in their place."""

    keys: Any

    def __call__(self, *arguments: Any) -> Any:
        element = (
            arguments[0] if len(arguments) == 1 and isinstance(arguments[0], dict | tuple) else arguments
        )
        return jax.tree.map(lambda key: element[key], self.keys)
