"""A contender's process, which is sent lines of text and replies with lines of JSON."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]


class Failure(Exception):
    """No reply came. `log` is the end of what the process printed."""

    def __init__(self, reason: str, log: str = "") -> None:
        super().__init__(reason)
        self.log = log


class Process:
    """`python -m module arguments`, with `settings` in its environment.

    With `grouped` it leads a process group, so that `kill` also ends its loaders and compilers.
    """

    def __init__(
        self, python: str, settings: dict[str, str], module: str, *arguments: object, grouped: bool = False
    ) -> None:
        # A pinned OpenBLAS kernel would slow the NumPy contenders.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
        environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._child: Any = subprocess.Popen(
                [python, "-m", module, *map(str, arguments)],
                cwd=ROOT,
                env=environment | settings,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                text=True,
                start_new_session=grouped,
            )
        except OSError as error:
            self._log.close()
            raise Failure(f"could not start: {error}") from error
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with self._child.stdout as lines:
            for line in lines:
                # Anything else was printed as the interpreter started, before `open_replies`.
                if line.startswith("reply "):
                    self._lines.put(line.removeprefix("reply "))
        self._lines.put("")

    def send(self, request: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `reply` will say why
            print(request, file=self._child.stdin, flush=True)

    def reply(self, seconds: float | None = None) -> Any:
        """The next reply, if it comes within so many seconds."""
        try:
            line = self._lines.get(timeout=seconds and max(seconds, 0))
        except queue.Empty:
            raise Failure("ran out of time", self._printed()) from None
        if line.endswith("\n"):
            return json.loads(line)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        raise Failure(f"failed with status {self._child.returncode}", self._printed())

    def _printed(self) -> str:
        self._log.seek(0)
        return f"{' '.join(self._child.args[1:])}\n{self._log.read()[-4000:].decode(errors='replace')}"

    def close(self) -> None:
        """Wait for it to end."""
        with self._log:
            self._child.stdin.close()
            self._child.wait()

    def kill(self) -> None:
        """End a group at once. One that is stuck in a driver may linger, and is not waited for."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(2)
        with self._log, contextlib.suppress(BrokenPipeError):
            self._child.stdin.close()


def open_replies() -> Callable[[Any], None]:
    """In the contender's process: what sends a reply. From now on, all that is printed goes to the log."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return lambda value: print("reply", json.dumps(value), file=replies)
