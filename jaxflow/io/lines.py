"""Lines as records."""

import codecs
import itertools

import numpy as np

from jaxflow.core.errors import FormatError
from jaxflow.core.paths import File, Pieces
from jaxflow.io.compression import peeked
from jaxflow.io.framing import Cut, Framing, Mark
from jaxflow.io.opening import decoding_errors
from jaxflow.io.records import Bytes

# A file with no LF this far in has none, and CR ends its lines.
_FIRST_LINE_BYTES = 1 << 24


class Lines(Framing):
    """LF ends a line, or CR in a file that has no LF. Text in another `encoding` is turned into UTF-8."""

    unit = "line"

    def __init__(self, encoding: str | None = None, skips_blanks: bool = False) -> None:
        self._encoding, self._skips_blanks = encoding, skips_blanks
        self.name = f"lines:{encoding}:{skips_blanks}"

    def unpacked(self, pieces: Pieces, file: File) -> tuple[Pieces, bool]:
        pieces, is_plain = super().unpacked(pieces, file)
        head, pieces = peeked(pieces if self._encoding is None else _as_utf8(pieces, self._encoding, file))
        if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            # Only its first line would fail as UTF-8. The others would come out with a NUL between the letters.
            option = ', or pass encoding="utf-16"' * (not self._skips_blanks)
            raise FormatError(f"{file} is UTF-16 text. Save it as UTF-8{option}.")
        front: list[bytes] = []
        for piece in pieces:
            front.append(piece)
            if b"\n" in piece or sum(map(len, front)) >= _FIRST_LINE_BYTES:
                break
        pieces = itertools.chain(front, pieces)
        if b"\n" not in front[-1] and any(b"\r" in piece for piece in front):
            return (piece.replace(b"\r", b"\n") for piece in pieces), False
        return pieces, is_plain and self._encoding is None

    def cut(self, data: Bytes, at: Mark, file: File, is_last: bool) -> Cut:
        codes = np.frombuffer(data, np.uint8)
        start = 3 if at.offset == 0 and data[:3] == codecs.BOM_UTF8 else 0
        offsets = np.concatenate([[start - 1], np.flatnonzero(codes == ord("\n"))])
        offsets += 1
        if is_last and offsets[-1] < len(data):
            offsets = np.append(offsets, len(data))
        if not self._skips_blanks:
            return Cut(offsets)
        is_kept = np.ones(len(offsets), bool)
        for line in np.flatnonzero(codes[offsets[:-1]] <= ord(" ")).tolist():
            is_kept[line] = not bytes(data[offsets[line] : offsets[line + 1]]).isspace()
        return Cut(offsets[is_kept], np.flatnonzero(is_kept))


def _as_utf8(pieces: Pieces, encoding: str, file: File) -> Pieces:
    with decoding_errors(file, encoding):
        for text in codecs.iterdecode(pieces, encoding):
            yield text.encode()
