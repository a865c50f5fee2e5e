"""`pack`, against the same steps on Python lists."""

import itertools
import json

import jax
import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import listed, plain, stream


def documents(seed, count, longest):
    numbers = itertools.count(1)
    lengths = np.random.default_rng(seed).integers(0, longest + 1, count)
    return [list(itertools.islice(numbers, length)) for length in lengths]


def ragged(sequences):
    return Dataset.from_tensor_slices(jf.Ragged.from_list(sequences))


def as_row(pieces, size):
    def padded(values):
        return (values + [0] * size)[:size]

    return {
        "tokens": padded([token for piece in pieces for token in piece]),
        "segment_ids": padded([number for number, piece in enumerate(pieces, 1) for _ in piece]),
        "positions": padded([step for piece in pieces for step in range(len(piece))]),
    }


def cut_by_hand(sequences, size):
    steps = [(number, token) for number, sequence in enumerate(sequences) for token in sequence]
    rows = [
        itertools.groupby(steps[at : at + size], lambda step: step[0]) for at in range(0, len(steps), size)
    ]
    return [as_row([[token for _, token in piece] for _, piece in row], size) for row in rows]


def fitted_by_hand(sequences, size, overlong, buffer_size):
    found = []
    for first in range(0, len(sequences), buffer_size):
        group = [each[:size] if overlong == "truncate" else each for each in sequences[first:][:buffer_size]]
        pieces, rows = [each[at : at + size] for each in group for at in range(0, len(each), size)], []
        for piece in sorted(pieces, key=len, reverse=True):
            roomy = [row for row in rows if sum(map(len, row)) + len(piece) <= size]
            if roomy:
                max(roomy, key=lambda row: sum(map(len, row))).append(piece)
            else:
                rows.append([piece])
        found += [as_row(row, size) for row in rows]
    return found


class Watched(jf.Ragged):
    def read(self, rows):
        self.reads += rows.tolist()
        return super().read(rows)


def watched(sequences):
    column = Watched.from_list(sequences)
    column.reads = []
    return column, Dataset.from_tensor_slices(column)


WAYS = {
    "cut": ({}, lambda sequences, size: cut_by_hand(sequences, size)),
    **{
        overlong: (
            {"split": False, "overlong": overlong, "buffer_size": 17},
            lambda sequences, size, overlong=overlong: fitted_by_hand(sequences, size, overlong, 17),
        )
        for overlong in ("split", "truncate")
    },
}
ways = pytest.mark.parametrize(("arguments", "by_hand"), WAYS.values(), ids=WAYS)


@ways
@pytest.mark.parametrize("seed", range(4))
def test_planned_indexed_and_streamed_rows_are_those_made_by_hand(arguments, by_hand, seed):
    size, sequences = 3 + 4 * seed, documents(seed, 60, 20)
    expected, planned = by_hand(sequences, size), ragged(sequences).pack(size, **arguments)
    assert listed(planned) == expected
    assert len(planned) == len(expected)
    assert listed(planned[::-1]) == expected[::-1]
    assert plain(planned[-2]) == expected[-2]
    assert sorted(map(str, listed(planned.shuffle()))) == sorted(map(str, listed(planned)))
    assert listed(ragged(sequences).host_map(np.array).pack(size, **arguments)) == expected


@ways
def test_long_sequences_of_vectors_are_copied_whole(arguments, by_hand):
    sequences = documents(9, 40, 300)
    pairs = [np.array([each, each], np.int16).T * [1, -1] for each in sequences]
    rows = ragged(pairs).pack(250, **arguments).to_arrays()["tokens"]
    assert (
        rows[..., 0].tolist()
        == (-rows[..., 1]).tolist()
        == [row["tokens"] for row in by_hand(sequences, 250)]
    )


@ways
def test_slices_chosen_rows_and_other_fields_are_planned_too(arguments, by_hand):
    sequences, others = documents(5, 40, 9), documents(6, 40, 9)
    both = Dataset.from_tensor_slices({"a": jf.Ragged.from_list(others), "b": jf.Ragged.from_list(sequences)})
    data = both.map(lambda row: row["b"])
    fixed = data.shuffle(seed=1, reshuffle_each_iteration=False)
    for each in [data, data[7:31], data[::3], fixed, data.concatenate(data[:5]), data.cache()]:
        assert listed(each.pack(8, **arguments)[::-1]) == by_hand(listed(each), 8)[::-1]


@ways
def test_only_the_sequences_of_a_row_are_read(arguments, by_hand):
    sequences = documents(1, 5000, 9)
    column, data = watched(sequences)
    rows = data.pack(16, **arguments)
    assert len(rows) > 1000 and not column.reads
    tokens = set(rows[700]["tokens"].tolist())
    assert sorted(column.reads) == [i for i, sequence in enumerate(sequences) if tokens & set(sequence)]
    column.reads.clear()
    next(data.shuffle().pack(16, **arguments).skip(500).prefetch(0).as_numpy_iterator())
    assert 0 < len(column.reads) <= 16
    assert "every process" not in data.shuffle().pack(16, **arguments).batch(4).explain()
    assert "every process" in stream(data).pack(16, **arguments).batch(4).explain()


