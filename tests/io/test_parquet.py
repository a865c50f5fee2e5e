"""Parquet, in memory and by row group, against pyarrow's own reading."""

import datetime
import decimal
import threading

import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Spec
from jaxflow.core.paths.local import LocalFile
from jaxflow.io import parquet, read_parquet
from jaxflow.io.parquet_footer import parse_footer

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
both_ways = pytest.mark.parametrize("lazy", [False, True], ids=["loaded", "lazy"])


def nested(value):
    is_array = isinstance(value, np.ndarray) and value.ndim
    return [nested(each) for each in value] if is_array else value.item() if hasattr(value, "item") else value


def columns(dataset, **run):
    rows = list(dataset.as_numpy_iterator(**run))
    return {name: [nested(row[name]) for row in rows] for name in dataset.element_spec}


def write(folder, *tables, **options):
    for number, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"{number:03}.parquet", **{"row_group_size": 2} | options)
    return folder


def numbered(start, stop):
    return {"id": np.arange(start, stop), "text": [f"row {n} " * 20 for n in range(start, stop)]}


@pytest.fixture
def fetched(monkeypatch):
    """The ranges read from local files."""
    ranges, read = [], LocalFile.read_apart
    monkeypatch.setattr(
        LocalFile, "read_apart", lambda file, wanted: ranges.extend(wanted) or read(file, wanted)
    )
    return ranges


def test_every_type_reads_alike_either_way(tmp_path):
    point = pa.list_(pa.float32(), 2)
    table = {
        "id": [2**40, 1, 2],
        "gap": [1, 2, None],
        "flag": [True, False, True],
        "text": pa.array(["a", None, "é"]).dictionary_encode(),
        "bytes": [b"\0", b"", None],
        "day": [datetime.date(2024, 1, 31), None, datetime.date(1970, 1, 1)],
        "price": [decimal.Decimal("1.25"), None, decimal.Decimal(3)],
        "nothing": [None] * 3,
        "tokens": [[1, 2], None, []],
        "words": [[], [], ["a", "b"]],
        "point": pa.array([[1, 2], [3, 4], [5, 6]], point),
        "points": pa.array([[[1, 2]], [], [[3, 4], [5, 6]]], pa.list_(point)),
        "deep": [[[1], [2, 3]], [[4, 5], [6, 7]], []],
        "deeper": [[[[1], []], [[2]]], [[]], [[[3]]]],
        "box": [
            {"side": 1, "tag": {"name": "x"}},
            {"side": 2, "tag": None},
            {"side": 3, "tag": {"name": "z"}},
        ],
        "turns": [[{"role": "user", "ids": [1]}, {"role": "bot", "ids": [2, 3]}], [], None],
        "counts": pa.array([[("a", 1), ("b", 2)], [], [("c", 3)]], pa.map_(pa.string(), pa.int32())),
    }
    expected = {name: table[name] for name in ("id", "flag", "words", "deep", "deeper", "day")} | {
        "gap": [1, 2, np.nan],
        "text": ["a", "", "é"],
        "bytes": [b"\0", b"", b""],
        "price": [1.25, np.nan, 3],
        "nothing": [np.nan] * 3,
        "tokens": [[1, 2], [], []],
        "point": table["point"].to_pylist(),
        "points": table["points"].to_pylist(),
        "box.side": [1, 2, 3],
        "box.tag.name": ["x", "", "z"],
        "turns.role": [["user", "bot"], [], []],
        "turns.ids": [[[1], [2, 3]], [], []],
        "counts.key": [["a", "b"], [], ["c"]],
        "counts.value": [[1, 2], [], [3]],
    }
    loaded, lazy = (read_parquet(write(tmp_path, table), lazy=each) for each in (False, True))
    assert loaded.element_spec == lazy.element_spec
    for dataset in loaded, lazy:
        np.testing.assert_equal(columns(dataset), expected)
    jagged = read_parquet(tmp_path, columns=["deep"], lazy=True)
    assert [nested(np.asarray(row["deep"])) for row in jagged] == expected["deep"]
    some = read_parquet(tmp_path, columns=["counts.value", "turns"], lazy=True)
    assert columns(some) == {name: expected[name] for name in ("counts.value", "turns.role", "turns.ids")}


