"""Training with `fit`, and with a hand-written scan."""

import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflow as jf
from bench.accelerator import jax_models
from bench.accelerator.works import (
    CHUNK,
    Columns,
    Epoch,
    Epochs,
    Terms,
    Weights,
    augmented,
    first_weights,
    inputs_and_targets,
    ready_batches,
)
from bench.inputs import HOLE, PAD, SIDE

LOSS = optax.softmax_cross_entropy_with_integer_labels


def obstacle(terms: Terms) -> str | None:
    """Why these sides cannot run. JAX may fall back to the CPU, as when the GPU is taken."""
    found = jax.default_backend()
    return None if found == terms.platform else f"JAX found only the {found.upper()} in this process"


def _facts() -> dict[str, Any]:
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return {"version": f"JAX {jax.__version__}", "device peak MB": peak and peak / 1e6}


def pipeline(terms: Terms, columns: Columns) -> jf.Dataset:
    def augment(key: jax.Array, image: jax.Array, label: jax.Array) -> Columns:
        image = jf.image.random_flip(key, jf.image.random_crop(key, image, SIDE, padding=PAD))
        return jf.image.cutout(key, image, HOLE), label

    if terms.work == "transformer":
        return jf.io.read_npy(columns[0].filename).shuffle().batch(terms.sizes.batch).map(inputs_and_targets)
    rows = jf.Dataset.from_tensor_slices(*columns).shuffle()
    return (rows.random_map(augment) if terms.work == "resnet" else rows).batch(terms.sizes.batch)


def ready_pipeline(terms: Terms, columns: Columns) -> jf.Dataset:
    return jf.Dataset.from_tensor_slices(ready_batches(terms, columns)).map(inputs_and_targets)


def trainer_and_model(terms: Terms) -> tuple[jf.Trainer, jf.Model]:
    forward = jax_models.forward(terms)
    metrics = {} if terms.work == "transformer" else {"accuracy": jf.metrics.Accuracy()}
    model = jf.Model.stateful(
        lambda weights, statistics, x, *, key, training: forward(weights, statistics, x),
        *jax.device_put((first_weights(terms), jax_models.first_statistics(terms))),
    )
    return jf.Trainer(jax_models.optimizer(terms), LOSS, metrics), model


class _LongFit(jf.callbacks.Callback):
    """One call of `fit`, as a user makes, which waits on a thread of its own between epochs."""

    def __init__(self, trainer: jf.Trainer, model: jf.Model, data: jf.Dataset) -> None:
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._losses: queue.SimpleQueue[float | BaseException] = queue.SimpleQueue()
        threading.Thread(target=self._fit, args=(trainer, model, data), daemon=True).start()

    def _fit(self, trainer: jf.Trainer, model: jf.Model, data: jf.Dataset) -> None:
        self._turns.get()
        try:
            trainer.fit(model, data, epochs=10**9, callbacks=[self], verbose=0)
            raise RuntimeError("fit stopped early.")
        except BaseException as error:
            self._losses.put(error)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        self._losses.put(float(logs["loss"]))
        self._turns.get()

    def epoch(self) -> float:
        self._turns.put(None)
        if isinstance(loss := self._losses.get(), BaseException):
            raise loss
        return loss


def with_fit(terms: Terms, columns: Columns) -> Epochs:
    trainer, model = trainer_and_model(terms)
    fed, ready = (_LongFit(trainer, model, make(terms, columns)) for make in (pipeline, ready_pipeline))
    return Epochs(fed.epoch, ready.epoch, _facts)


class State(NamedTuple):
    weights: Weights
    statistics: jax_models.Statistics
    optimizer: optax.OptState
    totals: jax.Array  # the epoch's sums of each step's loss and accuracy


def first_state(terms: Terms) -> State:
    weights, statistics = jax.device_put((first_weights(terms), jax_models.first_statistics(terms)))
    return State(weights, statistics, jax_models.optimizer(terms).init(weights), jnp.zeros(2))


def _step(terms: Terms, state: State, batch: Columns) -> State:
    x, y = inputs_and_targets(*batch)

    def loss_of(weights: Weights) -> tuple[jax.Array, jax_models.Applied]:
        logits, statistics = jax_models.forward(terms)(weights, state.statistics, x)
        return LOSS(logits, y).mean(), (logits, statistics)

    (loss, (logits, statistics)), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.weights)
    updates, optimizer = jax_models.optimizer(terms).update(gradients, state.optimizer, state.weights)
    accuracy = 0.0 if terms.work == "transformer" else (logits.argmax(-1) == y).mean()
    totals = state.totals + jnp.stack([loss, accuracy])
    return State(optax.apply_updates(state.weights, updates), statistics, optimizer, totals)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def scan_batches(terms: Terms, state: State, batches: Columns) -> State:
    return jax.lax.scan(lambda state, batch: (_step(terms, state, batch), None), state, batches)[0]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def scan_shuffled(terms: Terms, state: State, columns: Columns, epoch: int) -> State:
    """A whole epoch in one dispatch, with all of its random numbers drawn first."""
    (images, labels), sizes = columns, terms.sizes
    order_key, key = jax.random.split(jax.random.key(epoch))
    order = jax.random.permutation(order_key, len(labels)).reshape(sizes.steps, sizes.batch)
    draws = jax.random.randint(key, (sizes.steps, 5, sizes.batch, 1), 0, 2**30)

    def step(state: State, chosen: tuple[jax.Array, jax.Array]) -> tuple[State, None]:
        rows, draws = chosen
        x = augmented(images, rows, draws, jnp.arange(SIDE)[None]) if terms.work == "resnet" else images[rows]
        return _step(terms, state, (x, labels[rows])), None

    return jax.lax.scan(step, state, (order, draws))[0]


def by_hand(terms: Terms, columns: Columns) -> Epochs:
    sizes, epochs, no_totals = terms.sizes, itertools.count(), np.zeros(2, np.float32)
    state, ready = first_state(terms), ready_batches(terms, columns)

    def epoch(scan: Callable[..., State], arguments: Callable[[], Iterator[tuple[Any, ...]]]) -> Epoch:
        def run() -> float:
            nonlocal state
            state = state._replace(totals=jax.device_put(no_totals))
            for each in arguments():
                state = scan(terms, state, *each)
            return float(jax.device_get(state.totals)[0]) / sizes.steps

        return run

    if terms.work == "transformer":
        # Dispatches do not wait, so each chunk is read and sent while the one before it runs.
        def from_host() -> Iterator[tuple[Columns]]:
            order = np.random.default_rng(next(epochs)).permutation(len(columns[0]))
            for rows in order.reshape(-1, CHUNK, sizes.batch):
                yield (jax.device_put((np.asarray(columns[0])[rows],)),)

        fed = epoch(scan_batches, from_host)
        chunks = jax.device_put([(chunk,) for chunk in np.split(ready[0], sizes.steps // CHUNK)])
    else:
        resident, chunks = jax.device_put((columns, [ready]))
        fed = epoch(scan_shuffled, lambda: iter([(resident, next(epochs))]))
    return Epochs(fed, epoch(scan_batches, lambda: zip(chunks)), _facts)
