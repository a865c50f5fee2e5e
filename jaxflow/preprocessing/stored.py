"""Fitted transforms as JSON and arrays: in a file of their own, or inside a saved model."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxflow.core.columns import object_array
from jaxflow.core.errors import FormatError, UsageError
from jaxflow.core.files import PathLike
from jaxflow.core.storage import NewerFormatError, load_arrays, save_arrays
from jaxflow.preprocessing.discretization import Discretization
from jaxflow.preprocessing.layer import Layer
from jaxflow.preprocessing.lookup import IntegerLookup, StringLookup
from jaxflow.preprocessing.normalization import Normalization
from jaxflow.preprocessing.text import TextVectorization

VERSION = 1
_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Discretization, IntegerLookup, Normalization, StringLookup, TextVectorization)
}


def to_stored(layer: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The JSON-serialisable settings of a fitted transform, and its numeric arrays."""
    name = type(layer).__name__
    if _KINDS.get(name) is not type(layer):
        raise UsageError(f"Only the transforms of jf.preprocessing can be saved, not a {name}.")
    layer._require_fitted()
    settings = layer._settings()
    for setting, value in settings.items():
        if callable(value):
            raise UsageError(
                f"This {name} cannot be saved: its {setting} is a function, and files hold no code. "
                f"Apply the function in a host_map before it, and give a built-in {setting}."
            )
    arrays = {}
    for key, array in layer._seen.items():
        if array.dtype == object:
            key, array = f"{key}.json", np.frombuffer(json.dumps(array.tolist()).encode(), np.uint8)
        arrays[key] = array
    settings = json.loads(json.dumps(settings, default=lambda number: number.item()))
    return {"version": VERSION, "class": name, "settings": settings}, arrays


def from_stored(info: Any, arrays: Mapping[str, np.ndarray], place: Any = "The stored preprocessing") -> Any:
    """The inverse of `to_stored`."""
    try:
        if info["version"] > VERSION:
            raise NewerFormatError(f"{place} has version {info['version']}. Upgrade jaxflow.")
        seen = {
            key.removesuffix(".json"): object_array(json.loads(a.tobytes())) if key.endswith(".json") else a
            for key, a in arrays.items()
        }
        layer = _KINDS[info["class"]](**info["settings"])
        layer = layer._having(seen) if seen else layer
        layer._require_fitted()
    except NewerFormatError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise FormatError(f"{place} is damaged, or from a later jaxflow ({error!r}).") from error
    return layer


def save(layer: Layer, path: PathLike) -> None:
    """See `Layer.save`."""
    save_arrays(path, "preprocessing", VERSION, *to_stored(layer))


def load(path: PathLike) -> Any:
    """The transform that its `save` method wrote. It can go on adapting. No code is run from the file."""
    stored = load_arrays(path, "preprocessing", VERSION)
    return from_stored(stored.info, stored.arrays, path)
