"""What a function reaches through the user's own modules and classes, as in `helpers.scale` or `Config.rate`."""

import collections
import contextlib
import dis
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path

INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_LIBRARIES = (*INSTALLED, str(Path(__file__).parents[1]) + os.sep)
_PLAIN = (bytes, tuple, list, dict, set, frozenset)


class UserCode:
    """Is shown each value that is digested, and collects what else they lead to."""

    def __init__(self) -> None:
        self._found: collections.deque[tuple[str, object]] = collections.deque()
        self._seen: dict[int, object] = {}
        self._names: set[str] = set()
        self._unread: list[tuple[str, dict[str, object]]] = []

    def note(self, value: object) -> None:
        if isinstance(value, str):
            if value.isidentifier():  # It may be meant for getattr.
                self._names.add(value)
        elif type(value) not in _PLAIN and id(value) not in self._seen:
            self._seen[id(value)] = value
            self._follow(value)

    def members(self) -> Iterator[tuple[str, object]]:
        """Named values, each of which may lead to more once it is noted."""
        while True:
            while self._found:
                yield self._found.popleft()
            # Of a module, only what some code names counts: its logger and its start time do not.
            for module, members in self._unread:
                named = sorted(self._names.intersection(members))
                self._found += [(f"{module}.{name}", members.pop(name)) for name in named]
            if not self._found:
                return

    def _follow(self, value: object) -> None:
        if isinstance(value, types.CodeType):
            self._names.update(value.co_names)
        elif isinstance(value, types.ModuleType):
            if _is_own(value):
                self._unread.append((value.__name__, {k: v for k, v in vars(value).items() if k[:2] != "__"}))
                # The text covers a function whose name is computed.
                with contextlib.suppress(OSError, TypeError):
                    self._found.append((value.__name__, Path(inspect.getfile(value)).read_bytes()))
        elif isinstance(value, type):
            for base in value.__mro__:
                if is_own_class(base):
                    self._found += _class_members(base)
        elif isinstance(value, types.FunctionType):
            if _is_own_file(value.__code__.co_filename):
                self._found += [*vars(value).items(), *_imports(value.__code__, value.__globals__)]
        else:
            self.note(type(value))
            # functools.cache and its like hide the function that they wrap.
            if (
                callable(value)
                and (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None
            ):
                self._found.append(("__wrapped__", wrapped))


def is_own_class(cls: type) -> bool:
    """Whether the user wrote this class, and not Python or a library."""
    module = sys.modules.get(cls.__module__)
    return module is None or _is_own(module)  # A module loaded from a file by hand is not listed.


def _is_own_file(path: str) -> bool:
    installed = path.startswith(_LIBRARIES) or "site-packages" in path or "dist-packages" in path
    return not installed and not path.startswith("<frozen")


def _is_own(module: types.ModuleType) -> bool:
    place = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return module.__name__ == "__main__" or (place is not None and _is_own_file(place))


def _class_members(cls: type) -> Iterator[tuple[str, object]]:
    for name, member in vars(cls).items():
        # A class written in Rust has these in a new order at each run.
        if inspect.isgetsetdescriptor(member):
            continue
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        elif isinstance(member, property | functools.cached_property):
            member = member.fget if isinstance(member, property) else member.func
        if inspect.isfunction(member) or not name.startswith(("__", "_abc_")):
            yield f"{cls.__name__}.{name}", member


def _imports(code: types.CodeType, scope: dict[str, object]) -> Iterator[tuple[str, object]]:
    """The user's modules that a function imports in its body. Libraries are left unimported."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[at - 2].argval, steps[at - 1].argval
            # An import that fails is the function's to report, or to handle.
            with contextlib.suppress(Exception):
                name = importlib.util.resolve_name("." * level + step.argval, str(scope.get("__package__")))
                spec = importlib.util.find_spec(name.partition(".")[0])
                places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
                if places and os.path.isabs(places[0]) and _is_own_file(places[0]):
                    yield name, importlib.__import__(name, fromlist=members or ())
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _imports(constant, scope)
