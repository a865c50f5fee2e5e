"""The augmentations that draw sizes, angles and colours, against Pillow with the draws fixed."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image
from scipy import stats

import jaxflow as jf
from tests.image_oracles import FILTERS, PHOTO, PLACES, enhanced, rand_augmented, random_box, transformed

slow = pytest.mark.slow
KEYS = np.random.default_rng(0).integers(2**32, size=(2000, 2), dtype=np.uint32)
GREY = PHOTO[..., 1]
HEIGHT, WIDTH = GREY.shape
MOVES = ["shear_x", "shear_y", "translate_x", "translate_y", "rotate"]
TONES = ["brightness", "saturation", "contrast", "sharpness", "posterize", "solarize", "auto_contrast"]
OPERATIONS = ["identity", *MOVES, *TONES, "equalize"]


def draws(count, transform, image, *arguments, **options):
    each = jax.vmap(lambda key, image: transform(key, image, *arguments, **options), (0, None))
    # Compiling takes nearly all of these tests' time, and half as long this way.
    return np.asarray(
        jax.jit(each, compiler_options={"xla_backend_optimization_level": 0})(KEYS[:count], image)
    )


def share_off(found, expected, levels=1):
    """The share of each image's values that are more than `levels` off. Pillow rounds down where jaxflow rounds."""
    wrong = ~(abs(np.asarray(found, float) - expected) <= levels)
    return wrong.reshape(*wrong.shape[: wrong.ndim - expected.ndim], -1).mean(-1)


@functools.cache
def boxes(**options):
    places = draws(2000, jf.image.random_resized_crop, PLACES, 50, interpolation="nearest", **options)
    first, last = places[:, 0, 0].astype(int), places[:, -1, -1].astype(int)
    return np.concatenate([first, last - first + 1], 1)


def test_boxes_are_drawn_as_for_imagenet():
    rng = np.random.default_rng(0)
    ours, theirs = boxes(), np.array([random_box(rng, HEIGHT, WIDTH) for _ in range(4000)])

    def figures(box):
        top, left, high, wide = box.T
        return top, left, high, wide, high * wide, high / wide, top + high, left + wide, top - left

    for a, b in zip(figures(ours), figures(theirs), strict=True):
        assert stats.ks_2samp(a, b).pvalue > 0.001
    assert ours[:2].tolist() == [[6, 16, 25, 28], [2, 23, 12, 13]]  # on every JAX version


@pytest.mark.parametrize(("ratio", "box"), [((1, 1), [0, 6, 33, 33]), ((2, 3), [5, 0, 23, 46])])
def test_a_box_that_never_fits_gives_way_to_the_middle(ratio, box):
    assert (boxes(scale=(1, 1), ratio=ratio) == box).all()


@pytest.mark.parametrize(
    ("image", "size", "interpolation"),
    [
        (PHOTO, (13, 24), "bilinear"),
        (GREY, (40, 21), "bicubic"),
        (PHOTO / np.float32(255), (60, 9), "bilinear"),
    ],
    ids=["uint8", "grey", "floats"],
)
def test_a_resized_crop_is_pillows(image, size, interpolation):
    found = draws(8, jf.image.random_resized_crop, image, size, interpolation=interpolation)
    assert found.dtype == image.dtype
    for result, (top, left, high, wide) in zip(found, boxes()[:8], strict=True):
        planes = np.atleast_3d(image[top : top + high, left : left + wide]).astype("f4").transpose(2, 0, 1)
        resized = [Image.fromarray(plane).resize(size[::-1], FILTERS[interpolation]) for plane in planes]
        expected = np.stack(resized, -1).reshape(result.shape)
        np.testing.assert_allclose(result, expected, atol=1.2 if image.dtype == np.uint8 else 1e-5)


def test_a_resized_crop_without_antialiasing_only_samples():
    found = draws(4, jf.image.random_resized_crop, GREY * np.float32(1), (7, 50), antialias=False)
    for result, (top, left, high, wide) in zip(found, boxes()[:4], strict=True):
        expected = GREY[top : top + high, left : left + wide].T
        for count in (7, 50):
            old = np.arange(expected.shape[1])
            places = (np.arange(count) + 0.5) * len(old) / count - 0.5
            expected = np.array([np.interp(places, old, line) for line in expected]).T
        np.testing.assert_allclose(result, expected.T, atol=1e-3)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_affine_is_pillows(interpolation):
    options = {"degrees": (25, 25), "scale": (0.8, 0.8), "shear": (10, 10), "vertical_shear": (-15, -15)}
    (turn, lean, rise), centre = np.radians([25, 10, -15]), np.array([WIDTH, HEIGHT]) / 2
    rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    back = np.linalg.inv(0.8 * rotation @ [[1, 0], [-np.tan(rise), 1]] @ [[1, -np.tan(lean)], [0, 1]])
    expected = transformed(PHOTO, np.c_[back, centre - back @ centre].flat, interpolation, 7)
    for image in (PHOTO, PHOTO.astype("f4")):
        found = draws(1, jf.image.affine, image, interpolation=interpolation, fill_value=7, **options)[0]
        assert found.dtype == image.dtype
        assert share_off(found, expected, 1.2) < 0.005  # A place on the edge of a pixel may go either way.


