"""From where a run stands to a checkpoint, and back."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.core.errors import StateError
from jaxflow.core.processes import Processes
from jaxflow.core.tensor_files import require_storable
from jaxflow.core.thread_settings import ThreadSettings
from jaxflow.train.aliases import Array, Json, KeyPath, PyTree, Shapes, State
from jaxflow.train.checkpoint.backend import Snapshot, Wanted
from jaxflow.train.checkpoint.checkpoint import Checkpoint, backend_of, best_of
from jaxflow.train.checkpoint.digests import check_same_frozen, digest_of, frozen_by_name
from jaxflow.train.checkpoint.identity import RunIdentity, optimizer_signature
from jaxflow.train.checkpoint.leaves import (
    by_name,
    decode,
    encode,
    from_named,
    named_leaves,
    saved_state,
    signature_of,
)
from jaxflow.train.checkpoint.position import position_arrays, saved_position
from jaxflow.train.run.history import History
from jaxflow.train.scoring.totals import Totals
from jaxflow.train.state import DataPosition, TrainState, parted_state


class Moment(NamedTuple):
    """Where a run stands, besides what the device works out: its state, its history and the epoch's totals."""

    step: int
    epoch: int
    steps_in_epoch: int
    position: DataPosition | None
    callbacks: dict[str, PyTree]  # their states, by name
    logs: PyTree = None  # the logbook's state


class Resumer:
    """Saves the moments of one run, one at a time and in the background. A failure is raised by a later call."""

    def __init__(self, checkpoint: Checkpoint, identity: RunIdentity, processes: Processes) -> None:
        self.checkpoint, self.identity, self._processes = checkpoint, identity, processes
        self._backend = backend_of(checkpoint, processes)
        self._keep_best = best_of(checkpoint)
        self._best: Json = None  # the entry of the last snapshot that says which is the best so far
        self._frozen: dict[str, str] = {}  # the digests that are saved in place of frozen parameters
        self._pending: Future[None] | None = None

    def find(self, state: State) -> Snapshot | None:
        """Claim the folder, and give its latest snapshot. One from another run is refused."""
        stored = by_name(parted_state(state)[0], "state")
        require_storable(stored, "A checkpoint")
        self._frozen = {name: digest_of(array) for name, array in frozen_by_name(state).items()}
        processes, directory = self._processes, self.checkpoint.directory
        if processes.highest([not self._backend.claim()])[0]:
            processes.refuse(
                StateError(
                    f"Another run is using {directory}, and two would remove each other's checkpoints. "
                    "Give each run a folder of its own, or stop the other one."
                )
            )
        snapshot = self._backend.latest(Wanted(stored))
        step = snapshot.info["step"] if snapshot else -1
        if sum(processes.highest([step, -step])):
            processes.refuse(
                StateError(
                    f"The processes see different checkpoints in {directory}. It must be shared by all."
                )
            )
        if snapshot:
            self.identity.check_model(snapshot)
            check_same_frozen(snapshot.info.get("frozen", {}), self._frozen, snapshot.source)
            self._changes = self.identity.compare(snapshot, state, self.checkpoint.allow_changes)
        return snapshot

    def restore(self, snapshot: Snapshot, fresh: State) -> tuple[State, Moment, History]:
        """What is in the snapshot of `find`. `fresh` is the state that the run would have started from."""
        info, arrays = snapshot.info, snapshot.arrays
        if self._keep_best:
            self._best = info.get("best")
        state = saved_state(fresh, arrays)
        if isinstance(state, TrainState):
            state = state.replace(seed=fresh.seed, opt_state=self._optimizer_state(fresh, state, info))
        # Saved buffers hold what the old functions made, so in a changed pipeline the place is found by counting.
        position = saved_position(arrays, recount=self._changes.pipeline)
        steps = info["steps_in_epoch"]
        if self._changes.order:  # A position in another order means nothing, so its pass starts again.
            steps, position = 0, position._replace(feed=None) if position and position.counts_passes else None
        callbacks = {name: decode(value, arrays) for name, value in info["callbacks"].items()}
        return (
            state,
            Moment(info["step"], info["epoch"], steps, position, callbacks, decode(info.get("logs"), arrays)),
            decode(info["history"], arrays),
        )

    def save(
        self,
        state: State,
        moment: Moment,
        totals: Totals | None,
        batch: Shapes,
        history: Callable[[], History | None],
    ) -> None:
        """Start writing, with no wait for the device. `history` is called later, and None from it calls this off."""
        arrays = named_leaves(parted_state(state)[0], "state") | named_leaves(totals, "totals")
        arrays |= position_arrays(moment.position) if moment.position else {}
        states = {name: each for name, each in moment.callbacks.items() if each is not None}
        info = {
            "step": moment.step,
            "epoch": moment.epoch,
            "steps_in_epoch": moment.steps_in_epoch,
            "callbacks": {name: encode(each, f"callbacks.{name}", arrays) for name, each in states.items()},
            "totals": signature_of(totals, "totals"),
            "frozen": self._frozen,
            "logs": encode(moment.logs, "logs", arrays),
        } | self.identity.record(state, batch)

        settings = ThreadSettings()

        def complete(copies: dict[str, Array]) -> Snapshot | None:
            with settings.applied():
                if (found := history()) is None:
                    return None
                if self._keep_best:
                    self._best = info["best"] = self._keep_best.after(self._best, info, found)
                return Snapshot(info | {"history": encode(found, "history", copies)}, copies)

        self._finish()
        self._pending = self._backend.save(arrays, complete)

    def poll(self) -> None:
        """Raise if the last write has failed, without waiting for it."""
        if self._pending is not None and self._pending.done():
            self._finish()

    def wait(self) -> None:
        """Return, on every process, once the last checkpoint is on disk."""
        self._finish()
        self._processes.highest([0])

    def close(self) -> None:
        self._backend.close()

    def _finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _optimizer_state(self, fresh: TrainState, restored: TrainState, info: Json) -> State:
        """A changed optimiser keeps the saved moments if they fit it, but not injected hyperparameters."""
        if not self._changes.optimizer:
            return restored.opt_state
        if info["optimizer"] != optimizer_signature(fresh):
            return fresh.opt_state

        def choose(path: KeyPath, new: Array, old: Array) -> Array:
            return new if jax.tree_util.GetAttrKey("hyperparams") in path else old

        return jax.tree.map_with_path(choose, fresh.opt_state, restored.opt_state)


def saved_totals(snapshot: Snapshot, empty: Totals) -> Totals:
    """The totals of the epoch that was under way. If its figures have changed, they start from `empty`."""
    fits = signature_of(empty, "totals").keys() == snapshot.info["totals"].keys()
    totals = from_named(empty, snapshot.arrays, "totals") if fits else empty
    totals = jax.tree.map(lambda total, like: total.astype(like.dtype), totals, empty)
    return totals._replace(steps=np.int32(snapshot.info["steps_in_epoch"]))
