"""Reading files: a memory map, a folder of JPEGs, TFRecord, CTF and CSV."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from bench.consumer import check_reshuffled, check_totals, consume
from bench.in_memory import Pairs, tf_index_batches
from bench.inputs import BATCH, Rows, count_rows, fashion_mnist, load_rows, save_rows, whole_batches
from bench.work import Bound, Contender, Pass, Work, faster, within

WIDTH, JPEG_SIDE, JPEG_BATCH = 32, 128, 32
LOADERS = "tf.data, expert", "Grain", "PyTorch"


def save_small_rows(folder: Path, scale: float) -> None:
    rng, count = np.random.default_rng(0), whole_batches(200_000 * scale)
    save_rows(folder, rng.random((count, WIDTH), np.float32), rng.integers(0, 10, count), count)


def map_rows(folder: Path) -> Rows:
    return load_rows(folder, "r")


def jaxflow_mapped(rows: Rows, reader: str = "as_numpy_iterator") -> Pass:
    """By default the batches are NumPy arrays, as the peers' are."""
    import jaxflow as jf

    data = jf.Dataset.from_tensor_slices(*rows).shuffle().batch(BATCH)
    return lambda epoch: consume(getattr(data, reader)(epoch=epoch), (WIDTH,))


def _gatherer(rows: Rows) -> Any:
    values, labels = map(np.asarray, rows)
    return lambda some: (values.take(some, 0), labels.take(some))


def _index_batches(rows: Rows, epoch: int) -> np.ndarray:
    return np.random.default_rng(epoch).permutation(len(rows.labels)).reshape(-1, BATCH)


def numpy_mapped(rows: Rows) -> Pass:
    return lambda epoch: consume(map(_gatherer(rows), _index_batches(rows, epoch)), (WIDTH,))


def tf_data_mapped(rows: Rows) -> Pass:
    import tensorflow as tf

    gather = _gatherer(rows)
    data = tf_index_batches(len(rows.labels)).map(
        lambda some: tuple(tf.numpy_function(gather, [some], (tf.float32, tf.int32)))
    )
    return lambda epoch: consume(data.prefetch(tf.data.AUTOTUNE).as_numpy_iterator(), (WIDTH,))


def grain_mapped(rows: Rows) -> Pass:
    import grain

    def run(epoch: int) -> Any:
        data = grain.MapDataset.range(len(rows.labels)).shuffle(epoch).batch(BATCH, batch_fn=list)
        return consume(data.map(_gatherer(rows)).to_iter_dataset(grain.ReadOptions(0, 0)), (WIDTH,))

    return run


def torch_mapped(rows: Rows) -> Pass:
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    data: Any = Pairs(Rows(*map(np.asarray, rows)))
    loader = DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), BATCH, False))
    return lambda epoch: consume(((values.numpy(), labels.numpy()) for values, labels in loader), (WIDTH,))


def check_mapped(rows: Rows, results: list[Any]) -> None:
    check_totals(results, rows.labels, rows.images.mean(0, np.float64), 1e-3)
    check_reshuffled(results)


