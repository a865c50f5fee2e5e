"""A user's own format, through `jf.Source`."""

import dataclasses
import importlib
import os
import sqlite3
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset, Spec

SIZE = 10
TABLE = np.arange(SIZE * 2, dtype="float32").reshape(SIZE, 2)


class Made(jf.Source):
    def __init__(self, spec, read, blocks=None, size=SIZE):
        self.spec, self._read, self.blocks, self.size = spec, read, blocks, size

    def __len__(self):
        return self.size

    def read(self, indices):
        return self._read(indices)


def listed(source):
    dataset = source if isinstance(source, Dataset) else Dataset.from_source(source)
    return [np.asarray(element).tolist() for element in dataset.as_numpy_iterator()]


def test_a_source_is_shuffled_and_batched_like_its_arrays():
    source = Made(
        {"x": Spec((2,), "float32"), "y": Spec((), "int64")}, lambda at: {"x": TABLE[at], "y": at * 3}
    )
    arrays = Dataset.from_tensor_slices({"x": TABLE, "y": np.arange(SIZE) * 3})
    found, expected = (
        each.shuffle().batch(5).to_arrays(seed=1) for each in (Dataset.from_source(source), arrays)
    )
    for name in "xy":
        np.testing.assert_array_equal(found[name], expected[name])


def test_any_object_with_a_spec_a_length_and_read_is_a_source():
    @dataclasses.dataclass
    class Doubles:
        spec = Spec((), "int64")

        def __len__(self):
            return 3

        def read(self, indices):
            return 2 * indices

    class Records(Doubles):
        def __getitem__(self, index):
            return -index

    assert listed(Doubles()) == [0, 2, 4]
    assert listed(Records()) == [0, -1, -2]


def test_an_empty_source_is_never_read():
    assert listed(Made(Spec((), "int32"), None, [], 0)) == []


def counts(indices):
    return [list(range(index)) for index in indices]


@pytest.mark.parametrize(
    "read",
    [
        counts,
        lambda at: [np.arange(index, dtype="int32") for index in at],
        lambda at: jf.Ragged.from_list([np.array(row, "int32") for row in counts(at)]),
    ],
)
@pytest.mark.parametrize("blocks", [None, [1, 4, 5]])
def test_fields_of_varying_size(read, blocks):
    dataset = Dataset.from_source(Made(Spec((None,), "int32"), read, blocks))
    assert listed(dataset) == counts(range(SIZE))
    assert {row.dtype.name for row in dataset.as_numpy_iterator()} == {"int32"}
    packed = [row["tokens"].tolist() for row in dataset.pack(45).as_numpy_iterator()]
    assert packed == [[token for row in counts(range(SIZE)) for token in row]]
    assert next(dataset.padded_batch(3).as_numpy_iterator()).length.tolist() == [0, 1, 2]


@pytest.mark.parametrize("wrap", [list, np.array, lambda rows: np.array(rows, object)])
@pytest.mark.parametrize("kind", [str, bytes])
def test_text(wrap, kind):
    words = [f"w{n}" if kind is str else b"w%d" % n for n in range(SIZE)]
    dataset = Dataset.from_source(Made(Spec((), kind), lambda at: wrap([words[n] for n in at])))
    found = list(dataset.as_numpy_iterator())
    assert found == words
    assert {type(word) for word in found} == {kind}


@pytest.mark.parametrize(
    "read",
    [lambda at: jnp.asarray(TABLE[at]), lambda at: TABLE[at].astype(">f4"), lambda at: TABLE[at].tolist()],
)
def test_other_kinds_of_array(read):
    dataset = Dataset.from_source(Made(Spec((2,), "float32"), read))
    assert listed(dataset.map(lambda x: x + 1)) == (TABLE + 1).tolist()


def test_read_is_called_once_for_each_block_with_its_rows():
    calls = []

    def read(indices):
        calls.append(indices.tolist())
        return indices * 10

    dataset = Dataset.from_source(Made(Spec((), "int64"), read, blocks=np.array([3, 0, 4, 3])))
    assert dataset.at(np.array([9, 0, 7, 2, 9])).tolist() == [90, 0, 70, 20, 90]
    assert calls == [[0, 2], [9, 7, 9]]


@pytest.mark.parametrize("varies", [False, True])
def test_the_pipeline_cannot_write_into_the_source(varies):
    table = TABLE.copy()

    def read(indices):
        return [table[index] for index in indices] if varies else table[indices[0] : indices[-1] + 1]

    def bump(row):
        row += 1
        return row

    dataset = Dataset.from_source(Made(Spec((None if varies else 2,), "float32"), read))
    assert listed(dataset.host_map(bump)) == (TABLE + 1).tolist()
    for reader in (dataset, dataset.batch(5)):
        for element in reader.as_numpy_iterator():
            if element.flags.writeable:
                element += 1
    np.testing.assert_array_equal(table, TABLE)
    assert table.flags.writeable


def test_a_source_may_change_the_indices_that_it_is_given():
    def read(indices):
        rows = indices.copy()
        indices[:] = 0
        return rows

    dataset = Dataset.from_source(Made(Spec((), "int64"), read))
    assert listed(Dataset.zip(dataset, dataset)) == [[n, n] for n in range(SIZE)]


def damaged(indices):
    if 4 in indices:
        raise OSError("bad sector")
    return indices


