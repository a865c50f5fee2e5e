"""A dataset is a value, and its functions are traced once."""

import collections
import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset
from tests.data.pipelines import X, Y, listed, stream


def total(dataset, **run):
    return dataset.reduce(0.0, lambda carry, x: carry + x.sum(), **run)


def test_arrays_and_closed_over_arrays_are_arguments():
    table, weights = np.arange(5000.0), jnp.ones(5000)
    dataset = Dataset.from_tensor_slices(np.arange(5000)).map(lambda i: jnp.asarray(table)[i] * weights[i])
    assert [leaf.shape for leaf in jax.tree.leaves(dataset)] == [(5000,)] * 3
    assert len(jax.jit(total).lower(dataset).as_text()) < 20_000
    assert jax.jit(total)(dataset) == table.sum()


def test_later_changes_to_the_arrays_do_not_reach_a_dataset():
    rows, offset = np.zeros((64, 16), np.float32), np.ones(16, np.float32)

    def shift(row):
        return row + offset

    dataset = Dataset.from_tensor_slices(rows).map(shift)
    rows += 5
    offset = offset * 7
    assert total(dataset) == 64 * 16
    assert total(dataset.map(shift)) == 8 * 64 * 16


def test_grad_and_vmap_pass_through():
    def loss(x, scale):
        squares = Dataset.from_tensor_slices(x).shuffle().map(lambda row: scale * row**2)
        return total(squares.filter(lambda row: row[0] > 0).batch(3, True), seed=0)

    by_x, by_scale = jax.jit(jax.grad(loss, (0, 1)))(X, 0.5)
    np.testing.assert_allclose(by_x, X * (X[:, :1] > 0))
    np.testing.assert_allclose(by_scale, (X[1:] ** 2).sum())
    gradient = jax.grad(total)(Dataset.from_tensor_slices(X).map(jnp.square).batch(4))
    np.testing.assert_allclose(jax.tree.leaves(gradient)[0], 2 * X)
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf, 2 * leaf]), Dataset.from_tensor_slices(X).batch(4))
    assert jax.vmap(total)(stacked).tolist() == [X.sum(), 2 * X.sum()]


def test_concrete_data_keeps_its_length_when_filtered_inside_jit():
    assert jax.jit(lambda: Dataset.range(10).filter(lambda x: x > 6).to_arrays())().tolist() == [7, 8, 9]


@pytest.mark.parametrize(
    "source", [Dataset.range(10), Dataset.from_source(np.arange(10))], ids=["device", "host"]
)
def test_a_function_runs_once_for_each_shape(source):
    seen = collections.Counter()

    def noting(name, result=lambda x: x):
        def function(*arguments):
            seen[name, arguments[-1].shape] += 1
            return result(arguments[-1])

        return function

    dataset = (
        source.shuffle()
        .map(noting("map"))
        .random_map(noting("random"))
        .filter(noting("filter", lambda x: x < 9))
    )
    dataset = dataset.flat_map(noting("flat", Dataset.from_tensors)).batch(4).map(noting("batch"))
    assert len(seen) == 5
    for epoch in range(2):
        assert len(list(dataset.iterate(epoch=epoch))) == len(listed(dataset.skip(0), seed=epoch)) == 3
    assert seen.pop(("batch", (1,))) == 1
    assert list(seen.values()) == [1] * 5


def test_the_keras_way_of_batching_computes_each_permutation_once_and_shares_the_arrays():
    x, calls = np.zeros((1003, 500), np.float32), []
    x[:, 0] = np.arange(1003)

    def permutation(key, _):
        jax.debug.callback(lambda: calls.append(1))
        return jax.random.permutation(key, 1003)

    indices = (
        Dataset.range(2).random_map(permutation).flat_map(lambda p: Dataset.from_tensor_slices(p).batch(10))
    )
    dataset = Dataset.zip(indices, Dataset.from_tensors((x, x[:, 0])).repeat()).map(
        lambda i, d: (d[0][i], d[1][i])
    )
    labels = [y for _, y in dataset.with_options(jf.Options(chunk_bytes=10**5)).as_numpy_iterator()]
    jax.effects_barrier()
    assert len(calls) == 2
    assert [len(y) for y in labels] == ([10] * 100 + [3]) * 2 and len(dataset) == 202
    first, second = np.concatenate(labels).reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(1003)) and (first != second).any()
    program = jax.jit(lambda d: d.reduce(0.0, lambda c, b: c + b[0].sum(), seed=0)).lower(dataset).compile()
    assert program.memory_analysis().temp_size_in_bytes < x.nbytes


def test_eager_mode_hands_over_real_values():
    seen = []

    def halve(x):
        seen.append(int(x))
        return x // 2 if x % 2 == 0 else x

    eager = (
        Dataset.range(4).with_options(jf.Options(eager=True)).map(halve).filter(lambda x: bool(x)).batch(2)
    )
    assert listed(eager) == [[1, 1], [3]]
    assert seen == [0, 1, 2, 3]
    assert eager.element_spec == jf.Spec((None,), np.int32)


