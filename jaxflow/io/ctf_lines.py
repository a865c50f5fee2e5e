"""The samples and sequence ids on a run of CTF lines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxflow.io.ctf_tokens import BAR, COLON, HASH, NEWLINE, SPACE, Tokens
from jaxflow.io.runs import ranges
from jaxflow.io.streams import Stream


@dataclass
class Finding:
    """Something that holds on `lines`, put in words for the first of them."""

    lines: np.ndarray
    text: str


@dataclass
class Samples:
    """One stream's samples and the line of each. If it is sparse, sample `i` has `counts[i]` entries."""

    lines: np.ndarray
    values: np.ndarray
    indices: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))


class ParsedLines:
    """What some whole lines hold. Lines count from `first_line`.

    A *field* runs from a bar or a line's start to the next bar or the line's end.
    """

    def __init__(
        self, text: bytes, first_line: int, streams: Sequence[Stream], dtype: np.dtype, anndotnet: bool
    ) -> None:
        self.faults: list[Finding] = []
        self.remarks: dict[str, Finding] = {}
        self._dtype, self._anndotnet = dtype, anndotnet
        self._tokens = tokens = Tokens(text)
        self._starts, self._stops = tokens.marks[:-1] + 1, tokens.marks[1:]
        self._bounds = tokens.first_from(tokens.marks)
        self._colons = np.searchsorted(tokens.colons, tokens.marks)
        opens_line = tokens.bytes[tokens.marks[:-1]] == NEWLINE
        self._lines = np.cumsum(opens_line) + (first_line - 1)

        initial = tokens.bytes[self._starts]
        nameless = ~opens_line & ((initial <= SPACE) | (initial == BAR))
        if not anndotnet:
            self._fault(
                np.flatnonzero(nameless), "a bar has no stream name after it (in a comment, write |#)"
            )
        named = np.flatnonzero(~opens_line & ~nameless & (initial != HASH))
        #: The lines that hold data, of a declared stream or not.
        self.lines = self._lines[named][np.diff(self._lines[named], prepend=-1) > 0]
        self.id_lines, self.ids = self._read_ids(np.flatnonzero(opens_line & (not anndotnet)))
        self.samples = [self._read_stream(stream, named) for stream in streams]
        del self._tokens, self._starts, self._stops, self._bounds, self._colons, self._lines

    def _fault(self, fields: np.ndarray, text: str | Callable[[], str]) -> None:
        if len(fields):
            self.faults.append(Finding(self._lines[fields], text if isinstance(text, str) else text()))

    def _excerpt(self, field: int) -> str:
        return self._tokens.excerpt(int(self._starts[field]), int(self._stops[field]))

    def _read_ids(self, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts = self._bounds[fields + 1] - self._bounds[fields]
        fields, counts = fields[counts > 0], counts[counts > 0]
        ids, is_id = self._tokens.ids(self._bounds[fields])
        is_id &= (counts == 1) & (self._colons[fields + 1] == self._colons[fields])
        junk = fields[~is_id]
        self._fault(junk, lambda: f"expected a sequence id or a bar, not {self._excerpt(junk[0])}")
        return self._lines[fields[is_id]], ids[is_id]

    def _read_stream(self, stream: Stream, fields: np.ndarray) -> Samples:
        tokens, name = self._tokens, stream.field.encode()
        for offset, byte in enumerate(name):
            fields = fields[tokens.bytes[self._starts[fields] + offset] == byte]
        after = self._starts[fields] + len(name)
        is_whole = (tokens.bytes[after] <= SPACE) | (tokens.bytes[after] == BAR)
        fields, after = fields[is_whole], after[is_whole]
        self._fault(
            fields[1:][np.diff(self._lines[fields]) == 0], f"|{stream.field} appears twice on the line"
        )
        first = tokens.first_from(after)
        counts = self._bounds[fields + 1] - first
        colons = self._colons[fields + 1] - self._colons[fields] - name.count(COLON)
        if stream.sparse:
            return self._read_sparse(stream, fields, first, counts, colons)
        return self._read_dense(stream, fields, first, counts, colons)

    def _read_dense(
        self, stream: Stream, fields: np.ndarray, first: np.ndarray, counts: np.ndarray, colons: np.ndarray
    ) -> Samples:
        name, dim = f"|{stream.field}", stream.dim
        self._fault(fields[colons > 0], f"{name} has index:value pairs, but is not declared with sparse=True")
        misfit = (counts % dim > 0 if self._anndotnet else counts > dim) & (colons == 0)
        if misfit.any():
            count = counts[misfit][0]
            hint = ' (if a line is a whole sequence, pass dialect="anndotnet")' * bool(count % dim == 0)
            self._fault(fields[misfit], f"{name} has {count} values, but its dim is {dim}{hint}")
        keep = ~misfit & (colons == 0)
        values, keep = self._read_values(stream, fields, first, counts, keep)
        lines, counts = self._lines[fields[keep]], counts[keep]
        if self._anndotnet:
            lines = np.repeat(lines, counts // dim)
        elif (short := counts < dim).any():
            text = f"{name} has {counts[short][0]} of its {dim} values, and the rest were filled with zeros"
            self.remarks[f"{name} short"] = Finding(lines[short], text)
            filled = np.zeros(len(lines) * dim, values.dtype)
            filled[ranges(np.arange(len(lines)) * dim, counts)] = values
            values = filled
        return Samples(lines, values.reshape(-1, dim))

    def _read_sparse(
        self, stream: Stream, fields: np.ndarray, first: np.ndarray, counts: np.ndarray, colons: np.ndarray
    ) -> Samples:
        tokens, pairs, keep = self._tokens, counts // 2, counts == 2 * colons
        left, owner = ranges(first, pairs, 2), np.repeat(np.arange(len(fields)), pairs)
        indices, is_index = tokens.ids(left)
        middle = tokens.stops[left]
        is_index &= (tokens.bytes[middle] == COLON) & (tokens.starts[left + 1] == middle + 1)
        keep[owner[~is_index]] = False
        bad = fields[~keep]
        self._fault(bad, lambda: f"a sparse stream takes index:value pairs, not {self._excerpt(bad[0])}")
        if (beyond := (indices >= stream.dim) & keep[owner]).any():
            text = f"|{stream.field} has index {indices[beyond][0]}, but its dim is {stream.dim}"
            self._fault(fields[owner[beyond]], text)
            keep[owner[beyond]] = False
        values, keep = self._read_values(stream, fields, first + 1, pairs, keep, 2)
        return Samples(self._lines[fields[keep]], values, indices[keep[owner]].astype(np.int32), pairs[keep])

    def _read_values(
        self,
        stream: Stream,
        fields: np.ndarray,
        first: np.ndarray,
        counts: np.ndarray,
        keep: np.ndarray,
        step: int = 1,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values of the fields to `keep` that hold nothing but numbers, and which those are."""
        tokens, counts = self._tokens, counts * keep
        chosen = ranges(first, counts, step)
        exact, bad = tokens.numbers(chosen)
        with np.errstate(over="ignore"):
            values = exact.astype(self._dtype, copy=False)

        def owners(places: np.ndarray) -> np.ndarray:
            return np.searchsorted(np.cumsum(counts), places, side="right")

        def written(place: int) -> str:
            return tokens.excerpt(tokens.starts[chosen[place]], tokens.stops[chosen[place]])

        infinite = np.flatnonzero(np.isinf(values))
        if len(huge := infinite[np.isfinite(exact[infinite])]):
            text = f'{written(huge[0])} is beyond float32 and became infinite (dtype="float64" keeps it)'
            self.remarks[f"|{stream.field} huge"] = Finding(self._lines[fields[owners(huge)]], text)
        if len(bad):
            self._fault(
                fields[owners(bad)], f"|{stream.field} holds {written(bad[0])}, which is not a number"
            )
            keep = keep.copy()
            keep[owners(bad)] = False
            values = values[np.repeat(keep, counts)]
        return values, keep
