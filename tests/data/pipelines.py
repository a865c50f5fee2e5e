"""The contract table: each pipeline beside the same thing on a Python list."""

import atexit
import functools
import gzip
import io
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf
from jaxflow import Dataset

X = np.arange(30, dtype=np.float32).reshape(10, 3)
Y = np.arange(10) % 3
TEN = list(range(10))
NOISE = 10_000


class Row(NamedTuple):
    """`build(source)` makes the pipeline, where `source(n)` is some dataset of 0 to n - 1."""

    build: object
    expected: list
    cardinality: int | None = None  # None means len(expected).
    ordered: bool = True  # If not, `expected` holds the right elements in some order.
    keyed: bool = False  # If so, `expected` leaves out what `noise` adds.


def plain(tree):
    """An element as lists and numbers, to compare with ==."""
    if isinstance(tree, jf.Masked | jf.Padded):
        return plain(tuple(vars(tree).values()))
    if isinstance(tree, tuple):
        return tuple(map(plain, tree))
    if isinstance(tree, dict):
        return {name: plain(value) for name, value in tree.items()}
    return np.asarray(tree).tolist()


def listed(dataset, **run):
    return [plain(element) for element in dataset.as_numpy_iterator(**run)]


def batches(items, size, drop=False):
    return windows(items, size, size, 1, drop)


def windows(items, size, shift, stride, drop=False):
    found = [items[start::stride][:size] for start in range(0, len(items), shift)]
    return [window for window in found if len(window) == size or not drop]


def stream(dataset):
    """The same elements, with no random access and no known length."""
    return dataset.take_while(lambda *element: True)


def noise(key, x):
    """`x`, with digits of the key above its own, so that a reader that has a wrong key gives other elements."""
    high, low = jax.random.key_data(key)
    return x + NOISE * ((high ^ low) % 997).astype(jnp.int32)


def without_noise(elements):
    return jax.tree.map(lambda x: x % NOISE, elements)


def on_host(size):
    return Dataset.from_source(np.arange(size, dtype=np.int32))


def keras_batches(s):
    def slices(order):
        whole = Dataset.from_tensor_slices(order[:8].reshape(2, 4))
        return whole.concatenate(Dataset.from_tensors(order[8:]))

    indices = s(1).repeat(2).map(lambda _: jnp.arange(10)[::-1]).flat_map(slices)
    return Dataset.zip(indices, Dataset.from_tensors((X, Y)).repeat()).map(lambda i, data: data[1][i])


