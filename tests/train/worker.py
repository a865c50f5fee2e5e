"""The training scripts that test_processes.py runs, kills and restarts."""

import json
import os
import signal
import sys
import time

import jax
import numpy as np


def long_run(folder, backend="safetensors"):
    """Prints each step as it is taken, and slowly enough to be killed at any point."""
    import jaxflow as jf
    from tests.train import cases

    def step_taken(step):
        print("step", step, flush=True)
        time.sleep(0.002)

    def objective(model, batch, *, key, step, training):
        outputs, model = model.apply(batch[0], key=key, training=training)
        if training:
            jax.debug.callback(step_taken, step + 1)
        return cases.cross_entropy(outputs, batch[1]), model, {"accuracy": (outputs, batch[1])}

    trainer = jf.Trainer(
        cases.optax.adam(0.01), metrics={"accuracy": jf.metrics.Accuracy()}, objective=objective
    )
    return trainer.fit(
        cases.noisy_model(),
        cases.shuffled(1003),
        epochs=8,
        validation_data=cases.blobs(32, 1),
        callbacks=[jf.callbacks.ReduceLROnPlateau(patience=1, factor=0.7)],
        checkpoint=jf.Checkpoint(folder, every_steps=10, backend=backend),
        verbose=0,
    )


def join(port, count, index):
    if int(count) > 1:
        jax.distributed.initialize(
            f"127.0.0.1:{port}",
            int(count),
            int(index),
            cluster_detection_method="deactivate",
            coordinator_bind_address=f"127.0.0.1:{port}",
        )


def shared_run(folder, source, stop_at, port, count, index):
    """One of `count` processes. The last is sent SIGTERM after step `stop_at`."""
    join(port, count, index)
    import jaxflow as jf
    from tests.train import cases

    class Preempt(jf.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            if self.step == int(stop_at) and int(index) == int(count) - 1:
                os.kill(os.getpid(), signal.SIGTERM)

    class Rows:
        def __len__(self):
            return 64

        def __getitem__(self, row):
            print("read", row, flush=True)
            return x[row], y[row]

    x, y = cases.blobs(64)
    if source == "host":
        rows = jf.Dataset.from_source(
            Rows(), element_spec=(jf.Spec((4,), "float32"), jf.Spec((), "int32"))
        ).shuffle()
    else:
        rows = (
            jf.Dataset.from_tensor_slices(x, y)
            .shuffle()
            .random_map(cases.jitter)
            .filter(lambda x, y: x[0] > -0.5)
        )
    return cases.classifier().fit(
        cases.noisy_model(),
        rows.batch(8),
        epochs=2,
        validation_data=cases.blobs(10, 1),
        callbacks=[Preempt()],
        checkpoint=jf.Checkpoint(folder),
        mesh="auto",
        verbose=0,
    )


def split_run(folder, backend, steps, port, count, index):
    """A model that is split among the processes. It prints the most values that a device is given to gather."""
    join(port, count, index)
    import jaxflow as jf
    from jaxflow.train.checkpoint import copies
    from tests.train import cases

    def host_copy(array, copy=copies.host_copy):
        print("copied", array.addressable_data(0).size if isinstance(array, jax.Array) else 0, flush=True)
        return copy(array)

    copies.host_copy = host_copy
    x = np.random.default_rng(0).normal(size=(48, 96)).astype(np.float32)
    data = jf.Dataset.from_tensor_slices(x, x.argmax(-1)).shuffle().batch(12)
    model, checkpoint = (
        jf.fsdp(lambda: jf.models.mlp([96, 90, 96])),
        jf.Checkpoint(folder, 2, backend=backend),
    )
    trainer = cases.classifier(cases.optax.sgd(0.1, momentum=0.9))
    run = trainer.fit(model, data, steps=int(steps), checkpoint=checkpoint, mesh="auto", verbose=0)
    pairs = zip(jax.tree.leaves(checkpoint.load(model)), jax.tree.leaves(run.model), strict=True)
    cases.assert_same_bits(
        *zip(*([each.addressable_data(0) for each in pair] for pair in pairs), strict=True)
    )
    return jf.train.state.Run(run.model.predict(x[:2]), run.history)


if __name__ == "__main__":
    run = {"long": long_run, "shared": shared_run, "split": split_run}[sys.argv[1]](*sys.argv[2:])
    print(
        "result",
        json.dumps([[np.asarray(leaf).tolist() for leaf in jax.tree.leaves(run.state)], run.history]),
    )
