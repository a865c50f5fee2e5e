"""Parquet tables: many files as one."""

import copy
import functools
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxflow.core.aliases import Block
from jaxflow.core.columns import Column
from jaxflow.core.errors import ArgumentError, DataError, FormatError, UsageError, shown
from jaxflow.core.extras import import_extra
from jaxflow.core.lazy import LazyColumn, Loaded, blanks
from jaxflow.core.memory import memory_limit
from jaxflow.core.paths import File, Paths, StorageOptions, in_parallel
from jaxflow.core.spec import RaggedSpec, Spec
from jaxflow.data.dataset import Dataset
from jaxflow.io.parquet_file import DamagedRowsError, ParquetFile, damage_in
from jaxflow.io.parquet_folders import find_parts
from jaxflow.io.table import (
    ArrowArray,
    ArrowType,
    find_column,
    is_ready,
    rows_of,
    spec_of_type,
    to_column,
    to_declared,
)

_FIRST_FOOTER_BYTES = 2**13
# Past this many bytes of footers in all, a row group's part of one is fetched again with its rows.
_FOOTERS_KEPT = 2**24


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    lazy: bool | None = None,
    element_spec: Mapping[str, Spec] | None = None,
    storage_options: StorageOptions = None,
) -> Dataset:
    """The rows of Parquet files, as dicts.

    `paths` is a path or URL, a glob pattern, a folder of `.parquet` files, or a list of those. Local files are
    loaded into memory. URLs, and any files with `lazy=True`, are read by row group as their rows are needed.

    A gap is NaN in a numeric column, which is then float, NaT in dates, and empty in text. A list column is a
    sequence, and a struct `a` with a field `b` is the column `"a.b"`, within a list too. `element_spec` gives
    the shape and dtype of any columns that should have others. Within a folder, a subfolder named `label=3`
    gives its rows that column, and names that start with `_` or `.` are passed over.
    """
    table = _Table(paths, columns, element_spec, storage_options)
    is_lazy = table.is_remote if lazy is None else lazy
    return Dataset.from_tensor_slices(_RowGroups(table) if is_lazy else table.loaded())


def parquet_columns(paths: Paths, columns: Sequence[str] | None = None) -> dict[str, Column]:
    """The columns of `read_parquet`, in memory and in the file's order."""
    return _Table(paths, columns, None, None).loaded()


class _Shard(NamedTuple):
    parquet: ParquetFile
    keys: dict[str, ArrowArray]  # the scalar that each of its `key=value` folders stands for
    names: dict[str, str]  # what it calls each chosen column


