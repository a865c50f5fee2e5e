import csv
import datetime
import gzip
import re
import warnings

import numpy as np
import pytest

import jaxflow as jf
from jaxflow.io import DataWarning, csv_text
from jaxflow.io.csv import csv_columns

pa = pytest.importorskip("pyarrow")
CLEAN = "name,size,count\nAnn,1.5,3\nBo b,2.25,4\nCy,-3,5\n"
TABLE = {"name": ["Ann", "Bo b", "Cy"], "size": [1.5, 2.25, -3], "count": [3, 4, 5]}


def columns(data):
    rows = list(data.as_numpy_iterator())
    return {name: [np.asarray(row[name]).tolist() for row in rows] for name in data.element_spec}


def read(path, **options):
    return columns(jf.io.read_csv(path, **options))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n  \n", "\n,,\n", ",\n", "\n,\n")),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("1.5", '"1,5"').replace("2.25", '"2,25"'),
        CLEAN.replace("Bo b,", '"Bo b", "').replace("2.25", '2.25"'),
        "\ufeff" + CLEAN.rstrip(),
        *(
            title + CLEAN
            for title in (
                "Sizes\n",
                "Sizes,,\n,,\n",
                "# a, b\n",
                "Made,2024\nBy,me\n\n",
                "Made,2024,\n",
                "sep=,\n",
            )
        ),
        f"```csv\n{CLEAN}```\n",
        gzip.compress(CLEAN.encode()),
    ],
)
def test_tables_as_people_save_them(file_of, text):
    assert read(file_of(text)) == TABLE


@pytest.mark.parametrize(
    "cells, options, expected",
    [
        (["NA", "US", ""], {}, ["NA", "US", ""]),
        (["NA", "NA"], {}, ["NA", "NA"]),
        (["NA", "US"], {"na_values": "NA"}, ["", "US"]),
        (["01234", "98765"], {}, ["01234", "98765"]),
        (["01234", "98765"], {"dtypes": int}, [1234, 98765]),
        (["1", "NA", "?", "n/a", ""], {}, [1, *[np.nan] * 4]),
        (["1.5", "-200", "-200.0"], {"na_values": {"X": [-200]}}, [1.5, np.nan, np.nan]),
        (["1700000000001", "+2"], {}, [1700000000001, 2]),
        (["9007199254740993", ""], {}, ["9007199254740993", ""]),
        (["1" * 25, "2"], {}, ["1" * 25, "2"]),
        (["1.234,5", "2.000"], {}, [1234.5, 2000]),
        (["1,234.5", "2,000"], {}, [1234.5, 2000]),
        (["1.234", "2.000"], {}, [1.234, 2]),
        (["1,234", "2,000"], {"decimal": ","}, [1.234, 2]),
        (["1e3", "-inf", ".5"], {}, [1000, -np.inf, 0.5]),
        (["１２", "−3", "1\xa0000"], {}, [12, -3, 1000]),
        (["530.101", "5.290.409"], {}, [530101, 5290409]),
        (["True", "false"], {}, [True, False]),
        (["1", "2"], {"dtypes": {"x": str}}, ["1", "2"]),
        (["e\u0301", "é"], {}, ["é", "é"]),
        (['"a;""b""\nc"', "5' 3\""], {}, ['a;"b"\nc', "5' 3\""]),
        *(
            ([day, ""], {}, [datetime.date(2024, 1, 31), None])
            for day in ("2024-01-31", "31/01/2024", "1/31/2024", "31 Jan 2024")
        ),
        (["01/02/2024"], {"date_format": "%d/%m/%Y"}, [datetime.date(2024, 2, 1)]),
        (["2024-01-31T10:00:00+02:00"], {}, [datetime.datetime(2024, 1, 31, 8)]),
    ],
)
def test_values(file_of, cells, options, expected):
    path = file_of("x;y\n" + "".join(f"{cell};0\n" for cell in cells))
    np.testing.assert_equal(read(path, **options)["x"], expected)


