"""Random chains of stages against the same steps on a Python list."""

import json

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import NOISE, batches, listed, noise, on_host, plain, stream, windows, without_noise
from tests.data.test_contract import checksum, eagerly, expected_checksum


def weigh(rows):
    return (rows * jnp.arange(1, len(rows) + 1)).sum() % 97


def weighed(groups):
    return [sum(x * i for i, x in enumerate(group, 1)) % 97 for group in groups]


# Each step takes a dataset or list of integers, and two small numbers, to another of integers.
STEPS = {
    "map": (lambda d, a, b: d.map(lambda x: (x * a + b) % 97), lambda v, a, b: [(x * a + b) % 97 for x in v]),
    "random_map": (lambda d, a, b: d.random_map(noise, seed=a).map(lambda x: x % NOISE), lambda v, a, b: v),
    "filter": (
        lambda d, a, b: d.filter(lambda x: x % (a + 1) != b - 1),
        lambda v, a, b: [x for x in v if x % (a + 1) != b - 1],
    ),
    "stream": (lambda d, a, b: stream(d), lambda v, a, b: v),
    "take": (lambda d, a, b: d.take(a * b), lambda v, a, b: v[: a * b]),
    "skip": (lambda d, a, b: d.skip(a), lambda v, a, b: v[a:]),
    "shard": (lambda d, a, b: d.shard(a, b % a), lambda v, a, b: v[b % a :: a]),
    "repeat": (lambda d, a, b: d.repeat(a - 1), lambda v, a, b: v * (a - 1)),
    "cycle": (
        lambda d, a, b: d.concatenate(Dataset.range(1)).repeat().take(a * 5),
        lambda v, a, b: ([*v, 0] * 20)[: a * 5],
    ),
    "concatenate": (lambda d, a, b: Dataset.range(a).concatenate(d), lambda v, a, b: [*range(a), *v]),
    "enumerate": (
        lambda d, a, b: d.enumerate().map(lambda i, x: i + x),
        lambda v, a, b: [i + x for i, x in enumerate(v)],
    ),
    "zip": (
        lambda d, a, b: Dataset.zip(d, d.skip(a)).map(lambda x, y: x + y),
        lambda v, a, b: [x + y for x, y in zip(v, v[a:], strict=False)],
    ),
    "batch": (lambda d, a, b: d.batch(a, b > 2).map(weigh), lambda v, a, b: weighed(batches(v, a, b > 2))),
    "window": (
        lambda d, a, b: d.window(a, b, 1 + a % 2, a > b).map(weigh),
        lambda v, a, b: weighed(windows(v, a, b, 1 + a % 2, a > b)),
    ),
    "unbatch": (
        lambda d, a, b: d.batch(a).map(jnp.flip).unbatch(),
        lambda v, a, b: [x for group in batches(v, a) for x in group[::-1]],
    ),
    "padded": (
        lambda d, a, b: d.batch(a, pad_remainder=True).map(lambda x: x + 1).unbatch(),
        lambda v, a, b: [x + 1 for x in v],
    ),
    "flat_map": (
        lambda d, a, b: d.flat_map(lambda x: Dataset.range(a).map(lambda i: x + i)),
        lambda v, a, b: [x + i for x in v for i in range(a)],
    ),
    "flat_take": (
        lambda d, a, b: d.flat_map(lambda x: Dataset.range(a).take(x % 3)),
        lambda v, a, b: [i for x in v for i in range(a)[: x % 3]],
    ),
}
small = st.integers(1, 4)
chains = st.lists(st.tuples(st.sampled_from(sorted(STEPS)), small, small), min_size=2, max_size=4)


def build(source, size, chain):
    dataset, values = source(size), list(range(size))
    for name, a, b in chain:
        dataset, values = STEPS[name][0](dataset, a, b), STEPS[name][1](values, a, b)
    return dataset.random_map(noise), values


def check(size, chain, chunk_bytes, shuffle):
    results = []
    for source in (Dataset.range, on_host, eagerly):
        dataset, values = build(source, size, chain)
        assert dataset.cardinality() in (len(values), jf.UNKNOWN)
        dataset = (dataset.shuffle(3) if shuffle else dataset).with_options(
            jf.Options(chunk_bytes=chunk_bytes)
        )
        iterator, resumed = dataset.as_numpy_iterator(), dataset.as_numpy_iterator()
        head = [plain(next(iterator)) for _ in range(len(values) // 2)]
        resumed.set_state(json.loads(json.dumps(iterator.get_state())))
        results.append(head + [plain(element) for element in resumed])
        found = without_noise(results[-1])
        assert (sorted(found) == sorted(values)) if shuffle else found == values
    assert results[0] == results[1] == results[2]
    dataset = build(Dataset.range, size, chain)[0]
    assert without_noise(listed(dataset)) == values
    try:
        assert jax.jit(lambda d: d.reduce(0, checksum, seed=0))(dataset) == expected_checksum(dataset)
    except jf.UsageError as refusal:
        assert "drop_remainder" in str(refusal) and {"batch", "window", "unbatch"} & {
            step[0] for step in chain
        }


cases = given(st.integers(0, 11), chains, st.sampled_from([1, 100, 10_000]), st.booleans())


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@cases
def test_a_few_random_pipelines(size, chain, chunk_bytes, shuffle):
    check(size, chain, chunk_bytes, shuffle)


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@cases
def test_many_random_pipelines(size, chain, chunk_bytes, shuffle):
    check(size, chain, chunk_bytes, shuffle)
