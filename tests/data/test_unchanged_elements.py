"""Elements arrive as they were given, or there is an error or a warning that says why not."""

import collections
import itertools
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import counted, listed, stream


def grow(x):
    x += 1
    return x


def ragged():
    return Dataset.from_tensor_slices(jf.Ragged.from_list([[1], [1, 1]]))


GROWING = {
    "host_map": lambda: ragged().host_map(grow),
    "cached": lambda: ragged().cache().host_map(grow),
    "buffered": lambda: stream(ragged()).host_map(grow),
    "flat_map": lambda: ragged().flat_map(lambda x: Dataset.from_source([grow(x)])),
    "eager": lambda: ragged().with_options(jf.Options(eager=True)).map(grow),
}


@pytest.mark.parametrize("name", GROWING)
def test_a_function_that_writes_to_its_argument_leaves_the_source_alone(name):
    dataset = GROWING[name]()
    assert listed(dataset) == listed(dataset) == [[2], [2, 2]]


def test_writing_reaches_neither_the_source_nor_another_element():
    dataset = ragged()
    for element in dataset.as_numpy_iterator():
        grow(element)
    list(dataset.bucket_by_sequence_length(lambda x: len(grow(x)), [2], 1))
    assert listed(Dataset.zip(dataset.host_map(grow), dataset)) == [([2], [1]), ([2, 2], [1, 1])]
    assert listed(Dataset.from_tensors(np.ones(1)).repeat(2).host_map(grow)) == [[2], [2]]


def test_a_variable_that_changes_before_a_new_shape_is_named():
    first, last = [counted(5).batch(2).map(lambda x: x * k) for k in (1, 10)]  # noqa: B023
    assert listed(last) == [[0, 10], [20, 30], [40]]
    with pytest.raises(jf.TraceError, match="`k`"):
        listed(first)


@pytest.mark.parametrize("source", [counted(5), stream(Dataset.range(5))], ids=["host", "device"])
@pytest.mark.parametrize("stage", ["map", "filter"])
def test_changed_attributes_and_arrays_are_named_too(source, stage):
    settings, table = types.SimpleNamespace(least=0), np.zeros(1, np.int32)
    by_attribute = getattr(source.batch(2), stage)(lambda x: x[0] >= settings.least)
    by_array = getattr(source.batch(2), stage)(lambda x: (x >= table).all())
    settings.least = table[0] = 9
    for dataset, name in [(by_attribute, "settings.least"), (by_array, "table")]:
        with pytest.raises(jf.TraceError, match=name):
            listed(dataset)


def test_a_change_that_does_not_reach_the_result_does_no_harm(capsys):
    note = "first"
    dataset = counted(3).batch(2).map(lambda x: print(note) or x + 1)
    note = "second"
    assert listed(dataset) == [[1, 2], [3]] and "second" in capsys.readouterr().out


@pytest.mark.parametrize("bad", [0, 1, 999])
def test_an_iterator_that_outlives_an_error_loses_one_record(bad):
    lines = ["x" if row == bad else str(row) for row in range(1000)]
    iterator = Dataset.from_generator(lambda: map(int, lines)).ignore_errors().as_numpy_iterator()
    assert list(iterator) == [row for row in range(1000) if row != bad] and iterator.skipped == 1


class Delegating:
    def __init__(self, iterator):
        self.iterator = iterator

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.iterator)


@pytest.mark.parametrize(
    "make",
    [
        lambda lines: (int(line) for line in lines),
        lambda lines: map(abs, (int(line) for line in lines)),
        lambda lines: itertools.chain((int(line) for line in lines), [4]),
        lambda lines: itertools.islice(map(int, lines), 3),
        lambda lines: Delegating(int(line) for line in lines),
        lambda lines: [int(line) for line in lines],
    ],
)
def test_an_iterator_that_dies_of_an_error_is_never_cut_short_in_silence(make):
    dataset = Dataset.from_generator(lambda: make(["1", "x", "3"]))
    for skipping in (
        (dataset, Dataset.range(1).flat_map(lambda _: dataset)) if make(["1"]) != [1] else [dataset]
    ):
        with pytest.raises(jf.RecordError, match="cannot go on"):
            listed(skipping.ignore_errors())


def test_an_iterator_that_only_fails_is_given_up():
    failing = Dataset.from_generator(lambda: map(int, itertools.repeat("x")), jf.Spec((), int))
    with pytest.raises(jf.RecordError, match="9999 before it"):
        listed(failing.ignore_errors())


def test_pandas_is_read_by_position_and_keeps_its_ids():
    assert listed(Dataset.from_source(pd.Series([10, 20, 30], index=[2, 0, 1]))) == [10, 20, 30]
    frame = pd.DataFrame({"id": [20240101, 20240103], "x": [0.5, 1.5]}, index=[1, 0])
    for refused in (frame, (frame, [0, 1]), frame.assign(name=["a", "b"])):
        with pytest.raises(jf.DataError, match=r"dict\(frame\)"):
            Dataset.from_tensor_slices(refused)
    with pytest.raises(jf.UsageError, match=r"dict\(frame\)"):
        Dataset.from_source(frame)
    assert listed(Dataset.from_tensor_slices(dict(frame))) == frame.to_dict("records")
    assert listed(Dataset.from_tensor_slices(frame.assign(id=[1, 2]))) == [[1, 0.5], [2, 1.5]]


