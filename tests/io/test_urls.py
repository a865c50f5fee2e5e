import functools
import gzip
import http.server
import json
import threading

import numpy as np
import optax
import pytest

import jaxflow as jf
from jaxflow.core.paths import retrying
from tests.data.pipelines import plain
from tests.io.test_webdataset import SAMPLES, archive, members_of

fsspec = pytest.importorskip("fsspec")
PIXELS = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    top, image = tmp_path_factory.mktemp("files"), pytest.importorskip("PIL.Image")
    for number, name in enumerate(["b/1", "a/deep/2", "a/.hidden"]):
        for kind in ("images", "texts"):
            (top / kind / name).parent.mkdir(parents=True, exist_ok=True)
        image.fromarray(PIXELS[number]).save(top / f"images/{name}.png")
        (top / f"texts/{name}.txt").write_bytes(f"{name}\r\n".encode())
    (top / "images.map").write_text("images/b/1.png\t1\n.../images/a/deep/2.png\t0\n")
    (top / "1.csv").write_text("a,b\n1,x\n")
    (top / "2.csv").write_bytes(pytest.importorskip("zstandard").compress(b"a,b\n2,y\n"))
    (top / "a.ctf").write_text("|x 1 2\n|x 3 4\n")
    (top / "a.jsonl").write_bytes(gzip.compress(b'{"a": 1}\n{"a": 2}\n'))
    (top / "a.tar").write_bytes(archive(members_of(SAMPLES)))
    (top / "empty.tfrecord").write_bytes(bytes.fromhex("0000000000000000 29039807 d8ea82a2") * 2)
    np.save(top / "a.npy", PIXELS.astype(">i2"))
    np.save(top / "fortran.npy", np.asfortranarray(PIXELS))
    np.savez(top / "a.npz", x=PIXELS)
    for part in ("train", "t10k"):
        jf.io.write_idx(top / f"{part}-images-idx3-ubyte.gz", PIXELS)
        jf.io.write_idx(top / f"{part}-labels-idx1-ubyte", np.arange(4))
    return top


READERS = {
    "*.csv": jf.io.read_csv,
    "{2,1}.csv": jf.io.read_text_lines,
    "a.ctf": lambda path, **options: jf.io.read_ctf(path, [jf.io.Stream("x", 2)], **options),
    "a.jsonl": jf.io.read_jsonl,
    "a.tar": jf.io.read_webdataset,
    "empty.tfrecord": lambda path, **options: jf.io.read_tfrecord(path, raw=True, **options),
    **dict.fromkeys(["a.npy", "fortran.npy", "a.npz"], jf.io.read_npy),
    "": lambda path, **options: jf.io.read_mnist(path, **options)[1],
    "images": jf.io.read_image_folder,
    "texts": jf.io.read_text_folder,
    "images.map": jf.io.read_image_map,
    "images/b/1.png": lambda path, **options: jf.Dataset.from_tensor_slices(
        jf.io.decode_image(path, **options)
    ),
}


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.slow)])
def remote(request, tmp_path):
    """A URL, its storage options, and its file system."""
    if request.param == "memory":
        return f"memory:/{tmp_path}", None, fsspec.filesystem("memory")
    bucket = request.getfixturevalue("bucket")
    return bucket / "top", bucket.options, bucket.system


def test_every_reader_gives_at_a_url_what_it_gives_on_disk(files, remote):
    url, options, system = remote
    system.pipe(
        {f"{url}/{path.relative_to(files)}": path.read_bytes() for path in files.rglob("*") if path.is_file()}
    )
    for name, read in READERS.items():
        local, far = read(f"{files}/{name}"), read(f"{url}/{name}", storage_options=options)
        expected = [plain(row) for row in local.as_numpy_iterator()]
        assert len(expected) > 1 and far.element_spec == local.element_spec, name
        assert [plain(row) for row in far.as_numpy_iterator()] == expected, name
        assert [plain(row) for row in far[::-1].as_numpy_iterator()] == expected[::-1], name
        with pytest.raises(FileNotFoundError, match="absent"):
            read(f"{url}/absent/{name}", storage_options=options)


