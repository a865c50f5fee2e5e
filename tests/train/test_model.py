import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf

X = np.arange(70, dtype="f4").reshape(35, 2)
DOUBLE = jf.Model(lambda params, x: x * params, np.float32(2))


def counting(params, state, x, *, key, training):
    return x + jax.random.uniform(key) * training, state + training


def test_a_model_is_an_immutable_pytree():
    assert jax.grad(lambda model: model(X).sum())(DOUBLE).params == X.sum()
    assert DOUBLE.replace(params=3.0)(1.0) == 3
    assert DOUBLE(1.0) == 2
    with pytest.raises(AttributeError):
        DOUBLE.params = 0


def test_state_changes_only_in_the_model_returned():
    model = jf.Model.stateful(counting, {}, 0)
    outputs, trained = model.apply(0.0, key=jax.random.key(1), training=True)
    assert (outputs, trained.state, model.state) == (jax.random.uniform(jax.random.key(1)), 1, 0)
    assert model(5.0) == 5


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: jf.Model({}, len), "function and then"),
        (lambda: jf.Model(len, {"activation": jax.nn.relu}), "activation"),
        (lambda: jf.Model.stateful(counting, {}, 0).apply(0.0, training=True), "needs a key"),
        (lambda: jf.Model.stateful(lambda *_, **__: 1.0, {}, 0)(0.0), r"\(outputs, state\)"),
        (lambda: jf.Model.stateful(lambda *_, **__: (1.0, {"n": 1}), {}, {})(0.0), "structure"),
        (lambda: DOUBLE.unwrap(), "from_flax"),
        (lambda: jax.jit(DOUBLE.predict)(X), r"model\(x\)"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(jf.UsageError, match=message):
        misuse()


def test_predict_on_arrays_and_pytrees():
    for x in (X, X.tolist(), jnp.asarray(X), X[:0]):
        np.testing.assert_array_equal(DOUBLE.predict(x), 2 * np.asarray(x))
    both = jf.Model(lambda _, x: {"sum": x[0] + x[1]["b"]}, {})
    np.testing.assert_array_equal(both.predict((X, {"b": X}), batch_size=8)["sum"], 2 * X)
    np.testing.assert_array_equal(DOUBLE.predict(jf.Masked(X, np.arange(35) % 2 == 0)), 2 * X[::2])


def test_predict_on_datasets():
    rows = jf.Dataset.from_tensor_slices((X, np.arange(35)))
    for batches in (rows.batch(8), rows.batch(8, pad_remainder=True), rows.map(lambda x, y: x).batch(8)):
        np.testing.assert_array_equal(DOUBLE.predict(batches), 2 * X)
    np.testing.assert_array_equal(DOUBLE.predict(rows.repeat(), batch_size=8, steps=2), 2 * X[:16])
    with pytest.raises(jf.ArgumentError, match="endless"):
        DOUBLE.predict(rows.repeat().batch(8))
    with pytest.raises(jf.DataError, match="batch_size="):
        DOUBLE.predict(jf.Dataset.range(3))


def test_predict_ignores_text_labels():
    rows = jf.Dataset.from_tensor_slices((X, np.array(["name"] * 35)))
    np.testing.assert_array_equal(DOUBLE.predict(rows, batch_size=8), 2 * X)


def test_predict_refuses_what_would_be_wrong():
    with pytest.raises(jf.DataError, match="one number of rows"):
        DOUBLE.predict((X, X[1:]))
    with pytest.raises(jf.DataError, match="padded_batch"):
        DOUBLE.predict(jf.Ragged.from_list([[1], [2, 3]]))
    with pytest.raises(jf.DataError, match="row of output"):
        jf.Model(lambda _, x: x.sum(0), {}).predict(X)
    with pytest.raises(jf.DataError, match="jax_enable_x64"):
        DOUBLE.predict(np.array([2**32]))


def test_predict_calls_the_hooks_in_order():
    calls = []

    class Record(jf.callbacks.Callback):
        def on_predict_begin(self, logs):
            calls.append(self.model.params)

        def on_predict_batch_begin(self, batch, logs):
            calls.append(batch)

        def on_predict_batch_end(self, batch, logs):
            calls.append(logs["outputs"].shape)

        def on_predict_end(self, logs):
            calls.append("end")

    DOUBLE.predict(X, callbacks=[Record()])
    assert calls == [2, 0, (32, 2), 1, (3, 2), "end"]


def test_a_pickled_model_finds_its_classes_where_the_first_release_had_them():
    pickled = pickle.dumps(jf.Model(np.multiply, 2.0), protocol=2)
    assert pickle.loads(pickled.replace(b"train.model.model", b"train.model"))(3.0) == 6.0


def test_predict_warns_that_shuffled_rows_are_out_of_order():
    model, rows = jf.Model(lambda w, x: w * x, jnp.float32(2)), jf.Dataset.range(6)
    for shuffled in [rows.shuffle().map(abs), rows.block_shuffle(2, 2), rows.sample(np.ones(6))]:
        with pytest.warns(UserWarning, match="not in the source's order") as caught:
            assert model.predict(shuffled, batch_size=3).tolist() == (2 * shuffled.to_arrays()).tolist()
        assert caught[0].filename == __file__
    for steady in [rows.random_map(lambda key, x: x), rows.split([0.5, 0.5])[0], rows.folds(2)[0][1]]:
        assert model.predict(steady, batch_size=3).tolist() == (2 * steady.to_arrays()).tolist()
