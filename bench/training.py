"""What the training engine costs: each case beside its baseline, interleaved in one process.

python bench/training.py [mlp] [checkpoint] [evaluate] [cnn] [sweep]
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax

import jaxflow as jf

LOSS, SGD = optax.softmax_cross_entropy_with_integer_labels, optax.sgd(0.05)
SIZES = [784, 128, 256, 10]


def trainer_with(optimizer):
    return jf.Trainer(optimizer, LOSS, {"accuracy": jf.metrics.Accuracy()})


def hand_written_step(model):
    def step(params, batch):
        loss, gradients = jax.value_and_grad(lambda p: LOSS(model.replace(params=p)(batch[0]), batch[1]).mean())(params)
        return optax.apply_updates(params, SGD.update(gradients, SGD.init(params))[0]), loss

    return step


def in_batches(arrays, size):
    return jax.device_put([array[: len(array) // size * size].reshape(-1, size, *array.shape[1:]) for array in arrays])


def mlp(x, y, folder):
    """An epoch with metrics, progress and callbacks, against a scan over ready batches."""
    model, trainer, ready = jf.models.mlp(SIZES), trainer_with(SGD), in_batches((x, y), 32)
    scan = jax.jit(lambda params, batches: jax.lax.scan(hand_written_step(model), params, batches))
    data = jf.Dataset.from_tensor_slices(x, y).shuffle().batch(32)
    callbacks = [
        jf.callbacks.EarlyStopping("loss", restore_best_weights=True),
        jf.callbacks.TerminateOnNaN(),
        jf.callbacks.CSVLogger(folder / "log.csv"),
    ]
    return 1.1, lambda: trainer.fit(model, data, callbacks=callbacks).state, lambda: scan(model.params, ready)


def checkpoint(x, y, folder):
    """Three epochs with a checkpoint after each, against none."""
    model, trainer = jf.models.mlp(SIZES), trainer_with(SGD)
    data = jf.Dataset.from_tensor_slices(x, y).shuffle().batch(32)

    def fit(checkpoint=None):
        return trainer.fit(model, data, epochs=3, checkpoint=checkpoint, verbose=0).state

    return 1.05, lambda: fit(jf.Checkpoint(tempfile.mkdtemp(dir=folder))), fit


def evaluate(x, y, folder):
    """Loss and accuracy of arrays at the default batch size, against Keras on JAX."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    model, trainer, x, y = jf.models.mlp(SIZES), trainer_with(SGD), x[:10_000], y[:10_000]
    layers = [keras.layers.Dense(size, "relu" if size != SIZES[-1] else None) for size in SIZES[1:]]
    peer = keras.Sequential([keras.Input((28, 28)), keras.layers.Flatten(), *layers])
    peer.set_weights([np.asarray(layer[name]) for layer in model.params for name in ("kernel", "bias")])
    peer.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    cases = lambda: trainer.evaluate(model, (x, y), verbose=0), lambda: peer.evaluate(x, y, verbose=0)
    np.testing.assert_allclose(list(cases[0]().values()), cases[1](), rtol=1e-3)
    return 1 / 3, *cases


def cnn(x, y, folder):
    """200 steps of the CNN, against a Python loop of jitted steps over ready batches."""
    model, trainer, x, y = jf.models.cnn((28, 28), 10), trainer_with(SGD), x[:7000], y[:7000]
    data = jf.Dataset.from_tensor_slices(x, y).shuffle().batch(35)
    step, ready = jax.jit(hand_written_step(model)), list(zip(*in_batches((x, y), 35), strict=True))

    def by_hand():
        params = model.params
        for batch in ready:
            params, _ = step(params, batch)
        return params

    return 1.05, lambda: trainer.fit(model, data, verbose=0).state, by_hand


def sweep(x, y, folder):
    """Eight small models, against eight calls of fit. Compilation is included."""
    data = jf.Dataset.from_tensor_slices(x[:6400], y[:6400]).shuffle().batch(32)
    seeds, rates = [0, 1], [0.01, 0.02, 0.05, 0.1]

    def make(seed, rate):
        return trainer_with(optax.sgd(rate)), jf.models.mlp([784, 32, 10], seed=seed)

    def together():
        runs = jf.sweep(make, data, seeds=seeds, hyperparams={"rate": rates}, epochs=3, verbose=0)
        return [run.state for run in runs]

    def apart():
        made = [(seed, *make(seed, rate)) for seed in seeds for rate in rates]
        return [trainer.fit(model, data, seed=seed, epochs=3, verbose=0).state for seed, trainer, model in made]

    return 1 / 1.5, together, apart


def main():
    cases = {case.__name__: case for case in (mlp, checkpoint, evaluate, cnn, sweep)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=f"any of {', '.join(cases)}")
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    rng = np.random.default_rng(0)
    x, y = rng.random((args.rows, 28, 28), np.float32), rng.integers(0, 10, args.rows, np.int32)

    for name in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            target, *pair = cases[name](x, y, Path(folder))
            times = [[], []]
            for _ in range(args.repeats + 1):
                for taken, work in zip(times, pair, strict=True):
                    start = clock()
                    jax.block_until_ready(work())
                    taken.append(clock() - start)
        ours, theirs = (
            f"{statistics.median(t[1:]):.3f} s ({min(t[1:]):.3f} to {max(t[1:]):.3f}, first {t[0]:.2f})" for t in times
        )
        ratio = statistics.median(times[0][1:]) / statistics.median(times[1][1:])
        print(f"{name}: {ratio:.2f}× the baseline's time (target {target:.2f}×); {ours} against {theirs}", flush=True)


if __name__ == "__main__":
    main()
