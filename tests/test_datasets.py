import functools
import hashlib
import http.server
import io
import os
import pickle
import tarfile
import threading

import numpy as np
import pytest

import jaxflow as jf
from jaxflow import datasets

REVIEWS = [[1, 5, 2], [9], [3, 3, 3, 7]]


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serves a folder on the loopback interface, as the only mirror, and lists the requests."""
    pytest.importorskip("pooch")
    requests, servers = [], []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    def start(folder):
        server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        servers.append(server)
        monkeypatch.setenv("JAXFLOW_MIRROR", f"http://127.0.0.1:{server.server_port}")
        return requests

    monkeypatch.setenv("JAXFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def pin(monkeypatch, name, *paths):
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    monkeypatch.setitem(datasets._HASHES, name, hashes)


def write_imdb(path, reviews=REVIEWS):
    x = np.fromiter(reviews, object)
    np.savez(path, x_train=x, y_train=np.arange(len(x)), x_test=x, y_test=np.arange(len(x)))
    return path


def test_digits_are_split_without_overlap():
    images = pytest.importorskip("sklearn.datasets").load_digits().images
    train, test = (part.to_arrays()[0] for part in datasets.digits())
    assert (len(train), len(test), train.dtype) == (1437, 360, np.uint8)
    assert sorted(np.concatenate([train, test]).tolist()) == sorted(images.tolist())


def test_a_download_is_checked_and_kept(tmp_path, serve, monkeypatch):
    x = np.arange(8, dtype=np.uint8).reshape(2, 2, 2)
    np.savez(tmp_path / "mnist.npz", x_train=x, y_train=[3, 4], x_test=x[:1], y_test=[5])
    requests = serve(tmp_path)
    with pytest.raises(jf.FormatError, match="SHA256"):
        datasets.mnist()
    assert not any((tmp_path / "cache" / "mnist").iterdir())
    pin(monkeypatch, "mnist", tmp_path / "mnist.npz")
    for _ in range(2):
        assert [part.to_arrays()[1].tolist() for part in datasets.mnist()] == [[3, 4], [5]]
    assert len(requests) == 2
    (tmp_path / "cache" / "mnist" / "mnist.npz").write_bytes(b"damaged")
    assert len(datasets.mnist()[0]) == 2


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_failed_download_names_the_address(tmp_path, serve):
    serve(tmp_path)
    with pytest.raises(jf.FileError, match=r"127\.0\.0\.1.*imdb\.npz"):
        datasets.imdb()


@pytest.mark.slow
def test_an_original_fashion_mnist_file_has_its_pinned_checksum(samples):
    file = samples / "idx" / "fashion" / "t10k-labels-idx1-ubyte.gz"
    assert hashlib.sha256(file.read_bytes()).hexdigest() == datasets._HASHES["fashion_mnist"][file.name]


def test_fashion_mnist(fashion_mnist, serve, monkeypatch):
    serve(fashion_mnist)
    # Debian compresses the files anew, so they are not the pinned ones.
    with pytest.raises(jf.FormatError, match="did not give the expected file"):
        datasets.fashion_mnist()
    pin(monkeypatch, "fashion_mnist", *fashion_mnist.glob("*.gz"))
    train, test = datasets.fashion_mnist()
    assert (len(train), len(test), test.to_arrays()[1][:5].tolist()) == (60000, 10000, [9, 2, 1, 1, 6])


def test_cifar10(tmp_path, serve, monkeypatch):
    planes = np.arange(3072).astype(np.uint8)[None]
    (folder := tmp_path / "own" / "cifar-10-batches-py").mkdir(parents=True)
    for label, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        (folder / name).write_bytes(pickle.dumps({b"data": planes, b"labels": [label]}, 3))
    with tarfile.open(archive := tmp_path / "cifar-10-python.tar.gz", "w:gz") as tar:
        tar.add(folder, folder.name)
    serve(tmp_path)
    pin(monkeypatch, "cifar10", archive)
    for path in (None, archive, folder, folder.parent):
        (images, labels), (_, test_labels) = (part.to_arrays() for part in datasets.cifar10(path))
        assert (labels.tolist(), test_labels.tolist()) == ([0, 1, 2, 3, 4], [5])
        np.testing.assert_array_equal(images[0], planes.reshape(3, 32, 32).transpose(1, 2, 0))


def test_arrays_pickled_by_python_2():
    content = (
        b"\x80\x02cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x02\x85"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\x07\xfftb."
    )
    assert datasets._rebuilt(
        datasets._ArrayUnpickler(io.BytesIO(content), encoding="bytes").load()
    ).tolist() == [7, 255]


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, {0: [1, 4, 8, 5], 1: [1, 12], 2: [1, 6, 6, 6, 10]}),
        ({"num_words": 8, "maxlen": 5}, {0: [1, 4, 2, 5], 1: [1, 2]}),
        ({"skip_top": 5, "oov_char": None, "start_char": None}, {0: [8, 5], 1: [12], 2: [6, 6, 6, 10]}),
    ],
)
def test_imdb(tmp_path, options, expected):
    for part in datasets.imdb(write_imdb(tmp_path / "imdb.npz"), **options):
        assert {label: ids.tolist() for ids, label in part.as_numpy_iterator()} == expected


def test_imdb_has_the_order_of_keras(tmp_path, serve, monkeypatch):
    pin(monkeypatch, "imdb", write_imdb(tmp_path / "imdb.npz", [[1]] * 25000))
    serve(tmp_path)
    found = [
        [label for _, label in part.take(3).as_numpy_iterator()] for part in datasets.imdb(num_words=20000)
    ]
    assert found == [[7798, 13226, 18078], [22748, 4083, 8015]]


def test_imdb_word_index(tmp_path):
    (tmp_path / "imdb_word_index.json").write_text('{"the": 1}')
    assert datasets.imdb_word_index(tmp_path) == {"the": 1}


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(jf.FormatError, match="mkdir"):
        datasets.imdb(write_imdb(tmp_path / "imdb.npz", [MakesAFolder()]))
    assert not (tmp_path / "ran").exists()
