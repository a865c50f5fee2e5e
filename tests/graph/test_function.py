from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf

W = np.arange(6, dtype=np.float32).reshape(3, 2) / 10
ROWS = jf.Spec((None, 3), "float32")


def rows(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 3)).astype(np.float32)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.fixture(scope="module")
def layer():
    return jf.trace(lambda x: jnp.tanh(x @ W), ROWS)


def test_python_runs_once_for_every_size_and_transformation():
    calls = []

    def centre(x):
        calls.append(x.shape)
        return (x - x.sum(0, keepdims=True) / x.shape[0]).reshape(-1)

    f = jf.trace(centre, ROWS)
    for count in (1, 2, 7):
        close(f(rows(count)), (rows(count) - rows(count).mean(0)).ravel())
    jax.jit(f)(rows(3))
    jax.grad(lambda x: f(x)[0])(rows(3))
    jax.vmap(f)(rows(6).reshape(2, 3, 3))
    assert len(calls) == 1


def test_names_and_partial_feeds():
    f = jf.trace(lambda x, y: {"double": 2 * x, "sum": x + y, "count": jnp.float32(y.shape[0])}, ROWS, ROWS)
    x, y = rows(2), rows(2, 1)
    assert f.inputs == {"x": ROWS, "y": ROWS}
    assert f.outputs == ("count", "double", "sum")
    close(f.run({"x": x}, "double"), 2 * x)
    total, count = f.run({"x": x, "y": y}, ["sum", "count"])
    close(total, x + y)
    assert count == 2
    close(f(x, y=y)["sum"], x + y)
    with pytest.raises(jf.ArgumentError, match="'sum' needs a value for 'y'"):
        f.run({"x": x}, "sum")
    with pytest.raises(jf.ArgumentError, match="'count' needs a value"):
        f.run({}, "count")


@pytest.mark.parametrize("spec", [ROWS, rows(2)])
def test_only_what_is_fetched_is_computed(spec):
    f = jf.trace(lambda x: {"cheap": x + 1, "costly": jnp.sin(x)}, spec)
    program = lambda name: jax.jit(lambda x: f.run({"x": x}, name)).lower(rows(2)).as_text()  # noqa: E731
    assert "sine" in program("costly")
    assert "sine" not in program("cheap")


def test_structures():
    class Pair(NamedTuple):
        low: jax.Array
        high: jax.Array

    f = jf.trace(lambda d: Pair(d["a"].min(), d["b"].max()), {"a": ROWS, "b": jf.Spec((), "int32")})
    assert f.outputs == ("low", "high")
    assert f({"a": [[1, 2, 3]], "b": 4}) == Pair(1, 4)
    assert jf.trace(lambda *xs: xs[::-1], ROWS, ROWS).outputs == ("output_0", "output_1")
    with pytest.raises(jf.DataError, match="must be like"):
        f({"a": rows(1)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.run({"z": rows(1)}, "output"), "no input 'z'.* 'x'"),
        (lambda f: f.run({"x": rows(1)}, "outpt"), "Did you mean 'output'"),
        (lambda f: f(np.zeros((2, 4), np.float32)), r"shape \(None, 3\), not \(2, 4\)"),
        (lambda f: f(rows(1)[0]), "add the batch axis"),
        (lambda f: f(np.zeros((2, 3), np.int32)), "dtype float32, not int32"),
        (lambda f: f("text"), "dtype float32"),
        (lambda f: f(rows(0)), "empty"),
        (lambda f: f(rows(1), rows(1)), "given 2 inputs"),
        (lambda f: f(rows(1), x=rows(1)), "both by position and by name"),
        (lambda f: f.run(rows(1), "output"), "dict of feeds"),
        (lambda f: f.replace(params={"w0": np.zeros(2, np.float32)}), r"shape \(3, 2\)"),
        (lambda f: f.as_model(trainable="head/*"), "The weights are: 'w0'"),
        (lambda f: f.to("cpu"), "jax.devices"),
    ],
)
def test_mistakes_say_what_exists(layer, call, message):
    with pytest.raises(jf.Error, match=message):
        call(layer)


