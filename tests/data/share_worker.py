"""One of the processes that test_shares.py starts. It reads each pipeline, and prints what it saw."""

import json
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.data.readers import placing

RECORDS, BATCH = 64, 12
NUMBER = jf.Spec((), "int32")
SEQUENCES = [np.full(1 + 20 * (row == 7) + row % 5, row, np.int32) for row in range(RECORDS)]
read: list[int] = []


def noted(row):
    read.append(int(row))
    return np.int32(row)


class Records:
    def __init__(self, make=lambda row: row):
        self.make = make

    def __len__(self):
        return RECORDS

    def __getitem__(self, row):
        return self.make(noted(row))


class NotedRagged(jf.Ragged):
    def read(self, rows):
        read.extend(rows.tolist())
        return super().read(rows)


def records(part=slice(None)):
    return Dataset.from_source(Records(), element_spec=NUMBER)[part].shuffle()


def tokens():
    whole = jf.Ragged.from_list(SEQUENCES)
    return Dataset.from_tensor_slices(NotedRagged(whole.values, whole.offsets))


def ragged():
    return Dataset.zip(tokens(), Dataset.range(RECORDS)).shuffle()


def sequences():
    return Dataset.from_source(Records(SEQUENCES.__getitem__)).shuffle()


def jitter(key, x):
    return x + 100 * jax.random.randint(key, (), 0, 100)


SHARED = {
    "batch": lambda: records().batch(BATCH, drop_remainder=True),
    "pad_remainder": lambda: records().random_map(jitter).batch(BATCH, pad_remainder=True),
    "short last batch": lambda: records().batch(BATCH).random_map(jitter).map(lambda x: (x, x.sum())),
    "host_map": lambda: Dataset.range(RECORDS).shuffle().host_map(noted).map(jnp.square).batch(BATCH),
    "ragged": lambda: ragged().map(lambda x, y: (y + 1, x)).padded_batch(BATCH),
    "ragged mapped": lambda: ragged().padded_batch(BATCH).map(lambda x, y: x.data * x.mask),
    "width": lambda: sequences().padded_batch(BATCH, padded_shapes=32),
    "zip": lambda: Dataset.zip(records().batch(BATCH), Dataset.range(RECORDS).batch(BATCH)).enumerate(),
    "joined": lambda: records(slice(36)).batch(BATCH).concatenate(records(slice(36, None)).batch(BATCH)),
}
PLANNED = {
    "pack": lambda: tokens().pack(8).shuffle(),
    "pack shuffled": lambda: tokens().shuffle().pack(8),
    "pack whole": lambda: tokens().shuffle().pack(8, split=False, overlong="truncate"),
    "mix": lambda: Dataset.mix([records(slice(20)), records(slice(20, None))], [1, 2]),
}
WHOLE = {
    "from_generator": lambda: Dataset.from_generator(lambda: map(noted, range(RECORDS)), NUMBER).batch(BATCH),
    "filter": lambda: records().filter(lambda x: x % 3 > 0).batch(BATCH),
    "ignore_errors": lambda: records().ignore_errors().batch(BATCH),
    "host_map": lambda: records().batch(BATCH, drop_remainder=True).host_map(np.cumsum),
    "padded_batch": lambda: sequences().padded_batch(BATCH),
    "batch": lambda: records().batch(7),
}


def is_right(found, expected):
    """Whether this process's pieces of each batch are those of the batches that one process reads."""
    leaves = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    return all(
        array.shape == whole.shape and np.array_equal(piece.data, whole[piece.index])
        for array, whole in leaves
        for piece in array.addressable_shards
    )


def watched(dataset, use):
    """`use(dataset)`, with the records that it read, the warnings, and the rows of what it sent to devices."""
    explained, put_batches, held = dataset.explain(), placing.put_batches, set()

    def noted_put(batches, place, size=None):
        held.add(batches.shape[1] if batches.ndim > 1 and batches.dtype != bool else 0)
        return put_batches(batches, place, size)

    read.clear()
    placing.put_batches = noted_put
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = use(dataset)
    placing.put_batches = put_batches
    marked = [line.split("(")[0] for line in explained.splitlines() if "every process" in line]
    warned = [str(each.message) for each in caught]
    return result, {"read": list(read), "held": max(held, default=0), "marked": marked, "warned": warned}


def iterated(dataset, sharding):
    found, facts = watched(dataset, lambda d: list(d.iterate(3, 1, sharding=sharding)))
    facts["warned"] += watched(dataset, lambda d: list(d.iterate(sharding=sharding)))[1]["warned"]
    expected, alone = watched(dataset, lambda d: list(d.as_numpy_iterator(3, 1)))
    return facts | {"right": is_right(found, expected), "read alone": len(alone["read"])}


def fitted(dataset, mesh):
    trainer, model = jf.Trainer(optax.sgd(1e-4), optax.squared_error), jf.Model(jnp.multiply, jnp.float32(0))
    run, facts = watched(dataset, lambda d: trainer.fit(model, d, epochs=2, mesh=mesh, verbose=0))
    return facts | {"weight": float(run.model.params)}


def with_targets(rows):
    return rows.map(lambda x: (x * 1.0, x * 2.0)).batch(BATCH, pad_remainder=True)


def odd_batches(numbers):
    return Dataset.from_tensor_slices(numbers).filter(lambda x: x % 2 > 0).shuffle().batch(BATCH)


def main(port, count, index):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, count, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    rows = NamedSharding(mesh, PartitionSpec("data"))
    report = {"whole": {name: iterated(make(), mesh) for name, make in WHOLE.items()}}
    with jax.set_mesh(mesh):
        report["shared"] = {name: iterated(make(), rows) for name, make in SHARED.items()}
    report["planned"] = {name: iterated(make().batch(BATCH).take(2), mesh) for name, make in PLANNED.items()}
    report["fit"] = fitted(with_targets(records()), mesh)

    numbers = np.arange(60, dtype=np.int32)
    spread = jax.make_array_from_callback(numbers.shape, rows, numbers.__getitem__)
    expected = list(odd_batches(numbers).as_numpy_iterator())
    with jax.set_mesh(mesh):
        each = [list(odd_batches(array).iterate(sharding=rows)) for array in (numbers, spread)]
    report["spread"] = all(is_right(found, expected) for found in each)
    report["refused"] = []
    for needs_all in (
        Dataset.from_tensor_slices(spread).host_map(abs, element_spec=NUMBER),
        records().map(lambda x: x + spread.sum()).host_map(abs, element_spec=NUMBER),
    ):
        try:
            list(needs_all.batch(BATCH).iterate(sharding=rows))
        except jf.UsageError as error:
            report["refused"].append(str(error))
    print("report", json.dumps(report))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
