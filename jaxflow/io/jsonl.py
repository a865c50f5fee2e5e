"""JSON Lines: an object on each line."""

import contextlib
import functools
import json
import operator
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypedDict

import jax

from jaxflow.core.aliases import Block, ElementSpec, Json
from jaxflow.core.errors import ArgumentError, BrokenFileError, FormatError, UsageError, shown
from jaxflow.core.paths import File, Paths, StorageOptions, find_files
from jaxflow.core.spec import RaggedSpec, Spec
from jaxflow.data.dataset import Dataset
from jaxflow.io.json_columns import (
    MOST_DEPTH,
    MisfitError,
    UnseenSpec,
    fields_of,
    keys_with_values,
    spec_for,
)
from jaxflow.io.lines import Lines
from jaxflow.io.opening import column_names, warn
from jaxflow.io.shards import Decoder, Place, Shards, sample

_FRAMING = Lines(skips_blanks=True)


def read_jsonl(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    element_spec: Mapping[str, ElementSpec] | None = None,
    storage_options: StorageOptions = None,
) -> Dataset:
    """The objects of JSON Lines files, plain, gzip or zstd, as dicts. They are read when they are needed.

    Reading in order starts at once. `len`, indexing and shuffling first go through the files to build an index,
    which is kept for later runs. Blank lines are passed over.

    Types are guessed from the first lines of a few files. A gap is NaN, `""` or an empty list, and makes
    integers float64. A later value that does not fit is an error that names its line.

    Args:
        paths: A path, a URL, a pattern or a list of those.
        columns: The keys to read. By default, all that the first lines or `element_spec` have.
        element_spec: A `jf.Spec`, or a dict of them, for any keys that should not be guessed. A key that
            is declared as `str` takes any value, as its JSON text.
        storage_options: What fsspec needs to reach a URL.
    """
    columns, declared = column_names(columns), _checked(element_spec)
    if extra := [name for name in declared if name not in (columns or declared)]:
        raise ArgumentError(f"element_spec has {extra}, which columns leaves out. Add them there.")
    files = find_files(paths, storage_options)
    wanted = columns and [name for name in columns if name not in declared]
    guessed = _guessed(files, wanted, declared) if wanted != [] else {}
    return Shards("read_jsonl", files, _FRAMING, _Objects(declared, guessed, columns is None)).dataset()


def _checked(element_spec: object) -> dict[str, ElementSpec]:
    def checked(node: object) -> ElementSpec:
        if isinstance(node, Mapping) and node and all(isinstance(key, str) for key in node):
            return {key: checked(value) for key, value in node.items()}
        if (
            isinstance(node, Spec)
            and node is not element_spec
            and getattr(node.dtype, "kind", "O") not in "Ocm"
        ):
            return (RaggedSpec if None in node.shape else Spec)(node.shape, node.dtype)
        raise UsageError(
            f"element_spec must be a dict from key to a jf.Spec of numbers, text or dates, not {shown(element_spec)}.\n"
            '    write:  element_spec={"text": jf.Spec((), str), "ids": jf.Spec((None,), "int32")}'
        )

    return {} if element_spec is None else checked(element_spec)


def _guessed(
    files: Sequence[File], wanted: Sequence[str] | None, declared: Collection[str]
) -> dict[str, ElementSpec]:
    objects, lines = [], sample(files, _FRAMING)
    for line in lines:
        with contextlib.suppress(FormatError):
            objects.append(_parsed(line, ""))
    if lines and not (objects or declared):
        # Reading names the line.
        stand_in = _Objects({}, {"": Spec((), str)}, False)
        next(Shards("read_jsonl", files, _FRAMING, stand_in).dataset().as_numpy_iterator())
    keys = list(dict.fromkeys(key for each in objects for key in each))
    if missing := [name for name in wanted or () if name not in keys]:
        raise ArgumentError(
            f"The first lines of {files[0]} have no key {missing[0]!r}, only {keys}. "
            "If it comes later, declare it in element_spec."
        )
    try:
        spec = {
            key: spec_for([each.get(key) for each in objects])
            for key in wanted or keys
            if key not in declared
        }
    except RecursionError:
        raise FormatError(
            f"{files[0]} has values nested over {MOST_DEPTH} deep. Leave their key out with columns=[...]."
        ) from None
    if not (declared or jax.tree.leaves(spec)):
        raise FormatError(
            f"{files[0]} has no line with a value, so there are no types to guess. Declare them in element_spec."
        )
    return {key: field for key, field in spec.items() if field != {}}


