"""Ragged columns, padding, buckets and packing."""

import json

import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.core.sequences import Places
from tests.data.pipelines import listed
from tests.data.test_contract import RUN, check_resume, fed

LENGTHS = [3, 0, 9, 1, 17, 4, 4, 2, 12]
ROWS = [list(range(10 * i + 1, 10 * i + 1 + n)) for i, n in enumerate(LENGTHS)]
SEQUENCES = Dataset.from_tensor_slices(jf.Ragged.from_list(ROWS))
LABELLED = Dataset.zip(SEQUENCES, Dataset.range(9))


def unpadded(batches):
    return [[row[:n] for row, n in zip(*padded, strict=True)] for padded, _ in batches]


def test_a_traced_function_may_pass_on_drop_or_measure_a_sequence():
    for dataset in (LABELLED, LABELLED.with_options(jf.Options(eager=True))):
        measured = dataset.filter(lambda x, y: x.length > 3).map(lambda x, y: (x.length + y, x))
        assert listed(measured) == [(len(row) + i, row) for i, row in enumerate(ROWS) if len(row) > 3]
    assert [row.tolist() for row in SEQUENCES.cache().to_arrays()] == ROWS
    with pytest.raises(jf.TraceError, match="padded_batch"):
        SEQUENCES.map(lambda x: x + 1)
    with pytest.raises(jf.DataError, match="padded_batch"):
        listed(SEQUENCES.batch(2))


@pytest.mark.parametrize("offsets", [[0, 2, 1], [0, 9], [-1, 2], [], [0.0, 1.0]])
def test_bad_offsets_are_refused(offsets):
    with pytest.raises(jf.DataError, match="offset"):
        jf.Ragged(np.arange(4), offsets)


def test_offsets_reach_past_32_bits_in_a_memory_map(tmp_path):
    tokens = np.memmap(tmp_path / "tokens", np.uint8, "w+", shape=2**32 + 5)
    tokens[-5:] = [1, 2, 3, 4, 5]
    dataset = Dataset.from_tensor_slices(jf.Ragged(tokens, [0, 2**32, 2**32 + 2, 2**32 + 5]))
    assert listed(dataset.skip(1)) == [[1, 2], [3, 4, 5]]
    assert listed(dataset.pack(4).take(1))[0]["tokens"] == [0] * 4


@pytest.mark.parametrize("dataset", [LABELLED, Dataset.from_source(list(zip(ROWS, range(9), strict=True)))])
def test_padded_batches_have_a_few_widths(dataset):
    batches = listed(dataset.padded_batch(2, padding_values=-1))
    assert [row for batch in unpadded(batches) for row in batch] == ROWS
    assert [len(data[0]) for (data, _), _ in batches] == [8, 16, 32, 8, 16]
    assert batches[0] == (([[1, 2, 3] + [-1] * 5, [-1] * 8], [3, 0]), [0, 1])
    sums = dataset.padded_batch(2, padding_values=-1).map(lambda x, y: (x.data * x.mask).sum(axis=1))
    assert listed(sums.unbatch()) == [x for batch in fed(sums) for x in batch] == list(map(sum, ROWS))


def test_a_given_width_is_kept_and_never_cuts():
    fixed = LABELLED.padded_batch(4, padded_shapes=([20], []), drop_remainder=True)
    assert fixed.element_spec[0].data.shape == (4, 20) and len(fixed.cache()) == 2
    with pytest.raises(jf.DataError, match="17 steps"):
        listed(LABELLED.padded_batch(4, padded_shapes=16))


@pytest.mark.parametrize("measure", [None, lambda x, y: len(x), lambda x, y: x.length])
def test_buckets_group_by_length(measure):
    dataset = LABELLED.bucket_by_sequence_length(measure, [4, 10], [3, 2, 2])
    batches = listed(dataset)
    assert [labels for _, labels in batches] == [[0, 1, 3], [2, 5], [4, 8], [7], [6]]
    assert [len(data[0]) for (data, _), _ in batches] == [4, 10, 32, 4, 10]
    assert unpadded(batches) == [[ROWS[i] for i in labels] for _, labels in batches]
    assert fed(dataset) == batches
    check_resume(dataset, batches)


