"""Training one step at a time, with nothing compiled ahead and the gradients printed."""

import argparse

import jax.numpy as jnp
import optax

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run")
args = parser.parse_args()

train, _ = jf.datasets.digits()
batches = train.shuffle().map(lambda image, label: (image / 16, label)).batch(64)
trainer = jf.Trainer(
    optax.sgd(0.3),
    optax.softmax_cross_entropy_with_integer_labels,
    metrics={"accuracy": jf.metrics.Accuracy()},
)
state = trainer.init(jf.models.mlp([64, 32, 10], seed=0))

# Every value here is an ordinary array, so print() and breakpoint() work, in the model too.
for batch in batches.take(3 if args.quick else 20):
    gradients = trainer.gradients(state, batch)
    norms = ", ".join(f"{jnp.linalg.norm(layer['kernel']):.3f}" for layer in gradients)
    state, logs = trainer.step(state, batch)
    print(
        f"step {state.step}: loss {logs['loss']:.3f}, accuracy {logs['accuracy']:.2f}, gradient norms {norms}"
    )
