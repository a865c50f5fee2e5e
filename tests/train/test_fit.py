import itertools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf
from jaxflow.data.readers.feed import Feed
from jaxflow.train.run.program import Mode, Tally
from jaxflow.train.trainer import steps_of
from tests.train.cases import (
    assert_close,
    assert_same_bits,
    blobs,
    classifier,
    cross_entropy,
    linear,
    linear_model,
    noisy_model,
    numpy_losses,
    plain_loop,
    shuffled,
)

TRAINER, DATA = classifier(), shuffled()


def epochs_of(data, count, seed=0):
    return [batch for epoch in range(count) for batch in data.iterate(seed=seed, epoch=epoch)]


def test_fit_is_the_plain_loop_and_leaves_the_model_usable():
    model, batches = linear_model(), epochs_of(DATA, 2, seed=7)
    run = TRAINER.fit(model, DATA, epochs=2, seed=7, verbose=0)
    trail, losses = plain_loop(optax.adam(0.05), model.params, batches)
    assert_close(run.model.params, trail[-1])
    sizes = [8] * 6 + [2]
    assert_close(
        run.history["loss"], [np.average(losses[:7], weights=sizes), np.average(losses[7:], weights=sizes)]
    )
    assert (int(run.state.step), int(run.state.epoch), list(run.history)) == (14, 2, ["loss", "accuracy"])
    assert_same_bits(model, linear_model())


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(optax.cosine_decay_schedule(0.1, 9))),
        optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 3),
        optax.inject_hyperparams(optax.sgd)(learning_rate=0.1),
        optax.apply_if_finite(optax.noisy_sgd(0.1, key=0), 3),
    ],
)
def test_optimizers(optimizer):
    data = shuffled(48)
    run = jf.Trainer(optimizer, cross_entropy).fit(linear_model(), data, verbose=0)
    assert_close(run.model.params, plain_loop(optimizer, linear_model().params, data.iterate())[0][-1])


@pytest.mark.slow
def test_an_optimizer_with_a_line_search():
    x = blobs()[0]
    trainer = jf.Trainer(optax.lbfgs(), optax.squared_error)
    run = trainer.fit(linear_model(1), (x, x[:, :1] + 2), batch_size=50, epochs=15, verbose=0)
    assert_close(run.model.params, {"b": [2], "w": np.eye(4, 1)}, 1e-3)


def test_any_cut_into_chunks_gives_the_same_bits():
    runs = [
        TRAINER.fit(noisy_model(), DATA, epochs=2, steps_per_execution=n, verbose=0) for n in (None, 1, 3)
    ]
    for run in runs[1:]:
        assert_same_bits((run.state, run.history), (runs[0].state, runs[0].history))


def test_step_makes_the_updates_of_fit_eagerly_and_under_jit_and_vmap():
    run = TRAINER.fit(noisy_model(), DATA, seed=3, verbose=0)
    state, step = TRAINER.init(noisy_model(), 3), jax.jit(TRAINER.step)
    for number, batch in enumerate(DATA.iterate(seed=3)):
        state, logs = (step if number else TRAINER.step)(state, batch)
    assert_close(state.model, run.model)
    assert set(logs) == {"loss", "accuracy"}

    losses = jax.vmap(lambda seed: TRAINER.step(TRAINER.init(noisy_model(), seed), blobs(8))[1]["loss"])
    alone = [step(TRAINER.init(noisy_model(), seed), blobs(8))[1]["loss"] for seed in range(2)]
    assert_close(list(jax.jit(losses)(jnp.arange(2))), alone)
    assert alone[0] != alone[1]


def test_gradients():
    model, (x, y) = linear_model(), blobs(8)
    expected = jax.grad(lambda params: cross_entropy(linear(params, x), y).mean())(model.params)
    assert_close(TRAINER.gradients(model, (x, y)), expected)
    assert_close(jax.jit(TRAINER.gradients)(TRAINER.init(model), (x, y)), expected)


def test_evaluate_and_test_step_are_sums_over_examples():
    model, (x, y) = linear_model(), blobs()
    accuracy = (np.asarray(model(x)).argmax(-1) == y).mean()
    expected = {"loss": pytest.approx(numpy_losses(model.params, x, y).mean()), "accuracy": accuracy}
    rows = jf.Dataset.from_tensor_slices(x, y)
    assert TRAINER.evaluate(model, (x, y), verbose=0) == expected
    assert TRAINER.evaluate(model, rows.batch(16, pad_remainder=True), verbose=0) == expected
    assert TRAINER.evaluate(model, rows.batch(25).repeat(), steps=2, verbose=0) == expected
    totals = jax.jit(TRAINER.test_step)(model, (x[3:], y[3:]), TRAINER.test_step(model, (x[:3], y[:3])))
    assert TRAINER.result(totals) == expected
    assert jax.jit(TRAINER.result)(totals)["accuracy"] == pytest.approx(accuracy)


