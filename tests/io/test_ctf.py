import contextlib
import gzip
import warnings

import numpy as np
import pytest

import jaxflow as jf
from jaxflow.io import DataWarning, Stream, ctf

A, B, S = Stream("a", 2), Stream("b", 1), Stream("s", 3, sparse=True)


def read(path, streams, **options):
    """Each stream's sequences, as lists of samples."""
    elements = list(jf.io.read_ctf(path, streams, **options).as_numpy_iterator())
    return [[element[s.name].reshape(-1, s.dim).tolist() for element in elements] for s in streams]


@pytest.mark.parametrize(
    "text, streams, expected",
    [
        ("|a 1 2|b 5\n", [A, B], [[[[1, 2]]], [[[5]]]]),
        ("|a 1 2\r\n|a 3 4", [A], [[[[1, 2]], [[3, 4]]]]),
        ("|a 1 2\r|a 3 4\r", [A], [[[[1, 2]], [[3, 4]]]]),
        ("\ufeff0 |a 1 2\n00 |a 3 4\n", [A], [[[[1, 2], [3, 4]]]]),
        ("\n\n  |a 1 2\n \t\n|# hi\n|a 3 4\n\n", [A], [[[[1, 2]], [[3, 4]]]]),
        ("0 |a 1 2\n0 |# hi\n\n 1 |a 3 4\n", [A], [[[[1, 2]], [[3, 4]]]]),
        ("|a 1 2 |# x: y |#z |b 5\n", [A, B], [[[[1, 2]]], [[[5]]]]),
        ("|ab 7 |a 1 2 |zzz q r |A 1\n", [A], [[[[1, 2]]]]),
        ("0 |a 1 2\n0 |a 3 4 |b 1\n", [A, B], [[[[1, 2], [3, 4]]], [[[1]]]]),
        ("0 |a 1 2\n0 |b 1\n", [A, B], [[[[1, 2]]], [[[1]]]]),
        ("7 |b 1\n|b 2\n2 |b 3\n7 |b 4\n", [B], [[[[1], [2]], [[3]], [[4]]]]),
        ("9007199254740992 |b 1\n9007199254740993 |b 2\n", [B], [[[[1]], [[2]]]]),
        ("|a +1. -2.5E-1\n|a .5 1.e3\n|a 007 10000", [A], [[[[1, -0.25]], [[0.5, 1000]], [[7, 10000]]]]),
        ("|s 2:1 0:5\n|s\n|s 1:1 1:2\n", [S], [[[[5, 0, 1]], [[0, 0, 0]], [[0, 3, 0]]]]),
        ("|x:1 0:4\n", [Stream("s", 1, True, "x:1")], [[[[4]]]]),
        (b"|a 1 2 |# caf\xe9\n", [A], [[[[1, 2]]]]),
        (gzip.compress(b"|b 1\n"), [B], [[[[1]]]]),
    ],
)
def test_grammar(file_of, text, streams, expected):
    assert read(file_of(text), streams) == expected


@pytest.mark.parametrize(
    "text, streams, message",
    [
        ("", [A], "no CTF samples"),
        ("|a 1 2\n".encode("utf-16"), [A], "UTF-16"),
        ("|a 1 2\n# hi\n", [A], "line 2: expected a sequence id"),
        ("-1 |a 1 2\n", [A], "line 1: expected a sequence id"),
        ("|a 1 2 |# x | y\n", [A], "line 1: a bar has no stream name"),
        ("|a 1 2\n|a 1 2 3 4\n", [A], "line 2: .a has 4 values.*anndotnet"),
        ("|a 1 2 |b 1\n|a 3 4\n", [A, B], "line 2: the sequence has no sample of .b"),
        ("|a 1 2\n", [B], r"no sample of .b.*\['a'\]"),
        ("|a 1 2 |a 3 4\n", [A], "twice"),
        ("|a 1 2\n|a 1,5 2\n", [A], "line 2: .a holds '1,5'"),
        ("|a 1-2\n", [A], "'1-2'"),
        ("|a 1:1\n", [A], "sparse=True"),
        ("|s 3:1\n", [S], "index 3"),
        *(
            (f"|s {pairs}\n", [S], "index:value")
            for pairs in ("1", "1 2", "1: 2", "1:2:0 1", "-1:2", "0.5:1", ":")
        ),
        ("0 |b 1\n0 |b 2\n", [Stream("b", 1, sequence=False)], "sequence=False"),
    ],
)
def test_faults_name_their_cause(file_of, text, streams, message):
    with pytest.raises(jf.FormatError, match=message):
        read(file_of(text), streams)


