"""`from_tensor_slices(lazy=True)`."""

import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import listed

X = np.arange(230, dtype=">i4").reshape(115, 2)


class Slices:
    """Answers nothing but slices, and notes them."""

    shape, dtype = X.shape, X.dtype

    def __init__(self, chunks=None):
        self.chunks, self.asked = chunks, []

    def __getitem__(self, part):
        self.asked.append((part.start, part.stop))
        return X[part]


def test_an_array_is_read_by_runs():
    array = Slices()
    dataset = Dataset.from_tensor_slices(array, lazy=True)
    assert (len(dataset), dataset.element_spec, array.asked) == (115, jf.Spec((2,), "int32"), [])
    assert dataset.at(np.array([9, 3, 4, 9, 2])).tolist() == X[[9, 3, 4, 9, 2]].tolist()
    assert array.asked == [(2, 5), (9, 10)]
    array.asked.clear()
    assert sorted(listed(dataset.block_shuffle(40, 10))) == X.tolist()
    assert sorted(array.asked) == [(start, min(start + 10, 115)) for start in range(0, 115, 10)]


@pytest.mark.parametrize("chunks", [(50, 1), ((50, 50, 15), (2,))])
@pytest.mark.parametrize("order", [lambda d: d, lambda d: d.block_shuffle(60)], ids=["in order", "shuffled"])
def test_each_chunk_is_read_once(chunks, order):
    array = Slices(chunks)
    assert sorted(listed(order(Dataset.from_tensor_slices(array, lazy=True)))) == X.tolist()
    assert sorted(array.asked) == [(0, 50), (50, 100), (100, 115)]


def test_an_array_that_a_map_drops_is_not_read():
    used, dropped = Slices((10, 2)), Slices((50, 2))
    rows = Dataset.from_tensor_slices(dropped, used, lazy=True).block_shuffle(60)
    expected = [second for _, second in listed(rows)]
    dropped.asked.clear()
    assert listed(rows.map(lambda _, second: second)) == expected
    assert not dropped.asked


def test_numpy_stays_on_the_host_with_its_64_bits():
    dataset = Dataset.from_tensor_slices(np.array([2**40, 1]), [0.5, 1.5], lazy=True)
    assert listed(dataset) == [(2**40, 0.5), (1, 1.5)]


def test_hdf5(tmp_path):
    h5py = pytest.importorskip("h5py")
    names, runs = [f"é{n}" for n in range(115)], [list(range(n % 4)) for n in range(115)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(10, 2), compression="gzip")
        file["name"], file["scalar"] = names, 1
        file["pair"] = np.array([(n, b"ab") for n in range(115)], [("n", "u1"), ("tag", "S2")])
        file.create_dataset(
            "run", data=np.array(list(map(np.int16, runs)), object), dtype=h5py.vlen_dtype("i2")
        )
    with h5py.File(tmp_path / "a.h5") as file:
        dataset = Dataset.from_tensor_slices(
            {name: file[name] for name in ("x", "name", "pair", "run")}, lazy=True
        )
        expected = [
            {"x": X[n].tolist(), "name": names[n], "pair": {"n": n, "tag": b"ab"}, "run": runs[n]}
            for n in range(115)
        ]
        assert listed(dataset) == expected
        assert sorted(listed(dataset.block_shuffle(30)), key=lambda row: row["x"]) == expected
        for bad, message in [(file["scalar"], "is a scalar"), (file, "dict")]:
            with pytest.raises(jf.DataError, match=message):
                Dataset.from_tensor_slices(bad, lazy=True)
    with pytest.raises(jf.RecordError, match="row 0"):
        listed(dataset)


def test_zarr_and_a_cache_of_it(tmp_path):
    zarr = pytest.importorskip("zarr")
    array = zarr.open_array(tmp_path / "a.zarr", mode="w", shape=X.shape, chunks=(50, 2), dtype="int32")
    for values in X, -X:
        array[:] = values
        dataset = Dataset.from_tensor_slices(array, lazy=True)
        assert sorted(listed(dataset.block_shuffle(60))) == sorted(values.tolist())
        assert listed(dataset.cache(tmp_path / "cache")) == values.tolist()
