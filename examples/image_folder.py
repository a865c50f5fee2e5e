"""Train the CNN on a folder with a subfolder of images for each class.

The baseline gives each image the class whose mean image is nearest. Without a path it uses the bundled
digits, written out as PNG files.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import optax
from PIL import Image

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", nargs="?", type=Path, help="the folder")
parser.add_argument("--size", type=int, default=16, help="the height and width to resize to")
parser.add_argument("--quick", action="store_true", help="a short run")
args = parser.parse_args()


def write_digits(folder):
    digits = jf.datasets.digits()[0].take(300 if args.quick else -1)
    for number, (image, label) in enumerate(digits.as_numpy_iterator()):
        (folder / str(label)).mkdir(exist_ok=True)
        Image.fromarray(np.uint8(image.reshape(8, 8) * 15)).save(folder / str(label) / f"{number}.png")
    return folder


def scale(image, label):
    return jf.image.normalize(image, 128, 128), label


def shift(key, image, label):
    return jf.image.random_crop(key, image, args.size, padding=args.size // 16), label


with tempfile.TemporaryDirectory() as scratch:
    folder = args.path or write_digits(Path(scratch))
    classes = len(jf.io.class_names(folder))
    # cache() decodes each file once. Leave it out for a folder that does not fit in memory.
    images = jf.io.read_image_folder(folder, image_size=args.size).cache()
    train, test = images.split([0.8, 0.2], stratify=lambda image, label: label)
    (x, y), (test_x, test_y) = (map(np.asarray, part.map(scale).to_arrays()) for part in (train, test))

loss = optax.softmax_cross_entropy_with_integer_labels
trainer = jf.Trainer(optax.adam(2e-3), loss, {"accuracy": jf.metrics.Accuracy()})
model = jf.models.cnn((args.size, args.size, 3), classes)
batches = train.shuffle().random_map(shift).map(scale).batch(32, drop_remainder=True)
run = trainer.fit(model, batches, epochs=2 if args.quick else 12)

accuracy = trainer.evaluate(run.model, test.map(scale).batch(512), verbose=0)["accuracy"]
distances = [np.square(test_x - x[y == label].mean(0)).sum((1, 2, 3)) for label in range(classes)]
print(f"test accuracy: {accuracy:.4f} (nearest class mean: {np.mean(np.argmin(distances, 0) == test_y):.4f})")
