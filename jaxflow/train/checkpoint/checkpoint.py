"""`Checkpoint`: where a run is saved, and how often."""

import os
from collections.abc import Collection
from pathlib import Path

import jax

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, MissingFileError, StateError, UsageError, shown
from jaxflow.core.files import PathLike, is_url
from jaxflow.core.meshes import no_mesh
from jaxflow.core.paths import Location, StorageOptions, locate
from jaxflow.core.processes import Processes
from jaxflow.train.aliases import PyTree
from jaxflow.train.checkpoint.backend import Backend, Snapshot, Wanted
from jaxflow.train.checkpoint.best import KeepBest, direction
from jaxflow.train.checkpoint.digests import check_loadable
from jaxflow.train.checkpoint.folder import SafetensorsFolder
from jaxflow.train.checkpoint.identity import optimizer_signature
from jaxflow.train.checkpoint.leaves import (
    by_name,
    from_named,
    placed_like,
    saved_state,
    signature_difference,
    signature_of,
    with_weights,
)
from jaxflow.train.checkpoint.orbax_folder import OrbaxFolder, import_orbax
from jaxflow.train.model.model import Model
from jaxflow.train.state import TrainState
from jaxflow.train.trees import cast_like

_BACKENDS: dict[str, type[Backend]] = {each.name: each for each in (SafetensorsFolder, OrbaxFolder)}
CHANGES = ("data", "optimizer", "seed", "step")


class Checkpoint:
    """Where and when a run is saved. Give it to `fit` or `loop`, and run the script again to resume.

    A checkpoint is saved at the end of each epoch, and on SIGTERM or Ctrl-C.

    Args:
        directory: The folder or URL of one run at a time. Every process of the run must see it.
        every_steps: Also save whenever the number of steps taken is a multiple of this.
        keep: How many checkpoints to keep; None keeps all.
        allow_changes: What may differ from the saved run, where resuming would otherwise be refused:
            any of "data", "optimizer", "seed" and "step" (the loss, metrics and model function).
        backend: "safetensors" has one process write one file. "orbax" has each process write and read its own
            shards, in a folder that they share or on `gs://`.
        keep_best: A figure of the history, such as "val_loss", whose best checkpoint is never removed.
        mode: Whether that figure is best at its "min" or its "max". "auto" goes by its name.
        storage_options: For fsspec, if `directory` is a URL.
    """

    def __init__(
        self,
        directory: PathLike,
        every_steps: int | None = None,
        keep: int | None = 3,
        *,
        allow_changes: Collection[str] = (),
        backend: str = "safetensors",
        keep_best: str | None = None,
        mode: str = "auto",
        storage_options: StorageOptions = None,
    ) -> None:
        if not isinstance(backend, str) or backend not in _BACKENDS:
            raise ArgumentError(f"backend must be one of {list(_BACKENDS)}, not {shown(backend)}.")
        if backend == "orbax":
            _check_for_orbax(directory, storage_options)
        if not isinstance(keep_best, str | None):
            raise ArgumentError(f'keep_best names a figure, such as "val_loss", not {shown(keep_best)}.')
        location = locate(directory, storage_options)
        self.directory: Path | Location = location.local or location
        self.backend, self.keep_best = backend, keep_best
        self.mode = mode if keep_best is None else direction(keep_best, mode, "Checkpoint")
        self.every_steps = None if every_steps is None else integer(every_steps, "every_steps", 1)
        self.keep = None if keep is None else integer(keep, "keep", 1)
        names = [allow_changes] if isinstance(allow_changes, str) else allow_changes
        if not isinstance(names, Collection) or not set(names) <= set(CHANGES):
            raise ArgumentError(f"allow_changes must list some of {CHANGES}, not {shown(allow_changes)}.")
        self.allow_changes = frozenset(names)

    def load(self, model: PyTree, *, best: bool = False) -> PyTree:
        """Return `model` with the values of the newest checkpoint, or with `best=True` of the best one.

        Each array is placed on the devices as it is in `model`.

        From `fit`, a `Model` gets the weights (the averaged ones, with `ema`), and a `TrainState` everything.
        From `loop`, give a state like the one that it started from. Parameters that the run froze are not
        saved, so `model` must already have their values.
        """
        if not all(
            hasattr(x, "dtype") or isinstance(x, int | float | complex) for x in jax.tree.leaves(model)
        ):
            raise UsageError(
                f"load takes a Model or a state built like the one that was trained, not {shown(model)}."
            )
        like = by_name(model, "state")
        if isinstance(model, Model):
            like |= by_name(model, "state.model") | by_name(model.params, "state.ema")
            like |= by_name(model.state, "state.ema_state")
        with no_mesh():
            snapshot = self._find(Wanted(like, others=False), best)
            if isinstance(model, Model) and snapshot.info["optimizer"] is not None:
                return _trained_model(model, snapshot)
            return _whole_state(model, snapshot)

    def _find(self, wanted: Wanted, best: bool) -> Snapshot:
        backend = backend_of(self, Processes(None))
        snapshot = backend.latest(Wanted({}, others=False) if best else wanted)
        if snapshot is None:
            raise MissingFileError(f"There is no checkpoint in {self.directory}.")
        if not best:
            return snapshot
        if not snapshot.info.get("best"):
            raise MissingFileError(
                f"{self.directory} has no best checkpoint: the run had no keep_best=, or finished no epoch with it."
            )
        return backend.restore(backend.source_of(snapshot.info["best"]), wanted)

    def __repr__(self) -> str:
        more = f", backend={self.backend!r}" * (self.backend != "safetensors")
        more += f", keep_best={self.keep_best!r}" * (self.keep_best is not None)
        return f"Checkpoint({str(self.directory)!r}, every_steps={self.every_steps}, keep={self.keep}{more})"


