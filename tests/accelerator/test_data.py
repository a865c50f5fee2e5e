"""The laws of data on the device: the same elements, orders and keys as on the host."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.lax import platform_dependent  # the real one, which a rehearsal leaves alone here

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import fold, run_key
from jaxflow.core.permutation import permute
from tests.accelerator.cases import augment, pictures
from tests.data.pipelines import TABLE, listed, noise, on_host, stream
from tests.data.test_contract import RUN, checked
from tests.data.test_randomness import pinned_orders
from tests.train.cases import assert_same_bits

pytestmark = pytest.mark.accelerator


def test_seeded_orders_are_the_pinned_ones():
    assert pinned_orders() == json.loads(
        (Path(__file__).parents[1] / "stored" / "orders-v1.json").read_text()
    )


@pytest.mark.parametrize("size", [257, 65_537, 2**31 - 1])
def test_the_device_permutes_as_numpy_does(size):
    indices = size - 1 - np.arange(100_000, dtype=np.int32) % size
    key = fold(run_key(0, 0), np.arange(len(indices)) // min(size, 1000))
    found = jax.jit(lambda key, indices: permute(Engine(), key, indices, size))(key, indices)
    assert np.array_equal(found, permute(HostEngine(), key, indices, size))


@pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
def test_each_stage_gives_what_a_list_and_the_host_give(row):
    _, elements = checked(row, Dataset.range)
    if row.keyed or not row.ordered:
        assert elements == listed(row.build(on_host), **RUN)


PIPELINES = {
    "indexed": lambda: Dataset.range(10).shuffle().random_map(noise).batch(4, drop_remainder=True),
    "streamed": lambda: stream(Dataset.range(12)).filter(lambda x: x % 3 > 0).shuffle(4),
    "host": lambda: on_host(10).shuffle().random_map(noise).host_map(lambda x: x + 1).batch(4).map(abs),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_every_reader_agrees_and_every_resume_is_exact(name):
    jf.testing.check_dataset(PIPELINES[name]())


def test_crops_flips_and_cutouts_are_the_cpus(device, cpu):
    def read():
        return list(
            Dataset.from_tensor_slices(pictures(256)).shuffle().random_map(augment).batch(64).iterate()
        )

    with jax.default_device(cpu):
        expected = read()
    found = read()
    assert (found[0][0].devices(), expected[0][0].devices()) == ({device}, {cpu})
    assert_same_bits(found, expected)


def test_a_generator_may_reuse_its_buffer_while_transfers_are_under_way(device):
    def rows():
        buffer = np.empty(2**18, np.int32)
        for number in range(64):
            buffer[:] = number
            yield buffer

    batches = list(Dataset.from_generator(rows).batch(2).iterate())
    assert {each for batch in batches for each in batch.devices()} == {device}
    assert (np.concatenate(batches) == np.arange(64)[:, None]).all()


def test_only_the_last_maps_of_a_host_pipeline_run_on_the_device(device, cpu):
    def mark(x):
        return 10 * x + platform_dependent(cpu=lambda: 1, default=lambda: 2)

    data = on_host(8).map(mark).host_map(lambda x: x).batch(4).map(mark)
    last = 1 if device.platform == "cpu" else 2
    assert np.concatenate(list(data.iterate())).tolist() == [100 * n + 10 + last for n in range(8)]


@pytest.mark.parametrize("source", [Dataset.range, on_host], ids=["device data", "host data"])
def test_batches_are_split_over_a_mesh(source):
    count = jax.device_count()
    data = source(6 * count).shuffle().batch(2 * count).map(lambda x: -x)
    batches = list(data.iterate(sharding=jax.make_mesh((count,), ("data",))))
    assert [batch.tolist() for batch in batches] == listed(data)
    held = {shard.device: shard.data.shape for shard in batches[0].addressable_shards}
    assert held == dict.fromkeys(jax.devices(), (2,))


def test_worker_processes_leave_the_accelerator_alone():
    pytest.importorskip("loky")

    def backend(_):
        return jax.default_backend()

    data = on_host(4).host_map(backend, executor="processes", num_parallel_calls=2)
    assert listed(data) == ["cpu"] * 4