def _parsed(line: bytes, place: str) -> dict[str, Json]:
    try:
        value = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise FormatError(f"{place} is not UTF-8 text ({error}). Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg}, at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise FormatError(
            f"{place} is not JSON ({cause}): {reprlib.repr(line.decode().strip())}\n"
            "    each line must hold one whole object; mend it, or skip it with ignore_errors()"
        ) from None
    if not isinstance(value, dict):
        raise FormatError(
            f"{place} holds {reprlib.repr(value)}, which is not an object.\n"
            "    each line must hold one; for other values, write:  read_text_lines(paths).host_map(json.loads)"
        )
    return value


@functools.cache
def _quick_parser(keys: tuple[str, ...] | None) -> Callable[[bytes], Json]:
    """msgspec, which is several times as fast as `json`, and passes over the keys that are not wanted."""
    try:
        import msgspec
    except ImportError:
        return lambda line: _parsed(line, "")
    if keys is not None:
        with contextlib.suppress(ValueError):  # It refuses names with quotes and the like.
            return msgspec.json.Decoder(TypedDict("Line", dict.fromkeys(keys, Any), total=False)).decode  # type: ignore[operator]
    return msgspec.json.Decoder(dict).decode


class _Objects(Decoder):
    def __init__(
        self, declared: dict[str, ElementSpec], guessed: dict[str, ElementSpec], is_all: bool
    ) -> None:
        self._declared, self._guessed, self._is_all = declared, guessed, is_all
        self.spec = jax.tree.map(
            lambda leaf: (RaggedSpec if None in leaf.shape else Spec)(leaf.shape, leaf.dtype),
            declared | guessed,
        )
        self._has_warned = False

    def fingerprint(self, stamps: str) -> str:
        return f"jsonl:{self._declared}:{self._guessed}:{stamps}"

    def __call__(self, records: list[bytes], place: Place) -> Block:
        objects, unknown = self._objects(records, place), set[str]()
        try:
            block = self._block(objects, unknown)
        except (MisfitError, RecursionError):
            for row, each in enumerate(objects):
                self._check(each, place(row))
            raise
        if self._is_all:
            unknown |= keys_with_values(objects, self.spec)
        if unknown and not self._has_warned:
            warn(
                f"From about {place(0)} on, lines have the keys {reprlib.repr(sorted(unknown))}, which the first "
                "lines lack, so they are left out. Declare them in element_spec, or choose keys with columns=[...]."
            )
            self._has_warned = True
        return block

    def _objects(self, records: list[bytes], place: Place) -> list[Json]:
        parse, objects = _quick_parser(None if self._is_all else tuple(self.spec)), []
        with contextlib.suppress(Exception):
            return list(map(parse, records))
        for record in records:
            try:
                objects.append(parse(record))
            except Exception:  # Python writes NaN and lone surrogates, and only its own parser takes them.
                try:
                    objects.append(_parsed(record, ""))
                except FormatError as error:
                    raise FormatError(f"{place(len(objects))}{error}") from None
        return objects

    def _block(self, objects: list[Json], unknown: set[str]) -> Block:
        declared = fields_of(objects, self._declared, True, unknown)
        return declared | fields_of(objects, self._guessed, False, unknown)

    def _check(self, line: Json, place: str) -> None:
        try:
            self._block([line], set())
        except RecursionError:
            raise FormatError(f"{place} has values nested over {MOST_DEPTH} deep.") from None
        except MisfitError as misfit:
            spec = functools.reduce(operator.getitem, misfit.path, self._declared | self._guessed)
            start = f"{place}: {'.'.join(misfit.path)!r} {misfit}, which does not fit {spec}"
            if misfit.path[0] in self._declared:
                raise FormatError(f"{start}. Change element_spec, or skip it with ignore_errors().") from None
            # Skipping the line would lose sound data.
            kind = BrokenFileError if misfit.is_sound or isinstance(spec, UnseenSpec) else FormatError
            raise kind(
                f"{start}, the guess from the first lines.\n"
                "    declare its type in element_spec (float64 takes gaps, and str takes anything), "
                "or leave it out with columns=[...]"
            ) from None