def test_an_error_in_read_names_the_rows_and_can_be_skipped():
    dataset = Dataset.from_source(Made(Spec((), "int64"), damaged))
    with pytest.raises(
        jf.RecordError, match=r"Made.read\(\) failed on rows 3, 4: OSError: bad sector"
    ) as caught:
        dataset.at(np.array([3, 4]))
    assert isinstance(caught.value.__cause__, OSError)
    assert listed(dataset.ignore_errors()) == [0, 1, 2, 3, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("spec", "read", "message"),
    [
        (Spec((), "int64"), lambda at: np.append(at, 0), r"it has \d+ rows for \d+ indices"),
        (Spec((), "int32"), lambda at: at, "its dtype is int64"),
        (Spec((3,), "float32"), lambda at: TABLE[at], r"a row has shape \(2,\)"),
        (Spec((), "int64"), lambda at: None, "it is None"),
        (Spec((), "int64"), lambda at: {"x": at}, "not an array"),
        ({"x": Spec((), "int64")}, lambda at: [{"x": n} for n in at], "lacks the structure"),
        ({"x": Spec((), "int64")}, lambda at: {"x": at, "y": at}, "lacks the structure"),
        ({"x": Spec((), str)}, lambda at: {"x": [b"a"] * len(at)}, r"field \['x'\].*a row is b'a'"),
        (Spec((), str), lambda at: [None] * len(at), "it holds None"),
        (Spec((), "int8"), lambda at: [300] * len(at), "a row is 300"),
        (Spec((None,), "int32"), lambda at: [[0.5]] * len(at), r"a row is \[0.5\]"),
        (Spec((None,), "int32"), lambda at: [at] * len(at), "its dtype is int64"),
        (Spec((2,), "int32"), lambda at: [[]] * len(at), r"a row has shape \(0,\)"),
    ],
)
def test_a_batch_that_breaks_the_protocol_is_an_error_that_cannot_be_skipped(spec, read, message):
    with pytest.raises(jf.DataError, match=message):
        list(Dataset.from_source(Made(spec, read)).ignore_errors().as_numpy_iterator())


@pytest.mark.parametrize("spec", [None, {}, ((2,), "float32"), {"x": np.float32}, Spec((), object)])
def test_a_bad_spec_is_refused(spec):
    with pytest.raises(jf.UsageError, match=r"Made.spec must be a jf.Spec"):
        Dataset.from_source(Made(spec, None))


def test_a_missing_spec_is_refused():
    source = Made(None, None)
    del source.spec
    with pytest.raises(jf.UsageError, match="Made has no spec"):
        Dataset.from_source(source)


@pytest.mark.parametrize("blocks", [5, [5.0, 5.0], [11, -1], [[5, 5]], lambda: [10], [0, 5], [4, 4]])
def test_bad_blocks_are_refused(blocks):
    with pytest.raises(
        jf.Error, match=r"Made.blocks (must be a list|add up to \d+ rows, but its length is 10)"
    ):
        Dataset.from_source(Made(Spec((), "int64"), None, blocks))


def test_a_cache_sees_one_changed_row_behind_a_connection(tmp_path):
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.execute("create table t (x)")
    database.executemany("insert into t values (?)", [(0,)] * 5000)

    def read(indices):
        return np.array(database.execute("select x from t").fetchall())[indices, 0]

    def cached():
        return Dataset.from_source(Made(Spec((), "int64"), read, size=5000)).cache(tmp_path / "c").to_arrays()

    assert cached().sum() == 0
    written = os.stat(tmp_path / "c").st_mtime_ns
    assert cached().sum() == 0
    assert os.stat(tmp_path / "c").st_mtime_ns == written
    database.execute("update t set x = 7 where rowid = 4322")
    assert cached().sum() == 7
    database.close()


def test_a_source_with_damaged_rows_can_be_cached(tmp_path):
    dataset = Dataset.from_source(Made(Spec((), "int64"), damaged)).ignore_errors()
    assert listed(dataset.cache(tmp_path / "c")) == [0, 1, 2, 3, 5, 6, 7, 8, 9]


FORMAT = """
import numpy as np
import jaxflow as jf

class Rare(jf.Source):
    spec = jf.Spec((), "int64")
    def __init__(self, stamp, values, log):
        self.stamp, self.values, self.log = stamp, values, log
    def __len__(self):
        return len(self.values)
    def read(self, indices):
        self.log.extend(indices)
        return self.values[indices] + (indices == 4321) * {extra}
    def fingerprint(self):
        return self.stamp
"""


def test_a_fingerprint_stands_for_the_rows_and_the_class_counts_too(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    values, log = np.zeros(5000, "int64"), []

    def total(stamp, extra):
        (tmp_path / "rare_format.py").write_text(FORMAT.format(extra=extra))
        importlib.invalidate_caches()
        source = importlib.import_module("rare_format").Rare(stamp, values, log)
        del sys.modules["rare_format"]
        log.clear()
        return Dataset.from_source(source).cache(tmp_path / "c").to_arrays().sum()

    assert total("a", 0) == total("a", 0) == 0
    assert len(log) < 1000
    values[1234] = 1
    assert total("b", 0) == 1
    assert total("b", 10) == 11
    with pytest.raises(jf.UsageError, match=r"Rare.fingerprint\(\) must return a string"):
        total(3, 10)


def test_a_version_spares_a_source_without_a_fingerprint_from_being_read(tmp_path):
    asked = []

    class Numbers(jf.Source):
        spec = jf.Spec((), "int64")

        def __len__(self):
            return 5

        def read(self, indices):
            asked.extend(indices.tolist())
            return indices

    for version, reads in [(1, 5), (1, 0), (2, 5)]:
        asked.clear()
        cached = jf.Dataset.from_source(Numbers()).cache(tmp_path / "c", version=version)
        assert cached.to_arrays().tolist() == list(range(5)) and len(asked) == reads
