"""Where each record of a file starts. That takes a pass over the file, so it is kept for the next run."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxflow.core.errors import FileError, FormatError
from jaxflow.core.locks import locked
from jaxflow.core.paths import File, in_parallel, pieces_of
from jaxflow.core.paths.local import LocalFile
from jaxflow.core.progress import Progress
from jaxflow.core.storage import load_arrays, save_arrays
from jaxflow.io.framing import Framing
from jaxflow.io.opening import warn

_KIND, _VERSION = "index", 1
_URL_THREADS = 16
_LOOK_BYTES = 1 << 14


class Index(NamedTuple):
    offsets: np.ndarray  # in the unpacked bytes: where each record starts, and the last one stops
    blanks: np.ndarray  # for each blank line, the record that follows it
    is_plain: bool  # whether the unpacked bytes are the file's own
    findings: set[str]  # those of its framing

    def number_of(self, row: int) -> int:
        return int(row + np.searchsorted(self.blanks, row, side="right"))


def indexes_of(files: Sequence[File], framing: Framing, keep: bool = True) -> list[Index]:
    """The index of each file: the one that was kept, or else a new one. They are built side by side."""
    folder = Path(os.environ.get("JAXFLOW_CACHE") or _user_cache() / "jaxflow").expanduser() / "indexes"
    failures: list[OSError] = []
    is_over = False

    def count(size: int) -> None:
        if is_over:  # After an error or Ctrl-C, the other threads need not finish their files.
            raise InterruptedError
        progress.add(size)

    def index(file: File) -> Index:
        if not (keep and file.version):
            return _built(file, framing, count)
        path, stamp = _path_in(folder, file, framing), _stamp(file)
        with contextlib.ExitStack() as stack:
            if (found := _kept(path, stamp)) is None:
                # Another process may be building it.
                with contextlib.suppress(OSError):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(locked(path.parent, wait=True))
                found = _kept(path, stamp)
            if found is not None:
                count(file.size)
                return found
            found = _built(file, framing, count)
            try:
                info = {"stamp": stamp, "is_plain": found.is_plain}
                info |= {"findings": sorted(found.findings)} if found.findings else {}
                save_arrays(path, _KIND, _VERSION, info, {"offsets": found.offsets, "blanks": found.blanks})
            except FileError as error:
                failures.append(error)
            return found

    is_local = all(file.location.local is not None for file in files)
    threads = min(os.cpu_count() or 1, _URL_THREADS) if is_local else _URL_THREADS
    threads = threads if keep else 1  # Files that are too small for that gain nothing from threads.
    title = f"Indexing {files[0]}" + f" and {len(files) - 1:,} more" * (len(files) > 1)
    with Progress(title, sum(file.size for file in files), "bytes") as progress:
        try:
            indexes = list(in_parallel(index, files, threads))
        finally:
            is_over = True
    if failures:
        warn(f"{failures[0]} The next run will index the files again. Name another folder in JAXFLOW_CACHE.")
    return indexes


def _built(file: File, framing: Framing, count: Callable[[int], None]) -> Index:
    def counted(piece: bytes) -> bytes:
        count(len(piece))
        return piece

    if (content := _mapped_if_plain(file, framing)) is not None:
        runs, is_plain = framing.mapped_runs(content, file), True
    else:
        pieces, is_plain = framing.unpacked(map(counted, next(pieces_of([file]))), file)
        runs = framing.runs(pieces, file)
    starts, numbers, findings = [], [], set[str]()
    for run in runs:
        starts.append(run.offsets[:-1])
        numbers.append(run.numbers[:-1])
        findings |= framing.findings(run)
        count(0 if content is None else run.end.offset - run.start)
    offsets, blanks = np.concatenate([*starts, run.offsets[-1:]]), np.zeros(0, np.int64)
    if run.end.number >= len(offsets):
        gaps = np.diff(np.concatenate(numbers), prepend=-1) - 1
        blanks = np.repeat(np.arange(len(gaps)), gaps)
    return Index(offsets, blanks, is_plain, findings)


def _mapped_if_plain(file: File, framing: Framing) -> memoryview | None:
    if not isinstance(file, LocalFile) or (content := file.mapped()) is None:
        return None
    pieces = (bytes(content[start : start + _LOOK_BYTES]) for start in range(0, len(content), _LOOK_BYTES))
    return content if framing.unpacked(pieces, file)[1] else None


def _kept(path: Path, stamp: str) -> Index | None:
    with contextlib.suppress(FileError, FormatError):
        stored = load_arrays(path, _KIND, _VERSION)
        if stored.info["stamp"] == stamp:
            arrays, findings = stored.arrays, set(stored.info.get("findings", ()))
            return Index(arrays["offsets"], arrays["blanks"], stored.info["is_plain"], findings)
    return None


def _user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def _path_in(folder: Path, file: File, framing: Framing) -> Path:
    name = hashlib.sha256(ascii((framing.name, file.address)).encode()).hexdigest()[:32]
    return folder / name[:2] / f"{name}.safetensors"


def _stamp(file: File) -> str:
    """Archives and copies set a file's time of modification, but cannot set its time of change."""
    with contextlib.suppress(OSError):
        if file.location.local is not None:
            return f"{file.stamp}:{os.stat(file.address).st_ctime_ns}"
    return file.stamp
