"""`save` and `load` in one process: what is stored, what is kept, and what is refused."""

import collections
import dataclasses
import gzip
import itertools
import json
import os
import pickle
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import ANY

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.core.pools.pickling import dumps
from jaxflow.core.sequences import Sequences
from jaxflow.data.protocol.measuring import measure_of
from jaxflow.data.saved.shards import pages, writing
from jaxflow.data.stages import save_units
from tests.data.pipelines import HOST_STREAMS, TABLE, listed, on_host

pa = pytest.importorskip("pyarrow")
arrow_dataset = pytest.importorskip("pyarrow.dataset")

MANIFEST = "_jaxflow_manifest.json"
Point = collections.namedtuple("Point", "x y")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Sample:
    label: object
    image: object


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    """Several units, shards and blocks from a few rows."""
    monkeypatch.setattr(save_units, "_UNITS", 4)
    monkeypatch.setattr(save_units, "_LEAST_BYTES", 1)
    monkeypatch.setattr(save_units, "_LEAST_COPIED_BYTES", 1)
    monkeypatch.setattr(writing, "BLOCK_BYTES", 300)
    monkeypatch.setattr(writing, "SHARD_BYTES", 3000)


def documents(count, longest=40):
    rng = np.random.default_rng(count)
    return [rng.integers(0, 50_000, rng.integers(longest), np.int32) for _ in range(count)]


def tokens(count, longest=40):
    return Dataset.from_tensor_slices(jf.Ragged.from_list(documents(count, longest)))


def exact(dataset):
    """Each element's structure and, for each leaf, its dtype, shape and bytes."""

    def leaf(x):
        if isinstance(x, str | bytes):
            return x
        return x.dtype, x.shape, x.tolist() if x.dtype == object else x.tobytes()

    return [
        jax.tree.flatten(jax.tree.map(lambda x: repr(leaf(x)), each)) for each in dataset.as_numpy_iterator()
    ]


def shards(folder):
    return sorted(Path(folder).glob("*.arrow"))


def column(dataset):
    return jax.tree.leaves(dataset._stage.columns)[0]


class Failing:
    """Doubles, and fails from some number on while the environment says so, which no digest can see."""

    def __init__(self, monkeypatch):
        self.seen, self._monkeypatch = [], monkeypatch
        monkeypatch.setattr(os, "jaxflow_seen", self.seen, raising=False)

    def fail_from(self, number):
        self._monkeypatch.setenv("FAIL_FROM", str(number))
        self.seen.clear()


def doubled(x):
    os.jaxflow_seen.append(int(x))
    if x >= int(os.environ.get("FAIL_FROM", 10**9)):
        raise ValueError("not today")
    return x * int(os.environ.get("FACTOR", 2))


@pytest.fixture
def failing(monkeypatch):
    return Failing(monkeypatch)


# What is stored

NUMBERS = np.random.default_rng(0).integers(0, 7, (23, 2, 3))
DTYPES = [
    *("bool", "int8", "uint16", "int64", "uint64", "float16", "float64", "complex64", "complex128"),
    *("datetime64[ns]", "datetime64[D]", "timedelta64[ms]", "timedelta64[10s]", ">i4", "V3"),
    *(jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4),
]


