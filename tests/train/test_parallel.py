import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxflow as jf
from tests.train.cases import (
    Crash,
    CrashAt,
    assert_close,
    blobs,
    classifier,
    linear_model,
    noisy_model,
    numpy_losses,
    shuffled,
)

TRAINER = classifier()


def mesh_of(count):
    return Mesh(np.array(jax.devices()[:count]), ("data",))


@pytest.mark.parametrize(("count", "devices"), [(10, 4), (10_007, 1), (10_007, 3), (10_007, 4)])
def test_evaluate_is_exact_on_any_number_of_devices(count, devices):
    model, (x, y) = linear_model(), blobs(count)
    scores = TRAINER.evaluate(model, (x, y), batch_size=1000, mesh=mesh_of(devices), verbose=0)
    assert scores["loss"] == pytest.approx(numpy_losses(model.params, x, y).mean())
    assert scores["accuracy"] == (np.asarray(model(x)).argmax(-1) == y).mean()


def test_training_with_batch_norm_and_dropout_agrees_on_any_number_of_devices():
    data = shuffled(10_007, 1000)
    alone = TRAINER.fit(noisy_model(), data, verbose=0)
    assert len(alone.model.params["w"].devices()) == 1
    for mesh, count in [(mesh_of(3), 3), ("auto", 4)]:
        run = TRAINER.fit(noisy_model(), data, mesh=mesh, verbose=0)
        assert len(run.model.params["w"].devices()) == count
        assert_close((run.state, run.history), (alone.state, alone.history))
    assert len(TRAINER.fit(run.state, data, epochs=2, verbose=0).model.params["w"].devices()) == 1


def test_the_batch_is_split_among_the_devices():
    shards = []

    def step(state, batch, key):
        jax.debug.inspect_array_sharding(
            batch, callback=lambda found: shards.append(found.shard_shape(batch.shape))
        )
        return state + batch.sum(), {}

    assert jf.loop(step, 0, jf.Dataset.range(16).batch(8), mesh="auto", verbose=0).state == 120
    assert set(shards) == {(2,)}


def test_sharded_parameters_stay_sharded_through_a_checkpoint(tmp_path):
    mesh, data = jax.make_mesh((2, 2), ("data", "model")), shuffled(48)
    model = linear_model()
    w = jax.device_put(model.params["w"], NamedSharding(mesh, PartitionSpec("model")))
    sharded = model.replace(params=model.params | {"w": w})
    options = {"checkpoint": jf.Checkpoint(tmp_path, every_steps=2), "verbose": 0}
    with pytest.raises(Crash):
        TRAINER.fit(sharded, data, mesh=mesh, callbacks=[CrashAt(3)], **options)
    run = TRAINER.fit(sharded, data, mesh="auto", **options)
    for leaf in (run.model.params["w"], run.state.opt_state[0].mu["w"]):
        assert leaf.sharding.shard_shape(leaf.shape) == (2, 3)
    assert_close(run.model, TRAINER.fit(model, data, verbose=0).model)
    with pytest.raises(jf.ArgumentError, match="sharded over"):
        TRAINER.fit(sharded, data, mesh=mesh_of(4))


def test_a_model_stays_on_the_device_it_was_put_on():
    device = jax.devices()[2]
    run = TRAINER.fit(jax.device_put(linear_model(), device), blobs(32), epochs=2, verbose=0)
    assert run.model.params["w"].devices() == {device}