def test_affine_draws_each_amount_uniformly():
    y, x = np.indices((41, 61), np.float32)
    options = {"degrees": 30, "translate": (0.1, 0.05), "scale": (0.8, 1.25), "shear": (0, 20)}
    seen = draws(600, jf.image.affine, np.stack([x - 30, y - 20], -1), **options)
    back = np.stack([seen[:, 20, 35] - seen[:, 20, 25], seen[:, 25, 30] - seen[:, 15, 30]], -1) / 10
    forth = np.linalg.inv(back)
    zoom, turn = np.linalg.det(forth) ** 0.5, np.degrees(np.arctan2(forth[:, 1, 0], forth[:, 0, 0]))
    lean = np.degrees(np.arctan(-(forth[..., 0] * forth[..., 1]).sum(1) / zoom**2))
    for values, low, high in [(zoom, 0.8, 1.25), (turn, -30, 30), (lean, 0, 20)]:
        assert stats.kstest(values, stats.uniform(low, high - low).cdf).pvalue > 0.001
    across, down = np.round(-forth @ seen[:, 20, 30, :, None])[..., 0].T
    assert (set(across), set(down)) == (set(range(-3, 4)), set(range(-4, 5)))
    assert abs(np.corrcoef([zoom, turn, lean, across, down]) - np.eye(5)).max() < 0.15


@pytest.mark.parametrize(
    ("name", "amount"), [("brightness", 1.4), ("contrast", 0.3), ("saturation", 1.8), ("hue", -0.41)]
)
def test_each_colour_change_is_pillows(name, amount):
    expected, fixed = enhanced(PHOTO, name, amount), {name: (amount, amount)}
    found = draws(1, jf.image.color_jitter, PHOTO, **fixed)[0]
    assert found.dtype == np.uint8 and share_off(found, expected) == 0
    signed = draws(1, jf.image.color_jitter, PHOTO / np.float32(127.5) - 1, value_range=(-1, 1), **fixed)[0]
    assert share_off((signed + 1) * 127.5, expected, 1.5) == 0


def test_colours_change_in_any_order():
    amounts = {"brightness": 1.9, "contrast": 0.5, "saturation": 3.0, "hue": 0.2}
    found = draws(480, jf.image.color_jitter, PHOTO[::2, ::2], **{k: (v, v) for k, v in amounts.items()})
    results, counts = np.unique(found, axis=0, return_counts=True)
    candidates = []
    for order in itertools.permutations(amounts):
        candidates.append(PHOTO[::2, ::2])
        for name in order:
            candidates[-1] = enhanced(candidates[-1], name, amounts[name])
    distances = np.array([abs(results - 1.0 * each).mean((1, 2, 3)) for each in candidates])
    assert len(results) == 24 and stats.chisquare(counts).pvalue > 0.001
    assert distances.min(0).max() < 2 and distances.min(1).max() < 2


def test_a_factor_is_uniform_and_never_negative():
    factors = draws(2000, jf.image.color_jitter, np.full((1, 1), 0.25, "f4"), brightness=1.5).ravel() * 4
    assert stats.kstest(factors, stats.uniform(0, 2.5).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("image", "magnitude", "interpolation"),
    [
        (PHOTO, 9, "nearest"),
        pytest.param(GREY, 30, "bilinear", marks=slow),
        pytest.param(PHOTO / np.float32(255), 17, "bilinear", marks=slow),
    ],
    ids=["uint8", "grey", "floats"],
)
def test_rand_augment_draws_evenly_from_pillows_operations(image, magnitude, interpolation):
    unit = 1 if image.dtype == np.uint8 else 255
    options = {"magnitude": magnitude, "interpolation": interpolation, "fill_value": 9 / unit}
    found = draws(700, jf.image.rand_augment, image, num_ops=1, **options)
    assert found.dtype == image.dtype
    results, counts = np.unique(found, axis=0, return_counts=True)
    pixels, entries = np.round(image * unit).astype("u1"), list(itertools.product(OPERATIONS, (1, -1)))
    # Both signs of some operations give one image, which is then twice as likely.
    candidates = [
        rand_augmented(pixels, name, sign * magnitude / 30, interpolation, 9) for name, sign in entries
    ]
    candidates, weights = np.unique(candidates, axis=0, return_counts=True)
    nearest = [
        abs(candidates - 1.0 * unit * each).reshape(len(weights), -1).mean(1).argmin() for each in results
    ]
    for result, number in zip(results, nearest, strict=True):
        # At 0.09 pixels a row, the places of a whole row can lie on the edges of pixels.
        assert share_off(result * unit, candidates[number], 1.6) < 0.005
    assert stats.chisquare(np.bincount(nearest, counts), 700 * weights / 28).pvalue > 0.001


