"""From what a user wrote to locations and files."""

import collections
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxflow.core.errors import ArgumentError, FileError, MissingFileError, UsageError
from jaxflow.core.files import PathLike, is_url
from jaxflow.core.paths.local import LocalPath
from jaxflow.core.paths.location import File, Location
from jaxflow.core.paths.parallel import in_parallel
from jaxflow.core.paths.remote import Store, Url, files_of

Paths = PathLike | Location | Iterable[PathLike | Location]
StorageOptions = Mapping[str, Any] | None

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_WORTH_A_LISTING = 64  # names in one folder


def locate(path: PathLike | Location, storage_options: StorageOptions = None) -> Location:
    """The location of a path or URL. Nothing is looked up yet."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a path, not {type(path).__name__}.")
    if not isinstance(storage_options, Mapping | None):
        raise UsageError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    text = os.fspath(path)
    if not is_url(text):
        return LocalPath(Path(text).expanduser())
    if "://" not in text:
        raise ArgumentError(
            f"{text} is a URL that has lost a slash, as pathlib makes it. Give the URL as a string. "
            "(For a local folder with such a name, give its absolute path.)"
        )
    if text.startswith("file://"):
        return LocalPath(Path(text.removeprefix("file://")).expanduser())
    store = Store(text, storage_options or {})
    return Url(store, store.first_path)


def expand(paths: Paths, storage_options: StorageOptions = None) -> list[Location]:
    """The files and folders meant by a path, a URL, a pattern or a list of those. Each must mean something.

    A glob's matches are sorted. Braces, as in `{000..127}` and `{a,b}`, stand for each name in turn.
    """
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not given:
        raise ArgumentError("The list of files is empty.")
    patterns = [each for path in given for each in _without_braces(path, storage_options)]
    patterns = _described_by_listings(patterns)
    waits = any(isinstance(each, Url) and not each.listed for each in patterns)
    found: list[Location] = []
    for pattern, matches in zip(
        patterns, in_parallel(lambda each: each.matches(), patterns, 32 if waits else 1), strict=True
    ):
        if not matches:
            raise MissingFileError(f"Cannot read {pattern}: no file has that name or matches it.")
        found += matches
    return found


def find_files(paths: Paths, storage_options: StorageOptions = None) -> list[File]:
    """Like `expand`, where only files will do."""
    return files_of(expand(paths, storage_options))


def _without_braces(path: PathLike | Location, storage_options: StorageOptions) -> list[Location]:
    if isinstance(path, Url) and path.listed:
        return [path]
    location = locate(path, storage_options)
    if isinstance(location, Url):
        return [Url(location.store, each) for each in _spelled_out(location.path)]
    if "{" not in str(location) or location.exists():
        return [location]
    names = _spelled_out(str(location))
    # A glob may lie under a folder that has braces in its name.
    return location.matches() or [LocalPath(Path(each)) for each in names]


def _spelled_out(text: str) -> list[str]:
    if not (match := _BRACES.search(text)):
        return [text]
    first, last, choices = match.groups()
    if choices is None:
        width = max(len(each) if each.startswith("0") else 0 for each in (first, last))
        step = 1 if int(first) <= int(last) else -1
        parts = [f"{number:0{width}}" for number in range(int(first), int(last) + step, step)]
    else:
        parts = choices.split(",")
    return [
        each for part in parts for each in _spelled_out(text[: match.start()] + part + text[match.end() :])
    ]


def _described_by_listings(locations: list[Location]) -> list[Location]:
    """The same locations. One listing of a folder costs less than asking after many of its files."""
    folders = collections.defaultdict(list)
    for number, location in enumerate(locations):
        if isinstance(location, Url) and not (location.is_http or location.listed):
            folders[str(location.parent)].append(number)
    described = list(locations)

    def describe(numbers: list[int]) -> None:
        try:
            children = {child.name: child for child in locations[numbers[0]].parent.children()}
        except FileError:  # Some may read a bucket's files, but not list them.
            return
        for number in numbers:
            described[number] = children.get(locations[number].name, locations[number])

    list(in_parallel(describe, [numbers for numbers in folders.values() if len(numbers) >= _WORTH_A_LISTING]))
    return described
