"""Sources, generators and functions that run in Python."""

import gc
import threading
import time

import jax
import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.data.readers.feed import Feed
from tests.data.pipelines import listed, plain


class Records:
    def __init__(self, size, bad=()):
        self.size, self.bad, self.read = size, bad, []

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        if row in self.bad:
            raise OSError("unreadable")
        self.read.append(row)
        return {"id": row, "name": f"r{row}"}


def ids(dataset, **run):
    return listed(dataset.map(lambda record: record["id"]), **run)


def test_only_the_rows_needed_are_read():
    records = Records(10**8)
    dataset = Dataset.from_source(records).shuffle().shard(4, 1).skip(10**6).take(6)
    expected = listed(Dataset.range(10**8).shuffle().shard(4, 1).skip(10**6).take(6))
    assert ids(dataset) == expected and records.read == [0, *expected]
    iterator, resumed = dataset.iterate(), dataset.prefetch(0).iterate()
    assert [int(next(iterator)["id"]) for _ in range(6)] == expected
    records.read.clear()
    resumed.set_state(iterator.get_state())
    assert list(resumed) == [] and records.read == []
    odd = Dataset.from_source(records).filter(lambda record: record["id"] % 2 == 1).take(3)
    assert ids(odd) == [1, 3, 5] and records.read == [0, 0, 1, 2, 3, 4, 5]


def test_a_source_that_reads_batches_is_asked_for_batches():
    class Batched(Records):
        def __getitems__(self, rows):
            return [{"id": -row, "name": ""} for row in rows]

    assert ids(Dataset.from_source(Batched(4)).batch(2)) == [[0, -1], [-2, -3]]


def test_a_memory_map_stays_on_the_host_until_cached(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(12).reshape(6, 2))
    dataset = Dataset.from_tensor_slices(np.load(tmp_path / "x.npy", mmap_mode="r")).map(lambda x: x + 1)
    total = jax.jit(lambda d: d.reduce(0, lambda c, x: c + x.sum()))
    for refused in (lambda: total(dataset), jax.jit(lambda: dataset.at(0)), dataset.init):
        with pytest.raises(jf.UsageError, match=r"cache\(\)"):
            refused()
    assert total(dataset.cache()) == dataset.reduce(0, lambda c, x: c + x.sum()) == 78


def test_host_columns_keep_64_bits_and_unused_ones_do_no_harm():
    table = {
        "stamp": np.array([2**40, 5]),
        "day": np.array(["2020-01-01"] * 2, "M8[D]"),
        "x": [1.0, 2.0],
        "s": ["a", "b"],
    }
    dataset = Dataset.from_tensor_slices(table).map(lambda row: row | {"x": row["x"] * 2})
    assert [(row["stamp"], row["x"], row["s"]) for row in dataset.as_numpy_iterator()] == [
        (2**40, 2, "a"),
        (5, 4, "b"),
    ]
    used = dataset.map(lambda row: row["x"]).batch(2)
    segment = Feed(used, seed=0, epoch=0, steps=2).next(2)
    assert plain(next(iter(used))) == plain(segment.batches.at(0)) == [2, 4]
    for wraps in (dataset, dataset.map(lambda row: row["stamp"] + 1)):
        with pytest.raises(jf.DataError, match=r"(?s)stamp.*jax_enable_x64"):
            list(wraps)


@pytest.mark.parametrize(
    "compute",
    [lambda s: s == "a", lambda s: s.lower(), len, lambda s: f"{s}!", lambda s: {"a": 1}[s], jax.numpy.sum],
)
def test_computing_on_a_string_names_host_map(compute):
    with pytest.raises(jf.TraceError, match="host_map"):
        Dataset.from_tensor_slices(["a", "b"]).map(compute)


def test_host_map_runs_in_parallel_and_in_order():
    together = threading.Barrier(4, timeout=30)

    def slow(x):
        together.wait()
        return x * 2

    assert listed(Dataset.range(8).host_map(slow, 4, jf.Spec((), int)).batch(4)) == [
        [0, 2, 4, 6],
        [8, 10, 12, 14],
    ]