def save_jpegs(folder: Path, scale: float) -> None:
    """Pieces of scikit-learn's two sample photographs, 500 by 375 like a typical ImageNet file."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    rng, photographs, small = np.random.default_rng(0), load_sample_images().images, []
    for number in range(max(int(16 * scale), 2) * JPEG_BATCH):
        top, left = rng.integers(0, 50, 2)
        image = Image.fromarray(photographs[number % 2][top : top + 375, left : left + 500])
        (folder / str(number % 10)).mkdir(exist_ok=True)
        image.save(folder / str(number % 10) / f"{number}.jpg", quality=90)
        small.append(np.asarray(image.resize((JPEG_SIDE, JPEG_SIDE), Image.Resampling.BILINEAR)))
    np.save(folder / "mean.npy", np.mean(small, 0))


def list_jpegs(folder: Path) -> Rows:
    paths = sorted(folder.glob("*/*.jpg"))
    return Rows(np.array(list(map(str, paths))), np.int32([int(path.parent.name) for path in paths]))


def _consume_images(batches: Any) -> Any:
    return consume(batches, (JPEG_SIDE, JPEG_SIDE, 3))


def _decode(path: str) -> np.ndarray:
    from PIL import Image

    with Image.open(path) as image:
        image.draft("RGB", (JPEG_SIDE, JPEG_SIDE))
        return np.array(image.resize((JPEG_SIDE, JPEG_SIDE), Image.Resampling.BILINEAR))


def jaxflow_jpegs(rows: Rows) -> Pass:
    import jaxflow as jf

    data = jf.io.read_image_folder(Path(rows.images[0]).parents[1], image_size=JPEG_SIDE)
    data = data.shuffle().batch(JPEG_BATCH)
    return lambda epoch: _consume_images(data.iterate(epoch=epoch))


def tf_data_jpegs(rows: Rows) -> Pass:
    import tensorflow as tf

    def decode(path: Any, label: Any) -> Any:
        image = tf.io.decode_jpeg(tf.io.read_file(path), 3, ratio=2)
        return tf.image.resize(image, (JPEG_SIDE, JPEG_SIDE), antialias=True), label

    data = tf.data.Dataset.from_tensor_slices(tuple(rows)).shuffle(len(rows.labels))
    data = data.map(decode, tf.data.AUTOTUNE).batch(JPEG_BATCH).prefetch(tf.data.AUTOTUNE)
    return lambda epoch: _consume_images(data.as_numpy_iterator())


def grain_jpegs(rows: Rows) -> Pass:
    import grain

    data, options = grain.MapDataset.source(Pairs(rows, _decode)), grain.ReadOptions(os.cpu_count(), 64)
    return lambda epoch: _consume_images(data.shuffle(epoch).to_iter_dataset(options).batch(JPEG_BATCH))


def torch_jpegs(rows: Rows) -> Pass:
    from torch.utils.data import DataLoader

    data: Any = Pairs(rows, _decode)
    loader = DataLoader(data, JPEG_BATCH, True, num_workers=os.cpu_count(), persistent_workers=True)
    return lambda epoch: _consume_images((images.numpy(), labels.numpy()) for images, labels in loader)


def check_jpegs(rows: Rows, results: list[Any]) -> None:
    # Decoders and filters differ by a few levels at edges.
    check_totals(results, rows.labels, np.load(Path(rows.images[0]).parents[1] / "mean.npy"), 16)


def save_tfrecord(folder: Path, scale: float) -> None:
    import tensorflow as tf

    save_small_rows(folder, scale / 2)
    with tf.io.TFRecordWriter(str(folder / "rows.tfrecord")) as writer:
        for values, label in zip(*load_rows(folder), strict=True):
            example = tf.train.Example()
            example.features.feature["values"].float_list.value.extend(values.tolist())
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())


def jaxflow_tfrecord(folder: Path) -> Pass:
    import jaxflow as jf

    features = {"values": jf.Spec((WIDTH,), np.float32), "label": jf.Spec((), np.int64)}

    def run(epoch: int) -> Any:
        data = jf.io.read_tfrecord(folder / "rows.tfrecord", features).batch(BATCH)
        return consume(((batch["values"], batch["label"]) for batch in data.as_numpy_iterator()), (WIDTH,))

    return run


def tf_data_tfrecord(folder: Path) -> Pass:
    import tensorflow as tf

    features = {
        "values": tf.io.FixedLenFeature([WIDTH], tf.float32),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    data = tf.data.TFRecordDataset(str(folder / "rows.tfrecord")).batch(BATCH)
    data = data.map(lambda records: tf.io.parse_example(records, features), tf.data.AUTOTUNE)
    data = data.prefetch(tf.data.AUTOTUNE)
    return lambda epoch: consume(
        ((row["values"], row["label"]) for row in data.as_numpy_iterator()), (WIDTH,)
    )


def save_ctf(folder: Path, scale: float) -> None:
    images, labels = fashion_mnist()
    save_rows(folder, images.reshape(-1, 784), labels, 20_000 * scale)
    with open(folder / "rows.ctf", "w") as file:
        for pixels, label in zip(*load_rows(folder), strict=True):
            print("|label", label, "|pixels", " ".join(map(str, pixels.tolist())), file=file)


def jaxflow_ctf(folder: Path) -> Pass:
    import jaxflow as jf

    def run(epoch: int) -> Any:
        data = jf.io.read_ctf(folder / "rows.ctf", [jf.io.Stream("pixels", 784), jf.io.Stream("label", 1)])
        batches = data.batch(BATCH).as_numpy_iterator()
        return consume(
            ((batch["pixels"], batch["label"][:, 0].astype(np.int32)) for batch in batches), (784,)
        )

    return run


def save_csv(folder: Path, scale: float) -> None:
    """Integers, floats, a column with gaps, categories, free text and dates: about 94 bytes a row."""
    import pyarrow as pa
    import pyarrow.csv

    rng, count = np.random.default_rng(0), int(4_000_000 * scale)
    table = {
        "id": np.arange(count),
        "count": rng.integers(0, 1000, count),
        **{f"x{number}": rng.normal(size=count).round(5) for number in range(5)},
        "gap": pa.array(rng.random(count).round(3), mask=rng.random(count) < 0.05),
        "city": rng.choice(["alpha", "beta", "gamma", "delta"], count),
        "user": np.char.add("user ", rng.integers(0, 10**8, count).astype(str)),
        "day": rng.integers(0, 20_000, count).astype("datetime64[D]"),
    }
    pyarrow.csv.write_csv(pa.table(table), folder / "rows.csv")
    np.save(folder / "facts.npy", [count, table["count"][-1]])


def csv_work(title: str, columns: list[str] | None) -> Work:
    """Each pass gives the number of rows and the last row's count."""

    def ours(folder: Path) -> Pass:
        import jaxflow as jf

        def run(epoch: int) -> Any:
            data = jf.io.read_csv(folder / "rows.csv", columns=columns)
            return [len(data), int(next(data[-1:].as_numpy_iterator())["count"])]

        return run

    def arrow(folder: Path) -> Pass:
        from pyarrow import csv

        def run(epoch: int) -> Any:
            table = csv.read_csv(
                folder / "rows.csv", convert_options=csv.ConvertOptions(include_columns=columns)
            )
            return [len(table), table["count"][-1].as_py()]

        return run

    def check(folder: Path, results: list[Any]) -> None:
        assert all(result == np.load(folder / "facts.npy").tolist() for result in results)

    return Work(
        title,
        "bytes",
        save_csv,
        Path,
        lambda folder: (folder / "rows.csv").stat().st_size,
        check,
        {"jaxflow": Contender(ours, ("jaxflow", "pyarrow")), "pyarrow": Contender(arrow, ("pyarrow",))},
        [within(1.5, "pyarrow")],
        grows=False,
    )


