"""Calling `jax.export` programs under every reverse-mode and batching transformation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxflow.core.errors import TraceError
from jaxflow.core.meshes import no_mesh

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

Flat = Callable[..., Sequence[Any]]


def at_any_size(fn: Flat, shapes: Sequence[Any]) -> Flat:
    """Turn `fn`, which runs only at the symbolic `shapes`, into a function of arrays of any size."""
    sizes = [size for shape in shapes for size in shape.shape if jax.export.is_symbolic_dim(size)]
    if not sizes:
        return fn

    @functools.cache
    def exported() -> jax.export.Exported:
        # This program never leaves the process, so its custom calls need not be stable across versions.
        unchecked = [jax.export.DisabledSafetyCheck.custom_call("ALL")]
        # Saving needs every platform. A call needs only the local ones, which may have more ops.
        for platforms in (PLATFORMS, sorted({"cpu", jax.export.default_export_platform()})):
            try:
                with no_mesh():
                    export = jax.export.export(jax.jit(fn), platforms=platforms, disabled_checks=unchecked)
                    return export(*shapes)
            except (NotImplementedError, TypeError, ValueError) as error:
                failure = error
        raise TraceError(
            f"This function cannot be compiled with its sizes open: {failure}\n"
            "Remove callbacks (jax.debug.print too), or give every size in the specs."
        ) from failure

    @functools.cache
    def batched(mapped: tuple[bool, ...]) -> Flat:
        rows = jax.export.symbolic_shape(f"rows{sum(len(s.shape) for s in shapes)}", scope=sizes[0].scope)
        wider = [
            jax.ShapeDtypeStruct(rows + shape.shape, shape.dtype) if is_mapped else shape
            for shape, is_mapped in zip(shapes, mapped, strict=True)
        ]
        return at_any_size(jax.vmap(fn, [0 if is_mapped else None for is_mapped in mapped]), wider)

    @functools.cache
    def pullback() -> Flat:
        outputs = [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in _floats(exported().out_avals)]
        return at_any_size(_pullback(fn, len(shapes)), [*shapes, *outputs])

    return _with_rules(lambda *args: exported().call(*args), batched, lambda count: pullback())


def row_by_row(fn: Flat) -> Flat:
    """Give a batching rule to `fn`, which has a gradient but no such rule: `vmap` becomes a loop."""

    def batched(mapped: tuple[bool, ...]) -> Flat:
        def loop(*args: Any) -> Any:
            rows = [arg if is_mapped else None for arg, is_mapped in zip(args, mapped, strict=True)]
            return jax.lax.map(
                lambda row: fn(*(arg if own is None else own for arg, own in zip(args, row, strict=True))),
                rows,
            )

        return row_by_row(loop)

    return _with_rules(fn, batched, lambda count: row_by_row(_pullback(fn, count)))


def _with_rules(
    fn: Flat, batched: Callable[[tuple[bool, ...]], Flat], pullback: Callable[[int], Flat]
) -> Flat:
    # custom_vmap cannot be differentiated in reverse, so the gradient's rule goes outside it.
    inner = jax.custom_batching.custom_vmap(lambda *args: tuple(fn(*args)))

    @inner.def_vmap
    def _(size: int, mapped: Sequence[bool], *args: Any) -> Any:
        outputs = tuple(batched(tuple(mapped))(*args))
        return outputs, (True,) * len(outputs)

    def backward(args: Any, cotangents: Any) -> Any:
        gradients = iter(pullback(len(args))(*args, *_floats(cotangents)))
        return tuple(next(gradients) if is_float(arg) else None for arg in args)

    outer = jax.custom_vjp(lambda *args: inner(*args))
    outer.defvjp(lambda *args: (outer(*args), args), backward)
    return outer


def _pullback(fn: Flat, count: int) -> Flat:
    """From `count` arguments and the cotangents of the float outputs to those of the float arguments."""

    def pullback(*values: Any) -> Any:
        args, cotangents = values[:count], list(values[count:])

        def of_floats(*floats: Any) -> Any:
            given = iter(floats)
            return _floats(fn(*(next(given) if is_float(arg) else arg for arg in args)))

        return jax.vjp(of_floats, *_floats(args))[1](cotangents)

    return pullback


def is_float(array: Any) -> bool:
    """Whether `array` can have a gradient."""
    return jax.dtypes.issubdtype(array.dtype, jnp.inexact)


def _floats(arrays: Sequence[Any]) -> list[Any]:
    return [array for array in arrays if is_float(array)]
