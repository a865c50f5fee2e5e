"""`Dataset`: the chainable face of a pipeline."""

import builtins
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.columns import ArrayColumn, Column
from jaxflow.core.errors import ArgumentError, UsageError
from jaxflow.core.files import PathLike
from jaxflow.core.keys import Seed
from jaxflow.data import composing
from jaxflow.data.functions.traced import Finish, UserFunction, as_decision, as_element
from jaxflow.data.options import AUTOTUNE, Options, Settings
from jaxflow.data.protocol.keys import Draw
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.readers import jit as compiled
from jaxflow.data.reading import Readable
from jaxflow.data.sources.columns import Records, constant_of, slices_of
from jaxflow.data.sources.generator import Generator
from jaxflow.data.stages import cache as caching
from jaxflow.data.stages import split as splitting
from jaxflow.data.stages.empty import or_empty
from jaxflow.data.stages.enumerate import Enumerate
from jaxflow.data.stages.filter import Filter, TakeWhile
from jaxflow.data.stages.host_flat_map import as_stage
from jaxflow.data.stages.host_map import HostMap
from jaxflow.data.stages.ignore_errors import ignoring_errors
from jaxflow.data.stages.lengths import resolved_if_cheap
from jaxflow.data.stages.map import Map, RandomMap
from jaxflow.data.stages.pack import Pack
from jaxflow.data.stages.padded_batch import PaddedBatch, Padding
from jaxflow.data.stages.repeat import Repeat
from jaxflow.data.stages.slice import END, Slice

_Result = TypeVar("_Result")


