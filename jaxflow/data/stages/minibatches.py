"""Batches of whole sequences whose steps add up to at most a size: CNTK's minibatches."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core.blocks import block_of, elements_of
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import Key
from jaxflow.core.padding import Masked
from jaxflow.core.spec import Spec, field_name
from jaxflow.data.protocol.buffered import blank_held, hold_block, read_first, release
from jaxflow.data.protocol.cursor import Held, Scratch
from jaxflow.data.protocol.shapes import Forms
from jaxflow.data.protocol.stage import INFINITE, UNKNOWN, Pulled, Unary, pytree, static
from jaxflow.data.stages.padded_batch import Padding

_READ_AHEAD = 256


class SequencePadding(Padding):
    """Pads with zeros just the leaves that `varies` marks, which may be none."""

    def __init__(self, spec: Any, varies: list[bool]) -> None:
        paths, self.structure = jax.tree.flatten_with_path(spec)
        self.names, self.specs = [field_name(path) for path, _ in paths], [leaf for _, leaf in paths]
        self.label, self.varies = "MinibatchSource", varies
        self.widths, self.values = [None] * len(paths), [None] * len(paths)


@pytree
class Minibatches(Unary):
    """The input's elements are `(data, sequences)`, and each weighs as much as its longest of `sequences`.

    The cursor is the input's before a block of elements, how many of that block are used up, and
    the weight handed out so far.
    """

    size: int = static()
    limit: int | None = static()
    pad_rows: bool = static()
    padding: Padding = static()

    name = "minibatches"
    host_reason = "minibatches counted in samples"
    reach = 0
    inspects = True
    guessed = False
    forms = Forms()
    telling = (0,)

    def describe(self) -> str:
        return f"minibatches({self.size}, limit={self.limit}, pad_rows={self.pad_rows})"

    @cached_property
    def length(self) -> int:
        return INFINITE if self.parent.length == INFINITE and self.limit is None else UNKNOWN

    @cached_property
    def bound(self) -> int | None:
        return self.parent.bound if self.limit is None else self.limit

    @cached_property
    def footprint(self) -> int:
        return max(self.size // 16, 1) * self.parent.footprint

    def layout(self, form: int) -> Any:
        batch = self.padding.layout(None)
        return Masked(batch, Spec((None,), bool)) if self.pad_rows else batch

    def open(self, engine: Engine, key: Key) -> Any:
        return self.parent.start(engine, key), engine.integer(0), engine.integer(0), Scratch(None)

    def advance(self, engine: Engine, key: Key, cursor: Any, want: Any, capacity: int) -> Pulled:
        inner, used, position, block = cursor[0], int(cursor[1]), int(cursor[2]), cursor[3].value
        batches: list[Any] = []
        while len(batches) < want:
            group: list[Any] = []
            room = self.size
            while room > 0 and (self.limit is None or position < self.limit):
                after, elements = block = block or self._load(engine, key, inner)
                if used == _READ_AHEAD:
                    inner, used, block = after, 0, None
                    continue
                if used == len(elements):
                    break
                data, sequences = elements[used]
                weight = max([1, *map(len, sequences)])
                if group and weight > room:
                    break
                group.append(data)
                used, room, position = used + 1, room - weight, position + weight
            if not group:
                break
            batches.append(self._batch(group))
        held = hold_block(block_of(batches, self.name) if batches else None, capacity)
        return (
            (inner, engine.integer(used), engine.integer(position), Scratch(block)),
            held,
            engine.integer(len(batches)),
        )

    def _load(self, engine: Engine, key: Key, inner: Any) -> tuple[Any, list[Any]]:
        inner, addresses, got = self.parent.pull(engine, key, inner, _READ_AHEAD, _READ_AHEAD)
        return inner, elements_of(read_first(self.parent, engine, addresses, got)) if got else []

    def _batch(self, group: list[Any]) -> Any:
        rows = 1 << (len(group) - 1).bit_length() if self.pad_rows else len(group)
        block = block_of(group + group[-1:] * (rows - len(group)), self.name)
        batch = jax.tree.map(lambda column: column[0], self.padding.batches(block, [rows], [0]))
        return Masked(batch, np.arange(rows) < len(group)) if self.pad_rows else batch

    def blank(self, engine: Engine, size: int, located: bool = False) -> Held:
        return blank_held(engine, self, size)

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        return release(self, addresses)
