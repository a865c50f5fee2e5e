"""Five-fold cross-validation on scikit-learn's breast cancer table. The folds share one compiled step.

The baseline is the commonest class.
"""

import argparse

import numpy as np
import optax
from sklearn.datasets import load_breast_cancer

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run")
args = parser.parse_args()

features, labels = load_breast_cancer(return_X_y=True)
data = jf.Dataset.from_tensor_slices(features, labels)
trainer = jf.Trainer(
    optax.adamw(3e-3, weight_decay=0.1),
    optax.softmax_cross_entropy_with_integer_labels,
    metrics={"accuracy": jf.metrics.Accuracy()},
)


def batches(rows, mean, deviation):
    # Padding gives the last batch the shape of the others. It counts in no loss or metric.
    return rows.map(lambda x, y: ((x - mean) / deviation, y)).batch(32, pad_remainder=True)


accuracies = []
for number, (train, test) in enumerate(data.folds(5, stratify=labels), 1):
    seen = np.asarray(train.to_arrays()[0])  # The scaling is fitted to the training rows alone.
    scaling = seen.mean(0), seen.std(0)
    model = jf.models.mlp([features.shape[1], 32, 2], seed=number)
    run = trainer.fit(model, batches(train.shuffle(), *scaling), epochs=5 if args.quick else 30, verbose=0)
    accuracies.append(trainer.evaluate(run.model, batches(test, *scaling), verbose=0)["accuracy"])
    print(f"fold {number}, of {len(test)} rows: {accuracies[-1]:.4f}")

commonest = np.bincount(labels).max() / len(labels)
print(
    f"mean accuracy: {np.mean(accuracies):.4f} ± {np.std(accuracies):.4f} (commonest class: {commonest:.4f})"
)
