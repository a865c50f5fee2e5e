"""A convolutional network on Fashion-MNIST, with SGD, batches of 35 and pixels divided by 256."""

import argparse

import optax

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a folder of IDX files; Fashion-MNIST is downloaded without it")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--quick", action="store_true", help="a short run on the bundled digits")
args = parser.parse_args()

if args.quick:
    (train, test), unit = jf.datasets.digits(), 1 / 16
else:
    (train, test), unit = jf.io.read_mnist(args.data) if args.data else jf.datasets.fashion_mnist(), 1 / 256


def scale(image, label):
    return image * unit, label


batches = train.shuffle().map(scale).batch(35)
rate = optax.cosine_decay_schedule(0.02, args.epochs * len(batches))
trainer = jf.Trainer(
    optax.sgd(rate, momentum=0.9),
    optax.softmax_cross_entropy_with_integer_labels,
    metrics={"accuracy": jf.metrics.Accuracy()},
)
run = trainer.fit(jf.models.cnn(train.element_spec[0].shape, 10, seed=0), batches, epochs=args.epochs)
scores = trainer.evaluate(run.model, test.map(scale).batch(200), verbose=0)
print(f"test accuracy: {scores['accuracy']:.4f}")
