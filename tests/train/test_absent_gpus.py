"""The optimised programs for one and for eight H100s, beside hand-written JAX. Nothing here runs on a GPU."""

import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxflow as jf
from jaxflow.train.hooks import Hooks
from jaxflow.train.run import steps
from jaxflow.train.run.lowering import lower
from jaxflow.train.run.placement import Placement
from jaxflow.train.run.stepper import Stepper
from jaxflow.train.trainer import steps_of
from tests.train.cases import Crash, CrashAt, classifier, cross_entropy, plan_for_a_gpu
from tests.train.hlo import Program

HAS_PLUGIN = any("cuda" in plugin.name for plugin in entry_points(group="jax_plugins"))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not HAS_PLUGIN, reason='needs the CUDA plugin: pip install "jax[cuda13]==0.11.2"'),
]

ROWS, BATCH = 60_000, 32
OPTIMIZERS = {"sgd": optax.sgd(0.05), "adam": optax.adam(1e-3)}


def mesh_of(count):
    return Mesh(np.array(jf.testing.absent_gpus(count)), ("data",))


def on(mesh, tree, *spec):
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def mlp():
    return jf.models.mlp([784, 128, 256, 10])


@pytest.fixture(scope="module")
def rows():
    """The shapes of Fashion-MNIST. No program depends on the values."""
    return np.zeros((ROWS, 28, 28), np.uint8), np.zeros(ROWS, np.int32)


@pytest.fixture(scope="module")
def source(rows):
    return jf.Dataset.from_tensor_slices(rows)


def scaled(x, y, *weight):
    return x / 255, y, *weight


def batches(source):
    return source.shuffle().batch(BATCH).map(scaled)


def from_host(rows):
    records = jf.Dataset.from_source(list(zip(rows[0][:2048], rows[1], strict=False)))
    return batches(records).with_options(jf.Options(chunk_bytes=2**24))


def fit_program(data, count, optimizer="sgd", **options):
    return Program(
        classifier(OPTIMIZERS[optimizer]).lower(mlp, data, mesh=mesh_of(count), **options).compile()
    )