def test_autotune_gives_waiting_work_more_threads_than_cores():
    threads = set()

    def wait(x):
        time.sleep(0.02)
        threads.add(threading.get_ident())
        return x

    assert listed(Dataset.range(64).host_map(wait).batch(64)) == [list(range(64))]
    assert len(threads) > 2


def test_random_host_map_is_seeded():
    def noisy(workers):
        return Dataset.range(5).repeat(2).host_map(lambda rng, x: rng.random(), workers, random=True)

    assert listed(noisy(1)) == listed(noisy(3))
    assert len(set(listed(noisy(1)) + listed(noisy(1), epoch=1))) == 20


def failing_generator():
    yield from ({"id": row} for row in range(7))
    raise OSError("unreadable")


def failing_map(record):
    if record["id"] == 7:
        raise OSError("unreadable")
    return record


@pytest.mark.parametrize(
    "dataset",
    [
        Dataset.from_source(Records(10, [7])),
        Dataset.from_source(Records(10)).host_map(failing_map),
        Dataset.from_generator(failing_generator),
    ],
    ids=["source", "host_map", "generator"],
)
def test_a_failing_record_is_named_after_those_before_it_are_delivered(dataset):
    iterator = dataset.as_numpy_iterator()
    assert [next(iterator)["id"] for _ in range(7)] == list(range(7))
    with pytest.raises(jf.RecordError, match=r"record 7.*unreadable") as caught:
        next(iterator)
    assert isinstance(caught.value.__cause__, OSError)
    assert iterator.get_state()["position"] == 7


@pytest.mark.parametrize(
    "dataset",
    [
        Dataset.from_source(Records(10, [7])),
        Dataset.from_source(Records(10)).host_map(failing_map),
        Dataset.from_generator(lambda: map(failing_map, ({"id": row} for row in range(10)))),
    ],
    ids=["source", "host_map", "iterator"],
)
def test_ignore_errors_skips_just_the_failing_record(dataset):
    skipping = dataset.filter(lambda record: record["id"] != 2).ignore_errors().as_numpy_iterator()
    assert [record["id"] for record in skipping] == [0, 1, 3, 4, 5, 6, 8, 9]
    assert skipping.skipped == 1


def test_ignore_errors_copes_with_a_bad_first_record_and_gives_up_on_all_bad():
    assert ids(Dataset.from_source(Records(4, [0])).ignore_errors()) == [1, 2, 3]
    hopeless = Dataset.from_source(Records(2, [0, 1]), jf.Spec((), int)).repeat().ignore_errors()
    with pytest.raises(jf.DataError, match="in a row"):
        next(iter(hopeless.with_options(jf.Options(max_rejections=20))))


@pytest.mark.parametrize(
    "records", [[1, 2.5], [1, "a"], [[1], [[1]]], [(1, 2), (1,)], [1, None], [np.int8(1), 300]]
)
def test_a_record_that_does_not_fit_is_refused(records):
    with pytest.raises(jf.RecordError, match="record 1 does not fit"):
        listed(Dataset.from_source(records))


def test_a_peek_loses_nothing_from_a_one_shot_generator():
    def refilling():
        buffer = np.zeros(2)
        for value in range(5):
            buffer[:] = value
            yield buffer

    once = refilling()
    dataset = Dataset.from_generator(lambda: once).host_map(lambda x: x[0]).map(lambda x: x + 1).batch(2)
    assert dataset.element_spec == jf.Spec((None,), np.float32)
    assert listed(dataset) == [[1, 2], [3, 4], [5]]
    assert listed(dataset.repeat()) == listed(Dataset.from_generator(list)) == []


