"""LoRA (Hu et al., 2021) on distilgpt2: it learns to rewrite dates. Stop it and run it again, and it resumes.

Whole examples are packed into rows, and only their answers count in the loss. The checkpoints hold the adapter and
its optimiser's state, not the base. Needs gpt2.py beside it, and `pip install huggingface-hub tokenizers`.
"""

import argparse
import datetime
import functools

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflow as jf

RANK, SCALE = 8, 2.0


def dense(layer, x):
    y = gpt2.dense(layer, x)
    return y + SCALE * (x @ layer["lora_a"] @ layer["lora_b"]) if "lora_a" in layer else y


forward = functools.partial(gpt2.forward, dense=dense)


def with_adapter(base, seed=0):
    """`base`, frozen, with a low-rank term that starts at zero beside each block's attention weights."""
    params, rng = jax.tree.map(lambda array: array, base.params), np.random.default_rng(seed)
    for block in params["transformer"]["h"]:
        layer = block["attn"]["c_attn"]
        inputs, outputs = layer["weight"].shape
        layer["lora_a"] = jnp.float32(rng.normal(0, inputs**-0.5, (inputs, RANK)))
        layer["lora_b"] = jnp.zeros((RANK, outputs))
    return jf.Model(forward, params).train_only("*.lora_?")


def merged(model):
    """A plain GPT-2 that computes the same."""
    params = jax.tree.map(lambda array: array, model.params)
    for block in params["transformer"]["h"]:
        layer = block["attn"]["c_attn"]
        layer["weight"] += SCALE * layer.pop("lora_a") @ layer.pop("lora_b")
    return jf.Model(gpt2.forward, params)


def dates(count):
    """Pairs of a prompt and its answer, no two alike. Put your own here."""
    for number in np.random.default_rng(0).choice(40_000, count, replace=False):
        day = datetime.date(1920, 1, 1) + datetime.timedelta(int(number))
        yield f"{day:%B} {day.day}, {day.year} is", f" {day.isoformat()}"


def packed(pairs, tokenizer, length):
    ids, loss_mask = [], []
    for texts in pairs:
        prompt, answer = (list(tokenizer.encode(text).ids) for text in texts)
        ids.append([*prompt, *answer, gpt2.END_OF_TEXT])
        loss_mask.append([0] * len(prompt) + [1] * (len(answer) + 1))
    examples = {"ids": jf.Ragged.from_list(ids), "loss_mask": jf.Ragged.from_list(loss_mask)}
    return jf.Dataset.from_tensor_slices(examples).pack(length + 1, split=False).map(jf.text.next_token)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run")
    args = parser.parse_args()
    length, batch_size, steps, held_out = (27, 2, 4, 6) if args.quick else (64, 4, 60, 64)

    folder = gpt2.download()
    model, tokenizer = with_adapter(gpt2.pretrained(folder)), gpt2.tokenizer_in(folder)
    pairs = list(dates(1000))
    train, validation = (packed(part, tokenizer, length) for part in (pairs[held_out:], pairs[:held_out]))
    trainer = jf.Trainer(
        optax.adamw(3e-3),
        optax.softmax_cross_entropy_with_integer_labels,
        metrics={"perplexity": jf.metrics.Perplexity()},
    )
    run = trainer.fit(
        model,
        train.shuffle().batch(batch_size, drop_remainder=True),
        steps=steps,
        validation_data=validation.batch(batch_size, pad_remainder=True),
        validate_every=2 if args.quick else 20,
        checkpoint=jf.Checkpoint("lora-quick" if args.quick else "lora-run"),
    )
    if not args.quick:
        tuned = merged(run.model)
        tuned.save_weights("distilgpt2-dates")  # With config.json beside it, transformers loads this.
        for prompt, _ in pairs[:3]:
            print(prompt + tokenizer.decode(gpt2.complete(tuned, tokenizer.encode(prompt).ids, 8)))
    return run, validation


if __name__ == "__main__":
    main()