def test_rand_augment_applies_its_operations_in_turn():
    names = ["solarize", "equalize", "posterize"]
    found = draws(100, jf.image.rand_augment, PHOTO, operations=names, magnitude=20)
    expected = [rand_augmented(rand_augmented(PHOTO, a, 2 / 3), b, 2 / 3) for a in names for b in names]
    np.testing.assert_array_equal(np.unique(found, axis=0), np.unique(expected, axis=0))
    np.testing.assert_array_equal(jf.image.rand_augment(0, PHOTO, num_ops=0), PHOTO)


def test_the_magnitude_may_be_traced():
    def posterized(magnitude):
        return jf.image.rand_augment(0, PHOTO, magnitude=magnitude, operations=["posterize"])

    found = jax.vmap(posterized)(np.array([0, 15, 30, 99]))
    np.testing.assert_array_equal(found, [PHOTO, PHOTO & 0xFC, PHOTO & 0xF0, PHOTO & 0xF0])


@pytest.mark.parametrize("image", [np.full((20, 20, 3), 77, "u1"), PHOTO[:2, :1]], ids=["flat", "tiny"])
def test_an_image_with_nothing_to_spread(image):
    names = ["equalize", "auto_contrast", "sharpness"]
    found = draws(30, jf.image.rand_augment, image, num_ops=1, operations=names)
    expected = [rand_augmented(image, name, 0.3) for name in names]
    np.testing.assert_array_equal(np.unique(found, axis=0), np.unique(expected, axis=0))


def test_one_key_moves_an_image_and_its_mask_alike():
    def moved(key, pixels, options):
        pixels = jf.image.random_resized_crop(key, pixels, 64, interpolation=options["interpolation"])
        return jf.image.affine(key, pixels, degrees=40, translate=0.2, **options)

    # Labels that float32 cannot hold.
    labels = 2**30 + np.arange(HEIGHT * WIDTH, dtype="i4").reshape(HEIGHT, WIDTH)
    image = draws(20, moved, PLACES * np.float32(1), {"interpolation": "bilinear", "fill_value": -1})
    mask = draws(20, moved, labels, {"interpolation": "nearest", "fill_value": -100})
    assert mask.dtype == np.int32 and 0.05 < (mask == -100).mean() < 0.5
    np.testing.assert_array_equal(mask == -100, image[..., 0] == -1)
    assert abs(np.stack(np.divmod(mask - 2**30, WIDTH), -1) - image)[mask != -100].max() < 1


def test_rand_augment_moves_a_mask_with_its_image_and_keeps_its_labels():
    # No operation on tones, at this magnitude, brings black, the fill and near-white together.
    shapes = np.random.default_rng(0).random((HEIGHT, WIDTH)) < 0.5
    names = ["identity", *MOVES, "brightness", "contrast", "posterize"]
    options = {"operations": names, "magnitude": 4, "num_ops": 3}
    image = draws(
        60,
        jf.image.rand_augment,
        (shapes[..., None] * [255, 0, 0]).astype("u1"),
        fill_value=(0, 255, 0),
        **options,
    )
    mask = draws(60, jf.image.rand_augment, shapes * np.uint8(3) + 1, is_mask=True, fill_value=255, **options)
    np.testing.assert_array_equal(mask, np.select([image[..., 1] > 127, image[..., 0] > 127], [255, 4], 1))
    assert (mask == 255).any()


