import gzip
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxflow as jf
from jaxflow.core.paths import fetching
from jaxflow.io import compression, framing, indexes, shards, spans
from tests.data.pipelines import plain

zstandard = pytest.importorskip("zstandard")
PACKS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "gzip members": lambda data: gzip.compress(data[:50]) + gzip.compress(data[50:]),
    "zstd frames": lambda data: (
        b"P*M\x18\1\0\0\0?" + zstandard.compress(data[:50]) + zstandard.compress(data[50:])
    ),
}
ROWS = [{"id": n, "text": "é\u2028\x85\n" * (n % 7) ** 2} for n in range(60)]


def lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows).encode()


def rows_of(dataset):
    return [plain(row) for row in dataset.as_numpy_iterator()]


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(fetching, "_FIRST_PIECES", (7, 30))
    for module, name in [
        (fetching, "_PIECE_BYTES"),
        (compression, "_FIRST_BYTES"),
        (compression, "_PIECE_BYTES"),
        (framing, "_MAPPED_BYTES"),
        (spans, "_BLOCK_BYTES"),
        (spans, "_MOST_IN_MEMORY"),
    ]:
        monkeypatch.setattr(module, name, 190)


@pytest.fixture
def builds(monkeypatch):
    """The names of the files that are indexed."""
    names, build = [], indexes._built
    monkeypatch.setattr(
        indexes, "_built", lambda file, *rest: names.append(file.location.name) or build(file, *rest)
    )
    return names


@pytest.fixture
def corpus(file_of, tmp_path):
    def write(pack):
        file_of(pack(b"\xef\xbb\xbf" + lines(ROWS[:20], "\r\n\r\n")), "0.jsonl")
        file_of(pack(b""), "1.jsonl")
        file_of(pack(b"\n \n" + lines([dict(reversed(row.items())) for row in ROWS[20:40]])[:-1]), "2.jsonl")
        file_of(b"", "3.jsonl")
        file_of(pack(lines(ROWS[40:], "\r")), "4.jsonl")
        return tmp_path / "*.jsonl"

    return write


@pytest.mark.filterwarnings("ignore:shuffle")
@pytest.mark.parametrize("pack", PACKS)
def test_files_as_they_come(corpus, pack, tiny_pieces):
    data = jf.io.read_jsonl(corpus(PACKS[pack]))
    assert rows_of(data) == ROWS and len(data) == 60
    assert rows_of(data[::-1]) == ROWS[::-1] and plain(data[41]) == ROWS[41]
    for shuffled in (data.shuffle(), data.block_shuffle(8), data.block_shuffle(8, 3)):
        found = rows_of(shuffled)
        assert found != ROWS and sorted(found, key=lambda row: row["id"]) == ROWS


@pytest.mark.parametrize("pack", ["plain", "gzip"])
def test_reading_in_order_resumes_anywhere_and_needs_no_index(corpus, pack, tiny_pieces, builds):
    pattern = corpus(PACKS[pack])
    iterator = jf.io.read_jsonl(pattern).as_numpy_iterator()
    for position in range(61):
        resumed = jf.io.read_jsonl(pattern).as_numpy_iterator()
        resumed.set_state(json.loads(json.dumps(iterator.get_state())))
        assert [row["id"] for row in resumed] == list(range(position, 60))
        next(iterator, None)
    assert len(jf.io.read_jsonl(pattern).take(5)) == 5
    assert len(rows_of(jf.io.read_jsonl(pattern).ignore_errors().shuffle(5))) == 60
    assert not builds


def test_a_state_of_other_files_is_refused(file_of):
    state = jf.io.read_jsonl(file_of(lines(ROWS))).as_numpy_iterator().get_state()
    with pytest.raises(jf.StateError, match="read_jsonl"):
        jf.io.read_jsonl(file_of(lines(ROWS[1:]))).as_numpy_iterator().set_state(state)


def test_an_index_is_built_once_and_again_for_what_changed(corpus, builds, file_of, monkeypatch, tmp_path):
    monkeypatch.setenv("JAXFLOW_CACHE", str(tmp_path / "cache"))
    pattern = corpus(gzip.compress)
    assert len(jf.io.read_jsonl(pattern)) == len(jf.io.read_jsonl(pattern)) == 60 and len(builds) == 5
    file_of(lines(ROWS[:2]), "3.jsonl")
    assert len(jf.io.read_jsonl(pattern)) == 62 and builds[5:] == ["3.jsonl"]
    for kept in tmp_path.glob("cache/indexes/*/*"):
        kept.write_bytes(kept.read_bytes()[:-1] + b"?")
    assert len(jf.io.read_jsonl(pattern)) == 62 and len(builds) == 11
    monkeypatch.setenv("JAXFLOW_CACHE", str(tmp_path / "3.jsonl"))
    with pytest.warns(jf.io.DataWarning, match="JAXFLOW_CACHE"):
        assert len(jf.io.read_jsonl(pattern)) == 62


