"""Callbacks that write the logs to files."""

import csv
import io
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from jaxflow.core.errors import ArgumentError, FormatError, shown
from jaxflow.core.extras import import_extra
from jaxflow.core.files import PathLike, atomic_write, file_errors
from jaxflow.core.spreadsheets import as_cell
from jaxflow.train.aliases import Figure, Logs, PyTree
from jaxflow.train.hooks import Callback

Row: TypeAlias = dict[str, Figure]


class CSVLogger(Callback):
    """Write the history to a CSV file, with a row for each epoch. With `append`, the rows already there stay.

    With `log_every`, there is also a `step` column, and each step log gets a row with an empty `epoch`. A
    resumed run rewrites the file, so no row appears twice.
    """

    _writes_files = True

    def __init__(self, filename: PathLike, *, separator: str = ",", append: bool = False) -> None:
        if len(separator) != 1:
            raise ArgumentError(f"separator must be one character, not {shown(separator)}.")
        self.path, self.separator, self.append = Path(filename), separator, append
        self._file: BinaryIO | None = None  # open only while it holds `_text`
        self._start([])

    def on_train_begin(self, logs: Logs) -> None:
        rows = []
        with file_errors(self.path, "write"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.append and self.path.exists():
            with file_errors(self.path):
                rows = self._rows(self.path.read_bytes())
            if any("epoch" not in row or None in row for row in rows):
                raise FormatError(f"{self.path} is not a log of epochs separated by {self.separator!r}.")
        self._start(rows)

    def on_logs(self, step: int, logs: Logs) -> None:
        if self._attached().log_every:
            self._add({"epoch": "", "step": step}, logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._add({"epoch": epoch} | ({"step": self.step} if self._attached().log_every else {}), logs)

    def get_state(self) -> PyTree:
        return np.frombuffer(bytes(self._text), np.uint8), self.separator

    def set_state(self, state: PyTree) -> None:
        # The first release kept a list of the rows.
        self._start(
            state if isinstance(state, list) else self._rows(np.asarray(state[0]).tobytes(), state[1])
        )

    def _rows(self, text: bytes | bytearray, separator: str | None = None) -> list[Row]:
        lines = io.StringIO(text.decode("utf-8-sig", "replace"), newline="")
        limit = csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # A matrix is one long cell.
        try:
            return list(csv.DictReader(lines, delimiter=separator or self.separator))
        finally:
            csv.field_size_limit(limit)

    def _lines(self, rows: list[Row]) -> bytes:
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self.separator, lineterminator="\n")
        writer.writerows([row.get(name) for name in self._columns] for row in rows)
        return text.getvalue().encode()

    def _start(self, rows: list[Row]) -> None:
        self._close()
        self._columns = {name: name for row in rows for name in row}
        self._text = bytearray(self._lines([self._columns, *rows] if rows else []))

    def _add(self, row: Row, logs: Logs) -> None:
        row |= {as_cell(name): as_cell(np.asarray(value).tolist()) for name, value in logs.items()}
        if row.keys() <= self._columns.keys():
            self._text += (line := self._lines([row]))
        else:
            self._start([*self._rows(self._text), row])
        if not self._attached().is_leader:
            return
        with file_errors(self.path, "write"):
            if self._file is None:
                with atomic_write(self.path) as file:
                    file.write(self._text)
                self._file = self.path.open("ab")
            else:
                self._file.write(line)
                self._file.flush()

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


class TensorBoard(Callback):
    """Write scalars for TensorBoard to `log_dir/train` and `log_dir/validation`.

    It writes each epoch's figures and, if `fit` has `log_every`, the step logs. With a number for
    `update_freq`, it writes one step log in that many steps, whether or not the run has `log_every`.
    """

    _writes_files = True

    def __init__(self, log_dir: PathLike = "logs", *, update_freq: int | str = "epoch") -> None:
        every = 1 if update_freq == "batch" else update_freq
        if every != "epoch" and not (isinstance(every, int) and every > 0):
            raise ArgumentError(
                f'update_freq must be "epoch", "batch" or a number of steps, not {shown(every)}.'
            )
        self._summary = import_extra("tensorboard.summary", "tensorboard")
        self.log_dir, self._log_every = Path(log_dir), every if isinstance(every, int) else None
        self._writers: dict[str, Any] = {}

    def on_logs(self, step: int, logs: Logs) -> None:
        given = self._attached().log_every
        if step % self._log_every < (given or 1) if self._log_every else given:
            self._write("batch", logs, step)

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

    def _close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