U = jf.UNKNOWN
ODD = [1, 3, 5, 7, 9]
TRIANGLE = [j for i in range(5) for j in range(i)]
MIXING = {0: {"a": 1, "b": 1}, 4: {"a": 0, "b": 1}}
TABLE = {
    "range": Row(lambda s: Dataset.range(9, 0, -4).prefetch(2), [9, 5, 1]),
    "slices": Row(
        lambda s: Dataset.from_tensor_slices({"x": X, "y": Y})[:2],
        [{"x": [0, 1, 2], "y": 0}, {"x": [3, 4, 5], "y": 1}],
    ),
    "tensors": Row(lambda s: Dataset.from_tensors((X[0], 4)), [([0, 1, 2], 4)]),
    "empty": Row(lambda s: s(0).map(lambda x: x + 1).shuffle().batch(2).repeat(), []),
    "map": Row(lambda s: s(10).map(lambda x: (x, [x, 1]), num_parallel_calls=-1), [(x, [x, 1]) for x in TEN]),
    "random_map": Row(lambda s: s(10).random_map(noise), TEN, keyed=True),
    "filter": Row(lambda s: s(10).filter(lambda x: x % 2 == 1), ODD),
    "filter none": Row(lambda s: s(10).filter(lambda x: x < 0), []),
    "filter shuffled": Row(lambda s: s(10).shuffle().filter(lambda x: x % 2 == 1), ODD, ordered=False),
    "filter then shuffle": Row(lambda s: s(10).filter(lambda x: x % 2 == 1).shuffle(), ODD, ordered=False),
    "filter random": Row(
        lambda s: s(10).random_map(noise).filter(lambda x: x % 2 == 1).batch(2, True),
        batches(ODD, 2, True),
        U,
        keyed=True,
    ),
    "filter endless": Row(
        lambda s: s(10).repeat().filter(lambda x: x % 2 == 1).batch(3).take(4), batches(ODD * 3, 3)[:4], U
    ),
    "filter twice": Row(
        lambda s: stream(s(10)).filter(lambda x: x % 2 == 1).filter(lambda x: x != 5), [1, 3, 7, 9], U
    ),
    "filter batches": Row(lambda s: s(10).batch(4).filter(lambda b: b[0] > 0), batches(TEN, 4)[1:]),
    "take_while": Row(lambda s: s(10).repeat().take_while(lambda x: x < 4), [0, 1, 2, 3], U),
    "enumerate": Row(lambda s: s(10).skip(7).enumerate(), [(0, 7), (1, 8), (2, 9)]),
    "enumerate stream": Row(lambda s: stream(s(5)).enumerate().skip(2), [(2, 2), (3, 3), (4, 4)], U),
    "flat_map": Row(
        lambda s: s(4).flat_map(lambda x: Dataset.from_tensor_slices([x, 10 * x])),
        [0, 0, 1, 10, 2, 20, 3, 30],
    ),
    "flat_map take": Row(lambda s: s(5).flat_map(lambda n: Dataset.range(6).take(n)), TRIANGLE),
    "flat_map filter": Row(
        lambda s: s(5).flat_map(lambda n: Dataset.range(6).filter(lambda i: i < n))[::-1], TRIANGLE[::-1]
    ),
    "flat_map stream": Row(
        lambda s: stream(s(4)).flat_map(lambda n: Dataset.from_tensors(n).repeat().take(n)),
        [1, 2, 2, 3, 3, 3],
        U,
    ),
    "flat_map random": Row(
        lambda s: s(2).flat_map(lambda n: Dataset.range(3).shuffle().map(lambda i: 3 * n + i)),
        TEN[:6],
        ordered=False,
    ),
    "keras batches": Row(keras_batches, batches(Y[::-1].tolist(), 4) * 2),
    "shuffle": Row(lambda s: s(10).shuffle(), TEN, ordered=False),
    "shuffle passes": Row(
        lambda s: s(5).repeat().map(lambda x: -x).shuffle(2).take(10), [0, -1, -2, -3, -4] * 2, ordered=False
    ),
    "shuffle buffer": Row(lambda s: stream(s(10)).shuffle(4), TEN, U, ordered=False),
    "shuffle batches": Row(lambda s: s(10).batch(4).shuffle(), batches(TEN, 4), ordered=False),
    "block_shuffle": Row(lambda s: s(10).block_shuffle(4, 3), TEN, ordered=False),
    "block_shuffle lanes": Row(
        lambda s: s(10).repeat(2).block_shuffle(6, 3, lanes=2, batch_size=4), TEN * 2, ordered=False
    ),
    "repeat": Row(lambda s: s(3).repeat(2).repeat(2), [0, 1, 2] * 4),
    "repeat stream": Row(lambda s: stream(s(3)).repeat(3), [0, 1, 2] * 3, U),
    "repeat nothing": Row(lambda s: s(3).take_while(lambda x: x < 0).repeat(), [], U),
    "repeat far": Row(lambda s: s(7).repeat().skip(10**11).take(3), [(10**11 + i) % 7 for i in range(3)]),
    "take": Row(lambda s: s(10).take(-1).take(20).take(3), [0, 1, 2]),
    "skip": Row(lambda s: s(10).skip(7), [7, 8, 9]),
    "shard": Row(lambda s: s(10).shard(num_shards=3, index=1), [1, 4, 7]),
    "shard stream": Row(lambda s: stream(s(10)).shard(3, 1).take(5), [1, 4, 7], U),
    "slice": Row(lambda s: s(10)[-2:1:-3], [8, 5, 2]),
    "concatenate": Row(lambda s: s(2).concatenate(s(0)).concatenate(s(3)), [0, 1, 0, 1, 2]),
    "concatenate stream": Row(lambda s: stream(s(2)).concatenate(s(3)), [0, 1, 0, 1, 2], U),
    "concatenate shapes": Row(
        lambda s: s(4).batch(2).concatenate(s(3).batch(3)), [[0, 1], [2, 3], [0, 1, 2]]
    ),
    "sample": Row(
        lambda s: Dataset.sample_from_datasets([s(3), s(10).skip(3)], [1, 3], stop_on_empty_dataset=False),
        TEN,
        ordered=False,
    ),
    "mix": Row(
        lambda s: Dataset.mix({"a": s(2), "b": s(10).skip(2).shuffle()}, MIXING).take(10), TEN, ordered=False
    ),
    "mix far": Row(
        lambda s: Dataset.mix([s(3), s(1)], {0: [1, 1], 2**40: [1, 0]}).batch(2).skip(2**39 + 1).take(2),
        [[(2**39 + i) % 3 for i in pair] for pair in [(2, 3), (4, 5)]],
    ),
    "mix stream": Row(
        lambda s: Dataset.mix({"a": stream(s(2)), "b": s(10).skip(2)}, MIXING).take(10), TEN, ordered=False
    ),
    "split": Row(
        lambda s: Dataset.concatenate(*s(10).split([0.7, 0.3], stratify=lambda x: x % 2)), TEN, ordered=False
    ),
    "split groups": Row(
        lambda s: Dataset.concatenate(*s(10).split([0.6, 0.4], groups=lambda x: x // 2)), TEN, ordered=False
    ),
    "indices": Row(lambda s: s(10)[[7, 2, 2, -1]].batch(3), [[7, 2, 2], [9]]),
    "mask": Row(lambda s: s(10).batch(4)[np.array([True, False, True])], [TEN[:4], TEN[8:]]),
    "folds": Row(
        lambda s: Dataset.concatenate(*s(10).folds(3, stratify=Y, groups=list("aabbccddee"))[1]),
        TEN,
        ordered=False,
    ),
    "weighted sample": Row(
        lambda s: s(10).sample(lambda x: x % 2, 3).repeat(2).map(lambda x: x % 2 + NOISE * x),
        [1] * 6,
        keyed=True,
    ),
    "zip": Row(
        lambda s: Dataset.zip({"a": s(3), "b": s(2).repeat()}), [{"a": i, "b": i % 2} for i in range(3)]
    ),
    "zip batches": Row(
        lambda s: Dataset.zip(s(5).batch(2), s(5).batch(2)).map(lambda a, b: a + b), [[0, 2], [4, 6], [8]]
    ),
    "zip stream": Row(lambda s: Dataset.zip(s(10), stream(s(2))), [(0, 0), (1, 1)], U),
    "batch": Row(
        lambda s: s(10).batch(4).map(lambda b: b + len(b)), [[4, 5, 6, 7], [8, 9, 10, 11], [10, 11]]
    ),
    "batch summed": Row(lambda s: s(10).batch(4).map(jnp.sum).batch(3), [[6, 22, 17]]),
    "batch padded": Row(
        lambda s: s(5).batch(3, pad_remainder=True).map(lambda b: -b),
        [([0, -1, -2], [True] * 3), ([-3, -4, -4], [True, True, False])],
    ),
    "batch stream": Row(lambda s: stream(s(10)).batch(4), batches(TEN, 4), U),
    "batch batches": Row(lambda s: s(10).batch(2).batch(2, True), batches(batches(TEN, 2), 2, True)),
    "unbatch": Row(lambda s: s(10).batch(4).map(lambda b: b[::-1]).unbatch(), [3, 2, 1, 0, 7, 6, 5, 4, 9, 8]),
    "unbatch stream": Row(
        lambda s: stream(s(5)).batch(3).map(lambda b: b[::-1]).unbatch(), [2, 1, 0, 4, 3], U
    ),
    "unbatch padded": Row(
        lambda s: s(5).batch(3, pad_remainder=True).map(lambda b: b + 1).unbatch(), [1, 2, 3, 4, 5]
    ),
    "window": Row(lambda s: s(7).window(3, 2, 2), windows(TEN[:7], 3, 2, 2)),
    "window computed": Row(
        lambda s: s(6).map(lambda x: x + 1).window(3, 1, drop_remainder=True),
        windows(TEN[1:7], 3, 1, 1, True),
    ),
    "window stream": Row(lambda s: stream(s(10)).window(2, 4), windows(TEN, 2, 4, 1), U),
    "cache": Row(lambda s: stream(s(10)).batch(4).cache().apply(lambda d: d[::-1]), batches(TEN, 4)[::-1]),
}


def counted(size):
    return Dataset.from_generator(lambda: range(size))


def sequences(size, longest=7):
    return Dataset.from_tensor_slices(jf.Ragged.from_list([[n] * (n % longest) for n in range(size)]))


def unless_sevenfold(x):
    if x % 7 == 3:
        raise ValueError("a bad record")
    return x


class InBlocks(jf.Source):
    """The numbers from 0, stored in blocks of these sizes. It notes what is read."""

    spec = jf.Spec((), "int32")

    def __init__(self, *blocks):
        self.blocks, self.reads = blocks, []

    def __len__(self):
        return sum(self.blocks)

    def read(self, indices):
        self.reads.append(indices)
        return indices.astype(np.int32)


def in_blocks(*blocks):
    return Dataset.from_source(InBlocks(*blocks))


def words(n):
    return Dataset.from_tensor_slices(["é" * int(n), "x"])


class Tape:
    """A stream of 0 to `size - 1`, turned round by its epoch, that can save its place."""

    def __init__(self, size, read=lambda x: x):
        self.size, self.read, self.epoch, self.at = size, read, 0, 0

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            yield self.read((self.at - 1 + self.epoch) % self.size)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def minibatches(size, **arguments):
    data = sequences(size).shuffle().map(lambda x: {"x": x})
    return jf.MinibatchSource(data, max_sweeps=2).as_dataset(40, **arguments)


def ends(batch):
    """A short stand-in for a padded batch."""
    return np.int64([batch.data.sum(), batch.data.shape[1], batch.length.sum()])


@functools.cache
def _shard_folder():
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    for shard, pack in enumerate([bytes, gzip.compress, bytes]):
        numbers = range(4 * shard, 4 * shard + 4)
        lines = "".join(f'{{"n": {n}, "ids": {[n] * (n % 3)}}}\n' for n in numbers)
        Path(folder.name, f"{shard}.jsonl").write_bytes(pack(lines.encode()))
        with tarfile.open(Path(folder.name, f"{shard}.tar"), "w") as tar:
            for n in numbers:
                member = tarfile.TarInfo(f"{n}.bin")
                member.size = n
                tar.addfile(member, io.BytesIO(bytes(n)))
    return Path(folder.name)


def shards(suffix):
    return _shard_folder() / f"*.{suffix}"


def saved_sequences():
    return (
        sequences(20).host_filter(lambda row: len(row) != 2).save(_shard_folder() / "saved", if_exists="keep")
    )


# Pipelines whose stages keep host elements or read ahead. The long ones run past the blocks that they read.
HOST_STREAMS = {
    "jsonl": lambda: jf.io.read_jsonl(shards("jsonl")).map(lambda row: row["n"]).repeat(2).batch(5),
    "jsonl indexed": lambda: jf.io.read_jsonl(shards("jsonl")).block_shuffle(6),
    "text lines": lambda: Dataset.zip(jf.io.read_text_lines(shards("jsonl")), counted(9)).shuffle(4),
    "webdataset": lambda: jf.io.read_webdataset(shards("tar")).shard(2, 1),
    "webdataset indexed": lambda: jf.io.read_webdataset(shards("tar")).shuffle(),
    "saved": lambda: saved_sequences().block_shuffle(6).padded_batch(5),
    "saved packed": lambda: saved_sequences().pack(5).shuffle(),
    "generator": lambda: counted(9).random_map(noise).batch(2),
    "generator shuffled": lambda: counted(12).shuffle(4).repeat(2).window(3, 2),
    "generator mixed": lambda: Dataset.sample_from_datasets(
        [counted(5).repeat(), counted(3).map(lambda x: -x).repeat()], seed=2
    ).take(12),
    "host_map": lambda: stream(on_host(9)).host_map(lambda rng, x: x + 10 * rng.integers(99), random=True),
    "stream source": lambda: Dataset.from_source(Tape(7)).repeat(2).shuffle(3),
    "stream source mixed": lambda: Dataset.sample_from_datasets(
        [Dataset.from_source(Tape(9), transform=unless_sevenfold).ignore_errors(), counted(3)],
        stop_on_empty_dataset=False,
    ),
    "host_map batches": lambda: (
        on_host(20)
        .shuffle()
        .host_map(lambda x: jf.Ragged.from_list(map(np.arange, x % 4)), batch_size=3)
        .pack(5)
    ),
    "host_filter": lambda: on_host(20).shuffle().host_filter(lambda x: x % 3 > 0, batch_size=4).batch(2),
    "host_filter indexed": lambda: on_host(20).host_filter(lambda x: x % 3 > 0).shuffle(),
    "host_filter random": lambda: (
        counted(9).repeat(2).host_filter(lambda rng, x: rng.random() < 0.6, random=True)
    ),
    "host_filter skipping": lambda: (
        on_host(20).host_filter(lambda x: unless_sevenfold(x) > 4).ignore_errors()
    ),
    "ignore_errors": lambda: on_host(20).shuffle().host_map(unless_sevenfold).ignore_errors(),
    "ignore_errors shuffled": lambda: counted(20).host_map(unless_sevenfold).ignore_errors().shuffle(3),
    "host flat_map": lambda: on_host(4).shuffle().flat_map(words).shuffle(3),
    "host flat_map random": lambda: counted(4).flat_map(lambda n: on_host(int(n) + 1).shuffle()),
    "host flat_map nested": lambda: counted(3).flat_map(
        lambda n: counted(int(n) + 3).shuffle(2).flat_map(lambda m: counted(int(m)))
    ),
    "host flat_map skipping": lambda: (
        on_host(6).flat_map(lambda n: counted(int(unless_sevenfold(n))).host_map(unless_sevenfold))
    ).ignore_errors(),
    "host flat_map packed": lambda: counted(2).flat_map(lambda n: sequences(int(n) + 9).pack(8)),
    "interleave": lambda: (
        counted(6).interleave(lambda n: on_host(int(n)).shuffle(), 3, 2, jf.AUTOTUNE).shuffle(2)
    ),
    "interleave skipping": lambda: (
        on_host(6).interleave(lambda n: counted(int(unless_sevenfold(n))).host_map(unless_sevenfold), 2)
    ).ignore_errors(),
    "blocks in order": lambda: in_blocks(3, 0, 5, 1, 4).skip(2).repeat(2).batch(3),
    "blocks shuffled": lambda: in_blocks(3, 0, 5, 1, 4).repeat(2).block_shuffle(4).random_map(noise).batch(3),
    "blocks in lanes": lambda: in_blocks(3, 5, 1, 4).block_shuffle(4, lanes=2, batch_size=4).batch(4),
    "blocks of a fold": lambda: in_blocks(3, 0, 5, 1, 4).folds(3)[0][0].block_shuffle(4).batch(2),
    "sample packed": lambda: sequences(9).sample(lambda row: row.length).repeat(2).pack(8),
    "blocks buffered": lambda: stream(in_blocks(3, 5, 1, 4).block_shuffle(4).host_map(abs)).shuffle(3),
    "masked shuffled": lambda: stream(on_host(9).batch(2, pad_remainder=True)).shuffle(2),
    "padded_batch": lambda: stream(sequences(9)).padded_batch(2),
    "pack": lambda: sequences(12).shuffle().pack(5),
    "pack long": lambda: sequences(9000).shuffle().pack(3000).map(lambda row: row["tokens"].sum()),
    "pack stream": lambda: stream(sequences(200)).shuffle(5).pack(64).map(lambda row: row["tokens"].sum()),
    "pack shuffled": lambda: sequences(12).repeat(2).pack(6).shuffle(3).batch(2),
    "pack indexed": lambda: sequences(12).pack(5).shuffle().batch(2),
    "pack whole": lambda: sequences(20).shuffle().pack(7, split=False, buffer_size=8).shuffle(3),
    "pack whole indexed": lambda: (
        sequences(20).pack(4, split=False, overlong="split", buffer_size=8).shuffle()
    ),
    "pack whole stream": lambda: stream(sequences(20)).pack(
        4, split=False, overlong="truncate", buffer_size=6
    ),
    "mix packed": lambda: Dataset.mix([sequences(9).pack(6).shuffle(), sequences(5).pack(6)], [2, 1]).take(
        12
    ),
    "pack mixed": lambda: (
        Dataset.mix([sequences(9).shuffle(), sequences(5)], [2, 1])
        .pack(8, split=False, buffer_size=7)
        .take(9)
    ),
    "buckets": lambda: sequences(14).shuffle().bucket_by_sequence_length(None, [2, 5], 2).shuffle(2),
    "buckets long": lambda: (
        sequences(600).bucket_by_sequence_length(None, [2, 5], [50, 60, 70]).host_map(ends)
    ),
    "minibatches": lambda: minibatches(20, pad_rows=True).shuffle(2),
    "minibatches long": lambda: minibatches(300).host_map(lambda batch: ends(batch["x"]))[::5],
}
