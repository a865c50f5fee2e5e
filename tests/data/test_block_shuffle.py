"""`block_shuffle`: its order, how blocks pass through stages, and what is read."""

import collections
import itertools
import threading
import weakref

import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.core.block_orders import EvenLine
from jaxflow.core.engine import HostEngine
from jaxflow.core.keys import run_key
from jaxflow.data.functions.deferred import deferred
from jaxflow.data.readers.workers import ThreadedEngine
from tests.data.pipelines import InBlocks, in_blocks, listed, on_host, stream


def runs(values):
    return [value for value, _ in itertools.groupby(values)]


def lanes_of(order, lanes, batch_size):
    run = batch_size // lanes
    return [[row for p, row in enumerate(order) if p // run % lanes == lane] for lane in range(lanes)]


@settings(max_examples=25, deadline=None)
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=9).filter(any),
    st.integers(1, 12),
    st.integers(1, 4),
    st.integers(1, 3),
)
def test_the_order_follows_its_definition(blocks, window, lanes, run):
    # With windows of one row, the line of blocks shows.
    line = listed(in_blocks(*blocks).block_shuffle(1))
    stored = np.split(np.arange(sum(blocks)), np.cumsum(blocks))
    owners = runs(np.searchsorted(np.cumsum(blocks), line, side="right"))
    assert line == [row for owner in owners for row in stored[owner]]
    assert sorted(line) == list(range(sum(blocks)))

    order = listed(in_blocks(*blocks).block_shuffle(window * lanes, lanes=lanes, batch_size=lanes * run))
    for lane in lanes_of(order, lanes, lanes * run):
        piece, line = line[: len(lane)], line[len(lane) :]
        for start in range(0, len(lane), window):
            assert sorted(lane[start : start + window]) == sorted(piece[start : start + window])


def test_the_order_is_pinned():
    assert listed(on_host(14).block_shuffle(6, 3)) == [7, 3, 5, 6, 8, 4, 13, 0, 2, 1, 12, 9, 11, 10]
    assert listed(in_blocks(3, 5, 1, 4).block_shuffle(6, lanes=2, batch_size=4), seed=1234, epoch=1) == [
        3,
        4,
        2,
        10,
        5,
        0,
        9,
        12,
        6,
        7,
        11,
        8,
        1,
    ]
    large = on_host(100_003).block_shuffle(20_000, 300, lanes=4, batch_size=64, seed=7)
    assert large.at(np.array([0, 17, 50_000, 100_002]), seed=1).tolist() == [58647, 3353, 85601, 55071]


def test_even_blocks_have_one_order_on_the_device_and_as_a_source_s_own():
    def shuffled(data, *size):
        return data.block_shuffle(700, *size, lanes=2, batch_size=6).repeat(2)

    expected = listed(shuffled(in_blocks(*[3] * 400, 2)), seed=5)
    assert listed(shuffled(Dataset.range(1202), 3), seed=5) == expected
    assert expected[:1202] != expected[1202:]
    assert sorted(expected[1202:]) == list(range(1202))


def test_the_longest_pass_does_not_overflow_on_the_device():
    size, positions = 2**31 - 1, np.array([0, 2**30, 2**31 - 3, 2**31 - 2])
    data = Dataset.range(size).block_shuffle(2**20, 10**9, lanes=4, batch_size=512)
    on_the_host = data._stage.locate(HostEngine(), run_key(3, 0), positions)
    assert data.at(positions, seed=3).tolist() == on_the_host.tolist()


def test_all_orders_of_blocks_are_equally_likely():
    keys = tuple(np.random.default_rng(0).integers(0, 2**32, (2, 4800, 1), np.uint32))
    orders = EvenLine(HostEngine(), keys, 4, 1).block_in(np.tile(np.arange(4), (4800, 1)))
    counts = collections.Counter(map(tuple, orders.tolist()))
    assert len(counts) == 24
    assert 145 < min(counts.values()) <= max(counts.values()) < 255


