"""CTF text as arrays of token positions, and those tokens as numbers, with no Python per token."""

from typing import Any

import numpy as np

from jaxflow.core.extras import import_extra

BAR, COLON, HASH, NEWLINE, SPACE = b"|:#\n "
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan(\(\w*\))?)$"
# By a token's length: which of the four bytes that end with it are its own.
_OWN_BYTES = np.array([0, 0xFF000000, 0xFFFF0000, 0xFFFFFF00, 0xFFFFFFFF], np.uint32)


class Tokens:
    """Whole lines, cut at blanks, bars and colons. Token `i` is `bytes[starts[i]:stops[i]]`."""

    def __init__(self, lines: bytes) -> None:
        # The padding lets every line follow a newline, and every token have four bytes to end with.
        self.text = b"".join((b"    \n", lines, b"" if lines.endswith(b"\n") else b"\n"))
        self.bytes = np.frombuffer(self.text, np.uint8)
        is_mark, is_colon = (self.bytes == BAR) | (self.bytes == NEWLINE), self.bytes == COLON
        self.marks, self.colons = np.flatnonzero(is_mark), np.flatnonzero(is_colon)
        is_gap = (self.bytes <= SPACE) | is_mark | is_colon
        is_edge = np.zeros(len(is_gap), bool)
        np.not_equal(is_gap[1:], is_gap[:-1], out=is_edge[1:])
        self._edges = np.flatnonzero(is_edge)
        self.starts, self.stops = self._edges[::2], self._edges[1::2]

    def first_from(self, positions: np.ndarray) -> np.ndarray:
        """The number of the first token that starts at or after each position."""
        return (np.searchsorted(self._edges, positions) + 1) >> 1

    def excerpt(self, start: int, stop: int) -> str:
        text = self.text[start : min(stop, start + 40)].decode(errors="replace").strip()
        return repr(text + "..." * bool(stop > start + 40))

    def numbers(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These tokens as float64, and the places among them of those that are not numbers."""
        small, is_small = self._small_integers(tokens)
        values, rest = small.astype(np.float64), np.flatnonzero(~is_small)
        if not len(rest):
            return values, rest
        pa, pc = import_extra("pyarrow", "tables"), import_extra("pyarrow.compute", "tables")
        strings = self._strings(tokens[rest])
        try:
            values[rest] = strings.cast(pa.float64()).to_numpy()
            return values, rest[:0]
        except pa.ArrowInvalid:
            good = pc.match_substring_regex(strings.view(pa.large_binary()), _NUMBER)
            is_good = good.to_numpy(zero_copy_only=False)
            values[rest[is_good]] = strings.filter(good).cast(pa.float64()).to_numpy()
            return values, rest[~is_good]

    def ids(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These tokens as uint64, and whether each is an id: at most 19 digits."""
        small, is_id = self._small_integers(tokens)
        values, rest = small.astype(np.uint64), np.flatnonzero(~is_id)
        if len(rest):
            pc, strings = import_extra("pyarrow.compute", "tables"), self._strings(tokens[rest])
            good = pc.and_(pc.ascii_is_decimal(strings), pc.less(pc.binary_length(strings), 20))
            rest = rest[good.to_numpy(zero_copy_only=False)]
            values[rest], is_id[rest] = strings.filter(good).cast("uint64").to_numpy(), True
        return values, is_id

    def _strings(self, tokens: np.ndarray) -> Any:
        # The edges are the offsets of an Arrow array in which tokens and gaps alternate.
        pa = import_extra("pyarrow", "tables")
        buffers = [None, pa.py_buffer(self._edges), pa.py_buffer(self.text)]
        return pa.Array.from_buffers(pa.large_string(), len(self._edges) - 1, buffers).take(2 * tokens)

    def _small_integers(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tokens of up to four digits, such as pixels, which a general parser reads several times slower."""
        spans = self._edges.reshape(-1, 2).take(tokens, axis=0)
        lengths = spans[:, 1] - spans[:, 0]
        words = np.ndarray(len(self.text) - 3, "<u4", self.text, strides=(1,))
        digits = (words[spans[:, 1] - 4] ^ 0x30303030) & _OWN_BYTES.take(lengths, mode="clip")
        is_small = ((((digits + 0x06060606) | digits) & 0xF0F0F0F0) == 0) & (lengths <= 4)
        pairs = (digits * 10 + (digits >> 8)) & 0x00FF00FF
        return (pairs * 100 + (pairs >> 16)) & 0xFFFF, is_small
