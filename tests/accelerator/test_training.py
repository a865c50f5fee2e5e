"""The laws of training on the device: the plain loop's updates, exact metrics, the same bits, and no waiting."""

import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf
from tests.accelerator.cases import DEVICE_IS_TAKEN, augmented, network_model, trained
from tests.train.cases import (
    Crash,
    CrashAt,
    assert_close,
    assert_same_bits,
    blobs,
    classifier,
    linear_model,
    plain_loop,
    shuffled,
)
from tests.train.hlo import Program

pytestmark = pytest.mark.accelerator


@pytest.mark.parametrize("on_host", [False, True], ids=["device data", "host data"])
def test_fit_makes_the_plain_loops_updates(on_host, step_length, full_precision, device):
    data = shuffled(301).host_map(lambda x, y: (x, y)) if on_host else shuffled(301)
    model, optimizer = linear_model(), optax.sgd(0.05, 0.9)
    run = classifier(optimizer).fit(model, data, epochs=2, verbose=0)
    # The loop starts from the model that was passed in, which must have outlived the donations.
    batches = [batch for epoch in range(2) for batch in data.iterate(epoch=epoch)]
    trail, losses = plain_loop(optimizer, model.params, batches)
    assert_close(run.model.params, trail[-1], 1e-4)
    sizes = [len(y) for _, y in batches[:38]]
    assert run.history["loss"][0] == pytest.approx(np.average(losses[:38], weights=sizes), 1e-4)
    assert run.model.params["w"].devices() == {device}


def test_a_mesh_of_every_device_makes_the_updates_of_one(full_precision):
    if (count := jax.device_count()) == 1:
        pytest.skip("there is only one device")
    data, trainer = shuffled(37 * 2 * count, 2 * count), classifier(optax.sgd(0.05))
    run = trainer.fit(linear_model(), data, mesh="auto", verbose=0)
    assert_close(run.model.params, plain_loop(optax.sgd(0.05), linear_model().params, data)[0][-1], 1e-4)
    assert len(run.model.params["w"].devices()) == count
    (x, y), params = blobs(2 * count + 1), jax.device_get(run.model.params)
    hits = (x @ params["w"] + params["b"]).argmax(-1) == y
    assert trainer.evaluate(run.model, (x, y), mesh="auto", verbose=0)["accuracy"] == hits.mean()


def test_parameters_in_the_hosts_memory_stay_there(full_precision, device):
    mesh = jax.sharding.Mesh(np.array([device]), ("data",))
    pinned = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(), memory_kind="pinned_host")
    model, data = linear_model(), shuffled(304)
    run = classifier(optax.sgd(0.05)).fit(jax.device_put(model, pinned), data, verbose=0)
    assert {leaf.sharding.memory_kind for leaf in jax.tree.leaves(run.model)} == {"pinned_host"}
    assert_close(run.model.params, plain_loop(optax.sgd(0.05), model.params, data)[0][-1], 1e-4)


