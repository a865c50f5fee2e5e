"""A training loop of one's own, with the pipeline and every epoch inside a single jit."""

import argparse

import jax
import jax.numpy as jnp
import optax

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run")
args = parser.parse_args()

train, test = (part.map(lambda image, label: (image / 16, label)) for part in jf.datasets.digits())
trainer = jf.Trainer(
    optax.adam(3e-3),
    optax.softmax_cross_entropy_with_integer_labels,
    metrics={"accuracy": jf.metrics.Accuracy()},
)


@jax.jit
def train_and_test(state, batches, held_out):
    def run_epoch(state, epoch):
        state, logs = batches.scan(trainer.step, state, seed=0, epoch=epoch)
        return state, logs["loss"].mean()

    state, losses = jax.lax.scan(run_epoch, state, jnp.arange(3 if args.quick else 20))
    return losses, trainer.test_step(state.model, held_out)


state = trainer.init(jf.models.mlp([64, 128, 10], seed=0))
losses, totals = train_and_test(state, train.shuffle().batch(32, drop_remainder=True), test.to_arrays())
print("loss by epoch:", " ".join(f"{loss:.3f}" for loss in losses))
print(f"test accuracy: {trainer.result(totals)['accuracy']:.4f}")
