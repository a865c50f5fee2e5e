"""`decode_random_crop`, against Pillow's crop and resize, and against torchvision's distribution."""

import functools
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import jaxflow as jf
from jaxflow.io import images

Image, ImageOps = pytest.importorskip("PIL.Image"), pytest.importorskip("PIL.ImageOps")
for module in ("simplejpeg", "cv2", "cykooz_resizer"):
    pytest.importorskip(module)
WINDOWS = json.loads((Path(__file__).parents[1] / "stored" / "crops-v1.json").read_text())
NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(45, 59, 3), dtype=np.uint8))


def encoded(image, kind="JPEG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def turned(orientation):
    (exif := Image.Exif())[274] = orientation
    return exif


def crop(seed, data, size, **options):
    return jf.io.decode_random_crop(np.random.default_rng(seed), data, size, **options)


@functools.cache
def chart(height, width):
    """An image whose pixels are their own row and column."""
    return encoded(Image.fromarray(np.dstack([*np.indices((height, width), np.uint8)] * 2)[..., :3]), "BMP")


def window(seed, height, width, **options):
    """`[top, left, height, width]`. The corners of an enlarged window are its own corner pixels."""
    pixels = crop(seed, chart(height, width), (height, width), **options).astype(int)
    return [*pixels[0, 0, :2].tolist(), *(pixels[-1, -1, :2] - pixels[0, 0, :2] + 1).tolist()]


def by_pillow(seed, content, size):
    whole = Image.fromarray(jf.io.decode_image(content))
    top, left, height, width = window(seed, whole.height, whole.width)
    return np.asarray(whole.crop((left, top, left + width, top + height)).resize(size[::-1], 2), int)


def test_the_draws_are_pinned():
    for (height, width), windows in WINDOWS["pinned"]:
        assert [window(seed, height, width) for seed in range(len(windows))] == windows


@pytest.mark.parametrize("case", WINDOWS["torchvision"], ids=lambda case: str(case["shape"]))
def test_windows_are_distributed_as_torchvisions(case):
    """`below` has, for each figure of a window, the share of torchvision's that are at most 0, 1, 2, ..."""
    windows = np.array([window(seed, *case["shape"], **case["options"]) for seed in range(2000)])
    for figure, below in zip([*windows.T, windows[:, 2] + windows[:, 3]], case["below"], strict=True):
        ours = (figure[:, None] <= np.arange(len(below))).mean(0)
        assert np.abs(ours - below).max() < 0.04


FILES = {
    "4:4:4": encoded(NOISE, subsampling=0),
    "4:2:2": encoded(NOISE, subsampling=1),
    "4:2:0": encoded(NOISE, subsampling=2),
    "restarts": encoded(NOISE, restart_marker_blocks=2),
    "progressive": encoded(NOISE, progressive=True),
    "grey": encoded(NOISE.convert("L")),
    "CMYK": encoded(NOISE.convert("CMYK")),
    "RGB": encoded(NOISE, keep_rgb=True),
    "trailer": encoded(NOISE) + b"\0more",
    "PNG": encoded(NOISE, "PNG"),
    "palette": encoded(NOISE.quantize(), "PNG"),
    "alpha": encoded(NOISE.convert("RGBA"), "WEBP"),
    "turned PNG": encoded(NOISE, "PNG", exif=turned(6)),
    **{f"orientation {tag}": encoded(NOISE, exif=turned(tag)) for tag in range(1, 9)},
    **{f"{size} pixels": encoded(NOISE.resize(size)) for size in [(1, 1), (1, 9), (9, 1), (8, 2)]},
}


@pytest.mark.parametrize("name", FILES)
def test_the_crop_is_pillows_crop_of_the_decoded_image(name):
    for seed in range(12):
        ours = crop(seed, FILES[name], (31, 33))
        assert (ours.dtype, ours.flags.c_contiguous, ours.flags.writeable) == (np.uint8, True, True)
        np.testing.assert_allclose(ours, by_pillow(seed, FILES[name], (31, 33)), atol=2)
        # Antialiasing makes no difference to an enlargement.
        enlarged = crop(seed, FILES[name], (60, 70), antialias=False)
        np.testing.assert_allclose(enlarged, by_pillow(seed, FILES[name], (60, 70)), atol=2)


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize(("antialias", "tolerance"), [(True, 2), (False, 8)])
def test_shrinking_while_decoding_keeps_the_window(orientation, antialias, tolerance):
    smooth = NOISE.crop((0, 0, 4, 4)).resize((251, 203), Image.Resampling.BICUBIC)
    content = encoded(smooth, quality=95, exif=turned(orientation))
    for seed, size in enumerate([(8, 10), (20, 16), (40, 40)] * 6):
        error = np.abs(crop(seed, content, size, antialias=antialias) - by_pillow(seed, content, size))
        assert error.mean() < tolerance


def test_only_antialiasing_smooths_fine_stripes():
    stripes = encoded(Image.fromarray(np.tile(np.uint8([0, 255]), (90, 45))), "PNG")
    whole = {"scale": (1, 1), "ratio": (1, 1)}
    assert (
        crop(0, stripes, 30, **whole).std() < 20 < 100 < crop(0, stripes, 30, antialias=False, **whole).std()
    )


@pytest.mark.parametrize("name", ["4:2:0", "restarts", "progressive", "orientation 6"])
def test_a_damaged_file_is_read_or_refused_as_by_decode_image(name, mutations):
    content = FILES[name]
    for stop in (0, 1, 30, len(content) // 2, len(content) - 20):
        with pytest.raises(jf.FormatError, match=f"{stop} bytes"):
            crop(0, content[:stop], 8)
    for seed, damaged in enumerate(mutations(content, 100)):
        try:
            whole = jf.io.decode_image(damaged)
        except (jf.FormatError, UserWarning):
            with pytest.raises((jf.FormatError, UserWarning)):
                crop(seed, damaged, 8)
        else:
            if max(whole.shape) < 64:
                np.testing.assert_allclose(
                    crop(seed, damaged, 33), by_pillow(seed, damaged, (33, 33)), atol=2
                )


@pytest.mark.parametrize("name", [name for name in FILES if FILES[name].startswith(b"\xff\xd8")])
def test_decode_image_gives_the_same_without_simplejpeg(name, monkeypatch):
    def decoded():
        return [
            jf.io.decode_image(FILES[name], channels, image_size=size, crop_to_aspect_ratio=cut).tolist()
            for channels, cut in [(1, True), (3, False), (4, False)]
            for size in (None, (3, 5), (10, 7), (20, 26), 50)
        ]

    quick = decoded()
    monkeypatch.setattr(images, "matches_pillow", lambda: False)
    assert decoded() == quick


def test_an_image_too_large_for_pillow_is_refused(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(jf.FormatError, match="too large"):
        crop(0, FILES["grey"], 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size"),
        ({"size": (1, 2, 3)}, "height, width"),
        ({"scale": 0.5}, "scale"),
        ({"scale": (1, 0.5)}, "scale"),
        ({"ratio": (0, 1)}, "ratio"),
        ({"ratio": (1, np.nan)}, "ratio"),
        ({"rng": 0}, "random=True"),
        ({"data": {"bytes": b"", "path": ""}}, r'\["bytes"\]'),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(jf.Error, match=message):
        jf.io.decode_random_crop(
            **{"rng": np.random.default_rng(0), "data": FILES["grey"], "size": 8} | options
        )


def example(rng, data, label):
    return jf.io.decode_random_crop(rng, data, 8), np.int32(label)


def test_a_folder_tars_and_parquet_give_the_same_crops(tmp_path, file_of):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    files = [FILES[name] for name in ("4:2:0", "PNG", "CMYK", "grey", "progressive")]
    with tarfile.open(tmp_path / "train.tar", "w") as archive:
        for label, content in enumerate(files):
            archive.add(file_of(content, f"folder/{label}/image.JPEG"), f"{label}.jpg")
            archive.add(file_of(str(label)), f"{label}.cls")
    rows = [
        {"image": {"bytes": each, "path": f"{n}.jpg" if n % 2 else None}, "label": n}
        for n, each in enumerate(files)
    ]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "train.parquet")

    folder = jf.io.read_image_folder(tmp_path / "folder", decode=False)
    assert list(folder.as_numpy_iterator()) == list(zip(files, range(5), strict=True))
    tars = jf.io.read_webdataset(tmp_path / "train.tar").map(lambda row: (row["jpg"], row["cls"]))
    tables = [
        jf.io.read_parquet(tmp_path / "train.parquet", lazy=lazy).map(
            lambda row: (row["image.bytes"], row["label"])
        )
        for lazy in (False, True)
    ]
    stored = folder.save(tmp_path / "saved"), folder.cache(tmp_path / "cache")
    expected = folder.host_map(example, random=True).shuffle()
    jf.testing.check_dataset(expected.batch(2))
    for source in (tars, *tables, *stored):
        crops = source.host_map(example, random=True).to_arrays()
        np.testing.assert_equal(crops, folder.host_map(example, random=True).to_arrays())


def test_a_damaged_file_in_a_folder_is_named_and_can_be_skipped(tmp_path, file_of):
    file_of(FILES["grey"], "cats/good.jpg")
    file_of(FILES["grey"][:-50], "cats/short.jpg")
    crops = jf.io.read_image_folder(tmp_path, decode=False).shuffle().host_map(example, random=True)
    with pytest.raises(jf.RecordError, match=r"short\.jpg is a cut"):
        list(crops)
    assert len(list(crops.ignore_errors())) == 1
    with pytest.raises(jf.ArgumentError, match="decode_random_crop"):
        jf.io.read_image_folder(tmp_path, decode=False, image_size=8)


@pytest.mark.parametrize(
    ("decode", "random", "advice"), [(True, True, "decode=False"), (False, False, "random=True")]
)
def test_a_wrong_call_is_not_blamed_on_the_record(tmp_path, decode, random, advice):
    (tmp_path / "cats").mkdir()
    Image.new("RGB", (9, 9)).save(tmp_path / "cats" / "0.jpg")
    files = jf.io.read_image_folder(tmp_path, decode=decode)
    with pytest.raises(jf.RecordError, match=advice) as caught:
        list(files.host_map(lambda rng, data, label: jf.io.decode_random_crop(rng, data, 4), random=random))
    assert "ignore_errors" not in str(caught.value)