def test_no_mean_of_batch_means():
    model, values = jf.Model(lambda _, x: x, ()), np.array([0, 0, 0, 0, 10.0])
    for loss in (lambda out, y: out, lambda out, y: out.mean()):
        trainer = jf.Trainer(optax.sgd(0.1), loss)
        assert trainer.evaluate(model, (values, values), batch_size=4, verbose=0) == {"loss": 2.0}


def test_a_long_sum_of_losses_stays_exact():
    ones = jf.Dataset.from_tensors((np.full(4097, 0.1, np.float32), np.zeros(4097, np.float32))).repeat(6000)
    trainer = jf.Trainer(optax.sgd(0.1), lambda out, y: jnp.round(out) + 1)
    assert trainer.evaluate(jf.Model(lambda _, x: x, ()), ones, verbose=0) == {"loss": 1.0}


def test_arrays_are_shuffled_and_batched_and_validation_is_evaluate():
    arrays, held_out = blobs(), blobs(20, seed=1)
    rows = jf.Dataset.from_tensor_slices(arrays)
    run = TRAINER.fit(linear_model(), arrays, validation_data=held_out, verbose=0)
    assert_close(run.model, TRAINER.fit(linear_model(), rows.shuffle().batch(32), verbose=0).model)
    scores = TRAINER.evaluate(run.model, held_out, verbose=0)
    assert [run.history["val_loss"], run.history["val_accuracy"]] == [[value] for value in scores.values()]
    others = jf.Dataset.from_tensor_slices(held_out)
    for validation in (others, others.batch(32)):
        again = TRAINER.fit(linear_model(), rows, batch_size=32, validation_data=validation, verbose=0)
        assert_close(again.history, run.history)


@pytest.mark.parametrize("steps_per_epoch", [None, 3])
def test_carrying_on_from_a_state(steps_per_epoch):
    options = {"steps_per_epoch": steps_per_epoch, "verbose": 0}
    whole = TRAINER.fit(noisy_model(), DATA, epochs=4, seed=5, **options)
    first = TRAINER.fit(noisy_model(), DATA, epochs=2, seed=jax.random.key(5), **options)
    for _ in range(2):
        rest = TRAINER.fit(first.state, DATA, epochs=4, **options)
        assert_same_bits(rest.state, whole.state)
        assert first.history["loss"] + rest.history["loss"] == whole.history["loss"]


def test_initial_epoch_chooses_the_pass():
    run = TRAINER.fit(linear_model(), DATA, initial_epoch=3, epochs=4, verbose=0)
    trail, _ = plain_loop(optax.adam(0.05), linear_model().params, DATA.iterate(epoch=3))
    assert_close(run.model.params, trail[-1])


def test_the_endless_idiom_trains_as_written():
    data = jf.Dataset.from_tensor_slices(blobs()).repeat().shuffle(5000).batch(256).prefetch(1).take(300)
    run = TRAINER.fit(linear_model(), data, verbose=0)
    assert int(run.state.step) == 300
    assert_close(run.model.params, plain_loop(optax.adam(0.05), linear_model().params, data)[0][-1], 1e-3)


def test_a_generator_loses_no_batch_and_a_spent_one_stops_training():
    batches = [blobs(8, seed) for seed in range(3)]
    once = iter(batches)
    with pytest.warns(UserWarning, match="ran out at step 0 of epoch 2"):
        run = TRAINER.fit(linear_model(), jf.Dataset.from_generator(lambda: once), epochs=3, verbose=0)
    assert len(run.history["loss"]) == 1
    assert_close(run.model.params, plain_loop(optax.adam(0.05), linear_model().params, batches)[0][-1])


