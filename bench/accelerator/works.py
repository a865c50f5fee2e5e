"""What every side trains: the sizes, the seeded data, the first weights and the targets.

This needs only NumPy, since PyTorch may be in an environment without JAX.
"""

import itertools
import math
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bench.inputs import HOLE, PAD, SIDE
from bench.verdicts import BY_HAND
from bench.work import Bound, Faster, faster, within

Array = Any  # of NumPy, JAX or PyTorch
Columns = tuple[Array, ...]  # images and labels, or rows of tokens
Weights = dict[str, np.ndarray]
# Trains for one more epoch, waits for the device, and returns the mean loss.
Epoch = Callable[[], float]

LOADER, COMPILED, WAITING = "PyTorch, DataLoader", "PyTorch, compiled", "waiting %"
CLASSES, MOMENTUM, DECAY, NORM_EPSILON, LOGIT_SCALE = 10, 0.9, 0.01, 1e-5, 0.125
# The steps that hand-written JAX sends from the host at once. An epoch is a whole number of these.
CHUNK = 8
# ResNet-9's convolutions: the channels of each, in units of the first's.
RESNET_WIDTHS = 1, 2, 2, 2, 4, 8, 8, 8


class Side(NamedTuple):
    library: str
    builder: str  # in `{library}_sides.py`
    effort: float  # its claim on the time, beside the other sides'


SIDES = {
    "jaxflow": Side("jax", "with_fit", 1),
    BY_HAND: Side("jax", "by_hand", 1),
    LOADER: Side("torch", "with_loader", 0.8),
    COMPILED: Side("torch", "compiled", 1.6),
}


class Sizes(NamedTuple):
    batch: int
    steps: int  # in an epoch
    width: int
    layers: int = 0
    heads: int = 0
    length: int = 0
    vocabulary: int = 0


class Work(NamedTuple):
    title: str
    unit: str
    full: Sizes
    small: Sizes  # for a rehearsal on a CPU
    step_flops: float  # about, at the full size
    rate: float
    effort: float
    targets: list[Faster | Bound]


_TARGETS: list[Faster | Bound] = [within(1.03, BY_HAND), Bound(WAITING, most=1)]
WORKS = {
    "mlp": Work(
        "The MLP, with accuracy",
        "images",
        Sizes(batch=32, steps=1872, width=128),
        Sizes(batch=32, steps=64, width=128),
        step_flops=3e7,
        rate=0.05,
        effort=0.7,
        targets=[*_TARGETS, faster(10, LOADER)],
    ),
    "resnet": Work(
        "ResNet-9 with crop, flip and cutout, with accuracy",
        "images",
        Sizes(batch=512, steps=96, width=64),
        Sizes(batch=16, steps=8, width=4),
        step_flops=1.2e12,
        rate=0.02,
        effort=1,
        targets=_TARGETS,
    ),
    "transformer": Work(
        "A transformer fed from a file on the host",
        "sequences",
        Sizes(batch=32, steps=256, width=512, layers=4, heads=8, length=256, vocabulary=8192),
        Sizes(batch=4, steps=16, width=32, layers=1, heads=2, length=16, vocabulary=64),
        step_flops=9e11,
        rate=3e-4,
        effort=1,
        targets=_TARGETS,
    ),
}


class Terms(NamedTuple):
    """What the sides of one comparison all get."""

    work: str
    sizes: Sizes
    platform: str  # as JAX names it
    dtype: str  # of the products; weights, statistics and the loss are always float32
    attention: str = "xla"  # JAX's implementation


class Epochs(NamedTuple):
    """A side's training: fed by its pipeline, and on batches that lie ready on the device."""

    fed: Epoch
    ready: Epoch
    facts: Callable[[], dict[str, Any]]