@ways
def test_a_far_skip_goes_straight_there(arguments, by_hand):
    sequences = documents(2, 3000, 9)
    rows, expected = ragged(sequences).pack(3, **arguments), by_hand(sequences, 3)
    for far in [len(expected) - 2, len(expected), 4100, 10**12]:
        assert listed(rows.skip(far).take(3)) == expected[far:][:3]
        wanted = [expected[(far + i) % len(expected)] for i in range(3)]
        assert listed(rows.repeat().skip(far).take(3)) == wanted
    assert listed(rows.repeat(2).skip(2 * len(expected) - 1)) == expected[-1:]
    assert listed(rows.repeat(2).skip(10**12)) == []


def test_rows_that_change_between_epochs_have_no_length():
    rows = ragged(documents(3, 30, 9)).shuffle().pack(10, split=False)
    assert rows.cardinality() == jf.UNKNOWN
    with pytest.raises(jf.ArgumentError, match="needs a buffer"):
        rows.shuffle()


def test_a_shuffle_with_a_size_after_cut_rows_keeps_its_buffer():
    data = ragged(documents(4, 50, 9))
    buffered = listed(stream(data).pack(5).shuffle(3))
    assert listed(data.pack(5).shuffle(3)) == buffered != listed(data.pack(5).shuffle())
    assert listed(data.pack(5).cache().shuffle(3)) == listed(data.pack(5).shuffle())
    whole = data.pack(9, split=False)
    assert listed(whole.shuffle(3)) == listed(whole.shuffle())


def test_a_sequence_longer_than_a_row_is_named_after_the_rows_before_it():
    data = ragged([[1], [2], [3], [4, 4, 4], [5]])
    for rows in [data.pack(2, split=False, buffer_size=2), stream(data).pack(2, split=False, buffer_size=2)]:
        for each in [rows, rows.ignore_errors()]:
            iterator = each.as_numpy_iterator()
            assert next(iterator)["tokens"].tolist() == [1, 2]
            with pytest.raises(jf.DataError, match=r'sequence 3 has 3 steps.*\n.*overlong="truncate"'):
                next(iterator)
    with pytest.raises(jf.DataError, match="sequence 3 has 3 steps"):
        len(data.pack(2, split=False))


@ways
def test_nothing_but_empty_sequences_gives_no_rows(arguments, by_hand):
    for data in [ragged([[], [], []]), ragged([[1]])[:0]]:
        assert len(data.pack(4, **arguments)) == 0 and listed(data.pack(4, **arguments)) == []


@ways
def test_fields_of_unequal_length_are_refused(arguments, by_hand):
    data = Dataset.from_tensor_slices(
        (jf.Ragged.from_list([[1, 2], [3]]), jf.Ragged.from_list([[1], [2, 3]]))
    )
    for read in [listed, lambda rows: rows[0]]:
        with pytest.raises(jf.DataError, match="same length"):
            read(data.pack(4, **arguments))


@pytest.mark.parametrize(
    "arguments", [{"overlong": "drop"}, {"overlong": "truncate"}, {"split": False, "buffer_size": 0}]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(jf.ArgumentError, match=list(arguments)[-1]):
        ragged([[1]]).pack(4, **arguments)


def test_a_state_of_whole_sequences_holds_no_elements():
    rows = ragged(documents(7, 9000, 50)).shuffle().pack(64, split=False)
    iterator, resumed = rows.as_numpy_iterator(), rows.as_numpy_iterator()
    for _ in range(2000):
        next(iterator)
    state = json.dumps(iterator.get_state())
    resumed.set_state(json.loads(state))
    assert len(state) < 1500 and plain(next(resumed)) == plain(next(iterator))


def test_no_target_crosses_a_segment_or_counts_padding():
    sequences = documents(8, 30, 7)
    masks = [[token % 3 for token in sequence] for sequence in sequences]
    fields = {"ids": jf.Ragged.from_list(sequences), "loss_mask": jf.Ragged.from_list(masks)}
    rows = Dataset.from_tensor_slices(fields).pack(9, split=False)
    inputs, targets, weight = rows.map(jf.text.next_token).to_arrays()
    counted = zip(inputs["tokens"][weight > 0], targets[weight > 0], weight[weight > 0], strict=True)
    pairs = [pair for sequence in sequences for pair in itertools.pairwise(sequence)]
    assert sorted(counted) == [(a, b, b % 3) for a, b in pairs if b % 3]
    assert plain(jf.text.next_token(rows.to_arrays())) == plain((inputs, targets, weight))


def test_attention_under_the_mask_is_that_of_each_sequence_alone():
    segments = np.array([[1, 1, 1, 2, 2, 0, 0]])
    x = np.random.default_rng(0).normal(size=(1, 7, 1, 4)).astype(np.float32)
    attend = jax.jit(jax.nn.dot_product_attention, static_argnames="is_causal")
    packed = attend(x, x, x, mask=jf.text.causal_mask(segments)[:, None])
    for span in [slice(3), slice(3, 5)]:
        alone = attend(*[x[:, span]] * 3, is_causal=True)
        np.testing.assert_allclose(packed[:, span], alone, atol=1e-5)


def test_next_token_names_what_it_needs():
    pairs = Dataset.from_tensor_slices({"a": jf.Ragged.from_list([[1]]), "b": jf.Ragged.from_list([[1]])})
    with pytest.raises(jf.DataError, match=r"`ids` and a `loss_mask`"):
        pairs.pack(4).map(jf.text.next_token)
    with pytest.raises(jf.DataError, match=r"pack\(length \+ 1\)"):
        Dataset.range(3).map(jf.text.next_token)
