"""Tracing a user's function once into a program whose closed-over arrays are arguments."""

import functools
import os
import re
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxflow.core.device import strong
from jaxflow.core.errors import Error, TraceError
from jaxflow.core.fingerprint import equations, jaxpr_digest
from jaxflow.core.meshes import mesh_free, run_anywhere, whole_here
from jaxflow.core.opaque import Opaque
from jaxflow.core.spec import Spec, device_dtype, field_name, is_numeric, spec_of

# An error's place is the last line that ran outside these folders.
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (jax.__file__, np.__file__, os.path.dirname(__file__))
)
_RUNS_OTHER_CODE = re.compile("callback|ffi|custom_(?!jvp|vjp|vmap)")


def is_opaque(spec: Spec) -> bool:
    """Whether a leaf with this spec has no traced counterpart."""
    return None in spec.shape or not is_numeric(spec.dtype)


@dataclass(frozen=True, eq=False)
class TracedFunction:
    """A traced function of a flat list of leaves.

    Its inputs are those leaves, with a sequence's length standing for an opaque one.
    `sources[i]` is the input leaf that output leaf `i` merely passes on, or None if it is computed.
    """

    jaxpr: Any
    inputs: tuple[Spec, ...]
    used: tuple[bool, ...]
    sources: tuple[int | None, ...]
    output: Any

    @functools.cached_property
    def key(self) -> object:
        """Equal for two that compute the same. One that runs code which its jaxpr does not show is unique."""
        names = {equation.primitive.name for equation in equations(self.jaxpr)}
        hides_code = any(_RUNS_OTHER_CODE.search(name) for name in names)
        return object() if self.jaxpr.effects or hides_code else jaxpr_digest(self.jaxpr)

    def compute(self, constants: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """The computed output leaves. Inputs that are not `used` may be None."""
        given = [
            value if used else jnp.zeros(variable.aval.shape, variable.aval.dtype)
            for value, used, variable in zip(inputs, self.used, self.jaxpr.invars, strict=True)
        ]
        return run_anywhere(self.jaxpr, constants, given)

    def needed_inputs(self, unused: Collection[int] = ()) -> set[int]:
        """The inputs on which its effects depend, or its output leaves other than the `unused`."""
        results = iter(self.jaxpr.outvars)
        outputs = [next(results) if source is None else self.jaxpr.invars[source] for source in self.sources]
        live = {id(variable) for leaf, variable in enumerate(outputs) if leaf not in unused}
        for equation in reversed(self.jaxpr.eqns):
            if equation.effects or live.intersection(map(id, equation.outvars)):
                live.update(map(id, equation.invars))
        return {number for number, variable in enumerate(self.jaxpr.invars) if id(variable) in live}

    def assemble(self, computed: Sequence[Any], inputs: Sequence[Any]) -> Any:
        """The output, from the computed leaves and the inputs that are passed on."""
        fresh = iter(computed)
        leaves = [next(fresh) if source is None else inputs[source] for source in self.sources]
        return jax.tree.structure(self.output).unflatten(leaves)


def trace_program(
    function: Callable[[Any], Any], arguments_spec: Any, label: str
) -> tuple[TracedFunction, list[Any]]:
    """Trace `function` on `arguments_spec`, a tuple of an element's spec and those of any further inputs.

    Returns the program and the arrays that it closes over.
    """
    paths, structure = jax.tree.flatten_with_path(arguments_spec)
    specs = tuple(spec for _, spec in paths)
    found: dict[str, Any] = {}

    # A fresh function every time: make_jaxpr caches on it, and would return stale closed-over values.
    def flat(*values: Any) -> list[Any]:
        leaves = [
            _stand_in(spec, value, f"{label} computed on {field_name(path[1:])}")
            if is_opaque(spec)
            else value
            for (path, spec), value in zip(paths, values, strict=True)
        ]
        outputs, shape = jax.tree.flatten(function(structure.unflatten(leaves)))
        places = {id(leaf): number for number, leaf in enumerate(leaves)}
        sources = found["sources"] = tuple(places.get(id(output)) for output in outputs)
        computed = [strong(leaf) for leaf, source in zip(outputs, sources, strict=True) if source is None]
        fresh = map(spec_of, computed)
        found["output"] = shape.unflatten([next(fresh) if at is None else specs[at] for at in sources])
        return computed

    try:
        closed = jax.make_jaxpr(flat)(*map(_abstract, specs))
    except Error:
        raise
    except Exception as error:
        raise _explained(error, label, arguments_spec) from error
    jaxpr = mesh_free(closed.jaxpr, closed.consts)
    read = [variable for equation in jaxpr.eqns for variable in equation.invars] + list(jaxpr.outvars)
    live = {variable for variable in read if not isinstance(variable, Literal)}
    used = tuple(variable in live for variable in jaxpr.invars)
    return TracedFunction(jaxpr, specs, used, found["sources"], found["output"]), list(closed.consts)


def _abstract(spec: Spec) -> jax.ShapeDtypeStruct:
    shape, dtype = ((), np.int32) if is_opaque(spec) else (spec.shape, device_dtype(spec.dtype))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=whole_here())


def _stand_in(spec: Spec, length: Any, complaint: str) -> Opaque:
    if None in spec.shape:
        return Opaque(
            f"{complaint}, a sequence of varying length. A compiled function can pass it on, drop it or read "
            "its .length.\n    pad it first with padded_batch(), or run plain Python with host_map(...)",
            length,
        )
    return Opaque(
        f"{complaint}, which holds {spec.dtype.name} values. A compiled function can only pass it on or "
        "drop it.\n    run plain Python with host_map(...)",
    )


def _explained(error: Exception, label: str, arguments_spec: Any) -> TraceError:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_LIBRARIES)
    ]
    place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return TraceError(
            f"{label} used a traced value in a Python `if`, `and`, `or` or `not`{place}.\n"
            "Its function is compiled once, so it cannot branch on the data in Python.\n"
            "    write:  (n > 3) & (n < 9)  or  jnp.where(condition, a, b)\n"
            "    or run plain Python with host_map(...)"
        )
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return TraceError(
            f"{label} needed the value of a traced array{place}, as NumPy, int() and shapes do.\n"
            "Its function is compiled once, before any data is seen.\n"
            "    write it with jax.numpy, or run plain Python with host_map(...)"
        )
    message = f"{label} failed{place} on an element like {arguments_spec[0]}: {type(error).__name__}: {error}"
    if any(map(is_opaque, jax.tree.leaves(arguments_spec))):
        message += "\nStrings and sequences of varying length can only be computed on in host_map(...)."
    return TraceError(message)
