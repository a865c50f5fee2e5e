"""Fine-tune the pretrained ResNet-18 on a folder of photographs, with the whole ImageNet recipe.

That is a random crop, a flip, RandAugment, erasing, MixUp or CutMix, label smoothing, AdamW with a warm-up and a
cosine decay, and averaged weights. The folder holds train/ and test/, each with a subfolder for each class.
Without one, Debian's wallpapers are cut up. The baseline gives each image the class whose mean colour is nearest.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import resnet
import wallpapers

import jaxflow as jf


def write_wallpapers(folder, classes, count, size):
    rng = np.random.default_rng(0)
    for name, path in wallpapers.require(classes).items():
        for part, pieces in [("train", count), ("test", count // 4)]:
            (folder / part / name).mkdir(parents=True)
            for number, piece in enumerate(wallpapers.pieces(path, part, pieces, size, rng)):
                piece.save(folder / part / name / f"{number}.jpg", quality=90)
    return folder


def training_batches(folder, names, size, batch_size):
    """The host decodes and crops. It sends uint8, and all the rest is part of the compiled step."""

    def crop(rng, data, label):
        return jf.io.decode_random_crop(rng, data, size), label

    def augment(key, image, label):
        image = jf.image.rand_augment(key, jf.image.random_flip(key, image))
        return jf.image.cutout(key, resnet.normalize(image), size // 4), label

    def mix(key, images, labels):
        coin, key = jax.random.split(key)
        images, targets = jax.lax.cond(
            jax.random.bernoulli(coin),
            lambda: jf.image.mixup(key, images, labels, num_classes=len(names)),
            lambda: jf.image.cutmix(key, images, labels, num_classes=len(names)),
        )
        return images, optax.smooth_labels(targets, 0.1)

    files = jf.io.read_image_folder(folder, class_names=names, decode=False)
    # Without a promise that all crops have one size, `augment` would run on the host, before they are stacked.
    spec = jf.Spec((size, size, 3), "uint8"), jf.Spec((), "int32")
    images = files.shuffle().host_map(crop, element_spec=spec, random=True).random_map(augment)
    return images.batch(batch_size, drop_remainder=True).random_map(mix)


def central_crops(folder, names, size):
    images = jf.io.read_image_folder(
        folder, class_names=names, image_size=round(size / 0.875), crop_to_aspect_ratio=True
    )
    return images.map(lambda image, label: (resnet.normalize(jf.image.center_crop(image, size)), label))


def nearest_mean_colour(train, test):
    (x, y), (test_x, test_y) = (
        map(np.asarray, part.map(lambda image, label: (image.mean((0, 1)), label)).to_arrays())
        for part in (train, test)
    )
    distances = [np.square(test_x - x[y == label].mean(0)).sum(1) for label in np.unique(y)]
    return np.mean(np.unique(y)[np.argmin(distances, 0)] == test_y)


def fine_tune(folder, args):
    names = jf.io.class_names(folder / "train")
    batches = training_batches(folder / "train", names, args.size, args.batch_size)
    test = central_crops(folder / "test", names, args.size)
    schedule = optax.warmup_cosine_decay_schedule(0, args.rate, args.steps // 10, args.steps)
    trainer = jf.Trainer(
        optax.adamw(schedule, weight_decay=0.05),
        optax.softmax_cross_entropy,
        {"accuracy": jf.metrics.Accuracy()},
        ema=0.9,
    )
    model = resnet.pretrained(classes=len(names)).train_only(*args.train)
    run = trainer.fit(model, batches, steps=args.steps)
    one_hot = test.map(lambda image, label: (image, jax.nn.one_hot(label, len(names))))
    accuracy = trainer.evaluate(run.model, one_hot.batch(args.batch_size), verbose=0)["accuracy"]
    baseline = nearest_mean_colour(central_crops(folder / "train", names, args.size), test)
    print(f"test accuracy: {accuracy:.4f} (nearest mean colour: {baseline:.4f})")
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, help="the folder")
    parser.add_argument("--size", type=int, default=224, help="the height and width of a crop")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rate", type=float, default=1e-3, help="the peak learning rate")
    parser.add_argument("--train", nargs="+", default=["layer4.*", "fc.*"], help="the parameters to train")
    parser.add_argument("--quick", action="store_true", help="a short run")
    args = parser.parse_args()
    if args.quick:
        args.size, args.batch_size, args.steps, args.rate, args.train = 32, 8, 20, 1e-2, ["fc.*"]
    classes, count = (2, 40) if args.quick else (None, 48)
    with tempfile.TemporaryDirectory() as scratch:
        sides = 2 * args.size, 3 * args.size // 2
        return fine_tune(args.path or write_wallpapers(Path(scratch), classes, count, sides), args)


if __name__ == "__main__":
    main()
