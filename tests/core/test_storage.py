import errno

import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from jaxflow.core.extras import import_extra
from jaxflow.core.files import atomic_write
from jaxflow.core.storage import load_arrays, save_arrays


def test_arrays_come_back_whatever_their_layout(tmp_path):
    arrays = {"t": np.arange(6).reshape(2, 3).T, "b": jnp.arange(3, dtype=jnp.bfloat16), "s": np.float32(2)}
    save_arrays(tmp_path / "a", "thing", 1, {"n": 1}, arrays)
    stored = load_arrays(tmp_path / "a", "thing", 1)
    assert stored.info == {"n": 1}
    for name, array in arrays.items():
        np.testing.assert_array_equal(stored.arrays[name], array, strict=True)


def test_damage_other_kinds_and_newer_versions_are_told_apart(tmp_path):
    path = tmp_path / "a"
    save_arrays(path, "thing", 2, None, {"x": np.ones(4)})
    with pytest.raises(jf.FormatError, match="Upgrade"):
        load_arrays(path, "thing", 1)
    with pytest.raises(jf.FormatError, match="not a jaxflow other"):
        load_arrays(path, "other", 2)
    whole = path.read_bytes()
    for damaged in (whole[:-1], whole[:-1] + b"\0", b""):
        path.write_bytes(damaged)
        with pytest.raises(jf.FormatError, match="damaged"):
            load_arrays(path, "thing", 2)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(jf.FileError, match="No space"), atomic_write(tmp_path / "a") as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_missing_dependency_names_its_extra():
    with pytest.raises(jf.MissingExtraError, match=r"\.\[tables\]"):
        import_extra("no_such_module", "tables")
