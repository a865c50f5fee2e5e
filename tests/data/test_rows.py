"""Choosing rows: `ds[indices]`, `ds[mask]`, `split` by groups, `folds` and `sample`."""

import collections
import json
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.model_selection import StratifiedGroupKFold

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.data.saved.identity import check_no_leak
from tests.data.pipelines import InBlocks, listed, on_host, stream

TWELVE = Dataset.range(12)
seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def rows(dataset, **run):
    return np.asarray(dataset.to_arrays(**run))


def pinned_orders(source):
    numbers = np.arange(30_000)
    classes, groups = numbers[:40] % 3, numbers[:40] ** 2 % 23
    datasets = {
        "folds": source(12).folds(3, seed=5)[1][1],
        "folds stratified": source(40).folds(4, stratify=classes)[3][0],
        "folds by group": source(40).folds(3, seed=1, stratify=classes, groups=groups)[0][1],
        "split by group": source(40).split([0.75, 0.25], seed=2, groups=groups)[1],
        "many groups": source(30_000).split([0.9, 0.1], 0, numbers % 7 % 3, numbers**2 % 29_989)[1][::300],
        "sample": source(5).sample([0.1, 0, 0.7, 1e-3, 0.4], 12),
        "sample passes": source(30_000).sample(1 / (1 + numbers), 4, seed=9).repeat(2),
    }
    return {name: [listed(each), listed(each, seed=1234, epoch=1)] for name, each in datasets.items()}


@pytest.mark.parametrize(
    ("source", "x64"),
    [(Dataset.range, False), (on_host, False), pytest.param(Dataset.range, True, marks=pytest.mark.slow)],
)
def test_orders_are_pinned(source, x64):
    stored = json.loads((Path(__file__).parents[1] / "stored" / "row-orders-v1.json").read_text())
    with jax.enable_x64(x64), jax.threefry_partitionable(not x64):
        assert pinned_orders(source) == stored


@pytest.mark.parametrize(
    "choice",
    [
        [3, 3, -1, 0],
        np.uint8([5, 2]),
        jnp.array([-12, 11]),
        range(9, 2, -3),
        [],
        np.arange(12) % 5 == 0,
        [False] * 12,
    ],
    ids=str,
)
def test_indices_and_masks_choose_as_in_numpy(choice):
    words = np.array(list("abcdefghijkl"))
    assert listed(Dataset.from_tensor_slices(words)[choice]) == words[choice].tolist()


def test_chosen_rows_keep_no_tie_to_the_callers_array():
    indices, weights = np.int32([1, 2]), np.float32([1] + [0] * 11)
    chosen = [TWELVE[indices], on_host(12)[indices], on_host(12).sample(weights, 2)]
    indices[:], weights[:] = 7, 1
    assert list(map(listed, chosen)) == [[1, 2], [1, 2], [0, 0]]


def test_indices_reach_into_a_repeat_and_a_filter_and_traced_ones_read_elements():
    assert listed(on_host(5).repeat()[[7, 10**9]]) == [2, 0]
    assert listed(on_host(12).filter(lambda x: x % 2 == 1)[[-1, 0]]) == [11, 1]
    assert jax.jit(lambda d: d[[4, 2]].to_arrays())(TWELVE).tolist() == [4, 2]
    assert jax.jit(lambda i: TWELVE[i])(np.array([4, 2])).tolist() == [4, 2]


def table(size, classes, groups, seed):
    """Groups of unequal sizes, each with a taste of its own among unequally common classes."""
    rng = np.random.default_rng(seed)
    group = rng.choice(groups, size, p=rng.dirichlet(np.full(groups, 2.0)))
    tastes = rng.dirichlet(2 / np.arange(1, classes + 1), groups).cumsum(1)
    return (rng.random((size, 1)) > tastes[group, :-1]).sum(1), group


def imbalance(tests, classes):
    """What StratifiedGroupKFold minimises: the spread, over the folds, of their shares of each class."""
    counts = np.array([np.bincount(classes[test], minlength=classes.max() + 1) for test in tests])
    return (counts[:, counts.any(0)] / counts.sum(0)[counts.any(0)]).std(0).mean()


