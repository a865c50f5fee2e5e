"""An entry in a table of ops: a kernel, and where it can run."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Op:
    """A kernel, which returns an array or a sequence of them.

    The inputs at `static` reach it as Python numbers or lists, and those at `as_given` stay NumPy arrays
    if they are known. `outputs` names its outputs, if it has several, as library functions refer to them.
    """

    where: str
    kernel: Callable[..., Any]
    static: tuple[int, ...] = ()
    as_given: tuple[int, ...] = ()
    outputs: tuple[str, ...] = ()


# kernel(xp, node, *inputs), where xp is NumPy if every input is known, and otherwise jax.numpy.
anywhere = functools.partial(Op, "anywhere")
# kernel(node, *inputs), in JAX.
on_device = functools.partial(Op, "device")
# kernel(node, *inputs), in NumPy: for strings, and for results whose size depends on the data.
on_host = functools.partial(Op, "host")
# kernel(key, node, *inputs), in JAX.
drawn = functools.partial(Op, "random")
