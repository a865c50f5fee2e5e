import errno
import functools
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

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


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, np.dtype("f4").newbyteorder()])
def test_unusual_dtypes_come_back(dtype, tmp_path):
    save_arrays(tmp_path / "a", "thing", 1, None, {"x": np.array([[1, -0.5]], dtype), "y": np.arange(2)})
    arrays = load_arrays(tmp_path / "a", "thing", 1).arrays
    assert arrays["x"].dtype.name == np.dtype(dtype).name
    assert (arrays["x"].tolist(), arrays["y"].tolist()) == ([[1, -0.5]], [0, 1])


@pytest.mark.parametrize("depth", [201, 10**5])
def test_deep_json_is_refused_by_a_stated_limit(depth, tmp_path):
    text = "[" * depth + "]" * depth
    metadata = {"format": "jaxflow.thing", "version": "1", "info": text}
    safetensors.numpy.save_file({}, tmp_path / "a", metadata | {"crc32": f"{zlib.crc32(text.encode()):08x}"})
    with pytest.raises(jf.FormatError, match="more than 200 deep"):
        load_arrays(tmp_path / "a", "thing", 1)
    nested = functools.reduce(lambda inner, _: [inner], range(depth - 1), [])
    with pytest.raises(jf.DataError, match="more than 200 deep"):
        save_arrays(tmp_path / "a", "thing", 1, nested, {})
    iterator = jf.Dataset.range(3).iterate()
    with pytest.raises(jf.StateError, match="more than 200 deep"):
        iterator.set_state(iterator.get_state() | {"cursor": nested})


def test_a_writer_leaves_a_living_writers_file_alone(tmp_path):
    with atomic_write(tmp_path / "a") as slow:
        with atomic_write(tmp_path / "a") as quick:
            quick.write(b"quick")
        slow.write(b"slow")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow"]


@pytest.mark.parametrize(
    "url", ["memory://bucket/run", Path("memory://run"), "simplecache::memory://bucket/run"]
)
def test_a_url_never_becomes_a_local_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = jf.Dataset.range(2)

    def loop(**options):
        jf.loop(lambda state, batch, key: (state, {}), 0, data, verbose=0, **options)

    for use in [
        lambda: loop(checkpoint=Path(url)),
        lambda: loop(callbacks=[jf.callbacks.CSVLogger(url)]),
        lambda: data.cache(url),
        lambda: save_arrays(Path(url), "thing", 1, None, {}),
        lambda: jf.io.read_npy(Path(url)),
    ]:
        with pytest.raises(jf.ArgumentError, match="is a URL"):
            use()
    assert list(tmp_path.iterdir()) == []
