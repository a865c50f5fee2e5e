import itertools
import os

import jax
import numpy as np
import pytest

import jaxflow as jf

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]

P = jf.preprocessing
rng = np.random.default_rng(0)
WORDS = [
    "The",
    "the",
    "ÉCOLE",
    "x-y",
    "cat's",
    "<br />",
    "“a”",
    "a\u00a0b",
    "\t",
    "9",
    "10",
    "猫",
    "!",
    "\x1c",
]
TEXTS = [" ".join(rng.choice(WORDS, rng.integers(0, 7))) for _ in range(40)] + ["never seen before"]
MODES = ["int", "one_hot", "multi_hot", "count", "tf_idf"]


@pytest.fixture(scope="module")
def keras():
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    pytest.importorskip("tensorflow")
    return pytest.importorskip("keras")


@pytest.fixture(autouse=True)
def allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


def compare(keras, name, options, seen, given):
    ours, theirs = getattr(P, name)(**options), getattr(keras.layers, name)(**options)
    if seen is not None:
        ours = ours.adapt(seen)
        theirs.adapt(seen)
    if hasattr(theirs, "get_vocabulary"):
        assert ours.get_vocabulary() == theirs.get_vocabulary()
    found, expected = ours(given), np.asarray(theirs(given))
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"standardize": None, "output_sequence_length": 4},
        {"standardize": "lower", "split": "character", "max_tokens": 12},
        {"standardize": "strip_punctuation", "split": None},
        {"split": None, "output_mode": "count"},
        {"ngrams": 3},
        {"ngrams": (2,), "output_mode": "multi_hot"},
        {"output_mode": "count", "max_tokens": 50, "pad_to_max_tokens": True},
        {"output_mode": "tf_idf", "ngrams": 2, "max_tokens": 20},
        {"output_mode": "tf_idf", "max_tokens": 50, "pad_to_max_tokens": True},
    ],
    ids=str,
)
def test_text_vectorization(keras, options):
    compare(keras, "TextVectorization", options, TEXTS[:30], TEXTS)


@pytest.mark.parametrize("options", [{"output_mode": "tf_idf"}, {"ngrams": 2}], ids=str)
def test_text_that_is_split_already(keras, options):
    tokens = np.random.default_rng(1).choice(WORDS[:6], (12, 3))
    compare(keras, "TextVectorization", {"split": None, **options}, tokens[:8], tokens)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("name", ["StringLookup", "IntegerLookup"])
def test_lookups(keras, name, slots, mode):
    values = np.random.default_rng(1).integers(-6, 12, (20, 4))
    values, mask = (values.astype(str), "0") if name == "StringLookup" else (values, 0)
    options = {"output_mode": mode, "num_oov_indices": slots, "max_tokens": 10}
    given = values.reshape(-1, 1) if mode == "one_hot" else values
    compare(keras, name, options | ({"mask_token": mask} if slots > 1 else {}), values[:10], given)


@pytest.mark.parametrize("axis", [-1, None, 1, (1, 2)])
def test_normalization(keras, axis):
    x = rng.normal(3, 2, (30, 4, 5)).astype("f4")
    compare(keras, "Normalization", {"axis": axis}, x[:20], x)


@pytest.mark.parametrize("mode", MODES[:4])
def test_discretization(keras, mode):
    x = rng.normal(size=(30, 4)).astype("f4").round(1)
    compare(keras, "Discretization", {"bin_boundaries": [-1, 0, 0.5], "output_mode": mode}, None, x)


def test_quantiles_agree_within_epsilon(keras):
    x, theirs = rng.lognormal(size=20_000).astype("f4"), keras.layers.Discretization(num_bins=8)
    theirs.adapt(x)
    edges = [P.Discretization(num_bins=8).adapt(x).bin_boundaries, theirs.bin_boundaries]
    np.testing.assert_allclose(*np.searchsorted(np.sort(x), edges) / len(x), atol=0.01)


def test_pad_sequences(keras):
    rows = [rng.normal(0, 9, (n, 2)).tolist() for n in (3, 0, 7, 1)]
    for maxlen, padding, truncating in itertools.product([None, 2, 9], ["pre", "post"], ["pre", "post"]):
        options = {"maxlen": maxlen, "padding": padding, "truncating": truncating, "value": -1}
        expected = keras.utils.pad_sequences(rows, **options)
        np.testing.assert_array_equal(P.pad_sequences(rows, **options), expected, strict=True)


@pytest.mark.parametrize(
    "options", [{}, {"sequence_stride": 3, "sampling_rate": 2}, {"start_index": 4, "end_index": 27}], ids=str
)
def test_timeseries(keras, options):
    arguments = rng.integers(0, 99, (40, 2)), np.arange(30), 5
    ours = P.timeseries_dataset_from_array(*arguments, batch_size=4, **options)
    theirs = keras.utils.timeseries_dataset_from_array(*arguments, batch_size=4, **options)
    np.testing.assert_equal(list(ours.as_numpy_iterator()), list(theirs.as_numpy_iterator()))


@pytest.mark.parametrize("interpolation", ["bilinear", "nearest", "bicubic", "lanczos3", "lanczos5"])
@pytest.mark.parametrize("antialias", [False, True])
def test_resize(keras, interpolation, antialias):
    image, options = rng.random((9, 14, 3), "f4"), {"interpolation": interpolation, "antialias": antialias}
    expected = keras.ops.image.resize(image, (13, 5), **options)
    np.testing.assert_allclose(jf.image.resize(image, (13, 5), **options), expected, atol=2e-3)


def test_center_crop(keras):
    image = rng.random((9, 14, 3), "f4")
    np.testing.assert_array_equal(jf.image.center_crop(image, (4, 7)), keras.layers.CenterCrop(4, 7)(image))
