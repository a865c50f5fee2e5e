"""Reading a dataset inside a compiled program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.counter import MAX_INDEX
from jaxflow.core.device import is_traced
from jaxflow.core.engine import Engine
from jaxflow.core.errors import UsageError
from jaxflow.core.fusion import unfused
from jaxflow.core.keys import Key
from jaxflow.core.spec import spec_bytes
from jaxflow.data.functions.traced import weakly
from jaxflow.data.options import Settings
from jaxflow.data.protocol.buffered import renumber, zeros
from jaxflow.data.protocol.cursor import Fault, faults_in, raise_fault
from jaxflow.data.protocol.stage import Stage, form_at
from jaxflow.data.readers.chunks import chunk_size

Step = Callable[[Any, Any], tuple[Any, Any]]

# Each run of one shape gets a loop of its own, up to this many. Past that, one loop branches.
_MOST_LOOPS = 3
_LARGE_BYTES = 2**14


def require_device(stage: Stage) -> None:
    if stage.host_reason:
        raise UsageError(
            f"This dataset cannot be part of a compiled program, because it has {stage.host_reason}.\n"
            "    add .cache() to move numbers of one shape to the device, or read it in Python or with fit()"
        )


def require_one_shape(stage: Stage, reader: str) -> None:
    if not stage.forms.single:
        raise UsageError(
            f"{reader}() compiles for one element shape, but these elements may come in several, as with a "
            "short last batch.\n    write:  batch(n, drop_remainder=True)  or  batch(n, pad_remainder=True)"
        )


def fetch_for_step(stage: Stage, address: Any, form: int) -> Any:
    """An element for the user's step. A large one, fused into a sum, can take a CPU ten times as long."""
    # An element far beyond the footprint holds a whole array of `from_tensors`, which must not be copied.
    if stage.computed and _LARGE_BYTES <= spec_bytes(stage.layout(form)) <= 2 * stage.footprint:
        return unfused(lambda: stage.fetch(address, form))
    return stage.fetch(address, form)


def _program(function: Callable[..., Any], static: int | None = None) -> Any:
    """`function` jitted, with its first argument, a stage, held weakly."""
    jitted = jax.jit(function, static_argnums=static)
    return lambda stage, *arguments: jitted(weakly(stage), *arguments)


@functools.partial(_program, static=3)
def elements_at(stage: Stage, key: Key, indices: Any, form: int) -> Any:
    addresses = stage.locate(Engine(), key, indices.reshape(-1))
    elements = jax.vmap(lambda address: stage.fetch(address, form))(addresses)
    return jax.tree.map(lambda leaf: leaf.reshape(indices.shape + leaf.shape[1:]), elements)


@_program
def forms_at(stage: Stage, key: Key, indices: Any) -> Any:
    return jax.vmap(stage.form_of)(stage.locate(Engine(), key, indices.reshape(-1)))


@functools.partial(_program, static=1)
def first_state(stage: Stage, engine: Engine, key: Key) -> Any:
    return key, stage.start(engine, key)


@functools.partial(_program, static=1)
def next_element(stage: Stage, engine: Engine, state: Any) -> tuple[Any, Any, Any]:
    fresh = jax.eval_shape(lambda key: (key, stage.start(engine, key)), (np.uint32(0), np.uint32(0)))
    if jax.tree.structure(state) != jax.tree.structure(fresh):
        raise UsageError("next() needs a state of this dataset.\n    first call:  state = dataset.init()")
    key, cursor = state
    cursor, addresses, count = stage.pull(engine, key, cursor, jnp.int32(1), 1)
    return (
        (key, cursor),
        fetch_for_step(stage, jax.tree.map(lambda leaf: leaf[0], addresses), stage.forms.known[0]),
        count == 1,
    )


def check_faults(cursor: Any, settings: Settings) -> None:
    """Raise for a stream that had to stop, unless a caller's jit makes that impossible."""
    codes = faults_in(cursor)
    if not is_traced(codes):
        raise_fault(codes, settings.max_rejections)


