"""Which way a figure improves, and which checkpoint has its best value."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxflow.core.errors import ArgumentError
from jaxflow.train.aliases import Figure, Json, Ranks

_BETTER = {
    "min": {"loss", "error", "mae", "mse", "rmse", "perplexity"},
    "max": {"acc", "accuracy", "auc", "precision", "recall", "f1", "r2", "iou", "miou"},
}


def direction(figure: str, mode: str, caller: str) -> str:
    """Either "min" or "max": `mode`, or for "auto" what the figure's name suggests."""
    if mode == "auto":
        words = set(figure.lower().split("_"))
        mode = next((name for name, known in _BETTER.items() if words & known), mode)
    if mode not in _BETTER:
        raise ArgumentError(f'{caller} must know which way {figure!r} improves: give mode="min" or "max".')
    return mode


def check_monitored(figure: str, ranks: Ranks, caller: str) -> None:
    """Refuse a figure that is not among the scalars of these logs."""
    if ranks.get(figure) != 0:
        lacks_validation = figure not in ranks and figure.removeprefix("val_") in ranks
        hint = " Give fit validation_data=." if lacks_validation else ""
        names = [name for name, rank in ranks.items() if not rank]
        raise ArgumentError(f"{caller} monitors {figure!r}, but there are only {names}.{hint}")


class KeepBest(NamedTuple):
    figure: str
    mode: str

    def check(self, ranks: Ranks) -> None:
        check_monitored(self.figure, ranks, "Checkpoint(keep_best=)")

    def after(self, best: Json, info: Json, history: Mapping[str, list[Figure]]) -> Json:
        """The "best" entry of the snapshot with this `info` and `history`, given that of the one before."""
        best = best if best and (best["figure"], best["mode"]) == self else None
        if info["steps_in_epoch"]:  # Only the end of an epoch has figures of its own.
            return best
        self.check({name: np.ndim(values[-1]) for name, values in history.items()})
        value = float(history[self.figure][-1])
        if math.isnan(value) or (
            best and (value >= best["value"] if self.mode == "min" else value <= best["value"])
        ):
            return best
        return self._asdict() | {"value": value, "step": info["step"], "epoch": info["epoch"]}
