"""Everything public, with its signature."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jaxflow as jf
from jaxflow.core.columns import Column
from jaxflow.data.readers.python import DatasetIterator
from jaxflow.graph.loaded import LoadedModel
from jaxflow.minibatch.data import MinibatchData
from jaxflow.train.state import Run, TrainState

# Public methods return these, but they are not built directly.
RETURNED = DatasetIterator, Run, TrainState, LoadedModel, MinibatchData
# What a class inherits from one of these is listed there or, for Column, is internal.
BASES = jf.Model, jf.callbacks.Callback, jf.metrics.Metric, Column


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """Its public methods and properties, without those that a public base class lists."""
    seen = {"tree_flatten", "tree_flatten_with_keys", "tree_unflatten"}
    for base in BASES:
        if cls is not base and issubclass(cls, base):
            seen.update(dir(base))
    for base in cls.__mro__:
        for name, value in vars(base).items() if base.__module__.startswith("jaxflow") else ():
            is_member = inspect.isroutine(value) or isinstance(value, property | cached_property)
            if is_member and name[0] != "_" and name not in seen:
                seen.add(name)
                yield name, getattr(cls, name)


def signature(name: str, value: Any) -> str:
    """Without annotations, whose spelling differs between Python versions."""
    if isinstance(value, type) and issubclass(value, Exception):
        return f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    if value in RETURNED and dataclasses.is_dataclass(value):
        return f"{name}: {', '.join(f'.{f.name}' for f in dataclasses.fields(value) if f.name[0] != '_')}"
    if isinstance(value, int):
        return f"{name} = {value}"
    if not callable(value) or value in (*RETURNED, jf.Dataset, jf.Function):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return re.sub(r"<object object at \w+>", "...", f"{name}{inspect.Signature(bare)}")


def public() -> Iterator[tuple[str, Any]]:
    """The name and value of everything public, in the order of public_names.txt."""
    entries = []
    for name in jf.__all__:
        value = getattr(jf, name)
        if inspect.ismodule(value):
            entries += [(f"jf.{name}", f"jf.{name}.{each}", getattr(value, each)) for each in value.__all__]
        elif isinstance(value, type):
            entries.append(("Errors" if issubclass(value, Exception) else name, f"jf.{name}", value))
        else:
            entries.append(("Functions and constants", f"jf.{name}", value))
    entries += [(cls.__name__, cls.__name__, cls) for cls in RETURNED]
    for _, name, value in sorted(entries, key=lambda entry: (entry[0][0].islower(), entry[0])):
        yield name, value
        if isinstance(value, type):
            yield from ((f"{value.__name__}.{each}", member) for each, member in members(value))