class _Table:
    """The files' footers, brought to one set of columns with one type each."""

    def __init__(
        self, paths: Paths, columns: Sequence[str] | None, declared: object, storage_options: StorageOptions
    ) -> None:
        pa = import_extra("pyarrow", "tables")
        columns = [columns] if isinstance(columns, str) else columns
        if columns is not None and not columns:
            raise ArgumentError("columns is empty. Name at least one, or pass None for all.")
        parts = find_parts(paths, storage_options)
        self.is_remote = any(file.location.local is None for file, _ in parts)
        self.shards: list[_Shard] = []
        self.with_gaps: set[str] = set()
        self.size = 0  # at least about so many bytes, once decoded
        self.types: dict[str, ArrowType] = {}
        self._footer_bytes, first = 0, None
        for parquet, (_, keys) in zip(_opened([file for file, _ in parts]), parts, strict=True):
            # A file with no rows often has no columns either, or no types for them.
            if parquet.counts.any():
                self._add(parquet, keys, columns)
            first = first or (parquet, keys)
        if not self.shards and first:
            self._add(*first, columns)
        self.declared = self._checked(declared)
        self.with_gaps = {
            name
            for name in self.with_gaps
            if pa.types.is_integer(self.types[name]) or pa.types.is_boolean(self.types[name])
        }

    def _add(self, parquet: ParquetFile, keys: dict[str, ArrowArray], columns: Sequence[str] | None) -> None:
        pa, file = import_extra("pyarrow", "tables"), parquet.file
        available = list(dict.fromkeys([*parquet.fields, *keys]))
        names = {name: name for name in available} if columns is None else _chosen(columns, available, file)
        if self.shards and set(names) != set(self.types):
            raise FormatError(
                f"{file} has the columns {available}, but {self.shards[0].parquet.file} has {list(self.types)}. "
                "Pick common ones with columns=[...]."
            )
        for name, own in names.items():
            if own in parquet.fields:
                kind, has_gaps, size = parquet.fields[own].type, parquet.has_gaps(own), parquet.size_of(own)
            else:
                kind, has_gaps, size = keys[own].type, not keys[own].is_valid, 0
            self.with_gaps.update([name] * has_gaps)
            self.size += size
            if kind != (so_far := self.types.setdefault(name, kind)):
                try:
                    both = [pa.schema({name: each}) for each in (so_far, kind)]
                    self.types[name] = pa.unify_schemas(both, promote_options="permissive").types[0]
                except pa.ArrowException as error:
                    raise FormatError(
                        f"{file}: column {name!r} has the type {kind}, but {so_far} in the files from "
                        f"{self.shards[0].parquet.file} on. Leave it out with columns=[...]."
                    ) from error
        self._footer_bytes += parquet.footer_size
        parquet.keep_only(names.values(), footer=self._footer_bytes <= _FOOTERS_KEPT)
        # Thousands of files can then share one dict.
        is_as_before = self.shards and names == self.shards[-1].names
        self.shards.append(_Shard(parquet, keys, self.shards[-1].names if is_as_before else names))

    def _checked(self, declared: object) -> dict[str, Spec]:
        if declared is None:
            return {}
        if not isinstance(declared, Mapping) or not all(isinstance(each, Spec) for each in declared.values()):
            raise UsageError(
                f"element_spec must be a dict with a jf.Spec for some columns, not {shown(declared)}.\n"
                '    write:  element_spec={"age": jf.Spec((), "float32")}'
            )
        if unknown := [name for name in declared if name not in self.types]:
            raise ArgumentError(f"element_spec names {unknown[0]!r}, but the columns are {list(self.types)}.")
        return {
            name: RaggedSpec(spec.shape, spec.dtype) if None in spec.shape else spec
            for name, spec in declared.items()
        }

    @property
    def blocks(self) -> list[int]:
        return [count for shard in self.shards for count in shard.parquet.counts.tolist()]

    def place(self, name: str, shard: _Shard | None = None) -> str:
        return f"{(shard or self.shards[0]).parquet.file}: column {name!r}"

    def arrays(self, shard: _Shard, groups: range, names: Sequence[str]) -> dict[str, list[ArrowArray]]:
        """The chunks of some columns of some row groups, in the types that all files share."""
        pa, parquet = import_extra("pyarrow", "tables"), shard.parquet
        stored = parquet.read(groups, list({shard.names[name] for name in names} & set(parquet.fields)))
        arrays = {}
        for name in names:
            own, count = shard.names[name], int(parquet.counts[groups].sum())
            chunks = stored[own].chunks if own in stored else [pa.repeat(shard.keys[own], count)]
            try:
                arrays[name] = [
                    each if each.type == self.types[name] else each.cast(self.types[name]) for each in chunks
                ]
            except pa.ArrowException as error:
                raise FormatError(
                    f"{self.place(name, shard)} does not fit {self.types[name]}, its type in other files ({error})."
                ) from error
        return arrays

    def loaded(self) -> dict[str, Column]:
        # Each column is held twice while its pieces are joined.
        if 2 * self.size > memory_limit():
            raise self._too_large()
        pa, names, columns = import_extra("pyarrow", "tables"), list(self.types), {}

        def read(shard: _Shard) -> dict[str, list[ArrowArray]]:
            arrays = self.arrays(shard, range(len(shard.parquet.counts)), names)
            with damage_in(shard.parquet.file):
                for chunk in itertools.chain(*arrays.values()):
                    chunk.validate(full=True)
            return arrays

        try:
            parts = list(in_parallel(read, self.shards, 8 if self.is_remote else 1))
            for name, kind in self.types.items():
                array = pa.chunked_array([chunk for part in parts for chunk in part.pop(name)], kind)
                place, spec = self.place(name), self.declared.get(name)
                columns[name] = to_column(array, place) if spec is None else to_declared(array, spec, place)
        except MemoryError as error:
            raise self._too_large() from error
        blocks = self.blocks
        for column in columns.values():  # so that block_shuffle has one order, lazy or not
            column.blocks = blocks
        return columns

    def _too_large(self) -> DataError:
        others = f" and {len(self.shards) - 1} more files" * (len(self.shards) > 1)
        return DataError(
            f"The table in {self.shards[0].parquet.file}{others} is too large to load: it takes at least "
            f"{self.size / 1e9:.1f} GB, and twice that while loading.\n"
            "    write:  read_parquet(..., lazy=True), or pick fewer columns"
        )


