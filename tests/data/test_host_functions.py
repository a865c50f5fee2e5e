"""`host_map` on batches, and `host_filter`, beside the same steps on Python lists."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.core.engine import HostEngine
from jaxflow.core.sequences import Sequences
from tests.data.pipelines import counted, listed, on_host, plain, sequences, unless_sevenfold

WORDS = ["", "a", "bc", "", "déf", "g\0h", "i"]


def codes(word):
    return list(map(ord, word))


@pytest.mark.parametrize("batch_size", [1, 3, 100])
@pytest.mark.parametrize(
    ("on_batch", "on_row"),
    [
        (lambda words: [len(word) for word in words], len),
        (lambda words: words + "!", lambda word: word + "!"),
        (lambda words: jf.Ragged.from_list(map(codes, words)), codes),
        (lambda words: {"ids": list(map(codes, words))}, lambda word: {"ids": codes(word)}),
        (lambda words: [{"w": word, "n": 1.5} for word in words], lambda word: {"w": word, "n": 1.5}),
        (lambda words: (words, np.ones((len(words), 2))), lambda word: (word, [1, 1])),
        (lambda words: jf.Ragged.from_list(map(list, map(str.split, words))), str.split),
    ],
)
def test_a_batch_function_gives_what_a_row_function_does(on_batch, on_row, batch_size):
    dataset = Dataset.from_tensor_slices(WORDS).host_map(on_batch, batch_size=batch_size)
    assert listed(dataset) == list(map(on_row, WORDS))
    assert plain(dataset[2]) == on_row("bc") and len(dataset) == len(WORDS)


def test_batches_are_as_large_as_was_asked_and_no_larger():
    sizes = []
    dataset = on_host(9000).host_map(lambda x: sizes.append(len(x)) or x, batch_size=1000)
    assert dataset.to_arrays().tolist() == list(range(9000))
    assert max(sizes) == 1000 and len(sizes) < 16


@pytest.mark.parametrize("spec", [None, jf.Spec((None,), "int32")])
def test_ragged_results_stay_values_and_offsets(spec):
    dataset = on_host(10).host_map(
        lambda x: jf.Ragged.from_list([list(range(n)) for n in x]), element_spec=spec, batch_size=3
    )
    assert dataset.element_spec == (spec or jf.Spec((None,), "int64"))
    engine, stage = HostEngine(), dataset._stage
    block = stage.fetch_block(engine, stage.locate(engine, (0, 0), np.arange(10)))
    assert isinstance(block, Sequences) and block.values.dtype == dataset.element_spec.dtype
    assert block.values.tolist() == [i for n in range(10) for i in range(n)]


def test_a_batch_of_sequences_is_a_ragged_that_may_be_changed():
    def spoil(rows):
        rows.values[:] = -1
        return rows.lengths

    for data in (sequences(9), sequences(9).host_map(lambda x: x, element_spec=jf.Spec((None,), int))):
        assert listed(data.host_map(spoil, batch_size=4)) == [n % 7 for n in range(9)]
        assert listed(data)[2] == [2, 2]


def test_a_failing_batch_is_retried_row_by_row():
    def parse(lines):
        return [json.loads(line) for line in lines]

    dataset = Dataset.from_tensor_slices(["1", "2", "3", "{", "5", '"six"', "7"]).host_map(
        parse, batch_size=4
    )
    iterator = dataset.as_numpy_iterator()
    assert [next(iterator) for _ in range(3)] == [1, 2, 3]
    with pytest.raises(jf.RecordError, match=r"record 3 \('\{'\): JSONDecodeError"):
        next(iterator)
    with pytest.raises(jf.RecordError, match=r"result on record 5.*does not fit"):
        dataset[5]
    assert listed(dataset.ignore_errors()) == [1, 2, 3, 5, 7]
    only_singly = on_host(9).host_map(lambda x: x.reshape(1), batch_size=4)
    assert only_singly.at(np.arange(9)).tolist() == list(range(9))


def test_a_bad_record_does_not_have_the_good_ones_computed_again():
    seen = []
    dataset = on_host(700).host_map(lambda x: seen.append(x) or unless_sevenfold(x), 1, jf.Spec((), int))
    assert listed(dataset.ignore_errors()) == [x for x in range(700) if x % 7 != 3]
    assert seen == list(range(700))


@pytest.mark.parametrize(
    "function", [lambda x: x[:2], lambda x: x.sum(), lambda x: None, lambda x: {"x": x, "name": "a"}, iter]
)
def test_a_wrong_number_of_results_is_never_hidden(function):
    with pytest.raises(jf.DataError, match="one result for each row"):
        listed(on_host(30).host_map(function, batch_size=8).ignore_errors())


def test_a_padded_batch_keeps_its_mask():
    padded = on_host(5).batch(2, pad_remainder=True)
    expected = listed(padded.map(lambda x: x + 1))
    assert listed(padded.host_map(lambda x: x + 1, batch_size=2)) == expected
    assert listed(padded.host_map(lambda x: list(x + 1), batch_size=2)) == expected
    assert listed(padded.host_filter(lambda x: x[0] > 0)) == listed(padded)[1:]


@pytest.mark.parametrize("stage", ["host_map", "host_filter"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2, "random": True}, "cut anywhere"),
        ({"executor": "process"}, '"processes"'),
        ({"executor": ThreadPoolExecutor}, "Executor"),
        ({"seed": 1}, "random=True"),
    ],
)
def test_bad_arguments_are_refused(stage, arguments, message):
    with pytest.raises(jf.Error, match=message):
        getattr(on_host(3), stage)(bool, **arguments)


def test_how_a_function_is_run_changes_neither_a_state_nor_a_cache(tmp_path):
    def build(**how):
        return on_host(30).host_map(np.square, **how).host_filter(lambda x: x % 3 > 0, **how)

    first = build().as_numpy_iterator()
    assert [next(first), next(first)] == [1, 4]
    build().cache(tmp_path / "cache")
    written = (tmp_path / "cache").stat()
    with ThreadPoolExecutor(2) as threads:
        other = build(batch_size=4, executor=threads)
        resumed = other.as_numpy_iterator()
        resumed.set_state(first.get_state())
        assert list(resumed) == list(first) == [x * x for x in range(4, 30) if x % 3]
        other.cache(tmp_path / "cache")
    assert (tmp_path / "cache").stat().st_ino == written.st_ino


@pytest.mark.parametrize("batch_size", [None, 4])
def test_host_filter_is_counted_and_indexed_as_filter_is(batch_size):
    calls = []
    ours = Dataset.range(40).host_filter(lambda x: calls.append(x) or x % 3 == 1, batch_size=batch_size)
    traced = Dataset.range(40).filter(lambda x: x % 3 == 1)
    assert not calls and listed(ours) == list(range(1, 40, 3)) and len(ours) == 13 and ours[-1] == 37
    shuffled = ours.shuffle()
    calls.clear()
    assert listed(shuffled) == listed(traced.shuffle()) and not calls


def test_a_random_host_filter_draws_as_a_random_host_map_does():
    draws = listed(counted(50).host_map(lambda rng, x: rng.random(), random=True, seed=3), epoch=2)
    kept = counted(50).host_filter(lambda rng, x: rng.random() < 0.5, random=True, seed=3)
    assert listed(kept, epoch=2) == [x for x in range(50) if draws[x] < 0.5] != listed(kept)


@pytest.mark.parametrize("fails_before", [False, True])
def test_a_record_that_fails_in_host_filter_comes_in_its_turn(fails_before):
    data = on_host(40).skip(4).host_map(unless_sevenfold) if fails_before else on_host(40).skip(4)
    even = data.host_filter(lambda x: unless_sevenfold(x) % 2 == 0)
    iterator = even.as_numpy_iterator()
    assert [next(iterator) for _ in range(3)] == [4, 6, 8]
    with pytest.raises(jf.RecordError, match="record 10"):
        next(iterator)
    kept = [x for x in range(4, 40, 2) if x % 7 != 3]
    assert listed(even.ignore_errors()) == kept


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("result", [None, 1, "yes", np.ones(2, bool)])
def test_a_predicate_must_return_a_boolean(result, batch_size):
    dataset = on_host(5).host_filter(
        lambda x: [result] * len(x) if batch_size else result, batch_size=batch_size
    )
    with pytest.raises(jf.DataError, match="one boolean"):
        listed(dataset.ignore_errors())


def test_an_endless_host_filter_that_keeps_nothing_gives_up():
    never = on_host(5).repeat().host_filter(lambda x: False).with_options(jf.Options(max_rejections=50))
    with pytest.raises(jf.DataError, match="rejected 50"):
        next(iter(never))