def test_other_ways_of_rounding_an_id_are_refused():
    for values in ([[20240101, 0.5]], pd.Series([20240101, None], dtype="Int64")):
        with pytest.raises(jf.DataError, match="20240101"):
            Dataset.from_tensor_slices(values)
    with pytest.raises(jf.RecordError, match="20240101"):
        listed(Dataset.from_source([np.float32(0.5), 20240101]))
    with pytest.raises(jf.DataError, match="masked"):
        Dataset.from_tensor_slices(np.ma.masked_equal([1, -99], -99))


@pytest.mark.parametrize("later", [[5, 7], ["a"], [[1, 2]], [True]])
@pytest.mark.parametrize(
    "read",
    [
        Dataset.from_source,
        lambda records: Dataset.from_generator(lambda: records),
        lambda records: Dataset.range(3).host_map(lambda row: records[row]),
    ],
)
def test_an_empty_list_takes_its_dtype_from_later_records(read, later):
    records = [{"ids": []}, {"ids": []}, {"ids": later}]
    dataset = read(records)
    assert dataset.element_spec["ids"] == jf.Spec((None, *np.shape(later)[1:]), np.asarray(later).dtype)
    assert repr(listed(dataset)) == repr(records)


def test_integers_after_very_many_empty_lists_do_not_become_floats():
    with pytest.raises(jf.RecordError, match="element_spec"):
        listed(Dataset.from_source([[]] * 200 + [[5]]))


def test_transform_gets_records_that_are_no_elements_yet():
    images = [Image.new("L", (2, 2), 9), Image.new("RGB", (2, 2), (1, 2, 3))]
    for records, transform, expected in [
        ([{"a": None, "b": 1}, {"a": 5, "b": 2}], lambda r: r["a"] or 0, [0, 5]),
        ([{"a": 5, "b": 1}, {"a": None, "b": 2}], lambda r: r["a"] or 0, [5, 0]),
        ([[[1], [2, 3]]], lambda r: list(map(len, r)), [[1, 2]]),
        ([[{"a": 1}]], lambda r: r[0], [{"a": 1}]),
        ([["a", 1]], tuple, [("a", 1)]),
        (images, lambda image: image.convert("RGB").getpixel((0, 0)), [(9, 9, 9), (1, 2, 3)]),
    ]:
        with pytest.raises(jf.RecordError, match="transform="):
            listed(Dataset.from_source(records))
        assert listed(Dataset.from_source(records, transform=transform)) == expected
    assert listed(Dataset.from_source(np.arange(2), transform=lambda x: -x)) == [0, -1]


def test_a_field_that_is_always_none_passes():
    records = [{"x": row, "mask": None} for row in range(20)]
    for dataset in (Dataset.from_source(records), Dataset.range(20).host_map(lambda row: records[row])):
        assert list(dataset.as_numpy_iterator()) == records
        assert next(iter(dataset.batch(2)))["mask"] is None


def test_mappings_and_bytes_in_lists_are_read_as_they_are():
    records = [collections.UserDict(ids=[1, 2], raw=[b"a\0"])]
    assert listed(Dataset.from_source(records)) == [{"ids": [1, 2], "raw": [b"a\0"]}]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda v: v[:4], (None,)),
        (lambda v: v[1000:], (None,)),
        (lambda v: jnp.pad(v, (0, max(1000 - len(v), 0))), (None,)),
        (lambda v: jnp.pad(v, (0, 4))[:4], (4,)),
    ],
)
def test_a_size_that_only_seems_fixed_is_none(function, shape):
    dataset = Dataset.from_source([np.arange(5), np.arange(3)], jf.Spec((None,), "int32"))
    assert dataset.map(function).element_spec.shape == shape


def test_a_slice_of_a_batch_that_may_be_short_has_no_fixed_size():
    assert counted(10).batch(8).map(lambda b: b[:4]).element_spec.shape == (None,)


@pytest.mark.parametrize("generator", [np.random, random, np.random.default_rng(0), np.random.RandomState(0)])
def test_drawing_from_a_global_generator_warns(generator):
    with pytest.warns(UserWarning, match="random_map") as caught:
        Dataset.range(3).map(lambda x: x + generator.random())
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="random_map"):
        Dataset.range(3).filter(lambda x: x > generator.random())
    Dataset.range(3).map(lambda x: x + np.random.default_rng(0).random())


@pytest.mark.parametrize("reader", ["iterate", "as_numpy_iterator"])
@pytest.mark.parametrize("peeks", [0, 1])
def test_next_inside_scan_warns_and_the_iterator_stays_usable(reader, peeks):
    iterator = getattr(Dataset.range(100), reader)()
    for _ in range(peeks):
        next(iterator)
    with pytest.warns(UserWarning, match=r"ds\.scan"):
        jax.lax.scan(lambda carry, _: (carry, next(iterator)), 0, length=3)
    assert [int(x) for x in iterator] == list(range(peeks + 1, 100))
