"""What the adaptable transforms share: settings, what they have seen, and saving."""

import abc
import dataclasses
import json
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core.errors import ArgumentError, DataError, UsageError, shown
from jaxflow.core.files import PathLike
from jaxflow.core.paths import StorageOptions, locate
from jaxflow.core.spec import is_numeric, spec_of
from jaxflow.core.storage import save_arrays
from jaxflow.preprocessing.reading import Piece, pieces

Seen = dict[str, np.ndarray]
KIND = "preprocessing"


@dataclass(frozen=True, eq=False, repr=False)
class Layer(abc.ABC):
    """An immutable transform. Its fields are its settings, and `_seen` is a summary of the data."""

    _seen: Seen = field(default_factory=dict, init=False)
    # The format whose rules it follows and in which it is saved. A loaded layer keeps its file's.
    _version = 1

    @abc.abstractmethod
    def _given(self) -> str | None:
        """The setting that takes the place of adapting, if it was given."""

    @abc.abstractmethod
    def _summarise(self, data: Iterator[Piece], seen: Seen) -> Seen:
        """The summary `seen`, which may be empty, with `data` added."""

    def adapt(self, data: Any, reset_state: bool = True, *, steps: int | None = None) -> Self:
        """A copy fitted to `data`, in one pass. With `reset_state=False` it adds to what was seen before.

        `data` is an array, a `Ragged`, or a dataset or iterable of arrays, batched or not, of which
        `steps` elements are read at most. Gaps (NaN and `None`) and padding are skipped.
        """
        name = type(self).__name__
        if given := self._given():
            raise UsageError(f"This {name} was given its {given}, so it cannot adapt. Leave {given}= out.")
        seen = self._summarise(pieces(data, steps, f"{name}.adapt"), {} if reset_state else self._seen)
        if not seen:
            raise DataError(f"{name}.adapt found no values: the data is empty, or holds only gaps.")
        return self._having(seen)

    def save(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write one file, which `jf.preprocessing.load` reads."""
        save_arrays(locate(path, storage_options), KIND, self._version, *to_stored(self))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Layer)
            and (type(self), self._settings()) == (type(other), other._settings())
            and self._version == other._version
            and self._seen.keys() == other._seen.keys()
            and all(np.array_equal(array, other._seen[name]) for name, array in self._seen.items())
        )

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        defaults = {item.name: item.default for item in dataclasses.fields(self)}
        changed = [f"{k}={reprlib.repr(v)}" for k, v in self._settings().items() if v != defaults[k]]
        return f"<{'adapted ' * bool(self._seen)}{type(self).__name__}({', '.join(changed)})>"

    def _settings(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in dataclasses.fields(self) if item.init}

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _having(self, seen: Seen) -> Self:
        fitted = type(self)(**self._settings())
        fitted._set("_seen", {name: read_only(array) for name, array in seen.items()})
        return fitted

    def _require_fitted(self) -> None:
        if not self._seen and not self._given():
            name = type(self).__name__
            raise UsageError(
                f"This {name} has not been adapted. adapt() returns the fitted value, and does not change "
                f"the original.\n    write:  layer = jf.preprocessing.{name}(...).adapt(data)"
            )

    def _choice(self, name: str, *choices: Any) -> None:
        if getattr(self, name) not in choices:
            raise ArgumentError(f"{name} must be one of {choices}, not {shown(getattr(self, name))}.")

    def _numbers(self, x: Any) -> tuple[Any, Any]:
        """`x` as an array, and the module to compute with: host values stay on the host, with 64 bits."""
        if isinstance(x, jax.Array):
            return x, jnp
        if isinstance(x, list | tuple) and any(isinstance(item, jax.Array) for item in x):
            return jnp.asarray(x), jnp
        array = np.asarray(x)
        if array.dtype == object and all(isinstance(item, int | float | None) for item in array.flat):
            array = array.astype(np.float64)
        if not is_numeric(array.dtype):
            found = f"{spec_of(array).dtype.name} values" if array.ndim else f"a {type(x).__name__}"
            raise DataError(f"{type(self).__name__} takes an array of numbers, not {found}.")
        return array, np


def to_stored(layer: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The JSON-serialisable settings of a fitted transform, and its numeric arrays."""
    name = type(layer).__name__
    if not isinstance(layer, Layer) or not type(layer).__module__.startswith("jaxflow.preprocessing."):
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
    return {"version": layer._version, "class": name, "settings": settings}, arrays


def read_only(array: Any) -> np.ndarray:
    """A copy that cannot be written to."""
    copy = np.array(array)
    copy.flags.writeable = False
    return copy
