"""RandAugment in a pipeline, beside the mean cost of its operations."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bench.inputs import Rows, count_rows, load_rows
from bench.work import Contender, Pass, Work, within

OPERATIONS = (
    *("identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate", "brightness", "saturation"),
    *("contrast", "sharpness", "posterize", "solarize", "auto_contrast", "equalize"),
)
STEPS, BATCH = 2, 32
MEAN = "the mean operation"

Augment = Callable[[jax.Array, jax.Array], jax.Array]


def save_photographs(side: int, batches: int, folder: Path, scale: float) -> None:
    """Squares cut from scikit-learn's two photographs: `batches` for each operation."""
    from sklearn.datasets import load_sample_images

    photographs, rng = load_sample_images().images, np.random.default_rng(0)
    count = len(OPERATIONS) * BATCH * max(int(batches * scale), 1)
    corners = rng.integers(0, [2, 427 - side, 640 - side], (count, 3))
    np.save(folder / "images.npy", [photographs[n][y : y + side, x : x + side] for n, y, x in corners])
    np.save(folder / "labels.npy", corners[:, 0].astype(np.int32))


def only(name: str) -> Augment:
    """With one operation there is nothing to choose, so the program holds no branch and no other work."""
    import jaxflow as jf

    return functools.partial(jf.image.rand_augment, num_ops=STEPS, operations=[name])


def passes(rows: Rows, augments: list[Augment]) -> Pass:
    """Each of `augments` takes an equal share of the images. A pass gives each batch's first image, and the count."""
    import jaxflow as jf

    shares = zip(np.split(rows.images, len(augments)), augments, strict=True)
    datasets = [jf.Dataset.from_tensor_slices(some).random_map(each).batch(BATCH) for some, each in shares]

    def run(epoch: int) -> tuple[np.ndarray, int]:
        firsts, count = [], 0
        for data in datasets:
            for batch in data.iterate(epoch=epoch):
                firsts.append(np.asarray(batch)[0].copy())
                count += len(batch)
        return np.stack(firsts), count

    return run


def jaxflow(rows: Rows) -> Pass:
    import jaxflow as jf

    return passes(rows, [functools.partial(jf.image.rand_augment, num_ops=STEPS)])


def each_operation(rows: Rows) -> Pass:
    augments = {name: only(name) for name in OPERATIONS}
    # A CPU counts histograms five times as fast one by one, and the mean must not be flattered by the slow way.
    in_turn = jax.custom_batching.sequential_vmap(lambda key, image: only("equalize")(key, image))
    augments["equalize"] = lambda key, image: in_turn(key, image)
    return passes(rows, list(augments.values()))


def check_changed(rows: Rows, results: list[Any]) -> None:
    for firsts, count in results:
        assert count == len(rows.images)
        assert (firsts != rows.images[::BATCH]).any((1, 2, 3)).mean() > 0.7


WORKS = {
    f"rand-augment-{side}": Work(
        f"Two operations of RandAugment on images of {side} × {side}",
        "images",
        functools.partial(save_photographs, side, batches),
        load_rows,
        count_rows,
        check_changed,
        {
            "jaxflow": Contender(jaxflow, ("jaxflow",)),
            MEAN: Contender(each_operation, ("jaxflow",)),
        },
        [within(2, MEAN)],
        grows=False,
        needs=("sklearn",),
    )
    for side, batches in [(32, 64), (224, 2)]
}
