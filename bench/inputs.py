"""The arrays that several pieces of work share."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

BATCH = 128
# A CIFAR-sized image: the margin of its crop, the side of its cutout, and its own side.
PAD, HOLE, SIDE = 4, 8, 32


class Rows(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def whole_batches(count: float) -> int:
    return max(int(count) // BATCH, 4) * BATCH


def save_rows(folder: Path, images: np.ndarray, labels: np.ndarray, count: float) -> None:
    """Write `count` rows, going round as often as that takes."""
    rows = np.arange(whole_batches(count)) % len(labels)
    np.save(folder / "images.npy", images[rows])
    np.save(folder / "labels.npy", labels[rows].astype(np.int32))


def load_rows(folder: Path, mmap_mode: Any = None) -> Rows:
    return Rows(*(np.load(folder / f"{name}.npy", mmap_mode) for name in Rows._fields))


def count_rows(rows: Rows) -> int:
    return len(rows.labels)


def fashion_mnist() -> Rows:
    import jaxflow as jf

    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    train, _ = jf.io.read_mnist(folder) if folder.is_dir() else jf.datasets.fashion_mnist()
    return Rows(*map(np.asarray, train.to_arrays()))


def save_fashion(folder: Path, scale: float) -> None:
    save_rows(folder, *fashion_mnist(), 60_000 * scale)


def save_cifar_sized(folder: Path, scale: float) -> None:
    """Noise that brightens to the right, so that a flip shows in the mean image."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 128, (50_000, 32, 32, 3), np.uint8) + np.arange(0, 128, 4, np.uint8)[:, None]
    save_rows(folder, images, rng.integers(0, 10, len(images)), 50_000 * scale)
