"""ResNet-18 in plain JAX. It loads timm's ImageNet weights, and trains a new head on the bundled digits.

The weights are `timm/resnet18.a1_in1k`, from Wightman, Touvron and Jégou's "ResNet strikes back". The arrays keep
timm's names and layouts, so timm loads what `save_weights` writes. Needs `pip install huggingface-hub`.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflow as jf

REPOSITORY = "timm/resnet18.a1_in1k"
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# Each block's name, input and output channels, and stride.
BLOCKS = [
    *[("layer1.0", 64, 64, 1), ("layer1.1", 64, 64, 1)],
    *[("layer2.0", 64, 128, 2), ("layer2.1", 128, 128, 1)],
    *[("layer3.0", 128, 256, 2), ("layer3.1", 256, 256, 1)],
    *[("layer4.0", 256, 512, 2), ("layer4.1", 512, 512, 1)],
]


def normalize(images):
    """From RGB values of 0 to 255 to what the weights expect."""
    return (images / 255 - jnp.broadcast_to(MEAN, images.shape)) / jnp.broadcast_to(STD, images.shape)


def forward(params, state, images, *, key, training):
    """Logits for normalised images of `[batch, height, width, 3]`. Convolutions run in the images' dtype."""
    state = dict(state)

    def convolve(x, name, stride=1):
        kernel = params[f"{name}.weight"].astype(x.dtype)
        padding = [(kernel.shape[-1] // 2,) * 2] * 2
        layout = ("NHWC", "OIHW", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)

    def batch_norm(x, name):
        mean, variance = state[f"{name}.running_mean"], state[f"{name}.running_var"]
        if training:
            old_mean, old_variance, count = mean, variance, x.size // x.shape[-1]
            mean, variance = x.mean((0, 1, 2), jnp.float32), x.var((0, 1, 2), jnp.float32)
            state[f"{name}.running_mean"] = 0.9 * old_mean + 0.1 * mean
            state[f"{name}.running_var"] = 0.9 * old_variance + 0.1 * variance * count / max(count - 1, 1)
        scale = params[f"{name}.weight"] * jax.lax.rsqrt(variance + 1e-5)
        shift = params[f"{name}.bias"] - mean * scale
        return (x * scale[None, None, None] + shift[None, None, None]).astype(x.dtype)

    x = jax.nn.relu(batch_norm(convolve(images, "conv1", 2), "bn1"))
    x = jax.lax.reduce_window(
        x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
    )
    for block, _, _, stride in BLOCKS:
        y = jax.nn.relu(batch_norm(convolve(x, f"{block}.conv1", stride), f"{block}.bn1"))
        y = batch_norm(convolve(y, f"{block}.conv2"), f"{block}.bn2")
        if stride > 1:
            x = batch_norm(convolve(x, f"{block}.downsample.0", stride), f"{block}.downsample.1")
        x = jax.nn.relu(x + y)
    return x.mean((1, 2), jnp.float32) @ params["fc.weight"].T + params["fc.bias"][None], state


def resnet18(classes=1000, seed=0):
    """With random weights."""
    rng, params, state = np.random.default_rng(seed), {}, {}

    def add(convolution, norm, inputs, outputs, size):
        kernel = rng.standard_normal((outputs, inputs, size, size), np.float32)
        params[f"{convolution}.weight"] = kernel * (2 / (outputs * size**2)) ** 0.5
        params[f"{norm}.weight"], params[f"{norm}.bias"] = np.ones(outputs), np.zeros(outputs)
        state[f"{norm}.running_var"], state[f"{norm}.running_mean"] = np.ones(outputs), np.zeros(outputs)

    add("conv1", "bn1", 3, 64, 7)
    for block, inputs, outputs, stride in BLOCKS:
        add(f"{block}.conv1", f"{block}.bn1", inputs, outputs, 3)
        add(f"{block}.conv2", f"{block}.bn2", outputs, outputs, 3)
        if stride > 1:
            add(f"{block}.downsample.0", f"{block}.downsample.1", inputs, outputs, 1)
    params["fc.weight"], params["fc.bias"] = rng.normal(0, 0.01, (classes, 512)), np.zeros(classes)
    return jf.Model.stateful(forward, *jax.tree.map(lambda x: jax.device_put(np.float32(x)), (params, state)))


def pretrained(classes=None, path=None):
    """With ImageNet's weights, from `path` or else from Hugging Face. Given `classes`, the head is new."""
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(REPOSITORY, "model.safetensors")
    model = resnet18(classes or 1000)

    def rename(name, array):
        if name.endswith("num_batches_tracked"):
            return None
        return name, model.params[name] if classes and name.startswith("fc.") else array

    return model.load_weights(path, rename=rename)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run")
    args = parser.parse_args()

    def enlarge(digit, label):
        size = 32 if args.quick else 64
        return normalize(
            jax.image.resize(digit.reshape(8, 8, 1) * (255 / 16), (size, size, 3), "linear")
        ), label

    train, test = (part.map(enlarge) for part in jf.datasets.digits())
    trainer = jf.Trainer(
        optax.adam(1e-3),
        optax.softmax_cross_entropy_with_integer_labels,
        metrics={"accuracy": jf.metrics.Accuracy()},
    )
    patterns = ["fc.*"] if args.quick else ["layer4.*", "fc.*"]
    model = pretrained(classes=10).train_only(*patterns)
    run = trainer.fit(model, train, batch_size=32, steps=2 if args.quick else 90)
    if not args.quick:
        trainer.evaluate(run.model, test, batch_size=32)
    run.model.save_weights("digits-resnet18.safetensors")


if __name__ == "__main__":
    main()
