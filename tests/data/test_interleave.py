"""`interleave`, against its definition and against tf.data."""

import json
import random
import threading

import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import counted, listed


def random_cases(count):
    rng = random.Random(0)
    for _ in range(count):
        lengths = [rng.randrange(8) for _ in range(rng.randrange(1, 9))]
        yield lengths, rng.randint(1, 5), rng.randint(1, 4), rng.choice([None, 2, jf.AUTOTUNE])


def interleaved(lengths, *arguments):
    def inner(number):
        return Dataset.from_source(100 * number + np.arange(lengths[number]))

    return Dataset.range(len(lengths)).interleave(inner, *arguments)


def by_hand(lengths, cycle_length, block_length):
    waiting = (iter(range(100 * number, 100 * number + length)) for number, length in enumerate(lengths))
    slots = [next(waiting, None) for _ in range(cycle_length)]
    while any(slots):
        for index, slot in enumerate(slots):
            block = [x for _, x in zip(range(block_length), slot or (), strict=False)]
            yield from block
            if len(block) < block_length:
                slots[index] = next(waiting, None)


def test_the_order_is_round_robin_at_any_chunk_size_and_after_any_resume():
    for lengths, cycle, block, workers in random_cases(40):
        dataset, expected = interleaved(lengths, cycle, block, workers), list(by_hand(lengths, cycle, block))
        assert listed(dataset) == expected
        iterator = dataset.with_options(jf.Options(chunk_bytes=20)).as_numpy_iterator()
        for position, element in enumerate(expected):
            resumed = dataset.as_numpy_iterator()
            resumed.set_state(json.loads(json.dumps(iterator.get_state())))
            assert next(iterator) == element and list(resumed) == expected[position:]


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
def test_the_order_is_that_of_tf_data():
    tf = pytest.importorskip("tensorflow")
    for lengths, cycle, block, workers in random_cases(60):
        table = tf.constant(lengths, tf.int64)
        theirs = tf.data.Dataset.range(len(lengths)).interleave(
            lambda n, table=table: tf.data.Dataset.range(100 * n, 100 * n + table[n]),
            cycle,
            block,
            workers and cycle,
            deterministic=True if workers else None,
        )
        assert listed(interleaved(lengths, cycle, block, workers)) == list(theirs.as_numpy_iterator())


def test_the_open_datasets_are_read_side_by_side():
    together = threading.Barrier(3, timeout=30)

    def shard(number):
        return Dataset.range(4).host_map(lambda row: together.wait() * 0 + number, 1, jf.Spec((), int))

    assert listed(Dataset.range(3).interleave(shard, 3, num_parallel_calls=3)) == [0, 1, 2] * 4


def test_resuming_reads_nothing_that_lies_behind():
    read = []

    def shard(number):
        return Dataset.range(1000 * number, 1000 * number + 1000).host_map(note, 1, jf.Spec((), int))

    def note(row):
        read.append(int(row))
        return row

    dataset = Dataset.range(6).interleave(shard, 2).prefetch(0)
    iterator, resumed = dataset.as_numpy_iterator(), dataset.as_numpy_iterator()
    for _ in range(3900):
        next(iterator)
    read.clear()
    resumed.set_state(iterator.get_state())
    assert [next(resumed), next(resumed)] == [2950, 3950]
    assert len(read) < 1100 and min(read) > 2400  # A state is at most one chunk, of 1,024, behind.


def test_endless_inputs_and_bad_arguments():
    endless = Dataset.range(2).interleave(lambda n: Dataset.from_source([n]).repeat(), 2, 2)
    assert listed(endless.take(6)) == [0, 0, 1, 1, 0, 0]
    with pytest.raises(jf.UsageError, match="ends"):
        endless.to_arrays()
    nothing = Dataset.range(2).repeat().interleave(lambda n: Dataset.range(0), 2)
    with pytest.raises(jf.DataError, match="in a row"):
        next(iter(nothing.with_options(jf.Options(max_rejections=20))))
    with pytest.raises(jf.ArgumentError, match="cycle_length"):
        counted(2).interleave(counted, jf.AUTOTUNE)
    with pytest.raises(jf.UsageError, match="must return a Dataset"):
        counted(2).interleave(lambda n: [n], 2)
