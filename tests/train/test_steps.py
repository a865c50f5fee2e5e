"""Runs that are measured in steps, and named validation sets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from tests.train.cases import (
    Crash,
    CrashAt,
    assert_same_bits,
    blobs,
    classifier,
    linear_model,
    nothing_seen,
    numpy_losses,
    record,
    seen,
    shuffled,
)

TRAINER, DATA = classifier(), shuffled(48)  # six steps to a pass
NUMBERS = {
    "known": jf.Dataset.range(5).shuffle().batch(1),
    "generator": jf.Dataset.from_generator(lambda: (np.array([n], np.int32) for n in range(5))),
}


def fit(start=None, **options):
    return TRAINER.fit(start or linear_model(), DATA, verbose=0, **options)


def passes(data, count):
    return [int(n) for number in range(count) for batch in data.iterate(0, number) for n in batch]


class Epochs(jf.callbacks.Callback):
    def on_train_begin(self, logs):
        self.began, self.ended = [], []

    def on_epoch_begin(self, epoch, logs):
        self.began.append(epoch)

    def on_epoch_end(self, epoch, logs):
        self.ended.append(self.step)


@pytest.mark.parametrize("name", ["known", pytest.param("generator", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("options", "ends"),
    [
        ({"steps": 12}, [5, 10, 12]),
        ({"steps": 14, "validate_every": 4}, [4, 8, 12, 14]),
        ({"epochs": 3, "validate_every": 7}, [7, 14, 15]),
        ({"epochs": 2, "validate_every": 5}, [5, 10]),
    ],
)
def test_the_pass_seeds_the_data_wherever_epochs_end(name, options, ends):
    epochs, data = Epochs(), NUMBERS[name]
    run = jf.loop(record, nothing_seen(), data, callbacks=[epochs], verbose=0, **options)
    assert seen(run) == passes(data, 3)[: ends[-1]]
    assert (epochs.began, epochs.ended) == (list(range(len(ends))), ends)


CHANGES = [
    {"epochs": 1},
    {"steps": 8},
    {"steps": 12, "validate_every": 5},
    {"steps": 15, "validate_every": 2},
    {"epochs": 3},
    {"steps": 24, "validate_every": 100},
]


def test_the_length_and_the_epochs_may_change_at_each_resume(tmp_path):
    state = None
    for options in CHANGES:
        resumed, state = fit(checkpoint=tmp_path, **options), fit(state, **options).state
    whole = fit(epochs=4).model
    assert_same_bits(resumed.model, whole)
    assert_same_bits(state.model, whole)
    assert fit(checkpoint=tmp_path, **CHANGES[-1]).history == resumed.history


@pytest.mark.slow
def test_a_run_that_keeps_crashing_ends_the_same(tmp_path):
    options = {"steps": 15, "validate_every": 4, "validation_data": blobs(8, 1)}
    checkpoint = jf.Checkpoint(tmp_path, every_steps=3)
    for step in (4, 5, 7, 13, 15):
        with pytest.raises(Crash):
            fit(checkpoint=checkpoint, callbacks=[CrashAt(step)], **options)
    resumed, whole = fit(checkpoint=checkpoint, **options), fit(**options)
    assert_same_bits(resumed.state, whole.state)
    assert resumed.history == whole.history


@pytest.mark.slow
def test_the_keys_of_a_loop_do_not_depend_on_its_epochs(tmp_path):
    def step(seen, batch, key):
        return record(seen, jax.random.key_data(key)[:1] >> 1, key)

    def keys(**options):
        return seen(jf.loop(step, nothing_seen(), NUMBERS["known"], verbose=0, **options))

    keys(steps=7, validate_every=3, checkpoint=tmp_path)
    assert keys(steps=15, validate_every=4, checkpoint=tmp_path) == keys(epochs=3)


@pytest.mark.slow
def test_endless_data_needs_only_steps_and_a_spent_generator_warns():
    assert seen(
        jf.loop(record, nothing_seen(), jf.Dataset.range(2).repeat().batch(1), steps=3, verbose=0)
    ) == [0, 1, 0]
    once = iter([np.ones(1, np.int32)] * 3)
    spent = jf.Dataset.from_generator(lambda: once, jf.Spec((1,), np.int32))
    with pytest.warns(UserWarning, match="ran out"):
        assert len(seen(jf.loop(record, nothing_seen(), spent, steps=9, validate_every=2, verbose=0))) == 3


def test_each_named_set_has_its_own_figures():
    arrays = {"web": blobs(16, 1), "code": blobs(8, 2)}
    sets = {name: jf.Dataset.from_tensor_slices(each).batch(8) for name, each in arrays.items()}
    run = fit(steps=4, validation_data=sets, callbacks=[jf.callbacks.EarlyStopping("val_code_loss")])
    assert list(run.history)[2:] == ["val_web_loss", "val_web_accuracy", "val_code_loss", "val_code_accuracy"]
    for name, each in arrays.items():
        assert run.history[f"val_{name}_loss"] == [
            pytest.approx(numpy_losses(run.model.params, *each).mean(), 1e-5)
        ]
    with pytest.raises(jf.ArgumentError, match=r"monitors 'val_loss'.*val_web_loss"):
        fit(validation_data=sets, callbacks=[jf.callbacks.EarlyStopping()])


def test_a_loop_names_its_sets_by_nesting():
    run = jf.loop(
        lambda n, batch, key: (n + 1, {}),
        0,
        NUMBERS["known"],
        steps=3,
        validate_every=2,
        verbose=0,
        validate=lambda n: {"n": n, "web": {"twice": 2 * jnp.float32(n)}},
    )
    assert run.history == {"val_n": [2, 3], "val_web_twice": [4, 6]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 3, "epochs": 1}, "either epochs or steps"),
        ({"steps": 3, "steps_per_epoch": 2}, "validate_every=2"),
        ({"steps": 2**31}, "at most"),
        ({"validate_every": 0}, "validate_every"),
        ({"validation_data": {"a": DATA.take(0)}, "allow_overlap": True}, r"validation_data\['a'\].*empty"),
        ({"validation_data": {"a": DATA, "b": blobs()}}, r"\['b'\] must be a Dataset"),
        ({"validation_data": {1: DATA}}, "needs a name"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(jf.Error, match=message):
        fit(**options)
