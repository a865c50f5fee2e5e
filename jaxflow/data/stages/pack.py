"""`pack`: sequences end to end, cut into rows of one length."""

import functools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.core.aliases import Block, Cursor, ElementSpec, TreeDef
from jaxflow.core.arguments import integer
from jaxflow.core.errors import DataError
from jaxflow.core.pytree import pytree, static
from jaxflow.core.sequences import lengths_of, stretches_of
from jaxflow.core.spec import Spec, spec_bytes
from jaxflow.data.protocol.cursor import Lookahead
from jaxflow.data.protocol.extent import Extent
from jaxflow.data.protocol.host_stream import Context, HostStream
from jaxflow.data.protocol.shapes import Shapes
from jaxflow.data.protocol.stage import Stage, Unary
from jaxflow.data.protocol.traits import Cost


class _State(NamedTuple):
    input: Lookahead  # over the steps of the input's sequences


@dataclass(frozen=True)
class _Steps:
    columns: list[Block]
    starts: np.ndarray  # the first step of each sequence, and then the number of steps

    def __len__(self) -> int:
        return int(self.starts[-1])


@pytree
class Pack(HostStream, Unary):
    size: int = static()

    name = "pack"
    shapes = Shapes()

    def describe(self) -> str:
        return f"pack({self.size})"

    @cached_property
    def extent(self) -> Extent:
        return self.parent.extent.regrouped(bound=None)

    @cached_property
    def cost(self) -> Cost:
        return Cost(spec_bytes(self.spec))

    def variant_spec(self, variant: int) -> ElementSpec:
        if not all(spec.shape for spec in jax.tree.leaves(self.parent.spec)):
            raise DataError(
                f"pack() needs sequences, not {self.parent.spec}. Drop the other fields with map()."
            )
        tokens = jax.tree.map(lambda spec: Spec((self.size, *spec.shape[1:]), spec.dtype), self.parent.spec)
        return {
            "tokens": tokens,
            "segment_ids": Spec((self.size,), np.int32),
            "positions": Spec((self.size,), np.int32),
        }

    def start(self, context: Context) -> _State:
        return _State(Lookahead(context.start(self.parent)))

    def _load(self, context: Context, cursor: Cursor) -> tuple[Cursor, _Steps | None]:
        """The next sequences, of which at least one is not empty."""
        empty = 0
        while True:
            cursor, block = context.read_ahead(self.parent, cursor)
            if block is None:
                return cursor, None
            columns = jax.tree.leaves(block)
            lengths, *others = map(lengths_of, columns)
            if any((other != lengths).any() for other in others):
                raise DataError("pack(): the sequences in one element must have the same length.")
            if lengths.any():
                return cursor, _Steps(columns, np.append(0, np.cumsum(lengths)))
            empty += len(lengths)
            if self.parent.extent.may_not_end and empty > context.engine.max_rejections:
                raise DataError(f"pack() met {empty} empty sequences in a row in an endless dataset.")

    def read(self, context: Context, state: _State, want: int) -> tuple[_State, Block | None]:
        (at,), total, filled = state, want * self.size, 0
        structure = jax.tree.structure(self.spec["tokens"])
        pieces: list[list[np.ndarray]] = [[] for _ in range(structure.num_leaves)]
        beginnings = []
        while filled < total and (at := at.loaded(functools.partial(self._load, context))).unused:
            sequences, used, stop = at.items, at.used, at.used + min(at.unused, total - filled)
            starts = sequences.starts
            first, last = np.searchsorted(starts, used, "right") - 1, np.searchsorted(starts, stop) - 1
            for kept, column in zip(pieces, sequences.columns, strict=True):
                # Only the steps wanted are copied: one sequence may be a whole mapped corpus.
                some = stretches_of(column[first : last + 1])
                some[-1] = some[-1][: len(some[-1]) - (starts[last + 1] - stop)]
                some[0] = some[0][used - starts[first] :]
                kept += some
            beginnings.append(np.maximum(starts[first : last + 1] - used, 0) + filled)
            at, filled = at.using(stop - used), filled + stop - used
        return _State(at), self._rows(structure, pieces, beginnings, filled) if filled else None

    def _rows(
        self, structure: TreeDef, pieces: list[list[np.ndarray]], beginnings: list[np.ndarray], filled: int
    ) -> Block:
        count = -(-filled // self.size)

        def as_rows(steps: np.ndarray) -> np.ndarray:
            if padding := count * self.size - filled:
                steps = np.concatenate([steps, np.zeros((padding, *steps.shape[1:]), steps.dtype)])
            return steps.reshape(count, self.size, *steps.shape[1:])

        # Both parts are sorted, which a stable sort merges far faster than union1d does.
        starts = np.sort(np.concatenate([*beginnings, np.arange(count) * self.size]), kind="stable")
        starts = starts[np.diff(starts, prepend=-1) > 0]
        lengths, numbers = np.diff(starts, append=filled), np.arange(len(starts))
        segments = numbers - np.searchsorted(starts, starts - starts % self.size) + 1
        positions = np.arange(filled, dtype=np.int32)
        positions -= starts.astype(np.int32).repeat(lengths)
        return {
            "tokens": structure.unflatten([as_rows(np.concatenate(each)) for each in pieces]),
            "segment_ids": as_rows(segments.astype(np.int32).repeat(lengths)),
            "positions": as_rows(positions),
        }


def packed(stage: Stage, length: int) -> Stage:
    packing = Pack(stage, integer(length, "pack()'s length", 1))
    _ = packing.spec  # raises unless the elements are sequences
    return packing
