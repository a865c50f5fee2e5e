"""Predict a column of a CSV table from the others: a class if it is text, else a number.

The baseline is the commonest class, or the mean. Without a path it uses scikit-learn's wine table.
"""

import argparse
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", nargs="?", help="a CSV file")
parser.add_argument("--target", default="cultivar", help="the column to predict")
parser.add_argument("--features", nargs="+", help="the columns to use (default: all numbers and categories)")
parser.add_argument("--quick", action="store_true", help="a short run")
args = parser.parse_args()


def wine_table():
    from sklearn.datasets import load_wine

    wine = load_wine()
    rows = [[*wine.feature_names, "cultivar"]]
    rows += [[*map(str, x), wine.target_names[y]] for x, y in zip(wine.data, wine.target, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "wine.csv").write_text("\n".join(map(",".join, rows)))
        return jf.io.read_csv(Path(folder) / "wine.csv")


table = jf.io.read_csv(args.path) if args.path else wine_table()
kinds = {name: spec.dtype.kind for name, spec in table.element_spec.items()}
if missing := {args.target, *(args.features or ())} - kinds.keys():
    parser.error(f"no column {sorted(missing)}; --target and --features choose among {list(kinds)}")
classify = kinds[args.target] == "U"
labelled = table.filter(lambda row: ~jnp.isnan(row[args.target])) if kinds[args.target] == "f" else table
train, test = labelled.split([0.8, 0.2])

# Everything is fitted to the training rows alone.
columns = train.to_arrays()
features = args.features or [name for name in kinds if name != args.target]
scales = {n: jf.preprocessing.Normalization().adapt(columns[n]) for n in features if kinds[n] in "bif"}
categories = {
    name: jf.preprocessing.StringLookup(output_mode="multi_hot").adapt(columns[name])
    for name in features
    if kinds[name] == "U" and len(set(columns[name])) <= 20
}
target = (jf.preprocessing.StringLookup() if classify else jf.preprocessing.Normalization()).adapt(
    columns[args.target]
)


def encode(row):
    numbers = np.nan_to_num([scale(row[name]) for name, scale in scales.items()])  # a gap becomes the mean
    x = np.concatenate([numbers, *(lookup(row[name]) for name, lookup in categories.items())], dtype="f4")
    return x, target(row[args.target])


train, test = (part.host_map(encode).cache() for part in (train, test))
sizes = [train.element_spec[0].shape[0], 64, target.vocabulary_size() if classify else 1]
loss = optax.softmax_cross_entropy_with_integer_labels if classify else optax.squared_error
trainer = jf.Trainer(optax.adamw(3e-3, weight_decay=0.1), loss)
run = trainer.fit(jf.models.mlp(sizes), train, batch_size=32, epochs=5 if args.quick else 40, verbose=0)

x, y = map(np.asarray, test.to_arrays())
outputs = run.model.predict(x)
if classify:  # index 1 is the commonest class
    print(f"test accuracy: {np.mean(outputs.argmax(1) == y):.4f} (commonest class: {np.mean(y == 1):.4f})")
else:
    error, baseline = (np.sqrt(np.mean((guess - y) ** 2) * target.variance) for guess in (outputs[:, 0], 0))
    print(f"test RMSE: {error:.4f} (the mean: {baseline:.4f})")
