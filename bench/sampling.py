"""How soon a sample that balances the classes starts, with many classes and with few."""

from pathlib import Path
from typing import Any

import numpy as np

from bench.work import Contender, Pass, Work, within

ROWS, BATCH = 200_000, 4096


def first_balanced_batch(classes: int) -> Contender:
    """Class c has rows in proportion to 1 / (c + 1). A pass gives the first batch's share of the rarer half."""

    def build(_: Any) -> Pass:
        import jax.numpy as jnp

        import jaxflow as jf

        shares = 1 / np.arange(1, classes + 1)
        labels = np.random.default_rng(0).choice(classes, ROWS, p=shares / shares.sum())
        data = jf.Dataset.from_tensor_slices(np.zeros((ROWS, 8), np.float32), labels)

        def run(_: int) -> float:
            weights = jnp.asarray(1 / np.bincount(labels))
            batches = data.sample(lambda x, y: weights[y]).batch(BATCH)
            return float(np.mean(np.asarray(next(iter(batches))[1]) >= classes // 2))

        return run

    return Contender(build, ("jaxflow",))


WORKS = {
    "balanced": Work(
        "The first batch of a sample that balances 1,000 classes, beside one of 10",
        "runs",
        lambda *_: None,
        Path,
        lambda _: 1,
        lambda _, shares: np.testing.assert_allclose(shares, 0.5, atol=0.04),
        {"jaxflow": first_balanced_batch(1000), "10 classes": first_balanced_batch(10)},
        [within(1.2, "10 classes")],
        cold=True,
        grows=False,
    )
}
