"""Callbacks that watch a figure and act on it."""

import math
import warnings

import jax
import numpy as np

from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, UsageError
from jaxflow.core.files import PathLike
from jaxflow.core.meshes import no_mesh
from jaxflow.core.paths import Location, StorageOptions, locate
from jaxflow.core.processes import whole
from jaxflow.core.storage import load_arrays, save_arrays
from jaxflow.core.tensor_files import require_storable
from jaxflow.train.aliases import Array, Logs, PyTree, Ranks, State
from jaxflow.train.checkpoint.best import check_monitored, direction
from jaxflow.train.checkpoint.leaves import by_name, named_leaves, placed_like, signature_of, with_weights
from jaxflow.train.hooks import Callback, Figures
from jaxflow.train.state import TrainState, joined_state, parted_state

WEIGHTS_VERSION = 1


class _Monitor(Callback):
    """Tracks the best value of one figure, and the epochs since it improved."""

    best: float
    best_epoch: int | None
    wait: int

    def __init__(self, monitor: str, mode: str, min_delta: float) -> None:
        mode = direction(monitor, mode, type(self).__name__)
        self.monitor, self.mode, self.min_delta = monitor, mode, abs(min_delta)
        vars(self).update(self._first_state())

    def on_train_begin(self, logs: Logs) -> None:
        vars(self).update(self._first_state())

    def get_state(self) -> PyTree:
        return {name: getattr(self, name) for name in self._first_state()}

    def set_state(self, state: PyTree) -> None:
        vars(self).update(state)

    def _first_state(self) -> dict[str, object]:
        """The attributes that change during a run, as it starts."""
        return {"best": math.inf if self.mode == "min" else -math.inf, "best_epoch": None, "wait": 0}

    def _rehearse(self, figures: Figures) -> None:
        if not figures.may_gain(self.monitor):
            self._check(figures.ranks)

    def _check(self, ranks: Ranks) -> None:
        check_monitored(self.monitor, ranks, type(self).__name__)

    def _improves(self, epoch: int, logs: Logs) -> bool:
        self._check({name: np.ndim(value) for name, value in logs.items()})
        value = float(logs[self.monitor])
        if (self.best - value if self.mode == "min" else value - self.best) > self.min_delta:
            self.best, self.best_epoch, self.wait = value, epoch, 0
            return True
        self.wait += 1
        return False


class EarlyStopping(_Monitor):
    """Stop once `monitor` has not improved by more than `min_delta` for `patience` epochs.

    With `restore_best_weights`, the run ends with the model of its best epoch, whether or not it
    stopped early. `best`, `best_epoch` and `stopped_epoch` say what happened.
    """

    stopped_epoch: int | None
    _weights: list[Array] | None

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        min_delta: float = 0.0,
        patience: int = 0,
        mode: str = "auto",
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = integer(patience, "patience", 0)
        self.start_from_epoch = integer(start_from_epoch, "start_from_epoch", 0)
        self.restore_best_weights = restore_best_weights

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if epoch < self.start_from_epoch:
            return
        if self._improves(epoch, logs):
            if self.restore_best_weights:
                self._weights = jax.tree.leaves(_weights(parted_state(self.state)[0]))
        elif self.wait >= self.patience:
            self.stop_training, self.stopped_epoch = True, epoch

    def on_train_end(self, logs: Logs) -> State:
        if self._weights is None:
            return None
        state, frozen = parted_state(self.state)
        structure, weights = jax.tree.structure(_weights(state)), self._weights
        if isinstance(state, TrainState):
            # A checkpoint may be from before the run had one or both averages, which start as the model.
            own = len(jax.tree.leaves(state.model))
            weights = (weights + weights[len(weights) - own : own])[: structure.num_leaves]
        best = structure.unflatten(weights)
        if not isinstance(state, TrainState):
            return best
        return joined_state(state.replace(model=best[0], ema=best[1], ema_state=best[2]), frozen)

    def set_state(self, state: PyTree) -> None:
        super().set_state(state)
        self.stop_training = self.stopped_epoch is not None and self.wait >= self.patience

    def _first_state(self) -> dict[str, object]:
        return super()._first_state() | {"stopped_epoch": None, "_weights": None}


def _weights(state: State) -> PyTree:
    return (state.model, state.ema, state.ema_state) if isinstance(state, TrainState) else state


