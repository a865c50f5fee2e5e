import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf
from tests.train.cases import (
    assert_close,
    blobs,
    classifier,
    cross_entropy,
    linear,
    linear_model,
    noisy_model,
    numpy_losses,
    plain_loop,
)

TRAINER = classifier(optax.sgd(0.1))
X, Y = blobs(12)
WEIGHT = np.arange(12, dtype=np.float32) % 4


def loss_of(loss, model, batch):
    trainer = jf.Trainer(optax.sgd(0.1), loss)
    return trainer.result(jax.jit(trainer.test_step)(model, batch))["loss"]


def weighted(params, x, y, weight):
    return (weight * cross_entropy(linear(params, x), y)).sum() / weight.sum()


def test_sample_and_class_weights():
    model = linear_model()
    run = TRAINER.fit(model, (X, Y, WEIGHT), class_weight={1: 3.0}, validation_data=(X, Y, WEIGHT), verbose=0)
    trail, losses = plain_loop(
        optax.sgd(0.1), model.params, [(X, Y, WEIGHT * np.where(Y == 1, 3, 1))], weighted
    )
    assert_close((run.model.params, run.history["loss"]), (trail[0], losses))
    assert_close(run.history["accuracy"], [np.average(np.asarray(model(X)).argmax(-1) == Y, weights=WEIGHT)])
    assert_close(run.history["val_loss"], [np.average(numpy_losses(trail[0], X, Y), weights=WEIGHT)])


@pytest.mark.parametrize(
    ("loss", "outputs", "targets", "labels"),
    [
        (optax.softmax_cross_entropy, 3, np.eye(3, dtype=np.float32)[Y], Y),
        (optax.sigmoid_binary_cross_entropy, 1, np.float32(Y == 1), Y == 1),
    ],
)
def test_class_weights_on_one_hot_and_binary_targets(loss, outputs, targets, labels):
    trainer, model = jf.Trainer(optax.sgd(0.1), loss), linear_model(outputs)
    by_class = trainer.fit(model, (X, targets), class_weight={0: 0.5, 1: 4}, verbose=0)
    by_row = trainer.fit(model, (X, targets, np.array([0.5, 4, 1])[labels.astype(int)]), verbose=0)
    assert_close(by_class.model, by_row.model)


def test_padded_targets_and_token_weights():
    model = jf.Model(lambda params, x: jax.vmap(linear, (None, 0))(params, x), linear_model().params)
    x, y, length = X.reshape(3, 4, 4), Y.reshape(3, 4), np.array([4, 1, 0])
    real = np.arange(4) < length[:, None]
    losses, padded = numpy_losses(model.params, x, y), jf.Padded(np.where(real, y, -100), length)
    rows = np.array([1.0, 3.0, 5.0])
    assert loss_of(cross_entropy, model, (x, padded)) == pytest.approx(losses[real].mean())
    assert loss_of(cross_entropy, model, (x, padded.data, real)) == pytest.approx(losses[real].mean())
    expected = np.average(losses, weights=real * rows[:, None])
    assert loss_of(cross_entropy, model, (x, padded, rows)) == pytest.approx(expected)
    assert np.isfinite(jax.jit(TRAINER.gradients)(model, (x, padded))["w"]).all()


def test_entries_of_weight_zero_do_no_harm():
    trainer, model = jf.Trainer(optax.sgd(0.1), optax.squared_error), linear_model(1)
    gradients = jax.jit(trainer.gradients)
    gappy = np.where(WEIGHT == 0, np.nan, X[:, 0])
    assert_close(gradients(model, (X, gappy, WEIGHT)), gradients(model, (X, X[:, 0], WEIGHT)))
    assert not gradients(model, (X, gappy, 0 * WEIGHT))["w"].any()


def test_padded_rows_change_nothing_and_never_reach_batch_norm():
    rows = jf.Dataset.from_tensor_slices(X, Y)
    short, padded = (
        TRAINER.fit(linear_model(), rows.batch(8, pad_remainder=pad), verbose=0) for pad in (False, True)
    )
    assert_close((padded.model, padded.history), (short.model, short.history))
    with pytest.raises(jf.UsageError, match="pad_remainder"):
        TRAINER.fit(noisy_model(), rows.batch(8, pad_remainder=True))
    scores = TRAINER.evaluate(noisy_model(), rows.batch(8, pad_remainder=True), verbose=0)
    assert scores["loss"] == pytest.approx(numpy_losses(linear_model().params, X, Y).mean())


