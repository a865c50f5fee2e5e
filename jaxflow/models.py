"""The two reference models. Both return logits; for other layers, use Flax or Equinox."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.core import keys
from jaxflow.core.arguments import integer
from jaxflow.core.errors import ArgumentError, DataError, shown
from jaxflow.train.model.model import Model

__all__ = ["cnn", "mlp"]


def mlp(sizes: Sequence[int], seed: keys.Seed = 0) -> Model:
    """Dense layers with ReLU between them. `sizes` runs from the flattened input to the output.

    Examples:
        >>> jf.models.mlp([784, 128, 256, 10])(jnp.zeros((5, 28, 28))).shape
        (5, 10)
    """
    if np.ndim(sizes) != 1 or len(sizes) < 2:
        raise ArgumentError(
            f"mlp takes the sizes from input to output, such as [784, 128, 10], not {shown(sizes)}."
        )
    shapes = list(itertools.pairwise(integer(size, "A size of mlp", 1) for size in sizes))
    return Model(_mlp, _layers(shapes, seed))


def cnn(input_shape: Sequence[int], classes: int, seed: keys.Seed = 0) -> Model:
    """Two 3×3 convolutions, each with ReLU and 2×2 max pooling, and then two dense layers.

    `input_shape` is `(height, width)` or `(height, width, channels)`. Rows that are flat are reshaped.

    Examples:
        >>> jf.models.cnn((28, 28), 10)(jnp.zeros((5, 28, 28))).shape
        (5, 10)
    """
    if np.ndim(input_shape) != 1 or len(input_shape) not in (2, 3):
        raise ArgumentError(
            f"cnn takes (height, width) or (height, width, channels), not {shown(input_shape)}."
        )
    height, width, channels = (integer(size, "A size in input_shape", 1) for size in (*input_shape, 1)[:3])
    features = math.ceil(height / 4) * math.ceil(width / 4) * 32
    shapes = [(3, 3, channels, 16), (3, 3, 16, 32), (features, 128), (128, integer(classes, "classes", 1))]
    return Model(_Convolutional((height, width, channels)), _layers(shapes, seed))


def _layers(shapes: Sequence[tuple[int, ...]], seed: keys.Seed) -> list[dict[str, jax.Array]]:
    """He-uniform kernels (LeCun for the last, which no ReLU follows) and zero biases.

    jaxflow's hash runs in NumPy for a concrete seed, so nothing compiles, and a traced seed gives
    the same bits.
    """
    key = keys.fold((keys.word("jaxflow"), keys.word("model")), *keys.seed_words(seed))
    xp = jnp if isinstance(key[0], jax.Array) else np
    layers = []
    for number, shape in enumerate(shapes, 1):
        _, bits = keys.fold(key, number, xp.arange(math.prod(shape), dtype=np.uint32))
        limit = math.sqrt((3 if number == len(shapes) else 6) / math.prod(shape[:-1]))
        kernel = (bits.view(np.int32) >> 8).astype(np.float32) * np.float32(limit / 2**23)
        layers.append({"kernel": kernel.reshape(shape), "bias": np.zeros(shape[-1], np.float32)})
    return jax.device_put(layers)


def _rows(x: Any, name: str) -> jax.Array:
    if not hasattr(x, "shape") and not isinstance(x, list):
        raise DataError(f"{name} takes one array, not a {type(x).__name__}. Pick or stack fields with map().")
    return jnp.asarray(x)


def _mlp(layers: Sequence[dict[str, jax.Array]], x: Any) -> jax.Array:
    x, features = _rows(x, "mlp"), len(layers[0]["kernel"])
    if x.ndim == 0 or math.prod(x.shape[1:]) != features:
        raise DataError(
            f"This mlp takes a batch of rows of {features} values each, not an array of shape {x.shape}. "
            "Batch the data (x[None] for one example), or change the first of its sizes."
        )
    x = x.reshape(x.shape[0], features)
    for number, layer in enumerate(layers):
        x = (jax.nn.relu(x) if number else x) @ layer["kernel"] + layer["bias"][None]
    return x


@dataclass(frozen=True)
class _Convolutional:
    shape: tuple[int, int, int]

    def __call__(self, layers: Sequence[dict[str, jax.Array]], x: Any) -> jax.Array:
        x = _rows(x, "cnn")
        if self.shape not in (x.shape[1:], (*x.shape[1:], 1)) and x.shape[1:] != (math.prod(self.shape),):
            raise DataError(
                f"This cnn takes a batch of images of shape {self.shape}, not an array of shape {x.shape}. "
                "Batch the data (x[None] for one image), or change input_shape."
            )
        x = x.reshape(x.shape[0], *self.shape).astype(layers[0]["kernel"].dtype)
        for layer in layers[:2]:
            x = _convolve_and_pool(x, **layer)
        return _mlp(layers[2:], x)


def _convolve_and_pool(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    rows, height, width, channels = x.shape
    # An odd side is padded by one more, so that pooling drops nothing.
    padding = [(1, 1 + height % 2), (1, 1 + width % 2)]
    height, width = height + height % 2, width + width % 2
    if channels == 1:
        # XLA's CPU convolution is slow on one channel, above all its gradient. A matrix product is not.
        x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
        patches = jnp.concatenate([x[:, i : i + height, j : j + width] for i, j in np.ndindex(3, 3)], -1)
        x = patches.reshape(-1, 9) @ kernel.reshape(9, -1)
    else:
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=layout)
    # Pooling by a reshape has a cheaper gradient than reduce_window, and leaves a quarter as much for ReLU.
    x = x.reshape(rows, height // 2, 2, width // 2, 2, len(bias)).max((2, 4))
    return jax.nn.relu(x + bias[None, None, None])
