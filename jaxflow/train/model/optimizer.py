"""An optax optimiser as a `Trainer` uses it, with what the unusual ones expect of their loop."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Sharding
from optax import OptState, Params, Updates

from jaxflow.core.device import is_traced
from jaxflow.core.errors import UsageError, shown
from jaxflow.core.meshes import chosen_sharding, in_device_memory, is_offloaded
from jaxflow.train.aliases import Array, KeyPath
from jaxflow.train.model.gradient import Gradient, LossOfParams, ascent
from jaxflow.train.trees import nodes_of


class _Lookahead(NamedTuple):
    """The state of `optax.lookahead` with its slow weights. The model holds the fast ones."""

    inner: optax.LookaheadState
    slow: Params


class Optimizer:
    """Makes updates, and knows the point at which the model should be scored."""

    def __init__(self, optimizer: Any) -> None:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise UsageError(
                f"optimizer must be an optax optimiser, such as optax.adam(1e-3), not {shown(optimizer)}."
            )
        if isinstance(getattr(optimizer.update, "__self__", None), optax.MultiSteps):
            # It passes extra arguments on, but its type does not say so.
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        self._looks_ahead = getattr(optimizer.init, "__module__", None) == optax.lookahead.__module__
        self._optax = optax.with_extra_args_support(optimizer)

    def user_functions(self) -> list[Any]:
        """The functions that the optimiser is made of, among them any schedule."""
        found: list[Any] = [self._optax.update]
        for function in found:
            held = _unpacked(_held_by(function))
            found += [each for each in held if callable(each) and not any(each is seen for seen in found)]
        return found

    def init(self, params: Params) -> OptState:
        """The first state. What it holds for a parameter in the host's memory is there too."""
        offloaded = {} if is_traced(params) else _offloaded(params)
        if not offloaded:
            return self._init(params)
        # JAX's zeros_like fails on such a parameter.
        near = jax.tree.map_with_path(lambda path, x: in_device_memory(x) if path in offloaded else x, params)
        return offloaded_with(params, self._init(near), jax.device_put)

    def _init(self, params: Params) -> OptState:
        if self._looks_ahead:
            inner = self._optax.init(optax.LookaheadParams.init_synced(params))
            _check_supported(inner.fast_state)
            if nodes_of(inner, optax.contrib.ScheduleFreeState):
                raise UsageError("lookahead and schedule_free both average the weights. Use one of them.")
            return _Lookahead(inner, jax.tree.map(jnp.copy, params))
        state = self._optax.init(params)
        _check_supported(state)
        return state

    def update(
        self, gradients: Updates, state: OptState, params: Params, value: jax.Array, loss: LossOfParams
    ) -> tuple[Updates, OptState]:
        """The optimiser's own updates, and its next state. `value` is `loss(params)`."""
        if self._looks_ahead:
            return self._look_ahead(gradients, state, params, jnp.float32(1))
        # Line searches and Polyak steps need these; other optimisers ignore them, but SAM rejects them.
        extra: dict[str, Any] = {"value": value, "grad": gradients, "value_fn": loss}
        if nodes_of(state, optax.contrib.SAMState):
            extra = {"grad_fn": lambda params, _: ascent(jax.grad(loss)(params))}
        return self._call(gradients, state, params, **extra)

    def step(self, found: Gradient, state: OptState, params: Params, scale: Array) -> tuple[Params, OptState]:
        """The parameters and state after the update from `found`, multiplied by `scale`."""
        if self._looks_ahead:
            updates, after = self._look_ahead(found.params, state, params, scale)
            return optax.apply_updates(params, updates), after

        def damp(old: OptState, new: OptState) -> OptState:
            # The scored point lies on the line through the parameters and z, so both must slow down.
            if not _is_schedule_free(new):
                return new
            z = jax.tree.map(lambda a, b: b + (scale - 1).astype(b.dtype) * (b - a), old.z, new.z)
            return new._replace(z=z)

        updates, after = self.update(found.params, state, params, found.value, found.loss)
        if nodes_of(state, optax.contrib.ScheduleFreeState):
            after = jax.tree.map(damp, state, after, is_leaf=_is_schedule_free)
        updates = jax.tree.map(lambda update: update * scale.astype(update.dtype), updates)
        return optax.apply_updates(params, updates), after

    def scored_params(self, state: OptState, params: Params) -> Params | None:
        """The weights to score and keep, if they are not those at which gradients are taken."""
        if self._looks_ahead:
            return state.slow
        scored = None
        for part in nodes_of(state, optax.contrib.ScheduleFreeState):
            scored = _schedule_free_point(part, params if scored is None else scored)
        return scored

    def updates_made(self, state: OptState) -> jax.Array | None:
        """How many updates `optax.MultiSteps` has let through. None if there is none, and each step is one."""
        counts = [part.gradient_step for part in nodes_of(state, optax.MultiStepsState)]
        return functools.reduce(jnp.maximum, counts) if counts else None

    def _call(
        self, gradients: Updates, state: OptState, params: Params, **extra: Any
    ) -> tuple[Updates, OptState]:
        try:
            return self._optax.update(gradients, state, params, **extra)
        except (TypeError, ValueError) as error:
            if not any(words in str(error) for words in ("keyword", "must be provided", "obj_fn")):
                raise
            raise UsageError(
                f"The optimiser did not get the arguments that it needs: {error}\n"
                "A Trainer gives it value=, grad= and value_fn=, which lookahead drops, as does a chain "
                "around MultiSteps. Put MultiSteps outermost, or write the step yourself for jf.loop."
            ) from error

    def _look_ahead(
        self, gradients: Updates, state: _Lookahead, fast: Params, scale: jax.Array
    ) -> tuple[Updates, _Lookahead]:
        # Scaling lookahead's result would part the two sets of weights. So scale the fast optimiser's step:
        # adding `extra` to it is the same as taking `extra` from the slow weights for this update.
        never_syncs = state.inner._replace(steps_since_sync=jnp.int32(-1))
        own = self._call(gradients, never_syncs, optax.LookaheadParams(fast, state.slow))[0].fast
        extra = jax.tree.map(lambda update: (scale - 1).astype(update.dtype) * update, own)
        shifted = optax.LookaheadParams(fast, optax.tree.sub(state.slow, extra))
        updates, inner = self._call(gradients, state.inner, shifted)
        slow = optax.apply_updates(state.slow, updates.slow)
        return optax.tree.add(updates.fast, extra), _Lookahead(inner, slow)


