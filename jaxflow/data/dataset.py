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

    Examples:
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
        """A dataset of the integers in `range(stop)` or `range(start, stop, step)`. They take no memory."""
        return _dataset(range_of(*bounds))

    @staticmethod
    def from_tensor_slices(tensors: Element, *more: Element, lazy: bool = False) -> "Dataset":
        """Make a dataset with an element for each row of an array, or of a tuple or dict of arrays.

        Numbers are copied to the device. If any column is text, a memory map or a `Ragged`, all the columns
        stay on the host.

        For arrays too large to copy, give `lazy=True`, and rows are read as they are needed. That works for
        HDF5, Zarr, NumPy, and anything else with a `shape`, a `dtype` and slices.
        """
        return _dataset(slices_of((tensors, *more) if more else tensors, lazy))

    @staticmethod
    def from_tensors(tensors: Element) -> "Dataset":
        """A dataset whose one element is `tensors`."""
        return _dataset(constant_of(tensors))

    @staticmethod
    def zip(*datasets: Any) -> "Dataset":
        """Pair up the elements of several datasets, until the shortest ends.

        Pass the datasets as arguments to get tuples, or pass one tuple or dict of them to get that structure.
        """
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
        """Take each element from one of `datasets`, chosen at random by `weights`. For exact shares, use `mix`.

        If an input can run out, `stop_on_empty_dataset` must say whether to stop there or go on with the
        others.
        """
        stages, settings = _combined(list(datasets), "sample_from_datasets()")
        return _dataset(sampled(stages, weights, seed, stop_on_empty_dataset), settings)

    @staticmethod
    def mix(
        datasets: Sequence["Dataset"] | Mapping[str, "Dataset"], weights: Weights, *, seed: Seed | None = None
    ) -> "Dataset":
        """Blend a list or dict of finite datasets in fixed proportions, without end.

        Each dataset is read in its own order, and starts again when it ends, as with `repeat()`. `weights` is a
        list or dict that matches `datasets`, and gives each one's share of the elements. The shares are exact:
        after every 1,024 rows, each dataset's count is within a few rows of its share.

        To change the proportions during a run, give `{first_row: weights, ...}`. `skip` and resuming are as
        quick at any position as at the start.

        Examples:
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
        """Make a dataset from an object that holds records. They are read on the host, as they are needed.

        Args:
            source: Anything with `__len__` and `__getitem__`, such as a list or a PyTorch, Grain or Hugging
                Face dataset, or a `jf.Source`. It may also be a stream with `state_dict` and `load_state_dict`,
                such as Hugging Face's `IterableDataset`, which is read in order.
            element_spec: The shapes and dtypes of an element, by default those of the first. Give it if shapes
                vary.
            num_parallel_calls: How many threads read at once. Give it if reading is slow and thread-safe.
            transform: A function that turns a record into an element. It gets the record untouched, so that may
                be a PIL image, a None or nested lists.
        """
        return _dataset(from_source(source, element_spec, worker_count(num_parallel_calls), transform))

    @staticmethod
    def from_generator(
        make_iterator: Callable[[], Iterable[Element]], element_spec: ElementSpec = None
    ) -> "Dataset":
        """Make a dataset of what `make_iterator()` yields. The function is called again for each pass.

        The dataset has no length or random access, and resuming reads the iterator again from its start.
        """
        return _dataset(from_generator(make_iterator, element_spec))

    @staticmethod
    def load(
        directory: PathLike, element_spec: ElementSpec = None, *, storage_options: StorageOptions = None
    ) -> "Dataset":
        """Open a dataset that `save` wrote to a folder or a URL. Rows are read as they are needed.

        Elements of your own classes come back as dicts or named tuples, unless `element_spec` has those
        classes.
        """
        return _dataset(loaded_as(Folder(locate(directory, storage_options)), element_spec))

    # Compute

    def map(self, map_func: Callable[..., Element], num_parallel_calls: int | None = None) -> "Dataset":
        """Apply a JAX function to each element. For plain Python, use `host_map`.

        Write the function for one element; a tuple is unpacked into its arguments. It is traced now and
        compiled under `vmap`, so `num_parallel_calls`, which tf.data has, makes no difference.
        """
        worker_count(num_parallel_calls)
        return self._then(mapped(self._stage, self._settings, map_func))

    def random_map(self, map_func: Callable[..., Element], seed: Seed | None = None) -> "Dataset":
        """Like `map`, for random augmentation: `map_func(key, ...)` gets a PRNG key before the element.

        The key is different for each element, pass and epoch, and the same whenever a run is repeated.
        """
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
        """Apply plain Python, such as a decoder or a tokeniser, to each element. The order is kept.

        Args:
            map_func: The function. It gets NumPy arrays and text, and a tuple is unpacked into its arguments.
            num_parallel_calls: How many calls run at once. By default jaxflow chooses.
            element_spec: The shapes and dtypes of a result. Without it, the function is called once more on the
                first element, in this process, to learn them.
            random: Whether the function gets a seeded NumPy `Generator` before the element.
            seed: This stage's own seed, which is combined with the run's.
            batch_size: Call the function on up to this many rows at once. It must return a result for each row,
                and the dataset still yields single elements.
            executor: Where the calls run: "threads", "processes" (for code that holds the GIL), or any
                `concurrent.futures.Executor`.

        Examples:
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

        Examples:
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
        """Turn each element into a dataset with `map_func`, and join those datasets end to end.

        A function that JAX cannot trace, such as one that opens a file, runs on the host.
        """
        return self._then(flat_mapped(self._stage, self._settings, map_func))

    def interleave(
        self,
        map_func: Callable[..., "Dataset"],
        cycle_length: int,
        block_length: int = 1,
        num_parallel_calls: int | None = None,
    ) -> "Dataset":
        """Like `flat_map`, but read several of the inner datasets in turn, as when mixing the lines of many files.

        `map_func` is plain Python. `cycle_length` of its datasets are open at a time, and each gives
        `block_length` elements at its turn. `num_parallel_calls` of them are read at once, which never changes
        the order.

        Examples:
            >>> letters = jf.Dataset.from_tensor_slices(["ab", "cde", "f"])
            >>> mixed = letters.interleave(lambda word: jf.Dataset.from_tensor_slices(list(word)), 2)
            >>> "".join(mixed)
            'acbdef'
        """
        workers = worker_count(num_parallel_calls)
        return self._then(interleaved(self._stage, map_func, cycle_length, block_length, workers))

    def take_while(self, predicate: Callable[..., Element]) -> "Dataset":
        """Keep elements until a JAX function first returns false, and end there."""
        return self._then(taken_while(self._stage, self._settings, predicate))

    def enumerate(self) -> "Dataset":
        """Number the elements from 0: each becomes `(position, element)`."""
        return self._then(Enumerate(self._stage))

    def ignore_errors(self) -> "Dataset":
        """Skip the records that fail to be read or processed on the host, such as damaged images.

        They are logged, and counted in the iterator's `skipped`.
        """
        return self._then(ignoring_errors(self._stage))

    # Order

    def shuffle(
        self, buffer_size: int | None = None, seed: Seed | None = None, reshuffle_each_iteration: bool = True
    ) -> "Dataset":
        """Put the elements in a random order, which is new in each epoch and in each pass of `repeat`.

        Data with random access is shuffled whole, and needs no `buffer_size`. A stream, such as a generator, is
        shuffled through a buffer of `buffer_size` elements, and must be given that size. With
        `reshuffle_each_iteration=False` the order is always the same, and depends on `seed` alone.
        """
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
        """Shuffle data that is stored in blocks, such as Parquet's row groups, so that each block is read once.

        The blocks are put in random order, and then the rows are shuffled within each run of `buffer_size`
        rows. Every row comes once in each pass.

        Args:
            buffer_size: How many rows are shuffled together. Choose enough for many blocks.
            block_size: The number of rows in a block. By default the blocks are the source's own.
            lanes: For several processes: deal the blocks into this many groups, each of which fills an equal
                part of every batch. If the number of processes divides it, each block is fetched only once.
            batch_size: The size of the global batch that follows. `lanes` needs it.
            seed: This stage's own seed, which is combined with the run's.
            reshuffle_each_iteration: With False the order is always the same, and depends on `seed` alone.

        Examples:
            >>> rows = jf.Dataset.range(8).block_shuffle(4, block_size=4).batch(4)
            >>> sorted(sorted(batch.tolist()) for batch in rows.iterate())
            [[0, 1, 2, 3], [4, 5, 6, 7]]
        """
        sizes = buffer_size, block_size, lanes, batch_size
        return self._then(
            block_shuffled(self._stage, self._settings, *sizes, seed, bool(reshuffle_each_iteration))
        )

    def repeat(self, count: int | None = None) -> "Dataset":
        """Go through the dataset `count` times, or for ever with None or -1. Random stages draw anew each time."""
        return self._then(repeated(self._stage, count))

    def take(self, count: int | Array) -> "Dataset":
        """Keep at most the first `count` elements, or all for -1. `count` may be traced."""
        return self._then(taken(self._stage, count))

    def skip(self, count: int) -> "Dataset":
        """Leave out the first `count` elements, or all for -1."""
        return self._then(skipped(self._stage, count))

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """Keep every `num_shards`-th element, starting at `index`. Later random stages differ from shard to shard.

        Do not use it to divide training among processes: `fit` and `iterate(sharding=)` do that themselves.
        """
        return self._then(sharded(self._stage, num_shards, index))

    def concatenate(self, dataset: "Dataset") -> "Dataset":
        """Follow this dataset with another. Their structure, ranks and dtypes must agree; sizes need not."""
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
        """Divide the rows at random into datasets that share none, such as for training and validation.

        Args:
            fractions: Each part's share of the rows.
            seed: Decides which rows go where. The run's seed and the epoch have no effect on that.
            stratify: The class of each row, so that every part gets its share of every class. Give an array
                with a value for each element, or a function of the element, which is run over the whole dataset
                now.
            groups: The group of each row, such as its patient, given in the same way. A group's rows all go to
                one part. The parts then keep this dataset's order, and their sizes are approximate.

        Examples:
            >>> train, test = jf.Dataset.range(6).split([0.7, 0.3], groups=["a", "a", "b", "b", "c", "c"])
            >>> len(train), len(test)
            (4, 2)
        """
        return tuple(map(self._then, split(self._stage, self._settings, fractions, seed, stratify, groups)))

    def folds(
        self, k: int, *, seed: Seed = 0, stratify: RowValues | None = None, groups: RowValues | None = None
    ) -> list[tuple["Dataset", "Dataset"]]:
        """Make `k` pairs `(train, test)` for cross-validation.

        Each row is in the `test` of one pair and in the `train` of all the others. Both keep this dataset's
        order. The other arguments are those of `split`.

        Examples:
            >>> [(len(train), len(test)) for train, test in jf.Dataset.range(10).folds(3)]
            [(6, 4), (7, 3), (7, 3)]
        """
        pairs = folds(self._stage, self._settings, k, seed, stratify, groups)
        return [(self._then(train), self._then(test)) for train, test in pairs]

    def sample(self, weights: RowValues, count: int | None = None, *, seed: Seed | None = None) -> "Dataset":
        """Draw rows at random with replacement, such as to balance classes. Each epoch and pass draws anew.

        A row's chance is in proportion to its weight. `weights` is an array with a number for every element, or
        a function of the element, which is run over the whole dataset now. `count` is the number of rows to
        draw, by default the dataset's length.

        Examples:
            >>> sorted(set(jf.Dataset.range(4).sample([0, 1, 0, 3], 100).to_arrays().tolist()))
            [1, 3]
        """
        return self._then(weighted_sample(self._stage, self._settings, weights, count, seed))

    def __getitem__(self, index: Any) -> Any:
        """`ds[i]` is one element. With a slice, a list of indices or a mask, the result is a dataset of those rows.

        For a single element, random stages use seed 0 and epoch 0.

        Examples:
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
        """Stack every `batch_size` elements into a batch.

        The last batch may be shorter. `drop_remainder` drops such a batch. `pad_remainder` fills it with copies
        of a real row, and makes every batch a `jf.Masked`, whose mask tells the real rows from the padding.
        """
        return self._then(batched(self._stage, batch_size, drop_remainder, pad_remainder))

    def unbatch(self) -> "Dataset":
        """Undo `batch`: each row of each element becomes an element. The padding of a `Masked` is left out."""
        return self._then(unbatched(self._stage, self._settings))

    def window(
        self, size: int, shift: int | None = None, stride: int = 1, drop_remainder: bool = False
    ) -> "Dataset":
        """Make sliding windows, each of `size` elements stacked.

        A window starts every `shift` elements (by default `size`), and takes every `stride`-th element from there.
        Each short window at the end has another shape, and so costs a compilation: most uses want
        `drop_remainder=True`.
        """
        return self._then(windows(self._stage, size, shift, stride, drop_remainder))

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Element = None,
        padding_values: Element = None,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """Batch sequences of different lengths by padding them. Each such field becomes a `jf.Padded`.

        The width is the batch's longest length, rounded up to a power of two and at least 8, so that few shapes
        are compiled. To fix the width, give `padded_shapes`: an int, or one for each field.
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
        """Like `padded_batch`, but put sequences of similar length together, so that less padding is needed.

        Bucket i holds lengths from boundary i - 1 up to, not including, boundary i, and is padded to that
        boundary. An element's length is that of its longest sequence, or what `element_length_func` (plain
        Python) returns.
        """
        padding = Padding(self._stage, "bucket_by_sequence_length()", padded_shapes, padding_values)
        buckets = bucket_boundaries, bucket_batch_sizes
        return self._then(bucketed(self._stage, element_length_func, *buckets, padding, drop_remainder))

    def pack(
        self, length: int, *, split: bool = True, overlong: Overlong = "error", buffer_size: int = 4096
    ) -> "Dataset":
        """Fill rows of `length` tokens with several sequences each, so that a language model sees little padding.

        A row is a dict of `tokens`, `segment_ids` and `positions`. `segment_ids` numbers the row's sequences
        from 1, and is 0 for padding. `positions` counts from 0 within each of them.

        The packed dataset has `len`, indexing and a whole `shuffle()` if the sequences come from a `Ragged` or
        a saved dataset, and nothing before `pack` changes between epochs.

        Args:
            length: The number of tokens in a row.
            split: With True, sequences are laid end to end and cut where a row ends. With False they stay
                whole, and are fitted into as few rows as the best-fit rule finds, longest first.
            overlong: With `split=False`, what to do with a sequence longer than a row: "error", "truncate" or
                "split".
            buffer_size: With `split=False`, how many sequences are fitted at a time.

        Examples:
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
        """Compute every element now and keep the results, so that later epochs skip the work.

        Args:
            filename: Keep them in this file, and not on the device, which holds only numbers. Later runs reuse
                the file until the pipeline, your code that it calls or its input files change.
            freeze_randomness: Allow random stages, and keep what they give at seed 0, epoch 0.
            version: Your own label for that code. The code is then not inspected: give another label when you
                change it.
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
        """Compute every element, write them to a folder or a URL as Arrow shards, and return the saved dataset.

        It shows its progress. If it is killed, the same call carries on from the shards that were finished.
        Under `jax.distributed`, all processes must call it, and they share the work.

        Args:
            directory: The folder or URL.
            if_exists: What to do if a dataset is already there. "error" raises, and "replace" writes a new one.
                "keep" loads it if the same pipeline made it, as `cache` would judge, and otherwise raises.
            version: Your own label for the pipeline's functions, as in `cache`.
            freeze_randomness: Allow random stages, and save what they give at seed 0, epoch 0.
            executor: The workers that share the writing: "threads", "processes" or a
                `concurrent.futures.Executor`.
            storage_options: For fsspec, if `directory` is a URL.
        """
        folder = Folder(locate(directory, storage_options))
        return self._then(
            saved(self._stage, self._settings, folder, if_exists, version, freeze_randomness, executor)
        )

    def prefetch(self, buffer_size: int = AUTOTUNE) -> "Dataset":
        """Set how many elements are prepared ahead, rounded up to whole chunks. 0 turns reading ahead off.

        Datasets read ahead by default, so you seldom need this.
        """
        depth = integer(buffer_size, "prefetch()'s buffer_size", -1)
        return _dataset(self._stage, dataclasses.replace(self._settings, prefetch=depth))

    def with_options(self, options: Options) -> "Dataset":
        """Change how the whole pipeline runs. Options never change a result."""
        if not isinstance(options, Options):
            raise UsageError(f"with_options() takes a jf.Options, not {shown(options)}.")
        settings = self._settings.updated(options)
        return _dataset(with_eager(self._stage, settings.eager), settings)

    def apply(self, transformation_func: Callable[["Dataset"], _Result]) -> _Result:
        """Return `transformation_func(self)`, so that a function of your own fits into a chain of methods."""
        return transformation_func(self)

    # Ask

    @property
    def element_spec(self) -> ElementSpec:
        """The shapes and dtypes of an element, as a pytree of `jf.Spec` with `None` where a size varies."""
        return self._stage.spec

    def cardinality(self) -> int:
        """The number of elements, or `jf.INFINITE` or `jf.UNKNOWN`.

        After a filter on host data, this reads the data once to count it.
        """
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
        """Describe the pipeline as text, with a line for each stage.

        A line gives the stage's length, whether it has random access, where it runs, and its spec. A remark
        marks each stage that makes every process of a distributed run read all the records.
        """
        return explain(self._stage)

    def profile(self, count: int = 1000) -> str:
        """Find the slow stage: read up to `count` elements, and return a table of each stage's time and rate.

        The text ends with the slowest stage and what to try.
        """
        return profile(self._stage, self._settings, integer(count, "profile()'s count", 1))

    def to_arrays(self, *, seed: Seed | None = None, epoch: int | Array = None) -> Element:
        """Stack all the elements: into JAX arrays for device data, and NumPy arrays or a `Ragged` for host data."""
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
        """Return an iterator over one epoch, which yields JAX arrays. `seed` and `epoch` decide the random stages.

        To resume later, save the iterator's `get_state()`, and give it to `set_state` of a new one.

        With `sharding`, each batch comes already placed on those devices, and each of several processes reads
        only its own rows. A mesh splits the rows over its first axis. An axis that the devices do not divide
        evenly is not split.
        """
        key = self._python_key(seed, epoch)
        if sharding is None:
            return DatasetIterator(self._stage, self._settings, key, numpy=False)
        return ShardedIterator(self._stage, self._settings, key, sharding)

    def as_numpy_iterator(self, seed: Seed = 0, epoch: int = 0) -> DatasetIterator:
        """Like `iterate`, but yield NumPy arrays. For tiny elements this is much faster."""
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
        """Return the elements at `indices`, stacked along leading axes of that shape. It also works inside jit.

        A traced index that is out of range is clamped.
        """
        key = self._key(seed, epoch, "at")
        return elements_at(self._indexed, key, indices)

    def init(self, *, seed: Seed | None = None, epoch: int | Array = None) -> Element:
        """Start reading with `next`: return the state before the first element, which is a pytree of arrays."""
        jit.require_one_shape(self._compilable, "next")
        return jit.first_state(
            self._compilable, Engine(self._settings.max_rejections), self._key(seed, epoch, "init")
        )

    def next(self, state: Cursor) -> tuple[Cursor, Element, Array]:
        """Read one element as a pure function, for use inside jit. Get the first state from `init`.

        It returns `(state, element, ok)`. Past the end, `ok` is false and `element` means nothing.
        """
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
        """Run `carry = f(carry, element)` over one pass, starting from `initial`, and return the last carry.

        It also works inside jit. The last batch may be short, if the dataset's length is known.

        Examples:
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
        """Like `lax.scan` over the elements: `f(carry, element)` returns the next carry and an output.

        The result is `(carry, stacked outputs)`. The dataset's length must be known.
        """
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
