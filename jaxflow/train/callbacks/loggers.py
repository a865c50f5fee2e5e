"""Callbacks that write the logs to files."""

import csv
import io
from pathlib import Path
from typing import Any

import numpy as np

from jaxflow.core.errors import ArgumentError, FormatError
from jaxflow.core.extras import import_extra
from jaxflow.core.files import PathLike, atomic_write, file_errors
from jaxflow.train.aliases import Figure, Json, Logs, PyTree
from jaxflow.train.hooks import Callback


class CSVLogger(Callback):
    """Keep a table with a row for each epoch. With `append`, the rows already in the file stay.

    The file is replaced whole each time, so a killed and resumed run has each epoch once.
    """

    _writes_files = True

    def __init__(self, filename: PathLike, *, separator: str = ",", append: bool = False) -> None:
        if len(separator) != 1:
            raise ArgumentError(f"separator must be one character, not {separator!r}.")
        self.path, self.separator, self.append = Path(filename), separator, append
        self._rows: list[dict[str, Any]] = []

    def on_train_begin(self, logs: Logs) -> None:
        self._rows = []
        with file_errors(self.path, "write"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.append and self.path.exists():
            with (
                file_errors(self.path),
                open(self.path, encoding="utf-8-sig", errors="replace", newline="") as file,
            ):
                self._rows = list(csv.DictReader(file, delimiter=self.separator))
            if any("epoch" not in row or None in row for row in self._rows):
                raise FormatError(f"{self.path} is not a log of epochs separated by {self.separator!r}.")

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        cells = {_as_text(name): _as_text(np.asarray(value).tolist()) for name, value in logs.items()}
        self._rows.append({"epoch": epoch} | cells)
        if not self._attached().is_leader:
            return
        text = io.StringIO()
        columns = dict.fromkeys(name for row in self._rows for name in row)
        writer = csv.DictWriter(text, columns, delimiter=self.separator, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self._rows)
        with atomic_write(self.path) as file:
            file.write(text.getvalue().encode())

    def get_state(self) -> PyTree:
        return self._rows

    def set_state(self, state: Json) -> None:
        self._rows = state


def _as_text(cell: Figure) -> Figure:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) else cell


class TensorBoard(Callback):
    """Write scalars for TensorBoard to `log_dir/train` and `log_dir/validation`.

    `update_freq` is "epoch", or a number: the logs of every such step are then written too.
    """

    _writes_files = True

    def __init__(self, log_dir: PathLike = "logs", *, update_freq: int | str = "epoch") -> None:
        every = 1 if update_freq == "batch" else update_freq
        if every != "epoch" and not (isinstance(every, int) and every > 0):
            raise ArgumentError(f'update_freq must be "epoch", "batch" or a number of steps, not {every!r}.')
        self._summary = import_extra("tensorboard.summary", "tensorboard")
        self.log_dir, self._every = Path(log_dir), every if isinstance(every, int) else 0
        self._writers: dict[str, Any] = {}

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if self._every and self.step % self._every == 0:
            self._write("batch", logs, self.step)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._write("epoch", logs, epoch)
        for writer in self._writers.values():
            writer.flush()

    def _write(self, prefix: str, logs: Logs, step: int) -> None:
        for name, value in logs.items():
            if self._attached().is_leader and isinstance(value, int | float | np.number):
                part = "validation" if name.startswith("val_") else "train"
                if part not in self._writers:
                    with file_errors(self.log_dir / part, "write"):
                        (self.log_dir / part).mkdir(parents=True, exist_ok=True)
                    self._writers[part] = self._summary.Writer(str(self.log_dir / part))
                self._writers[part].add_scalar(f"{prefix}_{name.removeprefix('val_')}", value, step)

    def _wants(self, hook: str) -> bool:
        if hook == "on_train_batch_end" and type(self).on_train_batch_end is TensorBoard.on_train_batch_end:
            return bool(self._every)
        return super()._wants(hook)

    def _close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