@both_ways
def test_shards_as_they_come(tmp_path, lazy):
    write(
        tmp_path,
        {},
        {"x": [1, 2, 3], "y": ["a", "b", "c"], "z": pa.array([1, 2, 3], pa.int8())},
        {"x": pa.array([], pa.string()), "y": []},
        {"z": [300], "y": pa.array(["d"], pa.large_string()), "x": [4.5]},
        {"y": [None], "x": [5], "z": [None]},
    )
    dataset = read_parquet(tmp_path, lazy=lazy)
    assert dataset.element_spec == {"x": Spec((), "float64"), "y": Spec((), str), "z": Spec((), "float64")}
    expected = {"x": [1, 2, 3, 4.5, 5], "y": [*"abcd", ""], "z": [1, 2, 3, 300, np.nan]}
    np.testing.assert_equal(columns(dataset), expected)
    assert columns(read_parquet(tmp_path / "002.parquet", lazy=lazy).block_shuffle(4)) == {"x": [], "y": []}


@both_ways
@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"y": [1]}, "has the columns"),
        ({"x": ["a"]}, "column 'x' has the type"),
        ({"x": [2**60 + 1]}, "not fit"),
    ],
)
def test_shards_that_differ_are_named(tmp_path, lazy, later, message):
    with pytest.raises(jf.FormatError, match=rf"001\.parquet.*{message}"):
        columns(read_parquet(write(tmp_path, {"x": [0.5]}, later), lazy=lazy))


@pytest.mark.parametrize(
    ("values", "spec", "expected"),
    [
        (pa.array([1, 2, 3, None]), Spec((), "float32"), [1, 2, 3, np.nan]),
        (pa.array([[1], [], [2], [3, None]]), Spec((None,), "float64"), [[1], [], [2], [3, np.nan]]),
    ],
)
def test_a_gap_that_the_footer_hides_names_element_spec(tmp_path, values, spec, expected):
    write(tmp_path, {"x": values}, write_statistics=False)
    dataset, found = read_parquet(tmp_path, lazy=True), []
    assert dataset.element_spec["x"].dtype == np.int64
    with pytest.raises(jf.DataError, match=r"(?s)000\.parquet: column 'x' has a gap.*element_spec"):
        found.extend(nested(row["x"]) for row in dataset.ignore_errors().as_numpy_iterator())
    with pytest.raises(jf.DataError):
        found[:] = []
        found.extend(nested(row["x"]) for row in dataset.as_numpy_iterator())
    assert found == expected[:3]
    declared = read_parquet(tmp_path, lazy=True, element_spec={"x": spec})
    assert declared.element_spec == {"x": spec}
    np.testing.assert_equal(columns(declared)["x"], expected)


@both_ways
def test_element_spec_gives_shapes_and_never_changes_a_value(tmp_path, lazy):
    write(tmp_path, {"x": [[[1, 2]], [[3, 4]]], "n": [-1, 16777217], "f": [1.0, 2.5], "s": ["a", "b"]})
    dataset = read_parquet(
        tmp_path, lazy=lazy, element_spec={"x": Spec((1, 2), "uint8"), "s": Spec((), bytes)}
    )
    arrays = dataset.to_arrays()
    assert (arrays["x"].dtype, arrays["x"].tolist()) == (np.uint8, [[[1, 2]], [[3, 4]]])
    assert list(arrays["s"]) == [b"a", b"b"]
    for name, spec, message in [
        ("x", Spec((1, 3), "int64"), "a list of 2"),
        ("x", Spec((None,), "int64"), "has the type"),
        ("n", Spec((), "uint64"), "value -1"),
        ("n", Spec((), "float32"), "value 16777217"),
        ("f", Spec((), "int32"), "value 2.5"),
        ("s", Spec((), "int32"), "has the type"),
        ("other", Spec((), "int32"), "names 'other'"),
        ("n", "int32", "jf.Spec"),
    ]:
        with pytest.raises(jf.Error, match=message):
            columns(read_parquet(tmp_path, lazy=lazy, element_spec={name: spec}))


