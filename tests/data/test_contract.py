"""Every stage, through every way of reading."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.data.readers.feed import Feed
from tests.data.pipelines import HOST_STREAMS, TABLE, listed, on_host, plain, without_noise

rows = pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
RUN = {"seed": 3, "epoch": 2}


def eagerly(size):
    return Dataset.range(size).with_options(jf.Options(eager=True))


def checked(row, source):
    dataset = row.build(source)
    elements = listed(dataset, **RUN)
    values = without_noise(elements) if row.keyed else elements
    assert values == row.expected if row.ordered else sorted(values) == sorted(row.expected)
    assert (values != elements) == row.keyed
    assert dataset.cardinality() == (len(elements) if row.cardinality is None else row.cardinality)
    return dataset, elements


def is_indexed(dataset):
    return dataset.cardinality() >= 0 and " indexed " in dataset.explain().splitlines()[-1]


def check_resume(dataset, elements):
    iterator = dataset.as_numpy_iterator(**RUN)
    for position in range(len(elements) + 1):
        resumed = dataset.as_numpy_iterator()
        resumed.set_state(json.loads(json.dumps(iterator.get_state())))
        assert [plain(element) for element in resumed] == elements[position:]
        next(iterator, None)


def fed(dataset):
    found, at = [], jax.jit(lambda batches, index: batches.at(index))
    with Feed(dataset, steps=3, **RUN) as feed:
        while segment := feed.next(2):
            found += [plain(at(segment.batches, index)) for index in range(segment.start, segment.stop)]
    return found


def checksum(total, element):
    """Depends on every value and on their order."""
    for leaf in jax.tree.leaves(element):
        flat = jnp.ravel(leaf).astype(jnp.int32)
        total = (total * 31 + (flat * jnp.arange(1, flat.size + 1)).sum()) % 10007
    return total


def expected_checksum(dataset, **run):
    total = 0
    for element in dataset.as_numpy_iterator(**run):
        for leaf in jax.tree.leaves(element):
            total = (total * 31 + sum(int(x) * i for i, x in enumerate(np.ravel(leaf), 1))) % 10007
    return total


@rows
def test_python_readers_agree_with_the_list(row):
    dataset, elements = checked(row, Dataset.range)
    check_resume(dataset, elements)
    specs = jax.tree.leaves(dataset.element_spec)
    for element in dataset.as_numpy_iterator():
        for spec, leaf in zip(specs, jax.tree.leaves(element), strict=True):
            assert leaf.dtype == spec.dtype
            assert all(size in (None, actual) for size, actual in zip(spec.shape, leaf.shape, strict=True))


@rows
@pytest.mark.parametrize("source", [on_host, eagerly])
def test_host_and_eager_pipelines_give_the_same(row, source):
    dataset, elements = checked(row, source)
    if row.keyed or not row.ordered:
        assert elements == listed(row.build(Dataset.range), **RUN)
    if source is on_host:
        check_resume(dataset, elements)


@pytest.mark.slow
@pytest.mark.parametrize("name", HOST_STREAMS)
def test_host_streams_keep_the_contract(name):
    jf.testing.check_dataset(HOST_STREAMS[name]())


@rows
@pytest.mark.slow
def test_other_chunk_sizes_and_readers_give_the_same(row):
    dataset, elements = checked(row, Dataset.range)
    small = dataset.with_options(jf.Options(chunk_bytes=40))
    assert [plain(element) for element in small.iterate(**RUN)] == elements
    check_resume(dataset.with_options(jf.Options(chunk_bytes=1)), elements)
    assert listed(dataset.with_options(jf.Options(eager=True)), **RUN) == elements
    assert fed(dataset) == fed(row.build(on_host)) == elements
    if is_indexed(dataset):
        assert [plain(dataset[i]) for i in range(len(dataset))] == listed(dataset)
        hosted = row.build(on_host)
        assert [plain(hosted[i]) for i in range(len(dataset))] == listed(dataset)


@rows
@pytest.mark.slow
def test_compiled_readers_give_the_same(row):
    dataset, elements = checked(row, Dataset.range)
    one_shape = all(None not in spec.shape for spec in jax.tree.leaves(dataset.element_spec))
    reduce = jax.jit(jax.vmap(lambda d, epoch: d.reduce(0, checksum, seed=3, epoch=epoch), (None, 0)))
    if one_shape or dataset.cardinality() >= 0:
        assert reduce(dataset, jnp.arange(2)).tolist() == [
            expected_checksum(dataset, seed=3, epoch=e) for e in (0, 1)
        ]
    if not one_shape:
        for refused in [lambda: dataset.init(**RUN), lambda: dataset.scan(lambda c, x: (c, x), 0, **RUN)]:
            with pytest.raises(jf.UsageError, match=r"drop_remainder.*pad_remainder"):
                refused()
        return
    state, step = jax.jit(lambda d: d.init(**RUN))(dataset), jax.jit(Dataset.next)
    for expected in [*elements, None, None]:
        state, element, ok = step(dataset, state)
        assert (plain(element) if ok else None) == expected

    def unstacked(stacked):
        assert all(len(leaf) == len(elements) for leaf in jax.tree.leaves(stacked))
        return [
            plain(jax.tree.map(lambda leaf, i=i: leaf[i], jax.device_get(stacked)))
            for i in range(len(elements))
        ]

    assert unstacked(dataset.to_arrays(**RUN)) == elements
    if dataset.cardinality() >= 0:
        assert unstacked(jax.jit(lambda d: d.scan(lambda c, x: (c, x), 0, **RUN)[1])(dataset)) == elements
    if is_indexed(dataset):
        assert unstacked(jax.jit(lambda d, i: d.at(i, **RUN))(dataset, jnp.arange(len(elements)))) == elements
