"""The pretraining example's whole pipeline under `fit`, beside a hand-written step on batches that are ready."""

import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from bench.work import Bound, Contender, Pass, Work, within

STEPS, WIDTH, DEPTH, PARTS = 30, 128, 2, 2
LOSS = optax.softmax_cross_entropy_with_integer_labels


def _example() -> Any:
    from examples import pretrain

    return pretrain


def prepare(folder: Path, scale: float) -> None:
    for name in _example().SOURCES:
        _example().write_shards(folder / "text" / name, name, int(20_000 * scale))
    _example().batches(folder, STEPS // 2)


def with_jaxflow(folder: Path) -> Pass:
    import jaxflow as jf

    data, _ = _example().batches(folder, STEPS // 2)
    model = jf.fsdp(lambda: _example().make_model(WIDTH, DEPTH))
    trainer = jf.Trainer(optax.adamw(3e-3), LOSS, microbatches=PARTS)
    options: dict[str, Any] = {"mesh": "auto", "steps": STEPS, "log_every": 10, "verbose": 0}
    return lambda seed: trainer.fit(model, data, seed=seed, **options).logs["loss"][-1]


def by_hand(folder: Path) -> Pass:
    data, _ = _example().batches(folder, STEPS // 2)
    ready, optimizer = list(itertools.islice(data.iterate(), STEPS)), optax.adamw(3e-3)

    def summed_loss(params: Any, inputs: Any, targets: Any, weight: Any) -> Any:
        return (LOSS(_example().gpt(params, inputs), targets) * weight).sum()

    def step(params: Any, opt_state: Any, batch: Any) -> Any:
        def add(total: Any, part: Any) -> Any:
            return optax.tree.add(total, jax.value_and_grad(summed_loss)(params, *part)), None

        parts = jax.tree.map(lambda x: x.reshape(PARTS, -1, *x.shape[1:]), batch)
        total, _ = jax.lax.scan(add, (0.0, optax.tree.zeros_like(params)), parts)
        loss, gradients = optax.tree.scale(1 / batch[2].sum(), total)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    first, jitted = _example().make_model(WIDTH, DEPTH).params, jax.jit(step, donate_argnums=(0, 1))

    def run(_: int) -> Any:
        params = jax.tree.map(jax.numpy.copy, first)
        opt_state = optimizer.init(params)
        for batch in ready:
            params, opt_state, loss = jitted(params, opt_state, batch)
        return loss

    return run


def check(_: Path, losses: list[float]) -> None:
    assert max(losses) < 0.75 * np.log(257), losses


WORKS = {
    "pretraining": Work(
        "A small GPT on a mixture of saved tokens, with microbatches and step logs",
        "tokens",
        prepare,
        load=lambda folder: folder,
        count=lambda _: STEPS * _example().BATCH * _example().CONTEXT,
        check=check,
        contenders={
            "jaxflow": Contender(with_jaxflow, ("jaxflow",)),
            "JAX by hand": Contender(by_hand, ("jaxflow",)),
        },
        targets=[within(1.05, "JAX by hand"), Bound("later compilations", most=0)],
        grows=False,
    )
}