def test_a_map_sees_each_shape_that_a_generator_yields():
    def sizes():
        return (np.ones((n, 2), np.float32) for n in (3, 3, 1))

    for spec in (None, jf.Spec((None, 2), np.float32)):
        dataset = Dataset.from_generator(sizes, spec).map(lambda x: x.sum(axis=1) * len(x))
        assert listed(dataset) == [[6, 6, 6], [6, 6, 6], [2]]
        assert listed(dataset.unbatch()) == [6] * 6 + [2]
    assert dataset.element_spec.shape == (None,)


def test_an_untraceable_flat_map_runs_on_the_host(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"{name}1 {name}2")
    names = Dataset.from_tensor_slices(["a", "missing", "b"])
    words = names.flat_map(lambda name: Dataset.from_tensor_slices((tmp_path / name).read_text().split()))
    assert listed(words.ignore_errors().batch(3)) == [["a1", "a2", "b1"], ["b2"]]
    with pytest.raises(jf.RecordError, match="missing"):
        listed(words)
    assert listed(Dataset.range(4).flat_map(lambda n: Dataset.range(n))) == [0, 0, 1, 0, 1, 2]


def test_slow_reading_moves_to_a_background_thread():
    def readers():
        for _ in range(8):
            time.sleep(0.005)
            yield threading.current_thread().name

    assert listed(Dataset.from_generator(readers, jf.Spec((), str)))[-1].startswith("jaxflow-worker")


def test_leaving_a_loop_early_stops_the_threads():
    before = set(threading.enumerate())
    for x in Dataset.range(100).repeat().host_map(lambda x: x, 3).prefetch(2):
        if x == 50:
            started = set(threading.enumerate()) - before
            break
    gc.collect()
    for thread in started:
        thread.join(30)
    assert started and not any(thread.is_alive() for thread in started)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["datasets", "grain", "torch"])
def test_other_libraries_datasets_are_sources(library):
    module = pytest.importorskip(library)
    if library == "datasets":
        source = module.Dataset.from_dict({"x": list(range(9))})
    elif library == "grain":
        source = module.MapDataset.range(9).map(lambda x: {"x": x})
    else:
        source = module.utils.data.StackDataset(x=module.utils.data.TensorDataset(module.arange(9)))
    dataset = Dataset.from_source(source).map(lambda record: jax.tree.leaves(record)[0])
    assert listed(dataset.shuffle().batch(4)) == listed(Dataset.range(9).shuffle().batch(4))


@pytest.mark.parametrize("rows", [3 * 1100, 3 * 1100 + 1])
def test_a_long_pass_moves_each_batch_to_the_device_as_it_is(tmp_path, rows):
    values = np.arange(rows * 2).reshape(rows, 2)
    np.save(tmp_path / "values.npy", values)
    names = np.arange(rows).astype(str)
    data = Dataset.from_tensor_slices(np.load(tmp_path / "values.npy", "r"), names).batch(3)
    with jax.transfer_guard_host_to_device("disallow"):
        batches = list(data)
    assert all(isinstance(numbers, jax.Array) for numbers, _ in batches)
    assert list(map(plain, batches)) == [
        (values[i : i + 3].tolist(), names[i : i + 3].tolist()) for i in range(0, rows, 3)
    ]


def test_a_first_inner_dataset_that_is_empty_does_not_hide_the_spec():
    shards = Dataset.range(3).flat_map(lambda n: Dataset.from_source(list(range(int(n)))))
    assert listed(shards.batch(2)) == [[0, 0], [1]]


def test_a_key_that_a_host_pipeline_would_have_to_hold_is_refused():
    with pytest.raises(jf.DataError, match="key_data"):
        listed(Dataset.from_source([1]).random_map(lambda key, x: key))


def test_a_mixture_that_stops_with_its_finite_input_is_not_endless():
    parts = [Dataset.from_source([1, 1]), Dataset.from_source([0]).repeat()]
    mixed = Dataset.sample_from_datasets(parts, stop_on_empty_dataset=True)
    assert mixed.reduce(0, lambda total, x: total + x, seed=0) == mixed.to_arrays().sum() == 2
    with pytest.raises(jf.UsageError, match="ends"):
        Dataset.from_generator(lambda: [1]).repeat().reduce(0, max)
