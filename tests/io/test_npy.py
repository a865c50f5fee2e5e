import numpy as np
import pytest

import jaxflow as jf


def test_npy_is_mapped_and_keeps_64_bits(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6).reshape(3, 2) + 2**40)
    data = jf.io.read_npy(tmp_path / "a.npy")
    assert " host " in data.explain()
    assert data.to_arrays()[2].tolist() == [2**40 + 4, 2**40 + 5]
    np.load(tmp_path / "a.npy", mmap_mode="r+")[0] = 7
    assert data.to_arrays()[0].tolist() == [7, 7]


def test_named_arrays_are_dicts(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=[1, 2], y=["a", "b"], other=[0])
    np.save(tmp_path / "b.npy", np.array([(1, "a"), (2, "b")], [("x", int), ("y", "U1")]))
    for name in ("a.npz", "b.npy"):
        rows = jf.io.read_npy(tmp_path / name, columns=["x", "y"]).as_numpy_iterator()
        assert list(rows) == [{"x": 1, "y": "a"}, {"x": 2, "y": "b"}]
    with pytest.raises(jf.DataError, match="columns="):
        jf.io.read_npy(tmp_path / "a.npz")


def test_pickles_and_cut_files_are_refused(tmp_path, file_of):
    np.save(tmp_path / "a.npy", np.array([{}]))
    np.savez(tmp_path / "b.npz", x=np.array([{}]))
    np.save(tmp_path / "c.npy", np.zeros(100))
    cut = [file_of((tmp_path / name).read_bytes()[:-30], f"cut-{name}") for name in ("b.npz", "c.npy")]
    for path in (tmp_path / "a.npy", tmp_path / "b.npz", *cut, file_of("")):
        with pytest.raises(jf.FormatError, match=path.name):
            jf.io.read_npy(path)
