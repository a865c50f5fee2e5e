"""gzip and zstd, which are told by a file's first bytes and not by its name."""

import contextlib
import gzip
import io
import itertools
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from jaxflow.core.errors import FormatError
from jaxflow.core.extras import import_extra
from jaxflow.core.paths import Pieces

_GZIP = re.compile(rb"\x1f\x8b")
# A frame, or one of the sixteen kinds of skippable frame, with which pzstd begins.
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_UNREAD = {
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\0",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
}
_FIRST_BYTES, _PIECE_BYTES = 1 << 16, 1 << 21


def is_compressed(head: bytes) -> bool:
    return bool(_GZIP.match(head) or _ZSTD.match(head))


def refuse_other_archives(head: bytes, place: object) -> None:
    for name, magic in _UNREAD.items():
        if re.match(magic, head):
            raise FormatError(f"{place} is compressed with {name}. Unpack it, or use gzip or zstd.")


@contextlib.contextmanager
def unpacking(file: io.BufferedReader, place: object) -> Iterator[BinaryIO]:
    """A file's bytes, unpacked if they are compressed."""
    head = file.peek(4)[:4]
    unpacked: Any = file
    source: Any = _AtHand(file)
    name, damage = "", []
    if _GZIP.match(head):
        unpacked, name, damage = (
            gzip.GzipFile(fileobj=source),
            "gzip",
            [EOFError, zlib.error, gzip.BadGzipFile],
        )
    elif _ZSTD.match(head):
        zstd = import_extra("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "zstd")
        # Files made with --long need a window of up to 2 GiB.
        unpacked = zstd.ZstdFile(source, options={zstd.DecompressionParameter.window_log_max: 31})
        name, damage = "zstd", [EOFError, zstd.ZstdError]
    try:
        yield unpacked
    except tuple(damage) as error:
        raise FormatError(f"{place} is a cut or damaged {name} file ({error}). Fetch it again.") from error


class _AtHand:
    """A decompressor asks for far more than it needs. This gives what is at hand, and so fetches no more for it."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        return self._file.read1(size) if size >= 1 << 12 else self._file.read(size)


def unpacked_pieces(pieces: Pieces, place: object) -> Pieces:
    with unpacking(io.BufferedReader(PieceReader(pieces)), place) as file:
        size = _FIRST_BYTES
        while piece := file.read(size):
            yield piece
            size = min(2 * size, _PIECE_BYTES)


def peeked(pieces: Pieces) -> tuple[bytes, Pieces]:
    """The first piece, and all of them."""
    head = next(pieces, b"")
    return head, itertools.chain([head], pieces)


class PieceReader(io.RawIOBase):
    """Pieces as a file."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._left = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        left = self._left or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(left))
        buffer[:count], self._left = left[:count], left[count:]
        return count
