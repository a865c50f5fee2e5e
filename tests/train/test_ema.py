import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf
from tests.train.cases import (
    CrashAt,
    assert_close,
    assert_same_bits,
    blobs,
    classifier,
    cross_entropy,
    linear,
    linear_model,
    noisy_model,
    plain_loop,
)

STORED = Path(__file__).parents[1] / "stored"
DATA = jf.Dataset.from_tensor_slices(blobs(48)).batch(8)
SGD = optax.sgd(0.3)
TRAINER = classifier(SGD, ema=0.8)


def warming(count):
    return (1 + count) / (3 + count)


def averaged(first, trail, decay=lambda count: 0.8):
    for count, latest in enumerate(trail):
        first = optax.incremental_update(latest, first, 1 - decay(count))
    return first


def running_means(epochs):
    """The state of `noisy_model` after each step."""
    means = [np.zeros(4)]
    for x, _ in [*DATA.as_numpy_iterator()] * epochs:
        means.append(0.9 * means[-1] + 0.1 * x.mean(0))
    return means[1:]


@pytest.mark.parametrize("every", [1, 3])
def test_the_average_and_its_schedule_move_once_an_update(every):
    optimizer, model = optax.MultiSteps(SGD, every) if every > 1 else SGD, linear_model()
    run = classifier(optimizer, ema=warming).fit(model, DATA, verbose=0)
    trail, _ = plain_loop(optimizer, model.params, DATA)
    assert_close(run.model.params, averaged(model.params, trail[every - 1 :: every], warming))


def test_statistics_are_averaged_with_the_weights(tmp_path):
    run = TRAINER.fit(noisy_model(), DATA, validation_data=DATA, checkpoint=tmp_path, verbose=0)
    mean, (x, y) = averaged(np.zeros(4), running_means(1)), blobs(48)
    assert_close((run.model.state, run.state.model.state), (mean, running_means(1)[-1]))
    assert_close(run.history["val_loss"], cross_entropy(linear(run.model.params, x - mean), y).mean())
    assert_same_bits(jf.Checkpoint(tmp_path).load(noisy_model()), run.model)


def test_only_finite_floats_of_the_state_are_averaged(tmp_path):
    def apply(params, state, x, *, key, training):
        changed = {
            "count": state["count"] + 1,
            "narrow": state["narrow"] + 1,
            "key": key,
            "least": jnp.float32(2),
        }
        return linear(params, x), state | changed

    state = {
        "count": 0,
        "narrow": jnp.bfloat16(0),
        "key": jax.random.key(0),
        "least": np.inf,
        "mask": -np.inf,
    }
    model = jf.Model.stateful(apply, linear_model().params, state)
    run = TRAINER.fit(model, DATA, checkpoint=tmp_path, verbose=0)
    assert_close(run.state.ema_state["narrow"], averaged(0, range(1, 7)))
    for found in (run.model.state, jf.Checkpoint(tmp_path).load(TRAINER.init(model).model).state):
        assert (found["count"], found["least"], found["mask"]) == (6, 2, -np.inf)
        assert found["key"] == run.state.model.state["key"] and found["narrow"].dtype == jnp.bfloat16


def test_a_state_whose_average_was_removed_trains_on_without():
    state = TRAINER.init(noisy_model()).replace(ema=None)
    assert_close(classifier(SGD).fit(state, DATA, verbose=0).model.state, running_means(1)[-1])


def stored_run(folder, epochs, *callbacks):
    """The stored checkpoints are those after one epoch, which stays the best."""
    stopping = jf.callbacks.EarlyStopping("loss", min_delta=99, patience=9, restore_best_weights=True)
    return TRAINER.fit(
        noisy_model(), DATA, epochs=epochs, callbacks=[stopping, *callbacks], checkpoint=folder, verbose=0
    )


@pytest.mark.filterwarnings("ignore:Resuming from .* not everything could be compared")
@pytest.mark.parametrize("version", [1, 3])
def test_a_stored_average_opens_and_goes_on(version, tmp_path):
    shutil.copy(
        STORED / f"checkpoint-v{version}.ema.safetensors", tmp_path / "step-000000006-epoch-0001.safetensors"
    )
    means, checkpoint = running_means(2), jf.Checkpoint(tmp_path)
    mean = means[5] if version == 1 else averaged(np.zeros(4), means[:6])
    expected = stored_run(None, 1).model.replace(state={"mean": mean})
    assert_close(checkpoint.load(noisy_model()), expected)
    assert_close(checkpoint.load(TRAINER.init(noisy_model())).eval_model, expected)
    assert_close(
        stored_run(checkpoint, 2, CrashAt(1)).model, expected
    )  # a run that started again would crash
    assert_close(checkpoint.load(noisy_model()).state, averaged(mean, means[6:]))


@pytest.mark.slow
def test_a_changed_schedule_is_refused_on_resuming(tmp_path):
    def fit(ema, epochs):
        return classifier(SGD, ema=ema).fit(
            linear_model(), DATA, epochs=epochs, checkpoint=tmp_path, verbose=0
        )

    fit(warming, 1)
    for other in (0.8, lambda count: (1 + count) / (4 + count)):
        with pytest.raises(jf.StateError, match="optimizer differs"):
            fit(other, 2)
    assert fit(lambda count: warming(count), 2).state.step == 12


@pytest.mark.slow
def test_a_sweep_varies_a_schedule():
    def make(seed, top):
        return classifier(SGD, ema=lambda count: top * warming(count)), noisy_model()

    for run in jf.sweep(make, DATA, seeds=[0], hyperparams={"top": [0.5, 1.0]}, verbose=0):
        top = run.hyperparams["top"]
        assert_close(
            run.model.state, averaged(np.zeros(4), running_means(1), lambda n, top=top: top * warming(n))
        )


@pytest.mark.parametrize(
    ("ema", "message"), [(lambda count: 1.5, "starts at 1.5"), ("0.9", "one number"), ([0.9], "one number")]
)
def test_what_is_no_decay_is_refused(ema, message):
    with pytest.raises(jf.Error, match=message):
        classifier(ema=ema)
