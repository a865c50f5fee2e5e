"""Reading a dataset inside a compiled program."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.aliases import Address, Array, Cursor, Element, ElementSpec
from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.device import is_traced
from jaxflow.core.engine import Engine
from jaxflow.core.errors import UsageError
from jaxflow.core.fusion import unfused_on_cpu
from jaxflow.core.keys import Key
from jaxflow.core.pytree import pytree
from jaxflow.core.spec import spec_bytes
from jaxflow.data.functions.traced import weakly
from jaxflow.data.options import Settings
from jaxflow.data.protocol.buffered import renumber, zeros
from jaxflow.data.protocol.cursor import Fault, fault_error, faults_in
from jaxflow.data.protocol.extent import UNKNOWN
from jaxflow.data.protocol.fetching import Fetch, fetch_of
from jaxflow.data.protocol.stage import Stage, first_cursor, pull, usual_spec, variant_at
from jaxflow.data.readers.chunks import chunk_size

Carry: TypeAlias = Any  # what the user's function passes from one element to the next
Step = Callable[[Carry, Element], tuple[Carry, Element]]

# Each run of one shape gets a loop of its own, up to this many. Past that, one loop branches.
_MOST_LOOPS = 3
_LARGE_BYTES = 2**14


def require_device(stage: Stage) -> None:
    if stage.traits.host_reason:
        raise UsageError(
            f"This dataset cannot be part of a compiled program, because it has {stage.traits.host_reason}.\n"
            "    add .cache() to move numbers of one shape to the device, or read it in Python or with fit()"
        )


def require_one_shape(stage: Stage, reader: str) -> None:
    require_device(stage)
    if not stage.shapes.single:
        raise UsageError(
            f"{reader}() compiles for one element shape, but these elements may come in several, as with a "
            "short last batch.\n    write:  batch(n, drop_remainder=True)  or  batch(n, pad_remainder=True)"
        )


@pytree
class _Unfused:
    fetch: Fetch

    def __call__(self, address: Address) -> Element:
        return unfused_on_cpu(lambda: self.fetch(address))


def step_fetch(stage: Stage, variant: int) -> Fetch:
    """Fetches elements for the user's step. A large one, fused into a sum, can take a CPU ten times as long."""
    # An element far beyond the footprint holds a whole array of `from_tensors`, which must not be copied.
    if (
        stage.traits.computed
        and _LARGE_BYTES <= spec_bytes(stage.variant_spec(variant)) <= 2 * stage.cost.element_bytes
    ):
        return _Unfused(fetch_of(stage, variant))
    return fetch_of(stage, variant)


def _program(function: Callable[..., Any], static: int | None = None) -> Any:
    """`function` jitted, with its first argument, a stage, held weakly."""
    jitted = jax.jit(function, static_argnums=static)
    return lambda stage, *arguments: jitted(weakly(stage), *arguments)


@functools.partial(_program, static=3)
def elements_at(stage: Stage, key: Key, indices: Array, variant: int) -> Element:
    addresses = stage.locate(Engine(), key, indices.reshape(-1))
    elements = jax.vmap(lambda address: stage.fetch(address, variant))(addresses)
    return jax.tree.map(lambda leaf: leaf.reshape(indices.shape + leaf.shape[1:]), elements)


@_program
def variants_at(stage: Stage, key: Key, indices: Array) -> Array:
    return jax.vmap(stage.variant_of)(stage.locate(Engine(), key, indices.reshape(-1)))


@functools.partial(_program, static=1)
def first_state(stage: Stage, engine: Engine, key: Key) -> Cursor:
    return key, first_cursor(stage, engine, key)


@functools.partial(_program, static=1)
def next_element(stage: Stage, engine: Engine, state: Cursor) -> tuple[Cursor, Element, Array]:
    fresh = jax.eval_shape(lambda key: (key, first_cursor(stage, engine, key)), (np.uint32(0), np.uint32(0)))
    if jax.tree.structure(state) != jax.tree.structure(fresh):
        raise UsageError("next() needs a state of this dataset.\n    first call:  state = dataset.init()")
    key, cursor = state
    cursor, addresses, count = pull(stage, engine, key, cursor, jnp.int32(1), 1)
    return (
        (key, cursor),
        step_fetch(stage, stage.shapes.usual)(jax.tree.map(lambda leaf: leaf[0], addresses)),
        count == 1,
    )


def check_faults(cursor: Cursor, settings: Settings) -> None:
    """Raise for a stream that had to stop, unless a caller's jit makes that impossible."""
    if not is_traced(faults_in(cursor)) and (error := fault_error(cursor, settings.max_rejections)):
        raise error


