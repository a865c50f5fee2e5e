"""Three seeds at four learning rates, trained as one vectorised program, and plotted."""

import argparse

import numpy as np
import optax

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run")
parser.add_argument("--plot", default="sweep.png", help="the image to write")
args = parser.parse_args()


def make(seed, rate):
    trainer = jf.Trainer(
        optax.sgd(rate),
        optax.softmax_cross_entropy_with_integer_labels,
        metrics={"accuracy": jf.metrics.Accuracy()},
    )
    return trainer, jf.models.mlp([64, 32, 10], seed=seed)


train, _ = jf.datasets.digits()
train, validation = train.map(lambda image, label: (image / 16, label)).split([0.8, 0.2])
rates = [0.01, 0.03, 0.1, 0.3]
runs = jf.sweep(
    make,
    train,
    seeds=range(3),
    hyperparams={"rate": rates},
    batch_size=32,
    epochs=3 if args.quick else 30,
    validation_data=validation,
)

figure = None
for rate in rates:
    alike = [run for run in runs if run.hyperparams["rate"] == rate]
    accuracies = [run.history["val_accuracy"][-1] for run in alike]
    print(f"rate {rate}: validation accuracy {np.mean(accuracies):.3f} ± {np.std(accuracies):.3f}")
    figure = alike[0].plot(figure=figure, label=f"rate {rate}")
figure.savefig(args.plot)
print(f"the curves of seed 0 are in {args.plot}")
