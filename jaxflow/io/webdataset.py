"""WebDataset: tar archives in which neighbouring files with one name, but for the extension, are a sample."""

import contextlib
import re
from collections.abc import Sequence

import numpy as np

from jaxflow.core.aliases import Block
from jaxflow.core.columns import object_array
from jaxflow.core.errors import ArgumentError, FormatError
from jaxflow.core.paths import File, Paths, StorageOptions, find_files
from jaxflow.core.spec import Spec
from jaxflow.data.dataset import Dataset
from jaxflow.io import tar
from jaxflow.io.framing import Cut, Framing, Mark
from jaxflow.io.opening import column_names, warn
from jaxflow.io.records import Bytes, Records
from jaxflow.io.shards import Decoder, Place, Shards, sample

_KEY = "__key__"
# Hidden files, those with no extension, and whatever is under a name like __meta__ belong to no sample.
_NAME = re.compile(r"(?!__[^/]*__(?:/|$))((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)


def read_webdataset(
    paths: Paths, *, columns: Sequence[str] | None = None, storage_options: StorageOptions = None
) -> Dataset:
    """The samples of tar shards, plain, gzip or zstd, as dicts of bytes by extension, with their name as `__key__`.

    `a/1.jpg` and `a/1.seg.png` give `{"__key__": "a/1", "jpg": ..., "seg.png": ...}`. A file that a sample
    lacks is `b""`. Reading in order starts at once. `len`, indexing and shuffling first go through the shards
    to build an index, which is kept for later runs.

    Args:
        paths: A path, a URL, a pattern such as `"train-{000..127}.tar"`, or a list of those.
        columns: The extensions to read, in lower case. By default, those of the first samples of a few shards.
        storage_options: What fsspec needs to reach a URL.
    """
    columns, files = column_names(columns), find_files(paths, storage_options)
    found: dict[str, None] = {}
    for record in sample(files, _Samples()):
        found |= dict.fromkeys(name[2].lower() for name, _ in _named_members(record))
    wanted = [name for name in columns or found if name != _KEY]
    if columns is None and not found:
        raise FormatError(f"{files[0]} has no files named like 0001.jpg, so it holds no samples.")
    if found and (missing := [name for name in wanted if name not in found]):
        message = f"The first samples of {files[0]} have no {missing}, only {list(found)}."
        if len(missing) == len(wanted):
            raise ArgumentError(f"{message} Name some of those in columns.")
        warn(f"{message} Where a sample has none, it is empty.")
    return Shards("read_webdataset", files, _Samples(), _Fields(wanted, columns is None)).dataset()


def _named_members(record: bytes) -> list[tuple[re.Match[str], tar.Member]]:
    return [(name, member) for member in tar.members(record) if (name := _NAME.fullmatch(member.name))]


class _Samples(Framing):
    name, unit = "webdataset", "sample"

    def cut(self, data: Bytes, at: Mark, file: File, is_last: bool) -> Cut:
        starts, key, end = [], None, 0
        try:
            for member in tar.members(data):
                end = member.stop
                if (name := _NAME.fullmatch(member.name)) and name[1] != key:
                    starts.append(member.first_header)
                    key = name[1]
        except tar.HeaderError as error:
            raise FormatError(
                f"{file} is damaged or is not a tar archive: it has no sound header at byte "
                f"{at.offset + error.args[0]:,}. Fetch it again."
            ) from None
        if not is_last:
            return Cut(np.array(starts or [0]))  # The last sample may go on.
        if data and tar.ZEROS not in bytes(data[end + -end % len(tar.ZEROS) :][-2 * len(tar.ZEROS) :]):
            raise FormatError(
                f"{file} is cut short or is not a tar archive: it stops after {at.offset + len(data):,} bytes, "
                "without the zeros that end one. Fetch it again."
            )
        return Cut(np.array([*starts, len(data)]))


class _Fields(Decoder):
    def __init__(self, extensions: Sequence[str], warns: bool) -> None:
        self.spec = {_KEY: Spec((), str)} | dict.fromkeys(extensions, Spec((), bytes))
        self._warns = warns

    def fingerprint(self, stamps: str) -> str:
        return f"webdataset:{sorted(self.spec)}:{stamps}"

    def __call__(self, records: Records, place: Place) -> Block:
        samples = []
        for row, record in enumerate(records.contents()):
            try:
                samples.append(self._sample(record))
            except FormatError as error:
                raise FormatError(f"{place(row)}: {error}") from None
            if self._warns and (others := samples[-1].keys() - self.spec.keys()):
                warn(
                    f"{place(row)} has {sorted(others)}, which the first samples lack, so such files are left "
                    "out. Name the extensions to read with columns=[...]."
                )
                self._warns = False
        return {name: object_array(each.get(name, b"") for each in samples) for name in self.spec}

    def _sample(self, record: bytes) -> dict[str, str | bytes]:
        named = []
        with contextlib.suppress(tar.HeaderError):
            named = _named_members(record)
        if not named:
            raise FormatError("its headers are damaged. Fetch the file again.")
        fields: dict[str, str | bytes] = {_KEY: named[0][0][1]}
        for name, member in named:
            extension = name[2].lower()
            if extension in fields:
                raise FormatError(f"it has {member.name!r} twice. Give each sample a name of its own.")
            if not member.is_file and extension in self.spec:
                raise FormatError(
                    f"{member.name!r} is a link or a sparse file. "
                    "Make the archive with tar --dereference --hard-dereference."
                )
            fields[extension] = record[member.start : member.stop] if extension in self.spec else b""
        return fields
