import gzip
import io
import json

import numpy as np
import pytest

import jaxflow as jf
from jaxflow.cli import main
from tests.io.test_webdataset import SAMPLES, archive, members_of

NUMBERS = np.random.default_rng(0).integers(2**60, size=(40_000, 8))


@pytest.fixture
def inspect(capsys):
    def command(*arguments, status=0):
        found = main(["inspect", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return command


def test_shards(inspect, tmp_path):
    zstandard = pytest.importorskip("zstandard")
    for number in range(2):
        line = b'{"meta": {"id": %d}, "grid": [[1], [2, 3]]}\n' % number
        (tmp_path / f"{number}.jsonl.zst").write_bytes(zstandard.compress(line))
    for path in (tmp_path, tmp_path / "*.zst"):
        assert all(
            text in inspect(path) for text in ("(jsonl), 2 files", "length: 2", "meta=(id=1)", "[2 3]")
        )
    for name, content, texts in [
        ("shard", archive(members_of(SAMPLES)), ["(webdataset)", "length: 9", "cls=b'1'"]),
        ("c4.json.gz", gzip.compress(b'{"a": 1}'), ["(jsonl)", "a=1"]),
        ("book.txt.zst", zstandard.compress(b"Well, then.\nNo.\n"), ["(text)", "'Well, then.'"]),
        ("table.txt.zst", zstandard.compress(b"a,b\n1,2\n"), ["(csv)", "a=1, b=2"]),
    ]:
        (tmp_path / name).write_bytes(content)
        assert all(text in inspect(tmp_path / name) for text in texts), name


def test_array_stores_and_saved_datasets(inspect, tmp_path):
    h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"train/x": np.arange(6).reshape(3, 2), "names": ["a", "b"], "scalar": 1})
    store = zarr.open_group(tmp_path / "a.zarr")
    for part in ("train", "test"):
        store[f"{part}/x"] = np.arange(6).reshape(3, 2)
    for name in ("a.h5", "a.zarr"):
        assert all(text in inspect(tmp_path / name) for text in ("'train/x': int64 of shape (3, 2)", "[4 5]"))
    (tmp_path / "b.h5").write_bytes((tmp_path / "a.h5").read_bytes()[:500])
    assert "b.h5 is damaged" in inspect(tmp_path / "b.h5", status=1)
    jf.Dataset.from_tensor_slices({"x": np.arange(5)}).save(tmp_path / "saved")
    assert "(saved)\nlength: 5" in inspect(tmp_path / "saved")


@pytest.mark.slow
def test_little_of_a_large_object_is_fetched(inspect, bucket):
    h5py, pa, pq = map(pytest.importorskip, ("h5py", "pyarrow", "pyarrow.parquet"))
    lines = "".join(f'{{"x": {row}}}\n' for row in NUMBERS.tolist()).encode()
    with h5py.File(hdf5 := io.BytesIO(), "w") as file:
        file["x"] = NUMBERS
    pq.write_table(pa.table({"x": list(NUMBERS)}), parquet := io.BytesIO(), row_group_size=1000)
    for name, content in {
        "a.jsonl.gz": gzip.compress(lines, 1),
        "a.txt": lines.replace(b",", b"").replace(b'{"', b""),
        "a.tar": archive((f"{row[0]}.bin", bytes(9000)) for row in NUMBERS[:400]),
        "a.h5": hdf5.getvalue(),
        "a.parquet": parquet.getvalue(),
    }.items():
        url = bucket.put(name, content)
        bucket.requests.clear()
        assert str(NUMBERS[1, 0]) in inspect(url, "--storage-options", json.dumps(bucket.options)), name
        assert bucket.fetched_bytes < len(content) / 4, name