def make_columns(terms: Terms, folder: str) -> Columns:
    """An epoch's data. Tokens are in a file in `folder`, which is memory-mapped."""
    sizes, rng = terms.sizes, np.random.default_rng(0)
    count = sizes.steps * sizes.batch
    if terms.work == "transformer":
        tokens = sizes.vocabulary ** rng.random((count, sizes.length + 1)) - 1  # the first are the commonest
        with tempfile.NamedTemporaryFile(suffix=".npy", dir=folder, delete=False) as file:
            np.save(file, tokens.astype(np.int32))
        return (np.load(file.name, mmap_mode="r"),)
    # A class is a pattern or, where crops would shift that, a colour.
    shape, mark = ((28, 28), (28, 28)) if terms.work == "mlp" else ((SIDE, SIDE, 3), (1, 1, 3))
    labels = rng.integers(0, CLASSES, count, np.int32)
    images = rng.integers(0, 128, (count, *shape), np.uint8)
    images += rng.integers(0, 128, (CLASSES, *mark), np.uint8)[labels]
    # Wrong labels keep the gradients from vanishing. A GPU draws less power on zeros, and so runs faster.
    return images, np.where(rng.random(count) < 0.3, rng.permutation(labels), labels)


def ready_batches(terms: Terms, columns: Columns) -> Columns:
    """The rows as they are, with a first axis of steps."""
    return tuple(np.array(each).reshape(-1, terms.sizes.batch, *each.shape[1:]) for each in columns)


def inputs_and_targets(*batch: Array) -> Columns:
    return batch if len(batch) == 2 else (batch[0][:, :-1], batch[0][:, 1:])


def first_weights(terms: Terms) -> Weights:
    """Under PyTorch's names, but in JAX's layout, with the outputs last."""
    sizes, rng, weights = terms.sizes, np.random.default_rng(1), {}
    width = sizes.width

    def kernel(name: str, *shape: int) -> None:
        weights[f"{name}.weight"] = rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[:-1]))

    def norm(name: str, size: int) -> None:
        weights[f"{name}.weight"], weights[f"{name}.bias"] = np.float32([np.ones(size), np.zeros(size)])

    if terms.work == "mlp":
        for number, shape in enumerate(itertools.pairwise((784, width, 2 * width, CLASSES))):
            kernel(f"layers.{number}", *shape)
            weights[f"layers.{number}.bias"] = np.zeros(shape[1], np.float32)
    elif terms.work == "resnet":
        for number, channels in enumerate(resnet_channels(sizes)):
            kernel(f"convolutions.{number}", 3, 3, *channels)
            norm(f"norms.{number}", channels[1])
        kernel("head", RESNET_WIDTHS[-1] * width, CLASSES)
    else:
        for name, count in ("words", sizes.vocabulary), ("positions", sizes.length):
            weights[name] = rng.standard_normal((count, width), np.float32)
        for number in range(sizes.layers):
            norm(f"blocks.{number}.before_attention", width)
            kernel(f"blocks.{number}.project", width, 3 * width)
            kernel(f"blocks.{number}.merge", width, width)
            norm(f"blocks.{number}.before_mlp", width)
            kernel(f"blocks.{number}.widen", width, 4 * width)
            kernel(f"blocks.{number}.narrow", 4 * width, width)
        norm("before_head", width)
        kernel("head", width, sizes.vocabulary)
    return weights


def resnet_channels(sizes: Sizes) -> list[tuple[int, int]]:
    return list(itertools.pairwise([3, *(sizes.width * each for each in RESNET_WIDTHS)]))


def augmented(images: Array, rows: Array, draws: Array, pixels: Array) -> Array:
    """`images[rows]` with crop, flip and cutout, as one masked gather, for JAX and PyTorch alike.

    `draws` is `[5, len(rows), 1]` large random integers, and `pixels` is `arange(SIDE)[None]`.
    """
    top, left, flip = draws[0] % (2 * PAD + 1), draws[1] % (2 * PAD + 1), draws[2] % 2
    down, across = top - PAD + pixels, left - PAD + pixels + flip * (SIDE - 1 - 2 * pixels)

    def square(down: Array, across: Array, side: int) -> Array:
        return ((down >= 0) & (down < side))[:, :, None] & ((across >= 0) & (across < side))[:, None]

    hole = square(pixels - draws[3] % SIDE + HOLE // 2, pixels - draws[4] % SIDE + HOLE // 2, HOLE)
    cropped = images[
        rows[:, None, None], down.clip(0, SIDE - 1)[:, :, None], across.clip(0, SIDE - 1)[:, None]
    ]
    return cropped * (square(down, across, SIDE) & ~hole)[..., None]
