"""Folders with a subfolder for each class."""

import hashlib
import os
from collections.abc import Callable, Collection, Sequence

import numpy as np

from jaxflow.core.aliases import Block
from jaxflow.core.columns import ArrayColumn, Column, object_array
from jaxflow.core.errors import ArgumentError, FileError, MissingFileError
from jaxflow.core.files import PathLike, file_errors
from jaxflow.core.paths import File, Location, StorageOptions, in_parallel, locate
from jaxflow.core.spec import Spec
from jaxflow.data.dataset import Dataset
from jaxflow.data.stages.decode import decoded
from jaxflow.io.opening import warn

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}


def class_names(directory: PathLike | Location, *, storage_options: StorageOptions = None) -> list[str]:
    """The classes of an image or text folder: its subfolders, sorted. A label is a place in this list."""
    folder = locate(directory, storage_options)
    require_folder(folder)
    return [child.name for child in folder.children() if child.is_folder() and _is_visible(child.name)]


def require_folder(folder: Location) -> None:
    if not folder.is_folder():
        folder.file()
        raise FileError(f"Cannot read {folder}: it is a file, and a folder is needed.")


class FetchedFiles(Column):
    """The URL and the bytes of each file. Those of a batch are fetched side by side."""

    spec = Spec((), str), Spec((), bytes)

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def read(self, rows: np.ndarray) -> Block:
        files = [self.files[row] for row in rows.tolist()]
        return object_array(map(str, files)), object_array(in_parallel(File.read, files))

    def fingerprint(self) -> str:
        return hashlib.sha256(ascii([file.stamp for file in self.files]).encode()).hexdigest()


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
    directory: PathLike | Location, suffixes: Collection[str], classes: Sequence[str] | None
) -> tuple[FileColumn | FetchedFiles, ArrayColumn]:
    """The files at any depth under each class's subfolder, sorted, and their labels."""
    directory = locate(directory)
    present = class_names(directory)
    classes = present if classes is None else list(classes)
    if len(set(classes)) < len(classes):
        raise ArgumentError(f"class_names names a class twice: {classes}.")
    if unknown := [name for name in classes if name not in present]:
        warn(f"{directory} has no subfolder for the classes {unknown}. Its subfolders are {present}.")
    paths: list[str] = []
    counts, skipped = [], []
    listings = in_parallel(_remote_files, [] if directory.local else [directory / name for name in classes])
    remote = dict(zip(classes, listings, strict=False))
    for name in classes:
        if name not in present:
            files = []
        elif directory.local is None:
            files = sorted(remote[name])
        else:
            with file_errors(directory.local):
                files = sorted(_files_under(str(directory.local.absolute() / name), set()))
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
    by_url = {url: file for listing in remote.values() for url, file in listing.items()}
    column = FileColumn(paths) if directory.local else FetchedFiles([by_url[url] for url in paths])
    return column, ArrayColumn(np.repeat(np.arange(len(classes), dtype=np.int32), counts))


def decoded_files(
    files: tuple[Column, Column], decode: Callable[..., tuple[object, np.int32]], content: Spec
) -> Dataset:
    """`decode(file, label)`, which is `(content, label)`, for each file. Labels alone are read without it."""
    rows = Dataset.from_tensor_slices(files)
    return rows._then(decoded(rows._stage, decode, (content, Spec((), np.int32))))


def _remote_files(folder: Location) -> dict[str, File]:
    return {
        str(file): file for name, file in folder.files().items() if all(map(_is_visible, name.split("/")))
    }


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
