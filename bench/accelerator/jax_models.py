"""The three models in plain JAX, which `fit` and the hand-written scan both train."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bench.accelerator.works import (
    DECAY,
    LOGIT_SCALE,
    MOMENTUM,
    NORM_EPSILON,
    WORKS,
    Terms,
    Weights,
    resnet_channels,
)

Statistics = dict[int, np.ndarray | jax.Array]  # each batch norm's running mean and variance
Applied = tuple[jax.Array, Statistics]


def mlp(terms: Terms, weights: Weights, statistics: Statistics, images: jax.Array) -> Applied:
    x = images.reshape(len(images), -1).astype(terms.dtype) / 128 - 1
    for number in range(3):
        x = _dense(terms, weights, f"layers.{number}", jax.nn.relu(x) if number else x)
        x += weights[f"layers.{number}.bias"][None]
    return x, statistics


def resnet(terms: Terms, weights: Weights, statistics: Statistics, images: jax.Array) -> Applied:
    updated = {}

    def layer(number: int, x: jax.Array) -> jax.Array:
        kernel = weights[f"convolutions.{number}.weight"].astype(terms.dtype)
        x = jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x, moments = _normalized(weights, f"norms.{number}", x, (0, 1, 2))
        updated[number] = 0.9 * statistics[number] + 0.1 * jnp.stack(moments).reshape(2, -1)
        return jax.nn.relu(x.astype(terms.dtype))

    def pooled(x: jax.Array) -> jax.Array:
        # The gradient of a reshape and a maximum fuses, where that of reduce_window scatters.
        count, side, _, channels = x.shape
        return x.reshape(count, side // 2, 2, side // 2, 2, channels).max((2, 4))

    x = pooled(layer(1, layer(0, images.astype(terms.dtype) / 128 - 1)))
    x += layer(3, layer(2, x))
    x = pooled(layer(5, pooled(layer(4, x))))
    x += layer(7, layer(6, x))
    return _dense(terms, weights, "head", x.max((1, 2))).astype(np.float32) * LOGIT_SCALE, updated


def transformer(terms: Terms, weights: Weights, statistics: Statistics, tokens: jax.Array) -> Applied:
    dense = functools.partial(_dense, terms, weights)
    x = weights["words"][tokens] + weights["positions"][None]
    for number in range(terms.sizes.layers):
        block = f"blocks.{number}"
        projected = dense(f"{block}.project", _normalized(weights, f"{block}.before_attention", x, 2)[0])
        heads = jnp.unstack(projected.reshape(*tokens.shape, 3, terms.sizes.heads, -1), axis=2)
        attended = jax.nn.dot_product_attention(*heads, is_causal=True, implementation=terms.attention)
        x += dense(f"{block}.merge", attended.reshape(x.shape))
        wide = dense(f"{block}.widen", _normalized(weights, f"{block}.before_mlp", x, 2)[0])
        x += dense(f"{block}.narrow", jax.nn.gelu(wide, approximate=True))
    return dense("head", _normalized(weights, "before_head", x, 2)[0]).astype(np.float32), statistics


def _dense(terms: Terms, weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x.astype(terms.dtype) @ weights[f"{name}.weight"].astype(terms.dtype)


def _normalized(
    weights: Weights, name: str, x: jax.Array, axes: int | tuple[int, ...]
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Batch or layer norm in float32, with the mean and variance, which one pass finds together."""
    x = x.astype(np.float32)
    mean = x.mean(axes, keepdims=True)
    variance = jnp.maximum((x * x).mean(axes, keepdims=True) - mean * mean, 0)
    scale, bias = (
        jax.lax.broadcast_to_rank(weights[f"{name}.{part}"], x.ndim) for part in ("weight", "bias")
    )
    return (x - mean) * jax.lax.rsqrt(variance + NORM_EPSILON) * scale + bias, (mean, variance)


def forward(terms: Terms) -> Callable[[Weights, Statistics, jax.Array], Applied]:
    return functools.partial({"mlp": mlp, "resnet": resnet, "transformer": transformer}[terms.work], terms)


def first_statistics(terms: Terms) -> Statistics:
    channels = resnet_channels(terms.sizes) if terms.work == "resnet" else []
    return {number: np.float32([np.zeros(size), np.ones(size)]) for number, (_, size) in enumerate(channels)}


def optimizer(terms: Terms) -> optax.GradientTransformation:
    rate = WORKS[terms.work].rate
    if terms.work == "transformer":
        return optax.adamw(rate, weight_decay=DECAY)
    return optax.sgd(rate, MOMENTUM, nesterov=True) if terms.work == "resnet" else optax.sgd(rate)
