"""URLs, through fsspec."""

import contextlib
import dataclasses
import datetime
import glob
import hashlib
import io
import itertools
import os
import posixpath
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from jaxflow.core.errors import (
    ArgumentError,
    FileError,
    LostFileError,
    MissingExtraError,
    UnreachableFileError,
)
from jaxflow.core.extras import import_extra
from jaxflow.core.files import file_errors
from jaxflow.core.locks import locked
from jaxflow.core.paths.fetching import pieces_of
from jaxflow.core.paths.location import File, Location, Range, RangeReader
from jaxflow.core.paths.parallel import in_parallel
from jaxflow.core.paths.ranges import FileSystem, fetch_range
from jaxflow.core.paths.retrying import passing_cause, retried

Details: TypeAlias = Mapping[str, Any]  # what a file system tells of a file

_REQUEST_BYTES = 1 << 23
# Checksums first: they survive a copy, and times differ in precision between a listing and a look-up.
_VERSION_KEYS = (
    *("ETag", "e_tag", "md5Hash", "crc32c", "etag", "blob_id", "Content-MD5", "CRC"),
    *("generation", "mtime", "Last-Modified", "last_modified", "modify", "created"),
)


class Store:
    """The file system behind a URL. Each process connects for itself, since clients do not survive a fork."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, dict(options)
        self._connected: tuple[int, FileSystem] | None = None
        self.first_path = self._connect()
        # What surrounds the path in the URL, such as "simplecache::s3://" or "::s3://bucket/archive.zip".
        start = url.find(self.first_path.lstrip("/"), url.find("://") * ("://" not in self.first_path))
        end = url.find("::", url.find("://"))
        self._head = url[:start] if start >= 0 and self.first_path.strip("/") else url.split("://")[0] + "://"
        self._tail = url[end:] if end >= 0 and self.first_path not in url[end:] else ""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connected": None}

    def url_of(self, path: str) -> str:
        return self._head + path.lstrip("/") + self._tail

    @property
    def outer(self) -> FileSystem:
        if self._connected is None or self._connected[0] != os.getpid():
            self._connect()
        assert self._connected is not None
        return self._connected[1]

    @property
    def system(self) -> FileSystem:
        """The file system itself, past any cache."""
        system = self.outer
        while hasattr(type(system), "clear_cache") and hasattr(system, "fs"):
            system = system.fs
        return system

    def fresh(self, path: str | None) -> FileSystem:
        """`system`, made to forget what it has listed."""
        self.system.invalidate_cache(path)
        return self.system

    @property
    def keeps_copies(self) -> bool:
        return self.outer is not self.system and type(self.outer).__name__ != "CachingFileSystem"

    @property
    def has_folders(self) -> bool:
        """False for a store of objects, where a write is atomic and there is no renaming."""
        return not self.system.async_impl

    def _connect(self) -> str:
        fsspec = import_extra("fsspec", "urls")

        def connect() -> tuple[FileSystem, str]:
            try:
                return fsspec.core.url_to_fs(self._url, **self._options)
            except ImportError as error:
                raise MissingExtraError(f"{self._url} needs a package that is missing: {error}") from error
            except (ValueError, TypeError) as error:
                raise ArgumentError(
                    f"fsspec cannot open {self._url}: {error}. Check the URL and storage_options. "
                    "(For a local folder with such a name, give its absolute path.)"
                ) from error

        system, path = retried(connect, self._url, "open")
        self._connected = (os.getpid(), system)
        if isinstance(settings := getattr(self.system, "config_kwargs", None), dict):
            # s3fs would let ten requests out at a time, however many blocks and footers are waited for.
            self.system.config_kwargs = {"max_pool_connections": 64} | settings
        return path


@dataclass(frozen=True, eq=False, repr=False)
class Url(Location):
    store: Store
    path: str
    listed: tuple[int | None, str] | None = None  # the size (-1 for a folder) and version that a listing gave

    def __str__(self) -> str:
        return self.store.url_of(self.path)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    @property
    def name(self) -> str:
        # A signed link's query changes from run to run.
        return posixpath.basename((self.path.partition("?")[0] if self.is_http else self.path).rstrip("/"))

    @property
    def parent(self) -> "Url":
        return Url(self.store, posixpath.dirname(self.path.rstrip("/")))

    def __truediv__(self, name: str) -> "Url":
        return Url(self.store, posixpath.join(self.path, name))

    def absolute(self) -> Location:
        return self

    def exists(self) -> bool:
        return self._found() is not None

    def is_folder(self) -> bool:
        found = self._found()
        return found is not None and found.listed == (-1, "")

    def file(self) -> File:
        size, version = self.listed if self.listed and self.listed[0] is not None else self.look_up()
        if size == -1:
            raise FileError(f"Cannot read {self}: it is a folder. Name its files, as in {self / '*'}.")
        if size is None:
            raise FileError(f"Cannot read {self}: the server does not tell its size. Download it first.")
        return RemoteFile(self, size, version, str(self).partition("?")[0] if self.is_http else str(self))

    def children(self) -> list[Location]:
        try:
            listing = retried(lambda: self.store.fresh(self.path).ls(self.path, detail=True), self, "list")
        except LostFileError:
            return []
        found = [self._listed(each["name"].rstrip("/"), each) for each in listing]
        return sorted(
            (each for each in found if each.path != self.path.rstrip("/")), key=lambda each: each.name
        )

    def files(self) -> dict[str, File]:
        listing = retried(lambda: self.store.fresh(None).find(self.path, detail=True), self, "list")
        start = len(self.path.strip("/"))
        found = {
            path.lstrip("/")[start:].lstrip("/"): self._listed(path, details)
            for path, details in sorted(listing.items())
            if path.strip("/")[start:] and not path.endswith("/")
        }
        return dict(zip(found, files_of(list(found.values())), strict=True))

    def matches(self) -> list[Location]:
        matched = []
        if not self.listed and glob.has_magic(self.path.partition("?")[0] if self.is_http else self.path):
            listing = retried(lambda: self.store.fresh(None).glob(self.path, detail=True), self, "list")
            hidden = self.path.count("/.")  # As on a disk, a star matches no name that starts with a dot.
            matched = [
                self._listed(path, listing[path])
                for path in sorted(listing, key=lambda path: path.split("/"))
                if path.count("/.") <= hidden and not path.endswith("/")
            ]
        return [*matched] or [found for found in [self._found()] if found is not None]

    def read_bytes(self) -> bytes:
        return retried(lambda: self.store.fresh(self.path).cat_file(self.path), self)

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="jaxflow-") as folder:
            copy = Path(folder, "download")
            with file_errors(copy, "write"), open(copy, "wb") as file:
                file.writelines(next(pieces_of([self.file()])))
            yield copy

    @contextlib.contextmanager
    def write(self) -> Iterator[BinaryIO]:
        # Through a local file, so that a failed upload can be sent again.
        with tempfile.TemporaryDirectory(prefix="jaxflow-") as folder:
            copy = os.path.join(folder, "upload")
            with file_errors(copy, "write"), open(copy, "w+b") as file:
                yield file
            retried(lambda: self._upload(copy), self, "write")

    def remove(self) -> None:
        with contextlib.suppress(LostFileError):
            retried(lambda: self.store.system.rm_file(self.path), self, "remove")

    def make_folder(self) -> None:
        if self.store.has_folders:
            retried(lambda: self.store.system.makedirs(self.path, exist_ok=True), self, "make")

    def look_up(self) -> tuple[int | None, str]:
        return _summary(retried(lambda: self.store.fresh(self.path).info(self.path), self))

    @property
    def is_http(self) -> bool:
        return self.path.startswith(("http://", "https://"))

    def _found(self) -> "Url | None":
        try:
            return self if self.listed else dataclasses.replace(self, listed=self.look_up())
        except LostFileError:
            return None

    def _listed(self, path: str, details: Details) -> "Url":
        return Url(self.store, path, _summary(details))

    def _upload(self, copy: str) -> None:
        system = self.store.system
        if self.is_http:
            raise ArgumentError(f"Cannot write {self}: HTTP is for reading. Give a bucket or a folder.")
        if not self.store.has_folders:
            return system.put_file(copy, self.path)
        partial = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.partial"
        system.put_file(copy, partial.path)
        system.mv(partial.path, self.path)


def _summary(details: Details) -> tuple[int | None, str]:
    if details["type"] == "directory":
        return -1, ""
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
    version = version.timestamp() if isinstance(version, datetime.datetime) else version
    size = details.get("size")
    return None if size is None else int(size), str(version).strip('"')


def files_of(locations: list[Location]) -> list[File]:
    """The file at each location. Those that a listing has not described are looked up together."""
    is_known = all(not isinstance(each, Url) or (each.listed or [None])[0] is not None for each in locations)
    return list(in_parallel(lambda each: each.file(), locations, 1 if is_known else 32))


@dataclass(frozen=True, eq=False)
class RemoteFile(File):
    location: Url

    def open(self, buffered: bool = True) -> BinaryIO:
        if self.location.store.keeps_copies:
            return retried(self._cached_copy, self)
        reader: Any = RangeReader(self)
        return io.BufferedReader(reader, 1 << 20) if buffered else reader

    def read_apart(self, ranges: list[Range]) -> list[bytes]:
        if self.location.store.keeps_copies:
            with self.open() as file:
                return [(file.seek(start), file.read(stop - start))[1] for start, stop in ranges]
        requests = [
            [(first, min(first + _REQUEST_BYTES, stop)) for first in range(start, stop, _REQUEST_BYTES)]
            for start, stop in ranges
        ]
        replies = list(in_parallel(self._fetch, itertools.chain(*requests), 16))
        if not all(version and version == self.version for _, version in replies):
            self._check()  # Only afterwards can it tell that every byte was of this version.
        parts = (data for data, _ in replies)
        return [b"".join(itertools.islice(parts, len(each))) for each in requests]

    def _fetch(self, wanted: Range) -> tuple[bytes, str]:
        start, stop = wanted

        def request() -> tuple[bytes, str]:
            data, version = fetch_range(self.location.store.outer, self.location.path, start, stop)
            if len(data) == self.size:  # Some web servers know nothing of ranges.
                return data[start:stop], version
            if len(data) != stop - start:
                self._check()
                raise ConnectionError(f"{len(data):,} bytes came for a request of {stop - start:,}")
            return data, version

        try:
            return retried(request, self)
        except UnreachableFileError as error:
            if error.__cause__ is not None and passing_cause(error.__cause__) is None:
                self._check()  # A range past the end of a file that was cut is refused.
            raise

    def _check(self) -> None:
        size, version = self.location.look_up()
        if size != self.size or (version and self.version and version != self.version):
            raise self._changed(max(size or 0, 0))

    def _cached_copy(self) -> BinaryIO:
        """fsspec's local copy. It would hand out one that is stale or half fetched, so a note vouches for it."""
        cache, path = self.location.store.outer, self.location.path
        note = Path(cache.storage[-1], f".{hashlib.sha256(path.encode()).hexdigest()[:32]}.stamp")
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
        with locked(note, wait=True):
            vouched, copy = note.read_text(), cache.open(path)
            if vouched not in ("", self.stamp) or os.fstat(copy.fileno()).st_size != self.size:
                copy.close()
                os.remove(copy.name)
                self.location.store.fresh(path)
                vouched, copy = "", cache.open(path)
            if not vouched:
                with contextlib.ExitStack() as on_failure:
                    on_failure.callback(os.remove, copy.name)
                    on_failure.enter_context(copy)
                    self._check()
                    if os.fstat(copy.fileno()).st_size != self.size:
                        raise ConnectionError("only a part of it came")
                    note.write_text(self.stamp)
                    on_failure.pop_all()
        return copy
