"""Shuffling, scaling, augmenting and batching arrays in memory: in a Python loop, and inside jit."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bench import augment
from bench.consumer import add_batch, check_reshuffled, check_totals, consume, no_totals
from bench.inputs import BATCH, Rows, count_rows, load_rows, save_cifar_sized, save_fashion
from bench.work import Bound, Contender, Faster, Pass, Work, faster, within

# Makes the batches of an epoch.
Epochs = Callable[[int], Any]


def wanted(label: Any) -> Any:
    return label < 5


def jaxflow_dataset(rows: Rows, filtered: bool = False) -> Any:
    import jaxflow as jf

    def scale(image: Any, label: Any) -> Any:
        return image / 255.0, label

    def flip(key: Any, image: Any, label: Any) -> Any:
        return jax.numpy.where(jax.random.bernoulli(key), image[:, ::-1], image), label

    def crop_flip_cutout(key: Any, image: Any, label: Any) -> Any:
        image = jf.image.random_crop(key, image, augment.SIDE, padding=augment.PAD)
        return jf.image.cutout(key, jf.image.random_flip(key, image), augment.HOLE), label

    data = jf.Dataset.from_tensor_slices(*rows).shuffle()
    if filtered:
        data = data.filter(lambda image, label: wanted(label))
    if rows.images.ndim == 3:
        return data.map(scale).random_map(flip).batch(BATCH)
    return data.random_map(crop_flip_cutout).map(scale).batch(BATCH)


def jaxflow_epochs(rows: Rows, filtered: bool) -> Epochs:
    data = jaxflow_dataset(rows, filtered)
    return lambda epoch: data.iterate(epoch=epoch)


def _index_batches(rows: Rows, filtered: bool, rng: np.random.Generator) -> list[np.ndarray]:
    order = rng.permutation(len(rows.labels)).astype(np.int32)
    order = order[wanted(rows.labels[order])] if filtered else order
    return [order[start : start + BATCH] for start in range(0, len(order), BATCH)]


def numpy_epochs(rows: Rows, filtered: bool) -> Epochs:
    rng = np.random.default_rng(0)
    return lambda epoch: (
        (augment.numpy_batch(rows.images.take(some, 0), rng), rows.labels[some])
        for some in _index_batches(rows, filtered, rng)
    )


def jax_epochs(rows: Rows, filtered: bool) -> Epochs:
    """A jitted gather and augmentation for each batch of a NumPy permutation."""
    rng, arrays = np.random.default_rng(0), jax.device_put(rows)

    @jax.jit
    def fetch(arrays: Rows, some: Any, key: Any) -> Any:
        key, own = jax.random.split(key)
        return key, (augment.jax_batch(own, augment.jax_rows(arrays.images, some)), arrays.labels[some])

    def batches(epoch: int) -> Any:
        key = jax.random.PRNGKey(epoch)
        for some in _index_batches(rows, filtered, rng):
            key, batch = fetch(arrays, some, key)
            yield batch

    return batches


def ready_epochs(rows: Rows, filtered: bool) -> Epochs:
    ready = jax.device_put(list(numpy_epochs(rows, filtered)(0)))
    return lambda epoch: ready[epoch % len(ready) :] + ready[: epoch % len(ready)]


def usual_tf_data(rows: Rows, filtered: bool = False) -> Any:
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices(tuple(rows)).shuffle(len(rows.labels))
    if filtered:
        data = data.filter(lambda image, label: wanted(label))
    data = data.map(lambda image, label: (augment.tensorflow_image(image), label), tf.data.AUTOTUNE)
    return data.batch(BATCH).prefetch(tf.data.AUTOTUNE)


def tf_data_epochs(rows: Rows, filtered: bool) -> Epochs:
    data = usual_tf_data(rows, filtered)
    return lambda epoch: data.as_numpy_iterator()


def tf_index_batches(count: int, keep: Callable[[Any], Any] = lambda order: order) -> Any:
    """Batches of one shuffled index array per epoch, which is far faster than shuffling elements."""
    import tensorflow as tf

    def batches(_: Any) -> Any:
        return tf.data.Dataset.from_tensors(keep(tf.random.shuffle(tf.range(count)))).rebatch(BATCH)

    return tf.data.Dataset.range(1).flat_map(batches)


def expert_tf_data_epochs(rows: Rows, filtered: bool) -> Epochs:
    import tensorflow as tf

    images, labels = map(tf.constant, rows)
    data = tf_index_batches(
        len(labels), lambda order: order[wanted(tf.gather(labels, order))] if filtered else order
    ).map(
        lambda some: (augment.tensorflow_batch(tf.gather(images, some)), tf.gather(labels, some)),
        tf.data.AUTOTUNE,
    )
    return lambda epoch: data.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


class Pairs:
    """A source of `(image, label)`, for Grain and PyTorch."""

    def __init__(self, rows: Rows, change: Callable[[Any], Any] = lambda image: image) -> None:
        self.rows, self.change = rows, change

    def __len__(self) -> int:
        return len(self.rows.labels)

    def __getitem__(self, index: Any) -> Any:
        return self.change(self.rows.images[index]), self.rows.labels[index]


def grain_epochs(rows: Rows, filtered: bool) -> Epochs:
    import grain

    def batches(epoch: int) -> Any:
        data = grain.MapDataset.source(Pairs(rows)).seed(epoch).shuffle()
        data = data.filter(lambda pair: wanted(pair[1])) if filtered else data
        data = data.random_map(lambda pair, rng: (augment.numpy_image(pair[0], rng), pair[1]))
        # Grain's guide turns its threads off for data in memory.
        return data.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)).batch(BATCH)

    return batches


def torch_epochs(rows: Rows, filtered: bool) -> Epochs:
    from torch.utils.data import DataLoader, Subset

    data: Any = Pairs(rows, functools.partial(augment.numpy_image, rng=np.random.default_rng(0)))
    data = Subset(data, np.flatnonzero(wanted(rows.labels)).tolist()) if filtered else data
    loader = DataLoader(data, BATCH, shuffle=True)
    return lambda epoch: ((images.numpy(), labels.numpy()) for images, labels in loader)


def _datarax_pipeline(rows: Rows) -> Any:
    from datarax import Pipeline
    from datarax.operators import ElementOperator, ElementOperatorConfig
    from datarax.sources import MemorySource, MemorySourceConfig
    from flax import nnx

    def change(element: Any, key: Any) -> Any:
        return element.update_data({"images": augment.jax_image(key, element.data["images"])})

    source = MemorySource(MemorySourceConfig(shuffle=True), jax.device_put(rows._asdict()), rngs=nnx.Rngs(0))
    random = ElementOperatorConfig(stochastic=True, stream_name="augment")
    stage = ElementOperator(random, fn=change, rngs=nnx.Rngs(1))
    return Pipeline(source=source, stages=[stage], batch_size=BATCH, rngs=nnx.Rngs(2))


def datarax_epochs(rows: Rows, filtered: bool) -> Epochs:
    pipeline = _datarax_pipeline(rows)

    def batches(epoch: int) -> Any:
        pipeline.reset()
        return ((batch["images"], batch["labels"]) for batch in pipeline)

    return batches


def _looping(epochs_of: Callable[[Rows, bool], Epochs], filtered: bool, *needs: str) -> Contender:
    def build(rows: Rows) -> Pass:
        epochs = epochs_of(rows, filtered)
        return lambda epoch: consume(epochs(epoch), rows.images.shape[1:])

    return Contender(build, needs)


def _loop_contenders(filtered: bool) -> dict[str, Contender]:
    return {
        "jaxflow": _looping(jaxflow_epochs, filtered, "jaxflow"),
        "JAX by hand": _looping(jax_epochs, filtered),
        "NumPy by hand": _looping(numpy_epochs, filtered),
        "tf.data": _looping(tf_data_epochs, filtered, "tensorflow"),
        "tf.data, expert": _looping(expert_tf_data_epochs, filtered, "tensorflow"),
        "Grain": _looping(grain_epochs, filtered, "grain"),
        "PyTorch": _looping(torch_epochs, filtered, "torch"),
        **({} if filtered else {"datarax": _looping(datarax_epochs, filtered, "datarax")}),
        "floor": _looping(ready_epochs, filtered),
    }


def jaxflow_reduce(rows: Rows) -> Pass:
    data, start = jaxflow_dataset(rows), no_totals(rows.images.shape[1:])
    run = jax.jit(lambda data, epoch: data.reduce(start, add_batch, epoch=epoch))
    return functools.partial(run, data)


def hand_written_scan(rows: Rows) -> Pass:
    @jax.jit
    def run(rows: Rows, epoch: Any) -> Any:
        order_key, key = jax.random.split(jax.random.key(epoch))
        order = jax.random.permutation(order_key, len(rows.labels)).reshape(-1, BATCH)

        def step(totals: Any, item: Any) -> Any:
            some, key = item
            images = augment.jax_batch(key, augment.jax_rows(rows.images, some))
            return add_batch(totals, (images, rows.labels[some])), None

        return jax.lax.scan(step, start, (order, jax.random.split(key, len(order))))[0]

    start = no_totals(rows.images.shape[1:])
    return functools.partial(run, jax.device_put(rows))


def datarax_scan(rows: Rows) -> Pass:
    pipeline, start = _datarax_pipeline(rows), no_totals(rows.images.shape[1:])

    def step(totals: Any, batch: Any) -> Any:
        return add_batch(totals, (batch["images"], batch["labels"])), None

    return lambda epoch: pipeline.scan(step, length=len(rows.labels) // BATCH, init_carry=start)[0]


def cyreal_scan(rows: Rows) -> Pass:
    from cyreal.loader import DataLoader
    from cyreal.sources import ArraySource
    from cyreal.transforms import BatchTransform

    loader = DataLoader([ArraySource(jax.device_put(tuple(rows)), "shuffle"), BatchTransform(BATCH)])
    start = no_totals(rows.images.shape[1:])

    def step(carry: Any, batch: Any, mask: Any) -> Any:
        key, own = jax.random.split(carry[1])
        return (add_batch(carry[0], (augment.jax_batch(own, batch[0]), batch[1])), key), None

    @jax.jit
    def run(epoch: Any) -> Any:
        order_key, key = jax.random.split(jax.random.key(epoch))
        return loader.scan_epoch(loader.init_state(order_key), (start, key), step)[1][0]

    return run


def ready_scan(rows: Rows) -> Pass:
    ready = jax.device_put([np.stack(column) for column in zip(*numpy_epochs(rows, False)(0), strict=True)])
    start, hashes = no_totals(rows.images.shape[1:]), itertools.count()
    run = jax.jit(lambda start, ready: jax.lax.scan(lambda *both: (add_batch(*both), None), start, ready)[0])
    return lambda epoch: run(start._replace(counts=np.int32([0, 0, next(hashes)])), ready)


def _check(rows: Rows, results: list[Any], filtered: bool = False) -> None:
    images, labels = (column[wanted(rows.labels)] for column in rows) if filtered else rows
    check_totals(results, labels, augment.expected_mean(images), 2.5 / np.sqrt(len(labels)))
    check_reshuffled(results)


_JIT_CONTENDERS = {
    "jaxflow": Contender(jaxflow_reduce, ("jaxflow",)),
    "JAX by hand": Contender(hand_written_scan),
    "datarax": Contender(datarax_scan, ("datarax",)),
    "cyreal": Contender(cyreal_scan, ("cyreal",)),
    "floor": Contender(ready_scan),
}
_LOOP_TARGETS: list[Faster | Bound] = [
    faster(20, "tf.data"),
    faster(4, "tf.data, expert"),
    faster(15, "Grain"),
    faster(6, "PyTorch"),
    faster(1.5, "datarax"),
    faster(1.25, "NumPy by hand"),
]
_JIT_TARGETS: list[Faster | Bound] = [faster(1.3, "datarax"), faster(10, "cyreal"), within(1, "JAX by hand")]


def _work(title: str, prepare: Any, contenders: Any, targets: Any, check: Any = _check) -> Work:
    return Work(title, "images", prepare, load_rows, count_rows, check, contenders, targets)


WORKS = {
    "fashion": _work("Fashion-MNIST, Python loop", save_fashion, _loop_contenders(False), _LOOP_TARGETS),
    "fashion-jit": _work("Fashion-MNIST, inside jit", save_fashion, _JIT_CONTENDERS, _JIT_TARGETS),
    "filter": _work(
        "Fashion-MNIST with a filter, Python loop",
        save_fashion,
        _loop_contenders(True),
        [faster(30, "tf.data")],
        functools.partial(_check, filtered=True),
    ),
    "cifar": _work("CIFAR-sized, Python loop", save_cifar_sized, _loop_contenders(False), _LOOP_TARGETS),
    "cifar-jit": _work("CIFAR-sized, inside jit", save_cifar_sized, _JIT_CONTENDERS, _JIT_TARGETS),
}