@pytest.mark.parametrize(
    "cells, message, expected",
    [
        (["16777217", ""], "'x'.*16777217", [16777217, np.nan]),
        (["1", "about 2", "3"], "line 3: column 'x'.*about 2", ["1", "about 2", "3"]),
        (["01/02/2024"], "date_format", ["01/02/2024"]),
        (["2024-01-31", "2024-02-31"], "line 3.*2024-02-31", ["2024-01-31", "2024-02-31"]),
    ],
)
def test_doubtful_columns_are_kept_and_named_unless_unused(file_of, cells, message, expected):
    path = file_of("x;y\n" + "".join(f"{cell};0\n" for cell in cells))
    with pytest.warns(DataWarning, match=message):
        np.testing.assert_equal(read(path)["x"], expected)
    assert read(path, columns=["Y"]) == {"Y": [0] * len(cells)}


@pytest.mark.parametrize(
    "text, options, message",
    [
        ("", {}, "empty"),
        ("a;b\n1,234;1\n", {}, "line 2.*decimal="),
        (CLEAN + "\nDi,1\n", {}, "line 6: found 2 cell"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "line 1: found 2 cell"),
        ("x\n1,5\n2,5\n", {}, "line 1: found 1 cell"),
        (CLEAN + '"Di,1,2\nEd,1,2\n', {}, "line 5: a quote"),
        (CLEAN + "Total,0.75,12\n", {}, r"skip_lines=\[5\]"),
        (CLEAN.replace("\n", "\n,cm,pcs\n", 1), {}, r"skip_lines=\[2\]"),
        (CLEAN.replace("\n", "\n,-,-\n", 1), {}, r"skip_lines=\[2\]"),
        ("1,#DIV/0!,3\n4,5,6\n", {}, "header=True"),
        ("land,2019,2020\nA,1,2\n", {}, "header=True"),
        ("a\né\n".encode("cp1252"), {}, "encoding="),
        (CLEAN, {"dtypes": {"name": float}}, "line 2.*'Ann'"),
        (CLEAN, {"dtypes": {"size": int}}, "line 2.*'1.5'"),
        ("a,b\n300,1\n", {"dtypes": "uint8"}, "'300'"),
        ("a,b\n1,1\n,2\n", {"dtypes": int}, "line 3.*gap"),
    ],
)
def test_ambiguous_and_broken_tables_name_the_cause(file_of, text, options, message):
    with pytest.raises(jf.FormatError, match=message):
        read(file_of(text), **options)


def test_layout_options(file_of):
    assert read(file_of(CLEAN + "Total,0.75,12\n"), skip_lines=[5]) == TABLE
    assert read(file_of(CLEAN), names=["a", "b", "c"], columns="c") == {"c": [3, 4, 5]}
    assert read(file_of("1 2\n  3   4\n")) == {"column_0": [1, 3], "column_1": [2, 4]}
    assert read(file_of("a,b\nc,d\n"), header=False) == {"column_0": ["a", "c"], "column_1": ["b", "d"]}
    for title in ("Report,\n,\n", "# Made: today\n"):
        assert read(file_of(f"{title}a,1\nb,2\nc,3\n")) == {
            "column_0": ["a", "b", "c"],
            "column_1": [1, 2, 3],
        }
    assert read(file_of(",a,\n0,x,\n1,y,\n")) == {"column_0": [0, 1], "a": ["x", "y"]}
    assert read(file_of("a,a\n1,2\n")) == {"a": [1], "a_1": [2]}
    assert read(file_of("a,b\n")) == {"a": [], "b": []}
    assert read(file_of("a\né\n".encode("utf-16")), encoding="utf-16") == {"a": ["é"]}
    assert read([file_of("a,b\n1,x\n", "1"), file_of("B;A\ny;2.5\n", "2")]) == {
        "a": [1, 2.5],
        "b": ["x", "y"],
    }
    assert read(file_of(f"a,b\n{'x ' * 100_000}y,1\n"))["b"] == [1]
    with pytest.raises(jf.ArgumentError, match="'size'"):
        read(file_of(CLEAN), columns=["weight"])


def test_an_unused_timestamp_does_no_harm(file_of):
    data = jf.io.read_csv(file_of("ms,day,x\n1700000000001,2024-01-31,2\n"))
    assert [int(x) for x in data.map(lambda row: row["x"] * 2)] == [4]