@seeded
@given(st.integers(2, 6), st.integers(6, 60), st.integers(1, 5), st.integers(0, 99), st.booleans())
def test_folds_test_each_row_once_and_never_divide_a_group(k, size, kinds, seed, by_group):
    classes, groups = table(size, kinds, size // 2, seed)
    groups[:k] = range(k)
    pairs = on_host(size).folds(k, seed=seed, stratify=classes, groups=groups if by_group else None)
    tests = [rows(test) for _, test in pairs]
    assert sorted(np.concatenate(tests)) == list(range(size)) and len(tests) == k
    for (train, _), test in zip(pairs, tests, strict=True):
        assert len(test) and (np.diff(test) > 0).all()
        assert rows(train).tolist() == sorted(set(range(size)) - set(test))
        assert not by_group or not set(groups[rows(train)]) & set(groups[test])
    if not by_group:
        counts = np.array([np.bincount(classes[test], minlength=kinds) for test in tests])
        assert np.ptp(counts, axis=0).max() <= 1 and np.ptp(counts.sum(1)) <= 1


@pytest.mark.parametrize(("size", "kinds", "count"), [(300, 2, 15), (600, 4, 60), (1500, 10, 150)])
def test_folds_by_group_are_as_balanced_as_scikit_learns(size, kinds, count):
    spreads = []
    for seed in range(8):
        classes, groups = table(size, kinds, count, seed)
        ours = [rows(test) for _, test in on_host(size).folds(5, seed=seed, stratify=classes, groups=groups)]
        with warnings.catch_warnings(action="ignore"):  # of a class with fewer than five rows
            theirs = [test for _, test in StratifiedGroupKFold(5).split(classes, classes, groups)]
        spreads.append([[imbalance(each, classes), imbalance(each, 0 * classes)] for each in (ours, theirs)])
    ours, theirs = np.mean(spreads, axis=0)
    assert (ours < 1.25 * theirs).all()


def test_one_group_for_each_fold_and_groups_of_one_class():
    groups = np.repeat(np.arange(6), [1, 9, 2, 30, 2, 5])
    tests = [set(groups[rows(test)]) for _, test in on_host(49).folds(6, stratify=groups % 2, groups=groups)]
    assert sorted(map(list, tests)) == [[group] for group in range(6)]
    groups = np.arange(60) // 3
    for _, test in on_host(60).folds(5, stratify=groups < 5, groups=groups):
        assert np.bincount(groups[rows(test)] < 5).tolist() == [9, 3]


@pytest.mark.parametrize("count", [200, 30_000])
def test_a_split_by_groups_follows_its_fractions_and_its_seed(count):
    classes, groups = table(4 * count, 3, count, 0)
    parts = on_host(4 * count).split([0.7, 0, 0.2, 0.1], stratify=classes, groups=groups)
    chosen = [rows(part) for part in parts if len(part)]
    assert sorted(np.concatenate(chosen)) == list(range(4 * count))
    assert sum(len(set(groups[each])) for each in chosen) == len(set(groups))
    for each, share in zip(chosen, [0.7, 0.2, 0.1], strict=True):
        np.testing.assert_allclose(
            np.bincount(classes[each]), share * np.bincount(classes), rtol=1e-3, atol=3
        )
        # Neither the large groups nor the small ones are left to one part.
        assert len(set(groups[each])) == pytest.approx(share * len(set(groups)), rel=0.2)
    other = on_host(4 * count).split([0.7, 0, 0.2, 0.1], seed=1, stratify=classes, groups=groups)[3]
    assert len(np.intersect1d(rows(other), chosen[2])) < 0.4 * len(other)


def test_even_a_small_part_gets_a_group():
    parts = on_host(30).split([0.98, 0.01, 0.01], groups=np.arange(30) // 10)
    assert list(map(len, parts)) == [10, 10, 10]


def test_functions_arrays_and_text_choose_alike():
    numbers = np.arange(24) * 7 % 6
    names = np.array([f"clinic{number}/scan.png" for number in numbers])
    data = Dataset.from_tensor_slices({"row": np.arange(24), "name": names, "id": 2**32 * numbers})
    alike = [
        numbers,
        names.tolist(),
        jnp.asarray(numbers / 2),
        np.stack([numbers // 2, numbers % 2], 1),
        lambda row: row["name"],
        lambda row: row["id"],
        lambda row: (row["row"] * 7 % 6 > 2, row["name"]),
        lambda row: row["name"].split("/")[0],
    ]
    for choose in [
        lambda by: data.folds(3, groups=by)[0][1],
        lambda by: data.folds(3, stratify=by)[0][1],
        lambda by: data.split([0.5, 0.5], stratify=by)[0],
    ]:
        assert len({tuple(choose(by).to_arrays()["row"]) for by in alike}) == 1
    weight_of = {name: 1 / (1 + number) for name, number in zip(names, numbers, strict=True)}
    weights = [1 / (1 + numbers), np.float32(1 / (1 + numbers)), lambda row: weight_of[row["name"]]]
    assert len({tuple(data.sample(each).to_arrays()["row"]) for each in weights}) == 1


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_samples_follow_their_weights_with_replacement(scale):
    weights = np.array([0, 1, 2, 0, 0, 5, 0.25, 0])
    drawn = rows(on_host(8).sample(scale * weights, 20_000))
    counts, shares = np.bincount(drawn, minlength=8), weights[weights > 0] / weights.sum()
    assert not counts[weights == 0].any()
    assert stats.chisquare(counts[weights > 0], 20_000 * shares).pvalue > 1e-4
    pairs = np.unique(drawn.reshape(-1, 2), axis=0, return_counts=True)[1]
    assert stats.chisquare(pairs, 10_000 * np.outer(shares, shares).ravel()).pvalue > 1e-4


def test_sample_balances_a_thousand_classes():
    labels = np.repeat(np.arange(1000), np.arange(1000) % 40 + 1)
    weights = 1 / np.bincount(labels)
    balanced = Dataset.from_tensor_slices(labels).sample(lambda label: jnp.asarray(weights)[label], 50_000)
    assert stats.chisquare(np.bincount(rows(balanced), minlength=1000)).pvalue > 1e-4


def test_a_sample_is_drawn_afresh_and_folds_never_are():
    sample = on_host(100).sample(np.ones(100))
    draws = [listed(sample, seed=seed, epoch=epoch) for seed in range(3) for epoch in range(3)]
    draws += [
        *np.reshape(listed(sample.repeat(2)), (2, 100)),
        listed(on_host(100).sample(np.ones(100), seed=1)),
    ]
    assert len(set(map(tuple, draws))) == 12 and len(sample) == 100
    assert listed(Dataset.range(100).sample(np.ones(100))) == draws[0]
    with pytest.raises(jf.ArgumentError, match="different seeds"):
        Dataset.zip(sample, on_host(100).sample(np.ones(100)))
    with pytest.raises(jf.ArgumentError, match="freeze_randomness"):
        sample.cache()
    test = on_host(100).folds(5)[0][1]
    assert listed(test, seed=3, epoch=1) == listed(test) != listed(on_host(100).folds(5, seed=1)[0][1])


def test_cuts_of_a_reshuffle_or_a_sample_are_leaks_and_folds_are_not():
    shuffled, sample, mask = TWELVE.shuffle(), TWELVE.sample(np.ones(12)), np.arange(12) < 9
    for train, validation in [
        (shuffled[mask], shuffled[~mask]),
        (shuffled[[0]], shuffled[9:]),
        (sample[:9], sample[9:]),
    ]:
        with pytest.raises(jf.ArgumentError, match="split"):
            check_no_leak(train.batch(2), validation.batch(2))
    for train, validation in [TWELVE.folds(2)[0], (TWELVE[mask], TWELVE[~mask])]:
        check_no_leak(train.sample(np.ones(len(train))).repeat().take(50), validation.shuffle().take(2))


def test_copies_of_a_row_are_divided_only_as_a_group():
    indices = [0, 0, 1, 2, 2, 3]
    oversampled = on_host(4)[indices].host_map(abs)
    for refused in [lambda: oversampled.split([0.5, 0.5]), lambda: oversampled.folds(2)]:
        with pytest.raises(jf.ArgumentError, match="groups=indices"):
            refused()
    train, test = oversampled.split([0.5, 0.5], groups=indices)
    assert not set(listed(train)) & set(listed(test))


def test_a_state_belongs_to_its_rows_and_weights():
    def choices():
        data = on_host(12)
        halves, others = data.folds(2), data.folds(2, seed=1)
        samples = [data.sample(np.arange(12) + shift, 6) for shift in (0, 1)]
        return [data[range(6)], data[range(1, 7)], *halves[0], others[0][0], halves[1][1], *samples]

    for number, dataset in enumerate(choices()):
        state = dataset.as_numpy_iterator().get_state()
        for other_number, other in enumerate(choices()):
            if other_number == number:
                other.as_numpy_iterator().set_state(state)
            else:
                with pytest.raises(jf.StateError, match="another pipeline"):
                    other.as_numpy_iterator().set_state(state)


def test_a_cache_file_is_rebuilt_for_other_rows(tmp_path):
    for last in (40, 41):
        indices = [*range(20), last, *range(60, 80)]
        assert listed(on_host(99)[indices].cache(tmp_path / "rows")) == indices


def test_rows_in_the_sources_order_keep_its_blocks():
    source = InBlocks(*[10] * 20)
    data, numbers = Dataset.from_source(source), np.arange(200)
    ascending = [
        data[numbers % 3 > 0],
        data[numbers // 2],
        *data.folds(4)[0],
        data.split([0.5, 0.5], groups=numbers % 8)[0],
    ]
    for chosen in ascending:
        expected = listed(chosen)
        source.reads.clear()
        found = listed(chosen.block_shuffle(20))
        assert sorted(found) == expected != found
        reads = collections.Counter(block for read in source.reads for block in set(read // 10))
        assert set(reads.values()) == {1}
    with pytest.raises(jf.ArgumentError, match="scattered"):
        data[numbers[::-1]].block_shuffle(20)


def test_a_sample_of_row_groups_warns(tmp_path):
    pq.write_table(pa.table({"n": range(40)}), tmp_path / "t.parquet", row_group_size=5)
    with pytest.warns(UserWarning, match=r"sample\(\) takes each row from another") as caught:
        jf.io.read_parquet(tmp_path / "t.parquet", lazy=True).sample(lambda row: row["n"])
    assert caught[0].filename == __file__


def test_many_folds_take_no_more_memory_than_two():
    arrays = [leaf for pair in Dataset.range(1000).folds(50) for leaf in jax.tree.leaves(pair)]
    assert sum(array.nbytes for array in arrays) == 8 * 1000


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: TWELVE[[0, 12]], "Index 12 is outside a dataset of 12"),
        (lambda: TWELVE[np.array([2**32])], "Index 4294967296 is outside"),
        (lambda: TWELVE[[0.0, 1.0]], "must be integers"),
        (lambda: TWELVE[[[0, 1]]], r"ds.at\(indices\)"),
        (lambda: TWELVE[[[0, 1], 2]], "one flat list"),
        (lambda: TWELVE[[True]], "1 booleans, but the dataset has 12"),
        (lambda: TWELVE.repeat()[[True]], "no known number"),
        (lambda: stream(TWELVE)[[0]], "only be read in order"),
        (lambda: jax.jit(lambda i: TWELVE[[i]])(0), "known now"),
        (lambda: TWELVE.folds(1), "at least 2"),
        (lambda: TWELVE.folds(13), "an element for each fold"),
        (lambda: TWELVE.folds(3, groups=lambda x: x % 2), "3 parts out of 2 groups"),
        (lambda: TWELVE.folds(3, groups=[0, 1]), "2 values, but the dataset has 12"),
        (lambda: TWELVE.folds(3, groups="patient"), r"lambda row: row\['patient'\]"),
        (lambda: TWELVE.folds(3, stratify=True), "function of the element or an array, not bool"),
        (lambda: TWELVE.folds(3, stratify=["a", None] * 6), "NoneType and str"),
        (lambda: TWELVE.folds(3, stratify=[[1], [1, 2]] * 6), "one shape"),
        (lambda: TWELVE.folds(3, stratify=lambda x: 1 if x else 0), "Python `if`"),
        (lambda: jax.jit(lambda seed: TWELVE.folds(3, seed=seed))(0), "cannot be traced"),
        (lambda: TWELVE.shuffle().folds(3), "between epochs"),
        (lambda: stream(TWELVE).folds(3), "random access"),
        (lambda: TWELVE.sample(np.ones(12)).split([0.5, 0.5]), "between epochs"),
        (lambda: TWELVE.shuffle().sample(np.ones(12)), "between epochs"),
        (lambda: TWELVE.repeat().sample(np.ones(12)), "then repeat"),
        (lambda: TWELVE.sample(np.zeros(12)), "all 0"),
        (lambda: TWELVE.sample(np.arange(12) - 1), "row 0 is -1"),
        (lambda: TWELVE.sample([1] * 11 + [np.nan]), "row 11 is nan"),
        (lambda: TWELVE.sample(["a"] * 12), "one real number"),
        (lambda: TWELVE.sample(np.ones((12, 2))), "one real number"),
        (lambda: TWELVE.sample(np.ones(12), 2**31), "at most"),
        (lambda: TWELVE.take(0).sample([], 1), "empty"),
        (lambda: jax.jit(TWELVE.sample)(np.ones(12)), "outside jit"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(jf.Error, match=message):
        mistake()