def as_checkpoint(value: object) -> Checkpoint | None:
    """`fit`'s argument, which may be just the folder."""
    if isinstance(value, str | Path):
        return Checkpoint(value)
    if value is not None and not isinstance(value, Checkpoint):
        raise UsageError(f"checkpoint must be a jf.Checkpoint or a folder, not {shown(value)}.")
    return value


def backend_of(checkpoint: Checkpoint, processes: Processes) -> Backend:
    """What keeps the files of `checkpoint`."""
    return _BACKENDS[checkpoint.backend](locate(checkpoint.directory), checkpoint.keep, processes)


def best_of(checkpoint: Checkpoint | None) -> KeepBest | None:
    if checkpoint is None or checkpoint.keep_best is None:
        return None
    return KeepBest(checkpoint.keep_best, checkpoint.mode)


def _check_for_orbax(directory: PathLike, storage_options: StorageOptions) -> None:
    if is_url(directory) and not os.fspath(directory).startswith(("gs://", "file://")):
        raise ArgumentError(
            f"Orbax writes only to a path of the file system or to gs://, not to {directory}. "
            'Mount the bucket, or use backend="safetensors", which takes any URL.'
        )
    if storage_options and is_url(directory):
        raise ArgumentError("Orbax takes no storage_options. It uses the machine's default credentials.")
    import_orbax()


def _trained_model(model: Model, snapshot: Snapshot) -> Model:
    saved = {k: v for k, v in snapshot.info["model"].items() if k.startswith("state.model")}
    loaded = with_weights(model, "state.model", saved, snapshot.arrays, snapshot.source)
    check_loadable(snapshot.info.get("frozen", {}), by_name(model, "state.model"), snapshot.source)
    averaged = loaded.replace(
        params=from_named(loaded.params, snapshot.arrays, "state.ema"),
        state=from_named(loaded.state, snapshot.arrays, "state.ema_state"),
    )
    placed = placed_like(averaged, model)
    return model.replace(
        params=cast_like(placed.params, model.params), state=cast_like(placed.state, loaded.state)
    )


def _whole_state(state: PyTree, snapshot: Snapshot) -> PyTree:
    info, arrays = snapshot.info, snapshot.arrays
    if isinstance(state, TrainState):
        saved = info["model"] | (info["optimizer"] or {})
        own = signature_of(state.model, "state.model") | (optimizer_signature(state) or {})
    else:
        saved, own = info["model"], signature_of(state, "state")
        # A step may have widened the dtypes that the run started with, and either will do.
        saved = saved | {
            k: own[k] for k in own.keys() & arrays.keys() if own[k] == signature_of(arrays[k], "")[""]
        }
    if difference := signature_difference(saved, own):
        raise StateError(f"{snapshot.source} holds another state: {difference}")
    check_loadable(info.get("frozen", {}), by_name(state, "state"), snapshot.source)
    return placed_like(saved_state(state, arrays), state)
