import jax
import numpy as np
import pytest

import jaxflow as jf

P = jf.preprocessing
CORPUS = ["The cat sat.", "the dog, the DOG!", "A cat's hat"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [2, 3, 1, 2, 7]),
        ({"max_tokens": 4}, [2, 3, 1, 2, 1]),
        ({"output_sequence_length": 7}, [2, 3, 1, 2, 7, 0, 0]),
        ({"output_mode": "count"}, [1, 2, 1, 0, 0, 0, 1, 0]),
        ({"output_mode": "multi_hot"}, [1, 1, 1, 0, 0, 0, 1, 0]),
        ({"output_mode": "tf_idf"}, [0.8844, 1.3863, 0.9163, 0, 0, 0, 0.9163, 0]),
        ({"ngrams": 2}, [2, 4, 1, 2, 12, 3, 1, 1, 5]),
    ],
)
def test_text_modes(options, expected):
    layer = P.TextVectorization(**options).adapt(CORPUS)
    np.testing.assert_allclose(layer("the dog saw the cat"), expected, atol=1e-4)
    assert P.TextVectorization(**options).adapt(CORPUS[:1]).adapt(CORPUS[1:], reset_state=False) == layer


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("imdb", (3176, "the a and of is", "12", (1000, 70), 14295, 6542948)),
        ("amazon_cells", (1907, "the i and it is", "100", (1000, 30), 10196, 2658966)),
    ],
)
def test_real_sentences(samples, name, figures):
    lines = (samples / "text" / f"{name}_labelled.txt").read_bytes().decode().rstrip("\n").split("\n")
    sentences = [line.rpartition("\t")[0] for line in lines]
    layer = P.TextVectorization().adapt(jf.Dataset.from_tensor_slices(np.array(sentences)).batch(64))
    words, rows = layer.get_vocabulary(), layer(sentences)
    assert (len(words), " ".join(words[2:7]), words[-1], rows.shape, (rows > 0).sum(), rows.sum()) == figures


@pytest.mark.parametrize("kind", [P.TextVectorization, P.StringLookup])
def test_strings_work_in_host_map_and_explain_in_map(kind):
    texts = jf.Dataset.from_tensor_slices(np.array(CORPUS))
    layer = kind().adapt(texts)
    found = [row.tolist() for row in texts.host_map(layer).as_numpy_iterator()]
    assert found == [layer(text).tolist() for text in CORPUS]
    with pytest.raises(jf.TraceError, match="host_map"):
        texts.map(layer)


def test_a_file_cache_notices_another_vocabulary(tmp_path):
    texts = jf.Dataset.from_tensor_slices(np.array(["a", "b"]))
    for corpus, expected in [(["a", "a", "b"], [1, 2]), (["a", "b", "b"], [2, 1])]:
        cached = texts.host_map(P.StringLookup().adapt(corpus)).cache(tmp_path / "cache")
        assert list(cached.as_numpy_iterator()) == expected


def test_a_position_resumes_with_a_loaded_vocabulary(tmp_path):
    texts = jf.Dataset.from_tensor_slices(np.array(["a", "b"]))
    layer = P.StringLookup().adapt(texts)
    layer.save(tmp_path / "layer")
    first = texts.host_map(layer).as_numpy_iterator()
    next(first)
    second = texts.host_map(P.load(tmp_path / "layer"), element_spec=jf.Spec((), "i4")).as_numpy_iterator()
    second.set_state(first.get_state())
    assert list(second) == [1]


def test_gaps_are_skipped_and_then_unknown():
    words = P.StringLookup().adapt(["b", None, "a", float("nan"), b"b"])
    assert (words.get_vocabulary(), words([None, "a"]).tolist()) == (["[UNK]", "b", "a"], [0, 2])
    numbers, x = P.IntegerLookup().adapt([0.0, np.nan, 7.0]), np.array([np.nan, 0, 7, 7.5])
    assert numbers(x).tolist() == jax.jit(numbers)(x).tolist() == [0, 2, 1, 0]


@pytest.mark.parametrize("mode", ["int", "one_hot", "multi_hot", "count", "tf_idf"])
def test_integer_lookup_is_the_same_when_traced(mode):
    x = np.random.default_rng(0).integers(-4, 9, (6, 5))
    layer = P.IntegerLookup(output_mode=mode, mask_token=0, num_oov_indices=3, max_tokens=8).adapt(x)
    np.testing.assert_allclose(jf.Dataset.from_tensor_slices(x).map(layer).to_arrays(), layer(x))


def test_large_ids_do_not_wrap():
    layer = P.IntegerLookup(vocabulary=[2**32 + 5, 3])
    assert layer([2**32 + 5, 5]).tolist() == [1, 0]
    assert jax.jit(layer)(np.array([5, 3])).tolist() == [0, 2]
    assert layer.inverse()([1, 2, 3, -1]).tolist() == [2**32 + 5, 3, -1, -1]
    with pytest.raises(jf.DataError, match="jax_enable_x64"):
        jax.jit(layer.inverse())(1)


def test_a_vocabulary_can_be_given_back():
    layer = P.TextVectorization().adapt(CORPUS)
    for specials in (True, False):
        again = P.TextVectorization(vocabulary=layer.get_vocabulary(specials))
        np.testing.assert_array_equal(again(CORPUS), layer(CORPUS))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: P.TextVectorization()("a"), "has not been adapted"),
        (lambda: P.IntegerLookup()(1), "has not been adapted"),
        (lambda: P.StringLookup(vocabulary=["a", "a"]), "'a', which is repeated"),
        (lambda: P.StringLookup(vocabulary="words.txt"), "list of tokens"),
        (lambda: P.StringLookup(vocabulary=["a"], num_oov_indices=0)("z"), "does not know 'z'"),
        (lambda: P.IntegerLookup(vocabulary=[1], num_oov_indices=0)([1, 4]), "does not know 4"),
        (lambda: jax.jit(P.IntegerLookup(vocabulary=[1], num_oov_indices=0))(1), "host_map"),
        (lambda: P.IntegerLookup().adapt([1.5]), "not 1.5"),
        (lambda: P.StringLookup().adapt([1]), "strings"),
        (lambda: P.TextVectorization().adapt([b"\xff"]), "UTF-8"),
        (lambda: P.TextVectorization(output_mode="tfidf"), "tf_idf"),
        (lambda: P.TextVectorization(output_mode="tf_idf", vocabulary=["a"]), "idf_weights"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(jf.Error, match=message):
        misuse()
