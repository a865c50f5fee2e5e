"""Randomness is a function of seed, epoch and position, and seeded orders never change."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.data.saved.identity import check_no_leak
from tests.data.pipelines import listed, stream

HUNDRED = Dataset.range(100)


def bits(key, x):
    return jax.random.key_data(key)[0]


def pinned_orders():
    mixed = [Dataset.range(5).shuffle().repeat(), Dataset.range(10, 15).repeat()]
    datasets = {
        "tiny": Dataset.range(3).shuffle(3),
        "small": Dataset.range(12).shuffle(seed=7),
        "large": Dataset.range(10**9).shuffle().take(6),
        "fixed": Dataset.range(300).shuffle(seed=1, reshuffle_each_iteration=False).take(6),
        "passes": Dataset.range(4).repeat().shuffle().take(12),
        "buffer": stream(Dataset.range(12)).shuffle(4),
        "split": Dataset.range(12).split([0.5, 0.5], seed=3)[1],
        "stratified": Dataset.range(12).split([0.5, 0.5], stratify=lambda x: x % 3)[0],
        "sample": Dataset.sample_from_datasets(mixed, [0.3, 0.7]).take(12),
        "keys": Dataset.range(6).shard(2, 1).random_map(lambda key, x: jax.random.key_data(key)),
        "inner": Dataset.range(2)
        .flat_map(lambda _: Dataset.range(4).shuffle())
        .concatenate(Dataset.range(4).shuffle()),
    }
    return {name: [listed(each), listed(each, seed=1234, epoch=1)] for name, each in datasets.items()}


@pytest.mark.parametrize("partitionable", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_seeded_orders_are_pinned(partitionable):
    with (
        jax.threefry_partitionable(partitionable),
        jax.default_prng_impl("threefry2x32" if partitionable else "rbg"),
    ):
        assert pinned_orders() == json.loads(
            (Path(__file__).parents[1] / "stored" / "orders-v1.json").read_text()
        )


def test_a_tiny_shuffle_moves_something_at_common_seeds():
    assert [0, 1, 2] not in [listed(Dataset.range(3).shuffle(3), seed=seed) for seed in (0, 1234)]


def test_seeds_and_epochs_are_unrelated():
    shuffled = HUNDRED.shuffle()
    orders = {tuple(listed(shuffled, seed=seed, epoch=epoch)) for seed in range(4) for epoch in range(4)}
    assert len(orders) == 16
    assert (
        listed(shuffled, seed=jax.random.key(5))
        == listed(HUNDRED.shuffle(), seed=5)
        == listed(shuffled, seed=jax.random.PRNGKey(5))
    )
    assert listed(HUNDRED.shuffle(seed=1)) != listed(HUNDRED.shuffle(seed=2))
    traced = jax.jit(lambda seed: HUNDRED.shuffle(seed=seed).to_arrays(seed=0))(2)
    assert traced.tolist() == listed(HUNDRED.shuffle(seed=2))
    fixed = HUNDRED.shuffle(reshuffle_each_iteration=False)
    assert listed(fixed.repeat(2), seed=1, epoch=2) == listed(fixed) * 2 != listed(HUNDRED) * 2
    assert listed(HUNDRED.shuffle(1)) == list(range(100))


def test_passes_parts_shards_and_inner_datasets_draw_afresh():
    draws = Dataset.range(4).random_map(bits)
    shards = [listed(Dataset.range(8).shard(2, index).cache().random_map(bits)) for index in range(2)]
    for values in (
        listed(draws.repeat(3)),
        listed(draws.concatenate(draws)),
        listed(Dataset.sample_from_datasets([draws, draws], stop_on_empty_dataset=False)),
        listed(Dataset.range(3).flat_map(lambda _: draws)),
        listed(draws) + listed(draws, epoch=1) + listed(draws.random_map(bits)),
        shards[0] + shards[1],
    ):
        assert len(set(values)) == len(values) >= 8
    assert sorted(x for index in range(3) for x in listed(HUNDRED.shuffle().shard(3, index))) == list(
        range(100)
    )


def test_a_shuffle_after_repeat_permutes_each_pass():
    passes = np.reshape(listed(HUNDRED.repeat().map(lambda x: x + 1).shuffle(7).take(300)), (3, 100))
    assert (np.sort(passes) == np.arange(1, 101)).all() and (passes[0] != passes[1]).any()
    assert passes[0, :10].max() > 20


def test_a_buffer_shuffle_is_uniform_when_it_holds_everything_and_local_when_not():
    orders = listed(stream(Dataset.range(3)).shuffle(5).repeat(600).batch(3, True))
    assert stats.chisquare(np.unique(orders, axis=0, return_counts=True)[1]).pvalue > 1e-4
    assert len(np.unique(orders, axis=0)) == 6
    local = np.array(listed(stream(HUNDRED).shuffle(5)))
    assert (local - np.arange(100)).max() == 4
    with pytest.raises(jf.ArgumentError, match="buffer"):
        stream(HUNDRED).shuffle()


def test_zipped_branches_stay_aligned_or_are_refused():
    shuffled = HUNDRED.shuffle()
    assert all(a == -b for a, b in listed(Dataset.zip(shuffled, shuffled.map(lambda x: -x))))
    assert all(a == b for a, b in listed(Dataset.zip(HUNDRED.shuffle(seed=1), HUNDRED.shuffle(seed=1))))
    assert all(
        a != b for a, b in listed(Dataset.zip(shuffled.random_map(bits, 1), shuffled.random_map(bits, 2)))
    )
    with pytest.raises(jf.ArgumentError, match="different seeds"):
        Dataset.zip(shuffled.random_map(bits), shuffled.random_map(bits))


def test_samples_follow_their_weights():
    parts = [Dataset.from_tensors(index).repeat() for index in range(4)]
    counts = np.bincount(Dataset.sample_from_datasets(parts, [1, 2, 0, 5]).take(8000).to_arrays())
    assert counts[2] == 0 and stats.chisquare(counts[[0, 1, 3]], [1000, 2000, 5000]).pvalue > 1e-4
    finite = [Dataset.range(1, 4), parts[0]]
    stopped = listed(Dataset.sample_from_datasets(finite, stop_on_empty_dataset=True))
    going = listed(Dataset.sample_from_datasets(finite, stop_on_empty_dataset=False).take(60))
    assert [x for x in stopped if x] == [1, 2, 3] and going == stopped + [0] * (60 - len(stopped))
    with pytest.raises(jf.ArgumentError, match="stop_on_empty_dataset"):
        Dataset.sample_from_datasets(finite)


def test_split_parts_never_share_a_row():
    parts = HUNDRED.split([0.7, 0.2, 0.1], seed=4)
    assert list(map(len, parts)) == [70, 20, 10]
    assert sorted(x for i, part in enumerate(parts) for x in listed(part.shuffle(), seed=i, epoch=i)) == list(
        range(100)
    )
    assert listed(parts[2]) != listed(HUNDRED.split([0.7, 0.2, 0.1], seed=5)[2])
    classes = [
        np.bincount(np.array(listed(part)) < 10).tolist()
        for part in HUNDRED.split([0.7, 0.2, 0.1], stratify=lambda x: x < 10)
    ]
    assert classes == [[63, 7], [18, 2], [9, 1]]
    for refused, message in [(HUNDRED.shuffle(), "between epochs"), (HUNDRED.repeat(2), "repeat")]:
        with pytest.raises(jf.ArgumentError, match=message):
            refused.split([0.5, 0.5])
    with pytest.raises(jf.ArgumentError, match="add up to 1"):
        HUNDRED.split([0.5, 0.2])


def test_cuts_of_one_reshuffle_are_a_leak_and_split_parts_are_not():
    with pytest.raises(jf.ArgumentError, match="split"):
        check_no_leak(
            HUNDRED.shuffle().skip(20).batch(4), Dataset.range(100).shuffle().map(lambda x: x)[:20].batch(4)
        )
    train, validation = HUNDRED.split([0.5, 0.5])
    check_no_leak(train.repeat().shuffle().batch(4).take(9), validation.shuffle().take(20))


def test_random_data_needs_a_seed_inside_jit_and_is_not_cached_unasked():
    shuffled = HUNDRED.shuffle()
    for read in (lambda: shuffled.at(0), shuffled.init, lambda: shuffled.reduce(0, max)):
        with pytest.raises(jf.ArgumentError, match="epoch="):
            read()
    with pytest.raises(jf.ArgumentError, match="freeze_randomness"):
        shuffled.cache()
    assert listed(shuffled.cache(freeze_randomness=True), epoch=3) == listed(shuffled)


def test_a_second_bare_loop_warns_but_a_peek_does_not():
    shuffled = Dataset.range(20).shuffle()
    for _ in range(2):
        next(iter(shuffled))
        list(shuffled.take(3))
    first = [int(x) for x in shuffled]
    assert first == listed(shuffled)
    with pytest.warns(UserWarning, match=r"iterate\(epoch="):
        assert [int(x) for batch in shuffled.batch(5) for x in batch] == first
