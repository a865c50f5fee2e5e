"""What a checkpoint holds, and whether it belongs to this run."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxflow.core.errors import StateError
from jaxflow.core.nesting import parse_json
from jaxflow.core.storage import Stored, require_storable
from jaxflow.data.saved.changes import Comparison, same_order
from jaxflow.data.saved.identity import pipeline_identity
from jaxflow.train.checkpoint.checkpoint import Checkpoint, Writer, newest
from jaxflow.train.checkpoint.leaves import (
    by_name,
    decode,
    encode,
    from_named,
    named_leaves,
    outline_difference,
    outline_of,
)
from jaxflow.train.run.program import shapes_of
from jaxflow.train.state import TrainState

if TYPE_CHECKING:
    from jaxflow.train.run.training import Training

# describe(shapes of the state, shapes of a batch) -> {"optimizer" or "step": {"program": ..., setting: ...}}
Describe = Callable[[Any, Any], dict[str, dict[str, Any]]]


class Resumer:
    """Saves a `Training` to a `Checkpoint`, and restores it."""

    def __init__(self, checkpoint: Checkpoint, training: "Training", describe: Describe) -> None:
        self.checkpoint, self.training, self.describe = checkpoint, training, describe
        state = training.stepper.state
        require_storable(by_name(state, "state"), "A checkpoint")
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
        self.same_pipeline = True
        self.writer: Writer | None = None

    def find(self) -> tuple[Path, Stored] | None:
        """The checkpoint to resume from. One from another run is refused before anything is written."""
        place, directory = self.training.place, self.checkpoint.directory
        if place.is_leader:
            self.writer = Writer(self.checkpoint)
        if not all(place.gather(self.writer is None or self.writer.has_folder)):
            raise StateError(
                f"Another run is using {directory}, and two would remove each other's checkpoints. "
                "Give each run a folder of its own, or stop the other one."
            )
        found = newest(directory)
        if len(set(place.gather(found[1].info["step"] if found else -1))) > 1:
            raise StateError(
                f"The processes see different checkpoints in {directory}. It must be shared by all."
            )
        if found:
            self._check(*found)
        if self.writer is not None:
            self.writer.clear_partials()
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
        if info["identity"]["data"]["program"]["spec"] != self.identity["data"]["program"]["spec"]:
            self.batch = None  # The saved shapes served only to compare the programs.
        # A position in another order means nothing, so the epoch that was under way starts again.
        if not self._keeps_order(info["identity"]):
            return
        training.position = self._position(stored)
        # An epoch that is already longer than a new steps_per_epoch is counted afresh from here.
        if 0 < info["steps_in_epoch"] <= (training.steps_per_epoch or info["steps_in_epoch"]):
            empty = stepper.prepare(self._first_batch() if self.batch is None else self.batch).totals
            fits = outline_of(empty, "totals").keys() == info["totals"].keys()
            totals = from_named(empty, arrays, "totals") if fits else empty
            totals = jax.tree.map(lambda total, like: total.astype(like.dtype), totals, empty)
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
        if stepper.steps or training.cursor.runs_on:
            # Buffered elements can outgrow the 100 MB that safetensors allows its metadata.
            buffer = bytearray()
            text = json.dumps(training.cursor.get_state(buffer)).encode()
            arrays["position.json"] = np.frombuffer(text, np.uint8)
            arrays["position.buffer"] = np.frombuffer(buffer, np.uint8)
        info = {
            "step": training.step,
            "epoch": training.epoch,
            "steps_in_epoch": stepper.steps,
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
        saved, comparison = stored.info["identity"], Comparison(self.training.data)
        for part in ("seed", "data"):
            self._judge(path, part, comparison.of(part, saved[part], self.identity[part]))
        self.same_pipeline = not comparison.pipeline_differs
        specs, structure = jax.tree.flatten(self.training.data.element_spec)
        if len(specs) == len(stored.info["batch"]):
            leaves = zip(specs, stored.info["batch"], strict=True)
            self._describe(structure.unflatten(_shape(spec, *leaf) for spec, leaf in leaves))
            for part in ("optimizer", "step"):
                self._judge(path, part, comparison.of(part, saved.get(part, {}), self.identity.get(part, {})))
        moments = self._optimizer_outline(self.training.stepper.state)
        if found := outline_difference(stored.info["optimizer"] or {}, moments or {}):
            self._judge(path, "optimizer", found.removesuffix("."))
        allowed = self.checkpoint.allow_changes
        self.changed |= allowed & comparison.doubts.keys() & {"optimizer"}
        if doubts := [doubt for part, doubt in comparison.doubts.items() if part not in allowed]:
            warnings.warn(
                f"Resuming from {path}, though not everything could be compared. {' '.join(doubts)} "
                "If this is not the same run, stop it and use a new folder.",
                stacklevel=6,
            )

    def _judge(self, path: Path, part: str, change: str | None) -> None:
        if change is None:
            return
        if part not in self.checkpoint.allow_changes:
            allowed = sorted({*self.checkpoint.allow_changes, part})
            raise StateError(
                f"{path} is from a run whose {part} differs: {change}. Use a new folder for a new "
                f"run.\n    to resume all the same:  jf.Checkpoint(..., allow_changes={allowed})"
            )
        self.changed.add(part)

    def _keeps_order(self, saved: dict[str, Any]) -> bool:
        if "seed" in self.changed and self.training.data._is_random:
            return False
        return self.same_pipeline or same_order(saved["data"]["program"], self.identity["data"]["program"])

    def _first_batch(self) -> Any:
        self.training.cursor.start(0)
        segment = self.training.cursor.next(1)
        assert segment is not None  # The order is that of a run which had batches.
        return self.training.stepper.program.batch_shapes(segment.batches)

    def _position(self, stored: Stored) -> dict[str, Any] | None:
        position = stored.info.get("position")  # where version 1 has it
        if "position.json" in stored.arrays:
            position = parse_json(stored.arrays["position.json"].tobytes(), "A checkpoint's position")
            position["buffer"] = stored.arrays["position.buffer"]
        if position is None or self.same_pipeline:
            return position
        # Saved buffers hold what the old functions made, so the place is found again by counting.
        return {"pass": position["pass"], "count": position["feed"]["position"]}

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
