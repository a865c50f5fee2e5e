"""Streams that keep their own place, and the datasets of Hugging Face and ArrayRecord, through `from_source`."""

import json

import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import Tape, listed, plain

peer = pytest.mark.peer
quietly = pytest.mark.filterwarnings("ignore")


def resumed_after(build, count, **run):
    first, second = build().prefetch(0).as_numpy_iterator(**run), build().as_numpy_iterator()
    for _ in range(count):
        next(first)
    second.set_state(json.loads(json.dumps(first.get_state())))
    return second


def test_a_stream_resumes_by_its_own_state():
    seen = []
    rest = resumed_after(lambda: Dataset.from_source(Tape(1000, lambda x: seen.append(x) or x)), 900)
    seen.clear()
    assert list(rest) == list(range(900, 1000)) == seen


def test_a_state_that_is_more_than_plain_values_is_replayed():
    class Odd(Tape):
        def state_dict(self):
            return {"at": self.at, "handle": object()}

    assert list(resumed_after(lambda: Dataset.from_source(Odd(9)), 6)) == [6, 7, 8]


def test_the_epoch_that_a_stream_is_given_is_pinned():
    tape = Tape(2**31)
    dataset = Dataset.from_source(tape).take(1)
    runs = [(0, 0), (0, 1), (1, 0), (1234, 5)]
    firsts = [listed(dataset, seed=seed, epoch=epoch)[0] for seed, epoch in runs]
    assert firsts == [
        0,
        2053760686,
        2144096537,
        539798048,
    ]
    assert (tape.epoch, tape.at) == (0, 0)


@pytest.fixture
def datasets(monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    # It would sleep for five seconds whenever a shuffled pass over Parquet ends.
    monkeypatch.setattr(module.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
    return module


def table(datasets, size=24):
    return datasets.Dataset.from_dict(
        {
            "x": range(size),
            "text": [f"t{x}" for x in range(size)],
            "ids": [[x] * (x % 3) for x in range(size)],
        }
    )


@peer
@quietly
@pytest.mark.parametrize("kind", [None, "numpy"])
def test_a_hugging_face_dataset_is_read_in_batches(datasets, monkeypatch, kind):
    source, sizes = table(datasets).with_format(kind), []
    read = datasets.Dataset.__getitems__
    monkeypatch.setattr(
        type(source), "__getitems__", lambda self, rows: sizes.append(len(rows)) or read(self, rows)
    )
    order = listed(Dataset.range(24).shuffle(), epoch=1)
    assert listed(Dataset.from_source(source).shuffle(), epoch=1) == [table(datasets)[row] for row in order]
    assert sum(sizes) == 24 and len(sizes) <= 4


@peer
@quietly
def test_array_record_files_are_read_in_batches(tmp_path):
    writers = pytest.importorskip("array_record.python.array_record_module")
    readers = pytest.importorskip("array_record.python.array_record_data_source")
    records, paths, sizes = [b"\0" * (n % 3) + b"%d\0" % n for n in range(40)], [], []
    for shard in (records[:15], records[15:]):
        paths.append(str(tmp_path / f"{len(paths)}.array_record"))
        writer = writers.ArrayRecordWriter(paths[-1], "group_size:1")
        for record in shard:
            writer.write(record)
        writer.close()

    class Counted(readers.ArrayRecordDataSource):
        def __getitems__(self, rows):
            sizes.append(len(rows))
            return super().__getitems__(rows)

    dataset = Dataset.from_source(Counted(paths)).shuffle()
    expected = [records[row] for row in listed(Dataset.range(40).shuffle())]
    assert list(dataset.as_numpy_iterator()) == expected and sum(sizes) == 40 and len(sizes) <= 4
    assert list(resumed_after(lambda: dataset, 33)) == expected[33:]


def from_files(datasets, folder, kind):
    for shard in range(3):
        getattr(table(datasets).shard(3, shard), f"to_{kind}")(folder / f"{shard}.{kind}")
    files = sorted(map(str, folder.glob(f"*.{kind}")))
    return getattr(datasets.IterableDataset, f"from_{kind}")(files, cache_dir=str(folder / "cache"))


STREAMS = {
    "plain": lambda stream: stream,
    "mapped": lambda stream: stream.map(
        lambda rows: {"x": [-x for x in rows["x"]]}, batched=True, batch_size=5
    ),
    "numpy": lambda stream: stream.with_format("numpy").map(lambda rows: rows, batched=True, batch_size=5),
    "arrow": lambda stream: (
        stream.with_format("arrow").map(lambda rows: rows, batched=True, batch_size=5).with_format(None)
    ),
    "filtered": lambda stream: stream.filter(lambda row: row["x"] % 4 > 0),
    "cut": lambda stream: stream.skip(3).take(15),
    "shards shuffled": lambda stream: stream.shuffle(seed=1, buffer_size=1),
    "shuffled": lambda stream: stream.shuffle(seed=1, buffer_size=6).map(lambda row: row),
}


@peer
@quietly
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "parquet") for name in STREAMS),
        ("plain", "json"),
        ("mapped", "table"),
        ("shards shuffled", "table"),
    ],
)
def test_a_hugging_face_stream_resumes_exactly_everywhere(datasets, tmp_path, name, kind):
    shards = (
        table(datasets).to_iterable_dataset(3) if kind == "table" else from_files(datasets, tmp_path, kind)
    )
    stream = STREAMS[name](shards)
    dataset = Dataset.from_source(stream)
    assert listed(dataset) == list(map(plain, stream))
    expected = listed(dataset, epoch=1)
    assert any(listed(dataset, epoch=epoch) != expected for epoch in (0, 2, 3, 4)) == ("shuffled" in name)
    for count in range(len(expected) + 1):
        assert list(map(plain, resumed_after(lambda: dataset, count, epoch=1))) == expected[count:], count


@peer
@quietly
def test_a_hugging_face_stream_skips_its_finished_shards_and_reshuffles_each_pass(datasets):
    opened = []

    def rows(shards):
        for shard in shards:
            opened.append(shard)
            yield from ({"x": 10 * shard + x} for x in range(10))

    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(8))})
    rest = resumed_after(lambda: Dataset.from_source(stream, transform=lambda row: row["x"]), 65)
    opened.clear()
    assert list(rest) == list(range(65, 80)) and opened == [6, 7]
    shuffled = Dataset.from_source(stream.shuffle(seed=0, buffer_size=8), transform=lambda row: row["x"])
    passes = np.reshape(listed(shuffled.repeat(3)), (3, 80))
    assert len(set(map(tuple, passes))) == 3 and (np.sort(passes) == np.arange(80)).all()
    with pytest.raises(jf.Error, match="freeze_randomness"):
        shuffled.cache()


@peer
@quietly
def test_a_hugging_face_stream_is_cached_until_it_changes(datasets, tmp_path):
    def cached(size):
        dataset = Dataset.from_source(table(datasets, size).to_iterable_dataset(2)).cache(tmp_path / "cache")
        return len(dataset), (tmp_path / "cache").stat().st_mtime_ns

    first = cached(24)
    assert first[0] == 24 and cached(24) == first and cached(26)[0] == 26
