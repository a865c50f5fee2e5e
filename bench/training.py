"""Training and evaluating the reference models. Every pass is one epoch, which returns its mean loss."""

import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from bench.augment import jax_batch, jax_rows
from bench.in_memory import jaxflow_dataset, usual_tf_data
from bench.inputs import BATCH, Rows, count_rows, load_rows, save_fashion
from bench.work import Bound, Contender, Faster, Pass, Work, faster, within

LOSS, RATE = optax.softmax_cross_entropy_with_integer_labels, 0.05
SIZES, CNN_BATCH, EPOCHS_PER_CHECKPOINTED_FIT = [784, 128, 256, 10], 35, 3


def load_scaled(folder: Path) -> Rows:
    images, labels = load_rows(folder)
    return Rows(images * np.float32(1 / 255), labels)


def _model(kind: str) -> Any:
    import jaxflow as jf

    return jf.models.mlp(SIZES) if kind == "mlp" else jf.models.cnn((28, 28), 10)


def _trainer(rate: Any = RATE) -> Any:
    import jaxflow as jf

    return jf.Trainer(optax.sgd(rate), LOSS, {"accuracy": jf.metrics.Accuracy()})


def _fitting(kind: str, data: Any, epochs: int = 1, options: Callable[[], Any] = dict) -> Pass:
    trainer, model = _trainer(), _model(kind)
    return lambda seed: trainer.fit(model, data, epochs=epochs, seed=seed, **options()).history["loss"][-1]


def _batches(rows: Rows, size: int) -> Any:
    import jaxflow as jf

    return jf.Dataset.from_tensor_slices(*rows).shuffle().batch(size)


def jaxflow_mlp(rows: Rows) -> Pass:
    """With a metric, progress lines and three callbacks."""
    from jaxflow import callbacks

    folder = tempfile.TemporaryDirectory()
    return _fitting(
        "mlp",
        _batches(rows, 32),
        options=lambda: {
            "callbacks": [
                callbacks.EarlyStopping("loss", restore_best_weights=True),
                callbacks.TerminateOnNaN(),
                callbacks.CSVLogger(Path(folder.name, "log.csv")),
            ]
        },
    )


def jaxflow_checkpointed(rows: Rows, saves: bool) -> Pass:
    import jaxflow as jf

    folder = tempfile.TemporaryDirectory()
    return _fitting(
        "mlp",
        _batches(rows, 32),
        EPOCHS_PER_CHECKPOINTED_FIT,
        lambda: {"checkpoint": jf.Checkpoint(tempfile.mkdtemp(dir=folder.name)) if saves else None},
    )


def jaxflow_logged(rows: Rows, log_every: int | None) -> Pass:
    import jaxflow as jf

    class ReadLoss(jf.callbacks.Callback):
        def on_logs(self, step: int, logs: Any) -> None:
            self.loss = float(logs["loss"])

    options = {"log_every": log_every, "callbacks": [ReadLoss()] if log_every else []}
    return _fitting("mlp", _batches(rows, 32), options=lambda: options)


def _step(model: Any) -> Any:
    def step(params: Any, batch: Any) -> Any:
        loss, gradients = jax.value_and_grad(
            lambda p: LOSS(model.replace(params=p)(batch[0]), batch[1]).mean()
        )(params)
        return jax.tree.map(lambda param, gradient: param - RATE * gradient, params, gradients), loss

    return step


