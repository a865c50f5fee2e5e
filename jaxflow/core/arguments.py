"""Checks on the arguments of public functions."""

import operator
from collections.abc import Sequence
from typing import Any

import jax

from jaxflow.core.errors import ArgumentError, UsageError, shown


def integer(value: Any, name: str, minimum: int | None = None) -> int:
    """`value` as a Python int of at least `minimum`. `name` is how the message refers to it."""
    if isinstance(value, jax.core.Tracer):
        raise UsageError(f"{name} sets a shape or a length, so it must be a Python int, not a traced value.")
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be an integer, not {shown(value)}.") from None
    if minimum is not None and number < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {number}.")
    return number


def image_size_from(size: Any, name: str, minimum: int = 1) -> tuple[int, int]:
    """`(height, width)`, which may be given as one number for both."""
    sides = tuple(size) if isinstance(size, Sequence) or getattr(size, "shape", None) else (size, size)
    if len(sides) != 2:
        raise ArgumentError(f"{name} must be an int or (height, width), without channels, not {shown(size)}.")
    return integer(sides[0], name, minimum), integer(sides[1], name, minimum)
