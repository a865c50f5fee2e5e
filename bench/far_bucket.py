"""An S3 bucket 30 ms away: MinIO on this machine, behind a relay that delays requests and counts replies.

`minio` must be on the PATH. conda-forge has it as minio-server.
"""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from bench.process import Process, open_replies

DELAY_SECONDS = 0.03
URL, KEY, SECRET, REGION = "s3://corpus", "benchmark", "not-a-secret", "us-east-1"


def s3fs_options(port: int) -> dict[str, Any]:
    endpoint = f"http://127.0.0.1:{port}"
    return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET, "client_kwargs": {"region_name": REGION}}


def obstore_options(port: int) -> dict[str, Any]:
    config = {"access_key_id": KEY, "secret_access_key": SECRET, "region": REGION}
    return {
        "config": config | {"endpoint": f"http://127.0.0.1:{port}"},
        "client_options": {"allow_http": True},
    }


class FarBucket:
    """Holds a folder's Parquet files at `URL`, on `port`, until this process ends."""

    def __init__(self, folder: Path) -> None:
        self._relay = Process(sys.executable, {}, "bench.far_bucket", folder)
        atexit.register(self._relay.close)
        self.port = self._relay.reply()

    def bytes_sent(self) -> int:
        """All that the bucket has sent so far, headers included."""
        self._relay.send("")
        return self._relay.reply()


class _Relay:
    def __init__(self, server_port: int) -> None:
        self._server_port, self._listener = server_port, socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port, self.sent = self._listener.getsockname()[1], []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            client, server = (
                self._listener.accept()[0],
                socket.create_connection(("127.0.0.1", self._server_port)),
            )
            for source, target in (client, server), (server, client):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(
                    target=self._copy, args=(source, target, source is client), daemon=True
                ).start()

    def _copy(self, source: socket.socket, target: socket.socket, is_request: bool) -> None:
        buffer = memoryview(bytearray(2**19))
        with contextlib.suppress(OSError):
            while size := source.recv_into(buffer):
                if is_request:
                    time.sleep(DELAY_SECONDS)
                else:
                    self.sent.append(size)
                target.sendall(buffer[:size])
            target.shutdown(socket.SHUT_WR)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _serve(folder: Path, scratch: str) -> None:
    """Reply with the port, and then to each line with the bytes sent. The server ends with standard input."""
    import s3fs

    reply, port = open_replies(), free_port()
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_SITE_REGION": REGION}
    settings |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    options = "--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", f"{scratch}/certs"
    server = subprocess.Popen(["minio", "server", *options, f"{scratch}/data"], env=os.environ | settings)
    try:
        system, deadline = s3fs.S3FileSystem(**s3fs_options(port)), time.monotonic() + 60
        while not _made_bucket(system):
            if server.poll() is not None or time.monotonic() > deadline:
                raise SystemExit("MinIO did not start.")
            time.sleep(0.3)
        system.pipe({f"{URL}/{path.name}": path.read_bytes() for path in folder.glob("*.parquet")})
        relay = _Relay(port)
        reply(relay.port)
        for _ in sys.stdin:
            reply(sum(relay.sent))
    finally:
        server.kill()
        server.wait()


def _made_bucket(system: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(system.call_s3("create_bucket", Bucket=URL.removeprefix("s3://")))
    return False


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        _serve(Path(sys.argv[1]), temporary)
