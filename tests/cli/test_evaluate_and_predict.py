import csv

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import jaxflow as jf
from jaxflow.cli import main

COLOURS = {"=red": (200, 10, 10), "green": (10, 200, 10), "blue": (10, 10, 200)}
MEAN_COLOUR = """
node { name: "axes" op: "Const" attr { key: "value" value { tensor { dtype: DT_INT32
  tensor_shape { dim { size: 2 } } int_val: [%s] } } } }
node { name: "scores" op: "Mean" input: ["pixels", "axes"] }
"""
PIXELS = """
node { name: "pixels" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
  attr { key: "shape" value { shape { %s } } } }
"""
DECODED = """
node { name: "file" op: "Placeholder" attr { key: "dtype" value { type: DT_STRING } } }
node { name: "image" op: "DecodePng" input: "file" }
node { name: "pixels" op: "Cast" input: "image" attr { key: "DstT" value { type: DT_FLOAT } } }
"""


def dims(*sizes):
    return " ".join(f"dim {{ size: {size} }}" for size in sizes)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for size, (name, colour) in enumerate(COLOURS.items(), 5):
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.new("RGB", (size, 9), colour).save(f"images/{name}/a.png")
    (tmp_path / "labels.txt").write_text("\ufeff" + "\r\n".join(COLOURS) + "\r\n")

    def run(command, status=0):
        assert main(command.split()) == status, capsys.readouterr()
        captured = capsys.readouterr()
        return captured.err if status else captured.out.splitlines()

    return run


@pytest.mark.parametrize(
    "graph",
    [
        PIXELS % dims(-1, 4, 4, 3) + MEAN_COLOUR % "1, 2",
        PIXELS % dims(2, 3, 6, 6) + MEAN_COLOUR % "2, 3",
        PIXELS % "unknown_rank: true" + MEAN_COLOUR % "1, 2",
        DECODED + MEAN_COLOUR % "0, 1",
    ],
    ids=["channels last", "channels first in pairs", "any shape", "file bytes"],
)
def test_a_frozen_classifier(run, tmp_path, graph):
    (tmp_path / "g.pb").write_text(graph)
    assert run("predict g.pb images --labels labels.txt --top 1") == [
        f"images/{name}/a.png: {name} (100.0%)" for name in sorted(COLOURS)
    ]
    assert run("evaluate g.pb --data images --labels labels.txt") == [
        "examples: 3",
        "loss: 0.0000",
        "accuracy: 1.0000",
    ]
    assert "scores  Mean" in "\n".join(run("inspect g.pb"))


def test_scaling_and_csv(run, tmp_path):
    (tmp_path / "g.pb").write_text(PIXELS % dims(-1, -1, -1, 3) + MEAN_COLOUR % "1, 2")
    command = "predict g.pb images/=red/a.png --image-size 4 --mean 100,10,0 --std 10"
    assert run(f"{command} --top 0") == ["images/=red/a.png: [10.0, 0.0, 1.0]"]
    run(f"{command} --top 2 --labels labels.txt --csv out.csv")
    with open("out.csv") as file:
        (row,) = csv.DictReader(file)
    assert (row["label"], row["label_2"]) == ("'=red", "blue")
    assert float(row["probability_2"]) == pytest.approx(np.e / np.exp([10, 0, 1]).sum(), rel=1e-4)


def test_saved_preprocessing_is_applied_and_regression_is_scored(run, tmp_path):
    x = np.array([[1.0], [2.0], [6.0]], np.float32)
    layer = jf.preprocessing.Normalization().adapt(x)
    jf.save(jf.Model(lambda w, x: w * x[:, 0] + 3, jnp.float32(x.std())), "m.jf", x, preprocessing=layer)
    (tmp_path / "t.csv").write_text("x,target\n1,1.5\n2,2.5\n6,6.5\n")
    assert run("evaluate m.jf --data t.csv") == [
        "examples: 3",
        f"r2: {1 - 0.25 / x.var():.4f}",
        "rmse: 0.5000",
    ]
    np.save("x.npy", x)
    rows = list(csv.reader(run("predict m.jf x.npy --csv -")))
    assert rows[0] == ["input", "output"] and rows[3][0] == "x.npy[2]"
    np.testing.assert_allclose([float(value) for _, value in rows[1:]], x[:, 0], rtol=1e-5)
    assert "preprocessing: 'Normalization'" in run("inspect m.jf")


