import io

import numpy as np
import pytest

import jaxflow as jf

Image = pytest.importorskip("PIL.Image")
MASK = np.uint8([[0, 1], [2, 255]])


def saved(image, kind):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF"])
def test_a_palette_keeps_its_indices(kind):
    image = Image.fromarray(MASK)
    image.putpalette(np.random.default_rng(0).bytes(768))
    np.testing.assert_array_equal(
        jf.io.decode_image(saved(image, kind), raw=True), MASK[..., None], strict=True
    )
    larger = jf.io.decode_image(saved(image, kind), image_size=4, raw=True)
    np.testing.assert_array_equal(larger[..., 0], MASK.repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize(
    ("pixels", "kind"),
    [
        (np.uint16([[0, 1], [300, 65535]]), "PNG"),
        (np.array([[0, 1], [300, 65535]], ">u2"), "TIFF"),
        (np.int32([[-1, 70_000]]), "TIFF"),
        (np.float32([[0.5, -2]]), "TIFF"),
        (MASK > 1, "PNG"),
        (np.dstack([MASK, MASK.T, MASK]), "PNG"),
    ],
)
def test_other_depths_keep_their_values(pixels, kind):
    content, size = saved(Image.fromarray(pixels), kind), (2 * len(pixels), 2)
    np.testing.assert_array_equal(jf.io.decode_image(content, raw=True), np.atleast_3d(pixels))
    np.testing.assert_array_equal(
        jf.io.decode_image(content, image_size=size, raw=True)[::2], np.atleast_3d(pixels)
    )


@pytest.mark.parametrize("content", [b"P5 3 1 20\n\0\1\x14", b"P2 3 1 1000\n0 1 20\n"])
def test_a_small_maximum_does_not_stretch_the_values(content):
    assert jf.io.decode_image(content, raw=True).ravel().tolist() == [0, 1, 20]
