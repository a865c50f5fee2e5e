"""`mix`: exact shares, at any position, on the host and the device."""

import json
from fractions import Fraction

import jax
import numpy as np
import optax
import pytest

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import listed, on_host, plain, sequences, stream

APART = 10**6
SCHEDULE = {0: [5, 3, 1], 2500: [0, 1, 1], 2600: [0.1, 0, 0.7]}


def parts(count, source=on_host, size=5000):
    """Part i counts up from i * APART, so an element tells its part and its place in it."""
    if source is on_host:
        return [Dataset.from_source(np.arange(size, dtype=np.int32) + i * APART) for i in range(count)]
    return [Dataset.range(i * APART, i * APART + size) for i in range(count)]


def first(dataset, count, **run):
    return np.asarray(dataset.take(count).to_arrays(**run))


@pytest.mark.parametrize("count", [1, 2, 7, 300])
def test_shares_are_exact_and_each_part_keeps_its_order(count):
    weights = np.random.default_rng(count).random(count) ** 3
    which, places = np.divmod(first(Dataset.mix(parts(count, size=700), weights), 5 * 1024), APART)
    for rows in range(1024, len(which) + 1, 1024):
        assert np.abs(np.bincount(which[:rows], minlength=count) - rows * weights / weights.sum()).max() < 4
    for part in range(count):
        assert places[which == part].tolist() == [i % 700 for i in range((which == part).sum())]


