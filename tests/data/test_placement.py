"""Where elements are computed and where they arrive: meshes, single devices, and the host's CPU."""

import contextlib
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxflow as jf
from jaxflow import Dataset
from jaxflow.data.functions import tiled
from jaxflow.data.readers.feed import Feed
from tests.data.pipelines import TABLE, listed, noise, on_host, plain

X = np.arange(12 * 64, dtype=np.float32).reshape(12, 64)
HOST, OTHER = jax.devices()[:2]


@pytest.fixture(scope="module")
def mesh():
    return jax.make_mesh((2, 2), ("data", "model"))


def split(array, mesh, *axes):
    return jax.device_put(array, NamedSharding(mesh, P(*axes)))


def split_range(mesh):
    return lambda size: Dataset.from_tensor_slices(split(np.arange(size + 2 - size % 2), mesh, "data")).take(
        size
    )


def check_under_a_mesh(name, mesh):
    build = TABLE[name].build
    expected = listed(build(on_host))
    with jax.set_mesh(mesh):
        dataset = build(split_range(mesh))
        assert list(map(plain, build(on_host).iterate())) == expected
        assert list(map(plain, dataset.iterate(sharding=mesh))) == expected
    assert listed(dataset) == expected


@pytest.mark.parametrize("name", ["random_map", "flat_map stream"])
def test_a_mesh_changes_no_element(name, mesh):
    check_under_a_mesh(name, mesh)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["filter random", "shuffle buffer", "concatenate shapes", "sample", "zip batches", "window computed"],
)
def test_a_mesh_changes_no_element_of_other_stages(name, mesh):
    check_under_a_mesh(name, mesh)


@pytest.mark.parametrize("inside", [True, False])
def test_a_sharded_source_and_sharded_constants_are_indexed_and_folded(inside, mesh):
    with jax.set_mesh(mesh) if inside else contextlib.nullcontext():
        offsets = split(X[0], mesh, "model")
        dataset = Dataset.from_tensor_slices(split(X, mesh, "data", "model")).map(lambda x: x - offsets)
        np.testing.assert_array_equal(dataset[3], X[3] - X[0])
        at = jax.jit(Dataset.at)(dataset, split(np.array([7, 2]), mesh, "data"))
        np.testing.assert_array_equal(at, X[[7, 2]] - X[0])
        total = dataset.batch(4).reduce(offsets, lambda total, batch: total + batch.sum(0))
        np.testing.assert_array_equal(total, X.sum(0) - 11 * X[0])
        assert total.sharding.spec == P("model")


@pytest.mark.parametrize("traced_inside", [True, False])
def test_a_function_runs_inside_a_mesh_wherever_it_was_traced(traced_inside, mesh):
    def mark(key, x):
        marked = jax.lax.dynamic_update_slice(x, jnp.ones(2), (1,))
        return jax.nn.relu(marked[:4]) + jnp.floor(jax.random.uniform(key))

    source = Dataset.from_tensor_slices(split(X, mesh, "data"))
    with jax.set_mesh(mesh) if traced_inside else contextlib.nullcontext():
        dataset = source.random_map(mark)
    with jax.set_mesh(mesh):
        _, found = dataset.scan(lambda carry, x: (carry, 2 * x), 0, epoch=0)
    assert plain(found) == [[2 * x[0], 2, 2, 2 * x[3]] for x in X.tolist()]


def test_a_sharded_source_is_not_gathered(mesh):
    dataset = Dataset.from_tensor_slices(split(np.tile(X, (100, 1)), mesh, "data")).shuffle().batch(4)
    batches = Feed(dataset, seed=0, epoch=0, steps=2, mesh=mesh).next(2).batches
    program = jax.jit(lambda batches: batches.at(0)).lower(batches).compile().as_text()
    assert "[600,64]" in program and "[1200,64]" not in program


@pytest.mark.parametrize("source", [Dataset.range, on_host])
def test_sharded_batches_are_the_same_batches_and_resume(source, mesh):
    dataset = source(11).shuffle().random_map(noise).map(lambda x: (jnp.full(6, x), x)).batch(4)
    sharding, expected = NamedSharding(mesh, P("data", "model")), listed(dataset, seed=2, epoch=1)
    with jax.transfer_guard("disallow"):
        iterator = dataset.iterate(2, 1, sharding=sharding)
        found = [next(iterator)]
    resumed = dataset.iterate(sharding=sharding)
    resumed.set_state(iterator.get_state())
    found += resumed
    assert list(map(plain, found)) == expected
    assert found[0][0].sharding == sharding
    pieces = [[leaf.addressable_shards[0].data.shape for leaf in batch] for batch in found]
    assert pieces == [[(2, 3), (2,)], [(2, 3), (2,)], [(3, 3), (3,)]]