def fold(stage: Stage, settings: Settings, key: Key, step: Step, initial: Any) -> tuple[Any, Any]:
    """`lax.scan` of `step` over one pass."""

    def run(stage: Stage, key: Key, initial: Any) -> Any:
        # A fresh function, so that it is traced once for each shape here, and never stale.
        traced = jax.jit(lambda carry, element: step(carry, element))
        engine, runs = Engine(settings.max_rejections), stage.runs()
        size = chunk_size(stage, settings.chunk_bytes, stage.address_bytes, 2**16)
        carry, outputs = _settled(traced, initial, stage)
        if stage.length == 0:
            return carry, zeros(outputs, 0), []
        state = stage.start(engine, key), carry
        if runs is None or len(runs) > _MOST_LOOPS or stage.unsure:
            (cursor, carry), stacked = _branching_scan(
                stage, engine, key, traced, state, min(size, 256), outputs
            )
        else:
            pieces = []
            for form, count in runs:
                state, piece = _scan_run(stage, engine, key, traced, state, form, count, size)
                pieces += piece
            (cursor, carry), stacked = state, jax.tree.map(lambda *each: jnp.concatenate(each), *pieces)
        return carry, stacked, list(map(Fault, faults_in(cursor)))

    carry, stacked, faults = _program(run)(stage, key, initial)
    check_faults(faults, settings)
    return carry, stacked


def _settled(step: Any, initial: Any, stage: Stage) -> tuple[Any, Any]:
    """`initial` with Python scalars in the dtypes that `step` turns them into, and the shapes of its output."""
    element = jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype), stage.layout(stage.forms.known[0])
    )
    after, outputs = step.eval_shape(initial, element)
    if jax.tree.structure(after) != jax.tree.structure(initial):
        raise UsageError(
            f"The function must return a carry like the initial one, {jax.tree.structure(initial)}, "
            f"not {jax.tree.structure(after)}."
        )

    def settle(before: Any, shape: Any) -> Any:
        if jax.typeof(before).weak_type:
            before = jnp.broadcast_to(jnp.asarray(before, jnp.result_type(before, shape.dtype)), shape.shape)
        if (before.shape, before.dtype) != (shape.shape, shape.dtype):
            raise UsageError(
                f"The function turns a carry of {before.dtype}{list(before.shape)} into "
                f"{shape.dtype}{list(shape.shape)}. Start from a value of that shape and dtype."
            )
        return before

    return jax.tree.map(settle, initial, after), outputs


def _scan_run(
    stage: Stage, engine: Engine, key: Key, step: Step, state: Any, form: int, count: int, size: int
) -> Any:
    def chunk(size: int, state: Any, _: Any = None) -> Any:
        cursor, addresses, _ = stage.pull(engine, key, state[0], jnp.int32(size), size)
        carry, outputs = jax.lax.scan(
            lambda carry, address: step(carry, fetch_for_step(stage, address, form)), state[1], addresses
        )
        return (cursor, carry), outputs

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
    stage: Stage, engine: Engine, key: Key, step: Step, state: Any, size: int, outputs: Any
) -> Any:
    """For a pass whose length or order of shapes is only known as it runs."""
    forms = stage.forms.known
    cases = [
        lambda carry, address, form=form: step(carry, fetch_for_step(stage, address, form)) for form in forms
    ]

    def one(carry: Any, item: Any) -> Any:
        address, real = item
        case = jnp.where(
            real, renumber(form_at(stage, address), {f: i for i, f in enumerate(forms)}), len(forms)
        )
        return jax.lax.switch(case, [*cases, lambda carry, _: (carry, zeros(outputs))], carry, address)

    def chunk(state: Any) -> Any:
        cursor, addresses, count = stage.pull(engine, key, state[0], jnp.int32(size), size)
        carry, stacked = jax.lax.scan(one, state[1], (addresses, engine.arange(size) < count))
        return (cursor, carry, count == size), stacked

    def unless_ended(state: Any, _: Any) -> Any:
        return jax.lax.cond(state[2], chunk, lambda state: (state, zeros(outputs, size)), state)

    state = *state, np.True_
    if stage.bound is None or stage.bound > MAX_INDEX:
        return jax.lax.while_loop(lambda state: state[2], lambda state: chunk(state)[0], state)[:2], None
    # Unlike while_loop, scan can be differentiated.
    state, stacked = jax.lax.scan(unless_ended, state, length=-(-stage.bound // size))
    return state[:2], jax.tree.map(
        lambda leaf: leaf.reshape(len(leaf) * size, *leaf.shape[2:])[: stage.length], stacked
    )
