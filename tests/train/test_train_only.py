"""`train_only`, against a model that holds the trained parameters alone and closes over the rest."""

import pickle
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from safetensors.numpy import load_file

import jaxflow as jf
from jaxflow.train.checkpoint.digests import digest_of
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
    plain_loop,
    plan_for_a_gpu,
    shuffled,
)
from tests.train.test_adapters import X, Y, from_equinox, from_linen, from_nnx

DATA = jf.Dataset.from_tensor_slices(blobs(32)).batch(8)
SGD = jf.Trainer(optax.sgd(0.1), cross_entropy)  # shared, and so are its programs
STORED = Path(__file__).parents[1] / "stored"
WIDTH = 4096  # of the base, which so has 64 KiB in each of its two arrays


def network(params, x):
    return linear(params["head"], jnp.tanh(x @ params["base"]["up"]) @ params["base"]["down"])


def base(seed=0):
    waves = (np.arange(4 * WIDTH) * (seed + 37) % 101 / 64 - 0.75).astype("f4").reshape(4, WIDTH)
    return jax.device_put({"up": waves, "down": waves.T / WIDTH})


def tuned(frozen=None, seed=0):
    params = {"base": base() if frozen is None else frozen, "head": linear_model(seed=seed).params}
    return jf.Model(network, params).train_only("head.*")


def head_alone(frozen=None, seed=0):
    frozen = base() if frozen is None else frozen
    return jf.Model(
        lambda head, x: network({"base": frozen, "head": head}, x), linear_model(seed=seed).params
    )


def buffers(tree):
    return [
        shard.data.unsafe_buffer_pointer() for x in jax.tree.leaves(tree) for shard in x.addressable_shards
    ]


def large_buffers():
    large = [x for x in jax.live_arrays() if x.size >= WIDTH and x.dtype == np.float32]
    return set(buffers(large))


class NoCopy(jf.callbacks.Callback):
    """Fails if any array as large as the base's appears during the run. It keeps all the states that it sees."""

    def __init__(self):
        self.before, self.kept = large_buffers(), []

    def on_epoch_end(self, epoch, logs):
        self.kept.append(self.state)
        assert large_buffers() <= self.before


def test_the_updates_are_the_plain_loops_and_the_base_is_never_copied(compilations):
    model, optimizer = tuned(), optax.adamw(0.05, weight_decay=0.1)
    frozen, trainer = model.params["base"], jf.Trainer(optimizer, cross_entropy)
    run = trainer.fit(model, DATA, epochs=2, validation_data=DATA, callbacks=[NoCopy()], verbose=0)
    assert buffers(run.model.params["base"]) == buffers(frozen)
    assert_same_bits(frozen, base())
    assert max(leaf.size for leaf in jax.tree.leaves(run.state.opt_state)) == 12

    def loss(head, x, y):
        return cross_entropy(network({"base": frozen, "head": head}, x), y).mean()

    batches = [*DATA.iterate(0, epoch=0), *DATA.iterate(0, epoch=1)]
    assert_close(run.model.params["head"], plain_loop(optimizer, model.params["head"], batches, loss)[0][-1])
    other = tuned(base(1))
    compilations.clear()
    assert trainer.fit(other, DATA, epochs=2, verbose=0).history["loss"] != run.history["loss"]
    assert not compilations  # so the base is no constant of the program


def test_averages_parts_and_the_best_weights_are_those_of_the_head_alone():
    trainer = jf.Trainer(optax.sgd(0.1), cross_entropy, ema=0.9, microbatches=2)

    def fit(model, *callbacks):
        worst = jf.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
        return trainer.fit(model, DATA, epochs=3, callbacks=[worst, *callbacks], verbose=0)

    model = tuned()
    run, expected = fit(model, NoCopy()), fit(head_alone())
    assert buffers(run.model.params["base"]) == buffers(model.params["base"])
    assert_close([run.model.params["head"], run.history], [expected.model.params, expected.history], 1e-4)


