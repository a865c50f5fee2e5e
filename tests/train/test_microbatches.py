import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import jaxflow as jf
from jaxflow import Dataset
from tests.train.cases import (
    Crash,
    CrashAt,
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
)
from tests.train.hlo import Program

MODEL, SGD = linear_model(), optax.sgd(0.5)
X, Y = blobs(13)
WEIGHT = np.float32([1, 0, 0, 2, 0, 0, 0.5, 0, 3, 1, 0, 0, 1])  # the second of three parts has none


def weighted_mean(values, weight):
    return (values * weight).sum() / weight.sum()


def test_the_update_is_the_whole_batchs_and_not_the_mean_of_the_parts():
    x, weight = np.float32([[4, 4, 4, 4], [2, 2, 2, 2]]), np.float32([[1, 0, 0, 0], [1, 1, 1, 1]])
    trainer = jf.Trainer(SGD, lambda outputs, _: outputs, microbatches=2)
    assert trainer.gradients(jf.Model(jnp.multiply, 1.0), (x, x, weight)) == pytest.approx(2.4)


class Worst:
    """A metric with no merge."""

    def init(self):
        return 0

    def update(self, state, outputs, targets, weight):
        return jnp.maximum(state, (cross_entropy(outputs, targets) * (weight > 0)).max())

    def result(self, state):
        return state


def test_fit_is_the_plain_loop_with_uneven_parts_and_a_short_batch():
    metrics = {"accuracy": jf.metrics.Accuracy(), "perplexity": jf.metrics.Perplexity(), "worst": Worst()}
    data = Dataset.from_tensor_slices(X, Y, WEIGHT).batch(11)  # parts of 4, 4 and 3, and then of 1 and 1
    run = jf.Trainer(SGD, cross_entropy, metrics, microbatches=3).fit(
        MODEL, data, validation_data=data, log_every=1, verbose=0
    )
    trail, losses = plain_loop(
        SGD, MODEL.params, data, lambda params, x, y, w: weighted_mean(cross_entropy(linear(params, x), y), w)
    )
    assert_close((run.model.params, run.logs["loss"], run.state.step), (trail[-1], losses, 2))
    assert_close(run.logs["perplexity"], list(np.exp(losses)))
    assert_close(run.logs["grad_norm"][1], 2 * optax.tree.norm(optax.tree.sub(*trail)))
    each, hits = numpy_losses(trail[-1], X, Y), linear(trail[-1], X).argmax(-1) == Y
    assert_close(
        [run.history[f"val_{name}"] for name in ("loss", "accuracy", "worst")],
        [weighted_mean(each, WEIGHT), weighted_mean(hits, WEIGHT), each[WEIGHT > 0].max()],
    )


def scored_by(weigh):
    def objective(model, batch, *, key, step, training):
        logits = model(batch[0])
        return weigh(cross_entropy(logits, batch[1]), logits, batch[2]), model, {"size": abs(logits)}

    return {"objective": objective}


def two_heads(params, x):
    return linear(params, x), linear(params, x)[:, 0]