@pytest.mark.parametrize(
    "text, options, message, expected",
    [
        ("|a 1 2\n|a 1\n|a\n", {}, "line 2.*filled with zeros.*2 time", [[[1, 2]], [[1, 0]], [[0, 0]]]),
        ("|a 1e40 1\n", {}, "beyond float32", [[[np.inf, 1]]]),
        ("|a 1 2\n5 |a 3 4\n5 |a 5 6\n", {}, "ids are ignored", [[[1, 2]], [[3, 4]], [[5, 6]]]),
        ("0 |a 1 2 3\n0 |a 4 5\n", {"max_errors": 1}, "1 faulty", [[[4, 5]]]),
        ("|a 1 x\n|a 4 5\n", {"max_errors": 1}, "line 1.*'x'", [[[4, 5]]]),
    ],
)
def test_nothing_is_changed_in_silence(file_of, text, options, message, expected):
    with pytest.warns(DataWarning, match=message):
        assert read(file_of(text), [A], **options) == [expected]


def test_a_dropped_sequence_keeps_the_streams_aligned(file_of):
    path = file_of("|s 0:1 |b 1\n|s 1:1 |b x\n|s 9:1 |b 3\n|s 2:1 |b 4\n")
    with pytest.warns(DataWarning):
        assert read(path, [S, B], max_errors=2) == [[[[1, 0, 0]], [[0, 0, 1]]], [[[1]], [[4]]]]
    with pytest.raises(jf.FormatError):
        read(path, [S, B], max_errors=1)


def test_shapes(file_of):
    path = file_of("0 |a 1 2 |b 1 |s 0:1\n0 |a 3 4\n")
    spec = jf.io.read_ctf(path, [A, B, Stream("s", 3, True, sequence=True)], dtype="float64").element_spec
    assert spec == {"a": jf.Spec((None, 2), float), "b": jf.Spec((1,), float), "s": jf.Spec((None, 3), float)}
    assert len(jf.io.read_ctf(path, [A], skip_sequence_ids=True)) == 2


def test_anndotnet_lines_are_sequences(file_of):
    path = file_of("x |ab 9 |a 1 2 3 4 5 6 |b 0 \n|a .5 8 |b 1\n")
    assert read(path, [A, B], dialect="anndotnet") == [[[[1, 2], [3, 4], [5, 6]], [[0.5, 8]]], [[[0]], [[1]]]]
    with pytest.raises(jf.FormatError, match="3 values"):
        read(file_of("|a 1 2 3\n"), [A], dialect="anndotnet")


def test_a_million_dimensions_stay_sparse_until_batched(file_of):
    path = file_of("".join(f"|s {7 * row}:2\n" for row in range(100_000)))
    batch = next(jf.io.read_ctf(path, [Stream("s", 10**6, True)]).skip(99_998).batch(2).as_numpy_iterator())
    assert batch["s"].argmax(1).tolist() == [7 * 99_998, 7 * 99_999]


def test_pieces_join_and_lines_are_counted_across_them(file_of, monkeypatch):
    monkeypatch.setattr(ctf, "_PIECE_CHARACTERS", 20)
    text = "".join(f"{row // 7} |b {row}\r\n" for row in range(70))
    assert read(file_of(text), [B]) == [np.arange(70).reshape(10, 7, 1).tolist()]
    with pytest.raises(jf.FormatError, match="line 71"):
        read(file_of(text + "9 |b x"), [B])


def test_numbers_are_pythons(file_of):
    draw = np.random.default_rng(0)
    words = [
        *map(str, range(11_000)),
        *map(str, draw.normal(size=2000) * 10.0 ** draw.integers(-30, 30, 2000)),
    ]
    found = read(file_of("|a " + " ".join(words)), [Stream("a", len(words))], dtype="float64")
    assert found == [[[[float(word) for word in words]]]]


@pytest.mark.parametrize("name", ["out.ctf", "out.ctf.gz"])
def test_written_files_read_back(tmp_path, name):
    draw = np.random.default_rng(0)
    rows = [draw.normal(size=(length, 2)).astype("f4") for length in (2, 1, 3)]
    data = {"a": jf.Ragged.from_list(rows), "s": [2, 0, 1], "t": np.float32([[0, 0.1], [0, 0], [3, 0]])}
    streams = [A, S, Stream("t", 2, True, "alias")]
    jf.io.write_ctf(tmp_path / name, data, streams)
    expected = [
        [row.tolist() for row in rows],
        np.eye(3)[[2, 0, 1], None].tolist(),
        data["t"][:, None].tolist(),
    ]
    assert read(tmp_path / name, streams) == expected


