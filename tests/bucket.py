"""A local S3 server, which notes its requests and can be told to fail."""

import itertools
import threading
from dataclasses import dataclass, field

import pytest

_numbers = itertools.count()


@dataclass
class Bucket:
    """An empty bucket. Give `options` as `storage_options`, so that the client looks for no credentials."""

    url: str
    options: dict
    requests: list = field(default_factory=list)  # (method, path, bytes sent back)
    faults: list = field(default_factory=list)  # "503" or "drop", each for one of the next downloads

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    @property
    def system(self):
        import s3fs

        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    @property
    def fetched_bytes(self):
        return sum(size for method, path, size in self.requests if method == "GET" and "/" in path[1:])

    def put(self, name, data):
        self.system.pipe_file(self / name, data)
        return self / name


class Server:
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            def log(self, *_):
                pass

        self.bucket, self._moto, self._lock = None, create_backend_app("s3"), threading.Lock()
        self.http = make_server("127.0.0.1", 0, self._answer, threaded=True, request_handler=Quiet)
        self.options = {
            "endpoint_url": f"http://127.0.0.1:{self.http.port}",
            "key": "dummy",
            "secret": "dummy",
            "client_kwargs": {"region_name": "us-east-1"},
        }

    def _answer(self, request, respond):
        method, path, bucket = request["REQUEST_METHOD"], request["PATH_INFO"], self.bucket
        head = []
        with self._lock:  # moto's objects have one file position each.
            is_download = method == "GET" and "/" in path[1:]
            fault = bucket.faults.pop(0) if is_download and bucket.faults else None
            body = b"".join(self._moto(request, lambda status, headers: head.extend([status, headers])))
        bucket.requests.append((method, path, len(body)))
        if fault == "503":
            respond("503 Service Unavailable", [("Content-Length", "0")])
            return [b""]
        respond(*head)
        return [body[: len(body) // 2] if fault == "drop" else body]


@pytest.fixture(scope="session")
def s3_server():
    for package in ("moto", "flask", "s3fs"):
        pytest.importorskip(package)
    server = Server()
    threading.Thread(target=server.http.serve_forever, daemon=True).start()
    yield server
    server.http.shutdown()


@pytest.fixture
def bucket(s3_server):
    s3_server.bucket = made = Bucket(f"s3://bucket-{next(_numbers)}", s3_server.options)
    made.system.call_s3("create_bucket", Bucket=made.url.removeprefix("s3://"))
    made.requests.clear()
    return made