@jax.tree_util.register_pytree_node_class
class Dataset(Readable):
    """An immutable sequence of elements, which are pytrees of arrays. Every method returns a new dataset.

    Start from `range`, `from_tensor_slices` or another of the static methods.

    >>> squares = jf.Dataset.range(6).map(lambda x: x * x).batch(4)
    >>> [batch.tolist() for batch in squares]
    [[0, 1, 4, 9], [16, 25]]
    """

    # JAX rebuilds pytrees around placeholder leaves, which have no shapes to check.
    _is_rebuilt = False

    def __init__(self, *arguments: Any) -> None:
        raise UsageError(
            "A Dataset is not built directly.\n    write:  jf.Dataset.from_tensor_slices(arrays)"
        )

    def tree_flatten(self) -> tuple[tuple[Stage], Settings]:
        if not self._is_rebuilt:
            compiled.require_device(self._compilable)
        return (self._compilable,), self._settings

    @classmethod
    def tree_unflatten(cls, settings: Settings, children: tuple[Stage]) -> "Dataset":
        dataset = object.__new__(cls)
        Readable.__init__(dataset, children[0], settings)
        dataset._compilable, dataset._is_rebuilt = children[0], True
        return dataset

    def __deepcopy__(self, memo: Any) -> "Dataset":
        return self

    def _then(self, stage: Stage) -> "Dataset":
        return _dataset(stage, self._settings)

    def _function(
        self, f: Callable[..., Any], name: str, finish: Finish, keyed: bool = False
    ) -> UserFunction:
        return UserFunction.add(f, name, self._stage, finish, eager=self._settings.eager, keyed=keyed)

    # Make

    @staticmethod
    def range(*bounds: int) -> "Dataset":
        """The integers of `range(stop)` or `range(start, stop, step)`. They take no memory."""
        if not 1 <= len(bounds) <= 3:
            raise UsageError("range() takes (stop), (start, stop) or (start, stop, step).")
        return _dataset(composing.range_of(*bounds))

    @staticmethod
    def from_tensor_slices(tensors: Any, *more: Any) -> "Dataset":
        """The rows of an array, or of a tuple or dict of arrays.

        Numbers are copied to the device. With strings, a memory map or a `Ragged`, all stay on the host.
        """
        return _dataset(slices_of((tensors, *more) if more else tensors))

    @staticmethod
    def from_tensors(tensors: Any) -> "Dataset":
        """A dataset whose one element is `tensors`."""
        return _dataset(constant_of(tensors))

    @staticmethod
    def zip(*datasets: Any) -> "Dataset":
        """Elements side by side, up to the shortest input. Takes datasets, or one tuple or dict of them."""
        tree = datasets[0] if len(datasets) == 1 and not isinstance(datasets[0], Dataset) else datasets
        leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Dataset | list))
        stages, settings = _combined(leaves, "zip()")
        return _dataset(composing.zipped(stages, structure), settings)

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence["Dataset"],
        weights: Any = None,
        seed: Seed | None = None,
        stop_on_empty_dataset: bool | None = None,
    ) -> "Dataset":
        """Take each element from one of `datasets`, drawn by weight.

        If an input can end, `stop_on_empty_dataset` must say whether to stop there or go on with the others.
        """
        stages, settings = _combined(list(datasets), "sample_from_datasets()")
        return _dataset(composing.sampled(stages, weights, seed, stop_on_empty_dataset), settings)

    @staticmethod
    def from_source(
        source: Any,
        element_spec: Any = None,
        *,
        num_parallel_calls: int | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> "Dataset":
        """The records of anything with `__len__` and `__getitem__`, read on the host as they are needed.

        Pass `element_spec` if their shapes vary, and `num_parallel_calls` if reading is slow and thread-safe.
        `transform` gets each record untouched (a PIL image, a None, nested lists) and returns the element.
        """
        if transform is not None and not callable(transform):
            raise UsageError(f"from_source()'s transform must be a function, not {transform!r}.")
        if transform is None and hasattr(source, "iloc") and source.ndim == 2:
            raise UsageError(
                "from_source() was given a table, whose rows would lose their columns' names and dtypes.\n"
                "    write:  from_tensor_slices(dict(frame))"
            )
        if (
            isinstance(source, np.ndarray | jax.Array)
            and source.dtype != object
            and source.ndim
            and not (element_spec or transform)
        ):
            array = np.asarray(source)
            source = (
                {name: ArrayColumn(array[name]) for name in array.dtype.names}
                if array.dtype.names
                else ArrayColumn(array)
            )
            return _dataset(slices_of(source))
        if isinstance(source, Column) and element_spec is None and transform is None:
            return _dataset(slices_of(source))
        if isinstance(source, dict | str | bytes) or not all(
            hasattr(source, x) for x in ("__len__", "__getitem__")
        ):
            raise UsageError(
                f"from_source() needs records that can be read by number, not a {type(source).__name__}. "
                "Use from_tensor_slices() for columns, or from_generator() for an iterator."
            )
        return _dataset(Records.of(source, element_spec, composing.workers(num_parallel_calls), transform))

    @staticmethod
    def from_generator(make_iterator: Callable[[], Iterable[Any]], element_spec: Any = None) -> "Dataset":
        """The elements of `make_iterator()`, which is called anew for each pass."""
        if not callable(make_iterator):
            raise UsageError(
                "from_generator() calls its argument for each pass, so it needs the function, not an iterator.\n"
                "    write:  from_generator(records)  or  from_generator(lambda: records(path))"
            )
        return _dataset(Generator.of(make_iterator, element_spec))

    # Compute

    def map(self, map_func: Callable[..., Any], num_parallel_calls: int | None = None) -> "Dataset":
        """Apply a JAX function to each element. It is traced now, and vectorised whatever `num_parallel_calls` is."""
        composing.workers(num_parallel_calls)
        function = self._function(map_func, "map", as_element)
        return self._then(composing.in_each_pass(self._stage, lambda parent: Map(parent, function)))

    def random_map(self, map_func: Callable[..., Any], seed: Seed | None = None) -> "Dataset":
        """Like `map`, with `map_func(key, ...)` given a fresh key for each element, pass and epoch."""
        function, draw = self._function(map_func, "random_map", as_element, keyed=True), Draw.of(seed)
        return self._then(
            composing.in_each_pass(self._stage, lambda parent: RandomMap(parent, function, draw))
        )

    def host_map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = AUTOTUNE,
        element_spec: Any = None,
        random: bool = False,
        *,
        seed: Seed | None = None,
    ) -> "Dataset":
        """Apply plain Python to each element, on a pool of threads, keeping the order.

        With `random=True` the function first gets a NumPy `Generator`. Without `element_spec` it is
        called once more on the first element, to learn the spec.
        """
        if not callable(map_func):
            raise UsageError(f"host_map() takes a function, not {map_func!r}.")
        if seed is not None and not random:
            raise ArgumentError("host_map() was given a seed, which only random=True uses.")
        workers, draw = composing.workers(num_parallel_calls), Draw.of(seed) if random else None
        return self._then(
            composing.in_each_pass(
                self._stage, lambda parent: HostMap.of(parent, map_func, workers, element_spec, draw)
            )
        )

    def filter(self, predicate: Callable[..., Any]) -> "Dataset":
        """Keep the elements for which a JAX function returns true."""
        stage = Filter(self._stage, self._function(predicate, "filter", as_decision))
        return self._then(resolved_if_cheap(stage, self._settings))

    def flat_map(self, map_func: Callable[..., "Dataset"]) -> "Dataset":
        """Join the datasets that `map_func` builds from each element. If it cannot be traced, it runs on the host."""
        return self._then(composing.flat_mapped(self._stage, self._settings, map_func, _as_stage))

    def take_while(self, predicate: Callable[..., Any]) -> "Dataset":
        """End before the first element for which a JAX function returns false."""
        return self._then(TakeWhile(self._stage, self._function(predicate, "take_while", as_decision)))

    def enumerate(self) -> "Dataset":
        """Elements become `(position, element)`."""
        return self._then(Enumerate(self._stage))

    def ignore_errors(self) -> "Dataset":
        """Skip host records that fail. They are logged, and counted in the iterator's `skipped`."""
        return self._then(ignoring_errors(self._stage)) if self._stage.host_reason else self

    # Order

    def shuffle(
        self, buffer_size: int | None = None, seed: Seed | None = None, reshuffle_each_iteration: bool = True
    ) -> "Dataset":
        """A random permutation of each pass. Only a stream uses `buffer_size`, and it must be given one."""
        return self._then(
            composing.shuffled(self._stage, self._settings, buffer_size, seed, bool(reshuffle_each_iteration))
        )

    def repeat(self, count: int | None = None) -> "Dataset":
        """`count` passes, or endless ones for None or -1. Each pass draws afresh."""
        passes = -1 if count is None else integer(count, "repeat()'s count", -1)
        return self._then(Repeat(self._stage, None if passes == -1 else passes))

    def take(self, count: Any) -> "Dataset":
        """At most the first `count` elements, or all for -1. `count` may be traced."""
        return self._then(composing.taken(self._stage, count))

    def skip(self, count: int) -> "Dataset":
        """Leave out the first `count` elements, or all for -1."""
        count = integer(count, "skip()'s count", -1)
        return self._then(
            Slice(self._stage, builtins.range(0) if count == -1 else builtins.range(count, END))
        )

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """Every `num_shards`-th element, from `index` on. Later random stages draw afresh in each shard."""
        num_shards, index = integer(num_shards, "num_shards", 1), integer(index, "shard()'s index", 0)
        if index >= num_shards:
            raise ArgumentError(f"shard()'s index must be below num_shards ({num_shards}), not {index}.")
        return self._then(Slice(self._stage, builtins.range(index, END, num_shards), is_shard=True))

    def concatenate(self, dataset: "Dataset") -> "Dataset":
        """This dataset, then the other. Their structure, ranks and dtypes must agree; sizes need not."""
        (first, second), settings = _combined([self, dataset], "concatenate()")
        return _dataset(composing.concatenated(first, second, settings), settings)

    def split(
        self, fractions: Sequence[float], seed: Seed = 0, stratify: Callable[..., Any] | None = None
    ) -> tuple["Dataset", ...]:
        """Random parts that share no row, decided by `seed` alone. `stratify` gives an element's class."""
        return tuple(
            self._then(part)
            for part in splitting.split(self._stage, self._settings, fractions, seed, stratify)
        )

    def __getitem__(self, index: Any) -> Any:
        """The element at an index (of seed 0, epoch 0), or the dataset of a slice."""
        if isinstance(index, slice):
            return self._then(composing.sliced(self._stage, self._settings, index))
        return self._element(index)

    # Group

    def batch(self, batch_size: int, drop_remainder: bool = False, pad_remainder: bool = False) -> "Dataset":
        """Stack consecutive elements. The last batch is short, unless it is dropped or padded.

        With `pad_remainder` every batch is a `Masked`, and the padding repeats a real row.
        """
        if drop_remainder and pad_remainder:
            raise ArgumentError("batch() can drop the remainder or pad it, not both.")
        size, remainder = (
            integer(batch_size, "batch_size", 1),
            "drop" if drop_remainder else "pad" if pad_remainder else "keep",
        )
        return self._then(composing.windows(self._stage, size, size, 1, remainder))

    def unbatch(self) -> "Dataset":
        """The rows of each element, without those that a `Masked` marks as padding."""
        return self._then(composing.unbatched(self._stage, self._settings))

    def window(
        self, size: int, shift: int | None = None, stride: int = 1, drop_remainder: bool = False
    ) -> "Dataset":
        """Stack `size` elements, `stride` apart, every `shift` elements.

        Each short window at the end has a shape of its own to compile, so most uses want `drop_remainder`.
        """
        size, stride = integer(size, "window()'s size", 1), integer(stride, "window()'s stride", 1)
        shift = size if shift is None else integer(shift, "window()'s shift", 1)
        return self._then(
            composing.windows(self._stage, size, shift, stride, "drop" if drop_remainder else "keep")
        )

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """Batch, turning each field of varying length into a `Padded`.

        Its width is the next power of two, unless `padded_shapes` gives one: an int, or one for each field.
        """
        size, padding = (
            integer(batch_size, "batch_size", 1),
            Padding(self._stage, "padded_batch()", padded_shapes, padding_values),
        )
        return self._then(
            PaddedBatch(self._stage, size, size, 1, "drop" if drop_remainder else "keep", padding)
        )

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., Any] | None = None,
        bucket_boundaries: Sequence[int] = (),
        bucket_batch_sizes: int | Sequence[int] = (),
        padded_shapes: Any = None,
        padding_values: Any = None,
        *,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """Like `padded_batch`, but batching elements of similar length, padded to their bucket's upper boundary.

        Bucket i holds lengths from boundary i - 1 up to, not including, boundary i. The length is that of the
        longest sequence, or what `element_length_func` (plain Python) returns.
        """
        padding = Padding(self._stage, "bucket_by_sequence_length()", padded_shapes, padding_values)
        return self._then(
            composing.bucketed(
                self._stage,
                element_length_func,
                bucket_boundaries,
                bucket_batch_sizes,
                padding,
                drop_remainder,
            )
        )

    def pack(self, length: int) -> "Dataset":
        """Join sequences and cut them into dicts of `tokens`, `segment_ids` and `positions`, each `length` long.

        In each row, segments count from 1 and positions from 0. Segment 0 pads the last row.
        """
        stage = Pack(self._stage, integer(length, "pack()'s length", 1))
        stage.layout(0)
        return self._then(stage)

    # Run

    def cache(
        self,
        filename: PathLike | None = None,
        freeze_randomness: bool = False,
        *,
        version: str | int | None = None,
    ) -> "Dataset":
        """Compute every element now and keep them: numbers on the device, or everything in a mapped file.

        The file is reused while the pipeline, your code that it reaches and its input files are unchanged.
        A `version` stands in for that code: the file is then reused until you give another.
        """
        return self._then(caching.cached(self._stage, self._settings, filename, freeze_randomness, version))

    def prefetch(self, buffer_size: int = AUTOTUNE) -> "Dataset":
        """Set how many elements are prepared ahead, rounded up to whole chunks. 0 turns that off."""
        depth = integer(buffer_size, "prefetch()'s buffer_size", -1)
        return _dataset(self._stage, dataclasses.replace(self._settings, prefetch=depth))

    def with_options(self, options: Options) -> "Dataset":
        """Change how the whole pipeline runs. Options never change a result."""
        if not isinstance(options, Options):
            raise UsageError(f"with_options() takes a jf.Options, not {options!r}.")
        settings = self._settings.updated(options)
        return _dataset(composing.with_eager(self._stage, settings.eager), settings)

    def apply(self, transformation_func: Callable[["Dataset"], _Result]) -> _Result:
        """`transformation_func(self)`, for chaining."""
        return transformation_func(self)


def _dataset(stage: Stage, settings: Settings | None = None) -> Dataset:
    dataset = object.__new__(Dataset)
    Readable.__init__(dataset, or_empty(stage), settings or Settings())
    return dataset


def _combined(datasets: list[Any], place: str) -> tuple[list[Stage], Settings]:
    """The stages of several datasets, and their settings, the later over the earlier."""
    if not datasets or not all(isinstance(each, Dataset) for each in datasets):
        found = ", ".join(type(each).__name__ for each in datasets) or "nothing"
        raise UsageError(f"{place} takes datasets, but was given {found}.")
    settings = datasets[0]._settings
    for each in datasets[1:]:
        settings = settings.updated(each._settings.given)
    return [composing.with_eager(each._stage, settings.eager) for each in datasets], settings


_as_stage = as_stage(lambda result: result._stage if isinstance(result, Dataset) else None)