def _held_by(function: object) -> list[Any]:
    """What one of optax's functions or methods was built from."""
    if inspect.ismethod(function):
        return list(getattr(function.__self__, "__dict__", {}).values())
    if inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith("optax"):
        return [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    return []


def _unpacked(value: object) -> Iterator[Any]:
    """The items of nested containers. Unlike a pytree's, a dict's keys need not be sortable."""
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _unpacked(item)
    else:
        yield value


def _is_schedule_free(node: OptState) -> bool:
    return isinstance(node, optax.contrib.ScheduleFreeState)


def _schedule_free_point(state: OptState, params: Params) -> Params:
    def point(z: Array, param: Array) -> Array:
        if isinstance(z, optax.MaskedNode):  # another part of the optimiser trains this one
            return param
        return optax.contrib.schedule_free_eval_params(state._replace(z=z), param).astype(param.dtype)

    try:
        return jax.tree.map(point, state.z, params, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(
            "schedule_free is inside a wrapper that rearranges the parameters, so the point at which to "
            "score the model cannot be found. Put that wrapper inside schedule_free."
        ) from error


def _check_supported(state: OptState) -> None:
    if nodes_of(state, optax.LookaheadState):
        raise UsageError(
            "optax.lookahead must be the outermost part of an optimiser.\n"
            "    write:  optax.lookahead(optax.chain(...), sync_period, slow_step_size)"
        )
    if any(part.cache is not None for part in nodes_of(state, optax.contrib.SAMState)):
        raise UsageError(
            "Between its updates, this form of SAM leaves the model at an adversarial point, where it would "
            "be scored and saved.\n    write:  optax.contrib.sam(..., opaque_mode=True)"
        )
    if nodes_of(state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise UsageError(
            "This optimiser needs a gradient for each example, and a Trainer computes the batch's. Write "
            "the step yourself, with jax.vmap(jax.grad(...)), and give it to jf.loop."
        )


def offloaded_with(params: Params, state: OptState, put: Callable[[Array, Sharding], Array]) -> OptState:
    """`state`, where each leaf that belongs to a parameter in the host's memory is `put` there too."""
    offloaded = _offloaded(params)

    def offload(path: KeyPath, leaf: Array) -> Array:
        owners = (offloaded.get(path[start:]) for start in range(len(path) + 1))
        owner = next((each for each in owners if each is not None and each.shape == leaf.shape), None)
        return leaf if owner is None else put(leaf, owner.sharding)

    return jax.tree.map_with_path(offload, state)


def _offloaded(params: Params) -> dict[KeyPath, Array]:
    leaves = jax.tree.leaves_with_path(params)
    return {path: leaf for path, leaf in leaves if is_offloaded(chosen_sharding(leaf))}
