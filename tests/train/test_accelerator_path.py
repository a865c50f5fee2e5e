"""What accelerators do otherwise than a CPU, run for real on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflow as jf
from jaxflow.core.engine import Engine, HostEngine
from jaxflow.core.keys import fold, run_key
from jaxflow.core.permutation import permute
from jaxflow.data.readers.chunks import DeviceChunks
from jaxflow.train.run import program
from jaxflow.train.run.stepper import Stepper
from tests.train.cases import (
    Crash,
    CrashAt,
    assert_close,
    assert_same_bits,
    blobs,
    classifier,
    linear_model,
    noisy_model,
    nothing_seen,
    plain_loop,
    plan_for_a_gpu,
    record,
    seen,
    shuffled,
)


@pytest.fixture
def other_branches(monkeypatch):
    """Where a program has a branch for CPUs, it takes the other."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *given, cpu, default: default(*given))


@pytest.fixture(params=["short steps", "long steps"])
def accelerator(request, monkeypatch, other_branches):
    """Runs are planned as for a GPU: in counted loops, or with steps so long that each is a dispatch."""
    plan_for_a_gpu(monkeypatch)
    if request.param == "long steps":
        monkeypatch.setattr(program, "ACCELERATOR_FLOPS", 2e4)
    return request.param


@pytest.mark.parametrize(
    "size",
    [257, *(pytest.param(n, marks=pytest.mark.slow) for n in (287, 1024, 1025, 16_385, 60_000, 2**31 - 1))],
)
def test_a_counted_walk_gives_the_hosts_orders(size, other_branches):
    indices = np.arange(200_000) % size
    key = fold(run_key(0, 0), np.arange(len(indices)) // min(size, 1000))
    found = jax.jit(lambda key, indices: permute(Engine(), key, indices, size))(key, indices)
    assert np.array_equal(found, permute(HostEngine(), key, indices, size))


@pytest.mark.slow
@pytest.mark.parametrize("on_host", [False, True])
def test_fit_makes_the_plain_updates_with_three_programs_at_most(accelerator, on_host, caplog):
    data = shuffled(301)
    data = data.host_map(lambda x, y: (x, y)) if on_host else data
    with jax.log_compiles():
        run = classifier().fit(linear_model(), data, epochs=2, verbose=0)
    programs = [each for each in caplog.messages if each.startswith("Compiling jit(_run)")]
    # A host's chunks start small, and may never hold the batches for a long loop.
    assert len(programs) in ({2} if accelerator == "long steps" else {2, 3} if on_host else {3})
    batches = [batch for epoch in range(2) for batch in data.iterate(epoch=epoch)]
    trail, losses = plain_loop(optax.adam(0.05), linear_model().params, batches)
    assert_close(run.model.params, trail[-1])
    sizes = [len(y) for _, y in batches[:38]]
    assert run.history["loss"][0] == pytest.approx(np.average(losses[:38], weights=sizes), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, "auto"])
def test_every_cut_and_every_kill_ends_with_the_same_bits(accelerator, mesh, tmp_path):
    trainer, data = classifier(ema=0.9), shuffled(304)

    def fit(**options):
        run = trainer.fit(noisy_model(), data, epochs=2, mesh=mesh, verbose=0, **options)
        return run.state, run.history

    whole = fit()
    for steps in (1, 17):
        assert_same_bits(fit(steps_per_execution=steps), whole)
    for every, killed in [(1, 2), (7, 23), (19, 39), (20, 61)]:
        checkpoint = jf.Checkpoint(tmp_path / str(every), every_steps=every)
        with pytest.raises(Crash):
            fit(checkpoint=checkpoint, callbacks=[CrashAt(killed)])
        assert_same_bits(fit(checkpoint=jf.Checkpoint(checkpoint.directory, every_steps=33)), whole)


