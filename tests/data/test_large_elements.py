"""Wide rows and large batches, which a CPU computes in kernels of their own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf

X = np.random.default_rng(0).integers(0, 9, (40, 32, 32)).astype(np.float32)


def doubled(rows):
    return jf.Dataset.from_tensor_slices(rows).map(lambda row: 2 * row).batch(16)


@pytest.mark.parametrize("keep", [None, lambda batch: batch.sum() > 0], ids=["counted", "filtered"])
def test_reduce_and_its_gradient(keep):
    def total(rows):
        dataset = doubled(rows).filter(keep) if keep else doubled(rows)
        return dataset.reduce(0.0, lambda total, batch: total + (batch * batch).sum())

    value, gradient = jax.jit(jax.value_and_grad(total))(X)
    assert value == (4 * X * X).sum()
    np.testing.assert_array_equal(gradient, 8 * X)


def test_a_batch_may_hold_keys():
    rows = jf.Dataset.from_tensor_slices(X).random_map(lambda key, row: (key, row))
    batches = rows.batch(8)
    _, found = batches.scan(lambda carry, batch: (carry, jax.random.key_data(batch[0])), 0, epoch=0)
    np.testing.assert_array_equal(found, [jax.random.key_data(keys) for keys, _ in batches.iterate(epoch=0)])


def test_a_constant_beside_the_batch_is_not_copied():
    table = jnp.ones((1000, 1000))
    pairs = jf.Dataset.zip(jf.Dataset.range(9).map(lambda i: 2 * i), jf.Dataset.from_tensors(table).repeat())
    total = jax.jit(lambda pairs: pairs.reduce(0.0, lambda total, pair: total + pair[1][pair[0]].sum()))
    assert total(pairs) == 9000
    assert total.lower(pairs).compile().memory_analysis().temp_size_in_bytes < table.nbytes / 2


def test_training_on_a_mesh_matches_one_device():
    labelled = jf.Dataset.from_tensor_slices(X, np.arange(40) % 3).map(lambda x, y: (x / 9, y)).batch(16)

    def trained(mesh):
        trainer = jf.Trainer(optax.sgd(0.01), optax.softmax_cross_entropy_with_integer_labels)
        return trainer.fit(jf.models.mlp([1024, 3]), labelled, mesh=mesh, verbose=False).model.params

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), trained("auto"), trained(None))


@pytest.mark.parametrize("mesh, rows", [(None, 8201), ("auto", 8203)])
def test_evaluating_large_arrays_leaves_them_on_the_host(mesh, rows):
    rng = np.random.default_rng(0)
    x, y, weights = rng.random((rows, 1024)), rng.integers(0, 3, rows), rng.random(rows)
    model, shapes = jf.models.mlp([1024, 3]), []

    class Watch(jf.callbacks.Callback):
        def on_test_begin(self, *_):
            shapes.extend(array.shape for array in jax.live_arrays())

    loss = optax.softmax_cross_entropy_with_integer_labels
    trainer = jf.Trainer(optax.sgd(0.01), loss)
    scores = trainer.evaluate(model, (x, y, weights), callbacks=[Watch()], mesh=mesh, verbose=False)
    on_device = trainer.evaluate(
        model, jf.Dataset.from_tensor_slices(x, y, weights), batch_size=32, verbose=False
    )
    assert scores == pytest.approx(on_device, rel=1e-5)
    assert shapes and x.shape not in shapes
