"""Applying operations that each image chooses for itself.

Under `vmap`, a `switch` runs every branch on every image. A GPU has the room for that, and would have to wait for
the host at a real branch. A CPU is several times as fast if it takes the images in turn and runs only what each chose.
"""

import functools
from collections.abc import Callable, Sequence

import jax

from jaxflow.core.aliases import Element

# Takes an image and the settings of a step, and gives an image of the same shape and dtype.
Operation = Callable[[jax.Array, Element], jax.Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def apply_chosen(
    operations: Sequence[Operation], image: jax.Array, choices: jax.Array, settings: Element
) -> jax.Array:
    """`image` after `operations[choices[i]]` for each step i, with row i of `settings`."""
    selecting = functools.partial(_selecting, operations)
    if len(operations) == 1:
        return selecting(image, choices, settings)
    branching = functools.partial(_branching, operations)
    return jax.lax.platform_dependent(image, choices, settings, cpu=branching, default=selecting)


@apply_chosen.defjvp
def _derivative(operations: Sequence[Operation], primals: Element, tangents: Element) -> Element:
    # JAX cannot run a function with its own vmap rule backwards.
    return jax.jvp(functools.partial(_selecting, operations), primals, tangents)


def _branching(
    operations: Sequence[Operation], image: jax.Array, choices: jax.Array, settings: Element
) -> jax.Array:
    """On a stack of one image. `vmap` makes the stack taller."""
    stacked = jax.custom_batching.custom_vmap(functools.partial(_in_turn, operations))

    @stacked.def_vmap
    def taller(size: int, is_mapped: Element, *stacks: Element) -> tuple[jax.Array, bool]:
        def merged(stack: jax.Array, mapped: bool) -> jax.Array:
            return jax.lax.collapse(stack if mapped else jax.lax.broadcast(stack, [size]), 0, 2)

        images = stacked(*jax.tree.map(merged, list(stacks), is_mapped))
        return images.reshape(size, *stacks[0].shape[is_mapped[0] :]), True

    return stacked(*jax.tree.map(lambda leaf: leaf[None], (image, choices, settings)))[0]


def _in_turn(
    operations: Sequence[Operation], images: jax.Array, choices: jax.Array, settings: Element
) -> jax.Array:
    """One loop over every step of every image. On small images, a loop inside a loop takes nearly twice as long."""
    steps = choices.shape[1]
    choices, settings = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), (choices, settings))

    def branch(operation: Operation, image: jax.Array, turn: jax.Array) -> jax.Array:
        return operation(image, jax.tree.map(lambda leaf: _row(leaf, turn), settings))

    def step(turn: jax.Array, images: jax.Array) -> jax.Array:
        branches = [functools.partial(branch, each) for each in (*operations, _never_chosen)]
        row = jax.lax.div(turn, steps)
        image = jax.lax.switch(_row(choices, turn), branches, _row(images, row), turn)
        return jax.lax.dynamic_update_index_in_dim(images, image, row, 0, allow_negative_indices=False)

    return jax.lax.fori_loop(0, len(choices), step, images) if len(images) else images


def _row(stack: jax.Array, row: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, row, keepdims=False, allow_negative_indices=False)


def _never_chosen(image: jax.Array, _: Element) -> jax.Array:
    """XLA compiles a loop over small images into one kernel, at under half the speed, unless it holds a sort."""
    return jax.lax.sort(image, 0)


def _selecting(
    operations: Sequence[Operation], image: jax.Array, choices: jax.Array, settings: Element
) -> jax.Array:
    def step(image: jax.Array, given: Element) -> tuple[jax.Array, None]:
        return jax.lax.select_n(given[0], *(operation(image, given[1]) for operation in operations)), None

    return jax.lax.scan(step, image, (choices, settings), unroll=True)[0]
