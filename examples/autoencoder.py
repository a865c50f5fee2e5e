"""A denoising autoencoder on the bundled digits, through `objective=`."""

import argparse

import jax
import optax

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run")
args = parser.parse_args()


def objective(model, images, *, key, step, training):
    noisy = images + 0.2 * jax.random.normal(key, images.shape)
    restored, model = model.apply(noisy, training=training)
    return optax.squared_error(restored, images), model, {"noise": optax.squared_error(noisy, images)}


train, test = (part.map(lambda image, label: image.ravel() / 16) for part in jf.datasets.digits())
trainer = jf.Trainer(optax.adam(3e-3), objective=objective, ema=0.9)
model = jf.models.mlp([64, 128, 32, 128, 64], seed=0)
run = trainer.fit(model, train, batch_size=32, epochs=5 if args.quick else 50)

scores = trainer.evaluate(run.model, test, batch_size=128, verbose=0)
print(f"squared error per pixel: {scores['noise']:.4f} with noise, {scores['loss']:.4f} restored")