def test_a_named_tuple_or_dict_is_passed_whole():
    Pair = collections.namedtuple("Pair", "x y")
    assert listed(Dataset.from_tensor_slices(Pair(X, Y)).map(lambda pair: pair.y)) == Y.tolist()
    assert (
        listed(Dataset.from_tensor_slices(X, Y).map(lambda x, y: {"y": y}).map(lambda d: d["y"]))
        == Y.tolist()
    )


def test_weak_types_do_not_leak_into_later_stages():
    dataset = Dataset.range(2).map(lambda x: 2.0).map(lambda x: x * jnp.ones((), jnp.float16))
    assert dataset.element_spec.dtype == dataset[0].dtype == np.float32


def test_keys_can_be_elements():
    keys = jax.random.split(jax.random.key(0), 3)
    dataset = Dataset.from_tensor_slices(keys).batch(2)
    assert [len(batch) for batch in dataset] == [2, 1]
    assert listed(dataset.unbatch().map(jax.random.key_data)) == jax.random.key_data(keys).tolist()


def test_specs_are_as_specific_as_they_can_be():
    pairs = Dataset.from_tensor_slices(X, Y)
    assert pairs.batch(5).element_spec == (jf.Spec((5, 3), "float32"), jf.Spec((5,), "int32"))
    assert (
        pairs.batch(4).element_spec[0]
        == stream(pairs).batch(5).element_spec[0]
        == jf.Spec((None, 3), "float32")
    )
    assert stream(pairs).batch(3).map(lambda x, y: x.T).element_spec == jf.Spec((3, None), "float32")
    assert Dataset.from_tensors(X).concatenate(Dataset.from_tensors(X[:4])).element_spec.shape == (None, 3)
    assert "batch(4)" in pairs.shuffle().batch(4).explain() and "10 elements" in repr(pairs)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_pipelines_lower_for_accelerators(platform):
    images = (
        Dataset.from_tensor_slices(X).shuffle().repeat().random_map(lambda key, x: x + jax.random.normal(key))
    )
    dataset = images.filter(lambda x: x[0] > 3).shuffle(4).batch(2).unbatch().take(9)
    leaves, structure = jax.tree.flatten(dataset)
    run = jax.jit(lambda leaves, epoch: total(structure.unflatten(leaves), epoch=epoch))
    exported = jax.export.export(run, platforms=[platform])(leaves, 0)
    assert exported.platforms == (platform,) and "callback" not in exported.mlir_module()


def is_long(n):
    return n > 3 and n < 9


