"""Small problems, and the plain loop that the engine must agree with."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflow as jf
from jaxflow.data.readers import placing
from jaxflow.train.run.program import StepProgram

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def blobs(count=50, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, count).astype(np.int32)
    return (rng.normal(size=(count, 4)) + np.eye(3, 4)[y]).astype(np.float32), y


def linear(params, x):
    return x @ params["w"] + params["b"][None]


def linear_model(outputs=3, seed=0):
    w = np.random.default_rng(seed).normal(size=(4, outputs)).astype(np.float32)
    return jf.Model(linear, jax.device_put({"w": w, "b": np.zeros(outputs, np.float32)}))


def noise(key, shape):
    """Values in [-1, 1] that depend on the key. They compile several times faster than jax.random's."""
    return jnp.sin(jax.random.key_data(key)[1] % 1000 + jnp.arange(np.prod(shape)).reshape(shape))


def noisy(params, state, x, *, key, training):
    """Batch norm and dropout before a linear layer."""
    mean = x.mean(0) if training else state["mean"]
    x = x - mean[None]
    if training:
        x = x * (noise(key, x.shape) < 0.8)
        state = {"mean": 0.9 * state["mean"] + 0.1 * mean}
    return linear(params, x), state


def noisy_model(seed=0):
    return jf.Model.stateful(noisy, linear_model(seed=seed).params, {"mean": jnp.zeros(4)})


def jitter(key, x, y):
    return x + 0.1 * noise(key, x.shape), y


def shuffled(count=50, batch_size=8):
    return jf.Dataset.from_tensor_slices(blobs(count)).shuffle().random_map(jitter).batch(batch_size)


def classifier(optimizer=None, **options):
    return jf.Trainer(
        optimizer or optax.adam(0.05), cross_entropy, {"accuracy": jf.metrics.Accuracy()}, **options
    )


def plain_loop(
    optimizer, params, batches, loss=lambda params, x, y: cross_entropy(linear(params, x), y).mean()
):
    """The parameters after each step, and each step's loss."""

    @jax.jit
    def step(params, opt_state, batch):
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value

    opt_state, trail, losses = optimizer.init(params), [], []
    for batch in batches:
        params, opt_state, value = step(params, opt_state, batch)
        trail.append(params)
        losses.append(float(value))
    return trail, losses


def numpy_losses(params, x, y):
    logits = x.astype(np.float64) @ np.asarray(params["w"], np.float64) + np.asarray(params["b"])
    return np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, y[..., None], -1)[..., 0]


def assert_close(a, b, tolerance=2e-5):
    for left, right in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_allclose(left, right, rtol=tolerance, atol=tolerance)


def assert_same_bits(a, b):
    for left, right in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert np.asarray(left).tobytes() == np.asarray(right).tobytes()


def record(seen, batch, key):
    """A step for `loop` that writes down the numbers it is given."""
    numbers, count = seen
    return (jax.lax.dynamic_update_slice(numbers, batch.astype(jnp.int32), (count,)), count + len(batch)), {}


def nothing_seen(size=200):
    return np.zeros(size, np.int32), 0


def seen(run):
    return np.asarray(run.state[0])[: int(run.state[1])].tolist()


class Crash(Exception):
    pass


class CrashAt(jf.callbacks.Callback):
    """Fails after a given step, as a run that is killed would."""

    def __init__(self, step):
        self.at = step

    def on_train_batch_end(self, batch, logs):
        if self.step == self.at:
            raise Crash


def plan_for_a_gpu(monkeypatch):
    """From here on, runs on the CPU cut their chunks and dispatches as on a GPU."""
    plan = StepProgram.plan
    monkeypatch.setattr(StepProgram, "plan", lambda *given: plan(*given[:-1], "gpu"))
    monkeypatch.setattr(placing, "platform_of", lambda place: "gpu")
