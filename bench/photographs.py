"""The ImageNet pipeline (shuffle, decode, crop to 224, flip, batch), in images for each CPU second."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bench.consumer import check_reshuffled, check_totals, consume
from bench.files import list_jpegs
from bench.inputs import Rows, count_rows
from bench.work import Contender, Faster, Pass, Work, cpu_seconds, faster

SIDE, BATCH, SCALE, RATIO = 224, 32, (0.08, 1.0), (3 / 4, 4 / 3)
# From Debian's mate-backgrounds and plasma-workspace-wallpapers.
WALLPAPERS = [
    *(
        f"/usr/share/backgrounds/mate/nature/{name}.jpg"
        for name in ("Dune", "RainDrops", "TwoWings", "Garden")
    ),
    *(
        f"/usr/share/wallpapers/{name}/contents/images/2560x1600.jpg"
        for name in ("Path", "Autumn", "OneStandsOut", "ColorfulCups", "EveningGlow", "FallenLeaf")
    ),
]
SIZES = (500, 375), (500, 333), (375, 500), (500, 375)
QUALITY, THINNING = 96, 16


def draw_box(rng: np.random.Generator, height: int, width: int) -> tuple[int, int, int, int]:
    """`(top, left, height, width)`, for the peers that have no such crop of their own."""
    for _ in range(10):
        area, ratio = height * width * rng.uniform(*SCALE), math.exp(rng.uniform(*map(math.log, RATIO)))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            return rng.integers(height - rows + 1), rng.integers(width - columns + 1), rows, columns
    return 0, 0, height, width


def save_photographs(folder: Path, scale: float) -> None:
    """Windows of the wallpapers, shrunk to ImageNet's usual sizes and saved at about its 110 kB."""
    from PIL import Image

    rng, count, crops = np.random.default_rng(0), max(int(16 * scale), 2) * BATCH, np.zeros((SIDE, SIDE, 3))
    wallpapers = [Image.open(path).convert("RGB") for path in WALLPAPERS]
    for number in range(count):
        label, size = number % len(wallpapers), SIZES[rng.integers(len(SIZES))]
        whole = wallpapers[label]
        window = np.multiply(size, rng.uniform(0.5, 1) * min(np.divide(whole.size, size)))
        corner = rng.uniform(0, whole.size - window)
        image = whole.resize(size, Image.Resampling.LANCZOS, (*corner, *(corner + window)))
        (folder / str(label)).mkdir(exist_ok=True)
        image.save(folder / str(label) / f"{number}.jpg", quality=QUALITY, subsampling="4:4:4")
        top, left, rows, columns = draw_box(rng, image.height, image.width)
        crops += np.asarray(image.resize((SIDE, SIDE), box=(left, top, left + columns, top + rows)))
    np.save(folder / "mean.npy", _thinned((crops + crops[:, ::-1])[None])[0] / (2 * count))


def _folder(rows: Rows) -> Path:
    return Path(rows.images[0]).parents[1]


@jax.jit
def _thinned(images: Any) -> Any:
    return images[:, ::THINNING, ::THINNING]


def _consume(batches: Iterable[Any]) -> Any:
    """Whole batches go to the device. Adding up every pixel would, on JAX 0.10, take longer than decoding does."""
    side = SIDE // THINNING
    return consume(((_thinned(images), labels) for images, labels in batches), (side, side, 3))


def check_crops(rows: Rows, results: list[Any]) -> None:
    # Each contender draws its own crops, so their mean is only near that of other crops.
    tolerance = 4 + 300 / math.sqrt(len(rows.labels))
    check_totals(results, rows.labels, np.load(_folder(rows) / "mean.npy"), tolerance)
    check_reshuffled(results)


def jaxflow_crops(rows: Rows, antialias: bool) -> Pass:
    import jaxflow as jf

    def crop(rng: np.random.Generator, data: bytes, label: Any) -> Any:
        return jf.io.decode_random_crop(rng, data, SIDE, antialias=antialias), label

    files, spec = jf.io.read_image_folder(_folder(rows), decode=False), jf.Spec((SIDE, SIDE, 3), np.uint8)
    data = files.shuffle().host_map(crop, element_spec=(spec, jf.Spec((), np.int32)), random=True)
    data = data.random_map(lambda key, image, label: (jf.image.random_flip(key, image), label)).batch(BATCH)
    return lambda epoch: _consume(data.iterate(epoch=epoch))


def _by_hand(rng: np.random.Generator, data: bytes) -> np.ndarray:
    import cv2
    import simplejpeg

    pixels = simplejpeg.decode_jpeg(data)
    top, left, rows, columns = draw_box(rng, *pixels.shape[:2])
    return cv2.resize(pixels[top : top + rows, left : left + columns], (SIDE, SIDE))


def _example(crop: Callable[..., np.ndarray], rows: Rows, row: int, rng: np.random.Generator) -> Any:
    import cv2

    with open(rows.images[row], "rb", buffering=0) as file:
        image = crop(rng, file.read())
    return cv2.flip(image, 1) if rng.random() < 0.5 else image, rows.labels[row]


def bare_loop(rows: Rows, crop: Callable[..., np.ndarray] = _by_hand) -> Pass:
    import cv2

    cv2.setNumThreads(0)

    def run(epoch: int) -> Any:
        rng = np.random.default_rng(epoch)
        order = rng.permutation(len(rows.labels)).reshape(-1, BATCH)
        examples = ([_example(crop, rows, row, rng) for row in some] for some in order)
        return _consume(tuple(map(np.array, zip(*batch, strict=True))) for batch in examples)

    return run


