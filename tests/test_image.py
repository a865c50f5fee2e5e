import jax
import numpy as np
import pytest
from PIL import Image

import jaxflow as jf

KEYS = jax.random.split(jax.random.key(0), 2000)
IMAGE = np.arange(1, 61, dtype="u1").reshape(4, 5, 3)


def draws(transform, image, *arguments, **options):
    return np.asarray(jax.jit(jax.vmap(lambda key: transform(key, image, *arguments, **options)))(KEYS))


def assert_uniform_over(found, candidates):
    counts = np.array([(found == c).reshape(len(found), -1).all(1).sum() for c in candidates])
    expected = len(found) / len(candidates)
    assert found.dtype == candidates[0].dtype
    assert counts.sum() == len(found)
    assert abs(counts - expected).max() < 4 * expected**0.5


@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., 0]], ids=["colour", "grey"])
def test_every_crop_is_equally_likely(image):
    padded = np.pad(image, [(1, 1), (2, 2), (0, 0)][: image.ndim], constant_values=99)
    crops = [padded[i : i + 4, j : j + 6] for i in range(3) for j in range(4)]
    assert_uniform_over(draws(jf.image.random_crop, image, (4, 6), padding=(1, 2), fill_value=99), crops)


def test_flips():
    flips = [IMAGE, IMAGE[:, ::-1], IMAGE[::-1], IMAGE[::-1, ::-1]]
    assert_uniform_over(draws(jf.image.random_flip, IMAGE), flips[:2])
    assert_uniform_over(draws(jf.image.random_flip, IMAGE, mode="vertical"), flips[::2])
    assert_uniform_over(draws(jf.image.random_flip, IMAGE, mode="horizontal_and_vertical"), flips)


def test_transforms_that_share_a_key_are_independent():
    def both(key, image):
        return jf.image.random_flip(key, jf.image.random_crop(key, image, (3, 4)))

    crops = [IMAGE[i : i + 3, j : j + 4] for i in (0, 1) for j in (0, 1)]
    assert_uniform_over(draws(both, IMAGE), crops + [crop[:, ::-1] for crop in crops])


@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., 0]], ids=["colour", "grey"])
def test_cutout_is_centred_on_any_pixel(image):
    patched = [image.copy() for _ in range(20)]
    for copy, (i, j) in zip(patched, np.ndindex(4, 5), strict=True):
        copy[max(i - 1, 0) : i + 1, max(j - 1, 0) : j + 2] = 0
    assert_uniform_over(draws(jf.image.cutout, image, (2, 3)), patched)


def test_cutout_fills_each_channel_with_its_own_value():
    filled = jf.image.cutout(KEYS[0], IMAGE, 20, fill_value=np.uint8([7, 8, 9]))
    np.testing.assert_array_equal(filled, np.broadcast_to([7, 8, 9], IMAGE.shape))


def augmented(key, image):
    image = jf.image.random_crop(key, image, (4, 5), padding=1)
    return jf.image.cutout(key, jf.image.random_flip(key, image, mode="horizontal_and_vertical"), 2)


def test_compiled_transforms_match_uncompiled_ones_and_have_gradients():
    for key in KEYS[:4]:
        expected = augmented(key, IMAGE)
        np.testing.assert_array_equal(jax.jit(augmented)(key, IMAGE), expected)
        gradient = jax.jit(jax.grad(lambda key, image: augmented(key, image).sum(), 1))(key, IMAGE * 1.0)
        np.testing.assert_array_equal(gradient, np.isin(IMAGE, expected))


def test_transforms_work_inside_shard_map():
    mesh, rows = jax.sharding.Mesh(jax.devices(), "rows"), jax.sharding.PartitionSpec("rows")
    images = np.stack([IMAGE] * 8)
    sharded = jax.jit(jax.shard_map(jax.vmap(augmented), mesh=mesh, in_specs=rows, out_specs=rows))
    np.testing.assert_array_equal(sharded(KEYS[:8], images), jax.vmap(augmented)(KEYS[:8], images))


def test_resize_against_pillow():
    grey = np.random.default_rng(0).integers(0, 256, (12, 9), "u1")
    expected = Image.fromarray(grey.astype("f4")).resize((13, 5), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(jf.image.resize(grey, (5, 13), antialias=True), expected, atol=1e-2)
    doubled = np.asarray(jf.image.resize(IMAGE, (8, 10), interpolation="nearest"))
    np.testing.assert_array_equal(doubled, IMAGE.repeat(2, 0).repeat(2, 1), strict=True)


def test_normalize_and_center_crop():
    np.testing.assert_allclose(
        jf.image.normalize(IMAGE, [10, 20, 30], 4), (IMAGE - np.array([10, 20, 30])) / 4
    )
    np.testing.assert_array_equal(jf.image.center_crop(IMAGE, 2), IMAGE[1:3, 1:3])


def test_mixup_blends_images_and_labels_alike():
    labels = np.arange(2000) % 1000
    images = np.eye(1000, dtype="u1")[labels].reshape(-1, 10, 100)
    mixed, soft = jax.jit(lambda x, y: jf.image.mixup(KEYS[0], x, y, alpha=2.0, num_classes=1000))(
        images, labels
    )
    np.testing.assert_allclose(mixed.reshape(2000, -1), soft)
    np.testing.assert_allclose(np.sum(soft, 1), 1, rtol=1e-6)
    own = np.asarray(soft)[np.arange(2000), labels]
    assert (own.mean(), own.var()) == pytest.approx((1 / 2, 1 / 20), rel=0.1)  # those of Beta(2, 2)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: jf.image.random_flip(KEYS[0], IMAGE[None]), "before batch"),
        (lambda: jf.image.random_flip(KEYS[:2], IMAGE), "one JAX key"),
        (lambda: jf.image.random_flip(KEYS[0], IMAGE, mode="both"), "horizontal_and_vertical"),
        (lambda: jf.image.center_crop(IMAGE, 5), "cannot cut 5×5 from 4×5"),
        (lambda: jf.image.resize(IMAGE, (4, 4, 3)), "without channels"),
        (lambda: jf.image.normalize(IMAGE, [0, 0], 1), "mean has shape"),
        (lambda: jf.image.normalize(IMAGE, 0, 0), "positive"),
        (lambda: jf.image.mixup(KEYS[0], IMAGE, np.arange(4)), "num_classes"),
        (lambda: jf.image.mixup(KEYS[0], IMAGE, 1), "after batch"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(jf.Error, match=message):
        misuse()