def test_every_dtype_in_every_layout(tmp_path):
    from jaxflow.core.columns import ArrayColumn

    fields = {
        "records": ArrayColumn(np.array([(n, (n, -n)) for n in range(23)], [("a", "i1"), ("b", "f8", 2)]))
    }
    offsets = np.append(0, np.cumsum(np.arange(23) % 3))
    for dtype in DTYPES:
        values = NUMBERS.astype("u1").repeat(3, 2).view("V3") if dtype == "V3" else NUMBERS.astype(dtype)
        fields[str(dtype)] = ArrayColumn(values[:, 0, 0]), ArrayColumn(values)
        if dtype != ">i4":
            fields[str(dtype)] += (jf.Ragged(values, offsets),)
    original = Dataset.from_tensor_slices(fields)
    original.save(tmp_path)
    loaded = Dataset.load(tmp_path)
    assert loaded.element_spec == original.element_spec
    assert exact(loaded[::-2]) == exact(original[::-2])
    table = arrow_dataset.dataset(tmp_path, format="arrow").to_table()
    table.validate(full=True)
    assert table["bool.0"].to_pylist() == NUMBERS[:, 0, 0].astype(bool).tolist()
    assert table["float64.1"].to_pylist() == NUMBERS.tolist()
    assert table["uint16.2"].to_pylist() == [NUMBERS[a:b].tolist() for a, b in itertools.pairwise(offsets)]
    assert (table["datetime64[ns].0"].to_numpy() == NUMBERS[:, 0, 0].astype("datetime64[ns]")).all()


def odd_record(n):
    n = int(n)
    return {
        "text": ["", "é\0", "\udc80 alone", "a\u2028b"][n % 4] * (n % 3),
        "raw": b"\0\xff" * (n % 3),
        "words": np.array(["x" * i for i in range(1 + n % 3)], object),
        "grid": np.array([[b"a", b""]] * (1 + n % 2), object),
        "image": np.full((n % 3, 1 + n % 2, 3), n, np.uint8),
        "steps": np.full((n % 4, 2), n, np.float32),
        "nothing": np.zeros((2, 0), np.int32),
        "same": np.arange(3) + n,
        "id": 2**40 + n,
    }


@pytest.mark.parametrize("place", ["disk", "memory"])
def test_text_and_sizes_that_vary(tmp_path, place):
    original = on_host(37).host_map(odd_record)
    loaded = original.save(tmp_path if place == "disk" else f"memory://{tmp_path.name}")
    assert exact(loaded) == exact(original)
    assert exact(loaded.shuffle().repeat(2)) == exact(original.shuffle().repeat(2))
    shapes = {name: loaded.element_spec[name].shape for name in ("image", "steps", "same", "nothing", "grid")}
    assert shapes == {
        "image": (None, None, 3),
        "steps": (None, 2),
        "same": (3,),
        "nothing": (2, 0),
        "grid": (None, 2),
    }


def test_declared_sizes_of_text_and_of_nothing(tmp_path):
    spec = {"pair": jf.Spec((2,), str), "rows": jf.Spec((None, 2), bytes), "none": jf.Spec((0, 2), "int8")}
    original = on_host(9).host_map(
        lambda n: {
            "pair": ["a" * int(n), ""],
            "rows": [[b"x", b"yz"]] * int(n % 3),
            "none": np.zeros((0, 2), "int8"),
        },
        element_spec=spec,
    )
    loaded = original.save(tmp_path)
    assert (loaded.element_spec, exact(loaded)) == (spec, exact(original))
    table = arrow_dataset.dataset(tmp_path, format="arrow").to_table()
    assert table["pair"].to_pylist() == [["a" * n, ""] for n in range(9)]


def test_structures(tmp_path):
    def element(x):
        ordered = collections.OrderedDict(b=x, a=x + 1)
        return {
            "a.b": x,
            "a": {"b": (x, None, ())},
            "keys": {2: x, 1: -x},
            "o": ordered,
            "p": jf.Padded(x, x),
        }

    original = Dataset.range(5).map(element)
    original.save(tmp_path)
    assert exact(Dataset.load(tmp_path)) == exact(original)


def test_classes_of_ones_own(tmp_path):
    original = Dataset.range(5).map(lambda x: (Sample(x, jnp.ones(2) * x), Point(x, -x)))
    assert exact(original.save(tmp_path)) == exact(original)
    assert exact(original.save(tmp_path, if_exists="keep")) == exact(original)
    assert exact(Dataset.load(tmp_path, original.element_spec)) == exact(original)
    sample, point = Dataset.load(tmp_path).concatenate(Dataset.load(tmp_path))[8]
    assert (sample["label"], sample["image"].tolist(), point.y) == (3, [3, 3], -3)
    with pytest.raises(jf.ArgumentError, match="holds"):
        Dataset.load(tmp_path, jf.Spec((), "int32"))