def test_several_inputs_and_outputs():
    def apply(params, x):
        outputs = linear(params, x["a"] + x["b"])
        return {"kind": outputs, "size": outputs[:, :1]}

    model = jf.Model(apply, linear_model().params)
    losses = {"kind": cross_entropy, "size": optax.squared_error}
    trainer = jf.Trainer(optax.sgd(0.1), losses, {"accuracy": jf.metrics.Accuracy(output="kind")})
    data = ({"a": X / 2, "b": X / 2}, {"kind": Y, "size": X[:, 0]}, {"kind": WEIGHT, "size": np.ones(12)})
    outputs = np.asarray(linear(model.params, X))
    kind, size = (
        np.average(numpy_losses(model.params, X, Y), weights=WEIGHT),
        np.mean((outputs[:, 0] - X[:, 0]) ** 2),
    )
    accuracy = np.average(outputs.argmax(-1) == Y, weights=WEIGHT)
    expected = {"loss": kind + size, "kind_loss": kind, "size_loss": size, "accuracy": accuracy}
    assert trainer.evaluate(model, data, batch_size=5, verbose=0) == pytest.approx(expected)

    def both(params):
        return weighted(params, X, Y, WEIGHT) + jnp.mean((linear(params, X)[:, 0] - X[:, 0]) ** 2)

    assert_close(jax.jit(trainer.gradients)(model, data), jax.jit(jax.grad(both))(model.params))


@pytest.mark.parametrize("promotion", ["allow", "raise"])
@pytest.mark.parametrize(
    "loss",
    [
        optax.squared_error,
        lambda out, y: (out - y) ** 2,
        lambda out, y: jnp.mean((out - y) ** 2),
        lambda out, y: (out.reshape(-1) - y.reshape(-1)) ** 2,
    ],
)
def test_a_column_of_outputs_meets_a_row_of_targets_one_to_one(loss, promotion):
    column = linear_model(1)
    row = jf.Model(lambda params, x: linear(params, x)[:, 0], column.params)
    expected = pytest.approx(np.mean((np.asarray(row(X)) - X[:, 0]) ** 2))
    with jax.numpy_rank_promotion(promotion):
        assert loss_of(loss, column, (X, X[:, 0])) == expected
        assert loss_of(loss, row, (X, X[:, :1])) == expected


def test_a_column_of_labels_is_labels():
    expected = numpy_losses(linear_model().params, X, Y).mean()
    assert loss_of(cross_entropy, linear_model(), (X, Y[:, None])) == pytest.approx(expected)


def test_a_wrong_broadcast_is_refused_and_a_square_loss_is_not():
    with jax.numpy_rank_promotion("allow"):
        with pytest.raises(jf.DataError, match=r"broadcast.*\(12, 12\)"):
            loss_of(lambda out, y: (out[:, :1] - y) ** 2, linear_model(), (X, X[:, 0]))
        with pytest.raises(jf.DataError, match=r"broadcast.*\(3, 3\)"):
            loss_of(lambda out, y: (out - y) ** 2, linear_model(), (X[:3], X[:3, 0]))
    expected = np.mean((np.asarray(linear_model(4)(X[:4])) - X[:4]) ** 2)
    assert loss_of(optax.squared_error, linear_model(4), (X[:4], X[:4])) == pytest.approx(expected)


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_is_named(label, tmp_path):
    trainer, y = jf.Trainer(optax.sgd(0.1), cross_entropy), np.where(np.arange(12) == 9, label, Y)
    checkpoint = jf.Checkpoint(tmp_path, every_steps=1, keep=None)
    for call in (
        lambda: trainer.fit(linear_model(), (X, y), batch_size=4, shuffle=False, checkpoint=checkpoint),
        lambda: trainer.evaluate(linear_model(), (X, y)),
        lambda: trainer.step(trainer.init(linear_model()), (X, y)),
        lambda: trainer.gradients(linear_model(), (X, y)),
    ):
        with pytest.raises(jf.DataError, match=f"label {label} is out of range.*3 classes"):
            call()
    assert len(list(tmp_path.iterdir())) == 2
    assert np.isnan(jax.jit(trainer.step)(trainer.init(linear_model()), (X, y))[1]["loss"])


def test_binary_labels_are_checked_and_counts_are_not_labels():
    with pytest.raises(jf.DataError, match="label 2"):
        loss_of(optax.sigmoid_binary_cross_entropy, linear_model(1), (X, Y))
    expected = np.mean((np.asarray(linear_model(1)(X))[:, 0] - 5 * Y) ** 2)
    assert loss_of(optax.squared_error, linear_model(1), (X, 5 * Y)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: loss_of(lambda out, y: out.mean(), linear_model(), (X, Y, WEIGHT)), "scalar"),
        (lambda: loss_of(lambda out, y: out.mean(), linear_model(), jf.Masked((X, Y), Y > 0)), "scalar"),
        (lambda: loss_of(cross_entropy, linear_model(), (X, Y, WEIGHT[:3])), "leading axes"),
        (lambda: loss_of(optax.squared_error, linear_model(), (X, X)), r"float32\[12, 3\].*float32\[12, 4\]"),
        (lambda: loss_of({"a": cross_entropy}, linear_model(), (X, Y)), "output 'a'"),
        (lambda: TRAINER.fit(linear_model(), (X, Y), class_weight={3: 1.0}), "label 3"),
        (lambda: TRAINER.fit(linear_model(), (X, Y), class_weight={0: -1.0}), "negative"),
        (lambda: TRAINER.fit(linear_model(), (X, Y), class_weight=[1, 2]), "dict"),
        (
            lambda: jf.Trainer(optax.sgd(0.1), objective=lambda *a, **k: 0.0).fit(linear_model(), X),
            "loss, model",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jf.Error, match=message):
        call()
