"""Checkpoints from the middle of an epoch, written by earlier releases under the oldest JAX."""

import json
import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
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

# Whether a step's digest is still the same depends on the JAX version, and on later changes to jaxflow.
pytestmark = pytest.mark.filterwarnings("ignore:Resuming from .* not everything could be compared")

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


def copied(version, name, folder):
    path = folder / f"step-{SAVED_AT:09d}-epoch-0000.safetensors"
    shutil.copy(STORED / f"checkpoint-v{version}.{name}.safetensors", path)
    return folder


@pytest.mark.parametrize("name", ["host", "packed", "generator", "flipped", "fit"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_goes_on_as_it_would_have(version, name, tmp_path):
    expected = json.loads((STORED / "checkpoint-v1.outcomes.json").read_text())[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # A run that started again would crash.
        assert_close(outcome(name, copied(version, name, tmp_path), CrashAt(SAVED_AT)), expected)
    assert not any("deterministic" in str(each.message) for each in caught)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_refuses_other_arrays_and_doubts_another_rate(version, tmp_path):
    def fit(trainer, arrays):
        data = Dataset.from_tensor_slices(arrays).shuffle().host_map(lambda x, y: (x / 2, y)).batch(8)
        trainer.fit(noisy_model(), data, seed=5, checkpoint=copied(version, "fit", tmp_path), verbose=0)

    with pytest.raises(jf.StateError, match="holds other values"):
        fit(classifier(), blobs(40, seed=1))
    with pytest.warns(UserWarning, match="The optimizer was traced with .*jaxflow"):
        fit(classifier(optax.adam(0.5)), blobs(40))
