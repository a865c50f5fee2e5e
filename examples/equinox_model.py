"""An Equinox model with batch norm and dropout, trained on the bundled digits."""

import argparse

import equinox as eqx
import jax
import optax

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run")
args = parser.parse_args()


class Classifier(eqx.Module):
    hidden: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    output: eqx.nn.Linear

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.hidden = eqx.nn.Linear(64, 128, key=first)
        self.norm = eqx.nn.BatchNorm(128, axis_name="batch", mode="batch")
        self.dropout = eqx.nn.Dropout(0.2)
        self.output = eqx.nn.Linear(128, 10, key=second)

    def __call__(self, x, state, *, key):
        x, state = self.norm(self.hidden(x), state)
        return self.output(self.dropout(jax.nn.relu(x), key=key)), state


train, test = (part.map(lambda image, label: (image.ravel() / 16, label)) for part in jf.datasets.digits())
trainer = jf.Trainer(
    optax.adam(3e-3),
    optax.softmax_cross_entropy_with_integer_labels,
    metrics={"accuracy": jf.metrics.Accuracy()},
)
model = jf.Model.from_equinox(*eqx.nn.make_with_state(Classifier)(jax.random.key(0)))
run = trainer.fit(model, train, batch_size=32, epochs=3 if args.quick else 20, validation_data=test)

module, state = run.model.unwrap()
print(f"trained a {type(module).__name__}; test accuracy: {run.history['val_accuracy'][-1]:.4f}")
