"""Fashion-MNIST written as CTF, read through a MinibatchSource, and learnt by a convolutional network."""

import argparse
import tempfile
from pathlib import Path

import jax
import optax

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a folder of IDX files; Fashion-MNIST is downloaded without it")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--quick", action="store_true", help="a short run on the bundled digits")
args = parser.parse_args()

if args.quick:
    parts, side, unit = jf.datasets.digits(), 8, 1 / 16
else:
    parts, side, unit = jf.datasets.fashion_mnist(args.data), 28, 1 / 256

streams = [jf.io.Stream("labels", 10), jf.io.Stream("features", side * side)]


def through_ctf(pairs, path):
    named = pairs.map(lambda image, label: {"features": image, "labels": jax.nn.one_hot(label, 10)})
    jf.io.write_ctf(path, named, streams)
    return jf.io.read_ctf(path, streams).map(lambda row: row | {"features": row["features"] * unit})


with tempfile.TemporaryDirectory() as folder:
    train, test = (through_ctf(pairs, Path(folder) / "data.ctf") for pairs in parts)

# One sweep is one epoch, and fit shuffles it afresh each time.
batches = jf.MinibatchSource(train.shuffle(), max_sweeps=1).as_dataset(35, "features", "labels")
rate = optax.cosine_decay_schedule(0.02, args.epochs * len(batches))
trainer = jf.Trainer(optax.sgd(rate, momentum=0.9), optax.softmax_cross_entropy)
model = trainer.fit(jf.models.cnn((side, side), 10, seed=0), batches, epochs=args.epochs).model

# CNTK's own loop: ask for minibatches until the source runs dry.
source, correct = jf.MinibatchSource(test, max_sweeps=1), 0
while minibatch := source.next_minibatch(200):
    guesses = model.predict(minibatch["features"].data, batch_size=200).argmax(1)
    correct += int((guesses == minibatch["labels"].data.argmax(1)).sum())
print(f"test accuracy: {correct / source.current_position:.4f}")