def test_a_stored_index_still_opens(file_of, builds, monkeypatch, tmp_path):
    stored = shutil.copy(Path(__file__).parents[1] / "stored" / "index-v1.safetensors", tmp_path)
    monkeypatch.setattr(indexes, "_path_in", lambda *_: Path(stored))
    monkeypatch.setattr(indexes, "_stamp", lambda file: "stamp")
    data = jf.io.read_jsonl(file_of('{"a":1}\n\n{"a":22}\n{"a"\n'))
    assert len(data) == 3 and data[1] == {"a": 22} and not builds
    with pytest.raises(jf.FormatError, match="line 4 "):
        data[2]


def test_long_indexing_shows_progress(file_of, monkeypatch, capsys):
    monkeypatch.setattr("jaxflow.core.progress._QUIET_SECONDS", 0)
    len(jf.io.read_jsonl(path := file_of('{"a":1}\n')))
    assert f"Indexing {path}: 8 of 8 bytes" in capsys.readouterr().err


def test_types(file_of):
    rows = [
        {
            "n": 1,
            "gap": 2**40,
            "ok": True,
            "ids": [1],
            "grid": [[1, 2]],
            "meta": {"url": "u", "n": 1},
            "none": {},
        },
        {"n": 2.5, "ok": False, "ids": None, "grid": [[3], [4, 5]], "chat": [{"to": "a"}, {}], "hash": 1},
    ]
    data = jf.io.read_jsonl(file_of(lines(rows)))
    assert data.element_spec == {
        **dict.fromkeys(["n", "gap", "hash"], jf.Spec((), "float64")),
        "ok": jf.Spec((), bool),
        "ids": jf.Spec((None,), "int64"),
        "grid": jf.Spec((None, None), "int64"),
        "meta": {"url": jf.Spec((), str), "n": jf.Spec((), "float64")},
        "chat": {"to": jf.Spec((None,), str)},
    }
    first, second = data.as_numpy_iterator()
    assert (first["n"], first["gap"], second["n"]) == (1, 2**40, 2.5) and np.isnan(second["gap"])
    assert [[list(part) for part in row["grid"]] for row in (first, second)] == [[[1, 2]], [[3], [4, 5]]]
    assert (first["meta"], second["meta"]["url"]) == ({"url": "u", "n": 1}, "")
    assert (second["ids"].tolist(), second["chat"]["to"].tolist()) == ([], ["a", ""])


def test_what_only_python_writes(file_of):
    path = file_of('{"x": NaN, "s": "\\ud800", "h": 18446744073709551615, "a\\"": 1}')
    (row,) = jf.io.read_jsonl(path, columns=["x", "s", "h", 'a"']).as_numpy_iterator()
    assert np.isnan(row["x"]) and row["s"] == "\ud800" and row["h"] == 2**64 - 1


def test_declared_types(file_of):
    path = file_of(lines([{"x": [1, 2], "id": "a", "y": 1}, {"x": [3.5, 4], "id": {"b": 1}, "y": 2}]))
    spec = {"x": jf.Spec((2,), "float32"), "id": jf.Spec((), str)}
    data = jf.io.read_jsonl(path, element_spec=spec)
    assert plain(data.batch(2)[0]) == {"x": [[1, 2], [3.5, 4]], "id": ["a", '{"b": 1}'], "y": [1, 2]}
    assert pickle.loads(pickle.dumps(data._stage.files.indexed())).read(np.array([1]))["y"] == [2]
    for wrong in (jf.Spec((3,), "float32"), jf.Spec((2,), "int8"), jf.Spec((), "float32")):
        with pytest.raises(jf.FormatError, match=r"line \d: 'x' holds"):
            rows_of(jf.io.read_jsonl(path, element_spec={"x": wrong}))


@pytest.fixture
def short_sample(monkeypatch):
    monkeypatch.setattr(shards, "_SAMPLED_BYTES", 20)


@pytest.fixture
def large_files(monkeypatch):
    monkeypatch.setattr(shards, "_QUICKLY_READ", 0)


@pytest.mark.parametrize("late", [{"x": 1.5}, {}, {"x": 2**70}])
def test_a_wrong_guess_is_named_and_never_skipped(file_of, late, short_sample, large_files):
    path = file_of(lines([{"x": 1}] * 8 + [{"x": 2.0}, late]))
    with pytest.raises(jf.FormatError, match=r"(?s)data, line 10: 'x' .*element_spec"):
        rows_of(jf.io.read_jsonl(path).ignore_errors())
    assert len(rows_of(jf.io.read_jsonl(path, element_spec={"x": jf.Spec((), float)}))) == 10


