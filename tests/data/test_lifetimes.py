"""Threads, waiting and memory: readers are safe to share, end when asked, and keep nothing."""

import gc
import queue
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import counted, on_host


@pytest.mark.parametrize("source", [Dataset.range, on_host, counted])
@pytest.mark.parametrize("reader", ["iterate", "as_numpy_iterator"])
def test_threads_that_share_an_iterator_get_each_element_once(source, reader):
    iterator = getattr(source(1000).with_options(jf.Options(chunk_bytes=64)), reader)()
    with ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(lambda _: [int(x) for x in iterator], range(4)))
    assert sorted(x for share in shares for x in share) == list(range(1000))


@pytest.mark.parametrize(("depth", "count"), [(0, 100), (jf.AUTOTUNE, 25), (2, 25)])
def test_a_record_arrives_without_waiting_for_the_next(depth, count):
    records = queue.Queue()
    dataset = Dataset.from_generator(lambda: iter(lambda: records.get(timeout=20), None), jf.Spec((), int))
    with dataset.map(lambda x: x + 1).prefetch(depth).as_numpy_iterator() as iterator:
        for record in range(count):
            records.put(record)
            assert next(iterator) == record + 1
        assert records.empty() and iterator.get_state()["position"] == count
        records.put(None)
        assert list(iterator) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "waiting", ["from_generator(lambda: map(get, range(9)))", "range(9).host_map(get, 2)"]
)
def test_the_process_exits_while_a_thread_waits_for_a_record(waiting):
    script = f"""
import queue, threading, jaxflow as jf
waits = threading.Event()
get = lambda x: x if x < 5 else waits.set() or queue.Queue().get()
for x in jf.Dataset.{waiting}.prefetch(99):
    if x == 4:
        waits.wait()
        break
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=100).returncode == 0


TRAINER = jf.Trainer(optax.sgd(0.1), optax.squared_error)
MODEL = jf.Model(lambda w, x: w * x, jnp.float32(0))
USES = {
    "device": lambda f: list(Dataset.range(5).map(f).batch(2)),
    "host": lambda f: list(on_host(5).map(f).batch(2)),
    "filter": lambda f: list(Dataset.range(5).repeat().filter(lambda x: f(x) > 0).take(2)),
    "flat_map": lambda f: list(on_host(2).flat_map(lambda _: Dataset.range(2).map(f))),
    "at": lambda f: Dataset.range(5).map(f)[1],
    "reduce": lambda f: Dataset.range(5).map(f).reduce(0.0, jnp.add),
    "next": lambda f: (lambda d: d.next(d.init()))(Dataset.range(5).map(f)),
    "fit": lambda f: TRAINER.fit(MODEL, Dataset.range(4).map(lambda x: (f(x), f(x))).batch(2), verbose=0),
    "host fit": lambda f: TRAINER.fit(MODEL, on_host(4).map(lambda x: (f(x), f(x))).batch(2), verbose=0),
}


@pytest.mark.parametrize("use", USES)
def test_a_dropped_dataset_frees_what_its_function_closed_over(use):
    def read():
        table = jnp.asarray(np.ones(4321, np.float32))
        USES[use](lambda x: table[x])
        return weakref.ref(table)

    table = read()
    gc.collect()
    assert table() is None and not [array for array in jax.live_arrays() if array.shape == (4321,)]