@pytest.mark.parametrize("alpha", [0.2, 1.0, 5.0])
def test_cutmix_pastes_a_box_and_blends_labels_by_its_area(alpha):
    count, side, rng = 1000, 40, np.random.default_rng(0)
    images = np.broadcast_to(np.arange(count, dtype="u2")[:, None, None, None], (count, side, side + 8, 2))
    mixed, soft = map(np.asarray, _cutmix(images, np.arange(count), alpha))
    assert mixed.dtype == np.uint16
    counted = [np.bincount(image.ravel(), minlength=count) / image.size for image in mixed]
    np.testing.assert_allclose(soft, counted, atol=1e-6)
    pasted = mixed != images
    np.testing.assert_array_equal(
        pasted, pasted.any((2, 3), keepdims=True) & pasted.any((1, 3), keepdims=True) | (images < 0)
    )
    areas = 1
    share = rng.beta(alpha, alpha, 5000)
    for length in (side, side + 8):
        centre, half = rng.integers(length, size=5000), (share**0.5 * length / 2).astype(int)
        areas = areas * (np.minimum(centre + half, length) - np.maximum(centre - half, 0))
    assert stats.ks_2samp(pasted[..., 0].sum((1, 2)), areas).pvalue > 0.001


@jax.jit
def _cutmix(images, labels, alpha):
    return jf.image.cutmix(KEYS[0], images, labels, alpha=alpha, num_classes=len(images))


def test_cutmix_pastes_the_same_boxes_into_masks():
    images = np.random.default_rng(0).integers(0, 256, (8, 9, 10, 3), "u1")
    mixed, masks = _cutmix(images, images[..., 0].astype("i4"), 1.0)
    assert (mixed != images).any()
    np.testing.assert_array_equal(masks, np.asarray(mixed)[..., 0].astype("i4"), strict=True)


@pytest.mark.parametrize(("image", "fill"), [(PHOTO, (1, 2, 3)), (GREY, 9)], ids=["colour", "grey"])
def test_grid(image, fill):
    images = np.stack([image + number for number in range(5)])
    sheet = Image.new(Image.fromarray(image).mode, (3 * (WIDTH + 4) + 4, 2 * (HEIGHT + 4) + 4), fill)
    for number, each in enumerate(images):
        sheet.paste(Image.fromarray(each), (4 + number % 3 * (WIDTH + 4), 4 + number // 3 * (HEIGHT + 4)))
    found = jax.jit(lambda images: jf.image.grid(images, columns=3, padding=4, fill_value=fill))(images)
    np.testing.assert_array_equal(np.asarray(found), np.asarray(sheet), strict=True)
    np.testing.assert_array_equal(jf.image.grid(images, padding=0), np.concatenate(images, 1))


def recipe(key, image):
    image = jf.image.affine(key, jf.image.random_resized_crop(key, image, 24), degrees=20, scale=(0.9, 1.1))
    image = jf.image.color_jitter(key, image, brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1)
    return jf.image.rand_augment(key, image)


@slow
def test_every_reader_gives_the_same_pixels():
    photos = np.stack([np.roll(PHOTO, shift, 1) for shift in range(96)])
    on_device = jf.Dataset.from_tensor_slices(photos).random_map(recipe)
    expected = np.asarray(on_device.to_arrays())
    from_host = jf.Dataset.from_source(list(photos)).random_map(recipe).batch(32)
    np.testing.assert_array_equal(np.concatenate(list(from_host.as_numpy_iterator())), expected)


@slow
def test_running_every_branch_as_a_gpu_does_changes_nothing(monkeypatch):
    def choosy(key, image):
        return jf.image.rand_augment(key, jf.image.color_jitter(key, image, contrast=0.4, hue=0.1))

    expected = draws(200, choosy, PHOTO)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *given, cpu, default: default(*given))
    jax.clear_caches()
    found = draws(200, choosy, PHOTO)
    jax.clear_caches()
    np.testing.assert_array_equal(found, expected)


def few(key, image):
    image = jf.image.color_jitter(key, image, brightness=0.2, contrast=0.2)
    return jf.image.rand_augment(key, image, operations=["rotate", "sharpness"])


@slow
def test_a_cpu_takes_real_branches_and_pipelines_built_alike_compile_once(compilations):
    batches = [jf.Dataset.from_source([PHOTO] * 4).random_map(few).batch(4) for _ in "ab"]
    first = next(iter(batches[0]))
    compilations.clear()
    np.testing.assert_array_equal(next(iter(batches[1])), first)
    assert not compilations
    assert "stablehlo.case" in jax.jit(jax.vmap(few)).lower(KEYS[:4], first).as_text()


@slow
def test_gradients_pass_through():
    images, rng = np.stack([PHOTO / np.float32(400)] * 4), np.random.default_rng(0)
    step, weights = rng.normal(size=(2, *images.shape)).astype("f4")
    total = jax.jit(lambda images: (jax.vmap(few)(KEYS[:4], images) * weights).sum())
    slope = (total(images + 1e-3 * step) - total(images - 1e-3 * step)) / 2e-3
    np.testing.assert_allclose((jax.jit(jax.grad(total))(images) * step).sum(), slope, rtol=0.02)


@slow
def test_they_work_on_a_mesh():
    mesh, rows = jax.sharding.Mesh(jax.devices(), "rows"), jax.sharding.PartitionSpec("rows")
    images = np.stack([PHOTO] * 8)

    def augment(key, image):
        return few(key, jf.image.affine(key, jf.image.random_resized_crop(key, image, 24), degrees=9))

    expected = jax.jit(jax.vmap(augment))(KEYS[:8], images)
    sharded = jax.jit(jax.shard_map(jax.vmap(augment), mesh=mesh, in_specs=rows, out_specs=rows))
    np.testing.assert_array_equal(sharded(KEYS[:8], images), expected)

    def weights(**options):
        data = jf.Dataset.from_tensor_slices(images, np.arange(8))
        data = data.random_map(lambda key, x, y: (augment(key, x), y)).batch(8)
        data = data.random_map(lambda key, x, y: jf.image.cutmix(key, x / 255, y, num_classes=8))
        trainer = jf.Trainer(optax.sgd(0.1), optax.softmax_cross_entropy)
        return trainer.fit(jf.models.mlp([24 * 24 * 3, 8]), data, verbose=0, **options).model.params

    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        found = weights(mesh="auto")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, weights())


