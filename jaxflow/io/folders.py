"""Folders with a subfolder for each class."""

import hashlib
import os
from collections.abc import Collection, Sequence

import numpy as np

from jaxflow.core.columns import ArrayColumn, object_array
from jaxflow.core.errors import ArgumentError, MissingFileError
from jaxflow.core.files import PathLike, file_errors
from jaxflow.core.spec import Spec
from jaxflow.io.opening import as_path, warn

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}


def class_names(directory: PathLike) -> list[str]:
    """The classes of an image or text folder: its subfolders, sorted. A label is a place in this list."""
    with file_errors(directory), os.scandir(as_path(directory)) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir() and _is_visible(entry.name))


class FileColumn(ArrayColumn):
    """Locations of records, whose fingerprint changes when one of `files` does."""

    def __init__(self, locations: Sequence[str], files: Collection[str] | None = None) -> None:
        super().__init__(object_array(locations), Spec((), str))
        self.files = locations if files is None else files

    def fingerprint(self) -> str:
        digest = hashlib.sha256(super().fingerprint().encode())
        for path in self.files:
            status = os.stat(path) if os.path.exists(path) else None
            digest.update(f"{status and (status.st_size, status.st_mtime_ns)},".encode())
        return digest.hexdigest()


def labelled_files(
    directory: PathLike, suffixes: Collection[str], classes: Sequence[str] | None
) -> tuple[FileColumn, ArrayColumn]:
    """The files at any depth under each class's subfolder, sorted, and their labels."""
    present = class_names(directory)
    classes = present if classes is None else list(classes)
    if len(set(classes)) < len(classes):
        raise ArgumentError(f"class_names names a class twice: {classes}.")
    if unknown := [name for name in classes if name not in present]:
        warn(f"{directory} has no subfolder for the classes {unknown}. Its subfolders are {present}.")
    paths: list[str] = []
    counts, skipped = [], []
    for name in classes:
        with file_errors(directory):
            files = (
                sorted(_files_under(str(as_path(directory).absolute() / name), set()))
                if name in present
                else []
            )
        skipped += [file for file in files if not file.lower().endswith(tuple(suffixes))]
        files = [file for file in files if file.lower().endswith(tuple(suffixes))]
        paths += files
        counts.append(len(files))
    if not paths:
        raise MissingFileError(
            f"{directory} has no {', '.join(suffixes)} files in class subfolders. "
            f"It needs a subfolder for each class, as in cats/1{next(iter(suffixes))}."
        )
    if skipped:
        warn(f"{directory}: {len(skipped)} file(s) of other types were skipped, such as {skipped[0]}.")
    return FileColumn(paths), ArrayColumn(np.repeat(np.arange(len(classes), dtype=np.int32), counts))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def _files_under(folder: str, visited: set[str]) -> list[str]:
    # Links are followed, but never round a loop.
    if (real := os.path.realpath(folder)) in visited:
        return []
    visited.add(real)
    with os.scandir(folder) as listing:
        entries = sorted((entry.path, entry.is_dir()) for entry in listing if _is_visible(entry.name))
    return [
        file for path, is_folder in entries for file in (_files_under(path, visited) if is_folder else [path])
    ]
