"""The main job: shuffle, scale and flip Fashion-MNIST, train an MLP, and evaluate it."""

import argparse

import jax
import jax.numpy as jnp
import optax

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a folder of IDX files; Fashion-MNIST is downloaded without it")
parser.add_argument("--checkpoint", help="a folder to save to, and to resume from")
parser.add_argument("--quick", action="store_true", help="a short run on the bundled digits")
args = parser.parse_args()

if args.quick:
    (train, test), pixels, brightest = jf.datasets.digits(), 64, 16
else:
    train, test = jf.io.read_mnist(args.data) if args.data else jf.datasets.fashion_mnist()
    pixels, brightest = 784, 255


def scale(image, label):
    return image / brightest, label


def flip(key, image, label):
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image), label


train, validation = train.split([0.9, 0.1])
trainer = jf.Trainer(
    optax.sgd(0.05, momentum=0.9),
    optax.softmax_cross_entropy_with_integer_labels,
    metrics={"accuracy": jf.metrics.Accuracy()},
)
run = trainer.fit(
    jf.models.mlp([pixels, 128, 256, 10], seed=0),
    train.shuffle().map(scale).random_map(flip).batch(128),
    epochs=5 if args.quick else 30,
    validation_data=validation.map(scale).batch(512),
    callbacks=[
        jf.callbacks.ReduceLROnPlateau(factor=0.3, patience=2),
        jf.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
    ],
    checkpoint=args.checkpoint and jf.Checkpoint(args.checkpoint),
)
scores = trainer.evaluate(run.model, test.map(scale).batch(512), verbose=0)
print(f"test accuracy: {scores['accuracy']:.4f}")
