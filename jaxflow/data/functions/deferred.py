"""Moving a host pipeline's last traced maps into the training step.

The host then sends what it read (bytes, not the floats made from them), the maps fuse with the step,
and each of several processes can read its own rows alone.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxflow.core.blocks import take_rows
from jaxflow.core.engine import HostEngine
from jaxflow.core.keys import jax_key
from jaxflow.core.spec import is_numeric
from jaxflow.data.functions.traced import UserFunction, weakly
from jaxflow.data.protocol.stage import Stage, Unary, pytree, static
from jaxflow.data.stages.map import Map
from jaxflow.data.stages.repeat import Repeat
from jaxflow.data.stages.shuffle import Shuffle
from jaxflow.data.stages.slice import Select, Slice
from jaxflow.data.stages.window import Window

OwnRows = Callable[[int], np.ndarray] | None


@pytree
class _Pending:
    """A function still to apply to each element, or to each row of a batch."""

    function: UserFunction
    per_row: bool = static()


def deferred(stage: Stage, own_rows: OwnRows) -> tuple[Stage, tuple[_Pending, ...]]:
    """A stage in the same order whose elements are `(raw element, keys)`, and what `finish` must apply."""
    path, batched = [stage], False
    while _passes(path[-1], batched):
        batched |= isinstance(path[-1], Window)
        path.append(path[-1].inputs[0])
    pending: list[_Pending] = []
    for each in reversed(path[:-1]):
        if isinstance(each, Map):
            pending.append(_Pending(weakly(each.function), False))
        elif isinstance(each, Window):
            pending = [_Pending(one.function, True) for one in pending]
    return _Raw(stage, tuple(path), own_rows), tuple(pending)


def _passes(stage: Stage, batched: bool) -> bool:
    if type(stage) is Window:
        return not batched and stage.remainder != "pad" and stage.parent.forms.single
    if not isinstance(stage, Map):
        return isinstance(stage, Slice | Select | Shuffle | Repeat)
    if stage.function.eager:
        return False
    layout = stage.parent.layout(stage.parent.forms.known[0])
    specs = jax.tree.leaves(layout)
    if not all(is_numeric(spec.dtype) and None not in spec.shape for spec in specs):
        return False
    # The map may be what gives elements of several shapes one shape, so that they can be batched.
    if batched and (stage.guessed or not stage.parent.forms.single):
        return False
    # A column that the function drops need not be sent, and may not fit the device.
    program = stage.function.program(layout)[0]
    return all(program.used[leaf] or leaf in program.sources for leaf in range(len(specs)))


def finish(pending: tuple[_Pending, ...], raw: Any) -> Any:
    """The real element, from one of `deferred`'s."""
    element, keys = raw
    for one, key in zip(pending, keys, strict=True):

        def apply(element: Any, key: Any, function: UserFunction = one.function) -> Any:
            return function(element, *(() if key is None else (jax_key(key),)))

        element = (jax.vmap(apply) if one.per_row else apply)(element, key)
    return element


@pytree
class _Raw(Unary):
    path: tuple[Stage, ...] = static()
    own_rows: OwnRows = static()

    name = "raw"

    @cached_property
    def footprint(self) -> int:
        rows = [stage.width for stage in self.path[:-1] if isinstance(stage, Window)]
        return max(rows, default=1) * self.path[-1].footprint

    def read(self, engine: HostEngine, addresses: Any) -> Any:
        return self._read(engine, addresses, 0)

    def _read(self, engine: HostEngine, addresses: Any, depth: int) -> Any:
        stage = self.path[depth]
        if depth == len(self.path) - 1:
            return stage.read(engine, addresses), ()
        if isinstance(stage, Map):
            inner, key = stage.split(addresses)
            block, keys = self._read(engine, inner, depth + 1)
            return block, (*keys, key)
        if not isinstance(stage, Window):
            return self._read(engine, addresses, depth + 1)
        rows, counts = stage.real_rows(addresses), addresses[1]
        if self.own_rows is None:
            return stage.stack(self._read(engine, rows, depth + 1), counts)
        starts = np.cumsum(counts) - counts
        mine = np.concatenate(
            [start + self.own_rows(int(count)) for start, count in zip(starts, counts, strict=True)]
        )
        # Other processes' rows are filled with copies, which never leave this one.
        filled = np.minimum(np.searchsorted(mine, np.arange(counts.sum())), len(mine) - 1)
        return stage.stack(take_rows(self._read(engine, take_rows(rows, mine), depth + 1), filled), counts)
