"""A CSV file as pieces of UTF-8 that hold whole rows, so that each can be parsed alone."""

import codecs
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import BinaryIO

import numpy as np

from jaxflow.core.paths import Location
from jaxflow.io.opening import decoding_errors, open_bytes, open_text

PIECE_BYTES = 1 << 22
_CACHED_BYTES = 1 << 19
_QUOTED = rb'"(?:[^"]++|"")*+"'


class StrayQuoteError(Exception):
    """A quote opens a cell, and does not close at its end. `before` is the piece up to there."""

    def __init__(self, before: bytes) -> None:
        self.before = before


def line_pieces(path: Location, encoding: str) -> Iterator[bytes]:
    """The file in pieces of whole lines, which end in LF or CRLF."""
    with decoding_errors(path, encoding):
        name = codecs.lookup(encoding).name
    if name in ("utf-8", "utf-8-sig"):
        with open_bytes(path) as file:
            mark = codecs.BOM_UTF8 if name == "utf-8-sig" else b""
            while piece := _next_lines(file):
                yield piece.removeprefix(mark)
                mark = b""
    else:
        with open_text(path, encoding) as text:
            while lines := text.read(PIECE_BYTES) + text.readline():
                yield lines.encode()


def _next_lines(file: BinaryIO) -> bytes:
    if not (isinstance(getattr(file, "raw", None), io.FileIO) and file.seekable()):
        return file.read(PIECE_BYTES) + file.readline()
    # Finding the end first saves a copy.
    start = file.tell()
    file.seek(start + PIECE_BYTES)
    size = PIECE_BYTES + len(file.readline())
    file.seek(start)
    return file.read(size)


def with_lf(piece: bytes) -> bytes:
    return piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in piece else piece


def without_lines(pieces: Iterable[bytes], numbers: Collection[int]) -> Iterator[bytes]:
    """The pieces with these lines emptied, so that the others keep their numbers."""
    first, last = 1, max(numbers, default=0)
    for piece in pieces:
        if first <= last:
            lines = with_lf(piece).split(b"\n", last - first + 1)
            piece = b"\n".join(b"" if number in numbers else line for number, line in enumerate(lines, first))
            first += len(lines) - 1
        yield piece


def spaces_as_tabs(piece: bytes) -> bytes:
    return re.sub(rb"[ \t]+", b"\t", re.sub(rb"(?m)^[ \t]+|(?<![ \t])[ \t]++$", b"", with_lf(piece)))


def quoted_pieces(pieces: Iterator[bytes], delimiter: bytes) -> Iterator[bytes]:
    """The pieces, joined where a quoted cell spans them. Arrow itself passes over a stray quote."""
    edge = re.escape(delimiter) + rb"\n"
    for piece in pieces:
        joined = 1
        while b'"' in piece and not _is_strictly_quoted(piece, delimiter):
            piece = with_lf(piece)
            if delimiter + b' "' in piece:
                # The last cell may close in a later piece.
                piece = re.sub(rb"(?<![^%s]) *+(%s?)" % (edge, _QUOTED), rb"\1", piece)
            cell = rb'[^"]++|(?<![^%s])%s *+(?![^%s])|(?<=[^%s])"' % (edge, _QUOTED, edge, edge)
            sound = re.match(rb"(?:%s)*+" % cell, piece)
            if sound is None or sound.end() == len(piece):
                break
            is_open = not re.compile(_QUOTED).match(piece, sound.end())
            if not is_open or not (more := b"".join(itertools.islice(pieces, joined))):
                raise StrayQuoteError(piece[: sound.end()])
            piece, joined = piece + more, 2 * joined
        yield piece


def _is_strictly_quoted(piece: bytes, delimiter: bytes) -> bool:
    """Whether every quote opens a cell, closes one or is doubled: the usual case, and quick to see."""
    quotes, edges = _bits(piece, b'"', b"\n" + delimiter + b"\r" * (b"\r" in piece))
    # With a bit for each byte, the running parity of the quotes marks what they enclose.
    enclosed = quotes.copy()
    for shift in (1, 2, 4, 8, 16, 32):
        enclosed ^= enclosed << shift
    enclosed[1:] ^= -np.bitwise_xor.accumulate(enclosed[:-1] >> 63)
    bare = ~(enclosed | quotes | edges)
    bare[-1] &= (1 << len(piece) % 64) - 1
    beside = bare << 1 | bare >> 1
    beside[1:] |= bare[:-1] >> 63
    beside[:-1] |= bare[1:] << 63
    return not (enclosed[-1] >> 63 or (quotes & beside).any())


def _bits(piece: bytes, *wanted: bytes) -> np.ndarray:
    """For each set of wanted bytes, a row of words whose bits say where the piece has one of them."""
    data = np.frombuffer(piece, np.uint8)
    rows = np.zeros((len(wanted), len(data) // 64 * 8 + 8), np.uint8)
    # In stretches that stay in the processor's cache.
    for start in range(0, len(data), _CACHED_BYTES):
        stretch = data[start : start + _CACHED_BYTES]
        for row, (first, *others) in zip(rows, wanted, strict=True):
            found = stretch == first
            for byte in others:
                found |= stretch == byte
            packed = np.packbits(found, bitorder="little")
            row[start // 8 : start // 8 + len(packed)] = packed
    return rows.view("<u8")
