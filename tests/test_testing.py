"""`check_dataset` passes what is right, and says what is wrong with the rest."""

import itertools
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset, Spec
from jaxflow.testing import check_dataset

VALUES = np.arange(12, dtype="int32") * 10


class Right(jf.Source):
    spec = Spec((), "int32")

    def __init__(self, values=VALUES):
        self.values = values

    def __len__(self):
        return len(self.values)

    def read(self, indices):
        return self.values[indices]


class Sorts(Right):
    def read(self, indices):
        return self.values[np.sort(indices)]


class DropsRepeats(Right):
    def read(self, indices):
        return self.values[list(dict.fromkeys(indices.tolist()))]


class LeavesRepeatsBlank(Right):
    def read(self, indices):
        batch = np.zeros(len(indices), "int32")
        for index, at in {index: at for at, index in enumerate(indices.tolist())}.items():
            batch[at] = self.values[index] + 1
        return batch


class IgnoresIndices(Right):
    def read(self, indices):
        return self.values[: len(indices)]


class TakesThemForARun(Right):
    def read(self, indices):
        return self.values.take(indices[0] + np.arange(len(indices)), mode="wrap")


class TooLong(Right):
    def __len__(self):
        return len(self.values) + 1


class ReusesABuffer(Right):
    def __init__(self, values=VALUES):
        self.values, self.buffer = values, np.zeros_like(values, shape=2 * len(values))

    def read(self, indices):
        return self.values.take(indices, out=self.buffer[: len(indices)])


class KeepsACursor(Right):
    at = 0

    def read(self, indices):
        self.at += len(indices)
        return self.values.take(np.arange(self.at - len(indices), self.at), mode="wrap")


class CountsItsCalls(Right):
    calls = 0

    def read(self, indices):
        self.calls += 1
        return self.values[indices] + self.calls


class WrongDtype(Right):
    spec = Spec((), "float32")


class WrongShape(Right):
    spec = Spec((1,), "int32")


class NoSpec(Right):
    spec = None


WRONG = {
    Sorts: r"Indexing in scattered order differs .* at element \d+: element is 0, not \d+",
    DropsRepeats: "Indexing with repeats raised.* 3 rows for 7 indices",
    LeavesRepeatsBlank: "Indexing with repeats differs",
    IgnoresIndices: r"chunk_bytes=1\) differs .* at element \d: element is 0, not \d0",
    TakesThemForARun: "Indexing in scattered order differs",
    TooLong: "raised.* IndexError",
    ReusesABuffer: "differs from the first",
    KeepsACursor: "differs from the first",
    CountsItsCalls: r"A second as_numpy_iterator\(\) differs .* at element 0",
    WrongDtype: "its dtype is int32",
    WrongShape: r"a row has shape \(\)",
    NoSpec: r"from_source\(\) raised.*NoSpec.spec must be",
}


@pytest.mark.parametrize("kind", WRONG)
@pytest.mark.parametrize("size", [12, 20_000])
def test_a_wrong_source_fails(kind, size):
    with pytest.raises(AssertionError, match=WRONG[kind]):
        check_dataset(kind(np.arange(size, dtype="int32") * 10))


@pytest.mark.parametrize("kind", [Sorts, IgnoresIndices, TakesThemForARun, ReusesABuffer, KeepsACursor])
def test_a_wrong_source_fails_behind_other_stages(kind):
    with pytest.raises(AssertionError, match="differs"):
        check_dataset(Dataset.from_source(kind()).shuffle().batch(4))


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        ([*VALUES, 120], "at element 12: it has ended"),
        (VALUES[:-1], "at element 11: it should have ended"),
        (VALUES[::-1], "at element 0: element is 0, not 110"),
        (VALUES + 0.5, "is 0, not 0.5"),
        (VALUES[:, None], r"has shape \(\), not \(1,\)"),
        (list("abcdefghijkl"), "is 0, not 'a'"),
    ],
)
def test_other_elements_than_expected_fail(expected, message):
    with pytest.raises(AssertionError, match=f"differs from `expected` .*{message}"):
        check_dataset(Right(), expected)


def test_a_difference_is_named_by_field_and_index():
    dataset = Dataset.from_generator(lambda: [{"x": np.eye(2, dtype="float32")}])
    with pytest.raises(AssertionError, match=r"element\['x'\]\[1, 0\] is 0.0, not 0.001"):
        check_dataset(dataset, [{"x": [[1, 0], [0.001, 1]]}])
    with pytest.raises(AssertionError, match="structure"):
        check_dataset(dataset, [{"y": np.eye(2)}])


