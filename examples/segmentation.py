"""Label each pixel with a small U-Net, from JPEG images and palette masks as in Pascal VOC.

The folder holds train/ and test/, each with NAME.jpg and NAME.png side by side. A mask's palette indices are
the classes, and 255 marks pixels that do not count. Without a folder, ovals from some of Debian's wallpapers are
pasted onto another, and a pixel's class is the wallpaper that it came from. The baseline goes by its colour alone.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import wallpapers
from PIL import Image, ImageDraw

import jaxflow as jf

VOID = 255


def write_collages(folder, classes, count, size):
    rng, paths = np.random.default_rng(0), wallpapers.require(classes).values()
    palette = rng.integers(256, size=3 * 256).tolist()
    for part, collages in [("train", count), ("test", count // 4)]:
        (folder / part).mkdir()
        layers = zip(
            *(wallpapers.pieces(path, part, collages, (size, size), rng) for path in paths), strict=True
        )
        for number, (image, *others) in enumerate(layers):
            mask = Image.new("P", image.size)
            mask.putpalette(palette)
            for label, other in enumerate(others, 1):
                centre, radii = rng.uniform(0, size, 2), rng.uniform(size / 6, size / 3, 2)
                box, oval = [*(centre - radii), *(centre + radii)], Image.new("1", image.size)
                ImageDraw.Draw(oval).ellipse(box, fill=1)
                ImageDraw.Draw(mask).ellipse(box, fill=label, outline=VOID)
                image.paste(other, mask=oval)
            image.save(folder / part / f"{number}.jpg", quality=90)
            mask.save(folder / part / f"{number}.png")
    return folder


def read_pairs(folder, size):
    def decode(path):
        # Without raw=True, the palette would turn the classes into colours.
        mask = jf.io.decode_image(Path(path).with_suffix(".png"), image_size=size, raw=True)
        return jf.io.decode_image(path, image_size=size), mask[..., 0]

    return jf.Dataset.from_tensor_slices(sorted(map(str, folder.glob("*.jpg")))).host_map(decode).cache()


def augment(key, image, mask):
    """One key moves an image and its mask alike."""

    def moved(pixels, interpolation, fill_value):
        size = pixels.shape[:2]
        pixels = jf.image.random_resized_crop(key, pixels, size, scale=(0.5, 1), interpolation=interpolation)
        pixels = jf.image.affine(key, pixels, degrees=15, interpolation=interpolation, fill_value=fill_value)
        return jf.image.random_flip(key, pixels)

    image = jf.image.color_jitter(key, image, brightness=0.2, contrast=0.2, saturation=0.2)
    return moved(image, "bilinear", 0), moved(mask, "nearest", VOID)


def example(image, mask):
    """`(inputs, targets, weights)`, where a void pixel weighs nothing in the loss and in the metric."""
    counts = mask != VOID
    return image / 128 - 1, jnp.where(counts, mask, 0).astype(np.int32), counts.astype(np.float32)


def unet(params, images):
    def convolve(x, name, stride=1):
        kernel, bias = params[name]
        x = jax.lax.conv_general_dilated(
            x, kernel, (stride,) * 2, "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )
        return x + bias[None, None, None]

    def merge(coarse, fine, name):
        coarse = jax.image.resize(coarse, (*fine.shape[:3], coarse.shape[3]), "nearest")
        return jax.nn.relu(convolve(jnp.concatenate([coarse, fine], -1), name))

    whole = jax.nn.relu(convolve(images, "whole"))
    half = jax.nn.relu(convolve(whole, "half", 2))
    quarter = jax.nn.relu(convolve(half, "quarter", 2))
    return convolve(merge(merge(quarter, half, "up to half"), whole, "up to whole"), "classes")


def make_unet(classes):
    channels = {"whole": (3, 8), "half": (8, 16), "quarter": (16, 32), "up to half": (48, 16)}
    channels |= {"up to whole": (24, 8), "classes": (8, classes)}
    rng = np.random.default_rng(0)
    params = {
        name: (rng.normal(0, (2 / 9 / inputs) ** 0.5, (3, 3, inputs, outputs)), np.zeros(outputs))
        for name, (inputs, outputs) in channels.items()
    }
    return jf.Model(unet, jax.tree.map(lambda x: jnp.asarray(x, np.float32), params))


def nearest_colour(train, classes):
    """A model that scores each class by how near a pixel is to its mean colour."""
    x, y, counts = map(np.asarray, train.to_arrays())
    means = jnp.stack([x[(y == label) & (counts > 0)].mean(0) for label in range(classes)])
    return jf.Model(lambda means, x: -jnp.square(x[..., None, :] - means[None, None, None]).sum(-1), means)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, help="the folder")
    parser.add_argument("--classes", type=int, default=5, help="how many there are, with the background")
    parser.add_argument("--size", type=int, default=48, help="the height and width to resize to")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--quick", action="store_true", help="a short run")
    args = parser.parse_args()
    if args.quick:
        args.classes, args.size, args.steps = 3, 16, 60
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.path or write_collages(
            Path(scratch), args.classes, 64 if args.quick else 400, args.size
        )
        train, test = (read_pairs(folder / part, args.size) for part in ("train", "test"))

    trainer = jf.Trainer(
        optax.adam(optax.cosine_decay_schedule(5e-3, args.steps)),
        optax.softmax_cross_entropy_with_integer_labels,
        {"iou": jf.metrics.MeanIoU(args.classes)},
    )
    batches = train.shuffle().random_map(augment).map(example).batch(16, drop_remainder=True)
    run = trainer.fit(make_unet(args.classes), batches, steps=args.steps)
    iou, baseline = (
        trainer.evaluate(model, test.map(example).batch(16), verbose=0)["iou"]
        for model in (run.model, nearest_colour(train.map(example), args.classes))
    )
    print(f"test mean IoU: {iou:.4f} (nearest mean colour: {baseline:.4f})")
    return run, test.map(example)


if __name__ == "__main__":
    main()
