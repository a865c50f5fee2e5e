"""Classify sentences with an Equinox LSTM on padded batches. The baseline is the commonest class.

Each line of the files is a sentence, a tab and a label, as in UCI's Sentiment Labelled Sentences.
Without a path it uses made-up sentences.
"""

import argparse
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("paths", nargs="*", help="text files")
parser.add_argument("--quick", action="store_true", help="a short run")
args = parser.parse_args()

if args.paths:
    lines = [line for line in jf.io.read_text_lines(args.paths).as_numpy_iterator() if line.strip()]
else:
    parts = itertools.product(
        ["The film", "It", "Her new book", "Dinner", "Our trip", "The phone"],
        ["was", "was really", "seemed", "is, I think,"],
        ["good.\t1", "superb!\t1", "fine.\t1", "bad.\t0", "dull.\t0", "awful!\t0"],
    )
    lines = list(map(" ".join, parts))
sentences, labels = np.array([line.rsplit("\t", 1) for line in lines], object).T
names, labels = np.unique(labels, return_inverse=True)
train, test = jf.Dataset.from_tensor_slices((sentences, labels)).split([0.8, 0.2])
words = jf.preprocessing.TextVectorization(max_tokens=5000).adapt(train.map(lambda text, label: text))


def tokenize(text, label):
    return words(text)[:48], label


spec = (jf.Spec((None,), "int32"), jf.Spec((), labels.dtype))
train, test = (part.host_map(tokenize, element_spec=spec) for part in (train, test))


class Classifier(eqx.Module):
    embedding: eqx.nn.Embedding
    cell: eqx.nn.LSTMCell
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, key, width=32):
        keys = jax.random.split(key, 3)
        table = 0.1 * jax.random.normal(keys[0], (words.vocabulary_size(), width))
        self.embedding = eqx.nn.Embedding(weight=table)
        self.cell = eqx.nn.LSTMCell(width, width, key=keys[1])
        self.dropout = eqx.nn.Dropout(0.5)
        self.head = eqx.nn.Linear(width, len(names), key=keys[2])

    def __call__(self, tokens: jf.Padded, *, key):
        def step(carry, x):
            carry = self.cell(x, carry)
            return carry, carry[0]

        vectors = self.dropout(jax.vmap(self.embedding)(tokens.data), key=key)
        _, hidden = jax.lax.scan(step, (jnp.zeros(self.cell.hidden_size),) * 2, vectors)
        # Only the real steps count, so the width of a batch does not change its outputs.
        return self.head(hidden.max(0, where=tokens.mask[:, None], initial=-1))


model = jf.Model.from_equinox(Classifier(jax.random.key(0)))
loss = optax.softmax_cross_entropy_with_integer_labels
trainer = jf.Trainer(optax.adam(5e-3), loss, {"accuracy": jf.metrics.Accuracy()})
batches = train.shuffle().padded_batch(32, drop_remainder=True)
run = trainer.fit(model, batches, epochs=3 if args.quick else 8)

accuracy = trainer.evaluate(run.model, test.padded_batch(512), verbose=0)["accuracy"]
seen, unseen = (np.asarray(part.map(lambda tokens, label: label).to_arrays()) for part in (train, test))
print(f"test accuracy: {accuracy:.4f} (commonest class: {np.mean(unseen == np.bincount(seen).argmax()):.4f})")