def fold(stage: Stage, settings: Settings, key: Key, step: Step, initial: Carry) -> tuple[Carry, Element]:
    """`lax.scan` of `step` over one pass."""

    def run(stage: Stage, key: Key, initial: Carry) -> tuple[Carry, Element, list[Fault]]:
        # A fresh function, so that it is traced once for each shape here, and never stale.
        traced = jax.jit(lambda carry, element: step(carry, element))
        engine, runs = Engine(settings.max_rejections), stage.shapes.order(stage.extent.length)
        size = chunk_size(stage, settings.chunk_bytes, stage.cost.address_bytes, 2**16)
        carry, outputs = _settled(traced, initial, stage)
        if stage.extent.length == 0:
            return carry, zeros(outputs, 0), []
        state = _Folding(first_cursor(stage, engine, key), carry)
        if runs is None or len(runs) > _MOST_LOOPS or stage.extent.length_assumes_progress:
            state, stacked = _branching_scan(stage, engine, key, traced, state, min(size, 256), outputs)
        else:
            pieces = []
            for variant, count in runs:
                state, piece = _scan_run(stage, engine, key, traced, state, variant, count, size)
                pieces += piece
            stacked = jax.tree.map(lambda *each: jnp.concatenate(each), *pieces)
        return state.carry, stacked, list(map(Fault, faults_in(state.cursor)))

    carry, stacked, faults = _program(run)(stage, key, initial)
    check_faults(faults, settings)
    return carry, stacked


def _settled(step: Any, initial: Carry, stage: Stage) -> tuple[Carry, Element]:
    """`initial` with Python scalars in the dtypes that `step` turns them into, and the shapes of its output."""
    element = jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype), usual_spec(stage))
    after, outputs = step.eval_shape(initial, element)
    if jax.tree.structure(after) != jax.tree.structure(initial):
        raise UsageError(
            f"The function must return a carry like the initial one, {jax.tree.structure(initial)}, "
            f"not {jax.tree.structure(after)}."
        )

    def settle(before: Array, shape: jax.ShapeDtypeStruct) -> Array:
        if jax.typeof(before).weak_type:
            before = jnp.broadcast_to(jnp.asarray(before, jnp.result_type(before, shape.dtype)), shape.shape)
        if (before.shape, before.dtype) != (shape.shape, shape.dtype):
            raise UsageError(
                f"The function turns a carry of {before.dtype}{list(before.shape)} into "
                f"{shape.dtype}{list(shape.shape)}. Start from a value of that shape and dtype."
            )
        return before

    return jax.tree.map(settle, initial, after), outputs


class _Folding(NamedTuple):
    cursor: Cursor
    carry: Carry
    more: Array = None


def _scan_run(
    stage: Stage, engine: Engine, key: Key, step: Step, state: _Folding, variant: int, count: int, size: int
) -> tuple[_Folding, list[Element]]:
    def chunk(size: int, state: _Folding, _: None = None) -> tuple[_Folding, Element]:
        cursor, addresses = pull(stage, engine, key, state.cursor, jnp.int32(size), size)[:2]
        carry, outputs = jax.lax.scan(
            lambda carry, address: step(carry, step_fetch(stage, variant)(address)),
            state.carry,
            addresses,
        )
        return _Folding(cursor, carry), outputs

    whole, rest = divmod(count, size) if count > size else (0, count)
    pieces = []
    if whole:
        state, outputs = jax.lax.scan(functools.partial(chunk, size), state, length=whole)
        pieces.append(jax.tree.map(lambda leaf: leaf.reshape(whole * size, *leaf.shape[2:]), outputs))
    if rest:
        state, outputs = chunk(rest, state)
        pieces.append(outputs)
    return state, pieces


def _branching_scan(
    stage: Stage, engine: Engine, key: Key, step: Step, state: _Folding, size: int, outputs: ElementSpec
) -> tuple[_Folding, Element]:
    """For a pass whose length or order of shapes is only known as it runs."""
    variants, extent = stage.shapes.known, stage.extent
    cases = [lambda carry, address, v=v: step(carry, step_fetch(stage, v)(address)) for v in variants]

    def one(carry: Carry, item: tuple[Address, Array]) -> tuple[Carry, Element]:
        address, real = item
        case = jnp.where(
            real, renumber(variant_at(stage, address), {v: i for i, v in enumerate(variants)}), len(variants)
        )
        return jax.lax.switch(case, [*cases, lambda carry, _: (carry, zeros(outputs))], carry, address)

    def chunk(state: _Folding) -> tuple[_Folding, Element]:
        cursor, addresses, count = pull(stage, engine, key, state.cursor, jnp.int32(size), size)
        carry, stacked = jax.lax.scan(one, state.carry, (addresses, engine.arange(size) < count))
        return _Folding(cursor, carry, count == size), stacked

    def unless_ended(state: _Folding, _: None) -> tuple[_Folding, Element]:
        return jax.lax.cond(state.more, chunk, lambda state: (state, zeros(outputs, size)), state)

    state = state._replace(more=np.True_)
    if extent.bound is None or extent.bound > MAX_INDEX:
        return jax.lax.while_loop(lambda state: state.more, lambda state: chunk(state)[0], state), None
    # Unlike while_loop, scan can be differentiated.
    state, stacked = jax.lax.scan(unless_ended, state, length=-(-extent.bound // size))
    return state, jax.tree.map(
        lambda leaf: leaf.reshape(len(leaf) * size, *leaf.shape[2:])[: extent.length], stacked
    )


def require_foldable(stage: Stage, reader: str) -> None:
    require_device(stage)
    if reader == "scan" or stage.shapes.open:
        require_one_shape(stage, reader)
    if reader == "scan" and stage.extent.length == UNKNOWN:
        raise UsageError(
            "scan() stacks its outputs, so it needs a dataset of known length, and this one's is UNKNOWN.\n"
            "    use reduce(), or repeat() before the filter and take(count) after it"
        )