@pytest.mark.parametrize("size", [1, 5, 13, 100])
def test_pack_against_a_list(size):
    source = SEQUENCES.repeat(1 if size < 100 else 130).shuffle()
    steps = [(token, number) for number, row in enumerate(listed(source, **RUN)) for token in row]
    expected = []
    for start in range(0, len(steps), size):
        tokens, owners = zip(*steps[start : start + size], strict=True)
        padding = [0] * (size - len(tokens))
        segments = [len(set(owners[: i + 1])) for i in range(len(owners))]
        positions = [i - owners.index(owner) for i, owner in enumerate(owners)]
        expected.append(
            {
                "tokens": [*tokens, *padding],
                "segment_ids": segments + padding,
                "positions": positions + padding,
            }
        )
    assert listed(source.pack(size), **RUN) == expected
    if size == 5:
        check_resume(source.pack(size), expected)


AFTER_PACK = {
    "batch": lambda rows: rows.batch(3),
    "unbatch": lambda rows: rows.batch(3).unbatch(),
    "window": lambda rows: rows.window(3, 2, drop_remainder=True),
    "filter": lambda rows: rows.filter(lambda row: row["tokens"][0] % 2 == 0),
    "take_while": lambda rows: rows.take_while(lambda row: row["segment_ids"][-1] > 0),
    "repeat": lambda rows: rows.skip(1).repeat(2).shard(2, 1),
    "concatenate": lambda rows: rows.take(3).concatenate(rows),
    "zip": lambda rows: Dataset.zip(rows, rows.skip(2)),
    "flat_map": lambda rows: rows.flat_map(lambda row: Dataset.from_tensors(row).repeat(2)),
    "ignore_errors": lambda rows: rows.ignore_errors(),
}


@pytest.mark.parametrize("name", AFTER_PACK)
def test_packed_rows_pass_through_other_stages_as_generated_ones_do(name):
    packed = SEQUENCES.pack(5)
    generated = Dataset.from_generator(packed.as_numpy_iterator)
    # The shuffle's buffer mixes rows of several blocks, and a saved state has to hold them.
    found, expected = (AFTER_PACK[name](rows).shuffle(3) for rows in (packed, generated))
    assert listed(found, **RUN) == listed(expected, **RUN) != []
    check_resume(found, listed(expected, **RUN))


@pytest.mark.parametrize("step", [(), (2,)])
@pytest.mark.parametrize("order", ["stored", "shuffled", "repeated", "filtered"])
def test_sequences_give_the_same_from_a_ragged_a_source_a_file_and_python(order, step, tmp_path):
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 99, (length, *step), np.int32) for length in rng.choice([0, 0, 1, 3, 9], 40)]
    spec = jf.Spec((None, *step), "int32")

    class Stored(jf.Source):
        def __len__(self):
            return len(rows)

        def read(self, indices):
            return jf.Ragged.from_list([rows[i] for i in indices])

    Stored.spec = spec
    ragged = jf.Dataset.from_tensor_slices(jf.Ragged.from_list(rows))
    arrange = {
        "stored": lambda data: data,
        "shuffled": lambda data: data.shuffle(seed=1),
        "repeated": lambda data: data.repeat(2),
        "filtered": lambda data: data.enumerate().filter(lambda i, _: i % 3 > 0).host_map(lambda _, x: x),
    }[order]
    numbers = arrange(jf.Dataset.range(len(rows))).as_numpy_iterator()
    expected = [rows[number] for number in numbers]
    kinds = jf.Dataset.from_source(Stored()), jf.Dataset.from_source(rows, element_spec=spec)
    for data in map(arrange, (ragged, ragged.cache(tmp_path / "rows"), *kinds)):
        packed = data.pack(7).to_arrays()
        np.testing.assert_array_equal(packed["tokens"][packed["segment_ids"] > 0], np.concatenate(expected))
        batches = data.padded_batch(6).as_numpy_iterator()
        padded = [
            row[:n].tolist() for batch in batches for row, n in zip(batch.data, batch.length, strict=True)
        ]
        assert padded == [row.tolist() for row in expected]


@pytest.mark.parametrize(
    "rows",
    [
        [[], [1, 2], [3]],
        [[1], [2.5]],
        [[1], [-2]],
        [[1, True]],
        [[True], [1]],
        [[True]],
        [[2**63]],
        [[[1, 2]]],
    ],
)
def test_lists_become_what_numpy_makes_of_them(rows):
    expected = np.concatenate([np.asarray(row) for row in rows if row])
    ragged = jf.Ragged.from_list(rows)
    assert (ragged.values.dtype, ragged.values.tolist()) == (expected.dtype, expected.tolist())
    assert ragged.lengths.tolist() == list(map(len, rows))


