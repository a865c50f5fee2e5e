"""Fitted transforms as JSON and arrays: in a file of their own, or inside a saved model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxflow.core.columns import object_array
from jaxflow.core.errors import FormatError
from jaxflow.core.files import PathLike
from jaxflow.core.nesting import parse_json
from jaxflow.core.paths import StorageOptions, locate
from jaxflow.core.storage import NewerFormatError, load_arrays
from jaxflow.preprocessing.discretization import Discretization
from jaxflow.preprocessing.layer import KIND, to_stored
from jaxflow.preprocessing.lookup import IntegerLookup, StringLookup
from jaxflow.preprocessing.normalization import Normalization
from jaxflow.preprocessing.text import TextVectorization

__all__ = ["from_stored", "load", "to_stored"]

VERSION = 2
_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Discretization, IntegerLookup, Normalization, StringLookup, TextVectorization)
}


def from_stored(info: Any, arrays: Mapping[str, np.ndarray], place: Any = "The stored preprocessing") -> Any:
    """The inverse of `to_stored`."""
    try:
        if info["version"] > VERSION:
            raise NewerFormatError(f"{place} has version {info['version']}. Upgrade jaxflow.")
        seen = {
            key.removesuffix(".json"): _tokens(a.tobytes()) if key.endswith(".json") else a
            for key, a in arrays.items()
        }
        layer = _KINDS[info["class"]](**info["settings"])
        layer = layer._having(seen) if seen else layer
        layer._require_fitted()
        if info["version"] < layer._version:
            layer._set("_version", info["version"])
    except NewerFormatError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise FormatError(f"{place} is damaged, or from a later jaxflow ({error!r}).") from error
    return layer


def _tokens(text: bytes) -> np.ndarray:
    tokens = parse_json(text, "its list of tokens")
    if not isinstance(tokens, list) or not {list, dict}.isdisjoint(map(type, tokens)):
        raise ValueError("its tokens are nested or missing, and must be one flat list")
    return object_array(tokens)


def load(path: PathLike, *, storage_options: StorageOptions = None) -> Any:
    """Load a transform that its `save` method wrote. It can be adapted further. No code is run from the file."""
    stored = load_arrays(locate(path, storage_options), KIND, VERSION)
    return from_stored(stored.info, stored.arrays, path)
