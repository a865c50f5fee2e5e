import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxflow as jf
from jaxflow.cli import main
from jaxflow.cli.sources import load_examples

pytestmark = pytest.mark.filterwarnings("default::jaxflow.io.DataWarning")


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        found = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return command


def score(output):
    return float(output.splitlines()[-1].split(": ")[1])


@pytest.fixture
def idx(tmp_path):
    """Images in which the row that the label names is bright."""
    (folder := tmp_path / "idx").mkdir()
    draw = np.random.default_rng(0)
    for part, count in (("train", 96), ("t10k", 12)):
        labels, images = np.arange(count, dtype="u1") % 3, draw.integers(99, size=(count, 8, 8), dtype="u1")
        images[np.arange(count), labels] = 255
        jf.io.write_idx(folder / f"{part}-images-idx3-ubyte", images)
        jf.io.write_idx(folder / f"{part}-labels-idx1-ubyte", labels)
    return folder


@pytest.fixture
def table(tmp_path):
    rows = [
        f"id{n};{'' if n == 7 else n * 1000};{('red', 'blue')[n % 2]};{2 * n + 50 * (n % 2)},5;{'ab'[n % 2]}"
        for n in range(120)
    ]
    (tmp_path / "table.csv").write_text("\n".join(["id;size;colour;price;kind", *rows]))
    return tmp_path / "table.csv"


@pytest.fixture
def images(tmp_path):
    image = pytest.importorskip("PIL.Image")
    for name in ("blue", "red"):
        (tmp_path / "images" / name).mkdir(parents=True)
        for number in range(10):
            image.new("RGB", (8 + number, 8), name).save(tmp_path / "images" / name / f"{number}.png")
    return tmp_path / "images"


def test_idx_to_ctf_and_back_gives_the_same_bytes(run, idx, tmp_path):
    run("convert", idx, tmp_path / "ctf")
    assert (tmp_path / "ctf" / "test.ctf").read_text().startswith("|labels 1 0 0 |features 255 255 ")
    run("convert", tmp_path / "ctf", tmp_path / "back")
    assert {f.name: f.read_bytes() for f in (tmp_path / "back").iterdir()} == {
        f.name: f.read_bytes() for f in idx.iterdir()
    }
    run("convert", idx / "t10k-images-idx3-ubyte", tmp_path / "one.ctf")
    assert (tmp_path / "one.ctf").read_text() == (tmp_path / "ctf" / "test.ctf").read_text()
    assert "--force" in run("convert", idx, tmp_path / "ctf", status=1)


def test_inspect(run, idx, table, images, tmp_path):
    output = run("inspect", idx, "--picture", tmp_path / "samples.png")
    assert all(text in output for text in ("length: 96", "Spec((8, 8), uint8)", "  2: 32", "@@@@"))
    assert output.endswith(f"saved {tmp_path / 'samples.png'}\n")
    assert all(
        text in run("inspect", table) for text in ("length: 120", "'size': Spec((), float64)", "a: 60")
    )
    assert "blue: 10" in run("inspect", images)


def test_inspect_tells_the_kind_of_every_sample(run, samples):
    kinds = {
        "csv": "csv",
        "ctf": "ctf",
        "idx": "idx",
        "image-map": "image-map",
        "images": "image",
        "text": "csv",
        "tfrecord": "tfrecord",
    }
    for folder, kind in kinds.items():
        for path in (samples / folder).iterdir():
            if path.is_file() and path.suffix != ".md":
                assert f"({kind})" in run("inspect", path, "--max-errors", 9, "--samples", 1)


def test_errors_are_one_message(run, idx, table, tmp_path):
    (cut := idx / "t10k-images-idx3-ubyte").write_bytes(cut.read_bytes()[:-1])
    for arguments, cause in [
        (["--data", idx], cut.name),
        (["--data", tmp_path / "absent"], "absent"),
        (["--data", table, "--label", "weight"], "'colour'"),
        (["--data", table, "--label", "id"], "--label"),
        (["--data", table, "--out", table], "overwrite"),
        (["--out", tmp_path / "absent" / "model"], "folder"),
    ]:
        message = run("train", *arguments, status=1)
        assert message.startswith("jaxflow: error: ") and cause in message and message.count("\n") == 1


def test_a_saved_model_reads_a_raw_table(run, table, tmp_path):
    pytest.importorskip("flatbuffers")
    model = tmp_path / "model"
    assert score(run("train", "--data", table, "--epochs", 50, "--out", model)) == 1
    assert "accuracy: 1.0000" in run("evaluate", model, "--data", table)
    (tmp_path / "new.csv").write_text("Price,Colour,Size\n9.5,red,4000\n60.5,blue,\n")
    assert jf.load(model).class_names == ["a", "b"]
    first, second = run("predict", model, tmp_path / "new.csv", "--top", 1).splitlines()
    assert " a " in f"{first} ".replace("\t", " ") and " b " in f"{second} ".replace("\t", " ")
    assert "float32" in run("inspect", model)


def test_a_stored_recipe_still_reads(table):
    recipe = json.loads((Path(__file__).parents[1] / "stored" / "recipe-v1.json").read_text())
    x, y = load_examples(table, recipe)[1]
    assert (x.tolist(), int(y)) == ([1000, 1, 0, 52.5], 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["idx", "ctf", "images", "regression"])
def test_each_kind_trains_saves_and_evaluates(run, idx, images, table, tmp_path, kind):
    run("convert", idx, tmp_path / "ctf")
    data = {"idx": idx, "ctf": tmp_path / "ctf", "images": images, "regression": table}[kind]
    options = ["--label", "price"] if kind == "regression" else []
    trained = run("train", "--data", data, "--out", tmp_path / "model", "--epochs", 30, *options)
    tested = run("evaluate", tmp_path / "model", "--data", data)
    for output in (trained, tested):
        assert score(output) < 20 if kind == "regression" else score(output) == 1


@pytest.mark.slow
def test_the_first_command():
    output = subprocess.run(
        [sys.executable, "-m", "jaxflow", "train"], capture_output=True, text=True, check=True
    )
    assert output.stdout.splitlines()[-1].startswith("test accuracy: ")
    assert score(output.stdout) > 0.95


@pytest.mark.slow
def test_fashion_mnist(run, fashion_mnist):
    assert score(run("train", "--data", fashion_mnist)) > 0.87


@pytest.mark.parametrize("name", ["id", "row"])
def test_train_names_its_columns_an_id_and_the_baseline(capsys, tmp_path, name):
    noise = np.random.default_rng(0).normal(size=40)
    rows = "".join(f"{n},{value:.3f},{'ab'[n >= 30]}\n" for n, value in enumerate(noise))
    (path := tmp_path / "sorted.csv").write_text(f"{name},noise,label\n{rows}")
    assert main(["train", "--data", str(path), "--test", str(path), "--epochs", "1", "--hidden"]) == 0
    out, err = capsys.readouterr()
    assert f"columns used: '{name}', 'noise'" in out
    assert "majority baseline (always 'a'): 0.7500" in out
    assert f"['{name}'] look like ids" in err
