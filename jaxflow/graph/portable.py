"""Programs as bytes, and the check that such a program only computes."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jaxflow.core.errors import FormatError, TraceError, UsageError
from jaxflow.core.extras import import_extra
from jaxflow.graph.exported import PLATFORMS, Flat

_DIALECTS = {"builtin", "chlo", "func", "sdy", "stablehlo"}
_TRANSFERS = {"stablehlo.infeed", "stablehlo.outfeed", "stablehlo.recv", "stablehlo.send"}
# A custom call runs whatever native code is registered under its name, and some run a Python callback or a
# kernel held in the file. Those below are JAX's linear algebra, random bits, sorting and annotations.
_NUMERIC_CALLS = re.compile(
    r"(lapack|cusolver|cusparse|hipsolver)_\w+_ffi|(cu|hip)_(lu_pivots_to_permutation|threefry2x32_ffi)"
    r"|Eigh|Qr|ProductOfElementaryHouseholderReflectors|LuDecomposition|ApproxTopK|AllocateBuffer"
    r"|mhlo\.(topk|erf|tan)|stablehlo\.dynamic_(top_k|approx_top_k|reduce_window|rng_bit_generator)"
    r"|shape_assertion|Sharding|annotate_device_placement"
)


class UnrunnableError(FormatError):
    """A sound program that this version of JAX cannot run."""


def serialize(fn: Flat, shapes: Sequence[Any]) -> np.ndarray:
    """`fn` for every platform, with its gradient if it has one, as an array of bytes."""
    import_extra("flatbuffers", "export")
    jitted = jax.jit(fn)
    jitted.eval_shape(*shapes)  # The model's own mistakes come out here, and the trace is reused.
    # Otherwise every op records the paths of the source files that made it.
    option = "jax_traceback_in_locations_limit"
    limit = getattr(jax.config, option)
    jax.config.update(option, 0)
    try:
        exported = jax.export.export(jitted, platforms=PLATFORMS)(*shapes)
        try:
            blob = exported.serialize(vjp_order=1)
        except (ValueError, NotImplementedError, UsageError):  # A while_loop, say, has no gradient.
            blob = exported.serialize(vjp_order=0)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise TraceError(
            f"This cannot be saved for {', '.join(PLATFORMS)}: {error}\n"
            "Remove callbacks (jax.debug.print too), custom kernels, and ops that only one platform has."
        ) from error
    finally:
        jax.config.update(option, limit)
    if foreign := _foreign_ops(jax.export.deserialize(blob)):
        raise TraceError(
            f"This uses {', '.join(foreign)}, which load would refuse to run. Use JAX's own ops."
        )
    return np.frombuffer(blob, np.uint8)


def deserialize(blob: np.ndarray, place: str) -> jax.export.Exported:
    """The program in `blob`, refusing one that could do more than compute."""
    import_extra("flatbuffers", "export")
    try:
        exported = jax.export.deserialize(bytearray(blob))
        version = exported.calling_convention_version
        oldest = jax.export.minimum_supported_calling_convention_version
        if not oldest <= version <= jax.export.maximum_supported_calling_convention_version:
            raise ValueError(f"it has calling convention {version}")
        foreign = _foreign_ops(exported)
    except Exception as error:  # JAX promises no particular type for bytes that it cannot read.
        raise UnrunnableError(f"{type(error).__name__}: {error}") from error
    if foreign:
        raise FormatError(
            f"The program in {place} uses {', '.join(foreign)}, which could do more than compute, so it is "
            "not run. The weights open with jf.load(path, weights_only=True)."
        )
    return exported


def _foreign_ops(exported: jax.export.Exported) -> list[str]:
    found = set()
    with mlir.make_ir_context():
        module = exported.mlir_module(serialized=False)
        for op in _walk(module.operation):
            if op.name == "stablehlo.custom_call":
                target = op.attributes["call_target_name"].value
                if not _NUMERIC_CALLS.fullmatch(target):
                    found.add(f"the custom call {target!r}")
            elif op.name in _TRANSFERS or op.name.partition(".")[0] not in _DIALECTS:
                found.add(f"the op {op.name!r}")
    return sorted(found.union(_foreign_ops(exported.vjp()) if exported.has_vjp() else ()))


def _walk(root: Any) -> Iterator[Any]:
    pending = [root]
    while pending:
        op = pending.pop()
        yield op
        pending += [inner.operation for region in op.regions for block in region for inner in block]