@pytest.mark.slow
def test_the_steps_after_a_nan_are_undone(accelerator):
    def step(state, batch, key):
        count, key = state
        return (count + 1, jax.random.split(key)[0]), {"loss": jnp.where(batch[0] == 5, jnp.nan, 1.0), "n": 1}

    stopper, key = jf.callbacks.TerminateOnNaN(), jax.random.key(0)
    with pytest.warns(UserWarning, match="at step 6,"):
        run = jf.loop(
            step, (0, key), jf.Dataset.range(600).batch(1), epochs=2, callbacks=[stopper], verbose=0
        )
    for _ in range(6):
        key = jax.random.split(key)[0]
    assert run.state == (6, key) and stopper.stopped_step == 6
    assert run.history["n"] == [1] and np.isnan(run.history["loss"]).all()


@pytest.mark.slow
def test_loop_sees_each_row_once_and_in_order(accelerator):
    data = jf.Dataset.range(299).shuffle().batch(2)
    run = jf.loop(record, nothing_seen(299), data, seed=3, verbose=0)
    assert seen(run) == np.concatenate(list(data.as_numpy_iterator(seed=3))).tolist()


@pytest.fixture
def events(monkeypatch):
    """What the host asks of the device, in order. A wait is for the totals after so many steps."""
    log = []

    def note(owner, method, event):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *given: (log.append(event(*given)), original(*given))[1])

    note(DeviceChunks, "_dispatch", lambda *given: ("search", 0))
    note(Stepper, "_dispatch", lambda stepper, plan, segment, totals: ("steps", segment.stop - segment.start))
    note(Stepper, "_inspect", lambda stepper, totals: ("wait", int(totals.steps)))
    return log


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", ["short steps"], indirect=True)
def test_a_filtered_pass_is_searched_at_its_start_and_the_queue_never_drains(accelerator, events, tmp_path):
    data = jf.Dataset.range(3000).shuffle().filter(lambda x: x % 3 > 0).batch(2)
    rows = np.concatenate(list(data.as_numpy_iterator())).tolist()
    events.clear()
    assert seen(jf.loop(record, nothing_seen(2000), data, verbose=0)) == rows
    assert [kind for kind, _ in events].count("search") == 1 and events[0][0] == "search"
    queued = np.cumsum([count * (kind == "steps") for kind, count in events])
    behind = [total - count for total, (kind, count) in zip(queued, events, strict=True) if kind == "wait"]
    assert len(behind) > 2 and min(behind) > 0

    options = {"checkpoint": jf.Checkpoint(tmp_path, every_steps=300), "verbose": 0}
    with pytest.raises(Crash):
        jf.loop(record, nothing_seen(2000), data, callbacks=[CrashAt(310)], **options)
    assert seen(jf.loop(record, nothing_seen(2000), data, **options)) == rows


@pytest.mark.slow
def test_evaluate_counts_exactly_and_names_a_bad_label(accelerator):
    (x, y), model = blobs(400), linear_model()
    metrics = {"hits": jf.metrics.Accuracy(), "matrix": jf.metrics.ConfusionMatrix(3)}
    trainer = jf.Trainer(optax.sgd(0.1), optax.softmax_cross_entropy_with_integer_labels, metrics)
    weight, predicted = np.arange(400.0) % 3, np.asarray(model(x)).argmax(-1)
    logs = trainer.evaluate(model, (x, y, weight), batch_size=8, verbose=0)
    assert logs["hits"] == np.average(predicted == y, weights=weight)
    assert logs["matrix"].tolist() == np.bincount(3 * y + predicted, weight).reshape(3, 3).tolist()
    y[398] = -7
    with pytest.raises(jf.DataError, match="label -7"):
        trainer.evaluate(model, (x, y, weight), batch_size=8, verbose=0)


@pytest.mark.slow
def test_a_sweep_matches_its_runs(accelerator):
    def make(seed, rate):
        return classifier(optax.sgd(rate)), jf.models.mlp([4, 3], seed=seed)

    data = shuffled(304)
    for run in jf.sweep(make, data, seeds=[0, 1], hyperparams={"rate": [0.1]}, verbose=0):
        model = make(run.seed, 0.1)[1]

        def loss(params, x, y, model=model):
            return optax.softmax_cross_entropy_with_integer_labels(model.replace(params=params)(x), y).mean()

        trail, losses = plain_loop(optax.sgd(0.1), model.params, data.iterate(run.seed), loss)
        assert_close((run.model.params, run.history["loss"][0]), (trail[-1], np.mean(losses)))
