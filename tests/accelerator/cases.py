"""A run with the operations that a GPU may reorder or autotune. As a script, it is killed in that run."""

import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from tests.train.cases import classifier, plan_for_a_gpu

STEPS, BATCH, WIDTH = 37, 16, 16
DEVICE_IS_TAKEN = 75


def take_accelerator_paths(monkeypatch):
    """Have a CPU plan its runs as a GPU does, and take the other branch where a program has one for CPUs."""
    plan_for_a_gpu(monkeypatch)
    monkeypatch.setattr("jaxflow.core.fusion._apart", lambda compute: compute())
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *given, cpu, default: default(*given))


def pictures(count):
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (count, 8, 8, 3), np.uint8), rng.integers(0, 3, count, np.int32)


def augment(key, image, label):
    image = jf.image.random_flip(key, jf.image.random_crop(key, image, 8, padding=2))
    return jf.image.cutout(key, image, 3), label


def augmented():
    return jf.Dataset.from_tensor_slices(pictures(STEPS * BATCH)).shuffle().random_map(augment).batch(BATCH)


def network(params, state, images, *, key, training):
    """A convolution, an embedding (whose gradient is a scatter with repeats), batch norm and dropout."""
    layout = "NHWC", "HWIO", "NHWC"
    x = jax.lax.conv_general_dilated(images / 255, params["kernel"], (1, 1), "SAME", dimension_numbers=layout)
    x += params["table"][images[..., 0] % 5]
    mean = x.mean((0, 1, 2), keepdims=True) if training else state
    x = jax.nn.relu(x - mean).mean((1, 2))
    if training:
        x, state = x * jax.random.bernoulli(key, 0.8, x.shape), 0.9 * state + 0.1 * mean
    return x @ params["head"], state


def network_model():
    rng, shapes = (
        np.random.default_rng(1),
        {"kernel": (3, 3, 3, WIDTH), "table": (5, WIDTH), "head": (WIDTH, 3)},
    )
    params = {name: jnp.asarray(rng.standard_normal(shape, np.float32) / 3) for name, shape in shapes.items()}
    return jf.Model.stateful(network, params, jnp.zeros((1, 1, 1, WIDTH)))


def trained(trainer, **options):
    run = trainer.fit(network_model(), augmented(), epochs=2, verbose=0, **options)
    return run.state, run.history


class Kill(jf.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    platform, folder = sys.argv[1:]
    try:
        jax.devices(platform)
    except RuntimeError:
        sys.exit(DEVICE_IS_TAKEN)
    if platform == "cpu":
        take_accelerator_paths(pytest.MonkeyPatch())
    trained(classifier(), checkpoint=jf.Checkpoint(folder, every_steps=10), callbacks=[Kill()])