def test_ema_is_what_validation_and_the_run_use():
    trainer, held_out = classifier(optax.sgd(0.1), ema=0.8), blobs(20, seed=1)
    run = trainer.fit(linear_model(), DATA, validation_data=held_out, verbose=0)
    average, (trail, _) = (
        linear_model().params,
        plain_loop(optax.sgd(0.1), linear_model().params, DATA.iterate()),
    )
    for params in trail:
        average = jax.tree.map(lambda mean, new: 0.8 * mean + 0.2 * new, average, params)
    assert_close(run.state.model.params, trail[-1])
    assert_close(run.model.params, average)
    assert run.history["val_loss"] == [pytest.approx(numpy_losses(average, *held_out).mean())]


def test_an_objective_with_logs_metrics_and_the_step():
    def objective(model, batch, *, key, step, training):
        outputs, model = model.apply(batch["x"], key=key, training=training)
        logs = {"step": step, "training": float(training), "accuracy": (outputs, batch["y"])}
        return cross_entropy(outputs, batch["y"]), model, logs

    x, y = blobs()
    trainer = jf.Trainer(optax.adam(0.05), metrics={"accuracy": jf.metrics.Accuracy()}, objective=objective)
    run = trainer.fit(noisy_model(), {"x": x, "y": y}, validation_data={"x": x, "y": y}, verbose=0)
    twin = TRAINER.fit(noisy_model(), (x, y), validation_data=(x, y), verbose=0)
    assert_close(run.model, twin.model)
    assert_close({name: run.history[name] for name in twin.history}, twin.history)
    logged = [run.history[name][0] for name in ("step", "val_step", "training", "val_training")]
    assert logged == [pytest.approx(18 / 50), 2, 1, 0]


def test_frozen_parameters():
    optimizer = optax.selective_transform(optax.adamw(0.1), freeze_mask={"w": True, "b": False})
    run = jf.Trainer(optimizer, cross_entropy).fit(linear_model(), blobs(32), epochs=3, verbose=0)
    assert_same_bits(run.model.params["w"], linear_model().params["w"])
    assert np.abs(run.model.params["b"]).min() > 0


def test_mixed_precision_keeps_float32_weights():
    def half(params, x):
        return linear(*optax.tree.cast((params, x), jnp.bfloat16)).astype(jnp.float32)

    run = TRAINER.fit(jf.Model(half, linear_model().params), DATA, epochs=2, verbose=0)
    full = TRAINER.fit(linear_model(), DATA, epochs=2, verbose=0)
    assert {leaf.dtype for leaf in jax.tree.leaves(run.model)} == {np.dtype(np.float32)}
    assert_close(run.model.params, full.model.params, 0.03)
    assert run.history["loss"] != full.history["loss"]


def test_a_convolution_on_cpu_runs_without_a_loop_and_gives_the_plain_updates():
    def convolve(params, x):
        return jax.lax.conv(x[:, None], params, (1,), "VALID")[..., 0]

    params, trainer = jnp.ones((3, 1, 4)) * jnp.arange(3.0).reshape(3, 1, 1), classifier(optax.sgd(0.1))
    run = trainer.fit(jf.Model(convolve, params), DATA, steps_per_execution=4, verbose=0)
    trail, _ = plain_loop(
        optax.sgd(0.1), params, DATA.iterate(), lambda p, x, y: cross_entropy(convolve(p, x), y).mean()
    )
    assert_close(run.model.params, trail[-1])
    for model, platform, looped in [
        (run.model, "cpu", False),
        (run.model, "gpu", True),
        (linear_model(), "cpu", True),
    ]:
        plan = steps_of(trainer).training.plan(trainer.init(model), blobs(8), None, platform)
        assert plan.looped == looped


@pytest.mark.parametrize("data", [DATA, blobs()], ids=["dataset", "arrays"])
def test_a_second_fit_compiles_nothing(data, caplog):
    def compilations(trainer, model, **options):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            run = trainer.fit(model, data, validation_data=blobs(20), verbose=0, **options)
        return run, [record.message for record in caplog.records if record.message.startswith("Compiling")]

    trainer = classifier()
    run, first = compilations(trainer, linear_model())
    assert first
    assert compilations(trainer, linear_model(seed=1), epochs=2, seed=9)[1] == []
    assert compilations(trainer, run.state, epochs=3)[1] == []


