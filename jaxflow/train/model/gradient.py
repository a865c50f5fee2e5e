"""The gradient of a loss, and the variables that Flax updates through it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from optax import Params, Updates

from jaxflow.train.aliases import KeyPath
from jaxflow.train.model.model import Model
from jaxflow.train.model.scorer import Scored

LossOfParams = Callable[[Params], jax.Array]
LossOfModel = Callable[[Model], tuple[jax.Array, Scored]]

# Flax's float8 layers keep their scales in this collection, and return each one's next value as its gradient.
OVERWRITTEN = jax.tree_util.DictKey("_overwrite_with_gradient")


class Gradient(NamedTuple):
    """What one backward pass found."""

    value: jax.Array
    scored: Scored
    params: Updates  # for the optimiser
    overwritten: dict[KeyPath, jax.Array]  # the next values of such variables, by path in the model
    loss: LossOfParams  # for an optimiser that tries other parameters

    def updated(self, params: Params) -> Model:
        """The model after the step, given the optimiser's `params`."""
        return with_leaves(self.scored.model._with_trained(params), self.overwritten)


def differentiate(loss: LossOfModel, model: Model) -> Gradient:
    """The value and gradient of `loss` at `model`."""
    marked = overwritten_leaves(model)

    def at(params: Params, leaves: list[jax.Array]) -> tuple[jax.Array, Scored]:
        return loss(with_leaves(model._with_trained(params), dict(zip(marked, leaves, strict=True))))

    leaves = list(map(jnp.asarray, marked.values()))
    (value, scored), (gradients, nexts) = jax.value_and_grad(at, (0, 1), has_aux=True)(model._trained, leaves)
    # An objective may return a model with other parameters, but only its state is kept.
    scored = scored._replace(model=model.replace(state=scored.model.state))
    overwritten = dict(zip(marked, nexts, strict=True))
    return Gradient(value, scored, ascent(gradients), overwritten, lambda params: at(params, leaves)[0])


def ascent(gradients: Updates) -> Updates:
    """The direction in which the loss rises, which for a complex parameter is the conjugate of `jax.grad`."""
    return jax.tree.map(lambda leaf: leaf.conj() if jnp.iscomplexobj(leaf) else leaf, gradients)


def overwritten_leaves(model: Model) -> dict[KeyPath, jax.Array]:
    """The variables whose gradient is their next value, by path. They may be among the parameters or the state."""
    return {path: leaf for path, leaf in jax.tree.leaves_with_path(model) if OVERWRITTEN in path}


def with_leaves(model: Model, leaves: dict[KeyPath, jax.Array]) -> Model:
    return jax.tree.map_with_path(leaves.get, model) if leaves else model