def test_a_sharding_may_be_a_device_or_name_a_kind_of_memory(mesh):
    dataset = Dataset.from_tensor_slices(split(X, mesh, "data")).batch(4)
    batch = next(dataset.iterate(sharding=OTHER))
    assert batch.devices() == {OTHER} and plain(batch) == X[:4].tolist()
    pinned = NamedSharding(Mesh(jax.devices(), ("rows",)), P("rows"), memory_kind="pinned_host")
    assert next(dataset.iterate(sharding=pinned)).sharding == pinned


def test_what_cannot_be_placed_is_refused(mesh):
    for wrong in ("auto", P("data"), NamedSharding(mesh.abstract_mesh, P("data"))):
        with pytest.raises(jf.ArgumentError, match="NamedSharding"):
            Dataset.range(4).batch(2).iterate(sharding=wrong)
    with pytest.raises(jf.DataError, match=r"name.* holds str"):
        next(Dataset.from_tensor_slices({"name": ["a", "b"]}).batch(2).iterate(sharding=mesh))


@pytest.mark.parametrize("by_default", [False, True])
def test_a_dataset_is_copied_to_another_device_once(by_default):
    dataset, copies = Dataset.from_tensor_slices(X).shuffle().batch(4), []
    with jax.default_device(OTHER if by_default else None), jax.transfer_guard("disallow"):
        for epoch in range(2):
            feed = Feed(dataset, seed=0, epoch=epoch, steps=2, mesh=None if by_default else OTHER)
            while segment := feed.next(1):
                assert {leaf.device for leaf in jax.tree.leaves(segment.batches)} == {OTHER}
                copies += [leaf for leaf in segment.batches.shared if leaf.shape == X.shape]
    assert len(copies) == 6 and len({copy.unsafe_buffer_pointer() for copy in copies}) == 1


def test_reading_threads_keep_the_default_device_and_leave_the_mesh(mesh):
    seen = set()

    def note(x):
        seen.add((threading.get_ident(), jnp.zeros(()).device))
        return x

    dataset = on_host(40).host_map(note, 2, element_spec=jf.Spec((), "int32")).batch(2).prefetch(2)
    with jax.default_device(OTHER), jax.set_mesh(mesh):
        iterator = dataset.iterate()
        assert {batch.device for batch in iterator} == {OTHER}
    threads, devices = map(set, zip(*seen, strict=True))
    assert threads - {threading.get_ident()} and devices == {OTHER}


@pytest.mark.parametrize("reader", ["iterate", "as_numpy_iterator", "index"])
def test_middle_maps_run_on_the_host_and_the_last_as_one_program_on_the_device(reader, monkeypatch):
    programs, run_tile = set(), tiled._run_tile

    def noted(chain, *arguments):
        results = run_tile(chain, *arguments)
        programs.add((len(chain.calls), jax.tree.leaves(results)[0].device))
        return results

    monkeypatch.setattr(tiled, "_run_tile", noted)
    with jax.default_device(OTHER):
        table = jax.device_put(np.arange(8) * 3, OTHER)
        middle = (
            on_host(8).map(lambda i: table[i]).host_map(lambda x: x + 1, element_spec=jf.Spec((), "int32"))
        )
        dataset = middle.map(lambda x: 2 * x).batch(4).map(jnp.cumsum)
        found = [dataset[0], dataset[1]] if reader == "index" else list(getattr(dataset, reader)())
    assert plain(found) == (2 * (3 * np.arange(8) + 1)).reshape(2, 4).cumsum(1).tolist()
    assert programs == {(1, HOST), (2, OTHER)}


def test_explain_marks_what_every_process_must_read_whole():
    def marked(dataset):
        return [line.split("(")[0] for line in dataset.explain().splitlines() if "every process" in line]

    ragged = Dataset.from_tensor_slices(jf.Ragged.from_list([[1], [2, 3]]))
    assert marked(ragged.shuffle().padded_batch(2)) == marked(on_host(4).host_map(abs).batch(2)) == []
    assert marked(ragged.host_map(abs).padded_batch(2, padded_shapes=4)) == []
    assert marked(ragged.host_map(abs).padded_batch(2)) == ["padded_batch"]
    assert marked(on_host(4).batch(2).host_map(abs)) == ["host_map"]
    assert marked(on_host(4).ignore_errors().batch(2)) == ["ignore_errors"]
    assert marked(Dataset.from_generator(lambda: range(4)).batch(2)) == ["from_generator"]


@pytest.mark.parametrize("spec", [None, jf.Spec((7,), "uint8")])
def test_explain_marks_the_maps_that_stay_on_the_host_for_lack_of_a_spec(spec):
    rows = on_host(8).host_map(lambda i: np.full(7, i, np.uint8), element_spec=spec)
    batches = rows.map(lambda x: x / 2).batch(4).map(lambda x: x + 1)
    sent = jax.tree.leaves(Feed(batches, seed=0, epoch=0, steps=1).next(1).batches)
    assert {leaf.dtype.name for leaf in sent if leaf.shape[-1:] == (7,)} == {"uint8" if spec else "float32"}
    marked = ["has an element_spec" in line for line in batches.explain().splitlines()]
    assert marked[-3:] == [spec is None, False, False] and not any(marked[:-3])
