"""Threads, memory and compilations stay flat as pipelines get more inputs and larger elements."""

import gc
import json
import threading
import time
import tracemalloc
import types
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import batches, listed, on_host, plain, stream

MB = 2**20


def peak_bytes(work):
    list(on_host(1))  # The first reader of a process sets aside a block that it never touches.
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def drain(dataset):
    for _ in dataset.as_numpy_iterator():
        time.sleep(0.001)  # so that reading ahead can fill its queue


def megabyte(_):
    return np.ones(MB // 4, np.float32)


def megabytes(count):
    return Dataset.from_generator(lambda: map(megabyte, range(count)))


VARYING = jf.Spec((None,), "float32")
LARGE = {
    "host_map": lambda: Dataset.range(200).host_map(megabyte, element_spec=VARYING),
    "large on the way": lambda: Dataset.range(200).host_map(megabyte, element_spec=VARYING).host_map(np.sum),
    "from_source": lambda: Dataset.from_source(range(200), VARYING, transform=megabyte),
    "bytes": lambda: Dataset.range(200).host_map(lambda _: bytes(MB)),
    "generator": lambda: Dataset.from_generator(lambda: map(megabyte, range(200)), VARYING),
    "filter": lambda: Dataset.range(200).host_map(megabyte, element_spec=VARYING).filter(lambda x: True),
    "shard": lambda: megabytes(200).shard(64, 0),
    "skip": lambda: megabytes(200).skip(190),
    "shuffle": lambda: megabytes(200).shuffle(4),
    "pack": lambda: Dataset.range(200).host_map(megabyte, element_spec=VARYING).pack(MB // 16),
    "interleave": lambda: Dataset.range(4).interleave(lambda _: megabytes(50), 2),
}


@pytest.mark.parametrize("name", LARGE)
def test_reading_stays_within_the_memory_budget(name):
    dataset = LARGE[name]().with_options(jf.Options(memory_budget=16 * MB))
    assert peak_bytes(lambda: drain(dataset)) < (16 + 4 * (name == "shuffle")) * MB


def test_training_stays_within_the_memory_budget():
    dataset = LARGE["host_map"]().with_options(jf.Options(memory_budget=16 * MB))
    runs = []
    peak = peak_bytes(lambda: runs.append(jf.loop(lambda n, x, key: (n + x[0], {}), 0.0, dataset, verbose=0)))
    assert runs[0].state == 200 and peak < 16 * MB


def test_a_flat_map_over_many_shards_keeps_neither_threads_nor_shards():
    shards, most_alive, most_threads, before = [], 0, 0, threading.active_count()

    def shard(number):
        rows = np.full(20, number)
        shards.append(weakref.ref(rows))
        return Dataset.from_source(rows).host_map(lambda x: x + 1, 3)

    gc.disable()
    try:
        for _ in on_host(100).flat_map(lambda n: shard(int(n))).as_numpy_iterator():
            most_alive = max(most_alive, sum(each() is not None for each in shards))
            most_threads = max(most_threads, threading.active_count() - before)
    finally:
        gc.enable()
    assert len(shards) >= 100 and most_alive <= 8 and 1 <= most_threads <= 4


def test_a_slow_first_call_does_not_decide_the_number_of_threads(monkeypatch):
    threads = []

    def clock():
        """The first call takes 50 ms and each other 1 µs, however busy the machine is."""
        return 0.05 * bool(threads) + 1e-6 * len(threads)

    def quick(x):
        threads.append(threading.get_ident())
        return x

    fake = types.SimpleNamespace(perf_counter=clock, thread_time=lambda: 0.0)
    monkeypatch.setattr("jaxflow.data.readers.workers.time", fake)
    listed(Dataset.range(5000).host_map(quick, element_spec=jf.Spec((), int)).prefetch(0))
    assert len(set(threads[1000:])) <= 3


def test_a_map_inside_a_host_flat_map_is_compiled_once(compilations):
    def shard(number):
        table = np.full(3, int(number), np.int32)
        return on_host(3).map(lambda x: x * 77 + jnp.asarray(table)[x])

    dataset = on_host(10).flat_map(shard)
    compilations.clear()
    for epoch in range(2):
        assert listed(dataset, epoch=epoch) == [x * 77 + number for number in range(10) for x in range(3)]
    assert len(compilations) == 1


def test_maps_that_differ_only_in_a_number_or_a_callback_share_no_program():
    def through(function):
        return lambda x: jax.pure_callback(function, x, x, vmap_method="sequential")

    functions = [lambda x: x + 1, lambda x: x + 2, through(lambda x: x + 3), through(lambda x: x + 4)]
    assert [listed(on_host(1).map(function)) for function in functions] == [[1], [2], [3], [4]]


@pytest.mark.parametrize(
    "read", [listed, lambda data: jf.loop(lambda n, x, key: (n + x.sum(), {}), 0.0, data, verbose=0)]
)
def test_very_many_shapes_give_one_warning(read):
    lengths = Dataset.from_source([np.ones(n, np.float32) for n in range(1, 27)]).map(lambda x: 2 * x)
    with pytest.warns(UserWarning, match="padded_batch") as caught:
        read(lengths)
    assert len(caught) == 1


def test_hundreds_of_inputs_are_read_without_a_program_that_holds_them_all(compilations):
    parts = [Dataset.from_tensor_slices(np.arange(3 * n, 3 * n + 3)) for n in range(300)]
    whole = parts[0]
    for part in parts[1:]:
        whole = whole.concatenate(part)
    assert listed(whole.batch(7)) == batches(list(range(900)), 7) and whole[500] == 500
    assert whole.to_arrays().tolist() == list(range(900))
    mixed = listed(Dataset.sample_from_datasets(parts, stop_on_empty_dataset=False))
    assert sorted(mixed) == list(range(900)) != mixed and len(compilations) < 5


@pytest.mark.parametrize("stop", [False, True])
def test_many_inputs_are_drawn_on_the_host_as_a_compiled_program_draws_them(stop):
    parts = [Dataset.range(10 * n, 10 * n + 2 + n % 4) for n in range(17)]
    mixed = Dataset.sample_from_datasets(parts, np.arange(1, 18), stop_on_empty_dataset=stop)

    def append(carry, x):
        return carry[0].at[carry[1]].set(x), carry[1] + 1

    compiled, count = mixed.reduce((jnp.zeros(60, int), 0), append, seed=0)
    assert listed(mixed) == compiled[:count].tolist() == listed(mixed.with_options(jf.Options(chunk_bytes=1)))


def test_a_released_state_of_many_device_inputs_still_resumes():
    parts = [
        stream(Dataset.range(10 * n, 10 * n + 2)) if n == 3 else Dataset.range(10 * n, 10 * n + 2)
        for n in range(17)
    ]
    case = json.loads((Path(__file__).parents[1] / "stored" / "many-inputs-state-v1.json").read_text())
    dataset = Dataset.sample_from_datasets(parts, stop_on_empty_dataset=False).shuffle(3)
    resumed = dataset.as_numpy_iterator()
    resumed.set_state(case["state"])
    assert [plain(x) for x in resumed] == case["rest"] == listed(dataset)[9:]