def _stacked(rows: Rows, size: int) -> list[np.ndarray]:
    return [column[: len(column) // size * size].reshape(-1, size, *column.shape[1:]) for column in rows]


def ready_scan(rows: Rows) -> Pass:
    model, ready = _model("mlp"), jax.device_put(_stacked(rows, 32))
    scan = jax.jit(lambda params, batches: jax.lax.scan(_step(model), params, batches))
    return lambda epoch: np.mean(scan(model.params, ready)[1])


def gathering_scan(rows: Rows, size: int, change: Any = lambda key, images: images) -> Pass:
    model, rows = _model("mlp"), jax.device_put(rows)

    @jax.jit
    def scan(params: Any, rows: Rows, epoch: Any) -> Any:
        order_key, key = jax.random.split(jax.random.key(epoch))
        order = jax.random.permutation(order_key, len(rows.labels)).reshape(-1, size)

        def step(params: Any, item: Any) -> Any:
            some, key = item
            return _step(model)(params, (change(key, jax_rows(rows.images, some)), rows.labels[some]))

        return jax.lax.scan(step, params, (order, jax.random.split(key, len(order))))

    return lambda epoch: np.mean(scan(model.params, rows, epoch)[1])


def _cnn_loop(batches_of: Callable[[int], Any]) -> Pass:
    model = _model("cnn")
    step = jax.jit(_step(model))

    def run(epoch: int) -> Any:
        params, losses = model.params, []
        for batch in batches_of(epoch):
            params, loss = step(params, batch)
            losses.append(loss)
        return np.mean(jax.device_get(losses))

    return run


def shuffled_cnn_steps(rows: Rows) -> Pass:
    def batches(epoch: int) -> Any:
        order = np.random.default_rng(epoch).permutation(len(rows.labels)).reshape(-1, CNN_BATCH)
        return ((rows.images[some], rows.labels[some]) for some in order)

    rows = Rows(*(column[: len(column) // CNN_BATCH * CNN_BATCH] for column in rows))
    return _cnn_loop(batches)


def ready_cnn_steps(rows: Rows) -> Pass:
    ready = jax.device_put(list(zip(*_stacked(rows, CNN_BATCH), strict=True)))
    return _cnn_loop(lambda epoch: ready)


def _keras_model(kind: str, steps: int = 1) -> Any:
    import keras
    from keras import layers

    if kind == "mlp":
        front = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(256, "relu")]
    else:
        front = [layers.Reshape((28, 28, 1))]
        for width in (16, 32):
            front += [layers.Conv2D(width, 3, padding="same", activation="relu"), layers.MaxPooling2D()]
        front += [layers.Flatten(), layers.Dense(128, "relu")]
    model = keras.Sequential([keras.Input((28, 28)), *front, layers.Dense(10)])
    model.set_weights(
        [np.asarray(layer[name]) for layer in _model(kind).params for name in ("kernel", "bias")]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(RATE), loss, metrics=["accuracy"], steps_per_execution=steps)
    return model


def keras_fit(rows: Rows, kind: str, size: int, steps: int = 1) -> Pass:
    model = _keras_model(kind, steps)
    return lambda epoch: model.fit(*rows, batch_size=size, verbose=0).history["loss"][0]


def keras_fit_on_tf_data(rows: Rows) -> Pass:
    model, data = _keras_model("mlp"), usual_tf_data(rows)
    return lambda epoch: model.fit(data, shuffle=False, verbose=0).history["loss"][0]


def _keras(backend: str, build: Any, *more: str, **arguments: Any) -> Contender:
    needs = backend, *more, "keras", "jaxflow"
    return Contender(functools.partial(build, **arguments), needs, (("KERAS_BACKEND", backend),))


def torch_fit(rows: Rows, kind: str, size: int) -> Pass:
    import torch
    from torch import nn

    if kind == "mlp":
        front = [nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 256)]
    else:
        front = [nn.Unflatten(1, (1, 28))]
        for before, after in itertools.pairwise((1, 16, 32)):
            front += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
        front += [nn.Flatten(), nn.Linear(7 * 7 * 32, 128)]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(*front, nn.ReLU(), nn.Linear(front[-1].out_features, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    data = torch.utils.data.TensorDataset(torch.from_numpy(rows.images), torch.from_numpy(rows.labels).long())
    loader = torch.utils.data.DataLoader(data, size, shuffle=True)

    def run(epoch: int) -> float:
        total = torch.zeros((), device=device)
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            total += loss.detach()
        return total.item() / len(loader)

    return run


def check_learned(rows: Any, losses: list[Any]) -> None:
    """The loss of guessing is 2.3. A run of a few steps need only stay near that."""
    assert 0 < np.min(losses) <= np.max(losses) < (1.6 if len(rows.labels) > 10_000 else 2.6), losses


def jaxflow_evaluate(rows: Rows) -> Pass:
    trainer, model = _trainer(), _model("mlp")
    return lambda epoch: list(trainer.evaluate(model, tuple(rows)).values())


def keras_evaluate(rows: Rows) -> Pass:
    model = _keras_model("mlp")
    return lambda epoch: model.evaluate(*rows, verbose=0)


def check_scores(rows: Rows, results: list[Any]) -> None:
    logits = _model("mlp")(rows.images)
    expected = LOSS(logits, rows.labels).mean(), (logits.argmax(1) == rows.labels).mean()
    np.testing.assert_allclose(results, [expected] * len(results), rtol=1e-2)


SEEDS, RATES, SWEEP_EPOCHS = [0, 1], [0.02, 0.05, 0.1, 0.2], 3


def _small_model(seed: Any, rate: Any) -> Any:
    import jaxflow as jf

    return _trainer(rate), jf.models.mlp([784, 32, 10], seed=seed)


def one_sweep(rows: Rows) -> Pass:
    import jaxflow as jf

    sweep = functools.partial(jf.sweep, _small_model, _batches(rows, 32), epochs=SWEEP_EPOCHS, verbose=0)
    return lambda _: [run.history["loss"][-1] for run in sweep(seeds=SEEDS, hyperparams={"rate": RATES})]


def separate_fits(rows: Rows) -> Pass:
    data = _batches(rows, 32)

    def fit(seed: int, rate: float) -> float:
        trainer, model = _small_model(seed, rate)
        return trainer.fit(model, data, seed=seed, epochs=SWEEP_EPOCHS, verbose=0).history["loss"][-1]

    return lambda _: list(itertools.starmap(fit, itertools.product(SEEDS, RATES)))


def _ours(build: Any, **arguments: Any) -> Contender:
    return Contender(functools.partial(build, **arguments), ("jaxflow",))


def _torch(kind: str, size: int) -> Contender:
    return Contender(functools.partial(torch_fit, kind=kind, size=size), ("torch",))


def _work(title: str, share: float, contenders: Any, *targets: Faster | Bound, **changes: Any) -> Work:
    usual: dict[str, Any] = {"load": load_scaled, "count": count_rows, "check": check_learned}
    return Work(
        title,
        "images",
        lambda folder, scale: save_fashion(folder, scale * share),
        contenders=contenders,
        targets=list(targets),
        **usual | changes,
    )


_TUNED_KERAS = {
    f"Keras on JAX, {steps} steps": _keras("jax", keras_fit, kind="mlp", size=32, steps=steps)
    for steps in (16, 208)
}
WORKS = {
    "mlp": _work(
        "An epoch of the MLP, batch 32",
        1,
        {
            "jaxflow": _ours(jaxflow_mlp),
            "JAX by hand": _ours(gathering_scan, size=32),
            "Keras on JAX": _keras("jax", keras_fit, kind="mlp", size=32),
            **_TUNED_KERAS,
            "Keras on TensorFlow": _keras("tensorflow", keras_fit, kind="mlp", size=32),
            "PyTorch": _torch("mlp", 32),
            "floor": _ours(ready_scan),
        },
        faster(2, "Keras on JAX"),
        faster(1, *_TUNED_KERAS),
        faster(3, "PyTorch"),
        within(1.1, "JAX by hand"),
        within(1.05, "floor"),
        Bound("later compilations", most=0),
    ),
    "mlp-flip": _work(
        "The MLP with shuffle and flip, batch 128",
        1,
        {
            "jaxflow": _ours(lambda rows: _fitting("mlp", jaxflow_dataset(rows))),
            "JAX by hand": _ours(gathering_scan, size=BATCH, change=jax_batch),
            "Keras on JAX": _keras("jax", keras_fit_on_tf_data, "tensorflow"),
            "Keras on TensorFlow": _keras("tensorflow", keras_fit_on_tf_data),
        },
        faster(7, "Keras on JAX", "Keras on TensorFlow"),
        load=load_rows,
    ),
    "cnn": _work(
        "Steps of the CNN, batch 35",
        0.15,
        {
            "jaxflow": _ours(lambda rows: _fitting("cnn", _batches(rows, CNN_BATCH))),
            "JAX by hand": _ours(shuffled_cnn_steps),
            "Keras on JAX": _keras("jax", keras_fit, kind="cnn", size=CNN_BATCH),
            "Keras on TensorFlow": _keras("tensorflow", keras_fit, kind="cnn", size=CNN_BATCH),
            "PyTorch": _torch("cnn", CNN_BATCH),
            "floor": _ours(ready_cnn_steps),
        },
        within(1.05, "JAX by hand"),
    ),
    "checkpoint": _work(
        "Three epochs of the MLP, with a checkpoint after each",
        1,
        {
            "jaxflow": _ours(jaxflow_checkpointed, saves=True),
            "no checkpoints": _ours(jaxflow_checkpointed, saves=False),
        },
        within(1.05, "no checkpoints"),
        count=lambda rows: count_rows(rows) * EPOCHS_PER_CHECKPOINTED_FIT,
        grows=False,
    ),
    "step-logs": _work(
        "An epoch of the MLP, batch 32, with a hook that reads a log every ten steps",
        1,
        {"jaxflow": _ours(jaxflow_logged, log_every=10), "no logs": _ours(jaxflow_logged, log_every=None)},
        within(1.05, "no logs"),
        Bound("later compilations", most=0),
        grows=False,
    ),
    "evaluate": _work(
        "Evaluating the MLP on arrays",
        1 / 6,
        {
            "jaxflow": _ours(jaxflow_evaluate),
            "Keras on JAX": _keras("jax", keras_evaluate),
            "Keras on TensorFlow": _keras("tensorflow", keras_evaluate),
        },
        faster(3, "Keras on JAX"),
        check=check_scores,
    ),
    "sweep": _work(
        "Eight small models for three epochs, compilation included",
        1 / 6,
        {"jaxflow": _ours(one_sweep), "eight fits": _ours(separate_fits)},
        faster(1.5, "eight fits"),
        count=lambda rows: count_rows(rows) * len(SEEDS) * len(RATES) * SWEEP_EPOCHS,
        cold=True,
    ),
}