def test_only_footers_and_chosen_columns_are_read_and_each_row_group_once(tmp_path, fetched):
    write(tmp_path, numbered(0, 2000), numbered(2000, 3500), row_group_size=250, compression="none")
    dataset = read_parquet(tmp_path, columns=["id"], lazy=True)
    assert (len(dataset), len(fetched)) == (3500, 2)
    fetched.clear()
    order = columns(dataset.block_shuffle(600), seed=1)["id"]
    assert len(fetched) == 14
    assert sum(stop - start for start, stop in fetched) < 12 * 3500
    assert sorted(order) == list(range(3500))
    assert order == columns(read_parquet(tmp_path).block_shuffle(600), seed=1)["id"]
    with pytest.warns(UserWarning, match="block_shuffle"):
        whole = dataset.shuffle()
    assert columns(whole) == columns(read_parquet(tmp_path, columns=["id"]).shuffle())


def test_footers_are_read_together_and_fetched_again_if_too_many(tmp_path, monkeypatch):
    write(tmp_path, *(numbered(n, n + 1) for n in range(13)))
    meeting, opened = threading.Barrier(2, timeout=20), parquet.ParquetFile

    def open_in_company(file, guess):
        if file.location.name in ("001.parquet", "002.parquet"):
            meeting.wait()
        return opened(file, 16)

    monkeypatch.setattr(parquet, "ParquetFile", open_in_company)
    monkeypatch.setattr(parquet, "_FOOTERS_KEPT", 0)
    assert columns(read_parquet(tmp_path, lazy=True))["id"] == list(range(13))


def test_a_table_too_large_for_memory_names_lazy(tmp_path, monkeypatch):
    write(tmp_path, {"zeros": np.zeros(100_000)}, row_group_size=10**6)
    monkeypatch.setattr(parquet, "memory_limit", lambda: 10**6)
    with pytest.raises(jf.DataError, match="lazy=True"):
        read_parquet(tmp_path)
    assert len(read_parquet(tmp_path, lazy=True)) == 100_000


def test_a_damaged_row_group_is_named_and_can_be_skipped(tmp_path):
    path = write(tmp_path, numbered(0, 6), write_page_checksum=True) / "000.parquet"
    chunk, data = pq.read_metadata(path).row_group(1).column(0), bytearray(path.read_bytes())
    data[chunk.data_page_offset - 2] ^= 1
    path.write_bytes(data)
    dataset = read_parquet(path, lazy=True)
    with pytest.raises(jf.FormatError, match=r"000\.parquet, row group 1, is damaged"):
        columns(dataset)
    assert columns(dataset.ignore_errors())["id"] == [0, 1, 4, 5]
    write(tmp_path, numbered(0, 7))
    with pytest.raises(jf.FormatError, match=r"000\.parquet changed"):
        columns(dataset.ignore_errors())


@pytest.mark.parametrize("version", ["1.0", "2.6"])
def test_a_footer_is_read_as_by_pyarrow(tmp_path, version):
    table = numbered(0, 300) | {"gap": [None, 1, 2] * 100, "flags": [[True]] * 300}
    options = {"version": version, "write_page_index": True, "sorting_columns": [pq.SortingColumn(0)]}
    path = write(tmp_path, table, **options) / "000.parquet"
    metadata = pq.read_metadata(path)
    footer = parse_footer(path.read_bytes()[-8 - metadata.serialized_size : -8])
    assert footer.counts.tolist() == [2] * 150
    for group, column in np.ndindex(150, 4):
        chunk = metadata.row_group(group).column(column)
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        sizes = chunk.num_values, chunk.total_uncompressed_size, chunk.statistics.null_count
        assert footer.chunks[group, column].tolist() == (start, start + chunk.total_compressed_size, *sizes)
    assert columns(read_parquet(path))["id"] == list(range(300))


