"""Checkpoints from the middle of an epoch, written by earlier releases under the oldest JAX."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from tests.train.cases import (
    CrashAt,
    assert_close,
    blobs,
    classifier,
    noisy_model,
    nothing_seen,
    record,
    seen,
)

STORED = Path(__file__).parents[1] / "stored"
SAVED_AT = 3


def host():
    return Dataset.from_source([np.int32(3 * n) for n in range(22)]).shuffle().batch(4)


def packed():
    sequences = jf.Ragged.from_list([np.arange(10 * n, 10 * n + n % 7, dtype=np.int32) for n in range(20)])
    return Dataset.from_tensor_slices(sequences).shuffle().pack(4).shuffle(3).batch(2)


def generator():
    return Dataset.from_generator(lambda: iter(range(26))).shuffle(6).batch(4)


def flipped():
    images = Dataset.range(12).shuffle().host_map(lambda n: np.int32([[[2 * n], [2 * n + 1]]]))
    return images.random_map(jf.image.random_flip).batch(2)


def write_down(state, batch, key):
    return record(state, jnp.ravel(batch["tokens"] if isinstance(batch, dict) else batch), key)


def outcome(name, folder, *callbacks):
    """Every number that two epochs see or, for "fit", the weights and history that they end with."""
    options = {"epochs": 2, "seed": 5, "verbose": 0, "callbacks": callbacks}
    options["checkpoint"] = folder and jf.Checkpoint(folder, every_steps=SAVED_AT)
    if name == "fit":
        data = Dataset.from_tensor_slices(blobs(40)).shuffle().host_map(lambda x, y: (x / 2, y)).batch(8)
        run = classifier().fit(noisy_model(), data, **options)
        return jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), [run.model.params, run.history])
    data = {"host": host, "packed": packed, "generator": generator, "flipped": flipped}[name]()
    return seen(jf.loop(write_down, nothing_seen(), data, **options))


@pytest.mark.parametrize("name", ["host", "packed", "generator", "flipped", "fit"])
def test_a_released_checkpoint_goes_on_as_it_would_have(name, tmp_path):
    path = tmp_path / f"step-{SAVED_AT:09d}-epoch-0000.safetensors"
    shutil.copy(STORED / f"checkpoint-v1.{name}.safetensors", path)
    expected = json.loads((STORED / "checkpoint-v1.outcomes.json").read_text())[name]
    # A run that started again would crash.
    assert_close(outcome(name, tmp_path, CrashAt(SAVED_AT)), expected)
