"""The contract table: each pipeline beside the same thing on a Python list."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf
from jaxflow import Dataset

X = np.arange(30, dtype=np.float32).reshape(10, 3)
Y = np.arange(10) % 3
TEN = list(range(10))


class Row(NamedTuple):
    """`build(source)` makes the pipeline, where `source(n)` is some dataset of 0 to n - 1."""

    build: object
    expected: list
    cardinality: int | None = None  # None means len(expected).
    ordered: bool = True  # If not, `expected` holds the right elements in some order.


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
    return x + jax.random.randint(key, (), 0, 1)


def keras_batches(s):
    def slices(order):
        whole = Dataset.from_tensor_slices(order[:8].reshape(2, 4))
        return whole.concatenate(Dataset.from_tensors(order[8:]))

    indices = s(1).repeat(2).map(lambda _: jnp.arange(10)[::-1]).flat_map(slices)
    return Dataset.zip(indices, Dataset.from_tensors((X, Y)).repeat()).map(lambda i, data: data[1][i])


U = jf.UNKNOWN
ODD = [1, 3, 5, 7, 9]
TRIANGLE = [j for i in range(5) for j in range(i)]
TABLE = {
    "range": Row(lambda s: Dataset.range(9, 0, -4).prefetch(2), [9, 5, 1]),
    "slices": Row(
        lambda s: Dataset.from_tensor_slices({"x": X, "y": Y})[:2],
        [{"x": [0, 1, 2], "y": 0}, {"x": [3, 4, 5], "y": 1}],
    ),
    "tensors": Row(lambda s: Dataset.from_tensors((X[0], 4)), [([0, 1, 2], 4)]),
    "empty": Row(lambda s: s(0).map(lambda x: x + 1).shuffle().batch(2).repeat(), []),
    "map": Row(lambda s: s(10).map(lambda x: (x, [x, 1]), num_parallel_calls=-1), [(x, [x, 1]) for x in TEN]),
    "random_map": Row(lambda s: s(10).random_map(noise), TEN),
    "filter": Row(lambda s: s(10).filter(lambda x: x % 2 == 1), ODD),
    "filter none": Row(lambda s: s(10).filter(lambda x: x < 0), []),
    "filter shuffled": Row(lambda s: s(10).shuffle().filter(lambda x: x % 2 == 1), ODD, ordered=False),
    "filter then shuffle": Row(lambda s: s(10).filter(lambda x: x % 2 == 1).shuffle(), ODD, ordered=False),
    "filter random": Row(
        lambda s: s(10).random_map(noise).filter(lambda x: x % 2 == 1).batch(2, True),
        batches(ODD, 2, True),
        U,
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
    "split": Row(
        lambda s: Dataset.concatenate(*s(10).split([0.7, 0.3], stratify=lambda x: x % 2)), TEN, ordered=False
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
