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
    branching = jax.custom_batching.sequential_vmap(functools.partial(_branching, operations))
    return jax.lax.platform_dependent(image, choices, settings, cpu=branching, default=selecting)


@apply_chosen.defjvp
def _derivative(operations: Sequence[Operation], primals: Element, tangents: Element) -> Element:
    # JAX cannot run a function with its own vmap rule backwards.
    return jax.jvp(functools.partial(_selecting, operations), primals, tangents)


def _branching(
    operations: Sequence[Operation], image: jax.Array, choices: jax.Array, settings: Element
) -> jax.Array:
    def step(image: jax.Array, given: Element) -> tuple[jax.Array, None]:
        return jax.lax.switch(given[0], (*operations, _never_chosen), image, given[1]), None

    return jax.lax.scan(step, image, (choices, settings))[0]


def _never_chosen(image: jax.Array, _: Element) -> jax.Array:
    """XLA compiles a loop over small images into one kernel, at under half the speed, unless it holds a sort."""
    return jax.lax.sort(image, 0)


def _selecting(
    operations: Sequence[Operation], image: jax.Array, choices: jax.Array, settings: Element
) -> jax.Array:
    def step(image: jax.Array, given: Element) -> tuple[jax.Array, None]:
        return jax.lax.select_n(given[0], *(operation(image, given[1]) for operation in operations)), None

    return jax.lax.scan(step, image, (choices, settings), unroll=True)[0]