@pytest.mark.filterwarnings("ignore::jaxflow.io.DataWarning")
def test_fuzzed_tables_raise_only_jaxflow_errors(file_of, mutations):
    outcomes = set()
    for content in mutations(b'a,"b",c\n1.5,"x, y",2024-01-31\n-2,z,\n', 250, b',;\t"\n\r .-1ae\xff\x00'):
        try:
            outcomes.add(len(jf.io.read_csv(file_of(content))))
        except jf.FormatError:
            outcomes.add("refused")
    assert outcomes >= {"refused", 1, 2}


@pytest.mark.parametrize(
    "name, options, shape, gaps, numeric, total",
    [
        ("penguins_raw.csv", {"na_values": "NA"}, (344, 17), 336, 7, 1542703.853),
        ("winequality-red.csv", {}, (1599, 12), 0, 12, 152084.7819),
        ("airline-passengers.csv", {}, (144, 2), 0, 1, 40363),
        ("horse-colic.csv", {"dtypes": float}, (300, 28), 1605, 28, 326957855.8),
        ("AirQualityUCI.csv", {}, (200, 15), 0, 13, 1344769.762),
    ],
)
def test_samples(samples, name, options, shape, gaps, numeric, total):
    table = jf.io.read_csv(samples / "csv" / name, **options).to_arrays()
    numbers = [column for column in table.values() if column.dtype.kind in "if"]
    assert (len(numbers[0]), len(table)) == shape
    assert (
        sum(value == "" or value != value for column in table.values() for value in column.tolist()) == gaps
    )
    assert (len(numbers), sum(map(np.nansum, numbers))) == (numeric, pytest.approx(total))


@pytest.mark.parametrize("name", ["imdb_labelled.txt", "amazon_cells_labelled.txt"])
def test_quotes_in_labelled_sentences_are_text(samples, name):
    table = read(samples / "text" / name)
    with open(samples / "text" / name, encoding="utf-8", newline="\n") as file:
        rows = list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    assert [text.count('"') for text in table["column_0"]] == [text.count('"') for text, _ in rows]
    assert (len(table["column_1"]), sum(table["column_1"])) == (1000, 500)


