"""`tf.train.Example` messages, decoded a block at a time with NumPy."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxflow.core.columns import object_array
from jaxflow.io.runs import offsets_of

#: A feature's kind is the tag of its list in the `Feature` message.
BYTES, FLOAT, INT64 = 0x0A, 0x12, 0x1A
_FIRST, _SECOND, _ONE_FLOAT, _ONE_INT64 = 0x0A, 0x12, 0x0D, 0x08
# With fewer messages left than this, a Python loop is faster than a step of array operations.
_FEW = 24


class MalformedExampleError(Exception):
    """Record `row` of a block is not an Example."""

    def __init__(self, row: int) -> None:
        self.row = int(row)


@dataclass
class _Fields:
    """Protobuf fields, in order: the message each is in, its record, its tag and its value's span."""

    parent: np.ndarray
    row: np.ndarray
    tag: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    def __getitem__(self, index: np.ndarray) -> "_Fields":
        return _Fields(
            self.parent[index], self.row[index], self.tag[index], self.start[index], self.stop[index]
        )

    def require(self, condition: np.ndarray) -> None:
        if not condition.all():
            raise MalformedExampleError(self.row[np.argmin(condition)])


class Examples:
    """The Examples at `data[starts[i]:stops[i]]`. At least two bytes must follow each."""

    def __init__(self, data: bytes, starts: np.ndarray, stops: np.ndarray) -> None:
        self._data, self._bytes, self.count = data, np.frombuffer(data, np.uint8), len(starts)
        rows = np.arange(self.count)
        features = self._fields(_Fields(rows, rows, rows, starts, stops))
        features.require(features.tag == _FIRST)
        entries = self._fields(features)
        entries.require(entries.tag == _FIRST)
        parts = self._fields(entries)
        parts.require((parts.tag == _FIRST) | (parts.tag == _SECOND))
        self._keys, values = (
            parts[np.flatnonzero(parts.tag == _FIRST)],
            parts[np.flatnonzero(parts.tag == _SECOND)],
        )
        self._key_lengths = self._keys.stop - self._keys.start
        self._lists = lists = self._fields(values)
        lists.require((lists.tag == BYTES) | (lists.tag == FLOAT) | (lists.tag == INT64))
        self._list_of_entry = np.full(len(entries.row), -1)
        self._list_of_entry[values.parent[lists.parent]] = np.arange(len(lists.row))

    def names(self) -> set[bytes]:
        """The name of every feature in the block."""
        names: set[bytes] = set()
        for length in np.unique(self._key_lengths[self._key_lengths > 0]).tolist():
            keys = self._windows(self._keys.start[self._key_lengths == length], length)
            names.update(keys.view(f"V{length}").ravel().tolist())
        return names

    def lists(self, name: bytes) -> _Fields:
        """The lists of a feature, at most one for each record. Their tags are their kinds."""
        keys = np.flatnonzero(self._key_lengths == len(name))
        if len(keys):
            keys = keys[
                self._windows(self._keys.start[keys], len(name)).view(f"S{len(name)}").ravel() == name
            ]
        # Of two entries with one key, the later counts.
        keys = keys[np.diff(self._keys.row[keys], append=-1) != 0]
        lists = self._list_of_entry[self._keys.parent[keys]]
        found = self._lists[lists[lists >= 0]]
        return found[found.stop > found.start]

    def values(self, lists: _Fields, kind: int) -> tuple[np.ndarray, np.ndarray]:
        """The values in these lists end to end, and how many each record has."""
        items = self._fields(lists)
        items.require(
            (items.tag == _FIRST) | (items.tag == {FLOAT: _ONE_FLOAT, INT64: _ONE_INT64}.get(kind, _FIRST))
        )
        sizes = items.stop - items.start
        if kind == BYTES:
            values, counts = object_array(self._slices(items)), None
        elif kind == FLOAT:
            items.require(sizes % 4 == 0)
            values, counts = self._joined(items).view("<f4"), sizes // 4
        else:
            items.require((sizes == 0) | (self._bytes[items.stop - 1] < 0x80))
            packed, bounds = self._joined(items), offsets_of(sizes)
            ends = np.flatnonzero(packed < 0x80)
            lengths, counts = np.diff(ends, prepend=-1), np.diff(np.searchsorted(ends, bounds))
            if lengths.max(initial=0) > 10:
                raise MalformedExampleError(np.repeat(items.row, counts)[np.argmax(lengths)])
            values, longer = packed[ends].astype(np.int64), np.flatnonzero(lengths > 1)
            for back in range(1, lengths.max(initial=0)):
                values[longer] = (values[longer] << 7) | (packed[ends[longer] - back] & 0x7F)
                longer = longer[lengths[longer] > back + 1]
        return values, np.bincount(items.row, counts, self.count).astype(np.int64)

    def _windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        return sliding_window_view(self._bytes, length)[starts]

    def _slices(self, fields: _Fields) -> list[bytes]:
        data = self._data
        return [
            data[start:stop] for start, stop in zip(fields.start.tolist(), fields.stop.tolist(), strict=True)
        ]

    def _joined(self, fields: _Fields) -> np.ndarray:
        sizes = fields.stop - fields.start
        if len(sizes) and (sizes == sizes[0]).all():
            return self._windows(fields.start, sizes[0]).ravel()
        return np.frombuffer(bytearray().join(self._slices(fields)), np.uint8)

    def _fields(self, messages: _Fields) -> _Fields:
        """The fields of many messages, found by stepping through all the messages together."""
        parent = np.flatnonzero(messages.stop > messages.start)
        at, end = messages.start[parent], messages.stop[parent]
        steps: list[tuple[np.ndarray, ...]] = []
        while len(parent) >= _FEW:
            tag, low = self._bytes[at], self._bytes[at + 1]
            number, after = (low & 0x7F).astype(np.int64), at + 2
            longer = np.flatnonzero(low >= 0x80)
            for shift in range(7, 70, 7):
                longer = longer[after[longer] < end[longer]]
                if not len(longer):
                    break
                byte = self._bytes[after[longer]]
                number[longer] |= (byte & 0x7F).astype(np.int64) << shift
                after[longer] += 1
                longer = longer[byte >= 0x80]
            start, stop, is_whole = after, after + number, self._bytes[after - 1] < 0x80
            if (unpacked := (tag & 7) != 2).any():
                start = np.where(unpacked, at + 1, start)
                stop = np.where(tag == _ONE_FLOAT, at + 5, np.where(unpacked, after, stop))
                is_whole |= tag == _ONE_FLOAT
            if not (is_sound := is_whole & (start <= stop) & (stop <= end)).all():
                raise MalformedExampleError(messages.row[parent[np.argmin(is_sound)]])
            steps.append((parent, tag, start, stop))
            going = stop < end
            parent, at, end = parent[going], stop[going], end[going]
        if len(parent) or not steps:
            rest = [
                (message, *field)
                for message, start, stop in zip(parent.tolist(), at.tolist(), end.tolist(), strict=True)
                for field in self._walk(start, stop, messages.row[message])
            ]
            steps.append(tuple(np.array(rest, np.int64).reshape(-1, 4).T))
        parent, tag, start, stop = steps[0]
        if len(steps) > 1:
            parent, tag, start, stop = (np.concatenate(column) for column in zip(*steps, strict=True))
            order = np.argsort(parent, kind="stable")
            parent, tag, start, stop = parent[order], tag[order], start[order], stop[order]
        return _Fields(parent, messages.row[parent], tag, start, stop)

    def _walk(self, at: int, end: int, row: int) -> list[tuple[int, int, int]]:
        data, fields = self._data, []
        while at < end:
            tag, start, stop = data[at], at + 1, at + 5
            if tag != _ONE_FLOAT:
                number = 0
                for place in range(start, min(start + 10, end)):
                    number |= (data[place] & 0x7F) << 7 * (place - start)
                    if data[place] < 0x80:
                        break
                else:
                    raise MalformedExampleError(row)
                start, stop = (place + 1, place + 1 + number) if tag & 7 == 2 else (start, place + 1)
            if stop > end:
                raise MalformedExampleError(row)
            fields.append((tag, start, stop))
            at = stop
        return fields
