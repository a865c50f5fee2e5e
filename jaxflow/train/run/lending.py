"""Showing the state to callbacks without a copy, though each dispatch donates it."""

import sys
import weakref
from collections.abc import Callable, Hashable

import jax

from jaxflow.core.errors import UsageError
from jaxflow.core.keys import is_key
from jaxflow.train.aliases import Array, State
from jaxflow.train.checkpoint.digests import digest_of
from jaxflow.train.checkpoint.leaves import by_name, signature_difference, signature_of
from jaxflow.train.run.placement import Place, Placement
from jaxflow.train.run.stepper import Stepper
from jaxflow.train.state import frozen_leaves


class Lender:
    """Lends a stepper's own arrays. Before the next dispatch, the stepper gets copies of those that were kept.

    `stepper.state` must be the run's only reference to them. Frozen parameters are not donated, so never copied.
    """

    def __init__(self, stepper: Stepper, placement: Placement) -> None:
        self._stepper, self._placement = stepper, placement
        self._platform = placement.platform
        self._is_lent = False
        self._foreign: dict[int, Place] = {}  # the leaves that came from outside, and where each belongs
        self._frozen: set[int] = set()
        # Arrays that are known to share no buffer with the state.
        self._apart = weakref.WeakValueDictionary({id(x): x for x in jax.live_arrays(self._platform)})

    def start(self, make: Callable[[], State]) -> None:
        """Give the stepper a copy of what `make` returns."""
        self._stepper.state = make()
        self._frozen = frozen_leaves(self._stepper.state)
        self._foreign = dict(enumerate(map(self._placement.place_of, jax.tree.leaves(self._stepper.state))))
        self.reclaim()

    def lend(self) -> State:
        self._is_lent = True
        return self._placement.for_caller(self._stepper.state)

    def replace(self, state: State) -> None:
        """Put `state` in the place of the stepper's. Drop it, and then call `reclaim`."""
        current = self._stepper.state
        if jax.tree.structure(state) != jax.tree.structure(current):
            raise UsageError(f"A hook may return None or a changed state, not {jax.tree.structure(state)}.")
        if difference := signature_difference(signature_of(current, "state"), signature_of(state, "state")):
            raise UsageError(f"A hook must keep the shapes and dtypes of the state: {difference}")
        olds, (news, structure) = jax.tree.leaves(current), jax.tree.flatten(state)
        places = {n: self._placement.place_of(old) for n, old in enumerate(olds) if news[n] is not old}
        for n in sorted(self._frozen & places.keys()):
            if digest_of(self._placement.move(news[n], places.pop(n), copy=False)) != digest_of(olds[n]):
                raise UsageError(
                    f"A hook changed {list(by_name(state, 'state'))[n]}, which train_only has frozen. Change it "
                    "before the run, or train it too."
                )
            news[n] = olds[n]
        self._stepper.state, self._foreign = structure.unflatten(news), places

    def reclaim(self) -> None:
        """Make the state safe to donate."""
        if not (self._is_lent or self._foreign):
            return
        leaves, structure = jax.tree.flatten(self._stepper.state)
        self._stepper.state = None
        if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves):
            raise UsageError(
                "An array of the state has been donated or deleted, and the run needs it.\n"
                "    donate a copy:  jax.tree.map(jnp.copy, state)"
            )
        kept = self._kept(leaves) if self._is_lent else []
        places = {n: self._placement.place_of(leaves[n]) for n in kept} | self._foreign
        # Each original is dropped before the next is copied. The model goes last, since its owner keeps it.
        for n in sorted(places, reverse=True):
            leaves[n] = self._placement.move(leaves[n], places[n], n not in self._frozen).block_until_ready()
        self._stepper.state, self._is_lent, self._foreign = structure.unflatten(leaves), False, {}

    def _kept(self, leaves: list[Array]) -> list[int]:
        """The leaves that somebody else refers to, or that a new array may be a view of."""
        own = set(map(id, leaves))
        new = [x for x in jax.live_arrays(self._platform) if id(x) not in own and id(x) not in self._apart]
        viewed = set(map(_buffer_kind, new))
        leaves.append(object())
        *references, unshared = map(sys.getrefcount, leaves)
        leaves.pop()
        kept = [
            n
            for n, leaf in enumerate(leaves)
            if n not in self._foreign
            and n not in self._frozen
            and (references[n] > unshared or is_key(leaf) or _buffer_kind(leaf) in viewed)
        ]
        self._apart.update((id(x), x) for x in (*new, *(leaves[n] for n in kept)))
        return kept


def _buffer_kind(array: jax.Array) -> Hashable:
    """What an array has in common with any view of it, as from `jax.device_put` or `addressable_shards`."""
    return array.dtype, array.sharding.shard_shape(array.shape), array.sharding.memory_kind
