"""Arrays in the other byte order mean the same numbers, wherever they come in."""

import json

import jax
import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import listed

ROWS = [[1, 2], [3, 4], [5, 6]]


def saved(array, folder):
    np.save(folder / "rows.npy", array)
    return folder / "rows.npy"


SOURCES = {
    "read_npy": lambda x, folder: jf.io.read_npy(saved(x, folder)),
    "mapped": lambda x, folder: Dataset.from_tensor_slices(np.load(saved(x, folder), mmap_mode="r")),
    "array": lambda x, _: Dataset.from_tensor_slices(x),
    "records": lambda x, _: Dataset.from_source(list(x)),
    "declared": lambda x, _: Dataset.from_source(list(x), jf.Spec((2,), x.dtype)),
    "generator": lambda x, _: Dataset.from_generator(lambda: iter(x)),
    "host_map": lambda x, _: Dataset.range(3).host_map(lambda row: x[row]),
    "ragged": lambda x, _: Dataset.from_tensor_slices(jf.Ragged(x.ravel(), [0, 2, 4, 6])),
}


@pytest.mark.parametrize("kind", ["f4", "i2"])
@pytest.mark.parametrize("source", SOURCES)
def test_the_values_survive(source, kind, tmp_path):
    data = SOURCES[source](np.array(ROWS, np.dtype(kind).newbyteorder()), tmp_path)
    assert data.element_spec.dtype == np.dtype(kind)
    assert listed(data) == listed(data.cache(tmp_path / "cache")) == listed(data.cache()) == ROWS
    assert listed(data.padded_batch(3).map(lambda x: jax.tree.leaves(x)[0][:, :2] + 0)) == [ROWS]
    buffered = data.ignore_errors().shuffle(2)
    first, second = buffered.as_numpy_iterator(), buffered.as_numpy_iterator()
    head = next(first)
    second.set_state(json.loads(json.dumps(first.get_state())))
    assert sorted(row.tolist() for row in [head, *second]) == ROWS
