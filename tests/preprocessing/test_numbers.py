import dataclasses

import jax
import numpy as np
import pytest

import jaxflow as jf

P = jf.preprocessing
rng = np.random.default_rng(0)
TABLE = (rng.normal(size=(50, 3)) * [1, 10, 100] + [5, 0, -7]).astype("f4")
STANDARD = (TABLE - TABLE.mean(0)) / TABLE.std(0)


def test_normalization_sees_the_same_data_in_every_form():
    rows = jf.Dataset.from_tensor_slices(TABLE)
    first, second = P.Normalization().adapt(TABLE[:7]), P.Normalization().adapt(TABLE[7:])
    sequences = jf.Ragged(TABLE, [0, 3, 3, 20, 50])
    padded = jf.Dataset.from_tensor_slices(sequences).padded_batch(3)
    forms = [TABLE.tolist(), iter(TABLE), rows, rows.batch(8, pad_remainder=True), sequences, padded]
    layers = [P.Normalization().adapt(data) for data in forms]
    layers += [first.merge(second), first.adapt(TABLE[7:], reset_state=False), first.adapt(TABLE)]
    for layer in [*layers, P.Normalization().adapt(rows.repeat().batch(10), steps=5)]:
        np.testing.assert_allclose(layer(TABLE), STANDARD, atol=1e-5)
    np.testing.assert_allclose(first.mean, TABLE[:7].mean(0), rtol=1e-5)


def test_normalization_in_map_before_and_after_batch():
    layer, rows = P.Normalization(axis=1).adapt(TABLE), jf.Dataset.from_tensor_slices(TABLE)
    np.testing.assert_allclose(rows.map(layer).to_arrays(), STANDARD, atol=1e-5)
    np.testing.assert_allclose(rows.batch(50).map(layer)[0], STANDARD, atol=1e-5)
    np.testing.assert_allclose(layer.inverse()(STANDARD), TABLE, atol=1e-4)


def test_normalization_skips_gaps_and_survives_a_large_offset():
    column = 1e12 + rng.normal(size=3_000_000)
    column[::5] = np.nan
    layer = P.Normalization().adapt(column)
    assert layer.variance == pytest.approx(np.nanvar(column - 1e12), rel=1e-6)
    assert np.isnan(layer(column[:2])).tolist() == [True, False]
    assert P.Normalization().adapt([1, None, 3]).mean == 2


def test_a_constant_column_maps_to_zero():
    column = np.full((7, 1), 0.1)
    layer = P.Normalization().adapt(column)
    for found in (layer(column), layer(column.astype("f4")), jax.jit(layer)(column)):
        assert not np.any(found)


def test_fitted_values_are_immutable():
    layer = P.Normalization().adapt(TABLE)
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.mean = 0
    with pytest.raises(ValueError, match="read-only"):
        layer.mean[0] = 0


def test_bins_are_closed_on_the_left():
    layer, x = P.Discretization([0, 1, 2]), np.array([-1, 0, 0.5, 1, 2, 3, np.nan])
    assert layer(x).tolist() == jax.jit(layer)(x).tolist() == [0, 1, 1, 2, 3, 3, 3]
    large = P.Discretization([-np.inf, 2**24 + 0.5, 1e30])
    assert jax.jit(large)(np.array([2**24, 2**24 + 1])).tolist() == [1, 2]
    assert P.Discretization([-5, 9, 300])(np.array([0, 255], "u1")).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("data", "edges"),
    [(range(1, 11), (2.5, 5, 7.5)), (range(1000), (249, 499, 749)), ([1] * 6 + [2, np.nan, 3], (1, 1, 1))],
)
def test_quantiles_of_small_data(data, edges):
    assert P.Discretization(num_bins=4).adapt(data).bin_boundaries == edges


@pytest.mark.parametrize("order", [np.sort, np.asarray])
def test_quantiles_of_a_stream_are_within_epsilon(order):
    values, layer = order(rng.lognormal(size=300_000)), P.Discretization(num_bins=10)
    for chunk in np.array_split(values, 101):
        layer = layer.adapt(chunk, reset_state=False)
    ranks = np.searchsorted(np.sort(values), layer.bin_boundaries) / len(values)
    np.testing.assert_allclose(ranks, np.arange(1, 10) / 10, atol=layer.epsilon / 10)
    assert len(layer._seen["values"]) < len(values) / 5


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: P.Normalization()(TABLE), r"Normalization\(...\).adapt\(data\)"),
        (lambda: P.Discretization(num_bins=2)(TABLE), "has not been adapted"),
        (lambda: P.Discretization([1], num_bins=2), "either"),
        (lambda: P.Discretization([2, 1]), "rising"),
        (lambda: P.Discretization([1]).adapt(TABLE), "cannot adapt"),
        (lambda: P.Normalization(mean=0), "both"),
        (lambda: P.Normalization().adapt([]), "no values"),
        (lambda: P.Normalization().adapt([[1, np.nan]]), r"column \[1\] holds only gaps"),
        (lambda: P.Normalization().adapt([1, np.inf]), "infinite"),
        (lambda: P.Normalization().adapt(["a"]), "numbers"),
        (lambda: P.Normalization(axis=0).adapt(TABLE), "axis of rows"),
        (lambda: P.Normalization().adapt(TABLE)(TABLE[:, :1]), "do not fit"),
        (lambda: P.Normalization().adapt(jf.Dataset.range(5).batch(3)), "axis=None"),
        (lambda: P.Normalization().adapt(jf.Dataset.range(5).repeat()), "endless"),
        (lambda: P.Normalization().adapt(jf.Dataset.range(5).enumerate()), "lambda x, .rest: x"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(jf.Error, match=message):
        misuse()


@pytest.mark.parametrize("column", [[5.0, 5.0], [0.0, 0.0], [0.3, 0.1 + 0.2], [7.0, np.nan], [1.0, 4.0]])
def test_constant_columns_are_scaled_as_by_scikit_learn(column):
    rows = np.array(column)[:, None]
    expected = pytest.importorskip("sklearn.preprocessing").StandardScaler().fit(rows).transform(rows + 1)
    layer = P.Normalization().adapt(rows)
    np.testing.assert_allclose(jax.jit(layer)(rows + 1), expected, rtol=1e-6)
    np.testing.assert_allclose(layer.inverse()(expected), rows + 1, rtol=1e-6)