TEN = Dataset.range(10)
MISTAKES = [
    (
        lambda: TEN.filter(is_long),
        jf.TraceError,
        r"(?s)filter\(is_long\).*test_tracing.py, line \d+.*host_map",
    ),
    (lambda: TEN.map(lambda x: np.sin(x)), jf.TraceError, "jax.numpy"),
    (lambda: TEN.map(lambda x, y: x), jf.TraceError, "on an element like"),
    (lambda: TEN.map(lambda x: None), jf.TraceError, "returned None"),
    (lambda: TEN.filter(lambda x: x), jf.TraceError, "one boolean"),
    (lambda: TEN.flat_map(lambda x: x), jf.UsageError, "must return a Dataset"),
    (lambda: TEN.batch(4, pad_remainder=True).map(jnp.sum), jf.TraceError, "mask"),
    (lambda: Dataset.from_tensor_slices(np.array([2**32])), jf.DataError, "jax_enable_x64"),
    (lambda: Dataset.from_tensor_slices([2**70]), jf.DataError, "jax_enable_x64"),
    (lambda: Dataset.range(2**31, 2**31 + 2), jf.DataError, "jax_enable_x64"),
    (lambda: Dataset.range(-(2**31), 2**31), jf.ArgumentError, "at most 2147483647"),
    (lambda: list(TEN.repeat().enumerate().skip(2**31 - 2).take(3)), jf.DataError, "jax_enable_x64"),
    (lambda: Dataset.from_tensor_slices(X, Y[:3]), jf.DataError, r"\[0\] has 10.*\[1\] has 3"),
    (lambda: Dataset.from_tensor_slices([[1], [1, 2]]), jf.DataError, "Ragged"),
    (lambda: Dataset.from_tensor_slices(3), jf.DataError, "from_tensors"),
    (lambda: TEN.concatenate(TEN.map(lambda x: x / 2)), jf.DataError, "dtype"),
    (lambda: TEN.batch(0), jf.ArgumentError, "at least 1"),
    (lambda: TEN.batch(2.0), jf.UsageError, "integer"),
    (lambda: TEN.shard(2, 2), jf.ArgumentError, "below num_shards"),
    (lambda: TEN.unbatch(), jf.DataError, "rows"),
    (lambda: list(TEN.batch(4).batch(3)), jf.DataError, "cannot be stacked"),
    (lambda: TEN[10], jf.OutOfRangeError, "10 elements"),
    (lambda: stream(TEN)[0], jf.UsageError, "take_while"),
    (lambda: len(TEN.repeat()), jf.UsageError, "INFINITE"),
    (lambda: TEN.repeat().to_arrays(), jf.UsageError, "take"),
    (lambda: total(TEN.repeat()), jf.UsageError, "take"),
    (lambda: TEN.reduce(max, 0), jf.UsageError, r"reduce\(initial, f\)"),
    (lambda: TEN.scan(0, divmod), jf.UsageError, r"scan\(f, initial\)"),
    (lambda: total(stream(TEN).batch(4)), jf.UsageError, "drop_remainder"),
    (lambda: jax.jit(lambda d: list(d))(TEN), jf.UsageError, "reduce"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES)
def test_mistakes_are_explained(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()


def test_cardinalities():
    assert TEN.map(lambda x: x, num_parallel_calls=-1).cardinality() == 10
    assert TEN.repeat().cardinality() == jf.INFINITE
    assert TEN.repeat().filter(lambda x: True).cardinality() == jf.UNKNOWN
    assert TEN.repeat().filter(lambda x: True).repeat().cardinality() == jf.UNKNOWN
    assert Dataset.range(2**30).repeat(8).cardinality() == 2**33
    assert listed(Dataset.range(2**30).repeat(8).skip(2**33 - 2)) == [2**30 - 2, 2**30 - 1]
    assert listed(Dataset.range(2**31 - 1).batch(1000)[-1:].unbatch())[-1] == 2**31 - 2
    assert listed(Dataset.range(-(2**31), 2**31, 2**31 + 5)) == [-(2**31), 5]
    assert TEN.repeat()[10**9 + 3] == 3


@pytest.mark.parametrize("source", [TEN, Dataset.from_source(np.arange(10))], ids=["device", "host"])
def test_an_endless_filter_that_rejects_everything_raises(source):
    once = source.concatenate(source.map(lambda x: x * 0).repeat()).with_options(
        jf.Options(max_rejections=50)
    )
    for dataset in (
        once.filter(lambda x: x > 7),
        once.flat_map(lambda x: Dataset.from_tensors(x).take(x // 8)),
    ):
        iterator = dataset.repeat().as_numpy_iterator()
        assert [next(iterator), next(iterator)] == [8, 9]
        with pytest.raises(jf.DataError, match="max_rejections"):
            next(iterator)


def test_under_jit_a_stalled_filter_ends():
    never = TEN.repeat().filter(lambda x: x < 0).with_options(jf.Options(max_rejections=50))
    assert not jax.jit(lambda d: d.next(d.init())[2])(never)
    with pytest.raises(jf.DataError, match="50 elements in a row"):
        total(never.take(1))


def test_64_bit_mode():
    with jax.enable_x64(True):
        dataset = (
            Dataset.range(2**40, 2**40 + 300).shuffle().repeat().enumerate().filter(lambda i, x: x % 2 == 0)
        )
        wide = (
            dataset.shuffle(5)
            .batch(2)
            .unbatch()
            .take(4)
            .flat_map(lambda i, x: Dataset.range(2).map(lambda j: x))
        )
        values = listed(wide)
        assert wide.reduce(0, jnp.add, seed=0) == sum(values)
    narrow = (
        Dataset.range(300).shuffle().repeat().enumerate().filter(lambda i, x: x % 2 == 0).shuffle(5).take(4)
    )
    assert values[::2] == [2**40 + x for _, x in listed(narrow)]


def test_a_closed_over_id_does_not_wrap():
    ids = np.array([1, 2**32 + 5])
    with pytest.raises(jf.DataError, match=r"(?s)the array ids holds 4294967301.*jax_enable_x64"):
        jf.Dataset.range(2).map(lambda row: jnp.asarray(ids)[row])
    reduced = jf.Dataset.range(2).map(lambda row: jnp.asarray(ids % 10)[row])
    assert reduced.to_arrays().tolist() == [1, 1]


def test_next_refuses_what_is_not_its_state():
    numbers = jf.Dataset.range(5)
    stream = numbers.repeat().filter(lambda x: x > 1)
    for dataset, state in [(numbers, stream.init()), (stream, numbers.init()), (stream, None)]:
        with pytest.raises(jf.UsageError, match=r"dataset\.init\(\)"):
            dataset.next(state)


def test_a_configuration_that_holds_a_dataset_can_be_copied():
    copied = copy.deepcopy({"data": jf.Dataset.range(3).map(lambda x: x + 1)})
    assert copied["data"].to_arrays().tolist() == [1, 2, 3]