def by_hand(rows, count, optimizer):
    """A scan that gathers each batch, takes a step, and adds up the loss and the accuracy."""
    mesh, model, optimizer = mesh_of(count), mlp(), OPTIMIZERS[optimizer]

    def loss(params, x, y):
        logits = model.replace(params=params)(x / 255)
        return cross_entropy(logits, y).mean(), (logits.argmax(-1) == y).mean()

    def epoch(params, opt_state, x, y, order):
        def step(carry, some):
            params, opt_state, sums = carry
            batch = jax.lax.with_sharding_constraint(
                (x[some], y[some]), NamedSharding(mesh, PartitionSpec("data"))
            )
            figures, gradients = jax.value_and_grad(loss, has_aux=True)(params, *batch)
            updates, opt_state = optimizer.update(gradients, opt_state)
            return (optax.apply_updates(params, updates), opt_state, sums + jnp.stack(figures)), None

        return jax.lax.scan(step, (params, opt_state, jnp.zeros(2)), order)[0]

    given = model.params, optimizer.init(model.params), *rows, np.zeros((ROWS // BATCH, BATCH), np.int32)
    return Program(jax.jit(epoch, donate_argnums=(0, 1)).lower(*on(mesh, given)).compile())


@pytest.mark.parametrize("count, optimizer", [(1, "sgd"), (1, "adam"), (8, "adam")])
def test_a_step_launches_about_what_a_hand_written_one_does(rows, source, count, optimizer):
    ours, theirs = fit_program(batches(source), count, optimizer), by_hand(rows, count, optimizer)
    assert ours.counts() == [16] and ours.waits() == []
    print(len(ours.step()), "launches against", len(theirs.step()))
    assert 20 < len(ours.step()) <= 1.15 * len(theirs.step())
    # The gradients and the sums share one; the other is the largest label that is out of range.
    assert theirs.collectives() == ["all-reduce"] * (count > 1)
    assert ours.collectives() == ["all-reduce"] * 2 * (count > 1)


@pytest.mark.parametrize("count", [1, 8])
def test_a_single_step_has_the_kernels_of_the_long_loop(source, count):
    """So where a run is cut, and so whether it was killed, changes no bit."""
    long, short = (fit_program(batches(source), count, "adam", steps_per_execution=n) for n in (None, 1))
    assert (long.counts(), short.counts()) == ([16], [1])
    assert sorted(map(long.spelled_out, long.step())) == sorted(map(short.spelled_out, short.step()))


def test_callbacks_add_no_wait(source):
    halting = fit_program(batches(source), 1, callbacks=[jf.callbacks.TerminateOnNaN()])
    hooked = fit_program(batches(source), 1, callbacks=[CrashAt(1)])
    assert (halting.counts(), hooked.counts()) == ([16], [1])
    assert halting.waits() == hooked.waits() == []


def test_steps_on_a_filtered_stream_have_a_known_count(source):
    program = fit_program(batches(source.repeat()).filter(lambda x, y: y.sum() > 0), 1)
    assert program.counts() == [16] and program.waits() == []


def test_batches_from_the_host_arrive_split(rows):
    program = fit_program(from_host(rows), 8)
    assert program.counts() == [16] and program.waits() == []
    assert program.collectives() == ["all-reduce"] * 2


def test_weights_and_counted_classes_gather_nothing(source):
    metrics = {"f1": jf.metrics.F1Score(num_classes=10), "matrix": jf.metrics.ConfusionMatrix(10)}
    trainer = jf.Trainer(optax.sgd(0.1), cross_entropy, metrics | {"top": jf.metrics.TopKAccuracy()})
    data = source.shuffle().map(scaled).batch(56, pad_remainder=True)
    program = Program(trainer.lower(mlp, data, mesh=mesh_of(8), class_weight={0: 2.0}).compile())
    # The gradient needs three more first: which row can fill gaps, that row, and the sum of the weights.
    assert program.waits() == [] and program.collectives() == ["all-reduce"] * 5


def test_microbatches_have_a_known_count_and_gather_nothing(source):
    data = source.shuffle().batch(256).map(lambda x, y: (x / 255, y, y > 0))
    whole, parts = (
        Program(classifier(microbatches=count).lower(mlp, data, mesh=mesh_of(8)).compile())
        for count in (1, 4)
    )
    assert len(parts.of_kind("dot", "custom-call")) == len(whole.of_kind("dot", "custom-call")) > 0
    assert set(parts.counts()) == {16, 4} and parts.waits() == []
    assert set(parts.collectives()) == {"all-reduce"}


def test_evaluate_on_eight_devices(source):
    program, inputs = steps_of(classifier()).testing, steps.test_inputs(mlp())
    placement, hooks = Placement(mesh_of(8), ()), Hooks((), None)
    lowered = lower(program, (), inputs, batches(source), placement, hooks, chunk=None, log_every=None)
    program = Program(lowered.compile())
    assert program.counts() == [16] and program.waits() == []
    assert program.collectives() == ["all-reduce"] * 2  # the sums, and the largest bad label


def mean_step(mean, batch, key):
    return 0.9 * mean + 0.1 * batch[0].mean(0), {"size": batch[0].sum((1, 2))}


RUNS = {
    "evaluate": lambda data: classifier().evaluate(mlp(), data),
    "loop": lambda data: jf.loop(mean_step, np.zeros((28, 28), np.float32), data),
    "sweep": lambda data: jf.sweep(
        lambda seed: (classifier(), jf.models.mlp([784, 10], seed)), data, seeds=[0, 1]
    ),
}


@pytest.mark.parametrize("run", RUNS)
def test_the_other_runs_loop_a_known_number_of_times(run, source, monkeypatch):
    """Each runs on the CPU up to its first long dispatch, which is then compiled for a GPU."""
    prepare, found = Stepper.prepare, []

    def watching(stepper, batch):
        jitted = stepper.program.run

        def dispatch(mode, *arguments):
            if mode.steps == 1:
                return jitted(mode, *arguments)
            found.append(Program(jitted.lower(mode, *on(mesh_of(1), arguments)).compile()))
            raise Crash

        stepper.program.run = dispatch
        return prepare(stepper, batch)

    plan_for_a_gpu(monkeypatch)
    monkeypatch.setattr(Stepper, "prepare", watching)
    with pytest.raises(Crash):
        RUNS[run](batches(source))
    assert found[0].counts() == [16] and found[0].waits() == []


def augmented(key, x, y):
    return jf.image.random_flip(key, jf.image.random_crop(key, x, 28, padding=2)), y


PIPELINES = {
    "shuffled": lambda source: source.shuffle(),
    "tiny": lambda source: source.take(200).shuffle(),
    "repeated": lambda source: source.shuffle().random_map(augmented).repeat(),
    "split": lambda source: source.split([0.9, 0.1])[0].shuffle().concatenate(source.shard(4, 1).shuffle()),
    "mixed": lambda source: jf.Dataset.sample_from_datasets([source.shuffle().repeat(), source.repeat()]),
}


def next_program(data):
    mesh = mesh_of(1)
    return Program(
        jax.jit(jf.Dataset.next).lower(*on(mesh, (data, jax.eval_shape(lambda: data.init(seed=0))))).compile()
    )


@pytest.mark.parametrize("name", PIPELINES)
def test_finding_the_next_batch_never_waits(name, source):
    assert next_program(PIPELINES[name](source).batch(BATCH, drop_remainder=True)).waits() == []


def test_a_stream_that_is_filtered_does_wait(source):
    assert "while" in next_program(source.repeat().filter(lambda x, y: y > 0)).waits()


def transformer(layers=32, width=4096, hidden=11_008, words=32_000):
    """Seven billion parameters, as shapes."""

    def apply(params, tokens):
        @jax.checkpoint
        def block(x, layer):
            layer = optax.tree.cast(layer, x.dtype)
            heads = ((x @ layer[name]).reshape(*tokens.shape, -1, 128) for name in "qkv")
            x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ layer["o"]
            return x + (jax.nn.silu(x @ layer["gate"]) * (x @ layer["up"])) @ layer["down"], None

        x, _ = jax.lax.scan(block, params["embed"][tokens].astype(jnp.bfloat16), params["layers"])
        return x @ params["head"]

    sizes = dict.fromkeys("qkvo", (width, width)) | dict.fromkeys(["gate", "up"], (width, hidden))
    stacked = {name: jnp.zeros((layers, *size)) for name, size in (sizes | {"down": (hidden, width)}).items()}
    return jf.Model(
        apply, {"embed": jnp.zeros((words, width)), "head": jnp.zeros((width, words)), "layers": stacked}
    )


def test_a_large_model_is_sized_without_being_made():
    model, tokens = on(mesh_of(8), jax.eval_shape(transformer), None, "data"), np.zeros((64, 1024), np.int32)
    weights = sum(4 * leaf.size for leaf in jax.tree.leaves(model)) / 8
    compiled = (
        jf.Trainer(optax.adamw(1e-4), cross_entropy).lower(model, (tokens, tokens), batch_size=8).compile()
    )
    memory = compiled.memory_analysis()
    print(f"{memory.argument_size_in_bytes / 1e9:.1f} + {memory.temp_size_in_bytes / 1e9:.1f} GB on each")
    assert weights > 3.3e9 and max(array.nbytes for array in jax.live_arrays()) < 1e8
    # Each device has its share of the weights and of two moments, and the results take their place.
    assert memory.alias_size_in_bytes == pytest.approx(3 * weights, 1e-3)
    assert memory.output_size_in_bytes == pytest.approx(memory.alias_size_in_bytes, 1e-3)
    assert Program(compiled).counts() == [32, 32]  # the layers, forward and back, and no loop of steps


def test_fsdp_fits_seven_billion_parameters_on_eight_gpus_and_sizing_it_takes_little_memory():
    script = """import resource, numpy as np, optax, jaxflow as jf
from tests.train.test_absent_gpus import cross_entropy, mesh_of, transformer
tokens, trainer = np.zeros((64, 1024), np.int32), jf.Trainer(optax.adamw(1e-4), cross_entropy, ema=0.99)
lowered = trainer.lower(jf.fsdp(transformer, mesh_of(8)), (tokens, tokens), batch_size=8)
memory, peak = lowered.compile().memory_analysis(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(memory.alias_size_in_bytes, memory.temp_size_in_bytes, 1024 * peak)"""
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", script], cwd=root, timeout=600)
    state, temporary, peak = map(int, output.split())
    print(f"{state / 1e9:.1f} + {temporary / 1e9:.1f} GB on each, found in {peak / 1e9:.1f} GB")
    weights = sum(4 * leaf.size for leaf in jax.tree.leaves(jax.eval_shape(transformer)))
    assert state == pytest.approx(4 * weights / 8, 1e-3)  # with two moments and the average
    assert temporary < weights / 2 and peak < 4e9


@pytest.mark.parametrize("first", ["", "jax.devices()"])
def test_absent_gpus_leave_jax_as_it_was(first, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    script = f"""import jax, jaxflow as jf; {first}
gpus = jf.testing.absent_gpus(3)
assert [each.platform for each in gpus] == ["gpu"] * 3 and jax.config.jax_platforms is None
assert jax.numpy.arange(3).sum() == 3 and not set(gpus) & set(jax.devices())"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_step_logs_add_no_wait_for_the_host_and_no_collective(source):
    logged = fit_program(batches(source), 8, log_every=10)
    assert logged.counts() == [16] and logged.waits() == []
    assert logged.collectives() == ["all-reduce"] * 2
