"""What both back ends of `Checkpoint` do, and what Orbax and URLs add."""

import gc
import shutil
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from jax.sharding import Mesh

import jaxflow as jf
from jaxflow.train.checkpoint import orbax_folder
from jaxflow.train.run.placement import Placement
from tests.train.cases import Crash, CrashAt, assert_same_bits, classifier

NUMBERS = jf.Dataset.range(4).batch(2)
SLOW_ORBAX = pytest.param("orbax", marks=pytest.mark.slow)


@pytest.fixture
def ocp():
    return pytest.importorskip("orbax.checkpoint")


@pytest.fixture(params=["safetensors", SLOW_ORBAX])
def backend(request):
    if request.param == "orbax":
        request.getfixturevalue("ocp")
    return request.param


def add(state, batch, key):
    return state | {"total": state["total"] + batch.sum()}, {}


def count(checkpoint, epochs=2, **options):
    return jf.loop(add, {"total": 0}, NUMBERS, epochs=epochs, checkpoint=checkpoint, verbose=0, **options)


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.iterdir())


def test_load_gives_the_state_of_a_loop(backend, tmp_path):
    def step(state, batch, key):
        return state | {"key": key, "mean": state["mean"] + batch.mean()}, {}

    first = {"key": jax.random.key(0), "mean": 0, "empty": np.zeros(0), "half": jnp.ones(3, jnp.bfloat16)}
    checkpoint = jf.Checkpoint(tmp_path, backend=backend)
    last = jf.loop(step, first, NUMBERS, checkpoint=checkpoint, verbose=0).state
    for like in (first, last):
        loaded = checkpoint.load(like)
        assert loaded["key"] == last["key"] and loaded["mean"] == 3.0
        assert_same_bits(loaded | {"key": None}, last | {"key": None})
    with pytest.raises(jf.StateError, match=r"state\['half'\] was bfloat16\[3\], and is now bfloat16\[4\]"):
        checkpoint.load(first | {"half": jnp.ones(4, jnp.bfloat16)})
    with pytest.raises(jf.StateError, match="another state"):
        checkpoint.load(jf.models.mlp([1, 1]))
    with pytest.raises(jf.UsageError, match="load takes"):
        checkpoint.load("model")


