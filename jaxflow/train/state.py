"""What training carries from step to step, and what it returns."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow.core.errors import ArgumentError
from jaxflow.core.extras import import_extra
from jaxflow.core.files import PathLike, file_errors
from jaxflow.core.keys import Seed
from jaxflow.train.aliases import Array, Figure, Json, Params, State
from jaxflow.train.model import freezing
from jaxflow.train.model.model import Model
from jaxflow.train.trees import cast_like


class DataPosition(NamedTuple):
    """A place in the passes over a dataset."""

    pass_number: int
    feed: Json  # the feed's state, or None at the start of the pass
    buffer: Array = None  # the bytes of its arrays, if they are not in the JSON
    recount: bool = False  # whether only the state's count of batches still holds
    counts_passes: bool = False  # whether `steps` or `validate_every` has set passes apart from epochs


@dataclasses.dataclass(frozen=True)
class TrainState:
    """A model with everything needed to train it further. A pytree, made by `Trainer.init`.

    Attributes:
        model: The model that the optimiser updates.
        opt_state: The optimiser's state.
        step: The number of steps taken.
        epoch: The number of epochs finished.
        seed: The run's seed, as two uint32 words.
        lr_scale: A factor on every update, 1 until a callback changes it.
        ema: The averaged parameters, from `ema=` or from an optimiser that averages; else None.
        ema_state: With `ema=`, the average of the model's state, such as batch norm's statistics.
    """

    model: Model
    opt_state: State
    step: jax.Array
    epoch: jax.Array
    seed: jax.Array
    lr_scale: jax.Array
    ema: Params = None
    ema_state: State = None
    # Where a run by steps left the data. It is outside the pytree, so that it causes no compilation.
    _position: DataPosition | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def eval_model(self) -> Model:
        """The model that validation uses: `model`, with the averaged parameters and state if there are any."""
        if self.ema is None:
            return self.model
        model = self.model._with_trained(cast_like(self.ema, self.model._trained))
        return (
            model if self.ema_state is None else model.replace(state=cast_like(self.ema_state, model.state))
        )

    def replace(self, **changes: Any) -> "TrainState":
        """A copy with these attributes changed."""
        return dataclasses.replace(self, **changes)


jax.tree_util.register_dataclass(
    TrainState,
    data_fields=["model", "opt_state", "step", "epoch", "seed", "lr_scale", "ema", "ema_state"],
    meta_fields=[],
    drop_fields=["_position"],
)


def parted_state(state: State) -> tuple[State, Params]:
    """A run's state without its model's frozen parameters, and those, or None. Only the first is donated or saved."""
    if not (isinstance(state, TrainState) and isinstance(state.model, Model) and state.model._patterns):
        return state, None
    trained, frozen = state.model._parted()
    return state.replace(model=state.model.replace(params=trained)), frozen


def joined_state(state: State, frozen: Params) -> State:
    """The inverse of `parted_state`."""
    if frozen is None:
        return state
    return state.replace(model=state.model.replace(params=freezing.filled(state.model.params, frozen)))


def frozen_leaves(state: State) -> set[int]:
    """Where the frozen parameters are in `jax.tree.leaves(state)`."""
    leaves, structure = jax.tree.flatten(state)
    return set(jax.tree.leaves(parted_state(structure.unflatten(range(len(leaves))))[1]))


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Run:
    """The outcome of `fit`, of `loop`, or of one run of a `sweep`.

    Attributes:
        state: The last state. Give it to `fit` to carry on.
        history: For each name, a list with one value per epoch. Validation names start with `val_`.
        seed: The seed that the run used.
        hyperparams: The values that a sweep gave this run.
        logs: Like `history`, with one value for every `log_every` steps. `logs["step"]` has their numbers.
    """

    state: State
    history: dict[str, list[Figure]]
    seed: Seed = 0
    hyperparams: dict[str, float] = dataclasses.field(default_factory=dict)
    logs: dict[str, list[Figure]] = dataclasses.field(default_factory=dict)

    @property
    def model(self) -> Model:
        """The trained model. With `ema`, it has the averaged weights, and `state.model` the others."""
        return self.state.eval_model if isinstance(self.state, TrainState) else self.state.model

    def plot(self, path: PathLike | None = None, *, figure: Any = None, label: str | None = None) -> Any:
        """Draw each scalar of the history, with its validation curve dashed, and return the figure.

        Args:
            path: An image file to save the figure to.
            figure: The matplotlib figure that another run's `plot` returned, to compare runs.
            label: This run's name in the legend.
        """
        curves = {name: values for name, values in self.history.items() if np.ndim(values[0]) == 0}
        titles = list(dict.fromkeys(name.removeprefix("val_") for name in curves))
        if not titles:
            raise ArgumentError("This run has no history to plot: it finished no epoch, or logged nothing.")
        if figure is None:
            pyplot = import_extra("matplotlib.pyplot", "plot")
            figure = pyplot.figure(figsize=(4.5 * len(titles), 3.5), layout="constrained")
            for panel, title in zip(figure.subplots(1, len(titles), squeeze=False)[0], titles, strict=True):
                panel.set(title=title, xlabel="epoch")
                panel.locator_params(axis="x", integer=True)
        for panel in figure.axes:
            title, colour = panel.get_title(), None
            for name, style in ((title, ".-"), (f"val_{title}", ".--")):
                if name in curves:
                    text = name if label is None else label if name == title else f"{label} val"
                    epochs = range(1, len(curves[name]) + 1)
                    colour = panel.plot(epochs, curves[name], style, color=colour, label=text)[0].get_color()
            panel.legend(fontsize="small")
        if path is not None:
            with file_errors(path, "write"):
                figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        last = {name: values[-1] for name, values in self.history.items() if np.ndim(values[-1]) == 0}
        fields = {"seed": self.seed, **self.hyperparams, **{k: f"{v:.4g}" for k, v in last.items()}}
        return f"Run({', '.join(f'{name}={value}' for name, value in fields.items())})"
