"""Pretrain a small GPT on a dictionary and on Linux's manual: shards, saved tokens, a mixture, FSDP and checkpoints.

It needs Debian's dict-gcide and linux-doc. Stop it at any time, and run it again on any number of processes.
"""

import argparse
import gzip
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

import jaxflow as jf

SOURCES = {"dictionary": "dictd/gcide.dict.dz", "linux": "doc/linux-doc*/Documentation/**/*.rst.gz"}
END = 256  # Tokens are bytes, and this one ends a document.
BATCH, CONTEXT, HEADS, SHARDS = 16, 128, 4, 4


def paragraphs(name):
    paths = sorted(Path("/usr/share").glob(SOURCES[name]))
    if not paths:
        raise SystemExit("The text is missing. Install Debian's dict-gcide and linux-doc.")
    for path in paths:
        yield from filter(
            str.strip, gzip.decompress(path.read_bytes()).decode(errors="replace").split("\n\n")
        )


def write_shards(folder, name, count):
    """Stands for a corpus that you have been given."""
    lines = [json.dumps({"text": text}) + "\n" for text in itertools.islice(paragraphs(name), count)]
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(SHARDS):
        (folder / f"{shard}.jsonl").write_text("".join(lines[shard::SHARDS]))


def tokenize(rows):
    return jf.Ragged.from_list([np.array([*text.encode(), END], np.int32) for text in rows["text"]])


def batches(folder, phase_steps):
    """Endless training batches, and a validation set for each source."""
    train, validation = {}, {}
    for name in SOURCES:
        text = jf.io.read_jsonl(f"{folder}/text/{name}/*.jsonl", columns=["text"])
        tokens = text.host_map(tokenize, batch_size=256).save(f"{folder}/tokens/{name}", if_exists="keep")
        train[name] = tokens.skip(200).pack(CONTEXT + 1).shuffle()
        validation[name] = (
            tokens.take(200).pack(CONTEXT + 1).take(4 * BATCH).map(jf.text.next_token).batch(BATCH)
        )
    weights = {0: {"dictionary": 3, "linux": 1}, phase_steps * BATCH: {"dictionary": 1, "linux": 1}}
    return jf.Dataset.mix(train, weights).map(jf.text.next_token).batch(BATCH), validation


def gpt(params, inputs):
    x = params["tokens"][inputs["tokens"]] + params["positions"][inputs["positions"]]
    mask = jf.text.causal_mask(inputs["segment_ids"])[:, None]
    for layer in params["layers"]:
        qkv = (jax.nn.standardize(x) @ layer["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1)
        x += (
            jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), mask=mask).reshape(x.shape)
            @ layer["out"]
        )
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return jax.nn.standardize(x) @ params["tokens"].T


def make_model(width, depth):
    keys = iter(jax.random.split(jax.random.key(0), 2 + 4 * depth))

    def matrix(rows, columns=width):
        return 0.02 * jax.random.normal(next(keys), (rows, columns))

    def layer():
        attention = {"qkv": matrix(width, 3 * width), "out": matrix(width)}
        return attention | {"up": matrix(width, 4 * width), "down": matrix(4 * width)}

    layers = [layer() for _ in range(depth)]
    return jf.Model(gpt, {"tokens": matrix(END + 1), "positions": matrix(CONTEXT), "layers": layers})


class PrintLogs(jf.callbacks.Callback):
    def on_logs(self, step, logs):
        if jax.process_index() == 0:
            print(f"step {step}: loss {logs['loss']:.4f}, {logs['input_wait']:.0%} waiting", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run")
    parser.add_argument(
        "--folder", type=Path, default=Path("pretraining"), help="for text, tokens and checkpoints"
    )
    parser.add_argument(
        "--join", nargs=3, metavar=("HOST:PORT", "PROCESSES", "NUMBER"), help="of several processes"
    )
    args = parser.parse_args()
    count, steps, width, depth = (2000, 60, 64, 1) if args.quick else (200_000, 2000, 128, 2)

    if args.join:
        address, *numbers = args.join
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, *map(int, numbers), **options)
    if jax.process_index() == 0 and not (args.folder / "tokens").exists():
        for name in SOURCES:
            write_shards(args.folder / "text" / name, name, count)
    multihost_utils.sync_global_devices("the text is written")

    data, validation = batches(args.folder, steps // 2)
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-3, steps // 10, steps))
    loss, metrics = optax.softmax_cross_entropy_with_integer_labels, {"perplexity": jf.metrics.Perplexity()}
    run = jf.Trainer(optimizer, loss, metrics, microbatches=2).fit(
        jf.fsdp(lambda: make_model(width, depth)),
        data,
        mesh="auto",
        steps=steps,
        log_every=steps // 20,
        validate_every=steps // 2,
        validation_data=validation,
        callbacks=[PrintLogs()],
        checkpoint=jf.Checkpoint(args.folder / "run", every_steps=steps // 10, backend="orbax"),
        verbose=0,
    )
    for name in SOURCES:
        print(f"perplexity for each byte of {name}: {run.history[f'val_{name}_perplexity'][-1]:.4f}")


if __name__ == "__main__":
    main()
