"""`Dataset`: the chainable face of a pipeline."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import jax
from jax.sharding import Mesh, Sharding

from jaxflow.core.aliases import Array, Cursor, Element, ElementSpec
from jaxflow.core.arguments import integer
from jaxflow.core.device import inside_jit, is_traced
from jaxflow.core.engine import Engine
from jaxflow.core.errors import ArgumentError, UsageError, shown
from jaxflow.core.files import PathLike
from jaxflow.core.keys import Key, Seed, run_key
from jaxflow.core.paths import StorageOptions, locate
from jaxflow.core.pools import ExecutorChoice
from jaxflow.data.functions.traced import with_eager
from jaxflow.data.options import AUTOTUNE, Options, Settings, worker_count
from jaxflow.data.protocol.keys import Draw
from jaxflow.data.protocol.stage import Stage, usual_spec
from jaxflow.data.readers import jit
from jaxflow.data.readers.explain import explain, length_text
from jaxflow.data.readers.indexed import elements_at
from jaxflow.data.readers.jit import Carry, Step
from jaxflow.data.readers.profile import profile
from jaxflow.data.readers.python import DatasetIterator, count_bare_read, fold_in_python
from jaxflow.data.readers.sharded import ShardedIterator
from jaxflow.data.readers.stacked import require_an_end, to_arrays
from jaxflow.data.saved.shards.folder import Folder
from jaxflow.data.sources.arrays import range_of
from jaxflow.data.sources.columns import constant_of, slices_of
from jaxflow.data.sources.generator import from_generator
from jaxflow.data.sources.records import from_source
from jaxflow.data.stages import lengths
from jaxflow.data.stages.batch import batched
from jaxflow.data.stages.block_shuffle import block_shuffled
from jaxflow.data.stages.bucket_by_sequence_length import bucketed
from jaxflow.data.stages.cache import cached
from jaxflow.data.stages.concatenate import concatenated
from jaxflow.data.stages.empty import or_empty
from jaxflow.data.stages.enumerate import Enumerate
from jaxflow.data.stages.filter import filtered
from jaxflow.data.stages.flat_map_traced import flat_mapped
from jaxflow.data.stages.folds import folds
from jaxflow.data.stages.host_filter import host_filtered
from jaxflow.data.stages.host_map import checked_arguments, host_mapped
from jaxflow.data.stages.ignore_errors import ignoring_errors
from jaxflow.data.stages.interleave import interleaved
from jaxflow.data.stages.load import loaded_as
from jaxflow.data.stages.map import mapped
from jaxflow.data.stages.mix import Weights, in_order, mixed
from jaxflow.data.stages.pack import packed
from jaxflow.data.stages.pack_rule import Overlong
from jaxflow.data.stages.padded_batch import Padding, padded
from jaxflow.data.stages.repeat import repeated
from jaxflow.data.stages.row_values import RowValues
from jaxflow.data.stages.sample import weighted_sample
from jaxflow.data.stages.sample_from_datasets import sampled
from jaxflow.data.stages.save import saved
from jaxflow.data.stages.select import is_choice, selected
from jaxflow.data.stages.shuffle import shuffled
from jaxflow.data.stages.slice import is_peek, sharded, skipped, sliced, taken
from jaxflow.data.stages.split import split
from jaxflow.data.stages.take_while import taken_while
from jaxflow.data.stages.unbatch import unbatched
from jaxflow.data.stages.window import windows
from jaxflow.data.stages.zip import zipped

_Result = TypeVar("_Result")


@jax.tree_util.register_pytree_node_class
class Dataset:
    """An immutable sequence of elements, which are pytrees of arrays. Every method returns a new dataset.

    Start from `range`, `from_tensor_slices` or another of the static methods.

    >>> squares = jf.Dataset.range(6).map(lambda x: x * x).batch(4)
    >>> [batch.tolist() for batch in squares]
    [[0, 1, 4, 9], [16, 25]]
    """

    _stage: Stage
    _settings: Settings
    # JAX rebuilds pytrees around placeholder leaves, which have no shapes to check.
    _is_rebuilt = False

    def __init__(self, *arguments: object) -> None:
        raise UsageError(
            "A Dataset is not built directly.\n    write:  jf.Dataset.from_tensor_slices(arrays)"
        )

    def tree_flatten(self) -> tuple[tuple[Stage], Settings]:
        if not self._is_rebuilt:
            jit.require_device(self._compilable)
        return (self._compilable,), self._settings

    @classmethod
    def tree_unflatten(cls, settings: Settings, children: tuple[Stage]) -> "Dataset":
        dataset = object.__new__(cls)
        dataset._stage, dataset._settings = children[0], settings
        dataset._compilable, dataset._is_rebuilt = children[0], True
        return dataset

    def __deepcopy__(self, memo: object) -> "Dataset":
        return self

    def _then(self, stage: Stage) -> "Dataset":
        return _dataset(stage, self._settings)

    # Make

    @staticmethod
    def range(*bounds: int) -> "Dataset":
        """The integers of `range(stop)` or `range(start, stop, step)`. They take no memory."""
        return _dataset(range_of(*bounds))

    @staticmethod
    def from_tensor_slices(tensors: Element, *more: Element, lazy: bool = False) -> "Dataset":
        """The rows of an array, or of a tuple or dict of arrays.

        Numbers are copied to the device. With strings, a memory map or a `Ragged`, all stay on the host.
        With `lazy=True` they stay where they are, and are read by runs and chunks: HDF5, Zarr, NumPy, or
        anything else with a `shape`, a `dtype` and slices.
        """
        return _dataset(slices_of((tensors, *more) if more else tensors, lazy))

    @staticmethod
    def from_tensors(tensors: Element) -> "Dataset":
        """A dataset whose one element is `tensors`."""
        return _dataset(constant_of(tensors))

    @staticmethod
    def zip(*datasets: Any) -> "Dataset":
        """Elements side by side, up to the shortest input. Takes datasets, or one tuple or dict of them."""
        tree = datasets[0] if len(datasets) == 1 and not isinstance(datasets[0], Dataset) else datasets
        leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Dataset | list))
        stages, settings = _combined(leaves, "zip()")
        return _dataset(zipped(stages, structure), settings)

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence["Dataset"],
        weights: Array = None,
        seed: Seed | None = None,
        stop_on_empty_dataset: bool | None = None,
    ) -> "Dataset":
        """Take each element from one of `datasets`, drawn by weight.

        If an input can end, `stop_on_empty_dataset` must say whether to stop there or go on with the others.
        """
        stages, settings = _combined(list(datasets), "sample_from_datasets()")
        return _dataset(sampled(stages, weights, seed, stop_on_empty_dataset), settings)

    @staticmethod
    def mix(
        datasets: Sequence["Dataset"] | Mapping[str, "Dataset"], weights: Weights, *, seed: Seed | None = None
    ) -> "Dataset":
        """An endless mixture of a list or dict of finite datasets, each read in its own order as by `repeat()`.

        `weights` is a list or dict to match, and counts elements. Shares are exact: at every 1,024th row each
        dataset's count is within a few rows of its share. `{first_row: weights}` changes them on the way.
        `skip` and resuming cost nothing at any position.

        >>> zeros, ones = jf.Dataset.range(1), jf.Dataset.range(1, 2)
        >>> int(jf.Dataset.mix([zeros, ones], [3, 1]).take(1024).to_arrays().sum())
        256
        """
        parts, names = in_order(datasets)
        stages, settings = _combined(parts, "mix()")
        return _dataset(mixed(stages, names, weights, seed), settings)

    @staticmethod
    def from_source(
        source: Any,
        element_spec: ElementSpec = None,
        *,
        num_parallel_calls: int | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> "Dataset":
        """The records of a `jf.Source`, or of anything with `__len__` and `__getitem__`, read on the host as needed.

        A stream with `state_dict` and `load_state_dict`, such as Hugging Face's `IterableDataset`, is read in order.
        Pass `element_spec` if their shapes vary, and `num_parallel_calls` if reading is slow and thread-safe.
        `transform` gets each record untouched (a PIL image, a None, nested lists) and returns the element.
        """
        return _dataset(from_source(source, element_spec, worker_count(num_parallel_calls), transform))

    @staticmethod
    def from_generator(
        make_iterator: Callable[[], Iterable[Element]], element_spec: ElementSpec = None
    ) -> "Dataset":
        """The elements of `make_iterator()`, which is called anew for each pass."""
        return _dataset(from_generator(make_iterator, element_spec))

    @staticmethod
    def load(
        directory: PathLike, element_spec: ElementSpec = None, *, storage_options: StorageOptions = None
    ) -> "Dataset":
        """The elements that `save` wrote to a folder or a URL. They are read by byte range, as they are needed.

        Elements of your own classes come back as dicts or named tuples, unless `element_spec` has those classes.
        """
        return _dataset(loaded_as(Folder(locate(directory, storage_options)), element_spec))

    # Compute

    def map(self, map_func: Callable[..., Element], num_parallel_calls: int | None = None) -> "Dataset":
        """Apply a JAX function to each element. It is traced now, and vectorised whatever `num_parallel_calls` is."""
        worker_count(num_parallel_calls)
        return self._then(mapped(self._stage, self._settings, map_func))

    def random_map(self, map_func: Callable[..., Element], seed: Seed | None = None) -> "Dataset":
        """Like `map`, with `map_func(key, ...)` given a fresh key for each element, pass and epoch."""
        return self._then(mapped(self._stage, self._settings, map_func, Draw.of(seed)))

    def host_map(
        self,
        map_func: Callable[..., Element],
        num_parallel_calls: int | None = AUTOTUNE,
        element_spec: ElementSpec = None,
        random: bool = False,
        *,
        seed: Seed | None = None,
        batch_size: int | None = None,
        executor: ExecutorChoice = "threads",
    ) -> "Dataset":
        """Apply plain Python to each element, keeping the order.

        `executor` is "threads", "processes" (for code that holds the GIL) or a `concurrent.futures.Executor`.
        With `batch_size` the function gets up to that many rows at once and returns a result for each, and the
        dataset still has single elements. With `random=True` it first gets a NumPy `Generator`. Without
        `element_spec` it is called once more on the first element, in this process, to learn the spec.

        >>> words = jf.Dataset.from_tensor_slices(["a", "bc", "def"])
        >>> words.host_map(lambda batch: [len(word) for word in batch], batch_size=2).to_arrays().tolist()
        [1, 2, 3]
        """
        how = checked_arguments("host_map", map_func, num_parallel_calls, random, seed, batch_size, executor)
        return self._then(host_mapped(self._stage, map_func, element_spec, *how))

    def host_filter(
        self,
        predicate: Callable[..., Element],
        num_parallel_calls: int | None = AUTOTUNE,
        *,
        random: bool = False,
        seed: Seed | None = None,
        batch_size: int | None = None,
        executor: ExecutorChoice = "threads",
    ) -> "Dataset":
        """Keep the elements for which plain Python returns True. The other arguments are those of `host_map`.

        >>> list(jf.Dataset.from_tensor_slices(["1", "two", "3"]).host_filter(str.isdigit))
        ['1', '3']
        """
        how = checked_arguments(
            "host_filter", predicate, num_parallel_calls, random, seed, batch_size, executor
        )
        return self._then(host_filtered(self._stage, predicate, *how))

    def filter(self, predicate: Callable[..., Element]) -> "Dataset":
        """Keep the elements for which a JAX function returns true."""
        return self._then(filtered(self._stage, self._settings, predicate))

    def flat_map(self, map_func: Callable[..., "Dataset"]) -> "Dataset":
        """Join the datasets that `map_func` builds from each element. If it cannot be traced, it runs on the host."""
        return self._then(flat_mapped(self._stage, self._settings, map_func))

    def interleave(
        self,
        map_func: Callable[..., "Dataset"],
        cycle_length: int,
        block_length: int = 1,
        num_parallel_calls: int | None = None,
    ) -> "Dataset":
        """Like `flat_map`, but with `cycle_length` inner datasets open, which give `block_length` elements in turn.

        `map_func` is plain Python. `num_parallel_calls` of them are read at once, which never changes the order.

        >>> letters = jf.Dataset.from_tensor_slices(["ab", "cde", "f"])
        >>> mixed = letters.interleave(lambda word: jf.Dataset.from_tensor_slices(list(word)), 2)
        >>> "".join(mixed)
        'acbdef'
        """
        workers = worker_count(num_parallel_calls)
        return self._then(interleaved(self._stage, map_func, cycle_length, block_length, workers))

    def take_while(self, predicate: Callable[..., Element]) -> "Dataset":
        """End before the first element for which a JAX function returns false."""
        return self._then(taken_while(self._stage, self._settings, predicate))

    def enumerate(self) -> "Dataset":
        """Elements become `(position, element)`."""
        return self._then(Enumerate(self._stage))

    def ignore_errors(self) -> "Dataset":
        """Skip host records that fail. They are logged, and counted in the iterator's `skipped`."""
        return self._then(ignoring_errors(self._stage))

    # Order

    def shuffle(
        self, buffer_size: int | None = None, seed: Seed | None = None, reshuffle_each_iteration: bool = True
    ) -> "Dataset":
        """A random permutation of each pass. Only a stream uses `buffer_size`, and it must be given one."""
        return self._then(
            shuffled(self._stage, self._settings, buffer_size, seed, bool(reshuffle_each_iteration))
        )

    def block_shuffle(
        self,
        buffer_size: int,
        block_size: int | None = None,
        *,
        lanes: int = 1,
        batch_size: int | None = None,
        seed: Seed | None = None,
        reshuffle_each_iteration: bool = True,
    ) -> "Dataset":
        """A permutation of each pass that keeps reads local: blocks in random order, then each `buffer_size` rows.

        The blocks are the source's own, such as Parquet's row groups, unless `block_size` gives their rows.
        With `lanes` and the global `batch_size`, each batch takes an equal run of rows from lanes that have
        different blocks, so any number of processes that divides `lanes` fetches each block once.

        >>> rows = jf.Dataset.range(8).block_shuffle(4, block_size=4).batch(4)
        >>> sorted(sorted(batch.tolist()) for batch in rows.iterate())
        [[0, 1, 2, 3], [4, 5, 6, 7]]
        """
        sizes = buffer_size, block_size, lanes, batch_size
        return self._then(
            block_shuffled(self._stage, self._settings, *sizes, seed, bool(reshuffle_each_iteration))
        )

    def repeat(self, count: int | None = None) -> "Dataset":
        """`count` passes, or endless ones for None or -1. Each pass draws afresh."""
        return self._then(repeated(self._stage, count))

    def take(self, count: int | Array) -> "Dataset":
        """At most the first `count` elements, or all for -1. `count` may be traced."""
        return self._then(taken(self._stage, count))

    def skip(self, count: int) -> "Dataset":
        """Leave out the first `count` elements, or all for -1."""
        return self._then(skipped(self._stage, count))

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """Every `num_shards`-th element, from `index` on. Later random stages draw afresh in each shard."""
        return self._then(sharded(self._stage, num_shards, index))

    def concatenate(self, dataset: "Dataset") -> "Dataset":
        """This dataset, then the other. Their structure, ranks and dtypes must agree; sizes need not."""
        (first, second), settings = _combined([self, dataset], "concatenate()")
        return _dataset(concatenated(first, second, settings), settings)

    # Choose rows

    def split(
        self,
        fractions: Sequence[float],
        seed: Seed = 0,
        stratify: RowValues | None = None,
        groups: RowValues | None = None,
    ) -> tuple["Dataset", ...]:
        """Random parts that share no row, decided by `seed` alone.

        Each part gets its share of every class in `stratify`, and the rows of one of the `groups` stay in one
        part. Each is an array with a value for every element, or a function of the element, which is run over
        the whole dataset now. With `groups` the parts keep this dataset's order, and their sizes are approximate.

        >>> train, test = jf.Dataset.range(6).split([0.7, 0.3], groups=["a", "a", "b", "b", "c", "c"])
        >>> len(train), len(test)
        (4, 2)
        """
        return tuple(map(self._then, split(self._stage, self._settings, fractions, seed, stratify, groups)))

    def folds(
        self, k: int, *, seed: Seed = 0, stratify: RowValues | None = None, groups: RowValues | None = None
    ) -> list[tuple["Dataset", "Dataset"]]:
        """`k` pairs `(train, test)` for cross-validation. Each row is in one `test`, and in every other `train`.

        Both keep this dataset's order. The other arguments are those of `split`.

        >>> [(len(train), len(test)) for train, test in jf.Dataset.range(10).folds(3)]
        [(6, 4), (7, 3), (7, 3)]
        """
        pairs = folds(self._stage, self._settings, k, seed, stratify, groups)
        return [(self._then(train), self._then(test)) for train, test in pairs]

    def sample(self, weights: RowValues, count: int | None = None, *, seed: Seed | None = None) -> "Dataset":
        """`count` rows drawn with replacement, afresh in each epoch and pass. By default as many as there are.

        A row's chance is in proportion to its weight. `weights` is an array with a number for every element, or
        a function of the element, which is run over the whole dataset now.

        >>> sorted(set(jf.Dataset.range(4).sample([0, 1, 0, 3], 100).to_arrays().tolist()))
        [1, 3]
        """
        return self._then(weighted_sample(self._stage, self._settings, weights, count, seed))

    def __getitem__(self, index: Any) -> Any:
        """The element at an index (of seed 0, epoch 0), or the dataset of a slice, a list of indices or a mask.

        >>> jf.Dataset.range(10, 15)[[3, 0, -1]].to_arrays().tolist()
        [13, 10, 14]
        """
        if isinstance(index, slice):
            return self._then(sliced(self._stage, self._settings, index))
        if is_choice(index):
            return self._then(selected(self._stage, self._settings, index))
        index = index if is_traced(index) else integer(index, "An index into a dataset")
        return elements_at(self._indexed, run_key(0, 0), index)

    # Group

    def batch(self, batch_size: int, drop_remainder: bool = False, pad_remainder: bool = False) -> "Dataset":
        """Stack consecutive elements. The last batch is short, unless it is dropped or padded.

        With `pad_remainder` every batch is a `Masked`, and the padding repeats a real row.
        """
        return self._then(batched(self._stage, batch_size, drop_remainder, pad_remainder))

    def unbatch(self) -> "Dataset":
        """The rows of each element, without those that a `Masked` marks as padding."""
        return self._then(unbatched(self._stage, self._settings))

    def window(
        self, size: int, shift: int | None = None, stride: int = 1, drop_remainder: bool = False
    ) -> "Dataset":
        """Stack `size` elements, `stride` apart, every `shift` elements.

        Each short window at the end has a shape of its own to compile, so most uses want `drop_remainder`.
        """
        return self._then(windows(self._stage, size, shift, stride, drop_remainder))

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Element = None,
        padding_values: Element = None,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """Batch, turning each field of varying length into a `Padded`.

        Its width is the next power of two, unless `padded_shapes` gives one: an int, or one for each field.
        """
        return self._then(padded(self._stage, batch_size, padded_shapes, padding_values, drop_remainder))

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., Element] | None = None,
        bucket_boundaries: Sequence[int] = (),
        bucket_batch_sizes: int | Sequence[int] = (),
        padded_shapes: Element = None,
        padding_values: Element = None,
        *,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """Like `padded_batch`, but batching elements of similar length, padded to their bucket's upper boundary.

        Bucket i holds lengths from boundary i - 1 up to, not including, boundary i. The length is that of the
        longest sequence, or what `element_length_func` (plain Python) returns.
        """
        padding = Padding(self._stage, "bucket_by_sequence_length()", padded_shapes, padding_values)
        buckets = bucket_boundaries, bucket_batch_sizes
        return self._then(bucketed(self._stage, element_length_func, *buckets, padding, drop_remainder))

    def pack(
        self, length: int, *, split: bool = True, overlong: Overlong = "error", buffer_size: int = 4096
    ) -> "Dataset":
        """Put sequences into rows: dicts of `tokens`, `segment_ids` and `positions`, each `length` long.

        In each row, segments count from 1 and positions from 0. Segment 0 is padding. Sequences are joined
        and cut where a row ends or, with `split=False`, kept whole: each `buffer_size` of them are then fitted
        into few rows, longest first. One longer than a row is an `"error"`, or is `"truncate"`d or `"split"`.

        Rows of a `Ragged` or a saved dataset are planned from lengths alone. If nothing before `pack` changes
        between epochs, `len`, indexing and `shuffle()` then work too.

        >>> sequences = jf.Dataset.from_tensor_slices(jf.Ragged.from_list([[1], [2, 2], [3, 3, 3]]))
        >>> sequences.pack(4, split=False).to_arrays()["tokens"].tolist()
        [[3, 3, 3, 1], [2, 2, 0, 0]]
        """
        return self._then(packed(self._stage, length, bool(split), overlong, buffer_size))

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
        return self._then(cached(self._stage, self._settings, filename, freeze_randomness, version))

    def save(
        self,
        directory: PathLike,
        *,
        if_exists: Literal["error", "keep", "replace"] = "error",
        version: str | int | None = None,
        freeze_randomness: bool = False,
        executor: ExecutorChoice = "threads",
        storage_options: StorageOptions = None,
    ) -> "Dataset":
        """Write every element to a folder or a URL as Arrow shards, showing progress, and return them loaded.

        "keep" uses what is there if `cache` would, with the same meaning of `version`, and otherwise raises.
        A killed save carries on from its finished shards. The work is shared by the workers of `executor`, and
        by the processes of `jax.distributed`, all of which must call this.
        """
        folder = Folder(locate(directory, storage_options))
        return self._then(
            saved(self._stage, self._settings, folder, if_exists, version, freeze_randomness, executor)
        )

    def prefetch(self, buffer_size: int = AUTOTUNE) -> "Dataset":
        """Set how many elements are prepared ahead, rounded up to whole chunks. 0 turns that off."""
        depth = integer(buffer_size, "prefetch()'s buffer_size", -1)
        return _dataset(self._stage, dataclasses.replace(self._settings, prefetch=depth))

    def with_options(self, options: Options) -> "Dataset":
        """Change how the whole pipeline runs. Options never change a result."""
        if not isinstance(options, Options):
            raise UsageError(f"with_options() takes a jf.Options, not {shown(options)}.")
        settings = self._settings.updated(options)
        return _dataset(with_eager(self._stage, settings.eager), settings)

    def apply(self, transformation_func: Callable[["Dataset"], _Result]) -> _Result:
        """`transformation_func(self)`, for chaining."""
        return transformation_func(self)

    # Ask

    @property
    def element_spec(self) -> ElementSpec:
        """A pytree of `Spec`, with `None` where a size varies."""
        return self._stage.spec

    def cardinality(self) -> int:
        """The number of elements, `INFINITE` or `UNKNOWN`. After a filter on host data this reads the data once."""
        return self._cardinality

    @functools.cached_property
    def _cardinality(self) -> int:
        return lengths.cardinality(self._stage, self._settings)

    @property
    def _known_length(self) -> int | None:
        """The number of elements, if that is known without reading any."""
        return length if (length := self._stage.extent.sure_length) >= 0 else None

    @property
    def _is_endless(self) -> bool:
        return self._stage.extent.endless

    @property
    def _is_random(self) -> bool:
        return self._stage.randomness.random

    @property
    def _usual_spec(self) -> ElementSpec:
        """The spec of the commonest shape of element, such as a full batch."""
        return usual_spec(self._stage)

    def __len__(self) -> int:
        if self._cardinality < 0:
            raise UsageError(
                f"This dataset's length is {length_text(self._cardinality)}. Use cardinality(), or take()."
            )
        return self._cardinality

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Dataset of {length_text(self._stage.extent.sure_length)} elements: {self.element_spec}>"

    def explain(self) -> str:
        """The stages as they will run, one on each line, with length, kind of access, place and spec.

        A remark marks each stage that makes every process of a distributed run read all the records.
        """
        return explain(self._stage)

    def profile(self, count: int = 1000) -> str:
        """Read up to `count` elements, and give a table of each stage's time and rate, the slowest, and what to try."""
        return profile(self._stage, self._settings, integer(count, "profile()'s count", 1))

    def to_arrays(self, *, seed: Seed | None = None, epoch: int | Array = None) -> Element:
        """All elements, stacked: JAX arrays for device data, and NumPy arrays or `Ragged` for host data."""
        stage = self._compilable if inside_jit() else self._stage
        return to_arrays(stage, self._settings, run_key(*_or_zero(seed, epoch)))

    # Read in Python

    def __iter__(self) -> DatasetIterator:
        iterator = self.iterate()
        if self._is_random and not is_peek(self._stage):
            iterator.after_first = functools.partial(count_bare_read, self._stage.randomness)
        return iterator

    def iterate(
        self, seed: Seed = 0, epoch: int = 0, *, sharding: "Sharding | Mesh | jax.Device | None" = None
    ) -> DatasetIterator:
        """An iterator over one epoch as JAX arrays, with `get_state()` and `set_state(state)`.

        With `sharding`, each batch is placed so, and each of several processes reads only its own rows. A mesh
        splits the rows over its first axis. An axis that the devices do not divide is whole on each of them.
        """
        key = self._python_key(seed, epoch)
        if sharding is None:
            return DatasetIterator(self._stage, self._settings, key, numpy=False)
        return ShardedIterator(self._stage, self._settings, key, sharding)

    def as_numpy_iterator(self, seed: Seed = 0, epoch: int = 0) -> DatasetIterator:
        """Like `iterate`, with NumPy arrays. It is much the faster for tiny elements."""
        return DatasetIterator(self._stage, self._settings, self._python_key(seed, epoch), numpy=True)

    def _python_key(self, seed: Seed, epoch: int) -> Key:
        key = run_key(seed, epoch)
        if inside_jit():
            jit.require_device(self._compilable)
        if inside_jit() or is_traced(key) or (not self._stage.traits.host_reason and is_traced(self._stage)):
            raise UsageError(
                "A Python loop cannot read a traced dataset.\n    use reduce(), scan(), at() or next()"
            )
        return key

    # Read inside jit

    @functools.cached_property
    def _compilable(self) -> Stage:
        return with_eager(self._stage, False) if self._settings.eager else self._stage

    @functools.cached_property
    def _indexed(self) -> Stage:
        return lengths.indexed(self._stage, self._settings)

    def _key(self, seed: Seed | None, epoch: int | Array, reader: str) -> Key:
        if seed is None and epoch is None and self._stage.randomness.random:
            raise ArgumentError(
                f"{reader}() on a dataset with a random stage needs seed= or epoch=, or every call would draw "
                f"the same.\n    write:  {reader}(..., epoch=epoch)"
            )
        return run_key(*_or_zero(seed, epoch))

    def at(self, indices: Array, *, seed: Seed | None = None, epoch: int | Array = None) -> Element:
        """The elements at `indices`, stacked in their shape. Traced indices out of range are clamped."""
        key = self._key(seed, epoch, "at")
        return elements_at(self._indexed, key, indices)

    def init(self, *, seed: Seed | None = None, epoch: int | Array = None) -> Element:
        """The state before the first element, for `next`: a pytree of arrays."""
        jit.require_one_shape(self._compilable, "next")
        return jit.first_state(
            self._compilable, Engine(self._settings.max_rejections), self._key(seed, epoch, "init")
        )

    def next(self, state: Cursor) -> tuple[Cursor, Element, Array]:
        """`(state, element, ok)`. Past the end `ok` is false and `element` is filler."""
        jit.require_one_shape(self._compilable, "next")
        state, element, ok = jit.next_element(self._compilable, Engine(self._settings.max_rejections), state)
        if self._compilable.extent.length_assumes_progress and not is_traced(ok) and not ok:
            jit.check_faults(state, self._settings)
        return state, element, ok

    def reduce(
        self,
        initial: Carry,
        f: Callable[[Carry, Element], Carry],
        *,
        seed: Seed | None = None,
        epoch: int | Array = None,
    ) -> Any:
        """Fold `f(carry, element)` over one pass. A short last batch of known length is allowed.

        >>> int(jf.Dataset.range(5).reduce(0, lambda total, x: total + x))
        10
        """
        if not callable(f):
            raise UsageError(f"reduce() needs a function, not {shown(f)}.\n    write:  reduce(initial, f)")
        return self._fold(
            lambda carry, x: (f(carry, x), None), initial, self._key(seed, epoch, "reduce"), "reduce"
        )[0]

    def scan(
        self, f: Step, initial: Carry, *, seed: Seed | None = None, epoch: int | Array = None
    ) -> tuple[Carry, Element]:
        """`(carry, stacked outputs)` of `f(carry, element)`, like `lax.scan`. The length must be known."""
        if not callable(f):
            raise UsageError(f"scan() needs a function first, not {shown(f)}.\n    write:  scan(f, initial)")
        return self._fold(f, initial, self._key(seed, epoch, "scan"), "scan")

    def _fold(self, step: Step, carry: Carry, key: Key, reader: str) -> tuple[Carry, Element]:
        require_an_end(self._stage, reader)
        if self._stage.traits.host_reason and not (inside_jit() or is_traced((key, carry))):
            return fold_in_python(DatasetIterator(self._stage, self._settings, key, numpy=False), step, carry)
        jit.require_foldable(self._compilable, reader)
        return jit.fold(self._compilable, self._settings, key, step, carry)


def _dataset(stage: Stage, settings: Settings | None = None) -> Dataset:
    dataset = object.__new__(Dataset)
    dataset._stage, dataset._settings = or_empty(stage), settings or Settings()
    return dataset


def _combined(datasets: list[Any], label: str) -> tuple[list[Stage], Settings]:
    """The stages of several datasets, and their settings, the later over the earlier."""
    if not datasets or not all(isinstance(each, Dataset) for each in datasets):
        found = ", ".join(type(each).__name__ for each in datasets) or "nothing"
        raise UsageError(f"{label} takes datasets, but was given {found}.")
    settings = datasets[0]._settings
    for each in datasets[1:]:
        settings = settings.updated(each._settings.given)
    return [
        each._stage if each._settings.eager == settings.eager else with_eager(each._stage, settings.eager)
        for each in datasets
    ], settings


def _or_zero(*values: Array) -> list[Array]:
    return [0 if value is None else value for value in values]