def test_the_parts_are_spread_evenly_and_afresh():
    mixture = Dataset.mix(parts(2), [1, 1])
    periods = (first(mixture, 200 * 1024) // APART).reshape(200, 1024)
    assert len({period.tobytes() for period in periods}) == 200
    assert abs(periods.mean(0).std() - 0.5 / 200**0.5) < 0.005
    assert all(abs((periods[:, lag:] == periods[:, :-lag]).mean() - 0.5) < 0.01 for lag in (1, 2, 512))
    assert (first(mixture, 99, epoch=1) != first(mixture, 99)).any()
    assert (first(Dataset.mix(parts(2), [1, 1], seed=1), 99) != first(mixture, 99)).any()


def test_the_order_is_pinned():
    mixture = Dataset.mix(parts(3), SCHEDULE)
    assert "".join(map(str, first(mixture, 32) // APART)) == "11001100001210012100000000010000"
    assert first(mixture.skip(10**12), 6, seed=1234).tolist() == [
        2003057,
        2003058,
        2003059,
        2003060,
        2003061,
        2003062,
    ]


def test_a_schedule_changes_the_shares_and_each_part_keeps_its_place():
    elements = first(Dataset.mix(parts(3), SCHEDULE), 2600 + 2048)
    which = elements // APART
    for span, weights in zip(
        [slice(2500), slice(2500, 2600), slice(2600, None)], SCHEDULE.values(), strict=True
    ):
        shares = len(which[span]) * np.array(weights) / sum(weights)
        assert np.abs(np.bincount(which[span], minlength=3) - shares).max() < 2
    assert all((np.diff(elements[which == part]) == 1).all() for part in range(3))


@pytest.mark.slow
def test_the_device_indexing_and_skips_agree_with_reading_on_the_host():
    hosted, compiled = (
        Dataset.mix([each.shuffle() for each in parts(3, s, 50)], SCHEDULE) for s in (on_host, None)
    )
    expected, rows = first(hosted, 4000, seed=5), np.array([0, 1023, 1024, 2499, 2500, 2599, 2600, 3999])
    assert (first(compiled, 4000, seed=5) == expected).all()
    assert (hosted.at(np.arange(4000), seed=5) == expected).all()
    assert (jax.jit(lambda data, i: data.at(i, seed=5))(compiled, rows) == expected[rows]).all()
    for row in rows:
        assert (first(hosted.skip(row), 4000 - row, seed=5) == expected[row:]).all()
    for far in [2**30 + 2000, 2**31 - 1500]:
        assert (first(hosted.skip(far), 1400) == hosted.at(far + np.arange(1400), seed=0)).all()
    assert (first(compiled.skip(2**32 - 700), 1400) == first(hosted.skip(2**32 - 700), 1400)).all()


@pytest.mark.parametrize("far", [2**30, 2**32, 10**15])
def test_far_on_each_part_has_given_its_share(far):
    size, weights = 999_983, [5, 2, 1]
    elements = first(Dataset.mix(parts(3, None, size), weights).skip(far - 1024), 2048)
    for part, weight in enumerate(weights):
        places = elements[elements // APART == part] % APART
        assert (np.diff(places) % size == 1).all()
        assert places[0] == Fraction((far - 1024) * weight, 8) % size


def resumed(saved, current, position):
    iterator = saved.as_numpy_iterator()
    for _ in range(position):
        next(iterator)
    other = current.as_numpy_iterator()
    other.set_state(json.loads(json.dumps(iterator.get_state())))
    return [plain(next(other)) for _ in range(20)]


@pytest.mark.parametrize(
    "source", [on_host, pytest.param(None, marks=pytest.mark.slow)], ids=["host", "device"]
)
def test_a_run_resumes_under_any_schedule_that_agrees_so_far(source):
    def batches(weights):
        return Dataset.mix(parts(2, source), weights).batch(128)

    before, after = batches([1, 1]), batches({0: [2, 2], 2048: [1, 9]})
    assert resumed(before, after, 16) == listed(after.skip(16).take(20)) != listed(before.skip(16).take(20))
    for other, position in [(after, 17), (batches({0: [1, 1], 2000: [1, 9]}), 9)]:
        with pytest.raises(jf.StateError, match=rf"weights of mix.*reached row {128 * position}"):
            resumed(before, other, position)


def test_rows_that_were_taken_for_packing_count_as_begun():
    def rows(change):
        mixture = Dataset.mix([sequences(50), sequences(9)], {0: [1, 1], change: [1, 0]})
        return mixture.pack(64, split=False, buffer_size=2048)

    assert resumed(rows(9000), rows(2048), 1) == listed(rows(2048).skip(1).take(20))
    with pytest.raises(jf.StateError, match="reached row 2048"):
        resumed(rows(9000), rows(1024), 1)


def test_a_checkpoint_resumes_under_a_longer_schedule(tmp_path):
    def fit(weights, epochs, folder):
        data = Dataset.mix(parts(2), weights).batch(512).map(lambda x: (x / APART, x % 7 / 7))
        trainer = jf.Trainer(optax.sgd(0.1), optax.l2_loss)
        model = jf.Model(lambda w, x: w * x, 1.0)
        return trainer.fit(
            model, data, epochs=epochs, steps_per_epoch=2, checkpoint=tmp_path / folder, verbose=0
        )

    fit([1, 1], 1, "a")
    later = {0: [1, 1], 1024: [1, 5]}
    assert fit(later, 3, "a").history == fit(later, 3, "b").history
    with pytest.raises(jf.StateError, match="weights of mix"):
        fit([1, 1], 4, "a")


def test_a_cache_knows_its_weights(tmp_path):
    for weights, ones in [([1, 1], 512), ([3, 1], 256)]:
        kept = Dataset.mix(parts(2), weights).take(1024).cache(tmp_path / "c", freeze_randomness=True)
        assert (kept.to_arrays() // APART).sum() == ones


@pytest.mark.parametrize("source", [on_host, Dataset.range], ids=["host", "device"])
def test_a_part_that_turns_out_empty_is_an_error(source):
    nothing = source(3).take_while(lambda x: x < 0)
    with pytest.raises(jf.DataError, match=r"mix\(\) turned out to be empty"):
        listed(Dataset.mix([stream(source(3)), nothing], [1, 1]).take(50))


THREE = Dataset.range(3)


@pytest.mark.parametrize(
    ("datasets", "weights", "words"),
    [
        ([THREE, THREE.repeat()], [1, 1], "dataset 1 has no end"),
        ({"a": THREE, "b": THREE[:0]}, {"a": 1, "b": 1}, "dataset 'b' is empty"),
        ({"a": THREE, "b": THREE}, {"a": 1, "c": 1}, r"names \['a', 'b'\]"),
        ({"a": THREE, "b": THREE}, [1, 1], "as a dict"),
        ([THREE, THREE], {"a": 1, "b": 1}, "as a list"),
        ([THREE, THREE], [1], "one weight for each"),
        ([THREE, THREE], [1, float("nan")], "one weight for each"),
        ([THREE, THREE], {0: [1, 1], 50: [0, 0]}, "from row 50"),
        ([THREE, THREE], {5: [1, 1]}, "begin at row 0"),
        ([THREE, THREE], [1, 1e-12], "too small"),
        ([THREE, THREE.batch(2)], [1, 1], r"mix\(\)"),
        ([], [], "takes datasets"),
        (THREE, [1], "list or a dict"),
    ],
)
def test_bad_arguments_are_refused(datasets, weights, words):
    with pytest.raises(jf.Error, match=words):
        Dataset.mix(datasets, weights)
