"""A batch cut into parts, and a loop over them in which only one part's activations are alive."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.device import inside_jit
from jaxflow.core.errors import DataError
from jaxflow.core.keys import is_key
from jaxflow.train.aliases import Array, Batch, PyTree, State
from jaxflow.train.scoring.losses import shapes_text
from jaxflow.train.scoring.weights import leading_sizes
from jaxflow.train.trees import widened

# visit(carry, the part's number, the part) -> (carry, what to add up, what to keep of each part)
Visit = Callable[[State, Array, Batch], tuple[State, PyTree, PyTree]]


class Visited(NamedTuple):
    """What a loop over the parts gives."""

    carry: State
    total: PyTree  # in at least float32
    kept: list[PyTree]


class _Stack(NamedTuple):
    """Parts of one size, along a new leading axis."""

    numbers: np.ndarray
    columns: list[Array]  # None for a leaf that every part gets whole


def over_parts(visit: Visit, carry: State, batch: Batch, count: int) -> Visited:
    """Visit `count` parts of `batch` in order, or one for each row if it has fewer. Row i is in part i mod `count`."""
    leaves, structure = jax.tree.flatten(batch)

    def at(carry: State, number: Array, columns: list[Array]) -> tuple[State, PyTree, PyTree]:
        own = (whole if column is None else column for column, whole in zip(columns, leaves, strict=True))
        carry, amount, kept = visit(carry, number, structure.unflatten(own))
        return carry, jax.tree.map(lambda leaf: widened(jnp.asarray(leaf)), amount), kept

    visited = Visited(carry, None, [])
    for stack in _stacks(leaves, _rows(batch), count):
        visited = (_scanned if inside_jit() else _one_by_one)(at, visited, stack)
    return visited


def _rows(batch: Batch) -> int:
    sizes = set(leading_sizes(batch)) - {1}  # an axis of size 1 broadcasts over the rows
    if len(sizes) > 1:
        raise DataError(
            f"microbatches cuts a batch by rows, but the arrays of {shapes_text(batch)} have {sorted(sizes)} rows. "
            "Give each array a row for each example, and keep what all examples share in the model's state."
        )
    return sizes.pop() if sizes else 1


def _stacks(leaves: list[Array], rows: int, count: int) -> list[_Stack]:
    """The parts that have a row more than the others, and then the others. Nothing is padded."""
    size, longer = divmod(rows, count)

    def cut(leaf: Array, numbers: range) -> Array:
        if np.shape(leaf)[:1] != (rows,):
            return None
        # On a mesh each device keeps its own rows through this, as it would not if parts were runs of rows.
        grid = leaf[: size * count].reshape(size, count, *leaf.shape[1:])[:, numbers.start : numbers.stop]
        if numbers.start < longer:
            grid = jnp.concatenate([grid, leaf[None, size * count :]])
        return grid.swapaxes(0, 1)

    groups = range(longer), range(longer, count if size else longer)
    return [
        _Stack(np.array(numbers, np.int32), [cut(leaf, numbers) for leaf in leaves])
        for numbers in (groups if rows else [range(1)])
        if numbers
    ]


def _one_by_one(at: Callable, before: Visited, stack: _Stack) -> Visited:
    carry, total, kept = before
    for index in range(len(stack.numbers)):
        carry, amount, own = at(carry, *_row(stack, index))
        total, kept = amount if total is None else jax.tree.map(jnp.add, total, amount), [*kept, own]
    return Visited(carry, total, kept)


def _scanned(at: Callable, before: Visited, stack: _Stack) -> Visited:
    at = jax.jit(at, inline=True)  # so that the scan reuses the trace that tells its types
    like, amount, _ = jax.eval_shape(at, before.carry, *_row(stack, 0))
    total = jax.tree.map(jnp.zeros_like, amount) if before.total is None else before.total

    def turn(both: PyTree, part: _Stack) -> PyTree:
        carry, amount, kept = at(both[0], *part)
        return (carry, jax.tree.map(jnp.add, both[1], amount)), kept

    (carry, total), kept = jax.lax.scan(turn, (jax.tree.map(_typed_like, before.carry, like), total), stack)
    return Visited(carry, total, before.kept + [_row(kept, index) for index in range(len(stack.numbers))])


def _row(tree: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _typed_like(leaf: Array, like: jax.ShapeDtypeStruct) -> Array:
    """A scan's carry cannot change type, as a state does that starts as the integer 0, or under `shard_map`."""
    return leaf if is_key(leaf) else jnp.where(True, leaf, jnp.zeros_like(like)).astype(like.dtype)
