"""What a checkpoint holds, and whether it belongs to this run."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxflow.core.errors import StateError
from jaxflow.core.storage import Stored
from jaxflow.data.identity import difference, pipeline_identity
from jaxflow.train.checkpoint import Checkpoint, Writer, newest
from jaxflow.train.leaves import decode, encode, from_named, named_leaves, outline_difference, outline_of
from jaxflow.train.program import shapes_of
from jaxflow.train.state import TrainState

if TYPE_CHECKING:
    from jaxflow.train.training import Training

# describe(shapes of the state, shapes of a batch) -> {"optimizer" or "step": {"program": ..., setting: ...}}
Describe = Callable[[Any, Any], dict[str, dict[str, Any]]]


class Resumer:
    """Saves a `Training` to a `Checkpoint`, and restores it."""

    def __init__(self, checkpoint: Checkpoint, training: "Training", describe: Describe) -> None:
        self.checkpoint, self.training, self.describe = checkpoint, training, describe
        state = training.stepper.state
        self.model = outline_of(state.model, "state.model") if _is_fit(state) else outline_of(state, "state")
        self.identity: dict[str, dict[str, Any]] = {
            "seed": {"seed": training.seed},
            "data": {
                "program": pipeline_identity(training.data),
                "steps_per_epoch": training.steps_per_epoch,
            },
        }
        self.batch: Any = None  # the shapes that the programs in `identity` were traced for
        self.changed: set[str] = set()
        self.writer: Writer | None = None

    def find(self) -> tuple[Path, Stored] | None:
        """The checkpoint to resume from. One from another run is refused before anything is written."""
        place, directory = self.training.place, self.checkpoint.directory
        found = newest(directory)
        if len(set(place.gather(found[1].info["step"] if found else -1))) > 1:
            raise StateError(
                f"The processes see different checkpoints in {directory}. It must be shared by all."
            )
        if found:
            self._check(*found)
        if place.is_leader:
            self.writer = Writer(self.checkpoint)
        return found if found and found[1].info["epoch"] >= self.training.epoch else None

    def restore(self, stored: Stored) -> None:
        training, info, arrays = self.training, stored.info, stored.arrays
        stepper, fresh = training.stepper, training.stepper.state
        state = from_named(fresh, arrays, "state")
        if _is_fit(state):
            state = state.replace(seed=fresh.seed, opt_state=self._optimizer_state(fresh, state, info))
            if not any(name.startswith("state.ema") for name in arrays):
                state = state.replace(ema=from_named(fresh.ema, arrays, "state.model.params"))
        stepper.state = training.place.put(state, like=fresh)
        training.epoch, training.history = info["epoch"], decode(info["history"], arrays)
        training.steps_before = training.saved_at = info["step"]
        for name, callback in training.hooks.named().items():
            if name in info["callbacks"]:
                callback.set_state(decode(info["callbacks"][name], arrays))
        # A position in other data means nothing, so the epoch that was under way starts again.
        if self.changed & {"data", "seed"}:
            return
        training.position = info["position"]
        if info["steps_in_epoch"]:
            empty = stepper.prepare(self.batch).totals
            fits = outline_of(empty, "totals") == info["totals"]
            totals = from_named(empty, arrays, "totals") if fits else empty
            stepper.totals = training.place.put(totals._replace(steps=np.int32(info["steps_in_epoch"])))
            stepper.steps = info["steps_in_epoch"]
            training.steps_before -= stepper.steps

    def save(self) -> None:
        """Take a copy of everything now, to be written while training goes on."""
        training, stepper = self.training, self.training.stepper
        if self.batch is None:
            self._describe(stepper.batch)
        if stepper.totals is not None:
            stepper.program.result(stepper.totals)  # raises if a step met bad data
        arrays = named_leaves(training.copy_state(), "state") | named_leaves(stepper.totals, "totals")
        states = {name: callback.get_state() for name, callback in training.hooks.named().items()}
        has_position = stepper.steps or training.cursor.runs_on
        info = {
            "step": training.step,
            "epoch": training.epoch,
            "steps_in_epoch": stepper.steps,
            "position": json.loads(json.dumps(training.cursor.get_state())) if has_position else None,
            "history": encode(training.history, "history", arrays),
            "callbacks": {
                name: encode(s, f"callbacks.{name}", arrays) for name, s in states.items() if s is not None
            },
            "model": self.model,
            "optimizer": self._optimizer_outline(stepper.state),
            "totals": outline_of(stepper.totals, "totals"),
            "batch": [[list(leaf.shape), str(leaf.dtype)] for leaf in jax.tree.leaves(self.batch)],
            "identity": self.identity,
        }
        if self.writer is not None:
            self.writer.write(training.step, training.epoch, info, arrays)

    def poll(self) -> None:
        if self.writer is not None:
            self.writer.poll()

    def wait(self) -> None:
        """Return, on every process, once the last checkpoint is on disk."""
        if self.writer is not None:
            self.writer.wait()
        self.training.place.gather(0)

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()

    def _describe(self, batch: Any) -> None:
        self.batch = batch
        self.identity |= json.loads(json.dumps(self.describe(shapes_of(self.training.stepper.state), batch)))

    def _check(self, path: Path, stored: Stored) -> None:
        if found := outline_difference(stored.info["model"], self.model):
            raise StateError(f"{path} was saved for another model: {found} Use a new folder for a new run.")
        self._compare(path, stored.info["identity"], ("seed", "data"))
        specs, structure = jax.tree.flatten(self.training.data.element_spec)
        if len(specs) == len(stored.info["batch"]):
            saved = zip(specs, stored.info["batch"], strict=True)
            self._describe(structure.unflatten(_shape(spec, *leaf) for spec, leaf in saved))
            self._compare(path, stored.info["identity"], ("optimizer", "step"))

    def _compare(self, path: Path, saved: dict[str, Any], parts: tuple[str, ...]) -> None:
        for part in parts:
            if found := _part_difference(saved.get(part, {}), self.identity.get(part, {})):
                if part not in self.checkpoint.allow_changes:
                    allowed = sorted({*self.checkpoint.allow_changes, part})
                    raise StateError(
                        f"{path} is from a run whose {part} differs: {found}. Use a new folder for a new "
                        f"run.\n    to resume all the same:  jf.Checkpoint(..., allow_changes={allowed})"
                    )
                self.changed.add(part)

    def _optimizer_outline(self, state: Any) -> dict[str, str] | None:
        return outline_of(state.opt_state, "opt_state") if _is_fit(state) else None

    def _optimizer_state(self, fresh: TrainState, restored: TrainState, info: Any) -> Any:
        """A changed optimiser keeps the saved moments if they fit it, but not injected hyperparameters."""
        if "optimizer" not in self.changed:
            return restored.opt_state
        if info["optimizer"] != self._optimizer_outline(fresh):
            return fresh.opt_state

        def choose(path: Any, new: Any, old: Any) -> Any:
            return new if jax.tree_util.GetAttrKey("hyperparams") in path else old

        return jax.tree.map_with_path(choose, fresh.opt_state, restored.opt_state)


def _is_fit(state: Any) -> bool:
    return isinstance(state, TrainState)


def _shape(spec: Any, sizes: list[int], dtype: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(sizes), spec.dtype if dtype.startswith("key") else np.dtype(dtype))


def _part_difference(saved: dict[str, Any], current: dict[str, Any]) -> str | None:
    for name in {**saved, **current}:
        before, now = saved.get(name), current.get(name)
        if name == "program" and before is not None and now is not None:
            if found := difference(before, now):
                return found
        elif before != now:
            return (
                "it was saved by other code"
                if name == "program"
                else f"{name} was {before}, and is now {now}"
            )
    return None
