"""Elementwise, bitwise, reduction and matrix ops."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from jaxflow.graph.graphdef.nodes import Node
from jaxflow.graph.graphdef.ops.table import Op, anywhere, on_device
from jaxflow.graph.graphdef.values import checked_shape, device_dtype, is_symbolic, operand

# Ops that NumPy and JAX both have, by their name there.
_SAME_UNARY = {
    "Abs": "abs", "Acos": "acos", "Acosh": "acosh", "Asin": "asin", "Asinh": "asinh", "Atan": "atan",
    "Atanh": "atanh", "Ceil": "ceil", "Cos": "cos", "Cosh": "cosh", "Exp": "exp", "Expm1": "expm1",
    "Floor": "floor", "Invert": "invert", "IsFinite": "isfinite", "IsInf": "isinf", "IsNan": "isnan",
    "Log": "log", "Log1p": "log1p", "LogicalNot": "logical_not", "Neg": "negative", "Rint": "rint",
    "Round": "round", "Sign": "sign", "Sin": "sin", "Sinh": "sinh", "Sqrt": "sqrt", "Square": "square",
    "Tan": "tan", "Tanh": "tanh", "Reciprocal": "reciprocal", "Inv": "reciprocal",
}  # fmt: skip
_SAME_BINARY = {
    "Add": "add", "AddV2": "add", "Atan2": "atan2", "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor", "Equal": "equal", "FloorDiv": "floor_divide", "FloorMod": "mod",
    "Greater": "greater", "GreaterEqual": "greater_equal", "Less": "less", "LessEqual": "less_equal",
    "LogicalAnd": "logical_and", "LogicalOr": "logical_or", "Maximum": "maximum", "Minimum": "minimum",
    "Mod": "fmod", "Mul": "multiply", "NotEqual": "not_equal", "Pow": "power", "RealDiv": "divide",
    "Sub": "subtract", "TruncateMod": "fmod",
}  # fmt: skip


def _unary(formula: Callable[..., Any]) -> Op:
    return anywhere(lambda xp, node, x: formula(xp, x))


def _binary(formula: Callable[..., Any]) -> Op:
    def kernel(xp: Any, node: Node, x: Any, y: Any) -> Any:
        if xp is np and x.size * y.size > 2**30:
            checked_shape(np.broadcast_shapes(x.shape, y.shape))
        return formula(xp, x, y)

    return anywhere(kernel)


def _same(name: str) -> Callable[..., Any]:
    return lambda xp, *args: getattr(xp, name)(*args)


def _truncated(xp: Any, x: Any, y: Any) -> Any:
    return (x - xp.fmod(x, y)) // y if x.dtype.kind in "iu" else xp.trunc(x / y)


def _shift(name: str) -> Op:
    # TensorFlow clamps the distance.
    return _binary(lambda xp, x, y: getattr(xp, name)(x, xp.clip(y, 0, 8 * x.dtype.itemsize - 1)))


def _zero_where(xp: Any, zero: Any, fn: Callable[[Any], Any], y: Any) -> Any:
    """`fn(y)`, but 0 where `zero` holds, with no NaN in the gradient there."""
    return xp.where(zero, y.dtype.type(0), fn(xp.where(zero, y.dtype.type(1), y)))


def _clip(xp: Any, x: Any, low: Any, high: Any) -> Any:
    return xp.where(x < low, low, xp.where(x > high, high, x))


def _rectify(xp: Any, x: Any, ceiling: bool) -> Any:
    if xp is np:
        return np.clip(x, x.dtype.type(0), x.dtype.type(6) if ceiling else None)
    return (jax.nn.relu6(x) if ceiling else jax.nn.relu(x)).astype(x.dtype)


def _cast(xp: Any, node: Node, x: Any) -> Any:
    dtype = node["DstT"]
    if is_symbolic(x):
        return x if dtype.kind == "i" else operand(x).astype(jax.dtypes.canonicalize_dtype(dtype))
    return x.astype(dtype if xp is np else device_dtype(dtype))


def _select(xp: Any, node: Node, condition: Any, x: Any, y: Any) -> Any:
    """The old Select matches a vector of conditions to the first axis, not the last."""
    return xp.where(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


def _reduction(reduce: Callable[..., Any]) -> Op:
    def kernel(xp: Any, node: Node, x: Any, axes: Any) -> Any:
        axes = np.ravel(axes).astype(int).tolist()
        if any(not -x.ndim <= axis < x.ndim for axis in axes):
            raise ValueError(f"it has no axes {axes}")
        unique = tuple(sorted({axis % x.ndim for axis in axes}))
        result = reduce(xp, x, axis=unique, keepdims=node.get("keep_dims", False))
        return result if x.dtype == object else result.astype(x.dtype)

    return anywhere(kernel, static=(1,))


def _extreme(name: str) -> Callable[..., Any]:
    def reduce(xp: Any, x: Any, **options: Any) -> Any:
        limits = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind in "iu" else (-np.inf, np.inf)
        return getattr(xp, name)(x, **options, **({} if x.size else {"initial": limits[name == "min"]}))

    return reduce


def _mean(xp: Any, x: Any, **options: Any) -> Any:
    if x.dtype.kind not in "iu" and x.size:
        return xp.mean(x, **options)
    total = xp.sum(x, **options)
    count = xp.asarray(x.size // max(total.size, 1), total.dtype)
    return _truncated(xp, total, count)


def _position(name: str) -> Op:
    def kernel(xp: Any, node: Node, x: Any, axis: Any) -> Any:
        dtype = node.get("output_type", np.dtype(np.int64))
        return getattr(xp, name)(x, np.ravel(axis).item()).astype(dtype if xp is np else device_dtype(dtype))

    return anywhere(kernel, static=(1,))


def _cumulative(name: str, identity: int) -> Op:
    def kernel(xp: Any, node: Node, x: Any, axis: int) -> Any:
        order = slice(None, None, -1 if node.get("reverse", False) else 1)
        x = xp.moveaxis(x, axis, 0)[order]
        if node.get("exclusive", False):
            x = xp.concatenate([xp.full_like(x[:1], identity), x[:-1]])
        return xp.moveaxis(getattr(xp, name)(x, 0, dtype=x.dtype)[order], 0, axis)

    return anywhere(kernel, static=(1,))


def _matmul(first: str, second: str, flip: Callable[[Any], Any]) -> Op:
    return on_device(
        lambda node, a, b: jnp.matmul(
            flip(a) if node.get(first, False) else a, flip(b) if node.get(second, False) else b
        )
    )


def _softmax(xp: Any, x: Any) -> Any:
    if xp is jnp:
        return jax.nn.softmax(x)
    weights = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-1, keepdims=True)


def _jax(fn: Callable[..., Any]) -> Op:
    return on_device(lambda node, *args: fn(*args))


_BATCH_MATMUL = _matmul("adj_x", "adj_y", lambda x: jnp.conj(x.mT))

OPS = {
    **{op: _unary(_same(name)) for op, name in _SAME_UNARY.items()},
    **{op: _binary(_same(name)) for op, name in _SAME_BINARY.items()},
    "Rsqrt": _unary(lambda xp, x: 1 / np.sqrt(x) if xp is np else jax.lax.rsqrt(x)),
    "Sigmoid": _unary(lambda xp, x: 1 / (1 + np.exp(-x)) if xp is np else jax.nn.sigmoid(x)),
    "Relu": _unary(lambda xp, x: _rectify(xp, x, False)),
    "Relu6": _unary(lambda xp, x: _rectify(xp, x, True)),
    "LeakyRelu": on_device(lambda node, x: jnp.where(x > 0, x, x * node.get("alpha", 0.2))),
    "Elu": _jax(jax.nn.elu),
    "Selu": _jax(jax.nn.selu),
    "Softplus": _jax(jax.nn.softplus),
    "Softsign": _jax(jax.nn.soft_sign),
    "Softmax": _unary(_softmax),
    "LogSoftmax": _jax(jax.nn.log_softmax),
    "Erf": _jax(jax.scipy.special.erf),
    "Erfc": _jax(jax.scipy.special.erfc),
    "Lgamma": _jax(jax.scipy.special.gammaln),
    "PopulationCount": _jax(lambda x: jax.lax.population_count(x).astype(np.uint8)),
    "Cast": anywhere(_cast),
    "Div": _binary(lambda xp, x, y: _truncated(xp, x, y) if x.dtype.kind in "iu" else x / y),
    "TruncateDiv": _binary(_truncated),
    "DivNoNan": _binary(lambda xp, x, y: _zero_where(xp, y == 0, lambda y: x / y, y)),
    "MulNoNan": _binary(lambda xp, x, y: _zero_where(xp, y == 0, lambda x: x * y, x)),
    "Xdivy": _binary(lambda xp, x, y: _zero_where(xp, x == 0, lambda y: x / y, y)),
    "Xlogy": _binary(lambda xp, x, y: _zero_where(xp, x == 0, lambda y: x * xp.log(y), y)),
    "SquaredDifference": _binary(lambda xp, x, y: xp.square(x - y)),
    "LeftShift": _shift("left_shift"),
    "RightShift": _shift("right_shift"),
    "AddN": anywhere(lambda xp, node, *terms: functools.reduce(operator.add, terms)),
    "ClipByValue": anywhere(lambda xp, node, x, low, high: _clip(xp, x, low, high)),
    "Select": anywhere(_select),
    "SelectV2": anywhere(lambda xp, node, condition, x, y: xp.where(condition, x, y)),
    "Sum": _reduction(lambda xp, x, **options: xp.sum(x, **options)),
    "Prod": _reduction(lambda xp, x, **options: xp.prod(x, **options)),
    "All": _reduction(lambda xp, x, **options: xp.all(x, **options)),
    "Any": _reduction(lambda xp, x, **options: xp.any(x, **options)),
    "Max": _reduction(_extreme("max")),
    "Min": _reduction(_extreme("min")),
    "Mean": _reduction(_mean),
    "EuclideanNorm": _reduction(lambda xp, x, **options: xp.sqrt(xp.sum(x * x, **options))),
    "L2Loss": _unary(lambda xp, x: xp.sum(x * x) / 2),
    "ArgMax": _position("argmax"),
    "ArgMin": _position("argmin"),
    "Cumsum": _cumulative("cumsum", 0),
    "Cumprod": _cumulative("cumprod", 1),
    "MatMul": _matmul("transpose_a", "transpose_b", lambda x: x.T),
    "BatchMatMul": _BATCH_MATMUL,
    "BatchMatMulV2": _BATCH_MATMUL,
    "BatchMatMulV3": _BATCH_MATMUL,
    "Einsum": on_device(lambda node, *operands: jnp.einsum(node["equation"], *operands)),
}
