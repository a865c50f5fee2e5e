"""Writes references.safetensors: what timm and transformers compute, in float32 on a CPU.

Run it where torch, timm and transformers are installed; it needs no JAX. The file's metadata has their versions.
"""

from pathlib import Path

import numpy as np

PATH = Path(__file__).with_name("references.safetensors")
TEXTS = ["The quick brown fox jumps over the lazy dog.", "In 1969, two people walked on the Moon"]
KEPT = slice(None, None, 251)  # of the vocabulary


def images():
    """Waves of several lengths, as `[batch, height, width, channel]`."""
    n, y, x, c = np.ogrid[1:4, :96, :80, 1:4]
    return (np.sin(x * n / 7 + c) + np.cos(y * c / 5 + x * y * n / 300)).astype(np.float32)


def main():
    import timm
    import torch
    import transformers
    from safetensors.torch import save_file

    torch.set_grad_enabled(False)
    resnet, x = (
        timm.create_model("resnet18.a1_in1k", pretrained=True),
        torch.tensor(images()).permute(0, 3, 1, 2),
    )
    found = {"resnet.logits": resnet.eval()(x), "resnet.training_logits": resnet.train()(x)}
    for name in ("layer4.1.bn2.running_mean", "layer4.1.bn2.running_var"):
        found[f"resnet.{name}"] = resnet.state_dict()[name]
    gpt2 = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    for n, text in enumerate(TEXTS):
        tokens = tokenizer(text, return_tensors="pt").input_ids
        found |= {f"gpt2.{n}.tokens": tokens[0].int(), f"gpt2.{n}.logits": gpt2(tokens).logits[0, :, KEPT]}
    versions = {each.__name__: str(each.__version__) for each in (torch, timm, transformers)}
    save_file({name: each.contiguous() for name, each in found.items()}, PATH, versions)


if __name__ == "__main__":
    main()
