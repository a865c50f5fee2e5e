import gzip
import json
from pathlib import Path

import pytest

import jaxflow as jf


@pytest.mark.parametrize(
    "content, lines",
    [
        ("a\n\nb\n", ["a", "", "b"]),
        ("\ufeffa\r\nb", ["a", "b"]),
        ("a\rb\r", ["a", "b"]),
        ("a\x85\u2028\rb\n", ["a\x85\u2028\rb"]),
        ("", []),
        (gzip.compress("\ufeffé\nb".encode()), ["é", "b"]),
    ],
)
def test_lines(file_of, content, lines):
    assert list(jf.io.read_text_lines(file_of(content))) == lines


def test_lines_of_several_files_have_random_access(file_of, tmp_path):
    file_of("a\nb", "1.txt")
    file_of(gzip.compress(b"c\n"), "2.txt")
    assert list(jf.io.read_text_lines(tmp_path / "*.txt")[::-1]) == ["c", "b", "a"]
    with pytest.raises(jf.MissingFileError):
        jf.io.read_text_lines(tmp_path / "*.csv")


def test_compressed_lines_are_not_unpacked_on_opening(file_of):
    packed = pytest.importorskip("zstandard").compress("".join(f"{n}\n" for n in range(300_000)).encode())
    lines = jf.io.read_text_lines(file_of(packed[:-9]))
    assert list(lines.take(2)) == ["0", "1"]
    with pytest.raises(jf.FormatError, match="cut or damaged zstd"):
        len(lines)


GZIP_PIPELINES = {
    "plain": lambda lines: lines,
    "repeated": lambda lines: lines.skip(1).repeat(2).host_map(str.upper),
    "shuffled": lambda lines: lines.shuffle(),
    "buffered": lambda lines: lines.ignore_errors().shuffle(3),
}


@pytest.mark.parametrize("name", GZIP_PIPELINES)
def test_released_states_of_gzipped_lines_restore(file_of, name):
    case = json.loads((Path(__file__).parents[1] / "stored" / "gzip-lines-states-v1.json").read_text())[name]
    lines = jf.io.read_text_lines(file_of(gzip.compress(b"a\nb\nc\nd\ne\nf\ng\n")))
    iterator = GZIP_PIPELINES[name](lines).as_numpy_iterator()
    start = iterator.get_state()
    iterator.set_state(case["state"])
    assert list(iterator) == case["elements"][3:]
    iterator.set_state(start)
    assert list(iterator) == case["elements"]


def test_encodings(file_of):
    path = file_of("a\né\n".encode("cp1252"))
    with pytest.raises(jf.FormatError, match=r"line 2.*encoding="):
        list(jf.io.read_text_lines(path))
    assert list(jf.io.read_text_lines(path, encoding="cp1252")) == ["a", "é"]
    assert list(jf.io.read_text_lines(file_of("a\né".encode("utf-16")), encoding="utf-16")) == ["a", "é"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_is_not_taken_for_utf8_past_the_first_line(file_of, encoding):
    with pytest.raises(jf.FormatError, match='encoding="utf-16"'):
        list(jf.io.read_text_lines(file_of("\ufeffhead\nbody".encode(encoding))).skip(1))


@pytest.mark.parametrize("name", ["imdb_labelled.txt", "amazon_cells_labelled.txt"])
def test_samples(samples, name):
    labels = [int(line.split("\t")[1]) for line in jf.io.read_text_lines(samples / "text" / name)]
    assert (len(labels), sum(labels)) == (1000, 500)


def test_folders(file_of, tmp_path):
    for name in ("pos/1.txt", "pos/deep/2.TXT", "neg/3.txt", "neg/.hidden.txt", ".git/4.txt", "README.txt"):
        file_of(f"\ufeff{name}", name)
    (tmp_path / "pos" / "loop").symlink_to(tmp_path / "pos")
    assert jf.io.class_names(tmp_path) == ["neg", "pos"]
    found = list(jf.io.read_text_folder(tmp_path).as_numpy_iterator())
    assert found == [("neg/3.txt", 0), ("pos/1.txt", 1), ("pos/deep/2.TXT", 1)]
    file_of("", "neg/notes.doc")
    with pytest.warns(jf.io.DataWarning, match="notes.doc"):
        assert jf.io.read_text_folder(tmp_path, class_names=["pos", "neg"]).to_arrays()[1].tolist() == [
            0,
            0,
            1,
        ]


def test_a_cache_notices_a_changed_file(file_of, tmp_path):
    for text in ("old", "newer"):
        file_of(text, "texts/a/1.txt")
        assert next(iter(jf.io.read_text_folder(tmp_path / "texts").cache(tmp_path / "cache")))[0] == text
