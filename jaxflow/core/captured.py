"""What a user's function reads besides its arguments.

A function is traced again for each new shape, perhaps long after the first time. If a variable that it
reads has changed in between, the two programs disagree, and nothing in JAX says so.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import random
import sys
import types
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxflow.core.errors import TraceError
from jaxflow.core.keys import is_key
from jaxflow.core.user_code import INSTALLED

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype)
# A look must stay cheap beside a trace, so it stops at these sizes.
_MOST_VALUES, _MOST_ITEMS, _MOST_DEPTH, _MOST_NUMBERS = 4096, 256, 12, 2**20


class Captured:
    """The values that `function` reaches through its closure, globals and defaults, as they are now."""

    def __init__(self, function: object) -> None:
        self._function = function
        self._values = _values_read_by(function)
        self._own: set[str] = set()

    def changed(self) -> str | None:
        """The name of a value that is no longer what it was, leaving out those the function itself changes."""
        names = _differing(self._values, _values_read_by(self._function))
        others = (name for name in names if name not in self._own)
        return next((name for name in others if not isinstance(self._values[name], _Draws)), None)

    def check(self, label: str) -> None:
        """Raise if a value has changed. `label` is how the message refers to the function."""
        if (name := self.changed()) is not None:
            raise changed_error(label, name)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around a call of the function: what changes now, such as a count of its calls, is its own."""
        before = _values_read_by(self._function)
        try:
            yield
        finally:
            self._own.update(_differing(before, _values_read_by(self._function)))

    def drawn_from(self) -> str | None:
        """The name of a random generator that was drawn from while the function was `running`."""
        return min((name for name in self._own if isinstance(self._values.get(name), _Draws)), default=None)


class ChangedError(TraceError):
    """A function can be traced, but no longer to the same effect."""


def changed_error(label: str, name: str) -> ChangedError:
    return ChangedError(
        f"{label} reads `{name.strip()}`, which has changed since the function was first traced. Its compiled "
        "program holds the old value, and one for a new shape would hold the new.\n"
        "    bind the value, as in  lambda x, k=k: x * k,  or build it anew after the change"
    )


@dataclass(frozen=True)
class _Draws:
    """The state of a random generator."""

    state: object


class _DeviceArray:
    """Equal to another of the same values, which are only fetched if the two are separate arrays."""

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _DeviceArray) or self.array is other.array:
            return isinstance(other, _DeviceArray)
        pair = self.array, other.array
        if any(each.is_deleted() or not each.is_fully_addressable for each in pair):
            return False
        with jax.core.eval_context():
            old, new = (jax.random.key_data(each) if is_key(each) else each for each in pair)
        return summary(jax.device_get(old)) == summary(jax.device_get(new))


def _differing(before: dict[str, object], after: dict[str, object]) -> list[str]:
    return [name for name, value in before.items() if name in after and after[name] != value]


def _values_read_by(function: object) -> dict[str, object]:
    # An object may be passed to a helper that picks its attributes, so the second look knows all their names.
    words: set[str] = set()
    _Look(words).at("", function)
    look = _Look(words)
    look.at("", function)
    found = look.found | {"random": summary(random), "np.random": summary(np.random)}
    if "torch" in sys.modules and hasattr(sys.modules["torch"], "get_rng_state"):
        found["torch"] = _Draws(sys.modules["torch"].get_rng_state().numpy().tobytes())
    return found


