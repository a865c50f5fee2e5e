"""GPT-2 in plain JAX, for packed rows. It loads Hugging Face's `distilbert/distilgpt2`, and continues a prompt.

The arrays keep the names and layouts of transformers, which so loads what `save_weights` writes. There is no dropout.
Needs `pip install huggingface-hub tokenizers`.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf

REPOSITORY = "distilbert/distilgpt2"
END_OF_TEXT = 50256
HEAD_SIZE = 64  # in every size of GPT-2


def dense(layer, x):
    return x @ layer["weight"] + layer["bias"]


def layer_norm(layer, x):
    return jax.nn.standardize(x, epsilon=1e-5, algorithm="stable") * layer["weight"] + layer["bias"]


def forward(params, inputs, dense=dense):
    """Logits for `tokens`, `segment_ids` and `positions`, each `[batch, length]`, as `jf.text.next_token` gives."""
    weights = params["transformer"]
    x = weights["wte"]["weight"][inputs["tokens"]] + weights["wpe"]["weight"][inputs["positions"]]
    mask = jf.text.causal_mask(inputs["segment_ids"])[:, None]
    for block in weights["h"]:
        projected = dense(block["attn"]["c_attn"], layer_norm(block["ln_1"], x))
        query, key, value = jnp.split(projected.reshape(*x.shape[:2], -1, HEAD_SIZE), 3, axis=2)
        attended = jax.nn.dot_product_attention(query, key, value, mask=mask)
        x += dense(block["attn"]["c_proj"], attended.reshape(x.shape))
        hidden = jax.nn.gelu(dense(block["mlp"]["c_fc"], layer_norm(block["ln_2"], x)))
        x += dense(block["mlp"]["c_proj"], hidden)
    return jnp.einsum("btd,vd->btv", layer_norm(weights["ln_f"], x), weights["wte"]["weight"])


def shapes(layers, width, vocabulary, positions):
    """The parameters without values, which `load_weights` fills in."""

    def weight(*shape):
        return {"weight": jax.ShapeDtypeStruct(shape, jnp.float32)}

    def layer(*shape):
        return weight(*shape) | {"bias": jax.ShapeDtypeStruct(shape[-1:], jnp.float32)}

    block = {
        "ln_1": layer(width),
        "attn": {"c_attn": layer(width, 3 * width), "c_proj": layer(width, width)},
        "ln_2": layer(width),
        "mlp": {"c_fc": layer(width, 4 * width), "c_proj": layer(4 * width, width)},
    }
    embeddings = {"wte": weight(vocabulary, width), "wpe": weight(positions, width)}
    return {"transformer": embeddings | {"h": [block] * layers, "ln_f": layer(width)}}


def download(repository=REPOSITORY):
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(snapshot_download(repository, allow_patterns=files))


def pretrained(folder):
    """The GPT-2 in a Hugging Face folder."""

    def rename(name, array):
        if name.endswith((".attn.bias", ".attn.masked_bias")):  # causal masks, which older files hold
            return None
        return f"transformer.{name.removeprefix('transformer.')}", array

    config = json.loads((folder / "config.json").read_text())
    sizes = (config[name] for name in ("n_layer", "n_embd", "vocab_size", "n_positions"))
    return jf.Model(forward, shapes(*sizes)).load_weights(folder, rename=rename)


def tokenizer_in(folder):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # needed from version 1.0 on


def complete(model, prompt, count):
    """Up to `count` more token ids, each the likeliest. The row has one length, so it compiles once."""
    tokens = np.pad(prompt, (0, count))
    row = {"segment_ids": np.ones((1, len(tokens)), int), "positions": np.arange(len(tokens))[None]}
    for end in range(len(prompt), len(tokens)):
        tokens[end] = model.predict(row | {"tokens": tokens[None]})[0, end - 1].argmax()
        if tokens[end] == END_OF_TEXT:
            return tokens[len(prompt) : end].tolist()
    return tokens[len(prompt) :].tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--quick", action="store_true", help="a short run")
    args = parser.parse_args()

    folder = download()
    tokenizer = tokenizer_in(folder)
    more = complete(pretrained(folder), tokenizer.encode(args.prompt).ids, 3 if args.quick else 20)
    print(args.prompt + tokenizer.decode(more))


if __name__ == "__main__":
    main()
