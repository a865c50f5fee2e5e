import gzip
import struct
import tracemalloc

import numpy as np
import pytest

import jaxflow as jf


def write_set(folder, name="{part}-{role}-idx{rank}-ubyte", test="t10k", sizes=(4, 4)):
    images = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
    for part in ("train", test):
        jf.io.write_idx(folder / name.format(part=part, role="images", rank=3), images[: sizes[0]])
        jf.io.write_idx(
            folder / name.format(part=part, role="labels", rank=1), np.arange(sizes[1], dtype="u1")
        )
    return images


@pytest.mark.parametrize("code, dtype", {8: "u1", 9: "i1", 11: "i2", 12: "i4", 13: "f4", 14: "f8"}.items())
def test_every_type_is_big_endian(tmp_path, code, dtype):
    array = np.array([[1, 2, 3], [4, 5, 100]], dtype)
    content = bytes([0, 0, code, 2]) + struct.pack(">II", 2, 3) + array.astype(f">{dtype}").tobytes()
    jf.io.write_idx(tmp_path / "plain", array)
    assert (tmp_path / "plain").read_bytes() == content
    (tmp_path / "zipped").write_bytes(gzip.compress(content))
    for name in ("plain", "zipped"):
        np.testing.assert_array_equal(jf.io.read_idx(tmp_path / name), array, strict=True)


def test_wide_integers_are_written_only_if_they_fit(tmp_path):
    jf.io.write_idx(tmp_path / "a.gz", [1, -2])
    assert jf.io.read_idx(tmp_path / "a.gz").tolist() == [1, -2]
    with pytest.raises(jf.DataError, match="int64"):
        jf.io.write_idx(tmp_path / "b", [2**32])


@pytest.mark.parametrize(
    "name, shape, total",
    [
        ("t10k-images-idx3-ubyte.gz", (1000, 28, 28), 24443134),
        ("t10k-labels-idx1-ubyte.gz", (1000,), 4327),
        ("plain/t10k-images.idx3-ubyte", (20, 28, 28), 476511),
        ("plain/t10k-labels.idx1-ubyte", (20,), 86),
        ("fashion/t10k-labels-idx1-ubyte.gz", (10000,), 45000),
    ],
)
def test_samples(samples, name, shape, total):
    array = jf.io.read_idx(samples / "idx" / name)
    assert (array.shape, array.dtype, array.sum()) == (shape, np.uint8, total)
    if array.ndim == 3:
        assert (array[0, 7].sum(), array[0, :, 7].sum()) == (675, 553)


@pytest.mark.parametrize(
    "name, test",
    [
        ("{part}-{role}-idx{rank}-ubyte.gz", "t10k"),
        ("{part}-{role}.idx{rank}-ubyte", "t10k"),
        ("k_{part}_{role}", "TEST"),
    ],
)
def test_file_name_spellings(tmp_path, name, test):
    images = write_set(tmp_path, name, test)
    for part in jf.io.read_mnist(tmp_path):
        np.testing.assert_array_equal(part.to_arrays()[0], images)
        assert part.element_spec[1] == jf.Spec((), "int32")


def test_emnist_is_picked_by_prefix_and_turned_upright(tmp_path):
    images = write_set(tmp_path, "emnist-letters-{part}-{role}-idx{rank}-ubyte", "test")
    write_set(tmp_path)
    with pytest.raises(jf.ArgumentError, match="emnist-letters"):
        jf.io.read_mnist(tmp_path)
    train, _ = jf.io.read_mnist(tmp_path, prefix="emnist-letters")
    np.testing.assert_array_equal(train.to_arrays()[0], images.swapaxes(1, 2))


def test_mismatched_and_missing_files_are_named(tmp_path):
    write_set(tmp_path, sizes=(4, 3))
    with pytest.raises(jf.FormatError, match="train-labels"):
        jf.io.read_mnist(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").unlink()
    with pytest.raises(jf.MissingFileError, match="train-images"):
        jf.io.read_mnist(tmp_path)


def test_a_header_that_claims_terabytes_allocates_nothing(tmp_path):
    (tmp_path / "huge").write_bytes(b"\0\0\x0e\x02" + struct.pack(">II", 2**24, 2**24) + b"abc")
    read = jf.io.read_idx
    tracemalloc.start()
    with pytest.raises(jf.FormatError, match="huge"):
        read(tmp_path / "huge")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


def test_fuzzed_files_raise_only_jaxflow_errors(tmp_path, mutations):
    plain = b"\0\0\x0b\x03" + struct.pack(">III", 2, 2, 3) + bytes(24)
    for content in [*mutations(plain, 400), *mutations(gzip.compress(plain, mtime=0), 200)]:
        (tmp_path / "file").write_bytes(content)
        try:
            assert jf.io.read_idx(tmp_path / "file").nbytes < 200
        except jf.FormatError as error:
            assert "file" in str(error)


@pytest.mark.parametrize(("side", "message"), [(2**31, "at most 64 GiB"), (2**10, "but the file has")])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_absurd_size_is_refused_from_the_header(file_of, side, message, pack):
    with pytest.raises(jf.FormatError, match=message):
        jf.io.read_idx(file_of(pack(b"\0\0\x08\x03" + side.to_bytes(4) * 3 + bytes(1000))))
