"""A folder of checkpoints: finding the newest sound one, and writing new ones in the background."""

import contextlib
import re
import warnings
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, FormatError, MissingFileError, StateError, UsageError
from jaxflow.core.files import PathLike, file_errors, refuse_url
from jaxflow.core.locks import locked
from jaxflow.core.storage import NewerFormatError, Stored, load_arrays, save_arrays
from jaxflow.train.checkpoint.leaves import from_named, outline_difference, outline_of
from jaxflow.train.model.model import Model

VERSION = 2
CHANGES = ("data", "optimizer", "seed", "step")
_NAME = re.compile(r"step-(\d+)-epoch-(\d+)\.safetensors")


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
        """`model` with the newest saved weights (the averaged ones, with `ema`), for use outside `fit`."""
        if not isinstance(model, Model):
            raise UsageError(f"load takes a Model built like the one that was trained, not {model!r}.")
        found = newest(self.directory)
        if found is None:
            raise MissingFileError(f"There is no checkpoint in {self.directory}.")
        path, stored = found
        saved = {k: v for k, v in stored.info["model"].items() if k.startswith("state.model")}
        if difference := outline_difference(saved, outline_of(model, "state.model")):
            raise StateError(f"{path} holds the weights of another model: {difference}")
        model = from_named(model, stored.arrays, "state.model")
        averaged = from_named(model.params, stored.arrays, "state.ema")
        params = jax.tree.map(lambda mean, param: mean.astype(param.dtype), averaged, model.params)
        return jax.device_put(model.replace(params=params))

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.directory)!r}, every_steps={self.every_steps}, keep={self.keep})"


def as_checkpoint(value: Any) -> Checkpoint | None:
    """`fit`'s argument, which may be just the folder."""
    if isinstance(value, str | Path):
        return Checkpoint(value)
    if value is not None and not isinstance(value, Checkpoint):
        raise UsageError(f"checkpoint must be a jf.Checkpoint or a folder, not {value!r}.")
    return value


def newest(directory: Path) -> tuple[Path, Stored] | None:
    """The newest checkpoint that is not damaged, or None if there are none at all."""
    failures = []
    for path in reversed(_listing(directory)):
        try:
            stored = load_arrays(path, "checkpoint", VERSION)
        except NewerFormatError:
            raise
        except FormatError as error:
            failures.append(str(error))
            continue
        if failures:
            warnings.warn(f"{' '.join(failures)} Falling back to {path.name}.", stacklevel=2)
        return path, stored
    if failures:
        raise FormatError(
            f"{' '.join(failures)} No earlier checkpoint is left; to start afresh, remove them."
        )
    return None


class Writer:
    """Writes one checkpoint at a time on a thread of its own. A failure is raised by a later call.

    It holds the folder until it is closed. If another already does, `has_folder` is False.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.directory, self.keep = checkpoint.directory, checkpoint.keep
        self._lock, self.has_folder = contextlib.ExitStack(), False
        with file_errors(self.directory, "write to"), contextlib.suppress(BlockingIOError):
            self.directory.mkdir(parents=True, exist_ok=True)
            self._lock.enter_context(locked(self.directory))
            self.has_folder = True
        self._thread = ThreadPoolExecutor(1, "jaxflow-checkpoint")
        self._pending: Future[None] | None = None

    def clear_partials(self) -> None:
        """Remove what a killed run was writing."""
        with file_errors(self.directory, "write to"):
            for partial in self.directory.glob(".step-*.partial"):
                partial.unlink(missing_ok=True)

    def write(self, step: int, epoch: int, info: Any, arrays: dict[str, Any]) -> None:
        """Start writing. The arguments must not change or be donated afterwards."""
        self.wait()
        path = self.directory / f"step-{step:09d}-epoch-{epoch:04d}.safetensors"
        self._pending = self._thread.submit(self._write, path, info, arrays)

    def poll(self) -> None:
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        with self._lock:
            self._thread.shutdown()

    def _write(self, path: Path, info: Any, arrays: dict[str, Any]) -> None:
        save_arrays(path, "checkpoint", VERSION, info, jax.device_get(arrays))
        if self.keep is not None:
            # Files that sort after this one are damaged, and must not push out sound ones.
            paths = _listing(self.directory)
            for old in paths[: paths.index(path) + 1][: -self.keep]:
                with file_errors(old, "remove"):
                    old.unlink(missing_ok=True)


def _listing(directory: Path) -> list[Path]:
    """The checkpoints in a folder, oldest first."""
    with file_errors(directory):
        paths = list(directory.iterdir()) if directory.exists() else []
    found = [(int(match[2]), int(match[1]), path) for path in paths if (match := _NAME.fullmatch(path.name))]
    return [path for *_, path in sorted(found)]
