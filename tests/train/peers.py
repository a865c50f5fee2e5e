"""What each of the joined processes of test_processes.py does. One launch makes many checks."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxflow as jf
from jaxflow.core.processes import Processes
from tests.train.cases import blobs, classifier, linear_model
from tests.train.worker import join

X, Y = blobs(24)
SPEC = (jf.Spec((4,), "float32"), jf.Spec((), "int32"))


def report(name, value):
    print("found", json.dumps([name, value]), flush=True)


def is_last():
    return jax.process_index() == jax.process_count() - 1


def refusals(trainer, rows):
    odd, data = int(is_last()), rows.batch(6)

    def fit(model=None, data=data, **options):
        trainer.fit(model or linear_model(), data, mesh="auto", verbose=0, **options)

    cases = {
        "weights": lambda: fit(linear_model(seed=odd)),
        "evaluated weights": lambda: trainer.evaluate(linear_model(seed=odd), data, mesh="auto", verbose=0),
        "shapes": lambda: fit(linear_model(3 + odd)),
        "seed": lambda: fit(seed=odd),
        "epochs": lambda: fit(epochs=1 + odd),
        "shard": lambda: fit(data=rows.shard(3, jax.process_index()).batch(6)),
        "arrays": lambda: fit(data=blobs(24, odd)),
        "shuffle": lambda: fit(data=rows.shuffle(seed=odd).batch(6)),
        "host records": lambda: fit(data=rows.host_map(lambda x, y: (x + odd, y)).batch(6)),
        "validation": lambda: fit(validation_data=blobs(24, odd)),
    }
    for name, case in cases.items():
        try:
            case()
        except jf.ArgumentError as error:
            report(name, str(error))


def agreeing(folder):
    trainer, rows, model = classifier(), jf.Dataset.from_tensor_slices(X, Y), linear_model()
    refusals(trainer, rows)
    data, checkpoint = rows.batch(6), jf.Checkpoint(folder / "run", every_steps=3)
    report("alone", trainer.fit(model, data, epochs=2, verbose=0).model.predict(X).tolist())
    report("replicated", trainer.fit(model, data, epochs=2, mesh="auto", verbose=0).model.predict(X).tolist())

    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Explicit,))
    w = jax.device_put(np.asarray(model.params["w"]), NamedSharding(mesh, PartitionSpec(None, "data")))
    model = model.replace(params=model.params | {"w": w})
    best = jf.callbacks.EarlyStopping("loss", restore_best_weights=True, patience=9)
    options = {"validation_data": data, "callbacks": [best], "checkpoint": checkpoint, "verbose": 0}
    state = trainer.fit(model, data, **options).state
    report("split", trainer.fit(state, data, epochs=2, verbose=0).model.predict(X).tolist())
    with jax.set_mesh(mesh):
        run = trainer.fit(model, data, epochs=2, **options)
        report("resumed", run.model.predict(data).tolist())
        jf.save(run.model, folder / "model.jf", X)
    loaded = checkpoint.load(model)
    report("loaded", loaded.predict(X).tolist())
    leaves = (run.model.params["w"], run.state.opt_state[0].mu["w"], loaded.params["w"])
    report("shards", [leaf.addressable_data(0).shape for leaf in leaves])
    try:
        loaded.predict(X + is_last())
    except jf.DataError as error:
        report("predicted inputs", str(error))
    fine_tuning(folder, trainer, loaded, data)
    failing(folder)


def fine_tuning(folder, trainer, split, data):
    split.save_weights(folder / "weights", max_shard_bytes=16)
    model = jax.tree.map(lambda x: 0 * x, split).load_weights(folder / "weights").train_only("b")
    report("reloaded", model.predict(X).tolist())
    checkpoint = jf.Checkpoint(folder / "tuned")
    run = trainer.fit(model, data, checkpoint=checkpoint, verbose=0)
    report("tuned", run.model.predict(X).tolist())
    other = jax.tree.map(lambda x: 2 * x, model)
    for name, case in {
        "another base": lambda: trainer.fit(other, data, checkpoint=checkpoint, verbose=0),
        "unwritable": lambda: split.save_weights(folder / "model.jf" / "inside"),
    }.items():
        try:
            case()
        except jf.Error as error:
            report(name, str(error))


def torn():
    class Records:
        def __len__(self):
            return len(X)

        def __getitem__(self, row):
            if row == 21:
                raise ValueError("a torn record")
            return X[row], Y[row]

    return jf.Dataset.from_source(Records(), element_spec=SPEC).batch(6)


def failing(folder):
    """The error is caught, as a script with a main function may do."""
    options = {"checkpoint": jf.Checkpoint(folder / "failing"), "verbose": 0}
    try:
        classifier().fit(linear_model(), torn(), epochs=3, steps_per_execution=1, mesh="auto", **options)
    except Exception as error:
        sys.exit(str(error))


def iterating(folder):
    mesh, total = jax.make_mesh((jax.device_count(),), ("data",)), jax.jit(lambda x: x.sum())
    for x, _ in torn().iterate(sharding=NamedSharding(mesh, PartitionSpec("data"))):
        total(x).block_until_ready()


def preempted(folder):
    trainer, data = classifier(), jf.Dataset.from_tensor_slices(X, Y).batch(6).repeat()

    def fit(name, data, steps):
        options = {"checkpoint": jf.Checkpoint(folder / name), "mesh": "auto", "verbose": 0}
        trainer.fit(linear_model(), data, steps_per_epoch=steps, steps_per_execution=2, **options)

    for name, steps in {"short": 4, "long": 40}.items():
        with mock.patch.object(Processes, "highest", autospec=True, side_effect=Processes.highest) as waits:
            fit(name, data, steps)
        report(f"waits in a {name} run", waits.call_count)

    def signal_once(number, batch):
        if number == 50 and is_last():
            os.kill(os.getpid(), signal.SIGTERM)
        return batch

    with contextlib.suppress(SystemExit):
        fit("endless", data.enumerate().host_map(signal_once), 10**9)
    report("stopped at", max(int(path.name.split("-")[1]) for path in folder.glob("endless/step-*")))
    for step in range(1000):
        if multihost_utils.reached_preemption_sync_point(step):
            return report("service was told", True)
        time.sleep(0.05)


if __name__ == "__main__":
    part, folder, *address = sys.argv[1:]
    join(*address)
    {"agreeing": agreeing, "iterating": iterating, "preempted": preempted}[part](Path(folder))
