import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf

rng = np.random.default_rng(0)
BUILDERS = [lambda seed: jf.models.mlp([6, 5, 2], seed), lambda seed: jf.models.cnn((4, 4), 2, seed)]


@pytest.mark.parametrize("build", BUILDERS)
def test_a_traced_seed_gives_the_same_model(build):
    stacked = jax.jit(jax.vmap(build))(jnp.array([3, 4]))
    for row, seed in enumerate([3, jax.random.key(4)]):
        same = jax.tree.map(lambda a, b, row=row: np.array_equal(a[row], b), stacked, build(seed))
        assert jax.tree.all(same)
    assert not np.array_equal(*stacked.params[0]["kernel"])


def test_kernels_have_the_variance_that_relu_needs():
    first, second, last = (np.asarray(layer["kernel"]) for layer in jf.models.mlp([200] * 4).params)
    assert (first.var() * 200, last.var() * 200) == pytest.approx((2, 1), rel=0.03)
    assert abs(first.mean()) < 2e-3
    for a, b in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02


def with_biases(model):
    return jax.tree.map(lambda leaf: np.asarray(leaf) + rng.normal(0, 0.1, leaf.shape).astype("f4"), model)


def test_mlp_against_numpy():
    model, x = with_biases(jf.models.mlp([6, 5, 2])), rng.integers(0, 9, (4, 2, 3), "u1")
    a, b = model.params
    expected = np.maximum(x.reshape(4, 6) @ a["kernel"] + a["bias"], 0) @ b["kernel"] + b["bias"]
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-5)


def textbook_cnn(layers, x):
    for layer in layers[:2]:
        padding = [(1, 1 + size % 2) for size in x.shape[1:3]]
        x = jax.lax.conv_general_dilated(
            x, layer["kernel"], (1, 1), padding, None, None, ("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + layer["bias"][None, None, None])
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = jax.nn.relu(x.reshape(len(x), -1) @ layers[2]["kernel"] + layers[2]["bias"][None])
    return x @ layers[3]["kernel"] + layers[3]["bias"][None]


@pytest.mark.parametrize("shape", [(8, 8, 1), (7, 10, 3)])
def test_cnn_and_its_gradient_against_the_textbook_form(shape):
    model, x = with_biases(jf.models.cnn(shape, 3)), rng.normal(size=(2, *shape)).astype("f4")
    found = jax.jit(jax.value_and_grad(lambda p: jnp.sin(model.replace(params=p)(x.reshape(2, -1))).sum()))
    expected = jax.jit(jax.value_and_grad(lambda p: jnp.sin(textbook_cnn(p, x)).sum()))
    for a, b in zip(*(jax.tree.leaves(f(model.params)) for f in (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: jf.models.mlp([4]), "from input to output"),
        (lambda: jf.models.mlp([4, 0]), "at least 1"),
        (lambda: jf.models.mlp([4, 2])(np.zeros(4)), "Batch the data"),
        (lambda: jf.models.mlp([4, 2])({"x": np.zeros((1, 4))}), "not a dict"),
        (lambda: jf.models.cnn(28, 10), "height, width"),
        (lambda: jf.models.cnn((8, 8, 3), 10)(np.zeros((1, 3, 8, 8))), r"shape \(8, 8, 3\)"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(jf.Error, match=message):
        misuse()


@pytest.mark.slow
def test_mlp_reaches_87_percent_on_fashion_mnist(fashion_mnist):
    train, test = (part.map(lambda x, y: (x / 255, y)) for part in jf.io.read_mnist(fashion_mnist))
    sgd = optax.sgd(optax.linear_schedule(0.05, 0, 3 * 469), momentum=0.9)
    trainer = jf.Trainer(sgd, optax.softmax_cross_entropy_with_integer_labels, {"hit": jf.metrics.Accuracy()})
    run = trainer.fit(jf.models.mlp([784, 128, 256, 10]), train, batch_size=128, epochs=3, verbose=0)
    assert trainer.evaluate(run.model, test, batch_size=1000, verbose=0)["hit"] > 0.87