def test_floats_agree_to_rounding_and_nan_equals_nan():
    values = np.array([np.nan, np.inf, 0.1, 0, 1e9])
    check_dataset(Dataset.from_source(values.astype("float32")), values * (1 + 1e-7) + 1e-8)
    with pytest.raises(AssertionError, match="is nan, not 0"):
        check_dataset(Dataset.from_source(values), np.nan_to_num(values))
    with pytest.raises(AssertionError, match="is 1e-20, not 2e-20"):
        check_dataset(Dataset.from_source(np.array([1e-20])), [2e-20])


def test_a_guessed_spec_that_is_untrue_fails():
    with pytest.raises(AssertionError, match=r"element_spec is Spec\(\(1,\), .* element 1 has Spec\(\(2,\)"):
        check_dataset(Dataset.from_source([np.ones(1), np.ones(2)]))


def test_a_generator_that_cannot_be_read_again_fails():
    numbers = iter(range(5))
    with pytest.raises(AssertionError, match="A second"):
        check_dataset(Dataset.from_generator(lambda: (n for n in numbers), Spec((), "int32")))


@pytest.mark.parametrize(("size", "stop"), [(12, 7), (12, 12), (500, 500)])
def test_a_resume_that_repeats_an_element_fails(monkeypatch, size, stop):
    dataset = Dataset.from_source(Right(np.arange(size, dtype="int32")))
    early, late = (dataset.as_numpy_iterator() for _ in range(2))
    list(itertools.islice(early, stop - 1)), list(itertools.islice(late, stop))
    wrong, right, set_state = early.get_state(), late.get_state(), type(early).set_state
    monkeypatch.setattr(type(early), "set_state", lambda self, s: set_state(self, wrong if s == right else s))
    with pytest.raises(AssertionError, match=f"Resuming after {stop} elements differs"):
        check_dataset(dataset)


def test_a_wrong_cardinality_fails(monkeypatch):
    monkeypatch.setattr(Dataset, "cardinality", lambda self: 13)
    with pytest.raises(AssertionError, match=r"cardinality\(\) is 13, but .* gave 12 elements"):
        check_dataset(Right())


@pytest.mark.parametrize("method", ["next", "reduce", "scan"])
def test_a_compiled_reader_that_differs_fails(monkeypatch, method):
    right = getattr(Dataset, method)
    monkeypatch.setattr(Dataset, method, lambda self, *a, **k: right(self.map(lambda x: -x), *a, **k))
    with pytest.raises(AssertionError, match=rf"{method}\(\) under jit differs .* element is -1, not 1"):
        check_dataset(Dataset.range(3))


def test_a_loop_that_is_fed_other_elements_fails(monkeypatch):
    loop = jf.loop
    monkeypatch.setattr(jf, "loop", lambda step, state, data, **k: loop(step, state, data.skip(1), **k))
    with pytest.raises(AssertionError, match=r"jf.loop differs .* at element 0"):
        check_dataset(Right())


RIGHT = {
    "source": (Right, VALUES),
    "long": (lambda: Right(np.arange(20_000, dtype="int32")), range(20_000)),
    "empty": (lambda: Right(VALUES[:0]), []),
    "endless": (lambda: Dataset.from_source(Right()).repeat(), itertools.cycle(VALUES)),
    "endless stream": (lambda: Dataset.from_generator(itertools.count), [0, 1, 2]),
    "text": (lambda: Dataset.from_tensor_slices({"w": ["a", "", "é"]}), [{"w": w} for w in ("a", "", "é")]),
    "ragged": (lambda: Dataset.from_source(jf.Ragged.from_list([[1], [], [2, 3]])), [[1], [], [2, 3]]),
    "wide ids": (lambda: Dataset.from_source(np.array([2**40, 1])), [2**40, 1]),
    "dates": (lambda: Dataset.from_source(np.array(["2024-01-02", "NaT"], "M8[D]")), None),
    "padded": (lambda: Dataset.from_source(jf.Ragged.from_list([[1], [2] * 9, [3]])).padded_batch(1), None),
    "keys": (lambda: Dataset.range(3).map(jax.random.key), None),
    "random on the device": (
        lambda: Dataset.range(5).random_map(lambda key, x: (x, jax.random.uniform(key))).batch(2),
        None,
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_dataset_passes(name):
    make, expected = RIGHT[name]
    check_dataset(make(), expected)


@pytest.mark.slow
def test_no_test_framework_is_imported():
    code = "import sys, jaxflow; jaxflow.testing.check_dataset; assert 'pytest' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
