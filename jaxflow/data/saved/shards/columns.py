"""A saved dataset's fields as columns, read by byte range."""

import itertools
from functools import cached_property

import numpy as np

from jaxflow.core.aliases import Block
from jaxflow.core.columns import object_array
from jaxflow.core.fingerprint import digest
from jaxflow.core.lazy import LazyColumn, no_rows
from jaxflow.core.paths import Location
from jaxflow.core.sequences import Offsets, Sequences, joined_ranges, ranges
from jaxflow.core.spec import Spec
from jaxflow.data.protocol.measuring import Measure
from jaxflow.data.saved.shards.manifest import Manifest
from jaxflow.data.saved.shards.pages import Numbers, Pages, open_pages

_SEARCHED_AT_ONCE = 2**20  # offsets


class ShardColumn(LazyColumn):
    reads_whole_blocks = False
    most_loads = 16

    def __init__(self, pages: Pages, manifest: Manifest, number: int, first_buffer: int) -> None:
        self._pages, self._field, self._spec = pages, manifest.fields[number], manifest.specs[number]
        self.blocks = manifest.blocks
        # How many steps precede each block, and the end.
        self._steps_before = np.cumsum(
            [0, *itertools.chain(*(shard.steps[number] for shard in manifest.shards))]
        )
        self._buffer = {name: first_buffer + place for place, name in enumerate(self._field.buffers)}
        self.loads_ahead = pages.is_remote

    @property
    def spec(self) -> Spec:
        return self._spec

    def __len__(self) -> int:
        return int(self.edges[-1])

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        # By contents, so that a copy of the folder, in a bucket too, is the same data.
        shards = [(shard.crc32, shard.bytes, shard.blocks) for shard in self._pages.shards]
        return digest(self._spec, self._buffer, shards)

    def read(self, rows: np.ndarray) -> Block:
        shape = self._spec.shape
        if not len(rows):
            return no_rows(self._spec)
        blocks, own, order = self._located(rows)
        starts, stops = self._steps(blocks, own)
        shapes = self._shapes(blocks, own, stops - starts)
        if shape == (None,) and not self._field.is_text:
            mapped = self._pages.in_place(blocks, self._buffer["values"], starts, stops, self._spec.dtype)
            if mapped is not None:
                return mapped[order]
        items = self._items(blocks, starts, stops)
        if None not in shape:
            return items.reshape(len(own), *shape).take(order, axis=0)
        if None not in shape[1:]:
            ends = np.cumsum(shapes[:, 0])
            return Sequences(items.reshape(ends[-1], *shape[1:]), ends - shapes[:, 0], ends)[order]
        pieces = np.split(items, np.cumsum(stops - starts)[:-1])
        return object_array(map(np.reshape, pieces, shapes))[order]

    def read_block(self, rows: np.ndarray) -> Block:
        return self.read(rows)

    def measure(self, leaf: int) -> Measure | None:
        return self._lengths if self._spec.shape else None

    def _lengths(self, rows: np.ndarray) -> np.ndarray:
        if self._spec.shape[0] is not None or not len(rows):
            return np.full(len(rows), self._spec.shape[0] or 0, np.int64)
        blocks, own, order = self._located(rows)
        starts, stops = self._steps(blocks, own)
        return self._shapes(blocks, own, stops - starts)[order, 0]

    def stored_offsets(self) -> Offsets | None:
        if "offsets" not in self._buffer or self._field.keeps_shapes or not len(self):
            return None
        return Offsets(int(self._steps_before[-1]), self._before, self._find)

    def _before(self, rows: np.ndarray) -> np.ndarray:
        blocks, own, order = self._located(rows)
        steps, is_inside = self._steps_before[blocks], own > 0
        steps[is_inside] += self._steps(blocks[is_inside], own[is_inside])[0]
        return steps[order]

    def _find(self, steps: np.ndarray) -> np.ndarray:
        blocks = np.searchsorted(self._steps_before, steps, side="right") - 1
        rows, touched = self.edges[blocks], np.unique(blocks[blocks < len(self.edges) - 1])
        sizes = self.edges[touched + 1] - self.edges[touched]
        for some in np.split(touched, np.flatnonzero(np.diff(np.cumsum(sizes) // _SEARCHED_AT_ONCE)) + 1):
            if len(some):
                is_here = (some[0] <= blocks) & (blocks <= some[-1])
                rows[is_here] += self._search(some, blocks[is_here], steps[is_here])
        return rows

    def _search(self, touched: Numbers, blocks: Numbers, steps: Numbers) -> Numbers:
        """Which row of its block holds each step, by one binary search through the offsets of all those blocks."""
        counts = self.edges[touched + 1] - self.edges[touched] + 1
        offsets = self._pages.gather(touched, self._buffer["offsets"], 0 * counts, counts, 8).view(np.int64)
        own, ends, steps = (
            np.searchsorted(touched, blocks),
            np.cumsum(counts),
            steps - self._steps_before[blocks],
        )
        self._check_ends(touched, offsets[ends - 1])
        low, high = (ends - counts)[own], ends[own] - 1
        for _ in range(int(counts.max()).bit_length()):
            middle = (low + high) // 2
            is_later = offsets[middle] <= steps
            low, high = np.where(is_later, middle, low), np.where(is_later, high, middle)
        return low - (ends - counts)[own]

    def _check_ends(self, blocks: Numbers, ends: Numbers) -> None:
        if (is_wrong := ends != self._steps_before[blocks + 1] - self._steps_before[blocks]).any():
            raise self._damaged(blocks[is_wrong][0], "has offsets that do not end where the manifest says")

    def _located(self, rows: np.ndarray) -> tuple[Numbers, Numbers, Numbers]:
        """The rows' blocks and their places there, grouped by shard; and where among those each row has gone."""
        blocks, order = np.searchsorted(self.edges, rows, side="right") - 1, np.arange(len(rows))
        shards = self._pages.shard_of.take(blocks, mode="clip")  # `_before` is asked about the end too.
        if (shards[1:] < shards[:-1]).any():
            # NumPy sorts small integers in linear time.
            grouped = np.argsort(shards.astype(np.min_scalar_type(shards.max())), kind="stable")
            blocks, rows, order[grouped] = blocks[grouped], rows[grouped], order.copy()
        return blocks, rows - self.edges[blocks], order

    def _steps(self, blocks: Numbers, rows: Numbers) -> tuple[Numbers, Numbers]:
        """Where each row starts and stops in its block, counted in the field's steps."""
        return (
            self._bounds("offsets", blocks, rows, rows + 1) if "offsets" in self._buffer else (rows, rows + 1)
        )

    def _bounds(self, name: str, blocks: Numbers, starts: Numbers, stops: Numbers) -> tuple[Numbers, Numbers]:
        """Where each of these ranges of rows or strings starts and stops, by a buffer of offsets."""
        if not (is_filled := starts < stops).any():
            return starts[:0], stops[:0]
        # Neighbours share an offset, and so are read as one range.
        blocks, starts, stops = joined_ranges(blocks[is_filled], starts[is_filled], stops[is_filled])
        offsets = self._pages.gather(blocks, self._buffer[name], starts, stops + 1, 8).view(np.int64)
        places = ranges(np.cumsum(stops + 1 - starts) - (stops + 1 - starts), stops - starts)
        return offsets[places], offsets[places + 1]

    def _shapes(self, blocks: Numbers, rows: Numbers, steps: Numbers) -> Numbers:
        """Each row's shape, or its first size alone where the others cannot vary."""
        shape = self._spec.shape
        if self._field.keeps_shapes:
            raw = self._pages.gather(blocks, self._buffer["shapes"], rows, rows + 1, 8 * len(shape))
            shapes = raw.view(np.int64).reshape(len(rows), len(shape))
            is_wrong = shapes.astype(float).prod(axis=1) != steps
        else:
            shapes, is_wrong = steps[:, None], steps < 0
        for sizes, size in zip(shapes.T, shape if None in self._field.shape else (), strict=False):
            is_wrong |= sizes < 0 if size is None else sizes != size
        if is_wrong.any():
            raise self._damaged(blocks[is_wrong][0], f"has a row that does not fit {self._spec}")
        return shapes

    def _items(self, blocks: Numbers, starts: Numbers, stops: Numbers) -> np.ndarray:
        """The numbers or strings between these steps, end to end."""
        field, values = self._field, self._buffer["values"]
        if not field.step:
            return np.zeros(0, object if field.is_text else field.dtype)
        if not field.is_text:
            width, again = field.step * field.dtype.itemsize, "offsets" in self._buffer
            return self._pages.gather(blocks, values, starts, stops, width, again=again).view(field.dtype)
        if (is_wrong := (starts < 0) | (stops < starts) | (stops > 2**60 // field.step)).any():
            raise self._damaged(blocks[is_wrong][0], "has offsets that lead nowhere")
        firsts, ends = self._bounds("text", blocks, starts * field.step, stops * field.step)
        blocks = np.repeat(blocks, (stops - starts) * field.step)
        raw = self._pages.gather(blocks, values, firsts, ends, 1).tobytes()
        texts = [raw[a:b] for a, b in itertools.pairwise([0, *np.cumsum(ends - firsts).tolist()])]
        if field.dtype.kind == "S":
            return object_array(texts)
        unread = iter(texts)
        try:
            return object_array([text.decode("utf-8", "surrogatepass") for text in unread])
        except UnicodeDecodeError:
            raise self._damaged(blocks[-1 - len(list(unread))], "has text that is not UTF-8") from None

    def _damaged(self, block: int, cause: str) -> Exception:
        return self._pages.damaged(int(self._pages.shard_of[block]), f"{self._field.name} {cause}")


def columns_of(folder: Location, manifest: Manifest) -> list[ShardColumn]:
    firsts = [0, *itertools.accumulate(len(field.buffers) for field in manifest.fields)]
    pages = open_pages(folder, manifest.shards, firsts[-1])
    return [ShardColumn(pages, manifest, number, first) for number, first in enumerate(firsts[:-1])]
