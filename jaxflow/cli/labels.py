"""Which field holds the labels, and what a model should make of them."""

import unicodedata
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxflow.core.errors import DataError
from jaxflow.io.opening import warn

_LABEL_NAMES = ("label", "labels", "target", "class", "species", "y")
_MAX_GUESSED_CLASSES, _MAX_CLASSES = 50, 100_000


def named_label(names: Collection[str]) -> str | None:
    """The field whose name says that it holds the labels."""
    return next((name for usual in _LABEL_NAMES for name in names if name.lower() == usual), None)


def is_gap(values: np.ndarray) -> np.ndarray:
    return values == "" if values.dtype == object else values != values


def as_names(values: np.ndarray) -> np.ndarray:
    """Values as the names of categories, which are the same for 3 and 3.0."""
    if values.dtype == object:
        return values
    distinct, inverse = np.unique(values, return_inverse=True)
    names = [
        str(int(value) if values.dtype.kind == "f" and value.is_integer() else value) for value in distinct
    ]
    return np.array(names, object)[inverse]


def describe_labels(values: np.ndarray, task: str | None, place: str) -> dict[str, Any]:
    """The `task`, and the `classes` if there are any. Text and a few whole numbers are classes."""
    distinct = np.unique(values[~is_gap(values)])
    is_number = values.dtype.kind in "iuf"
    if task is None:
        is_few = (
            is_number and len(distinct) <= _MAX_GUESSED_CLASSES and (distinct == np.round(distinct)).all()
        )
        task = "regression" if is_number and not is_few else "classification"
    if task == "regression":
        if not is_number:
            raise DataError(
                f"{place} does not hold numbers, which a regression needs. Name another with --label."
            )
        return {"task": task, "classes": None}
    if not 2 <= len(distinct) <= min(_MAX_CLASSES, max(len(values) // 2, _MAX_GUESSED_CLASSES)):
        raise DataError(
            f"{place} has {len(distinct)} different value(s) in {len(values)} rows, so they cannot be "
            "classes to learn. Name another with --label."
        )
    classes, spellings = as_names(distinct).tolist(), dict[str, str]()
    for name in classes:
        first = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name and len(name) > 1:
            warn(f"{place} has {first!r} and {name!r}, which count as two classes. Is one a misspelling?")
    return {"task": task, "classes": classes}


def encode_labels(values: np.ndarray, classes: list[str] | None, place: str) -> np.ndarray:
    """The int32 number of each value's class, or without classes the values as float32."""
    if classes is None:
        if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
            raise DataError(f"{place} must hold finite numbers.")
        return values.astype(np.float32)
    numbers = {name: number for number, name in enumerate(classes)}
    try:
        return np.array([numbers[name] for name in as_names(values)], np.int32)
    except KeyError as error:
        raise DataError(f"{place} holds {error}, which is not one of the classes {classes[:20]}.") from None