@pytest.mark.parametrize("mesh", [None, "auto"])
def test_fit_makes_no_implicit_transfer(mesh, tmp_path):
    model, arrays = linear_model(), blobs(64)
    callbacks = [
        jf.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        jf.callbacks.TerminateOnNaN(),
    ]
    with jax.transfer_guard("disallow"):
        run = classifier().fit(
            model, arrays, epochs=2, validation_data=arrays, callbacks=callbacks, mesh=mesh
        )
        scores = classifier().evaluate(run.model, arrays, mesh=mesh)
    assert scores["loss"] == min(run.history["val_loss"])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_pipeline_and_step_lower_for_accelerators(platform):
    state, program = TRAINER.init(noisy_model()), steps_of(TRAINER).training
    with Feed(DATA, seed=0, epoch=0, steps=4) as feed:
        batches = feed.next(4).batches
    totals = program.plan(state, program.batch_shapes(batches), None, platform).totals
    leaves, structure = jax.tree.flatten(
        (state, Tally(totals, None), None, batches, np.array([0, 4], np.int32))
    )

    def chunk(*leaves):
        return jax.tree.leaves(program.run(Mode(True, 4, False, True, None), *structure.unflatten(leaves)))

    text = jax.export.export(jax.jit(chunk), platforms=[platform])(*leaves).mlir_module()
    assert "stablehlo.while" in text
    assert "callback" not in text


def test_float8_parameters_are_trained():
    model = jf.Model(lambda w, x: x * w.astype(jnp.float32), jnp.ones((), jnp.float8_e4m3fn))
    x = np.ones(8, np.float32)
    run = jf.Trainer(optax.sgd(0.25), optax.squared_error).fit(model, (x, 2 * x), verbose=0)
    assert run.model.params.dtype == jnp.float8_e4m3fn and float(run.model.params) == 1.5


def test_the_first_epoch_decodes_a_filtered_record_once():
    (x, y), decoded = blobs(400), []

    def decode(row):
        decoded.append(row)
        return x[row], y[row]

    data = jf.Dataset.range(400).host_map(decode).filter(lambda x, y: y > 0).batch(8)
    run = TRAINER.fit(linear_model(), data, verbose=0)
    assert int(run.state.step) == -(-(y > 0).sum() // 8)
    assert 400 <= len(decoded) < 440


def test_a_leak_is_refused():
    rows = jf.Dataset.from_tensor_slices(blobs()).shuffle()
    with pytest.raises(jf.Error, match="split"):
        TRAINER.fit(linear_model(), rows.skip(10).batch(8), validation_data=rows.take(10).batch(8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TRAINER.fit(linear_model(), DATA.repeat()), "endless.*steps_per_epoch"),
        (lambda: TRAINER.fit(linear_model(), DATA, validation_data=shuffled(9).repeat()), "validation_steps"),
        (lambda: TRAINER.fit(linear_model(), DATA.repeat().filter(lambda x, y: y[0] > 0)), "endless"),
        (lambda: TRAINER.evaluate(linear_model(), DATA.repeat()), "endless.*steps"),
        (lambda: TRAINER.evaluate(linear_model(), DATA.take(0)), "empty"),
        (lambda: TRAINER.fit(linear_model(), jf.Dataset.from_tensor_slices(blobs())), "batch_size"),
        (lambda: TRAINER.fit(linear_model(), blobs()[0]), r"\(x, y\).*objective"),
        (lambda: TRAINER.fit(linear_model(), itertools.repeat(blobs())), "from_generator"),
        (lambda: TRAINER.fit(linear_model().params, DATA), "jf.Model"),
        (lambda: TRAINER.fit(linear_model(), DATA, epochs=-1), "epochs"),
        (lambda: TRAINER.fit(linear_model(), DATA, verbose="yes"), "verbose"),
        (lambda: TRAINER.fit(linear_model(), DATA, mesh=4), "mesh"),
        (lambda: TRAINER.fit(linear_model(), DATA, callbacks=[print]), "Callback"),
        (lambda: classifier(optax.sgd(0.1)).fit(TRAINER.init(linear_model()), DATA), "another optimiser"),
        (lambda: jax.jit(lambda model: TRAINER.fit(model, DATA))(linear_model()), "sweep"),
        (lambda: TRAINER.step(linear_model(), blobs()), "trainer.init"),
        (lambda: jf.Trainer("adam", cross_entropy), "optax"),
        (lambda: jf.Trainer(optax.sgd(0.1), "mse"), "function"),
        (lambda: jf.Trainer(optax.sgd(0.1)), "either"),
        (lambda: jf.Trainer(optax.sgd(0.1), cross_entropy, ["accuracy"]), "dict"),
        (lambda: jf.Trainer(optax.sgd(0.1), cross_entropy, {"a": jf.metrics.Accuracy}), "Accuracy()"),
        (lambda: classifier(ema=1.5), "decay"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jf.Error, match=message):
        call()
