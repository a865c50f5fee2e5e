"""Digests of traced programs and of plain Python values, to tell whether they have changed."""

import dataclasses
import dis
import functools
import hashlib
import os
import re
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxflow.core.columns import Column, array_fingerprint
from jaxflow.core.files import file_stamp
from jaxflow.core.keys import is_key
from jaxflow.core.source import CheckedSource
from jaxflow.core.user_code import INSTALLED, UserCode

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_COSMETIC = ("name", "debug_info", "ctx_mesh", "in_shardings", "out_shardings", "sharding", "out_sharding")


def digest(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def host_array(array: Any) -> np.ndarray:
    if is_key(array):
        array = jax.random.key_data(array)
    return np.asarray(jax.device_get(array))


def jaxpr_digest(jaxpr: Any) -> str:
    """A digest of a jaxpr's operations and literals, whatever its functions and files are called."""
    numbers: dict[Any, int] = {}

    def name(variable: Any) -> Any:
        if isinstance(variable, Literal):
            return array_fingerprint(host_array(variable.val))
        return numbers.setdefault(variable, len(numbers)), variable.aval.str_short()

    def parameter(value: Any) -> Any:
        if isinstance(value, ClosedJaxpr):
            return jaxpr_digest(value.jaxpr), [array_fingerprint(host_array(each)) for each in value.consts]
        if isinstance(value, Jaxpr):
            return jaxpr_digest(value)
        if isinstance(value, tuple | list):
            return [parameter(each) for each in value]
        return None if callable(value) and not isinstance(value, type) else _ADDRESS.sub("", repr(value))

    lines = [[name(variable) for variable in (*jaxpr.constvars, *jaxpr.invars)]]
    for equation in jaxpr.eqns:
        settings = [
            (key, parameter(value)) for key, value in sorted(equation.params.items()) if key not in _COSMETIC
        ]
        lines.append([equation.primitive.name, settings, *map(name, [*equation.invars, *equation.outvars])])
    return digest(lines, [name(variable) for variable in jaxpr.outvars])


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """A jaxpr's equations, with those of the programs inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple | list) else (value,):
                if hasattr(inner, "eqns"):
                    yield from equations(inner)


class ValueDigest:
    """Digests a Python value: for a function its code, and what it closes over or names.

    With `cache` (the file being checked) everything counts, as do the files that strings name.
    Without, only constants count, and a path counts by its last part, so that a folder may move.
    With `stamps`, the digest of each named file or folder goes there, and only its name into the value's.
    """

    def __init__(self, cache: Path | None = None, stamps: dict[str, str] | None = None) -> None:
        self._cache, self._stamps = cache, stamps
        self._seen: dict[int, tuple[int, Any]] = {}
        self._user_code = UserCode()

    def reached(self) -> list[tuple[str, str]]:
        """Digests of what the values so far reach in the user's own modules and classes."""
        return [(name, self(value)) for name, value in self._user_code.members()]

    def __call__(self, value: Any) -> str:
        if value is None or isinstance(value, bool | int | float | complex | bytes | np.generic | np.dtype):
            return repr(value)
        if self._cache:
            self._user_code.note(value)
        if isinstance(value, str | os.PathLike):
            return self._text(os.fsdecode(value))
        if id(value) in self._seen:
            return f"again {self._seen[id(value)][0]}"
        self._seen[id(value)] = len(self._seen), value
        return digest(type(value).__name__, self._contents(value))

    def _text(self, text: str) -> str:
        if (
            len(text) > 1024
            or not ("." in text or os.sep in text)
            or len(text) < 3
            or not os.path.exists(text)
        ):
            return ascii(text)
        if self._cache is None:
            return os.path.basename(text)
        paths = sorted(Path(text).iterdir()) if os.path.isdir(text) else [Path(text)]
        found = digest(
            text, [file_stamp(path) for path in paths if path.is_file() and self._cache.name not in path.name]
        )
        if self._stamps is None:
            return found
        self._stamps[text] = found
        return ascii(text)

    def _contents(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | jax.Array):
            array = value if isinstance(value, np.ndarray) else host_array(value)
            return (
                (array.shape, list(map(self, array.flat)))
                if array.dtype.kind in "OUT"
                else array_fingerprint(array)
            )
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, list(map(self, value.co_consts))
        if isinstance(value, types.FunctionType) and not value.__code__.co_filename.startswith(INSTALLED):
            return self._function(value)
        if isinstance(
            value, types.ModuleType | type | types.FunctionType | types.BuiltinFunctionType | np.ufunc
        ):
            closure = [
                cell.cell_contents
                for cell in getattr(value, "__closure__", None) or ()
                if cell != types.CellType()
            ]
            methods = (
                [each for each in vars(value).values() if isinstance(each, types.FunctionType)]
                if isinstance(value, type)
                else []
            )
            own = [each for each in methods if not each.__code__.co_filename.startswith((*INSTALLED, "<"))]
            owner = getattr(value, "__self__", None)
            return (
                value.__name__,
                self(owner),
                [self(each) for each in closure + [method.__code__ for method in own]],
            )
        if isinstance(value, types.MethodType):
            return self(value.__func__), self(value.__self__)
        if isinstance(value, functools.partial):
            return self(value.func), self(value.args), self(tuple(value.keywords.items()))
        if isinstance(value, tuple):
            return list(map(self, value))
        if isinstance(value, frozenset):
            return sorted(map(self, value))
        if dataclasses.is_dataclass(value) and (self._cache or value.__dataclass_params__.frozen):  # type: ignore[union-attr]
            return self(type(value)), [
                self(getattr(value, field.name)) for field in dataclasses.fields(value)
            ]
        return self._mutable(value) if self._cache else None

    def _function(self, function: types.FunctionType) -> Any:
        codes = [function.__code__]
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        steps = [step for code in codes for step in dis.get_instructions(code)]
        assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        named = {
            step.argval: function.__globals__.get(step.argval)
            for step in steps
            if step.opname == "LOAD_GLOBAL"
        }
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            named[name] = None if cell == types.CellType() else cell.cell_contents
        values = [(name, self(value)) for name, value in named.items() if self._cache or name not in assigned]
        return (
            self(function.__code__),
            values,
            self(function.__defaults__),
            self(tuple((function.__kwdefaults__ or {}).items())),
        )

    def _mutable(self, value: Any) -> Any:
        if isinstance(value, CheckedSource):
            self._user_code.note(type(value.source))
        if isinstance(value, Column):
            return value.fingerprint()
        if isinstance(value, list):
            return list(map(self, value))
        if isinstance(value, set):
            return sorted(map(self, value))
        if isinstance(value, dict):
            return [(self(key), self(each)) for key, each in list(value.items())]
        if isinstance(getattr(value, "_fingerprint", None), str):  # A Hugging Face dataset keeps its own.
            return value._fingerprint
        try:
            # What pickle would store, though nothing is pickled.
            recipe = value.__reduce_ex__(4)
        except Exception:
            return (
                self(type(value)),
                self(getattr(value, "name", None)),
                self(getattr(value, "__dict__", None)),
            )
        parts = [list(each) if hasattr(each, "__next__") else each for each in recipe[1:]]
        return recipe if isinstance(recipe, str) else (self(type(value)), list(map(self, parts)))