def test_floats_far_outside_the_range_are_not_clipped_in_silence():
    with pytest.raises(jf.DataError, match=r"value_range=\(black, white\)"):
        jf.image.color_jitter(0, PHOTO * np.float32(1), brightness=0.1)
    assert np.isnan(draws(1, jf.image.color_jitter, PHOTO * np.float32(1), brightness=0.1)).all()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: jf.image.random_resized_crop(0, PHOTO[None], 8), "before batch"),
        (lambda: jf.image.random_resized_crop(0, PHOTO, 8, scale=0.5), r"scale must be \(low, high\)"),
        (lambda: jf.image.random_resized_crop(0, PHOTO, 8, scale=(8, 100)), "above 1"),
        (lambda: jf.image.random_resized_crop(0, PHOTO, 8, ratio=(0, 1)), "0 < low"),
        (lambda: jf.image.random_resized_crop(0, GREY.astype("i4"), 8), 'interpolation="nearest"'),
        (lambda: jf.image.affine(0, PHOTO, interpolation="bicubic"), "one of"),
        (lambda: jf.image.affine(0, PHOTO, degrees=(9, 1)), "low <= high"),
        (lambda: jf.image.affine(0, PHOTO, degrees=np.nan), "finite"),
        (lambda: jax.jit(lambda angle: jf.image.affine(0, PHOTO, degrees=angle))(9), "not a traced"),
        (lambda: jf.image.affine(0, PHOTO, translate=4), "share from 0 to 1"),
        (lambda: jf.image.affine(0, PHOTO, shear=90), "below 90"),
        (lambda: jf.image.affine(0, PHOTO, fill_value=-1), "does not fit uint8"),
        (lambda: jf.image.affine(0, PHOTO, fill_value=(1, 2)), "each of 3 channels"),
        (lambda: jf.image.color_jitter(0, PHOTO, hue=30), "share of a turn"),
        (lambda: jf.image.color_jitter(0, PHOTO, contrast=(-0.2, 0.2)), "1 changes nothing"),
        (lambda: jf.image.color_jitter(0, PHOTO.transpose(2, 0, 1)), "channels last"),
        (lambda: jf.image.color_jitter(0, PHOTO, value_range=(1, 1)), "black < white"),
        (lambda: jf.image.rand_augment(0, GREY.astype("i4")), "what is white"),
        (lambda: jf.image.rand_augment(0, PHOTO, magnitude=31), "from 0 to 30"),
        (lambda: jf.image.rand_augment(0, PHOTO, magnitude=0.5), "must be an integer"),
        (lambda: jf.image.rand_augment(0, PHOTO, operations="rotate"), "list of some of"),
        (lambda: jf.image.rand_augment(0, PHOTO, is_mask=GREY), "a call of its own"),
        (lambda: jf.image.cutmix(0, PHOTO, 1), "after batch"),
        (lambda: jf.image.cutmix(0, PHOTO[None], jnp.arange(1)), "num_classes"),
        (lambda: jf.image.cutmix(0, PHOTO[None], GREY.T[None]), "do not fit"),
        (lambda: jf.image.grid(GREY), "takes a batch"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(jf.Error, match=message):
        misuse()