@pytest.mark.filterwarnings("default::jaxflow.io.DataWarning")
def test_an_id_never_becomes_a_formula(run, capsys):
    jf.save(jf.Model(lambda w, x: w * x[:, 0], jnp.float32(2)), "m.jf", np.ones((3, 1), np.float32))
    formulas, plain = ["=1+1", "+A1", "-A1", "@SUM(A1)", "-1-1"], ["-7", "-.5", "a=b"]
    with open("t.csv", "w", newline="") as file:
        csv.writer(file).writerows([("Key", "x"), *((key, 1) for key in formulas + plain)])
    assert main(["predict", "m.jf", "t.csv", "--id", "Key", "--csv", "-"]) == 0
    out, err = capsys.readouterr()
    written = [row["Key"] for row in csv.DictReader(out.splitlines())]
    assert written == [f"'{key}" for key in formulas] + plain
    assert "5 id(s) in 'Key' start like a formula" in err


def test_an_id_column_is_kept_as_written(run, tmp_path):
    jf.save(jf.Model(lambda w, x: w * x[:, 0], jnp.float32(2)), "m.jf", np.ones((3, 1), np.float32))
    ids = ["00123", "NA", "-1.50", "", "1.50", "a,b", "16777217"]
    with open("t.csv", "w", newline="") as file:
        csv.writer(file).writerows([("Key", "x"), *zip(ids, range(7), strict=True)])
    large = [2**62 + 1, -5]
    pq.write_table(pa.table({"x": [7.0, 8.0], "Key": large}), "t.parquet")
    rows = list(csv.DictReader(run("predict m.jf t.csv t.parquet --id Key --csv -")))
    assert [row["Key"] for row in rows] == [*ids, *map(str, large)]
    assert [float(row["output"]) for row in rows] == list(range(0, 18, 2))
    assert run("predict m.jf t.csv --id key")[0] == "00123: 0.0"
    assert "no column 'name'" in run("predict m.jf t.csv --id name", status=1)
    assert "CSV or Parquet" in run("predict m.jf images --id Key", status=1)
    (tmp_path / "u.csv").write_text("output,x\na,1\n")
    assert "also a column" in run("predict m.jf u.csv --id output --csv out.csv", status=1)

    (tmp_path / "v.csv").write_text(
        "Key;x;label\n" + "".join(f"k{n};{n % 2};{'ab'[n % 2]}\n" for n in range(40))
    )
    run("train --data v.csv --columns x --label label --epochs 1 --hidden 4 --quiet --out v.jf")
    rows = list(csv.DictReader(run("predict v.jf v.csv --id Key --top 1 --csv -")))
    assert list(rows[0]) == ["input", "Key", "label", "probability"]
    assert [row["Key"] for row in rows] == [f"k{n}" for n in range(40)]


def test_train_then_evaluate_and_predict(run):
    trained = run("train --epochs 1 --hidden 16 --quiet --out digits.jf")
    assert run("evaluate digits.jf --data digits")[1:] == [
        line.removeprefix("test ") for line in trained[-2:]
    ]
    images, labels = jf.datasets.digits()[1].to_arrays()
    np.save("x.npy", images)
    guesses = [int(row["label"]) for row in csv.DictReader(run("predict digits.jf x.npy --csv -"))]
    assert f"test accuracy: {np.mean(np.array(guesses) == labels):.4f}" == trained[-1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict absent.pb images", "Cannot read absent.pb"),
        ("predict labels.txt images", "not a jaxflow model"),
        ("predict g.pb absent.png", "absent.png"),
        ("predict g.pb images --output score", "Did you mean 'scores'"),
        ("predict g.pb images --mean 1,2", "--mean has 2 numbers"),
        ("predict g.pb images --std 0", "above 0"),
        ("predict g.pb images --image-size 9", "shape (4, 4, 3), not (9, 9, 3)"),
        ("predict g.pb images --feed rate", "NAME=NUMBER"),
        ("predict g.pb images --csv g.pb", "overwrite"),
        ("evaluate g.pb --data images --labels g.pb", "has the subfolders"),
        ("evaluate g.pb --data images --output pixels", "Only class scores"),
    ],
)
def test_mistakes(run, tmp_path, command, message):
    (tmp_path / "g.pb").write_text(PIXELS % dims(-1, 4, 4, 3) + MEAN_COLOUR % "1, 2")
    assert message in run(command, status=1)
