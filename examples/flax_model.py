"""A Flax NNX model with batch norm and dropout, trained on the bundled digits."""

import argparse

import optax
from flax import nnx

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run")
args = parser.parse_args()


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(64, 128, rngs=rngs)
        self.norm = nnx.BatchNorm(128, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.output = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x):
        return self.output(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


train, test = (part.map(lambda image, label: (image.ravel() / 16, label)) for part in jf.datasets.digits())
trainer = jf.Trainer(
    optax.adam(3e-3),
    optax.softmax_cross_entropy_with_integer_labels,
    metrics={"accuracy": jf.metrics.Accuracy()},
)
model = jf.Model.from_flax(Classifier(nnx.Rngs(0)))
run = trainer.fit(model, train, batch_size=32, epochs=3 if args.quick else 20, validation_data=test)

module = run.model.unwrap()  # a Classifier again, with the trained weights and statistics
module.eval()
images, labels = test.to_arrays()
print(f"test accuracy: {(module(images).argmax(-1) == labels).mean():.4f}")
