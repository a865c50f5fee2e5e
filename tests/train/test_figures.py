"""Metrics that give several figures, and totals in a compiled loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf
from tests.train.cases import assert_close, blobs, cross_entropy, linear_model, numpy_losses

X, Y = blobs(10)
MODEL, DATA = linear_model(), jf.Dataset.from_tensor_slices(X, Y).batch(5)
LOSSES = numpy_losses(MODEL.params, X, Y)
EXPECTED = {"spread_worst": LOSSES.max(), "spread_seen_rows": 10, "spread_seen_1": np.array([(Y == 1).sum()])}


class Spread:
    def init(self):
        return 0, 0, np.zeros(1)

    def update(self, state, outputs, targets, weight):
        worst = jnp.maximum(state[0], cross_entropy(outputs, targets).max())
        return worst, state[1] + len(targets), state[2] + (targets == 1).sum()

    def result(self, state):
        return {"worst": state[0], "seen": {"rows": state[1], 1: state[2]}}


def still(**metrics):
    return jf.Trainer(optax.sgd(0.0), cross_entropy, {"spread": Spread(), **metrics})


TRAINER = still()


def assert_has_figures(figures, prefix="", at=lambda figure: figure):
    assert_close({name: at(figures[prefix + name]) for name in EXPECTED}, EXPECTED)


def test_a_dict_result_gives_a_figure_for_each_key(tmp_path):
    figures = TRAINER.evaluate(MODEL, DATA, verbose=0)
    assert list(figures) == ["loss", *EXPECTED]
    assert_has_figures(figures)
    assert_has_figures(jax.jit(TRAINER.step)(TRAINER.init(MODEL), (X, Y))[1])
    stopping = jf.callbacks.EarlyStopping("val_all_spread_worst", mode="min")
    saving = jf.callbacks.ModelCheckpoint(tmp_path / "{spread_seen_rows:.0f}.safetensors")
    run = TRAINER.fit(
        MODEL,
        DATA,
        epochs=5,
        log_every=2,
        validation_data={"all": DATA},
        callbacks=[stopping, saving, jf.callbacks.CSVLogger(tmp_path / "log.csv")],
        checkpoint=jf.Checkpoint(tmp_path / "run", keep_best="spread_worst", mode="min"),
        verbose=0,
    )
    assert stopping.stopped_epoch == 1 and (tmp_path / "10.safetensors").exists()
    for columns, prefix in [(run.history, ""), (run.history, "val_all_"), (run.logs, "")]:
        assert_has_figures(columns, prefix, lambda column: column[1])
    assert "val_all_spread_seen_rows" in (tmp_path / "log.csv").read_text()


@pytest.mark.slow
def test_a_sweep_has_the_figures_of_a_dict():
    runs = jf.sweep(
        lambda seed: (still(), MODEL), DATA, seeds=[0, 1], validation_data=DATA, log_every=2, verbose=0
    )
    for columns, prefix in [(runs[1].history, ""), (runs[1].history, "val_"), (runs[1].logs, "")]:
        assert_has_figures(columns, prefix, lambda column: column[0])


@pytest.mark.parametrize("monitor", ["spread", "spread_wrost", "spread_seen_1"])
def test_a_monitor_that_is_no_scalar_figure_is_refused(monitor):
    with pytest.raises(jf.ArgumentError, match=r"there are only .*'spread_worst'"):
        TRAINER.fit(MODEL, DATA, callbacks=[jf.callbacks.EarlyStopping(monitor, mode="min")], verbose=0)


def test_two_figures_cannot_share_a_name():
    trainer = still(spread_worst=jf.metrics.Accuracy())
    with pytest.raises(jf.UsageError, match="Two figures would be named 'spread_worst'"):
        jax.eval_shape(trainer.step, trainer.init(MODEL), (X, Y))


def test_reduce_scores_a_dataset_from_empty_totals():
    def objective(model, batch, *, key, step, training):
        logits = model(batch[0])
        return cross_entropy(logits, batch[1]), model, {"label": batch[1], "spread": (logits, batch[1])}

    trainer = jf.Trainer(optax.sgd(0.1), metrics={"spread": Spread()}, objective=objective)

    @jax.jit
    def totals_over(model, data):
        empty = trainer.empty_totals(model, data)
        return data.reduce(empty, lambda totals, batch: trainer.test_step(model, batch, totals))

    figures = trainer.result(totals_over(MODEL, jf.Dataset.from_tensor_slices(X, Y).batch(4)))
    assert_has_figures(figures)
    assert_close((figures["loss"], figures["label"]), (LOSSES.mean(), Y.mean()))
    assert np.isnan(trainer.result(trainer.empty_totals(MODEL, (X, Y)))["loss"])


def test_empty_totals_need_shapes():
    with pytest.raises(jf.DataError, match="Give it one"):
        TRAINER.empty_totals(MODEL, jf.Dataset.from_tensor_slices(["a", "b"]).batch(2))