def test_inputs_must_agree_on_an_open_size():
    with pytest.raises(jf.DataError, match="size 3 along axis 0, but another input has 2"):
        jf.trace(jnp.add, ROWS, ROWS)(rows(2), rows(3))


def test_python_integers_must_fit():
    with pytest.raises(jf.DataError, match="do not fit uint8"):
        jf.trace(lambda x: x, jf.Spec((), "uint8"))(300)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "traced value in Python"),
        (lambda x: [x[i] for i in range(x.shape[0])], "open size"),
        (lambda x: "label", "must return arrays"),
        (lambda x, y: x, "one spec for each parameter"),
    ],
)
def test_what_cannot_be_traced(fn, message):
    with pytest.raises(jf.Error, match=message):
        jf.trace(fn, ROWS)


def test_later_changes_to_a_closed_over_array_do_not_reach_it():
    scale = np.ones((1, 3), np.float32)
    f = jf.trace(lambda x: x * scale, ROWS)
    scale[:] = 5
    close(f(rows(2)), rows(2))


def test_transformations_match_the_plain_function(layer):
    x = rows(12).reshape(3, 4, 3)

    def under(f):
        total = lambda x: f(x).sum()  # noqa: E731
        return [
            jax.vmap(f)(x),
            jax.vmap(jax.vmap(f))(x[:, :, None]),
            jax.vmap(jax.grad(total))(x),
            jax.grad(lambda x: jax.vmap(total)(x).sum())(x),
            jax.grad(lambda x: jax.grad(total)(x).sum())(x[0]),
        ]

    for actual, expected in zip(under(layer), under(lambda x: jnp.tanh(x @ W)), strict=True):
        close(actual, expected)


def test_it_is_a_pytree_of_its_weights(layer):
    x = rows(4)
    gradient = jax.jit(jax.grad(lambda f: f(x).sum()))(layer)
    close(gradient.params["w0"], jax.grad(lambda w: jnp.tanh(x @ w).sum())(W))
    close(layer.replace(params={"w0": 2 * W})(x), np.tanh(x @ (2 * W)))


def test_gradient_beside_integer_inputs_and_outputs():
    f = jf.trace(lambda x, n: (x * n[:, None], x.argmax(1)), ROWS, jf.Spec((None,), "int32"))
    close(jax.grad(lambda x: f(x, np.array([2, 3]))[0].sum())(rows(2)), [[2] * 3, [3] * 3])


def test_a_device_and_a_mesh(layer):
    device = jax.devices()[2]
    assert layer.to(device)(rows(2)).devices() == {device}
    spread = layer.to(jax.make_mesh((2, 2), ("a", "b")))
    assert {shard.data.shape for shard in spread(rows(8)).addressable_shards} == {(2, 2)}
    for count in (8, 5):
        close(spread(rows(count)), np.tanh(rows(count) @ W))


def test_dataset_map_and_predict(layer):
    x, expected = rows(10), np.tanh(rows(10) @ W)
    data = jf.Dataset.from_tensor_slices(x)
    close(np.concatenate(list(data.batch(4).map(layer))), expected)
    close(data.map(jf.trace(lambda row: jnp.tanh(row @ W), x[0])).to_arrays(), expected)
    close(data.map(lambda row: layer(row[None])[0]).to_arrays(), expected)
    close(layer.predict(x, batch_size=4), expected)


def test_training(layer):
    x = rows(64)
    target = np.tanh(x @ -W)
    run = jf.Trainer(optax.adam(0.05), optax.l2_loss).fit(layer.as_model(), (x, target), epochs=60, verbose=0)
    np.testing.assert_allclose(layer.replace(params=run.model.params).params["w0"], -W, atol=0.02)


def test_summary(layer):
    assert layer.summary().splitlines() == [
        "inputs:",
        "  x  Spec((None, 3), float32)",
        "outputs:",
        "  output  Spec((None, 2), float32)",
        "weights: 6 in 1 arrays",
    ]
