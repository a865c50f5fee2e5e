import jax
import numpy as np
import optax
import pytest

import jaxflow as jf
from tests.train.cases import (
    assert_close,
    assert_same_bits,
    blobs,
    classifier,
    cross_entropy,
    jitter,
    shuffled,
)

DATA = shuffled(20)


def make(seed, rate=0.1, keep=0.8):
    def apply(params, state, x, *, key, training):
        return (x * jax.random.bernoulli(key, keep, x.shape) if training else x) @ params, state

    return classifier(optax.sgd(rate)), jf.Model.stateful(
        apply, jax.random.normal(jax.random.key(seed), (4, 3)), ()
    )


def assert_matches_fit(run, data=DATA, **options):
    trainer, model = make(run.seed, **run.hyperparams)
    alone = trainer.fit(model, data, seed=run.seed, verbose=0, **options)
    assert_close((run.state, run.history), (alone.state, alone.history))
    assert_close(run.model(blobs()[0]), alone.model(blobs()[0]))


def test_each_run_matches_its_fit_and_a_nan_stays_in_its_run():
    options = {"epochs": 2, "validation_data": blobs(9, 1), "class_weight": {0: 2.0}}
    grid = {"rate": [0.1, np.nan], "keep": [0.5, 0.9]}
    runs = jf.sweep(make, DATA, seeds=[3, 5], hyperparams=grid, verbose=0, **options)
    assert [(run.seed, run.hyperparams["keep"]) for run in runs] == [
        (s, k) for s in (3, 5) for k in (0.5, 0.9) * 2
    ]
    assert [np.isnan(run.history["val_loss"][-1]) for run in runs] == [False, False, True, True] * 2
    assert_matches_fit(runs[1], **options)
    assert_matches_fit(runs[4], **options)


def test_the_peak_of_a_schedule_is_swept_in_the_form_that_the_error_names():
    def direct(seed, rate):
        return make(seed, optax.warmup_cosine_decay_schedule(0, rate, 2, 6))

    def scaled(seed, rate):
        schedule = optax.warmup_cosine_decay_schedule(0, 1.0, 2, 6)
        return make(seed, lambda n: rate * schedule(n))

    options = {"seeds": [0], "hyperparams": {"rate": [0.1, 0.4]}, "epochs": 2, "verbose": 0}
    with pytest.raises(
        jf.TraceError, match=r"(?s)warmup_cosine_decay_schedule.*lambda n: rate \* schedule\(n\)"
    ):
        jf.sweep(direct, DATA, **options)
    trainer, model = direct(0, 0.4)
    alone = trainer.fit(model, DATA, epochs=2, verbose=0)
    assert_close(jf.sweep(scaled, DATA, **options)[1].model.params, alone.model.params)


def test_groups_and_carrying_on(capsys):
    data = shuffled(24)
    runs = jf.sweep(make, data, seeds=range(4), max_parallel=2, steps_per_epoch=2)
    assert capsys.readouterr().out.count(" to ") == 4
    trainer, model = make(3)
    rest = trainer.fit(
        runs[3].state.replace(model=model.replace(params=runs[3].model.params)),
        data,
        epochs=2,
        steps_per_epoch=2,
    )
    assert_close(rest.state, trainer.fit(model, data, seed=3, epochs=2, steps_per_epoch=2).state)


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        jf.Dataset.from_tensor_slices(blobs()).random_map(jitter).filter(lambda x, y: x[0] > 0.3).batch(4),
        jf.Dataset.from_tensor_slices(blobs(20)).shuffle().host_map(lambda x, y: (-x, y)).batch(8),
    ],
    ids=["random filter", "host"],
)
def test_other_pipelines(data):
    for run in jf.sweep(make, data, seeds=range(3), epochs=2, verbose=0):
        assert_matches_fit(run, data, epochs=2)


def test_callbacks_and_checkpoints_are_each_runs_own(tmp_path):
    def callbacks(seed, rate):
        return [jf.callbacks.CSVLogger(tmp_path / f"{seed}.csv")]

    options = {"seeds": [0, 1], "hyperparams": {"rate": [0.1]}, "verbose": 0}
    runs = jf.sweep(make, blobs(8), callbacks=callbacks, checkpoint=jf.Checkpoint(tmp_path), **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "0.csv",
        "1.csv",
        "seed=0,rate=0.1",
        "seed=1,rate=0.1",
    ]
    assert_same_bits(jf.Checkpoint(tmp_path / "seed=1,rate=0.1").load(make(0)[1]), runs[1].model)
    with pytest.raises(jf.ArgumentError, match="overwrite"):
        jf.sweep(make, DATA, callbacks=callbacks(0, 0), **options)


def test_no_program_grows_with_the_runs(caplog):
    def most_arrays(seeds):
        caplog.clear()
        with jax.log_compiles():
            jf.sweep(make, blobs(8), seeds=range(seeds), verbose=0)
        return max(line.count("ShapedArray") for line in caplog.messages if line.startswith("Compiling"))

    assert 0 < most_arrays(13) == most_arrays(2)


def sized(seed, width):
    return jf.Trainer(optax.sgd(0.1), cross_entropy), jf.models.mlp([4, width, 3], seed=seed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.sweep(sized, DATA, seeds=[0], hyperparams={"width": [3]}), "traced"),
        (lambda: jf.sweep(sized, DATA, seeds=[0], hyperparams={"width": [3, 4]}), "differ in shape"),
        (lambda: jf.sweep(make, DATA, seeds=4), "list of numbers"),
        (lambda: jf.sweep(make, DATA, seeds=[0], hyperparams={"rate": ["low"]}), "list of numbers"),
        (lambda: jf.sweep(make, DATA, seeds=[0], seed=1), "seeds="),
        (lambda: jf.sweep(lambda seed: None, DATA, seeds=[0]), r"\(trainer, model\)"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jf.Error, match=message):
        call()
