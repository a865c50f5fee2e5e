"""`Checkpoint`: where a run is saved, and how often."""

from collections.abc import Collection
from pathlib import Path

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, MissingFileError, UsageError
from jaxflow.core.files import PathLike, refuse_url
from jaxflow.core.meshes import no_mesh
from jaxflow.train.checkpoint.backend import Backend
from jaxflow.train.checkpoint.folder import SafetensorsFolder
from jaxflow.train.checkpoint.leaves import from_named, placed_like, with_weights
from jaxflow.train.model.model import Model
from jaxflow.train.state import with_average

CHANGES = ("data", "optimizer", "seed", "step")


class Checkpoint:
    """Given to `fit` or `loop`: saves at each epoch's end, and resumes from what is in `directory`.

    Args:
        directory: The folder of one run at a time. Every process of the run must see it.
        every_steps: Also save whenever the number of steps taken is a multiple of this.
        keep: How many checkpoints to keep; None keeps all.
        allow_changes: What may differ from the saved run, where resuming would otherwise be refused:
            any of "data", "optimizer", "seed" and "step" (the loss, metrics and model function).
    """

    def __init__(
        self,
        directory: PathLike,
        every_steps: int | None = None,
        keep: int | None = 3,
        *,
        allow_changes: Collection[str] = (),
    ) -> None:
        refuse_url(directory)
        self.directory = Path(directory)
        self.every_steps = None if every_steps is None else integer(every_steps, "every_steps", 1)
        self.keep = None if keep is None else integer(keep, "keep", 1)
        names = [allow_changes] if isinstance(allow_changes, str) else allow_changes
        if not isinstance(names, Collection) or not set(names) <= set(CHANGES):
            raise ArgumentError(f"allow_changes must list some of {CHANGES}, not {allow_changes!r}.")
        self.allow_changes = frozenset(names)

    def load(self, model: Model) -> Model:
        """`model` with the newest saved weights (the averaged ones, with `ema`), each placed as its own is."""
        if not isinstance(model, Model):
            raise UsageError(f"load takes a Model built like the one that was trained, not {model!r}.")
        snapshot = backend_of(self).latest()
        if snapshot is None:
            raise MissingFileError(f"There is no checkpoint in {self.directory}.")
        saved = {k: v for k, v in snapshot.info["model"].items() if k.startswith("state.model")}
        with no_mesh():
            loaded = with_weights(model, "state.model", saved, snapshot.arrays, snapshot.source)
            averaged = from_named(loaded.params, snapshot.arrays, "state.ema")
            return placed_like(with_average(loaded, averaged), model)

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.directory)!r}, every_steps={self.every_steps}, keep={self.keep})"


def as_checkpoint(value: object) -> Checkpoint | None:
    """`fit`'s argument, which may be just the folder."""
    if isinstance(value, str | Path):
        return Checkpoint(value)
    if value is not None and not isinstance(value, Checkpoint):
        raise UsageError(f"checkpoint must be a jf.Checkpoint or a folder, not {value!r}.")
    return value


def backend_of(checkpoint: Checkpoint, is_leader: bool = True) -> Backend:
    """What keeps the files of `checkpoint`."""
    return SafetensorsFolder(checkpoint.directory, checkpoint.keep, is_leader)
