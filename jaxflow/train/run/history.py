"""The figures of the epochs that have ended."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from jaxflow.train.aliases import Figure, Logs, Params
from jaxflow.train.run.program import StepProgram
from jaxflow.train.run.progress import Progress
from jaxflow.train.scoring.gaps import warn_of_nan_params
from jaxflow.train.scoring.totals import Totals

History: TypeAlias = dict[str, list[Figure]]


class EndedEpoch(NamedTuple):
    """An epoch whose steps have been dispatched, and whose figures have not been read."""

    totals: Totals
    hid_nan: jax.Array | None
    steps: int


class EpochRecords:
    """Reading an epoch's figures waits for the device, so that of the last epoch may be put off: it is `unread`."""

    def __init__(self, program: StepProgram, progress: Progress, params: Callable[[], Params] | None) -> None:
        self.history: History = {}
        self.unread: EndedEpoch | None = None
        self._program, self._progress = program, progress
        self._params = params  # None where there are none to look at, or once they have been warned of

    def read(self, ended: EndedEpoch, is_last: bool) -> Logs:
        logs = self._program.result(ended.totals)
        if self._params is not None:
            # NaN parameters show in the next step's loss, but not why; and the last step has no next.
            is_doubtful = jax.device_get(ended.hid_nan) or (is_last and np.isfinite(logs["loss"]).all())
            if is_doubtful and warn_of_nan_params(self._params()):
                self._params = None
        return logs

    def add(self, logs: Logs) -> None:
        self.history = _extended(self.history, logs)

    def catch_up(self) -> None:
        """Read the epoch that was put off, if one was."""
        ended, self.unread = self.unread, None
        if ended is not None:
            logs = self.read(ended, is_last=False)
            self._progress.end(ended.steps, logs)
            self.add(logs)

    def for_checkpoint(self, totals: Totals | None, halts: bool) -> Callable[[], History | None]:
        """The history as of now, for the writer's thread, which can wait for the device.

        Bad data in the `totals` of the epoch under way raises, and divergence gives None if it `halts` the run.
        """
        history, unread, result = self.history, self.unread, self._program.result

        def sound_history() -> History | None:
            if totals is not None:
                result(totals)
                if halts and jax.device_get(totals.diverged):
                    return None
            return history if unread is None else _extended(history, result(unread.totals))

        return sound_history


def _extended(history: History, logs: Logs) -> History:
    return history | {name: [*history.get(name, ()), _plain(value)] for name, value in logs.items()}


def _plain(value: Figure) -> Figure:
    value = jax.device_get(value) if isinstance(value, jax.Array) else value
    return value.item() if isinstance(value, np.ndarray | np.generic) and not value.ndim else value