class ReduceLROnPlateau(_Monitor):
    """Multiply the learning rate by `factor` once `monitor` has not improved for `patience` epochs.

    It scales the updates of any optimiser, on top of any schedule, through `state.lr_scale`. That
    never falls below `min_scale`, and is logged as `lr_scale`.
    """

    cooling: int

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        factor: float = 0.1,
        patience: int = 10,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_scale: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        if not 0 < factor < 1:
            raise ArgumentError(f"factor must lie between 0 and 1, not {factor}.")
        self.factor, self.min_scale = factor, min_scale
        self.patience, self.cooldown = integer(patience, "patience", 0), integer(cooldown, "cooldown", 0)

    def on_train_begin(self, logs: Logs) -> None:
        if not isinstance(self.state, TrainState):
            raise UsageError(
                "ReduceLROnPlateau needs a Trainer's state. Use optax.contrib.reduce_on_plateau."
            )
        super().on_train_begin(logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> State:
        state = self.state
        logs["lr_scale"] = scale = float(jax.device_get(state.lr_scale))
        self.cooling = max(self.cooling - 1, 0)
        if self._improves(epoch, logs) or self.cooling:
            self.wait = 0
        elif self.wait >= self.patience and scale > self.min_scale:
            self.wait, self.cooling = 0, self.cooldown
            return state.replace(lr_scale=np.float32(max(scale * self.factor, self.min_scale)))
        return None

    def _first_state(self) -> dict[str, object]:
        return super()._first_state() | {"cooling": 0}

    def _rehearse(self, figures: Figures) -> None:
        figures.ranks["lr_scale"] = 0
        super()._rehearse(figures)


class ModelCheckpoint(_Monitor):
    """Save the model's weights after each epoch or, with `save_best_only`, when `monitor` improves.

    `filepath` may hold `{epoch}`, which counts from 1, and the names of logs, as in
    `"model-{epoch:02d}-{val_loss:.2f}.safetensors"`. To resume training, use `jf.Checkpoint` instead.
    """

    _writes_files = True

    def __init__(
        self,
        filepath: PathLike,
        monitor: str = "val_loss",
        *,
        save_best_only: bool = False,
        mode: str = "auto",
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__(monitor, mode, 0.0)
        self.filepath, self.save_best_only = str(filepath), save_best_only
        self._storage_options = storage_options

    def on_train_begin(self, logs: Logs) -> None:
        super().on_train_begin(logs)
        require_storable(by_name(self.model, "model"), "ModelCheckpoint")

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self.save_best_only and not self._improves(epoch, logs):
            return
        path, model = self._path(epoch, logs), self.model
        arrays = {name: jax.device_get(whole(leaf)) for name, leaf in named_leaves(model, "model").items()}
        if self._attached().is_leader:
            path.parent.make_folder()
            info = {"epoch": epoch + 1, "outline": signature_of(model, "model")}
            save_arrays(path, "weights", WEIGHTS_VERSION, info, arrays)

    @staticmethod
    def load(filepath: PathLike, model: PyTree, *, storage_options: StorageOptions = None) -> PyTree:
        """`model`, which must be built like the one that was saved, with the weights in `filepath`."""
        stored = load_arrays(locate(filepath, storage_options), "weights", WEIGHTS_VERSION)
        with no_mesh():
            return placed_like(
                with_weights(model, "model", stored.info["outline"], stored.arrays, filepath), model
            )

    def _path(self, epoch: int, logs: Logs) -> Location:
        try:
            name = self.filepath.format_map(logs | {"epoch": epoch + 1})
        except (KeyError, IndexError, ValueError) as error:
            raise ArgumentError(
                f"Cannot fill in {self.filepath} from epoch and {list(logs)}: {error!r}."
            ) from None
        return locate(name, self._storage_options)

    def _rehearse(self, figures: Figures) -> None:
        if self.save_best_only:
            super()._rehearse(figures)
        # With "[", the path picks from an array, whose shape is not known yet.
        if "[" not in self.filepath and not any(map(figures.may_gain, self.filepath.split("{")[1:])):
            self._path(0, dict.fromkeys(figures.ranks, 0.0))


class TerminateOnNaN(Callback):
    """Stop after the first step whose loss is NaN or infinite, with a warning that names it.

    The check is inside the compiled program. `stopped_step` is that step's number, counting from 1.
    """

    _halts = True
    stopped_step: int | None = None

    def on_train_begin(self, logs: Logs) -> None:
        self.stopped_step = None

    def _on_divergence(self) -> None:
        self.stop_training, self.stopped_step = True, self.step
        warnings.warn(
            f"The loss was NaN or infinite at step {self.step}, so training stopped. Lower the learning "
            "rate, or look for gaps in the data.",
            stacklevel=2,
        )
