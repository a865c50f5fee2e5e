"""Tracing a Python function once, with its open sizes symbolic."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import InconclusiveDimensionOperation
from jax.interpreters.partial_eval import dce_jaxpr

from jaxflow.core.device import is_traced, narrow, strong
from jaxflow.core.errors import ArgumentError, Error, TraceError, UsageError
from jaxflow.core.meshes import mesh_free, no_mesh
from jaxflow.core.processes import whole
from jaxflow.core.spec import Spec, is_numeric
from jaxflow.graph.exported import Flat, at_any_size, is_float
from jaxflow.graph.program import TracedProgram, output_positions


def trace_program(fn: Callable[..., Any], arguments: dict[str, Any]) -> tuple[TracedProgram, dict[str, Any]]:
    """The program of `fn` on abstract `arguments`, and the float arrays that it closes over."""
    name = getattr(fn, "__name__", type(fn).__name__)
    with tracing_errors(name):
        # make_jaxpr caches on the function, and would give stale closed-over arrays.
        closed, results = jax.make_jaxpr(lambda *args: jax.tree.map(_array, fn(*args)), return_shape=True)(
            *arguments.values()
        )
    results = jax.tree.map(lambda out: jax.ShapeDtypeStruct(out.shape, out.dtype), results)
    jaxpr = mesh_free(closed.jaxpr, closed.consts)
    with jax.ensure_compile_time_eval():
        consts = [jax.numpy.array(const) for const in closed.consts]
    if jaxpr is not closed.jaxpr:
        with no_mesh():
            consts = [const if is_traced(const) else _on_no_mesh(const) for const in consts]
    weights = [const for const in consts if is_float(const)]
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in weights]
    shapes += jax.tree.leaves(list(arguments.values()))

    def select(positions: tuple[int, ...]) -> Flat:
        def fn(*args: Any) -> Any:
            given = iter(args)
            current = [next(given) if is_float(const) else const for const in consts]
            outputs = jax.core.eval_jaxpr(jaxpr, current, *given)
            return [outputs[position] for position in positions]

        return at_any_size(fn, shapes)

    needs = {
        output: _needs(closed.jaxpr, arguments, jax.tree.leaves(positions))
        for output, positions in output_positions(results).items()
    }
    params = {f"w{index:0{len(str(len(weights)))}}": array for index, array in enumerate(weights)}
    return TracedProgram(arguments, results, select, needs), params


def parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    """The names of the first `count` positional parameters of `fn`."""
    if not callable(fn):
        raise UsageError(f"trace needs a function first, not {type(fn).__name__}.")
    try:
        signature = inspect.signature(fn)
    except ValueError:
        return [f"input_{index}" for index in range(count)]
    try:
        bound = signature.bind(*range(count)).arguments
    except TypeError as error:
        raise ArgumentError(f"trace needs one spec for each parameter in {signature}: {error}.") from None
    names: list[str] = []
    for name, taken in bound.items():
        names += [f"{name}_{index}" for index in range(len(taken))] if isinstance(taken, tuple) else [name]
    return names


def abstract(specs: Any, *, open_batch: bool = False) -> Any:
    """Specs or example arrays as abstract arrays. Inputs that leave one axis open share its size.

    With `open_batch`, the first axis of each example array is left open too.
    """
    scope = jax.export.SymbolicScope()

    def convert(spec: Any) -> Any:
        if isinstance(spec, jax.ShapeDtypeStruct):
            return spec
        if not isinstance(spec, Spec):
            array = spec if isinstance(spec, jax.Array) else narrow(spec, "The example")
            spec = Spec((None, *array.shape[1:]) if open_batch and array.ndim else array.shape, array.dtype)
        if not is_numeric(spec.dtype):
            raise ArgumentError(f"Only numbers can be traced, not {spec}. Convert them with host_map().")
        sizes = [
            (f"size{axis}" if axis else "batch") if size is None else size
            for axis, size in enumerate(spec.shape)
        ]
        return shape_from(sizes, jax.dtypes.canonicalize_dtype(spec.dtype, allow_extended_dtype=True), scope)

    def is_array(node: Any) -> bool:
        return isinstance(node, list) and not any(isinstance(leaf, Spec) for leaf in jax.tree.leaves(node))

    return jax.tree.map(convert, specs, is_leaf=is_array)


def shape_from(sizes: Sequence[int | str], dtype: Any, scope: Any) -> jax.ShapeDtypeStruct:
    """An abstract array whose sizes are numbers or symbolic expressions."""
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(",".join(map(str, sizes)), scope=scope), dtype)


@contextlib.contextmanager
def tracing_errors(name: str) -> Iterator[None]:
    """Explain why the function called `name` could not be traced."""
    try:
        yield
    except Error:
        raise
    except (
        jax.errors.ConcretizationTypeError,
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
    ) as error:
        raise TraceError(
            f"{name} used a traced value in Python or NumPy. It is compiled once, so it cannot look at the "
            f"data: use jnp, jnp.where or lax.cond.\n{error}"
        ) from error
    except (InconclusiveDimensionOperation, TypeError, ValueError) as error:
        if not isinstance(error, InconclusiveDimensionOperation) and not re.search(
            r"_DimExpr|\bbatch\b|\bsize\d", str(error)
        ):
            raise
        raise TraceError(
            f"{name} cannot be traced with its open sizes (batch, size1, ...) unknown: {error}\n"
            "Check the specs, and do not loop or branch on an open size in Python; or fix it with a Spec."
        ) from error


def _on_no_mesh(array: jax.Array) -> jax.Array:
    return jax.device_put(jax.device_get(whole(array)))


def _array(value: Any) -> Any:
    try:
        return strong(jax.numpy.asarray(value))
    except TypeError:
        raise TraceError(f"A traced function must return arrays, not {type(value).__name__}.") from None


def _needs(jaxpr: Any, arguments: dict[str, Any], positions: list[int]) -> list[str]:
    """The inputs whose values, or open sizes, the outputs at `positions` depend on."""
    pruned, used = dce_jaxpr(jaxpr, [index in positions for index in range(len(jaxpr.outvars))])
    owners = [(name, leaf) for name, shapes in arguments.items() for leaf in jax.tree.leaves(shapes)]
    used = used[len(used) - len(owners) :]
    needs = {name for (name, _), is_used in zip(owners, used, strict=True) if is_used}
    holders: dict[str, list[str]] = {}
    for name, leaf in owners:
        for size in filter(jax.export.is_symbolic_dim, leaf.shape):
            holders.setdefault(str(size), []).append(name)
    for symbol, names in holders.items():
        if needs.isdisjoint(names) and re.search(rf"\b{re.escape(symbol)}\b", str(pruned)):
            needs.add(names[0])
    return [name for name in arguments if name in needs]