def test_a_split_base_stays_where_it_is(monkeypatch):
    expected = SGD.fit(tuned(), DATA, verbose=0)
    plan_for_a_gpu(monkeypatch)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        model = jf.fsdp(tuned(), mesh)
        best = jf.callbacks.EarlyStopping("loss", restore_best_weights=True)
        callbacks = [NoCopy(), jf.callbacks.TerminateOnNaN(), best]
        with jax.transfer_guard("disallow"):
            run = SGD.fit(model, DATA, callbacks=callbacks, verbose=0)
    assert run.model.params["base"]["up"].addressable_data(0).shape == (4, WIDTH // 4)
    assert buffers(run.model.params["base"]) == buffers(model.params["base"])
    assert_close(run.model, expected.model)


def test_the_lowered_program_takes_the_base_and_does_not_return_it():
    lowered = jf.Trainer(optax.sgd(0.1), cross_entropy, ema=0.9).lower(tuned, DATA)
    memory = lowered.compile().memory_analysis()
    assert memory.argument_size_in_bytes > 2 * 16 * WIDTH and memory.output_size_in_bytes < 16 * WIDTH


def test_gradients_and_single_steps():
    model, trainer, batch = tuned(), SGD, blobs(8)
    gradients = jax.jit(trainer.gradients)(model, batch)
    assert gradients["base"] == {"up": None, "down": None}
    own = jax.jit(jax.grad(lambda model: cross_entropy(model(batch[0]), batch[1]).mean()))(model).params
    assert not np.any(own["base"]["up"])
    assert_close(own["head"], gradients["head"])

    def step(state, batch, key):
        return trainer.step(state, batch)

    looped = jf.loop(step, trainer.init(model), DATA, verbose=0).model
    assert buffers(looped.params["base"]) == buffers(model.params["base"])
    assert_close(looped, trainer.fit(model, DATA, verbose=0).model)


@pytest.mark.parametrize(
    ("make", "pattern", "changed"),
    [
        (from_nnx, "norm.[bs]*", "norm.bias norm.mean norm.scale norm.var"),
        (from_linen, "Dense_0.*", "Dense_0.kernel batch_stats.BatchNorm_0.mean batch_stats.BatchNorm_0.var"),
        (
            from_equinox,
            "*.bias",
            "norm.batch_counter norm.batch_state_index.0 norm.batch_state_index.1 norm.bias",
        ),
    ],
)
def test_flax_and_equinox_modules_stay_whole(make, pattern, changed, tmp_path):
    def saved(model):
        model.save_weights(tmp_path)
        return load_file(tmp_path / "model.safetensors")

    with jax.numpy_rank_promotion("allow"):
        whole, checkpoint = make(), jf.Checkpoint(tmp_path / "run")
        trainer = jf.Trainer(optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)), cross_entropy)
        run = trainer.fit(whole.train_only(pattern), (X, Y), shuffle=False, checkpoint=checkpoint, verbose=0)
    before, after = saved(whole), saved(run.model)
    assert sorted(name for name in before if (before[name] != after[name]).any()) == changed.split()
    assert jax.tree.structure(run.model.unwrap()) == jax.tree.structure(whole.unwrap())
    assert_same_bits(checkpoint.load(whole), run.model)


def test_patterns():
    model = tuned()
    assert repr(model) == "Model(32,783 parameters, of which 15 are trained, 0 values of state)"
    assert repr(pickle.loads(pickle.dumps(model.replace(state=None)))) == repr(model)
    assert "of which 16,387 are" in repr(model.train_only("*.b", "base.up"))
    assert jax.tree.structure(model.train_only("*")) == jax.tree.structure(jf.Model(network, model.params))
    with pytest.raises(jf.ArgumentError, match=r"'head' matches no parameter.*base\.down, base\.up, head\.b"):
        model.train_only("head.*", "head")
    for patterns in [(), (["head.*"],)]:
        with pytest.raises(jf.UsageError, match="each a string"):
            model.train_only(*patterns)