def test_writers(remote):
    url, options, system = remote
    jf.io.write_idx(f"{url}/a.gz", PIXELS, storage_options=options)
    jf.io.write_ctf(f"{url}/a.ctf", {"x": np.array([[1, 2]])}, storage_options=options)
    assert gzip.decompress(system.cat(f"{url}/a.gz")).endswith(PIXELS.tobytes())
    assert system.cat(f"{url}/a.ctf") == b"|x 1 2\n"


def test_models_and_weights(remote):
    pytest.importorskip("flatbuffers")
    url, far = remote[0], {"storage_options": remote[1]}
    model, x = jf.Model(lambda w, x: w * x, np.float32(2)), np.ones(2, np.float32)
    jf.save(model, f"{url}/m.jf", x, **far)
    assert jf.load(f"{url}/m.jf", **far)(x).tolist() == [2, 2]
    saver = jf.callbacks.ModelCheckpoint(url + "/w/{epoch}.safetensors", **far)
    run = jf.Trainer(optax.sgd(0.1), optax.l2_loss).fit(model, (x, x), callbacks=[saver], verbose=0)
    assert saver.load(f"{url}/w/1.safetensors", model, **far).params == run.model.params != 2
    jf.preprocessing.Normalization().adapt(np.float32([[1], [3]])).save(f"{url}/n", **far)
    assert jf.preprocessing.load(f"{url}/n", **far)(np.float32([[3]])).item() == pytest.approx(1)
    with pytest.raises(FileNotFoundError, match=f"{url}/absent"):
        jf.load(f"{url}/absent", **far)


@pytest.mark.slow
def test_a_web_server_that_knows_nothing_of_ranges(files):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=files)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert jf.io.read_webdataset(f"{url}/a.tar?signature=1")[5] == SAMPLES[5]
            assert jf.io.read_csv(url + "/{1,2}.csv").to_arrays()["a"].tolist() == [1, 2]
            with pytest.raises(FileNotFoundError, match="absent"):
                jf.io.read_jsonl(f"{url}/absent")
            with pytest.raises(jf.ArgumentError, match="HTTP is for reading"):
                jf.io.write_idx(f"{url}/a.idx", PIXELS)
        finally:
            server.shutdown()


def shard(first, count=2000):
    return "".join(
        json.dumps({"id": n, "text": "x" * 300}) + "\n" for n in range(first, first + count)
    ).encode()


@pytest.mark.slow
def test_only_what_is_needed_is_fetched(bucket):
    size = sum(len(shard(n * 2000)) for n in range(6) if bucket.put(f"{n}.jsonl", shard(n * 2000)))

    def fetched(use):
        bucket.requests.clear()
        use(jf.io.read_jsonl(bucket / "*.jsonl", storage_options=bucket.options))
        return bucket.fetched_bytes / size

    opening = fetched(lambda data: None)
    assert opening < 0.4
    assert fetched(lambda data: sum(1 for _ in data.as_numpy_iterator())) == pytest.approx(opening + 1)
    assert fetched(len) == pytest.approx(opening + 1)
    assert fetched(lambda data: data[7777]) == pytest.approx(opening, abs=1e-3)
    assert fetched(lambda data: data.block_shuffle(999).to_arrays()) == pytest.approx(opening + 1, abs=0.1)


@pytest.mark.slow
def test_a_lost_shard_is_named_and_reading_resumes_once_it_is_back(bucket, monkeypatch):
    monkeypatch.setattr(retrying, "_PAUSES", (0, 0))
    urls = [bucket.put(f"{n}.jsonl", shard(n * 500, 500)) for n in range(3)]
    data, seen = jf.io.read_jsonl(urls, storage_options=bucket.options).ignore_errors(), []
    bucket.system.rm_file(urls[2])
    bucket.faults += ["drop", "503"]
    iterator = data.as_numpy_iterator()
    with pytest.raises(FileNotFoundError, match=r"2\.jsonl"):
        seen.extend(row["id"] for row in iterator)
    bucket.put("2.jsonl", shard(1000, 500))
    resumed = data.as_numpy_iterator()
    resumed.set_state(iterator.get_state())
    assert seen + [row["id"] for row in resumed] == list(range(1500))