def test_what_cannot_be_stored_is_refused_before_anything_is_written(tmp_path):
    numbers = Dataset.range(3)
    for error, match, attempt in [
        (jf.DataError, "key_data", lambda: numbers.map(jax.random.key).save(tmp_path)),
        (jf.UsageError, "ends", lambda: numbers.repeat().save(tmp_path)),
        (jf.ArgumentError, "freeze_randomness", lambda: numbers.shuffle().save(tmp_path)),
        (jf.ArgumentError, "if_exists", lambda: numbers.save(tmp_path, if_exists="overwrite")),
        (jf.ArgumentError, "version", lambda: numbers.save(tmp_path, version=1.5)),
        (jf.ArgumentError, "executor", lambda: numbers.save(tmp_path, executor="dask")),
        (jf.UsageError, "traced", lambda: jax.jit(lambda: numbers.save(tmp_path))()),
        (jf.UsageError, "path", lambda: numbers.save(None)),
        (jf.FileError, "test_save.py", lambda: numbers.save(__file__)),
        (jf.MissingFileError, "does not exist", lambda: Dataset.load(tmp_path / "absent")),
        (jf.MissingFileError, "not a folder that save", lambda: Dataset.load(tmp_path)),
    ]:
        with pytest.raises(error, match=match):
            attempt()
    assert not list(tmp_path.iterdir())


PIPELINES = {name: lambda row=row: row.build(on_host) for name, row in TABLE.items()} | HOST_STREAMS
QUICK = ("empty", "filter", "filter random", "unbatch", "unbatch padded", "ignore_errors", "host flat_map")
# The others are read by index, or are one stream, as several of these are.
CUT = [
    name
    for name in PIPELINES
    if any(word in name for word in ("filter", "flat_map", "unbatch", "jsonl", "errors"))
]


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in CUT if name not in QUICK)]
)
def test_any_pipeline_is_saved_as_it_is_read(tmp_path, name):
    dataset = PIPELINES[name]()
    loaded = dataset.save(tmp_path, freeze_randomness=True)
    assert listed(loaded) == listed(dataset)
    assert len(loaded) == arrow_dataset.dataset(tmp_path, format="arrow").count_rows()


@pytest.mark.parametrize("size", [3, 8])
def test_a_function_on_batches_may_change_the_number_of_rows(tmp_path, size):
    dataset = on_host(29).batch(size).host_map(lambda batch: batch[batch % 4 > 0].repeat(2)).unbatch()
    assert listed(dataset.save(tmp_path)) == [n for n in range(29) if n % 4 for _ in range(2)]


def test_device_data_with_counted_filters_and_short_batches(tmp_path):
    numbers = Dataset.range(50).filter(lambda x: x % 3 > 0).flat_map(lambda n: Dataset.range(4).take(n % 5))
    for name, dataset in {"rows": numbers, "batches": numbers.batch(8)}.items():
        loaded = dataset.save(tmp_path / name)
        assert (listed(loaded), loaded.element_spec) == (listed(dataset), dataset.element_spec)


def test_blocks_follow_from_the_elements_and_from_no_option(tmp_path):
    dataset = tokens(300).filter(lambda row: row.length != 3)
    blocks = [
        column(each.save(tmp_path / str(number), executor=executor)).blocks
        for number, (each, executor) in enumerate(
            [
                (dataset, "threads"),
                (dataset.with_options(jf.Options(chunk_bytes=1500)), ThreadPoolExecutor(3)),
            ]
        )
    ]
    assert blocks[0] == blocks[1] and len(blocks[0]) > len(shards(tmp_path / "0")) > 4