class _RowGroups(LazyColumn):
    """A table whose rows, as dicts, are decoded a row group at a time."""

    def __init__(self, table: _Table) -> None:
        pa, self._table = import_extra("pyarrow", "tables"), table
        self._spec = {
            name: table.declared.get(name)
            or spec_of_type(pa.float64() if name in table.with_gaps else kind, table.place(name))
            for name, kind in table.types.items()
        }
        self._names = list(self._spec)  # those that are read
        self._ready = {name for name, kind in table.types.items() if is_ready(kind)}
        self._ready -= {*table.declared, *table.with_gaps}
        self.blocks = table.blocks
        self._starts = np.cumsum([0, *table.blocks])
        self._first_groups = np.cumsum([0, *(len(shard.parquet.counts) for shard in table.shards)])
        self.most_loads = 32 if table.is_remote else min(os.cpu_count() or 1, 8)

    @property
    def spec(self) -> dict[str, Spec]:
        return self._spec

    def __len__(self) -> int:
        return int(self._starts[-1])

    def fingerprint(self) -> str:
        digest = hashlib.sha256(ascii(self._spec).encode())
        for parquet, keys, names in self._table.shards:
            values = {name: key.as_py() for name, key in keys.items()}
            digest.update(ascii((parquet.file.stamp, parquet.checksum, values, names)).encode())
        return digest.hexdigest()

    def without(self, leaves: set[int]) -> Column:
        narrower = copy.copy(self)
        narrower._names = [name for leaf, name in enumerate(sorted(self._spec)) if leaf not in leaves]
        return narrower

    def read_block(self, rows: np.ndarray) -> Block:
        shard, arrays, start = self._row_group(rows[0])
        return self._block(shard, arrays, rows - start)

    def load(self, rows: np.ndarray) -> Loaded:
        """A fault is for whoever reads a row that has it, and the row group is not decoded again for each."""
        try:
            shard, arrays, start = self._row_group(rows[0])
        except DamagedRowsError as error:
            return Loaded(functools.partial(_fail, str(error)), 0)
        try:
            return Loaded.of(self._block(shard, arrays, rows - start))
        except DataError:
            size = sum(array.nbytes for array in arrays.values())
            return Loaded(lambda own: self._block(shard, arrays, rows[own] - start), size)

    def _row_group(self, row: int) -> tuple[_Shard, dict[str, ArrowArray], int]:
        """The file of a row, its whole row group, and the number of that group's first row."""
        pa, table = import_extra("pyarrow", "tables"), self._table
        block = int(np.searchsorted(self._starts, row, side="right")) - 1
        number = int(np.searchsorted(self._first_groups, block, side="right")) - 1
        shard = table.shards[number]
        group = block - int(self._first_groups[number])
        arrays = table.arrays(shard, range(group, group + 1), self._names)
        joined = {
            name: each[0] if len(each) == 1 else pa.concat_arrays(each) for name, each in arrays.items()
        }
        return shard, joined, int(self._starts[block])

    def _block(self, shard: _Shard, arrays: dict[str, ArrowArray], rows: np.ndarray) -> Block:
        block = {name: blanks(spec, len(rows)) for name, spec in self._spec.items() if name not in arrays}
        for name, whole in arrays.items():
            array, place = rows_of(whole, rows), self._table.place(name, shard)
            with damage_in(place, DamagedRowsError):  # such as text that is not UTF-8
                if name in self._ready and not array.null_count:
                    block[name] = array.to_numpy(zero_copy_only=False, writable=True)
                else:
                    block[name] = to_declared(array, self._spec[name], place).read(np.arange(len(rows)))
        return block


def _fail(message: str, rows: np.ndarray) -> Block:
    raise DamagedRowsError(message)


def _chosen(columns: Sequence[str], available: list[str], file: File) -> dict[str, str]:
    """What a file calls each of `columns`. The name of a struct stands for all its fields."""
    names: dict[str, str] = {}
    for name in columns:
        fields = [] if name in available else [each for each in available if each.startswith(f"{name}.")]
        names |= {each: each for each in fields} or {name: find_column(name, available, file)}
    return names


def _opened(files: list[File]) -> Iterator[ParquetFile]:
    first = ParquetFile(files[0], _FIRST_FOOTER_BYTES)
    yield first
    guess = first.footer_size * 5 // 4 + 1024
    yield from in_parallel(lambda file: ParquetFile(file, guess), files[1:], _threads_for(files))


def _threads_for(files: Iterable[File]) -> int:
    """How many small reads to have under way. A local path may be a network's, too."""
    return 64 if any(file.location.local is None for file in files) else 4