@both_ways
def test_a_damaged_footer_is_an_error_of_ours(tmp_path, lazy):
    path = (
        write(tmp_path, {"id": [1, 2, None], "tokens": [[1, 2], [], [3]]}, store_schema=False) / "000.parquet"
    )
    data, rng, refused = path.read_bytes(), np.random.default_rng(lazy), 0
    for at in range(len(data) - pq.read_metadata(path).serialized_size - 8 + lazy, len(data), 3):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.integers(8)]) + data[at + 1 :])
        try:
            columns(read_parquet(path, lazy=lazy))
        except jf.Error:
            refused += 1
    assert refused > 50


def test_a_partitioned_folder_at_a_url(tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    table = pa.table({"x": [1.5, 2.5, 3.5, 4.5], "label": [10, 2, 10, 2], "town": ["a b", "a/c", "a", None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["label", "town"])
    url = f"memory://{tmp_path.name}"
    memory.put(str(tmp_path), url, recursive=True)
    expected = pq.read_table(tmp_path, schema=table.schema).to_pydict()
    expected["town"] = [town or "" for town in expected["town"]]
    assert columns(read_parquet(url)) == columns(read_parquet(url, lazy=False)) == expected
    assert columns(read_parquet(url, columns=["label"])) == {"label": expected["label"]}


@pytest.mark.slow
def test_a_bucket_is_read_once_through_faults(tmp_path, bucket):
    write(tmp_path, numbered(0, 4000), numbered(4000, 6000), row_group_size=1000, compression="none")
    for path in tmp_path.iterdir():
        bucket.put(path.name, path.read_bytes())
    dataset = read_parquet(bucket / "*.parquet", storage_options=bucket.options).block_shuffle(2000)
    expected = columns(read_parquet(tmp_path).block_shuffle(2000))
    assert columns(dataset) == expected
    assert bucket.fetched_bytes < 1.05 * sum(path.stat().st_size for path in tmp_path.iterdir())
    bucket.faults += ["503", "drop"]
    assert columns(dataset) == expected
    assert not bucket.faults


@pytest.mark.slow
def test_lazy_parquet_keeps_the_contract(tmp_path):
    write(tmp_path, numbered(0, 5), numbered(5, 12))
    jf.testing.check_dataset(read_parquet(tmp_path, lazy=True).block_shuffle(4).batch(5))


@pytest.mark.parametrize("order", [lambda d: d, lambda d: d.block_shuffle(600).repeat(2).batch(64)])
def test_a_column_that_a_map_drops_is_not_fetched(tmp_path, fetched, order):
    table = numbered(0, 2000) | {"tokens": [[7] * 9] * 2000, "when": np.arange(2000).astype("M8[ms]")}
    write(tmp_path, table, row_group_size=250, compression="none")
    lazy, loaded = (order(read_parquet(tmp_path, lazy=each)) for each in (True, False))
    expected = columns(loaded.map(lambda row: {"id": row["id"] + 1}))
    dropping = lazy.map(lambda row: {"id": row["id"] + 1})
    for dataset, reads_text in (dropping, False), (dropping.ignore_errors(), True):
        fetched.clear()
        assert columns(dataset) == expected
        assert (sum(stop - start for start, stop in fetched) > 100_000) == reads_text
    first, second = (columns(each.map(lambda row: {"text": row["text"]})) for each in (lazy, loaded))
    assert first == second
