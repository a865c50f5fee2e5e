import io

import numpy as np
import pytest

import jaxflow as jf

Image, ImageOps = pytest.importorskip("PIL.Image"), pytest.importorskip("PIL.ImageOps")
PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
BLACK, BLUE, GREEN, RED = [0, 0, 0], [0, 0, 254], [0, 255, 1], [254, 0, 0]


def encoded(pixels, kind="PNG", **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "name, shape, total",
    [
        ("pil_sample_cmyk.jpg", (100, 100), 430621),
        ("hopper_gray.jpg", (128, 128), 4162803),
        ("hopper_orientation_6.jpg", (128, 128), 4343178),
        ("orientation_rectangle.jpg", (2, 1), 508),
        ("pil123p.png", (150, 162), 1041128),
        ("pil123rgba.png", (150, 162), 1055437),
        ("16_bit_binary_pgm.png", (100, 20), 765000),
        ("1_trns.png", (64, 64), 1525410),
        ("pal8topdown.bmp", (64, 127), 2899835),
        ("rgb16-565.bmp", (64, 127), 2939487),
        ("hopper.gif", (128, 128), 4343952),
    ],
)
def test_samples(samples, name, shape, total):
    image = jf.io.decode_image(samples / "images" / name)
    assert (image.shape, image.dtype) == ((*shape, 3), np.uint8)
    assert image.sum() == pytest.approx(total, rel=0.01 * name.endswith("jpg"))
    for channels in (1, 4):
        assert jf.io.decode_image(samples / "images" / name, channels, image_size=(5, 7)).shape == (
            5,
            7,
            channels,
        )


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(kind, orientation):
    (exif := Image.Exif())[274] = orientation
    content = encoded(PIXELS, kind, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    np.testing.assert_array_equal(jf.io.decode_image(content), upright)
    np.testing.assert_array_equal(jf.io.decode_image(content, image_size=upright.shape[:2]), upright)


def test_resizing():
    cropped = jf.io.decode_image(encoded(PIXELS), image_size=6, crop_to_aspect_ratio=True)
    np.testing.assert_array_equal(cropped, PIXELS[:, 1:7])
    ramp = np.add.outer(np.arange(101), np.arange(150)).astype(np.uint8)
    small = [
        jf.io.decode_image(encoded(ramp, kind), 1, image_size=(10, 12)).astype(int)
        for kind in ("PNG", "JPEG")
    ]
    assert np.abs(small[0] - small[1]).max() <= 3


def test_damaged_images_are_errors(mutations):
    for kind in ("PNG", "JPEG", "BMP"):
        content = encoded(PIXELS, kind)
        with pytest.raises(jf.FormatError):
            jf.io.decode_image(content[: len(content) // 2])
        for damaged in mutations(content, 60):
            try:
                assert jf.io.decode_image(damaged).shape[2] == 3
            except jf.FormatError as error:
                assert f"{len(damaged)} bytes" in str(error)


def test_folders(file_of, tmp_path):
    file_of(encoded(PIXELS), "dog/a.PNG")
    file_of(encoded(PIXELS[:3, :, 0]), "cat/b.png")
    file_of("", "cat/Thumbs.db")
    (cat, zero), (dog, one) = jf.io.read_image_folder(tmp_path).as_numpy_iterator()
    assert (cat.shape, zero, dog.tolist(), one) == ((3, 8, 3), 0, PIXELS.tolist(), 1)
    file_of("not an image", "cat/broken.jpg")
    data = jf.io.read_image_folder(tmp_path, image_size=4)
    with pytest.raises(jf.RecordError, match=r"broken\.jpg"):
        list(data)
    assert [images.shape for images, _ in data.ignore_errors().batch(8)] == [(2, 4, 4, 3)]


@pytest.mark.parametrize(
    "name",
    [
        "ImageReaderSimple",
        "ImageAndTextReaderSimple",
        "ImageReaderZip",
        "Base64ImageReaderSimple",
        "ImageReader3Dots",
    ],
)
def test_sample_maps(samples, name):
    images, labels = (
        jf.io.read_image_map(samples / "image-map" / f"{name}_map.txt", num_classes=4)
        .batch(4)
        .take(1)
        .as_numpy_iterator()
        .__next__()
    )
    assert labels.tolist() == ([0, 3] if "Dots" in name else [0, 1, 2, 3])
    assert images.shape[1:] == (8, 4, 3)
    np.testing.assert_allclose(
        images[:, 0, 0].astype(int), np.array([BLACK, BLUE, GREEN, RED])[labels], atol=2
    )


def test_a_label_out_of_range_names_its_line(samples):
    with pytest.raises(jf.FormatError, match="line 4: label 10"):
        jf.io.read_image_map(samples / "image-map" / "ImageReaderLabelOutOfRange_map.txt", num_classes=4)


def test_maps_as_people_write_them(file_of, tmp_path, monkeypatch):
    file_of(encoded(PIXELS), "maps/my images/a@2x.png")
    file_of(encoded(PIXELS[:1]), "here.png")
    monkeypatch.chdir(tmp_path)
    path = file_of(
        "\ufeffmy images\\\\a@2x.png\t1\r\n\r\nhere.png\t2 \r\nk\t...\\my images/a@2x.png\t3\tmore",
        "maps/map",
    )
    data = jf.io.read_image_map(path)
    monkeypatch.chdir("/")
    assert [(len(image), label) for image, label in data.as_numpy_iterator()] == [(6, 1), (1, 2), (6, 3)]
    for line in ("path\tlabel", "a.png 1", "a.png\t-1"):
        with pytest.raises(jf.FormatError, match="line 1"):
            jf.io.read_image_map(file_of(line))
    with pytest.raises(jf.RecordError, match=r"absent\.png"):
        list(jf.io.read_image_map(file_of("absent.png\t0")))