def test_metrics_stay_exact_past_the_integers_of_float32():
    """Totals are pairs of floats, which a compiler that reassociates sums would spoil."""
    rows, length = 15_003, 4099

    def row(number):
        guesses = (jnp.arange(length) + number) % 3 == 0
        return jnp.stack([~guesses, guesses], 1).astype(jnp.bfloat16), jnp.zeros(length, jnp.int32)

    metrics = {"accuracy": jf.metrics.Accuracy(), "matrix": jf.metrics.ConfusionMatrix(2)}
    trainer = jf.Trainer(optax.sgd(0.1), lambda scores, _: scores[..., 1].astype(np.float32), metrics)
    logs = trainer.evaluate(jf.Model(lambda _, x: x, {}), jf.Dataset.range(rows).map(row).batch(3), verbose=0)
    assert rows * length // 3 > 2**24
    assert logs["matrix"].tolist() == [[2 * rows * length // 3, rows * length // 3], [0, 0]]
    assert (logs["accuracy"], logs["loss"]) == pytest.approx((2 / 3, 1 / 3), rel=1e-12)


def test_a_label_out_of_range_is_named():
    x, y = blobs(400)
    y[203] = 3
    with pytest.raises(jf.DataError, match="label 3"):
        classifier().fit(linear_model(), (x, y), batch_size=8, verbose=0)


def test_the_steps_queued_behind_a_nan_leave_no_trace(step_length):
    def step(count, batch, key):
        return count + 1, {"loss": jnp.where(batch.sum() == 20_000, jnp.nan, 1.0)}

    data, stopper = jf.Dataset.range(600).map(lambda n: jnp.full(1000, n)), jf.callbacks.TerminateOnNaN()
    with pytest.warns(UserWarning, match="at step 21,"):
        assert jf.loop(step, 0, data, callbacks=[stopper], verbose=0).state == 21


def test_every_cut_ends_with_the_same_bits(step_length, tmp_path):
    trainer = classifier(ema=0.9)
    whole = trained(trainer)
    for steps in (1, 17):
        assert_same_bits(trained(trainer, steps_per_execution=steps), whole)
    with pytest.raises(Crash):  # its batch hook makes another program
        trained(trainer, checkpoint=jf.Checkpoint(tmp_path, every_steps=7), callbacks=[CrashAt(23)])
    assert_same_bits(trained(trainer, checkpoint=jf.Checkpoint(tmp_path, every_steps=33)), whole)


def test_a_run_killed_in_another_process_ends_with_the_same_bits(device, tmp_path):
    """Each process compiles for itself, so this fails if a timing chooses a kernel."""
    if device.platform == "tpu":
        pytest.skip("a TPU serves one process at a time")
    command = [sys.executable, "-m", "tests.accelerator.cases", device.platform, tmp_path]
    status = subprocess.run(command, cwd=Path(__file__).parents[2], timeout=600).returncode
    if status == DEVICE_IS_TAKEN:
        pytest.skip("a second process cannot open the device")
    assert status == -signal.SIGKILL
    begun = []

    class Watch(jf.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            begun.append(epoch)

    trainer = classifier()
    assert_same_bits(
        trained(trainer, checkpoint=jf.Checkpoint(tmp_path), callbacks=[Watch()]), trained(trainer)
    )
    assert begun == [1]  # the first was resumed in its middle


def test_no_step_holds_a_trip_to_the_host(step_length, device):
    if device.platform == "tpu":
        pytest.skip("only a GPU's programs state the counts of their loops")
    assert Program(classifier().lower(network_model(), augmented()).compile()).waits() == []


@pytest.mark.parametrize("on_host", [False, True], ids=["device data", "host data"])
def test_a_second_fit_compiles_nothing_and_makes_no_implicit_transfer(on_host, compilations, tmp_path):
    x, y = blobs(37 * 8)
    rows = (
        jf.Dataset.from_source(list(zip(x, y, strict=True)))
        if on_host
        else jf.Dataset.from_tensor_slices(x, y)
    )
    trainer, model, data = classifier(), linear_model(), rows.shuffle().batch(8)

    def fit(seed):
        options = {
            "validation_data": (x, y),
            "checkpoint": jf.Checkpoint(tmp_path / str(seed), every_steps=20),
        }
        with jax.transfer_guard("disallow"):
            return trainer.fit(model, data, epochs=2, seed=seed, verbose=0, **options).history

    first = fit(0)
    assert compilations
    compilations.clear()
    assert fit(1) != first
    assert not compilations


def test_a_model_saved_here_predicts_the_same_on_a_cpu(full_precision, device, cpu, tmp_path):
    pytest.importorskip("flatbuffers")
    (x, _), model = blobs(), linear_model()
    jf.save(model, tmp_path / "model.jf", x[:1])
    expected = x @ np.asarray(model.params["w"])
    for each in device, cpu:
        with jax.default_device(each):
            found = jf.load(tmp_path / "model.jf")(x)
        assert found.devices() == {each}
        assert_close(found, expected, 1e-4)
