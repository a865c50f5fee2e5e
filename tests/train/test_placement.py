"""Where a run keeps its arrays, and how many copies of them."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxflow as jf
from tests.train.cases import assert_close, assert_same_bits, blobs, classifier, linear, linear_model

TRAINER = classifier()
X, Y = blobs(32)


def batches(on_host=False):
    rows = jf.Dataset.from_tensor_slices(X, Y)
    return (rows.host_map(lambda x, y: (x, y)) if on_host else rows).batch(8)


def explicit_mesh():
    return jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)


def with_w_at(place):
    model = linear_model()
    return model.replace(params=model.params | {"w": jax.device_put(model.params["w"], place)})


@pytest.fixture(scope="module")
def alone():
    return TRAINER.fit(linear_model(), batches(), epochs=2, validation_data=batches(), verbose=0)


@pytest.mark.parametrize("on_host", [False, True])
def test_everything_works_inside_set_mesh(alone, on_host, tmp_path):
    class Norm(jf.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.norm = jnp.sum(self.model.params["w"] ** 2 * jnp.ones((4, 3)))

    mesh, data, norm = explicit_mesh(), batches(on_host), Norm()
    with jax.set_mesh(mesh):
        model, checkpoint = with_w_at(PartitionSpec("model")), jf.Checkpoint(tmp_path)
        best = jf.callbacks.EarlyStopping(restore_best_weights=True, patience=9)
        options = {"validation_data": data, "callbacks": [norm, best], "checkpoint": checkpoint, "verbose": 0}
        TRAINER.fit(model, data, mesh=mesh, **options)
        run = TRAINER.fit(model, data, epochs=2, mesh=mesh, **options)
        scores, outputs = TRAINER.evaluate(run.model, data, verbose=0), run.model.predict(data)
        loaded = checkpoint.load(model)
    for each in (run.model, loaded):
        assert each.params["w"].sharding.is_equivalent_to(model.params["w"].sharding, 2)
        assert jax.typeof(each.params["w"]) == jax.typeof(model.params["w"])
    assert_close((run.state, run.history, loaded), (alone.state, alone.history, alone.model))
    assert_close((scores["loss"], outputs), (alone.history["val_loss"][-1], alone.model(X)))
    assert_close(norm.norm, np.sum(np.square(alone.model.params["w"])))


def test_functions_that_are_written_for_explicit_axes_work(alone, tmp_path):
    def apply(params, x):
        product = jnp.dot(x, params["w"], out_sharding=PartitionSpec("data"))
        return jax.nn.relu(product) - jax.nn.relu(-product) + params["b"][None]

    def loss(outputs, y):
        return -(jax.nn.log_softmax(outputs) * jax.nn.one_hot(y, 3)).sum(-1) * ones[0]

    def objective(model, batch, **_):
        return loss(model(batch[0]), batch[1]), model, {}

    def step(total, batch, key):
        return total + ones * batch[1].sum(), {}

    with jax.set_mesh(explicit_mesh()):
        ones, model = jnp.ones(4), jf.Model(apply, with_w_at(PartitionSpec("model")).params)
        for name, scoring in {"loss": loss, "objective": objective}.items():
            trainer = jf.Trainer(optax.adam(0.05), **{name: scoring})
            run = trainer.fit(
                model, batches(), epochs=2, checkpoint=jf.Checkpoint(tmp_path / name), verbose=0
            )
            assert_close(run.model, alone.model)
        total, outputs = jf.loop(step, jnp.zeros(4), batches(), verbose=0).state, run.model.predict(X)
        jf.save(run.model, tmp_path / "saved", X)
        scaled = jf.Model(lambda params, x: jax.nn.relu(x * ones[None]), {})
        jf.save(scaled, tmp_path / "scaled", X)
    assert_close(jf.load(tmp_path / "scaled")(X[:3]), np.maximum(X[:3], 0))
    assert total.tolist() == [Y.sum()] * 4
    assert_close((outputs, jf.load(tmp_path / "saved")(X[:3])), (alone.model(X), alone.model(X[:3])))


def test_loop_and_sweep_work_inside_set_mesh(alone):
    def step(total, batch, key):
        return total + jax.lax.with_sharding_constraint(batch[1], PartitionSpec("data")).sum(), {}

    def make(seed):
        return classifier(), linear_model()

    with jax.set_mesh(explicit_mesh()):
        run = jf.loop(step, jnp.int32(0), batches(), validate=lambda total: {"twice": total * 2}, verbose=0)
        runs = jf.sweep(make, batches(), seeds=[0, 1], epochs=2, validation_data=batches(), verbose=0)
        assert run.state + jnp.int32(1) == Y.sum() + 1
        outputs = runs[1].model(jnp.asarray(X))
    assert run.history == {"val_twice": [2 * Y.sum()]}
    assert_close((outputs, runs[1].history), (alone.model(X), alone.history))


@pytest.mark.parametrize("inside", [True, False])
def test_what_is_saved_from_a_mesh_runs_on_one_device(inside, tmp_path):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    rows = PartitionSpec("data") if inside else NamedSharding(mesh, PartitionSpec("data"))

    def constrained(params, x):
        return linear(params, jax.lax.with_sharding_constraint(x, rows))

    mesh = explicit_mesh() if inside else mesh
    with jax.set_mesh(mesh if inside else None):
        model = with_w_at(NamedSharding(mesh, PartitionSpec("model")))
        jf.save(model, tmp_path / "plain", X)
        jf.save(jf.Model(constrained, model.params), tmp_path / "constrained", X)
        jf.save(jf.trace(lambda x: model(x), jf.Spec((None, 4), "float32")), tmp_path / "function")
        there = jf.load(tmp_path / "plain")(X[:3]), jf.load(tmp_path / "function")(X[:3])
    expected = linear_model()(X[:3])
    assert_close(there, (expected, expected))
    for name in ("plain", "constrained", "function"):
        found = jf.load(tmp_path / name)(X[:3])
        assert len(found.devices()) == 1
        assert_close(found, expected)


@pytest.mark.parametrize("kind", ["device", "pinned_host"])
def test_sharded_parameters_bring_their_mesh_and_keep_their_memory(alone, kind, tmp_path):
    sharding = NamedSharding(explicit_mesh(), PartitionSpec("model"), memory_kind=kind)
    model, checkpoint = with_w_at(sharding), jf.Checkpoint(tmp_path)
    best = jf.callbacks.EarlyStopping(restore_best_weights=True, patience=9)
    options = {"validation_data": batches(), "callbacks": [best], "checkpoint": checkpoint, "verbose": 0}
    run = TRAINER.fit(TRAINER.fit(model, batches(), **options).state, batches(), epochs=2, **options)
    for leaf in (run.model.params["w"], run.state.opt_state[0].mu["w"], checkpoint.load(model).params["w"]):
        assert (leaf.sharding.shard_shape(leaf.shape), leaf.sharding.memory_kind) == ((2, 3), kind)
    assert_close((run.state, run.history), (alone.state, alone.history))
    assert_close(run.model.predict(X), alone.model(X))


def test_parameters_stay_in_the_host_memory_of_one_device(alone):
    w = linear_model().params["w"]
    model = with_w_at(w.sharding.with_memory_kind("pinned_host"))
    run = TRAINER.fit(TRAINER.fit(model, batches(), verbose=0).state, batches(), epochs=2, verbose=0)
    assert run.model.params["w"].sharding.memory_kind == "pinned_host"
    assert_close((run.state, run.model.predict(X)), (alone.state, alone.model(X)))


@pytest.mark.parametrize("on_host", [False, True])
def test_no_dispatch_moves_data_to_the_device_of_the_model(alone, on_host):
    device, data = jax.devices()[1], batches(on_host)
    model = jax.device_put(linear_model(), device)
    with jax.transfer_guard_device_to_device("disallow"):
        run = TRAINER.fit(model, data, epochs=2, validation_data=data, steps_per_execution=1, verbose=0)
    assert {each for leaf in jax.tree.leaves(run.state) for each in leaf.devices()} == {device}
    assert_close((run.state, run.history), (alone.state, alone.history))


WIDE = (4, 37)


@pytest.fixture
def copies_at_each_transfer(monkeypatch):
    counts, device_put = [], jax.device_put

    def counting(*arguments, **options):
        result = device_put(*arguments, **options)
        counts.append(sum(each.shape == WIDE for each in jax.live_arrays()))
        return result

    gc.collect()
    monkeypatch.setattr(jax, "device_put", counting)
    return counts


@pytest.mark.parametrize(("keep", "most"), [(lambda state: state.step, 4), (lambda state: state.model, 5)])
def test_a_callback_pays_only_for_what_it_keeps(keep, most, copies_at_each_transfer):
    class Keep(jf.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            state = self.state
            if self.step == 2:
                self.kept = keep(state)
                self.then = jax.tree.map(lambda leaf: np.array(leaf + 0), self.kept)
            # At the end, JAX 0.10 lists the view through which NumPy looks for NaN as one more array.
            self.most = max(copies_at_each_transfer)

    model, keeper = linear_model(WIDE[1]), Keep()
    TRAINER.fit(model, batches(), epochs=2, callbacks=[keeper], verbose=0)
    assert keeper.most == most
    assert_same_bits(keeper.kept, keeper.then)


def test_whatever_a_callback_keeps_stays_valid():
    ways = [
        lambda w: w,
        np.asarray,
        jax.device_put,
        lambda w: jax.device_put(w, w.sharding),
        lambda w: w.addressable_shards[0].data,
        lambda w: w.addressable_data(0),
    ]

    class Keep(jf.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            w = self.model.params["w"]
            kept.append((ways[self.step % len(ways)](w), np.array(w + 0)))

    for mesh, context in [(None, None), ("auto", None), (None, explicit_mesh())]:
        kept = []
        with jax.set_mesh(context):
            TRAINER.fit(linear_model(), batches(), epochs=2, callbacks=[Keep()], mesh=mesh, verbose=0)
        assert_same_bits(*zip(*kept, strict=True))


def test_a_callback_that_donates_the_state_is_told():
    class Donate(jf.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            jax.jit(lambda w: w + 1, donate_argnums=0)(self.model.params["w"])

    with pytest.raises(jf.UsageError, match="donate a copy"):
        TRAINER.fit(linear_model(), batches(), callbacks=[Donate()], verbose=0)


def test_a_callback_may_donate_the_state_that_it_replaces():
    def halving(donated):
        halve = jax.jit(lambda model: jax.tree.map(lambda w: w / 2, model), donate_argnums=donated)

        class Halve(jf.callbacks.Callback):
            def on_epoch_end(self, epoch, logs):
                return self.state.replace(model=halve(self.model))

        return TRAINER.fit(linear_model(), batches(), epochs=2, callbacks=[Halve()], verbose=0).model

    assert_same_bits(halving(0), halving(()))
