"""What a checkpoint records of its run, and whether the run that finds it is the same."""

import json
import warnings
from collections.abc import Callable, Set
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.core.errors import StateError
from jaxflow.core.spec import Spec
from jaxflow.data.dataset import Dataset
from jaxflow.data.saved.changes import Comparison, same_order
from jaxflow.data.saved.identity import pipeline_identity
from jaxflow.data.saved.states import weights_passed
from jaxflow.train.aliases import Json, Shapes, State
from jaxflow.train.checkpoint.backend import Snapshot
from jaxflow.train.checkpoint.leaves import signature_difference, signature_of
from jaxflow.train.checkpoint.position import saved_position
from jaxflow.train.state import TrainState
from jaxflow.train.trees import shapes_of

# describe(shapes of the state, shapes of a batch) -> {"optimizer" or "step": {"program": ..., setting: ...}}
Describe = Callable[[Shapes, Shapes], Json]


class Changes(NamedTuple):
    """What differs from the saved run, of the things that were allowed to."""

    optimizer: bool
    pipeline: bool
    order: bool


class RunIdentity:
    """The model, seed and data of a run and, once the shapes of a batch are known, its optimiser and step."""

    def __init__(
        self, state: State, data: Dataset, seed: int, steps_per_epoch: int | None, describe: Describe
    ) -> None:
        self._data, self._describe = data, describe
        is_fit = isinstance(state, TrainState)
        self._model = signature_of(state.model, "state.model") if is_fit else signature_of(state, "state")
        self.pipeline = pipeline_identity(data)
        self._parts: Json = {
            "seed": {"seed": seed},
            "data": {"program": self.pipeline, "steps_per_epoch": steps_per_epoch},
        }
        self.batch: Shapes = None  # what the optimiser and step were traced for

    def record(self, state: State, batch: Shapes) -> Json:
        """The entries of a snapshot's info that `compare` reads."""
        if self.batch is None:
            self._trace(state, batch)
        return {
            "model": self._model,
            "optimizer": optimizer_signature(state),
            "batch": [[list(leaf.shape), str(leaf.dtype)] for leaf in jax.tree.leaves(self.batch)],
            "identity": self._parts,
        }

    def check_model(self, snapshot: Snapshot) -> None:
        if found := signature_difference(snapshot.info["model"], self._model):
            raise StateError(
                f"{snapshot.source} was saved for another model: {found} Use a new folder for a new run."
            )

    def compare(self, snapshot: Snapshot, state: State, allowed: Set[str]) -> Changes:
        """Refuse a snapshot that differs in more than the `allowed` parts, and warn if that is in doubt."""
        info, source = snapshot.info, snapshot.source
        saved, changed = info["identity"], set()
        comparison = Comparison(self._data, lambda: self._weights_passed(snapshot))

        def judge(part: str, change: str | None) -> None:
            if change is None:
                return
            if part not in allowed:
                raise StateError(
                    f"{source} is from a run whose {part} differs: {change}. Use a new folder for a new run.\n"
                    f"    to resume all the same:  jf.Checkpoint(..., allow_changes={sorted({*allowed, part})})"
                )
            changed.add(part)

        for part in ("seed", "data"):
            judge(part, comparison.of(part, saved[part], self._parts[part]))
        specs, structure = jax.tree.flatten(self._data.element_spec)
        if len(specs) == len(info["batch"]):
            self._trace(state, structure.unflatten(map(_shape, specs, info["batch"])))
            for part in ("optimizer", "step"):
                judge(part, comparison.of(part, saved.get(part, {}), self._parts.get(part, {})))
        if found := signature_difference(info["optimizer"] or {}, optimizer_signature(state) or {}):
            judge("optimizer", found.removesuffix("."))
        if doubts := [doubt for part, doubt in comparison.doubts.items() if part not in allowed]:
            warnings.warn(
                f"Resuming from {source}, though not everything could be compared. {' '.join(doubts)} "
                "If this is not the same run, stop it and use a new folder.",
                stacklevel=5,
            )
        old, new = saved["data"]["program"], self._parts["data"]["program"]
        if old["spec"] != new["spec"]:
            self.batch = None  # The saved shapes served only to compare the programs.
        reseeded = "seed" in changed and self._data._is_random
        return Changes(
            optimizer="optimizer" in changed | (allowed & comparison.doubts.keys()),
            pipeline=comparison.pipeline_differs,
            order=reseeded or (comparison.pipeline_differs and not same_order(old, new)),
        )

    def _weights_passed(self, snapshot: Snapshot) -> str | None:
        at = saved_position(snapshot.arrays)
        if at is None or at.pass_number:
            return "the weights of a mixture differ, and the run has been through a whole pass of it"
        return at.feed and weights_passed(self._data._stage, at.feed, at.buffer)

    def _trace(self, state: State, batch: Shapes) -> None:
        self.batch = batch
        self._parts |= json.loads(json.dumps(self._describe(shapes_of(state), batch)))


def optimizer_signature(state: State) -> dict[str, str] | None:
    return signature_of(state.opt_state, "opt_state") if isinstance(state, TrainState) else None


def _shape(spec: Spec, recorded: Json) -> jax.ShapeDtypeStruct:
    sizes, dtype = recorded
    return jax.ShapeDtypeStruct(tuple(sizes), spec.dtype if dtype.startswith("key") else np.dtype(dtype))