TOKENS = X[:12].reshape(4, 3, 4), Y[:12].reshape(4, 3)
ROWS = X[:12], Y[:12], WEIGHT[:12]
GAPS = np.where(WEIGHT[:12, None] > 0, X[:12], np.nan)
WHOLE = {
    "padded tokens": ({"loss": cross_entropy}, (TOKENS[0], jf.Padded(TOKENS[1], np.array([3, 0, 1, 2])))),
    "one weight for all rows": ({"loss": cross_entropy}, (*TOKENS, np.float32([[1, 0, 2]]))),
    "a part that is all masked NaN": ({"loss": cross_entropy}, jf.Masked((GAPS, Y[:12]), WEIGHT[:12] > 0)),
    "a scalar loss": (scored_by(lambda losses, *_: losses.mean()), (X[:5], Y[:5], WEIGHT[:5])),
    "a mean and a count": (scored_by(lambda v, _, w: jf.Weighted(weighted_mean(v, w), w.sum())), ROWS),
    "learnt weights": (scored_by(lambda v, logits, _: jf.Weighted(v, jax.nn.sigmoid(logits[:, 0]))), ROWS),
    "two losses": (
        {"loss": (cross_entropy, optax.squared_error)},
        (X[:12], (Y[:12], X[:12, 0]), (WEIGHT[:12], WEIGHT[1:])),
    ),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_step_in_parts_equals_the_whole(name):
    options, batch = WHOLE[name]
    model = jf.Model(two_heads if name == "two losses" else lambda p, x: x @ p["w"], MODEL.params)

    def outcome(count):
        trainer = jf.Trainer(SGD, **options, microbatches=count)
        state, logs = trainer.step(trainer.init(model), batch)
        return state.model, logs, trainer.result(trainer.test_step(model, batch))

    whole, parts = jax.jit(lambda: (outcome(1), outcome(3)))()
    assert np.isfinite(whole[0].params["w"]).all()
    assert_close(parts, whole)


def test_each_part_has_its_rows_its_key_and_the_state_of_the_last():
    def apply(params, state, x, *, key, training):
        rows, keys, count = state
        rows, keys = rows.at[count, : len(x)].set(x), keys.at[count].set(jax.random.key_data(key))
        return params * x, (rows, keys, count + 1)

    model = jf.Model.stateful(apply, 1.0, (np.full((3, 3), -1.0), np.zeros((3, 2), np.uint32), 0))
    x = np.arange(7.0)
    whole, parts = (jf.Trainer(SGD, optax.squared_error, microbatches=count) for count in (1, 3))
    key = jax.random.wrap_key_data(whole.step(whole.init(model), (x[:3], x[:3]))[0].model.state[1][0])
    keys = np.stack([jax.random.key_data(jax.random.fold_in(key, number)) for number in range(3)])
    for step in (parts.step, jax.jit(parts.step)):
        rows, found, count = step(parts.init(model), (x, x))[0].model.state
        assert (rows.tolist(), count) == ([[0, 3, 6], [1, 4, -1], [2, 5, -1]], 3)
        assert_same_bits(found, keys)


def test_narrow_gradients_are_added_in_float32():
    trainer, x = jf.Trainer(SGD, lambda outputs, _: outputs, microbatches=512), jnp.ones(512, jnp.bfloat16)
    gradient = jax.jit(trainer.gradients)(jf.Model(jnp.multiply, jnp.bfloat16(1)), (x, x))
    assert (gradient, gradient.dtype) == (1, jnp.bfloat16)


@pytest.mark.parametrize("as_params", [False, True])
def test_a_variable_that_its_gradient_overwrites_passes_from_part_to_part(as_params):
    @jax.custom_vjp
    def counted(count, x):
        return x

    counted.defvjp(lambda count, x: (x, count), lambda count, slope: (count + 1, slope))
    variables = {"_overwrite_with_gradient": jnp.float32(0)}

    def apply(params, state, x, *, key, training):
        return counted((params if as_params else state)["_overwrite_with_gradient"], x), state

    model = jf.Model.stateful(apply, *((variables, None) if as_params else ({}, variables)))
    trainer = jf.Trainer(SGD, optax.squared_error, microbatches=3)
    assert jax.tree.leaves(jax.jit(trainer.step)(trainer.init(model), (X[:6], X[:6]))[0].model) == [3]


@pytest.mark.slow
def test_under_shard_map_each_device_takes_its_rows_in_parts():
    def gradients(count):
        mesh, specs = Mesh(np.array(jax.devices()), ("data",)), (jax.P(), jax.P("data"))
        on_each = jax.shard_map(
            classifier(microbatches=count).gradients, mesh=mesh, in_specs=specs, out_specs=jax.P()
        )
        return jax.jit(on_each)(MODEL, blobs(16))

    assert_close(gradients(2), gradients(1))


def test_an_optimiser_that_tries_other_parameters_sees_the_whole_batch():
    optimizer = optax.contrib.sam(SGD, optax.sgd(0.3), opaque_mode=True)
    whole, parts = (jf.Trainer(optimizer, cross_entropy, microbatches=count) for count in (1, 2))
    assert_close(*(jax.jit(each.step)(each.init(MODEL), ROWS) for each in (whole, parts)))


def wide(params, x):
    return jnp.tanh(jnp.tanh(x @ params[0]) @ params[1]) @ params[2]


def compiled(count, rows=4096, program="train", **options):
    model = jf.Model(wide, [np.zeros(shape, np.float32) for shape in [(4, 64), (64, 64), (64, 200)]])
    trainer = jf.Trainer(SGD, cross_entropy, {"perplexity": jf.metrics.Perplexity()}, microbatches=count)
    batch = (*blobs(rows), np.ones(rows, np.float32))
    if program == "test":
        return jax.jit(trainer.test_step).lower(model, batch).compile()
    return trainer.lower(model, batch, batch_size=rows, shuffle=False, **options).compile()


@pytest.mark.parametrize("program", ["train", "test"])
def test_memory_falls_in_proportion_and_no_product_is_repeated(program):
    whole, parts = compiled(1, program=program), compiled(8, program=program)
    assert parts.memory_analysis().temp_size_in_bytes < whole.memory_analysis().temp_size_in_bytes / 6
    assert len(Program(parts).of_kind("dot")) == len(Program(whole).of_kind("dot")) > 0


def test_on_a_mesh_each_device_keeps_its_rows():
    assert set(Program(compiled(4, rows=64, mesh="auto")).collectives()) == {"all-reduce"}


@pytest.mark.slow
def test_split_parameters_and_explicit_axes_change_nothing():
    data = Dataset.from_tensor_slices(blobs(28)).batch(16)  # the devices do not divide the last parts
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        run = jf.Trainer(SGD, cross_entropy, microbatches=2).fit(jf.fsdp(MODEL, min_size=0), data, verbose=0)
    assert_close(run.model.params, plain_loop(SGD, MODEL.params, data)[0][-1])


@pytest.mark.slow
def test_a_sweep_takes_its_batches_in_parts():
    def make(seed):
        return jf.Trainer(SGD, cross_entropy, microbatches=3), MODEL

    data = Dataset.from_tensor_slices(X[:12], Y[:12]).shuffle().batch(6)
    run = jf.sweep(make, data, seeds=[0, 1], verbose=0)[1]
    assert_close(run.model.params, plain_loop(SGD, MODEL.params, data.iterate(seed=1))[0][-1])


@pytest.mark.slow
def test_a_run_resumes_exactly_and_only_with_its_own_count(tmp_path):
    def fit(trainer, folder, *callbacks):
        checkpoint = folder and jf.Checkpoint(folder, every_steps=2)
        return trainer.fit(noisy_model(), data, callbacks=callbacks, checkpoint=checkpoint, verbose=0)

    trainer, data = classifier(SGD, microbatches=2), Dataset.from_tensor_slices(blobs(40)).batch(8)
    with pytest.raises(Crash):
        fit(trainer, tmp_path, CrashAt(3))
    with pytest.raises(jf.StateError, match="microbatches was 2, and is now 4"):
        fit(classifier(SGD, microbatches=4), tmp_path)
    resumed, straight = fit(trainer, tmp_path), fit(trainer, None)
    assert_same_bits((resumed.state, resumed.history), (straight.state, straight.history))


def test_mistakes_are_named():
    trainer = jf.Trainer(SGD, cross_entropy, microbatches=2)
    with pytest.raises(jf.DataError, match="label 7 is out of range"):
        trainer.fit(MODEL, (X[:4], np.array([7, 0, 1, 2])), shuffle=False, verbose=0)
    with pytest.raises(jf.DataError, match=r"have \[5, 13\] rows"):
        trainer.gradients(MODEL, (X, Y[:5]))
    with pytest.raises(jf.ArgumentError, match="microbatches must be at least 1"):
        classifier(microbatches=0)