def test_parquet(tmp_path):
    pq = pytest.importorskip("pyarrow.parquet")
    table = {
        "id": [2**40, 1],
        "gap": [1, None],
        "text": pa.array(["a", None]).dictionary_encode(),
        "day": [datetime.date(2024, 1, 31), None],
        "tokens": [[1, 2], None],
        "point": pa.array([[1.0, 2.0], [3.0, 4.0]], pa.list_(pa.float32(), 2)),
        "box": [{"side": 1}, {"side": 2}],
    }
    for part in "ab":
        pq.write_table(pa.table(table), tmp_path / f"{part}.parquet")
    expected = {
        "id": [2**40, 1],
        "gap": [1, np.nan],
        "text": ["a", ""],
        "day": table["day"],
        "tokens": [[1, 2], []],
        "point": [[1, 2], [3, 4]],
        "box.side": [1, 2],
    }
    found = columns(jf.io.read_parquet(tmp_path, columns=list(expected)))
    np.testing.assert_equal(found, {name: values * 2 for name, values in expected.items()})
    (tmp_path / "a.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-9])
    with pytest.raises(jf.FormatError, match=r"a\.parquet"):
        jf.io.read_parquet(tmp_path)


@pytest.mark.parametrize(
    "cells, message, expected",
    [
        (["1", '"356,064"', '"2,2"', "7"], "line 3: column 'x'.*text", ["1", "356,064", "2,2", "7"]),
        (["1", '"2,2"', "7"], "'x'.*decimal comma", [1, 2.2, 7]),
        (["1", "192.168.100.200", "1.234"], "'x'.*text", ["1", "192.168.100.200", "1.234"]),
        (["1", "25", "099", "300"], "line 4: column 'x'.*099", ["1", "25", "099", "300"]),
        (["1", "2", "3", "4", "x", "--"], "line 6: column 'x'", ["1", "2", "3", "4", "x", "--"]),
    ],
)
def test_odd_cells_among_integers_are_named(file_of, cells, message, expected):
    with pytest.warns(DataWarning, match=message):
        assert read(file_of("x,y\n" + "".join(f"{cell},0\n" for cell in cells)))["x"] == expected


def test_a_negative_number_is_no_code(file_of):
    path = file_of("x,y\n12,0\n-01,0\n3,0\n")
    assert read(path)["x"] == [12, -1, 3]
    np.testing.assert_equal(read(path, na_values="-01")["x"], [12, np.nan, 3])


def test_what_is_stated_is_not_guessed(file_of):
    path = file_of("name,,,\na,b,c,d\ne,f,g,h\ni,j,k,l\n")
    assert read(path, header=True)["name"] == ["a", "e", "i"]
    assert read(path, header=False)["column_0"] == ["name", "a", "e", "i"]
    with pytest.warns(DataWarning, match="title.*header=True"):
        read(path)
    stated = {"header": True, "delimiter": ",", "dtypes": str}
    assert read(file_of("word,n\na,1\nb,2\ntotal,3\n"), **stated)["word"] == ["a", "b", "total"]
    assert read(file_of(CLEAN.replace("\n", "\n,cm,pcs\n", 1)), **stated)["size"][0] == "cm"


@pytest.mark.parametrize("text", ["red,cat\nblue,dog\ngreen,cat\n", "2024-01-30,a\n2024-01-31,b\n"])
def test_a_first_row_like_the_rest_is_named(file_of, text):
    with pytest.warns(DataWarning, match="header=False"):
        read(file_of(text))
    assert len(read(file_of(text), header=True)) == 2


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_many_pieces_read_as_the_csv_module_wrote_them(tmp_path, monkeypatch, end):
    monkeypatch.setattr("jaxflow.io.csv_text.PIECE_BYTES", 500)
    draw, count = np.random.default_rng(0), 2500
    table = {
        "n": list(range(count)),
        "late": [*range(count - 1), 0.5],
        "code": [*map(str, range(1000, 999 + count)), "0123"],
        "text": ["a" + "".join(draw.choice(list('b ,"\né'), 9)) + "z" for _ in range(count)],
        "flag": [n % 3 == 0 for n in range(count)],
    }
    with open(path := tmp_path / "table.csv", "w", encoding="utf-8", newline=end) as file:
        csv.writer(file, lineterminator="\n").writerows([table, *zip(*table.values(), strict=True)])
    assert read(path) == table
    assert read(path, columns=["late"]) == {"late": table["late"]}
    content = path.read_bytes()
    for row, message in [(b"1,2", "found 2"), (b'1,2,3,"a,True', "a quote"), (b"x,1,1,a,True", "column 'n'")]:
        path.write_bytes(content + row)
        with pytest.raises(jf.FormatError, match=f"line {len(content.splitlines()) + 1}: {message}"):
            jf.io.read_csv(path, columns=["n"], dtypes=int)


def test_numbers_that_later_prove_to_be_text_are_kept_as_written(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxflow.io.csv_text.PIECE_BYTES", 100)
    first = [f"{n}.50" for n in range(60)]
    (tmp_path / "a.csv").write_text("x,n\n" + "".join(f"{cell},{n}\n" for n, cell in enumerate(first)))
    (tmp_path / "b.csv").write_text("n,x\n")
    (tmp_path / "c.csv").write_text("n,x\n" + "300,left\n" * 70)
    assert read(tmp_path / "*.csv") == {"x": first + ["left"] * 70, "n": [*range(60), *[300] * 70]}
    with pytest.raises(jf.FormatError, match=r"c.csv, line 2: column 'n' .* cannot hold '300'"):
        jf.io.read_csv(tmp_path / "*.csv", dtypes={"n": "uint8"})


@pytest.mark.parametrize("gap", ["", "NA", "nan", "NAn", ".", "-", "?"])
@pytest.mark.parametrize("cells", [["007", "012", "345"], [str(2**53 + 1), "2"], [str(2**64 - 1), "2"]])
def test_no_spelling_of_a_gap_costs_its_column_a_digit(file_of, gap, cells):
    text = "n,id\n" + "".join(f"1,{cell}\n" for cell in [*cells, gap])
    assert read(file_of(text))["id"] == [*cells, gap]


ODD_CELLS = [
    "",
    "NA",
    " NA",
    "nAn",
    ".",
    "007",
    "-0",
    "+2",
    " 1.5 ",
    '"2.5"',
    "1e400",
    "inf",
    "0x1F",
    "1_0",
    "1.",
    "x",
]


ODD_DATES = ["2024-01-31", " 2024-01-31", "2023-02-29", "2024-1-5", "2024-01-31 10:00", "20240131"]


def random_table(draw):
    """Columns of floats, integers or dates with a few odd cells, and now and then an empty row."""
    count, columns = draw.integers(1, 300), []
    for _ in range(3):
        values = draw.normal(0, 99, count).round(3).astype(draw.choice(["i8", "f8", "M8[D]"]))
        cells = list(map(str, values))
        for row in draw.integers(0, count, draw.integers(3)):
            cells[row] = draw.choice(ODD_CELLS + ODD_DATES)
        columns.append(cells)
    rows = list(map(",".join, zip(*columns, strict=True)))
    for row in draw.integers(0, count, draw.integers(2)):
        rows.insert(row, draw.choice([",,", "NA,NA,NA", " , ,", ","]))
    return "\n".join(["a,b,c", *rows])


@pytest.mark.parametrize("seed", range(3))
def test_the_quick_ways_to_values_agree_with_the_careful_one(file_of, monkeypatch, seed):
    def outcome(path, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                found = {
                    name: (column.spec, column.array.tolist())
                    for name, column in csv_columns(path, **options).items()
                }
            except jf.FormatError as error:
                found = error
        return repr(found).replace("-0.0,", "0.0,").replace("-0.0]", "0.0]"), [str(w.message) for w in caught]

    monkeypatch.setattr(csv_text, "PIECE_BYTES", 1000)
    draw = np.random.default_rng(seed)
    for _ in range(20):
        path = file_of(random_table(draw))
        options = draw.choice([{}, {"columns": ["b"]}, {"dtypes": float}, {"na_values": ["007", "x"]}])
        with monkeypatch.context() as careful:
            careful.setattr("jaxflow.io.csv.plain_reader", lambda *_: None)
            expected = outcome(path, **options)
        assert outcome(path, **options) == expected


def test_bytes_that_are_not_utf_8_are_named_in_a_late_piece(file_of, monkeypatch):
    monkeypatch.setattr(csv_text, "PIECE_BYTES", 100)
    with pytest.raises(jf.FormatError, match="encoding="):
        jf.io.read_csv(file_of(b"x,name\n" + b"1.5,Ann\n" * 100 + b"2.5,Ren\xe9\n"))


def test_a_row_with_gaps_in_all_chosen_columns_is_kept(file_of):
    np.testing.assert_equal(read(file_of("a,b\n1,\n,\n,2\n"), columns=["a"]), {"a": [1, np.nan]})


def test_partitioned_parquet_is_read_as_by_pyarrow(tmp_path):
    pq = pytest.importorskip("pyarrow.parquet")
    table = pa.table({"x": [1.5, 2.5, 3.5, 4.5], "label": [10, 2, 10, 2], "town": ["a b", "a/c", "a", "a"]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["label", "town"], basename_template="part{i}")
    pq.write_to_dataset(table, tmp_path / "_temporary")
    expected = pq.read_table(tmp_path).to_pydict()
    assert len(expected["x"]) == 4
    assert columns(jf.io.read_parquet(tmp_path)) == expected
    assert columns(jf.io.read_parquet(tmp_path, columns=["label"])) == {"label": expected["label"]}


def test_the_quick_look_at_quotes_follows_the_grammar(mutations, monkeypatch):
    monkeypatch.setattr(csv_text, "_CACHED_BYTES", 64)
    cell = rb'(?:"(?:[^"]|"")*+"|[^",\r\n]*+)'
    pieces = list(mutations(b'"a,""b""",cd,"e\nf"\r\n' * 11, 1000, b'",\n x'))
    expected = [bool(re.fullmatch(rb"%s(?:[,\r\n]%s)*+" % (cell, cell), piece)) for piece in pieces]
    assert 100 < sum(expected) < 900
    assert [csv_text._is_strictly_quoted(piece, b",") for piece in pieces] == expected


def test_a_column_outgrows_its_room_and_turns_to_floats(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_text, "PIECE_BYTES", 100)
    cells = [*range(700), "NA", *range(5), 0.5, *range(700)]
    (path := tmp_path / "a.csv.gz").write_bytes(
        gzip.compress("".join(f"{cell},{n}\n" for n, cell in enumerate(cells)).encode())
    )
    expected = {"x": [np.nan if cell == "NA" else cell for cell in cells], "n": list(range(len(cells)))}
    np.testing.assert_equal(read(path, names=["x", "n"]), expected)