def check_file(folder: Path, results: list[Any]) -> None:
    rows = load_rows(folder)
    check_totals(results, rows.labels, rows.images.mean(0, np.float64), 1e-2)


WORKS = {
    "mapped": Work(
        "Small rows of a memory-mapped file",
        "rows",
        save_small_rows,
        map_rows,
        count_rows,
        check_mapped,
        {
            "jaxflow": Contender(jaxflow_mapped, ("jaxflow",)),
            "jaxflow, JAX arrays": Contender(lambda rows: jaxflow_mapped(rows, "iterate"), ("jaxflow",)),
            "NumPy by hand": Contender(numpy_mapped),
            "tf.data, expert": Contender(tf_data_mapped, ("tensorflow",)),
            "Grain": Contender(grain_mapped, ("grain",)),
            "PyTorch": Contender(torch_mapped, ("torch",)),
        },
        [faster(3, *LOADERS)],
    ),
    "jpeg": Work(
        "A folder of JPEGs",
        "images",
        save_jpegs,
        list_jpegs,
        count_rows,
        check_jpegs,
        {
            "jaxflow": Contender(jaxflow_jpegs, ("jaxflow",)),
            "tf.data, expert": Contender(tf_data_jpegs, ("tensorflow",)),
            "Grain": Contender(grain_jpegs, ("grain",)),
            "PyTorch": Contender(torch_jpegs, ("torch",)),
        },
        [faster(1.1, *LOADERS)],
    ),
    "tfrecord": Work(
        "TFRecord",
        "records",
        save_tfrecord,
        Path,
        lambda folder: count_rows(map_rows(folder)),
        check_file,
        {
            "jaxflow": Contender(jaxflow_tfrecord, ("jaxflow",)),
            "tf.data, expert": Contender(tf_data_tfrecord, ("tensorflow",)),
        },
        [faster(0.5, "tf.data, expert")],
        needs=("tensorflow",),
    ),
    "csv": csv_work("A CSV table", None),
    "csv-columns": csv_work("Two columns of a CSV table", ["count", "x1"]),
    "ctf": Work(
        "CNTK Text Format",
        "bytes",
        save_ctf,
        Path,
        lambda folder: (folder / "rows.ctf").stat().st_size,
        check_file,
        {"jaxflow": Contender(jaxflow_ctf, ("jaxflow",))},
        [Bound("per second", least=50e6)],
        loads=lambda folder: map_rows(folder).images.size * 4,
    ),
}