def summary(value: Any) -> object:
    """Something equal for equal values, or None for a value that is judged by its parts."""
    if isinstance(value, _PLAIN):
        return type(value), value if isinstance(value, str | bytes | int) else repr(value)
    if isinstance(value, np.ndarray):
        sample = np.asarray(value).flat[:: value.size // _MOST_NUMBERS + 1]
        text = repr(sample[:_MOST_ITEMS].tolist()).encode() if value.dtype.kind in "OT" else sample.tobytes()
        return value.shape, value.dtype, zlib.crc32(text)
    if isinstance(value, jax.Array):
        return id(value) if isinstance(value, jax.core.Tracer) else _DeviceArray(value)
    if value is random or type(value) is random.Random:
        return _Draws(value.getstate())
    if isinstance(value, np.random.Generator):
        return _Draws(jax.tree.map(summary, value.bit_generator.state))
    if value is np.random or isinstance(value, np.random.RandomState):
        return _Draws(jax.tree.map(summary, value.get_state(legacy=False)))
    return None


@functools.lru_cache(1024)
def _named_in(code: types.CodeType) -> tuple[frozenset[str], ...]:
    """The globals that `code` reads, the variables that it assigns, and its attribute names and texts."""
    codes = [code]
    for each in codes:
        codes += [inner for inner in each.co_consts if isinstance(inner, types.CodeType)]
    steps = [step for each in codes for step in dis.get_instructions(each)]
    read, assigned, assigned_attributes, attributes = (
        frozenset(step.argval for step in steps if step.opname in kinds)
        for kinds in (
            ["LOAD_GLOBAL"],
            ["STORE_GLOBAL", "STORE_DEREF"],
            ["STORE_ATTR"],
            ["LOAD_ATTR", "LOAD_METHOD"],
        )
    )
    texts = {text for each in codes for text in each.co_consts if isinstance(text, str)}
    return read, assigned, attributes - assigned_attributes | texts


class _Look:
    """One walk from a function, which follows only the attributes and keys among `words`."""

    def __init__(self, words: set[str]) -> None:
        self.words = words
        self.found: dict[str, object] = {}
        self._seen: dict[int, object] = {}

    def at(self, name: str, value: Any, depth: int = 0) -> None:
        if len(self.found) + len(self._seen) > _MOST_VALUES or depth > _MOST_DEPTH:
            return
        while name in self.found:
            name += " "  # Two functions may each have a variable of this name.
        if (whole := summary(value)) is not None:
            self.found[name] = whole
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
                self.found[name] = getattr(getattr(value, "__code__", None), "co_code", None), value.__name__
            for part_name, part in list(self._parts(name, value)):
                self.at(part_name, part, depth + 1)

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, types.FunctionType):
            yield from self._variables(name, value)
        elif isinstance(value, types.MethodType):
            yield from [(name, value.__func__), (name or "self", value.__self__)]
        elif isinstance(value, functools.partial):
            yield from [(name, value.func), (f"{name}.args", value.args), *value.keywords.items()]
        elif isinstance(value, dict):
            items = itertools.islice(dict.items(value), _MOST_ITEMS)
            named = [(key, item) for key, item in items if not isinstance(key, str) or key in self.words]
            yield from ((f"{name}[{key!r}]", item) for key, item in named)
        elif isinstance(value, tuple) or (isinstance(value, list) and "append" not in self.words):
            yield f"len({name})", len(value)
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(value[:_MOST_ITEMS]))
        elif not isinstance(value, types.ModuleType) or not _is_installed(getattr(value, "__file__", None)):
            for word in ["__call__", "__wrapped__", *sorted(self.words)]:
                # Static, so that no property or __getattr__ runs.
                part = inspect.getattr_static(value, word, _Look)
                if isinstance(part, types.MemberDescriptorType) and not isinstance(value, type):
                    part = getattr(value, word, None)
                if part is not _Look and not isinstance(part, types.WrapperDescriptorType):
                    yield f"{name or 'self'}.{word}", part.fget if isinstance(part, property) else part

    def _variables(self, name: str, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        if _is_installed(code.co_filename):
            if hasattr(function, "__wrapped__"):
                yield name, function.__wrapped__
            return
        read, assigned, words = _named_in(code)
        self.words |= words
        variables = {
            each: function.__globals__[each] for each in sorted(read) if each in function.__globals__
        }
        for each, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                variables[each] = cell.cell_contents
        positional = reversed(code.co_varnames[: code.co_argcount])
        variables.update(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        variables.update(function.__kwdefaults__ or {})
        yield from ((each, value) for each, value in variables.items() if each not in assigned)


def _is_installed(path: str | None) -> bool:
    return path is None or path.startswith((*INSTALLED, "<frozen"))
