"""Looking at elements, and holding on to them, while a stage works out its order."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.blocks import column_of, is_itemised, take_rows
from jaxflow.core.columns import object_array
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.errors import UsageError
from jaxflow.core.keys import run_key
from jaxflow.data.protocol.cursor import Held, Promise, Row
from jaxflow.data.protocol.shapes import MAX_BRANCHES
from jaxflow.data.protocol.stage import Stage, form_at


class PeekingEngine(HostEngine):
    """Reads without using anything up: a generator keeps what it gives for the next reader."""


def first_block(stage: Stage, count: int = 1) -> Any:
    """The block of up to `count` first elements, or None if there are none."""
    engine, key = PeekingEngine(), run_key(0, 0)
    with jax.core.eval_context():
        _, addresses, got = stage.pull(engine, key, stage.start(engine, key), count, count)
        return read_first(stage, engine, addresses, got) if got else None


def read_first(stage: Stage, engine: Any, addresses: Any, count: Any) -> Any:
    return stage.read(engine, take_rows(addresses, slice(int(count))))


def branches(stage: Stage) -> list[int]:
    """The forms that a compiled program must be ready for."""
    if stage.forms.open and stage.forms.count > MAX_BRANCHES:
        raise UsageError(
            f"After {stage.describe()}, elements may come in {stage.forms.count} shapes, too many for one "
            "compiled program. Batch with drop_remainder=True or pad_remainder=True."
        )
    return list(stage.forms.possible)


def for_each(stage: Stage, addresses: Any, compute: Callable[[Any, int], Any]) -> Any:
    """`compute(element, form)` at each address, traced. Its result must have one shape for all forms."""

    def all_as(form: int) -> Any:
        return jax.vmap(lambda address: compute(stage.fetch(address, form), form))(addresses)

    first, *others = branches(stage)
    results = all_as(first)
    if others:
        forms = jax.vmap(stage.form_of)(addresses)
    for form in others:
        results = jax.lax.cond(
            (forms == form).any(),
            lambda results, form=form: Engine().where(forms == form, all_as(form), results),
            lambda results: results,
            results,
        )
    return results


def zeros(layout: Any, *leading: int) -> Any:
    return jax.tree.map(lambda spec: jnp.zeros((*leading, *spec.shape), spec.dtype), layout)


def blank_held(engine: Engine, stage: Stage, size: int) -> Held:
    """Filler for addresses that hold elements of `stage`."""
    if engine.on_host:
        return Held(None, np.empty(size, object))
    slots = {form: zeros(stage.layout(form), size) for form in branches(stage)}
    return Held(jnp.full(size, stage.forms.known[0], np.int32), slots)


def hold(
    engine: Engine, stage: Stage, addresses: Any, count: Any, into: Mapping[int, int] | None = None
) -> Held:
    """Fetch the elements of `stage` into addresses of their own. `into` renumbers the forms."""
    size = len(jax.tree.leaves(addresses)[0])
    if engine.on_host:
        return hold_block(read_first(stage, engine, addresses, count) if count else None, size)
    into = into or {form: form for form in branches(stage)}
    forms = jax.vmap(lambda address: form_at(stage, address))(addresses)
    slots: dict[int, Any] = {}
    for form, slot in into.items():
        elements = jax.vmap(lambda address, form=form: stage.fetch(address, form))(addresses)
        slots[slot] = engine.where(forms == form, elements, slots[slot]) if slot in slots else elements
    return Held(renumber(forms, into), slots)


def renumber(form: Any, table: Mapping[int, int]) -> Any:
    return jnp.array([table.get(old, 0) for old in range(max(table) + 1)], np.int32)[form]


def hold_block(block: Any, size: int) -> Held:
    """`size` host addresses, the first of which hold the elements of `block`."""
    slots = np.empty(size, object)
    if block is not None:
        columns, structure = jax.tree.flatten(block)
        count = len(columns[0])
        # A Row keeps its whole block alive, as a view of a dense column would, but an item need not.
        lazy = not any(map(is_itemised, columns))
        rows = [Row(columns, index) for index in range(count)] if lazy else zip(*columns, strict=True)
        slots[:count] = object_array([(structure, row) for row in rows])
    return Held(None, slots)


def release(stage: Stage, held: Held) -> Any:
    """The block of the elements that host addresses hold."""
    first = held.slots[0]
    if (
        isinstance(first, Promise)
        and np.array_equal(held.form, np.arange(first.count))
        and (held.slots == first).all()
    ):
        return first.build()
    slots = held.kept_slots()
    # A restored state holds leaves alone.
    structure = jax.tree.structure(stage.spec) if slots[0][0] is None else slots[0][0]
    rows = [row for _, row in slots]
    columns = getattr(rows[0], "columns", None)
    if columns is None or any(getattr(row, "columns", None) is not columns for row in rows):
        return structure.unflatten([column_of(items) for items in zip(*rows, strict=True)])
    return structure.unflatten(take_rows(columns, np.array([row.index for row in rows])))
