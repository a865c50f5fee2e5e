"""Going through all the lines of JSON files, for the types that their first lines gave too narrowly."""

import itertools
import json
from collections.abc import Iterator, Set

import jax
import numpy as np

from jaxflow.core.aliases import ElementSpec, Json
from jaxflow.core.spec import RaggedSpec, Spec
from jaxflow.io.framing import Run
from jaxflow.io.json_columns import UnseenSpec
from jaxflow.io.json_parsing import members_at_once, members_of, sound_objects
from jaxflow.io.lines import Lines

KeyPath = tuple[str, ...]


class SurveyedLines(Lines):
    """Lines whose findings are the paths, as JSON, of the fields of a guess that must be widened."""

    def __init__(self, guessed: dict[str, ElementSpec]) -> None:
        super().__init__(skips_blanks=True)
        self._narrow = {
            key: field for key, field in guessed.items() if any(map(_is_narrow, jax.tree.leaves(field)))
        }
        self.has_doubts = bool(self._narrow)
        for path, leaf in jax.tree.leaves_with_path(self._narrow):
            self.name += f":{jax.tree_util.keystr(path)}{leaf.shape}{leaf.dtype}" * _is_narrow(leaf)

    def findings(self, run: Run) -> set[str]:
        if not (keys := tuple(self._narrow)):
            return set()
        records = run.records()
        members = members_at_once(records, keys, True) or members_of(sound_objects(records.contents()), keys)
        return {
            json.dumps(path) for key in keys for path in _outgrown(members[key], self._narrow[key], (key,))
        }


def widened(guessed: ElementSpec, findings: Set[str], path: KeyPath = ()) -> ElementSpec:
    if isinstance(guessed, dict):
        return {key: widened(field, findings, (*path, key)) for key, field in guessed.items()}
    if json.dumps(path) not in findings:
        return guessed
    dtype = str if isinstance(guessed, UnseenSpec) else np.float64
    return (RaggedSpec if guessed.shape else Spec)(guessed.shape, dtype)


def _is_narrow(leaf: Spec) -> bool:
    return leaf.dtype.kind in "biu" or isinstance(leaf, UnseenSpec)


def _outgrown(values: list[Json], field: ElementSpec, path: KeyPath, depth: int = 0) -> Iterator[KeyPath]:
    """The fields with a gap or a fraction among whole numbers, or with text where only gaps were seen.

    `depth` counts the lists that these values have been taken out of.
    """
    if isinstance(field, dict):
        for key, inner in field.items():
            members = [each.get(key) if each else None for each in values if type(each) in (dict, type(None))]
            yield from _outgrown(members, inner, (*path, key), depth)
    if depth < min(len(leaf.shape) for leaf in jax.tree.leaves(field)):
        items = list(itertools.chain.from_iterable(each for each in values if type(each) is list))
        yield from _outgrown(items, field, path, depth + 1)
    elif isinstance(field, Spec) and _is_narrow(field) and _needs_more(values, field):
        yield path


def _needs_more(values: list[Json], leaf: Spec) -> bool:
    kinds = set(map(type, values))
    if isinstance(leaf, UnseenSpec):
        return str in kinds
    has_floats = float in kinds and leaf.dtype.kind != "b"
    return type(None) in kinds or (
        has_floats and not all(each.is_integer() for each in values if type(each) is float)
    )
