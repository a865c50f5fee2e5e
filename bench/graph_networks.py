"""The three classifiers of graphs.py, written directly in JAX, on weights named as Keras names them."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import relu, relu6


def conv(x, kernel, stride=1, padding="SAME", groups=1):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, layout, groups)


def depthwise(x, kernel, stride):
    """3 by 3. On a CPU a sum of shifted products is several times as fast as a grouped convolution."""
    if jax.default_backend() != "cpu":
        return conv(x, kernel.reshape(3, 3, 1, -1), stride, groups=x.shape[3])
    side, x = x.shape[1], jnp.pad(x, [(0, 0), (2 - stride, 1), (2 - stride, 1), (0, 0)])
    return sum(
        lax.slice(
            x,
            (0, top, left, 0),
            (len(x), top + side - stride + 1, left + side - stride + 1, x.shape[3]),
            (1, stride, stride, 1),
        )
        * kernel[top, left, :, 0]
        for top, left in itertools.product(range(3), repeat=2)
    )


def norm(w, name, x, epsilon=1e-3):
    scale = w.get(f"{name}/gamma", 1) * lax.rsqrt(w[f"{name}/moving_variance"] + epsilon)
    return x * scale + (w[f"{name}/beta"] - w[f"{name}/moving_mean"] * scale)


def max_pool(x, pad=0):
    padding = [(0, 0), (pad, pad), (pad, pad), (0, 0)]
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def average_pool(x):
    def total(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")

    return total(x) / total(jnp.ones((1, *x.shape[1:3], 1)))


def head(w, x):
    return x.mean((1, 2)) @ w["predictions/kernel"] + w["predictions/bias"]


def resnet50(w, x):
    def unit(name, x, stride=1, padding="SAME"):
        x = conv(x, w[f"{name}_conv/kernel"], stride, padding) + w[f"{name}_conv/bias"]
        return norm(w, f"{name}_bn", x, 1.001e-5)

    x = max_pool(relu(unit("conv1", x, 2, [(3, 3), (3, 3)])), pad=1)
    for stage, blocks in enumerate((3, 4, 6, 3), 2):
        for block in range(1, blocks + 1):
            name, stride = f"conv{stage}_block{block}", 2 if block == 1 and stage > 2 else 1
            y = unit(f"{name}_3", relu(unit(f"{name}_2", relu(unit(f"{name}_1", x, stride)))))
            x = relu(y + (unit(f"{name}_0", x, stride) if block == 1 else x))
    return head(w, x)


def mobilenet_v2(w, x):
    x = relu6(norm(w, "bn_Conv1", conv(x, w["Conv1/kernel"], 2)))
    for block in range(17):
        name = f"block_{block}" if block else "expanded_conv"
        y = relu6(norm(w, f"{name}_expand_BN", conv(x, w[f"{name}_expand/kernel"]))) if block else x
        y = depthwise(y, w[f"{name}_depthwise/kernel"], 2 if block in (1, 3, 6, 13) else 1)
        y = relu6(norm(w, f"{name}_depthwise_BN", y))
        y = norm(w, f"{name}_project_BN", conv(y, w[f"{name}_project/kernel"]))
        x = x + y if x.shape == y.shape else y
    return head(w, relu6(norm(w, "Conv_1_bn", conv(x, w["Conv_1/kernel"]))))


def inception_v3(w, x):
    numbers = itertools.count()

    def unit(x, stride=1, padding="SAME"):
        """The next convolution: its kernel's shape says what kind it is."""
        suffix = f"_{number}" if (number := next(numbers)) else ""
        return relu(
            norm(w, f"batch_normalization{suffix}", conv(x, w[f"conv2d{suffix}/kernel"], stride, padding))
        )

    def chain(x, length):
        for _ in range(length):
            x = unit(x)
        return x

    def join(*branches):
        return jnp.concatenate(branches, 3)

    def fork(x):
        return join(unit(x), unit(x))

    x = max_pool(unit(unit(unit(x, 2, "VALID"), 1, "VALID")))
    x = max_pool(unit(unit(x), 1, "VALID"))
    for _ in range(3):
        x = join(unit(x), chain(x, 2), chain(x, 3), unit(average_pool(x)))
    x = join(unit(x, 2, "VALID"), unit(chain(x, 2), 2, "VALID"), max_pool(x))
    for _ in range(4):
        x = join(unit(x), chain(x, 3), chain(x, 5), unit(average_pool(x)))
    x = join(unit(unit(x), 2, "VALID"), unit(chain(x, 3), 2, "VALID"), max_pool(x))
    for _ in range(2):
        x = join(unit(x), fork(unit(x)), fork(chain(x, 2)), unit(average_pool(x)))
    return head(w, x)


NETWORKS = {"InceptionV3": inception_v3, "MobileNetV2": mobilenet_v2, "ResNet50": resnet50}
