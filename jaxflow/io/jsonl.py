"""JSON Lines: an object on each line."""

import functools
import operator
import reprlib
from collections.abc import Collection, Mapping, Sequence, Set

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
from jaxflow.io.json_parsing import Members, members_at_once, members_of, object_in, sound_objects
from jaxflow.io.json_survey import SurveyedLines, widened
from jaxflow.io.lines import Lines
from jaxflow.io.opening import column_names, warn
from jaxflow.io.records import Records
from jaxflow.io.shards import Decoder, Place, Shards, findings_if_small, sample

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
    integers float64, as a fraction does. Later lines count too in local files of up to 4 MiB in all, which
    are read on opening, and in a dataset that needs the index. Elsewhere a value that does not fit is an
    error that names its line.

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
    decoder, surveyed = _Objects(declared, guessed, columns is None), SurveyedLines(guessed)
    if surveyed.has_doubts and (findings := findings_if_small(files, surveyed)) is not None:
        return Shards("read_jsonl", files, _FRAMING, decoder.given(findings)).dataset()
    return Shards("read_jsonl", files, surveyed, decoder).dataset()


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
    objects = sound_objects(lines := sample(files, _FRAMING))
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


def _objects(lines: Records, place: Place) -> list[dict[str, Json]]:
    objects: list[dict[str, Json]] = []
    try:
        for line in lines.contents():
            objects.append(object_in(line))
    except FormatError as error:
        raise FormatError(f"{place(len(objects))}{error}") from None
    return objects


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

    def given(self, findings: Set[str]) -> "_Objects":
        return _Objects(self._declared, widened(self._guessed, findings), self._is_all) if findings else self

    def __call__(self, records: Records, place: Place) -> Block:
        keys, unknown = tuple(self.spec), set[str]()
        if (members := members_at_once(records, keys, not self._is_all)) is None:
            members = members_of(objects := _objects(records, place), keys)
            unknown |= keys_with_values(objects, keys) if self._is_all else set()
        try:
            block = self._block(members, unknown)
        except (MisfitError, RecursionError):
            for row in range(len(records)):
                self._check({key: [values[row]] for key, values in members.items()}, place(row))
            raise
        if unknown and not self._has_warned:
            warn(
                f"From about {place(0)} on, lines have the keys {reprlib.repr(sorted(unknown))}, which the first "
                "lines lack, so they are left out. Declare them in element_spec, or choose keys with columns=[...]."
            )
            self._has_warned = True
        return block

    def _block(self, members: Members, unknown: set[str]) -> Block:
        declared = fields_of(members, self._declared, True, unknown)
        return declared | fields_of(members, self._guessed, False, unknown)

    def _check(self, line: Members, place: str) -> None:
        try:
            self._block(line, set())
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