def test_the_best_checkpoint_outlives_the_others_and_a_restart(backend, tmp_path):
    losses = [np.nan, 5.0, 2.0, 3.0, 2.0, 4.0, 1.0, 6.0]
    checkpoint = jf.Checkpoint(tmp_path, every_steps=1, keep=1, backend=backend, keep_best="val_loss")

    def train(epochs):
        count(checkpoint, epochs, validate=lambda state: {"loss": losses[int(state["total"]) // 6 - 1]})
        return steps_in(tmp_path), checkpoint.load({"total": 0}, best=True)["total"]

    assert train(4) == ([6, 8], 18)
    assert train(6) == ([6, 12], 18)
    assert train(8) == ([14, 16], 42)


def test_keep_best_needs_a_figure_and_its_direction(tmp_path):
    with pytest.raises(jf.ArgumentError, match="which way 'bleu' improves"):
        jf.Checkpoint(tmp_path, keep_best="bleu")
    with pytest.raises(jf.ArgumentError, match="names a figure"):
        jf.Checkpoint(tmp_path, keep_best=True)
    with pytest.raises(jf.ArgumentError, match="monitors 'val_loss', but there are only"):
        count(jf.Checkpoint(tmp_path, every_steps=1, keep_best="val_loss"))
    assert steps_in(tmp_path) == []
    checkpoint = jf.Checkpoint(tmp_path / "a", keep=1, keep_best="val_left", mode="max")
    count(checkpoint, 3, validate=lambda state: {"left": -state["total"]})
    assert steps_in(tmp_path / "a") == [2, 6]
    count(checkpoint := jf.Checkpoint(tmp_path / "b"))
    with pytest.raises(jf.MissingFileError, match="no best checkpoint"):
        checkpoint.load({"total": 0}, best=True)


X = np.random.default_rng(0).normal(size=(32, 128)).astype(np.float32)
DATA, TRAINER = jf.Dataset.from_tensor_slices(X, X.argmax(-1)).shuffle().batch(8), classifier(ema=0.5)


def split_model(devices=4, seed=0):
    return jf.fsdp(jf.models.mlp([128] * 5, seed), Mesh(np.array(jax.devices()[:devices]), ("data",)))


def fit(checkpoint, *callbacks, model=None):
    return TRAINER.fit(model or split_model(), DATA, checkpoint=checkpoint, callbacks=callbacks, verbose=0)


def bytes_on_first_device():
    held = (x for x in jax.live_arrays() if x.sharding.memory_kind == "device" and x.size >= 128 * 32)
    shards = (x.addressable_data(0) for x in held if jax.devices()[0] in x.devices())
    return sum({shard.unsafe_buffer_pointer(): shard.nbytes for shard in shards}.values())


@pytest.mark.slow
def test_a_split_model_resumes_exactly_and_no_device_holds_more_than_its_share(
    backend, tmp_path, monkeypatch
):
    checkpoint, model = jf.Checkpoint(tmp_path, every_steps=1, backend=backend), split_model()
    with pytest.raises(Crash):
        fit(checkpoint, CrashAt(3))
    gc.collect()
    before, peaks, move = bytes_on_first_device(), [], Placement.move

    def watched(*arguments, **options):
        moved = move(*arguments, **options)
        peaks.append(bytes_on_first_device() - before)
        return moved

    with monkeypatch.context() as patch:
        patch.setattr(Placement, "move", watched)
        run = fit(checkpoint, CrashAt(1), model=model)
    share = sum(leaf.nbytes for leaf in jax.tree.leaves(run.state)) / 4
    assert 0.9 * share < max(peaks) < 1.15 * share
    whole = fit(None, CrashAt(0))
    assert_same_bits(run.state, whole.state)
    assert run.history == whole.history
    loaded = checkpoint.load(like := split_model(2, seed=1))
    assert_same_bits(loaded, run.model)
    assert jax.tree.map(lambda x: x.sharding, loaded.params) == jax.tree.map(
        lambda x: x.sharding, like.params
    )
    assert_same_bits(checkpoint.load(TRAINER.init(like)), run.state)
    if backend == "orbax":
        import orbax.checkpoint as ocp

        arrays = ocp.StandardCheckpointer().restore(tmp_path / "step-000000004-epoch-0001.orbax")
        kernel = arrays["state.model.params[0]['kernel']"]
        assert isinstance(kernel, np.ndarray)
        assert_same_bits(kernel, run.state.model.params[0]["kernel"])


def orbax_at(folder, **options):
    return jf.Checkpoint(folder, backend="orbax", **options)


@pytest.mark.slow
def test_training_goes_on_while_orbax_writes(ocp, tmp_path, monkeypatch):
    second_epoch, save = threading.Event(), ocp.Checkpointer.save

    def slow_save(*arguments, **options):
        assert second_epoch.wait(30)
        save(*arguments, **options)

    def validate(state):
        if state["total"] == 12:
            second_epoch.set()
        return {}

    monkeypatch.setattr(ocp.Checkpointer, "save", slow_save)
    count(orbax_at(tmp_path), validate=validate)
    assert ocp.StandardCheckpointer().restore(min(tmp_path.iterdir()))["state['total']"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("place", ["handler.finalize", "save_arrays"])
def test_an_orbax_write_that_is_cut_short_harms_nothing(ocp, place, tmp_path, monkeypatch):
    def full(*arguments):
        raise jf.FileError("No space left") if place == "save_arrays" else OSError("No space left")

    count(checkpoint := orbax_at(tmp_path, keep=1), 1)
    with monkeypatch.context() as patch, pytest.raises(jf.FileError, match="No space left"):
        owner = orbax_folder if place == "save_arrays" else ocp.PyTreeCheckpointHandler
        patch.setattr(owner, place.removeprefix("handler."), full)
        count(checkpoint)
    assert steps_in(tmp_path) == [2, 4] and checkpoint.load({"total": 0}) == {"total": 6}
    assert count(checkpoint, 3, callbacks=[CrashAt(1)]).state == {"total": 18}
    assert steps_in(tmp_path) == [6]


@pytest.mark.slow
@pytest.mark.parametrize(
    "files", ["jaxflow.safetensors", "_METADATA", "manifest.ocdbt", "ocdbt.process_0/d/*"]
)
def test_a_damaged_orbax_checkpoint_is_passed_over_and_replaced(ocp, files, tmp_path):
    def train():
        return jf.loop(lambda x, *_: (x + 1, {}), np.zeros(4096), NUMBERS, epochs=2, checkpoint=checkpoint)

    checkpoint = orbax_at(tmp_path)
    train()
    for path in max(tmp_path.iterdir()).glob(files):
        data = path.read_bytes()  # Of the arrays, one value changes: 4.0 becomes 8.0.
        path.write_bytes(data.replace(b"\0\0\x80@", b"\0\0\0A", 1) if len(data) > 4 * 4096 else data[:-9])
    with pytest.warns(UserWarning, match="step-000000004.*damaged.*Falling back to step-000000002"):
        train()
    assert (checkpoint.load(np.zeros(4096)) == 4).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Resuming from .* not everything could be compared")
def test_a_stored_orbax_checkpoint_resumes_and_is_not_taken_for_an_empty_folder(ocp, tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "orbax-checkpoint-v1"
    folder = shutil.copytree(stored, tmp_path / "run")
    with pytest.raises(jf.StateError, match='backend="orbax"'):
        count(folder)
    assert count(orbax_at(folder), callbacks=[CrashAt(1)]).state == {"total": 12}


def test_what_orbax_cannot_do_is_refused(tmp_path, monkeypatch):
    with pytest.raises(jf.ArgumentError, match="Orbax writes only"):
        orbax_at("memory://bucket/run")
    with pytest.raises(jf.ArgumentError, match="backend must be one of"):
        jf.Checkpoint(tmp_path, backend="pickle")
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(jf.MissingExtraError, match="`orbax` extra"):
        orbax_at(tmp_path)


@pytest.mark.slow
def test_a_run_on_s3_resumes_prunes_and_falls_back(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = jf.Checkpoint(bucket / "run", every_steps=1, keep=2, storage_options=bucket.options)
    with pytest.raises(Crash):
        count(checkpoint, callbacks=[CrashAt(4)])
    bucket.faults += ["503", "drop"]
    assert count(checkpoint, callbacks=[CrashAt(3)]).state == {"total": 12}
    older, newest = bucket.system.ls(bucket / "run")
    assert older.endswith("step-000000003-epoch-0001.safetensors") and not any(tmp_path.iterdir())
    assert safetensors.numpy.load(bucket.system.cat_file(newest))["state['total']"] == 12
    bucket.system.pipe_file(newest, bucket.system.cat_file(newest)[:-1])
    with pytest.warns(UserWarning, match="Falling back to step-000000003"):
        assert checkpoint.load({"total": 0}) == {"total": 7}


def test_each_run_of_a_sweep_has_a_folder_under_a_url():
    system = pytest.importorskip("fsspec").filesystem("memory")

    def make(seed):
        return jf.Trainer(optax.sgd(0.1), optax.squared_error), jf.models.mlp([128, 128], seed)

    jf.sweep(make, (X, X), seeds=[3], checkpoint="memory://swept", verbose=0)
    assert system.find("swept") == ["/swept/seed=3/step-000000001-epoch-0001.safetensors"]
    system.rm("swept", recursive=True)