@pytest.mark.parametrize("dtype", ["int16", ">i4", "bool", "float8_e5m2", "datetime64[s]", "strided"])
def test_sequences_of_several_sources_are_packed_padded_and_batched(dtype):
    values, offsets = np.arange(1, 61) % 8, np.cumsum([0, 3, 0, 9, 1, 7])
    halves = [values[:20], values[20:40]]
    halves = [each.repeat(2)[::2] if dtype == "strided" else each.astype(dtype) for each in halves]
    first, second = (Dataset.from_tensor_slices(jf.Ragged(each, offsets)) for each in halves)
    order = [7, 0, 5, 1, 9, 2, 3, 8, 6, 4]
    data = first.concatenate(second)[order]
    rows = [row for each in halves for row in np.split(each, offsets[1:-1])]
    expected = [rows[number].tolist() for number in order]

    assert listed(data) == listed(data.host_map(lambda batch: batch, batch_size=4)) == expected
    packed = list(data.pack(6).as_numpy_iterator())
    steps = np.concatenate([row["tokens"] for row in packed])
    assert steps[:40].tolist() == [step for row in expected for step in row]
    assert steps[40:].tobytes() == bytes(2 * steps.itemsize)
    batches = data.padded_batch(4, padding_values=halves[0][0]).as_numpy_iterator()
    found = [row[:n].tolist() for batch in batches for row, n in zip(batch.data, batch.length, strict=True)]
    assert found == expected


def lists_of_lists(rows, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(json.dumps({"turns": row}) for row in rows))
    return jf.io.read_jsonl(path)


def nested(value):
    return [nested(each) for each in value] if isinstance(value, np.ndarray) else value


UNEVEN = [
    [[[4, 5]], [[1], [2, 3]], [], [[6], [7]]],
    [[["a"], ["b", "c"]], [["d"]]],
    [[[[1], [2, 3]], [[3], [4, 5]]]],
]


@pytest.mark.parametrize("rows", UNEVEN)
def test_uneven_lists_of_lists_are_cached_in_memory(rows, tmp_path):
    data = lists_of_lists(rows, tmp_path)
    cached = data.cache()
    assert cached.element_spec == data.element_spec
    for element in cached.as_numpy_iterator():
        for inner in element["turns"]:
            inner.fill(0)
    assert [nested(element["turns"]) for element in cached.as_numpy_iterator()] == rows


@pytest.mark.parametrize("rows", UNEVEN)
def test_uneven_lists_of_lists_are_refused_where_arrays_are_needed(rows, tmp_path):
    data = lists_of_lists(rows, tmp_path)
    for attempt in (
        lambda: data.cache(tmp_path / "cache"),
        lambda: data.save(tmp_path / "saved"),
        lambda: listed(data.pack(8)),
        lambda: listed(data.padded_batch(4)),
    ):
        with pytest.raises(jf.DataError, match=r"turns.* holds a list of lists"):
            attempt()


def test_steps_of_two_shapes_are_not_packed(tmp_path):
    with pytest.raises(jf.DataError, match=r"steps of one shape, but there are \(1,\) and \(2,\)"):
        listed(lists_of_lists([[[1], [2]], [[1, 2]]], tmp_path).pack(4))


@pytest.mark.parametrize("step", [(), (3,), (700,)], ids=["numbers", "short steps", "long steps"])
@pytest.mark.parametrize("shards", [1, 3])
def test_many_rows_are_joined_as_numpy_joins_them(shards, step):
    draw = np.random.default_rng(0)
    arrays = [draw.integers(0, 999, (50, *step), np.int32) for _ in range(shards)]
    owners, starts, lengths = draw.integers(0, [[shards], [40], [9]], (3, 600))
    rows = [
        arrays[owner][start:][:length] for owner, start, length in zip(owners, starts, lengths, strict=True)
    ]
    joined = Places(arrays, owners, starts, starts + lengths).joined()
    np.testing.assert_array_equal(joined, np.concatenate(rows), strict=True)
