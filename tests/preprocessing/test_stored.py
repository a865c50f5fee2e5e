from pathlib import Path

import numpy as np
import pytest

import jaxflow as jf
from jaxflow.preprocessing.stored import from_stored, to_stored

P = jf.preprocessing
STORED = Path(__file__).parents[1] / "stored"
NUMBERS, TEXT = np.array([[1, 2], [3, 9], [3, 4]]), ["é b\0", "b c", "\ud800"]


@pytest.mark.parametrize(
    ("layer", "data"),
    [
        (P.Normalization(axis=(1,)), NUMBERS),
        (P.Normalization(axis=None), NUMBERS),
        (P.Discretization(num_bins=3, output_mode="count"), NUMBERS),
        (P.IntegerLookup(mask_token=np.int64(2)), NUMBERS),
        (P.StringLookup(max_tokens=3), TEXT),
        (P.TextVectorization(ngrams=2, output_mode="tf_idf"), TEXT),
    ],
)
def test_a_loaded_value_goes_on_adapting(tmp_path, layer, data):
    layer = layer.adapt(data[:2])
    layer.save(tmp_path / "layer")
    loaded = P.load(tmp_path / "layer")
    assert loaded == layer != layer.adapt(data)
    np.testing.assert_array_equal(loaded(data), layer(data))
    np.testing.assert_allclose(loaded.adapt(data[2:], reset_state=False)(data), layer.adapt(data)(data))


@pytest.mark.parametrize(
    "layer",
    [P.Normalization(mean=[1, 2], variance=4), P.Discretization([2, 3]), P.IntegerLookup(vocabulary=[9])],
)
def test_given_values_are_stored(layer):
    np.testing.assert_array_equal(from_stored(*to_stored(layer))(NUMBERS), layer(NUMBERS))


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("text", "the dog saw", [2, 3, 1]),
        ("normalization", [5.0], [3.0]),
        ("discretization", [2, 5, 8], [0, 2, 3]),
    ],
)
def test_version_1_opens(name, x, expected):
    assert P.load(STORED / f"preprocessing-v1.{name}.safetensors")(x).tolist() == expected


def test_what_cannot_be_stored_or_read(tmp_path):
    with pytest.raises(jf.UsageError, match="standardize is a function"):
        P.TextVectorization(standardize=str.casefold).adapt(TEXT).save(tmp_path / "layer")
    with pytest.raises(jf.UsageError, match="not been adapted"):
        P.Normalization().save(tmp_path / "layer")
    assert not list(tmp_path.iterdir())
    with pytest.raises(jf.FormatError, match="damaged"):
        from_stored({"version": 1, "class": "Rescaling", "settings": {}}, {})
    with pytest.raises(jf.FormatError, match="Upgrade"):
        from_stored({"version": 3}, {})


def test_a_constant_column_keeps_the_scale_of_its_version(tmp_path):
    new = P.load(STORED / "preprocessing-v2.constant.safetensors")
    assert new == P.Normalization().adapt([[5.0, 1.0], [5.0, 3.0]])
    assert new([6.0, 4.0]).tolist() == [1, 2]
    P.load(STORED / "preprocessing-v1.constant.safetensors").save(tmp_path / "again")
    old = P.load(tmp_path / "again")
    assert old != new
    assert old([6.0, 4.0]).tolist() == [1e7, 2]
    assert old.inverse()([1e7, 2.0]).tolist() == [6, 4]


def test_nested_tokens_are_refused():
    info, arrays = to_stored(P.StringLookup().adapt(["[[", '\\"[']))
    assert from_stored(info, arrays)(["[["]).tolist() != [0]
    for depth, message in [(2, "flat list"), (100_000, "200 deep")]:
        deep = np.frombuffer(b"[" * depth + b"]" * depth, np.uint8)
        with pytest.raises(jf.FormatError, match=message):
            from_stored(info, {key: deep if key.endswith(".json") else a for key, a in arrays.items()})
