"""What jaxflow costs before the first batch, and the memory it takes on very large data."""

import importlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from bench.in_memory import hand_written_scan, jaxflow_dataset
from bench.inputs import BATCH, Rows, fashion_mnist, load_rows, save_fashion, whole_batches
from bench.training import LOSS, RATE, SIZES, check_learned
from bench.work import Bound, Contender, Pass, Work, within


def first_batch(rows: Rows) -> Pass:
    return lambda _: next(iter(jaxflow_dataset(rows)))[0].shape


def compile_scan(rows: Rows) -> Pass:
    def run(epoch: int) -> Any:
        scan: Any = hand_written_scan(rows)
        return BATCH, *scan.func.lower(*scan.args, epoch).compile().out_info.values.shape

    return run


def first_of_a_billion(_: Any) -> Pass:
    import jaxflow as jf

    return lambda _: next(iter(jf.Dataset.range(10**9).shuffle().batch(1024)))


def check_spread(_: Any, batches: list[Any]) -> None:
    assert len(np.unique(batches[0])) == 1024
    assert 4e8 < batches[0].mean() < 6e8


def importing(*names: str) -> Contender:
    """The package loads its parts on first use, which asking for `names` is."""

    def run(_: int) -> list[bool]:
        return [callable(getattr(importlib.import_module("jaxflow"), name)) for name in names]

    return Contender(lambda _: run)


def save_large(folder: Path, scale: float) -> None:
    """400 MB of float images, written a piece at a time."""
    images, labels = fashion_mnist()
    rows = np.arange(whole_batches(scale * 4e8 / (784 * 4))) % len(labels)
    file = np.lib.format.open_memmap(folder / "images.npy", "w+", np.float32, (len(rows), 28, 28))
    for start in range(0, len(rows), 10_000):
        file[start : start + 10_000] = images[rows[start : start + 10_000]] / np.float32(255)
    file.flush()
    np.save(folder / "labels.npy", labels[rows])


def fit_on_mapped(rows: Rows) -> Pass:
    import jaxflow as jf

    trainer, data = jf.Trainer(optax.sgd(RATE), LOSS), jf.Dataset.from_tensor_slices(*rows)
    model = jf.models.mlp(SIZES)
    return lambda seed: trainer.fit(model, data, batch_size=BATCH, seed=seed).history["loss"][0]


def _fit_wide(epochs: int, checkpoint: Path | None) -> Any:
    import jaxflow as jf

    x, model = (
        np.ones((8, 4096), np.float32),
        jf.Model(lambda w, x: x @ w, np.zeros((4096, 4096), np.float32)),
    )
    trainer = jf.Trainer(optax.adamw(1e-3), optax.squared_error)
    return trainer.fit(model, (x, x), epochs=epochs, checkpoint=checkpoint, verbose=0).state


def save_first_step(scratch: Path, scale: float) -> None:
    _fit_wide(1, scratch / "first")


def wide_step(saving: str) -> Contender:
    """One AdamW step of a 4096 × 4096 linear model, whose state is then saved by "fit", "resume" or "hand"."""

    def build(scratch: Path) -> Pass:
        import safetensors.numpy

        folder = Path(tempfile.mkdtemp(dir=scratch))
        if saving == "resume":  # Links, since this is timed too.
            shutil.copytree(scratch / "first", folder, copy_function=os.link, dirs_exist_ok=True)

        def run(_: int) -> int:
            state = _fit_wide(2 if saving == "resume" else 1, None if saving == "hand" else folder)
            if saving == "hand":
                arrays = {str(n): np.asarray(leaf) for n, leaf in enumerate(jax.tree.leaves(state))}
                safetensors.numpy.save_file(arrays, folder / "state.safetensors")
            return max(path.stat().st_size for path in folder.iterdir())

        return run

    return Contender(build, ("jaxflow",))


def _once(
    title: str, check: Any, contenders: Any, *targets: Any, prepare: Any = lambda *_: None, load: Any = Path
) -> Work:
    return Work(
        title, "runs", prepare, load, lambda _: 1, check, contenders, list(targets), cold=True, grows=False
    )


WORKS = {
    "first-batch": _once(
        "The first batch of five stages, beside compiling the hand-written scan",
        lambda _, shapes: np.testing.assert_array_equal(shapes, [(BATCH, 28, 28)]),
        {"jaxflow": Contender(first_batch, ("jaxflow",)), "compiling the scan": Contender(compile_scan)},
        within(1.5, "compiling the scan"),
        prepare=save_fashion,
        load=load_rows,
    ),
    "billion": _once(
        "The first batch of a billion shuffled numbers",
        check_spread,
        {"jaxflow": Contender(first_of_a_billion, ("jaxflow",))},
        Bound("seconds", most=2),
        Bound("added MB", most=100),
    ),
    "import": _once(
        "Importing, after jax and optax",
        lambda _, found: np.testing.assert_array_equal(found, True),
        {"jaxflow": importing("Spec"), "with Dataset and Trainer": importing("Dataset", "Trainer")},
        Bound("seconds", most=0.15),
    ),
    **{
        f"checkpoint-{saving}": _once(
            f"One step of a 4096 × 4096 model {how}, beside the step and writing its state",
            lambda _, sizes: np.testing.assert_array_less(3 * 4 * 4096**2, sizes),
            {"jaxflow": wide_step(saving), "the step and a file": wide_step("hand")},
            within(2.5, "the step and a file"),
            prepare=save_first_step,
        )
        for saving, how in [("fit", "with a checkpoint"), ("resume", "resumed from a checkpoint")]
    },
    "mapped-fit": Work(
        "An epoch of the MLP from a mapped file of 400 MB",
        "images",
        save_large,
        lambda folder: load_rows(folder, "r"),
        lambda rows: len(rows.labels),
        check_learned,
        {"jaxflow": Contender(fit_on_mapped, ("jaxflow",))},
        [Bound("added MB", most=500)],
    ),
}
