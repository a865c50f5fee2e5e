"""`jaxflow inspect --picture`: which images it shows, and what it writes by them."""

import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageDraw

import jaxflow as jf
from jaxflow.cli import main

COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}
NAMES = ["blue"] * 23 + ["red"] * 23


def png(colour):
    Image.new("RGB", (400, 200), COLOURS[colour]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def draw(tmp_path, monkeypatch):
    """Gives the picture, and the texts in it."""
    texts, write = [], ImageDraw.ImageDraw.text

    def watched(self, place, text, *others):
        texts.append(text)
        write(self, place, text, *others)

    def run(path, *flags):
        monkeypatch.setattr(ImageDraw.ImageDraw, "text", watched)
        monkeypatch.chdir(tmp_path)
        assert main(["inspect", path, "--picture", "out.png", *flags]) == 0
        return jf.io.decode_image("out.png"), texts

    return run


def tiles_in(picture):
    """The colour of each image, in reading order. They keep their proportions, at 128 by 64."""
    is_image = sum((picture == colour).all(-1) for colour in COLOURS.values()).astype(bool)
    corners = np.argwhere(is_image & ~np.roll(is_image, 1, 0) & ~np.roll(is_image, 1, 1))
    assert is_image.sum() == len(corners) * 128 * 64
    assert all((picture[y + 96 : y + 118, x : x + 128] < 99).all(-1).any() for y, x in corners), "no caption"
    return ["red" if picture[y, x, 0] else "blue" for y, x in corners]


def test_a_folder_shows_all_its_classes_by_name(draw, tmp_path):
    for number, name in enumerate(NAMES):
        (tmp_path / "pets" / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / "pets" / name / f"{number}.png").write_bytes(png(name))
    picture, texts = draw("pets")
    assert tiles_in(picture) == texts[:-1] == ["blue"] * 12 + ["red"] * 12
    assert texts[-1] == "pets (image-folder)"


def test_the_images_in_tars_are_decoded(draw, tmp_path):
    with tarfile.open(tmp_path / "pets.tar", "w") as tar:
        for number, name in enumerate(COLOURS):
            for suffix, data in [("cls", name.encode()), ("png", png(name))]:
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    picture, texts = draw("pets.tar")
    assert tiles_in(picture) == texts[:-1] == ["red", "blue"]


def test_the_images_in_parquet_are_decoded_and_long_labels_are_shortened(draw, tmp_path):
    rows = [{"image": {"bytes": png(name), "path": "a"}, "label": name + "x" * 999 + "z"} for name in NAMES]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "pets.parquet")
    picture, texts = draw("pets.parquet", "--samples", "2")
    assert tiles_in(picture) == ["blue", "red"]
    assert texts[1].startswith("redx") and texts[1].endswith("xz") and len(texts[1]) < 25


def test_images_without_labels_are_numbered(draw, tmp_path):
    np.save(tmp_path / "stack.npy", np.zeros((9, 5, 5), "u1"))
    assert draw("stack.npy", "--samples", "3")[1][:-1] == ["row 0", "row 3", "row 6"]


@pytest.mark.parametrize(("name", "message"), [("out.png", "holds none"), ("out.jpg", "writes PNG")])
def test_what_cannot_be_drawn_is_refused(name, message, tmp_path, capsys):
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    assert main(["inspect", str(tmp_path / "table.csv"), "--picture", str(tmp_path / name)]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / name).exists()