EARLY = {"n": 1, "id": 2**60, "gap": 1, "ok": True, "note": None, "tags": [], "a": {"b": [{"c": 1, "d": 1}]}}
LATE = {"n": 2.5, "id": 2**60 + 1, "note": "x", "tags": ["y"], "a": {"b": [{"c": 0.5, "d": 2}]}}


@pytest.mark.parametrize("pack", ["plain", "gzip"])
def test_later_lines_widen_the_guess_for_small_files_and_with_an_index(
    file_of, pack, builds, monkeypatch, tmp_path
):
    monkeypatch.setenv("JAXFLOW_CACHE", str(tmp_path / "cache"))
    path = file_of(PACKS[pack](lines([EARLY] * 8 + [EARLY | {"a": None}, LATE])))
    clean = jf.io.read_jsonl(path)
    assert clean.element_spec["id"] == jf.Spec((), "int64")
    assert rows_of(clean)[9]["a"] == {"b": {"c": [0.5], "d": [2]}}

    def check(data):
        assert data.element_spec == clean.element_spec
        np.testing.assert_equal(rows_of(data), rows_of(clean))

    monkeypatch.setattr(shards, "_SAMPLED_BYTES", 20)
    check(jf.io.read_jsonl(path))
    monkeypatch.setattr(shards, "_QUICKLY_READ", 0)
    builds.clear()
    for _ in range(2):
        check(jf.io.read_jsonl(path).block_shuffle(1, 10))
    assert len(builds) == 1


def test_lines_are_never_read_as_one(file_of):
    data = jf.io.read_jsonl(file_of('{"x": [1]}\n{"x": [\n]}\n{"x": [2]} null null {"x": [3]}\n'))
    assert rows_of(data.ignore_errors()) == [{"x": [1]}]
    assert rows_of(jf.io.read_jsonl(file_of('{"x": 1}\nnull\n')).ignore_errors()) == [{"x": 1}]


def test_a_late_key_is_not_dropped_in_silence(file_of, short_sample):
    path = file_of(lines([{"x": {"a": 1}}] * 8 + [{"x": {"a": 1, "b": 2}, "y": 1}]))
    with pytest.warns(jf.io.DataWarning, match=r"\['x.b', 'y'\]"):
        rows_of(jf.io.read_jsonl(path))
    with pytest.raises(jf.ArgumentError, match="no key 'y'"):
        jf.io.read_jsonl(path, columns=["y"])


@pytest.mark.filterwarnings("ignore:ignore_errors")
@pytest.mark.parametrize(
    "bad", [b'{"x": ', b"[1]", b'{"x":1} {"x":2}', b'{"x": "\xff"}', b'{"x": "a"}', b"[" * 10**5]
)
def test_a_bad_line_is_named_and_can_be_skipped(file_of, bad):
    data = jf.io.read_jsonl(file_of(b'\n{"x": 1}\n\n' + bad + b'\n{"x": 2}\n'))
    for way in (data, data[::-1]):
        with pytest.raises(jf.FormatError, match=r"data, line 4\b"):
            rows_of(way)
    assert rows_of(data.ignore_errors()) == [{"x": 1}, {"x": 2}]


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "element_spec"),
        (json.dumps(ROWS, indent=1).encode(), "line 1 is not JSON"),
        ('{"a": 1}'.encode("utf-16"), "UTF-16"),
        (b'{"a":' + b"[" * 99 + b"]" * 99 + b"}", "nested"),
        (b"\xfd7zXZ\0\0", "xz"),
    ],
)
def test_what_is_no_jsonl_is_refused_on_opening(file_of, content, cause):
    with pytest.raises(jf.FormatError, match=cause):
        jf.io.read_jsonl(file_of(content))


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
def test_a_cut_file_is_never_skipped(file_of, pack):
    data = jf.io.read_jsonl([file_of(lines(ROWS), "whole"), file_of(pack(lines(ROWS))[:-5], "short")])
    for use in (len, lambda data: rows_of(data.ignore_errors())):
        with pytest.raises(jf.FormatError, match="short is a cut"):
            use(data)


def test_damage_gives_only_our_errors(file_of, mutations):
    for content in mutations(b'{"a":[[1],[2,3]],"b":{"c":"d"}}\n{"a":[],"b":null}\n', 150, b'[]{}",:1.\n '):
        try:
            jf.io.read_jsonl(file_of(content)).as_numpy_iterator().__next__()
        except jf.Error:
            continue


def test_the_blocks_on_which_seeded_orders_depend_never_change(file_of):
    content = lines([{"a": "x" * 990}]) * 5000  # A block has the lines that start within its 2 MiB.
    data = jf.io.read_jsonl([file_of(content, "plain"), file_of(gzip.compress(content), "packed")])
    assert data._stage.files.indexed().blocks == [2098, 2097, 805, 5000]