def test_seeds_and_epochs():
    data = in_blocks(*[5] * 8)
    fixed = data.block_shuffle(10, seed=3, reshuffle_each_iteration=False)
    assert listed(fixed) == listed(fixed, seed=1, epoch=2) != listed(data)
    assert listed(data.block_shuffle(10)) != listed(data.block_shuffle(10), epoch=1)
    with pytest.raises(jf.ArgumentError, match="would draw alike"):
        Dataset.zip(data.block_shuffle(10), data.block_shuffle(10))


PASSING = {
    "map": lambda d: d.map(lambda x: x + 0).random_map(lambda key, x: x).host_map(lambda x: x),
    "enumerate": lambda d: d.enumerate().map(lambda i, x: x),
    "slice": lambda d: d[13:71:3],
    "backwards": lambda d: d[70:9:-2],
    "filter": lambda d: d.filter(lambda x: (x % 3 > 0) & (x // 10 != 4)),
    "concatenate": lambda d: d[50:].concatenate(d[:0]).concatenate(d[:30]),
    "zip": lambda d: Dataset.zip(Dataset.range(75), d).map(lambda i, x: x),
    "batch": lambda d: d.batch(4).map(lambda rows: rows[0]),
}


@pytest.mark.parametrize("stages", PASSING.values(), ids=PASSING)
def test_blocks_pass_through_stages_and_each_is_read_once(stages):
    source = InBlocks(*[10] * 8)
    data = stages(Dataset.from_source(source))
    expected, line = listed(data), listed(data.block_shuffle(1))
    assert line != expected
    assert sorted(line, key=lambda x: x // 10) == sorted(expected, key=lambda x: x // 10)
    assert len(runs(x // 10 for x in line)) == len({x // 10 for x in line})

    shuffled = data.block_shuffle(7)
    source.reads.clear()
    assert sorted(listed(shuffled)) == sorted(expected)
    assert max(collections.Counter(np.concatenate(source.reads).tolist()).values()) == 1
    assert len(source.reads) <= 8 * (1 + (stages is PASSING["batch"]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Dataset.range(9).block_shuffle(4), "needs a block_size"),
        (lambda: in_blocks(4, 5).concatenate(on_host(2)).block_shuffle(4), "needs a block_size"),
        (lambda: stream(in_blocks(4, 5)).block_shuffle(4), "take_while"),
        (lambda: in_blocks(4, 5).block_shuffle(0), "buffer_size"),
        (lambda: in_blocks(4, 5).block_shuffle(4, 0), "block_size"),
        (lambda: in_blocks(4, 5).block_shuffle(4, lanes=2), "global batch"),
        (lambda: in_blocks(4, 5).block_shuffle(4, lanes=2, batch_size=3), "multiple"),
        (lambda: in_blocks(4, 5).block_shuffle(1, lanes=2, batch_size=4), "shared by"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(jf.ArgumentError, match=message):
        build()


def test_what_would_shift_the_lanes_is_refused():
    data = in_blocks(9, 9).block_shuffle(8, lanes=2, batch_size=4)
    for shifted in [
        data.skip(1),
        data.shard(2, 0),
        data.repeat(),
        data.filter(lambda x: x > 2).map(abs),
        data.ignore_errors(),
        data.shuffle(),
        on_host(3).concatenate(data),
        Dataset.zip(data[::-1], data),
    ]:
        with pytest.raises(jf.ArgumentError, match="would shift the lanes"):
            shifted.batch(4)
    with pytest.raises(jf.ArgumentError, match=r"followed by batch\(6\)"):
        data.batch(6)
    for aligned in [data.skip(8).take(7), data.take(16).repeat(), on_host(4).concatenate(data).enumerate()]:
        aligned.batch(4).repeat().batch(3)


def test_a_leak_is_refused():
    data = in_blocks(8, 8).map(lambda x: (x[None] * 1.0, x[None] * 1.0)).block_shuffle(4)
    model = jf.Model(lambda w, x: x * w, np.ones((), np.float32))
    with pytest.raises(jf.ArgumentError, match="split"):
        jf.Trainer(optax.sgd(0.1), optax.l2_loss).fit(
            model, data.skip(4).batch(4), validation_data=data.take(4).batch(4)
        )


def test_a_state_is_refused_if_the_blocks_have_changed():
    state = in_blocks(4, 5).block_shuffle(4).iterate().get_state()
    with pytest.raises(jf.StateError, match="blocks"):
        in_blocks(5, 4).block_shuffle(4).iterate().set_state(state)


def test_a_whole_shuffle_of_blocks_warns():
    with pytest.warns(UserWarning, match="block_shuffle") as caught:
        data = in_blocks(4, 5, 6).map(abs).repeat(2).shuffle()
    assert caught[0].filename == __file__
    assert sorted(listed(data)) == sorted([*range(15)] * 2)
    in_blocks(9).shuffle()


@pytest.mark.parametrize("processes", [1, 2, 4])
def test_processes_together_read_each_row_once(processes):
    source = InBlocks(*[50] * 61)
    data = Dataset.from_source(source).block_shuffle(400, lanes=4, batch_size=16).batch(16, True)
    for own in np.split(np.arange(16), processes):
        engine, raw = ThreadedEngine(data._settings), deferred(data._stage, lambda size, own=own: own)
        for batches in np.array_split(np.arange(len(data)), 12):
            raw.fetch_block(engine, data._stage.locate(engine, run_key(0, 0), batches))
        engine.close()
    assert len(source.reads) <= 61 + 3
    assert sum(map(len, source.reads)) <= len(source)


class Watched(InBlocks):
    """Rows of a kilobyte. Once `together` is set, a read waits for it."""

    spec = jf.Spec((256,), "int32")
    together = None

    def read(self, indices):
        if self.together and len(self.reads) >= 3:
            try:
                self.together.wait(10)
            except threading.BrokenBarrierError:
                self.together = None
        return super().read(indices)[:, None].repeat(256, 1)


@pytest.mark.parametrize("order", [lambda d: d, lambda d: d.block_shuffle(100)], ids=["in order", "shuffled"])
def test_blocks_are_loaded_ahead_together_and_within_the_budget(order):
    source, met = Watched(*[100] * 60), []

    def note_meeting():
        met.append(True)
        source.together = None

    source.together = threading.Barrier(2, note_meeting)
    data = order(Dataset.from_source(source)).with_options(jf.Options(memory_budget=1_000_000))
    ahead = [len(source.reads) - count // 100 for count, _ in enumerate(data.as_numpy_iterator())]
    assert met
    assert len(source.reads) == 60
    assert 3 <= max(ahead) <= 10


def test_blocks_that_have_been_read_are_dropped():
    class Tracked(Watched):
        def read(self, indices):
            batch = super().read(indices)
            alive.append(weakref.ref(batch))
            return batch

    alive = []
    data = Dataset.from_source(Tracked(*[100] * 60)).block_shuffle(200).repeat(2).batch(100)
    data = data.with_options(jf.Options(memory_budget=1_000_000))
    assert max(sum(each() is not None for each in list(alive)) for _ in data.as_numpy_iterator()) <= 12


def test_a_look_reads_one_block():
    source = InBlocks(*[100] * 9)
    assert listed(Dataset.from_source(source).take(3)) == [0, 1, 2]
    assert len(source.reads) == 1


def test_a_bad_row_spoils_no_other_in_its_block():
    class Damaged(InBlocks):
        def read(self, indices):
            if 13 in indices:
                raise OSError("a bad sector")
            return super().read(indices)

    data, order = Dataset.from_source(Damaged(10, 10, 10)), listed(in_blocks(10, 10, 10).block_shuffle(15))
    assert listed(data.block_shuffle(15).ignore_errors()) == [row for row in order if row != 13]
    found = []
    with pytest.raises(jf.RecordError, match="row 13"):
        found.extend(map(int, data.block_shuffle(15).as_numpy_iterator()))
    assert found == order[: order.index(13)]