@pytest.mark.parametrize("longest", [5, 900])
def test_sequences_are_read_and_measured_in_any_order(tmp_path, longest):
    rows, loaded = documents(60, longest), tokens(60, longest).save(tmp_path)
    for wanted in (np.arange(60), np.array([7]), np.random.default_rng(0).integers(0, 60, 90)):
        block = column(loaded).read(wanted)
        assert isinstance(block, Sequences)
        assert [row.tolist() for row in block] == [rows[at].tolist() for at in wanted]
        assert measure_of(loaded._stage, 0)(wanted).tolist() == [len(rows[at]) for at in wanted]
    assert listed(loaded.pack(16)) == listed(tokens(60, longest).pack(16))
    assert listed(jf.Dataset.load(tmp_path)[5:9]) == listed(tokens(60, longest)[5:9])


def test_packed_rows_are_found_from_the_stored_offsets(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxflow.data.saved.shards.columns._SEARCHED_AT_ONCE", 30)
    rows = [[], [], *documents(150, 12), *[[]] * 70]
    original = Dataset.from_tensor_slices(jf.Ragged.from_list(rows))
    loaded, ends = original.save(tmp_path), np.cumsum([0, *map(len, rows)])
    stored, steps = column(loaded).stored_offsets(), np.arange(ends[-1])[::-1]
    assert stored.total == ends[-1]
    assert stored.before(np.arange(len(ends))[::-1]).tolist() == ends[::-1].tolist()
    assert stored.find(steps).tolist() == (np.searchsorted(ends, steps, "right") - 1).tolist()
    for build in (
        lambda d: d.pack(7).shuffle(),
        lambda d: d[9:140].pack(16),
        lambda d: d.pack(16, split=False)[::-1],
    ):
        assert (len(build(loaded)), listed(build(loaded))) == (len(build(original)), listed(build(original)))
    assert listed(loaded.pack(7).save(tmp_path / "packed")) == listed(original.pack(7))


@pytest.mark.parametrize("count", [2, 20])
def test_files_are_divided_as_they_are_or_else_by_an_index(tmp_path, count, monkeypatch):
    monkeypatch.setenv("JAXFLOW_CACHE", str(tmp_path / "home"))
    lines = [json.dumps({"n": n, "text": "é" * (n % 7)}) + "\n" for n in range(200)]
    for number, some in enumerate(np.array_split(lines, count)):
        (tmp_path / f"{number:02}.jsonl.gz").write_bytes(gzip.compress("".join(some).encode()))
    records = jf.io.read_jsonl(tmp_path / "*.gz")
    kept = records.host_filter(lambda row: bool(row["n"] % 3))
    assert listed(kept.save(tmp_path / "kept")) == [json.loads(x) for n, x in enumerate(lines) if n % 3]
    assert len({each.name.split("-")[1] for each in shards(tmp_path / "kept")}) > 1
    assert (records._stage.files._indexed is None) == (count == 20)
    numbered = records.enumerate()
    assert listed(numbered.save(tmp_path / "numbered")) == listed(numbered)


def test_a_field_that_nothing_uses_is_not_read(folder, monkeypatch):
    loaded = Dataset.load(folder)
    monkeypatch.setattr(loaded._stage.columns[1][0], "read", None)
    assert listed(loaded.map(lambda ids, _: ids.length)) == list(map(len, documents(40)))


def test_a_loaded_dataset_keeps_the_contract_and_no_file_open(tmp_path, monkeypatch):
    psutil = pytest.importorskip("psutil")
    monkeypatch.setattr(pages, "_MOST_MAPS", 2)
    loaded = Dataset.range(90).save(tmp_path)
    jf.testing.check_dataset(loaded[::9], list(range(0, 90, 9)))
    assert not [each for each in psutil.Process().open_files() if str(tmp_path) in each.path]
    assert pickle.loads(dumps(column(loaded))).read(np.array([88, 3])).tolist() == [88, 3]


def test_the_stored_dataset_of_version_1():
    loaded = Dataset.load(Path(__file__).parents[1] / "stored" / "dataset-v1")
    assert exact(loaded) == exact(stored_example())
    assert list(column(loaded).blocks) == [8, 4]


def stored_example():
    def element(n):
        record = odd_record(n)
        half = np.array([n, 0.5], jnp.bfloat16)
        return record, (half, np.bool_(n % 2), np.datetime64(int(n), "s"))

    return Dataset.zip(on_host(12).host_map(element), tokens(12))


# What is kept


def test_if_exists(tmp_path, failing):
    first, second = on_host(20).host_map(doubled), on_host(21).host_map(doubled)
    first.save(tmp_path)
    written = shards(tmp_path)
    with pytest.raises(FileExistsError, match="if_exists"):
        first.save(tmp_path)
    failing.seen.clear()
    assert len(first.save(tmp_path, if_exists="keep")) == 20 and len(failing.seen) <= 4
    with pytest.raises(jf.StateError, match=r"20 rows.*21 rows"):
        second.save(tmp_path, if_exists="keep")
    with pytest.raises(jf.StateError, match="functions"):
        on_host(20).host_map(lambda x: x * 2 + (x == 11)).save(tmp_path, if_exists="keep")
    assert shards(tmp_path) == written
    assert len(second.save(tmp_path, if_exists="replace")) == 21
    assert not set(written) & set(shards(tmp_path))


def test_keep_sees_what_no_digest_can_unless_there_is_a_version(tmp_path, failing, monkeypatch):
    on_host(20).host_map(doubled).save(tmp_path / "plain")
    on_host(20).host_map(doubled).save(tmp_path / "named", version=1)
    monkeypatch.setenv("FACTOR", "3")
    with pytest.raises(jf.StateError, match="came out differently"):
        on_host(20).host_map(doubled).save(tmp_path / "plain", if_exists="keep")
    assert on_host(20).host_map(lambda x: 1 / 0).save(tmp_path / "named", if_exists="keep", version=1)[4] == 8
    with pytest.raises(jf.StateError, match="version"):
        on_host(20).host_map(doubled).save(tmp_path / "named", if_exists="keep", version=2)


def test_a_dataset_can_replace_its_own_source_and_other_files_stay(tmp_path):
    theirs = ["notes.txt", "part-0.arrow", "_manifest.json", ".notes.txt.0123abcd.partial"]
    for name in theirs:
        (tmp_path / name).write_text(name)
    loaded = Dataset.range(30).save(tmp_path)
    shutil.copy(shards(tmp_path)[0], tmp_path / "backup")
    assert listed(loaded.map(lambda x: -x).save(tmp_path, if_exists="replace")) == list(range(0, -30, -1))
    assert [(tmp_path / name).read_text() for name in theirs] == theirs
    assert len(list(tmp_path.iterdir())) == len(theirs) + 1 + 4 + 1
    with pytest.raises(jf.MissingFileError, match="part-"):
        listed(loaded)


@pytest.mark.parametrize("kind", ["rows", "filtered", "stream", "generator"])
def test_a_failed_save_carries_on_from_its_finished_shards(tmp_path, failing, kind):
    source = Dataset.from_generator(lambda: range(2000)) if kind == "generator" else on_host(2000)
    dataset = source.host_map(doubled)
    dataset = dataset if kind == "rows" else dataset.filter(lambda x: x % 3 > 0)
    dataset = (dataset.enumerate() if kind == "stream" else dataset).with_options(
        jf.Options(chunk_bytes=2**19)
    )
    failing.fail_from(1400)
    with pytest.raises(jf.RecordError, match="not today"):
        dataset.save(tmp_path / "broken")
    with pytest.raises(jf.MissingFileError, match="not finished"):
        Dataset.load(tmp_path / "broken")
    finished = shards(tmp_path / "broken")
    failing.fail_from(10**9)
    resumed = dataset.save(tmp_path / "broken")
    assert 600 <= len(failing.seen) <= 1100
    assert finished and shards(tmp_path / "broken")[: len(finished)] == finished
    unbroken = dataset.save(tmp_path / "unbroken")
    assert listed(resumed) == listed(dataset)
    assert column(resumed).fingerprint() == column(unbroken).fingerprint()
    assert {each.name for each in (tmp_path / "broken").glob("[_.]*")} == {MANIFEST}


def test_unfinished_work_is_never_mixed_with_another_pipelines(tmp_path, failing, monkeypatch):
    dataset = on_host(40).host_map(doubled)
    Dataset.range(3).save(tmp_path / "old")
    failing.fail_from(25)
    for folder in ("new", "old"):
        with pytest.raises(jf.RecordError):
            dataset.save(tmp_path / folder, if_exists="replace")
    assert listed(Dataset.load(tmp_path / "old")) == [0, 1, 2]
    failing.fail_from(99)
    with pytest.raises(jf.StateError, match="unfinished work"):
        on_host(40).host_map(lambda x: x).save(tmp_path / "new")
    monkeypatch.setenv("FACTOR", "3")
    with pytest.raises(jf.StateError, match="came out differently"):
        dataset.save(tmp_path / "new", if_exists="keep")
    assert listed(dataset.save(tmp_path / "old", if_exists="replace")) == list(range(0, 120, 3))
    assert len(shards(tmp_path / "old")) == 4


def test_a_file_that_the_function_writes_is_no_change_but_one_that_it_reads_is(tmp_path, failing):
    log, table = tmp_path / "calls.log", tmp_path / "table.txt"
    table.write_text("1")

    def noted(x):
        with log.open("a") as file:
            print(x, file=file)
        return doubled(x) + int(table.read_text()) * (x == 12)

    for folder in ("first", "second"):
        failing.fail_from(25)
        with pytest.raises(jf.RecordError):
            on_host(40).host_map(noted).save(tmp_path / folder)
    failing.fail_from(99)
    assert on_host(40).host_map(noted).save(tmp_path / "first")[12] == 25 and 15 not in failing.seen
    table.write_text("22")
    with pytest.raises(jf.StateError, match="unfinished work"):
        on_host(40).host_map(noted).save(tmp_path / "second")


def test_lost_pieces_of_unfinished_work_are_done_again(tmp_path, failing):
    dataset = on_host(40).host_map(doubled)
    failing.fail_from(35)
    with pytest.raises(jf.RecordError):
        dataset.save(tmp_path)
    first, second, _ = shards(tmp_path)
    first.unlink()
    second.write_bytes(second.read_bytes()[:-1])
    next(tmp_path.glob("_jaxflow_*-0000002-*.json")).write_text("{")
    failing.fail_from(99)
    assert listed(dataset.save(tmp_path)) == list(range(0, 80, 2))
    assert len(shards(tmp_path)) == 4


def test_a_save_killed_while_tidying_is_finished_by_the_next(tmp_path, monkeypatch):
    from jaxflow.core.paths.local import LocalPath

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def interrupt(place):
            if (tmp_path / MANIFEST).exists():
                raise KeyboardInterrupt

        patch.setattr(LocalPath, "remove", interrupt)
        Dataset.range(9).save(tmp_path)
    assert listed(Dataset.range(9).save(tmp_path)) == list(range(9))
    assert {each.name for each in tmp_path.glob("_*")} == {MANIFEST}


def test_two_saves_in_one_folder(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        both = [pool.submit(tokens(50).save, tmp_path, if_exists="keep") for _ in range(2)]
    assert listed(both[0].result()) == listed(both[1].result()) == listed(tokens(50))

    url = f"memory://{tmp_path.name}"  # It has no locks.

    def interfere(x):
        if x == 15:
            Dataset.range(3).save(url, if_exists="replace")
        return x

    with pytest.raises(jf.StateError, match="taken over"):
        on_host(20).host_map(interfere, 1).save(url, version=1)
    assert listed(Dataset.load(url)) == [0, 1, 2]


def test_progress_is_shown(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxflow.core.progress._QUIET_SECONDS", 0)
    on_host(40).filter(lambda x: x % 2 == 0).save(tmp_path)
    assert capsys.readouterr().err.splitlines()[-1] == f"Saving {tmp_path}: 40 of 40 rows"


# What is refused


@pytest.fixture
def folder(tmp_path):
    Dataset.zip(tokens(40), on_host(40).host_map(lambda n: ("é" * int(n), np.ones((n % 2, 2))))).save(
        tmp_path
    )
    return tmp_path


def test_a_change_to_any_byte_of_a_shard_is_an_error(folder):
    shard = shards(folder)[1]
    good = shard.read_bytes()
    for at in [*range(0, len(good), 197), len(good) - 1]:
        shard.write_bytes(good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
        with pytest.raises(jf.FormatError, match=f"{shard.name} is damaged"):
            listed(Dataset.load(folder).ignore_errors())


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("harm", ["cut", "removed", "swapped"])
def test_a_shard_that_is_cut_missing_or_another(folder, harm, when):
    loaded, (other, shard, *_) = Dataset.load(folder), shards(folder)
    listed(loaded)
    if harm == "removed":
        shard.unlink()
    else:
        os.truncate(shard, 10) if harm == "cut" else shutil.copy(other, shard)
    with pytest.raises(jf.MissingFileError if harm == "removed" else jf.FormatError, match=shard.name):
        listed(loaded if when == "after" else Dataset.load(folder))
    assert len(Dataset.range(2).save(folder, if_exists="replace")) == 2


def rewrite(path, body):
    body = {name: value for name, value in body.items() if name != "crc32"}
    path.write_text(json.dumps(body | {"crc32": zlib.crc32(json.dumps(body).encode())}))


def test_a_damaged_or_newer_manifest(folder):
    path = folder / MANIFEST
    good = path.read_text()
    rewrite(path, json.loads(good) | {"version": 2})
    for attempt in (Dataset.load, lambda place: Dataset.range(2).save(place, if_exists="replace")):
        with pytest.raises(jf.FormatError, match="Upgrade"):
            attempt(folder)
    for text in ("", good[:-9], good.replace("int32", "uint8"), "[]", "[" * 100_000, "\udcff"):
        path.write_bytes(text.encode("utf-8", "surrogateescape"))
        with pytest.raises(jf.FormatError, match=MANIFEST):
            Dataset.load(folder)
    with pytest.raises(jf.FormatError, match=MANIFEST):
        Dataset.range(2).save(folder, if_exists="keep")
    assert listed(Dataset.range(2).save(folder, if_exists="replace")) == [0, 1]
    assert len(shards(folder)) == 2


def test_a_hostile_manifest_gives_an_error_or_the_right_elements(folder):
    """Each value in turn is replaced, under a checksum that is right."""
    path, expected = folder / MANIFEST, listed(Dataset.load(folder))
    good = json.loads(path.read_text())
    values = [None, -1, 0, 3, 2**40, 2**70, 1.5, True, "", "object", "../x", "[('a', 'O')]", [], [2**30], {}]
    watched = {
        "fields": good["fields"],
        "shards": good["shards"][:1],
        "rows": 0,
        "structure": good["structure"],
    }
    is_node = lambda node: not isinstance(node, dict | list)  # noqa: E731
    places = {
        keys[:depth]
        for keys, _ in jax.tree.leaves_with_path(watched, is_leaf=is_node)
        for depth in range(1, len(keys) + 1)
    }
    refused = 0
    for keys in places:
        *way, last = (getattr(key, "key", getattr(key, "idx", None)) for key in keys)
        for value in values:
            node = body = json.loads(json.dumps(good))
            for key in way:
                node = node[key]
            node[last] = value
            rewrite(path, body)
            try:
                columns = jax.tree.leaves(Dataset.load(folder)._stage.columns)
                found = [[np.asarray(row).tolist() for row in each.read(np.arange(40))] for each in columns]
            except jf.FormatError:
                refused += 1
            else:
                assert [(a, (b, c)) for a, b, c in zip(*found, strict=True)] == expected, (keys, value)
    assert refused > len(places) * 8


def test_a_manifest_cannot_name_a_file_to_read_or_remove(folder):
    (folder / "precious").write_text("mine")
    body = json.loads((folder / MANIFEST).read_text())
    body["shards"][0]["name"] = "precious"
    rewrite(folder / MANIFEST, body)
    with pytest.raises(jf.FormatError, match="precious"):
        Dataset.load(folder)
    Dataset.range(2).save(folder, if_exists="replace")
    assert (folder / "precious").read_text() == "mine"


# On S3


@pytest.mark.slow
def test_a_bucket(bucket, failing, monkeypatch):
    monkeypatch.setattr(writing, "BLOCK_BYTES", 2**18)
    monkeypatch.setattr(writing, "SHARD_BYTES", 2**28)
    url, options, rows = bucket / "tokens", {"storage_options": bucket.options}, documents(400, 4000)
    bucket.put("tokens/README", b"mine")
    dataset = Dataset.zip(tokens(400, 4000), on_host(400).host_map(doubled))
    failing.fail_from(250)
    with pytest.raises(jf.RecordError):
        dataset.save(url, **options)
    failing.fail_from(999)
    dataset.save(url, **options)
    assert len(failing.seen) <= 204
    names = bucket.system.ls(url)
    size = sum(map(bucket.system.size, names))
    assert len(names) == 6

    def fetched(read):
        bucket.requests.clear()
        return read(Dataset.load(url, **options)), bucket.fetched_bytes / size

    lengths, share = fetched(lambda loaded: measure_of(loaded._stage, 0)(np.arange(400)).tolist())
    assert lengths == list(map(len, rows)) and share < 0.03
    row, share = fetched(lambda loaded: loaded[123])
    assert (row[0].tolist(), row[1]) == (rows[123].tolist(), 246) and share < 0.02
    packed = tokens(400, 4000).pack(2048)
    assert fetched(lambda loaded: len(loaded.map(lambda x, _: x).pack(2048).shuffle())) == (len(packed), ANY)
    assert bucket.fetched_bytes == bucket.system.size(f"{url}/{MANIFEST}")
    row, share = fetched(lambda loaded: loaded.map(lambda x, _: x).pack(2048)[200])
    assert row["tokens"].tolist() == packed[200]["tokens"].tolist() and share < 0.03
    rows_of, share = fetched(lambda loaded: listed(loaded.map(lambda x, _: x).pack(2048).block_shuffle(100)))
    assert sorted(map(str, rows_of)) == sorted(map(str, listed(packed))) and share < 1.1
    bucket.faults += ["503", "drop"]
    for order in (lambda each: each, lambda each: each.block_shuffle(100)):
        elements, share = fetched(lambda loaded, order=order: listed(order(loaded)))
        assert sorted(elements) == sorted(listed(dataset)) and share < 1.1

    loaded, shard = dataset.save(url, if_exists="keep", **options), names[-1]
    good = bucket.system.cat_file(shard)
    assert pa.ipc.open_file(good).read_all()["1"].to_pylist() == list(range(600, 800, 2))
    bucket.system.pipe_file(shard, good[:5000] + b"!" + good[5001:])
    for each in (loaded, Dataset.load(url, **options)):
        with pytest.raises(jf.FormatError, match=shard):
            listed(each)
    bucket.system.rm(shard)
    with pytest.raises(jf.MissingFileError, match=shard):
        Dataset.load(url, **options)
    assert listed(Dataset.range(2).save(url, if_exists="replace", **options)) == [0, 1]
    assert len(bucket.system.ls(url)) == 4