def test_written_text(tmp_path):
    data = jf.Dataset.from_tensor_slices({"x": np.arange(8).reshape(2, 2, 2), "y": [0.5, 1.0]})
    jf.io.write_ctf(tmp_path / "out", data)
    assert (tmp_path / "out").read_text() == "|x 0 1 2 3 |y 0.5\n|x 4 5 6 7 |y 1\n"
    with pytest.raises(jf.DataError, match="dim 3"):
        jf.io.write_ctf(tmp_path / "out", data, [Stream("x", 3)])
    assert (tmp_path / "out").read_text().startswith("|x 0")


def test_fuzzed_files_raise_only_jaxflow_errors(file_of, mutations):
    text = b"0 |a 1 2.5e3 |s 0:1 2:-3 |# c\n0 |a 3 4 |s\n123456 |s 1:.5 |a 10000 0\n"
    outcomes = set()
    for number, content in enumerate(mutations(text, 600, b"|:# \t\n\r.-+e019as\xff\x01")):
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            try:
                outcomes.add(len(ctf.ctf_columns(file_of(content), [A, S], max_errors=number % 3)["a"]))
            except jf.FormatError:
                outcomes.add("refused")
    assert outcomes >= {"refused", 1, 2}


# For each stream: its name, dim, whether it is sparse, its samples, its longest, and a sum to check.
SAMPLES = {
    "Test-3Classes_cntk_text.txt": (
        500,
        ("features", 2, 0, 500, 1, 2971.7236),
        ("labels", 3, 0, 500, 1, 995),
    ),
    "digits_cntk_text.txt": (20, ("features", 784, 0, 20, 1, 1.5123234e9), ("labels", 10, 0, 20, 1, 30)),
    "sequence_classification.ctf": (1247, ("x", 2000, 1, 5433, 13, 1406234), ("y", 5, 0, 1247, 1, 2259)),
    "cmudict-0.7b.test.ctf": (105, ("S0", 69, 1, 1002, 17, 11163), ("S1", 69, 1, 915, 16, 33190)),
    "ref_data_with_escape_sequences.txt": (
        3,
        ("F0", 100, 1, 9, 3, -1.1870813e9),
        ("F1", 3, 0, 4, 2, 220.61491),
    ),
    "empty_samples.txt": (3, ("F0", 10, 0, 6, 2, -3.8559001e21), ("F1", 10, 1, 5, 2, 35.08611)),
    "missing_trailing_newline.txt": (1, ("features", 1, 0, 3, 3, 6)),
    "contains_blank_lines.txt": (2, ("features", 1, 0, 2, 1, 3)),
    "duplicate_inputs.txt": (1, ("F1", 1, 0, 1, 1, 1), ("F2", 1, 0, 2, 2, 5)),
    "50x20_jagged_sequences_dense.txt": (50, ("F0", 3, 0, 508, 19, 19.27093)),
    "3x5_MI_sparse.txt": (
        3,
        ("F0", 2, 1, 15, 5, -51618969),
        ("F1", 20, 1, 15, 5, -1.1676341e10),
        ("F2", 200, 1, 15, 5, -1.6595293e14),
    ),
    "5x10_and_5x5_jagged.txt": (5, ("F0", 10, 0, 25, 7, -8.5571369e10), ("F1", 5, 0, 30, 10, 1.5478783e16)),
    "iris_mldataset_train": (130, ("NumFeatures", 4, 0, 130, 1, 3690.5), ("species", 3, 0, 130, 1, 265)),
    "iris_mldataset_valid": (20, ("NumFeatures", 4, 0, 20, 1, 513.9), ("species", 3, 0, 20, 1, 35)),
    "BCMLData_valid.txt": (100, ("features", 24, 0, 100, 1, 48049.053), ("label", 4, 0, 100, 1, 260)),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_samples(samples, name):
    (count, *figures), path = SAMPLES[name], samples / "ctf" / name
    streams = [Stream(field, dim, bool(sparse)) for field, dim, sparse, *_ in figures]
    is_faulty, overflows = name.startswith(("missing", "duplicate")), name.startswith("50x20")
    if is_faulty:
        with pytest.raises(jf.FormatError, match="twice"):
            read(path, streams)
    with pytest.warns(DataWarning) if is_faulty or overflows or "empty" in name else contextlib.nullcontext():
        found = read(path, streams, max_errors=10 * is_faulty)
    for sequences, (_, dim, _, total, longest, check) in zip(found, figures, strict=True):
        values = np.concatenate(sequences)
        assert (len(sequences), len(values), max(map(len, sequences))) == (count, total, longest)
        weighted = np.tanh(values) if overflows else values * np.arange(1, dim + 1)
        assert weighted.sum() == pytest.approx(check, rel=1e-5)
