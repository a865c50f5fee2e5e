"""`pack`: sequences end to end, cut into rows of one length."""

from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import DataError
from jaxflow.core.keys import Key
from jaxflow.core.spec import Spec, spec_bytes
from jaxflow.data.protocol.buffered import read_first, release
from jaxflow.data.protocol.cursor import Held, Promise, Scratch
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import INFINITE, UNKNOWN, Pulled, Unary, pytree, static


@pytree
class Pack(Unary):
    """The cursor is the input's before a block of sequences, and how many of that block's steps are used up."""

    size: int = static()

    name = "pack"
    host_reason = "pack()"
    reach = 0
    bound = None
    inspects = True
    guessed = False
    forms = Forms()
    telling = (0,)

    def describe(self) -> str:
        return f"pack({self.size})"

    @cached_property
    def length(self) -> int:
        return INFINITE if self.parent.length == INFINITE else UNKNOWN

    @cached_property
    def footprint(self) -> int:
        return spec_bytes(self.layout(0))

    def layout(self, form: int) -> Any:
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

    def open(self, engine: Engine, key: Key) -> Any:
        return self.parent.start(engine, key), engine.integer(0), Scratch(None)

    def _load(self, engine: Engine, key: Key, inner: Any) -> tuple[Any, list[Any], np.ndarray, bool]:
        """The cursor after the next block, each field's sequences, where they start, and whether more follow."""
        ask = 64 if self.parent.computed or not self.parent.reach else 4096
        inner, addresses, got = self.parent.pull(engine, key, inner, ask, ask)
        columns = jax.tree.leaves(read_first(self.parent, engine, addresses, got)) if got else []
        columns = [list(map(np.asarray, column)) for column in columns]
        lengths = [list(map(len, column)) for column in columns] or [[]]
        if any(other != lengths[0] for other in lengths):
            raise DataError("pack(): the sequences in one element must have the same length.")
        return inner, columns, np.cumsum([0, *lengths[0]]), got == ask

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        inner, used, block = cursor[0], int(cursor[1]), cursor[2].value
        total, filled, empty = int(want) * self.size, 0, 0
        specs, structure = jax.tree.flatten(self.layout(0)["tokens"])
        pieces: list[list[np.ndarray]] = [[] for _ in specs]
        beginnings = []
        while filled < total:
            after, columns, starts, more = block = block or self._load(engine, key, inner)
            stop = min(int(starts[-1]), used + total - filled)
            if stop > used:
                first, last = np.searchsorted(starts, used, "right") - 1, np.searchsorted(starts, stop) - 1
                for kept, column in zip(pieces, columns, strict=True):
                    # Only the steps wanted are copied: one sequence may be a whole mapped corpus.
                    some = column[first : last + 1]
                    some[-1] = some[-1][: stop - starts[last]]
                    some[0] = some[0][used - starts[first] :]
                    kept += some
                beginnings.append(np.maximum(starts[first : last + 1] - used, 0) + filled)
            empty = 0 if stop > used else empty + len(starts) - 1
            filled, used = filled + stop - used, stop
            if self.parent.may_not_end and empty > engine.max_rejections:
                raise DataError(f"pack() met {empty} empty sequences in a row in an endless dataset.")
            if filled < total:
                if not more:
                    break
                inner, used, block = after, 0, None
        build, count = partial(self._rows, structure, pieces, beginnings, filled), -(-filled // self.size)
        held = self.blank(engine, capacity)
        held.slots[:count] = Promise(build, count)
        return (inner, engine.integer(used), Scratch(block)), held, engine.integer(count)

    def _rows(
        self, structure: Any, pieces: list[list[np.ndarray]], beginnings: list[np.ndarray], filled: int
    ) -> Any:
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

    def blank(self, engine: Engine, size: int, located: bool = False) -> Held:
        return Held(np.arange(size), np.empty(size, object))

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        return release(self, addresses)