def floor(rows: Rows, antialias: bool) -> Pass:
    """jaxflow's crop in a plain loop, which shows what the pipeline around it costs."""
    import jaxflow as jf

    return bare_loop(rows, functools.partial(jf.io.decode_random_crop, size=SIDE, antialias=antialias))


def grain_crops(rows: Rows) -> Pass:
    import cv2
    import grain

    cv2.setNumThreads(0)

    def run(epoch: int) -> Any:
        data = grain.MapDataset.range(len(rows.labels)).seed(epoch).shuffle()
        data = data.random_map(functools.partial(_example, _by_hand, rows))
        return _consume(data.to_iter_dataset(grain.ReadOptions(os.cpu_count(), 64)).batch(BATCH))

    return run


def tf_data_crops(rows: Rows) -> Pass:
    """It decodes only the window, and draws it as torchvision does: TensorFlow's own sampler favours others."""
    import tensorflow as tf

    def example(path: Any, label: Any) -> Any:
        data = tf.io.read_file(path)
        shape = tf.image.extract_jpeg_shape(data)[:2]
        whole, draws = tf.cast(shape, tf.float32), tf.random.uniform((11, 2))
        areas = whole[0] * whole[1] * (SCALE[0] + (SCALE[1] - SCALE[0]) * draws[:10, :1])
        ratios = RATIO[0] * (RATIO[1] / RATIO[0]) ** draws[:10, 1:]
        sizes = tf.concat([tf.round(tf.sqrt(areas * ratios ** [-1.0, 1.0])), [whole]], 0)
        size = sizes[tf.argmax(tf.reduce_all(sizes <= whole, 1))]
        window = tf.cast(tf.concat([draws[10] * (whole - size), size], 0), tf.int32)
        image = tf.image.resize(tf.io.decode_and_crop_jpeg(data, window, 3), (SIDE, SIDE))
        return tf.image.random_flip_left_right(tf.cast(image, tf.uint8)), label

    data = tf.data.Dataset.from_tensor_slices(tuple(rows)).shuffle(len(rows.labels))
    data = data.map(example, tf.data.AUTOTUNE).batch(BATCH).prefetch(tf.data.AUTOTUNE)
    return lambda epoch: _consume(data.as_numpy_iterator())


def torch_crops(rows: Rows, tensors: bool = False) -> Pass:
    """`ImageFolder` with Pillow, as is usual, or with torchvision's own decoder and resizing."""
    from torch.utils.data import DataLoader
    from torchvision import datasets, io
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), *[v2.PILToTensor()] * (not tensors)]
    transform = v2.Compose([*steps, lambda image: image.permute(1, 2, 0)])
    options = {"loader": functools.partial(io.decode_image, mode="RGB")} if tensors else {}
    data = datasets.ImageFolder(_folder(rows), transform, **options)
    loader = DataLoader(data, BATCH, True, num_workers=os.cpu_count(), persistent_workers=True)
    return lambda epoch: _consume((images.numpy(), labels.int().numpy()) for images, labels in loader)


def dali_crops(rows: Rows, antialias: bool) -> Pass:
    """It decodes only the window. It does not run ahead, which would move work out of the timed passes."""
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(
        batch_size=BATCH, num_threads=os.cpu_count(), device_id=None, exec_async=False, exec_pipelined=False
    )
    def pipeline() -> Any:
        data, label = fn.readers.file(
            files=rows.images.tolist(), labels=rows.labels.tolist(), shuffle_after_epoch=True
        )
        image = fn.decoders.image_random_crop(data, random_area=SCALE, random_aspect_ratio=RATIO)
        flip, linear = fn.random.coin_flip(), types.INTERP_LINEAR
        return fn.flip(
            fn.resize(image, size=(SIDE, SIDE), interp_type=linear, antialias=antialias), horizontal=flip
        ), label

    built = pipeline()
    built.build()

    def batch() -> Any:
        images, labels = built.run()
        return np.array(images.as_tensor()), labels.as_array()[:, 0]

    return lambda epoch: _consume(batch() for _ in range(len(rows.labels) // BATCH))


def crops_work(title: str, antialias: bool, peers: dict[str, Contender], targets: list[Faster]) -> Work:
    def contender(build: Callable[..., Pass], *needs: str) -> Contender:
        return Contender(functools.partial(build, antialias=antialias), needs)

    return Work(
        f"{title}, by CPU time",
        "images",
        save_photographs,
        list_jpegs,
        count_rows,
        check_crops,
        {
            "jaxflow": contender(jaxflow_crops, "jaxflow"),
            "floor": contender(floor, "jaxflow", "cv2"),
            "DALI": contender(dali_crops, "nvidia.dali"),
            **peers,
        },
        [*targets],
        grows=False,
        files=tuple(WALLPAPERS),
        clock=cpu_seconds,
    )


WORKS = {
    "crops": crops_work(
        "Random crops of photographs, antialiased",
        True,
        {
            "PyTorch": Contender(torch_crops, ("torchvision",)),
            "PyTorch, tensors": Contender(functools.partial(torch_crops, tensors=True), ("torchvision",)),
        },
        [faster(1.5, "DALI"), faster(2, "PyTorch")],
    ),
    "crops-aliased": crops_work(
        "Random crops of photographs, not antialiased",
        False,
        {
            "tf.data, expert": Contender(tf_data_crops, ("tensorflow",)),
            "Grain": Contender(grain_crops, ("grain", "simplejpeg", "cv2")),
            "bare loop": Contender(bare_loop, ("simplejpeg", "cv2")),
        },
        [faster(1.1, "tf.data, expert", "Grain", "DALI")],
    ),
}
