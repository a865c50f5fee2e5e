"""`cache(filename)`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.data.saved.cache_file import open_columns
from jaxflow.data.sources.columns import Columns
from tests.data.pipelines import X, listed

STORED = Path(__file__).parents[1] / "stored" / "cache-v1.bin"


def every_kind():
    words = jf.Ragged.from_list([["a"], [], ["é", ""]])
    return Dataset.from_tensor_slices(
        {"x": X[:3], "id": np.array([2**40, 1, 2]), "name": ["a", "", "ç\0"], "raw": [b"\xff", b"", b"b"]},
        (jf.Ragged.from_list([[1], [], [2, 3]]), words, np.array(["2020-01-01"] * 3, "M8[D]")),
    )


def test_every_kind_of_field_comes_back(tmp_path):
    cached = every_kind().cache(tmp_path / "new" / "cache")
    assert listed(cached) == listed(every_kind()) and cached.element_spec == every_kind().element_spec
    assert listed(Dataset.range(5).batch(2).cache(tmp_path / "short")[::-1]) == [[4], [2, 3], [0, 1]]
    assert listed(Dataset.range(0).cache(tmp_path / "empty")) == []


def test_a_version_1_file_still_opens():
    stored = every_kind()._then(Columns(open_columns(STORED, None)))
    assert listed(stored) == listed(every_kind())


def test_the_file_is_reused_until_anything_changes(tmp_path):
    path, text, calls = tmp_path / "cache", tmp_path / "offset.txt", []
    text.write_text("100")

    def build(x=X, scale=2.0, table=X[0], extra=1):
        def add(row):
            calls.append(1)
            return row + extra + int(text.read_text())

        calls.clear()
        dataset = Dataset.from_tensor_slices(x).map(lambda row: row * scale + table).host_map(add)
        assert listed(dataset.cache(path)) == (x * scale + table + extra + int(text.read_text())).tolist()
        return len(calls) >= len(x)

    assert build() and not build()
    for change in [{"x": X + 1}, {"scale": 3.0}, {"table": X[1]}, {"extra": 2}]:
        assert build(**change) and not build(**change) and build()
    text.write_text("2000")
    assert build() and not build()
    path.write_bytes(path.read_bytes()[:-1])
    assert build() and not build()


def test_changed_source_files_are_noticed(tmp_path):
    for value in (1, 22):
        np.save(tmp_path / "x.npy", np.full(3, value))
        (tmp_path / "a.txt").write_text(str(value))
        mapped = Dataset.from_source(np.load(tmp_path / "x.npy", mmap_mode="r"))
        named = Dataset.from_tensor_slices([str(tmp_path / "a.txt")]).host_map(
            lambda name: int(Path(name).read_text())
        )
        assert (
            listed(mapped.cache(tmp_path / "one")) == listed(named.cache(tmp_path / "two")) * 3 == [value] * 3
        )


def test_a_failed_pass_leaves_no_cache_and_other_files_are_not_overwritten(tmp_path):
    with pytest.raises(jf.RecordError):
        Dataset.range(5).host_map(lambda x: 1 // (int(x) - 3)).cache(tmp_path / "cache")
    assert list(tmp_path.iterdir()) == []
    shutil.copy(__file__, tmp_path / "precious")
    with pytest.raises(jf.FormatError, match="left alone"):
        Dataset.range(5).cache(tmp_path / "precious")


def test_many_fields_need_few_files(tmp_path):
    resource = pytest.importorskip("resource")
    fields = {f"field {n}": np.arange(20_000 if n < 2 else 3) % 3 + n for n in range(500)}
    data = Dataset.from_tensor_slices(
        {name: jf.Ragged.from_list([x, x[:2], x]) for name, x in fields.items()}
    )
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(256, limits[0]), limits[1]))
    try:
        cached = data.cache(tmp_path / "cache")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert listed(cached) == listed(data)


def test_what_a_killed_writer_left_is_cleared_even_if_the_cache_is_reused(tmp_path):
    for _ in range(2):
        (tmp_path / ".cache[1].0123abcd.partial").write_bytes(b"JAXFLOWC")
        Dataset.range(3).cache(tmp_path / "cache[1]")
        assert [path.name for path in tmp_path.iterdir()] == ["cache[1]"]


def test_a_deep_header_is_refused(tmp_path):
    (tmp_path / "cache").write_bytes(b"JAXFLOWC" + (10**5).to_bytes(8, "little") + b"[" * 10**5)
    with pytest.raises(jf.FormatError, match="more than 200 deep"):
        Dataset.range(3).cache(tmp_path / "cache")


def test_a_cache_of_a_cache_is_reused(tmp_path):
    stamps = set()
    for _ in range(2):
        Dataset.range(3).cache(tmp_path / "a").host_map(np.sqrt).cache(tmp_path / "b")
        stamps.add((tmp_path / "b").stat().st_mtime_ns)
    assert len(stamps) == 1