def test_a_hook_may_copy_the_base_but_not_change_it():
    class Scale(jf.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            model = self.state.model
            return self.state.replace(model=jax.tree.map(lambda x: np.asarray(x) * (epoch + 1), model))

    model, trainer = tuned(), SGD
    run = trainer.fit(model, DATA, callbacks=[Scale()], verbose=0)
    assert buffers(run.model.params["base"]) == buffers(model.params["base"])
    with pytest.raises(jf.UsageError, match=r"\['down'\], which train_only has frozen"):
        trainer.fit(model, DATA, epochs=2, callbacks=[Scale()], verbose=0)


@pytest.mark.slow
def test_a_sweep_shares_what_is_the_same_in_all_its_runs():
    down, trainer = base()["down"], SGD

    def make(seed):
        return trainer, tuned({"up": base()["up"] + seed, "down": jnp.copy(down)}, 0)

    runs = jf.sweep(make, DATA, seeds=[0, 1], validation_data=DATA, verbose=0)
    assert len({buffers(run.model.params["base"]["down"])[0] for run in runs}) == 1
    for run in runs:
        alone = trainer.fit(make(run.seed)[1], DATA, seed=run.seed, validation_data=DATA, verbose=0)
        assert_close([run.model, run.history], [alone.model, alone.history], 1e-4)


def test_a_saved_model_is_whole_and_trains_whole(tmp_path):
    jf.save(tuned(), tmp_path / "model.jf", X[:1])
    loaded = jf.load(tmp_path / "model.jf")
    assert np.any(jax.jit(SGD.gradients)(loaded, blobs(8))["base"]["up"])
    assert "of which" not in repr(loaded) and loaded.train_only("head.w").class_names is None


AVERAGING = classifier(ema=0.9)


def stored_run(model, checkpoint, *callbacks):
    best = jf.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
    options = {"epochs": 3, "log_every": 3, "checkpoint": checkpoint, "verbose": 0}
    run = AVERAGING.fit(model, shuffled(32), callbacks=[best, *callbacks], **options)
    return [run.state, run.history, {name: run.logs[name] for name in ("step", "loss", "grad_norm")}], run


@pytest.mark.parametrize("backend", ["safetensors", pytest.param("orbax", marks=pytest.mark.slow)])
def test_a_checkpoint_holds_digests_and_refuses_another_base(backend, tmp_path):
    checkpoint = jf.Checkpoint(tmp_path, 7, keep=1, backend=backend)
    model = tuned()
    with pytest.raises(Crash):
        stored_run(model, checkpoint, CrashAt(8))
    assert sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file()) < 16 * WIDTH

    nudged = base() | {"up": base()["up"].at[3, 99].multiply(1 + 2**-23)}
    for refused in (lambda m: stored_run(m, checkpoint), checkpoint.load):
        with pytest.raises(jf.StateError, match=r"another base.*1 of 2 .*\['up'\]"):
            refused(tuned(nudged))
    with pytest.raises(jf.StateError, match="another base"):
        checkpoint.load(AVERAGING.init(tuned(nudged)))
    with pytest.raises(jf.StateError, match=r"another train_only: params\['head'\]\['b'\]"):
        stored_run(model.train_only("head.w"), checkpoint)
    with pytest.raises(jf.UsageError, match="needs their values"):
        checkpoint.load(jax.eval_shape(lambda: model))

    resumed, run = stored_run(model, checkpoint, CrashAt(7))
    assert_same_bits(resumed, stored_run(model, None, CrashAt(-1))[0])
    assert buffers(run.model.params["base"]) == buffers(model.params["base"])
    for like in (model, jf.fsdp(model), model.train_only("*")):
        loaded = checkpoint.load(like)
        assert_same_bits(loaded, run.model)
        assert buffers(loaded.params["base"]) == buffers(like.params["base"])
    assert_same_bits(checkpoint.load(AVERAGING.init(model)), run.state)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Resuming from .* not everything could be compared")
def test_stored_checkpoints_with_digests_and_step_logs_go_on_as_they_would_have(tmp_path):
    """Both are of step 7 of `stored_run(tuned(), ...)`, under the oldest JAX."""
    name = "step-000000007-epoch-0001"
    expected = stored_run(tuned(), None, CrashAt(-1))[0]
    shutil.copytree(STORED / "orbax-checkpoint-v2", tmp_path / "orbax" / f"{name}.orbax")
    (tmp_path / "safetensors").mkdir()
    shutil.copy(STORED / "checkpoint-v3.frozen.safetensors", tmp_path / "safetensors" / f"{name}.safetensors")
    for backend in ("safetensors", "orbax"):
        checkpoint = jf.Checkpoint(tmp_path / backend, backend=backend)
        with pytest.raises(jf.StateError, match="another base"):
            checkpoint.load(tuned(base(1)))
        assert_close(stored_run(tuned(), checkpoint, CrashAt(7))[0], expected, 1e-4)


def numpy_digest(array):
    def mix(x):
        for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]:
            x = (x ^ x >> shift) * factor % 2**32
        return x

    words = np.ravel(array).view(f"u{min(array.itemsize, 4)}").tolist()
    hashes = [mix(word ^ mix(place)) for place, word in enumerate(words, 1)]
    return f"{sum(hashes) % 2**32:08x}{sum(map(mix, hashes)) % 2**32:08x}"


@pytest.mark.parametrize("dtype", ["f4", jnp.bfloat16, "i1", "c8", "f8", bool])
def test_a_digest_is_as_documented_however_the_array_is_placed(dtype):
    array = (np.arange(24).reshape(3, 8) - 5).astype(dtype)
    with jax.enable_x64(dtype == "f8"):
        assert digest_of(array) == numpy_digest(array)
        if dtype == "f4":
            for axis_type in (AxisType.Auto, AxisType.Explicit):
                split = NamedSharding(jax.make_mesh((4,), ("x",), (axis_type,)), PartitionSpec(None, "x"))
                for sharding in (split, split.with_memory_kind("pinned_host")):
                    assert digest_of(jax.device_put(array, sharding)) == numpy_digest(array)


def test_a_quantised_base_needs_no_dtype_that_can_be_saved(tmp_path):
    def apply(params, x):
        return x @ (params["codes"].astype("f4") * params["scale"])

    params = {"codes": np.arange(-6, 6).reshape(4, 3).astype(jnp.int4), "scale": 0.1}
    model, checkpoint = jf.Model(apply, params).train_only("scale"), jf.Checkpoint(tmp_path)
    run = SGD.fit(model, DATA, checkpoint=checkpoint, verbose=0)
    assert checkpoint.load(model).params["scale"] == run.model.params["scale"] != 0.1
