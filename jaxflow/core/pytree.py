"""Immutable classes that pass through `jit`."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

_Class = TypeVar("_Class", bound=type)


def static(**keywords: Any) -> Any:
    """A field that is part of the compiled program, not an argument to it."""
    return dataclasses.field(metadata={"static": True}, **keywords)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: _Class) -> _Class:
    """Make a class a frozen dataclass and a pytree."""
    jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))
    cls.__getstate__ = _fields_only  # type: ignore[method-assign, assignment]
    return cls


def _fields_only(value: Any) -> dict[str, object]:
    """What is pickled for a worker of `save`. Whatever was worked out from the fields stays behind."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
